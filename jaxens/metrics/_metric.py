"""What all metrics share: reading and checking their arguments, and meeting a model's loss."""

import abc
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import checks
from jaxens.core.checks import ArrayLike, Validity
from jaxens.core.data import Data
from jaxens.core.loss import Loss
from jaxens.core.modes import standard_modes
from jaxens.core.numerics.arrays import per_row
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Spec, brief, is_addressable, is_staged, snake_case_name


class Rule(NamedTuple):
    """That the argument `name` must be as `text` says, and whether each of its `values` is."""

    name: str
    text: str
    holds: Any
    values: Any


class Metric(Spec, abc.ABC):
    """A measure of predictions, which is called as `metric(predictions, y, weights=None)`. `custom` makes a new one.

    Attributes:
        higher_is_better: Whether early stopping and selection look for the highest value, or for the lowest.
    """

    if TYPE_CHECKING:

        @property
        def higher_is_better(self) -> bool: ...

    # For a message: what the rows must have.
    _needs: ClassVar[str] = "finite predictions"
    _sorts: ClassVar[bool] = False
    # Otherwise it is a user's function, which outside a fit may use NumPy.
    _is_compiled: ClassVar[bool] = True
    # Whether its value stays the same if targets and predictions move together: all by one amount, or each row's apart.
    _ignores_common_origin: ClassVar[bool] = False
    _ignores_row_origins: ClassVar[bool] = False

    def __call__(
        self, predictions: ArrayLike, y: PyTree, weights: ArrayLike | None = None, *, groups: ArrayLike | None = None
    ) -> Any:
        """Measure predictions. Host arrays of 64 bits keep all their digits.

        Args:
            predictions: Of shape `(n,)` or `(n, k)`, as from `predict`.
            y: The targets of the `n` rows, with classes as codes from 0.
            weights: Sample weights, of shape `(n,)`. The default is 1 for each row, and a row of weight 0 is left out.
            groups: Each row's query, of shape `(n,)`, for `ndcg`. The other metrics ignore it.

        Returns:
            A scalar, which is NaN if the metric is undefined, a prediction is NaN, or a traced argument is invalid.
        """
        with standard_modes():
            predictions = checks.as_numbers("predictions", predictions)
            if predictions.ndim == 0 or len(predictions) == 0:
                raise ValueError(f"predictions must have at least one row, got shape {predictions.shape}")
            n_rows, is_on_host = len(predictions), isinstance(predictions, np.ndarray)
            predictions, y = checks.rows("predictions", predictions, n_rows), self._read_targets(y, n_rows)
            with jax.enable_x64() if _needs_x64(predictions, y, weights, groups) else nullcontext():
                weights, valid = checks.weights("weights", weights, n_rows)
                groups = checks.codes("groups", groups, n_rows, weights > 0) if self._uses_groups else None
                valid &= self._check(predictions, y, weights)
                value = self._run(predictions, y, weights, groups, valid)
            if not is_addressable(value):
                return value
            return np.asarray(value)[()] if is_on_host else jnp.asarray(np.asarray(value))

    @property
    def name(self) -> str:
        """A short name, such as `"auc"` or `"ndcg@5"`."""
        return snake_case_name(self)

    def __repr__(self) -> str:
        return self.name

    @abc.abstractmethod
    def _compute(self, predictions: Array, y: PyTree, weights: Array, groups: Array | None) -> Array:
        """The value, from arrays in which each row of weight 0 is a copy of one that has weight."""

    @property
    def _uses_groups(self) -> bool:
        return False

    def _rules(self, predictions: Any, y: PyTree) -> list[Rule]:
        """What the values must satisfy. They may be NumPy arrays. Raises if the shapes are wrong."""
        return []

    def _refusal(self, loss: Loss) -> str | None:
        """Why this metric cannot judge the predictions of `loss`, if it cannot."""
        return None

    def _from_model(self, loss: Loss, predictions: Any) -> Any:
        """A model's predictions in the form that this metric takes."""
        return predictions

    def _check_loss(self, loss: Loss) -> None:
        if reason := self._refusal(loss):
            raise ValueError(f"the metric {self.name} does not suit the loss {brief(loss)}: {reason}")

    def _of_data(self, loss: Loss, predictions: Array, data: Data) -> Array:
        """Inside a fit: the value on `data`, for predictions that include its offset."""
        self._check_loss(loss)
        predictions, y, weights = lax.stop_gradient(
            (self._from_model(loss, predictions), loss._metric_targets(data.y), data.weights_with_curvature())
        )
        has_weight = weights > 0
        valid = has_weight.any()
        for rule in self._rules(predictions, y):
            valid &= (rule.holds | ~per_row(has_weight, rule.holds)).all()
        return self._value(predictions, y, weights, data.groups, valid)

    def _check_targets(self, loss: Loss, data: Data) -> None:
        """Raise if the training or the validation targets are not of the kind that this metric takes."""
        for rows in (data, data.validation):
            if rows is not None and is_addressable((rows.y, rows.weights)):
                predictions = np.zeros((len(rows.weights), *loss.score_shape))
                self._check(predictions, loss._metric_targets(rows.y), rows.weights)

    def _as_cost(self, values: Array) -> Array:
        """Values of which the lowest is the best. NaN is the worst."""
        return jnp.where(jnp.isnan(values), jnp.inf, -values if self.higher_is_better else values)

    def _read_targets(self, y: PyTree, n_rows: int) -> PyTree:
        if isinstance(y, tuple) and all(np.ndim(part) for part in y):
            return tuple(self._read_targets(part, n_rows) for part in y)
        array = checks.rows("y", y, n_rows)
        try:
            return checks.as_numbers("y", array)
        except TypeError as error:
            advice = f'for labels, use je.evaluate(model, X, y, metric="{self.name}")'
            raise TypeError(f"y must hold numbers, with classes as codes from 0: {advice}") from error

    def _check(self, predictions: Any, y: PyTree, weights: Any) -> Validity:
        predictions, y, weights = jax.tree.map(checks.known, (predictions, y, weights))
        valid: Validity = True
        for name, text, holds, values in self._rules(predictions, y):
            valid &= checks.require(f"for {self.name}, {name}", text, holds | per_row(weights <= 0, holds), values)
        return valid

    def _run(self, predictions: Any, y: PyTree, weights: Any, groups: Any, valid: Validity) -> Array:
        if self._is_compiled:
            return _compiled_value(self, predictions, y, weights, groups, valid)
        return self._value(*jax.tree.map(jnp.asarray, (predictions, y, weights, groups, valid)))

    def _value(self, predictions: Array, y: PyTree, weights: Array, groups: Array | None, valid: Validity) -> Array:
        has_weight = weights > 0

        def filled(array: Array) -> Array:
            return jnp.where(per_row(has_weight, array), array, array[has_weight.argmax()][None])

        predictions, y, groups = jax.tree.map(filled, (predictions.astype(float), y, groups))
        if self._is_compiled:
            # XLA turns a ratio of means into a ratio of products of sums, which could overflow.
            weights = weights / weights.max()
        value = self._compute(predictions, y, weights, groups)
        # A product, so that gradients are NaN too.
        return value * jnp.where(valid & ~jnp.isnan(predictions).any(), 1, jnp.nan)


