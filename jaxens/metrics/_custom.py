"""Users' own metrics."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core import checks, settings
from jaxens.core.pytree import PyTree, describe, static
from jaxens.metrics._metric import Metric
from jaxens.metrics._names import refuse_scikit_learn


class CustomMetric(Metric):
    fn: Callable[..., Array] = static()
    higher_is_better: bool = static()
    uses_groups: bool = static(default=False)

    _needs = "a value that is not NaN"
    _is_compiled = False

    @property
    def name(self) -> str:
        return describe(self.fn)

    def __repr__(self) -> str:
        groups = ", uses_groups=True" if self.uses_groups else ""
        return f"custom({self.name}, higher_is_better={self.higher_is_better}{groups})"

    @property
    def _uses_groups(self) -> bool:
        return self.uses_groups

    def _read_targets(self, y: PyTree, n_rows: int) -> PyTree:
        if isinstance(y, dict):
            return jax.tree.map(lambda leaf: checks.as_numbers("y", checks.rows("y", leaf, n_rows)), y)
        return super()._read_targets(y, n_rows)

    def _compute(self, predictions: Array, y: PyTree, weights: Array, groups: Array | None) -> Array:
        if self.uses_groups and groups is None:
            raise ValueError(f"the metric {self.name} uses groups: pass groups=, or in a validation set a fifth entry")
        value = jnp.asarray(self.fn(predictions, y, weights, *[groups] * self.uses_groups), float)
        if value.shape != ():
            raise ValueError(f"the metric {self.name} must return one number for all rows, got shape {value.shape}")
        return value


def custom(fn: Callable[..., Array], *, higher_is_better: bool, uses_groups: bool = False) -> Metric:
    """Make a metric from a function, for early stopping and selection.

    Args:
        fn: `fn(predictions, y, weights)`, written with JAX, which returns a scalar. Classes are codes from 0. It must
            honour the weights: in a fit, the rows that are not held out have weight 0, and are copies of another row.
        higher_is_better: Whether to look for the highest value, or for the lowest.
        uses_groups: Give `fn` a fourth argument: each row's group, as a code from 0 to `n - 1`.

    Returns:
        A metric, called as `metric(predictions, y, weights=None)`.

    Example:
        >>> def worst_error(predictions, y, weights):
        ...     return jnp.max(jnp.where(weights > 0, abs(predictions - y), 0))
        >>> float(je.metrics.custom(worst_error, higher_is_better=False)([1.0, 5.0], [0.0, 2.0]))
        3.0
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r:.60}")
    refuse_scikit_learn(fn)
    is_higher = settings.flag("higher_is_better", higher_is_better)
    return CustomMetric(fn, is_higher, settings.flag("uses_groups", uses_groups))
