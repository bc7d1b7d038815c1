import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxens.core.platforms import emulating
from jaxens.trees import histogram
from jaxens.trees.binning import Bins
from tests import reference

pytestmark = pytest.mark.core
BACK_ENDS = [histogram.accumulate, histogram.scatter_by_feature, histogram.replicated_scatter, histogram.one_hot_matmul]


def problem(n_rows, n_features, n_nodes, n_bins, n_stats):
    rng = np.random.default_rng(n_rows)
    codes = rng.integers(0, n_bins, (n_rows, n_features)).astype(np.min_scalar_type(n_bins - 1))
    stats = rng.integers(-(2**30) // n_rows, 2**30 // n_rows, (n_rows, n_stats), np.int32)
    stats[::3] = 0
    return (
        histogram.zeros(n_bins, n_features, n_nodes, n_stats) + 7,
        codes,
        rng.integers(0, n_nodes, n_rows, np.int32),
        stats,
    )


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("shape", [(2, 1, 1, 2, 1), (500, 3, 4, 256, 4), (300, 2, 3, 1000, 5), (40_001, 1, 2, 2, 3)])
def test_each_back_end_is_exact(back_end, shape):
    table, *rows = problem(*shape)
    np.testing.assert_array_equal(jax.jit(back_end)(table, *rows), 7 + reference.histogram(*rows, *shape[2:4]))


@pytest.mark.parametrize(
    "shape",
    [(700, 3, 8, 9, 4), (3000, 37, 4, 9, 2), (300, 5, 2, 700, 4)],
    ids=["narrow", "many-features", "wide-codes"],
)
def test_only_selected_rows_are_summed(shape):
    _, codes, nodes, stats = problem(*shape)
    _, n_features, n_nodes, n_bins, _ = shape
    selected, nodes = np.random.default_rng(0).random(len(codes)) < 0.2, nodes % 2
    bins = Bins(jnp.asarray(codes), jnp.zeros((n_features, n_bins)))
    expected = reference.histogram(codes[selected], nodes[selected], stats[selected], n_nodes, n_bins)
    table = jax.jit(histogram.of_selected_rows, static_argnums=5)(bins, nodes, stats, selected, 2, n_nodes)
    np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_rows_in_order_of_node_reach_the_right_range_of_the_table(platform):
    table, codes, _, stats = problem(60, 3, 8, 9, 2)
    ranges = [(0, 1), (7, 8), (3, 6), (5, 8), (0, 8)]
    nodes = np.stack([np.linspace(*ends, 60, endpoint=False).astype(np.int32) for ends in ranges])
    expected = [7 + reference.histogram(codes, each, stats, 8, 9) for each in nodes]
    with emulating(platform):
        add = jax.jit(lambda nodes: histogram.accumulate_in_order(table, codes, nodes, stats))
        np.testing.assert_array_equal([add(each) for each in nodes], expected)
        np.testing.assert_array_equal(jax.vmap(add)(nodes[:4]), expected[:4])


def test_prefix_sums():
    table = np.random.default_rng(0).integers(-(2**20), 2**20, (17, 3, 2, 4), np.int32)
    expected = table.cumsum(0).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(histogram.prefix_sums(jnp.asarray(table)), expected)


def test_each_accelerator_gets_its_own_back_end():
    cuda, tpu = (
        jax.export.export(jax.jit(histogram.accumulate), platforms=[platform])(
            *problem(500, 3, 4, 256, 4)
        ).mlir_module()
        for platform in ("cuda", "tpu")
    )
    assert "stablehlo.scatter" in cuda
    assert "xf32" not in cuda
    assert "stablehlo.scatter" not in tpu
    assert "HIGHEST" in tpu
