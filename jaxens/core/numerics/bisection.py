"""Order statistics without sorting."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core import loops
from jaxens.core.numerics.arrays import from_ordinal, to_ordinal


def integer_midpoint(low: Array, high: Array) -> Array:
    """`(low + high) // 2`, without overflow."""
    return (low >> 1) + (high >> 1) + (low & high & 1)


def first_true(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """By bisection, the first integer from `low` at which `holds`, or else `high`. It must hold at all later ones."""

    def is_open(bracket: tuple[Array, Array]) -> Array:
        low, high = bracket
        return jnp.any(low < high)

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = integer_midpoint(low, high)
        keeps_lower_half = (low >= high) | holds(middle)
        return jnp.where(keeps_lower_half, low, middle + 1), jnp.where(keeps_lower_half, middle, high)

    first, _ = loops.while_loop(is_open, halve, (low, high), steps_per_test=8)
    return first


def least_float(holds: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """`first_true` among floats. It is a constant to autodiff."""
    low, high = lax.stop_gradient((low, high))
    first = first_true(lambda ordinal: holds(from_ordinal(ordinal)), to_ordinal(low), to_ordinal(high))
    return from_ordinal(first)
