"""From features as learners see them, back to the values that the user gave."""

from typing import Any, Self

import numpy as np

from jaxens.api.model import Model
from jaxens.core.pytree import Struct
from jaxens.data.shift import Shift
from jaxens.data.table import Table


class ColumnValues(Struct):
    """A model's record of its columns' levels and origins."""

    table: Table
    shift: Shift

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model._schema.table, model._schema.feature_shift)

    def numbers(self, features: np.ndarray) -> np.ndarray:
        """With each column at its own origin. Categories stay codes, and dates become seconds since 1970."""
        numbers: np.ndarray = features + self.shift.origin + [origin or 0 for origin in self.table.origins]
        return numbers

    def for_display(self, features: np.ndarray) -> np.ndarray | None:
        """As objects, with levels and dates. None if all the columns are numbers."""
        if not self.table.categorical and all(origin is None for origin in self.table.origins):
            return None
        numbers = self.numbers(features)
        cells = numbers.astype(object)
        for position, (levels, origin) in enumerate(zip(self.table.levels, self.table.origins, strict=True)):
            is_known = np.isfinite(numbers[:, position])
            known = numbers[is_known, position]
            if levels is not None:
                cells[is_known, position] = np.fromiter((levels[int(code)] for code in known), object)
            elif origin is not None:
                cells[is_known, position] = np.datetime_as_string(as_dates(known.round()), unit="s")
        return cells


def as_dates(seconds: np.ndarray) -> Any:
    """From finite seconds since 1970."""
    return np.round(seconds * 1e6).astype(np.int64).astype("datetime64[us]")
