"""Calibration: an affine or isotonic correction of one learner's predictions, fitted on held-out rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.capabilities import Capabilities
from jaxens.core.composite import Composition
from jaxens.core.constraints import Constraints, additive_scale, has_setting
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner, checked_learner, warn_if_weights_are_small
from jaxens.core.loss import ClassificationLoss, Loss
from jaxens.core.mesh import current_layout, gather_rows
from jaxens.core.numerics.sums import total, weighted_mean_or_zero
from jaxens.core.pytree import PyTree, Struct, format_call
from jaxens.core.refitting import check_capacity, with_last_repeated
from jaxens.core.solvers import newton
from jaxens.ensembles.stacking.combiners import MetaLearner
from jaxens.ensembles.stacking.folded import Folded, FoldsLike, fold_settings
from jaxens.ensembles.stacking.isotonic import interpolate, isotonic_regression
from jaxens.ensembles.stacking.stack import FittedStack, Stacking

# The least slope for a monotone member. It is above 0 so that the rows keep their order.
_MIN_RISING_SLOPE = 1e-3


class FittedAffine(Struct):
    """The calibrated scores are `slope * (scores - centre) + intercept`.

    Attributes:
        slope: (scores,).
        intercept: (scores,), the calibrated score at `centre`.
        centre: (scores,), the mean of the uncalibrated scores.
        smoothing: The fraction by which class probabilities are first shrunk towards uniform, as in label smoothing.
    """

    slope: Array
    intercept: Array
    centre: Array
    smoothing: Array
    loss: Loss

    def centred_scores(self, X: Array) -> Array:
        """The uncalibrated scores minus `centre`, (rows, scores), from predictions of shape (rows, 1, ...)."""
        predictions = X[:, 0]
        if isinstance(self.loss, ClassificationLoss):
            uniform = self.loss.inverse_link(jnp.zeros_like(predictions))
            predictions = predictions + self.smoothing * (uniform - predictions)
        scores = self.loss.link(predictions).reshape(len(X), -1)
        return scores - self.centre[None]


class Affine(MetaLearner):
    """Platt or temperature scaling, fitted by Newton's method."""

    @property
    def capabilities(self) -> Capabilities:
        return super().capabilities.replace(allows_shifts=True)

    def check_weights(self, weights: Array, loss: Loss) -> None:
        warn_if_weights_are_small(weights, "calibration")

    def fit(self, key: Array, prepared: None, data: Data, loss: Loss) -> FittedAffine:
        return self.fit_map(data, loss)

    def fit_map(self, data: Data, loss: Loss, *, must_rise: bool = False, may_smooth: bool = True) -> FittedAffine:
        n_rows = total(data.weights)
        zeros = jnp.zeros(loss.n_scores)
        # Without smoothing, a forest's probability of exactly 0 would be an outlier that decides the slope.
        smoothing = 2 / (n_rows + 2) if may_smooth else jnp.zeros_like(n_rows)
        fitted = FittedAffine(slope=jnp.ones_like(zeros), intercept=zeros, centre=zeros, smoothing=smoothing, loss=loss)
        identity = fitted.replace(centre=weighted_mean_or_zero(fitted.centred_scores(data.X), data.weights))
        best = self._minimize(identity, data, loss)
        if not must_rise:
            return best
        # If the best slope is too low, the best one that is allowed is the least.
        flattest = identity.replace(slope=_MIN_RISING_SLOPE * identity.slope)
        return lax.cond(
            (best.slope < _MIN_RISING_SLOPE).any(),
            lambda: self._minimize(flattest, data, loss, fits_slope=False),
            lambda: best,
        )

    def _minimize(self, fitted: FittedAffine, data: Data, loss: Loss, *, fits_slope: bool = True) -> FittedAffine:
        """`fitted`, with the intercept and perhaps the slope that minimise the loss."""
        n_rows = total(data.weights)
        objective = newton.Objective.of(loss, data, data.best_constant(loss))
        centred_scores = fitted.centred_scores(data.X)
        # Classes share a slope, since their scores mean something only as differences.
        n_slopes = 1 if loss.traits.couples_by_logsumexp else loss.n_scores

        def slope_and_intercept(params: Array) -> tuple[Array, Array]:
            """`params` holds the changes to the slopes and then to the intercepts, from those of a start."""
            slope = fitted.slope + params[:n_slopes] if fits_slope else fitted.slope
            intercept = fitted.centre + objective.units * params[n_slopes:]
            return slope, intercept

        def scores(params: Array) -> Array:
            slope, intercept = slope_and_intercept(params)
            return slope[None] * centred_scores + intercept[None]

        # A ridge penalty worth one row keeps the slope finite when the held-out classes are separable.
        penalty = jnp.full(n_slopes + loss.n_scores, objective.loss_scale / loss.n_scores / jnp.maximum(n_rows, 1))

        def newton_step(params: Array, gradient: Array, hessian: newton.Hessian) -> Array:
            def hessian_vector_product(direction: Array) -> Array:
                _, score_direction = jax.jvp(scores, (params,), (direction,))
                product_in_scores = hessian.matvec(score_direction)
                _, scores_vjp = jax.vjp(scores, params)
                (product,) = scores_vjp(product_in_scores)
                return product + penalty * direction

            step, _ = jax.scipy.sparse.linalg.cg(hessian_vector_product, -gradient, maxiter=50)
            is_descent = jnp.sum(step * gradient) < 0
            return jnp.where(is_descent, step, -gradient / objective.loss_scale)

        problem = newton.Problem(objective, scores, penalty)
        params, width, _ = newton.solve(problem, jnp.zeros_like(penalty), newton_step, final_width=1e-4)
        params = newton.with_implicit_derivative(params, lambda params: problem.gradient(params, width))
        slope, intercept = slope_and_intercept(params)
        return fitted.replace(slope=slope, intercept=intercept)

    def check_fit(self, params: FittedAffine, data: Data, loss: Loss) -> None:
        _require_finite(params.slope)

    def predict_scores(self, params: FittedAffine, X: Array, loss: Loss) -> Array:
        scores = params.slope[None] * params.centred_scores(X) + params.intercept[None]
        return scores.reshape(len(X), *loss.score_shape)

    def predict(self, params: FittedAffine, X: Array) -> Array:
        return params.loss.inverse_link(self.predict_scores(params, X, params.loss))


