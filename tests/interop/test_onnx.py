"""onnxruntime gives what `predict` does."""

import datetime
import json
import os
import subprocess
import sys
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from jax import lax
from onnx.reference import ReferenceEvaluator

import jaxens as je
from jaxens.core.platforms import lowering_for
from jaxens.interop.onnx_graph import protobuf
from jaxens.storage.archive import FORMAT_VERSION
from jaxens.trees.nodes import Nodes
from tests.helpers import classification, fit, regression
from tests.storage.kinds import COUNTS, FRAME, KINDS, LABELS, NEEDED, POSITIVE, REAL, SAVED, THREE, TWO

losses, slow = je.losses, pytest.mark.slow
REFUSED = {"neighbors", "embedding"}
QUICK = {"constant", "tree", "forest", "boosting", "joint_boosting", "scheduled_boosting", "adaboost", "linear"}
QUICK |= {"oblique_forest", "deep_ensemble", "target_encode", "voting", "selection", "isotonic", "ranker", "multilabel"}
SHALLOW, FEW = je.tree(max_depth=3), {"n_rounds": 4}


@cache
def saved(name):
    return je.load(SAVED / f"format_{FORMAT_VERSION}" / f"{name}.npz", NEEDED)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(model, path):
    """The graph as a function of what `encode` gives, and its metadata."""
    je.to_onnx(model, path)
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["jaxens"])
    return lambda X: session.run(["predictions"], {"X": np.asarray(X, metadata["dtype"])})[0], metadata


def assert_matches(model, X, path, tolerance=1e-5):
    run, _ = exported(model, path)
    expected = model(X)
    for rows in (slice(None), slice(1), slice(0)):
        np.testing.assert_allclose(run(X[rows]), expected[rows], tolerance, tolerance, strict=True)


def hard_rows(model, X):
    """The rows of `X`, and copies in which one cell is an odd value, a threshold or a neighbour of one."""
    odd = [np.nan, np.inf, -np.inf, -1, 0.5, 300, -0.0, 1e-40]
    cells = [(column, value) for column in range(X.shape[1]) for value in odd]
    for nodes in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Nodes)):
        if isinstance(nodes, Nodes):
            is_split = np.isfinite(nodes.threshold) & (np.asarray(nodes.feature) < X.shape[1])
            columns, thresholds = np.asarray(nodes.feature)[is_split], np.asarray(nodes.threshold)[is_split]
            for values in (thresholds, np.nextafter(thresholds, np.inf), np.nextafter(thresholds, -np.inf)):
                cells += zip(columns, values, strict=True)
    columns, values = map(np.array, zip(*cells * 8, strict=True))
    changed = X[np.random.default_rng(0).integers(len(X), size=len(values))]
    changed[np.arange(len(values)), columns] = values
    return np.concatenate([X, changed])


def assert_matches_on_hard_rows(model, path, tolerance=1e-5):
    assert_matches(model, hard_rows(model, je.encode(model, FRAME)), path, tolerance)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else slow) for name in KINDS if name not in REFUSED]
)
def test_each_saved_kind(name, path):
    assert_matches_on_hard_rows(saved(name), path)


@pytest.mark.core
@pytest.mark.parametrize("name", ["oblique_forest", "isotonic"])
def test_loops_and_searches_whose_jaxprs_differ_between_releases(name, path):
    run, _ = exported(saved(name), path)
    expected = np.loadtxt(SAVED / f"format_{FORMAT_VERSION}" / f"{name}.txt")
    np.testing.assert_allclose(run(je.encode(saved(name), FRAME[:20])), expected, atol=1e-5)


