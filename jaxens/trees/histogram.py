"""Histograms of integer statistics, with a back end for each platform.

Integer sums do not depend on their order, so all back ends agree exactly, a GPU repeats itself, and a sibling's
histogram can be had by subtraction. Each back end adds `stats[i]` to `histogram[codes[i, f], f, nodes[i]]` for every
row `i` and feature `f`. A row that should not count has statistics of 0.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.blocks import even_block, max_over_members
from jaxens.core.numerics.arrays import add_rows, next_power_of_two, pad_rows, round_up
from jaxens.core.platforms import by_platform
from jaxens.trees.binning import Bins

_GPU_CELLS = 2**20
_TPU_BLOCK_VALUES = 2**24

# Codes, nodes and statistics.
_Rows = tuple[Array, Array, Array]


def zeros(n_bins: int, n_features: int, n_nodes: int, n_stats: int) -> Array:
    return jnp.zeros((n_bins, n_features, n_nodes, n_stats), jnp.int32)


def accumulate(histogram: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """`histogram` (bins, features, nodes, stats) plus the rows: `codes` (rows, features), `stats` (rows, stats)."""
    return by_platform(
        histogram, codes, nodes, stats, cpu=scatter_by_feature, tpu=one_hot_matmul, default=replicated_scatter
    )


def accumulate_in_order(histogram: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """`accumulate` for `nodes` that ascend, so that the rows reach only a range of the table."""

    def in_range(histogram: Array, codes: Array, nodes: Array, stats: Array) -> Array:
        last = jnp.where(stats.any(1), nodes, nodes[0]).max()
        return _in_used_nodes(histogram, (codes, nodes, stats), last - nodes[0] + 1, first=nodes[0])

    return by_platform(histogram, codes, nodes, stats, tpu=in_range, default=accumulate)


def of_selected_rows(bins: Bins, nodes: Array, stats: Array, selected: Array, n_used: Array, n_nodes: int) -> Array:
    """A new histogram of only the `selected` rows, whose nodes count modulo `n_used`. Both counts are powers of two."""
    rows = bins.codes, nodes & (n_used - 1), jnp.where(selected[:, None], stats, 0)
    empty = zeros(bins.width, bins.n_features, n_nodes, stats.shape[1])
    return by_platform(empty, rows, n_used, tpu=_in_used_nodes, default=_in_copies)


def _in_used_nodes(histogram: Array, rows: _Rows, n_used: Array, first: Array | int = 0) -> Array:
    """For rows in the `n_used` nodes from `first`. A matmul costs by the node, so each width has its own branch."""
    codes, nodes, stats = rows
    n_nodes = histogram.shape[2]

    def of_width(width: int) -> Array:
        start = jnp.minimum(first, n_nodes - width)
        window = one_hot_matmul(lax.dynamic_slice_in_dim(histogram, start, width, 2), codes, nodes - start, stats)
        return lax.dynamic_update_slice_in_dim(histogram, window, start, 2)

    widths = [min(1 << power, n_nodes) for power in range((n_nodes - 1).bit_length() + 1)]
    power = 32 - lax.clz(max_over_members(n_used) - 1)
    widened: Array = lax.switch(power, [partial(of_width, width) for width in widths])
    return widened


def _in_copies(empty: Array, rows: _Rows, n_used: Array) -> Array:
    """The unused nodes serve as copies of the others, so that fewer adds collide."""
    codes, nodes, stats = rows
    n_nodes = empty.shape[2]
    slots = (jnp.arange(len(nodes), dtype=jnp.int32) * n_used + nodes) & (n_nodes - 1)
    histogram = accumulate(empty, codes, slots, stats)
    node = jnp.arange(n_nodes, dtype=jnp.int32)
    # Add the copies up, by folding the axis of nodes in half until it is `n_used` long.
    for halvings in range(1, n_nodes.bit_length()):
        step = n_nodes >> halvings
        folded = jnp.where((node < step)[None, None, :, None], histogram + jnp.roll(histogram, -step, 2), 0)
        histogram = jnp.where(step >= n_used, folded, histogram)
    return histogram


def scatter_by_feature(histogram: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """For CPUs: no index array is built for all features at once."""
    _, n_features, n_nodes, n_stats = histogram.shape

    def add_feature(feature: Array, cells: Array) -> Array:
        column = lax.dynamic_index_in_dim(codes, feature, 1, keepdims=False, allow_negative_indices=False)
        cell = column.astype(jnp.uint32) * n_features + jnp.uint32(feature)
        return add_rows(cells, cell * n_nodes + nodes.astype(jnp.uint32), stats)

    return lax.fori_loop(0, n_features, add_feature, histogram.reshape(-1, n_stats)).reshape(histogram.shape)


def replicated_scatter(histogram: Array, codes: Array, nodes: Array, stats: Array, cells: int = _GPU_CELLS) -> Array:
    """For GPUs: atomic adds, with neighbouring rows sent to different copies of the histogram so that few collide."""
    n_bins, n_features, n_nodes, n_stats = histogram.shape
    size = n_bins * n_features * n_nodes
    n_copies = next_power_of_two(max(1, min(cells // size, len(codes) // (n_nodes * n_bins))))
    copy = jnp.arange(len(codes), dtype=jnp.int32) % n_copies
    cell = codes.astype(jnp.int32) * n_features + jnp.arange(n_features, dtype=jnp.int32)[None]
    # A row of zeros is sent out of bounds and dropped, which saves its atomic adds.
    is_nonzero = stats.any(1, keepdims=True)
    index = jnp.where(is_nonzero, (copy * size + nodes)[:, None] + cell * n_nodes, n_copies * size)
    copies = jnp.zeros((n_copies * size, n_stats), jnp.int32)
    copies = copies.at[index].add(stats[:, None], mode="drop", wrap_negative_indices=False)
    return histogram + copies.reshape(n_copies, *histogram.shape).sum(0, dtype=jnp.int32)


def one_hot_matmul(histogram: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """For TPUs: no scatter. A byte is exact in bfloat16, and a block's sum of bytes is exact in float32."""
    n_bins, n_features, n_nodes, n_stats = histogram.shape
    most_rows = min(2**15, _TPU_BLOCK_VALUES // max(n_features * n_bins, 4 * n_nodes * n_stats))
    block = round_up(even_block(len(codes), max(most_rows, 1)), 8)
    n_blocks = math.ceil(len(codes) / block)
    shifts = jnp.arange(0, 32, 8, dtype=jnp.int32)

    def add_block(histogram: Array, rows: _Rows) -> tuple[Array, None]:
        codes, nodes, stats = rows
        in_bytes = (stats[..., None] >> shifts[None, None]) & 255
        by_node = jax.nn.one_hot(nodes, n_nodes, dtype=jnp.int32)[:, :, None, None] * in_bytes[:, None]
        sums = jnp.einsum(
            "rfb,rnsk->bfnsk",
            jax.nn.one_hot(codes.astype(jnp.int32), n_bins, dtype=jnp.bfloat16),
            by_node.astype(jnp.bfloat16),
            precision="highest",
            preferred_element_type=jnp.float32,
        )
        return histogram + jnp.sum(sums.astype(jnp.int32) << shifts.reshape(1, 1, 1, 1, 4), -1, dtype=jnp.int32), None

    def in_blocks(rows: Array) -> Array:
        return pad_rows(rows, n_blocks * block).reshape(n_blocks, block, *rows.shape[1:])

    histogram, _ = lax.scan(add_block, histogram, (in_blocks(codes), in_blocks(nodes), in_blocks(stats)))
    return histogram


def prefix_sums(histogram: Array) -> Array:
    """Cumulative sums over the bins: from (bins, features, nodes, stats) to (bins, stats, features, nodes)."""

    def scan_over_bins(histogram: Array) -> Array:
        return cumsum_by_scan(jnp.zeros_like(histogram[0]), histogram)

    cumsum = partial(jnp.cumsum, axis=0, dtype=jnp.int32)
    return by_platform(histogram.transpose(0, 3, 1, 2), cpu=scan_over_bins, default=cumsum)


def cumsum_by_scan(start: Array, terms: Array) -> Array:
    """`start + cumsum(terms, 0)`. On a CPU with JAX 0.10 this is 4 times faster than `cumsum`."""

    def add(before: Array, term: Array) -> tuple[Array, Array]:
        after = before + term
        return after, after

    _, sums = lax.scan(add, start, terms)
    return sums
