"""Inside a fit a frozen model gets bare features, so the fit must code each column as that model does."""

import numpy as np

from jaxens.core.messages import listed
from jaxens.core.pytree import is_addressable
from jaxens.data.frames import comparable_name
from jaxens.data.infer_table import table_of_array
from jaxens.data.levels import Levels, is_text
from jaxens.data.rows import Rows
from jaxens.data.schema import Schema
from jaxens.data.table import Table


def with_codes_of(frozen: Table, table: Table, rows: Rows) -> Table:
    """The `table` of these rows, with the `frozen` model's origins for dates, and its levels before any others."""
    if len(frozen.levels) != len(table.levels):
        return table
    levels, origins = list(table.levels), list(table.origins)
    for position, own in enumerate(table.levels):
        if own is None and None not in (frozen.origins[position], origins[position]):
            origins[position] = frozen.origins[position]
        first, content = _levels_as_read(frozen, table, position), table.content(position)
        if first is None or "ids" in (content, frozen.content(position)) or _has_same_codes(frozen, table, position):
            continue
        if own is None and content == "numbers":
            own = _levels_of_numbers(rows, position)
        if own and is_text(own) == is_text(first):
            levels[position] = _joined(first, own)
    return table.replace(levels=tuple(levels), origins=tuple(origins))


def check_frozen_schema(frozen: Schema, schema: Schema) -> None:
    names, own_names = frozen.table.names, schema.table.names
    if names and own_names and comparable_name(names) != comparable_name(own_names):
        raise ValueError(f"a frozen model has the columns {listed(names)}, but this fit has {listed(own_names)}")
    if frozen.classes is not None and schema.classes is not None and frozen.classes.labels != schema.classes.labels:
        raise ValueError(
            f"a frozen model has the classes {listed(frozen.classes.labels)}, but this fit has "
            f"{listed(schema.classes.labels)}"
        )
    labels, own_labels = frozen.label_names, schema.label_names
    if labels and own_labels and comparable_name(labels) != comparable_name(own_labels):
        raise ValueError(f"a frozen model has the labels {listed(labels)}, but this fit has {listed(own_labels)}")
    for position, label in enumerate(schema.table.labels[: len(frozen.table.levels)]):
        if not _has_same_codes(frozen.table, schema.table, position):
            raise ValueError(
                f"a frozen model would misread column {label!r}: it needs the type that it was fitted to, and the "
                "levels and dates of any other frozen model. Stack its predictions as a column instead."
            )


def _has_same_codes(frozen: Table, table: Table, position: int) -> bool:
    """Levels after the frozen model's own are unseen to it."""
    first, levels = _levels_as_read(frozen, table, position), table.levels[position]
    if frozen.origins[position] != table.origins[position]:
        return False
    return first is levels if first is None or levels is None else levels[: len(first)] == first


def _levels_as_read(frozen: Table, table: Table, position: int) -> Levels | None:
    """The frozen model's levels, as this fit's rows have them: an array holds codes in place of text."""
    levels = frozen.levels[position]
    return tuple(range(len(levels))) if levels and is_text(levels) and table.names is None else levels


def _levels_of_numbers(rows: Rows, position: int) -> Levels | None:
    weights = rows.weights.values if is_addressable(rows.weights.values) else np.ones(rows.n_rows)
    return table_of_array(rows.X, [position], weights).levels[position]


def _joined(first: Levels, others: Levels) -> Levels:
    def identity(level: str | float) -> str | float:
        # A fraction may come in another precision.
        return float(np.float32(level)) if isinstance(level, float) else level

    known = set(map(identity, first))
    return first + tuple(level for level in others if identity(level) not in known)
