"""Features as small integer codes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import map_in_blocks
from jaxens.core.kinds import Kinds
from jaxens.core.mesh import divides_rows, on_shards
from jaxens.core.numerics.arrays import count_below, next_power_of_two, take_cells
from jaxens.core.numerics.sums import total
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import Struct, is_traced, static
from jaxens.trees.edges import shared_edges
from jaxens.trees.fixed_point import extra_bits, fixed_point_units
from jaxens.trees.kernels import calls
from jaxens.trees.kernels.library import warn_if_absent
from jaxens.trees.kernels.primitive import expects_kernels, run_kernel

MISSING = 0


class Bins(Struct):
    """Binned features.

    Attributes:
        codes: (rows, features). `MISSING` for NaN, else the first bin from 1 whose upper edge is not below the value.
            For a category, its code plus 1.
        upper: (features, bins). Each bin's upper edge, ending in infinity. The entry for `MISSING` is unused.
        columns: The transpose of `codes`, by which the kernels route rows. If None, they make it for each tree.
        n_used: (features,), each one's largest code plus 1. If None, the kernels find it for each tree.
        may_be_missing: False if it is known that no code is `MISSING`, which halves the JAX growers' search.
    """

    codes: Array
    upper: Array
    columns: Array | None = None
    n_used: Array | None = None
    may_be_missing: bool = static(default=True)

    def with_codes(self, codes: Array) -> "Bins":
        return self.replace(codes=codes, columns=None, n_used=None)

    def code_of(self, feature: Array) -> Array:
        """Each row's code for its own entry of `feature` (rows,)."""
        return take_cells(self.codes, lax.iota(jnp.int32, len(feature)), feature).astype(jnp.int32)

    @property
    def n_features(self) -> int:
        return self.upper.shape[0]

    @property
    def width(self) -> int:
        return self.upper.shape[1]

    def select(self, features: Array) -> "Bins":
        upper, columns, n_used = jax.tree.map(lambda each: each[features], (self.upper, self.columns, self.n_used))
        return Bins(self.codes[:, features], upper, columns, n_used, self.may_be_missing)


class Binning(Struct):
    """The settings for binning.

    Attributes:
        n_levels: (features,), each column's count of levels, or 0 if it is numeric. None if all are numeric.
        n_bins: The most bins for a numeric column.
        width: The width of `Bins.upper`.
    """

    n_levels: Array | None
    n_bins: int = static()
    width: int = static()


def level_codes(values: Array, n_levels: Array | int) -> Array:
    """A categorical value's code: its level plus 1, or `MISSING` for anything that is not a level."""
    return jnp.where((values >= 0) & (values < n_levels), values + 1, MISSING).astype(jnp.int32)


def bin_features(X: Array, weights: Array, n_bins: int, kinds: Kinds | None = None) -> Bins:
    """At most `n_bins` bins of about equal weight for each column. Rows of weight 0 do not move the edges."""
    warn_if_absent()
    n_bins = min(n_bins, max(len(X), 2))
    n_levels, max_levels = None, 0
    if kinds is not None and kinds.n_categorical:
        n_levels = kinds.selected_levels
        max_levels = int(kinds.usable_levels.max())
    bins = _bin_columns(X, weights, Binning(n_levels, n_bins, width=max(n_bins, max_levels) + 1))
    if is_traced(bins) or expects_kernels():
        return bins
    # The JAX growers' search costs by the bin, and many real columns have few values. Rounding up limits recompilation.
    largest, has_missing = _largest_code_and_has_missing(bins.codes)
    width = max(8, next_power_of_two(int(largest)) + 1)
    upper = jax.device_put(np.asarray(bins.upper)[:, :width], bins.upper.sharding)
    return Bins(bins.codes, upper, may_be_missing=bool(has_missing))


@bounded_jit
def _bin_columns(X: Array, weights: Array, binning: Binning) -> Bins:
    X, weights = lax.stop_gradient((X, weights))
    if divides_rows() or X.dtype.itemsize < 4:
        return Bins(*on_shards(_bin_shard, (X, weights), binning))
    integer_weights, _ = _integer_weights(weights)
    bins: Bins = run_kernel(bin_in_kernel, bin_in_jax, X, integer_weights, binning)
    return bins if expects_kernels() else bins.with_codes(bins.codes)


def _integer_weights(weights: Array) -> tuple[Array, Array | int]:
    """Weights whose sum on a device fits in int32, and the bits to drop so that the sum over all devices does."""
    unit, device_unit = fixed_point_units(total(weights), len(weights))
    if device_unit is None:
        return jnp.ceil(weights / unit).astype(jnp.int32), 0
    return jnp.ceil(weights / device_unit).astype(jnp.int32), extra_bits(unit, device_unit)


def _bin_shard(rows: tuple[Array, Array], binning: Binning) -> tuple[Array, Array]:
    X, weights = rows
    return _bin_rows(X, binning, *_integer_weights(weights))


@bounded_jit
def _largest_code_and_has_missing(codes: Array) -> tuple[Array, Array]:
    return codes.max(), codes.min() == MISSING


def bin_in_kernel(X: Array, integer_weights: Array, binning: Binning, n_threads: int = 0) -> Bins:
    return Bins(*calls.bin_columns(X, integer_weights, binning.n_levels, binning.n_bins, binning.width, n_threads))


def bin_in_jax(X: Array, integer_weights: Array, binning: Binning) -> Bins:
    codes, upper = _bin_rows(X, binning, integer_weights)
    return Bins(codes, upper, codes.T, codes.max(0).astype(jnp.int32) + 1)


def _bin_rows(X: Array, binning: Binning, integer_weights: Array, n_extra_bits: Array | int = 0) -> tuple[Array, Array]:
    """`Bins.codes` and `Bins.upper`."""
    bin_column = partial(_bin_column, binning, integer_weights, n_extra_bits)
    codes, upper = map_in_blocks(bin_column, (X.T, binning.n_levels), 64 * len(X))
    return codes.T, upper


def _bin_column(
    binning: Binning, integer_weights: Array, n_extra_bits: Array | int, column: tuple[Array, Array | None]
) -> tuple[Array, Array]:
    x, n_levels = column
    edges = shared_edges(x, integer_weights, binning.n_bins, n_extra_bits)
    codes = jnp.where(jnp.isnan(x), MISSING, 1 + count_below(edges, x))
    if n_levels is not None:
        codes = jnp.where(n_levels > 0, level_codes(x, n_levels), codes)
        edges = jnp.where(n_levels > 0, jnp.inf, edges)
    upper = jnp.pad(edges, (1, binning.width - binning.n_bins), constant_values=jnp.inf)
    return codes.astype(np.min_scalar_type(binning.width - 1)), upper
