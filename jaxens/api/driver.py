"""Running a fit: as one program under a trace or on a mesh, and otherwise in compiled chunks.

Chunks let the host show progress, stop on Ctrl-C, trim each block of members, and use every core on a CPU.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from jaxens.api.chunks import Chunk, plan_chunk, runs_on_every_core
from jaxens.core.blocks import count_cores
from jaxens.core.data import Data
from jaxens.core.learner import Learner, layers, prepare
from jaxens.core.loss import Loss
from jaxens.core.mesh import current_layout, layout_of
from jaxens.core.modes import standard_modes
from jaxens.core.programs import bounded_jit, flat_jit
from jaxens.core.pytree import PyTree, brief, count_bytes, is_traced
from jaxens.core.refitting import refit_params
from jaxens.core.row_records import without_padding
from jaxens.core.stepping import Stepped
from jaxens.core.trimming import Trimmable, trim
from jaxens.data.padding import aligned_array
from jaxens.transforms.steps import steps_of

_BUDGET_VARIABLE = "JAXENS_MAX_MODEL_GB"
# Trimming is assumed to shrink a model by at most this factor.
_MAX_TRIM_FACTOR = 16
# However small the model, so many steps would run for days.
_MAX_STEPS = 10**7


def run_fit(
    key: Array, learner: Learner, data: Data, loss: Loss, *, n_rows: int, is_complete: bool, progress: bool
) -> PyTree:
    """The fitted parameters. Any rows after `n_rows` are padding, and `is_complete` is as in `Data`."""
    if current_layout.value is not None:
        return _run_on_mesh(key, learner, data, loss)

    def unpadded(params: PyTree) -> PyTree:
        return without_padding(params, n_rows=n_rows) if len(data.X) > n_rows else params

    prepared = prepare(learner, data, is_complete=is_complete)
    arguments = (prepared, data, loss)
    if not is_traced((key, learner, arguments)):
        stepped = steps_of(learner)
        # A trace may also show only in a result, inside `jit`, or in a value that a user's function closes over.
        state = _init(stepped, key, *arguments)
        chunk = None if is_traced(state) else plan_chunk(stepped, state, *arguments)
        if chunk is not None:
            state, outputs = _run_steps(chunk, stepped, state, arguments, stepped.count_steps(data), progress)
            params = unpadded(stepped.finish(state, outputs, data, loss))
            return params if is_traced(params) else _trimmed(params, already_trimmed=outputs)
    return unpadded(_run_as_one_program(_fit, learner, key, *arguments))


def run_refit(key: Array, learner: Learner, params: PyTree, data: Data, loss: Loss) -> PyTree:
    """The refitted parameters, from one program. They are not trimmed, since they must keep their shapes."""
    _check_shards_rows(learner)
    params = _refit(learner, key, params, data, loss)
    return params if current_layout.value is None or is_traced(params) else jax.device_put(jax.device_get(params))


def _trimmed(params: PyTree, already_trimmed: PyTree) -> PyTree:
    """On the device, without unused capacity. Nodes whose arrays are `already_trimmed` are not copied again."""
    trimmed_ids = {id(leaf) for leaf in jax.tree.leaves(already_trimmed)}

    def trim_node(node: Any) -> Any:
        if all(id(leaf) in trimmed_ids for leaf in jax.tree.leaves(node)):
            return node
        return trim(jax.tree.map(np.asarray, node))

    return jax.device_put(jax.tree.map(trim_node, params, is_leaf=lambda node: isinstance(node, Trimmable)))


def _run_on_mesh(key: Array, learner: Learner, data: Data, loss: Loss) -> PyTree:
    """One program. Outside a trace, every process gets its own copy of the result, tied to no device."""
    _check_shards_rows(learner)
    params = _run_as_one_program(_fit_on_mesh, learner, key, data, loss)
    return params if is_traced(params) else jax.device_put(trim(jax.device_get(params)))


def _check_shards_rows(learner: Learner) -> None:
    if not learner.capabilities.shards_rows and layout_of("rows") is not None:
        *_, innermost = (layer for layer in layers(learner) if not layer.capabilities.shards_rows)
        raise ValueError(
            f'pass the rows whole, with a mesh whose only axis is named "members": {brief(innermost)} cannot be fitted '
            "to sharded rows, as axis-aligned trees, linear, networks and ensembles of them can"
        )


def _run_as_one_program(fit: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    jitted, leaves = flat_jit(fit, *arguments)
    check_budget(count_bytes(jitted.eval_shape(*leaves)))
    return jitted(*leaves)


def _run_steps(
    chunk: Chunk, stepped: Stepped, state: PyTree, arguments: PyTree, n_steps: int, progress: bool
) -> tuple[PyTree, PyTree]:
    """The last state, and all the outputs on the host. The last chunk may run past the end."""
    starts = range(0, n_steps, chunk.n_steps)
    steps_in_chunk = np.arange(chunk.n_steps, dtype=np.int32)
    min_chunks = 1 if stepped.may_stop_early else len(starts)
    check_budget(chunk.output_bytes * min_chunks / _MAX_TRIM_FACTOR)
    if n_steps > _MAX_STEPS and not stepped.may_stop_early:
        raise ValueError(f"use at most {_MAX_STEPS:,} members or rounds, or set patience: this fit has {n_steps:,}")
    # Threads do not inherit JAX's contexts, such as `enable_x64`, so they get a finished executable.
    compiled = chunk.program.lower().compile()
    argument_leaves = jax.tree.leaves(arguments)

    def run_chunk(start: int) -> PyTree:
        nonlocal state
        with standard_modes():
            next_state, outputs = compiled(*jax.tree.leaves((stepped, state, start + steps_in_chunk)), *argument_leaves)
        if not stepped.steps_are_independent:
            state = next_state
        return trim(jax.tree.map(lambda leaf: leaf[: n_steps - start], jax.device_get(outputs)))

    blocks = []
    with ThreadPoolExecutor(count_cores()) as pool, tqdm(total=n_steps, disable=not progress, desc="fit") as bar:
        results = pool.map(run_chunk, starts) if runs_on_every_core(stepped) else map(run_chunk, starts)
        for block in results:
            blocks.append(block)
            check_budget(count_bytes(block) * max(min_chunks, len(blocks)))
            bar.update(min(chunk.n_steps, n_steps - bar.n))
            if stepped.may_stop_early and _is_done(stepped, state):
                break
    return state, jax.tree.map(lambda *leaves: _concatenate(leaves), *blocks)


def _concatenate(blocks: tuple[np.ndarray, ...]) -> np.ndarray:
    """Join along the first axis, padding the others with zeros where trimming left them unequal."""
    length = sum(len(block) for block in blocks)
    widths = [max(sizes) for sizes in zip(*(block.shape[1:] for block in blocks), strict=True)]
    joined = aligned_array((length, *widths), blocks[0].dtype, np.zeros)
    start = 0
    for block in blocks:
        other_axes = [slice(width) for width in block.shape[1:]]
        joined[slice(start, start + len(block)), *other_axes] = block
        start += len(block)
    return joined


def read_budget() -> float:
    """The user's limit on a model's size, in GB. An empty variable counts as unset."""
    text = os.environ.get(_BUDGET_VARIABLE, "").strip() or "8"
    with suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f"set the environment variable {_BUDGET_VARIABLE} to a positive number or to inf, not {text!r}")


def check_budget(n_bytes: float) -> None:
    """Raise `MemoryError` if a model of this size would exceed the user's limit."""
    budget = read_budget()
    if n_bytes > budget * 1e9:
        raise MemoryError(
            "set max_leaves or max_depth, use fewer members, rounds or classes, or raise the environment variable "
            f"{_BUDGET_VARIABLE}: the model would take at least {n_bytes / 1e9:.3g} GB, "
            f"over the budget of {budget:g} GB"
        )


def _fit(learner: Learner, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
    return learner.fit(key, prepared, data, loss)


def _fit_on_mesh(learner: Learner, key: Array, data: Data, loss: Loss) -> PyTree:
    return _on_every_device(learner.fit(key, prepare(learner, data), data, loss))


@bounded_jit
def _refit(learner: Learner, key: Array, params: PyTree, data: Data, loss: Loss) -> PyTree:
    return _on_every_device(refit_params(learner, key, params, data, loss))


def _on_every_device(params: PyTree) -> PyTree:
    layout = current_layout.value
    return params if layout is None else jax.tree.map(partial(layout.place, whole=True), params)


@bounded_jit
def _init(stepped: Stepped, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
    return stepped.init(key, prepared, data, loss)


@bounded_jit
def _is_done(stepped: Stepped, state: PyTree) -> Array | bool:
    return stepped.is_done(state)
