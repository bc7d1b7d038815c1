"""`fit`, as a sequence of stages. `jaxens.data` converts and checks the rows, and `driver` runs the learner."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxens.api.driver import run_fit
from jaxens.api.ignored_columns import warn_if_columns_stay_ignored
from jaxens.api.model import Model
from jaxens.api.padded_fit import may_pad
from jaxens.api.placement import find_layout, run_on
from jaxens.api.precision import precision_of
from jaxens.api.seen_rows import check_frozen_members, frozen_models, track_rows
from jaxens.core.checks import ArrayLike, Validity
from jaxens.core.constraints import warn_if_constraints_are_undone
from jaxens.core.data import Data
from jaxens.core.keys import checked_key
from jaxens.core.kinds import MAX_LEVELS
from jaxens.core.learner import Learner, check_honours_offset, checked_learner, for_table, layers, warm_start
from jaxens.core.likelihood import Likelihood
from jaxens.core.loss import Loss, search_start
from jaxens.core.mesh import current_layout
from jaxens.core.messages import warn
from jaxens.core.numerics.derivatives import gradient
from jaxens.core.numerics.segments import Row, sum_over_all
from jaxens.core.platforms import placed_like
from jaxens.core.programs import bounded_jit, flat_jit
from jaxens.core.pytree import PyTree, is_addressable, is_staged, is_traced
from jaxens.core.settings import flag
from jaxens.data.aliases import aliased_kinds, aliased_learner, has_only_built_in_layers
from jaxens.data.assemble import on_device, training_data
from jaxens.data.frozen_columns import check_frozen_schema, with_codes_of
from jaxens.data.infer import infer_schema, infer_table, warm_start_loss, warn_if_schema_merges
from jaxens.data.remember import remember_digits, remember_quantiles
from jaxens.data.rows import RawRows, Rows, read_rows
from jaxens.data.schema import Schema
from jaxens.data.table import Table
from jaxens.data.warm_start import read_warm_start_rows
from jaxens.transforms.warm_start import check_same_transforms


def fit(
    key: Array,
    learner: Learner,
    X: ArrayLike,
    y: PyTree,
    *,
    loss: Loss | Callable[[Array, Any], Array] | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    validation: tuple[Any, ...] | None = None,
    init: Model | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Model:
    """Fit a learner to data, and return the model.

    This is a pure function, which `jit`, `vmap` and `grad` can transform. Invalid values raise an error when they are
    concrete. Under a trace they make the model predict NaN.

    Args:
        key: One random key, such as `jax.random.key(0)`.
        learner: What to fit, such as `random_forest()`.
        X: A data frame, or an array of numbers of shape `(n, columns)`, with NaN for missing values.
        y: Targets, of shape `(n,)` or `(n, outputs)`. On the host, class labels may be of any type; a JAX array holds
            codes from 0. Under `logistic`, several columns of 0 and 1 are several labels. Under a loss of your own, any
            pytree of arrays with `n` rows.
        loss: One of `losses`, or a function of one row's `(score, y)`. For a float `y` the default is squared error.
        weights: Sample weights, of shape `(n,)`, finite and not negative. 3 means the row three times, and 0 means no
            row.
        offset: A fixed term that is added to the scores, such as the log of an exposure. It has their shape: `(n,)` or
            `(n, n_scores)`.
        groups: A label for each row, of shape `(n,)`. Resampling and holdouts keep a group's rows together. Under
            `lambdarank`, they are the queries.
        validation: Rows for loss history and early stopping: `(X, y)`, or up to `(X, y, weights, offset, groups)` with
            None for any that is not used.
        init: A model to warm start from. It gains `learner`'s number of further rounds, members or epochs.
        mesh: Devices to fit on. An axis named `"members"` divides the members or folds, and any others divide the rows.
            An `X` whose rows are already sharded needs none.
        progress: Show a progress bar, unless the fit is traced or on a mesh.

    Returns:
        A `Model`, which is a pytree of arrays. Call it, or pass it to `predict`, to predict.

    Example:
        >>> X, y = np.arange(8.0)[:, None], ["low"] * 4 + ["high"] * 4
        >>> model = je.fit(jax.random.key(0), je.stump(), X, y, loss=je.losses.logistic())
        >>> je.predict_labels(model, [[1.0], [6.0]]).tolist()
        ['low', 'high']
    """
    key = checked_key(key)
    learner, progress = checked_learner(learner), flag("progress", progress)
    check_honours_offset(learner, offset)
    if init is not None and not isinstance(init, Model):
        raise TypeError(f"init must be a model that fit returned, got {type(init).__name__}")
    raw = RawRows(X, y, weights, offset, groups)
    arguments = key, learner, loss, init, raw, validation
    with placed_like((mesh, X, y)), nullcontext() if init is None else precision_of(init._schema, arguments):
        return run_on(find_layout(X, mesh), partial(_fit, progress), *arguments)


class _Setup(NamedTuple):
    """What a fit starts from, with or without a warm start.

    Attributes:
        rows: The training rows.
        schema: How they become features and targets.
        loss: The loss, with whatever the targets decide.
        learner_to_run: The learner that is fitted now. In a warm start it holds the earlier parameters.
        learner_to_keep: The learner that the model records. In a warm start it describes both fits together.
        valid: Whether the traced values seen so far are valid.
    """

    rows: Rows
    schema: Schema
    loss: Loss
    learner_to_run: Learner
    learner_to_keep: Learner
    valid: Validity


def _fit(
    progress: bool, key: Array, learner: Learner, loss: Any, init: Model | None, raw: RawRows, validation: Any
) -> Model:
    # Decide how the rows are read.
    setup = _set_up_new_fit(learner, loss, raw) if init is None else _set_up_warm_start(learner, loss, raw, init)
    rows, schema, loss, learner_to_run, learner, setup_valid = setup
    for frozen in frozen_models(learner):
        check_frozen_schema(frozen._schema, schema)

    # Put them on the device.
    pad = _may_pad(key, setup, init, has_validation=validation is not None)
    data, data_valid = training_data(learner, schema, loss, rows, validation, pad=pad)
    learner_to_run, data = without_names(learner_to_run, data, schema.table)

    # Check the loss and the learner against them.
    loss = _loss_for_data(loss, data)
    warn_if_constraints_are_undone(learner, loss, schema.table.kinds or data.column_kinds)
    if init is not None:
        warn_if_schema_merges(schema, loss, rows)
        warn_if_columns_stay_ignored(init, data)
    if is_addressable((learner, rows.weights.values)):
        learner.check_weights(rows.weights.values, loss)
    runs_as_kept = learner_to_run is learner
    learner, loss = _in_working_precision((learner, loss))
    learner_to_run = learner if runs_as_kept else _in_working_precision(learner_to_run)

    # Keep held-out rows apart from any that were trained on.
    check_frozen_members(learner, data)
    data, seen_rows = track_rows(key, learner_to_run, data, loss, rows, init)

    # Fit.
    is_complete = _is_known_complete(rows, data, schema.table)
    params = run_fit(key, learner_to_run, data, loss, n_rows=rows.n_rows, is_complete=is_complete, progress=progress)

    # Warn about a poor result.
    if not is_traced((params, data, loss)):
        _warn_about_zero_gradients(loss, data)
        learner.check_fit(params, data, loss)
    schema = remember_digits(schema, learner, loss, rows, validation, is_warm_start=init is not None)
    if init is None:
        schema = remember_quantiles(schema, learner, data)
    return Model(learner, loss, params, _as_device_flag(data_valid & setup_valid), schema, seen_rows)


def _set_up_new_fit(learner: Learner, loss: Any, raw: RawRows) -> _Setup:
    table, rows, valid = infer_table(learner, raw)
    if frozen := frozen_models(learner):
        table = with_codes_of(frozen[0]._schema.table, table, rows)
        rows = read_rows(table, raw)
    schema, loss = infer_schema(learner, loss, table, rows)
    learner = for_table(learner, _count_rows_with_weight(rows), math.prod(rows.raw.X.shape[1:]), loss)
    _warn_about_rare_levels(learner, schema)
    return _Setup(rows, schema, loss, learner, learner, valid)


def _count_rows_with_weight(rows: Rows) -> int:
    """Where the weights cannot be read, every row counts."""
    weights = rows.weights.values
    return int(np.count_nonzero(weights)) if is_addressable(weights) else rows.n_rows


def _set_up_warm_start(learner: Learner, loss: Any, raw: RawRows, init: Model) -> _Setup:
    rows = read_warm_start_rows(init._schema.table, init._schema.with_labels_in_order(raw))
    loss = warm_start_loss(loss, init.loss, rows)
    learner_to_run, learner_to_keep = warm_start(learner, init.learner, init.params)
    valid = check_same_transforms(learner, init.learner)
    return _Setup(
        rows,
        init._schema,
        loss,
        learner_to_run,
        learner_to_keep,
        valid & init.valid if is_traced(valid) else init.valid,
    )


def _may_pad(key: Array, setup: _Setup, init: Model | None, has_validation: bool) -> bool:
    rows, learner, loss = setup.rows, setup.learner_to_run, setup.loss
    # An error about `X` of another rank would give the padded shape.
    if len(rows.raw.X.shape) != 2 or is_traced((key, learner, loss, rows.raw.groups)) or is_staged():
        return False
    earlier_params = None if init is None else init.params
    return may_pad(learner, loss, rows.n_rows, has_validation=has_validation, earlier_params=earlier_params)


def without_names(learner: Learner, data: Data, table: Table) -> tuple[Learner, Data]:
    """Replace column names by aliases, so that other names do not recompile. A user's own learner still gets them."""
    kinds = table.kinds
    if has_only_built_in_layers(learner):
        learner = aliased_learner(learner, table.aliases)
        kinds = aliased_kinds(kinds, table.aliases, learner)
    validation = None if data.validation is None else data.validation.replace(kinds=kinds)
    return learner, data.replace(kinds=kinds, validation=validation)


