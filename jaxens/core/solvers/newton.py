"""Newton's method with a line search, for parameters that many rows' scores share, under any loss.

A piecewise linear loss is smoothed: it is averaged over a window around each score, which gives its kinks curvature.
Each time the iteration converges, the window narrows. The iteration is hidden from autodiff, and callers attach the
minimiser's derivative with `with_implicit_derivative`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.data import Data
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import divide, matmul
from jaxens.core.numerics.scaling import score_units
from jaxens.core.numerics.sums import total, weighted
from jaxens.core.pytree import brief

_MAX_ITERATIONS = 300
_MAX_ITERATIONS_PER_WIDTH = 25
_MAX_LINE_SEARCH_TRIALS = 40
# Unless a loss is separable and smooth, its curvature takes a pass over all the scores for each of them.
_MAX_COUPLED_SCORES = 2**15
_WIDTH_DECAY = 0.25
_STUCK_AT_A_JUMP = 0.01
# The constant c2 of the strong Wolfe curvature condition.
_WOLFE_CURVATURE = 0.1


class Hessian(NamedTuple):
    """The Hessian of the mean loss at some scores. Arrays are (rows, scores), and include the normalised weights.

    Attributes:
        diagonal: The Hessian's diagonal, made positive. If the loss couples rows, it is only an estimate.
        matvec: The Hessian-vector product with a change of the scores, using that diagonal.
    """

    diagonal: Array
    matvec: Callable[[Array], Array]


class Objective(NamedTuple):
    """The mean loss of the rows as a function of their scores (rows, scores), which exclude the offset.

    Attributes:
        normalized_weights: The rows' weights, adding up to 1.
        units: The natural scale of each score.
        typical_curvature: For each score, the mean absolute gradient divided by `units`. Unlike the second derivative,
            it is positive under every loss.
    """

    loss: Loss
    data: Data
    normalized_weights: Array
    units: Array
    typical_curvature: Array

    @classmethod
    def of(cls, loss: Loss, data: Data, start: Array) -> "Objective":
        """The objective for a fit to `data`. `start` is the best constant score."""
        weights = data.weights_with_curvature()
        units = score_units(loss, data, start).ravel()
        objective = cls(loss, data, divide(weights, total(weights)), units, typical_curvature=jnp.ones_like(units))
        scores = jnp.broadcast_to(start.ravel(), (len(weights), len(units)))

        def mean_abs_gradient(shift: float) -> Array:
            return total(jnp.abs(objective.gradient(scores + shift * units[None])))

        # Either side of the start, since it may sit on a kink, or fit every row.
        curvature = (mean_abs_gradient(-0.01) + mean_abs_gradient(0.01)) / 2 / units
        return objective._replace(typical_curvature=jnp.where(curvature > 0, curvature, 1))

    @property
    def loss_scale(self) -> Array:
        """The scale of the loss: how much it changes over one unit of every score."""
        return jnp.sum(self.typical_curvature * self.units**2)

    @property
    def _has_diagonal_hessian(self) -> bool:
        return self.loss.traits.separable or len(self.units) == 1

    def row_losses(self, scores: Array) -> Array:
        """The terms that add up to the mean loss: one for each row, or a single one if the loss couples rows."""
        scores = scores.reshape(len(scores), *self.loss.score_shape)
        offset = 0 if self.data.offset is None else self.data.offset
        if self.loss.traits.couples_rows:
            return self.loss.mean(scores + offset, self.data.y, self.data.weights)[None]
        return weighted(jax.vmap(self.loss)(scores + offset, self.data.y), self.normalized_weights)

    def gradient(self, scores: Array) -> Array:
        has_weight = self.normalized_weights[:, None] > 0
        return jnp.where(has_weight, jax.grad(lambda scores: total(self.row_losses(scores)))(scores), 0)

    def smoothed_derivatives(self, scores: Array, width: Array) -> tuple[Array, Array]:
        """The gradient, and the Hessian's diagonal, averaged over `width` units on either side of each score."""
        if self.loss.traits.curves_everywhere:
            return self.gradient(scores), self._hessian_diagonal(scores)
        abs_scores = jnp.abs(scores)
        abs_offset = 0 if self.data.offset is None else jnp.abs(self.data.offset).reshape(scores.shape)
        magnitude = abs_scores + abs_offset
        # The window must be wider than the rounding error of the score.
        radius = lax.stop_gradient(jnp.maximum(width * self.units[None], 16 * jnp.finfo(scores.dtype).eps * magnitude))

        def along(unit_vector: Array) -> tuple[Array, Array]:
            left, right = (scores + side * radius * unit_vector[None] for side in (-1, 1))
            left_slope = jnp.sum(self.gradient(left) * unit_vector[None], 1)
            right_slope = jnp.sum(self.gradient(right) * unit_vector[None], 1)
            span = jnp.sum((right - left) * unit_vector[None], 1)
            secant = (self.row_losses(right) - self.row_losses(left)) / span
            # The secant's slope is exact across a kink, and loses digits elsewhere.
            has_kink = jnp.abs(right_slope - left_slope) > 0.01 * (jnp.abs(right_slope) + jnp.abs(left_slope))
            secant = jnp.clip(secant, jnp.minimum(left_slope, right_slope), jnp.maximum(left_slope, right_slope))
            slope = jnp.where(has_kink, secant, (left_slope + right_slope) / 2)
            return slope, (right_slope - left_slope) / span

        gradient, curvature = lax.map(along, jnp.eye(len(self.units)))
        return gradient.T, curvature.T

    def hessian(self, scores: Array, width: Array) -> Hessian:
        """The Hessian of the smoothed loss at `scores`."""
        if self.loss.traits.couples_rows:
            curvature = self.normalized_weights[:, None] * self.typical_curvature[None]
            _, hessian_times = jax.linearize(self.gradient, scores)
            return Hessian(curvature, hessian_times)
        floor = jnp.finfo(scores.dtype).eps * self.normalized_weights[:, None] * self.typical_curvature[None]
        _, curvature = self.smoothed_derivatives(scores, width)
        curvature = jnp.maximum(curvature, floor)
        if self._has_diagonal_hessian:
            return Hessian(curvature, lambda change: curvature * change)
        _, hessian_times = jax.linearize(self.gradient, scores)
        diagonal_correction = curvature - self._hessian_diagonal(scores)
        return Hessian(curvature, lambda change: hessian_times(change) + diagonal_correction * change)

    def _hessian_diagonal(self, scores: Array) -> Array:
        def hessian_times(vector: Array) -> Array:
            _, product = jax.jvp(self.gradient, (scores,), (jnp.broadcast_to(vector, scores.shape),))
            return product

        def diagonal_entry(unit_vector: Array) -> Array:
            return jnp.sum(hessian_times(unit_vector) * unit_vector[None], 1)

        if self._has_diagonal_hessian:
            return hessian_times(jnp.ones_like(self.units))
        return lax.map(diagonal_entry, jnp.eye(len(self.units))).T


