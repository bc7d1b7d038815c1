"""Reading the columns of pandas, polars and pyarrow tables."""

import datetime
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxens.core.extras import needing

Form = Literal["numbers", "text", "dates", "nothing"]


class FrameColumn(NamedTuple):
    """`values` are strings or None if the form is text, and otherwise floats. Times are in seconds."""

    form: Form
    values: np.ndarray
    is_categorical: bool = False


def is_frame(X: Any) -> bool:
    return hasattr(type(X), "columns")


def read_frame(name: str, X: Any, wanted: Sequence[Any] | None = None) -> dict[Any, FrameColumn]:
    """The `wanted` columns in that order, or all of them."""
    with needing("frames", "a data frame"):
        import narwhals.stable.v2 as nw
    frame = nw.from_native(X, eager_only=True)
    present = dict.fromkeys(frame.columns)
    if absent := [column for column in wanted or () if column not in present]:
        raise ValueError(f"{name} lacks the columns {absent}")
    if not present:
        raise ValueError(f"{name} has no columns")
    return {title: _read(nw, f"column {title!r} of {name}", frame.get_column(title)) for title in wanted or present}


def _read(nw: Any, name: str, series: Any) -> FrameColumn:
    is_null = series.is_null().to_numpy().astype(bool)
    if is_null.all():
        return FrameColumn("nothing", np.full(len(series), np.nan))
    if series.dtype.is_numeric() or series.dtype == nw.Boolean:
        return FrameColumn("numbers", _floats(nw, series, is_null))
    if series.dtype == nw.Duration:
        return FrameColumn("numbers", _floats(nw, series.dt.total_microseconds(), is_null) / 1e6)
    if series.dtype == nw.Datetime or series.dtype == nw.Date:
        return FrameColumn("dates", _floats(nw, series.dt.timestamp("us"), is_null) / 1e6)
    values = np.fromiter(series.to_list(), object, len(series))
    values[is_null] = None
    return _from_objects(name, values, is_null, series.dtype == nw.Categorical or series.dtype == nw.Enum)


def _floats(nw: Any, series: Any, is_null: np.ndarray) -> np.ndarray:
    return np.where(is_null, np.nan, series.cast(nw.Float64).to_numpy()).astype(float, copy=False)


def _from_objects(name: str, values: np.ndarray, is_null: np.ndarray, is_categorical: bool) -> FrameColumn:
    types, floats = set(map(type, values[~is_null])), np.full(len(values), np.nan)

    def all_are(*kinds: type) -> bool:
        return all(issubclass(each, kinds) for each in types)

    if all_are(numbers.Number, np.bool_):
        floats[~is_null] = values[~is_null]
        return FrameColumn("numbers", floats, is_categorical)
    if all_are(str) or is_categorical:
        values[~is_null] = list(map(str, values[~is_null]))
        return FrameColumn("text", values, True)
    if any(map(all_are, (datetime.date, datetime.time, datetime.timedelta))):
        floats[~is_null] = list(map(_seconds, values[~is_null]))
        return FrameColumn("dates" if all_are(datetime.date) else "numbers", floats)
    found = " and ".join(sorted(each.__name__ for each in types))
    raise TypeError(f"{name} holds {found}, but must hold only numbers, only text or only dates")


def _seconds(moment: datetime.date | datetime.time | datetime.timedelta) -> float:
    """A time without a zone counts as UTC, as it does in a column of dates."""
    if isinstance(moment, datetime.timedelta):
        return moment.total_seconds()
    if isinstance(moment, datetime.time):
        moment = datetime.datetime.combine(datetime.date(1970, 1, 1), moment)
    if not isinstance(moment, datetime.datetime):
        moment = datetime.datetime.combine(moment, datetime.time())
    return (moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)).timestamp()
