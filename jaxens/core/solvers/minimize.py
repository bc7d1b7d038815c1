"""The constant that minimises a loss over each segment of rows, for losses with no closed form.

The search bisects the ordinals of floats, so it has no scale, bracket or step size to get wrong. It is hidden from
autodiff, and the minimiser's derivative is attached afterwards by the implicit function theorem.

A minimiser need not be unique: the median of an even number of rows is an interval. So the search keeps `ends`, of
shape (2, segments, scores), which holds the two ends of the interval of minimisers along each score.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core import loops
from jaxens.core.numerics.arrays import divide, from_ordinal, to_ordinal
from jaxens.core.numerics.bisection import integer_midpoint
from jaxens.core.numerics.derivatives import RowLoss, kink_step
from jaxens.core.numerics.segments import Row, SegmentSum

_MAX_SWEEPS = 30
# A relative increase of the loss below this is taken for rounding error.
_LOSS_TOLERANCE = 1e-4


def descend(loss: RowLoss, segment_sum: SegmentSum, direction: Array, wanted: Array) -> Array:
    """An exact line search on one score: each `wanted` segment's first minimiser from 0, on the side of `direction`."""
    start = jnp.zeros((len(direction), 1), direction.dtype)
    vector_loss = _as_vector_loss(loss, ())
    sign = jnp.where(direction < 0, -1, 1)
    minimiser = _bisect_along(vector_loss, segment_sum, start, 0, sign, wanted, cross_plateaus=False)
    return _with_implicit_derivative(vector_loss, segment_sum, minimiser[:, None], separable=True)[:, 0]


class _SweepState(NamedTuple):
    n_sweeps: Array
    ends: Array
    lowest_losses: Array
    has_improved: Array


def minimize(loss: RowLoss, segment_sum: SegmentSum, start: Array, *, separable: bool, differentiable: bool) -> Array:
    """Each segment's minimiser, shaped like `start`: (segments,) or (segments, scores). An interval gives its midpoint.

    Several scores are found by cyclic coordinate descent: one sweep if they are `separable`, and otherwise sweeps until
    the loss stops decreasing.
    """
    vector_loss = _as_vector_loss(loss, start.shape[1:])
    start_vectors = lax.stop_gradient(start.reshape(len(start), -1))
    n_segments, n_scores = start_vectors.shape
    separable = separable or n_scores == 1

    def segment_losses(points: Array) -> Array:
        return segment_sum(lambda value, row: vector_loss(value, row)[None], points)

    def minimize_score(k: Array, ends: Array) -> Array:
        return ends.at[:, :, k].set(_interval_of_minimisers(vector_loss, segment_sum, ends.mean(0), k))

    def sweep(ends: Array) -> Array:
        return lax.fori_loop(0, n_scores, minimize_score, ends)

    def sweep_again(state: _SweepState) -> _SweepState:
        ends = sweep(state.ends)
        losses = lax.stop_gradient(segment_losses(ends.mean(0))[:, 0])
        n_sweeps = state.n_sweeps + 1
        rounding = jnp.finfo(losses.dtype).eps * jnp.abs(losses)
        # Against the lowest so far, or rounding noise in any one segment would keep them all going.
        has_improved = jnp.any(losses < state.lowest_losses - rounding)
        return _SweepState(n_sweeps, ends, jnp.fmin(losses, state.lowest_losses), has_improved)

    def should_continue(state: _SweepState) -> Array:
        return state.has_improved & (state.n_sweeps < _MAX_SWEEPS)

    ends = jnp.stack([start_vectors, start_vectors])
    if separable:
        ends = sweep(ends)
    else:
        initial = _SweepState(
            n_sweeps=jnp.array(0),
            ends=ends,
            lowest_losses=jnp.full(n_segments, jnp.inf, start_vectors.dtype),
            has_improved=jnp.array(True),
        )
        ends = lax.while_loop(should_continue, sweep_again, initial).ends
    if differentiable:
        ends = lax.map(partial(_with_implicit_derivative, vector_loss, segment_sum, separable=separable), ends)
    # A search that saw only NaN has not moved, and its start must not pass for a minimiser.
    is_finite = jnp.isfinite(segment_losses(lax.stop_gradient(ends.mean(0))))
    return jnp.where(is_finite, ends.mean(0), jnp.nan).reshape(start.shape)


def _as_vector_loss(loss: RowLoss, score_shape: tuple[int, ...]) -> RowLoss:
    """The loss as a function of a segment's constant, always as a vector, and of a `Row`."""
    return lambda value, row: loss(row.score(value.reshape(score_shape)), row.y)


def _interval_of_minimisers(loss: RowLoss, segment_sum: SegmentSum, start: Array, k: Array) -> Array:
    """Go downhill along score `k` until the loss rises, then back until it rises again. Shape (2, segments)."""
    off_kink = start + kink_step(start)
    slope = segment_sum(lambda value, row: jax.grad(loss)(value, row)[k, None], off_kink)[:, 0]
    downhill = jnp.where(slope > 0, -1, 1)

    def find_end(point: Array, direction: Array) -> tuple[Array, Array]:
        end = _bisect_along(loss, segment_sum, point, k, direction, jnp.ones(len(point), bool), cross_plateaus=True)
        return point.at[:, k].set(end), end

    _, ends = lax.scan(find_end, start, jnp.stack([downhill, -downhill]))
    far, near = ends
    # The interval may be unbounded on one side, as for a pure leaf under the hinge loss, or on both, for no rows.
    largest_bounded = jnp.sqrt(jnp.finfo(start.dtype).max)
    is_open_behind = (near * downhill < -largest_bounded) & (far * downhill > -largest_bounded)
    near = jnp.where(is_open_behind, start[:, k], near)
    far = jnp.where(jnp.abs(far) > largest_bounded, near, far)
    return jnp.stack([near, far])


