"""Spreading a fit's rows and its members over a mesh of devices.

XLA partitions the program, so code that knows nothing of meshes stays correct. Where it would gather `X`, a function
runs `on_shards` and combines its sums by hand.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxens.core.numerics.arrays import per_row, take, take_rows
from jaxens.core.pytree import PyTree


class Layout(NamedTuple):
    """What the `axes` of an Auto mesh divide. Inside `on_shards` that is `"shard"`: arrays hold one device's rows.

    `member_axis` is the axis along which `by_member` divides members, if any. Beside row axes, it is not among `axes`.
    """

    mesh: Mesh | AbstractMesh
    axes: tuple[str, ...]
    divides: Literal["rows", "members", "shard"]
    member_axis: str | None = None

    @property
    def n_shards(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    def place(self, array: Any, *, whole: bool = False) -> Array:
        """Divided along its first axis, or `whole` on every device."""
        sharding = NamedSharding(self.mesh, PartitionSpec() if whole else PartitionSpec(self.axes))
        is_concrete = isinstance(self.mesh, Mesh) and not isinstance(array, jax.core.Tracer)
        return jax.device_put(array, sharding) if is_concrete else lax.with_sharding_constraint(array, sharding)


# Part of the key of every `jit` cache, so a function that was traced for one layout is never reused for another.
current_layout = jax.make_user_context(None)


def layout_of(what: str) -> Layout | None:
    """The current layout, if it divides that."""
    layout: Layout | None = current_layout.value
    return layout if layout is not None and layout.divides == what else None


def divides_rows() -> bool:
    """Whether rows are spread over a mesh, seen from inside `on_shards` or from outside."""
    return layout_of("rows") is not None or layout_of("shard") is not None


def spread_rows(rows: PyTree) -> PyTree:
    """Divide arrays among the devices, with rows of zeros to even the shards out."""
    if (layout := layout_of("rows")) is None:
        return rows

    def spread(array: Any) -> Array:
        if extra := -len(array) % layout.n_shards:
            array = (np if isinstance(array, np.ndarray) else jnp).pad(
                array, [(0, extra)] + [(0, 0)] * (array.ndim - 1)
            )
        return layout.place(array)

    return jax.tree.map(spread, rows)


def gather_rows(rows: PyTree, n_padding: int) -> PyTree:
    """Arrays whole on every device, without the rows that `spread_rows` added. Only for a few numbers a row."""
    if (layout := layout_of("rows")) is None:
        return rows
    return jax.tree.map(lambda array: layout.place(array, whole=True)[: len(array) - n_padding], rows)


def on_shards(fn: Callable[..., tuple[PyTree, PyTree]], rows: PyTree, *shared: PyTree) -> tuple[PyTree, PyTree]:
    """`fn(rows, *shared)` on each device's rows. It gives arrays over those rows, and arrays that all devices agree on.

    It must close over no array: JAX 0.10 cannot index one inside `shard_map`.
    """
    layout = layout_of("rows")
    if layout is None or len(jax.tree.leaves(rows)[0]) % layout.n_shards:
        return fn(rows, *shared)
    return _manually(fn, layout, Layout(layout.mesh, layout.axes, "shard"), rows, shared)


def by_row(fn: Callable[..., PyTree], rows: PyTree, *shared: PyTree) -> PyTree:
    """`fn(*shared, rows)` for a function that treats rows independently."""
    return on_shards(lambda rows, *shared: (fn(*shared, rows), None), rows, *shared)[0]


def by_member(fn: Callable[..., PyTree], indices: Array, *shared: PyTree) -> PyTree:
    """`fn(*shared, indices)` for a function that treats members independently.

    Each device gets a share of the `indices`. Any rows stay divided, and the members of a member are not divided again.
    """
    layout: Layout | None = current_layout.value
    if layout is None or layout.member_axis is None:
        return fn(*shared, indices)
    padded = jnp.pad(indices, (0, -len(indices) % layout.mesh.shape[layout.member_axis]), mode="edge")
    if layout.divides == "members":
        stacks = _manually(lambda own, *shared: (fn(*shared, own), None), layout, None, padded, shared)[0]
    else:
        stacks = _in_lockstep(partial(fn, *shared), layout, layout.member_axis, padded)
    return jax.tree.map(lambda leaf: leaf[: len(indices)], stacks)


def _in_lockstep(fn: Callable[[Array], PyTree], layout: Layout, axis: str, indices: Array) -> PyTree:
    """`fn` of an equal share of `indices` at each position on `axis`, while XLA partitions the rows along the others.

    Under `vmap`, all shares run a loop equally often. Under a `shard_map` of this axis alone they would not, and would
    deadlock: XLA shifts rows between neighbours by a collective permute, which on a CPU waits for the whole mesh.
    """

    def divided(stack: Array) -> Array:
        spec = PartitionSpec(axis, *[PartitionSpec.UNCONSTRAINED] * (stack.ndim - 1))
        return lax.with_sharding_constraint(stack, NamedSharding(layout.mesh, spec))

    shares = divided(indices.reshape(layout.mesh.shape[axis], -1))
    with current_layout(layout._replace(member_axis=None)):
        stacks = jax.vmap(fn, spmd_axis_name=axis)(shares)
    return jax.tree.map(lambda stack: divided(stack).reshape(len(indices), *stack.shape[2:]), stacks)


def varying_like(values: PyTree, others: PyTree) -> PyTree:
    """Inside a user's `shard_map`, `values` typed as differing between devices along any axis that `others` do."""
    axes = set().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(others)))

    def cast(leaf: Array) -> Array:
        missing = axes - jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(cast, values)


