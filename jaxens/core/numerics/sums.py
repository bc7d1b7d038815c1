"""Every floating-point sum over rows: accurate for tens of millions of rows, and repeatable on a GPU."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.mesh import add_shards, layout_of, on_shards
from jaxens.core.numerics.arrays import add_rows, divide, from_ordinal, pad_rows, per_row, put, to_ordinal
from jaxens.core.platforms import by_platform
from jaxens.core.programs import bounded_jit

_MASKED_BLOCK_VALUES = 2**26
_MAX_MASKED_SEGMENTS = 1024


def unfused(values: Array) -> Array:
    """The same values and derivatives, but computed outside the kernel of any sum or maximum that follows.

    On a CPU, jaxlib 0.10.2 gets some large shapes wrong if that kernel also broadcasts a factor or multiplies matrices.
    It cannot hold a select. XLA would remove a barrier, or a select whose condition is a constant of the program.
    """
    return jnp.where(jnp.isnan(values), values + 1, values)


def weighted(values: Array, weights: Array) -> Array:
    """Values times weights, and 0 for a row of weight 0 even if its value is NaN."""
    weights = per_row(weights, values)
    return unfused(jnp.where(weights > 0, values, 0) * weights)


def total(values: Array) -> Array:
    """The sum over rows."""
    return jnp.sum(values, 0)


def weighted_mean(values: Array, weights: Array) -> Array:
    """The mean over rows; NaN if no row has weight."""
    return total(weighted(values, weights)) / total(weights)


def weighted_mean_or_zero(values: Array, weights: Array) -> Array:
    """The mean over rows; 0 if no row has weight."""
    return divide(total(weighted(values, weights)), total(weights))


@partial(bounded_jit, static_argnames="n_segments")
def segment_totals(values: Array, segment: Array, n_segments: int) -> Array:
    """Sum `values` of shape (rows, columns) into (n_segments, columns)."""
    if layout_of("rows") is None:
        return _local_totals(values, segment, n_segments)

    def sum_across_shards(rows: tuple[Array, Array]) -> tuple[None, Array]:
        shard_values, shard_segment = rows
        return None, add_shards(_local_totals(shard_values, shard_segment, n_segments))

    _, totals = on_shards(sum_across_shards, (values, segment))
    return totals


def _local_totals(values: Array, segment: Array, n_segments: int) -> Array:
    # A float scatter on a GPU adds in no fixed order, so its result changes from run to run.
    without_scatter = _masked_totals if n_segments <= _MAX_MASKED_SEGMENTS else sorted_totals
    return by_platform(
        values, segment, cpu=partial(_scattered_totals, n_segments), default=partial(without_scatter, n_segments)
    )


def _scattered_totals(n_segments: int, values: Array, segment: Array) -> Array:
    # Each block of rows has its own table: one running float32 sum stops growing at 2**24.
    block_size = min(max(n_segments, 2**12), 2**22)
    n_blocks = -(-len(values) // block_size)
    table_start = lax.div(jnp.arange(len(values), dtype=jnp.uint32), jnp.uint32(block_size)) * n_segments
    tables = jnp.zeros((n_blocks * n_segments, values.shape[1]), values.dtype)
    tables = add_rows(tables, table_start + segment.astype(jnp.uint32), values)
    return tables.reshape(n_blocks, n_segments, -1).sum(0)


def _masked_totals(n_segments: int, values: Array, segment: Array) -> Array:
    # Blocks bound the mask even if the compiler does not fuse it away, and the checkpoint keeps it from autodiff.
    @jax.checkpoint
    def block_totals(rows: tuple[Array, Array]) -> Array:
        values, segment = rows
        is_in_segment = segment[None, None] == jnp.arange(n_segments)[:, None, None]  # (segments, 1, rows)
        return jnp.where(is_in_segment, values.T[None], 0).sum(2)

    n_blocks = -(-n_segments * values.size // _MASKED_BLOCK_VALUES)
    block_size = -(-len(values) // n_blocks)

    def in_blocks(array: Array) -> Array:
        return pad_rows(array, n_blocks * block_size).reshape(n_blocks, block_size, *array.shape[1:])

    return lax.map(block_totals, (in_blocks(values), in_blocks(segment))).sum(0)


def sorted_totals(n_segments: int, values: Array, segment: Array) -> Array:
    """Sort the rows by segment and take a segmented prefix sum. A segment's last row then holds its total."""
    order = jnp.argsort(segment)
    segment = segment[order]
    position = jnp.arange(len(segment))

    def double_window(step: Array, sums: Array) -> Array:
        earlier = position - (1 << step)
        is_same_segment = (earlier >= 0) & (segment[earlier] == segment)
        return sums + jnp.where(is_same_segment[:, None], sums[earlier], 0)

    sums = lax.fori_loop(0, len(segment).bit_length(), double_window, values[order])
    is_last = jnp.append(segment[1:] != segment[:-1], True)
    return put(jnp.zeros((n_segments, values.shape[1]), values.dtype), segment, sums, is_last)


def fixed_point_unit(magnitude: Array) -> Array:
    """The power of two in units of which terms whose sizes add up to `magnitude` sum to under 2**30."""
    limits = jnp.finfo(magnitude.dtype)
    bits = to_ordinal(jnp.maximum(magnitude * 2.0**-29, limits.tiny))
    # Clearing the mantissa rounds down to a power of two.
    return from_ordinal((bits >> limits.nmant) << limits.nmant)
