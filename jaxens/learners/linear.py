"""Generalised linear models."""

import jax.numpy as jnp
from jax import Array

from jaxens.core import settings
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner, warn_if_weights_are_small
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import divide
from jaxens.core.numerics.scaling import Missingness, Scaler
from jaxens.core.pytree import Struct, static
from jaxens.core.settings import Number, optional
from jaxens.core.solvers.glm import Glm, fit_glm, relaxed_for_tails
from jaxens.learners.scored import ScoreLearner

# Keeps the penalty of a column with a tiny scale finite in float32.
_MAX_PENALTY = 1e30


class FittedLinear(Struct):
    """A fitted generalised linear model.

    Attributes:
        scaler: Imputes and standardises the columns.
        glm: The intercept, and the slopes of `scaler.features(X)`.
    """

    scaler: Scaler
    glm: Glm

    @property
    def loss(self) -> Loss:
        return self.glm.loss

    @property
    def coefficients(self) -> Array:
        """The change of the score per unit of each column: `(columns,)` or `(columns, scores)`. NaN if categorical."""
        # The parameters may be a stack of members, and `hit_iteration_limit` is a scalar for each.
        stack_shape = self.glm.hit_iteration_limit.shape
        scale = self.scaler.scale.reshape(*stack_shape, -1, 1)
        n_columns = scale.shape[-2]
        slopes = divide(self.glm.slopes[..., :n_columns, :], scale)
        if self.scaler.one_hot is not None:
            slopes = jnp.where(self.scaler.one_hot.is_categorical[..., None], jnp.nan, slopes)
        return _squeeze_single_score(slopes)

    @property
    def level_coefficients(self) -> Array:
        """What each level adds to the score, in the order of `model.levels`, up to 255 for a column."""
        n_columns = self.scaler.scale.shape[-1]
        slopes = self.glm.slopes[..., n_columns : n_columns + self.scaler.n_levels, :]
        return _squeeze_single_score(slopes)


def _squeeze_single_score(slopes: Array) -> Array:
    return slopes if slopes.shape[-1] > 1 else slopes[..., 0]


class Linear(ScoreLearner):
    l2: Array | None = None
    intercept: bool = static(default=True)

    @property
    def capabilities(self) -> Capabilities:
        return super().capabilities.replace(allows_shifts=self.intercept, shards_rows=True, ignores_padding=True)

    def fit(self, key: Array, prepared: Missingness, data: Data, loss: Loss) -> FittedLinear:
        scaler = Scaler.fit(data.X, data.weights, data.kinds, prepared, centred=self.intercept)
        units = jnp.where(scaler.units() > 0, scaler.units(), 1)
        features = scaler.features(data.X)
        if self.l2 is None:
            # Without an intercept the features are not centred. The penalty must follow their spread, not their mean.
            standard_deviations = Scaler.fit(data.X, data.weights, data.kinds, prepared).units()
            penalties = (standard_deviations / units) ** 2
            penalties = relaxed_for_tails(penalties, features, scaler, data.weights, loss)
        else:
            # `l2` applies to coefficients in the units of X, but the solver sees standardised features.
            penalties = jnp.minimum(self.l2 / units / units, _MAX_PENALTY)
        glm = fit_glm(features, data, loss, penalties, relative_penalty=self.l2 is None, intercept=self.intercept)
        return FittedLinear(scaler, glm)

    def _refit(self, key: Array, params: FittedLinear, data: Data, loss: Loss) -> FittedLinear:
        return self.fit(key, Missingness(params.scaler.has_indicators), data, loss)

    def check_weights(self, weights: Array, loss: Loss) -> None:
        if self.l2 is None:
            warn_if_weights_are_small(weights, self)

    def check_fit(self, params: FittedLinear, data: Data, loss: Loss) -> None:
        params.glm.check_convergence()

    def predict_scores(self, params: FittedLinear, X: Array, loss: Loss) -> Array:
        return params.glm.scores(params.scaler.features(X))


@factory
def linear(*, l2: Number | None = None, intercept: bool = True) -> Learner:
    """The generalised linear model of the loss: least squares, logistic, Poisson or quantile regression, and so on.

        score = X @ coefficients + intercept
        objective = sum(weights * loss(score + offset, y)) + l2 / 2 * sum(coefficients ** 2)

    For squared error the loss in it is halved. Newton's method finds the minimum, and the columns need no scaling. A
    missing value is imputed by the column's mean, and its indicator gets a slope of its own.

    Args:
        l2: Adds `l2 / 2` times the squared coefficients to the summed loss, or to half of it for squared error. That is
            `alpha` in scikit-learn's `Ridge`, and `1 / C` in its `LogisticRegression`. By default each standardised
            slope is shrunk as by one more row, so that the units of `X` and `y` do not matter. Under `cox`,
            a heavy-tailed column is standardised for this without its far tail.
        intercept: Whether to fit an intercept. It is never penalised.

    Returns:
        A learner. `model.params` has `coefficients`, of shape `(columns,)`, in the units of `X` and NaN for a
        categorical column; and `level_coefficients`, of shape `(levels,)`, in the order of `model.levels`. Under a loss
        with several scores, each has a last axis for them.

    Example:
        >>> X = np.array([[0.0], [1000.0], [2000.0]])
        >>> model = je.fit(jax.random.key(0), je.linear(l2=0), X, 5 + X[:, 0] / 10)
        >>> round(float(model.params.coefficients[0]), 5)
        0.1

    References:
        Nelder and Wedderburn (1972). Generalized linear models. Journal of the Royal Statistical Society, Series A 135.
    """
    return Linear(l2=optional(settings.non_negative, "l2", l2), intercept=settings.flag("intercept", intercept))
