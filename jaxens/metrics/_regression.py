"""Metrics of real targets. Each is the mean of its values for the outputs, if there are several."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxens.core.loss import ClassificationLoss, Loss
from jaxens.core.numerics.sums import weighted_mean
from jaxens.core.pytree import PyTree
from jaxens.metrics._metric import Metric, Rule, is_finite, shape_error


class RegressionMetric(Metric):
    _ignores_common_origin = True

    def _rules(self, predictions: Any, y: PyTree) -> list[Rule]:
        if getattr(y, "shape", None) != predictions.shape:
            raise shape_error(self, predictions, y, "one prediction for each target")
        return [is_finite("y", y)]

    def _refusal(self, loss: Loss) -> str | None:
        if isinstance(loss, ClassificationLoss):
            return "it judges real targets. For classes, use auc, average_precision, accuracy, f1 or brier"
        return None


def _mean_square(values: Array, weights: Array) -> Array:
    return weighted_mean(jnp.square(values), weights)


class Rmse(RegressionMetric):
    """The root of the mean squared error, averaged over any outputs. Lower is better.

    Example:
        >>> float(je.metrics.rmse([1.0, 7.0], [0.0, 0.0]))
        5.0
    """

    higher_is_better = False
    _ignores_row_origins = True

    def _compute(self, predictions: Array, y: Array, weights: Array, groups: Array | None) -> Array:
        return jnp.sqrt(_mean_square(predictions - y, weights)).mean()


class Mae(RegressionMetric):
    """The mean absolute error, averaged over any outputs. Lower is better.

    Example:
        >>> float(je.metrics.mae([1.0, 7.0], [0.0, 0.0]))
        4.0
    """

    higher_is_better = False
    _ignores_row_origins = True

    def _compute(self, predictions: Array, y: Array, weights: Array, groups: Array | None) -> Array:
        return weighted_mean(abs(predictions - y), weights).mean()


class R2(RegressionMetric):
    """The share of the variance of `y` that is explained, averaged over any outputs. It is NaN if `y` is constant.

    Example:
        >>> float(je.metrics.r2([0.5, 1.5], [0.0, 2.0]))
        0.75
    """

    higher_is_better = True
    _needs = "targets that differ"

    def _compute(self, predictions: Array, y: Array, weights: Array, groups: Array | None) -> Array:
        # From one of the targets, so that the variance of a constant is exactly 0.
        differences = y.astype(float) - y[:1]
        variance = _mean_square(differences - weighted_mean(differences, weights)[None], weights)
        return jnp.where(variance > 0, 1 - _mean_square(predictions - y, weights) / variance, jnp.nan).mean()


rmse = Rmse()
mae = Mae()
r2 = R2()
