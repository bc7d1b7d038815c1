"""What a model remembers of its columns: their names, their categories, and the origins of their dates.

A frame becomes an array in which text is codes and dates are seconds. Categories that are numbers stay as they are
there, so that such an array and the frame's own numbers mean the same. They become codes on the way to a learner.
"""

from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxens.core import checks
from jaxens.core.checks import Validity
from jaxens.core.kinds import MAX_LEVELS, Kinds
from jaxens.core.numerics.arrays import count_below
from jaxens.core.pytree import Struct, is_addressable, static
from jaxens.data.aliases import aliases_of
from jaxens.data.columns import Content
from jaxens.data.levels import Levels, NumericLevels, TextLevels, is_text

_ROWS_IN_CACHE = 4096


class Table(Struct):
    """The columns of the training data. Each field has an entry for each column.

    Attributes:
        names: The columns' names, or None if `X` was an array.
        levels: The categories in the order of their codes, or None for a column that has none.
        origins: For dates, the seconds since 1970 that become 0. Otherwise None.
        contents: What the columns held. None for an array without categories, and for a model of release 0.1.
        unseen_rates: The share of new rows that are expected to hold a new level. None if `contents` is.
    """

    names: tuple[Any, ...] | None = static()
    levels: tuple[Levels | None, ...] = static()
    origins: tuple[float | None, ...] = static()
    contents: tuple[Content, ...] | None = static(default=None)
    unseen_rates: tuple[float, ...] | None = static(default=None)

    def _check_loaded(self) -> None:
        fields = (self.origins, self.labels, self.contents or self.levels, self.unseen_rates or self.levels)
        if any(len(field) != len(self.levels) for field in fields):
            raise ValueError("the columns' names, levels and origins differ in number")

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached properties."""
        return {name: getattr(self, name) for name in ("names", "levels", "origins", "contents", "unseen_rates")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"contents": None, "unseen_rates": None} | state)

    @property
    def labels(self) -> tuple[Any, ...]:
        """The columns' names or, for an array, their positions."""
        return self.names or tuple(range(len(self.levels)))

    @cached_property
    def categorical(self) -> list[int]:
        """The positions of the categorical columns."""
        return [position for position, levels in enumerate(self.levels) if levels is not None]

    @cached_property
    def aliases(self) -> dict[Any, Any]:
        return aliases_of(self.names)

    @cached_property
    def anonymous(self) -> "Table":
        """A table that reads arrays as this one does, without its names, texts or dates."""
        levels = tuple(tuple(range(len(each))) if each and is_text(each) else each for each in self.levels)
        names = tuple(self.aliases.values()) if self.names and self.categorical else None
        contents: tuple[Content, ...] = tuple(each if each == "ids" else "numbers" for each in self.contents or ())
        return Table(names, levels, (None,) * len(levels), contents if "ids" in contents else None)

    @cached_property
    def of_codes(self) -> "Table":
        """A table that reads arrays in which every category is already its code."""
        levels = tuple(each and tuple(range(len(each))) for each in self.levels)
        return Table(None, levels, (None,) * len(levels))

    @cached_property
    def kinds(self) -> Kinds | None:
        if self.names is None and not self.categorical:
            return None
        n_levels = tuple(0 if levels is None else max(len(levels), 1) for levels in self.levels)
        return Kinds(n_levels, self.names)

    def content(self, position: int) -> Content:
        if self.contents is not None:
            return self.contents[position]
        if is_text(self.levels[position]):
            return "text"
        return "numbers" if self.origins[position] is None else "dates"

    def unseen_rate(self, position: int) -> float:
        if self.unseen_rates is not None:
            return self.unseen_rates[position]
        return float(len(self.levels[position] or ()) > MAX_LEVELS)

    @cached_property
    def text_levels(self) -> dict[int, TextLevels]:
        return {
            position: TextLevels(levels, self.content(position) == "objects")
            for position, levels in enumerate(self.levels)
            if levels and is_text(levels)
        }

    @cached_property
    def numeric_levels(self) -> dict[int, NumericLevels]:
        return {
            position: NumericLevels(levels, self.content(position) == "ids")
            for position, levels in enumerate(self.levels)
            if levels and not is_text(levels)
        }

    @cached_property
    def inexact_levels(self) -> dict[int, NumericLevels]:
        """Those that a value may stand for without being equal to what is stored."""
        return {position: levels for position, levels in self.numeric_levels.items() if levels.depend_on_precision}

    @cached_property
    def plain_numbers(self) -> set[int]:
        """The positions of the numeric columns that are not categorical."""
        return {each for each, levels in enumerate(self.levels) if levels is None and self.content(each) == "numbers"}

    def stored_levels(self, position: int) -> np.ndarray:
        """What the array holds for each level of a column."""
        if position in self.numeric_levels:
            return self.numeric_levels[position].stored
        return np.arange(len(self.levels[position] or ()), dtype=float)

    @cached_property
    def _columns_of_codes(self) -> tuple[np.ndarray, np.ndarray]:
        """The columns whose stored levels are 0, 1, 2 and so on, and their numbers of levels."""
        positions, n_levels = [], []
        for position in self.categorical:
            stored = self.stored_levels(position)
            if (stored == np.arange(len(stored))).all():
                positions.append(position)
                n_levels.append(len(stored))
        return np.array(positions, int), np.array(n_levels, int)

    @cached_property
    def _columns_to_search(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For the other categorical columns, the stored levels in ascending order and their codes, ending in NaN."""
        positions_of_codes, _ = self._columns_of_codes
        lookups = {}
        for position in set(self.categorical).difference(positions_of_codes.tolist()):
            stored = self.stored_levels(position)
            lookups[position] = np.append(np.sort(stored), np.nan), np.append(stored.argsort(), np.nan)
        return lookups

    def write_codes(self, array: np.ndarray, features: np.ndarray) -> set[int]:
        """In `features`, a rounded copy of `array`, turn categories into codes. Any other value becomes NaN.

        Returns the columns that have such a value.
        """
        with_unknown: set[int] = set()
        if not self.categorical:
            return with_unknown
        positions, n_levels = self._columns_of_codes
        for start in range(0, len(array), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            values = array[rows, positions].astype(float, copy=False)
            is_unknown = (values < 0) | (values >= n_levels) | (values > np.floor(values))
            if is_unknown.any():
                features[rows, positions] = np.where(is_unknown, np.nan, values)
                with_unknown.update(positions[is_unknown.any(0)].tolist())
        for position, (ascending, codes) in self._columns_to_search.items():
            values = array[:, position].astype(float)
            index = np.searchsorted(ascending, values)
            is_level = ascending[index] == values
            features[:, position] = np.where(is_level, codes[index], np.nan)
            if not is_level.all():
                with_unknown.add(position)
        return with_unknown

    def with_codes(self, name: str, array: Any, features: Any) -> Any:
        """`write_codes` as a pure function, for `features` that are a JAX array."""
        if not self.categorical:
            return features
        codes = [self._codes(name, position, array[:, position]) for position in self.categorical]
        return features.at[:, np.array(self.categorical)].set(jnp.stack(codes, 1).astype(features.dtype))

    def _codes(self, name: str, position: int, values: Any) -> Any:
        name = f"column {self.labels[position]!r} of {name}"
        dtype = np.dtype(float) if isinstance(values, np.ndarray) else jnp.result_type(float)
        stored = self.stored_levels(position).astype(dtype)
        if len(np.unique(stored)) < len(stored):
            raise ValueError(f"{dtype} merges levels of {name}: pass it on the host, or as text")
        if self.content(position) != "ids":
            return _search(stored, np.arange(len(stored)), values.astype(dtype))
        return _codes_of_ids(name, self.numeric_levels[position], values)

    def check_traced_codes(self, X: Any, has_weight: Any) -> Validity:
        """Levels cannot be counted under a trace, so a value that is no code would pass for a missing one."""
        if not self.categorical or is_addressable(X):
            return True
        codes = X[:, np.array(self.categorical)]
        is_missing = ~(codes >= 0)  # negative or NaN
        is_code = (codes < MAX_LEVELS) & (codes % 1 == 0)
        is_valid = is_missing | is_code | ~has_weight[:, None]
        return checks.require("a traced categorical column", f"codes from 0 to {MAX_LEVELS - 1}", is_valid, codes)


def _search(levels: np.ndarray, codes: np.ndarray, values: Any) -> Any:
    """The code of the level that equals each value, or NaN."""
    xp = np if isinstance(values, np.ndarray) else jnp
    if len(levels) == 0:
        return xp.full(values.shape, np.nan)
    order = np.argsort(levels)
    ascending = xp.asarray(levels[order])
    n_below = np.searchsorted(ascending, values) if xp is np else count_below(ascending, values)
    index = xp.minimum(n_below, len(levels) - 1)
    return xp.where(ascending[index] == values, xp.asarray(codes[order])[index], np.nan)


def _codes_of_ids(name: str, ids: NumericLevels, values: Any) -> Any:
    """Integers are the ids themselves. Floats are what `encode` gives, or ids that stay distinct when rounded."""
    if values.dtype.kind in "iu":
        if values.dtype.itemsize < 8:
            raise ValueError(f"pass {name} on the host, or through encode: {values.dtype} cannot hold its ids")
        limits = np.iinfo(values.dtype)
        levels = np.array(ids.levels, object)
        codes = np.flatnonzero((levels >= limits.min) & (levels <= limits.max))
        return _search(levels[codes].astype(values.dtype), codes, values)
    rounded, codes, counts = np.unique(ids.floats.astype(values.dtype), return_index=True, return_counts=True)
    is_merged = jnp.isin(values, rounded[counts > 1])
    checks.require(name, f"integers, or from encode: {values.dtype} merges its ids", ~is_merged, values)
    levels = np.append(ids.stored.astype(values.dtype), rounded[counts == 1])
    return _search(levels, np.append(np.arange(len(ids.stored)), codes[counts == 1]), values)
