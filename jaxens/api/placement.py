"""Where users' arrays are: on the host, on a mesh, or with a number of rows that only export will know."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxens.core.blocks import tuned_for_cpu
from jaxens.core.mesh import Layout, by_row, current_layout
from jaxens.core.modes import standard_modes
from jaxens.core.numerics.arrays import take_rows
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, is_staged, is_traced

MEMBERS_AXIS = "members"


def find_layout(X: Any, mesh: Mesh | None = None) -> Layout | None:
    """From the mesh that the user named or, failing that, from how `X` is sharded."""
    if mesh is not None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh((4,), ('rows',)), got {mesh!r}")
        if mesh.axis_names == (MEMBERS_AXIS,):
            return Layout(_as_auto(mesh), mesh.axis_names, "members", MEMBERS_AXIS)
        return _row_layout(mesh, tuple(axis for axis in mesh.axis_names if axis != MEMBERS_AXIS))
    sharding = _sharding_of(X)
    if sharding is None or len(sharding.spec) == 0:
        return None
    row_axes = sharding.spec[0]
    if not row_axes:
        return None
    return _row_layout(sharding.mesh, row_axes if isinstance(row_axes, tuple) else (row_axes,))


def _row_layout(mesh: Any, row_axes: tuple[str, ...]) -> Layout:
    """An axis named "members" divides the members too, unless the user has sharded the rows along it."""
    divides_members = mesh.shape.get(MEMBERS_AXIS, 1) > 1 and MEMBERS_AXIS not in row_axes
    return Layout(_as_auto(mesh), row_axes, "rows", MEMBERS_AXIS if divides_members else None)


def run_on(layout: Layout | None, fn: Callable[..., PyTree], *arguments: PyTree, by_rows: bool = False) -> PyTree:
    """`fn(*arguments)` in standard modes and under a layout, with Explicit axes made Auto.

    The result is replicated on every device or, with `by_rows`, sharded as the rows are.
    """
    if layout is None:
        with standard_modes():
            return fn(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    explicit = {index: leaf for index, leaf in enumerate(leaves) if _is_explicit(leaf)}

    def run(replaced: dict[int, Array]) -> PyTree:
        with current_layout(layout), standard_modes():
            return fn(*jax.tree.unflatten(structure, [replaced.get(index, leaf) for index, leaf in enumerate(leaves)]))

    if is_staged() or is_traced(explicit):
        if explicit:
            abstract_mesh = jax.typeof(next(iter(explicit.values()))).sharding.mesh
        else:
            abstract_mesh = jax.sharding.get_abstract_mesh()
        if not abstract_mesh.explicit_axes:
            return run({})
        with jax.sharding.use_abstract_mesh(abstract_mesh):
            out_sharding = PartitionSpec(layout.axes) if by_rows else PartitionSpec()
            return jax.sharding.auto_axes(run, out_sharding=out_sharding)(explicit)

    has_ambient_mesh = not jax.sharding.get_abstract_mesh().empty
    with jax.set_mesh(cast(Mesh, layout.mesh)) if has_ambient_mesh else nullcontext():
        result = run({index: jax.device_put(leaf, _auto_sharding(leaf.sharding)) for index, leaf in explicit.items()})
    if by_rows and explicit:
        explicit_mesh = next(iter(explicit.values())).sharding.mesh
        return jax.device_put(result, NamedSharding(explicit_mesh, PartitionSpec(layout.axes)))
    return result


def needs_mapping(X: Any) -> bool:
    """Whether a prediction for these rows must go through `map_rows`."""
    return _has_symbolic_rows(X) or find_layout(X) is not None


def map_rows(predict_fn: Callable[..., PyTree], fitted: PyTree, X: Any, *other_rows: PyTree) -> PyTree:
    """`predict_fn(fitted, X, *other_rows)` on each device's rows or, under export, on blocks of a fixed size.

    `predict_fn` is a static argument of `jit`, so it should be a module-level function.
    """
    rows = (X, *other_rows)
    if not _has_symbolic_rows(X):
        return run_on(find_layout(X), partial(_predict_on_shards, predict_fn), fitted, rows, by_rows=True)
    n_rows = X.shape[0]
    block_size = 256 if tuned_for_cpu() else 2**12
    n_blocks = (n_rows + block_size - 1) // block_size
    # The last block is filled up with the last row.
    blocks = jnp.minimum(jnp.arange(n_blocks)[:, None] * block_size + jnp.arange(block_size)[None], n_rows - 1)
    results = lax.map(lambda block: predict_fn(fitted, *take_rows(rows, block)), blocks)
    row = jnp.arange(n_rows)
    return jax.tree.map(lambda leaf: leaf[row // block_size, row % block_size], results)


@partial(bounded_jit, static_argnames="predict_fn")
def _predict_on_shards(predict_fn: Callable[..., PyTree], fitted: PyTree, rows: PyTree) -> PyTree:
    return by_row(lambda fitted, shard: predict_fn(fitted, *shard), rows, fitted)


def _has_symbolic_rows(X: Any) -> bool:
    return isinstance(X, jax.core.Tracer) and X.ndim > 0 and jax.export.is_symbolic_dim(X.shape[0])


def _sharding_of(value: Any) -> NamedSharding | None:
    """Under a trace, only Explicit axes show."""
    if not isinstance(value, jax.Array):
        return None
    sharding = jax.typeof(value).sharding if isinstance(value, jax.core.Tracer) else value.sharding
    return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None


def _is_explicit(value: Any) -> bool:
    sharding = _sharding_of(value)
    return sharding is not None and AxisType.Explicit in sharding.mesh.axis_types


def _as_auto(mesh: Any) -> Any:
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _auto_sharding(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(_as_auto(sharding.mesh), sharding.spec)