def _affine_scores(params: FittedAffine, predictions: Array, X: Array) -> Array:
    return Affine().predict_scores(params, predictions, params.loss)


class FittedIsotonic(Struct):
    """A piecewise linear function for each score.

    Attributes:
        knots: (scores, rows), the uncalibrated predictions in ascending order.
        values: (scores, rows), the calibrated prediction at each knot.
    """

    knots: Array
    values: Array
    loss: Loss


class Isotonic(MetaLearner):
    """Isotonic regression of the targets on the predictions, one score at a time."""

    @property
    def capabilities(self) -> Capabilities:
        # It keeps a knot for each row, so padding rows would change its parameters.
        return super().capabilities.replace(honours_offset=False, allows_shifts=True, ignores_padding=False)

    def fit(self, key: Array, prepared: None, data: Data, loss: Loss) -> FittedIsotonic:
        first_target = jax.tree.map(lambda leaf: leaf[0], data.y)
        if loss.statistic(first_target) is None:
            raise ValueError(f'method="isotonic" needs a loss whose predictions are means or probabilities, not {loss}')
        # Both have shape (rows, scores).
        targets = jnp.asarray(jax.vmap(loss.statistic)(data.y)).reshape(len(data.X), -1)
        predictions = jnp.asarray(data.X).reshape(len(data.X), -1)
        # The sort needs all the rows, so every device of a mesh does the whole regression.
        predictions, targets, weights = gather_rows(
            (predictions, targets, data.weights_with_curvature()), data.n_padding
        )

        def fit_one_score(x_and_y: tuple[Array, Array]) -> tuple[Array, Array]:
            x, y = x_and_y
            return isotonic_regression(x, y, weights)

        with current_layout(None):
            knots, values = lax.map(fit_one_score, (predictions.T, targets.T))
        return FittedIsotonic(knots, jnp.where(jnp.isfinite(knots).all(), values, jnp.nan), loss)

    def _refit(self, key: Array, params: FittedIsotonic, data: Data, loss: Loss) -> FittedIsotonic:
        capacity = params.knots.shape[1]
        check_capacity("isotonic calibration", len(data.X) - data.n_padding, capacity)
        fitted = self.fit(key, None, data, loss)
        knots, values = (with_last_repeated(each, capacity, axis=1) for each in (fitted.knots, fitted.values))
        return FittedIsotonic(knots, values, loss)

    def check_fit(self, params: FittedIsotonic, data: Data, loss: Loss) -> None:
        _require_finite(params.values)

    def predict(self, params: FittedIsotonic, X: Array) -> Array:
        predictions = X.reshape(len(X), -1)
        calibrated = jax.vmap(interpolate, in_axes=(1, 0, 0), out_axes=1)(predictions, params.knots, params.values)
        if params.loss.traits.couples_by_logsumexp:
            # Each class was calibrated on its own, so the probabilities must be normalised. They may all be 0.
            calibrated = calibrated + 1e-12
            calibrated = calibrated / jnp.sum(calibrated, axis=1, keepdims=True)
        return calibrated.reshape(len(X), *params.loss.score_shape)


