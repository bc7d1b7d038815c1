"""Meta-learners that take a weighted average of members. Their `X` is the predictions, (rows, members, ...)."""

import abc
import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss, add_offset, losses_of_predictions, mean_loss_of_predictions
from jaxens.core.numerics.arrays import divide, take_rows
from jaxens.core.pytree import PyTree, Struct, format_call, static
from jaxens.core.settings import Number
from jaxens.metrics._metric import Metric
from jaxens.metrics._names import checked_metric


class FittedBlend(Struct):
    """Weights that add up to 1, and each member's own mean loss and, if a metric chose them, its value."""

    member_weights: Array
    member_losses: Array
    loss: Loss
    member_metrics: Array | None = None


class MetaLearner(Learner):
    """A learner whose features are members' predictions, of shape (rows, members, ...)."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            combines_members=True, honours_offset=True, honours_curvature=True, shards_rows=True, ignores_padding=True
        )


class Combiner(MetaLearner):
    """A meta-learner that predicts a weighted average. A subclass chooses the weights."""

    @abc.abstractmethod
    def fit_weights(self, key: Array, data: Data, loss: Loss, member_losses: Array) -> Array:
        """The members' weights, on any scale. `member_losses` has each member's mean loss."""

    @property
    def skips_failures(self) -> bool:
        """Whether a member whose loss is not finite is skipped. Otherwise it makes the fit fail."""
        return False

    def fit(self, key: Array, prepared: None, data: Data, loss: Loss) -> FittedBlend:
        if data.X.shape[2:] != loss.score_shape:
            wanted = ", ".join(map(str, ("rows", "members", *loss.score_shape)))
            raise ValueError(f"under {loss}, {self} needs predictions of shape ({wanted}), got {data.X.shape}")
        member_losses = mean_losses(data, loss)
        weights = self.fit_weights(key, data, loss, member_losses)
        is_finite = jnp.isfinite(member_losses)
        is_usable = is_finite.any() if self.skips_failures else is_finite.all()
        return FittedBlend(jnp.where(is_usable, weights / weights.sum(), jnp.nan), member_losses, loss)

    def check_fit(self, params: FittedBlend, data: Data, loss: Loss) -> None:
        if np.isnan(np.asarray(params.member_weights)).any():
            # `params` may be a stack of fits, so the members are on the last axis.
            *_, positions = np.nonzero(~np.isfinite(np.asarray(params.member_losses)))
            failed = np.unique(positions).tolist()
            raise FloatingPointError(f"the predictions of the members {failed}, or their losses, are NaN or infinite")

    def predict(self, params: FittedBlend, X: Array) -> Array:
        return blend(params.loss, X, params.member_weights)


def blend(loss: Loss, X: Array, weights: Array) -> Array:
    """The weighted average, as the loss defines it, of predictions of shape (rows, members, ...)."""
    return loss.pool(jnp.moveaxis(X, 1, 0), weights)


def _mean_loss(data: Data, loss: Loss, predictions: Array) -> Array:
    return mean_loss_of_predictions(loss, predictions, data.y, data.offset, data.weights_with_curvature())


def mean_losses(data: Data, loss: Loss) -> Array:
    """Each member's mean loss: (members,)."""
    return jax.vmap(partial(_mean_loss, data, loss), in_axes=1)(data.X)


def row_losses(data: Data, loss: Loss) -> Array:
    """Each member's loss on each row: (rows, members)."""

    def of_member(predictions: Array) -> Array:
        return losses_of_predictions(loss, predictions, data.y, data.offset)

    return jax.vmap(of_member, in_axes=1, out_axes=1)(data.X)


class Chooser(Combiner):
    """A combiner that compares candidates by a metric, with ties broken by the loss, or else by the loss alone."""

    metric: Metric | None = dataclasses.field(default=None, kw_only=True)

    def fit(self, key: Array, prepared: None, data: Data, loss: Loss) -> FittedBlend:
        fitted = super().fit(key, prepared, data, loss)
        values = self._member_metrics(data, loss)
        if values is None:
            return fitted
        weights = jnp.where(jnp.isnan(values).all(), jnp.nan, fitted.member_weights)
        return fitted.replace(member_weights=weights, member_metrics=values)

    def check_fit(self, params: FittedBlend, data: Data, loss: Loss) -> None:
        if self.metric is not None:
            has_no_value = np.isnan(np.asarray(params.member_metrics)).all(-1)
            if (has_no_value & np.isfinite(np.asarray(params.member_losses)).any(-1)).any():
                self.metric._check_targets(loss, data)
                raise ValueError(
                    f"{self.metric.name} is undefined on the held-out rows, so it cannot choose among the members: it "
                    f"needs {self.metric._needs}"
                )
        super().check_fit(params, data, loss)

    def _metric_of(self, data: Data, loss: Loss, predictions: Array) -> Array | None:
        if self.metric is None:
            return None
        return self.metric._of_data(loss, add_offset(loss, predictions, data.offset), data)

    def _member_metrics(self, data: Data, loss: Loss) -> Array | None:
        if self.metric is None:
            return None
        values: Array = lax.map(partial(self._metric_of, data, loss), jnp.moveaxis(data.X, 1, 0))
        return values

    def _best(self, losses: Array, values: Array | None) -> Array:
        """The position of the best candidate, from their losses and the metric's values."""
        if self.metric is None or values is None:
            return losses.argmin()
        costs = jnp.where(jnp.isfinite(losses), self.metric._as_cost(values), jnp.inf)
        return jnp.where(costs == costs.min(), losses, jnp.inf).argmin()


