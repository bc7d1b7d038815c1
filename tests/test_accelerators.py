"""The code for GPUs and TPUs, run on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from benchmarks.counting import count
from jaxens.api import chunks, driver
from jaxens.core import platforms
from jaxens.core.platforms import emulating
from tests.helpers import classification, fit, regression
from tests.kernels.tables import needs_kernels

losses, slow = je.losses, pytest.mark.slow
X, Y = regression(700, missing=0.1)
X[:, 3] = np.random.default_rng(0).integers(0, 8, len(X))
NEW = regression(200, seed=1, missing=0.1)[0]
NEW[:, 3] = X[:200, 3]
CASES = {
    "depthwise": (je.gradient_boosting(n_rounds=3, max_depth=5, categorical=[3]), Y > 0, losses.logistic()),
    "best-first": (je.boosting(je.tree(max_leaves=40, min_leaf_weight=4), n_rounds=2), Y, None),
    "forest": (je.random_forest(n_members=3), classification(700, 3)[1], losses.softmax()),
    "line-search": (je.boosting(je.oblivious_tree(max_depth=3), n_rounds=2), Y, losses.quantile(0.3)),
}


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow][: name != "depthwise"]) for name in CASES])
def test_an_accelerator_grows_the_cpus_trees(name, platform):
    learner, y, loss = CASES[name]
    expected = fit(learner, X, y, loss=loss)
    with emulating(platform):
        model = fit(learner, X, y, loss=loss)
        predictions, leaves = model(NEW), je.leaf_indices(model, NEW)
    np.testing.assert_allclose(predictions, expected(NEW), atol=1e-5)
    # A deep tree's leaves may be numbered in another order.
    for own, others in zip(leaves.T, je.leaf_indices(expected, NEW).T, strict=True):
        assert len(set(zip(own, others, strict=True))) == len(set(own)) == len(set(others)) > 4


def counts_on(platform, tree, n_rows, loss=None, **options):
    with emulating(platform):
        booster = je.boosting(tree, n_rounds=1)
        return count(lambda X, y: fit(booster, X, y, loss=loss).params, *regression(n_rows), **options)


def test_the_counter_agrees_with_counting_by_hand():
    def halvings(x):
        return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    def program(starts, matrix):
        ends = jax.lax.map(halvings, starts) + jax.vmap(halvings)(starts)
        return jax.lax.cond(ends[0] > 0, lambda: matrix @ matrix.T, lambda: jnp.zeros((3, 3)))

    counts, result = count(program, jnp.array([8.0, 2.0]), jnp.ones((3, 5)))
    assert counts == {"loop tests": (4 + 2) + 4, "branches": 1, "matmul operations": 2 * 3 * 3 * 5}
    np.testing.assert_array_equal(result, np.full((3, 3), 5))


@slow
@pytest.mark.parametrize(
    ("tree", "loss", "n_leaves", "most_tests"),
    [(je.tree(max_depth=6), losses.quantile(0.3), 40, 15), (je.tree(max_leaves=255), None, 255, 80)],
    ids=["line-search", "best-first"],
)
def test_a_gpu_does_not_wait_for_the_host_at_each_node(tree, loss, n_leaves, most_tests):
    counts, params = counts_on("gpu", tree, 8000, loss)
    assert params.members.n_leaves.min() >= n_leaves
    assert counts["loop tests"] + counts["branches"] <= most_tests


@slow
def test_a_tpu_multiplies_only_for_the_nodes_of_each_level():
    counts, _ = counts_on("tpu", je.tree(max_depth=6), 1024, skip_matmuls=True)
    # The root, and the lighter half of each later level. A node has 3 statistics of 4 bytes.
    n_nodes = 1 + 1 + 2 + 4 + 8 + 16
    assert counts["matmul operations"] == 2 * 1024 * (4 * 256) * (n_nodes * 3 * 4)


def test_a_chunk_returns_no_more_bytes_than_the_device_can_spare(monkeypatch):
    forest, planned = je.random_forest(n_members=64, max_depth=2), []
    expected = fit(forest, X, Y)
    most_bytes = 3 * sum(leaf[0].nbytes for leaf in jax.tree.leaves(expected.params.members)) + 3 * len(X) // 8
    monkeypatch.setattr(chunks, "block_bytes", lambda: most_bytes)
    monkeypatch.setattr(chunks, "count_cores", lambda: 1)
    monkeypatch.setattr(driver, "plan_chunk", lambda *given: planned.append(chunks.plan_chunk(*given)) or planned[-1])
    np.testing.assert_array_equal(fit(forest, X, Y)(NEW), expected(NEW))
    assert most_bytes / 4 < planned[0].output_bytes <= most_bytes


@slow
@pytest.mark.parametrize(
    ("forest", "shape"),
    [(je.bagging(je.tree(max_leaves=1024), n_members=100), (40_000, 50)), (je.random_forest(), (200_000, 28))],
    ids=["best-first", "full"],
)
def test_a_block_of_deep_trees_leaves_most_of_a_gpus_memory_free(forest, shape):
    shapes = [jax.ShapeDtypeStruct(each, jnp.float32) for each in (shape, shape[:1])]
    with emulating("gpu"):
        program = jax.jit(lambda X, y: fit(forest, X, y).params).lower(*shapes).compile()
        assert program.memory_analysis().temp_size_in_bytes < platforms.device_memory() / 4


@pytest.fixture
def on_a_gpu_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(platforms, "has_accelerator", lambda: True)
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_a_fit_is_arranged_for_the_device_that_runs_it(on_a_gpu_host):
    cpu, seen = jax.devices("cpu")[0], []

    def platforms_of(X, **options):
        def predict(params, X):
            seen.append(platforms.target_platform())
            return X[:, 0]

        spy = je.learner(lambda key, X, y, weights, loss: predict(None, X).sum(), predict)
        seen.clear()
        fit(spy, X, Y[:8], **options)(X if not options else jax.device_put(X, cpu))
        return set(seen)

    rows = np.ones((8, 2), np.float32)
    assert platforms_of(rows) == {"gpu"}
    assert platforms_of(jax.device_put(rows, cpu)) == {"cpu"}
    assert platforms_of(rows, mesh=jax.make_mesh((1,), ("members",), devices=[cpu])) == {"cpu"}
    with jax.default_device(cpu):
        assert platforms_of(rows) == {"cpu"}


@needs_kernels
def test_an_export_from_a_cpu_host_has_the_loops_of_its_own_platform():
    program = jax.jit(lambda X, y: fit(je.tree(max_leaves=8), X, y).params)
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((5000, 3), (5000,))]
    cpu, gpu = (jax.export.export(program, platforms=[name])(*shapes).mlir_module() for name in ("cpu", "cuda"))
    # A CPU takes the rows in chunks of 1,024, and a GPU takes all at once.
    assert "tensor<1024x3xui8>" in cpu
    assert "tensor<1024x3xui8>" not in gpu