class Problem(NamedTuple):
    """The problem of minimising `objective` at `scores(params)`, plus `sum(penalty * params ** 2) / 2`."""

    objective: Objective
    scores: Callable[[Array], Array]
    penalty: Array

    def value(self, params: Array) -> Array:
        """The penalised loss, without smoothing."""
        return total(self.objective.row_losses(self.scores(params))) + jnp.sum(self.penalty * params**2) / 2

    def gradient(self, params: Array, width: Array) -> Array:
        """The gradient of the penalised loss, smoothed over `width`."""
        scores, scores_vjp = jax.vjp(self.scores, params)
        score_gradient, _ = self.objective.smoothed_derivatives(scores, width)
        (loss_gradient,) = scores_vjp(score_gradient)
        return loss_gradient + self.penalty * params


class Solution(NamedTuple):
    """The last iterate, the smoothing width there, and whether the iterations ran out before it converged."""

    params: Array
    width: Array
    hit_iteration_limit: Array


class _NewtonState(NamedTuple):
    params: Array
    width: Array
    predicted_decrease: Array
    n_iterations_at_width: Array
    n_iterations: Array
    is_done: Array


def solve(
    problem: Problem,
    start: Array,
    newton_step: Callable[[Array, Array, Hessian], Array],
    *,
    final_width: float = 1e-6,
    max_step_length: float = 1e6,
) -> Solution:
    """Minimise by Newton's method.

    Args:
        problem: What to minimise.
        start: The initial parameters.
        newton_step: From the parameters, their gradient and the Hessian there, a descent direction.
        final_width: The final width of the smoothing window, in units of the scores.
        max_step_length: The largest step length, as a multiple of the Newton step.
    """
    objective = problem.objective
    needs_smoothing = not objective.loss.traits.curves_everywhere
    if objective.loss.n_scores > _MAX_COUPLED_SCORES and (needs_smoothing or not objective._has_diagonal_hessian):
        raise ValueError(
            f"use fewer scores, or trees or an mlp: Newton's method takes at most {_MAX_COUPLED_SCORES:,} under "
            f"{brief(objective.loss)}, which has {objective.loss.n_scores:,}"
        )
    eps = jnp.finfo(start.dtype).eps
    # A ranking loss jumps where two rows change places, and ever shorter steps would creep up to such a jump.
    stuck_step_length = 0 if objective.loss._queries(objective.data.y) is None else _STUCK_AT_A_JUMP

    def iterate(state: _NewtonState) -> _NewtonState:
        params, width = state.params, state.width
        gradient = problem.gradient(params, width)
        direction = newton_step(params, gradient, objective.hessian(problem.scores(params), width))
        direction = jnp.where(jnp.isfinite(direction).all(), direction, 0)
        slope = jnp.sum(gradient * direction)
        step_length = _step_length(problem, params, direction, width, slope, max_step_length)

        # The squared Newton decrement, relative to the scale of the loss, and more if the line search went further.
        predicted_decrease = -slope * jnp.maximum(step_length, 1) / objective.loss_scale
        is_final_width = width <= final_width * 1.001
        is_stuck = step_length <= stuck_step_length
        is_rounding_noise = (predicted_decrease >= state.predicted_decrease) & (predicted_decrease < 10 * eps)
        has_stalled = is_stuck | is_rounding_noise
        tolerance = jnp.where(is_final_width, eps**1.5, 1e-3 * width)
        # Negated so that NaN also ends the iteration.
        has_converged = has_stalled | ~(predicted_decrease > tolerance)
        if needs_smoothing:
            # Within rounding of a kink, steps may predict a large decrease and then oscillate without progress.
            is_negligible = (predicted_decrease < 1e-5) | (predicted_decrease * step_length < eps**1.5)
            is_overdue = state.n_iterations_at_width >= _MAX_ITERATIONS_PER_WIDTH
            has_converged |= is_overdue & (~is_final_width | is_negligible)
        return _NewtonState(
            params=params + step_length * direction,
            width=jnp.where(has_converged, jnp.maximum(width * _WIDTH_DECAY, final_width), width),
            predicted_decrease=jnp.where(has_converged, jnp.inf, predicted_decrease),
            n_iterations_at_width=jnp.where(has_converged, 0, state.n_iterations_at_width + 1),
            n_iterations=state.n_iterations + 1,
            is_done=has_converged & is_final_width,
        )

    def should_continue(state: _NewtonState) -> Array:
        return ~state.is_done & (state.n_iterations < _MAX_ITERATIONS)

    initial_width = jnp.array(1.0 if needs_smoothing else final_width, start.dtype)
    zero = jnp.int32(0)
    initial = _NewtonState(
        params=lax.stop_gradient(start),
        width=initial_width,
        predicted_decrease=jnp.full_like(initial_width, jnp.inf),
        n_iterations_at_width=zero,
        n_iterations=zero,
        is_done=jnp.array(False),
    )
    final = lax.while_loop(should_continue, lambda state: lax.stop_gradient(iterate(state)), initial)
    # A search that saw only NaN has not moved, and its start must not pass for a minimiser.
    params = jnp.where(jnp.isfinite(problem.value(final.params)), final.params, jnp.nan)
    return Solution(params, final.width, hit_iteration_limit=~final.is_done)


