"""Gradient boosting of any learner under any differentiable loss."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.arrays import next_power_of_two, per_row
from jaxens.core.blocks import map_row_blocks
from jaxens.core.data import Data
from jaxens.core.derivatives import gradient
from jaxens.core.groups import Row, sum_over_all
from jaxens.core.learner import Learner, checked_learner, fit_in_steps
from jaxens.core.line_search import OneScore
from jaxens.core.loss import Loss, best_constants
from jaxens.core.pytree import PyTree, static
from jaxens.core.settings import Number
from jaxens.core.sums import total
from jaxens.core.trimming import Trimmable
from jaxens.ensembles.quadratic import line_search_at, pseudo_residuals
from jaxens.ensembles.wrapper import Wrapper
from jaxens.losses import squared_error
from jaxens.sampling._folds import Holdout
from jaxens.sampling._units import Units

Schedule = Callable[[Array], Array]


class FittedRounds(Trimmable):
    """A boosted model. Its scores are `start` plus the sum of the members' predictions, each times its step size.

    Attributes:
        members: The base learner's parameters, with leading axes (rounds, scores). Rounds long after `best_round`
            may be left out.
        step_sizes: (n_rounds, scores), and 0 after `best_round`.
        train_loss: (n_rounds,), the mean loss after each round, and NaN for rounds not run.
        validation_loss: The same on held-out rows, or None if there were none.
        best_round: How many rounds predict.
        rounds_run: How many rounds were fitted. Fewer than `n_rounds` means that patience ran out.
    """

    start: Array
    members: PyTree
    step_sizes: Array
    train_loss: Array
    validation_loss: Array | None
    best_round: Array
    rounds_run: Array
    loss: Loss

    @property
    def stopped_early(self) -> Array:
        return self.rounds_run < self.train_loss.shape[-1]

    def trimmed(self) -> Self:
        kept = (*[slice(None)] * self.best_round.ndim, slice(next_power_of_two(int(self.best_round.max()))))
        return self.replace(members=jax.tree.map(lambda leaf: leaf[kept].copy(), self.members))


class _State(NamedTuple):
    """Between rounds. The scores, of the training rows and of the validation rows, include the offsets."""

    key: Array
    start: Array
    held_out: tuple[Array, Array] | None
    scores: tuple[Array, Array | None]
    best_loss: Array
    best_round: Array
    rounds_run: Array


class Boosting(Wrapper):
    n_rounds: int = static()
    learning_rate: Array | None = None
    schedule: Schedule | None = static(default=None)
    order: int = static(default=2)
    patience: int | None = static(default=None)
    validation_fraction: Array | None = None

    @property
    def honours_offset(self) -> bool:
        return True

    @property
    def honours_curvature(self) -> bool:
        return True

    @property
    def refits_leaves(self) -> bool:
        return False

    @property
    def n_steps(self) -> int:
        return self.n_rounds

    def fit(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> FittedRounds:
        return fit_in_steps(self, key, prepared, data, loss)

    def init(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> _State:
        holdout_key, key = jax.random.split(key)
        data, held_out = _without_curvature(data), None
        if self.validation_fraction is not None and data.validation is None:
            train, test = Holdout(self.validation_fraction).divide(
                holdout_key, Units.of(data.weights, data.groups), None
            )
            held_out = train[0], test[0]
            data = data.replace(weights=train[0])
        group_sum = sum_over_all(Row(data.y, data.offset), data.weights)
        start = best_constants(loss, group_sum, data.y, data.offset is not None, as_scores=True)[0]
        scores = _start_scores(start, data), None if data.validation is None else _start_scores(start, data.validation)
        best_loss = _validation_loss(loss, scores, data, held_out)
        best_loss = jnp.zeros(()) if best_loss is None else best_loss
        return _State(key, start, held_out, scores, best_loss, jnp.int32(0), jnp.int32(0))

    def steps(self, state: _State, indices: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[_State, PyTree]:
        data = _without_curvature(data)
        if state.held_out is not None:
            data = data.replace(weights=state.held_out[0])
        # Without a checkpoint, `grad` would keep every round's temporaries.
        run = jax.jit(jax.checkpoint(partial(self._round, prepared, data, loss), prevent_cse=False))

        def run_if_due(state: _State, index: Array) -> tuple[_State, PyTree]:
            def skip(state: _State, index: Array) -> tuple[_State, PyTree]:
                return state, jax.tree.map(jnp.zeros_like, run.eval_shape(state, index)[1])

            is_due = index < self.n_rounds
            if self.patience is not None:
                is_due &= index < state.best_round + self.patience
            return lax.cond(is_due, run, skip, state, index)

        return lax.scan(run_if_due, state, indices)

    def finish(self, state: _State, pieces: PyTree, data: Data, loss: Loss) -> FittedRounds:
        members, step_sizes, losses = pieces
        start, step_sizes, (train_loss, validation_loss) = _settle(state, step_sizes, losses)
        return FittedRounds(
            start, members, step_sizes, train_loss, validation_loss, state.best_round, state.rounds_run, loss
        )

    def review(self, params: FittedRounds, data: Data, loss: Loss) -> None:
        history = np.asarray(params.train_loss)[: int(params.rounds_run)]
        if not np.isfinite(history).all():
            raise FloatingPointError(
                f"boosting failed in round {np.isfinite(history).argmin() + 1}: the loss {loss}, its gradient or the "
                "base learner's prediction is NaN or infinite. Check the loss at every score, and lower the rate."
            )
        if np.ptp(history) == 0 and _has_no_gradient(loss, params.start, data):
            warnings.warn(f"every gradient of {loss} is 0 at the start, so boosting learned nothing", stacklevel=3)

    def _round(self, prepared: PyTree, data: Data, loss: Loss, state: _State, index: Array) -> tuple[_State, PyTree]:
        rate = jnp.asarray(self.learning_rate if self.schedule is None else self.schedule(index), float)

        # Each score steps from where the previous one ended: simultaneous steps can overshoot together.
        def boost_score(scores: PyTree, score_index: Array) -> tuple[PyTree, PyTree]:
            key = jax.random.fold_in(jax.random.fold_in(state.key, index), score_index)
            return self._boost_score(key, prepared, data, OneScore(loss, score_index), scores, rate)

        scores, (members, step_sizes) = lax.scan(boost_score, state.scores, jnp.arange(loss.n_scores))
        validation_loss = _validation_loss(loss, scores, data, state.held_out)
        state = state._replace(scores=scores, rounds_run=index + 1)
        if self.patience is None or validation_loss is None:
            state = state._replace(best_round=index + 1)
        else:
            improved = validation_loss < state.best_loss
            best_loss = jnp.where(improved, validation_loss, state.best_loss)
            state = state._replace(best_loss=best_loss, best_round=jnp.where(improved, index + 1, state.best_round))
        return state, (members, step_sizes, (loss.mean(scores[0], data.y, data.weights), validation_loss))

    def _boost_score(
        self, key: Array, prepared: PyTree, data: Data, loss: OneScore, scores: PyTree, rate: Array
    ) -> tuple[PyTree, PyTree]:
        train_scores, validation_scores = scores
        expand = partial(pseudo_residuals, order=self.order, keep_curvature=self.learner.honours_curvature)
        search = line_search_at(loss, train_scores, data, rate)
        residuals = expand(search, data)
        if data.validation is not None:
            on_validation = line_search_at(loss, validation_scores, data.validation, rate)
            residuals = residuals.replace(validation=expand(on_validation, data.validation))
        member, direction = self.learner.fit_predict(key, prepared, residuals, squared_error())
        step_size = rate
        if not self.learner.refits_leaves:
            step_size *= search.multiplier(data.weights, direction, is_newton_step=self.order == 2)
        # A gradient that is not a number must spoil the model, where rounding to integers would hide it.
        step_size = jnp.where(jnp.isfinite(search.gradient).all(), step_size, jnp.nan)

        def moved(scores: Array, direction: Array) -> Array:
            return loss.substitute(scores, loss.select(scores) + step_size * direction)

        if data.validation is not None:
            validation_scores = moved(validation_scores, self.learner.predict(member, data.validation.X))
        return (moved(train_scores, direction), validation_scores), (member, step_size)

    def predict(self, params: FittedRounds, X: Array) -> Array:
        return params.loss.inverse_link(self.predict_scores(params, X, params.loss))

    def predict_scores(self, params: FittedRounds, X: Array, loss: Loss) -> Array:
        def score_block(X: Array) -> Array:
            return total(self._increments(params, X)) + params.start[None]

        return map_row_blocks(score_block, X, params.step_sizes.size)

    def predict_members(self, params: FittedRounds, X: Array) -> Array:
        """What each round adds to the scores."""
        increments = self._increments(params, X)
        return jnp.pad(increments, [(0, self.n_rounds - len(increments))] + [(0, 0)] * (increments.ndim - 1))

    def staged_scores(self, params: FittedRounds, X: Array) -> Array:
        return jnp.cumsum(self.predict_members(params, X), 0) + params.start[None, None]

    def _increments(self, params: FittedRounds, X: Array) -> Array:
        leaves = jax.tree.leaves(params.members)
        step_sizes = params.step_sizes[: len(leaves[0]) if leaves else None]
        members = jax.tree.map(lambda leaf: leaf.reshape(step_sizes.size, *leaf.shape[2:]), params.members)
        predictions = self.learner.predict_each(members, X).reshape(*step_sizes.shape, len(X))
        is_kept = per_row(jnp.arange(len(step_sizes)) < params.best_round, predictions)
        increments = jnp.where(is_kept, predictions, 0) * step_sizes[..., None]
        return increments.transpose(0, 2, 1).reshape(len(step_sizes), len(X), *params.start.shape)


def _without_curvature(data: Data) -> Data:
    """Inside another booster, the outer curvature is part of each row's weight."""
    validation = data.validation and _without_curvature(data.validation)
    return data.replace(weights=data.weights_with_curvature(), curvature=None, validation=validation)


