"""The names and categories of an imported model's columns."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxens.core.checks import MAX_EXACT_INTEGER, is_missing
from jaxens.core.messages import listed
from jaxens.data.columns import Content, from_categories
from jaxens.data.levels import Levels
from jaxens.data.spelling import text_of
from jaxens.data.table import Table
from jaxens.interop.source import Categories, unsupported

PASS_FRAME = "Pass X=, a pandas data frame with the training columns and their dtypes."


def column_names(
    stored: Sequence[str] | None, n_columns: int, frame: Any, spell: Callable[[Any], str] = str
) -> tuple[Any, ...] | None:
    """The names in the order of training, as `frame` has them if it is given. The library `stored` each as `spell`."""
    if frame is None:
        # A frame without names has its positions in their place.
        is_unnamed = stored is None or list(stored) == list(map(str, range(n_columns)))
        return None if is_unnamed else tuple(stored or ())
    if not frame.columns.is_unique:
        raise ValueError("the columns of X must have distinct names")
    if stored is None:
        if len(frame.columns) != n_columns:
            raise ValueError(f"X has {len(frame.columns)} columns, but the source was fitted to {n_columns}")
        return tuple(frame.columns)
    # A name that is spelled as it was stored comes before one that only becomes so.
    name_of = {spell(name): name for name in frame.columns} | {name: name for name in frame.columns}
    if absent := [name for name in stored if name not in name_of]:
        raise ValueError(f"X lacks the columns {listed(absent)}")
    return tuple(name_of[name] for name in stored)


def frame_levels(frame: Any, names: tuple[Any, ...] | None) -> dict[int, list[Any]]:
    """By position in `names`, the categories of the columns that have a categorical dtype."""
    dtypes = [frame[name].dtype for name in names or ()]
    return {position: dtype.categories.tolist() for position, dtype in enumerate(dtypes) if dtype.name == "category"}


def table_of(names: tuple[Any, ...] | None, categories: list[Categories | None]) -> Table:
    """Levels keep the library's order, so that an array of its codes for text means the same to both."""
    n_columns = len(categories)
    origins = (None,) * n_columns
    if names is None and not any(categories):
        return Table(None, (None,) * n_columns, origins)
    contents, levels = zip(*map(_content_and_levels, names or range(n_columns), categories), strict=True)
    return Table(names, levels, origins, contents, unseen_rates=(0.0,) * n_columns)


def _content_and_levels(label: Any, categories: Categories | None) -> tuple[Content, Levels | None]:
    if categories is None:
        return "numbers", None
    levels, name = list(categories.levels), f"column {label!r}"
    if not levels:
        return "missing", ()
    if any(map(is_missing, levels)):
        raise unsupported(name, "it has None as a category of its own, apart from NaN. Train with NaN in its place.")
    content = from_categories(name, levels, np.arange(len(levels))).content
    if content != "numbers":
        texts = tuple(map(text_of, levels))
        if len(set(texts)) < len(texts):
            raise unsupported(name, "two of its categories have the same text")
        return content, texts
    numbers = tuple(int(level) if level % 1 == 0 else float(level) for level in levels)
    are_ids = all(isinstance(level, int) for level in levels) and max(map(abs, numbers)) >= MAX_EXACT_INTEGER
    return "ids" if are_ids else "numbers", numbers
