"""Gradient boosting of any learner: the loop over rounds, early stopping and prediction. `round.py` has a round."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import settings
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data, warn_if_validation_is_stale
from jaxens.core.factory import factory
from jaxens.core.interfaces import MAX_PADDED_HISTORY, History, MemberStack, Staged, StopsEarly
from jaxens.core.learner import Learner, checked_learner, layers, scores_by_row
from jaxens.core.loss import Loss
from jaxens.core.messages import warn
from jaxens.core.numerics.arrays import pad_rows, per_row, take_rows
from jaxens.core.pytree import PyTree, is_built_in, snake_case_name, static, structure_of
from jaxens.core.refitting import as_history
from jaxens.core.settings import Number
from jaxens.core.stepping import scan_until
from jaxens.ensembles.boosting.diagnostics import check_rounds
from jaxens.ensembles.boosting.fitted import FittedRounds
from jaxens.ensembles.boosting.monitoring import Standing, measure, standing
from jaxens.ensembles.boosting.round import RoundInputs, boost_scores_in_turn, boost_scores_together
from jaxens.ensembles.homogeneous import HomogeneousEnsemble
from jaxens.ensembles.warm_start import check_same_structure
from jaxens.metrics._metric import Metric, allows_shifts, may_judge_residuals
from jaxens.metrics._names import checked_metric
from jaxens.sampling._folds import Folds
from jaxens.sampling._holdout import hold_out

Schedule = Callable[[Array], Array]

_MAX_ROUNDS = 10**9


class _State(NamedTuple):
    """The state between rounds.

    Attributes:
        start: The initial scores.
        held_out: The split of the training rows that early stopping makes if there is no validation set.
        scores: The current scores of each of `_datasets`, with their offsets.
        best: The best validation loss or metric so far, for early stopping.
        best_round: The number of rounds that reached it. Without early stopping, `rounds_run`.
    """

    key: Array
    start: Array
    held_out: Folds | None
    scores: list[Array]
    best: Standing
    best_round: Array
    rounds_run: Array


class Boosting(HomogeneousEnsemble, Staged, StopsEarly):
    """A step is a round.

    Attributes:
        earlier: The model that a warm start continues.
        keeps_start: `refit` leaves the initial scores alone, as the library of an imported model would.
    """

    n_rounds: int = static()
    learning_rate: Array | None = None
    schedule: Schedule | None = static(default=None)
    order: int = static(default=2)
    patience: int | None = static(default=None)
    validation_fraction: Array | None = None
    joint: bool = static(default=False)
    earlier: FittedRounds | None = None
    keeps_start: bool = static(default=False)
    metric: Metric | None = None

    members_are_steps = True

    @property
    def capabilities(self) -> Capabilities:
        inner = super().capabilities
        return inner.replace(
            honours_offset=True,
            honours_curvature=True,
            refits_leaves=False,
            allows_shifts=inner.allows_shifts and allows_shifts(self.metric),
        )

    def warm_start_from(self, earlier: Any, params: FittedRounds) -> tuple[Learner, Learner]:
        check_same_structure(self.learner, earlier.learner)
        if self.joint != earlier.joint:
            raise ValueError(f"init was fitted with joint={earlier.joint}, which the new rounds must keep")
        if structure_of(self.metric) != structure_of(earlier.metric):
            params = params.replace(train_metric=None, validation_metric=None)
        combined = self.replace(n_rounds=earlier.n_rounds + self.n_rounds)
        return self.replace(earlier=params), combined

    def count_steps(self, data: Data) -> int:
        return self.n_rounds

    @property
    def may_stop_early(self) -> bool:
        return self.patience is not None

    def holdout_key(self, key: Array) -> Array:
        return jax.random.fold_in(key, 0)

    def init(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> _State:
        warn_if_validation_is_stale(data)
        _check_inner_metrics(self.learner)
        _warn_if_a_wrapper_hides_curvature(self.learner, loss)
        held_out = hold_out(self.holdout_key(key), self.validation_fraction, data, loss)
        data = _without_held_out(data, held_out)
        start = data.best_constant(loss) if self.earlier is None else self.earlier.start
        scores = [self._initial_scores(start, dataset, loss) for dataset in _datasets(data)]
        if self.patience is None:
            best = Standing(jnp.zeros((), float))
        else:
            best = standing(self.metric, measure(loss, self.metric, scores, data, held_out), held_out)
        rounds_key = jax.random.fold_in(key, 1)
        return _State(rounds_key, start, held_out, scores, best, best_round=jnp.int32(0), rounds_run=jnp.int32(0))

    def _initial_scores(self, start: Array, data: Data, loss: Loss) -> Array:
        if self.earlier is None:
            scores = jnp.broadcast_to(start, (len(data.X), *start.shape))
        else:
            scores = scores_by_row(self, self.earlier, data.X, loss)
        return scores if data.offset is None else scores + data.offset

    def is_done(self, state: _State) -> Array:
        if self.patience is None:
            return state.rounds_run >= self.n_rounds
        return state.rounds_run >= jnp.minimum(self.n_rounds, state.best_round + self.patience)

    def steps(self, state: _State, indices: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[_State, PyTree]:
        data = _without_held_out(data, state.held_out)
        return scan_until(self.is_done, partial(self._step, prepared, data, loss), state, indices)

    def _step(self, prepared: PyTree, data: Data, loss: Loss, state: _State, index: Array) -> tuple[_State, PyTree]:
        """Run a round, and measure it."""
        round_number = index if self.earlier is None else index + self.earlier.best_round
        key = jax.random.fold_in(state.key, round_number)
        inputs = RoundInputs(self.learner, prepared, loss, self._rate(round_number), self.order)
        members, step_sizes, scores = self._boost(key, inputs, data, state.scores)

        measures = measure(loss, self.metric, scores, data, state.held_out)
        # Without early stopping, the latest round always counts as the best.
        best, best_round = state.best, index + 1
        if self.patience is not None:
            current = standing(self.metric, measures, state.held_out)
            keep_better = partial(jnp.where, current.beats(state.best))
            best, best_round = jax.tree.map(keep_better, (current, best_round), (state.best, state.best_round))
        state = state._replace(scores=scores, best=best, best_round=best_round, rounds_run=index + 1)
        return state, (members, step_sizes, measures)

    def _rate(self, round_number: Array) -> Array:
        return jnp.asarray(self.learning_rate if self.schedule is None else self.schedule(round_number), float)

    def _boost(self, key: Array, inputs: RoundInputs, data: Data, scores: list[Array]) -> tuple[PyTree, Array, Any]:
        is_joint = inputs.loss.traits.couples_rows or (self.joint and inputs.loss.score_shape)
        boost = boost_scores_together if is_joint else boost_scores_in_turn
        return boost(key, inputs, _datasets(data), scores)

    @property
    def _refit_keeps_scores(self) -> bool:
        return self.keeps_start

    def _refit(self, key: Array, params: FittedRounds, data: Data, loss: Loss) -> FittedRounds:
        """The rounds that predict are run again, with no rows held out."""
        rounds_key = jax.random.fold_in(key, 1)
        start = params.start if self.keeps_start else data.best_constant(loss)
        # A tree's step size is its learning rate, which may have differed in a warm start or in another library.
        steps_are_rates = self.learner.capabilities.refits_leaves and not loss.traits.couples_rows

        def refit_round(state: tuple[list[Array], Array], index: Array) -> tuple[PyTree, PyTree]:
            scores, _ = state
            earlier, earlier_steps = take_rows((params.members, params.step_sizes), index)
            rate = earlier_steps[0] if steps_are_rates else self._rate(index)
            inputs = RoundInputs(self.learner, None, loss, rate, self.order, earlier)
            members, step_sizes, scores = self._boost(jax.random.fold_in(rounds_key, index), inputs, data, scores)
            return (scores, index + 1), (members, step_sizes, measure(loss, self.metric, scores, data, None))

        rounds = jnp.arange(len(params.stored_step_sizes), dtype=jnp.int32)
        state = [self._initial_scores(start, dataset, loss) for dataset in _datasets(data)], jnp.int32(0)
        _, (members, step_sizes, measures) = scan_until(
            lambda state: state[1] >= params.best_round, refit_round, state, rounds
        )
        start = jnp.where(jnp.isnan(measures.train_loss).any(), jnp.nan, start)
        measures = jax.tree.map(lambda history: jnp.where(rounds < params.best_round, history, jnp.nan), measures)
        histories = {name: as_history(history, getattr(params, name)) for name, history in measures._asdict().items()}
        return params.replace(
            start=start,
            members=members,
            step_sizes=pad_rows(step_sizes, len(params.step_sizes)),
            rounds_run=params.best_round,
            **histories,
        )

    def finish(self, state: _State, outputs: PyTree, data: Data, loss: Loss) -> FittedRounds:
        members, step_sizes, measures = outputs
        # NumPy spares a compilation if the driver has already brought the outputs to the host.
        xp: Any = np if isinstance(step_sizes, np.ndarray) else jnp
        # One round that was not run shows that the fit stopped early.
        length = self.n_rounds if self.n_rounds <= MAX_PADDED_HISTORY else min(self.n_rounds, len(step_sizes) + 1)
        rounds = xp.arange(length)
        n_missing = length - len(step_sizes)
        was_run = rounds < xp.asarray(state.rounds_run)
        is_kept = rounds < xp.asarray(state.best_round)

        # A failed round makes the whole model NaN, since early stopping would otherwise hide it.
        has_failed = xp.isnan(measures.train_loss).any()
        measures = jax.tree.map(lambda history: xp.where(was_run, xp.pad(history, (0, n_missing)), np.nan), measures)
        if self.patience is not None and measures.validation_metric is not None:
            # So does a metric that is undefined on the held-out rows.
            has_failed |= xp.isnan(measures.validation_metric).all() & ~xp.isnan(measures.validation_loss).all()
        start = xp.where(has_failed, np.nan, xp.asarray(state.start))
        step_sizes = xp.where(is_kept[:, None], xp.pad(step_sizes, [(0, n_missing), (0, 0)]), 0)
        fitted = FittedRounds(
            start=start,
            members=members,
            step_sizes=step_sizes,
            best_round=state.best_round,
            rounds_run=state.rounds_run,
            loss=loss,
            **measures._asdict(),
        )
        return fitted if self.earlier is None else self.earlier.followed_by(fitted)

    def check_fit(self, params: FittedRounds, data: Data, loss: Loss) -> None:
        check_rounds(params, data, loss, self.metric, stops_early=self.patience is not None)

    def predict(self, params: FittedRounds, X: Array) -> Array:
        return params.loss.inverse_link(self.predict_scores(params, X, params.loss))

    def predict_scores(self, params: FittedRounds, X: Array, loss: Loss) -> Array:
        step_sizes = params.stored_step_sizes
        is_kept = (jnp.arange(len(step_sizes)) < params.best_round)[:, None]
        # A step size of NaN makes the scores NaN even if its round is not kept.
        factors = jnp.where(is_kept | jnp.isnan(step_sizes), step_sizes, 0)
        # Add in the order of training. A step that is lost to rounding recurs every round, and must not accumulate.
        return self.learner._add_predictions(_flat_members(params), factors, params.start, X)

    def predict_members(self, params: FittedRounds, X: Array) -> Array:
        """What each round adds to the scores."""
        return pad_rows(self._increments(params, X), len(params.step_sizes))

    def member_stack(self, params: FittedRounds) -> MemberStack:
        step_sizes = params.stored_step_sizes
        return MemberStack(
            self.learner, params.members, step_sizes, "steps", start=params.start, n_used=params.best_round
        )

    def history(self, params: FittedRounds) -> History:
        losses = params.train_loss, params.validation_loss
        name = None if self.metric is None else self.metric.name
        return History("round", *losses, params.best_round, name, params.train_metric, params.validation_metric)

    def first_rounds(self, params: FittedRounds, n_rounds: Array) -> FittedRounds:
        return params.replace(best_round=jnp.minimum(params.best_round, n_rounds))

    def staged_scores(self, params: FittedRounds, X: Array) -> Array:
        return jnp.cumsum(self.predict_members(params, X), axis=0) + params.start[None, None]

    def _increments(self, params: FittedRounds, X: Array) -> Array:
        """(stored rounds, rows, ...): the members' predictions times their step sizes, and 0 after the best round."""
        step_sizes = params.stored_step_sizes
        predictions = self.learner._predict_stack(_flat_members(params), X).reshape(*step_sizes.shape, len(X), -1)
        is_kept = per_row(jnp.arange(len(step_sizes)) < params.best_round, predictions)
        increments = jnp.where(is_kept, predictions, 0) * step_sizes[..., None, None]
        return increments.swapaxes(1, 2).reshape(len(step_sizes), len(X), *params.start.shape)