class _Bracket(NamedTuple):
    """Step lengths: the best so far, the shortest known to be too long, and the next to try."""

    low: Array
    high: Array
    trial: Array
    n_trials: Array
    is_accepted: Array


def _step_length(
    problem: Problem, params: Array, direction: Array, width: Array, slope: Array, max_length: float
) -> Array:
    """A step length that meets the strong Wolfe curvature condition, by doubling and then bisection.

    There is no test of sufficient decrease, because near the minimum a change in the loss is mostly rounding error. The
    loss only rules out worse local minima.
    """
    value = problem.value(params)
    max_value = value + 1e-5 * jnp.abs(value) + 2 * width * problem.objective.loss_scale

    def try_length(bracket: _Bracket) -> _Bracket:
        length = bracket.trial
        point = params + length * direction
        # It rises from -1 at the start to 0 at the minimum along the line.
        relative_slope = jnp.sum(problem.gradient(point, width) * direction) / -slope
        is_low_enough = problem.value(point) <= max_value
        meets_wolfe = jnp.abs(relative_slope) <= _WOLFE_CURVATURE
        is_at_limit = (relative_slope < 0) & (length >= max_length)
        is_accepted = is_low_enough & (meets_wolfe | is_at_limit)
        raises_low = is_accepted | (is_low_enough & (relative_slope < 0))
        low = jnp.where(raises_low, length, bracket.low)
        high = jnp.where(raises_low, bracket.high, length)
        interior = jnp.where(low > 0, (low + high) / 2, high / 4)
        trial = jnp.where(high == jnp.inf, jnp.minimum(2 * low, max_length), interior)
        return _Bracket(low, high, trial, bracket.n_trials + 1, is_accepted)

    def should_continue(bracket: _Bracket) -> Array:
        may_try_again = ~bracket.is_accepted & (bracket.n_trials < _MAX_LINE_SEARCH_TRIALS)
        return may_try_again & (bracket.low < 0.999 * bracket.high) & (slope < 0)

    one = jnp.ones_like(slope)
    initial = _Bracket(low=0 * one, high=jnp.inf * one, trial=one, n_trials=jnp.int32(0), is_accepted=jnp.array(False))
    return lax.while_loop(should_continue, try_length, initial).low


def _dense_solve(linear_map: Callable[[Array], Array], rhs: Array) -> Array:
    matrix = jax.jacobian(linear_map)(jnp.zeros(len(rhs)))
    return matmul(jnp.linalg.pinv(matrix), rhs)


def with_implicit_derivative(
    root: Array, condition: Callable[[Array], Array], linear_solve: Callable[..., Array] = _dense_solve
) -> Array:
    """`root`, with the derivative that keeps `condition(root)` at 0, by the implicit function theorem.

    `linear_solve(linear_map, rhs)` returns the `x` for which `linear_map(x)` is `rhs`.
    """
    return lax.custom_root(condition, lax.stop_gradient(root), lambda _, root: root, linear_solve)
