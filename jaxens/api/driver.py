"""Running a fit: as one program under a trace, and otherwise in compiled chunks.

Chunks let the host show progress, stop on Ctrl-C, trim each block of members, and use every core on a CPU.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from jaxens.core.blocks import even_block, tuned_for_cpu
from jaxens.core.data import Data
from jaxens.core.learner import Learner, prepare
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree, count_bytes, is_traced
from jaxens.core.trimming import trim

_BUDGET_VARIABLE = "JAXENS_MAX_MODEL_GB"
_MOST_THAT_TRIMMING_SAVES = 16


def run_fit(key: Array, learner: Learner, data: Data, loss: Loss, *, progress: bool) -> PyTree:
    """The fitted parameters."""
    arguments = prepare(learner, data), data, loss
    state = None if is_traced((key, learner, arguments)) else _init(learner, key, *arguments)
    # Inside `jit` every argument may be a constant, and only a result shows that there is a trace.
    if state is None or is_traced(state):
        _check_budget(count_bytes(_fit.eval_shape(learner, key, *arguments)))
        return _fit(learner, key, *arguments)
    chunks = _chunks(learner, len(data.X))
    traced = _steps.trace(learner, state, chunks[0], *arguments)
    _check_budget(count_bytes(traced.out_info[1]) * len(chunks) / _MOST_THAT_TRIMMING_SAVES)
    # Threads do not inherit JAX's contexts, such as `enable_x64`, so they get a finished executable.
    compiled = traced.lower().compile()

    def run_chunk(state: PyTree, indices: Array) -> tuple[PyTree, PyTree]:
        state, pieces = compiled(learner, state, indices, *arguments)
        return state, trim(jax.device_get(pieces))

    blocks, largest = [], 0
    with tqdm(total=learner.n_steps, disable=not progress, desc="fit", unit="step") as bar:
        for state, pieces in _run_chunks(run_chunk, state, chunks, learner.steps_are_independent):  # noqa: B007, B020
            blocks.append(pieces)
            largest = max(largest, count_bytes(pieces))
            _check_budget(largest * len(chunks))
            bar.update(min(len(chunks[0]), learner.n_steps - bar.n))
    pieces = jax.tree.map(lambda *leaves: _concatenate(leaves)[: learner.n_steps], *blocks)
    del blocks
    return jax.device_put(trim(jax.device_get(_finish(learner, state, pieces, data, loss))))


def _chunks(learner: Learner, n_rows: int) -> list[Any]:
    """Step indices in equal chunks. The last may run past the end."""
    most = max(1, min(16, 2**22 // n_rows) if tuned_for_cpu() else min(128, 2**28 // n_rows))
    if tuned_for_cpu() and learner.steps_are_independent:
        most = max(1, min(most, 2**15 // n_rows, learner.n_steps // (4 * _n_cores())))
    size = even_block(learner.n_steps, most)
    return [np.arange(first, first + size, dtype=np.int32) for first in range(0, learner.n_steps, size)]


def _run_chunks(
    run: Callable[[PyTree, Array], tuple[PyTree, PyTree]], state: PyTree, chunks: list[Array], independent: bool
) -> Iterator[tuple[PyTree, PyTree]]:
    if independent and tuned_for_cpu():
        # XLA grows a tree on one core, and calls from one thread run in turn.
        with ThreadPoolExecutor(_n_cores()) as pool:
            yield from pool.map(lambda indices: run(state, indices), chunks)
        return
    for indices in chunks:
        state, pieces = run(state, indices)
        yield state, pieces


def _n_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _concatenate(blocks: tuple[np.ndarray, ...]) -> np.ndarray:
    """Join along the first axis, padding the others with zeros where trimming left them unequal."""
    widest = np.max([block.shape for block in blocks], 0)
    joined = np.zeros((len(blocks), *widest), blocks[0].dtype)
    for place, block in zip(joined, blocks, strict=True):
        place[tuple(map(slice, block.shape))] = block
    return joined.reshape(len(blocks) * widest[0], *widest[1:])


def _check_budget(n_bytes: float) -> None:
    budget = float(os.environ.get(_BUDGET_VARIABLE, 8))
    if n_bytes > budget * 1e9:
        raise MemoryError(
            f"the model would take at least {n_bytes / 1e9:.3g} GB, over the budget of {budget:g} GB. Set max_leaves "
            f"or max_depth, use fewer members, or raise the environment variable {_BUDGET_VARIABLE}."
        )


@jax.jit
def _fit(learner: Learner, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
    return learner.fit(key, prepared, data, loss)


@jax.jit
def _init(learner: Learner, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
    return learner.init(key, prepared, data, loss)


@jax.jit
def _steps(learner: Learner, state: PyTree, indices: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
    return learner.steps(state, indices, prepared, data, loss)


@jax.jit
def _finish(learner: Learner, state: PyTree, pieces: PyTree, data: Data, loss: Loss) -> PyTree:
    return learner.finish(state, pieces, data, loss)