@jax.jit
def _settle(state: _State, step_sizes: Array, losses: PyTree) -> tuple[Array, Array, PyTree]:
    """Silence the rounds after the best, and blank the losses of those not run."""
    index = jnp.arange(len(step_sizes))
    # Early stopping would otherwise hide a round that failed.
    start = jnp.where(jnp.isnan(losses[0]).any(), jnp.nan, state.start)
    history = jax.tree.map(lambda each: jnp.where(index < state.rounds_run, each, jnp.nan), losses)
    return start, jnp.where((index < state.best_round)[:, None], step_sizes, 0), history


@jax.jit
def _has_no_gradient(loss: Loss, start: Array, data: Data) -> Array:
    """Whether the loss is flat although the targets differ."""
    slopes = jax.vmap(partial(gradient, loss, smooth=loss.smooth))(_start_scores(start, data), data.y)
    return ~slopes.any() & jnp.stack([(leaf != leaf[:1]).any() for leaf in jax.tree.leaves(data.y)]).any()


def _start_scores(start: Array, data: Data) -> Array:
    scores = jnp.broadcast_to(start, (len(data.X), *start.shape))
    return scores if data.offset is None else scores + data.offset


def _validation_loss(loss: Loss, scores: PyTree, data: Data, held_out: tuple[Array, Array] | None) -> Array | None:
    if data.validation is not None:
        return loss.mean(scores[1], data.validation.y, data.validation.weights)
    return None if held_out is None else loss.mean(scores[0], data.y, held_out[1])


