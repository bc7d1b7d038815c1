"""Histograms of integer statistics, with a back end for each platform.

Integer sums do not depend on their order, so all back ends agree exactly, a GPU repeats itself, and a sibling's
histogram can be had by subtraction. Each back end adds `stats[i]` to `table[codes[i, f], f, nodes[i]]` for every row
`i` and feature `f`. A row that should not count has statistics of 0.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.arrays import add_rows, next_power_of_two, pad_rows, take, take_cells, true_positions
from jaxens.core.blocks import even_block
from jaxens.trees.binning import Bins

_GPU_CELLS = 2**20
_TPU_BLOCK_VALUES = 2**24
_MOST_LANES = 32


def empty_table(n_bins: int, n_features: int, n_nodes: int, n_stats: int) -> Array:
    return jnp.zeros((n_bins, n_features, n_nodes, n_stats), jnp.int32)


@jax.jit
def accumulate(table: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """`table` (bins, features, nodes, stats) plus the rows: `codes` (rows, features), `stats` (rows, stats)."""
    return lax.platform_dependent(
        table, codes, nodes, stats, cpu=scatter_by_feature, tpu=one_hot_matmul, default=replicated_scatter
    )


@partial(jax.jit, static_argnames="n_nodes")
def of_counted_rows(bins: Bins, nodes: Array, stats: Array, counted: Array, n_used: Array, n_nodes: int) -> Array:
    """A new table of only the `counted` rows, whose nodes are below `n_used`. Both node counts are powers of two."""
    cpu, default = (partial(back_end, n_nodes=n_nodes) for back_end in (gather_and_scatter, mask_and_spread))
    return lax.platform_dependent(bins, nodes, stats, counted, n_used, cpu=cpu, default=default)


def mask_and_spread(bins: Bins, nodes: Array, stats: Array, counted: Array, n_used: Array, n_nodes: int) -> Array:
    """For accelerators. Near the root most of the table is idle, and serves as more copies against contention."""
    spread = (jnp.arange(len(nodes), dtype=jnp.int32) * n_used + nodes) & (n_nodes - 1)
    empty = empty_table(bins.width, bins.n_features, n_nodes, stats.shape[1])
    table = accumulate(empty, bins.codes, spread, jnp.where(counted[:, None], stats, 0))
    node = jnp.arange(n_nodes, dtype=jnp.int32)
    for step in (n_nodes >> halvings for halvings in range(1, n_nodes.bit_length())):
        folded = jnp.where((node < step)[None, None, :, None], table + jnp.roll(table, -step, 2), 0)
        table = jnp.where(step >= n_used, folded, table)
    return table


def gather_and_scatter(bins: Bins, nodes: Array, stats: Array, counted: Array, n_used: Array, n_nodes: int) -> Array:
    """For CPUs: gather the counted rows in chunks, so that work follows their number, and scatter in lanes.

    One scatter uses one core, and XLA shares out work only when 10 operations are ready. So each feature of a group
    has a table of its own. On two cores this is 1.5 times faster.
    """
    n_rows, n_stats, per_word = len(nodes), stats.shape[1], bins.codes_per_word
    chunk = even_block(n_rows, min(max(n_rows // 8, 256), 2**14))
    n_words = even_block(len(bins.words), _MOST_LANES // per_word)
    n_lanes = min(n_words * per_word, bins.n_features)
    positions, count = true_positions(counted, math.ceil(n_rows / chunk) * chunk)

    # Adds to one cell wait for each other, so near the root idle nodes hold copies. That saves 7% on real columns.
    entry, part = jnp.arange(chunk, dtype=jnp.int32), max(n_nodes // 4, 1)
    stride = jnp.where(n_used <= part, part, 0)

    def add_copies(table: Array) -> Array:
        first, *others = jnp.unstack(table.reshape(-1, n_nodes // part, part * n_stats), axis=1)
        return jnp.pad(sum(others, first), [(0, 0), (0, (n_nodes - part) * n_stats)]).reshape(table.shape)

    def of_group(first_word: Array | int) -> Array:
        def add_chunk(index: Array, lanes: list[Array]) -> list[Array]:
            rows = lax.dynamic_slice_in_dim(positions, index * chunk, chunk, allow_negative_indices=False)
            is_real = index * chunk + entry < count
            rows = jnp.where(is_real, rows, entry)
            own_stats = jnp.where(is_real[:, None], take(stats, rows), 0)
            node = (take(nodes, rows) + entry * stride).astype(jnp.uint32)
            # One gather fetches several features, and costs as much as a scatter.
            last = len(bins.words) - 1
            words = [take_cells(bins.words, jnp.minimum(first_word + word, last), rows) for word in range(n_words)]
            codes = [bins.code_in(words[lane // per_word], lane % per_word) for lane in range(n_lanes)]
            cells = [code * n_nodes + (node & (n_nodes - 1)) for code in codes]
            return [add_rows(lane, index, own_stats) for lane, index in zip(lanes, cells, strict=True)]

        lanes = [jnp.zeros((bins.width * n_nodes, n_stats), jnp.int32)] * n_lanes
        lanes = lax.fori_loop(0, (count + chunk - 1) // chunk, add_chunk, lanes)
        table = jnp.concatenate([lane.reshape(bins.width, n_nodes * n_stats) for lane in lanes], 1)
        return lax.cond(stride > 0, add_copies, lambda table: table, table)

    if n_lanes == bins.n_features:
        return of_group(0).reshape(bins.width, n_lanes, n_nodes, n_stats)
    groups = lax.map(of_group, jnp.arange(0, len(bins.words), n_words))
    return groups.swapaxes(0, 1).reshape(bins.width, -1, n_nodes, n_stats)[:, : bins.n_features]


def scatter_by_feature(table: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """For CPUs: no index array is built for all features at once."""
    _, n_features, n_nodes, n_stats = table.shape

    def add_feature(feature: Array, cells: Array) -> Array:
        column = lax.dynamic_index_in_dim(codes, feature, 1, keepdims=False, allow_negative_indices=False)
        place = column.astype(jnp.uint32) * n_features + jnp.uint32(feature)
        return add_rows(cells, place * n_nodes + nodes.astype(jnp.uint32), stats)

    return lax.fori_loop(0, n_features, add_feature, table.reshape(-1, n_stats)).reshape(table.shape)


def replicated_scatter(table: Array, codes: Array, nodes: Array, stats: Array, cells: int = _GPU_CELLS) -> Array:
    """For GPUs: atomic adds, with neighbouring rows sent to different copies of the table so that few collide."""
    n_bins, n_features, n_nodes, n_stats = table.shape
    size = n_bins * n_features * n_nodes
    n_copies = next_power_of_two(max(1, min(cells // size, len(codes) // (n_nodes * n_bins))))
    copy = jnp.arange(len(codes), dtype=jnp.int32) % n_copies
    place = codes.astype(jnp.int32) * n_features + jnp.arange(n_features, dtype=jnp.int32)[None]
    index = jnp.where(stats.any(1, keepdims=True), (copy * size + nodes)[:, None] + place * n_nodes, n_copies * size)
    copies = jnp.zeros((n_copies * size, n_stats), jnp.int32)
    copies = copies.at[index].add(stats[:, None], mode="drop", wrap_negative_indices=False)
    return table + copies.reshape(n_copies, *table.shape).sum(0, dtype=jnp.int32)


def one_hot_matmul(table: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """For TPUs: no scatter. A byte is exact in bfloat16, and a block's sum of bytes is exact in float32."""
    n_bins, n_features, n_nodes, n_stats = table.shape
    block = max(8, min(len(codes), 2**15, _TPU_BLOCK_VALUES // max(n_features * n_bins, 4 * n_nodes * n_stats)))
    n_blocks = math.ceil(len(codes) / block)
    shifts = jnp.arange(0, 32, 8, dtype=jnp.int32)

    def add_block(table: Array, rows: tuple[Array, Array, Array]) -> tuple[Array, None]:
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
        return table + jnp.sum(sums.astype(jnp.int32) << shifts.reshape(1, 1, 1, 1, 4), -1, dtype=jnp.int32), None

    blocks = [
        pad_rows(rows, n_blocks * block).reshape(n_blocks, block, *rows.shape[1:]) for rows in (codes, nodes, stats)
    ]
    return lax.scan(add_block, table, (blocks[0], blocks[1], blocks[2]))[0]


def prefix_sums(table: Array, n_stats: int) -> Array:
    """Running sums over the bins of the first `n_stats` statistics: shape (bins, stats, features, nodes)."""
    n_bins, n_features, n_nodes, _ = table.shape

    def scan_over_bins(table: Array) -> Array:
        # 4 times faster on CPU than `cumsum`.
        def add_bin(before: Array, here: Array) -> tuple[Array, Array]:
            return (before + here.T[:n_stats],) * 2

        start = jnp.zeros((n_stats, n_features * n_nodes), jnp.int32)
        sums = lax.scan(add_bin, start, table.reshape(n_bins, n_features * n_nodes, -1))[1]
        return sums.reshape(n_bins, n_stats, n_features, n_nodes)

    def cumsum(table: Array) -> Array:
        return jnp.cumsum(table[..., :n_stats], 0, dtype=jnp.int32).transpose(0, 3, 1, 2)

    return lax.platform_dependent(table, cpu=scan_over_bins, default=cumsum)
