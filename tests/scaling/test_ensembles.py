"""Committees on sharded rows, and meshes that divide both the rows and the members, on 4 virtual devices."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxens as je
from jaxens.ensembles.stacking.bagged import BaggedStacking
from tests.helpers import KEY, classification, fit, regression, ridge, signature

pytestmark = pytest.mark.slow
X, Y = regression(203)
NEW, NEW_Y = regression(41, seed=1)
PAIR = [ridge, je.stump()]
GROUPS = np.arange(203) // 3
STOPS_EARLY = je.gradient_boosting(n_rounds=12, learning_rate=0.9, max_depth=2, subsample=0.7, patience=1)


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes), devices=jax.devices("cpu"))


def assert_same_model(found, expected):
    np.testing.assert_allclose(found(NEW), expected(NEW), atol=1e-4)
    if hasattr(expected.learner, "out_of_fold"):
        np.testing.assert_allclose(je.out_of_fold(found), je.out_of_fold(expected), atol=1e-4, strict=True)


COMMITTEES = {
    "classes": (
        je.stacking([je.constant(), je.stump()], folds=3),
        classification(203, 3)[1],
        {"loss": je.losses.softmax(), "weights": np.arange(203) % 7},
    ),
    "fold ids": (
        je.stacking([je.constant()], meta=je.stump(), passthrough=True, folds=GROUPS % 3 - 1, refit=False),
        Y,
        {"groups": GROUPS, "offset": np.linspace(0, 1, 203)},
    ),
    "validation": (je.selection(PAIR, metric="mae"), Y, {"validation": (NEW, NEW_Y)}),
    "isotonic": (je.calibrate(ridge, method="isotonic", folds=2), Y, {"groups": GROUPS}),
    "mixture": (je.mixture_of_experts([ridge] * 2, gate=je.stump(), n_rounds=2, n_starts=1), Y, {}),
}


@pytest.mark.parametrize("name", COMMITTEES)
def test_a_committee_on_rows_that_do_not_divide_evenly_gives_the_one_device_model(name):
    learner, y, options = COMMITTEES[name]
    found, expected = fit(learner, X, y, mesh=mesh_of(rows=4), **options), fit(learner, X, y, **options)
    assert_same_model(found, expected)
    assert signature(found.params) == signature(expected.params)


def test_fold_ids_that_split_a_group_are_refused_on_sharded_rows():
    with pytest.raises(ValueError, match="rows of one group in different folds"):
        fit(je.cross_fit(je.constant(), folds=np.arange(203) % 2), X, Y, groups=GROUPS, mesh=mesh_of(rows=4))


def test_a_stack_is_refitted_to_sharded_rows():
    model = fit(je.stacking([ridge, je.constant()], meta=je.inverse_error(), folds=2, refit=False), X, Y)
    rows = jax.device_put((NEW[:40], NEW_Y[:40]), NamedSharding(mesh_of(rows=2, members=2), PartitionSpec("rows")))
    np.testing.assert_allclose(je.refit(KEY, model, *rows)(X), je.refit(KEY, model, NEW[:40], NEW_Y[:40])(X), atol=1e-5)


# Members that run their loops unequally often would deadlock if their devices did not keep in step.
BOTH = {
    "newton": (je.bagging(je.linear(), n_members=3), {"members": 2, "rows": 2}),
    "early stopping": (BaggedStacking((STOPS_EARLY,), folds=3, refit=False), {"rows": 2, "members": 2}),
    "nested": (je.cross_fit(je.bagging(ridge, n_members=3), folds=3), {"hosts": 1, "members": 2, "chips": 2}),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core][: name == "newton"]) for name in BOTH])
def test_a_mesh_of_rows_and_members_gives_the_one_device_model(name):
    learner, sizes = BOTH[name]
    assert_same_model(fit(learner, X, Y, mesh=mesh_of(**sizes)), fit(learner, X, Y))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_arrays_on_a_mesh_with_members_eagerly_and_under_jit(kind):
    learner, mesh = je.bagging(je.stump(), n_members=3), mesh_of(kind, rows=2, members=2)
    rows = jax.device_put((X[:200], Y[:200]), NamedSharding(mesh, PartitionSpec("rows")))
    expected = fit(learner, X[:200], Y[:200])
    model = fit(learner, *rows)
    np.testing.assert_allclose(model(rows[0]), expected(X[:200]), atol=1e-5)
    np.testing.assert_array_equal(model.params.in_bag, expected.params.in_bag)
    # Only Explicit axes show under `jit`.
    named = mesh if kind == AxisType.Auto else None
    assert_same_model(jax.jit(lambda X, y: fit(learner, X, y, mesh=named))(*rows), expected)


def test_a_learner_without_members_uses_the_row_axes():
    assert_same_model(fit(ridge, X, Y, mesh=mesh_of(rows=2, members=2)), fit(ridge, X, Y))


def test_grad_passes_through_a_mesh_of_rows_and_members():
    def outcome(y, mesh):
        return fit(je.cross_fit(ridge, folds=3), X, y, mesh=mesh)(NEW).var()

    found, expected = (
        jax.jit(jax.grad(outcome), static_argnums=1)(Y, mesh) for mesh in (mesh_of(rows=2, members=2), None)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


N_ROWS, N_COLUMNS = 100_000, 13


def compiled_text(learner, mesh, **options):
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    X, y = (jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in ((N_ROWS, N_COLUMNS), (N_ROWS,)))
    return jax.jit(lambda X, y: fit(learner, X, y, mesh=mesh, **options)).lower(X, y).compile().as_text()


def shapes_in(text):
    """Those of a compiled program are one device's."""
    return {tuple(map(int, sizes.split(","))) for sizes in re.findall(r"[a-z]\d*\[([\d,]+)\]", text)}


