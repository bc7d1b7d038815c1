"""Predictions other than `predict`'s, and evaluation."""

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.apply_metric import apply_metric
from jaxens.api.model import (
    Model,
    anonymous,
    checked_model,
    data_and_rows_for,
    data_for,
    members_of,
    part_of,
    placeholder_row,
    postprocess,
    predict,
    predictions_of,
    predictor,
    query_for,
    require_out_of_bag,
    require_part,
    scores_of,
    with_first_rounds,
)
from jaxens.api.out_of_bag import check_training_features, check_training_rows
from jaxens.api.placement import find_layout, map_rows, needs_mapping, run_on
from jaxens.api.precision import in_model_precision
from jaxens.api.thresholds import UNDECIDED, checked_threshold, class_codes
from jaxens.core.checks import ArrayLike
from jaxens.core.data import Data
from jaxens.core.interfaces import Bagged, Ensemble, Gated, Reweighting, Staged
from jaxens.core.loss import ClassificationLoss, Loss, add_offset
from jaxens.core.numerics.arrays import per_row
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, brief, is_traced, snake_case_name
from jaxens.data.padding import first_rows, padded_length, with_copied_rows
from jaxens.metrics._names import metric_or_function
from jaxens.transforms.resample import Resample
from jaxens.transforms.target_encode import TargetEncode

Metric = Callable[[Any, Any, Any], Any]
_NEEDS_BAGGING = "out-of-bag predictions need a bagged model"


@in_model_precision
def predict_scores(
    model: Model, X: ArrayLike, *, offset: ArrayLike | None = None, n_rounds: int | Array | None = None
) -> Any:
    """Predict raw scores, which are on the loss's own scale, such as log odds.

    Args:
        model: A model that `fit` returned.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.
        offset: Added to the scores, and of their shape: `(n,)` or `(n, n_scores)`. The default is 0.
        n_rounds: For a booster or AdaBoost, predict with only the first so many rounds, as in `predict`.

    Returns:
        The scores plus the offset, of shape `(n,)`, or `(n, n_scores)` if the loss has several.

    Example:
        >>> X = np.zeros((4, 1))
        >>> model = je.fit(jax.random.key(0), je.constant(), X, [0, 1, 1, 1], loss=je.losses.logistic())
        >>> round(float(je.predict_scores(model, X)[0]), 3)  # log(3)
        1.099
    """
    model = with_first_rounds(model, n_rounds)
    if needs_mapping(X):
        return map_rows(_scores, anonymous(model), X, offset)
    return _scores(model, X, offset)


def _scores(model: Model, X: ArrayLike, offset: ArrayLike | None) -> Any:
    query = query_for(model, X, offset)
    scores = query.run(scores_of, predictor(model))
    return postprocess(model, X, scores, query.valid, origins=query.origins)


@in_model_precision
def predict_labels(
    model: Model,
    X: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    threshold: ArrayLike | None = None,
    n_rounds: int | Array | None = None,
) -> Any:
    """Predict the most probable of `model.classes` for each row. A tie goes to the first.

    Where the prediction is NaN this raises an error or, under a trace, gives a number below every class.

    Args:
        model: A model that was fitted under a built-in classification loss.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.
        offset: Added to the scores, and of their shape: `(n,)` or `(n, n_scores)`. The default is 0.
        threshold: For two classes, predict the positive one where its probability is above this, in place of 0.5. The
            positive class is the one that sorts last, `model.classes[1]`. With several labels a row, it may be one for
            each, of shape `(L,)`. Under `hinge` it is a margin, in place of 0.
        n_rounds: For a booster or AdaBoost, predict with only the first so many rounds, as in `predict`.

    Returns:
        Labels of shape `(n,)`, or `(n, L)` for several labels a row. They are a JAX array if JAX can hold them and `X`
        is a JAX array, or under a trace.

    Example:
        >>> X, y = np.arange(4.0)[:, None], ["no", "no", "yes", "yes"]
        >>> model = je.fit(jax.random.key(0), je.stump(), X, y, loss=je.losses.logistic())
        >>> je.predict_labels(model, [[3.0]]).tolist()
        ['yes']
        >>> model = je.fit(jax.random.key(0), je.constant(), X, ["no", "no", "no", "yes"], loss=je.losses.logistic())
        >>> je.predict_labels(model, [[3.0]], threshold=0.2).tolist()
        ['yes']
    """
    loss = checked_model(model).loss
    classes = model.classes
    if not isinstance(loss, ClassificationLoss) or classes is None:
        raise TypeError(f"predict_labels needs a built-in classification loss, but the model's is {brief(loss)}")
    threshold = checked_threshold(loss, threshold)
    predictions = predict(model, X, offset=offset, n_rounds=n_rounds)
    n_rows = predictions.shape[0]
    # Without x64, large ids would wrap or round on the device.
    are_numbers = classes.dtype.kind in "biuf" and _survive_on_device(classes)
    is_on_host = isinstance(predictions, np.ndarray)
    padded = with_copied_rows(predictions, padded_length(n_rows)) if is_on_host else predictions
    codes = first_rows(class_codes(loss, padded, threshold), n_rows)
    if is_traced(codes):
        if not are_numbers:
            raise TypeError(f"labels such as {classes.tolist()[0]!r} cannot be traced: use predict and model.classes")
        below_every_class = min(int(classes[0]), 0) - 1
        return jnp.where(codes == UNDECIDED, below_every_class, jnp.asarray(classes, int)[codes])
    if (np.asarray(codes) == UNDECIDED).any():
        raise ValueError("the model predicts NaN, so it has no labels; if it was fitted under jit, see model.valid")
    labels = classes[np.asarray(codes)]
    return jax.device_put(labels) if isinstance(X, jax.Array) and are_numbers else labels


