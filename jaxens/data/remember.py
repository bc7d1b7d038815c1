"""What a model keeps of its training rows: digits for exact results, and quantiles for `soften` and SHAP."""

from typing import Any

import numpy as np

from jaxens.core.data import Data
from jaxens.core.interfaces import CrossValidated, LeafQuantiles
from jaxens.core.learner import Learner, has_layer
from jaxens.core.loss import Loss
from jaxens.data.exact_targets import table_of_all, table_of_ties
from jaxens.data.rows import RawRows, Rows, read_rows
from jaxens.data.schema import Schema
from jaxens.data.shift import split_digits
from jaxens.data.targets import predicts_order_statistics, row_origins
from jaxens.learners.tree import BaseTree
from jaxens.trees.spreads import column_quantiles


def remember_digits(
    schema: Schema, learner: Learner, loss: Loss, rows: Rows, validation: Any, *, is_warm_start: bool
) -> Schema:
    """The schema after a fit to these rows, which have passed their checks."""
    has_weight, shift = rows.weights.is_positive, schema.target_shift
    has_one_target = schema.classes is None and getattr(rows.y, "ndim", None) == 1
    if has_one_target and has_layer(learner, LeafQuantiles):
        return schema.replace(exact_targets=table_of_all(rows.numeric_y, has_weight, shift, schema.exact_targets))
    if has_one_target and predicts_order_statistics(loss) and not is_warm_start:
        # With an offset the table is blank, so that the model has the same structure.
        may_tie = has_weight if rows.raw.offset is None else np.zeros(rows.n_rows, bool)
        schema = schema.replace(exact_targets=table_of_ties(rows.numeric_y, may_tie, shift))
    if rows.raw.offset is not None and shift is not None and has_layer(learner, CrossValidated):
        row_sets = [rows]
        if validation is not None:
            row_sets.append(read_rows(schema.table, RawRows(*validation), "validation "))
        return schema.replace(held_out_origins=_held_out_origins(schema, loss, row_sets))
    return schema


def remember_quantiles(schema: Schema, learner: Learner, data: Data) -> Schema:
    """The schema with the quantiles of the features, if the learner has trees or a column has categories."""
    if data.X.ndim != 2 or not (schema.table.categorical or has_layer(learner, BaseTree)):
        return schema
    return schema.replace(feature_quantiles=column_quantiles(data.X, data.weights))


def _held_out_origins(schema: Schema, loss: Loss, row_sets: list[Rows]) -> tuple[np.ndarray | None, ...] | None:
    origins = [row_origins(schema, loss, rows) for rows in row_sets]
    if all(each is None for each in origins):
        return None
    return tuple(None if each is None else split_digits(each) for each in origins)
