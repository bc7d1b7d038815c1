"""AdaBoost for two classes, SAMME for more, and AdaBoost.R2 for regression."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.blocks import map_row_blocks
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.interfaces import MemberStack, Reweighting, Staged
from jaxens.core.learner import Learner, checked_learner, predict_by_row
from jaxens.core.loss import ClassificationLoss, Loss, is_multilabel, losses_of_predictions
from jaxens.core.messages import warn
from jaxens.core.numerics.arrays import divide, pad_rows, per_row, take_rows
from jaxens.core.numerics.sums import total, weighted, weighted_mean_or_zero
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Struct, brief, static
from jaxens.core.refitting import Refitting
from jaxens.core.settings import Number
from jaxens.core.stepping import scan_until
from jaxens.ensembles.homogeneous import HomogeneousEnsemble
from jaxens.ensembles.warm_start import check_same_structure, splice, splice_history
from jaxens.losses._regression import SquaredError

STOP_REASONS = ("all rounds ran", "a member was perfect", "a member was no better than chance", "a member gave NaN")
_RUNNING, _PERFECT, _CHANCE, _FAILED = range(4)
_LEAST_ERROR = 1e-10
_LEAST_WEIGHT = 1e-25
_MOST_UNLUCKY_DRAWS = 10
_MAX_ROUNDS = 10**7


class FittedVotes(Struct):
    """An AdaBoost model.

    Attributes:
        members: The base learner's parameters, stacked. Rounds after the stop may be left out.
        errors: (n_rounds,), each member's weighted error, and NaN for rounds not run.
        alphas: (n_rounds,), each member's estimator weight, and 0 for one that was dropped or not fitted.
        rounds_run: The number of rounds fitted.
        stop: An index into `STOP_REASONS`.
        prior: What is predicted if every member has weight 0.
    """

    members: PyTree
    errors: Array
    alphas: Array
    rounds_run: Array
    stop: Array
    prior: Array
    loss: Loss

    @property
    def member_weights(self) -> Array:
        return self.alphas

    @property
    def stop_reason(self) -> str:
        return STOP_REASONS[int(self.stop)]

    @bounded_jit
    def followed_by(self, later: "FittedVotes") -> "FittedVotes":
        """This model with `later`'s rounds appended, for a warm start."""
        at = self.rounds_run
        return later.replace(
            members=splice(self.members, later.members, at),
            errors=splice_history(self.errors, later.errors, at, jnp.nan),
            alphas=splice_history(self.alphas, later.alphas, at, 0),
            rounds_run=at + later.rounds_run,
        )


class _State(NamedTuple):
    """The state between rounds.

    Attributes:
        log_factors: (rows,), the log of the factor on each row's sample weight. As logarithms, they neither overflow
            nor underflow in any number of rounds.
        rounds_at_chance: How many consecutive members, up to the latest, were no better than chance.
        stop: An index into `STOP_REASONS`.
    """

    key: Array
    log_factors: Array
    rounds_at_chance: Array
    rounds_run: Array
    stop: Array


