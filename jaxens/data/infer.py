"""What the training rows decide: the table of columns, the loss, the classes and the shifts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxens.core import checks
from jaxens.core.checks import Validity
from jaxens.core.kinds import Column
from jaxens.core.learner import Learner, layers
from jaxens.core.loss import ClassificationLoss, Loss, is_multilabel
from jaxens.core.pytree import PyTree, is_addressable, is_traced, structure_of
from jaxens.data.conversion import stack_columns, with_stored_levels
from jaxens.data.frames import count_frame_rows, has_named_columns, read_frame
from jaxens.data.infer_table import table_of_array, table_of_frame
from jaxens.data.label_names import label_names_of
from jaxens.data.labels import find_classes
from jaxens.data.literals import warn_if_unsavable
from jaxens.data.rows import RawRows, Rows, frame_weights
from jaxens.data.schema import Schema
from jaxens.data.shift import (
    Shift,
    feature_shift,
    may_have_weight,
    target_shift,
    warn_if_features_merge,
    warn_if_targets_merge,
)
from jaxens.data.table import Table
from jaxens.data.targets import targets_less_offset
from jaxens.losses import custom, squared_error
from jaxens.losses._custom import warn_if_outputs_share_a_score


def infer_table(learner: Learner, raw: RawRows) -> tuple[Table, Rows, Validity]:
    """The table of the training columns, the rows, and whether traced categorical columns hold valid codes."""
    categorical = [column for layer in layers(learner) for column in getattr(layer, "categorical", None) or ()]
    if has_named_columns(raw.X):
        table, rows = _read_training_frame(raw, categorical)
        return table, rows, True
    rows = Rows(raw)
    X = rows.X
    host_weights = rows.weights.values if is_addressable(raw.weights) else np.ones(rows.n_rows)
    # An array of objects may hold integers that `rows.X` has rounded.
    table = table_of_array(
        rows.raw.X if getattr(rows.raw.X, "dtype", None) == np.dtype(object) else X, categorical, host_weights
    )
    if "ids" in (table.contents or ()):
        rows = Rows(
            raw._replace(X=with_stored_levels(table, "X", rows.raw.X, warns=False)), checked_weights=rows.weights
        )
    return table, rows, table.check_traced_codes(X, rows.weights.is_positive)


def _read_training_frame(raw: RawRows, categorical: list[Column]) -> tuple[Table, Rows]:
    """The weights come before the array here, because they decide the levels and so the codes."""
    columns = read_frame("X", raw.X)
    warn_if_unsavable("column names", columns)
    n_rows = count_frame_rows("X", columns)
    weights = frame_weights("", raw, n_rows)
    table = table_of_frame(columns, categorical, np.ones(n_rows) if weights is None else weights.values)
    X = stack_columns(table, "X", columns, warns=False)
    return table, Rows(raw._replace(X=X), checked_weights=weights)


def infer_schema(learner: Learner, loss: Any, table: Table, rows: Rows) -> tuple[Schema, Loss]:
    """The schema of the training rows, and the loss with everything that they decide."""
    has_weight = rows.weights.is_positive
    rows.check_range()

    loss = _as_loss(loss, rows.y).for_targets(rows.y)
    classes = None
    if isinstance(loss, ClassificationLoss):
        loss, classes = find_classes(loss, checks.known(rows.y), has_weight, on_host=isinstance(rows.y, np.ndarray))
        warn_if_unsavable("class labels", classes.labels)
    label_names = label_names_of(rows.raw.y) if is_multilabel(loss) else None
    warn_if_unsavable("column names of y", label_names or ())

    # Only host arrays are shifted: on a device, the digits are already lost.
    if isinstance(rows.X, np.ndarray):
        X_shift = feature_shift(rows.X, may_have_weight(has_weight), learner.capabilities.allows_shifts, table)
    else:
        X_shift = Shift.to(np.zeros(rows.X.shape[1:]))
    return Schema(X_shift, infer_target_shift(learner, loss, rows), classes, table, label_names=label_names), loss


def infer_target_shift(learner: Learner, loss: Loss, rows: Rows) -> Shift | None:
    is_counted, allows_shifts = may_have_weight(rows.weights.is_positive), learner.capabilities.allows_shifts
    if not loss.traits.translation_invariant:
        _warn_if_unshifted_targets_merge(loss, rows, is_counted)
        return None
    if isinstance(rows.y, np.ndarray) and (allows_shifts or rows.y.dtype != jnp.result_type(float)):
        return target_shift(targets_less_offset(loss, rows), is_counted, allows_shifts)
    return Shift.to(np.zeros(rows.y.shape[1:]))


def warn_if_schema_merges(schema: Schema, loss: Loss, rows: Rows) -> None:
    """For the checked rows of a warm start, which get the shifts that suited the first fit's."""
    if is_traced(schema):
        return
    is_counted = may_have_weight(rows.weights.is_positive)
    if isinstance(rows.X, np.ndarray):
        warn_if_features_merge(rows.X, is_counted, schema.feature_shift, schema.table)
    if schema.target_shift is None:
        _warn_if_unshifted_targets_merge(loss, rows, is_counted)
    elif (origin := schema.target_shift.origin).any() and is_addressable(rows.y):
        targets = np.asarray(targets_less_offset(loss, rows), float)
        warn_if_targets_merge(targets - origin, is_counted, "fit a new model, whose origin would suit these targets")
    elif isinstance(rows.y, np.ndarray) and rows.y.dtype != jnp.result_type(float):
        warn_if_targets_merge(targets_less_offset(loss, rows), is_counted)


def _warn_if_unshifted_targets_merge(loss: Loss, rows: Rows, is_counted: np.ndarray) -> None:
    for leaf in () if isinstance(loss, ClassificationLoss) else jax.tree.leaves(rows.y):
        if isinstance(leaf, np.ndarray) and (leaf.dtype.kind == "f" or not loss.traits.keeps_integer_targets):
            warn_if_targets_merge(leaf, is_counted)


def warm_start_loss(loss: Any, earlier: Loss, rows: Rows) -> Loss:
    """The loss of a warm start. Only its numeric settings may differ from those of the `earlier` model's loss."""
    if loss is None or (isinstance(loss, ClassificationLoss) and type(loss) is type(earlier)):
        return earlier
    loss = _as_loss(loss, rows.y).for_targets(rows.y)
    if structure_of(loss) != structure_of(earlier) or loss.score_shape != earlier.score_shape:
        raise ValueError(f"init was fitted under {earlier}, so it cannot be continued under {loss}")
    return loss


def _as_loss(loss: Any, y: PyTree) -> Loss:
    if isinstance(loss, Loss):
        return loss
    if loss is None:
        if hasattr(y, "dtype") and jnp.issubdtype(y.dtype, jnp.floating):
            return squared_error()
        raise TypeError(
            f"y is {getattr(y, 'dtype', 'not one array')}, so choose a loss: loss=je.losses.logistic() for two "
            "classes, softmax() for more, poisson() for counts, or squared_error() for measurements"
        )
    if str(getattr(loss, "__module__", "")).startswith("jaxens.losses"):
        raise TypeError(f"loss is a factory; call it, as in je.losses.{loss.__name__}()")
    if not callable(loss):
        raise TypeError(f"loss must come from je.losses or be a function of (score, y), got {loss!r:.60}")
    warn_if_outputs_share_a_score(loss, y)
    return custom(loss)
