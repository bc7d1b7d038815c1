"""Metrics: pure functions `metric(predictions, y, weights=None)` that know which way is better.

They take predictions as a model gives them, such as probabilities, and classes as codes from 0. Of two classes, the
positive one is the second, code 1. A metric that is undefined on its rows, such as the AUC of one class, is NaN.
"""

from jaxens.metrics._classification import accuracy, auc, average_precision, brier, f1
from jaxens.metrics._concordance import concordance
from jaxens.metrics._custom import custom
from jaxens.metrics._metric import Metric
from jaxens.metrics._ndcg import ndcg
from jaxens.metrics._regression import mae, r2, rmse

__all__ = [
    "Metric",
    "accuracy",
    "auc",
    "average_precision",
    "brier",
    "concordance",
    "custom",
    "f1",
    "mae",
    "ndcg",
    "r2",
    "rmse",
]
