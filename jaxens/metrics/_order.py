"""Sums over sorted rows, in which equal values count together."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.numerics.arrays import take, to_ordinal


def sort_key(values: Array) -> Array:
    """Integers in the order of the values, which sort faster. -0.0 equals 0.0."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    values = lax.stop_gradient(values).astype(float)
    return to_ordinal(jnp.where(values == 0, 0, values))


def sorted_order(*keys: Array) -> Array:
    """The rows in ascending order of the first key, and then of the next."""
    return lax.sort((*keys, jnp.arange(len(keys[0]), dtype=jnp.int32)), num_keys=len(keys), is_stable=False)[-1]


def sums_before(values: Array) -> Array:
    """For each row, the sum of those before it."""
    return jnp.pad(jnp.cumsum(values, dtype=values.dtype)[:-1], (1, 0))


class Ties(NamedTuple):
    """For each of some sorted rows, the positions of the first and the last row with the same keys."""

    first: Array
    last: Array

    @classmethod
    def of(cls, *sorted_keys: Array) -> "Ties":
        position = jnp.arange(len(sorted_keys[0]), dtype=jnp.int32)
        changes = jnp.stack([key[1:] != key[:-1] for key in sorted_keys]).any(0)
        first = lax.cummax(jnp.where(jnp.append(True, changes), position, 0))
        last = lax.cummin(jnp.where(jnp.append(changes, True), position, len(position)), reverse=True)
        return cls(first, last)

    def below(self, weights: Array) -> Array:
        """For each row, the weight of those with lower keys."""
        return take(sums_before(weights), self.first)

    def above(self, weights: Array) -> Array:
        return take(sums_before(weights[::-1])[::-1], self.last)

    def at_least(self, weights: Array) -> Array:
        return take(lax.cumsum(weights, reverse=True), self.first)
