"""The code that GPUs and TPUs run for explanations, run on the device at hand."""

from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from benchmarks.counting import count
from jaxens.core import blocks
from jaxens.core.platforms import emulating, target_platform
from jaxens.explain import _shap
from jaxens.trees.ancestry import Ancestry, range_sums
from jaxens.trees.nodes import FittedTree, Nodes
from tests.explain.test_columns import FRAME, THREE, X, Y, brute_force
from tests.helpers import KEY, fit, regression

explain, losses = je.explain, je.losses
WEIGHTS = 1 + np.arange(150) % 3


def values_on(platform, model, rows):
    with emulating(platform):
        return explain.shap_values(model, rows).values


def with_table(left, n_columns):
    """A model whose tree has this shape, and random tests and leaves."""
    rng, n_nodes, n_leaves = np.random.default_rng(0), len(left), (len(left) + 1) // 2
    feature, threshold = rng.integers(n_columns, size=n_nodes, dtype=np.uint8), rng.normal(size=n_nodes)
    nodes = Nodes(feature, threshold, rng.random(n_nodes) < 0.5, left.astype(np.int32), None, n_columns)
    tree = FittedTree(nodes, rng.normal(size=n_leaves), rng.uniform(1, 9, n_leaves))
    return fit(je.tree(), *regression(8, n_columns)).replace(params=jax.tree.map(jnp.asarray, tree))


def balanced(n_leaves):
    node = np.arange(2 * n_leaves - 1)
    return np.where(node < n_leaves - 1, 2 * node + 1, n_leaves - 1 - node)


