"""No row both chooses an honest tree's splits and sets its leaves."""

import jax
import numpy as np
import pytest

import jaxens as je
from tests.helpers import KEY, fit, regression

X, y = regression(200)


def shares_of_rows(learner, **options):
    """(rows, training rows): how much each target counts in each prediction."""
    return np.asarray(jax.jit(jax.jacobian(lambda y: fit(learner, X, y, **options)(X)))(y))


def test_the_splits_are_a_trees_on_one_part_and_the_leaves_are_means_of_the_other():
    inner = je.tree(max_depth=3, min_leaf_weight=10)
    sets_leaves = shares_of_rows(je.honest(inner, fraction=0.7)).any(0)
    assert sets_leaves.sum() == 60
    model = fit(je.honest(inner, fraction=0.7), X, y)
    leaves = je.leaf_indices(model, X)[:, 0]
    for leaf in np.unique(leaves[sets_leaves]):
        np.testing.assert_allclose(model(X)[leaves == leaf], y[sets_leaves & (leaves == leaf)].mean(), atol=1e-5)

    changed = fit(je.honest(inner, fraction=0.7), X, np.where(sets_leaves, -5 * y, y))
    np.testing.assert_array_equal(je.leaf_indices(changed, X)[:, 0], leaves)


def test_groups_and_copies_stay_on_one_side():
    shares = shares_of_rows(je.bootstrap(je.honest(je.stump())), groups=np.arange(200) // 5)
    by_group = shares.any(0).reshape(40, 5)
    assert (by_group.all(1) == by_group.any(1)).all() and 5 < by_group.all(1).sum() < 20


def test_on_noise_an_honest_forest_does_not_chase_its_splits():
    """A split isolates extreme targets. So a plain tree's leaves lie further out than means of so many rows would."""
    noise = np.random.default_rng(0).normal(size=200).astype(np.float32)

    def standardised_leaves(inner):
        trees = fit(je.replicate(je.subsample(inner, fraction=0.9), n_members=200), X, noise).params.members
        weights, values = np.asarray(trees.leaf_weights), np.asarray(trees.leaf_values)
        return np.sqrt(weights[weights >= 1]) * (values[weights >= 1] - noise.mean()) / noise.std()

    assert standardised_leaves(je.tree(max_depth=3)).std() > 1.4
    assert 0.85 < standardised_leaves(je.honest(je.tree(max_depth=3))).std() < 1.15


def test_an_honest_forest_learns_and_has_rows_out_of_bag():
    model = fit(je.bagging(je.honest(je.tree(min_leaf_weight=3)), n_members=30), X, y)
    assert je.oob_evaluate(model, X, y) < 0.5 * y.var()
    assert je.evaluate(model, *regression(500, seed=1)) < 0.5 * y.var()


def test_an_honest_booster_may_stop_early():
    booster = je.boosting(je.tree(max_depth=2), n_rounds=30, learning_rate=0.3, patience=3)
    model = fit(je.honest(booster), *regression(2000))
    assert je.evaluate(model, *regression(500, seed=1)) < 0.5 * y.var()


def test_each_side_gets_a_row():
    for fraction in 0.001, 0.999:
        assert (
            fit(je.honest(je.stump(min_leaf_weight=0), fraction=fraction), X[:3], y[:3]).params.leaf_weights.sum() >= 1
        )
    np.testing.assert_allclose(fit(je.honest(je.stump()), X[:1], y[:1])(X[:2]), y[0], rtol=1e-6)


def test_what_would_not_be_honest_is_refused():
    with pytest.raises(TypeError, match=r"honest needs a tree.*mlp"):
        je.honest(je.bagging(je.mlp()))
    with pytest.raises(ValueError, match="fraction"):
        je.honest(je.tree(), fraction=1)
    learner = je.honest(je.boosting(je.stump(), n_rounds=2))
    with pytest.raises(TypeError, match="put honest inside"):
        je.fit(KEY, learner, X, y, init=fit(learner, X, y))


def test_a_leaf_with_one_row_does_not_predict_a_spread_of_0():
    model = fit(je.honest(je.tree(), fraction=0.8), *regression(1000), loss=je.losses.normal())
    assert (np.asarray(model.params.leaf_weights) == 1).any()
    assert je.evaluate(model, X, y) < je.evaluate(fit(je.constant(), X, y, loss=je.losses.normal()), X, y)
