"""A fitted model, `predict`, and the steps that every query shares: reading the rows, and postprocessing."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.padded_fit import ignores_padding
from jaxens.api.placement import map_rows, needs_mapping
from jaxens.api.precision import KeepsDigits, in_model_precision
from jaxens.core import settings
from jaxens.core.checks import ArrayLike, Validity
from jaxens.core.data import Data
from jaxens.core.interfaces import Bagged, Ensemble, Staged
from jaxens.core.learner import Learner, has_layer, predict_by_row, scores_by_row
from jaxens.core.loss import Loss
from jaxens.core.messages import warn
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Struct, brief, count_bytes, describe, is_built_in, is_traced, snake_case_name
from jaxens.core.row_records import without_training_rows
from jaxens.core.walk import Part
from jaxens.data.aliases import aliased_learner, has_only_built_in_layers
from jaxens.data.assemble import assemble_data
from jaxens.data.exact_targets import restore_ties
from jaxens.data.features import check_row_shape, encode_features, read_features
from jaxens.data.offsets import add_row_origins, with_row_origins
from jaxens.data.padding import first_rows, with_copied_rows
from jaxens.data.rows import RawRows, Rows, check_range, read_rows
from jaxens.data.schema import Schema
from jaxens.data.seen import SeenRows
from jaxens.data.shift import Shift
from jaxens.data.targets import checked_offset, in_working_precision, predicts_order_statistics
from jaxens.losses._ranking import Lambdarank


class Model(Struct, KeepsDigits):
    """What `fit` returns: a pytree of arrays. Calling it is `predict`.

    Attributes:
        learner: The learner that was fitted.
        loss: The loss that it was fitted under.
        params: What it learned, with diagnostics such as a booster's `train_loss`.
        valid: False if the fit was traced and met values that would otherwise have raised. Predictions are then NaN.
    """

    learner: Learner
    loss: Loss
    params: PyTree
    valid: Array
    _schema: Schema
    _seen_rows: SeenRows | None = None

    @property
    def classes(self) -> np.ndarray | None:
        """The sorted class labels, in the order of the probability columns; None unless the loss classifies."""
        return None if self._schema.classes is None else self._schema.classes.array

    @property
    def feature_names(self) -> tuple[Any, ...] | None:
        """The columns of the training frame; None if `X` was an array."""
        return self._schema.table.names

    @property
    def levels(self) -> dict[Any, tuple[Any, ...]]:
        """For each categorical column, its levels in the order of their codes."""
        table = self._schema.table
        return {name: levels for name, levels in zip(table.labels, table.levels, strict=True) if levels is not None}

    def __call__(self, X: ArrayLike, *, offset: ArrayLike | None = None, n_rounds: int | Array | None = None) -> Any:
        return predict(self, X, offset=offset, n_rounds=n_rounds)

    def _predict_from_codes(self, X: Array) -> Any:
        """For `frozen`: a fit has already turned categories into codes."""
        schema = self._schema
        return predict(self.replace(_schema=schema.replace(table=schema.table.of_codes)), X)

    @cached_property
    def _predictor(self) -> "Model":
        learner = self.learner
        params = self.params
        if has_only_built_in_layers(learner):
            learner = aliased_learner(learner, self._schema.table.aliases)
            params = without_training_rows(params)
        return Model(learner, self.loss, params, valid=None, _schema=None)  # type: ignore[arg-type]

    @cached_property
    def _anonymous(self) -> "Model":
        return self._predictor.replace(valid=self.valid, _schema=self._schema.anonymous)

    def __repr__(self) -> str:
        lines = [f"learner={self.learner}", f"loss={self.loss}"]
        if self.classes is not None:
            lines.append(f"classes={self.classes.tolist()}")
        if hasattr(self._schema.feature_shift.high, "shape"):
            lines.append(f"features={describe(self._schema.feature_shift.high.shape[-1])}")
        lines.append(f"params=<{count_bytes(self.params) / 1000:,.1f} kB>")
        return "Model(\n" + "".join(f"    {line},\n" for line in lines) + ")"


@in_model_precision
def predict(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None, n_rounds: int | Array | None = None) -> Any:
    """Predict means, probabilities or quantiles, as the loss decides.

    With an offset, the prediction is `inverse_link(score(X) + offset)`.

    Args:
        model: A model that `fit` returned.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.
        offset: Added to the scores, and of their shape: `(n,)` or `(n, n_scores)`. The default is 0.
        n_rounds: For a booster or AdaBoost, predict with only the first so many rounds, from 0 to the learner's
            `n_rounds`. Those after the best round of early stopping add nothing. It may be traced.

    Returns:
        Predictions of shape `(n,)`, or `(n, k)` for `k` classes under `softmax`, outputs, quantiles or parameters of a
        distribution. Under `logistic` they are the probability of the positive class, `model.classes[1]`. Host input
        gives a NumPy array, and JAX input a JAX array.

    Example:
        >>> X, y = np.arange(4.0)[:, None], np.array([0.0, 0.0, 2.0, 2.0])
        >>> model = je.fit(jax.random.key(0), je.stump(), X, y)
        >>> je.predict(model, [[0.0], [3.0]]).tolist()
        [0.0, 2.0]
    """
    model = with_first_rounds(model, n_rounds)
    if needs_mapping(X):
        return map_rows(_predict, anonymous(model), X, offset)
    if isinstance(X, jax.Array) and offset is None:
        # The host has no value to check, and one dispatch in place of five is most of a small prediction's time.
        return _predict_on_device(anonymous(model), X)
    return _predict(model, X, offset)


def _predict(model: Model, X: ArrayLike, offset: ArrayLike | None = None) -> Any:
    query = query_for(model, X, offset)
    predictions = query.run(predictions_of, predictor(model))
    return postprocess(model, X, predictions, query.valid, origins=query.origins)


_predict_on_device = bounded_jit(_predict)


def encode(model: Model, X: ArrayLike) -> np.ndarray:
    """Convert a data frame to an array that gives the same predictions, for use under `jit`.

    Columns are in the training order. Text becomes its index in `model.levels`, or NaN if it has none there, and a date
    becomes the seconds since the median of the training dates.

    Args:
        model: A model that `fit` returned. It must not be traced.
        X: A data frame with the training columns, in any order.

    Returns:
        A NumPy array of floats of shape `(n, columns)`, in the working precision, or float64 for a model that was
        fitted under x64. If that would round a shifted or categorical column, the array keeps its own precision, and
        there is a warning.

    Example:
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"size": [1.0, 2.0], "colour": ["red", "blue"]})
        >>> model = je.fit(jax.random.key(0), je.constant(), frame, np.zeros(2))
        >>> je.encode(model, frame).tolist()
        [[1.0, 1.0], [2.0, 0.0]]
    """
    array = host_features(model, X)
    schema = model._schema
    rounded = array.astype(np.float64 if schema.x64 else jnp.result_type(float), order="C")
    needs_all_digits = schema.feature_shift.origin != 0
    needs_all_digits[schema.table.categorical] = True
    loses_digits = (np.isfinite(array) & (rounded != array)).any(0)
    if damaged_columns := np.flatnonzero(needs_all_digits & loses_digits).tolist():
        names = [schema.table.labels[position] for position in damaged_columns]
        warn(f"jit will round the columns {names}: make them dates or text, or centre them")
        return array
    return rounded


def host_features(model: Model, X: ArrayLike) -> np.ndarray:
    """`X` as NumPy numbers in their own precision."""
    if is_traced((checked_model(model), X)):
        raise TypeError("this runs on the host, so neither the model nor X can be traced")
    numbers = read_features(model._schema, X)
    check_range("X", numbers)
    array = np.asarray(numbers)
    check_row_shape(model._schema, "X", array)
    return array


class Query(NamedTuple):
    """Rows to predict for, ready for a compiled program.

    Attributes:
        features: As learners see them. Any rows after the first `n_rows` are padding.
        offset: Padded in the same way, or None.
        valid: Whether a traced offset is valid.
        n_rows: The number of rows that the user gave.
        origins: For `postprocess`: each row's origin, if the host kept back part of the offset.
    """

    features: Any
    offset: Any
    valid: Validity
    n_rows: int
    origins: np.ndarray | None = None

    def run(self, predict_fn: Callable[..., PyTree], fitted: PyTree, *, row_axis: int = 0) -> Any:
        """`predict_fn(fitted, features, offset)`, with the padding cut from the `row_axis` of each result."""
        return first_rows(predict_fn(fitted, self.features, self.offset), self.n_rows, row_axis)


def query_for(model: Model, X: ArrayLike, offset: ArrayLike | None = None) -> Query:
    """Check and convert rows that have no targets. Host rows are padded, so that nearby lengths share a program."""
    schema = checked_model(model)._schema
    schema.check_precision()
    numbers = read_features(schema, X)
    n_rows = numbers.shape[0]
    features = encode_features(schema, "X", numbers, pad=not is_traced((model.params, offset)))
    features = schema.as_when_fitted(features)
    offset, valid = checked_offset("offset", offset, n_rows, model.loss, has_weight=np.ones(n_rows, bool))
    if offset is None:
        return Query(features, None, valid, n_rows)
    offset, origins = with_row_origins(model.loss, offset, schema.target_shift)
    offset = in_working_precision(offset)
    if len(features) > n_rows:
        offset = with_copied_rows(offset, len(features))
    return Query(features, offset, valid, n_rows, origins)


def data_for(
    model: Model, X: ArrayLike, y: PyTree, weights: Any, offset: Any, *, may_pad: bool = True
) -> tuple[Data, Validity, int]:
    """Checked rows, whether their traced values are valid, and how many come before any padding."""
    if isinstance(checked_model(model).loss, Lambdarank):
        raise TypeError(f"this judges rows one by one, but scores under {model.loss} only order the rows of a query")
    data, valid, rows = data_and_rows_for(model, X, y, weights, offset, may_pad=may_pad)
    return data, valid, rows.n_rows


def data_and_rows_for(
    model: Model, X: ArrayLike, y: PyTree, weights: Any, offset: Any, groups: Any = None, *, may_pad: bool = True
) -> tuple[Data, Validity, Rows]:
    """`data_for`, with the rows as they were given in place of their number."""
    schema = checked_model(model)._schema
    pad = may_pad and ignores_padding(model.loss) and not is_traced(model.params)
    rows = read_rows(schema.table, schema.with_labels_in_order(RawRows(X, y, weights, offset, groups)))
    data, valid = assemble_data(schema, model.loss, rows, pad=pad)
    return data, valid, rows


def predictor(model: Model) -> Model:
    """What a compiled program needs to predict from features. Names and the number of training rows would recompile."""
    return model._predictor


def anonymous(model: Model) -> Model:
    """`predictor`, for a program that also encodes `X` and postprocesses the result."""
    return checked_model(model)._anonymous


def placeholder_row(model: Model) -> Array:
    """One row of zeros, for a walk that predicts nothing. A user's transform may fail on no rows at all."""
    rows: Array = jax.device_put(np.zeros((1, *model._schema.feature_shift.high.shape)))
    return rows


