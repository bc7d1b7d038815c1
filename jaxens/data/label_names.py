"""Matching the columns of a data frame of several labels a row to those of the fit."""

from typing import Any

from jaxens.core import checks
from jaxens.core.messages import listed
from jaxens.core.pytree import PyTree
from jaxens.data.frames import comparable_name, is_frame


def label_names_of(y: PyTree) -> tuple[Any, ...] | None:
    """The names of a data frame's columns. None for an array, and if they repeat, since they then identify nothing."""
    if not is_frame(y):
        return None
    names = _names(y)
    return names if len(set(names)) == len(names) else None


def select_labels(name: str, y: PyTree, wanted: tuple[Any, ...] | None) -> PyTree:
    """The `wanted` columns of a data frame, in that order. Without names on both sides, `y` is returned as it is."""
    if wanted is None or not is_frame(y) or (names := _names(y)) == wanted:
        return y
    matches = {label: _positions(label, names) for label in wanted}
    if absent := [label for label, positions in matches.items() if not positions]:
        raise ValueError(f"{name} lacks the label columns {listed(absent)}; to match by position, pass an array")
    if repeated := [label for label, positions in matches.items() if len(positions) > 1]:
        raise ValueError(f"{name} has the label columns {listed(repeated)} more than once")
    return checks.as_array(name, y)[:, [position for (position,) in matches.values()]]


def _names(frame: Any) -> tuple[Any, ...]:
    # `frames.column_names` refuses repeated names. The `columns` of a pyarrow table are its arrays.
    return tuple(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def _positions(label: Any, names: tuple[Any, ...]) -> list[int]:
    matches = [position for position, name in enumerate(names) if comparable_name(name) == comparable_name(label)]
    if len(matches) > 1:
        return [position for position in matches if names[position] == label] or matches
    return matches