COMPOSITIONS = {
    "tree for each class": (je.boosting(je.bootstrap(je.subspace(SHALLOW)), **FEW), THREE, losses.softmax()),
    "oblique booster": (je.boosting(je.oblique_tree(max_depth=2), **FEW), REAL, None),
    "boosted lines": (je.boosting(je.standardize(je.linear()), **FEW), TWO, losses.logistic()),
    "sorted quantiles": (je.boosting(SHALLOW, **FEW), REAL, losses.quantile([0.1, 0.5, 0.9])),
    "weighted median": (je.adaboost(SHALLOW, **FEW), REAL, None),
    "adaboost of classes": (je.adaboost(SHALLOW, **FEW), THREE, losses.softmax()),
    "pooled moments": (je.bagging(je.tree(min_leaf_weight=9), n_members=3), 1e9 + REAL, losses.normal()),
    "pooled counts": (je.bagging(je.boosting(je.stump(), **FEW), n_members=2), COUNTS, losses.negative_binomial()),
    "pooled scores": (je.bagging(SHALLOW, n_members=3, combine="scores"), POSITIVE, losses.gamma()),
    "forest of several labels": (je.random_forest(n_members=2), LABELS, losses.logistic()),
    "calibrated labels": (je.calibrate(je.linear(), folds=2), LABELS, losses.logistic()),
    "several targets": (je.random_forest(n_members=2), np.c_[REAL, COUNTS], None),
    "encoded classes": (je.target_encode(SHALLOW, min_levels=2), THREE, losses.softmax()),
    "learner as meta": (
        je.stacking([SHALLOW, je.constant()], meta=je.linear(), folds=2, passthrough=True, use_scores=True),
        TWO,
        losses.logistic(),
    ),
}


@slow
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions(name, path):
    learner, y, loss = COMPOSITIONS[name]
    assert_matches_on_hard_rows(fit(learner, FRAME, y, loss=loss), path)


@slow
def test_auto(path):
    X, y = classification(150, missing=0.1)
    frame = pd.DataFrame(X).add_prefix("x").assign(id=[f"level {row % 70}" for row in range(150)])
    model = fit(je.auto(), frame, y, loss=losses.logistic())
    assert_matches(model, je.encode(model, frame), path)


@slow
def test_frozen_models_that_share_a_batch_or_name_columns(path):
    first, second = (fit(je.tree(max_depth=2, l2=l2), FRAME, REAL) for l2 in (1.0, 9.0))
    encoded = fit(je.target_encode(SHALLOW, categorical=["town"], min_levels=2), FRAME, REAL)
    model = fit(je.averaging([je.frozen(first), je.frozen(second), je.frozen(encoded)]), FRAME, REAL)
    assert_matches_on_hard_rows(model, path)


@slow
@pytest.mark.parametrize("name", ["forest", "oblique_forest"])
def test_softened_forests(name, path):
    assert_matches_on_hard_rows(je.soften(saved(name), temperature=0.1), path)


@slow
def test_members_that_are_mapped_as_on_an_accelerator(path):
    model = fit(je.cross_fit(je.averaging([je.tree(max_depth=2, l2=l2) for l2 in (1.0, 9.0)]), folds=2), FRAME, REAL)
    with lowering_for("gpu"):
        for each in (model, *map(saved, ["oblique_forest", "forest", "boosting", "softened"])):
            assert_matches_on_hard_rows(each, path)


def test_sets_of_many_levels(path):
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(0, 100, 1500), rng.choice([-7, 0.25, 3, 40, np.nan], 1500)].astype(np.float32)
    y = rng.normal(size=100)[X[:, 0].astype(int)] + np.isnan(X[:, 1]) + (X[:, 1] == 3)
    model = fit(je.tree(max_depth=5, categorical=[0, 1]), X, y)
    assert np.asarray(model.params.nodes.levels)[:, 2].any()
    assert_matches(model, hard_rows(model, X), path)


def test_a_set_of_thousands_of_codes_is_a_short_chain(path):
    xgboost, _ = map(pytest.importorskip, ("xgboost", "treelite"))
    X = np.resize(np.float32([0, 1, 2, 3, 4, 5000, np.nan]), (700, 1))
    y = np.resize([0, 1, 5, 1, 0, 3, 5], 700)
    source = xgboost.XGBRegressor(n_estimators=3, n_jobs=1, feature_types=["c"], enable_categorical=True).fit(X, y)
    model = je.import_model(source)
    assert_matches(model, np.r_[X[:7], np.float32([[5], [4999], [5001], [9999], [10000], [-1]])], path)
    (trees,) = (node for node in onnx.load(path).graph.node if node.op_type == "TreeEnsembleRegressor")
    assert len(onnx.helper.get_node_attr_value(trees, "nodes_nodeids")) < 200


