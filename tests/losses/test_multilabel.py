"""`logistic` on several labels a row."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.tree import DecisionTreeRegressor

import jaxens as je
from tests.helpers import KEY

LOSS = je.losses.logistic()


def tagged(seed, n=250):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3)).round(1)
    return X, 3 * X + rng.logistic(size=(n, 3)) > [0, 2, -2]


(X, Y), (NEW_X, NEW_Y) = tagged(0), tagged(1)


def fit(learner, y=Y, **options):
    return je.fit(KEY, learner, X, y, **{"loss": LOSS, **options})


def test_a_linear_model_is_one_logistic_regression_for_each_label():
    model = fit(je.linear(l2=2))
    peers = [LogisticRegression(C=0.5, tol=1e-8).fit(X, column) for column in Y.T]
    expected = np.column_stack([peer.predict_proba(NEW_X)[:, 1] for peer in peers])
    np.testing.assert_allclose(model(NEW_X), expected, atol=1e-4)
    np.testing.assert_allclose(je.evaluate(model, NEW_X, NEW_Y), log_loss(NEW_Y.ravel(), expected.ravel()), rtol=1e-4)


def test_a_booster_is_one_for_each_label():
    booster, weights = je.gradient_boosting(n_rounds=5, max_depth=2, max_features=None), np.arange(len(X)) % 3
    expected = np.column_stack([fit(booster, column, weights=weights)(X) for column in Y.T])
    np.testing.assert_allclose(fit(booster, weights=weights)(X), expected, atol=1e-5)


def test_a_tree_shares_its_splits_among_the_labels():
    expected = DecisionTreeRegressor(max_depth=2).fit(X, Y).predict(X)
    np.testing.assert_allclose(fit(je.tree(max_depth=2))(X), expected, atol=1e-6)


def test_labels_keep_their_type_and_may_come_in_a_frame():
    mixed = pd.DataFrame(Y).astype({0: int, 1: "boolean"})
    for y, kind in (Y, "b"), (pd.DataFrame(Y), "b"), (Y.astype(int).tolist(), "i"), (mixed, "i"), (Y * 0.9, "i"):
        model = fit(je.tree(max_depth=2), y)
        labels = je.predict_labels(model, X)
        assert labels.dtype.kind == kind
        np.testing.assert_array_equal(labels, model(X) > 0.5)


def test_one_column_is_still_a_binary_task():
    model = fit(je.constant(), np.where(Y[:, :1], "yes", "no"))
    assert model(X).shape == (len(X),)
    assert model.classes.tolist() == ["no", "yes"]


def test_bad_targets_are_refused_unless_their_weight_is_0():
    bad = np.where(np.arange(len(X))[:, None] == 7, [0, 2, np.nan], Y)
    model = fit(je.constant(), bad, weights=np.arange(len(X)) != 7)
    np.testing.assert_allclose(model(X)[0], np.delete(Y, 7, 0).mean(0), rtol=1e-5)
    with pytest.raises(ValueError, match=r"from 0 to 1, with a column for each label.*row 7"):
        fit(je.constant(), np.nan_to_num(bad))
    with pytest.raises(TypeError, match="y must hold real numbers"):
        fit(je.constant(), np.where(Y, "yes", "no"))
    for y in Y[:, :2], Y[:, 0]:
        with pytest.raises(ValueError, match="the model's targets have rows of"):
            je.evaluate(model, X, y)
    with pytest.raises(ValueError, match="the model's targets have rows of"):
        je.evaluate(fit(je.constant(), Y[:, 0]), X, Y)


def test_what_takes_one_label_refuses():
    for loss in je.losses.exponential(), je.losses.hinge(), je.losses.softmax():
        with pytest.raises(ValueError, match=r"y must have shape \(n,\)"):
            fit(je.constant(), loss=loss)
    with pytest.raises(ValueError, match="adaboost takes one label a row"):
        fit(je.adaboost(je.stump()))
    with pytest.raises(ValueError, match="one class for each row"):
        fit(je.bootstrap(je.constant(), kind="stratified"))
    with pytest.raises(TypeError, match="intervals need a regression model"):
        je.split_conformal(fit(je.constant()), NEW_X, NEW_Y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        je.random_forest(n_members=20, min_leaf_weight=5),
        je.gradient_boosting(max_depth=2, patience=5, subsample=0.8),
        je.boosting(je.tree(max_depth=3), n_rounds=40, joint=True),
        je.mlp(n_epochs=60, patience=10),
        je.neighbors(),
        je.stacking([je.linear(), je.stump()], folds=2),
        je.stacking([je.linear(), je.stump()], meta=je.linear(), folds=2),
        je.calibrate(je.linear(), folds=2),
        je.calibrate(je.linear(), folds=2, method="isotonic"),
    ],
    ids=lambda learner: str(learner)[:30],
)
def test_other_learners_find_each_label(learner):
    model = fit(learner)
    assert ((je.predict_labels(model, NEW_X) == NEW_Y).mean(0) > 0.76).all()
    np.testing.assert_allclose(model(X).mean(0), Y.mean(0), atol=0.06)


def test_an_embedding_learns_to_ignore_the_columns_that_no_label_depends_on():
    noisy = np.column_stack([X, np.random.default_rng(2).normal(size=(len(X), 3))])
    embed = lambda key, X: np.ones(6, np.float32), lambda scales, X: scales[None] * X
    model = je.fit(KEY, je.neighbors(embed=embed, n_episodes=300), noisy, Y, loss=LOSS)
    scales = abs(model.params.embedding.parameters)
    assert scales[:3].min() > scales[3:].max() + 0.2


@pytest.mark.slow
def test_the_posterior_counts_every_label():
    members = [je.linear(l2=1), je.linear(l2=2)]
    model = fit(je.bayesian_averaging(members, folds=2))
    held_out = np.asarray(je.out_of_fold(model), float)
    log_likelihoods = np.log(np.where(Y[:, None], held_out, 1 - held_out)).sum((0, 2))
    np.testing.assert_allclose(model.params.meta.member_weights, jax.nn.softmax(log_likelihoods), atol=1e-3)


@pytest.mark.slow
def test_it_maps_and_continues():
    half, whole = (je.gradient_boosting(n_rounds=n_rounds, max_depth=2) for n_rounds in (3, 6))
    expected = fit(whole)(X)
    np.testing.assert_allclose(fit(half, init=fit(half))(X), expected, atol=1e-5)
    good, bad = jax.jit(jax.vmap(lambda y: fit(whole, y)(X)))(np.stack([Y, 2 * Y]))
    np.testing.assert_allclose(good, expected, atol=1e-5)
    assert np.isnan(bad).all()