def _manually(fn: Callable[..., PyTree], layout: Layout, inner: Layout | None, items: PyTree, shared: PyTree) -> PyTree:
    def local(items: PyTree, shared: PyTree) -> PyTree:
        with current_layout(inner):
            return fn(items, *shared)

    specs = PartitionSpec(layout.axes), PartitionSpec()
    return jax.shard_map(local, mesh=layout.mesh, in_specs=specs, out_specs=specs, check_vma=False)(items, shared)


def count_shards() -> int:
    """Inside `on_shards`, how many devices share the rows. Otherwise 1, and the next functions change nothing."""
    return 1 if (layout := layout_of("shard")) is None else layout.n_shards


def own_shard() -> Array | int:
    return 0 if (layout := layout_of("shard")) is None else lax.axis_index(layout.axes)


def add_shards(sums: Array) -> Array:
    return sums if (layout := layout_of("shard")) is None else lax.psum(sums, layout.axes)


def largest_of_shards(values: Array) -> Array:
    return values if (layout := layout_of("shard")) is None else lax.pmax(values, layout.axes)


def join_shards(values: Array) -> Array:
    return values if (layout := layout_of("shard")) is None else lax.all_gather(values, layout.axes, tiled=True)


def from_first_shard(values: Array, has_value: Array) -> Array:
    """Each entry as the first device that has it holds it."""
    if (layout := layout_of("shard")) is None:
        return values
    own = own_shard()
    first = lax.pmin(jnp.where(has_value, own, layout.n_shards - 1), layout.axes)
    return add_shards(jnp.where(per_row(own == first, values), values, 0))


def fetch_rows(rows: PyTree, index: Array) -> PyTree:
    """A few rows from any device, for which XLA would gather them all."""
    if layout_of("rows") is None:
        return take_rows(rows, index)

    def fetch(index: Array, own: Array) -> Array:
        local = index - len(own) * own_shard()
        found = take(own, jnp.clip(local, 0, len(own) - 1))
        return add_shards(jnp.where(per_row((local >= 0) & (local < len(own)), found), found, 0)).astype(own.dtype)

    return on_shards(lambda own, index: (None, jax.tree.map(partial(fetch, index), own)), rows, index)[1]