def checked_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"model must be what fit returned, got {type(model).__name__}")
    return model


def part_of(model: Model, X: Array) -> Part:
    """The start of a walk into the model."""
    return Part(model.learner, model.params, X)


def require_part(model: Model, X: Array, interface: type, message: str) -> Part:
    """The learner that declares one of `core.interfaces`, with its parameters and features. Or raise `message`."""
    part = part_of(model, X).find(interface)
    if part is not None:
        return part
    last = part_of(model, X).innermost().learner
    hint = ""
    if not is_built_in(type(last)) and has_layer(last, interface):
        hint = f". The learner inside {snake_case_name(last)} cannot answer for it, since it has its own predict."
    raise TypeError(f"{message}, but the model is of {brief(model.learner)}{hint}")


def with_first_rounds(model: Model, n_rounds: Any) -> Model:
    """A model of the same shapes, and so with the same compiled programs, whose later rounds add nothing."""
    if n_rounds is None:
        return model
    part = require_part(model, placeholder_row(checked_model(model)), Staged, "n_rounds needs a boosted model")
    valid = model.valid
    if not is_traced(n_rounds):
        n_rounds = settings.count("n_rounds", n_rounds, least=0, most=part.learner.n_rounds)
    elif n_rounds.ndim or n_rounds.dtype.kind not in "iu":
        raise TypeError(f"n_rounds must be an int, got {describe(n_rounds)}")
    else:
        n_rounds = n_rounds.astype(int)
        valid = valid & (n_rounds >= 0) & (n_rounds <= part.learner.n_rounds)
    shortened = part.learner.first_rounds(part.params, jnp.asarray(n_rounds, jnp.int32))

    def is_booster(node: PyTree) -> bool:
        return node is part.params

    params = jax.tree.map(lambda node: shortened if is_booster(node) else node, model.params, is_leaf=is_booster)
    return model.replace(params=params, valid=valid)


