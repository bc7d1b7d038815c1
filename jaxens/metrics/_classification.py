"""Metrics of classes."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.loss import ClassificationLoss, Loss
from jaxens.core.numerics.arrays import divide, take_rows
from jaxens.core.numerics.sums import total, weighted, weighted_mean
from jaxens.core.pytree import PyTree
from jaxens.metrics._metric import Metric, Rule, shape_error
from jaxens.metrics._order import Ties, sort_key, sorted_order

# An average of probabilities may round to just beyond 1.
_ROUNDING = 1e-4


class ClassMetric(Metric):
    """For two classes `(n,)`, for several classes `(n, K)` with codes `(n,)`, or for several labels `(n, L)`."""

    _needs_probabilities: ClassVar[bool] = True

    def _rules(self, predictions: Any, y: PyTree) -> list[Rule]:
        if not hasattr(y, "shape") or predictions.ndim > 2 or y.shape not in (predictions.shape, predictions.shape[:1]):
            raise shape_error(self, predictions, y, "predictions (n,) or (n, k), and y of their shape or (n,)")
        if not self._needs_probabilities or _has_several_classes(predictions, y):
            return [self._target_rule(predictions, y)]
        return [self._target_rule(predictions, y), _are_probabilities(predictions)]

    def _target_rule(self, predictions: Any, y: Any) -> Rule:
        if _has_several_classes(predictions, y):
            last = predictions.shape[1] - 1
            return Rule("y", f"a class from 0 to {last}", (y >= 0) & (y <= last) & (y == (y * 1.0).round()), y)
        hint = " (for more classes, give predictions of shape (n, K))" if y.ndim == 1 else ""
        return Rule("y", f"a class, 0 or 1{hint}", (y == 0) | (y == 1), y)

    def _refusal(self, loss: Loss) -> str | None:
        # Of a user's own loss, only the values can tell.
        if isinstance(loss, ClassificationLoss) or not loss.traits.translation_invariant:
            return None
        # Least squares on targets of 0 and 1 still puts the rows in an order.
        if self._needs_probabilities or loss.score_shape:
            return "it judges classes. Fit under logistic() or softmax(), or use rmse, mae, r2 or concordance"
        return None


def _has_several_classes(predictions: Any, y: Any) -> bool:
    return bool(predictions.ndim > y.ndim)


def _are_probabilities(predictions: Any) -> Rule:
    is_outside = (predictions < -_ROUNDING) | (predictions > 1 + _ROUNDING)
    return Rule("predictions", "probabilities, from 0 to 1", ~is_outside, predictions)


def _one_against_rest(predictions: Array, y: Array) -> tuple[Array, Array]:
    """Predictions and targets from 0 to 1, with a column for each label or class. Of two classes, only the second."""
    if not _has_several_classes(predictions, y):
        return predictions.reshape(len(y), -1), y.reshape(len(y), -1).astype(float)
    first = int(predictions.shape[1] == 2)
    return predictions[:, first:], (y[:, None] == jnp.arange(first, predictions.shape[1])[None]).astype(float)


class CurveMetric(ClassMetric):
    """The area under a curve over all thresholds, which depends only on the order of the predictions."""

    higher_is_better = True
    _needs = "positive and negative rows of every class or label"
    _needs_probabilities = False
    _sorts = True

    @abc.abstractmethod
    def _area(self, ties: Ties, positives: Array, negatives: Array) -> Array:
        """From each class's weight in each row, in ascending order of the predictions."""

    def _compute(self, predictions: Array, y: Array, weights: Array, groups: Array | None) -> Array:
        def of_column(predictions: Array, y: Array) -> Array:
            key = sort_key(predictions)
            key, positives, negatives = take_rows((key, weights * y, weights * (1 - y)), sorted_order(key))
            has_both_classes = positives.any() & negatives.any()
            return jnp.where(has_both_classes, self._area(Ties.of(key), positives, negatives), jnp.nan)

        return jax.vmap(of_column, 1)(*_one_against_rest(predictions, y)).mean()


