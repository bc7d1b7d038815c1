"""The normal distribution's negative log-likelihood."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core.groups import GroupSum, exact_group_means, group_means
from jaxens.core.loss import Loss
from jaxens.core.sums import weighted_mean

_LEAST_SCALE = 1e-15
_LEAST_SHARE_OF_SPREAD = 1e-5


class Normal(Loss):
    min_leaf_weight = 10.0
    translation_invariant = True
    smooth = True

    scale_floor: Array | float = _LEAST_SCALE

    def __call__(self, score: Array, y: Array) -> Array:
        log_scale = jnp.where(score[1] < jnp.log(self.scale_floor), jnp.log(self.scale_floor), score[1])
        return ((y - score[0]) * jnp.exp(-log_scale)) ** 2 / 2 + log_scale + math.log(2 * math.pi) / 2

    def scaled_to(self, y: Array, weights: Array) -> Self:
        """Equal targets would drive a scale below the rounding error of its mean."""
        return self.replace(scale_floor=_scale_floor(y, weights))

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (2,)

    def inverse_link(self, scores: Array) -> Array:
        return jnp.stack([scores[..., 0], jnp.maximum(jnp.exp(scores[..., 1]), self.scale_floor)], -1)

    def link(self, predictions: Array) -> Array:
        return jnp.stack([predictions[..., 0], jnp.log(jnp.maximum(predictions[..., 1], self.scale_floor))], -1)

    def pool(self, predictions: Array, weights: Array) -> Array:
        """The moments of the mixture: disagreement between the means is part of the variance."""
        means, scales = predictions[..., 0], predictions[..., 1]
        mean = weighted_mean(means, weights)
        return self._with_scale(mean, weighted_mean(scales**2 + (means - mean[None]) ** 2, weights))

    def translate(self, predictions: Array, shift: Array) -> Array:
        return super().translate(predictions, shift[None] * np.array([1, 0], np.float32))

    def closed_form(self, group_sum: GroupSum, y: Array, has_offset: bool) -> Array | None:
        if has_offset:
            return None
        mean = exact_group_means(group_sum, lambda row: row.y)
        return self._with_scale(mean[:, 0], group_means(group_sum, lambda mean, row: (row.y - mean) ** 2, mean)[:, 0])

    def _with_scale(self, mean: Array, variance: Array) -> Array:
        return jnp.stack([mean, jnp.sqrt(jnp.maximum(variance, self.scale_floor**2))], -1)


@jax.jit
def _scale_floor(y: Array, weights: Array) -> Array:
    spread = weighted_mean(jnp.abs(y - weighted_mean(y, weights)), weights)
    return jax.lax.stop_gradient(jnp.maximum(_LEAST_SHARE_OF_SPREAD * spread, _LEAST_SCALE))


def normal() -> Loss:
    """The normal negative log-likelihood. Predicts (n, 2), mean and scale; the scores are mean and log scale."""
    return Normal()
