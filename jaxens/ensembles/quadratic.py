"""The local quadratic model of a loss, as data for a base learner."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.data import Data
from jaxens.core.derivatives import gradient_and_curvature
from jaxens.core.groups import Row
from jaxens.core.line_search import LineSearch
from jaxens.core.one_score import OneScore
from jaxens.core.sums import total, weighted, weighted_mean_or_zero

_TINY_CURVATURE = 1e-6
_MOST_GRADIENT_WITHOUT_CURVATURE = 0.05


def line_search_at(loss: OneScore, score: Array, others: Array | None, data: Data, rate: Array) -> LineSearch:
    """The derivatives at the current scores, with a curvature that is safe to divide by."""
    rows = Row((data.y, others), score)
    derivatives = jax.vmap(partial(gradient_and_curvature, loss, smooth=loss.whole.smooth))
    gradient, curvature = (jnp.where(data.weights > 0, value, 0) for value in derivatives(score, rows.y))
    if data.curvature is not None:
        gradient, curvature = gradient * data.curvature, curvature * data.curvature
    curvature = jnp.where(jnp.isfinite(curvature), curvature, 0)
    tiny = _TINY_CURVATURE * weighted_mean_or_zero(jnp.abs(curvature), data.weights)
    pull = weighted(jnp.abs(gradient), data.weights)
    flat = total(jnp.where(curvature <= tiny, pull, 0)) > _MOST_GRADIENT_WITHOUT_CURVATURE * total(pull)
    floor = jnp.maximum(jnp.maximum(tiny, 1e-30 * jnp.abs(gradient)), jnp.finfo(tiny.dtype).tiny)
    curvature = jnp.where(flat, 1, jnp.maximum(curvature, jax.lax.stop_gradient(floor)))
    return LineSearch(loss, rows, gradient, curvature, flat, rate)


def pseudo_residuals(search: LineSearch, data: Data, *, order: int) -> Data:
    """Squared error on this data is the loss's expansion to `order`, but for a constant."""
    curvature = search.curvature if order == 2 else jnp.ones_like(search.curvature)
    return Data(data.X, -search.gradient / curvature, data.weights, curvature, None, data.groups, None, search)
