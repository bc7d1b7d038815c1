"""The loss protocol."""

import abc
import dataclasses
import math
from functools import singledispatch
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.numerics.arrays import per_row
from jaxens.core.numerics.segments import Row, SegmentSum, exact_segment_means, segment_weights
from jaxens.core.numerics.sums import weighted_mean, weighted_mean_or_zero
from jaxens.core.pytree import PyTree, Spec, is_built_in
from jaxens.core.solvers.minimize import minimize


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What is known of a loss, beyond its values. The defaults claim nothing, and are right for any loss of one row.

    Attributes:
        smooth: There are no kinks, so one evaluation of the gradient is enough.
        curves_everywhere: There are no straight pieces, on which Newton's method would be blind.
        quadratic: The loss is a quadratic function of the scores, so a Newton step is exact.
        self_concordant: Along each score it is convex, and the third derivative is no larger than the second.
        separable: The loss is a sum of one term for each score. Such a loss defines `along`.
        couples_by_logsumexp: Each score depends on the others only through their logsumexp. It too defines `along`.
        couples_rows: Only `mean` is defined: there is no loss of one row.
        sees_unweighted_rows: Rows of weight 0 may change the result, so a fit must not be padded with them.
        translation_invariant: Adding a constant to `y` only moves the predictions, as `translate` does.
        one_hot_statistic: `statistic` is the one-hot code of a class, so a tree can count labels in its place.
        keeps_integer_targets: An integer or boolean `y` reaches the loss as it is, not as floats.
    """

    smooth: bool = False
    curves_everywhere: bool = False
    quadratic: bool = False
    self_concordant: bool = False
    separable: bool = False
    couples_by_logsumexp: bool = False
    couples_rows: bool = False
    sees_unweighted_rows: bool = False
    translation_invariant: bool = False
    one_hot_statistic: bool = False
    keeps_integer_targets: bool = False

    def replace(self, **changes: bool) -> Self:
        """A copy with the given fields changed."""
        return dataclasses.replace(self, **changes)


class Strata(NamedTuple):
    """Each row's stratum, as int32 `codes` from 0 to `n_strata - 1`."""

    codes: Array
    n_strata: int


class Loss(Spec, abc.ABC):
    """A task: what one row's score costs, and what a score means.

    A subclass is a frozen dataclass and a pytree. Only `__call__` is required, and autodiff gives its derivatives.

    Attributes:
        traits: What is known of the loss's shape, from which the solvers choose their short cuts.
        min_leaf_weight: The default for trees under this loss.
        domain: The targets that `admits` accepts, in words.

    Example:
        >>> class LogCosh(je.losses.Loss):
        ...     traits = je.losses.Traits(smooth=True)
        ...     def __call__(self, score, y):
        ...         return jnp.logaddexp(score - y, y - score)
        >>> X, y = np.zeros((3, 1)), np.array([1.0, 2.0, 3.0])
        >>> je.fit(jax.random.key(0), je.constant(), X, y, loss=LogCosh())(X[:1]).round(3).tolist()
        [2.0]
    """

    traits: ClassVar[Traits] = Traits()
    min_leaf_weight: ClassVar[float] = 1.0
    domain: ClassVar[str] = "finite"

    @abc.abstractmethod
    def __call__(self, score: Array, y: PyTree) -> Array:
        """One row's loss, a scalar."""

    def mean(self, scores: Array, y: PyTree, weights: Array) -> Array:
        """The weighted mean loss of many rows."""
        return weighted_mean(jax.vmap(self)(scores, y), weights)

    def along(self, index: Array, score: Array, y: PyTree, others: Any) -> Array:
        """One row's loss as a function of one of several scores, up to a constant and a positive factor.

        `others` is None if the loss is `separable`, their logsumexp if it couples by that, and else all the scores.
        """
        return self(jnp.where(jnp.arange(self.n_scores) == index, score, others), y)

    # Scores and predictions.

    @property
    def score_shape(self) -> tuple[int, ...]:
        """The shape of one row's score and prediction: `()` or `(n_scores,)`."""
        return ()

    @property
    def n_scores(self) -> int:
        """How many scores one row has."""
        return math.prod(self.score_shape)

    def inverse_link(self, scores: Array) -> Array:
        """Scores to predictions, for any leading axes."""
        return scores

    def link(self, predictions: Array) -> Array:
        """Predictions to finite scores, for any leading axes."""
        return predictions

    def pool(self, predictions: Array, weights: Array) -> Array:
        """Combine predictions along their first axis."""
        return weighted_mean(predictions, weights)

    def translate(self, predictions: Array, shift: Any) -> Array:
        """Predictions or scores for targets moved by `shift`. Both may be NumPy arrays."""
        return predictions + shift[(None,) * (predictions.ndim - shift.ndim)]

    # Targets.

    def for_targets(self, y: PyTree) -> Self:
        """This loss, with whatever the shape of `y` decides. Raises if it cannot take that shape."""
        if not hasattr(y, "shape") or y.ndim != 1:
            raise ValueError(f"y must have shape (n,) under {self}, got {jax.tree.map(jnp.shape, y)}")
        return self

    def restricted(self, y: PyTree) -> PyTree:
        """The arrays of `y` that `admits` judges."""
        return y

    def admits(self, y: Any) -> Array:
        """Whether each finite target is in the loss's domain. `y` may be a NumPy array."""
        return y == y

    # The best constant, which is otherwise found by a search.

    def statistic(self, y: PyTree) -> Array | None:
        """The function of one target whose weighted mean is the best constant prediction, if there is one."""
        return None

    def closed_form(self, group_sum: SegmentSum, y: PyTree, has_offset: bool) -> Array | None:
        """Each segment's best constant prediction, or None if it takes a search. `y` is any one target."""
        if has_offset or self.statistic(y) is None:
            return None
        means = exact_segment_means(group_sum, lambda row: jnp.asarray(self.statistic(row.y)))
        return means.reshape(-1, *self.score_shape)

    def _row_wise_surrogate(
        self, y: PyTree, weights: Array, offset: Array | None
    ) -> tuple["Loss", PyTree, Array | None]:
        """A loss of single rows, with its targets and offset, that stands in for this one in a tree on its own."""
        return self, y, offset

    def _row_derivatives(self, scores: Array, y: PyTree, weights: Array) -> tuple[Array, Array] | None:
        """For coupled rows: the total loss's gradient and Hessian diagonal over the weights, if both are cheap."""
        return None

    def _queries(self, y: PyTree) -> Array | None:
        """If rows are coupled only within queries, their codes."""
        return None

    def _strata(self, y: PyTree) -> Strata | None:
        """The classes or events whose proportions a holdout should keep, if there are any."""
        return None

    def _metric_targets(self, y: PyTree) -> PyTree:
        """The targets as a metric should see them, without whatever else the loss keeps in `y`."""
        return y

    if not TYPE_CHECKING:
        # Hidden from mypy, so that the library itself cannot lean on the names of release 0.1.

        def __init_subclass__(cls):
            super().__init_subclass__()
            if not is_built_in(cls):
                import_module("jaxens.core.compatibility").adapt_loss_class(cls)

        def __getattr__(self, name):
            return import_module("jaxens.core.compatibility").former_loss_member(self, name)


