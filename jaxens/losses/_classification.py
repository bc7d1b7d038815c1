"""Losses of class labels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core import settings
from jaxens.core.likelihood import Likelihood
from jaxens.core.loss import ClassificationLoss, Loss, Traits
from jaxens.core.numerics.sums import weighted_mean
from jaxens.core.pytree import PyTree, static
from jaxens.losses._limits import MAX_SCORES

PROBABILITY_FLOOR = 1e-7


class Binary(ClassificationLoss):
    """A loss for two classes, with one score for each row."""

    domain = "0 or 1"

    @property
    def n_labels(self) -> int:
        return 2

    def admits(self, y: Array) -> Array:
        return (y == 0) | (y == 1)


class Logistic(Binary, Likelihood):
    score_per_margin = 2.0
    traits = Traits(smooth=True, curves_everywhere=True, self_concordant=True)
    domain = "from 0 to 1 (for more than two classes, use softmax)"

    def __call__(self, score: Array, y: Array) -> Array:
        # `softplus(score) - y * score` would round a confident row's loss away.
        is_positive = score > 0
        linear_part = jnp.where(is_positive, 1 - y, -y) * score
        minus_abs_score = jnp.where(is_positive, -score, score)
        return linear_part + jnp.log1p(jnp.exp(minus_abs_score))

    def for_targets(self, y: PyTree) -> Any:
        # Subclasses have losses of their own, which `MultiLabel` would replace.
        if type(self) is Logistic and getattr(y, "ndim", None) == 2 and y.shape[1] > 1:
            return MultiLabel(y.shape[1])
        return super().for_targets(y)

    def admits(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def inverse_link(self, scores: Array) -> Array:
        return jax.nn.sigmoid(scores)

    def link(self, predictions: Array) -> Array:
        return _floored_log(predictions) - _floored_log(1 - predictions)

    def statistic(self, y: Array) -> Array:
        return jnp.asarray(y, float)

    def uncertainty(self, predictions: Array, weights: Array) -> tuple[Array, Array]:
        return _decompose_entropy(jnp.stack([1 - predictions, predictions], -1), weights)

    def decide(self, predictions: Array) -> Array:
        return (predictions > 0.5).astype("int32")

    def vote(self, predictions: Array) -> Array:
        return self.decide(predictions).astype(predictions.dtype)


class MultiLabel(Logistic):
    """`logistic()` on a `y` of several columns. Each has a score of its own, and the loss is their mean."""

    traits = Logistic.traits.replace(separable=True)
    domain = "from 0 to 1, with a column for each label"

    n_outputs: int = static()

    def __call__(self, score: Array, y: Array) -> Array:
        return jnp.mean(super().__call__(score, y))

    def along(self, index: Array, score: Array, y: Array, others: None) -> Array:
        return super().__call__(score, y[index])

    @property
    def score_shape(self) -> tuple[int, ...]:
        return (self.n_outputs,)

    @property
    def _n_averaged(self) -> int:
        return self.n_outputs

    def for_targets(self, y: PyTree) -> Any:
        return Logistic().for_targets(y)

    def _strata(self, y: Array) -> None:
        """A row is in several classes at once."""
        return None

    def __repr__(self) -> str:
        return "logistic()"


class Exponential(Logistic):
    score_per_margin = 1.0

    def __call__(self, score: Array, y: Array) -> Array:
        # The masks keep a term of weight 0 from overflowing to `0 * inf`.
        positive_term = y * jnp.exp(jnp.where(y > 0, -score, 0))
        negative_term = (1 - y) * jnp.exp(jnp.where(y < 1, score, 0))
        return positive_term + negative_term

    def inverse_link(self, scores: Array) -> Array:
        return super().inverse_link(2 * scores)

    def link(self, predictions: Array) -> Array:
        return super().link(predictions) / 2


class Hinge(Binary):
    predicts_probabilities = False

    def __call__(self, score: Array, y: Array) -> Array:
        margin = (2 * y - 1) * score
        return jnp.maximum(1 - margin, 0)

    def decide(self, predictions: Array) -> Array:
        return (predictions > 0).astype("int32")

    def vote(self, predictions: Array) -> Array:
        return (2 * self.decide(predictions) - 1).astype(predictions.dtype)


class Softmax(ClassificationLoss, Likelihood):
    traits = Traits(
        smooth=True, curves_everywhere=True, self_concordant=True, couples_by_logsumexp=True, one_hot_statistic=True
    )
    domain = "a whole number from 0 to n_classes - 1"

    n_classes: int | None = static()

    def __call__(self, score: Array, y: Array) -> Array:
        # The logsumexp of all the scores would round a small loss away.
        is_target = jnp.arange(len(score)) == y
        others = jax.nn.logsumexp(jnp.where(is_target, jnp.finfo(score.dtype).min, score))
        target_score = jnp.sum(jnp.where(is_target, score, 0))
        return softplus(others - target_score)

    def along(self, index: Array, score: Array, y: Array, others: Array) -> Array:
        return softplus(jnp.where(y == index, others - score, score - others))

    @property
    def n_labels(self) -> int | None:
        return self.n_classes

    @property
    def score_shape(self) -> tuple[int, ...]:
        if self.n_classes is None:
            raise ValueError("softmax() cannot count the classes of a traced y: pass softmax(n_classes)")
        return (self.n_classes,)

    def admits(self, y: Array) -> Array:
        return (y >= 0) & (y < self.n_scores) & (y == y.round())

    def inverse_link(self, scores: Array) -> Array:
        return jax.nn.softmax(scores)

    def link(self, predictions: Array) -> Array:
        return _floored_log(predictions)

    def statistic(self, y: Array) -> Array:
        return (jnp.arange(self.n_scores) == y).astype(float)

    def uncertainty(self, predictions: Array, weights: Array) -> tuple[Array, Array]:
        return _decompose_entropy(predictions, weights)

    def decide(self, predictions: Array) -> Array:
        return predictions.argmax(-1).astype("int32")

    def vote(self, predictions: Array) -> Array:
        return jax.nn.one_hot(self.decide(predictions), self.n_scores, dtype=predictions.dtype)


def _decompose_entropy(probabilities: Array, weights: Array) -> tuple[Array, Array]:
    """The aleatoric and epistemic uncertainty: the members' mean entropy, and the mutual information."""

    def entropy(p: Array) -> Array:
        return -jnp.sum(p * _floored_log(p), -1)

    mean_entropy = weighted_mean(entropy(probabilities), weights)
    entropy_of_mean = entropy(weighted_mean(probabilities, weights))
    return mean_entropy, jnp.maximum(entropy_of_mean - mean_entropy, 0)


