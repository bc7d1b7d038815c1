"""Gathers, scatters, running counts and sorts over rows that a mesh divides, where XLA would gather every row.

A device holds only its own shard and one other at a time. Without a mesh, each function is the plain operation.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.mesh import (
    Layout,
    add_shards,
    count_shards,
    current_layout,
    join_shards,
    layout_of,
    on_shards,
    own_shard,
    spread_rows,
)
from jaxens.core.numerics import arrays, sums
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree


def n_shards() -> int:
    """Outside `on_shards`, how many devices share the rows."""
    return 1 if (layout := layout_of("rows")) is None else layout.n_shards


def is_divided(*rows: PyTree) -> bool:
    """Whether several devices each have an equal share of all these arrays."""
    return n_shards() > 1 and not any(len(leaf) % n_shards() for leaf in jax.tree.leaves(rows))


def keep_divided(array: Array) -> Array:
    """For an array that is computed from no rows, which XLA might otherwise make whole on every device."""
    layout = layout_of("rows")
    return layout.place(array) if layout is not None and is_divided(array) else array


def running_count(flags: Array) -> Array:
    """`cumsum` of booleans as int32."""
    if not is_divided(flags):
        return arrays.running_count(flags)

    def count_on_shard(flags: Array) -> tuple[Array, None]:
        counts = arrays.running_count(flags)
        is_earlier = jnp.arange(count_shards()) < own_shard()
        return counts + jnp.where(is_earlier, join_shards(counts[-1:]), 0).sum(dtype=jnp.int32), None

    counts: Array = on_shards(count_on_shard, flags)[0]
    return counts


def take(table: PyTree, index: Array) -> PyTree:
    """`leaf[index]` of every leaf, for indices known to be in range."""
    if not is_divided(table, index):
        return arrays.take_rows(table, index)

    def take_on_shard(rows: tuple[PyTree, Array]) -> tuple[PyTree, None]:
        table, index = rows
        size = len(jax.tree.leaves(table)[0])

        def visit(shard: Array, block: PyTree, found: PyTree) -> tuple[PyTree, PyTree]:
            local, is_here = _locate(index, shard, size)
            here = arrays.take_rows(block, jnp.where(is_here, local, 0))
            return block, jax.tree.map(lambda new, old: jnp.where(arrays.per_row(is_here, new), new, old), here, found)

        blank = jax.tree.map(lambda leaf: jnp.zeros(index.shape + leaf.shape[1:], leaf.dtype), table)
        return _pass_round_ring(visit, table, blank)[1], None

    return on_shards(take_on_shard, (table, index))[0]


def scatter(table: Array, index: Array, values: Array, how: Literal["set", "add", "min", "max"]) -> Array:
    """`table.at[index].set(values)` and the like, for indices known to be in range."""
    if not is_divided(table, index):
        updated: Array = getattr(table.at[index], how)(values)
        return updated

    def scatter_on_shard(rows: tuple[Array, Array, Array]) -> tuple[Array, None]:
        table, index, values = rows

        def visit(shard: Array, block: Array, _: None) -> tuple[Array, None]:
            local, is_here = _locate(index, shard, len(block))
            entries = block.at[jnp.where(is_here, local, len(block))]
            return getattr(entries, how)(values, mode="drop", wrap_negative_indices=False), None

        return _pass_round_ring(visit, table, None)

    updated = on_shards(scatter_on_shard, (table, index, values))[0]
    return updated


def segment_totals(values: Array, segment: Array) -> Array:
    """Sum `values` of shape (rows, columns) into as many segments as there are rows."""
    if not is_divided(values):
        return sums.segment_totals(values, segment, len(values))

    # With one term for each segment from each device, the scatter neither loses precision nor depends on its order.
    def sum_on_shard(rows: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        values, segment = rows
        present, local_segment = jnp.unique(segment, return_inverse=True, size=len(segment), fill_value=0)
        return (present, sums.sorted_totals(len(segment), values, local_segment)), None

    (present, partial_totals), _ = on_shards(sum_on_shard, (values, segment))
    return scatter(jnp.zeros_like(values), present, partial_totals, "add")


def count_below(ascending: Array, values: Array) -> Array:
    """How many entries are less than each value."""
    if not is_divided(ascending, values):
        return arrays.count_below(ascending, values)

    def count_on_shard(rows: tuple[Array, Array]) -> tuple[Array, None]:
        ascending, values = rows

        def visit(_: Array, block: Array, counts: Array) -> tuple[Array, Array]:
            return block, counts + arrays.count_below(block, values)

        return _pass_round_ring(visit, ascending, jnp.zeros(values.shape, jnp.int32))[1], None

    counts: Array = on_shards(count_on_shard, (ascending, values))[0]
    return counts


def sort(*keys: Array) -> tuple[Array, ...]:
    """The keys in lexicographic order, and then the row that each came from. Ties keep their order, and no key is NaN.

    On a mesh this is a sorting network whose elements are sorted shards (Baudet and Stevenson 1978).
    """
    columns = (*keys, jnp.arange(len(keys[0]), dtype=jnp.int32))
    if not is_divided(keys):
        return tuple(lax.sort(columns, num_keys=len(keys)))
    sort_shard = partial(lax.sort, num_keys=len(columns), is_stable=False)
    partners = _merge_exchange_rounds(n_shards())

    def sort_on_shard(columns: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
        exchanges = [partial(_send, targets) for targets in partners]
        own = own_shard()

        def merge_and_split(stage: Array, mine: tuple[Array, ...]) -> tuple[Array, ...]:
            partner = jnp.asarray(partners)[stage, own]
            # One run rises and the other falls, so the smaller of each pair make up the lower half of both.
            theirs = jax.tree.map(jnp.flip, lax.switch(stage, exchanges, mine))
            keeps_mine = (partner == own) | (_precedes(mine, theirs) == (own < partner))
            return tuple(sort_shard(jax.tree.map(partial(jnp.where, keeps_mine), mine, theirs)))

        return lax.fori_loop(0, len(partners), merge_and_split, tuple(sort_shard(columns))), None

    return tuple(on_shards(sort_on_shard, lax.stop_gradient(columns))[0])


@bounded_jit
def label_codes(labels: Array) -> Array:
    """Each label's place among the distinct ones, as in `checks.codes`, padded with zeros to even the shards out."""
    if jnp.issubdtype(labels.dtype, jnp.floating):
        labels = arrays.to_ordinal(jnp.where(labels == 0, 0, jnp.where(jnp.isnan(labels), jnp.nan, labels)))
    labels, is_row = spread_rows((labels, jnp.ones(len(labels), bool)))
    is_padding, ascending, order = sort(~is_row, labels)
    previous = take(ascending, jnp.maximum(keep_divided(jnp.arange(len(order), dtype=jnp.int32)) - 1, 0))
    codes = jnp.where(is_padding, 0, running_count(ascending != previous))
    return scatter(jnp.zeros_like(order), order, codes, "set")


