"""Ratios of gamma functions, without the cancellation of subtracting their logarithms."""

import math

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

_SERIES_FROM = 10.0


def log_rising_excess(x: Array, k: Array) -> Array:
    """`log(gamma(x + k) / gamma(x) / x ** k)`, which tends to 0 as `x` grows."""
    return (x + k - 0.5) * jnp.log1p(k / x) - k + stirling_remainder(x + k) - stirling_remainder(x)


def stirling_remainder(x: Array) -> Array:
    """What Stirling's formula leaves of `log(gamma(x))`."""
    small, inverse = jnp.minimum(x, 2 * _SERIES_FROM), 1 / jnp.maximum(x, 1)
    exact = gammaln(small) - (small - 0.5) * jnp.log(small) + small - math.log(2 * math.pi) / 2
    return jnp.where(x < _SERIES_FROM, exact, inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260)))
