"""Leaf numbers, checked by rebuilding predictions from them."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxens as je
from tests.helpers import classification, fit, regression

X, y = regression(200, missing=0.1)


def values_at(leaf_values, leaves):
    return np.asarray(leaf_values)[np.arange(leaves.shape[1])[None], leaves]


def test_a_forests_leaves_give_its_predictions_through_transforms():
    model = fit(je.bagging(je.subspace(je.tree(), max_features=3), n_members=4), X, y)
    leaves = je.leaf_indices(model, X)
    assert leaves.shape == (200, 4) and leaves.dtype == np.int32 and isinstance(leaves, np.ndarray)
    np.testing.assert_allclose(values_at(model.params.members.params.leaf_values, leaves).mean(1), model(X), atol=1e-5)
    np.testing.assert_array_equal(jax.jit(je.leaf_indices)(model, X), leaves)
    assert je.leaf_indices(model, X[:0]).shape == (0, 4)


def test_a_boosters_trees_come_by_round_and_class_and_unused_ones_are_marked():
    features, labels = classification(1000, 3)
    learner = je.boosting(je.tree(max_depth=3), n_rounds=200, learning_rate=0.5, patience=3)
    model = fit(learner, features, labels, loss=je.losses.softmax())
    params, leaves = model.params, je.leaf_indices(model, features)
    n_used = 3 * int(params.best_round)
    assert (leaves[:, :n_used] >= 0).all() and (leaves[:, n_used:] == -1).all() and n_used < leaves.shape[1] < 600
    steps = values_at(params.members.leaf_values.reshape(leaves.shape[1], -1), leaves[:, :n_used])
    scores = np.asarray(params.start) + 0.5 * steps.reshape(1000, -1, 3).sum(1)
    np.testing.assert_allclose(scores, je.predict_scores(model, features), atol=1e-5)


def test_an_average_lists_its_members_trees_in_order():
    frame = pd.DataFrame({"size": X[:, 0], "sign": np.where(X[:, 1] > 0, "up", "down")})
    learners = [je.stump(), je.boosting(je.stump(), n_rounds=2), je.stump(l2=3)]
    expected = np.hstack([je.leaf_indices(fit(learner, frame, y), frame) for learner in learners])
    np.testing.assert_array_equal(je.leaf_indices(fit(je.averaging(learners), frame, y), frame), expected)


def test_other_learners_are_refused_by_name():
    with pytest.raises(TypeError, match=r"needs trees.*linear\(\)"):
        je.leaf_indices(fit(je.bagging(je.linear(), n_members=2), X, y), X)
