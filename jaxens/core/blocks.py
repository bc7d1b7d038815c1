"""Mapping over members and rows in blocks, so that memory stays bounded."""

import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.mesh import layout_of
from jaxens.core.platforms import device_memory, target_platform
from jaxens.core.pytree import PyTree

CPU_BLOCK_VALUES = 2**23
# A float, and the several copies of it that XLA may hold at once.
_BYTES_PER_VALUE = 32


def tuned_for_cpu() -> bool:
    """Whether to choose block sizes for a CPU. They affect speed alone: any program runs on any platform."""
    return target_platform() == "cpu"


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def block_bytes() -> int:
    """The memory that one block of work may take. The rest is for the data, and for estimates that fall short."""
    return device_memory() // 8


def items_per_block(item_bytes: int) -> int:
    """How many items to batch. A CPU takes one at a time, since its batched scatter is 8 times slower."""
    return 1 if tuned_for_cpu() else max(1, block_bytes() // max(item_bytes, 1))


@jax.custom_batching.custom_vmap
def max_over_members(value: Array) -> Array:
    """A count, but under `vmap` the largest of any member. So a `switch` on it still runs only one branch."""
    return value


@max_over_members.def_vmap
def _max_of_batch(size: int, is_mapped: list[bool], values: Array) -> tuple[Array, bool]:
    return max_over_members(values.max(initial=values.dtype.type(0))), False


def for_any_member(flag: Array) -> Array:
    """`flag`, but under `vmap` whether it holds for any member. So a `cond` on it still skips work that none needs."""
    holds: Array = max_over_members(flag)
    return holds


@jax.custom_batching.custom_vmap
def waits_for_others(flag: Array) -> Array:
    """In the branch that `for_any_member(flag)` chose, whether this member is there only because another one is.

    Outside `vmap` that is constantly false, so XLA drops whatever depends on it.
    """
    return jnp.zeros_like(flag)


@waits_for_others.def_vmap
def _not_flagged(size: int, is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return ~flags, True


def even_block(n_items: int, most: int) -> int:
    """The block size of at most `most` that leaves the least over, among those that need the fewest blocks."""
    return -(-n_items // -(-n_items // most))


def map_in_blocks(
    fn: Callable[[PyTree], PyTree], items: PyTree, item_bytes: int, *, one_per_core: bool = False
) -> PyTree:
    """`vmap(fn)(items)`, a block at a time. `item_bytes` estimates the working memory of one call.

    With `one_per_core`, a CPU's block has an item for each core, as memory allows: for work that kernels do.
    """
    most = items_per_block(item_bytes)
    if one_per_core:
        most = max(1, min(count_cores(), block_bytes() // max(item_bytes, 1)))
    return lax.map(fn, items) if most == 1 else _map_blocks(jax.vmap(fn), items, most)


def map_row_blocks(
    fn: Callable[[PyTree], PyTree], rows: PyTree, values_per_row: int, *, checkpoint: bool = False
) -> PyTree:
    """`fn(rows)` for a function that treats rows independently and makes `values_per_row` temporaries for each.

    With `checkpoint`, a gradient keeps those of one block at a time.
    """
    if layout_of("rows") is not None:
        # Blocks would cut across the shards. Callers bound the memory by going through `by_row` first.
        return fn(rows)
    most_rows, most_values = (
        (2**12, CPU_BLOCK_VALUES) if tuned_for_cpu() else (2**22, block_bytes() // _BYTES_PER_VALUE)
    )
    most = max(64, min(most_rows, most_values // values_per_row))
    has_many_blocks = len(jax.tree.leaves(rows)[0]) > most
    return _map_blocks(jax.checkpoint(fn) if checkpoint and has_many_blocks else fn, rows, most)


def _map_blocks(fn: Callable[[PyTree], PyTree], items: PyTree, most: int) -> PyTree:
    n_items = len(jax.tree.leaves(items)[0])
    if n_items <= most:
        return fn(items)
    size = even_block(n_items, most)
    n_blocks = -(-n_items // size)

    def as_blocks(leaf: Array) -> Array:
        # Filling the last block with copies compiles `fn` once, where a remainder would compile it twice.
        return jnp.concatenate([leaf, leaf[: n_blocks * size - n_items]]).reshape(n_blocks, size, *leaf.shape[1:])

    results = lax.map(fn, jax.tree.map(as_blocks, items))
    return jax.tree.map(lambda leaf: leaf.reshape(n_blocks * size, *leaf.shape[2:])[:n_items], results)
