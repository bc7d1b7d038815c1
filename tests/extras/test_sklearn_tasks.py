"""Class weights, validation rows, several labels and ranking in the scikit-learn estimators."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer, log_loss, roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.utils.class_weight import compute_sample_weight

import jaxens as je
from jaxens.sklearn import Classifier, Regressor
from tests.helpers import fit, regression

(X, SIGNAL), (NEW_X, NEW_SIGNAL) = regression(), regression(seed=1)
Y, NEW_Y = (np.where(signal > 0.8, "rare", "usual") for signal in (SIGNAL, NEW_SIGNAL))
TAGS = (X[:, :3] > [0, 0.5, -0.5]).astype(np.int8)
BOOSTER = je.gradient_boosting(n_rounds=5, max_depth=2)


@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 4}])
def test_class_weights_are_scikit_learns(class_weight):
    weights = np.arange(len(Y)) % 3
    ours = Classifier(je.linear(l2=1), class_weight=class_weight).fit(X, Y, weights)
    peer = LogisticRegression(class_weight=class_weight, tol=1e-8).fit(X.repeat(weights, 0), Y.repeat(weights))
    np.testing.assert_allclose(ours.predict_proba(NEW_X), peer.predict_proba(NEW_X), atol=1e-3)


@pytest.mark.parametrize("class_weight", ["balanced", [{0: 1, 1: 2}, {0: 3, 1: 1}, {0: 1, 1: 1}]])
def test_the_class_weights_of_several_labels_are_multiplied(class_weight):
    ours = Classifier(je.constant(), class_weight=class_weight).fit(X, TAGS)
    expected = np.average(TAGS, 0, compute_sample_weight(class_weight, TAGS))
    np.testing.assert_allclose(ours.predict_proba(X)[0], expected, rtol=1e-5)


def test_class_weights_find_labels_that_are_text_of_digits():
    y = np.where(Y == "rare", "1", "0")
    ours = Classifier(je.constant(), class_weight={"1": 4}).fit(X, y)
    expected = np.average(y == "1", weights=np.where(y == "1", 4, 1))
    np.testing.assert_allclose(ours.predict_proba(X)[0, 1], expected, rtol=1e-5)
    with pytest.raises(ValueError, match="class_weight has 'rare', which is not one of the classes"):
        Classifier(je.constant(), class_weight={"rare": 4}).fit(X, y)


def test_validation_rows_get_the_labels_and_the_class_weights():
    frame, new_frame = (pd.DataFrame(each, columns=list("abcd")) for each in (X, NEW_X))
    weights = np.arange(len(NEW_Y)) % 3
    estimator = Classifier(BOOSTER, class_weight={"rare": 4})
    estimator.fit(frame, Y, X_val=new_frame, y_val=NEW_Y, sample_weight_val=weights)
    weights = weights * np.where(NEW_Y == "rare", 4, 1)
    expected = log_loss(NEW_Y, estimator.predict_proba(new_frame), sample_weight=weights)
    np.testing.assert_allclose(estimator.model_.params.validation_loss[-1], expected, rtol=1e-5)


@pytest.mark.parametrize("n_labels", [2, 3])
def test_several_labels_work_with_scorers_and_cross_validation(n_labels):
    tags = TAGS[:, :n_labels]
    estimator = Classifier(je.tree(max_depth=1)).fit(X, tags)
    probabilities = estimator.predict_proba(X)
    np.testing.assert_array_equal(estimator.predict(X), (probabilities > 0.5).astype(np.int8), strict=True)
    assert get_scorer("roc_auc")(estimator, X, tags) == roc_auc_score(tags, probabilities)
    assert cross_val_predict(estimator, X, tags, cv=2, method="predict_proba").shape == tags.shape


def test_mistakes_are_refused():
    estimator = Classifier(je.constant())
    for options in {"X_val": X}, {"y_val": Y}, {"sample_weight_val": SIGNAL}:
        with pytest.raises(ValueError, match="need both X_val and y_val"):
            estimator.fit(X, Y, **options)
    for y, y_val in (Y, np.full(len(Y), "new")), (TAGS[:, 0], TAGS[:, 0] + 1):
        with pytest.raises(ValueError, match="y_val must be one of"):
            estimator.fit(X, y, X_val=X, y_val=y_val)
    for y, y_val in (TAGS, TAGS[:, 0]), (TAGS[:, 0], TAGS), (TAGS, TAGS[:, :2]):
        with pytest.raises(ValueError, match="y_val must have as many columns as y"):
            estimator.fit(X, y, X_val=X, y_val=y_val)
    with pytest.raises(ValueError, match="must hold 0 and 1"):
        estimator.fit(X, TAGS + 1)
    with pytest.raises(ValueError, match="use logistic"):
        Classifier(loss=je.losses.hinge()).fit(X, TAGS)
    for y, class_weight in (Y, "even"), (TAGS, {1: 2}):
        with pytest.raises(ValueError, match="class_weight must be"):
            Classifier(class_weight=class_weight).fit(X, y)
    with pytest.raises(ValueError, match="class_weight has 'Rare', which is not one of the classes"):
        Classifier(class_weight={"Rare": 2}).fit(X, Y)
    with pytest.raises(ValueError, match="class_weight must be finite and not negative"):
        Classifier(class_weight={"rare": -2}).fit(X, Y)


@pytest.mark.slow
def test_a_regressor_ranks():
    y, new_y, queries = 1.0 * (SIGNAL > 0), 1.0 * (NEW_SIGNAL > 0), np.arange(len(X)) % 20
    loss = je.losses.lambdarank()
    estimator = Regressor(BOOSTER, loss=loss).fit(X, y, groups=queries, X_val=NEW_X, y_val=new_y, groups_val=queries)
    model = fit(BOOSTER, X, y, loss=loss, groups=queries, validation=(NEW_X, new_y, None, None, queries))
    np.testing.assert_array_equal(estimator.model_.params.validation_loss, model.params.validation_loss)