@in_model_precision
def predict_members(model: Model, X: ArrayLike) -> Any:
    """Predict with each member of an ensemble separately.

    Args:
        model: A fitted ensemble.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.

    Returns:
        Each member's predictions, of shape `(members, n, ...)`. For `boosting`, what each round adds to the scores.

    Example:
        >>> X, y = np.arange(4.0)[:, None], np.array([0.0, 0.0, 2.0, 2.0])
        >>> model = je.fit(jax.random.key(0), je.averaging([je.constant(), je.stump()]), X, y)
        >>> je.predict_members(model, [[0.0], [3.0]]).tolist()
        [[1.0, 1.0], [0.0, 2.0]]
    """
    members = query_for(model, X).run(members_of, predictor(model), row_axis=1)
    ensemble = require_part(model, placeholder_row(model), Ensemble, "predict_members needs an ensemble").learner
    return postprocess(model, X, members, shift=not ensemble.members_are_steps)


@in_model_precision
def staged_predict(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
    """Predict with a booster as it stood after each round.

    Args:
        model: A boosted model.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.
        offset: Added to the scores, and of their shape: `(n,)` or `(n, n_scores)`. The default is 0.

    Returns:
        Predictions of shape `(n_rounds, n, ...)`. They stop changing at the best round.

    Example:
        >>> X, y = np.arange(4.0)[:, None], np.array([0.0, 0.0, 2.0, 2.0])
        >>> model = je.fit(jax.random.key(0), je.boosting(je.stump(), n_rounds=3, learning_rate=0.5), X, y)
        >>> je.staged_predict(model, [[3.0]]).tolist()
        [[1.5], [1.75], [1.875]]
    """
    query = query_for(model, X, offset)
    predictions = query.run(_staged_predictions, predictor(model), row_axis=1)
    return postprocess(model, X, predictions, query.valid, origins=query.origins, row_axis=1)


@in_model_precision
def replay_weights(model: Model, X: ArrayLike, y: PyTree, weights: ArrayLike | None = None) -> Any:
    """Recompute the sample weights that AdaBoost used in each round, from its training data.

    Args:
        model: A fitted `adaboost`, with no `bootstrap`, `subsample` or `target_encode` around it. Their random draws
            are not kept.
        X: The training features, with the same rows in the same order as in `fit`.
        y: The training targets, of shape `(n,)`.
        weights: The sample weights that `fit` was given, of shape `(n,)`.

    Returns:
        Weights of shape `(n_rounds, n)`, with NaN for rounds not run.
    """
    data, valid, n_rows = data_for(model, X, y, weights, None)
    round_weights = first_rows(_round_weights(predictor(model), data), n_rows, axis=1)
    return postprocess(model, X, round_weights, valid, shift=False)


@in_model_precision
def predict_gate(model: Model, X: ArrayLike) -> Any:
    """Predict the gate of a mixture of experts: each expert's share of a row's prediction.

    Args:
        model: A fitted `mixture_of_experts`.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.

    Returns:
        Shares of shape `(n, experts)`. Each row adds up to 1.
    """
    shares = query_for(model, X).run(_gate, predictor(model))
    return postprocess(model, X, shares, shift=False)


@in_model_precision
def oob_predict(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
    """Predict each training row out of bag: with only the members whose samples left it out.

    Args:
        model: A bagged model, such as a `random_forest`. It is an error if no row is out of bag.
        X: The training features, with the same rows in the same order as in `fit`.
        offset: The offset of these rows, which is added to the scores. It has their shape, and the default is 0.

    Returns:
        Predictions of shape `(n, ...)`, as from `predict`, with NaN for a row that every member saw.

    Example:
        >>> X, y = np.arange(20.0)[:, None], np.repeat([0.0, 2.0], 10)
        >>> model = je.fit(jax.random.key(0), je.bagging(je.stump(), n_members=20), X, y)
        >>> je.oob_predict(model, X)[[0, -1]].round(3).tolist()
        [0.0, 2.0]
    """
    query = query_for(model, X, offset)
    model_and_bags = _with_bags(model, query.n_rows, len(query.features))
    valid = query.valid & check_training_features(model, query.features)
    predictions, is_out_of_bag = query.run(_out_of_bag, model_and_bags)
    _require_some_out_of_bag(is_out_of_bag)
    return postprocess(model, X, predictions, valid, origins=query.origins)


@in_model_precision
def evaluate(
    model: Model,
    X: ArrayLike,
    y: PyTree,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    metric: Metric | str | None = None,
) -> Any:
    """Compute a model's mean loss, or another metric, on some rows.

    The mean loss is `sum(weights * loss(scores + offset, y)) / sum(weights)`. A loss that couples rows, such as `cox`,
    defines its own mean.

    Args:
        model: A model that `fit` returned.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.
        y: Targets for the `n` rows, in the same form as in `fit`.
        weights: Sample weights, of shape `(n,)`, which count as rows. The default is 1 for each row.
        offset: Added to the scores, and of their shape: `(n,)` or `(n, n_scores)`. The default is 0.
        groups: Each row's query, of shape `(n,)`, for `ndcg` and `lambdarank`.
        metric: One of `metrics` or its name, such as `"auc"` or `"ndcg@5"`, to use in place of the loss. Or a function
            `(predictions, y, weights)`, which gets weights of 1 if none are given, and class codes in place of labels.

    Returns:
        The mean loss as a scalar, or whatever `metric` returns.

    Example:
        >>> X, y = np.arange(4.0)[:, None], np.array([0.0, 0.0, 2.0, 2.0])
        >>> model = je.fit(jax.random.key(0), je.constant(), X, y)
        >>> float(je.evaluate(model, X, y + 2))
        5.0
        >>> float(je.evaluate(model, X, y + 2, metric="mae"))
        2.0
        >>> float(je.evaluate(model, X, y + 2, metric=lambda predictions, y, weights: abs(predictions - y).max()))
        3.0
    """
    return run_on(find_layout(X), partial(_evaluate, metric_or_function(metric)), model, X, y, weights, offset, groups)


def _evaluate(
    metric: Metric | None, model: Model, X: ArrayLike, y: PyTree, weights: Any, offset: Any, groups: Any
) -> Any:
    data, valid, rows = data_and_rows_for(model, X, y, weights, offset, groups)
    if metric is not None:
        predictions = predictions_of(predictor(model), data.X, data.offset)
        return apply_metric(metric, model, X, rows, predictions, data, valid)
    scores = scores_of(predictor(model), data.X, data.offset)
    return postprocess(model, X, _mean_loss(model.loss, scores, data), valid, shift=False)


@in_model_precision
def oob_evaluate(
    model: Model,
    X: ArrayLike,
    y: PyTree,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    metric: Metric | str | None = None,
) -> Any:
    """Estimate the test loss of a bagged model from its training rows: `evaluate` with `oob_predict`'s predictions.

    Rows that every member saw get weight 0.

    Args:
        model: A bagged model, such as a `random_forest`. It is an error if no row is out of bag.
        X: The training features, with the same rows in the same order as in `fit`.
        y: The training targets.
        weights: Sample weights, of shape `(n,)`, which count as rows. The default is 1 for each row.
        offset: The offset of these rows, which is added to the scores. It has their shape, and the default is 0.
        groups: Each row's query, of shape `(n,)`, for `ndcg` and `lambdarank`.
        metric: One of `metrics` or its name, such as `"auc"` or `"ndcg@5"`, to use in place of the loss. Or a function
            `(predictions, y, weights)`, which gets weights of 1 if none are given, and class codes in place of labels.

    Returns:
        The mean out-of-bag loss as a scalar, or whatever `metric` returns.
    """
    metric = metric_or_function(metric)
    data, valid, rows = data_and_rows_for(model, X, y, weights, offset, groups)
    model_and_bags = _with_bags(model, rows.n_rows, len(data.X))
    valid &= check_training_rows(model, data)
    predictions, is_out_of_bag = _out_of_bag(model_and_bags, data.X, data.offset)
    predictions, out_of_bag_weights = _drop_always_in_bag(predictions, is_out_of_bag, data.weights)
    data = data.replace(weights=out_of_bag_weights)
    _require_some_out_of_bag(data.weights)
    if metric is not None:
        return apply_metric(metric, model, X, rows, predictions, data, valid)
    return postprocess(model, X, _mean_out_of_bag_loss(model.loss, predictions, data), valid, shift=False)


def _survive_on_device(numbers: np.ndarray) -> bool:
    return np.array_equal(numbers.astype(jax.dtypes.canonicalize_dtype(numbers.dtype)), numbers)


def _require_some_out_of_bag(weights: Array) -> None:
    if not is_traced(weights) and not np.asarray(weights).any():
        raise ValueError(
            "no row is out of bag: the members must leave rows out, as in bagging or random_forest, before "
            "anything reads the targets"
        )


def _with_bags(model: Model, n_rows: int, length: int) -> tuple[Model, Array]:
    """The `predictor`, and the rows that its members saw, which include any padding up to `length`."""
    part = require_out_of_bag(model, placeholder_row(model), _NEEDS_BAGGING)
    return predictor(model), part.learner.bags(part.params, n_rows, length)


@bounded_jit
def _mean_loss(loss: Loss, scores: Array, data: Data) -> Array:
    return loss.mean(scores, data.y, data.weights)


@bounded_jit
def _mean_out_of_bag_loss(loss: Loss, predictions: Array, data: Data) -> Array:
    return loss.mean(loss.link(predictions), data.y, data.weights)


@bounded_jit
def _staged_predictions(model: Model, X: Array, offset: Array | None) -> Array:
    part = require_part(model, X, Staged, "staged_predict needs a boosted model")
    scores = part.learner.staged_scores(part.params, part.X)
    return model.loss.inverse_link(scores if offset is None else scores + offset[None])


@bounded_jit
def _round_weights(model: Model, data: Data) -> Array:
    part = require_part(model, data.X, Reweighting, "replay_weights needs an AdaBoost model")
    if part.rows_changed_by is not None:
        name = snake_case_name(part.rows_changed_by)
        raise TypeError(f"replay_weights cannot know the rows that AdaBoost got, since {name} has its own fit")
    for outer in takewhile(lambda each: each.learner is not part.learner, part_of(model, data.X).walk()):
        encodes_in_folds = isinstance(outer.learner, TargetEncode) and outer.params.encoding is not None
        if encodes_in_folds or isinstance(outer.learner, Resample):
            name = snake_case_name(outer.learner)
            raise TypeError(
                f"fit adaboost({name}(...)) to use replay_weights: a model does not keep what {name} drew for AdaBoost"
            )
    return part.learner.replay_weights(part.params, data.replace(X=part.X))


@bounded_jit
def _gate(model: Model, X: Array, offset: None) -> Array:
    part = require_part(model, X, Gated, "predict_gate needs a mixture of experts")
    return part.learner.predict_gate(part.params, part.X)


@bounded_jit
def _out_of_bag(model_and_bags: tuple[Model, Array], X: Array, offset: Array | None) -> tuple[Array, Array]:
    model, bags = model_and_bags
    part = require_part(model, X, Bagged, _NEEDS_BAGGING)
    predictions, is_out_of_bag = part.learner.predict_out_of_bag(part.params, bags, part.X)
    return add_offset(model.loss, predictions, offset), is_out_of_bag


@bounded_jit
def _drop_always_in_bag(predictions: Array, is_out_of_bag: Array, weights: Array) -> tuple[Array, Array]:
    """Give weight 0 to rows with no out-of-bag prediction, and replace their NaN, since 0 times NaN is NaN."""
    filler = predictions[is_out_of_bag.argmax()][None]
    return jnp.where(per_row(is_out_of_bag, predictions), predictions, filler), weights * is_out_of_bag
