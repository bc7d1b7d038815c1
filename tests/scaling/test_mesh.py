"""Fits on 4 virtual devices."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxens as je
from tests.helpers import classification, fit, regression, ridge

pytestmark = pytest.mark.slow
losses = je.losses
X, Y = regression(203, missing=0.1)
NEW = regression(40, seed=1, missing=0.1)[0]
X[:, 3], NEW[:, 3] = np.floor(3 * X[:, 3] ** 2), np.floor(3 * NEW[:, 3] ** 2)
BOOSTER = je.gradient_boosting(n_rounds=3, max_depth=3)


def mesh_of(*names, kind=AxisType.Auto):
    shape = (4,) if len(names) == 1 else (2, 2)
    return jax.make_mesh(shape, names, (kind,) * len(names), devices=jax.devices("cpu"))


def sharded(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


CASES = {
    "levels": (je.tree(max_depth=4), classification(203, 3)[1], {"loss": losses.softmax()}),
    "best-first": (je.tree(max_leaves=6), Y, {"loss": losses.quantile(0.3)}),
    "forest": (je.random_forest(n_members=2), Y, {"groups": np.arange(203) // 2}),
    "boosting": (
        je.boosting(je.subspace(je.oblivious_tree(max_depth=3, search_fraction=0.6), max_features=3), n_rounds=4),
        Y > 0,
        {"loss": losses.logistic(), "validation": (X[:21], Y[:21] > 0), "weights": np.arange(203) > 60},
    ),
    "categories": (je.gradient_boosting(n_rounds=2, max_depth=3, categorical=[3], monotone={0: 1}), Y, {}),
    "linear": (je.linear(), (Y > 0) * 3, {"loss": losses.poisson(), "offset": np.linspace(0, 1, 203)}),
    "network": (je.mlp(hidden=(4,), n_epochs=3, batch_size=30), Y, {}),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.core][: name == "forest"]) for name in CASES])
def test_rows_that_do_not_divide_evenly_give_the_one_device_model(name):
    learner, y, options = CASES[name]
    spread, single = fit(learner, X, y, mesh=mesh_of("rows"), **options), fit(learner, X, y, **options)
    np.testing.assert_allclose(spread(NEW), single(NEW), atol=1e-4)
    if name == "forest":
        np.testing.assert_allclose(je.oob_predict(spread, X), je.oob_predict(single, X), atol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharded_arrays_give_the_same_trees_and_sharded_predictions(kind):
    mesh, single = mesh_of("hosts", "chips", kind=kind), fit(BOOSTER, X[:200], Y[:200])
    rows = sharded(mesh, X[:200], Y[:200])
    model = fit(BOOSTER, *rows)
    jax.tree.map(np.testing.assert_array_equal, model.params.members.nodes, single.params.members.nodes)
    assert model(rows[0]).sharding.is_equivalent_to(rows[1].sharding, 1)
    np.testing.assert_allclose(model(rows[0]), single(X[:200]), atol=1e-5)
    np.testing.assert_allclose(je.evaluate(model, *rows), single.params.train_loss[-1], rtol=1e-5)
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(fit(BOOSTER, *rows)(rows[0]), single(X[:200]), atol=1e-5)
        traced = jax.jit(lambda X, y: fit(BOOSTER, X, y, mesh=mesh)(X))(*rows)
    np.testing.assert_allclose(traced, single(X[:200]), atol=1e-5)


def test_vmap_and_grad_pass_through_a_sharded_fit():
    def outcome(weights, mesh):
        return fit(je.boosting(je.stump(), n_rounds=2), X, Y, weights=weights, mesh=mesh)(NEW).var()

    weights = np.random.default_rng(0).uniform(1, 2, (2, 203))
    found, expected = (
        jax.jit(jax.vmap(jax.grad(outcome), (0, None)), static_argnums=1)(weights, mesh)
        for mesh in (mesh_of("rows"), None)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize(
    "learner", [je.random_forest(n_members=6, max_depth=3), je.cross_fit(je.stump())], ids=["members", "folds"]
)
def test_sharded_members_give_the_one_device_model(learner):
    mesh = mesh_of("members", kind=AxisType.Explicit)
    np.testing.assert_allclose(fit(learner, X, Y, mesh=mesh)(NEW), fit(learner, X, Y)(NEW), atol=1e-5)
    assert "manual_computation" in jax.jit(lambda y: fit(learner, X, y, mesh=mesh)).lower(Y).as_text()


def test_bins_from_summaries_hold_equal_weight_and_keep_a_rare_value():
    x = np.sort(np.random.default_rng(0).lognormal(size=20_000)).astype(np.float32)
    X, y = np.stack([x, np.arange(20_000) == 7], 1), np.log(x) + 1000 * (np.arange(20_000) == 7)
    leaves = fit(je.tree(max_depth=6, n_bins=8), X, y, mesh=mesh_of("rows")).params.leaf_weights
    np.testing.assert_allclose(np.sort(leaves[leaves > 0]), [1] + [2500] * 8, rtol=0.02)


def compiled(learner, n_rows, n_features):
    mesh = mesh_of("rows")
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    shapes = [
        jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding) for shape in ((n_rows, n_features), (n_rows,))
    ]
    return jax.jit(lambda X, y: fit(learner, X, y, mesh=mesh)).lower(*shapes).compile()


def collective_sizes(program):
    results = re.findall(r" = (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)\(", program.as_text())
    shapes = (shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result))
    return [math.prod(int(size) for size in shape.split(",") if size) for shape in shapes]


def test_a_boosters_traffic_and_memory_follow_the_documented_formulas():
    n_rows, n_features, n_bins, depth = 4_000_000, 12, 255, 6
    program = compiled(je.gradient_boosting(max_depth=depth, n_bins=n_bins), n_rows, n_features)
    assert max(collective_sizes(program)) == 3 * (n_bins + 1) * n_features * 2 ** (depth - 2)
    memory = program.memory_analysis()
    per_row = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / (n_rows / 4)
    assert 0.6 < per_row / (14 * n_features + 100) <= 1


@pytest.mark.parametrize("name", ["forest", "boosting", "linear", "network"])
def test_no_device_is_sent_an_array_of_more_than_one_number_a_row(name):
    learner = je.random_forest(n_members=2, max_leaves=100_000) if name == "forest" else CASES[name][0]
    assert 0 < max(collective_sizes(compiled(learner, 1_000_000, 12))) < 1_001_000


@pytest.mark.parametrize(
    ("learner", "y", "mesh", "message"),
    [
        (je.stacking([ridge, je.neighbors()]), Y, lambda: mesh_of("rows"), r": neighbors\(\) cannot be fitted to"),
        (je.stacking([ridge], meta=je.neighbors()), Y, lambda: mesh_of("rows"), "cannot be fitted to sharded rows"),
        (je.mixture_of_experts([ridge] * 2, gate=je.neighbors()), Y, lambda: mesh_of("rows"), "to sharded rows"),
        (je.oblique_tree(), Y, lambda: mesh_of("rows", "members"), "cannot be fitted to sharded rows"),
        (je.cross_fit(ridge, folds=np.arange(204) % 2), Y, lambda: mesh_of("rows"), "there are 203 rows"),
        (je.cross_fit(ridge, folds=204), Y, lambda: mesh_of("rows"), "needs at least 204 rows, got 203"),
        (BOOSTER, Y, lambda: "rows", "must be a jax.sharding.Mesh"),
        (BOOSTER, np.where(np.arange(203) == 150, np.nan, Y), lambda: mesh_of("rows"), "row 150"),
    ],
)
def test_misuse_is_refused(learner, y, mesh, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(learner, X, y, mesh=mesh())


@pytest.mark.parametrize("learner", [BOOSTER, je.random_forest(n_members=2)], ids=["boosting", "forest"])
def test_a_gradient_through_predictions_in_a_users_shard_map_counts_every_shard(learner):
    model = fit(learner, X, Y)

    def sum_of_squares(values, rows):
        params = model.params.replace(members=model.params.members.replace(leaf_values=values))
        return jnp.sum(model.replace(params=params)(rows) ** 2)

    @jax.shard_map(mesh=mesh_of("d"), in_specs=(PartitionSpec(), PartitionSpec("d")), out_specs=PartitionSpec())
    def by_shard(values, rows):
        return jax.lax.psum(sum_of_squares(values, rows), "d")

    found, expected = (jax.jit(jax.grad(f))(model.params.members.leaf_values, NEW) for f in (by_shard, sum_of_squares))
    np.testing.assert_allclose(found, expected, atol=1e-5)