def _check_inner_metrics(learner: Learner) -> None:
    for layer in layers(learner):
        metric = getattr(layer, "metric", None)
        if isinstance(metric, Metric) and not may_judge_residuals(metric):
            raise ValueError(
                f"a learner inside boosting is fitted to pseudo-residuals, which {metric.name} cannot judge: give that "
                "metric to the outer booster"
            )


def _warn_if_a_wrapper_hides_curvature(learner: Learner, loss: Loss) -> None:
    """Hessians folded into the weights count as fractions of rows, and `min_leaf_weight` then stops trees early."""
    if loss.traits.quadratic or loss.traits.couples_rows:
        return
    for layer in layers(learner):
        has_default_capabilities = not is_built_in(type(layer)) and type(layer).capabilities is Learner.capabilities
        if has_default_capabilities and any(inner.capabilities.honours_curvature for inner in layers(layer)):
            warn(
                f"{snake_case_name(layer)} hides from boosting that the learner inside it takes hessians, so it may "
                "fit worse. Subclass je.Transform, or set its capabilities."
            )


def _flat_members(params: FittedRounds) -> PyTree:
    """One stack of all the rounds' members."""
    return jax.tree.map(lambda leaf: leaf.reshape(params.stored_step_sizes.size, *leaf.shape[2:]), params.members)


