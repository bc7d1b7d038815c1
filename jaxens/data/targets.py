"""`y` and the offset as learners see them, checked against the loss."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxens.core import checks
from jaxens.core.checks import ArrayLike, Validity
from jaxens.core.loss import Loss, is_multilabel
from jaxens.core.numerics.arrays import per_row
from jaxens.core.pytree import PyTree, brief
from jaxens.data.offsets import is_large, split_offset, warn_if_rounding_hides_residuals, with_row_origins
from jaxens.data.padding import with_copied_rows
from jaxens.data.rows import Rows, numeric_targets
from jaxens.data.schema import Schema
from jaxens.data.shift import may_have_weight

_FINITE = "finite (not NaN or infinite)"


def encode_targets(schema: Schema, loss: Loss, rows: Rows) -> tuple[PyTree, Any, Validity]:
    """The targets, with codes for labels and less any origin; the offset; and whether traced values are valid."""
    y, y_valid = _checked_targets(schema, loss, rows)
    offset, offset_valid = _offset_of(loss, rows)
    offset, origins = _without_large_offset(schema, loss, y, offset, rows.weights.is_positive)
    if origins is not None:
        y = y - origins
    elif schema.target_shift is not None:
        y = schema.target_shift.subtract_from(y)
    elif offset is not None and schema.classes is None:
        warn_if_rounding_hides_residuals(rows.prefix + "offset", y, offset, rows.weights.is_positive)
    y = jax.tree.map(lambda leaf: _in_working_dtype(rows.prefix + "y", leaf, loss), y)
    return y, in_working_precision(offset), y_valid & offset_valid


def row_origins(schema: Schema, loss: Loss, rows: Rows) -> np.ndarray | None:
    """What `encode_targets` subtracts from each row's targets, or None if that is only the schema's shift."""
    if schema.target_shift is None or rows.raw.offset is None:
        return None
    offset, _ = _offset_of(loss, rows)
    _, origins = _without_large_offset(schema, loss, rows.numeric_y, offset, rows.weights.is_positive)
    return origins


def targets_less_offset(loss: Loss, rows: Rows) -> np.ndarray:
    """What the model has to learn of host targets, from which their shift is chosen."""
    y: np.ndarray = rows.numeric_y
    offset, _ = _offset_of(loss, rows)
    # Rows of weight 0 may hold anything, and other targets have yet to be checked.
    with np.errstate(invalid="ignore", over="ignore"):
        parts = split_offset(loss, offset, y.shape[1:])
        return y if parts is None else y - parts[0]


def predicts_order_statistics(loss: Loss) -> bool:
    """Whether the loss has a kink at the target, as a quantile's does, so that its best constant may be a target."""
    return loss.traits.translation_invariant and not loss.traits.smooth


def _offset_of(loss: Loss, rows: Rows) -> tuple[Any, Validity]:
    return checked_offset(rows.prefix + "offset", rows.offset, rows.n_rows, loss, rows.weights.is_positive)


def _without_large_offset(
    schema: Schema, loss: Loss, y: PyTree, offset: Any, has_weight: Any
) -> tuple[Any, np.ndarray | None]:
    """`with_row_origins`, if the offset needs it. A row of weight 0 gets the offset of the row that will replace it."""
    shift = schema.target_shift
    if shift is None or not isinstance(offset, np.ndarray) or not isinstance(y, np.ndarray):
        return offset, None
    has_weight = may_have_weight(has_weight, y, offset)
    rest, origins = with_row_origins(loss, with_copied_rows(offset, len(offset), has_weight), shift)
    if origins is None or not has_weight.any() or not is_large(origins[has_weight], y[has_weight], shift):
        return offset, None
    return rest, origins


def _checked_targets(schema: Schema, loss: Loss, rows: Rows) -> tuple[PyTree, Validity]:
    name = rows.prefix + "y"
    has_weight = rows.weights.is_positive
    if loss.for_targets(rows.y).score_shape != loss.score_shape:
        raise ValueError(f"{name} has shape {rows.y.shape}, but the model's targets have rows of {loss.score_shape}")

    valid: Validity = True
    if schema.classes is None or is_multilabel(loss):
        y = rows.numeric_y
    else:
        codes, valid = schema.classes.encode(name, checks.known(rows.y), has_weight)
        y = numeric_targets(name, codes)

    for leaf in jax.tree.leaves(y):
        valid &= _require_of_weighted_rows(name, _FINITE, checks.is_finite(leaf), leaf, has_weight)
    for leaf in jax.tree.leaves(loss.restricted(y)):
        valid &= _require_of_weighted_rows(
            name, f"{loss.domain} under {brief(loss)}", loss.admits(leaf), leaf, has_weight
        )
    return y, valid


def checked_offset(
    name: str, offset: ArrayLike | None, n_rows: int, loss: Loss, has_weight: Any
) -> tuple[Any, Validity]:
    """The offset in its own precision and the shape of the scores, and whether traced values are valid."""
    if offset is None:
        return None, True
    scores_shape = (n_rows, *loss.score_shape)
    array = checks.known(checks.as_numbers(name, offset))
    if array.shape != scores_shape:
        array = checks.rows(name, array, n_rows)
    if array.shape != scores_shape:
        raise ValueError(f"{name} must have the shape of the scores, {scores_shape}, got {array.shape}")
    valid = _require_of_weighted_rows(name, _FINITE, checks.is_finite(array), array, has_weight)
    return array, valid


def in_working_precision(offset: Any) -> Any:
    with np.errstate(over="ignore"):
        return None if offset is None else offset.astype(jnp.result_type(float))


def _require_of_weighted_rows(name: str, rule: str, holds: Any, values: Any, has_weight: Any) -> Validity:
    return checks.require(name, rule, holds | per_row(~has_weight, values), values)


def _in_working_dtype(name: str, y: Any, loss: Loss) -> Any:
    """Floats for the built-in losses. A user's loss keeps integers, which it may index with."""
    if loss.traits.keeps_integer_targets and y.dtype.kind in "biu":
        if isinstance(y, np.ndarray):
            dtype = jax.dtypes.canonicalize_dtype(y.dtype)
            checks.require(name, f"within the range of {dtype} (or pass floats)", y.astype(dtype) == y, y)
        return y
    with np.errstate(over="ignore"):
        return y.astype(jnp.result_type(float))
