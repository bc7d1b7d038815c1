"""One round of gradient boosting (Friedman 2001), with Newton's steps (Friedman, Hastie and Tibshirani 2000)."""

from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.data import Data
from jaxens.core.learner import Learner, fold_hessian_into_weights, predict_by_row
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import per_row
from jaxens.core.numerics.sums import total, weighted
from jaxens.core.pytree import PyTree
from jaxens.core.refitting import Refitting
from jaxens.core.solvers.one_score import OneScore, Turn, take_turns
from jaxens.ensembles.boosting import coupled
from jaxens.ensembles.boosting.derivatives import Derivatives, ScoredRows, derivatives_at
from jaxens.losses import squared_error


class RoundInputs(NamedTuple):
    """What a round is given, besides its key and the rows. A refit gives it the stack of its `earlier` members."""

    learner: Learner
    prepared: PyTree
    loss: Loss
    learning_rate: Array
    order: int
    earlier: PyTree = None

    def for_member(self, index: Array | int) -> "RoundInputs":
        """For one of the round's members."""
        if self.earlier is None:
            return self
        return self._replace(learner=Refitting(self.learner, jax.tree.map(itemgetter(index), self.earlier)))


def boosting_round(
    key: Array, inputs: RoundInputs, train: ScoredRows, validation: ScoredRows | None = None
) -> tuple[PyTree, Array, list[Array]]:
    """Add one member. Gives its parameters, its step size, and the new scores of the training and validation rows."""
    learner, prepared, loss, learning_rate, order, _ = inputs

    def pseudo_residuals(data: Data, derivatives: Derivatives) -> Data:
        """Squared error on `-g / h`, weighted by `h`, is the loss's second-order expansion but for a constant."""
        gradient, hessian, line_search = derivatives
        if order == 1:
            hessian = jnp.ones_like(hessian)
        targets = -gradient / per_row(hessian, gradient)
        return Data(
            data.X,
            targets,
            data.weights,
            hessian,
            groups=data.groups,
            line_search=line_search,
            kinds=data.kinds,
            n_padding=data.n_padding,
            _counts=data._counts,
        )

    # 1. Take each row's gradient and hessian of the loss at its current score.
    derivatives = derivatives_at(loss, train, learning_rate)

    # 2. Fit the base learner to the pseudo-residuals.
    residuals = pseudo_residuals(train.data, derivatives)
    if validation is not None:
        # For a base learner that itself stops early.
        held_out = pseudo_residuals(validation.data, derivatives_at(loss, validation, learning_rate))
        residuals = residuals.replace(validation=held_out)
    # Trees take the hessian apart from the weights, so this changes nothing for them.
    residuals = fold_hessian_into_weights(learner, residuals)
    member, direction = learner.fit_predict(key, prepared, residuals, squared_error().for_targets(residuals.y))

    # 3. Choose how far to step along its predictions.
    if derivatives.line_search is None:
        step_size = coupled.step_size_along(loss, train.scores, direction, train.data, learning_rate)
    elif learner.capabilities.refits_leaves:
        # A tree has already set each leaf to `-G / (H + penalty)`, checked against the true loss: see `fit_leaves`.
        step_size = learning_rate
    else:
        multiplier = derivatives.line_search.multiplier(train.data.weights, direction, is_newton_step=order == 2)
        step_size = learning_rate * multiplier
    # A gradient that is not a number must spoil the model, where a tree's rounding to integers would hide it.
    is_finite = jnp.isfinite(total(weighted(jnp.abs(derivatives.gradient), train.data.weights))).all()
    step_size = jnp.where(is_finite, step_size, jnp.nan)

    # 4. Update the scores.
    scores = [train.scores + step_size * direction]
    if validation is not None:
        scores.append(validation.scores + step_size * predict_by_row(learner, member, validation.data.X))
    return member, step_size, scores


# Both of these take the training data and then any validation data, with the scores of each. They give a stack of
# members, their step sizes, and the new scores.


def boost_scores_together(
    key: Array, inputs: RoundInputs, datasets: list[Data], scores: list[Array]
) -> tuple[PyTree, Array, list[Array]]:
    """One member for all of a row's scores."""
    member, step_size, scores = boosting_round(key, inputs.for_member(0), *map(ScoredRows, datasets, scores))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], member), step_size[None], scores


def boost_scores_in_turn(
    key: Array, inputs: RoundInputs, datasets: list[Data], scores: list[Array]
) -> tuple[PyTree, Array, list[Array]]:
    """One member for each score. Each steps from where the last ended, since steps taken at once can overshoot."""
    loss = inputs.loss

    def boost_one_score(summaries: PyTree, turn_number: tuple[tuple[Turn, ...], Array]) -> tuple[PyTree, PyTree]:
        """`summaries` hold, for each data set, what the loss needs to know of the scores that have had their turn."""
        turns, index = turn_number
        along = OneScore(loss, index)
        rows = [
            ScoredRows(data, turn.score, index, along.others(summary, turn))
            for data, turn, summary in zip(datasets, turns, summaries, strict=True)
        ]
        member, step_size, moved = boosting_round(jax.random.fold_in(key, index), inputs.for_member(index), *rows)
        return tuple(map(along.including, summaries, moved)), (member, step_size, moved)

    summaries, turns = zip(*(take_turns(loss, each) for each in scores), strict=True)
    _, (members, step_sizes, columns) = lax.scan(boost_one_score, summaries, (turns, jnp.arange(loss.n_scores)))
    return members, step_sizes, [each.T.reshape(-1, *loss.score_shape) for each in columns]