def to_host(rows: Array) -> np.ndarray:
    """Every process's rows, fetched a shard at a time."""
    return np.concatenate([np.asarray(_whole_shard(rows, shard)) for shard in range(n_shards())])


@bounded_jit
def _whole_shard(rows: Array, shard: int) -> Array:
    def send_to_all(rows: Array, shard: Array) -> tuple[None, Array]:
        return None, add_shards(jnp.where(own_shard() == shard, rows, 0))

    whole: Array = on_shards(send_to_all, rows, shard)[1]
    return whole


def _precedes(first: tuple[Array, ...], second: tuple[Array, ...]) -> Array:
    is_less = first[-1] < second[-1]
    for left, right in zip(first[-2::-1], second[-2::-1], strict=True):
        is_less = jnp.where(left == right, is_less, left < right)
    return is_less


def _merge_exchange_rounds(size: int) -> np.ndarray:
    """(rounds, size): each element's partner in Batcher's odd-even mergesort, or itself if it has none."""
    rounds = []
    for level in range((size - 1).bit_length()):
        run = 1 << level
        for distance in (run >> step for step in range(level + 1)):
            partners = np.arange(size, dtype=np.int32)
            for low in range(distance % run, size - distance):
                high = low + distance
                if (low - distance % run) // distance % 2 == 0 and low // (2 * run) == high // (2 * run):
                    partners[low], partners[high] = high, low
            rounds.append(partners)
    return np.stack(rounds)


def _pass_round_ring(
    visit: Callable[[Array, PyTree, PyTree], tuple[PyTree, PyTree]], block: PyTree, state: PyTree
) -> tuple[PyTree, PyTree]:
    """Run `block, state = visit(shard, block, state)` on every shard's block in turn, until each is back home."""
    size = count_shards()
    next_shards = (np.arange(size) + 1) % size

    # Autodiff would otherwise keep every step's indices, which are as many as all the rows.
    @partial(jax.checkpoint, prevent_cse=False)
    def step(carry: tuple[PyTree, PyTree], shard: Array) -> tuple[tuple[PyTree, PyTree], None]:
        block, state = visit(shard, *carry)
        return (_send(next_shards, block), state), None

    return lax.scan(step, (block, state), (own_shard() - jnp.arange(size, dtype=jnp.int32)) % size)[0]


def _locate(index: Array, shard: Array, size: int) -> tuple[Array, Array]:
    """Each index within that shard, and whether it is there at all."""
    local = index - shard * size
    return local, (local >= 0) & (local < size)


def _send(targets: np.ndarray, block: PyTree) -> PyTree:
    """Send shard `i`'s block to shard `targets[i]`."""
    layout: Layout = current_layout.value
    # `ppermute` numbers devices by the mesh's order of axes, and shards are numbered by the layout's.
    axes = tuple(axis for axis in layout.mesh.axis_names if axis in layout.axes)
    devices = np.arange(layout.n_shards).reshape([layout.mesh.shape[axis] for axis in axes])
    device_of_shard = devices.transpose([axes.index(axis) for axis in layout.axes]).ravel()
    return lax.ppermute(
        block, axes, list(zip(device_of_shard.tolist(), device_of_shard[targets].tolist(), strict=True))
    )