@bounded_jit
def _compiled_value(metric: Metric, predictions: Array, y: PyTree, weights: Array, groups: Any, valid: Any) -> Array:
    return metric._value(predictions, y, weights, groups, valid)


def _needs_x64(predictions: Any, y: PyTree, weights: Any, groups: Any) -> bool:
    """Rounding would make ties, and lose the errors of large targets. A trace cannot change its precision."""
    has_digits = any(leaf.dtype.itemsize == 8 for leaf in jax.tree.leaves((predictions, y)))
    return has_digits and is_addressable((predictions, y, weights, groups)) and not is_staged()


def allows_shifts(metric: Metric | None) -> bool:
    """Whether targets far from zero may be centred. A user's metric, such as a relative error, may read the origin."""
    return metric is None or metric._is_compiled


def may_judge_residuals(metric: Metric) -> bool:
    """Whether it takes any real targets. Of a user's metric, only the values can tell."""
    return metric._ignores_common_origin or not metric._is_compiled


def shape_error(metric: Metric, predictions: Any, y: PyTree, wanted: str) -> ValueError:
    def shapes(tree: PyTree) -> str:
        # In a fit, the number of rows includes padding.
        return " and ".join(str(("n", *leaf.shape[1:])).replace("'", "") for leaf in jax.tree.leaves(tree))

    return ValueError(f"{metric.name} needs {wanted}, but the predictions are {shapes(predictions)}, and y {shapes(y)}")


def is_finite(name: str, values: Any) -> Rule:
    return Rule(name, "finite", checks.is_finite(values), values)
