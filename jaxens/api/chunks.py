"""How many of a fit's steps one compiled call runs."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jax.stages import Traced

from jaxens.core.blocks import block_bytes, count_cores, even_block, tuned_for_cpu
from jaxens.core.data import Data
from jaxens.core.loss import Loss
from jaxens.core.programs import flat_jit
from jaxens.core.pytree import PyTree, count_bytes, is_traced
from jaxens.core.stepping import Stepped


class Chunk(NamedTuple):
    """The traced program for `n_steps` steps."""

    program: Traced
    n_steps: int

    @property
    def output_bytes(self) -> int:
        _, outputs = self.program.out_info
        return count_bytes(outputs)


def plan_chunk(stepped: Stepped, state: PyTree, prepared: PyTree, data: Data, loss: Loss) -> Chunk | None:
    """A chunk that ends soon, and whose outputs fit on the device. None if a user's function closes over a tracer."""

    def traced(most_steps: int) -> Chunk | None:
        n_steps = _least_wasteful_size(stepped, stepped.count_steps(data), max(most_steps, 1))
        jitted, leaves = flat_jit(_steps, stepped, state, np.arange(n_steps, dtype=np.int32), prepared, data, loss)
        program: Traced = jitted.trace(*leaves)
        closes_over_tracer = is_traced(program.jaxpr.consts) or len(program.jaxpr.in_avals) > len(leaves)
        return None if closes_over_tracer else Chunk(program, n_steps)

    chunk = traced(_most_steps_by_time(stepped, stepped.count_steps(data), data.X.shape[0]))
    most_bytes = block_bytes() // (count_cores() if runs_on_every_core(stepped) else 1)
    if chunk is None or chunk.n_steps == 1 or chunk.output_bytes <= most_bytes:
        return chunk
    return traced(chunk.n_steps * most_bytes // chunk.output_bytes)


def runs_on_every_core(stepped: Stepped) -> bool:
    """Whether chunks run side by side. A CPU grows a member on one core, and runs one thread's calls in turn."""
    return stepped.steps_are_independent and tuned_for_cpu()


def _most_steps_by_time(stepped: Stepped, n_steps: int, n_rows: int) -> int:
    """Fewer as the rows grow, so that progress shows and Ctrl-C is answered."""
    if runs_on_every_core(stepped):
        return min(25, 2**17 // n_rows, n_steps // (4 * count_cores()))
    return min(25, 2**24 // n_rows) if tuned_for_cpu() else min(128, 2**28 // n_rows)


def _least_wasteful_size(stepped: Stepped, n_steps: int, most_steps: int) -> int:
    if not runs_on_every_core(stepped):
        return even_block(n_steps, most_steps)
    # Independent steps past the end are computed and thrown away.
    return min(range(most_steps, most_steps // 2, -1), key=lambda size: -n_steps % size)


def _steps(stepped: Stepped, state: PyTree, indices: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
    return stepped.steps(state, indices, prepared, data, loss)
