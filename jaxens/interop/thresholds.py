"""Rounding another library's thresholds to the working precision, so that values stay on their sides of them."""

from typing import Any

import numpy as np

from jaxens.core.messages import warn
from jaxens.data.schema import is_x64_enabled
from jaxens.interop.source import Source

_FLOAT32 = np.finfo(np.float32)
# From here on, float32 has no number between two integers.
_COARSE = 2.0**23
# Thresholds closer than this, relative to their size, have few float32 numbers between them.
_CROWDED = 32 * _FLOAT32.eps
# The relative error of a midpoint that was computed in float64.
_MIDPOINT_ERROR = 1e-14
# The midpoint of two decimals of 6 digits, which float32 always tells apart.
_MIDPOINT_DIGITS = 7
# These bits of a float64 are 0 in a float32 number, and in the midpoint of two that are of like size.
_LOW_BITS = 2**16 - 1


def round_thresholds(thresholds: np.ndarray, source: Source, label: Any) -> tuple[np.ndarray, float]:
    """One column's thresholds in the working precision, and the origin from which they and its values are measured.

    The library sends a value right if, converted to its precision, it is above the threshold.
    """
    distinct, inverse = np.unique(thresholds, return_inverse=True)
    origin = 0.0
    # Libraries use huge thresholds to split missing values from all others.
    with np.errstate(over="ignore", invalid="ignore"):
        if is_x64_enabled():
            rounded = distinct if source.precision == "float64" else _last_float64_rounding_to(_floor32(distinct))
        elif source.precision == "float32":
            rounded = _floor32(distinct)
        else:
            origin = _origin(distinct[abs(distinct) < _FLOAT32.max], source.splits_at_values)
            rounded = _from_float64(distinct, origin, source.splits_at_values)
            _warn_if_merged(distinct, rounded, label)
    return _without_subnormals(rounded)[inverse], origin


def _from_float64(thresholds: np.ndarray, origin: float, splits_at_values: bool) -> np.ndarray:
    """For a library that compares in float64, where the model sees `float32(value - origin)`."""

    def feature(values: np.ndarray) -> np.ndarray:
        return (values.astype(float) - origin).astype(np.float32)

    # A value on the threshold goes left, unless it rounds to a float32 number that must go right.
    rounded = np.minimum(feature(thresholds), _before(feature(_after(_floor32(thresholds)))))
    if splits_at_values:
        # If the data was float64, a training row lies on the threshold, and it matters more.
        is_value = (thresholds.view(np.int64) & _LOW_BITS != 0) & (thresholds < _FLOAT32.max)
        rounded = np.where(is_value, feature(thresholds), rounded)
    # Float64 data such as 0.1 and 0.3 gives a threshold within an error of 0.2, which new rows often hold. There the
    # decimal decides, and not the float32 number nearest to it. Float32 data gives no such threshold.
    decimals = np.array([float(f"{threshold:.{_MIDPOINT_DIGITS}g}") for threshold in thresholds])
    is_decimal = (abs(decimals - thresholds) <= _MIDPOINT_ERROR * abs(thresholds)) & (decimals % 1 != 0)
    by_decimal = np.where(decimals <= thresholds, feature(decimals), _before(feature(decimals)))
    return np.where(thresholds == np.inf, np.float32(np.inf), np.where(is_decimal, by_decimal, rounded))


def _origin(ascending: np.ndarray, splits_at_values: bool) -> float:
    """The centre of a column such as timestamps or latitudes, which float32 is too coarse for. Otherwise 0.

    An origin has a price: `jit` rounds a value before it is shifted, which may move it past a threshold that it is on.
    """
    if len(ascending) == 0:
        return 0.0
    centre = float(np.float32(ascending[0] / 2 + ascending[-1] / 2))
    # Within a factor of 2 a float32 difference is exact, so the shift merges no values near any threshold.
    if ascending[-1] - ascending[0] >= 0.9 * abs(centre):
        return 0.0
    gaps = np.diff(ascending)[_are_distinct(ascending)]
    is_coarse = abs(centre) >= _COARSE or (gaps < _CROWDED * abs(centre)).sum() > len(gaps) / 2
    return centre if is_coarse or _count_merged(ascending, _from_float64(ascending, 0.0, splits_at_values)) else 0.0


def _are_distinct(ascending: np.ndarray) -> np.ndarray:
    return np.asarray(np.diff(ascending) > _MIDPOINT_ERROR * abs(ascending[1:]))


def _count_merged(ascending: np.ndarray, rounded: np.ndarray) -> int:
    """0 if they are few: among the thousands of thresholds of a large model, some are that close by chance."""
    n_merged = int(np.count_nonzero(_are_distinct(ascending) & (rounded[1:] == rounded[:-1])))
    return n_merged if n_merged > len(ascending) / 100 else 0


def _warn_if_merged(ascending: np.ndarray, rounded: np.ndarray, label: Any) -> None:
    if n_merged := _count_merged(ascending, rounded):
        warn(
            f"Import under jax_enable_x64: float32 merges {n_merged:,} of the {len(ascending):,} thresholds of column "
            f"{label!r}, so rows near them may be predicted differently."
        )


def _floor32(values: np.ndarray) -> np.ndarray:
    nearest = values.astype(np.float32)
    return np.where(nearest > values, _before(nearest), nearest)


def _last_float64_rounding_to(values: np.ndarray) -> np.ndarray:
    midpoints = values.astype(float) / 2 + _after(values).astype(float) / 2
    return np.where(midpoints.astype(np.float32) > values, _before(midpoints), midpoints)


def _without_subnormals(thresholds: np.ndarray) -> np.ndarray:
    """XLA reads a subnormal as 0, so `x < 0` would become `x <= 0`."""
    tiny = np.finfo(thresholds.dtype).tiny
    return np.where(abs(thresholds) < tiny, np.where(thresholds < 0, -tiny, 0), thresholds)


def _before(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.nextafter(values, -np.inf))


def _after(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.nextafter(values, np.inf))