class ClassificationLoss(Loss):
    """A loss whose `y` holds class codes from 0 to `n_labels - 1`.

    Attributes:
        score_per_margin: The score for a margin of 1 under AdaBoost's exponential loss.
        predicts_probabilities: Otherwise it predicts margins.
    """

    score_per_margin: ClassVar[float] = 1.0
    predicts_probabilities: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def n_labels(self) -> int | None:
        """The number of classes, or None until they have been counted."""

    @abc.abstractmethod
    def decide(self, predictions: Array) -> Array:
        """The predicted class codes. A tie goes to the lowest."""

    @abc.abstractmethod
    def vote(self, predictions: Array) -> Array:
        """Predictions that put everything on the decided class."""

    def _strata(self, y: Array) -> Strata | None:
        return Strata(jnp.round(y).astype(jnp.int32), self.n_labels or 2)


def is_multilabel(loss: Loss) -> bool:
    """Whether each score is a binary task of its own, so that `y` and the labels have a column for each."""
    return isinstance(loss, ClassificationLoss) and loss.traits.separable and bool(loss.score_shape)


def has_identity_link(loss: Loss) -> bool:
    """Whether its scores are known to be its predictions."""
    return type(loss).inverse_link is Loss.inverse_link


def pools_by_mean(loss: Loss) -> bool:
    """Whether `pool` is known to be the weighted mean."""
    return type(loss).pool is Loss.pool


def as_votes(loss: ClassificationLoss, predictions: Array) -> Array:
    """Class predictions that put everything on the decided class. NaN stays NaN."""
    return jnp.where(jnp.isnan(predictions), jnp.nan, loss.vote(predictions))


# These three dispatch only so that `compatibility` can honour a subclass that overrides them as methods.


@singledispatch
def add_offset(loss: Loss, predictions: Array, offset: Array | None) -> Array:
    """The predictions once `offset` is added to their scores."""
    return predictions if offset is None else loss.inverse_link(loss.link(predictions) + offset)


@singledispatch
def losses_of_predictions(loss: Loss, predictions: Array, y: PyTree, offset: Array | None) -> Array:
    """Each row's loss, from predictions that leave out the offset."""
    return jax.vmap(loss)(Row(y, offset).score(loss.link(predictions)), y)


@singledispatch
def mean_loss_of_predictions(loss: Loss, predictions: Array, y: PyTree, offset: Array | None, weights: Array) -> Array:
    if loss.traits.couples_rows:
        return loss.mean(Row(y, offset).score(loss.link(predictions)), y, weights)
    return weighted_mean_or_zero(losses_of_predictions(loss, predictions, y, offset), weights)


def best_constants(
    loss: Loss, segment_sum: SegmentSum, y: PyTree, has_offset: bool, *, as_scores: bool, differentiable: bool = True
) -> Array:
    """Each segment's minimiser of the loss, as a prediction or a score. `y` holds all the rows' targets."""
    predictions = loss.closed_form(segment_sum, jax.tree.map(lambda leaf: leaf[0], y), has_offset)
    if predictions is not None:
        return loss.link(predictions) if as_scores else predictions
    start = search_start(loss, segment_sum, y)
    scores = minimize(loss, segment_sum, start, separable=loss.traits.separable, differentiable=differentiable)
    return scores if as_scores else loss.inverse_link(scores)


def search_start(loss: Loss, segment_sum: SegmentSum, y: PyTree) -> Array:
    """0, or the mean target where that is better: far from the data a bounded loss has no slope to follow."""
    zero = jnp.zeros(jax.eval_shape(lambda: segment_weights(segment_sum)).shape + loss.score_shape)
    if not isinstance(y, jax.Array) or y.shape[1:] != loss.score_shape:
        return zero
    mean = exact_segment_means(segment_sum, lambda row: row.y).reshape(zero.shape)

    def both_losses(mean: Array, row: PyTree) -> Array:
        return jnp.stack([loss(row.score(mean), row.y), loss(row.score(jnp.zeros_like(mean)), row.y)])

    at_mean, at_zero = segment_sum(both_losses, mean).T
    return jnp.where(per_row((at_mean < at_zero) | jnp.isnan(at_zero), mean), mean, 0)
