"""Losses that are negative log-likelihoods, and what follows from their distributions."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jaxens.core.loss import Loss
from jaxens.core.numerics.sums import weighted_mean
from jaxens.core.pytree import PyTree


class Likelihood(Loss):
    """A loss that is the negative log-likelihood of some distribution of `y`, perhaps up to a free scale.

    Natural-gradient boosting, `uncertainty`, conformal intervals, `bayesian_averaging` and `mixture_of_experts` ask
    these questions of a loss. Every member is optional, and any other loss gets the defaults.

    Attributes:
        predicts_spread: A prediction is a mean and then a measure of spread.
        is_deviance: The loss is twice the negative log-likelihood, so `linear` halves it before adding its penalty.
    """

    predicts_spread: ClassVar[bool] = False
    is_deviance: ClassVar[bool] = False

    @property
    def _may_predict_spread(self) -> bool:
        """Whether any score may be a spread, which overfitting makes too small."""
        return self.predicts_spread

    @property
    def _n_averaged(self) -> int:
        """With no free scale, the loss is the mean of this many terms, whose sum is the negative log-likelihood."""
        return 1

    @property
    def noise_exponent(self) -> float | None:
        """None if the loss is a negative log-likelihood as it stands.

        Otherwise it has a free scale `s`, and the negative log-likelihood is `exponent * (loss / s + log(s))`.
        """
        return None

    def scaled_to(self, y: PyTree, weights: Array) -> Self:
        """This loss, with whatever the spread of the checked training targets decides."""
        return self

    def information(self, score: Array) -> Array | None:
        """Each score's Fisher information, if boosting should take it as the curvature: a natural-gradient step."""
        return None

    def moments(self, predictions: Array) -> tuple[Array, Array | None]:
        """The mean of `y` and, if the predictions give one, its variance."""
        return predictions, None

    def uncertainty(self, predictions: Array, weights: Array) -> tuple[Array, Array]:
        """From members' predictions on a first axis, the aleatoric and the epistemic uncertainty."""
        means, variances = self.moments(predictions)
        epistemic = weighted_mean((means - weighted_mean(means, weights)[None]) ** 2, weights)
        aleatoric = jnp.full_like(epistemic, jnp.nan) if variances is None else weighted_mean(variances, weights)
        return aleatoric, epistemic

    def band(self, predictions: Array) -> tuple[Array, Array, Array]:
        """For an interval around a one-column `y`: its lower and upper ends, and the unit by which to widen it."""
        mean, variance = self.moments(predictions)
        if mean.ndim != 1:
            raise TypeError(f"{self} has several scores, and does not say which one an interval should surround")
        unit = jnp.ones_like(mean) if variance is None else jnp.sqrt(jnp.maximum(variance, 1e-30))
        return mean, mean, unit


class _UnknownDistribution(Likelihood):
    loss: Loss

    def __call__(self, score: Array, y: PyTree) -> Array:
        return self.loss(score, y)

    def __repr__(self) -> str:
        return repr(self.loss)


def as_likelihood(loss: Loss) -> Likelihood:
    """The loss itself, or else one that answers `Likelihood`'s questions with the defaults."""
    return loss if isinstance(loss, Likelihood) else _UnknownDistribution(loss)
