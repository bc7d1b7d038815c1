"""From predicted probabilities to class codes, at a threshold of the user's."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import settings
from jaxens.core.loss import ClassificationLoss, is_multilabel
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import brief

UNDECIDED = -1


def checked_threshold(loss: ClassificationLoss, threshold: Any) -> Array | None:
    if threshold is None:
        return None
    if loss.n_labels != 2:
        raise ValueError(
            f"threshold is for two classes, but {brief(loss)} has {loss.n_labels}: compare a column of predict with it"
        )
    if is_multilabel(loss) and np.ndim(threshold) and np.shape(threshold) != loss.score_shape:
        raise ValueError(f"threshold must be one number, or one for each of the {loss.n_scores} labels")
    rule = "a probability, from 0 to 1" if loss.predicts_probabilities else "finite"
    return settings.number(
        "threshold", threshold, rule, lambda value: _is_in_range(loss, value), max_ndim=int(is_multilabel(loss))
    )


def _is_in_range(loss: ClassificationLoss, threshold: Any) -> Any:
    return (threshold >= 0) & (threshold <= 1) if loss.predicts_probabilities else abs(threshold) < np.inf


@bounded_jit
def class_codes(loss: ClassificationLoss, predictions: Any, threshold: Array | None) -> Array:
    """(rows,), or (rows, labels). They are `UNDECIDED` where a prediction is NaN, or a traced threshold is invalid."""
    has_column_per_class = bool(loss.score_shape) and not is_multilabel(loss)
    is_nan = jnp.isnan(predictions).any(1) if has_column_per_class else jnp.isnan(predictions)
    if threshold is None:
        return jnp.where(is_nan, UNDECIDED, loss.decide(predictions))
    positive = predictions[:, 1] if has_column_per_class else predictions
    is_above = positive > jnp.broadcast_to(threshold, positive.shape)
    return jnp.where(is_nan | ~_is_in_range(loss, threshold).all(), UNDECIDED, is_above.astype(jnp.int32))
