"""`refit`: a model's parameters, fitted again in the shapes that they have."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.driver import run_refit
from jaxens.api.fit import without_names
from jaxens.api.ignored_columns import warn_if_columns_stay_ignored
from jaxens.api.model import Model, checked_model
from jaxens.api.padded_fit import may_pad
from jaxens.api.placement import find_layout, run_on
from jaxens.api.precision import precision_of
from jaxens.api.seen_rows import check_frozen_members, with_refit_rows
from jaxens.core.checks import ArrayLike
from jaxens.core.interfaces import LeafQuantiles
from jaxens.core.keys import checked_key
from jaxens.core.learner import check_honours_offset, has_layer, layers
from jaxens.core.platforms import placed_like
from jaxens.core.pytree import PyTree, is_staged, is_traced
from jaxens.data.assemble import training_data
from jaxens.data.infer import infer_target_shift, warn_if_schema_merges
from jaxens.data.remember import remember_digits
from jaxens.data.rows import RawRows, Rows
from jaxens.data.schema import Schema
from jaxens.data.warm_start import read_warm_start_rows


def refit(
    key: Array,
    model: Model,
    X: ArrayLike,
    y: PyTree,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Model:
    """Fit a model to other rows or targets, keeping its pytree structure and shapes, so that it can be a scan's carry.

    Trees keep their splits and get new leaves, round by round in a booster. Networks train on from their parameters.
    Other learners are fitted again. The result is differentiable in `y` and `weights`.

    Args:
        key: One random key, for resampling, folds and minibatches.
        model: A model that `fit`, `refit` or `import_model` returned. Its loss, columns, levels and classes are kept.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns. `n` may differ from the first
            fit's, but a model that keeps its rows, such as `neighbors`, has room for no more than that.
        y: Targets for the `n` rows, as in `fit`.
        weights: Sample weights, of shape `(n,)`, which count as rows. Weight 0 masks the unfilled part of a buffer.
        offset: A fixed term that is added to the scores, as in `fit`.
        groups: A label for each row, of shape `(n,)`. Resampling and folds keep a group's rows together.

    Returns:
        A new `Model`. It has no validation losses, out-of-bag rows or out-of-fold predictions, since its splits or
        networks may have seen any of these rows.

    Example:
        >>> X, key = np.arange(4.0)[:, None], jax.random.key(0)
        >>> model = je.fit(key, je.stump(), X, np.array([0.0, 0.0, 1.0, 1.0]))
        >>> je.refit(key, model, X, np.array([9.0, 1.0, 2.0, 4.0]))(X).tolist()
        [5.0, 5.0, 3.0, 3.0]
    """
    key = checked_key(key)
    check_honours_offset(checked_model(model).learner, offset)
    raw = RawRows(X, y, weights, offset, groups)
    with placed_like((X, y, model)), precision_of(model._schema, (key, model, raw)):
        return run_on(find_layout(X), _refit, key, model, raw)


def _refit(key: Array, model: Model, raw: RawRows) -> Model:
    schema, loss = model._schema, model.loss
    rows = read_warm_start_rows(schema.table, schema.with_labels_in_order(raw))
    if schema.target_shift is not None and not any(layer._refit_keeps_scores for layer in layers(model.learner)):
        schema = schema.replace(target_shift=infer_target_shift(model.learner, loss, rows))
    data, data_valid = training_data(model.learner, schema, loss, rows, None, pad=_may_pad(key, model, rows))
    learner, data = without_names(model.learner, data, schema.table)

    warn_if_schema_merges(schema, loss, rows)
    warn_if_columns_stay_ignored(model, data)
    check_frozen_members(model.learner, data)

    params = run_refit(key, learner, model.params, data, loss)
    if not is_traced((params, data, loss)):
        model.learner.check_fit(params, data.replace(_is_refit=True), loss)
    return model.replace(
        params=params,
        valid=jnp.logical_and(model.valid, data_valid),
        _schema=_with_new_targets(schema, model, rows),
        _seen_rows=with_refit_rows(model._seen_rows, data, rows),
    )


def _may_pad(key: Array, model: Model, rows: Rows) -> bool:
    if len(rows.raw.X.shape) != 2 or is_traced((key, model, rows.raw.groups)) or is_staged():
        return False
    # A quantile forest may have no room for the padding.
    if has_layer(model.learner, LeafQuantiles):
        return False
    return may_pad(model.learner, model.loss, rows.n_rows, has_validation=False, earlier_params=None)


def _with_new_targets(schema: Schema, model: Model, rows: Rows) -> Schema:
    """The schema, with the digits of these targets in place of the former ones."""
    if schema.exact_targets is None:
        return schema
    blank = schema.replace(exact_targets=None)
    table = remember_digits(blank, model.learner, model.loss, rows, None, is_warm_start=False).exact_targets
    columns = np.minimum(np.arange(schema.exact_targets.shape[1]), table.shape[1] - 1)
    return schema.replace(exact_targets=table[:, columns])
