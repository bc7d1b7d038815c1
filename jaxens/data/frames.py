"""Reading the columns of pandas, polars and pyarrow tables, and of dicts."""

import itertools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxens.core import checks
from jaxens.core.checks import MAX_EXACT_INTEGER, is_missing
from jaxens.core.extras import needing
from jaxens.core.messages import listed
from jaxens.data.columns import (
    FrameColumn,
    all_missing,
    from_array,
    from_categories,
    from_cells,
    from_texts,
    indices_of_present,
)

# Below this, a library takes longer to find a column's distinct texts than to hand over all its cells.
_FEW_ROWS = 64


def is_frame(X: Any) -> bool:
    return hasattr(type(X), "columns")


def has_named_columns(X: Any) -> bool:
    """Whether `X` is a data frame, a dict of columns, a list of dicts or one dict."""
    if isinstance(X, list | tuple):
        return len(X) > 0 and isinstance(X[0], Mapping)
    return is_frame(X) or isinstance(X, Mapping)


def is_pandas_series(X: Any) -> bool:
    return isinstance(X, getattr(sys.modules.get("pandas"), "Series", ()))


def column_names(name: str, X: Any) -> list[Any]:
    return list(_open(name, X)[0])


def read_frame(name: str, X: Any, wanted: Sequence[Any] | None = None) -> dict[Any, FrameColumn]:
    """The `wanted` columns in that order, or all of them."""
    names, read = _open(name, X, wanted)
    present = dict(zip(names, names, strict=True))
    if absent := [column for column in wanted or () if column not in present]:
        taken = set(wanted or ())
        name_of = {comparable_name(each): each for each in names if each not in taken}
        present |= {each: name_of[comparable_name(each)] for each in absent if comparable_name(each) in name_of}
        if absent := [column for column in absent if column not in present]:
            raise ValueError(f"{name} lacks the columns {listed(absent)}")
    if not present:
        raise ValueError(f"{name} has no columns")
    return {each: read(f"column {each!r} of {name}", present[each]) for each in wanted or names}


def comparable_name(name: Any) -> Any:
    """NaN, which `get_dummies` and `unstack` put in names, does not equal itself. LightGBM renames "a b" to "a_b"."""
    if isinstance(name, str):
        return name.replace(" ", "_")
    if isinstance(name, tuple):
        return tuple(map(comparable_name, name))
    return None if is_missing(name) else name


def count_frame_rows(name: str, columns: dict[Any, FrameColumn]) -> int:
    names_by_length = {column.n_rows: column_name for column_name, column in columns.items()}
    (n_rows, first), *others = names_by_length.items()
    if others:
        length, second = others[0]
        raise ValueError(f"the columns of {name} differ in length: {first!r} has {n_rows} and {second!r} has {length}")
    return n_rows


def _open(
    name: str, X: Any, wanted: Sequence[Any] | None = None
) -> tuple[Collection[Any], Callable[[str, Any], FrameColumn]]:
    """The names of the columns, and a function that reads one, given its description and its name."""
    if is_frame(X):
        frame = _narwhals().from_native(X)
        if hasattr(frame, "collect"):
            raise TypeError(f"pass {name}.collect(): the rows of a {type(X).__name__} are yet to be computed")
        if frame.implementation.is_pandas():
            return frame.columns, lambda description, column: _read_pandas(description, X[column])
        if frame.implementation.is_pyarrow():
            return frame.columns, lambda description, column: _read_arrow(description, X[column])
        return frame.columns, lambda description, column: _read_narwhals(description, frame.get_column(column))
    if is_pandas_series(X):
        if not X.index.is_unique:
            raise ValueError(f"{name} is read as one row, so its index must hold unique column names")
        X = [dict(zip(X.index, X.array, strict=True))]
    if isinstance(X, Mapping):
        # One row may have a list in a field that the model does not read.
        if any(map(_is_column, map(X.get, wanted or X))):
            _require_same_index(name, [column for column in X.values() if is_pandas_series(column)])
            return X.keys(), lambda description, column: _read_column(description, X[column])
        X = [{key: cell[()] if isinstance(cell, np.ndarray | jax.Array) else cell for key, cell in X.items()}]
    if not all(isinstance(row, Mapping) for row in X):
        raise TypeError(f"{name} must hold a dict for every row, or for none")
    names = dict.fromkeys(itertools.chain.from_iterable(X))
    return names, lambda description, column: from_cells(description, [row.get(column) for row in X])


def _is_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _require_same_index(name: str, columns: list[Any]) -> None:
    if not all(column.index.equals(columns[0].index) for column in columns):
        raise ValueError(f"pass pd.DataFrame({name}) to align the Series in {name}, whose indexes differ")


def _narwhals() -> Any:
    if (module := sys.modules.get("narwhals.stable.v2")) is None:
        with needing("frames", "a data frame"):
            import narwhals.stable.v2 as module
    return module