def require_out_of_bag(model: Model, X: Array, message: str) -> Part:
    """The bagged learner, if the rows that its members left out are really unseen."""
    leaked_by = part_of(model, X).innermost().leaked_by
    if leaked_by is not None:
        name = snake_case_name(leaked_by)
        raise ValueError(
            f"fit bagging({name}(...)): outside the bagging, {name} may have learned from each row's own target, so no "
            "row is out of bag"
        )
    return require_part(model, X, Bagged, message)


def postprocess(
    model: Model,
    X: ArrayLike,
    values: Array,
    valid: Validity = True,
    *,
    shift: bool = True,
    origins: np.ndarray | None = None,
    row_axis: int = 0,
) -> Any:
    """Values as users get them: NaN unless valid, and on the host if `X` was.

    With `shift`, the values are predictions or scores, to which the shift of the targets is added back. The `origins`
    of the rows on `row_axis` take its place, if there are any.
    """
    if origins is not None:
        return add_row_origins(model.loss, postprocess(model, X, values, valid, shift=False), origins, row_axis)
    target_shift = model._schema.target_shift if shift else None
    if isinstance(X, jax.Array) or is_traced((values, model.valid, valid, target_shift)):
        return _postprocess_on_device(model.loss, values, target_shift, model.valid, valid)
    one_or_nan = 1 if model.valid and valid else np.nan
    on_host = np.asarray(values) * one_or_nan
    if target_shift is None:
        return on_host
    origin, exact_targets = target_shift.origin, model._schema.exact_targets
    predictions: Any = model.loss.translate(on_host, origin) if origin.any() else on_host
    if exact_targets is not None and predicts_order_statistics(model.loss):
        return restore_ties(exact_targets, on_host, predictions)
    return predictions


@bounded_jit
def _postprocess_on_device(
    loss: Loss, values: Array, target_shift: Shift | None, model_valid: Array, valid: Validity
) -> Array:
    if target_shift is not None:
        values = loss.translate(values.astype(float), target_shift.low)
        values = loss.translate(values, target_shift.high)
    # A product, so that gradients are NaN too.
    return values * jnp.where(model_valid & valid, 1, jnp.nan)


@bounded_jit
def scores_of(model: Model, X: Array, offset: Array | None) -> Array:
    if len(X) == 0:
        return jnp.zeros((0, *model.loss.score_shape))
    scores = scores_by_row(model.learner, model.params, X, model.loss)
    return scores if offset is None else scores + offset


@bounded_jit
def predictions_of(model: Model, X: Array, offset: Array | None) -> Array:
    if offset is None and len(X) > 0:
        return predict_by_row(model.learner, model.params, X)
    return model.loss.inverse_link(scores_of(model, X, offset))


@bounded_jit
def members_of(model: Model, X: Array, offset: None = None) -> Array:
    part = require_part(model, X, Ensemble, "predict_members needs an ensemble")
    predictions: Array = part.learner.predict_members(part.params, part.X)
    return predictions