def test_columns_of_numeric_levels_are_written_in_one_step(path):
    X = np.random.default_rng(0).choice(np.float32([2, 5, 9]), (60, 12))
    model = fit(je.tree(max_depth=3, categorical=list(range(1, 12))), X, X.sum(1))
    assert_matches(model, hard_rows(model, X), path)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Concat") < 6


def test_missing_values_and_each_infinity_have_their_own_leaves(path):
    X = np.tile(np.float32([np.nan, np.inf, -np.inf, 0, 1e-9, 3.0e38, 3.2e38]), 3)[:, None]
    y = np.tile(np.arange(7.0), 3)
    run, _ = exported(fit(je.tree(), X, y), path)
    np.testing.assert_allclose(run(X), y, atol=1e-5)


@pytest.mark.parametrize("threshold", [0, -1e-45])
def test_subnormal_numbers_are_zero(threshold, path):
    model = fit(je.stump(), np.float32([[-1], [1]]), np.float32([0, 1]))
    nodes = model.params.nodes.replace(threshold=jnp.asarray(np.float32([threshold, np.inf, np.inf])))
    assert_matches(model.replace(params=model.params.replace(nodes=nodes)), np.float32([[-1e-40], [0], [1e-40]]), path)


def test_shifted_features_and_targets_keep_their_digits(path):
    X, y = 1.7e9 + np.arange(100.0)[:, None], 1e9 + (np.arange(100) >= 50)
    run, metadata = exported(fit(je.stump(), X, y), path)
    assert metadata["dtype"] == "float64"
    np.testing.assert_array_equal(run(X), y)


@slow
def test_a_median_that_is_a_target_is_rounded_to_float32(path):
    model = fit(SHALLOW, FRAME, COUNTS + 0.99, loss=losses.absolute_error())
    run, _ = exported(model, path)
    np.testing.assert_allclose(run(je.encode(model, FRAME)), model(FRAME).astype(np.float32), 1e-5, strict=True)


def test_levels_that_float32_would_merge(path):
    frame = pd.DataFrame({"id": np.tile(2**60 + np.arange(3), 8), "code": np.repeat([0.1, 2.0**25], 12)})
    model = fit(je.tree(categorical=["id", "code"]), frame, np.arange(24) % 3 + 10.0 * (np.arange(24) >= 15))
    frame.loc[0], frame.loc[23, "code"] = {"id": 2**60 + 7, "code": 0.1}, 2.0**25 + 1
    with pytest.warns(UserWarning, match="jit will round"):
        X = je.encode(model, frame)
    run, _ = exported(model, path)
    np.testing.assert_allclose(run(X), model(frame), atol=1e-5)


@pytest.mark.parametrize(
    "learner",
    [
        je.boosting(SHALLOW, **FEW),
        pytest.param(je.averaging([je.oblique_tree(max_depth=2), je.mlp(hidden=(3,), n_epochs=1)]), marks=slow),
    ],
    ids=["trees", "dense"],
)
def test_a_model_fitted_under_x64(learner, path):
    with jax.enable_x64():
        model = fit(learner, FRAME, THREE, loss=losses.softmax())
    assert_matches_on_hard_rows(model, path, tolerance=1e-10)


def test_the_mode_of_jax_does_not_change_the_file(path):
    je.to_onnx(saved("boosting"), path)
    contents = path.read_bytes()
    with jax.enable_x64(), jax.disable_jit(), jax.debug_nans(True), jax.numpy_dtype_promotion("strict"):
        je.to_onnx(saved("boosting"), path)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("change", [{"best_round": 0}, {"best_round": 1}, {"step_sizes": np.nan}])
def test_rounds_that_are_left_out_or_failed(change, path):
    model = saved("joint_boosting")
    fields = {name: jnp.full_like(getattr(model.params, name), value) for name, value in change.items()}
    assert_matches_on_hard_rows(model.replace(params=model.params.replace(**fields)), path)