def assert_holds_only_a_share_of_X(text, n_shards):
    wide = [shape for shape in shapes_in(text) if N_COLUMNS in shape]
    assert (N_ROWS // n_shards, N_COLUMNS) in wide
    assert max(map(max, wide)) < 1.1 * N_ROWS / n_shards


@pytest.mark.parametrize(
    "learner",
    [
        je.stacking(PAIR, meta=ridge, passthrough=True, folds=2),
        BaggedStacking((je.averaging(PAIR),), meta=je.greedy(n_rounds=2), folds=2, refit=False),
        COMMITTEES["mixture"][0].replace(gate=je.constant()),
    ],
    ids=["stacking", "bagged", "mixture"],
)
def test_a_committee_never_gathers_X(learner):
    assert_holds_only_a_share_of_X(compiled_text(learner, mesh_of(rows=4)), 4)


@pytest.mark.parametrize(
    "learner",
    [je.bagging(ridge, n_members=22), je.cross_fit(je.bagging(ridge, n_members=3), folds=22)],
    ids=["members", "folds"],
)
def test_a_device_holds_its_share_of_the_rows_and_fits_its_share_of_the_members(learner):
    text = compiled_text(learner, mesh_of(rows=2, members=2))
    assert_holds_only_a_share_of_X(text, 2)
    trip_counts = set(map(int, re.findall(r'known_trip_count":{"n":"(\d+)"', text)))
    assert 11 in trip_counts
    assert 22 not in trip_counts
    # Each trip solves the normal equations of one member.
    matrices = re.findall(r"\(f32\[([\d,]+)\][^\n]*custom_call_target=\"lapack_sgetrf", text)
    assert {math.prod(map(int, sizes.split(","))) for sizes in matrices} == {(N_COLUMNS + 1) ** 2}


def test_a_device_grows_only_its_share_of_a_forest():
    shapes = shapes_in(compiled_text(je.random_forest(n_members=22, max_depth=2), mesh_of(rows=2, members=2)))
    # The row weights of the two trees that are grown side by side would meet on a device that grew both.
    assert (1, N_ROWS // 2) in shapes
    assert (2, N_ROWS // 2) not in shapes


def test_fold_ids_inside_boosting_are_for_the_users_rows():
    learner = je.boosting(je.cross_fit(je.constant(), folds=GROUPS % 2), n_rounds=1)
    assert_same_model(fit(learner, X, Y, mesh=mesh_of(rows=4)), fit(learner, X, Y))


def test_rows_of_weight_0_are_cross_validated_on_explicit_axes():
    def predictions(X, y, weights):
        return je.cross_val_predict(KEY, ridge, X, y, folds=2, weights=weights, include_zero_weight=True)

    rows = X[:200], Y[:200], np.arange(200) % 3
    sharded = jax.device_put(rows, NamedSharding(mesh_of(AxisType.Explicit, rows=4), PartitionSpec("rows")))
    np.testing.assert_allclose(predictions(*sharded), predictions(*rows), atol=1e-4)
