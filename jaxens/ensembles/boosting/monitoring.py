"""What a booster measures after each round, and which round early stopping takes for the best."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.data import Data
from jaxens.core.loss import Loss
from jaxens.core.mesh import current_layout
from jaxens.core.numerics.arrays import take_rows, true_positions
from jaxens.metrics._metric import Metric
from jaxens.sampling._folds import Folds

# With fewer rows, gathering the held-out ones saves less time than it takes to compile.
_MIN_ROWS_TO_GATHER = 4096


class Measures(NamedTuple):
    """Of one round or of each. A metric may cost a sort, so the training rows get one only if there are no others."""

    train_loss: Array
    validation_loss: Array | None
    train_metric: Array | None
    validation_metric: Array | None


class Standing(NamedTuple):
    """How good a round is. `cost` is the metric, turned so that lower is better, or None if there is no metric."""

    loss: Array
    cost: Array | None = None

    def beats(self, other: "Standing") -> Array:
        """By the metric and, on a plateau such as accuracy's, by the loss."""
        if self.cost is None or other.cost is None:
            return self.loss < other.loss
        return (self.cost < other.cost) | ((self.cost == other.cost) & (self.loss < other.loss))


def measure(loss: Loss, metric: Metric | None, scores: list[Array], data: Data, held_out: Folds | None) -> Measures:
    """`scores` has those of the training rows, and then those of any validation rows."""

    def mean_loss(scores: Array, dataset: Data) -> Array:
        return loss.mean(scores, dataset.y, dataset.weights_with_curvature())

    def metric_of(scores: Array, dataset: Data) -> Array | None:
        return None if metric is None else metric._of_data(loss, loss.inverse_link(scores), dataset)

    train_loss = mean_loss(scores[0], data)
    if data.validation is not None:
        return Measures(train_loss, mean_loss(scores[1], data.validation), None, metric_of(scores[1], data.validation))
    if held_out is None:
        return Measures(train_loss, None, metric_of(scores[0], data), None)
    has_rows = held_out.test.any()
    held_out_data = data.replace(weights=jnp.where(has_rows, held_out.test[0], data.weights))
    held_out_loss = jnp.where(has_rows, mean_loss(scores[0], held_out_data), jnp.nan)
    if metric is None:
        return Measures(train_loss, held_out_loss, None, None)
    held_out_metric = _metric_of_few_rows(metric, loss, scores[0], held_out_data)
    return Measures(train_loss, held_out_loss, None, jnp.where(has_rows, held_out_metric, jnp.nan))


def _metric_of_few_rows(metric: Metric, loss: Loss, scores: Array, data: Data) -> Array:
    """Where at most a quarter of the rows have weight, as in most holdouts, the others are not sorted."""

    def of_rows(scores: Array, data: Data) -> Array:
        return metric._of_data(loss, loss.inverse_link(scores), data)

    if not metric._sorts or len(scores) < _MIN_ROWS_TO_GATHER or current_layout.value is not None:
        return of_rows(scores, data)
    capacity = len(scores) // 4
    positions, n_rows = true_positions(data.weights > 0, capacity)

    def of_gathered_rows() -> Array:
        few = take_rows(data.replace(kinds=None, line_search=None), positions)
        weights = jnp.where(jnp.arange(capacity) < n_rows, few.weights, 0)
        return of_rows(take_rows(scores, positions), few.replace(weights=weights))

    return lax.cond(n_rows <= capacity, of_gathered_rows, lambda: of_rows(scores, data))


def standing(metric: Metric | None, measures: Measures, held_out: Folds | None) -> Standing:
    """On the held-out rows or, if there are none, by the training loss."""
    if measures.validation_loss is None:
        return Standing(measures.train_loss)
    loss = measures.validation_loss
    if held_out is not None:
        loss = jnp.where(held_out.test.any(), loss, measures.train_loss)
    if metric is None or measures.validation_metric is None:
        return Standing(loss)
    return Standing(loss, metric._as_cost(measures.validation_metric))
