"""Moving host data to an origin near its values, where float32 could not otherwise tell them apart."""

from collections.abc import Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import checks
from jaxens.core.messages import warn
from jaxens.core.pytree import Struct, is_traced
from jaxens.data.table import Table

_SAMPLE_SIZE = 10_000
_TARGET_SAMPLE_SIZE = 2000
_COLUMNS_AT_ONCE = 16
# Fractions that differ by less than this share of their column's range are meant to be equal.
_ARITHMETIC_ERROR = 1e-10
_RESCALE = "centre or rescale X, or set jax_enable_x64"
_RESCALE_TARGETS = "centre or rescale y, or set jax_enable_x64"
# Targets are shifted if their median is more than this many mean absolute deviations from 0.
FAR_FROM_ZERO = 4096


class Shift(Struct):
    """The origin `high + low`. It is two floats because `jit` would round a single float64."""

    high: Array
    low: Array

    @classmethod
    def to(cls, origin: np.ndarray) -> Self:
        return cls(*_high_and_low(origin))

    @property
    def origin(self) -> np.ndarray:
        return np.asarray(np.asarray(self.high, float) + np.asarray(self.low, float))

    def subtract_from(self, values: Any) -> Any:
        """Rows of `values` relative to the origin, in the working precision."""
        dtype = jnp.result_type(float)
        if not isinstance(values, np.ndarray):
            if not is_traced(self) and not self.origin.any():
                return values.astype(dtype)
            high, low = values.astype(dtype), _rounding_error(values, dtype)
        elif is_traced(self):
            high, low = _high_and_low(values)
        else:
            with np.errstate(over="ignore"):
                return (values - self.origin if self.origin.any() else values).astype(dtype, copy=False)
        return (high - self.high[None]) + (low - self.low[None])

    def write_difference(self, values: np.ndarray, out: np.ndarray) -> None:
        """`subtract_from` on the host, with no array in between."""
        if (origin := self.origin).any():
            np.subtract(values, origin, out=out, casting="unsafe")
        else:
            np.copyto(out, values, casting="unsafe")


