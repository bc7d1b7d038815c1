"""A warning for columns that a warm start cannot learn from, since it keeps the first fit's scaling."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxens.api.model import Model, part_of, placeholder_row
from jaxens.core.data import Data
from jaxens.core.interfaces import KeepsScaling
from jaxens.core.learner import has_layer
from jaxens.core.messages import listed, warn
from jaxens.core.pytree import is_addressable, is_staged


def warn_if_columns_stay_ignored(init: Model, data: Data) -> None:
    """A column with no spread in the first fit is scaled to 0, and one with no NaN got no indicator of it."""
    if not has_layer(init.learner, KeepsScaling):
        return
    if data.X.ndim != 2 or not is_addressable((init, data.X)) or is_staged():
        return
    table, X = init._schema.table, np.asarray(data.X)
    # `read_warm_start_rows` reports a frame's empty columns.
    is_numeric = np.array(
        [table.levels[each] is None and table.content(each) != "missing" for each in range(X.shape[1])]
    )
    had_no_spread, had_no_indicator = np.zeros((2, X.shape[1]), bool)
    for part in part_of(init, placeholder_row(init)).walk():
        if isinstance(part.learner, KeepsScaling) and part.mixed_by is None:
            positions = slice(None) if part.columns is None else np.asarray(part.columns)
            scaler = part.learner._scaler(part.params)
            had_no_spread[positions] |= np.asarray(scaler.scale) == 0
            had_no_indicator[positions] |= part.learner._imputes & (np.asarray(scaler.missing_share) == 0)

    def names_of(is_suspect: np.ndarray, shows_it: Callable[[np.ndarray], np.ndarray]) -> list[Any]:
        suspects = np.flatnonzero(is_suspect & is_numeric)
        return [table.labels[each] for each in suspects[shows_it(X[:, suspects])]]

    if names := names_of(had_no_spread, _varies):
        warn(
            f"Fit a new model to learn from the columns {listed(names)}: they were constant or empty in the first "
            "fit, whose scaling ignores them."
        )
    if names := names_of(had_no_indicator & ~had_no_spread, _has_missing_values):
        warn(
            f"Fit a new model to learn from the missing values in the columns {listed(names)}: the first fit had "
            "none there, so they count as the mean."
        )


def _varies(columns: np.ndarray) -> np.ndarray:
    return np.asarray(np.fmax.reduce(columns) > np.fmin.reduce(columns))


def _has_missing_values(columns: np.ndarray) -> np.ndarray:
    return np.asarray(np.isnan(columns).any(0))