def test_a_stack_of_trees_is_one_operator_that_onnx_itself_can_run(path):
    model = saved("scheduled_boosting")
    je.to_onnx(model, path)
    assert [node.op_type for node in onnx.load(path).graph.node].count("TreeEnsembleRegressor") == 1
    X = je.encode(model, FRAME)
    np.testing.assert_allclose(ReferenceEvaluator(str(path)).run(None, {"X": X})[0], model(X), atol=1e-5)


@cache
def plain_model():
    return fit(je.frozen(lambda X: X[:, 0]), *regression(10))


def model_of(function):
    return plain_model().replace(learner=je.frozen(function))


def _activations(X):
    names = "relu", "relu6", "elu", "selu", "gelu", "silu", "softplus", "leaky_relu", "hard_tanh", "log_softmax"
    return [*(getattr(jax.nn, name)(X) for name in names), jax.nn.gelu(X, approximate=False)]


def _arithmetic(X):
    return [jnp.sign(X), X**-2, X % 0.3, abs(X) ** 1.5, lax.rsqrt(X), jnp.expm1(X), lax.clamp(-1.0, X, 1.0), jnp.sin(X)]


def _integers(X):
    whole = (100 * X).astype(jnp.int32)
    shifted = whole >> 3, -whole >> (whole & 63), (whole.astype(jnp.uint32) >> (whole & 63).astype(jnp.uint32)) % 999
    return [
        *shifted,
        whole // 7,
        whole % 7,
        whole & 5,
        whole.astype(jnp.uint8) * 3,
        (X > 0) < (X > 1),
        (X > 0) ^ (X < 1),
    ]


def _along_axes(X):
    cube = X[:, :, None] * X[:, None, ::-1]
    products = jnp.einsum("nij,nkj->nki", cube, cube + 1)
    return [X.max(1), X.argmin(1), X.prod(1), lax.cumsum(X, 1, reverse=True), jnp.sort(X), (X > 0).all(1), products]


def _indexing(X):
    index, table = jnp.nan_to_num(3 * X).astype(jnp.int32), jnp.arange(12.0).reshape(3, 4)
    found = table.at[index[:, 0], index[:, 1]].get(mode="fill", fill_value=-1), table[:, index[:, 2]].T
    return [*found, jnp.take_along_axis(X, index, 1), jnp.pad(X, ((0, 0), (1, 2))), X.at[:, 1].set(X[:, 3])]


def _control_flow(X):
    def halvings(x):
        return lax.while_loop(lambda state: state[0] > 0.1, lambda state: (state[0] / 2, state[1] + 1), (x, 0))[1]

    branched = lax.map(lambda row: lax.cond(row[0] > 0, jnp.cos, jnp.negative, row), X)
    _, running = lax.scan(lambda total, x: (total + x, total), X[:, 0], X.T, reverse=True)
    return [jax.vmap(jax.vmap(halvings))(jnp.minimum(X, 9)), branched, running.T, jax.checkpoint(jnp.cos)(X)]


@slow
@pytest.mark.parametrize("function", [_activations, _arithmetic, _integers, _along_axes, _indexing, _control_flow])
def test_a_users_function(function, path):
    X, _ = regression(100, missing=0.05)
    X[:3, 0] = 0, 1e-10, -30
    model = model_of(lambda X: jnp.hstack([each.reshape(len(X), -1).astype(float) for each in function(X)]))
    assert_matches(model, X, path)


def test_rows_that_are_not_flat(path):
    X = np.random.default_rng(0).normal(size=(9, 2, 3)).astype(np.float32)
    assert_matches(fit(je.frozen(lambda X: X[:, 1].sum(1)), X, np.zeros(9)), X, path)


