"""`predict_labels(threshold=)` and `predict(n_rounds=)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from tests.helpers import classification, fit, regression

X, Y = classification()
LOGISTIC = je.losses.logistic()


@pytest.mark.parametrize("loss", [LOGISTIC, je.losses.softmax()], ids=repr)
def test_the_threshold_is_on_the_probability_of_the_class_that_sorts_last(loss):
    model = fit(je.tree(max_depth=3), X, np.array(["b", "a"])[Y], loss=loss)
    probabilities = model(X).reshape(len(X), -1)[:, -1]
    for threshold in (0, 0.2, probabilities[0], 1):
        expected = np.where(probabilities > threshold, "b", "a")
        np.testing.assert_array_equal(je.predict_labels(model, X, threshold=threshold), expected)
    np.testing.assert_array_equal(je.predict_labels(model, X, threshold=0.5), je.predict_labels(model, X))
    for wrong in (1.5, np.nan, [0.2, 0.3], "high"):
        with pytest.raises((TypeError, ValueError), match="threshold"):
            je.predict_labels(model, X, threshold=wrong)


def test_each_label_may_have_its_own_threshold_which_may_be_traced():
    model = fit(je.tree(max_depth=2), X, (X[:, :3] > 0).astype(int), loss=LOGISTIC)
    thresholds = np.array([[0.1, 0.5, 0.55], [0.6, 0.6, 0.6], [0.5, 0.5, 2]])
    np.testing.assert_array_equal(je.predict_labels(model, X, threshold=0.6), model(X) > 0.6)
    labels = jax.vmap(lambda threshold: je.predict_labels(model, X, threshold=threshold))(thresholds)
    np.testing.assert_array_equal(labels[:2], model(X)[None] > thresholds[:2, None])
    assert (labels[2] == -1).all()
    with pytest.raises(ValueError, match="each of the 3 labels"):
        je.predict_labels(model, X, threshold=[0.5, 0.5])


def test_a_threshold_is_a_margin_under_hinge_and_refused_for_three_classes():
    model = fit(je.stump(), X, Y, loss=je.losses.hinge())
    assert je.predict_labels(model, X, threshold=-5).all()
    model = fit(je.constant(), X, np.arange(200) % 3, loss=je.losses.softmax())
    with pytest.raises(ValueError, match="threshold is for two classes"):
        je.predict_labels(model, X, threshold=0.5)


@pytest.mark.parametrize(
    ("learner", "y", "loss"),
    [
        (je.standardize(je.boosting(je.stump(), n_rounds=6)), regression()[1].astype(float) + 1e6, None),
        (je.adaboost(je.stump(), n_rounds=6), Y, LOGISTIC),
        pytest.param(
            je.subspace(je.adaboost(je.stump(), n_rounds=6), max_features=3), X[:, 0], None, marks=pytest.mark.slow
        ),
        pytest.param(
            je.target_encode(je.boosting(je.stump(), n_rounds=6, learning_rate=1.5, patience=1)),
            classification(n_classes=3)[1],
            je.losses.softmax(),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_n_rounds_equals_staged_predict(learner, y, loss):
    model = fit(learner, X, y, loss=loss)
    predictions = np.stack([model(X, n_rounds=n_rounds) for n_rounds in range(7)])
    np.testing.assert_allclose(predictions[1:], je.staged_predict(model, X), rtol=0, atol=1e-5)
    np.testing.assert_array_equal(predictions[-1], model(X))
    assert not np.ptp(predictions[0], axis=0).any()


def test_n_rounds_with_scores_labels_an_offset_and_a_trace():
    model = fit(je.boosting(je.stump(), n_rounds=6), X, Y, loss=LOGISTIC)
    staged = je.staged_predict(model, X, offset=X[:, 3])
    scores = je.predict_scores(model, X, offset=X[:, 3], n_rounds=2)
    np.testing.assert_allclose(jax.nn.sigmoid(scores), staged[1], atol=1e-6)
    np.testing.assert_array_equal(je.predict_labels(model, X, offset=X[:, 3], n_rounds=2), scores > 0)
    mapped = jax.vmap(lambda n_rounds: model(X, offset=X[:, 3], n_rounds=n_rounds))(jnp.array([2, 7, -1]))
    np.testing.assert_allclose(mapped[0], staged[1], atol=1e-6)
    assert np.isnan(mapped[1:]).all()
    for wrong in (7, -1, 2.0):
        with pytest.raises((TypeError, ValueError), match="n_rounds must be"):
            model(X, n_rounds=wrong)
    with pytest.raises(TypeError, match="n_rounds needs a boosted model"):
        fit(je.constant(), X, X[:, 0])(X, n_rounds=1)


@pytest.mark.slow
def test_n_rounds_of_a_softened_booster():
    model = je.soften(fit(je.boosting(je.stump(), n_rounds=4), X, X[:, 0]), temperature=0.3)
    np.testing.assert_allclose(model(X, n_rounds=2), je.staged_predict(model, X)[1], atol=1e-6)
