"""Questions to a fitted model, beyond `predict`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.model import (
    Model,
    check_out_of_bag,
    checked_model,
    deliver,
    inputs_for,
    members_of,
    predict,
    predictions_of,
    scores_of,
    unwrap,
)
from jaxens.api.placement import find_layout, map_rows, needs_mapping, run_on
from jaxens.api.schema import target_arrays
from jaxens.core.arrays import per_row
from jaxens.core.columns import ArrayLike, Validity
from jaxens.core.data import Data
from jaxens.core.loss import ClassificationLoss, Loss
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, is_traced
from jaxens.ensembles.adaboost import Adaboost
from jaxens.ensembles.boosting import Boosting
from jaxens.ensembles.mixture import MixtureOfExperts
from jaxens.ensembles.replicate import Replicate

Metric = Callable[[Any, Any, Any], Any]


def predict_scores(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
    """Predictions on the loss's own scale, such as log odds, with `offset` added."""
    return map_rows(_scores, model, X, offset) if needs_mapping(X) else _scores(model, X, offset)


def _scores(model: Model, X: ArrayLike, offset: ArrayLike | None) -> Any:
    features, offset, valid = inputs_for(model, X, offset)
    return deliver(model, X, scores_of(model.learner, model.params, model.loss, features, offset), valid)


