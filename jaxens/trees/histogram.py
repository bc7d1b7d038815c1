"""Histograms of integer statistics, with a back end for each platform.

Integer sums do not depend on their order, so all back ends agree exactly, a GPU repeats itself, and a sibling's
histogram can be had by subtraction. Each back end adds `stats[i]` to `table[f, nodes[i], codes[i, f]]` for every row
`i` and feature `f`. A row that should not count has statistics of 0.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.arrays import add_rows, next_power_of_two, pad_rows, take, true_positions
from jaxens.core.blocks import even_block

_GPU_CELLS = 2**20
_TPU_BLOCK_VALUES = 2**24


def empty_table(n_features: int, n_nodes: int, n_bins: int, n_stats: int) -> Array:
    return jnp.zeros((n_features, n_nodes, n_bins, n_stats), jnp.int32)


@jax.jit
def accumulate(table: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """`table` (features, nodes, bins, stats) plus the rows: `codes` (rows, features), `stats` (rows, stats)."""
    return lax.platform_dependent(
        table, codes, nodes, stats, cpu=scatter_by_feature, tpu=one_hot_matmul, default=replicated_scatter
    )


@partial(jax.jit, static_argnames=("n_nodes", "n_bins"))
def of_counted_rows(codes: Array, nodes: Array, stats: Array, counted: Array, n_nodes: int, n_bins: int) -> Array:
    """A new table of only the `counted` rows."""
    empty = empty_table(codes.shape[1], n_nodes, n_bins, stats.shape[1])

    def masked(empty: Array, codes: Array, nodes: Array, stats: Array, counted: Array) -> Array:
        return accumulate(empty, codes, nodes, jnp.where(counted[:, None], stats, 0))

    return lax.platform_dependent(empty, codes, nodes, stats, counted, cpu=gather_and_scatter, default=masked)


def gather_and_scatter(table: Array, codes: Array, nodes: Array, stats: Array, counted: Array) -> Array:
    """For CPUs: gather the counted rows in chunks, so that work follows their number, and scatter in lanes.

    One scatter uses one core, and XLA shares out work only when 10 operations are ready. So each lane has its own
    table. On two cores this is 1.5 times faster.
    """
    n_features, n_nodes, n_bins, n_stats = table.shape
    chunk = even_block(len(codes), min(max(len(codes) // 16, 256), 2**14))
    n_lanes = even_block(n_features, 19) if n_features >= 10 and chunk >= 2**11 else 1
    lane_length = math.ceil(n_features / n_lanes)
    positions, count = true_positions(counted, math.ceil(len(codes) / chunk) * chunk)

    def add_chunk(index: Array, lanes: list[Array]) -> list[Array]:
        rows = lax.dynamic_slice_in_dim(positions, index * chunk, chunk)
        is_real = index * chunk + jnp.arange(chunk) < count
        own_codes, own_stats = take(codes, rows), jnp.where(is_real[:, None], take(stats, rows), 0)
        first_cell = take(nodes, rows).astype(jnp.uint32) * n_bins
        own_codes, first_cell = lax.optimization_barrier((own_codes, first_cell))

        def add_features(step: Array, lanes: list[Array]) -> list[Array]:
            start = first_cell + jnp.uint32(step) * (n_nodes * n_bins)
            # Sorting changes nothing, but JAX 0.12 compiles a loop without such an operation into one serial kernel.
            features = lax.sort(step * n_lanes + jnp.arange(n_lanes))
            cells = [start + _column(own_codes, feature) for feature in features]
            return [add_rows(lane, index, own_stats) for lane, index in zip(lanes, cells, strict=True)]

        return lax.fori_loop(0, lane_length, add_features, lanes)

    lanes = [jnp.zeros((lane_length * n_nodes * n_bins, n_stats), jnp.int32)] * n_lanes
    lanes = lax.fori_loop(0, (count + chunk - 1) // chunk, add_chunk, lanes)
    by_feature = jnp.stack([lane.reshape(lane_length, -1) for lane in lanes], 1).reshape(-1, *table.shape[1:])
    return table + by_feature[:n_features]


def _column(codes: Array, feature: Array) -> Array:
    """A feature past the end gives the last."""
    return lax.dynamic_index_in_dim(codes, feature, 1, keepdims=False, allow_negative_indices=False)


def scatter_by_feature(table: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """For CPUs: one feature's table stays in cache, and no index array is built for all features at once."""
    n_features, n_nodes, n_bins, n_stats = table.shape
    first_cell = nodes.astype(jnp.uint32) * n_bins

    def add_feature(feature: Array, cells: Array) -> Array:
        return add_rows(cells, jnp.uint32(feature) * (n_nodes * n_bins) + first_cell + _column(codes, feature), stats)

    return lax.fori_loop(0, n_features, add_feature, table.reshape(-1, n_stats)).reshape(table.shape)


def replicated_scatter(table: Array, codes: Array, nodes: Array, stats: Array, cells: int = _GPU_CELLS) -> Array:
    """For GPUs: atomic adds, with neighbouring rows sent to different copies of the table so that few collide."""
    n_features, n_nodes, n_bins, n_stats = table.shape
    size = n_features * n_nodes * n_bins
    n_copies = next_power_of_two(max(1, min(cells // size, len(codes) // (n_nodes * n_bins))))
    copy = jnp.arange(len(codes), dtype=jnp.int32) % n_copies
    by_row = copy * size + nodes * n_bins
    index = by_row[:, None] + jnp.arange(n_features, dtype=jnp.int32)[None] * (n_nodes * n_bins) + codes
    index = jnp.where(stats.any(1, keepdims=True), index, n_copies * size)
    copies = jnp.zeros((n_copies * size, n_stats), jnp.int32)
    copies = copies.at[index].add(stats[:, None], mode="drop", wrap_negative_indices=False)
    return table + copies.reshape(n_copies, *table.shape).sum(0, dtype=jnp.int32)


def one_hot_matmul(table: Array, codes: Array, nodes: Array, stats: Array) -> Array:
    """For TPUs: no scatter. A byte is exact in bfloat16, and a block's sum of bytes is exact in float32."""
    n_features, n_nodes, n_bins, n_stats = table.shape
    block = max(8, min(len(codes), 2**15, _TPU_BLOCK_VALUES // max(n_features * n_bins, 4 * n_nodes * n_stats)))
    n_blocks = math.ceil(len(codes) / block)
    shifts = jnp.arange(0, 32, 8, dtype=jnp.int32)

    def add_block(table: Array, rows: tuple[Array, Array, Array]) -> tuple[Array, None]:
        codes, nodes, stats = rows
        in_bytes = (stats[..., None] >> shifts[None, None]) & 255
        by_node = jax.nn.one_hot(nodes, n_nodes, dtype=jnp.int32)[:, :, None, None] * in_bytes[:, None]
        sums = jnp.einsum(
            "rfb,rnsk->fnbsk",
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

    def scan_over_bins(table: Array) -> Array:
        # 4 times faster on CPU than `cumsum`.
        by_bin = table[..., :n_stats].transpose(2, 3, 0, 1)
        return lax.scan(lambda before, here: (before + here,) * 2, jnp.zeros_like(by_bin[0]), by_bin)[1]

    def cumsum(table: Array) -> Array:
        return jnp.cumsum(table[..., :n_stats], 2, dtype=jnp.int32).transpose(2, 3, 0, 1)

    return lax.platform_dependent(table, cpu=scan_over_bins, default=cumsum)