class Auc(CurveMetric):
    """The area under the ROC curve: the chance that a positive row is predicted above a negative one.

    A tie counts a half. For several classes it is the mean of each against the rest, and for several labels the mean
    over labels. It is NaN if a class has no rows.

    Example:
        >>> float(je.metrics.auc([0.1, 0.4, 0.4, 0.8], [0, 0, 1, 1]))
        0.875
    """

    def _area(self, ties: Ties, positives: Array, negatives: Array) -> Array:
        positives, negatives = positives / total(positives), negatives / total(negatives)
        # Twice the pairs that are in order, and twice those that are not, with each tie counted once in both.
        above = ties.above(negatives)
        below = ties.below(negatives)
        tied = jnp.maximum(ties.at_least(negatives) - above, 0)
        right, wrong = total(positives * (2 * below + tied)), total(positives * (2 * above + tied))
        return right / (right + wrong)


class AveragePrecision(CurveMetric):
    """The area under the precision-recall curve: the mean, over the positive rows, of the precision at each.

    Tied rows pass a threshold together. For several classes it is the mean of each against the rest, and for several
    labels the mean over labels. It is NaN if a class has no rows.

    Example:
        >>> float(je.metrics.average_precision([0.1, 0.4, 0.8, 0.9], [1, 0, 0, 1]))
        0.75
    """

    def _area(self, ties: Ties, positives: Array, negatives: Array) -> Array:
        true_positives = ties.at_least(positives)
        return weighted_mean(divide(true_positives, true_positives + ties.at_least(negatives)), positives)


class LabelMetric(ClassMetric):
    """It judges the labels that `predict_labels` would give."""

    higher_is_better = True

    def _from_model(self, loss: Loss, predictions: Any) -> Any:
        if isinstance(loss, ClassificationLoss) and not loss.predicts_probabilities:
            return jnp.where(jnp.isnan(predictions), jnp.nan, loss.decide(predictions))
        return predictions


def _decided(predictions: Array, y: Array) -> Array:
    return predictions.argmax(1) if _has_several_classes(predictions, y) else (predictions > 0.5).astype(int)


class Accuracy(LabelMetric):
    """The share of rows whose most probable class is right. With several labels, all of a row's must be right.

    Example:
        >>> float(je.metrics.accuracy([0.1, 0.6, 0.7, 0.8], [0, 0, 1, 1]))
        0.75
    """

    def _compute(self, predictions: Array, y: Array, weights: Array, groups: Array | None) -> Array:
        is_right = (_decided(predictions, y) == y).reshape(len(y), -1).all(1)
        return weighted_mean(is_right.astype(float), weights)


class F1(LabelMetric):
    """The harmonic mean of precision and recall for the positive class, at a probability of 0.5.

    For several classes or labels it is their mean, the macro F1, over those that occur or are predicted. It is NaN if
    no row is positive.

    Example:
        >>> float(je.metrics.f1([0.1, 0.6, 0.7, 0.8], [0, 0, 1, 1]))
        0.8
    """

    _needs = "a positive row"

    def _compute(self, predictions: Array, y: Array, weights: Array, groups: Array | None) -> Array:
        decided = _decided(predictions, y)
        if _has_several_classes(predictions, y):
            decided = jax.nn.one_hot(decided, predictions.shape[1])
        decided, y = _one_against_rest(decided, y)
        values = total(weighted(decided * y, weights)) / total(weighted((decided + y) / 2, weights))
        return jnp.where(y.any(), jnp.nanmean(values), jnp.nan)


class Brier(ClassMetric):
    """The mean squared error of probabilities. Lower is better.

    For more than two classes the squares are summed over the classes, and for several labels they are averaged. With
    two classes or several labels, `y` may hold probabilities.

    Example:
        >>> float(je.metrics.brier([0.25, 0.75], [0, 1]))
        0.0625
    """

    higher_is_better = False

    def _rules(self, predictions: Any, y: PyTree) -> list[Rule]:
        targets, *_ = super()._rules(predictions, y)
        if not _has_several_classes(predictions, y):
            targets = Rule("y", "from 0 to 1", (y >= 0) & (y <= 1), y)
        return [targets, _are_probabilities(predictions)]

    def _refusal(self, loss: Loss) -> str | None:
        if isinstance(loss, ClassificationLoss) and not loss.predicts_probabilities:
            return "it needs probabilities. Use auc or accuracy, or calibrate the model"
        return super()._refusal(loss)

    def _compute(self, predictions: Array, y: Array, weights: Array, groups: Array | None) -> Array:
        errors = weighted_mean(jnp.square(jnp.subtract(*_one_against_rest(predictions, y))), weights)
        return errors.sum() if _has_several_classes(predictions, y) else errors.mean()


auc = Auc()
average_precision = AveragePrecision()
accuracy = Accuracy()
f1 = F1()
brier = Brier()
