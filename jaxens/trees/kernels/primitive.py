"""One primitive that is a C++ kernel on a CPU, and plain JAX on other platforms and in an export."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxens.core.blocks import tuned_for_cpu
from jaxens.core.mesh import current_layout, divides_rows, varying_like
from jaxens.core.modes import standard_modes
from jaxens.core.platforms import is_emulating, lowering_for
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree
from jaxens.trees.kernels.library import kernels_enabled, target

Function = Callable[..., PyTree]
Shape = tuple[tuple[int, ...], Any]


def expects_kernels() -> bool:
    """Whether to arrange a fit for the kernels. Like `tuned_for_cpu`, this affects speed alone."""
    return kernels_enabled() and tuned_for_cpu() and not divides_rows()


def run_kernel(kernel: Function, reference: Function, *arguments: PyTree, row_by_row: bool = False) -> PyTree:
    """`reference(*arguments)`, by way of `kernel` where that can run. The result is a constant to autodiff.

    Both functions must close over no array. `reference` is traced only if it is needed. With `row_by_row`, the last
    argument is a matrix whose rows each give one row of the result.
    """
    arguments = lax.stop_gradient(arguments)
    if not kernels_enabled() or is_emulating():
        return reference(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    results, result_structure = jax.tree.flatten(jax.eval_shape(lambda *each: kernel(*each), *arguments))
    shapes = tuple((result.shape, result.dtype) for result in results)
    job = _Job(kernel, reference, structure, shapes, row_by_row)
    outputs = _kernel_p.bind(*map(jnp.asarray, leaves), job=job)
    return jax.tree.unflatten(result_structure, varying_like(outputs, leaves))


def run_differentiable_kernel(
    kernel: Function, reference: Function, *arguments: PyTree, row_by_row: bool = False
) -> PyTree:
    """`run_kernel`, with the derivatives of `reference`."""
    if not kernels_enabled() or is_emulating():
        return reference(*arguments)
    run = jax.custom_jvp(partial(run_kernel, kernel, reference, row_by_row=row_by_row))
    run.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return run(*arguments)


def call_handler(name: str, results: Sequence[Shape], *inputs: Array | None, **settings: int) -> Sequence[Array]:
    """Call a handler of `bindings.cc`. It takes an empty array for None, and maps over leading axes itself."""
    call = jax.ffi.ffi_call(target(name), [jax.ShapeDtypeStruct(*each) for each in results], vmap_method="expand_dims")
    arrays = [np.zeros(0, np.int32) if each is None else each for each in inputs]
    return call(*arrays, **{setting: np.int32(value) for setting, value in settings.items()})


class _Job(NamedTuple):
    """The primitive's static parameter.

    Attributes:
        structure: The pytree structure of the arguments, whose leaves are the primitive's operands.
        results: The shape and dtype of each result.
        mapped: For each `vmap` from the innermost out, which operands have its axis, as their first.
    """

    kernel: Function
    reference: Function
    structure: Any
    results: tuple[Shape, ...]
    row_by_row: bool
    mapped: tuple[tuple[bool, ...], ...] = ()

    def on_operands(self, function: Function) -> Function:
        """`function` as one of flat operands, under each `vmap` in `mapped`."""

        def flat(*operands: Array) -> list[Array]:
            # Lowering may come inside or after a mesh's layout, but the operands are one device's own.
            with current_layout(None), standard_modes():
                return jax.tree.leaves(function(*jax.tree.unflatten(self.structure, operands)))

        for is_mapped in self.mapped:
            flat = jax.vmap(flat, tuple(0 if has_axis else None for has_axis in is_mapped))
        return flat

    def __repr__(self) -> str:
        return str(getattr(self.kernel, "__name__", self.kernel))


def _result_types(*operands: Any, job: _Job) -> list[Any]:
    return [jax.core.ShapedArray(*result) for result in job.results]


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, job: _Job) -> tuple[Sequence[Array], list[int]]:
    """The batching rule. It only records the `vmap`, which lowering applies to the function that it chooses."""
    size = next(each.shape[axis] for each, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(operands, axes, strict=True)]
    if job.row_by_row and not job.mapped and all(axis is None for axis in axes[:-1]):
        return _bind_as_one_matrix(moved, job), [0] * len(job.results)
    results = tuple(((size, *shape), dtype) for shape, dtype in job.results)
    job = job._replace(results=results, mapped=(*job.mapped, tuple(axis is not None for axis in axes)))
    return _kernel_p.bind(*moved, job=job), [0] * len(results)


def _bind_as_one_matrix(operands: Sequence[Array], job: _Job) -> list[Array]:
    """A stack of matrices in one call, since a call for each would cost more than a few rows do."""
    *shared, matrices = operands
    n_matrices, n_rows, n_columns = matrices.shape
    results = tuple(((n_matrices * n_rows, *shape[1:]), dtype) for shape, dtype in job.results)
    outputs = _kernel_p.bind(
        *shared, matrices.reshape(n_matrices * n_rows, n_columns), job=job._replace(results=results)
    )
    return [each.reshape(n_matrices, n_rows, *each.shape[1:]) for each in outputs]


def _lower_reference(context: Any, *operands: Any, job: _Job) -> Any:
    platform, *_ = context.platforms or context.module_context.platforms
    with lowering_for(platform):
        return mlir.lower_fun(job.on_operands(job.reference), multiple_results=True)(context, *operands)


def _lower_for_cpu(context: Any, *operands: Any, job: _Job) -> Any:
    # An export must run where jaxens is absent. The flag is undocumented as of JAX 0.10,
    # so a test checks it on each version.
    if context.module_context.lowering_parameters.for_export:
        return _lower_reference(context, *operands, job=job)
    return mlir.lower_fun(job.on_operands(job.kernel), multiple_results=True)(context, *operands)


@partial(bounded_jit, static_argnames="job")
def _run_eagerly(operands: tuple[Array, ...], job: _Job) -> Sequence[Array]:
    results: Sequence[Array] = _kernel_p.bind(*operands, job=job)
    return results


def _run(*operands: Array, job: _Job) -> Sequence[Array]:
    # Under `disable_jit` this would otherwise call itself for ever.
    with jax.disable_jit(False):
        return _run_eagerly(operands, job)


_kernel_p = Primitive("jaxens_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run)
_kernel_p.def_abstract_eval(_result_types)
batching.primitive_batchers[_kernel_p] = _batch
mlir.register_lowering(_kernel_p, _lower_reference)
mlir.register_lowering(_kernel_p, _lower_for_cpu, platform="cpu")