def chain(n_leaves):
    node = np.arange(2 * n_leaves - 1)
    return np.where((node % 2 == 0) & (node < node[-1]), node + 1, -(node // 2))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            yield from equations(inner) if hasattr(inner, "eqns") else ()


TREES = {
    "deep": (je.tree(), Y, None),
    "classes": (je.tree(max_depth=4, min_leaf_weight=9), THREE, losses.softmax()),
    "oblivious": (je.oblivious_tree(), Y, None),
    "one-leaf": (je.tree(), 0 * Y + 1, None),
}


@pytest.mark.parametrize(
    ("name", "platform"),
    [
        pytest.param("deep", "gpu", marks=pytest.mark.core),
        *(pytest.param(name, "gpu", marks=pytest.mark.slow) for name in ("classes", "oblivious", "one-leaf")),
        pytest.param("deep", "tpu", marks=pytest.mark.slow),
    ],
)
def test_shap_values_are_the_cpus_and_those_of_brute_force(name, platform):
    learner, y, loss = TREES[name]
    model = fit(learner, FRAME, y, loss=loss, weights=WEIGHTS)
    rows = je.encode(model, FRAME[:8])
    values = values_on(platform, model, rows)
    np.testing.assert_allclose(values, values_on("cpu", model, rows), atol=2e-6)
    np.testing.assert_allclose(values, [brute_force(model.params, row) for row in rows], atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("n_leaves", [64, 130])
def test_a_tree_may_be_as_deep_as_its_table_allows(n_leaves):
    model = with_table(chain(n_leaves), 3)
    # Rows that reach the deepest leaves, which most of the training rows do too.
    nodes = model.params.nodes.replace(threshold=jnp.linspace(-9, 0, 2 * n_leaves - 1))
    model = model.replace(params=model.params.replace(nodes=nodes))
    rows = X[:4, :3]
    expected = [brute_force(model.params, row) for row in rows]
    np.testing.assert_allclose(values_on("gpu", model, rows), expected, atol=2e-5)


@pytest.mark.slow
def test_mapped_trees_with_unused_capacity_are_explained_under_jit():
    grow = jax.vmap(lambda y: je.fit(KEY, je.tree(min_leaf_weight=5), X, y))
    models = grow(jnp.stack([Y, Y > 2]))
    assert 4 * models.params.n_leaves[1] < models.params.leaf_weights.shape[1]
    of_each = jax.jit(jax.vmap(lambda model: explain.shap_values(model, X[:8]).values))
    with emulating("gpu"):
        values = of_each(models)
    np.testing.assert_allclose(values, of_each(models), atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_rows_are_explained_inside_a_shard_map(platform):
    model, by_row = with_table(balanced(5), 4), jax.P("rows")
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    on_shards = jax.shard_map(lambda X: values_on(platform, model, X), mesh=mesh, in_specs=by_row, out_specs=by_row)
    np.testing.assert_allclose(jax.jit(on_shards)(X[:8]), values_on("cpu", model, X[:8]), atol=2e-6)


@pytest.mark.slow
def test_an_imported_booster_has_lightgbms_values():
    from lightgbm import LGBMClassifier

    frame = FRAME.astype({"d": "category"})
    source = LGBMClassifier(n_estimators=3, min_child_samples=4, min_data_per_group=4, verbose=-1).fit(frame, THREE)
    expected = source.predict(frame, pred_contrib=True).reshape(150, 3, 5).swapaxes(1, 2)
    np.testing.assert_allclose(values_on("gpu", je.import_model(source), frame), expected[:, :-1], atol=1e-5)


@pytest.mark.slow
def test_derived_columns_are_credited_with_no_float_scatter():
    """On a GPU that would change the values from run to run."""
    learner = je.target_encode(je.bagging(je.tree(max_depth=3), n_members=2), min_levels=2)
    model = fit(learner, FRAME, THREE, loss=losses.softmax())

    def explanations(model, rows):
        return explain.shap_values(model, rows).values, explain.gain_importance(model).values

    arguments = model, je.encode(model, FRAME[:8])
    with emulating("gpu"):
        actual, program = explanations(*arguments), jax.make_jaxpr(explanations)(*arguments)
    for each, expected in zip(actual, explanations(*arguments), strict=True):
        np.testing.assert_allclose(each, expected, atol=2e-6)
    added = {each.outvars[0].aval.dtype.kind for each in equations(program) if each.primitive.name == "scatter-add"}
    assert added == {"i"}


@pytest.mark.slow
def test_loop_tests_do_not_follow_the_nodes():
    def loop_tests(n_leaves):
        with emulating("gpu"):
            counts, _ = count(lambda model: explain.shap_values(model, X[:8]).values, with_table(balanced(n_leaves), 4))
        assert counts["branches"] == 0
        return counts["loop tests"]

    assert loop_tests(2**13) <= loop_tests(2**7) + 1 <= 7


@pytest.mark.slow
def test_rows_and_outputs_go_in_blocks_of_bounded_memory(monkeypatch):
    rows, y = regression(250, 12)
    model = fit(je.tree(), rows, np.arange(250) % 9 * (y > -1), loss=losses.softmax())
    expected = explain.shap_values(model, rows).values
    monkeypatch.setattr(blocks, "device_memory", lambda: 2**25)
    with emulating("gpu"):
        program = jax.jit(lambda model, X: explain.shap_values(model, X).values).lower(model, rows).compile()
    assert program.memory_analysis().temp_size_in_bytes < blocks.block_bytes()
    np.testing.assert_allclose(program(model, rows), expected, atol=2e-6)


def test_small_sums_beside_large_ones_keep_their_digits():
    values = np.where(np.arange(13) % 5 == 0, 1e12, 1 + np.arange(13)).astype(np.float32)
    start, stop = np.triu_indices(14)
    expected = [values[each].sum(dtype=float) for each in map(slice, start, stop)]
    np.testing.assert_allclose(jax.jit(range_sums)(values, start, stop), expected, rtol=1e-6)


@pytest.mark.parametrize("left", [balanced(1), balanced(11), chain(9)], ids=["one-leaf", "balanced", "chain"])
def test_subtree_sums_and_their_gradients_are_the_cpus(left):
    tree = with_table(left, 3).params

    @jax.jit
    def sums_and_gradient(tree):
        ancestry = Ancestry.of(tree)
        sums, pull_back = jax.vjp(ancestry.subtree_sums, tree.leaf_weights)
        return jnp.concatenate([ancestry.depth, sums, *pull_back(sums)])

    with emulating("gpu"):
        actual = sums_and_gradient(tree)
    np.testing.assert_allclose(actual, sums_and_gradient(tree), rtol=1e-6)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_every_block_of_rows_runs_where_the_first_did(platform, monkeypatch):
    places, device = [], jax.devices("cpu")[-1]

    def record(*arguments):
        places.append((target_platform(), jax.config.jax_default_device))
        return _shap.Additive(np.zeros(arguments[-1].shape), np.zeros(()))

    model = with_table(balanced(2), 4)
    monkeypatch.setattr(_shap, "_explain_block", record)
    with jax.default_device(device), emulating("gpu") if platform == "gpu" else nullcontext():
        explain.shap_values(model, np.zeros((20_000, 4)))
    assert len(places) > 1 and set(places) == {(platform, device)}
