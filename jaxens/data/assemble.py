"""Assembling `Data` on the device, in the same way for training, validation and evaluation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import checks
from jaxens.core.checks import Validity
from jaxens.core.data import Data
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.mesh import current_layout, fetch_rows, spread_rows
from jaxens.core.numerics import sharded
from jaxens.core.numerics.arrays import per_row
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, is_addressable, is_staged, is_traced
from jaxens.data.aliases import aliased_kinds
from jaxens.data.features import encode_features
from jaxens.data.metric_origins import check_metric_origins
from jaxens.data.padding import with_copied_rows, with_zero_rows
from jaxens.data.rows import RawRows, Rows, read_rows
from jaxens.data.schema import Schema
from jaxens.data.targets import encode_targets
from jaxens.losses._ranking import Lambdarank, check_has_pairs


def assemble_data(schema: Schema, loss: Loss, rows: Rows, *, pad: bool = False) -> tuple[Data, Validity]:
    """Checked data, and whether its traced values are valid. Rows of weight 0 become copies of another row.

    With `pad`, data that is all on the host gets more such rows. The columns' `kinds` have no names.
    """
    schema.check_precision()
    weights, has_weight, weights_valid = rows.weights
    is_readable = is_addressable((rows.raw.y, weights, rows.raw.offset, schema.target_shift))
    may_use_host = is_readable and current_layout.value is None

    X = encode_features(
        schema, rows.prefix + "X", rows.X, has_weight, pad=pad and may_use_host, is_in_range=rows.is_in_range
    )
    X = schema.as_when_fitted(X)
    y, offset, targets_valid = encode_targets(schema, loss, rows)

    if may_use_host and isinstance(X, np.ndarray):
        y, offset = jax.tree.map(lambda leaf: with_copied_rows(leaf, len(X), has_weight), (y, offset))
        weights = with_zero_rows(weights, len(X))
        n_shard_padding = 0
    else:
        if rows.raw.weights is None and sharded.n_shards() > 1 and is_staged():
            # A constant of the program is whole on every device.
            weights = jnp.ones(len(weights), weights.dtype)
        X, y, offset, weights = spread_rows((X, y, offset, weights))
        n_shard_padding = len(X) - rows.n_rows
        if n_shard_padding or is_traced(has_weight) or not has_weight.all():
            X, y, offset, weights = _overwrite_unweighted_rows((X, y, offset), weights)

    groups = _group_codes(rows, length=len(X) - n_shard_padding)
    if isinstance(loss, Lambdarank):
        if groups is None:
            remedy = "validation=(X, y, None, None, groups)" if rows.prefix == "validation " else "groups="
            raise ValueError(f"pass {remedy} with a label for each row's query: {loss} ranks the rows within queries")
        y = loss.targets(y, groups, weights)

    kinds = aliased_kinds(schema.table.kinds, {})
    data = Data(X, y, weights, offset=offset, groups=groups, kinds=kinds, n_padding=n_shard_padding)
    return on_device(data), weights_valid & targets_valid


def training_data(
    learner: Learner, schema: Schema, loss: Loss, rows: Rows, validation: Any, *, pad: bool
) -> tuple[Data, Validity]:
    """`assemble_data`, with `fit`'s argument `validation`."""
    data, valid = assemble_data(schema, loss, rows, pad=pad)
    valid &= check_metric_origins(learner, schema, loss, rows)
    if isinstance(loss, Lambdarank):
        check_has_pairs(data.y, data.weights)
    validation_data: Data | None = None
    validation_valid: Validity = True
    if validation is not None:
        raw = _unpack_validation(validation, needs_offset=rows.raw.offset is not None)
        validation_rows = read_rows(schema.table, schema.with_labels_in_order(raw, "validation "), "validation ")
        validation_data, validation_valid = assemble_data(schema, loss, validation_rows, pad=pad)
        validation_valid &= check_metric_origins(learner, schema, loss, validation_rows)
    counts = None
    if schema.table.categorical:
        counts = data.weights if rows.raw.weights is None else _observation_counts(data.weights)
    return data.replace(validation=validation_data, _counts=counts), valid & validation_valid


@bounded_jit
def _observation_counts(weights: Array) -> Array:
    """Whole weights are repeated rows. Any others cannot be, so each row is then one observation."""
    weights = jax.lax.stop_gradient(weights)
    return jnp.where((weights == jnp.round(weights)).all(), weights, 1)


def on_device(tree: PyTree) -> PyTree:
    """The host leaves in one transfer, and the others as they are."""
    leaves, structure = jax.tree.flatten(tree)
    transferred = iter(jax.device_put([leaf for leaf in leaves if not isinstance(leaf, Array)]))
    return jax.tree.unflatten(structure, [leaf if isinstance(leaf, Array) else next(transferred) for leaf in leaves])


def _unpack_validation(validation: Any, needs_offset: bool) -> RawRows:
    if not isinstance(validation, tuple | list) or not 2 <= len(validation) <= 5:
        raise TypeError("validation must be (X, y), or up to (X, y, weights, offset, groups) with None for any unused")
    raw = RawRows(*validation)
    if needs_offset != (raw.offset is not None):
        raise ValueError(
            "give an offset for both the training and the validation rows: (X, y, weights or None, offset)"
        )
    return raw


def _group_codes(rows: Rows, length: int) -> Array | None:
    """On the device, padded to `length` and then divided among any shards as the other arrays are."""
    if sharded.n_shards() > 1 and not is_addressable(rows.groups):
        return sharded.label_codes(checks.column(rows.prefix + "groups", rows.groups, rows.n_rows))
    codes = checks.codes(rows.prefix + "groups", rows.groups, rows.n_rows, rows.weights.is_positive)
    if codes is None:
        return None
    if length > rows.n_rows:
        codes = with_zero_rows(codes, length)
    groups: Array = spread_rows(codes) if sharded.n_shards() > 1 else jax.device_put(codes)
    return groups


@bounded_jit
def _overwrite_unweighted_rows(arrays: tuple[PyTree, ...], weights: Array) -> tuple[PyTree, ...]:
    """The arrays and then the weights. Multiplying by weight 0 is not enough, since 0 times NaN is NaN."""
    has_weight = weights > 0
    first_weighted_row = fetch_rows(arrays, has_weight.argmax()[None])

    def overwrite(leaf: Array, filler: Array) -> Array:
        return jnp.where(per_row(has_weight, leaf), leaf, filler)

    return *jax.tree.map(overwrite, arrays, first_weighted_row), jnp.where(has_weight, weights, 0)
