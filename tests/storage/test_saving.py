"""Saved models open whole, and bad files are refused."""

import dataclasses
import io
import json
import pickle
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxens as je
from tests.helpers import KEY, fit
from tests.storage.kinds import FRAME, GROUPS, KINDS, NEEDED, REAL, SAVED, cauchy, fitted, worst_error

FILES = sorted(SAVED.glob("*/*.npz"))
FOREST = SAVED / "format_1" / "forest.npz"


def assert_same(first, second):
    assert repr(first) == repr(second)
    for ours, theirs in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        assert ours.dtype == theirs.dtype
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes() and ours.shape == theirs.shape


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=[pytest.mark.core][: "ing" in path.stem], id=f"{path.parent.name}-{path.stem}")
        for path in FILES
    ],
)
def test_a_released_file_predicts_as_it_did_and_survives_another_save(path, tmp_path):
    model, expected = je.load(path, NEEDED), np.loadtxt(path.with_suffix(".txt"))
    np.testing.assert_allclose(model(FRAME[:20]), expected, rtol=0, atol=1e-5 * (1 + np.ptp(expected)))
    je.save(model, tmp_path / "again")
    assert_same(je.load(tmp_path / "again", NEEDED), model)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_a_new_model_comes_back_whole(name, tmp_path):
    je.save(model := fitted(name), tmp_path / "model.npz")
    loaded = je.load(tmp_path / "model.npz", NEEDED)
    np.testing.assert_array_equal(loaded(FRAME), model(FRAME))
    assert_same(loaded.params, model.params)
    if name not in ("scheduled_boosting", "network"):  # optax's closures do not pickle
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(FRAME), model(FRAME))


def test_a_loaded_model_keeps_its_names_labels_and_diagnostics_and_can_be_continued():
    model = je.load(FOREST)
    assert model.feature_names == tuple(FRAME) and model.classes.tolist() == ["no", "yes"]
    assert model.levels["town"] == ("b", "c", "d", "Århus")
    assert np.isfinite(je.oob_predict(model, FRAME)).sum() > 30
    assert len(fit(model.learner, FRAME, KINDS["forest"][1], init=model).params.member_weights) == 6


def test_a_saved_model_still_recognises_its_training_rows():
    """So the hashes, which are part of the format, have not changed."""
    forest, booster = (je.load(SAVED / "format_2" / f"{name}.npz") for name in ("forest", "boosting"))
    assert np.isfinite(je.oob_evaluate(forest, FRAME, KINDS["forest"][1]))
    with pytest.raises(ValueError, match="in their order"):
        je.oob_predict(forest, FRAME[::-1])
    with pytest.warns(UserWarning, match="trained on about 90%"):
        je.split_conformal(booster, FRAME, KINDS["boosting"][1])


def test_a_loaded_booster_keeps_its_metric_and_needs_a_custom_one_only_to_go_on():
    ranked = je.load(SAVED / "format_4" / "ndcg_history.npz")
    value = je.evaluate(ranked, FRAME, KINDS["ndcg_history"][1], groups=GROUPS["ndcg_history"], metric="ndcg@3")
    assert ranked.learner.metric.name == "ndcg@3" and ranked.params.train_metric[-1] == pytest.approx(value)
    path = SAVED / "format_4" / "custom_metric.npz"
    with pytest.raises(ValueError, match="needs your function 'worst_error'"):
        fit(je.load(path).learner, FRAME, REAL)
    model = je.load(path, [worst_error])
    history = fit(model.learner, FRAME, REAL, init=model).params.train_metric
    np.testing.assert_array_equal(history[:3], model.params.train_metric)


def test_a_function_is_needed_only_when_it_is_called():
    path = SAVED / "format_1" / "scheduled_boosting.npz"
    with pytest.raises(ValueError, match=r"functions=\{'cauchy'"):
        je.evaluate(je.load(path), FRAME, REAL)
    model = je.load(path, {"cauchy": cauchy})
    np.testing.assert_allclose(je.evaluate(model, FRAME, REAL), model.params.train_loss[-1], rtol=1e-5)
    with pytest.raises(ValueError, match=r"cannot load .* your function 'apply'"):
        je.load(SAVED / "format_1" / "network.npz")
    with pytest.raises(ValueError, match="your class 'Line'"):
        je.load(SAVED / "format_1" / "averaging.npz")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Module:
    level: jax.Array


class Mean(je.Learner):
    def fit(self, key, prepared, data, loss):
        return Module(data.y.mean())

    def predict(self, params, X):
        return jnp.full(len(X), params.level)


def test_lambdas_own_classes_and_frozen_models_are_saved(tmp_path):
    X, functions = np.arange(4.0)[:, None], {"predict": lambda X: X[:, 0], "predict_2": lambda X: 2 * X[:, 0]}
    members = [*map(je.frozen, [*functions.values(), fit(je.constant(), X, X)]), Mean()]
    je.save(fit(je.averaging(members), X, X), tmp_path / "model")
    model = je.load(tmp_path / "model", functions | {"Mean": Mean, "Module": Module})
    np.testing.assert_allclose(model(X), 0.75 * X[:, 0] + 0.75)


def test_a_stack_of_models_and_odd_labels_are_saved(tmp_path):
    frame = pd.DataFrame({("a", 1): [0.0, 1], 7: [1.0, np.inf]})
    for labels in np.array([b"\xff", b"a"]), np.array(["2024-01-01", "2025-01-01"], "datetime64[D]"), [True, False]:
        je.save(fit(je.stump(), frame, labels, loss=je.losses.logistic()), tmp_path / "model")
        np.testing.assert_array_equal(je.predict_labels(je.load(tmp_path / "model"), frame), labels)
    stack = jax.vmap(lambda y: fit(je.stump(), frame, y))(jnp.eye(2))
    je.save(stack, tmp_path / "model")
    assert_same(je.load(tmp_path / "model"), stack)