def test_the_metadata_is_enough_to_encode_a_row(path):
    model = saved("forest")
    _, metadata = exported(model, path)

    def encode(column, value):
        if "levels" in column:
            return dict(zip(column["levels"], column["values"], strict=True)).get(value, np.nan)
        return value.timestamp() - column["origin"] if column["content"] == "dates" else value

    X = [[encode(column, row[column["name"]]) for column in metadata["columns"]] for row in FRAME.to_dict("records")]
    np.testing.assert_array_equal(np.array(X, metadata["dtype"]), je.encode(model, FRAME), strict=True)
    assert (metadata["version"], metadata["loss"], metadata["classes"]) == (1, "logistic", ["no", "yes"])


def test_levels_that_json_lacks_are_found_by_their_text(path):
    frame = pd.DataFrame({"band": pd.cut(np.arange(9), 3)})
    model = fit(je.constant(), frame, np.arange(9.0))
    (column,) = exported(model, path)[1]["columns"]
    values = dict(zip(column["levels"], column["values"], strict=True))
    np.testing.assert_array_equal([[values[str(band)]] for band in frame.band], je.encode(model, frame))


def test_any_name_level_or_label_fits_in_the_metadata(path):
    texts, days = ['"}\n\0', "1", "\ud800", "NaN"], [datetime.date(2024, 1, day) for day in (1, 2)]
    frame = pd.DataFrame({"X": pd.Series(texts, dtype=object), ("a", 1): 0.0, 7: 1.0})
    _, metadata = exported(fit(je.constant(), frame, days * 2, loss=losses.logistic()), path)
    assert [column["name"] for column in metadata["columns"]] == ["X", "('a', 1)", 7]
    assert metadata["columns"][0]["levels"] == sorted(texts)
    assert metadata["classes"] == ["2024-01-01", "2024-01-02"]


def spectrum(X):
    return abs(jnp.fft.fft(X))[:, 0]


def noisy(X):
    return X[:, 0] + jax.random.normal(jax.random.key(0))


def halved(X):
    return X[:, 0].astype(jnp.bfloat16) / 2


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: saved("neighbors"), TypeError, r"cannot export neighbors\(\)"),
        (lambda: model_of(saved("neighbors")), TypeError, r"cannot export neighbors\(\)"),
        (
            lambda: fit(je.averaging([je.frozen(spectrum), je.constant()]), *regression(10)),
            TypeError,
            r"cannot export frozen\(spectrum\): it uses (the JAX operation|arrays of complex)",
        ),
        (lambda: model_of(noisy), TypeError, r"frozen\(noisy\): it uses random numbers"),
        (lambda: model_of(halved), TypeError, r"frozen\(halved\): it uses arrays of bfloat16"),
        (lambda: saved("split_conformal"), TypeError, "what fit returned"),
        (lambda: saved("linear").replace(valid=jnp.array(False)), ValueError, "not valid"),
        (lambda: jax.tree.map(lambda leaf: leaf[None], saved("linear")), ValueError, "stack of models"),
    ],
)
def test_a_refusal_says_why_and_leaves_the_old_file(make, error, message, path):
    path.write_text("old")
    with pytest.raises(error, match=message):
        je.to_onnx(make(), path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_a_traced_model_is_refused(path):
    with pytest.raises(TypeError, match="under a trace"):
        jax.jit(lambda model: je.to_onnx(model, path))(saved("linear"))


@pytest.mark.parametrize("name", ["quantile_forest", "oblique_forest"])
def test_a_file_that_would_be_too_large_is_refused(name, path, monkeypatch):
    je.to_onnx(saved(name), path)
    monkeypatch.setattr(protobuf, "MAX_BYTES", path.stat().st_size - 1)
    with pytest.raises(ValueError, match="at most 2 GB"):
        je.to_onnx(saved(name), path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        je.to_onnx(saved("constant"), path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_a_read_only_file_or_a_folder_is_not_replaced(path):
    path.touch(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        je.to_onnx(saved("constant"), path)
    with pytest.raises(IsADirectoryError):
        je.to_onnx(saved("constant"), path.parent)


@slow
def test_without_the_extra_only_the_call_fails():
    code = "import sys; sys.modules['onnx'] = None; from jaxens import to_onnx; print('found'); to_onnx(None, '')"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "found\n"
    assert 'pip install "jaxens[onnx]"' in result.stderr
