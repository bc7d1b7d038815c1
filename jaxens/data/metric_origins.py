"""In a fit, a metric sees the targets less their origins. One whose value that would change is refused."""

from jaxens.core.checks import Validity
from jaxens.core.learner import Learner, layers
from jaxens.core.loss import Loss
from jaxens.core.pytree import is_traced
from jaxens.data.rows import Rows
from jaxens.data.schema import Schema
from jaxens.data.shift import may_have_weight
from jaxens.data.targets import row_origins
from jaxens.metrics._metric import Metric


def check_metric_origins(learner: Learner, schema: Schema, loss: Loss, rows: Rows) -> Validity:
    """For checked rows. The shift of a warm start may be traced, and then gives a validity in place of an error."""
    valid: Validity = True
    for layer in layers(learner):
        metric = getattr(layer, "metric", None)
        if isinstance(metric, Metric) and not metric._ignores_row_origins:
            valid &= _check_origins(metric, schema, loss, rows)
    return valid


def _check_origins(metric: Metric, schema: Schema, loss: Loss, rows: Rows) -> Validity:
    origins = row_origins(schema, loss, rows)
    if origins is not None:
        origins = origins[may_have_weight(rows.weights.is_positive, origins)]
        if (origins != origins[:1] if metric._ignores_common_origin else origins).any():
            raise ValueError(
                f"the metric {metric.name} depends on the targets' origin, but {rows.prefix}offset is so large beside "
                "y - offset that it is subtracted from y before the fit. Use rmse or mae, or fit y - offset with no "
                "offset."
            )
        return True
    shift = schema.target_shift
    if shift is None or metric._ignores_common_origin:
        return True
    if is_traced(shift):
        return (shift.high == 0).all()
    if shift.origin.any():
        raise ValueError(
            f"the metric {metric.name} depends on the targets' origin, but this model centres its targets, which are "
            "far from zero. Use rmse, mae or r2, or fit a new model with this metric from the start."
        )
    return True
