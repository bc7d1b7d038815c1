"""Converting a user's per-row arguments to arrays, and the checks that need no model."""

from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxens.core import checks
from jaxens.core.checks import ArrayLike, Validity
from jaxens.core.pytree import PyTree, is_addressable, is_traced
from jaxens.data.conversion import read_columns, stack_columns, with_stored_levels
from jaxens.data.frames import count_frame_rows, is_pandas_series
from jaxens.data.table import Table


class RawRows(NamedTuple):
    """Per-row arguments as the user gave them."""

    X: ArrayLike
    y: PyTree
    weights: ArrayLike | None = None
    offset: ArrayLike | None = None
    groups: ArrayLike | None = None


class Weights(NamedTuple):
    """Checked sample weights.

    Attributes:
        values: `(n,)`, in the working precision. They are a NumPy array if this process can read them.
        is_positive: `(n,)`. The other rows are ignored, so they may hold anything.
        valid: Whether traced values passed their checks.
    """

    values: Any
    is_positive: Any
    valid: Validity


class Rows:
    """One set of rows, for training, validation or evaluation, whose arguments are each converted and checked once.

    Several stages of a fit read the same argument. The first to read it pays for the conversion and gets any error, and
    the rest get the cached array. Only the shape of `X` is checked at once, because the other checks need `n_rows`.

    Attributes:
        raw: The arguments, with `X` as an array of any dtype.
        n_rows: At least 1.
        prefix: What precedes an argument's name in an error, such as `"validation "`.
        is_in_range: Whether `X` has passed `check_range`.
    """

    def __init__(self, raw: RawRows, *, prefix: str = "", checked_weights: Weights | None = None) -> None:
        """`raw.X` is not a data frame. Pass `checked_weights` if they were needed to convert one."""
        X, self.n_rows = with_row_count(prefix + "X", raw.X, min_rows=1)
        self.raw = raw._replace(X=X)
        self.prefix = prefix
        self.is_in_range = False
        self._checked_weights = checked_weights

    @cached_property
    def X(self) -> Any:
        """Numbers in their own precision."""
        return numeric_features(self.prefix + "X", self.raw.X)

    @cached_property
    def y(self) -> PyTree:
        """Arrays of any dtype, since they may hold class labels."""
        return target_arrays(self.prefix + "y", self.raw.y, self.n_rows)

    @cached_property
    def numeric_y(self) -> PyTree:
        """`y` as numbers, for a loss without class labels."""
        return numeric_targets(self.prefix + "y", self.y)

    @cached_property
    def offset(self) -> Any:
        """Numbers in their own precision, or None."""
        if self.raw.offset is None:
            return None
        return checks.known(checks.as_numbers(self.prefix + "offset", self.raw.offset))

    @cached_property
    def weights(self) -> Weights:
        if self._checked_weights is not None:
            return self._checked_weights
        return check_weights(self.prefix + "weights", self.raw.weights, self.n_rows)

    @cached_property
    def groups(self) -> Any:
        """Labels of any type, or None."""
        if self.raw.groups is None:
            return None
        return checks.known(checks.column(self.prefix + "groups", self.raw.groups, self.n_rows))

    def check_range(self) -> None:
        check_range(self.prefix + "X", self.X, self.weights.is_positive)
        self.is_in_range = True


def read_rows(table: Table, raw: RawRows, prefix: str = "") -> Rows:
    """Rows whose `X`, if its columns have names, is matched to the columns of a known `table`."""
    name = prefix + "X"
    columns = read_columns(table, name, raw.X)
    if columns is None:
        return Rows(raw._replace(X=with_stored_levels(table, name, raw.X)), prefix=prefix)
    weights = frame_weights(prefix, raw, count_frame_rows(name, columns))
    X = stack_columns(table, name, columns, None if weights is None else weights.is_positive)
    return Rows(raw._replace(X=X), prefix=prefix, checked_weights=weights)


def frame_weights(prefix: str, raw: RawRows, n_rows: int) -> Weights | None:
    """The weights, if they can be read before a frame of `n_rows` is converted."""
    return check_weights(prefix + "weights", raw.weights, n_rows) if n_rows and is_addressable(raw.weights) else None


def check_weights(name: str, weights: ArrayLike | None, n_rows: int) -> Weights:
    values, valid = checks.weights(name, weights, n_rows)
    return Weights(values, values > 0, valid)


def with_row_count(name: str, X: ArrayLike, *, min_rows: int = 0) -> tuple[Any, int]:
    """`X` as something of shape `(n, columns, ...)`, and `n`. Its values are not checked."""
    if hasattr(X, "toarray"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray(), after TruncatedSVD if that is too large")
    if not hasattr(X, "shape"):
        given, X = X, checks.as_array(name, X)
        if X.ndim == 0 and X.dtype == object:
            raise TypeError(f"{name} must be an array, a data frame or a dict, got {type(given).__name__}")
    shape = X.shape
    if len(shape) < 2 or 0 in shape[1:]:
        hint = f"use {name}[:, None] for one column, or {name}[None] for one row"
        if is_pandas_series(X):
            hint = f"use {name}.to_frame() for one column, or {name}.to_frame().T for one row"
        elif isinstance(X, np.ndarray) and X.dtype.names:
            hint = f"use pd.DataFrame({name}) for an array with named fields"
        raise ValueError(f"{name} must have shape (rows, columns), got {shape}; {hint}")
    if shape[0] < min_rows:
        raise ValueError(f"{name} has no rows")
    return X, int(shape[0])


def numeric_features(name: str, X: ArrayLike) -> Any:
    try:
        return checks.as_numbers(name, X)
    except TypeError as error:
        raise TypeError(f"{error}. For text or dates, pass a data frame.") from error


def check_range(name: str, X: Any, has_weight: Any = None) -> None:
    """Raise if a finite value on the host would overflow the working precision, unless its row has weight 0."""
    dtype = jnp.result_type(float)
    if not isinstance(X, np.ndarray) or X.dtype.kind != "f" or np.can_cast(X.dtype, dtype):
        return
    largest = jnp.finfo(dtype).max
    if np.fmax.reduce(X, None, initial=0) > largest or np.fmin.reduce(X, None, initial=0) < -largest:
        overflows = (np.abs(X) > largest) & np.isfinite(X)
        row_is_valid = ~overflows.reshape(len(X), -1).any(1)
        if has_weight is not None and not is_traced(has_weight):
            row_is_valid = row_is_valid | ~has_weight
        checks.require(name, f"within the range of {dtype} (rescale it, or set jax_enable_x64)", row_is_valid, X)


def target_arrays(name: str, y: PyTree, n_rows: int) -> PyTree:
    """A tuple, dict or other pytree of columns keeps its structure; a list, or a tuple of scalars, is one array."""
    if y is None:
        raise TypeError(f"{name} is None")
    if isinstance(y, tuple) and all(np.ndim(part) == 0 for part in y):
        y = list(y)
    return jax.tree.map(lambda leaf: checks.rows(name, leaf, n_rows), y, is_leaf=lambda node: isinstance(node, list))


def numeric_targets(name: str, y: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: checks.known(checks.as_numbers(name, leaf)), y)