def boosting(
    learner: Learner,
    *,
    n_rounds: int = 100,
    learning_rate: Number | Schedule = 0.1,
    order: int = 2,
    patience: int | None = None,
    validation_fraction: Number = 0.1,
) -> Learner:
    """Start from the best constant, and in each round fit `learner` to each score's pseudo-residuals.

    Derivatives come from autodiff. Where the loss has no useful curvature, or Newton's step fails to lower it, a line
    search takes over, leaf by leaf for trees. For row and column sampling, boost `subsample(...)` or `subspace(...)`.

    Args:
        learner: Any learner that can fit squared error.
        n_rounds: The most rounds.
        learning_rate: The share of each step taken: a number, or an optax schedule of the round number from 0.
        order: 2 fits `-gradient / curvature`, weighted by curvature. 1 fits `-gradient`, and then finds the step.
        patience: Stop after this many rounds without a lower validation loss, and keep the best round.
        validation_fraction: The share of rows or groups that `patience` holds out if `fit` gets no `validation`.

    Example:
        >>> je.boosting(je.subsample(je.stump(), fraction=0.5), n_rounds=300, learning_rate=0.05)
        boosting(subsample(tree(max_depth=1), fraction=0.5), n_rounds=300, learning_rate=0.05)
    """
    held_out = settings.proper_fraction("validation_fraction", validation_fraction)
    return Boosting(
        checked_learner(learner),
        n_rounds=settings.count("n_rounds", n_rounds),
        learning_rate=None if callable(learning_rate) else settings.non_negative("learning_rate", learning_rate),
        schedule=learning_rate if callable(learning_rate) else None,
        order=settings.choice("order", order, (1, 2)),
        patience=None if patience is None else settings.count("patience", patience),
        validation_fraction=None if patience is None else held_out,
    )
