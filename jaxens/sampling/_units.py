"""Sampling units: the rows of positive weight, or their groups."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core import checks, settings
from jaxens.core.checks import ArrayLike
from jaxens.core.numerics import sharded
from jaxens.core.numerics.arrays import true_positions
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import Struct, static


class Units(Struct):
    """The sampling units, numbered from 0 in order of appearance. Arrays over units are padded to the number of rows.

    JAX's `i`th random value does not depend on how many are drawn, so a unit's draw does not depend on the padding.

    Attributes:
        weights: Each row's weight.
        unit_of_row: Each row's unit. It is arbitrary, but in range, for a row of weight 0.
        count: The number of units.
        are_groups: Whether a unit may have several rows.
    """

    weights: Array
    unit_of_row: Array
    count: Array
    are_groups: bool = static(default=False)

    @staticmethod
    @bounded_jit
    def of(weights: Array, groups: Array | None) -> "Units":
        """From checked weights, and group codes from 0 to n - 1."""
        n = len(weights)
        has_weight = weights > 0
        if groups is None:
            rank = sharded.running_count(has_weight)
            return Units(weights, jnp.maximum(rank - 1, 0), _last(rank))
        row = jnp.arange(n, dtype=jnp.int32)
        last_row = jnp.full(n, n - 1, jnp.int32)
        first_row_of_group = sharded.scatter(last_row, groups, jnp.where(has_weight, row, n - 1), "min")
        first_row = sharded.take(first_row_of_group, groups)
        rank = sharded.running_count(has_weight & (first_row == row))
        return Units(weights, jnp.maximum(sharded.take(rank, first_row) - 1, 0), _last(rank), are_groups=True)

    @classmethod
    def from_user(cls, n: int, weights: ArrayLike | None, groups: ArrayLike | None) -> "Units":
        """From unchecked arguments."""
        n = settings.count("n", n)
        checked, valid = checks.weights("weights", weights, n)
        # Under a trace, bad weights cannot raise, and become NaN.
        nan_if_invalid = checked if valid is True else jnp.where(valid, checked, jnp.nan)
        return cls.of(nan_if_invalid, checks.codes("groups", groups, n, checked > 0))

    def at_rows_if_sharded(self) -> "Units":
        """The same units with the same random bits, for a draw that needs their order but not their numbers."""
        if self.are_groups or not sharded.is_divided(self.weights) or not _bits_follow_index():
            return self
        return _UnitsAtRows(self.weights, self.unit_of_row, self.count)

    @property
    def size(self) -> int:
        """The length of an array over units, padding included."""
        return len(self.weights)

    @property
    def index(self) -> Array:
        return sharded.keep_divided(jnp.arange(self.size, dtype=jnp.int32))

    @property
    def exists(self) -> Array:
        """Which entries of such an array are units, and not padding."""
        return self.index < self.count

    def total_weights(self) -> Array:
        """Each unit's total weight."""
        if sharded.is_divided(self.weights) and not self.are_groups:
            # Each sum has one term that is not 0, which spares a sort.
            return sharded.scatter(jnp.zeros_like(self.weights), self.unit_of_row, self.weights, "add")
        return sharded.segment_totals(self.weights[:, None], self.unit_of_row)[:, 0]

    def largest(self, codes: Array) -> Array:
        """Each unit's largest value of a non-negative integer column."""
        zeros = jnp.zeros_like(self.unit_of_row)
        return sharded.scatter(zeros, self.unit_of_row, jnp.where(self.weights > 0, codes, 0).astype(jnp.int32), "max")

    def rows(self) -> Array:
        """Each unit's row, if there are no groups, and 0 for the padding."""
        if sharded.is_divided(self.weights):
            return self.largest(self.index)
        return true_positions(self.weights > 0, self.size)[0]

    def order_by(self, *keys: Array) -> Array:
        """The units sorted by the keys, the first being the most significant; the padding comes last."""
        return sharded.sort(~self.exists, *keys)[-1]

    def random_bits(self, key: Array) -> Array:
        return sharded.keep_divided(jax.random.bits(key, (self.size,), jnp.uint32))

    def for_rows(self, values: Array) -> Array:
        """Each row's unit's value."""
        taken: Array = sharded.take(values, self.unit_of_row)
        return taken

    def reweight(self, multipliers: Array) -> Array:
        """The rows' weights, each times its unit's multiplier."""
        return self.weights * self.for_rows(multipliers)


class _UnitsAtRows(Units):
    """An array over these units has each one's entry at its row, so nothing moves between the devices of a mesh."""

    @property
    def exists(self) -> Array:
        return self.weights > 0

    def total_weights(self) -> Array:
        return self.weights

    def largest(self, codes: Array) -> Array:
        return jnp.where(self.exists, codes, 0).astype(jnp.int32)

    def random_bits(self, key: Array) -> Array:
        if str(jax.random.key_impl(key)) != "threefry2x32":
            return super().for_rows(super().random_bits(key))
        # Threefry's `i`th word is the two halves of the `i`th derived key, combined.
        halves = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, self.unit_of_row))
        return halves[:, 0] ^ halves[:, 1]

    def for_rows(self, values: Array) -> Array:
        return values


def _bits_follow_index() -> bool:
    return bool(getattr(jax.config, "jax_threefry_partitionable", True))


def _last(counts: Array) -> Array:
    """Of a running count. XLA may gather a sharded array to slice it."""
    return counts.max() if sharded.is_divided(counts) else counts[-1]
