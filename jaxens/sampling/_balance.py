"""Weights that give each class the same total."""

import jax.numpy as jnp
from jax import Array

from jaxens.core import checks
from jaxens.core.checks import ArrayLike, Validity
from jaxens.core.numerics.arrays import divide, take
from jaxens.core.numerics.sums import segment_totals, total
from jaxens.core.programs import bounded_jit


def balanced_weights(y: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Row weights under which every class has the same total, as with scikit-learn's `class_weight="balanced"`.

        balanced = weights * sum(weights) / (n_classes * sum(weights of the row's class))

    The total weight does not change. A model that is fitted with them predicts probabilities as if the classes were
    equally common.

    Args:
        y: Class labels of any type, of shape `(n,)`. They may be traced codes.
        weights: The rows' own weights, of shape `(n,)` and not negative. By default they are all 1. A class counts only
            if it has some weight.

    Returns:
        The new weights, of shape `(n,)`, to pass to `fit`.

    Example:
        >>> je.sampling.balanced_weights(["no", "no", "no", "no", "yes"]).tolist()
        [0.625, 0.625, 0.625, 0.625, 2.5]
    """
    shape = checks.as_array("y", y).shape
    if not shape or not shape[0]:
        raise ValueError(f"y must have a label for each of one or more rows, got shape {shape}")
    labels = checks.known(checks.column("y", y, shape[0]))
    checked, valid = checks.weights("weights", weights, len(labels))
    codes = checks.codes("y", labels, len(labels), checked > 0)
    if labels.dtype.kind == "f":
        is_label = (labels == labels.round()) | (checked == 0)
        valid &= checks.require("y", "a class label, not a measurement", is_label, labels)
    return _balanced(codes, checked, valid)


@bounded_jit
def _balanced(codes: Array, weights: Array, valid: Validity) -> Array:
    class_weights = segment_totals(weights[:, None], codes, len(codes))[:, 0]
    equal_share = total(weights) / jnp.count_nonzero(class_weights).astype(weights.dtype)
    return jnp.where(valid, divide(weights, take(class_weights, codes)) * equal_share, jnp.nan)