def _read_column(name: str, column: Any) -> FrameColumn:
    """A value of a dict."""
    if is_pandas_series(column):
        return _read_pandas(name, column)
    if isinstance(column, list | tuple | range):
        return from_cells(name, list(column))
    if isinstance(column, jax.core.Tracer):
        raise TypeError(f"pass one array, such as encode(model, X) returns: {name} is traced")
    if isinstance(column, Mapping) or not _is_column(column) or getattr(column, "ndim", 1) != 1:
        raise TypeError(f"{name} must be a list or an array with one value for each row, got {type(column).__name__}")
    library = type(column).__module__.partition(".")[0]
    if library == "pyarrow":
        return _read_arrow(name, column)
    if library == "pandas":  # An index, or an array such as `cut` returns.
        return _read_pandas(name, sys.modules["pandas"].Series(column))
    if isinstance(column, np.ndarray | jax.Array):
        return from_array(name, np.asarray(checks.as_array(name, column)))
    return _read_narwhals(name, _as_series(column))


def _read_pandas(name: str, series: Any) -> FrameColumn:
    """The most common dtypes skip narwhals, which would take most of a small prediction's time."""
    dtype = series.dtype
    if isinstance(dtype, np.dtype):
        return from_array(name, series.values)
    if dtype.name == "category":
        return _read_pandas_categories(name, dtype.categories, series.array.codes)
    if dtype.name in ("str", "string"):
        if dtype.storage == "python" or len(series) <= _FEW_ROWS:
            return from_texts(np.asarray(series.array, object).tolist())
        codes, texts = series.array.factorize()
        return FrameColumn("text", texts.tolist(), codes) if len(texts) else all_missing(len(codes))
    if hasattr(dtype, "pyarrow_dtype"):
        return _read_arrow(name, series.array.__arrow_array__())
    return _read_narwhals(name, _as_series(series))


def _read_pandas_categories(name: str, categories: Any, codes: np.ndarray) -> FrameColumn:
    if isinstance(categories.dtype, np.dtype) and categories.dtype.kind in "biuf":
        return from_categories(name, categories.values, codes)
    # A few rows need not convert all the categories, unless those may be of several types.
    if len(categories) > max(len(codes), _FEW_ROWS) and categories.inferred_type not in ("mixed", "mixed-integer"):
        used = np.unique(codes[codes >= 0])
        categories, codes = categories[used], np.where(codes < 0, -1, np.searchsorted(used, codes))
    return from_categories(name, np.asarray(categories.array, object).tolist(), codes)


def _read_arrow(name: str, array: Any) -> FrameColumn:
    """Narwhals has no access to a dictionary's indices."""
    arrow = sys.modules["pyarrow"]
    array = arrow.chunked_array([array]) if isinstance(array, arrow.Array) else array
    if array.null_count == len(array):
        return all_missing(len(array))
    if len(array) > _FEW_ROWS and array.type in (arrow.string(), arrow.large_string()):
        encoded = array.dictionary_encode().combine_chunks()
        return FrameColumn("text", encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy())
    if not arrow.types.is_dictionary(array.type):
        return _read_narwhals(name, _as_series(array))
    array = array.combine_chunks()
    codes = array.indices.cast("int64").fill_null(-1).to_numpy()
    # Intervals and periods from pandas are extension types, which only pandas can read.
    is_from_pandas = getattr(array.dictionary.type, "extension_name", "").startswith("pandas.")
    cells = array.dictionary.to_pandas().tolist() if is_from_pandas else array.dictionary.to_pylist()
    distinct = {cell: None for cell in cells if not is_missing(cell)}
    code_of = {cell: code for code, cell in enumerate(distinct)}
    codes = np.array([*(code_of.get(cell, -1) for cell in cells), -1])[codes]
    if arrow.types.is_floating(array.dictionary.type):
        return from_categories(name, np.array(list(distinct), f"f{array.dictionary.type.byte_width}"), codes)
    return from_categories(name, list(distinct), codes)


def _as_series(native: Any) -> Any:
    return _narwhals().from_native(native, series_only=True)


def _read_narwhals(name: str, series: Any) -> FrameColumn:
    nw = _narwhals()
    dtype, n_nulls = series.dtype, series.null_count()
    if n_nulls == len(series):
        return all_missing(len(series))
    if dtype == nw.String:
        return from_texts(series.to_list())
    if dtype.is_float() or (dtype.is_temporal() and dtype != nw.Time):
        return from_array(name, series.to_numpy())
    if isinstance(dtype, nw.Decimal | nw.Int128 | nw.UInt128):
        floats = series.cast(nw.Float64).to_numpy()
        if np.nanmax(np.abs(floats)) < MAX_EXACT_INTEGER:
            return from_array(name, floats)
    elif dtype.is_integer() or dtype == nw.Boolean:
        if n_nulls == 0:
            return from_array(name, series.to_numpy())
        # With their nulls, integers would become floats.
        indices = indices_of_present(~series.is_null().to_numpy())
        return from_array(name, series.drop_nulls().to_numpy()).select(indices)
    return from_cells(name, series.to_list())._replace(is_categorical=dtype in (nw.Categorical, nw.Enum))
