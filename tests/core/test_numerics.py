from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays as drawn_arrays

from jaxens.core.blocks import map_row_blocks
from jaxens.core.numerics import arrays, sums

pytestmark = pytest.mark.core
floats = st.floats(width=32, allow_nan=False, allow_subnormal=False)


@given(drawn_arrays(bool, 70, fill=st.nothing()))
def test_running_count_and_true_positions(flags):
    np.testing.assert_array_equal(jax.jit(arrays.running_count)(flags), np.cumsum(flags))
    positions, count = jax.jit(arrays.true_positions, static_argnums=1)(flags, 80)
    np.testing.assert_array_equal(np.asarray(positions)[: int(count)], np.flatnonzero(flags))


@given(
    drawn_arrays(np.float32, st.sampled_from([1, 7, 8]), elements=floats), drawn_arrays(np.float32, 9, elements=floats)
)
def test_count_below_is_searchsorted(edges, values):
    edges.sort()
    np.testing.assert_array_equal(jax.jit(arrays.count_below)(edges, values), np.searchsorted(edges, values))


@given(drawn_arrays(np.float32, 9, elements=floats, unique=True))
def test_ordinals_keep_order_and_round_trip(values):
    ordinals = arrays.to_ordinal(jnp.asarray(values))
    np.testing.assert_array_equal(np.argsort(np.asarray(ordinals)), np.argsort(values))
    np.testing.assert_array_equal(arrays.from_ordinal(ordinals), values)


@pytest.mark.parametrize("back_end", [sums._scattered_totals, sums._masked_totals, sums.sorted_totals])
def test_segment_totals_match_float64(back_end, monkeypatch):
    monkeypatch.setattr(sums, "_MASKED_BLOCK_VALUES", 2**15)
    rng = np.random.default_rng(0)
    values, segment = rng.random((10_001, 2), np.float32), rng.choice([0, 1, 2, 5], 10_001, p=[0.9, 0.09, 0.009, 0.001])
    expected = np.stack([np.bincount(segment, column, 7) for column in values.T], 1)
    np.testing.assert_allclose(jax.jit(partial(back_end, 7))(values, segment), expected, rtol=2e-6)


@pytest.mark.parametrize("n_segments", [8, 5000])
def test_no_float_is_added_by_scatter_on_a_gpu(n_segments):
    totals = jax.jit(partial(sums.segment_totals, n_segments=n_segments))
    text = jax.export.export(totals, platforms=["cuda"])(jnp.ones((9, 2)), jnp.ones(9, int)).mlir_module()
    bodies = [part.split("stablehlo.return")[0] for part in text.split('"stablehlo.scatter"')[1:]]
    assert not any("stablehlo.add" in body for body in bodies)


def test_row_blocks_cover_every_row_once():
    rows = jnp.arange(1001.0)
    np.testing.assert_array_equal(map_row_blocks(lambda block: 2 * block, rows, 2**30), 2 * rows)


@pytest.mark.parametrize("shape", [(10, 8, 8000), (6, 3, 20000)])
def test_a_weighted_mean_of_many_rows_is_right_with_constant_weights(shape):
    """On a CPU, jaxlib 0.10.2 gets these shapes wrong if the product is in the sum's kernel."""
    values = np.random.default_rng(0).random(shape, np.float32)
    weights = np.arange(1, shape[0] + 1, dtype=np.float32)
    mean = jax.jit(lambda values: sums.weighted_mean(values, jnp.asarray(weights)))(values)
    np.testing.assert_allclose(mean, np.average(values, 0, weights), rtol=1e-5)