def _datasets(data: Data) -> list[Data]:
    """The sets of rows whose scores are kept up to date."""
    return [data] if data.validation is None else [data, data.validation]


def _without_held_out(data: Data, held_out: Folds | None) -> Data:
    """`data` with weight 0 on the rows that early stopping holds out."""
    return data if held_out is None else data.replace(weights=held_out.train[0])


@factory
def boosting(
    learner: Learner,
    *,
    n_rounds: int = 100,
    learning_rate: Number | Schedule = 0.1,
    order: int = 2,
    patience: int | None = None,
    validation_fraction: Number = 0.1,
    metric: Metric | str | None = None,
    joint: bool = False,
) -> Learner:
    """Gradient boosting of any learner, under any loss.

    The scores `F` start at the constant that minimises the loss. Each round takes every row's gradient `g` and hessian
    `h` of the loss at `F`, by autodiff, fits a member `f` to the pseudo-residuals `-g / h`, and steps along it:

        f = argmin sum(weights * h * (-g / h - f(X)) ** 2)
        F = F + learning_rate * step * f(X)

    `step` is Newton's step along `f`. Where the loss has no useful curvature, or that step fails to lower it, a line
    search takes over. A tree has a step for each leaf. Under a loss of several scores, a round does this for each score
    in turn.

    Args:
        learner: Any learner that can fit squared error. For row and column sampling, pass `subsample(...)` or
            `subspace(...)`.
        n_rounds: The maximum number of rounds.
        learning_rate: The shrinkage factor on each step: a number that is not negative, or an optax schedule of the
            round number, counted from 0.
        order: 2 is Newton boosting, as above. With 1, the learner fits `-g`, and `h` only sets the step.
        patience: For early stopping: stop after this many rounds without a lower validation loss, and predict with the
            rounds up to the best. None runs every round.
        validation_fraction: The fraction of the rows or `groups`, strictly between 0 and 1, that `patience` holds out
            if `fit` gets no `validation`. They are stratified by class or event.
        metric: One of `metrics`, or its name, to record after each round. `patience` then follows it in place of the
            loss, which only breaks ties.
        joint: Under a loss of several scores, fit one multi-output member in each round, in place of one for each
            score.

    Returns:
        A learner. Its parameters have `train_loss` and `validation_loss`, of shape `(n_rounds,)`, the mean loss after
        each round. They are NaN for rounds not run, and `validation_loss` is None without validation rows. The scalars
        `best_round`, `rounds_run` and `stopped_early` give the number of rounds that predict, the number fitted, and
        whether `patience` ended the fit. If `n_rounds` is above 100,000, the histories end soon after the last round
        that was run. A `metric` has its history in `validation_metric` or, without validation rows, in `train_metric`.

    Example:
        >>> je.boosting(je.subsample(je.stump(), fraction=0.5), n_rounds=300, learning_rate=0.05)
        boosting(subsample(tree(max_depth=1), fraction=0.5), n_rounds=300, learning_rate=0.05)

    References:
        Friedman (2001). Greedy function approximation: a gradient boosting machine. Annals of Statistics 29.

        Friedman, Hastie and Tibshirani (2000). Additive logistic regression: a statistical view of boosting. Annals of
        Statistics 28.
    """
    fraction = settings.proper_fraction("validation_fraction", validation_fraction)
    return Boosting(
        checked_learner(learner),
        n_rounds=settings.count("n_rounds", n_rounds, most=_MAX_ROUNDS),
        learning_rate=None if callable(learning_rate) else settings.non_negative("learning_rate", learning_rate),
        schedule=learning_rate if callable(learning_rate) else None,
        order=settings.choice("order", order, (1, 2)),
        patience=settings.optional(settings.count, "patience", patience, most=_MAX_ROUNDS),
        validation_fraction=None if patience is None else fraction,
        joint=settings.flag("joint", joint),
        metric=checked_metric(metric),
    )
