"""A column's spread: the median distance from its median, among the values that differ from the median.

For a continuous column that is the median absolute deviation. Leaving out the ties gives a 0/1 column a spread of 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import tuned_for_cpu
from jaxens.core.mesh import add_shards, current_layout, fetch_rows, join_shards, on_shards, own_shard
from jaxens.core.numerics.arrays import count_below, from_ordinal, take, to_ordinal
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import is_traced

N_QUANTILES = 64
_SAMPLE_SIZE = 512
# A point in each of equal strata. The golden ratio places it, so that the sample follows no period of the rows.
_SAMPLE_POINTS = (np.arange(_SAMPLE_SIZE) + np.arange(1, _SAMPLE_SIZE + 1) * (5**0.5 - 1) / 2 % 1) / _SAMPLE_SIZE


def sample_positions(weights: Any) -> Any:
    """A fixed number of rows, each drawn in proportion to its weight. No draw is random."""
    if isinstance(weights, np.ndarray):
        cumulative = np.cumsum(weights, dtype=np.float64)
        return np.searchsorted(cumulative[:-1], _SAMPLE_POINTS * cumulative[-1])
    return jnp.minimum(on_shards(_count_rows_before_points, weights)[1], len(weights) - 1)


def _count_rows_before_points(weights: Array) -> tuple[None, Array]:
    """Each device counts its own. XLA's running total across devices takes time in the square of the rows."""
    # Without the barrier, XLA would sum constant weights while it compiles, which is far slower.
    running = jnp.cumsum(lax.optimization_barrier(weights))
    ends = jnp.cumsum(join_shards(running[-1:]))
    before = jnp.pad(ends, (1, 0))[own_shard()]
    return None, add_shards(count_below(before + running, jnp.asarray(_SAMPLE_POINTS, running.dtype) * ends[-1]))


def column_quantiles(X: Array, weights: Array) -> Any:
    """(N_QUANTILES, columns): evenly spaced quantiles of a sample's finite values, or NaN where it has none."""
    if tuned_for_cpu() and current_layout.value is None and not is_traced((X, weights)):
        # NumPy reads the same memory, and has nothing to compile.
        sample = np.asarray(X)[sample_positions(np.asarray(weights))]
        return _quantiles_of_sorted(np, np.sort(np.where(np.isfinite(sample), sample, np.inf), 0))
    quantiles = _quantiles_on_device(X, weights)
    return quantiles if is_traced(quantiles) else jax.device_get(quantiles)


@bounded_jit
def _quantiles_on_device(X: Array, weights: Array) -> Array:
    X, weights = lax.stop_gradient((X, weights))
    sample = fetch_rows(X, sample_positions(weights))
    quantiles = _quantiles_of_sorted(jnp, _sorted(sample, jnp.isfinite(sample)))
    layout = current_layout.value
    return quantiles if layout is None else layout.place(quantiles, whole=True)


def _quantiles_of_sorted(xp: Any, ascending: Any) -> Any:
    n_finite = xp.isfinite(ascending).sum(0, keepdims=True, dtype="int32")
    ranks = (2 * xp.arange(N_QUANTILES, dtype="int32")[:, None] + 1) * n_finite // (2 * N_QUANTILES)
    return xp.where(n_finite > 0, xp.take_along_axis(ascending, ranks, 0), xp.nan)


def rows_from_quantiles(quantiles: Array) -> Array:
    """Made-up rows with these quantiles, whose columns are independent."""
    ranks = np.broadcast_to(np.arange(len(quantiles), dtype=np.int32)[:, None], quantiles.shape)
    return jnp.take_along_axis(quantiles, jnp.asarray(np.random.default_rng(0).permuted(ranks, axis=0)), 0)


def medians_and_spreads(rows: Array) -> tuple[Array, Array]:
    """Of each column's finite values. Without any, the median is NaN. If none differs from it, the spread is 0."""
    rows = _sorted(lax.stop_gradient(rows), jnp.isfinite(rows))
    is_first_copy = jnp.concatenate([jnp.ones_like(rows[:1], bool), rows[1:] != rows[:-1]])

    def measure(counts: Array) -> tuple[Array, Array]:
        medians = _lower_medians(rows, counts)
        distances = jnp.abs(rows - medians[None])
        return medians, jnp.nan_to_num(_lower_medians(distances, counts & jnp.isfinite(distances) & (distances > 0)))

    # A common code such as -999 sets the spread of all values, and a few outliers may set that of the distinct ones.
    medians, spreads = jax.vmap(measure)(jnp.stack([jnp.isfinite(rows), jnp.isfinite(rows) & is_first_copy]))
    return medians[0], spreads.min(0)


def spreads_by_group(values: Array, groups: Array) -> Array:
    """For each of `values` (n,), the spread of the finite ones in its group, or 0 if those are all equal."""
    distances = jnp.abs(values - _medians_by_group(values, groups, jnp.isfinite(values)))
    return jnp.nan_to_num(_medians_by_group(distances, groups, jnp.isfinite(distances) & (distances > 0)))


def _sorted(values: Array, counts: Array) -> Array:
    """Each column in ascending order, ending in infinity for each value that does not count."""
    # On a CPU, integers sort 6 times faster than floats.
    return from_ordinal(lax.sort(to_ordinal(jnp.where(counts, values, jnp.inf)), dimension=0, is_stable=False))


def _lower_medians(values: Array, counts: Array) -> Array:
    n_counted = counts.sum(0, keepdims=True, dtype=jnp.int32)
    medians = jnp.take_along_axis(_sorted(values, counts), jnp.maximum(n_counted - 1, 0) // 2, 0)
    return jnp.where(n_counted > 0, medians, jnp.nan)[0]


def _medians_by_group(values: Array, groups: Array, counts: Array) -> Array:
    keys = jnp.where(counts, groups, jnp.iinfo(groups.dtype).max), to_ordinal(values)
    sorted_groups, ascending = lax.sort(keys, num_keys=2, is_stable=False)
    start, stop = count_below(sorted_groups, groups), count_below(sorted_groups, groups + 1)
    medians = from_ordinal(take(ascending, jnp.maximum(start + stop - 1, 0) // 2))
    return jnp.where(stop > start, medians, jnp.nan)