def predict_labels(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
    """The likeliest of `model.classes` for each row; a tie goes to the first.

    Where the prediction is NaN this raises, or under a trace gives a number below every class.
    """
    loss, classes = checked_model(model).loss, model.classes
    if not isinstance(loss, ClassificationLoss) or classes is None:
        raise TypeError(f"predict_labels needs a built-in classification loss, but the model's is {loss}")
    predictions = predict(model, X, offset=offset)
    codes, numeric = loss.decide(predictions), classes.dtype.kind in "biuf"
    if is_traced(codes):
        if not numeric:
            raise TypeError(f"labels such as {classes.tolist()[0]!r} cannot be traced: use predict and model.classes")
        failed = jnp.isnan(predictions).reshape(codes.shape[0], loss.n_scores).any(1)
        return jnp.where(failed, min(int(classes[0]), 0) - 1, jnp.asarray(classes, int)[codes])
    if np.isnan(np.asarray(predictions)).any():
        raise ValueError("the model predicts NaN, so it has no labels; if it was fitted under jit, see model.valid")
    labels = classes[np.asarray(codes)]
    return jnp.asarray(labels) if isinstance(X, jax.Array) and numeric else labels


def predict_members(model: Model, X: ArrayLike) -> Any:
    """Each member's predictions, shape (members, n, ...). For `boosting`, what each round adds to the scores."""
    features = inputs_for(model, X)[0]
    learner, params, features = model.learner.unwrap(model.params, features)
    if not hasattr(learner, "predict_members"):
        raise TypeError(f"predict_members needs an ensemble, but the model is of {model.learner}")
    return deliver(model, X, members_of(learner, params, features), shift=not isinstance(learner, Boosting))


def staged_predict(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
    """A booster's predictions after each round, shape (n_rounds, n, ...). They stop changing at the best round."""
    features, offset, valid = inputs_for(model, X, offset)
    learner, params, features = unwrap(model, features, Boosting | Adaboost, "staged_predict needs a boosted model")
    return deliver(model, X, _staged(learner, params, features, offset), valid)


def replay_weights(model: Model, X: ArrayLike, y: PyTree, weights: ArrayLike | None = None) -> Any:
    """From AdaBoost's training data, the row weights of each round, shape (n_rounds, n); NaN for rounds not run."""
    data, valid = checked_model(model)._schema.data(model.loss, X, y, weights, None)
    learner, params, features = unwrap(model, data.X, Adaboost, "replay_weights needs an AdaBoost model")
    return deliver(model, X, learner.replay_weights(params, data.replace(X=features)), valid, shift=False)


def predict_gate(model: Model, X: ArrayLike) -> Any:
    """Each expert's share of a mixture's prediction, shape (n, experts)."""
    features = inputs_for(model, X)[0]
    learner, params, features = unwrap(model, features, MixtureOfExperts, "predict_gate needs a mixture of experts")
    return deliver(model, X, learner.predict_gate(params, features), shift=False)


def oob_predict(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
    """For the training `X`, each row's prediction by the members that did not see it; NaN if all did."""
    features, offset, valid = inputs_for(model, X, offset)
    predictions, has_votes = _out_of_bag(*_unwrap_bagged(model, features), offset)
    _require_out_of_bag(has_votes)
    return deliver(model, X, predictions, valid)


def evaluate(
    model: Model,
    X: ArrayLike,
    y: PyTree,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    metric: Metric | None = None,
) -> Any:
    """The weighted mean of the model's loss, or `metric(predictions, y, weights)`.

    A metric gets weights of 1 if none are given, and class codes in place of labels.
    """
    return run_on(find_layout(X), partial(_evaluate, metric), model, X, y, weights, offset)


def _evaluate(metric: Metric | None, model: Model, X: ArrayLike, y: PyTree, weights: Any, offset: Any) -> Any:
    data, valid = checked_model(model)._schema.data(model.loss, X, y, weights, offset)
    if metric is not None:
        predictions = predictions_of(model.learner, model.params, model.loss, data.X, data.offset)
        return _apply_metric(metric, model, deliver(model, X, predictions), y, data, valid)
    scores = scores_of(model.learner, model.params, model.loss, data.X, data.offset)
    return deliver(model, X, _mean_loss(model.loss, scores, data), valid, shift=False)


def oob_evaluate(
    model: Model,
    X: ArrayLike,
    y: PyTree,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    metric: Metric | None = None,
) -> Any:
    """`evaluate` with `oob_predict`'s predictions. Rows that every member saw get weight 0."""
    data, valid = checked_model(model)._schema.data(model.loss, X, y, weights, offset)
    predictions, has_votes = _out_of_bag(*_unwrap_bagged(model, data.X), data.offset)
    data = data.replace(weights=data.weights * has_votes)
    _require_out_of_bag(data.weights)
    predictions = jnp.where(per_row(has_votes, predictions), predictions, predictions[has_votes.argmax()][None])
    if metric is not None:
        return _apply_metric(metric, model, deliver(model, X, predictions), y, data, valid)
    return deliver(model, X, _mean_loss(model.loss, model.loss.link(predictions), data), valid, shift=False)


def _apply_metric(metric: Metric, model: Model, predictions: Any, y: PyTree, data: Data, valid: Validity) -> Any:
    on_host = isinstance(predictions, np.ndarray) and not is_traced(data)
    xp = np if on_host else jnp
    targets, weights = jax.tree.map(xp.asarray, (data.y, data.weights))
    if model._schema.target_shift is not None:
        given = target_arrays("y", y, len(weights))
        targets = xp.where(per_row(weights > 0, given), given, given[(weights > 0).argmax()][None])
    elif isinstance(model.loss, ClassificationLoss) and model.loss.score_shape:
        targets = targets.astype("int32")
    result, valid = metric(predictions, targets, weights), model.valid & valid
    if not is_traced(valid) and valid:
        return result
    return jax.tree.map(lambda value: value * jnp.where(valid, 1, jnp.nan), result)


def _require_out_of_bag(weights: Array) -> None:
    if not is_traced(weights) and not np.asarray(weights).any():
        raise ValueError("no row is out of bag: the members must leave rows out, as in bagging or random_forest")


def _unwrap_bagged(model: Model, X: Array) -> tuple[Replicate, PyTree, Array]:
    check_out_of_bag(model)
    return unwrap(model, X, Replicate, "out-of-bag predictions need a bagged model")


@bounded_jit
def _mean_loss(loss: Loss, scores: Array, data: Data) -> Array:
    return loss.mean(scores, data.y, data.weights)


@bounded_jit
def _staged(learner: Boosting | Adaboost, params: PyTree, X: Array, offset: Array | None) -> Array:
    scores = learner.staged_scores(params, X)
    return params.loss.inverse_link(scores if offset is None else scores + offset[None])


@bounded_jit
def _out_of_bag(learner: Replicate, params: PyTree, X: Array, offset: Array | None) -> tuple[Array, Array]:
    predictions, has_votes = learner.predict_out_of_bag(params, X)
    return params.loss.with_offset(predictions, offset), has_votes
