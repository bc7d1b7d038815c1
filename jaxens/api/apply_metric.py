"""Giving a metric a model's predictions, and the targets as the user gave them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxens.api.model import Model, postprocess
from jaxens.core.checks import ArrayLike, Validity
from jaxens.core.data import Data
from jaxens.core.loss import ClassificationLoss, is_multilabel
from jaxens.core.numerics.arrays import per_row
from jaxens.core.pytree import PyTree, is_addressable, is_traced
from jaxens.data.padding import first_rows, padded_length, with_copied_rows, with_zero_rows
from jaxens.data.rows import Rows, target_arrays
from jaxens.data.targets import row_origins
from jaxens.metrics._metric import Metric


def apply_metric(
    metric: Any, model: Model, X: ArrayLike, rows: Rows, predictions: Any, data: Data, valid: Validity
) -> Any:
    """A `Metric` or a plain function of the user's own rows, and NaN unless they and the model are valid."""
    predictions, targets, weights = _in_users_units(model, X, rows, predictions, data)
    if isinstance(metric, Metric):
        metric._check_loss(model.loss)
        groups = data.groups if data.groups is None or data.n_padding else first_rows(data.groups, rows.n_rows)
        result = _measure(metric, metric._from_model(model.loss, predictions), targets, weights, groups)
    else:
        result = metric(predictions, targets, weights)
    valid = model.valid & valid
    if not is_traced(valid) and valid:
        return result
    return jax.tree.map(lambda value: value * jnp.where(valid, 1, jnp.nan), result)


def _measure(metric: Metric, predictions: Any, targets: PyTree, weights: Any, groups: Any) -> Any:
    """Host rows are padded, so that nearby lengths share a program."""
    if isinstance(weights, np.ndarray) and metric._is_compiled:
        length = padded_length(len(weights))
        predictions, targets, groups = jax.tree.map(
            lambda leaf: with_copied_rows(np.asarray(leaf), length), (predictions, targets, groups)
        )
        weights = with_zero_rows(weights, length)
    return metric(predictions, targets, weights, groups=groups)


def _in_users_units(model: Model, X: ArrayLike, rows: Rows, predictions: Any, data: Data) -> tuple[Any, PyTree, Any]:
    """The predictions, the targets and the weights, without padding and shifts."""
    loss = model.loss
    targets, weights = loss._metric_targets(data.y), data.weights
    # On a mesh the rows stay where they are, with those that even out the shards.
    if not data.n_padding:
        predictions, targets, weights = first_rows((predictions, targets, weights), rows.n_rows)
    origins = row_origins(model._schema, loss, rows)
    if origins is not None:
        origins = with_copied_rows(origins, len(weights))
        if is_addressable(predictions):
            # Only the host can add a large offset without rounding the predictions away.
            X = None
    predictions = postprocess(model, X, predictions, origins=origins)
    on_host = isinstance(predictions, np.ndarray) and not is_traced(data)
    xp = np if on_host else jnp
    targets, weights = jax.tree.map(xp.asarray, (targets, weights))
    if model._schema.target_shift is not None:
        # `data.y` is shifted and rounded, so the metric gets the targets as they were given.
        unshifted = target_arrays("y", rows.raw.y, len(weights))
        has_weight = weights > 0
        filler = unshifted[has_weight.argmax()][None]
        targets = xp.where(per_row(has_weight, unshifted), unshifted, filler)
    elif isinstance(loss, ClassificationLoss) and loss.score_shape and not is_multilabel(loss):
        targets = targets.astype("int32")
    return predictions, targets, weights
