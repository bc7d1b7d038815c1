"""Weighted quantile binning, from every row, so that rare values keep bins of their own."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.arrays import (
    count_below,
    from_ordinal,
    next_power_of_two,
    pad_rows,
    put,
    running_count,
    take,
    take_cells,
    to_ordinal,
)
from jaxens.core.blocks import map_in_blocks
from jaxens.core.pytree import Struct, is_traced, static
from jaxens.core.sums import fixed_point_unit, total

MISSING = 0


class Bins(Struct):
    """Binned features.

    Attributes:
        codes: (rows, features). `MISSING` for NaN, else the first bin from 1 whose upper edge is not below the value.
        upper: (features, bins). Each bin's upper edge, ending in infinity. The entry for `MISSING` is unused.
        words: (words, rows). The codes again, with neighbouring features packed in a uint32, low bits first.
        may_be_missing: False if no code is known to be `MISSING`, which halves the split search.
    """

    codes: Array
    upper: Array
    words: Array
    may_be_missing: bool = static(default=True)

    @classmethod
    def of(cls, codes: Array, upper: Array) -> "Bins":
        return cls(codes, upper, _packed(codes.T))

    @property
    def codes_per_word(self) -> int:
        return 4 // self.codes.dtype.itemsize

    def code_in(self, word: Array, position: Array | int) -> Array:
        n_bits = 32 // self.codes_per_word
        return word >> jnp.uint32(n_bits * position) & (2**n_bits - 1)

    def code_of(self, feature: Array) -> Array:
        """Each row's code for a feature of its own."""
        return take_cells(self.codes, jnp.arange(len(feature), dtype=jnp.int32), feature).astype(jnp.int32)

    @property
    def n_features(self) -> int:
        return self.upper.shape[0]

    @property
    def width(self) -> int:
        return self.upper.shape[1]

    def select(self, columns: Array) -> "Bins":
        return Bins.of(self.codes[:, columns], self.upper[columns]).replace(may_be_missing=self.may_be_missing)


def _packed(columns: Array) -> Array:
    per_word = 4 // columns.dtype.itemsize
    grouped = pad_rows(columns, -(-len(columns) // per_word) * per_word).astype(jnp.uint32)
    return reduce(jnp.bitwise_or, [grouped[place::per_word] << 32 // per_word * place for place in range(per_word)])


def bin_features(X: Array, weights: Array, n_bins: int) -> Bins:
    """At most `n_bins` bins of about equal weight for each column. Rows of weight 0 do not move the edges."""
    codes, upper, words, n_used, has_missing = _bin_columns(X, weights, min(n_bins, max(len(X), 2)))
    if is_traced(codes):
        return Bins(codes, upper, words)
    # Split search costs by the bin, and many real columns have few values. Rounding up limits recompilation.
    width = max(8, next_power_of_two(int(n_used)) + 1)
    return Bins(codes, jax.device_put(np.asarray(upper)[:, :width], upper.sharding), words, bool(has_missing))


@partial(jax.jit, static_argnames="n_bins")
def _bin_columns(X: Array, weights: Array, n_bins: int) -> tuple[Array, ...]:
    X, weights = lax.stop_gradient((X, weights))
    masses = jnp.ceil(weights / fixed_point_unit(total(weights))).astype(jnp.int32)

    def ordinals_of(x: Array) -> Array:
        """Integers in the order of the values that count, and the largest integer for those that do not."""
        ordinals = to_ordinal(jnp.where(x == 0, 0, x))
        return jnp.where((masses > 0) & ~jnp.isnan(x), ordinals, jnp.iinfo(ordinals.dtype).max)

    def bin_column(column: tuple[Array, Array]) -> tuple[Array, Array]:
        x, ascending = column
        edges = _edges(*_distinct_values(ordinals_of(x), ascending, masses), n_bins)
        codes = jnp.where(jnp.isnan(x), MISSING, 1 + count_below(edges, x))
        return codes.astype(np.min_scalar_type(n_bins)), jnp.pad(edges, 1, constant_values=jnp.inf)

    # One sort of all columns can use several cores.
    ascending = lax.sort(jax.vmap(ordinals_of)(X.T), is_stable=False)
    codes, upper = map_in_blocks(bin_column, (X.T, ascending), 64 * len(X))
    return codes.T, upper, _packed(codes), codes.max(), codes.min() == MISSING


def _distinct_values(ordinals: Array, ascending: Array, masses: Array) -> tuple[Array, Array]:
    """The ascending distinct values of a column and their total masses, padded with mass 0."""
    absent = jnp.iinfo(ordinals.dtype).max
    is_new = jnp.append(True, ascending[1:] != ascending[:-1])
    rank = running_count(is_new) - 1
    values = put(jnp.full_like(ordinals, absent), rank, ascending, is_new)
    # Sorting the masses along with the values would be 6 times slower on CPU, and equal ones need no order.
    place, mass = lax.cond(
        jnp.all((masses == masses.max()) | (masses == 0)),
        lambda: (rank, jnp.where(ascending == absent, 0, masses.max())),
        lambda: (count_below(values, ordinals), jnp.where(ordinals == absent, 0, masses)),
    )
    return from_ordinal(values), jnp.zeros_like(masses).at[place].add(mass, mode="drop")


def _edges(values: Array, masses: Array, n_bins: int) -> Array:
    """`n_bins - 1` ascending edges between distinct values, padded with infinity."""
    n_values, later_bins = total(masses > 0), jnp.arange(1, n_bins, dtype=jnp.int32)
    capped = _cap_heavy_values(jnp.where(jnp.isinf(values) & (masses > 0), 2**30, masses), total(masses), n_bins)
    reached = jnp.cumsum(capped, dtype=jnp.int32)
    boundaries = (later_bins * (reached[-1] / n_bins)).astype(jnp.int32)
    first = jnp.where(n_values <= n_bins, later_bins, count_below(reached - capped // 2, boundaries))
    is_edge = (first > jnp.append(0, first[:-1])) & (first < n_values)
    below, above = (take(values, jnp.clip(first - back, 0, len(values) - 1)) for back in (1, 0))
    middle = jnp.minimum(below / 2 + above / 2, jnp.finfo(values.dtype).max)
    edges = jnp.where((below <= middle) & (middle < above), middle, below)
    return lax.sort(jnp.where(is_edge, edges, jnp.inf))


def _cap_heavy_values(masses: Array, whole: Array, n_bins: int) -> Array:
    """Cap each mass at two bins' worth, which keeps it from sharing a bin and leaves the other bins to the rest."""

    def lower(_: Array, cap: Array) -> Array:
        is_heavy = masses > cap
        bins_left = jnp.maximum(n_bins - 2 * total(is_heavy), 2)
        return (2 * (total(jnp.where(is_heavy, 0, masses)) // bins_left) + 2).astype(jnp.int32)

    return jnp.minimum(masses, lax.fori_loop(0, 6, lower, (2 * (whole // n_bins)).astype(jnp.int32)))
