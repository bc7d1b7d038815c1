"""Each row's gradient and hessian, from autodiff, made safe for a Newton step."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.data import Data
from jaxens.core.loss import Loss
from jaxens.core.numerics.derivatives import gradient_and_curvature
from jaxens.core.numerics.segments import Row
from jaxens.core.numerics.sums import total, weighted, weighted_mean_or_zero
from jaxens.core.solvers.line_search import JointLineSearch, LineSearch
from jaxens.core.solvers.one_score import AllScores, OneScore, others_of_each
from jaxens.ensembles.boosting import coupled
from jaxens.losses._regression import SquaredError

# A hessian below this fraction of the mean counts as none.
_TINY_HESSIAN = 1e-6
# If rows with no hessian carry more than this fraction of the gradient, Newton's step cannot be trusted.
_MAX_GRADIENT_WITHOUT_HESSIAN = 0.05


class ScoredRows(NamedTuple):
    """Rows, and the scores that a round will move.

    Attributes:
        scores: (rows,) for one score, or (rows, scores) for all at once. They include the offset.
        which: The index of that score, or None for all.
        others: For one score, `OneScore`'s summary of the others.
    """

    data: Data
    scores: Array
    which: Array | None = None
    others: Array | None = None


class Derivatives(NamedTuple):
    """`hessian` is positive, with one entry a row. `line_search` is None if the loss gives no hessian."""

    gradient: Array
    hessian: Array
    line_search: LineSearch | None


def derivatives_at(loss: Loss, rows: ScoredRows, rate: Array) -> Derivatives:
    """The derivatives of the loss at the rows' current scores. `rate` is the learning rate."""
    if loss.traits.couples_rows:
        if (diagonal := loss._row_derivatives(rows.scores, rows.data.y, rows.data.weights)) is not None:
            return _of_quadratic_model(*diagonal, rows, rate)
        gradient = coupled.row_gradients(loss, rows.scores, rows.data)
        return Derivatives(gradient, jnp.ones_like(gradient), None)
    if rows.which is None:
        search = joint_line_search_at(loss, rows.scores, rows.data, rate)
        # One member has one weight for each row, so the scores share their mean hessian.
        return Derivatives(search.gradient, search.curvature.mean(axis=1), search)
    search = line_search_at(OneScore(loss, rows.which), rows.scores, rows.others, rows.data, rate)
    return Derivatives(search.gradient, search.curvature, search)


class _QuadraticModel(SquaredError):
    """Stands in for a loss of coupled rows. Nothing checks a leaf's step, so a few rows must not decide it."""

    min_leaf_weight = 10.0


def _of_quadratic_model(gradient: Array, hessian: Array, rows: ScoredRows, rate: Array) -> Derivatives:
    """Newton's steps with no check, since a loss of coupled rows cannot be evaluated leaf by leaf."""
    hessian = _kept_positive(hessian, gradient, _TINY_HESSIAN * weighted_mean_or_zero(hessian, rows.data.weights))
    model = OneScore(_QuadraticModel(), jnp.int32(0))
    minimisers = Row((rows.scores - gradient / hessian, None), rows.scores)
    return Derivatives(gradient, hessian, LineSearch(model, minimisers, gradient, hessian, jnp.array(False), rate))


def _kept_positive(hessian: Array, gradient: Array, tiny: Array) -> Array:
    """At least `tiny`, and large enough that `-gradient / hessian` cannot overflow."""
    min_hessian = jnp.maximum(tiny, 1e-30 * jnp.abs(gradient))
    min_hessian = jnp.maximum(min_hessian, jnp.finfo(tiny.dtype).tiny)
    return jnp.maximum(hessian, lax.stop_gradient(min_hessian))


def line_search_at(loss: OneScore, score: Array, others: Array | None, data: Data, rate: Array) -> LineSearch:
    """The derivatives along one score, with a hessian that is safe to divide by."""
    rows = Row((data.y, others), score)
    row_derivatives = partial(gradient_and_curvature, loss, smooth=loss.whole.traits.smooth)
    gradient, hessian = jax.vmap(row_derivatives)(score, rows.y)
    information = jax.vmap(loss.information)(score, others)
    if information is not None:
        # The Fisher information in place of the hessian gives a natural-gradient step.
        hessian = information
    gradient = jnp.where(data.weights > 0, gradient, 0)
    hessian = jnp.where(data.weights > 0, hessian, 0)
    if data.curvature is not None:
        # This booster is itself a member of another.
        gradient, hessian = gradient * data.curvature, hessian * data.curvature
    hessian = jnp.where(jnp.isfinite(hessian), hessian, 0)

    # If the loss is flat where much of the gradient lies, use unit hessians and leave the step to the line search.
    tiny = _TINY_HESSIAN * weighted_mean_or_zero(jnp.abs(hessian), data.weights)
    abs_gradient = weighted(jnp.abs(gradient), data.weights)
    gradient_without_hessian = total(jnp.where(hessian <= tiny, abs_gradient, 0))
    is_flat = gradient_without_hessian > _MAX_GRADIENT_WITHOUT_HESSIAN * total(abs_gradient)
    hessian = jnp.where(is_flat, 1, _kept_positive(hessian, gradient, tiny))
    return LineSearch(loss, rows, gradient, hessian, is_flat, rate)


def joint_line_search_at(loss: Loss, scores: Array, data: Data, rate: Array) -> LineSearch:
    """`line_search_at` for every score at once: the hessian's diagonal."""

    def along(index: Array, score: Array, others: Array | None) -> LineSearch:
        return line_search_at(OneScore(loss, index), score, others, data, rate)

    by_score = jax.vmap(along)(jnp.arange(loss.n_scores), scores.T, others_of_each(loss, scores))
    rows = Row((data.y, None), scores)
    return JointLineSearch(AllScores(loss), rows, by_score.gradient.T, by_score.curvature.T, by_score.flat.any(), rate)
