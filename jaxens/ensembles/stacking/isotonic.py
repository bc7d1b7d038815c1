"""Weighted isotonic regression, with fixed shapes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.numerics.arrays import count_below, divide, running_count, take, take_rows
from jaxens.core.numerics.sums import segment_totals


class _Partition(NamedTuple):
    """Blocks of consecutive sorted rows. `is_start` marks the first row of each."""

    is_start: Array
    has_changed: Array


class _Blocks(NamedTuple):
    """For each row: its block's number, the block's weighted mean, and a bound on the rounding error of its sums."""

    ids: Array
    means: Array
    rounding_errors: Array


def isotonic_regression(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
    """The non-decreasing function of `x` with the least weighted squared error. Gives the sorted `x`, and its values.

    The function is constant on blocks of the sorted rows. Starting from one block, each pass splits every block where
    the cumulative sum of its residuals is lowest, if that is below 0. The usual algorithm, pooling adjacent violators,
    can take a pass for each row.
    """
    order = jnp.argsort(x)
    positions = jnp.arange(len(x))
    x, y, weights = take_rows((x, y, weights), order)
    # Tied rows stay in one block. A row of weight 0 repeats another row's `x`, so every block has weight.
    may_start = jnp.append(True, x[1:] > x[:-1])

    def split_blocks(partition: _Partition) -> _Partition:
        fixed_y, fixed_weights = lax.stop_gradient((y, weights))
        blocks = _summarize_blocks(partition.is_start, fixed_y, fixed_weights)

        # The sum of the residuals before each row: over all rows, and then within its block.
        residuals = fixed_weights * (fixed_y - blocks.means)
        cumulative = jnp.append(0, jnp.cumsum(residuals)[:-1])
        block_starts = lax.cummax(jnp.where(partition.is_start, positions, 0))
        within_block = jnp.where(may_start, cumulative - take(cumulative, block_starts), 0)

        is_negative = within_block < -blocks.rounding_errors
        block_minima = take(jax.ops.segment_min(within_block, blocks.ids, len(x)), blocks.ids)
        is_split = is_negative & (within_block == block_minima)
        return _Partition(partition.is_start | is_split, has_changed=is_split.any())

    one_block = _Partition(is_start=positions == 0, has_changed=jnp.array(True))
    final = lax.while_loop(lambda partition: partition.has_changed, split_blocks, one_block)
    return x, _summarize_blocks(final.is_start, y, weights).means


def _summarize_blocks(is_start: Array, y: Array, weights: Array) -> _Blocks:
    ids = running_count(is_start) - 1
    terms = jnp.stack([weights, weights * y, weights * jnp.abs(y)], axis=1)
    sum_weights, sum_y, sum_abs_y = take(segment_totals(terms, ids, len(y)), ids).T
    return _Blocks(ids, means=divide(sum_y, sum_weights), rounding_errors=8 * jnp.finfo(y.dtype).eps * sum_abs_y)


def interpolate(x: Array, knots: Array, values: Array) -> Array:
    """`jnp.interp`, which in newer releases of JAX holds an operation that `to_onnx` cannot see into."""
    n_below = count_below(knots, x)
    low, high = jnp.maximum(n_below - 1, 0), jnp.minimum(n_below, len(knots) - 1)
    share = divide(jnp.clip(x, knots[0], knots[-1]) - take(knots, low), take(knots, high) - take(knots, low))
    return jnp.where(jnp.isnan(x), x, take(values, low) + share * (take(values, high) - take(values, low)))
