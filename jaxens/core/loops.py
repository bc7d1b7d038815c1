"""Loops that seldom wait for the host.

On a GPU, each test of a loop whose trip count XLA does not know copies a flag to the host, and the device idles.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.platforms import target_platform
from jaxens.core.pytree import PyTree


def while_loop(
    should_continue: Callable[[PyTree], Array], step: Callable[[PyTree], PyTree], state: PyTree, *, steps_per_test: int
) -> PyTree:
    """`lax.while_loop`, which a GPU runs `steps_per_test` steps at a time. Steps past the end are thrown away."""
    if target_platform() != "gpu":
        return lax.while_loop(should_continue, step, state)

    def step_unless_done(_: Array, state: PyTree) -> PyTree:
        return jax.tree.map(partial(jnp.where, should_continue(state)), step(state), state)

    return lax.while_loop(should_continue, partial(lax.fori_loop, 0, steps_per_test, step_unless_done), state)
