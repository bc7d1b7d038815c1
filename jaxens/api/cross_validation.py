"""Predictions on rows that a fit did not see."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.api.fit import fit
from jaxens.api.model import Model, checked_model, placeholder_row, postprocess, predictor, query_for, require_part
from jaxens.api.placement import find_layout, run_on
from jaxens.api.precision import in_model_precision
from jaxens.core import checks
from jaxens.core.checks import ArrayLike
from jaxens.core.data import Data
from jaxens.core.interfaces import CrossValidated
from jaxens.core.keys import checked_key
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss, add_offset
from jaxens.core.messages import warn
from jaxens.core.numerics.arrays import pad_rows, per_row
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, is_addressable, is_traced, snake_case_name
from jaxens.core.settings import flag
from jaxens.data.assemble import training_data
from jaxens.data.rows import RawRows, read_rows
from jaxens.data.shift import join_digits
from jaxens.ensembles.stacking.cross_fit import cross_fit
from jaxens.ensembles.stacking.folded import Folded, FoldsLike
from jaxens.sampling._folds import FoldIds


@in_model_precision
def out_of_fold(model: Model) -> Any:
    """Get the held-out predictions that a model was built from.

    Args:
        model: A fitted `stacking`, `selection`, `bayesian_averaging`, `calibrate` or `cross_fit`.

    Returns:
        Predictions for the training rows, with any offset, and NaN on rows that no fold tested. The shape is `(n, ...)`
        for `cross_fit`, and `(n, members, ...)` for the others. If the model used validation rows in place of folds,
        these are those rows.
    """
    return _held_out(checked_model(model), None)


def cross_val_predict(
    key: Array,
    learner: Learner,
    X: ArrayLike,
    y: PyTree,
    *,
    folds: FoldsLike = 5,
    loss: Loss | Callable[[Array, Any], Array] | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    include_zero_weight: bool = False,
    progress: bool = False,
) -> Any:
    """Predict each row by cross-validation: with a fit to the other folds.

    Args:
        key: One random key, for the folds and the fits.
        learner: What to fit to each fold's training rows.
        X: A data frame, or an array of shape `(n, columns)`, as in `fit`.
        y: Targets for the `n` rows, as in `fit`.
        folds: A number of folds, an array with each row's fold, or a scheme from `sampling`, as in `stacking`.
        loss: One of `losses`, or a function of one row's `(score, y)`. For a float `y` the default is squared error.
        weights: Sample weights, of shape `(n,)`, which count as rows.
        offset: Added to the scores, in the fits and in the predictions. It has their shape.
        groups: A label for each row, of shape `(n,)`. The folds keep a group's rows together.
        include_zero_weight: Predict the rows of weight 0 too, such as the controls for a model of the treated. Each
            joins the fold of its id in `folds`, or else that of its group, or else that of the next row with weight.
        progress: Show a progress bar, unless the fit is traced.

    Returns:
        Predictions of shape `(n, ...)`, with NaN for a row in no test fold and, by default, for one of weight 0. Class
        columns follow the sorted labels.

    Example:
        >>> X, y = np.zeros((4, 1)), np.array([0.0, 0.0, 2.0, 2.0])
        >>> je.cross_val_predict(jax.random.key(0), je.constant(), X, y, folds=np.array([0, 0, 1, 1])).tolist()
        [2.0, 2.0, 0.0, 0.0]
    """
    in_folds = cross_fit(learner, folds=folds)
    include_zero_weight = flag("include_zero_weight", include_zero_weight)
    model = fit(key, in_folds, X, y, loss=loss, weights=weights, offset=offset, groups=groups, progress=progress)
    if include_zero_weight and weights is not None:
        raw = RawRows(X, y, weights, offset, groups)
        return run_on(find_layout(X), _predict_every_row, checked_key(key), model, raw)
    return _held_out(model, X)


def _predict_every_row(key: Array, model: Model, raw: RawRows) -> Any:
    """A fit overwrites the rows of weight 0, so its own out-of-fold predictions cannot serve."""
    rows = read_rows(model._schema.table, raw)
    data, _ = training_data(model.learner, model._schema, model.loss, rows, None, pad=False)
    group_codes = checks.codes("groups", rows.groups, rows.n_rows, np.ones(rows.n_rows, bool))
    row_folds = _fold_of_each_row(jax.random.clone(key), predictor(model), data, group_codes)
    query = query_for(model, raw.X, raw.offset)
    predictions = query.run(_predict_in_folds, (predictor(model), row_folds))
    return postprocess(model, raw.X, predictions, query.valid, origins=query.origins)


@bounded_jit
def _fold_of_each_row(key: Array, model: Any, data: Data, group_codes: Array | None) -> Array:
    """The fold that tests each row, or would if the row had weight. -1 if there is none."""
    folded, row = model.learner, jnp.arange(len(data.X))
    if isinstance(folded.scheme, FoldIds):
        return jnp.asarray(folded.scheme.ids, jnp.int32).ravel()
    is_tested = folded.init(key, None, data, model.loss).folds.test > 0
    folds = jnp.where(is_tested.any(0), is_tested.argmax(0), -1)

    # In forward folds, the next row's model has seen only earlier rows.
    has_weight = data.weights > 0
    last_with_weight = jnp.where(has_weight, row, 0).max()
    source = lax.cummin(jnp.where(has_weight, row, last_with_weight), reverse=True)
    if group_codes is not None:
        in_group = jnp.full_like(row, -1).at[group_codes].max(jnp.where(has_weight, row, -1))[group_codes]
        earliest = jnp.full_like(row, len(row)).at[group_codes].min(source)[group_codes]
        source = jnp.where(in_group >= 0, in_group, earliest)
    return folds[source]


@bounded_jit
def _predict_in_folds(model_and_row_folds: tuple[Any, Array], X: Array, offset: Array | None) -> Array:
    model, row_folds = model_and_row_folds
    row_folds = pad_rows(row_folds, len(X))
    predictions = model.learner.predict_members(model.params, X)[row_folds, jnp.arange(len(X))]
    has_model = (row_folds >= 0) & (model.params.fold_weights[row_folds] > 0)
    return jnp.where(per_row(has_model, predictions), add_offset(model.loss, predictions, offset), jnp.nan)


def _held_out(model: Model, X: ArrayLike | None) -> Any:
    part = require_part(
        model, placeholder_row(model), CrossValidated, "out_of_fold needs a model that was fitted in folds"
    )
    if part.leaked_by is not None:
        name = snake_case_name(part.leaked_by)
        warn(
            f"put {name} around each member instead: it may have learned from every row's target, so these predictions "
            "are not wholly out of fold"
        )
    predictions = part.learner.out_of_fold(part.params)
    if is_addressable((predictions, model.valid)) and model.valid and np.isnan(np.asarray(predictions)).all():
        raise ValueError("the model has no out-of-fold predictions, as is so after refit: use cross_val_predict")
    return postprocess(model, X, predictions, origins=_held_out_origins(model, part.learner))


def _held_out_origins(model: Model, folded: Folded) -> Any:
    """The origins of the rows that were held out, if the fit took a large offset out of their targets."""
    origins = model._schema.held_out_origins
    if origins is None:
        return None
    prefers_validation_rows = folded.scheme is None and folded.folds is None
    digits = origins[-1] if prefers_validation_rows else origins[0]
    if digits is None:
        return None
    return digits.sum(0) if is_traced(digits) else join_digits(digits)
