"""SHAP values, importances and partial dependence."""

import itertools
import math

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor

import jaxens as je
from tests.helpers import KEY, fit, regression

explain, losses = je.explain, je.losses
X, Y = regression(150, missing=0.1)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(d=np.array(list("uvwxyz"))[np.arange(150) % 6])
Y = Y + np.arange(150) % 2
THREE = np.digitize(Y, [0, 1])


def brute_force(tree, row):
    """The definition: a weighted sum over all subsets of the columns."""
    nodes, n = jax.device_get(tree.nodes), len(row)
    values, weights = np.asarray(tree.leaf_values, float), np.asarray(tree.leaf_weights, float)

    def expect(node, known):
        left, column = nodes.left[node], nodes.feature[node]
        if left <= 0:
            return values[-left], weights[-left]
        (low, low_weight), (high, high_weight) = expect(left, known), expect(left + 1, known)
        share = high_weight / max(low_weight + high_weight, 1e-30)
        if column in known:
            value = row[column]
            share = nodes.missing_right[node] if np.isnan(value) else value > nodes.threshold[node]
            if column == 3:
                share ^= bool(nodes.levels[node, 0] >> int(value) + 1 & 1)
        return low + share * (high - low), low_weight + high_weight

    return [
        sum(
            (expect(0, {*known, column})[0] - expect(0, known)[0]) / (n * math.comb(n - 1, size))
            for size in range(n)
            for known in itertools.combinations(set(range(n)) - {column}, size)
        )
        for column in range(n)
    ]


@pytest.mark.core
@pytest.mark.parametrize(
    ("learner", "y", "loss"),
    [
        (je.tree(), Y, None),
        (je.tree(max_depth=4, min_leaf_weight=9), THREE, losses.softmax()),
        (je.oblivious_tree(), Y, None),
    ],
    ids=["deep", "classes", "oblivious"],
)
def test_shap_values_are_those_of_brute_force(learner, y, loss):
    model = fit(learner, FRAME, y, loss=loss, weights=1 + np.arange(150) % 3)
    rows = je.encode(model, FRAME[:8])
    expected = [brute_force(model.params, row) for row in rows]
    np.testing.assert_allclose(explain.shap_values(model, FRAME[:8]).values, expected, atol=2e-5)
    np.testing.assert_allclose(jax.jit(explain.shap_values)(model, rows).values, expected, atol=2e-5)


SHALLOW = je.tree(max_depth=2)
SUMS = {
    "boosting": (
        je.gradient_boosting(n_rounds=20, max_depth=3, learning_rate=0.9, patience=2),
        THREE,
        losses.softmax(),
    ),
    "joint": (je.boosting(je.subspace(SHALLOW), n_rounds=3, joint=True), THREE, losses.softmax()),
    "far-target": (je.boosting(je.bagging(SHALLOW, n_members=2), n_rounds=3), 1e9 + Y.astype(float), None),
    "encoded": (je.target_encode(je.boosting(SHALLOW, n_rounds=2), min_levels=2), THREE, losses.softmax()),
    "bagged-boosters": (
        je.bagging(je.boosting(SHALLOW, n_rounds=2), n_members=2, combine="scores"),
        Y > 0,
        losses.logistic(),
    ),
    "forest": (je.standardize(je.random_forest(n_members=3)), Y > 0, losses.logistic()),
    "votes": (je.bagging(SHALLOW, n_members=3, combine="vote"), THREE, losses.softmax()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SUMS)
def test_shap_values_add_up_to_the_score_or_the_prediction(name):
    learner, y, loss = SUMS[name]
    model = fit(learner, FRAME, y, loss=loss)
    shap = explain.shap_values(model, FRAME)
    expected = (je.predict if name in ("forest", "votes") else je.predict_scores)(model, FRAME)
    assert shap.values.shape[:2] == FRAME.shape and shap.names == tuple(FRAME)
    np.testing.assert_allclose(shap.base_value + shap.values.sum(1), expected, atol=2e-5, rtol=0)


def test_gain_importance_is_scikit_learns_for_a_tree_and_follows_a_subspace():
    X, y = regression(200)
    peer = DecisionTreeRegressor(max_depth=4, min_samples_leaf=10).fit(X, y)
    ours = explain.gain_importance(fit(je.tree(max_depth=4, min_leaf_weight=10), X, y))
    np.testing.assert_allclose(ours.values, peer.feature_importances_, atol=1e-5)
    for learner in je.boosting(je.subspace(je.stump()), n_rounds=9), je.adaboost(je.stump(), n_rounds=3):
        assert explain.gain_importance(fit(learner, X, X[:, 2] > 0, loss=losses.logistic())).values[2] > 0.9


def test_a_boosters_gains_are_lightgbms():
    from lightgbm import LGBMClassifier

    X, y = regression(300)
    X, settings = X.round(1), {"max_depth": 2, "learning_rate": 0.5}
    peer = LGBMClassifier(n_estimators=5, min_child_samples=20, min_data_in_bin=1, verbose=-1, **settings).fit(X, y > 0)
    model = fit(
        je.gradient_boosting(n_rounds=5, l2=0, min_leaf_weight=20, max_features=None, **settings),
        X,
        y > 0,
        loss=losses.logistic(),
    )
    gains = peer.booster_.feature_importance("gain")
    np.testing.assert_allclose(explain.gain_importance(model).values, gains / gains.sum(), atol=0.01)


def test_shuffling_a_column_of_a_line_costs_twice_its_variance():
    X = np.random.default_rng(0).normal(size=(4000, 3))
    y, counts = X @ [1, 2, 0], np.arange(4000) % 4 > 0
    model, X[~counts] = fit(je.linear(l2=0), X, y), 1e6
    importance = explain.permutation_importance(KEY, model, X, y, counts)
    np.testing.assert_allclose(importance.values, [2, 8, 0], rtol=0.06, atol=1e-5)
    assert 0 < importance.spread[1] < 0.5


def test_out_of_bag_importance_gives_noise_no_credit():
    frame = FRAME.assign(noise=np.random.default_rng(1).normal(size=150))
    model = fit(je.random_forest(n_members=30), frame, Y)
    seen, unseen = (explain.permutation_importance(KEY, model, frame, Y, out_of_bag=each) for each in (False, True))
    assert abs(unseen.values[4]) < 0.05 < seen.values[4] < unseen.values[0]


def test_partial_dependence_follows_a_known_function_of_numbers_levels_and_dates():
    row = np.arange(60)
    days = np.datetime64("2024-03-01") + row % 4
    frame = pd.DataFrame({"x": row / 10, "kind": np.array(list("pqr"))[row % 3], "day": days})
    model = fit(je.linear(l2=1e-3), frame, y := 2 * frame.x + 5 * (frame.kind == "q") + row % 4)
    curve = explain.partial_dependence(model, frame, "x", grid=[0, 10], weights=row < 30)
    np.testing.assert_allclose(curve.individual, (y - 2 * frame.x).to_numpy()[:, None] + [0, 20], atol=0.01)
    np.testing.assert_allclose(curve.average, curve.individual[:30].mean(0), rtol=1e-5)
    for column, grid, steps in ("kind", list("pqr"), [5, -5]), ("day", days[:4], [1, 1, 1]):
        for given in None, grid:
            curve = explain.partial_dependence(model, frame, column, grid=given)
            np.testing.assert_array_equal(curve.grid, grid)
            np.testing.assert_allclose(np.diff(curve.average), steps, atol=0.01)
    with pytest.raises(ValueError, match="'s', which is no level"):
        explain.partial_dependence(model, frame, "kind", grid=["s"])
