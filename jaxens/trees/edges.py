"""A column's bin edges: weighted quantiles of all its rows, so that rare values keep bins of their own."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.mesh import count_shards, join_shards
from jaxens.core.numerics.arrays import count_below, from_ordinal, put, running_count, take, to_ordinal
from jaxens.core.numerics.sums import total

_MAX_ROWS_SORTED = 2**17
_SUMMARY_SIZE = 2048


class _Runs(NamedTuple):
    """Ranges of values that no edge will divide: ascending, and padded with weight 0."""

    lowest: Array
    highest: Array
    weights: Array


def shared_edges(x: Array, weights: Array, n_bins: int, n_extra_bits: Array | int) -> Array:
    """`find_edges` for the rows of all devices, each of which sends a summary: its own much finer bins.

    The summaries' weights lose `n_extra_bits`, so that their total fits in int32.
    """
    if count_shards() == 1:
        return find_edges(x, weights, n_bins)
    size = min(max(_SUMMARY_SIZE, 8 * n_bins), max(len(x), 2))
    weights = jnp.where(jnp.isnan(x), 0, weights)
    cell = count_below(find_edges(x, weights, size), x)
    highest = jnp.full(size, -jnp.inf, x.dtype).at[cell].max(jnp.where(weights > 0, x, -jnp.inf))
    cell_weights = jnp.zeros(size, weights.dtype).at[cell].add(weights)
    # Rounded up, so that no value vanishes.
    cell_weights = -(-cell_weights >> n_extra_bits)
    return find_edges(join_shards(highest), join_shards(cell_weights), n_bins)


def find_edges(x: Array, weights: Array, n_bins: int) -> Array:
    """`n_bins - 1` ascending edges between values, padded with infinity. The `weights` are integers."""
    weights = jnp.where(jnp.isnan(x), 0, weights)
    ordinals = to_ordinal(jnp.where(x == 0, 0, x))

    def by_sorting() -> Array:
        edges, _ = _edges(_distinct_values(ordinals, weights), n_bins)
        return edges

    if len(x) <= _MAX_ROWS_SORTED:
        return by_sorting()
    # Counting on a grid is 10 times faster on CPU than sorting.
    grid_bits = min(n_bins.bit_length() + 10, 18)
    edges, is_fine_enough = _edges(_grid_cells(ordinals, weights, grid_bits), n_bins)
    return lax.cond(is_fine_enough & (total(weights > 0) > _MAX_ROWS_SORTED), lambda: edges, by_sorting)


def _distinct_values(ordinals: Array, weights: Array) -> _Runs:
    """A run for each distinct value, padded to the number of rows."""
    absent = jnp.iinfo(ordinals.dtype).max
    ordinals = jnp.where(weights > 0, ordinals, absent)
    ascending = lax.sort(ordinals, is_stable=False)
    is_new = jnp.append(True, ascending[1:] != ascending[:-1])
    rank = running_count(is_new) - 1
    values = put(jnp.full_like(ordinals, absent), rank, ascending, is_new)
    # Sorting the weights along with the values would be 6 times slower on CPU, and equal ones need no order.
    run, row_weights = lax.cond(
        jnp.all((weights == weights.max()) | (weights == 0)),
        lambda: (rank, jnp.where(ascending == absent, 0, weights.max())),
        lambda: (count_below(values, ordinals), weights),
    )
    run_weights = jnp.zeros_like(weights).at[run].add(row_weights, mode="drop")
    return _Runs(from_ordinal(values), from_ordinal(values), run_weights)


def _grid_cells(ordinals: Array, weights: Array, n_bits: int) -> _Runs:
    """The occupied cells of an even grid over the ordinals, which is finer where the values are smaller."""
    limits, size = jnp.iinfo(ordinals.dtype), 2**n_bits
    low = jnp.where(weights > 0, ordinals, limits.max).min()
    ordinals = jnp.where(weights > 0, ordinals, low)
    shift = jnp.maximum(limits.bits - lax.clz(ordinals.max() - low) - n_bits, 0)
    cell = lax.shift_right_logical(ordinals - low, shift).astype(jnp.uint32)
    lowest = jnp.full(size, limits.max, ordinals.dtype).at[cell].min(ordinals, mode="promise_in_bounds")
    highest = jnp.full(size, limits.min, ordinals.dtype).at[cell].max(ordinals, mode="promise_in_bounds")
    sums = jnp.zeros(size, weights.dtype).at[cell].add(weights, mode="promise_in_bounds")
    rank = running_count(sums > 0) - 1
    lowest, highest, sums = (put(jnp.zeros_like(each), rank, each, sums > 0) for each in (lowest, highest, sums))
    return _Runs(from_ordinal(lowest), from_ordinal(highest), sums)


def _edges(runs: _Runs, n_bins: int) -> tuple[Array, Array]:
    """The edges, and whether the runs are fine enough. If they outnumber the bins, light ones may hold many values."""
    lowest, highest, weights = runs
    n_runs = total(weights > 0)
    # An infinite value counts as very heavy, which gives it a bin of its own.
    inflated = jnp.where(jnp.isinf(lowest) & (weights > 0), 2**30, weights)
    capped = _cap_heavy_values(inflated, total(weights), n_bins)
    cumulative = jnp.cumsum(capped, dtype=jnp.int32)

    # The quantiles are `edge_number * cumulative[-1] // n_bins`, in two parts so that int32 does not overflow.
    edge_number = jnp.arange(1, n_bins, dtype=jnp.int32)
    quotient, remainder = jnp.divmod(cumulative[-1], n_bins)
    carried = edge_number.astype(jnp.uint32) * remainder.astype(jnp.uint32) // n_bins
    quantiles = edge_number * quotient + carried.astype(jnp.int32)

    run_above = jnp.where(n_runs <= n_bins, edge_number, count_below(cumulative - capped // 2, quantiles))
    is_edge = (run_above > jnp.append(0, run_above[:-1])) & (run_above < n_runs)
    below = take(highest, jnp.clip(run_above - 1, 0, len(highest) - 1))
    above = take(lowest, jnp.clip(run_above, 0, len(lowest) - 1))
    middle = jnp.minimum(below / 2 + above / 2, jnp.finfo(below.dtype).max)
    edges = jnp.where((below <= middle) & (middle < above), middle, below)

    may_merge = (n_runs > n_bins) & (weights <= cumulative[-1] // (4 * n_bins)) & jnp.isfinite(highest - lowest)
    return lax.sort(jnp.where(is_edge, edges, jnp.inf)), ((lowest == highest) | may_merge).all()


def _cap_heavy_values(weights: Array, total_weight: Array, n_bins: int) -> Array:
    """Cap each run's weight at what keeps it from sharing a bin, which leaves the other bins to the rest."""
    lighter_neighbour = jnp.minimum(jnp.pad(weights[1:], (0, 1)), jnp.pad(weights[:-1], (1, 0)))

    def bins_needed(bin_weight: Array) -> Array:
        return jnp.where(lighter_neighbour >= bin_weight, 1, 2).astype(jnp.int32)

    def refine(_: Array, bin_weight: Array) -> Array:
        is_heavy = weights > bins_needed(bin_weight) * bin_weight
        bins_left = jnp.maximum(n_bins - total(jnp.where(is_heavy, bins_needed(bin_weight), 0)), 2)
        return (total(jnp.where(is_heavy, 0, weights)) // bins_left + 1).astype(jnp.int32)

    bin_weight = lax.fori_loop(0, 6, refine, (total_weight // n_bins).astype(jnp.int32))
    return jnp.minimum(weights, bins_needed(bin_weight) * bin_weight)
