"""Features as small integer codes."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.arrays import (
    count_below,
    next_power_of_two,
    pad_rows,
    take,
    take_cells,
)
from jaxens.core.blocks import map_in_blocks
from jaxens.core.kinds import Kinds
from jaxens.core.mesh import on_shards
from jaxens.core.pytree import PyTree, Struct, is_traced, static
from jaxens.core.sums import fixed_point_unit, total
from jaxens.trees.edges import shared_edges

MISSING = 0


class Bins(Struct):
    """Binned features.

    Attributes:
        codes: (rows, features). `MISSING` for NaN, else the first bin from 1 whose upper edge is not below the value.
            For a category, its code plus 1.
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
        word, position = jnp.divmod(feature.astype(jnp.uint32), jnp.uint32(self.codes_per_word))
        return self.code_in(take_cells(self.words, word, lax.iota(jnp.uint32, len(word))), position).astype(jnp.int32)

    def of_rows(self, rows: Array) -> "Bins":
        words = take_cells(self.words, jnp.arange(len(self.words), dtype=jnp.int32)[:, None], rows[None])
        return self.replace(codes=take(self.codes, rows), words=words)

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


def level_codes(values: Array, n_levels: Array | int) -> Array:
    return jnp.where((values >= 0) & (values < n_levels), values + 1, MISSING).astype(jnp.int32)


def bin_features(X: Array, weights: Array, n_bins: int, kinds: Kinds | None = None) -> Bins:
    """At most `n_bins` bins of about equal weight for each column. Rows of weight 0 do not move the edges."""
    n_levels, most = None, 0
    if kinds is not None and kinds.n_categorical:
        n_levels, most = kinds.of_each(kinds.usable_levels), int(kinds.usable_levels.max())
    codes, upper, words, n_used, has_missing = _bin_columns(X, weights, n_levels, min(n_bins, max(len(X), 2)), most)
    if is_traced(codes):
        return Bins(codes, upper, words)
    # Split search costs by the bin, and many real columns have few values. Rounding up limits recompilation.
    width = max(8, next_power_of_two(int(n_used)) + 1)
    return Bins(codes, jax.device_put(np.asarray(upper)[:, :width], upper.sharding), words, bool(has_missing))


@partial(jax.jit, static_argnames=("n_bins", "most_levels"))
def _bin_columns(X: Array, weights: Array, n_levels: Array | None, n_bins: int, most_levels: int) -> tuple[Array, ...]:
    X, weights = lax.stop_gradient((X, weights))
    masses = jnp.ceil(weights / fixed_point_unit(total(weights))).astype(jnp.int32)
    (codes, words), upper = on_shards(partial(_bin_rows, n_bins, most_levels), (X, masses), n_levels)
    return codes, upper, words.T, codes.max(), codes.min() == MISSING


def _bin_rows(n_bins: int, most_levels: int, rows: tuple[Array, Array], n_levels: Array | None) -> tuple[PyTree, Array]:
    X, masses = rows

    def bin_column(column: tuple[Array, Array | None]) -> tuple[Array, Array]:
        x, n_levels = column
        edges = shared_edges(x, masses, n_bins)
        codes = jnp.where(jnp.isnan(x), MISSING, 1 + count_below(edges, x))
        if n_levels is not None:
            codes = jnp.where(n_levels > 0, level_codes(x, n_levels), codes)
            edges = jnp.where(n_levels > 0, jnp.inf, edges)
        upper = jnp.pad(edges, (1, 1 + max(most_levels - n_bins, 0)), constant_values=jnp.inf)
        return codes.astype(np.min_scalar_type(len(upper) - 1)), upper

    codes, upper = map_in_blocks(bin_column, (X.T, n_levels), 64 * len(X))
    words = _packed(codes)
    # Transposing words is 3 times faster on CPU than transposing bytes.
    by_row = lax.bitcast_convert_type(words.T, codes.dtype).reshape(len(X), -1)[:, : len(codes)]
    return (by_row, words.T), upper
