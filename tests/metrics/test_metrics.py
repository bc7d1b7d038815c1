"""The metrics as functions, against scikit-learn, LightGBM and sums over all pairs."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as sk

from jaxens import metrics

N = 150


def rows(task, seed=0):
    """Predictions with many ties, targets, and weights of which some are 0."""
    rng = np.random.default_rng(seed)
    weights = rng.gamma(2, size=N) * (rng.random(N) > 0.1)
    if task in ("classes", "two columns"):
        k = 4 if task == "classes" else 2
        y = rng.integers(k, size=N)
        counts = rng.integers(1, 4, (N, k)) + np.eye(k)[y]
        return counts / counts.sum(1, keepdims=True), y, weights
    shape = (N, 3) if task in ("labels", "outputs") else (N,)
    if task in ("real", "outputs"):
        y = rng.normal(size=shape).round(1)
        return (y + rng.normal(size=shape)).round(1), y, weights
    y = rng.integers(2, size=shape)
    return (rng.integers(7, size=shape) + 2 * y) / 8, y, weights


def scikit_learn(name, predictions, y, weights):
    has_classes = predictions.ndim > y.ndim
    labels = predictions.argmax(1) if has_classes else (predictions > 0.5).astype(int)
    if has_classes and predictions.shape[1] == 2:
        predictions = predictions[:, 1]
    if name == "brier" and y.ndim == 2:
        return np.mean([scikit_learn(name, *column, weights) for column in zip(predictions.T, y.T, strict=True)])
    function = {
        "auc": partial(sk.roc_auc_score, multi_class="ovr"),
        "average_precision": sk.average_precision_score,
        "accuracy": sk.accuracy_score,
        "f1": partial(sk.f1_score, average="macro" if predictions.ndim == 2 else "binary"),
        "brier": sk.brier_score_loss,
        "rmse": sk.root_mean_squared_error,
        "mae": sk.mean_absolute_error,
        "r2": sk.r2_score,
    }[name]
    return function(y, labels if name in ("accuracy", "f1") else predictions, sample_weight=weights)


def all_pairs(predictions, y, weights):
    counts = y[:, None] < y[None] if not isinstance(y, tuple) else None
    if counts is None:
        (time, event), predictions = y, -predictions
        outlasts = (time[:, None] < time[None]) | ((time[:, None] == time[None]) & (event[None] == 0))
        counts = outlasts & (event[:, None] == 1)
    pairs = counts * weights[:, None] * weights[None]
    return (pairs * (1 + np.sign(predictions[None] - predictions[:, None])) / 2).sum() / pairs.sum()


OF_CLASSES = ["auc", "average_precision", "accuracy", "f1", "brier"]
CASES = [
    *itertools.product(OF_CLASSES, ["binary", "two columns", "classes", "labels"]),
    *itertools.product(["rmse", "mae", "r2"], ["real", "outputs"]),
]
EACH = [(getattr(metrics, name), "binary") for name in OF_CLASSES]
EACH += [(metric, "real") for metric in (metrics.rmse, metrics.mae, metrics.r2, metrics.concordance)]


@pytest.mark.parametrize(("name", "task"), CASES)
def test_equals_scikit_learn(name, task):
    for seed in range(3):
        predictions, y, weights = rows(task, seed)
        weights = weights if seed else None
        expected = scikit_learn(name, predictions, y, weights)
        assert getattr(metrics, name)(predictions, y, weights) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("metric", "task"), EACH, ids=repr)
def test_under_jit_and_vmap_weights_are_repeated_rows_and_bad_values_give_nan(metric, task):
    predictions, y, _ = rows(task)
    weights = np.arange(N) % 4
    expected = metric(predictions.repeat(weights), y.repeat(weights))
    all_predictions, all_y = np.tile(predictions, (4, 1)), np.tile(y * 1.0, (4, 1))
    all_predictions[1, weights == 0] = all_y[1, weights == 0] = np.nan
    all_predictions[2, 1] = all_y[3, 1] = np.nan
    values = jax.jit(jax.vmap(metric, (0, 0, None)))(all_predictions, all_y, weights)
    np.testing.assert_allclose(values, [expected, expected, np.nan, np.nan], atol=2e-6)


def test_each_knows_which_way_is_better():
    for metric, task in EACH:
        predictions, y, _ = rows(task)
        assert (metric(y * 1.0, y) > metric(predictions, y)) == metric.higher_is_better


@pytest.mark.parametrize("n", [2, 64, N])
def test_concordance_equals_the_sum_over_pairs(n):
    for seed in range(3):
        predictions, y, weights = (array[:n] for array in rows("real", seed))
        event = np.append(1, np.random.default_rng(seed).integers(2, size=n - 1))
        y[0], weights[:2] = -9, 1
        assert metrics.concordance(predictions, y, weights) == pytest.approx(all_pairs(predictions, y, weights))
        expected = all_pairs(predictions, (y, event), weights)
        assert metrics.concordance(predictions, (y, event), weights) == pytest.approx(expected)
    assert metrics.concordance(predictions, np.stack([y, event], 1), weights) == pytest.approx(expected)


@pytest.mark.parametrize("k", [1, 4, None])
def test_ndcg_equals_scikit_learn_on_scattered_queries_with_ties(k):
    rng = np.random.default_rng(0)
    predictions, y, query_weights = rng.integers(4, size=(15, 9)) / 4, rng.integers(5, size=(15, 9)), rng.random(15)
    expected = sk.ndcg_score(2**y - 1, predictions, k=k, sample_weight=query_weights)
    order = rng.permutation(y.size)
    groups = np.arange(15).repeat(9)[order]
    arguments = predictions.ravel()[order], y.ravel()[order], query_weights[groups]
    assert metrics.ndcg(k)(*arguments, groups=[f"q{each}" for each in groups]) == pytest.approx(expected)
    # Rows of weight 0 take no places, whatever they hold.
    extras = ([9.0, np.nan], [3, np.nan], [0, 0])
    padded = [np.append(array, extra) for array, extra in zip(arguments, extras, strict=True)]
    traced = jax.jit(metrics.ndcg(k))(*padded, groups=np.append(groups, [0, 99]) * 1000)
    assert traced == pytest.approx(expected, abs=1e-6)


def test_equals_lightgbm():
    lightgbm = pytest.importorskip("lightgbm")
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 12, 40)
    groups = np.arange(40).repeat(sizes)
    relevance = rng.integers(4, size=len(groups)) * (groups % 5 > 0)
    scores, weights = rng.normal(size=len(groups)) + relevance, rng.gamma(2, size=len(groups))
    # LightGBM forgets to weight the 1 that it adds for a query with no relevant row.
    weights[np.bincount(groups, relevance)[groups] == 0] = 1

    def theirs(name, scores, y, **settings):
        dataset = lightgbm.Dataset(scores[:, None], y, weight=weights, group=sizes, init_score=scores)
        booster = lightgbm.Booster({"objective": "l2", "metric": name, "verbose": -1, **settings}, dataset)
        return pytest.approx(booster.eval_train()[0][2], abs=1e-6)

    assert metrics.ndcg(5)(scores, relevance, weights, groups=groups) == theirs("ndcg", scores, relevance, eval_at=5)
    for metric in (metrics.auc, metrics.average_precision):
        assert metric(scores.round(), relevance > 0, weights) == theirs(metric.name, scores.round(), relevance > 0)


def test_undefined_values_are_nan():
    predictions, _, weights = rows("binary")
    for metric in (metrics.auc, metrics.average_precision, metrics.concordance, metrics.r2):
        for label in (0, 1):
            assert np.isnan(metric(predictions, np.full(N, label), weights))
    assert np.isnan(metrics.f1(predictions / 4, np.zeros(N, int)))
    predictions, y, _ = rows("classes")
    assert np.isnan(metrics.auc(predictions, y, y != 2))


def test_host_doubles_keep_their_digits():
    predictions, y, _ = rows("binary")
    assert metrics.auc(1 + 1e-12 * predictions, y) == metrics.auc(predictions, y)
    assert metrics.rmse(predictions + 1e9, y + 1e9) == pytest.approx(metrics.rmse(predictions, y * 1.0))
    assert metrics.auc(jnp.asarray(predictions), y).dtype == jnp.result_type(float)


def test_the_scale_of_the_weights_does_not_matter():
    for metric, task in EACH:
        predictions, y, weights = map(np.float32, rows(task))
        for scale in (1e-30, 1e30):
            assert metric(predictions, y, scale * weights) == pytest.approx(metric(predictions, y, weights), abs=1e-5)


def test_zeros_of_both_signs_are_tied():
    assert metrics.auc([-0.0, 0.0], [0, 1]) == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.auc([0, 1], [0.2, 0.7]), "for auc, y must be a class, 0 or 1.*but row 0 is 0.2"),
        (lambda: metrics.auc([0.2, 0.7], ["no", "yes"]), r"je.evaluate\(model, X, y"),
        (lambda: metrics.auc([0.2, 0.7], [0, 1, 1]), "lengths must match"),
        (lambda: metrics.auc([0.2, 0.7], [0, 1], [1, -1]), "not negative"),
        (lambda: metrics.auc([], []), "at least one row"),
        (lambda: metrics.accuracy([-2.0, 3.0], [0, 1]), "must be probabilities"),
        (lambda: metrics.f1(np.eye(3), [0, 1, 3]), "a class from 0 to 2"),
        (lambda: metrics.rmse(np.eye(2), [0, 1]), "one prediction for each target"),
        (lambda: metrics.concordance([1, 2], ([1, 2], [0, 2])), "event must be 0 or 1"),
        (lambda: metrics.ndcg(2)([0.2, 0.7], [0, 1]), "pass groups="),
        (lambda: metrics.ndcg(2)([0.2, 0.7], [0, -1], groups=[0, 0]), "relevance from 0"),
        (lambda: metrics.ndcg(0), "k must be at least 1"),
        (lambda: metrics.custom(sk.r2_score, higher_is_better=True), 'metric="r2"'),
        (lambda: metrics.custom(lambda p, y, w: p - y, higher_is_better=True)([1, 2], [1, 2]), "one number"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_custom_metric_gets_group_codes_and_no_nan_from_rows_of_weight_zero():
    def worst_group(predictions, y, weights, groups):
        return jax.ops.segment_sum(weights * abs(predictions - y), groups, len(y)).max()

    metric = metrics.custom(worst_group, higher_is_better=False, uses_groups=True)
    assert metric([1, 2, 4, np.nan], [0, 0, 0, 0], [3, 1, 1, 0], groups=list("aabb")) == 5


@pytest.mark.slow
def test_float32_is_accurate_on_millions_of_rows():
    rng = np.random.default_rng(0)
    n = 3_000_000
    y = (rng.random(n) < 0.01).astype(np.float32)
    predictions = np.float32(1 / (1 + np.exp(-rng.normal(size=n) - y))).round(4)
    weights = rng.gamma(2, size=n).astype(np.float32)
    for name in [*OF_CLASSES, "rmse", "mae", "r2", "concordance"]:
        expected = scikit_learn(name.replace("concordance", "auc"), *np.float64([predictions, y, weights]))
        assert getattr(metrics, name)(predictions, y, weights) == pytest.approx(expected, rel=1e-5)
    # One huge query among many small ones.
    groups = np.maximum(np.arange(n) // 10, 100_000)
    exact = metrics.ndcg(5)(np.float64(predictions), y, weights, groups=groups)
    assert metrics.ndcg(5)(predictions, y, weights, groups=groups) == pytest.approx(exact, rel=1e-5)
