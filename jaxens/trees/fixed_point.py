"""The units of the integer sums, and how devices add theirs together.

Up to `MAX_ROWS` rows in all, every device counts in the units that a single one would. With more, a row would keep too
few bits, so the sums are *wide*: a device counts its own rows in finer units, and the devices add the two halves of
each sum apart, which is exact. Only the finished sums are rounded to 30 bits, for the split search.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.mesh import add_shards, count_shards, largest_of_shards
from jaxens.core.numerics.sums import fixed_point_unit

MAX_ROWS = 2**26
"""On one device. A statistic's sum has 30 bits, so beyond this a row would get fewer than 3."""
MAX_ROWS_ON_A_MESH = 2**31 - 1
"""Rows are counted in int32."""

_HALF_BITS = 16


def are_sums_wide(n_rows: int) -> bool:
    """Given the number of rows on each device."""
    return n_rows * count_shards() > MAX_ROWS


def fixed_point_units(magnitudes: Array, n_rows: int) -> tuple[Array, Array | None]:
    """The units of sums over all the rows and, if they are wide, over one device's. `magnitudes` are this device's."""
    if not are_sums_wide(n_rows):
        return fixed_point_unit(add_shards(magnitudes)), None
    device_units = fixed_point_unit(largest_of_shards(magnitudes))
    # Each row may be rounded up by a unit.
    rounding = float(n_rows * count_shards()) * device_units
    return fixed_point_unit(add_shards(magnitudes) + rounding), device_units


def extra_bits(units: Array, device_units: Array) -> Array:
    """How many bits finer a device's units are."""
    return 31 - lax.clz((units / device_units).astype(jnp.int32))


class Scale(NamedTuple):
    """The real value of 1 in the integer sums of weights, of hessians and of targets. Each is a scalar, or one a node.

    If the sums are wide, `on_device` has the units in which a device counts its rows.
    """

    weight: Array
    hessian: Array
    target: Array
    on_device: "Scale | None" = None

    @classmethod
    def of(cls, magnitudes: Array, n_rows: int) -> "Scale":
        """From the weighted sums of this device's `n_rows` rows' magnitudes, with the three on a last axis."""
        units, device_units = fixed_point_units(magnitudes, n_rows)
        return cls._unstacked(units, None if device_units is None else cls._unstacked(device_units, None))

    @classmethod
    def _unstacked(cls, units: Array, on_device: "Scale | None") -> "Scale":
        weight, hessian, target = jnp.unstack(units, axis=-1)
        return cls(weight, hessian, target, on_device)

    @property
    def of_rows(self) -> "Scale":
        """The units of a row's own statistics."""
        return self if self.on_device is None else self.on_device

    def add_devices(self, sums: Array) -> Array:
        """The exact total of each device's `sums` (bins, stats, ...). If wide, it has low halves and then high ones."""
        if self.on_device is not None:
            sums = jnp.concatenate([sums & (2**_HALF_BITS - 1), sums >> _HALF_BITS], 1)
        return add_shards(sums)

    def rounded(self, sums: Array, first_target: int) -> Array:
        """(bins, stats, features, nodes) in these units, from a result of `add_devices` or a difference of two."""
        if self.on_device is None:
            return sums
        low, high = jnp.split(sums, 2, 1)
        weight, hessian, target = map(extra_bits, self[:3], self.on_device[:3])
        by_stat = [weight, hessian][:first_target] + [target] * (low.shape[1] - first_target)
        shift = jnp.stack(by_stat).reshape(1, len(by_stat), 1, -1)
        half_unit = (1 << shift) >> 1
        return (high << (_HALF_BITS - shift)) + ((low + half_unit) >> shift)

    def add_squares(self, squares: Array) -> Array:
        """The total of each device's sums of `row_squares`, in these units."""
        if self.on_device is not None:
            squares *= (self.on_device.target / self.target) ** 2 * (self.weight / self.on_device.weight)
        return add_shards(squares)
