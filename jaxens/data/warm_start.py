"""Reading the rows of a warm start, which keeps the first fit's columns and levels."""

from typing import Any

import numpy as np

from jaxens.core.messages import listed, warn
from jaxens.core.pytree import is_addressable
from jaxens.data.columns import FrameColumn, from_array
from jaxens.data.conversion import is_ignored, read_columns, stack_columns, unseen_levels, with_stored_levels
from jaxens.data.frames import column_names, count_frame_rows
from jaxens.data.rows import RawRows, Rows, frame_weights
from jaxens.data.table import Table


def read_warm_start_rows(table: Table, raw: RawRows) -> Rows:
    """`read_rows`, with a warning for the columns and levels that the first fit's `table` lacks."""
    columns = read_columns(table, "X", raw.X)
    if columns is None:
        rows = Rows(raw._replace(X=with_stored_levels(table, "X", raw.X, warns=False)))
        by_position = _categorical_columns(table, raw.X if table.inexact_levels else rows.raw.X)
    else:
        weights = frame_weights("", raw, count_frame_rows("X", columns))
        rows = Rows(raw._replace(X=stack_columns(table, "X", columns, warns=False)), checked_weights=weights)
        by_position = dict(enumerate(columns.values()))
        _warn_about_filled_columns(table, by_position)
        if len(names := column_names("X", raw.X)) > len(columns):
            new = [name for name in names if name not in columns]
            warn(f"Drop the columns {listed(new)}, or fit a new model: the first fit lacked them, so they are ignored.")
    has_weight = rows.weights.is_positive
    _warn_about_new_levels(table, by_position, has_weight if isinstance(has_weight, np.ndarray) else None)
    return rows


def _warn_about_filled_columns(table: Table, columns: dict[int, FrameColumn]) -> None:
    filled = [
        table.labels[position]
        for position, column in columns.items()
        if table.content(position) == "missing" and not is_ignored(table, position, column)
    ]
    if filled:
        warn(
            f"Fit a new model to learn from the columns {listed(filled)}: they were empty in the first fit, so a "
            "learner that scales its features ignores them."
        )


def _categorical_columns(table: Table, X: Any) -> dict[int, FrameColumn]:
    """Those of an array, without its negative values, which are missing."""
    if not table.categorical or not is_addressable(X):
        return {}
    array = np.array(X, object) if isinstance(X, list | tuple) else np.asarray(X)
    if array.shape[1:] != (len(table.levels),) or array.dtype.kind not in "biufO":
        return {}
    columns = {}
    for position in table.categorical:
        column = from_array(f"column {table.labels[position]!r} of X", array[:, position])
        if column.content == "numbers":
            is_code = column.by_row(column.values.astype(float)) >= 0
            if position in table.text_levels:
                # The array holds codes, and only those out of range are new.
                is_code &= ~np.isin(column.values, table.stored_levels(position))
            columns[position] = column.select(np.where(is_code, np.arange(len(array)), -1))
    return columns


def _warn_about_new_levels(table: Table, columns: dict[int, FrameColumn], has_weight: np.ndarray | None) -> None:
    found = {}
    for position, column in columns.items():
        if column.content != "missing" and (position in table.categorical or is_ignored(table, position, column)):
            name = table.labels[position]
            unseen, counts, _ = unseen_levels(table, position, f"column {name!r} of X", column, has_weight)
            if unseen:
                found[name] = [unseen[index] for index in np.argsort(-counts, kind="stable")]
    if found:
        names = list(found)
        shown = "; ".join(f"{listed(found[name], 3)} in column {name!r}" for name in names[:3])
        if names[3:]:
            shown += f"; and some in the columns {listed(names[3:])}"
        warn(f"Fit a new model to learn new levels. The first fit lacked these, so they count as missing: {shown}")