class Adaboost(HomogeneousEnsemble, Staged, Reweighting):
    """A step is a round. `earlier` is the model that a warm start continues."""

    n_rounds: int = static()
    learning_rate: Array | float = 1.0
    earlier: FittedVotes | None = None

    may_stop_early = True

    @property
    def capabilities(self) -> Capabilities:
        return super().capabilities.replace(honours_offset=False, honours_curvature=True, refits_leaves=False)

    def warm_start_from(self, earlier: Any, params: FittedVotes) -> tuple[Learner, Learner]:
        check_same_structure(self.learner, earlier.learner)
        combined = self.replace(n_rounds=earlier.n_rounds + self.n_rounds)
        return self.replace(earlier=params), combined

    def count_steps(self, data: Data) -> int:
        return self.n_rounds

    def is_done(self, state: _State) -> Array:
        return (state.stop != _RUNNING) | (state.rounds_run >= self.n_rounds)

    def init(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> _State:
        if is_multilabel(loss):
            raise ValueError("use boosting, or fit each column of y apart: adaboost takes one label a row")
        state = _State(
            key=key,
            log_factors=jnp.zeros_like(data.weights),
            rounds_at_chance=jnp.int32(0),
            rounds_run=jnp.int32(0),
            stop=jnp.int32(_RUNNING),
        )
        if self.earlier is None:
            return state
        stop = jnp.where(self.earlier.stop == _FAILED, jnp.int32(_FAILED), state.stop)
        log_factors, _ = self._replay(self.earlier, data)
        return state._replace(log_factors=log_factors, stop=stop)

    def steps(self, state: _State, indices: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[_State, PyTree]:
        return scan_until(self.is_done, partial(self._round, prepared, data, loss), state, indices)

    def _round(self, prepared: PyTree, data: Data, loss: Loss, state: _State, index: Array) -> tuple[_State, PyTree]:
        number = index if self.earlier is None else index + self.earlier.rounds_run
        key = jax.random.fold_in(state.key, number)

        # 1. Fit a member to the rows' current weights.
        weights = _current_weights(data, state.log_factors)
        reweighted = data.replace(weights=weights, curvature=None, line_search=None)
        member, predictions = self.learner.fit_predict(key, prepared, reweighted, loss)

        # 2. Take its weighted error.
        row_errors = _row_errors(loss, predictions, data)
        error = weighted_mean_or_zero(row_errors, weights)

        # 3. Its estimator weight, alpha, is the log of its odds over chance.
        odds = jnp.maximum(1 - error, _LEAST_ERROR) / jnp.maximum(error, _LEAST_ERROR) * (_count_classes(loss) - 1)
        # Reweighting puts the last member exactly at chance, where rounding must not pass it as better.
        is_at_chance = odds <= 1 + 1e-5
        alpha = jnp.where(is_at_chance, 0, self.learning_rate * jnp.log(odds) / _alpha_divisor(loss))
        if not isinstance(loss, ClassificationLoss):
            # A regressor whose errors are merely even is still better than a constant.
            alpha = jnp.where(is_at_chance & (number == 0), _LEAST_ERROR, alpha)

        # 4. Raise the weights of the rows that it got wrong.
        log_factors = _reweight(state.log_factors, row_errors, alpha, loss, data)

        # Stop after a member that failed, was at chance or was perfect. One that resamples may only have been unlucky.
        is_finite = jnp.isfinite(weighted(predictions, weights)).all() & jnp.isfinite(error)
        rounds_at_chance = jnp.where(is_at_chance, state.rounds_at_chance + 1, 0)
        resamples = jnp.any(self.learner.row_weights(jax.random.clone(key), reweighted, loss) != weights)
        may_retry = resamples & (rounds_at_chance < _MOST_UNLUCKY_DRAWS)
        is_perfect = ~jnp.any((row_errors > 0) & (weights > 0))
        stop = jnp.select([~is_finite, is_at_chance & ~may_retry, is_perfect], [_FAILED, _CHANCE, _PERFECT], _RUNNING)
        state = _State(state.key, log_factors, rounds_at_chance, index + 1, stop.astype(jnp.int32))
        return state, (member, error, jnp.where(is_finite, alpha, jnp.nan))

    def _refit(self, key: Array, params: FittedVotes, data: Data, loss: Loss) -> FittedVotes:
        """Every round is run again. A member that is now at chance gets weight 0, and the later ones still count."""

        def refit_round(state: _State, index: Array) -> tuple[_State, PyTree]:
            refitting = self.replace(learner=Refitting(self.learner, take_rows(params.members, index)))
            return refitting._round(None, data, loss, state, index)

        def is_done(state: _State) -> Array:
            return (state.stop == _FAILED) | (state.rounds_run >= params.rounds_run)

        rounds = jnp.arange(len(jax.tree.leaves(params.members)[0]), dtype=jnp.int32)
        state, outputs = scan_until(is_done, refit_round, self.init(key, None, data, loss), rounds)
        return self.finish(
            state._replace(stop=jnp.where(state.stop == _FAILED, _FAILED, params.stop)), outputs, data, loss
        )

    def finish(self, state: _State, outputs: PyTree, data: Data, loss: Loss) -> FittedVotes:
        members, errors, alphas = outputs
        errors, alphas, prior = self._histories_and_prior(state, errors, alphas, data, loss)
        fitted = FittedVotes(members, errors, alphas, state.rounds_run, state.stop, prior, loss)
        return fitted if self.earlier is None else self.earlier.followed_by(fitted)

    @bounded_jit
    def _histories_and_prior(
        self, state: _State, errors: Array, alphas: Array, data: Data, loss: Loss
    ) -> tuple[Array, Array, Array]:
        """The errors and the alphas, padded to `n_rounds`, and the best constant prediction."""
        was_run = jnp.arange(self.n_rounds) < state.rounds_run
        errors = jnp.where(was_run, pad_rows(errors, self.n_rounds), jnp.nan)
        prior = loss.inverse_link(data.best_constant(loss))
        return errors, pad_rows(alphas, self.n_rounds), prior

    def check_fit(self, params: FittedVotes, data: Data, loss: Loss) -> None:
        if (np.asarray(params.stop) == _FAILED).any():
            raise FloatingPointError(f"AdaBoost failed: {brief(self.learner)} or the loss {loss} gave NaN or infinity")
        if isinstance(loss, SquaredError) and np.unique(data.y).tolist() in ([0, 1], [-1, 1]):
            warn(f"under {loss} this is AdaBoost for regression; to classify, pass loss=je.losses.logistic()")

    def member_weights(self, params: FittedVotes) -> Array:
        return params.alphas

    def member_stack(self, params: FittedVotes) -> MemberStack:
        return MemberStack(self.learner, params.members, params.alphas, "adaboost")

    def predict_members(self, params: FittedVotes, X: Array) -> Array:
        """NaN for rounds not run."""
        predictions = pad_rows(self.learner._predict_stack(params.members, X), self.n_rounds)
        was_run = jnp.arange(self.n_rounds) < params.rounds_run
        return jnp.where(per_row(was_run, predictions), predictions, jnp.nan)

    def predict(self, params: FittedVotes, X: Array) -> Array:
        if isinstance(params.loss, ClassificationLoss):
            return params.loss.inverse_link(self.predict_scores(params, X, params.loss))
        return self._combine_all_rounds(params, X)

    def predict_scores(self, params: FittedVotes, X: Array, loss: Loss) -> Array:
        if isinstance(loss, ClassificationLoss):
            return self._combine_all_rounds(params, X)
        return loss.link(self.predict(params, X))

    def first_rounds(self, params: FittedVotes, n_rounds: Array) -> FittedVotes:
        return params.replace(alphas=jnp.where(jnp.arange(len(params.alphas)) < n_rounds, params.alphas, 0))

    def staged_scores(self, params: FittedVotes, X: Array) -> Array:
        combine_first = _round_combiner(params, self.predict_members(params, X))
        staged = lax.map(combine_first, jnp.arange(1, self.n_rounds + 1))
        return staged if isinstance(params.loss, ClassificationLoss) else params.loss.link(staged)

    @bounded_jit
    def replay_weights(self, params: FittedVotes, data: Data) -> Array:
        _, weights = self._replay(params, data)
        weights = pad_rows(weights, self.n_rounds)
        was_run = jnp.arange(self.n_rounds) < params.rounds_run
        return jnp.where(was_run[:, None], weights, jnp.nan)

    def _replay(self, params: FittedVotes, data: Data) -> tuple[Array, Array]:
        """Repeat the fit's reweighting. Gives the final log factors, and the rows' weights in each stored round."""

        def replay_round(log_factors: Array, member_and_alpha: tuple[PyTree, Array]) -> tuple[Array, Array]:
            member, alpha = member_and_alpha
            predictions = predict_by_row(self.learner, member, data.X)
            row_errors = _row_errors(params.loss, predictions, data)
            updated = _reweight(log_factors, row_errors, alpha, params.loss, data)
            return jnp.where(alpha == 0, log_factors, updated), _current_weights(data, log_factors)

        n_stored = len(jax.tree.leaves(params.members)[0])
        alphas = params.alphas[:n_stored]
        return lax.scan(replay_round, jnp.zeros_like(data.weights), (params.members, alphas))

    def _combine_all_rounds(self, params: FittedVotes, X: Array) -> Array:
        """A classifier's scores, or a regressor's predictions."""

        def combine_block(X: Array) -> Array:
            combine_first = _round_combiner(params, self.predict_members(params, X))
            return combine_first(self.n_rounds)

        return map_row_blocks(combine_block, X, self.n_rounds * params.loss.n_scores)


def _count_classes(loss: Loss) -> int:
    """The `K` for which chance is an error of `1 - 1 / K`. For regression it is 2, so chance is an error of 0.5."""
    if isinstance(loss, ClassificationLoss):
        return loss.n_labels or 2
    return 2


def _alpha_divisor(loss: Loss) -> int:
    """2 for binary AdaBoost, whose votes of -1 and 1 are twice alpha apart. Otherwise 1."""
    is_binary = isinstance(loss, ClassificationLoss) and not loss.score_shape
    return 2 if is_binary else 1


def _row_errors(loss: Loss, predictions: Array, data: Data) -> Array:
    """From 0 to 1: whether the class is wrong or, for regression, the row's loss divided by the largest."""
    if isinstance(loss, ClassificationLoss):
        labels = loss.decide(predictions)
        if loss.score_shape:
            return (labels != data.y).astype(float)
        # A binary target may lie between 0 and 1.
        return jnp.abs(labels - data.y)
    has_weight = data.weights > 0
    losses = jnp.where(has_weight, losses_of_predictions(loss, predictions, data.y, None), jnp.nan)
    # A negative log-likelihood can be below 0, and an error cannot.
    losses = jnp.where(has_weight, losses - jnp.minimum(jnp.nanmin(losses), 0), 0)
    return divide(losses, losses.max())


def _reweight(log_factors: Array, row_errors: Array, alpha: Array, loss: Loss, data: Data) -> Array:
    """Multiply each factor by `exp(alpha * row_error)`, with `2 * alpha` if binary, and rescale the largest to 1."""
    updated = log_factors + _alpha_divisor(loss) * alpha * row_errors
    has_weight = data.weights > 0
    largest = jnp.where(has_weight, updated, -jnp.inf).max()
    return jnp.where(has_weight, updated - largest, 0)


def _current_weights(data: Data, log_factors: Array) -> Array:
    """The boosted weights, rescaled to the total of the sample weights. None falls to 0, which would drop the row."""
    weights = data.weights_with_curvature() * jnp.maximum(jnp.exp(log_factors), _LEAST_WEIGHT)
    return weights * divide(total(data.weights), total(weights))


def _round_combiner(params: FittedVotes, predictions: Array) -> Callable[[Array | int], Array]:
    """A function that combines the first `n_rounds` members: by weighted vote, or for regression by weighted median.

    It is a closure so that staged prediction sorts the predictions only once.
    """
    loss = params.loss
    rounds = jnp.arange(len(params.alphas))
    if isinstance(loss, ClassificationLoss):
        votes = loss.vote(predictions) if loss.score_shape else 2.0 * loss.decide(predictions) - 1
        combine = partial(_weighted_vote, loss, predictions, votes)
        fallback = loss.link(params.prior)
    else:
        combine = partial(_weighted_median, predictions, jnp.argsort(predictions, axis=0))
        fallback = params.prior

    def combine_first(n_rounds: Array | int) -> Array:
        alphas = jnp.where(rounds < n_rounds, params.alphas, 0)
        combined = jnp.where(alphas.any(), combine(alphas), fallback[None])
        return combined * jnp.where(params.stop == _FAILED, jnp.nan, 1)

    return combine_first


def _weighted_vote(loss: ClassificationLoss, predictions: Array, votes: Array, alphas: Array) -> Array:
    """The scores that correspond to the sum of the votes, each times its alpha."""
    votes = jnp.where(jnp.isnan(predictions), jnp.nan, votes)
    return loss.score_per_margin * total(weighted(votes, alphas))


def _weighted_median(predictions: Array, order: Array, alphas: Array) -> Array:
    """The median along the first axis, which `order` sorts."""
    is_past_half = jnp.cumsum(alphas[order], axis=0) >= alphas.sum() / 2
    median_rank = jnp.argmax(is_past_half, axis=0, keepdims=True)
    median_member = jnp.take_along_axis(order, median_rank, axis=0)
    return jnp.take_along_axis(predictions, median_member, axis=0)[0]


@factory
def adaboost(learner: Learner, *, n_rounds: int = 100, learning_rate: Number = 1.0) -> Learner:
    """AdaBoost: fit `learner` in rounds, each time giving more weight to the rows that it got wrong.

    A member with weighted error `e` gets the estimator weight `alpha`, which is `learning_rate` times:

    - `ln((1 - e) / e) / 2` under `logistic`, `exponential` or `hinge`. The margin is the sum of the votes, -1 or 1,
      times alpha, and the log odds are twice that.
    - `ln((1 - e) / e) + ln(K - 1)` under `softmax` with `K` classes (SAMME). A class's score is the sum of the alphas
      of the members that vote for it.
    - `ln((1 - e) / e)` under any other loss (AdaBoost.R2), where a row's error is its loss divided by the largest row
      loss. The prediction is the members' weighted median.

    Each row's weight is then multiplied by `exp(alpha * error)`, or by `exp(2 * alpha * error)` in the first case,
    and the weights are rescaled to keep their total. `replay_weights` gives the rows' weights in each round.

    Boosting stops after a perfect member, or drops one that is no better than chance and stops.

    Args:
        learner: The base learner, usually a weak one such as `stump()`. For weighted resampling in place of
            reweighting, pass `bootstrap(learner, kind="weighted")`, which gets 10 consecutive draws to beat chance.
        n_rounds: The maximum number of rounds. Each fits one member.
        learning_rate: A positive factor on every alpha. Smaller values need more rounds.

    Returns:
        A learner. Its parameters have the weighted `errors` and the `alphas`, each of shape `(n_rounds,)`, which are
        NaN and 0 for rounds not run; the scalar `rounds_run`; and `stop_reason`, a string.

    Example:
        >>> X, y = np.arange(5.0)[:, None], np.array([0, 0, 1, 1, 0])
        >>> model = je.fit(jax.random.key(0), je.adaboost(je.stump(), n_rounds=1), X, y, loss=je.losses.logistic())
        >>> round(model.params.errors.item(), 3), round(model.params.alphas.item(), 3)
        (0.2, 0.693)

    References:
        Freund and Schapire (1997). A decision-theoretic generalization of on-line learning and an application to
        boosting. Journal of Computer and System Sciences 55.

        Zhu, Zou, Rosset and Hastie (2009). Multi-class AdaBoost. Statistics and Its Interface 2.

        Drucker (1997). Improving regressors using boosting techniques. ICML.
    """
    rate = settings.positive("learning_rate", learning_rate)
    n_rounds = settings.count("n_rounds", n_rounds, most=_MAX_ROUNDS)
    return Adaboost(checked_learner(learner), n_rounds=n_rounds, learning_rate=rate)
