"""Stacking weights on the simplex: not negative, summing to 1, and minimising the loss."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner
from jaxens.core.loops import while_loop
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import divide, matmul
from jaxens.core.solvers import newton
from jaxens.ensembles.stacking.combiners import Combiner, blend

# Pooling ignores a member of weight 0, and would hide its gradient.
_TINY_WEIGHT = 1e-20


class Simplex(Combiner):
    """Newton's method, in which each step minimises the loss's quadratic approximation over the simplex."""

    def fit_weights(self, key: Array, data: Data, loss: Loss, member_losses: Array) -> Array:
        n_members = len(member_losses)
        if loss.traits.couples_rows:
            # The link bounds a hazard that has overflowed.
            data = data.map_features(lambda predictions: loss.inverse_link(loss.link(predictions)))

        def scores(weights: Array) -> Array:
            predictions = blend(loss, data.X, weights + _TINY_WEIGHT)
            return loss.link(predictions).reshape(len(data.X), -1)

        def newton_step(weights: Array, gradient: Array, hessian: newton.Hessian) -> Array:
            def directional_derivative(direction: Array) -> Array:
                _, derivative = jax.jvp(scores, (weights,), (direction,))
                return derivative

            # The Gauss-Newton matrix `J' H J`, from the scores' Jacobian `J` and the loss's hessian `H` in the scores.
            jacobian = jax.vmap(directional_derivative)(jnp.eye(n_members))
            if loss.traits.couples_by_logsumexp or loss.traits.couples_rows:
                hessian_jacobian = jax.vmap(hessian.matvec)(jacobian)
            else:
                hessian_jacobian = hessian.diagonal[None] * jacobian
            gauss_newton = matmul(jacobian.reshape(n_members, -1), hessian_jacobian.reshape(n_members, -1).T)
            return _minimize_quadratic_on_simplex(weights, gradient, gauss_newton) - weights

        objective = newton.Objective.of(loss, data, data.best_constant(loss))
        problem = newton.Problem(objective, scores, penalty=jnp.zeros_like(member_losses))
        # A member with a huge loss starts at 0, since its weight would have to fall by more digits than a step has.
        is_competitive = member_losses <= member_losses.min() + 100 * objective.loss_scale
        initial_weights = is_competitive / is_competitive.sum(dtype=float)
        weights, width, _ = newton.solve(problem, initial_weights, newton_step, final_width=1e-5, max_step_length=1)
        is_active = weights > 0

        def optimality_condition(weights: Array) -> Array:
            """0 if the active members have equal gradients and weights that sum to 1, and the others have weight 0."""
            gradient = jnp.where(is_active, problem.gradient(weights, width) / objective.loss_scale, 0)
            centred_gradient = gradient - gradient.sum() / is_active.sum()
            return jnp.where(is_active, centred_gradient + weights.sum() - 1, weights)

        return newton.with_implicit_derivative(jnp.maximum(weights, 0), optimality_condition)


class _DescentState(NamedTuple):
    iteration: Array
    weights: Array
    gradient: Array
    last_step: Array


def _minimize_quadratic_on_simplex(start: Array, gradient: Array, hessian: Array) -> Array:
    """Pairwise coordinate descent, on the quadratic that has this gradient and hessian at `start`.

    Each iteration moves weight to the member with the lowest gradient, from the one that decreases the quadratic most.
    """
    # The second derivative along a move of weight between each pair of members.
    pair_curvatures = jnp.maximum(jnp.diag(hessian)[:, None] + jnp.diag(hessian)[None] - 2 * hessian, 0)

    def move_weight(state: _DescentState) -> _DescentState:
        target = state.gradient.argmin()
        slopes = state.gradient - state.gradient[target]
        curvatures = pair_curvatures[target]

        # From each possible source, the best step is Newton's, unless that is more weight than the source has.
        is_clipped = slopes >= state.weights * curvatures
        steps = jnp.where(is_clipped, state.weights, divide(slopes, curvatures)) * (slopes > 0)
        decreases = steps * (slopes - steps * curvatures / 2)
        source = jnp.argmax(decreases)

        step = steps[source]
        return _DescentState(
            iteration=state.iteration + 1,
            weights=state.weights.at[source].add(-step).at[target].add(step),
            gradient=state.gradient + step * (hessian[target] - hessian[source]),
            last_step=step,
        )

    def should_continue(state: _DescentState) -> Array:
        return (state.iteration < 100 * len(start)) & (state.last_step > jnp.finfo(start.dtype).eps / 16)

    initial = _DescentState(jnp.int32(0), start, gradient, last_step=jnp.ones((), start.dtype))
    return while_loop(should_continue, move_weight, initial, steps_per_test=16).weights


@factory
def simplex() -> Learner:
    """A meta-learner that finds the weighted average of the members with the lowest loss.

    It minimises the mean loss of `sum(w[m] * X[:, m])` over the weights `w`, subject to `w >= 0` and `sum(w) == 1`. It
    is the default `meta` of `stacking`. Fitted on its own, it blends predictions that were made elsewhere.

    Returns:
        A learner for an `X` of shape `(n, members, ...)`. Its parameters have `member_weights`, which sum to 1, and
        each member's mean loss in `member_losses`, both of shape `(members,)`.

    Example:
        >>> X = np.array([[0.0, 4.0, 9.0], [4.0, 0.0, 9.0]])
        >>> model = je.fit(jax.random.key(0), je.simplex(), X, np.array([1.0, 3.0]))
        >>> [round(weight, 3) for weight in model.params.member_weights.tolist()]
        [0.75, 0.25, 0.0]

    References:
        Breiman (1996). Stacked regressions. Machine Learning 24.
    """
    return Simplex()