def softplus(x: Array) -> Array:
    """Autodiff of this form costs one `exp`, where `jax.nn.softplus` costs three and a `log`."""
    return jnp.where(x > 0, x, 0) + jnp.log1p(jnp.exp(jnp.where(x > 0, -x, x)))


def _floored_log(probabilities: Array) -> Array:
    return jnp.log(jnp.maximum(probabilities, PROBABILITY_FLOOR))


def logistic() -> Loss:
    """The log loss, or binary cross-entropy, for two classes or for several labels a row.

        loss = -y * log(p) - (1 - y) * log(1 - p),  where p = sigmoid(score)

    The positive class is the one that sorts last, `model.classes[1]`: 1, True, "yes" against "no", but "healthy"
    against "diseased". To choose it yourself, fit to `y == "diseased"`.

    Returns:
        A loss for `y` of shape `(n,)`, which holds two classes or probabilities from 0 to 1. The scores `(n,)` are
        log-odds, and the predictions `(n,)` are the probability of the positive class. A `y` of shape `(n, L)` holds
        `L` labels a row, as 0 and 1, booleans or probabilities. The scores and predictions are then `(n, L)`, and the
        loss is the mean over the labels.

    Example:
        >>> X, y = np.zeros((4, 1)), ["no", "yes", "yes", "yes"]
        >>> model = je.fit(jax.random.key(0), je.constant(), X, y, loss=je.losses.logistic())
        >>> round(float(model(X)[0]), 2)
        0.75
        >>> tags = np.array([[1, 0, 1], [1, 0, 1], [1, 1, 1], [0, 0, 1]])
        >>> model = je.fit(jax.random.key(0), je.constant(), X, tags, loss=je.losses.logistic())
        >>> je.predict_labels(model, X[:1]).tolist()
        [[1, 0, 1]]
    """
    return Logistic()


def exponential() -> Loss:
    """The exponential loss that AdaBoost minimises, for two classes.

        loss = y * exp(-score) + (1 - y) * exp(score)

    For a `y` of 0 or 1 this is `exp(-margin)`, where `margin = (2 * y - 1) * score`.

    Returns:
        A loss for `y` of shape `(n,)`, which holds two classes or probabilities from 0 to 1. The scores `(n,)` are half
        the log-odds, and the predictions `(n,)` are the probability of the second class, `sigmoid(2 * score)`.

    References:
        Friedman, Hastie and Tibshirani (2000). Additive logistic regression: a statistical view of boosting.
            *Annals of Statistics* 28(2).
    """
    return Exponential()


def hinge() -> Loss:
    """The hinge loss of support vector machines, for two classes.

        loss = max(1 - margin, 0),  where margin = (2 * y - 1) * score and y is 0 or 1

    Returns:
        A loss for `y` of shape `(n,)`, which holds two classes. The predictions `(n,)` are the scores themselves, which
        are positive for the second class. They are not probabilities.

    Example:
        >>> loss = je.losses.hinge()
        >>> float(loss(0.25, 1)), float(loss(0.25, 0))
        (0.75, 1.25)

    References:
        Cortes and Vapnik (1995). Support-vector networks. *Machine Learning* 20(3).
    """
    return Hinge()


def softmax(n_classes: int | None = None) -> Loss:
    """The log loss, or multinomial cross-entropy, for any number of classes.

        loss = logsumexp(score) - score[y]

    Args:
        n_classes: The number of classes `K`, from 2 to a million. By default they are counted among the rows of
            positive weight, so pass it if a class may be absent or if `y` is traced.

    Returns:
        A loss for `y` of shape `(n,)`, which holds class labels, or codes from 0 to `K - 1` in a JAX array. The scores
        `(n, K)` are logits, and the predictions `(n, K)` are class probabilities.

    Example:
        >>> X, y = np.zeros((4, 1)), ["a", "b", "c", "c"]
        >>> model = je.fit(jax.random.key(0), je.constant(), X, y, loss=je.losses.softmax())
        >>> [round(p, 2) for p in model(X)[0].tolist()]
        [0.25, 0.25, 0.5]
    """
    return Softmax(None if n_classes is None else settings.count("n_classes", n_classes, least=2, most=MAX_SCORES))