def _require_finite(values: Array) -> None:
    if not np.isfinite(np.asarray(values)).all():
        raise FloatingPointError("the held-out predictions, or their losses, are NaN or infinite")


class Calibrate(Stacking):
    """Stacking of one member, whose meta-learner is `Affine` or `Isotonic`."""

    def _fit_meta(self, key: Array, meta_data: Data, loss: Loss) -> PyTree:
        if not isinstance(self.meta, Affine):
            return super()._fit_meta(key, meta_data, loss)
        # Smoothing probabilities would bend the scores, which then are no longer a sum over sets of columns.
        is_sum_of_scores = has_setting(self, "interactions") and additive_scale(self) == "scores"
        return self.meta.fit_map(
            meta_data, loss, must_rise=has_setting(self, "monotone"), may_smooth=not is_sum_of_scores
        )

    def _refit_meta(self, key: Array, params: PyTree, meta_data: Data, loss: Loss) -> PyTree:
        if isinstance(self.meta, Affine):
            return self._fit_meta(key, meta_data, loss)
        return super()._refit_meta(key, params, meta_data, loss)

    def composition(self, params: FittedStack) -> Composition:
        composition = super().composition(params)._replace(weights=jnp.ones(1))
        if not isinstance(self.meta, Affine):
            return composition
        return composition._replace(combine="calibration", meta=jax.tree_util.Partial(_affine_scores, params.meta))

    def _constraint_warning(self, members: Constraints) -> str | None:
        if members.are_undone_by_sum_of("scores" if isinstance(self.meta, Affine) else None):
            return (
                'calibrate a booster by method="affine" to keep its interactions constraint: this calibration undoes it'
            )
        return Folded._constraint_warning(self, members)

    def __repr__(self) -> str:
        method = type(self.meta).__name__.lower()
        return format_call(calibrate, self.learners[0], method=method, folds=self.given_folds, refit=self.refit)


@factory
def calibrate(
    learner: Learner, *, method: str = "affine", folds: FoldsLike | None = None, refit: bool = True
) -> Learner:
    """Calibrate `learner`'s predictions with a function fitted on held-out rows. It is `stacking` with one member.

    Args:
        learner: The learner to calibrate.
        method: `"affine"` maps each score `s` to `a * s + b`, with the `a` and `b` that minimise the loss. That is
            Platt scaling under `logistic`, and temperature scaling with a bias for each class under `softmax`.
            If `learner` has a `monotone` constraint, `a` is at least 0.001, which keeps it.
            `"isotonic"` fits a non-decreasing function to each mean or probability, which needs about a thousand rows.
        folds: The held-out rows, as in `stacking`. By default, the `validation` rows if `fit` gets any, and otherwise 5
            folds.
        refit: Predict with `learner` fitted again to all the rows. Otherwise average its fold models.

    Returns:
        A learner. Its parameters have the calibration function in `meta`, and the mean held-out loss before calibration
        in `member_losses`, of shape `(1,)`.

    Example:
        >>> je.calibrate(je.stump(), method="isotonic", folds=3)
        calibrate(tree(max_depth=1), method='isotonic', folds=3)

    References:
        Platt (1999). Probabilistic outputs for support vector machines and comparisons to regularized likelihood
        methods. Advances in Large Margin Classifiers.

        Zadrozny and Elkan (2002). Transforming classifier scores into accurate multiclass probability estimates. KDD.
    """
    method = settings.choice("method", method, ("affine", "isotonic"))
    meta = Affine() if method == "affine" else Isotonic()
    members = (checked_learner(learner),)
    scheme, n_folds = fold_settings(folds)
    return Calibrate(members, scheme=scheme, folds=n_folds, refit=settings.flag("refit", refit), meta=meta)