def feature_shift(X: np.ndarray, has_weight: np.ndarray, may_shift: bool, table: Table) -> Shift:
    """Shift the columns in which rounding merges values, such as timestamps, unless that would merge others."""
    dtype = jnp.result_type(float)
    origin = np.zeros(X.shape[1:])
    if X.ndim != 2 or np.can_cast(X.dtype, dtype):
        return Shift.to(origin)
    rows = np.flatnonzero(has_weight)
    sample = X[_sample_of(rows)]
    for index in _merging_columns(sample, _numeric_positions(table)):
        values = _finite_distinct(sample[:, index])
        centre = Shift.to(values[len(values) // 2]).origin
        if may_shift and _shift_separates_more(_finite_distinct(X[rows, index]), centre):
            origin[index] = centre
        _warn_if_most_merge(values - origin[index], table.labels[index], _RESCALE)
    return Shift.to(origin)


def warn_if_features_merge(X: np.ndarray, has_weight: np.ndarray, shift: Shift, table: Table) -> None:
    """For a warm start, which keeps the first fit's `shift` however far its own values are from that."""
    if X.ndim != 2 or np.can_cast(X.dtype, jnp.result_type(float)):
        return
    sample = X[_sample_of(np.flatnonzero(has_weight))] - shift.origin
    for index in _merging_columns(sample, _numeric_positions(table)):
        values = _finite_distinct(sample[:, index])
        would_shift = _shift_separates_more(values, values[len(values) // 2])
        advice = "fit a new model, since the first fit's origin is far from these rows" if would_shift else _RESCALE
        _warn_if_most_merge(values, table.labels[index], advice)


def _sample_of(rows: np.ndarray) -> np.ndarray:
    if len(rows) <= _SAMPLE_SIZE:
        return rows
    # The order of the sample does not matter, and rows in order are quicker to fetch.
    return np.sort(np.random.default_rng(0).choice(rows, _SAMPLE_SIZE))


def _numeric_positions(table: Table) -> np.ndarray:
    return np.flatnonzero([levels is None for levels in table.levels])


def _warn_if_most_merge(ascending: np.ndarray, label: Any, advice: str) -> None:
    if _count_distinct_after_rounding(ascending) < min(_count_meant_distinct(ascending) / 2, 1000):
        warn(f"{advice}: {jnp.result_type(float)} merges most of the distinct values in column {label!r}")


def _count_meant_distinct(ascending: np.ndarray) -> int:
    """Values that differ only by the error of float64 arithmetic, as differences of prices do, count as one."""
    step = _ARITHMETIC_ERROR * ascending[-1] - _ARITHMETIC_ERROR * ascending[0]
    if step == 0 or (ascending == np.round(ascending)).all():
        return len(ascending)
    return len(np.unique(np.round(ascending / step)))


def _merging_columns(sample: np.ndarray, positions: np.ndarray) -> Iterator[int]:
    """The columns, among `positions`, in which rounding merges more than 1% of the distinct values."""
    for start in range(0, len(positions), _COLUMNS_AT_ONCE):
        block = positions[start : start + _COLUMNS_AT_ONCE]
        values = np.ascontiguousarray(sample.T[block], float)
        # Most columns of counts and measurements survive rounding as they are, and need no sort.
        may_merge = ((_rounded(values) != values) & ~np.isnan(values)).any(1)
        candidates = block[may_merge]
        ascending = np.sort(values[may_merge])
        is_finite = np.isfinite(ascending)
        is_new_value = (ascending[:, 1:] != ascending[:, :-1]) & is_finite[:, 1:] & is_finite[:, :-1]
        n_distinct = 1 + np.count_nonzero(is_new_value, 1)
        n_after_rounding = 1 + np.count_nonzero(is_new_value & _stays_distinct(ascending), 1)
        yield from candidates[n_after_rounding < 0.99 * n_distinct].tolist()


def target_shift(y: np.ndarray, has_weight: np.ndarray, may_shift: bool) -> Shift:
    """Shift the targets whose spread is tiny beside their size."""
    # Non-finite targets are reported later, with the other checks against the loss.
    is_usable = has_weight & checks.is_finite(y).reshape(len(y), -1).all(1)
    if not is_usable.any():
        return Shift.to(np.zeros(y.shape[1:]))
    values = y[is_usable].astype(float)
    centre = np.median(values, 0)
    spread = np.abs(values - centre).mean(0)
    origin = np.where(np.abs(centre) > FAR_FROM_ZERO * spread, centre, 0)
    origin *= may_shift
    warn_if_targets_merge(y - origin if origin.any() else y, is_usable)
    return Shift.to(origin)


def warn_if_targets_merge(y: np.ndarray, has_weight: np.ndarray, advice: str = _RESCALE_TARGETS) -> None:
    """For targets as they go to the device, judged column by column on a sample of the rows."""
    dtype = jnp.result_type(float)
    if y.dtype.kind not in "iuf" or np.can_cast(y.dtype, dtype):
        return
    rows = np.flatnonzero(has_weight)
    sample = y.reshape(len(y), -1)[rows[:: len(rows) // _TARGET_SAMPLE_SIZE + 1]]
    with np.errstate(over="ignore", invalid="ignore"):
        for position in _merging_columns(sample, np.arange(sample.shape[1])):
            distinct = _finite_distinct(sample[:, position])
            # Values that differ only in their last digits, as differences of prices do, are meant to be equal.
            error, spread = abs(_rounded(distinct) - distinct).max(), abs(distinct - distinct.mean()).mean()
            is_coarse = 4 * np.spacing(abs(distinct).max()) < spread < FAR_FROM_ZERO * error < np.inf
            if is_coarse and _count_distinct_after_rounding(distinct) <= len(distinct) / 2:
                warn(f"{advice}: {dtype} merges most of the distinct values in y")
                return


def may_have_weight(has_weight: Any, *arrays: np.ndarray) -> np.ndarray:
    """`has_weight`, if the host can read it. Otherwise the rows that are finite in each of these host arrays."""
    if isinstance(has_weight, np.ndarray):
        return has_weight
    is_finite = np.ones(len(has_weight), bool)
    for array in arrays:
        is_finite &= checks.is_finite(array).reshape(len(array), -1).all(1)
    return is_finite


def split_digits(values: Any) -> Any:
    """`(3, ...)`: floats in the working precision whose sum is exactly the float64 value, and which `jit` keeps."""
    dtype = jnp.result_type(float)
    if not isinstance(values, np.ndarray):
        return jnp.zeros((3, *values.shape), dtype).at[0].set(values)
    high = values.astype(dtype)
    return np.stack([high, *_high_and_low(values.astype(float) - high)])


def join_digits(digits: Any) -> np.ndarray:
    """The inverse of `split_digits`, on the host."""
    high, middle, low = np.asarray(digits, float)
    return np.asarray(high + (middle + low))


def _high_and_low(values: np.ndarray) -> tuple[Any, Any]:
    """The values rounded to the working precision, and what rounding lost."""
    dtype = jnp.result_type(float)
    high = np.asarray(values, dtype)
    is_finite = np.isfinite(high)
    low = np.asarray(np.where(is_finite, values, 0) - np.where(is_finite, high, 0), dtype)
    return high, low


def _rounding_error(values: Array, dtype: Any) -> Array:
    """Device integers, such as epoch seconds, hold more digits than floats of their size."""
    if values.dtype.kind not in "iu":
        return jnp.zeros(values.shape, dtype)
    rounded = values.astype(dtype).astype(values.dtype)
    return (values - rounded).astype(int).astype(dtype)


def _finite_distinct(column: np.ndarray) -> np.ndarray:
    return np.unique(column[np.isfinite(column)].astype(float))


def _rounded(values: np.ndarray) -> np.ndarray:
    """The values in the working precision, as XLA reads them: subnormals are 0."""
    rounded = values.astype(jnp.result_type(float))
    return rounded * (np.abs(rounded) >= np.finfo(rounded.dtype).tiny)


def _stays_distinct(ascending: np.ndarray) -> np.ndarray:
    """For each neighbouring pair, whether it is still two values after rounding."""
    rounded = _rounded(ascending)
    return np.asarray(rounded[..., 1:] != rounded[..., :-1])


def _count_distinct_after_rounding(ascending: np.ndarray) -> int:
    return int(_stays_distinct(ascending).sum()) + 1


def _shift_separates_more(ascending: np.ndarray, centre: np.ndarray) -> bool:
    """Whether subtracting `centre` keeps more neighbours distinct, and merges none that were distinct."""
    with np.errstate(over="ignore"):
        plain = _stays_distinct(ascending)
        shifted = _stays_distinct(ascending - centre)
    return bool(shifted.sum() > plain.sum() and shifted[plain].all())