def test_precision_is_never_lost(tmp_path):
    with jax.enable_x64():
        np.testing.assert_allclose(je.load(FOREST)(FRAME[:20]), np.loadtxt(FOREST.with_suffix(".txt")), atol=1e-6)
        je.save(fit(je.constant(), FRAME, REAL), tmp_path / "model")
        np.testing.assert_allclose(je.load(tmp_path / "model")(FRAME), REAL.mean(), rtol=1e-14)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        je.load(tmp_path / "model")


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail_halfway(file, **arrays):
        file.write(b"PK")
        raise OSError("the disk is full")

    model, path = je.load(FOREST), tmp_path / "model.npz"
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match="cannot save the object in the model's 'params'"):
        je.save(model.replace(params=object()), path)
    monkeypatch.setattr(np, "savez_compressed", fail_halfway)
    with pytest.raises(OSError, match="the disk is full"):
        je.save(model, path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [b"old"]


def edited(tmp_path, edit, source=FOREST):
    """A file whose checksums are sound. `edit` gets the header, the first tree's fields and the arrays."""
    arrays = dict(np.load(source))
    header = json.loads(arrays["header"].tobytes())
    members = header["model"]["fields"]["params"]["fields"]["members"]["fields"]
    edit(header, members | members["nodes"]["fields"], arrays)
    np.savez(tmp_path / "edited.npz", **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    return tmp_path / "edited.npz"


def change(field, fn):
    return lambda header, tree, arrays: arrays.update({tree[field]["array"]: fn(arrays[tree[field]["array"]])})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, *_: header.update(version=5), "format version 5, which is newer"),
        (lambda header, *_: header["model"].update({"class": "Popen"}), "class 'Popen', which this release does not"),
        (lambda header, *_: header.update(model={"function": "os.getcwd"}), "function 'os.getcwd', which"),
        (lambda header, *_: header.update(model=3), "holds no model"),
        (lambda header, *_: header["model"]["fields"].pop("loss"), "damaged"),
        (lambda header, tree, _: tree["left"].update(tree["threshold"]), "used twice"),
        (change("feature", lambda old: old + 4), "features of a tree's nodes must be whole numbers from 0 to 3"),
        (change("left", lambda old: np.where(old > 0, 1, old)), "comes after its child"),
        (change("left", lambda old: old * 1000), "numbers must be"),
        (change("leaf_values", lambda old: old[:, :2]), "differ in size"),
        (change("threshold", lambda old: old.astype(object)), "does not hold"),
    ],
)
def test_a_file_with_impossible_contents_is_refused(edit, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        je.load(edited(tmp_path, edit))


def test_sizes_are_checked_before_anything_is_allocated(tmp_path, monkeypatch):
    with zipfile.ZipFile(FOREST) as source, zipfile.ZipFile(tmp_path / "huge.npz", "w") as target:
        claim = io.BytesIO()
        np.lib.format.write_array_header_1_0(claim, {"descr": "<f4", "fortran_order": False, "shape": (10**14,)})
        for name in source.namelist():
            target.writestr(name, claim.getvalue() if name == "0.npy" else source.read(name))
    with pytest.raises(ValueError, match="that it claims"):
        je.load(tmp_path / "huge.npz")
    monkeypatch.setenv("JAXENS_MAX_MODEL_GB", "1e-6")
    with pytest.raises(MemoryError, match="over the budget"):
        je.load(FOREST)


@settings(max_examples=300)
@given(st.integers(0, FOREST.stat().st_size - 1), st.integers(1, 255), st.booleans())
def test_a_flipped_byte_or_a_cut_gives_an_error_or_the_same_model(tmp_path_factory, place, flip, is_cut):
    content, path = bytearray(FOREST.read_bytes()), tmp_path_factory.getbasetemp() / "damaged.npz"
    content[place] ^= flip
    path.write_bytes(content[:place] if is_cut else content)
    try:
        model = je.load(path)
    except ValueError as error:
        assert "damaged" in str(error)
    else:
        assert not is_cut
        assert_same(model, je.load(FOREST))


WRAPPERS = [
    lambda inner: je.bagging(inner, n_members=2),
    lambda inner: je.boosting(inner, n_rounds=2),
    lambda inner: je.subspace(inner, max_features=0.75),
    lambda inner: je.target_encode(inner, min_levels=2),
    lambda inner: je.stacking([inner, je.constant()], folds=2),
    je.standardize,
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_random_nesting_ignores_rows_of_weight_zero_and_comes_back_whole(seed, tmp_path):
    rng = np.random.default_rng(seed)
    learner, weights = [je.tree(max_depth=2), je.linear()][seed % 2], rng.uniform(1, 2, 60) * (rng.random(60) < 0.8)
    for index in rng.permutation(len(WRAPPERS))[:3]:
        learner = WRAPPERS[index](learner)
    frame = FRAME.drop(columns="day")
    je.save(je.fit(KEY, learner, frame, np.where(weights > 0, REAL, np.nan), weights=weights), tmp_path / "model")
    expected = je.fit(KEY, learner, frame[weights > 0], REAL[weights > 0], weights=weights[weights > 0])(frame)
    np.testing.assert_allclose(je.load(tmp_path / "model")(frame), expected, atol=1e-3)