class Best(Chooser):
    """All the weight on the best member."""

    @property
    def skips_failures(self) -> bool:
        return True

    def fit_weights(self, key: Array, data: Data, loss: Loss, member_losses: Array) -> Array:
        losses = jnp.where(jnp.isfinite(member_losses), member_losses, jnp.inf)
        return (jnp.arange(len(losses)) == self._best(losses, self._member_metrics(data, loss))).astype(float)


class Greedy(Chooser):
    n_rounds: int = static(default=50)

    def fit_weights(self, key: Array, data: Data, loss: Loss, member_losses: Array) -> Array:
        data, loss = lax.stop_gradient((data, loss))
        predictions = jnp.moveaxis(data.X, 1, 0)

        def add_best_member(counts: Array, _: None) -> tuple[Array, PyTree]:
            """`counts` says how often each member has been chosen."""
            # Before the first choice, the average is a placeholder that gets weight 0 below.
            average = loss.pool(predictions, jnp.where(counts.any(), counts, 1))

            def after_adding(candidate: Array) -> tuple[Array, Array | None]:
                pooled = loss.pool(jnp.stack([average, candidate]), jnp.stack([counts.sum(), 1]))
                return _mean_loss(data, loss, pooled), self._metric_of(data, loss, pooled)

            losses_and_values = lax.map(after_adding, predictions)
            best = self._best(*losses_and_values)
            counts = counts.at[best].add(1)
            return counts, (counts, take_rows(losses_and_values, best))

        no_counts = jnp.zeros(len(predictions))
        _, (counts_by_round, by_round) = lax.scan(add_best_member, no_counts, length=self.n_rounds)
        return counts_by_round[self._best(*by_round)]

    def __repr__(self) -> str:
        return format_call(greedy, n_rounds=self.n_rounds, metric=self.metric)


class InverseError(Combiner):
    power: Array | float = 1.0

    def fit_weights(self, key: Array, data: Data, loss: Loss, member_losses: Array) -> Array:
        min_loss = member_losses.min()
        is_perfect = member_losses == 0
        # Ratios to the lowest loss are at most 1, so the power cannot overflow.
        ratios = jnp.where(min_loss == 0, 1, divide(min_loss, member_losses))
        weights = ratios**self.power
        # Members with a loss of 0 share all the weight.
        weights = jnp.where(min_loss == 0, is_perfect, weights)
        return jnp.where(min_loss < 0, jnp.nan, weights)

    def check_fit(self, params: FittedBlend, data: Data, loss: Loss) -> None:
        if (np.asarray(params.member_losses) < 0).any():
            raise ValueError(f"a member's mean loss under {loss} is negative, so it has no inverse: use simplex()")
        super().check_fit(params, data, loss)


@factory
def greedy(*, n_rounds: int = 50, metric: Metric | str | None = None) -> Learner:
    """Ensemble selection: a meta-learner that chooses members by forward selection with replacement.

    Each round adds the member that gives the average the lowest loss, and the best round is kept. A member's weight is
    the fraction of the rounds up to that one in which it was chosen. Most members get no weight.

    Args:
        n_rounds: The number of rounds, and so the maximum number of members in the average, counting repeats.
        metric: One of `metrics`, or its name, to choose by in place of the loss. The loss then breaks ties.

    Returns:
        A learner for an `X` of shape `(n, members, ...)`. Its parameters have `member_weights`, which sum to 1, each
        member's mean loss in `member_losses`, and its value of any `metric` in `member_metrics`, all `(members,)`.

    Example:
        >>> X, y = np.array([[0.0, 4.0, 9.0], [4.0, 0.0, 9.0]]), np.array([1.0, 3.0])
        >>> je.fit(jax.random.key(0), je.greedy(n_rounds=4), X, y).params.member_weights.tolist()
        [0.75, 0.25, 0.0]

    References:
        Caruana, Niculescu-Mizil, Crew and Ksikes (2004). Ensemble selection from libraries of models. ICML.
    """
    return Greedy(settings.count("n_rounds", n_rounds, most=10**6), metric=checked_metric(metric))


@factory
def inverse_error(*, power: Number = 1.0) -> Learner:
    """A meta-learner that weights each member in proportion to `1 / mean_loss ** power`.

    Unlike a posterior, the weights do not sharpen with more rows, so a poor member always keeps some weight. The
    exception is that members with a loss of 0 share all of it. A negative mean loss is an error.

    Args:
        power: How strongly a lower loss is preferred. It must not be negative, and 0 gives equal weights.

    Returns:
        A learner for an `X` of shape `(n, members, ...)`. Its parameters have `member_weights`, which sum to 1, and
        each member's mean loss in `member_losses`, both of shape `(members,)`.

    Example:
        >>> X, y = np.array([[1.0, 2.0], [-1.0, -2.0]]), np.zeros(2)
        >>> je.fit(jax.random.key(0), je.inverse_error(), X, y).params.member_weights
        Array([0.8, 0.2], dtype=float32)
    """
    return InverseError(settings.non_negative("power", power))
