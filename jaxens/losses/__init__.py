"""Losses. The loss is the task: it decides what `y` holds and what a model predicts."""

from jaxens.core.loss import Loss
from jaxens.losses._classification import exponential, hinge, logistic, softmax
from jaxens.losses._custom import custom
from jaxens.losses._log_link import gamma, poisson, tweedie
from jaxens.losses._normal import normal
from jaxens.losses._regression import absolute_error, epsilon_insensitive, huber, quantile, squared_error

__all__ = [
    "Loss",
    "absolute_error",
    "custom",
    "epsilon_insensitive",
    "exponential",
    "gamma",
    "hinge",
    "huber",
    "logistic",
    "normal",
    "poisson",
    "quantile",
    "softmax",
    "squared_error",
    "tweedie",
]
