"""What a model remembers of its columns: their names, their categories, and the origins of their dates.

A frame becomes an array in which text is codes and dates are seconds. Categories that are numbers stay as they are
there, so that such an array and the frame's own numbers mean the same. They become codes on the way to a learner.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxens.api.frames import FrameColumn, is_frame, read_frame
from jaxens.core import columns
from jaxens.core.columns import ArrayLike, Validity
from jaxens.core.kinds import MAX_LEVELS, Column, Kinds, find_column
from jaxens.core.pytree import Struct, is_at_hand, static

Levels = tuple[Any, ...]


class Table(Struct):
    """Each field has an entry for each column.

    Attributes:
        names: None for an array.
        levels: The categories in the order of their codes, or None for a column that has none.
        origins: For dates, the seconds since 1970 that become 0. Otherwise None.
    """

    names: tuple[Any, ...] | None = static()
    levels: tuple[Levels | None, ...] = static()
    origins: tuple[float | None, ...] = static()

    def check(self) -> None:
        if not len(self.levels) == len(self.origins) == len(self.labels):
            raise ValueError("the columns' names, levels and origins differ in number")

    @property
    def labels(self) -> tuple[Any, ...]:
        return self.names or tuple(range(len(self.levels)))

    @property
    def categorical(self) -> list[int]:
        return [position for position, levels in enumerate(self.levels) if levels is not None]

    @property
    def kinds(self) -> Kinds | None:
        if self.names is None and not self.categorical:
            return None
        return Kinds(tuple(0 if levels is None else max(len(levels), 1) for levels in self.levels), self.names)

    def stored_levels(self, position: int) -> np.ndarray:
        """What the array holds for each level of a column."""
        levels = self.levels[position] or ()
        return np.arange(len(levels), dtype=float) if _is_text(levels) else np.array(levels, float)

    def as_array(self, name: str, X: ArrayLike) -> ArrayLike:
        """A frame's columns are matched by name. Anything else is left as it is."""
        return self._from_columns(name, read_frame(name, X, self.names)) if is_frame(X) else X

    def _from_columns(self, name: str, found: dict[Any, FrameColumn]) -> np.ndarray:
        if len(found) != len(self.levels):
            raise ValueError(f"{name} has {len(found)} columns, but the model was fitted to {len(self.levels)}")
        arrays = []
        for (title, column), levels, origin in zip(found.items(), self.levels, self.origins, strict=True):
            form = "text" if _is_text(levels) else "numbers" if origin is None else "dates"
            if column.form == "nothing" or levels == ():
                arrays.append(np.full(len(column.values), np.nan))
            elif column.form != form:
                raise TypeError(f"column {title!r} of {name} holds {column.form}, but the model was fitted to {form}")
            elif form == "text":
                code_of = {level: code for code, level in enumerate(levels or ())}
                arrays.append(np.array([code_of.get(value, np.nan) for value in column.values], float))
            else:
                arrays.append(column.values - (origin or 0))
        return np.stack(arrays, 1)

    def with_codes(self, name: str, array: Any, features: Any) -> Any:
        """`features` with the codes of the `array`'s categories. Any other value becomes NaN."""
        if not self.categorical:
            return features
        codes = [self._codes(name, position, array[:, position]) for position in self.categorical]
        if not isinstance(features, np.ndarray):
            return features.at[:, np.array(self.categorical)].set(jnp.stack(codes, 1).astype(features.dtype))
        features = features.copy()
        features[:, self.categorical] = np.stack(codes, 1)
        return features

    def _codes(self, name: str, position: int, values: Any) -> Any:
        xp, dtype = (np, float) if isinstance(values, np.ndarray) else (jnp, jnp.result_type(float))
        stored = np.append(self.stored_levels(position), np.inf)
        if len(np.unique(stored.astype(dtype))) < len(stored):
            raise ValueError(
                f"{dtype} merges levels of column {self.labels[position]!r} of {name}: pass it on the host, or as text"
            )
        order = np.argsort(stored)
        ascending, values = xp.asarray(stored[order], dtype), values.astype(dtype)
        place = xp.minimum(xp.searchsorted(ascending, values), len(stored) - 1)
        return xp.where((ascending[place] == values) & (place < len(stored) - 1), xp.asarray(order)[place], np.nan)

    def check_traced_codes(self, X: Any, counted: Any) -> Validity:
        """Levels cannot be counted under a trace, so a value that is no code would pass for a missing one."""
        if not self.categorical or is_at_hand(X):
            return True
        codes = X[:, np.array(self.categorical)]
        is_code = ~(codes >= 0) | ((codes < MAX_LEVELS) & (codes % 1 == 0)) | ~counted[:, None]
        return columns.require("a traced categorical column", f"codes from 0 to {MAX_LEVELS - 1}", is_code, codes)


def table_of_frame(X: Any, declared: Iterable[Column], weights_for: Any) -> tuple[Table, np.ndarray]:
    """A training frame's table and array. `weights_for(n)` gives its rows' weights."""
    found = read_frame("X", X)
    names, weights = tuple(found), weights_for(len(next(iter(found.values())).values))
    chosen = {find_column("categorical", column, names, len(names)) for column in declared}
    levels, origins = [], []
    for position, column in enumerate(found.values()):
        is_present = (
            np.not_equal(column.values, np.array(None)) if column.form == "text" else np.isfinite(column.values)
        )
        values, own = (each[is_present & (weights > 0)] for each in (column.values, weights))
        origins.append(float(np.median(values) // 1 if len(values) else 0) if column.form == "dates" else None)
        has_levels = column.is_categorical or position in chosen
        levels.append(_levels(values - origins[-1] if origins[-1] else values, own) if has_levels else None)
    table = Table(names, tuple(levels), tuple(origins))
    return table, table._from_columns("X", found)


def table_of_array(X: Any, declared: Iterable[Column], weights: np.ndarray) -> Table:
    """In an array a negative code is a missing one."""
    levels: list[Levels | None] = [None] * X.shape[1]
    for position in (find_column("categorical", column, None, X.shape[1]) for column in declared):
        if X.ndim != 2:
            raise ValueError(f"categorical needs X of shape (rows, columns), got {X.shape}")
        if is_at_hand(X):
            values = np.asarray(X)[:, position].astype(float)
            is_level = (values >= 0) & (values < np.inf) & (weights > 0)
            levels[position] = _levels(values[is_level], weights[is_level])
        else:
            levels[position] = tuple(range(MAX_LEVELS))
    return Table(None, tuple(levels), (None,) * len(levels))


def _levels(values: np.ndarray, weights: np.ndarray) -> Levels:
    """In order, but with the `MAX_LEVELS` heaviest first."""
    totals: Counter[Any] = Counter()
    for value, weight in zip(values.tolist(), weights.tolist(), strict=True):
        totals[value] += weight
    by_weight = sorted(totals, key=lambda level: (-totals[level], level))
    ordered = sorted(by_weight[:MAX_LEVELS]) + sorted(by_weight[MAX_LEVELS:])
    return tuple(int(level) if isinstance(level, float) and level.is_integer() else level for level in ordered)


def _is_text(levels: Levels | None) -> bool:
    return levels is not None and len(levels) > 0 and isinstance(levels[0], str)
