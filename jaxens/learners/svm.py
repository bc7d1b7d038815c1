"""Kernel machines, on Nyström landmarks."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core import settings
from jaxens.core.blocks import map_row_blocks
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner, warn_if_weights_are_small
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import matmul, pad_rows, take, true_positions
from jaxens.core.numerics.scaling import Missingness, Scaler
from jaxens.core.pytree import Struct, static
from jaxens.core.settings import Number, optional
from jaxens.core.solvers.glm import Glm, fit_glm, relaxed_for_tails
from jaxens.learners.scored import ScoreLearner
from jaxens.sampling._draws import choose
from jaxens.sampling._units import Units

_MAX_LANDMARKS = 4000
# For each landmark: keeps the kernel matrix positive definite in float32, even if rows repeat.
_JITTER = 4e-6
# The solver smooths a kink, such as the hinge's, over a window that narrows to this width.
_FINAL_SMOOTHING_WIDTH = 1e-3


class Landmarks(Struct):
    """The training rows against which the RBF kernel is evaluated.

    Attributes:
        points: The standardised rows, (landmarks, features).
        used: (landmarks,), False for the padding if there are too few rows.
        gamma: The kernel's inverse squared width.
    """

    points: Array
    used: Array
    gamma: Array

    def kernel(self, features: Array) -> Array:
        """(rows, landmarks), with 0 for an unused landmark."""
        squared_norms = jnp.sum(features**2, 1)[:, None] + jnp.sum(self.points**2, 1)[None]
        squared_distances = jnp.maximum(squared_norms - 2 * matmul(features, self.points.T), 0)
        return jnp.exp(-self.gamma * squared_distances) * self.used[None]


class FittedSvm(Struct):
    """A fitted kernel machine.

    Attributes:
        scaler: Imputes and standardises the columns.
        landmarks: None for the linear kernel.
        glm: Its slopes apply to the kernel with each landmark or, if there are none, to the features.
    """

    scaler: Scaler
    landmarks: Landmarks | None
    glm: Glm

    @property
    def loss(self) -> Loss:
        return self.glm.loss


class Svm(ScoreLearner):
    kernel: str = static(default="rbf")
    l2: Array | None = None
    gamma: Array | None = None
    n_landmarks: int = static(default=256)

    def fit(self, key: Array, prepared: Missingness, data: Data, loss: Loss) -> FittedSvm:
        def solve(features: Array) -> Glm:
            penalties = jnp.full(features.shape[1], 1.0 if self.l2 is None else self.l2)
            if self.l2 is None and self.kernel == "linear":
                penalties = relaxed_for_tails(penalties, features, scaler, data.weights, loss)
            return fit_glm(
                features, data, loss, penalties, relative_penalty=self.l2 is None, final_width=_FINAL_SMOOTHING_WIDTH
            )

        scaler = Scaler.fit(data.X, data.weights, data.kinds, prepared)
        features = scaler.features(data.X)
        if self.kernel == "linear":
            return FittedSvm(scaler, None, solve(features))
        landmarks = self._draw_landmarks(key, features, data.weights, scaler)
        used = landmarks.used
        gram = jnp.where(used[:, None], landmarks.kernel(landmarks.points), 0)
        gram = jnp.fill_diagonal(gram, 1 + _JITTER * used.sum(), inplace=False)
        # In whitened coordinates, the squared length of the slopes is the squared RKHS norm of the score function.
        cholesky = jnp.linalg.cholesky(gram)
        whitening = jax.scipy.linalg.solve_triangular(cholesky, jnp.eye(len(gram)), lower=True).T
        glm = solve(matmul(landmarks.kernel(features), whitening))
        return FittedSvm(scaler, landmarks, glm.replace(slopes=matmul(whitening, glm.slopes)))

    def _refit(self, key: Array, params: FittedSvm, data: Data, loss: Loss) -> FittedSvm:
        capacity = len(params.glm.slopes)
        fitted = self.replace(n_landmarks=capacity).fit(key, Missingness(params.scaler.has_indicators), data, loss)
        if (landmarks := fitted.landmarks) is None:
            return fitted
        # There may be fewer rows than before.
        return fitted.replace(
            landmarks=Landmarks(
                pad_rows(landmarks.points, capacity), pad_rows(landmarks.used, capacity), landmarks.gamma
            ),
            glm=fitted.glm.replace(slopes=pad_rows(fitted.glm.slopes, capacity)),
        )

    def _draw_landmarks(self, key: Array, features: Array, weights: Array, scaler: Scaler) -> Landmarks:
        units = Units.of(weights, None)
        capacity = min(self.n_landmarks, len(weights))
        chosen_units = choose(key, units, jnp.minimum(capacity, units.count))
        rows, n_chosen = true_positions(units.reweight(chosen_units) > 0, capacity)
        gamma = self.gamma
        if gamma is None:
            gamma = jnp.asarray(1 / jnp.maximum(scaler.n_varying, 1), float)
        return Landmarks(points=take(features, rows), used=jnp.arange(capacity) < n_chosen, gamma=gamma)

    def check_weights(self, weights: Array, loss: Loss) -> None:
        if self.l2 is None:
            warn_if_weights_are_small(weights, self)

    def check_fit(self, params: FittedSvm, data: Data, loss: Loss) -> None:
        params.glm.check_convergence()

    def predict_scores(self, params: FittedSvm, X: Array, loss: Loss) -> Array:
        def score_block(X: Array) -> Array:
            features = params.scaler.features(X)
            if params.landmarks is not None:
                features = params.landmarks.kernel(features)
            return params.glm.scores(features)

        return map_row_blocks(score_block, X, len(params.glm.slopes))


@factory
def svm(
    *, kernel: str = "rbf", l2: Number | None = None, gamma: Number | None = None, n_landmarks: int = 256
) -> Learner:
    """A kernel machine on standardised columns, with the Nyström approximation of the kernel.

    With `z` a standardised row, and `K` the kernel matrix of the landmarks, which are random training rows:

        score = kernel(z, landmarks) @ slopes + intercept
        objective = sum(weights * loss(score + offset, y)) + l2 / 2 * slopes @ K @ slopes

    Under `hinge` it is a support vector classifier, and under `epsilon_insensitive` support vector regression. Under
    `logistic`, `softmax` or any other loss it minimises that, so it gives probabilities without calibration. A missing
    value is imputed by the column's mean, and gets an indicator.

    Args:
        kernel: `"rbf"`, which is `exp(-gamma * squared distance)`, or `"linear"`.
        l2: The penalty on the score's squared norm, as in `linear`: `1 / C`. By default it is that of one more row,
            which under `hinge` is about `C = 1`, and which follows the units of `y`.
        gamma: The inverse squared width of the RBF kernel. By default 1 over the number of columns that vary.
        n_landmarks: How many random rows the kernel is measured against, up to 4,000. Time is linear in the rows, and
            quadratic in this. With every row as a landmark the machine is exact.

    Returns:
        A learner. `model.params` has `landmarks`, whose standardised `points` have shape `(landmarks, features)`, and
        `glm`, whose `slopes` have shape `(landmarks, scores)`. With the linear kernel, `landmarks` is None and there is
        a slope for each feature.

    Example:
        >>> X = np.linspace(-2, 2, 21)[:, None]
        >>> model = je.fit(jax.random.key(0), je.svm(l2=0.1), X, abs(X[:, 0]) < 1, loss=je.losses.hinge())
        >>> je.predict_labels(model, [[-2.0], [0.0], [2.0]]).tolist()
        [False, True, False]

    References:
        Cortes and Vapnik (1995). Support-vector networks. Machine Learning 20.

        Williams and Seeger (2001). Using the Nyström method to speed up kernel machines. Advances in Neural Information
        Processing Systems 13.
    """
    if kernel == "linear" and gamma is not None:
        raise ValueError('gamma is the width of kernel="rbf", so it does not apply to kernel="linear"')
    return Svm(
        kernel=settings.choice("kernel", kernel, ("rbf", "linear")),
        l2=optional(settings.non_negative, "l2", l2),
        gamma=optional(settings.positive, "gamma", gamma),
        n_landmarks=settings.count("n_landmarks", n_landmarks, most=_MAX_LANDMARKS),
    )
