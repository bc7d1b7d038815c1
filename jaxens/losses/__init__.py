"""Loss functions. The loss defines the task: it determines what `y` holds and what a model predicts.

A loss compares a row's raw score with its target, and its inverse link turns the score into a prediction. The formulas
here give one row's loss, and a fit minimises the weighted mean over the `n` rows.
"""

from jaxens.core.likelihood import Likelihood
from jaxens.core.loss import Loss, Traits
from jaxens.losses._classification import exponential, hinge, logistic, softmax
from jaxens.losses._coupled import coupled, cox
from jaxens.losses._custom import custom, log_density
from jaxens.losses._location_scale import normal, student_t
from jaxens.losses._log_link import gamma, poisson, tweedie
from jaxens.losses._negative_binomial import negative_binomial
from jaxens.losses._ranking import lambdarank
from jaxens.losses._regression import absolute_error, epsilon_insensitive, huber, quantile, squared_error

__all__ = [
    "Likelihood",
    "Loss",
    "Traits",
    "absolute_error",
    "coupled",
    "cox",
    "custom",
    "epsilon_insensitive",
    "exponential",
    "gamma",
    "hinge",
    "huber",
    "lambdarank",
    "log_density",
    "logistic",
    "negative_binomial",
    "normal",
    "poisson",
    "quantile",
    "softmax",
    "squared_error",
    "student_t",
    "tweedie",
]