class _Bracket(NamedTuple):
    """Ordinals of `direction * score`. The loss has not begun to rise at `low`, and has at `high`."""

    low: Array
    high: Array
    max_loss: Array
    is_first_step: Array


def _bisect_along(
    loss: RowLoss,
    segment_sum: SegmentSum,
    start: Array,
    k: Array | int,
    direction: Array,
    wanted: Array,
    *,
    cross_plateaus: bool,
) -> Array:
    """The last value of score `k`, going from `start` in `direction`, at which the loss has not begun to rise.

    Without `cross_plateaus`, the search also stops where the slope is 0.
    """
    limits = jnp.finfo(start.dtype)
    is_k = (jnp.arange(start.shape[1]) == k)[None]

    def loss_and_slope(value: Array, row: Row) -> Array:
        """Each with its absolute value, whose sum over the rows bounds the rounding error."""
        row_loss, gradient = jax.value_and_grad(loss)(value, row)
        return jnp.stack([row_loss, jnp.abs(row_loss), gradient[k], jnp.abs(gradient[k])])

    def halve(bracket: _Bracket) -> _Bracket:
        low, high, max_loss, is_first_step = bracket
        # The first trial point is the start itself, so that one compiled pass over the rows serves for both.
        middle = jnp.where(is_first_step, low, integer_midpoint(low, high))
        point = jnp.where(is_k, (direction * from_ordinal(middle))[:, None], start)
        loss_sum, abs_loss_sum, slope, abs_slope_sum = lax.stop_gradient(segment_sum(loss_and_slope, point)).T
        max_loss = jnp.where(is_first_step, loss_sum + _LOSS_TOLERANCE * abs_loss_sum, max_loss)
        rounding = 64 * limits.eps * abs_slope_sum
        directional_slope = direction * slope
        is_descending = directional_slope <= rounding if cross_plateaus else directional_slope < -rounding
        # `max_loss` keeps a loss that is not convex out of worse local minima, and turns back from overflow.
        advances = is_first_step | (is_descending & (loss_sum <= max_loss))
        return _Bracket(jnp.where(advances, middle, low), jnp.where(advances, high, middle), max_loss, jnp.array(False))

    low = to_ordinal(lax.stop_gradient(direction * start[:, k]))
    high = jnp.where(wanted, to_ordinal(jnp.full(len(start), limits.max / 4, start.dtype)), low)
    initial = _Bracket(low, high, max_loss=jnp.zeros(len(start), start.dtype), is_first_step=jnp.array(True))
    # A search takes a step for each bit of a float, and one more.
    final = loops.while_loop(lambda bracket: jnp.any(bracket.low + 1 < bracket.high), halve, initial, steps_per_test=11)
    return direction * from_ordinal(final.low)


def _with_implicit_derivative(loss: RowLoss, segment_sum: SegmentSum, minimiser: Array, *, separable: bool) -> Array:
    """`minimiser`, with the derivative that its optimality condition implies.

    Where the loss has curvature, the condition is that the gradient is 0. Where it has none, the minimiser sits on some
    row's kink, and the condition is that the linear pieces on either side are equal. Nothing here is computed unless a
    derivative is asked for.
    """
    n_segments, n_scores = minimiser.shape
    unit_vectors = jnp.eye(n_scores, dtype=minimiser.dtype)

    def conditions_and_jacobians(value: Array, row: Row) -> Array:
        step = kink_step(value)
        if row.offset is not None:
            # The step must survive the rounding of `value * slope + offset`.
            offset = jnp.ravel(row.offset)
            if row.slope is not None:
                offset = divide(jnp.abs(offset).max(), jnp.abs(row.slope).max())
            step += kink_step(offset)

        def along(unit_vector: Array) -> Array:
            loss_above, gradient_above = jax.value_and_grad(loss)(value + step * unit_vector, row)
            loss_below, gradient_below = jax.value_and_grad(loss)(value - step * unit_vector, row)
            gradient, hessian_row = jax.jvp(lambda value: jax.grad(loss)(value, row), (value,), (unit_vector,))
            conditions = jnp.stack([jnp.sum(gradient * unit_vector), loss_above - loss_below])
            slope_jump = jnp.sum((gradient_above - gradient_below) * unit_vector)
            # Held constant row by row, so that `grad` keeps nothing for the Jacobian.
            jacobians = lax.stop_gradient(jnp.append(slope_jump, hessian_row))
            return jnp.concatenate([conditions, jacobians])

        return jax.vmap(along)(unit_vectors).ravel()

    sums = segment_sum(conditions_and_jacobians, minimiser).reshape(n_segments, n_scores, -1)
    gradient, loss_difference, slope_jump, hessian = sums[..., 0], sums[..., 1], sums[..., 2], sums[..., 3:]
    has_curvature = jnp.diagonal(hessian, axis1=1, axis2=2) > 0
    jacobian = jnp.where(has_curvature[..., None], hessian, slope_jump[..., None] * unit_vectors[None])
    condition = jnp.where(has_curvature, gradient, loss_difference)
    return _root_of(separable, minimiser, condition, lax.stop_gradient(jacobian))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _root_of(separable: bool, root: Array, condition: Array, jacobian: Array) -> Array:
    """`root`, with the tangent `-inverse(jacobian) @ tangent of condition`."""
    return root


@_root_of.defjvp
def _root_derivative(separable: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    root, _, jacobian = primals
    _, condition_tangent, _ = tangents
    if separable:
        return root, -divide(jnp.ones_like(root), jnp.diagonal(jacobian, axis1=1, axis2=2)) * condition_tangent
    return root, -jnp.sum(jnp.linalg.pinv(jacobian) * condition_tangent[:, None], 2)