def _loss_for_data(loss: Loss, data: Data) -> Loss:
    """The loss, scaled to the targets if it is a likelihood, after a trial on their shapes."""
    if isinstance(loss, Likelihood):
        loss = loss.scaled_to(data.y, data.weights)
    # This only traces. A mistake in a user's loss is easier to read here than from deep inside a learner.
    flat_jit(_loss_at_zero, loss, data)
    return loss


def _is_known_complete(rows: Rows, data: Data, table: Table) -> bool:
    """Traced weights make `data.X` a tracer too. Knowing that it has no missing values saves 8% of a small fit."""
    if not is_traced(data.X) or is_traced(rows.X) or current_layout.value is not None:
        return False
    return not table.categorical and not np.isnan(np.asarray(rows.X)).any()


def _as_device_flag(valid: Validity) -> Array:
    return valid if isinstance(valid, Array) else jax.device_put(np.bool_(valid))


def _warn_about_zero_gradients(loss: Loss, data: Data) -> None:
    if not loss.traits.smooth and data.has_varied_targets() and not _has_nonzero_gradient(loss, data):
        warn(f"every gradient of {loss} is 0 at the start, so there is nothing to learn from")


def _warn_about_rare_levels(learner: Learner, schema: Schema) -> None:
    if any(layer.capabilities.uses_all_levels for layer in layers(learner)):
        return
    for name, levels in zip(schema.table.labels, schema.table.levels, strict=True):
        if levels is not None and len(levels) > MAX_LEVELS:
            warn(
                f"column {name!r} has {len(levels):,} levels, but only the {MAX_LEVELS} commonest count. "
                "To use them all, fit target_encode(learner). Drop an id, and give free text to a vectoriser."
            )


@bounded_jit
def _has_nonzero_gradient(loss: Loss, data: Data) -> Array:
    """Whether any row has one, at the scores from which a search starts."""
    if loss.traits.couples_rows:
        scores = jnp.zeros_like(data.weights) if data.offset is None else data.offset
        return jax.grad(loss.mean)(scores, data.y, data.weights).any()
    rows = Row(data.y, data.offset)
    start = search_start(loss, sum_over_all(rows, data.weights), data.y)[0]
    return jax.vmap(lambda row: gradient(loss, row.score(start), row.y, smooth=False))(rows).any()


def _in_working_precision(settings: PyTree) -> PyTree:
    """Fix the precision of settings. The copy is because JAX remembers an array's from before `enable_x64`."""
    return on_device(jax.tree.map(lambda leaf: leaf if isinstance(leaf, Array) else np.array(leaf), settings))


def _loss_at_zero(loss: Loss, data: Data) -> Array:
    return loss.mean(jnp.zeros((len(data.X), *loss.score_shape)), data.y, data.weights)
