"""The parameters of a fitted booster."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import next_power_of_two
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree
from jaxens.core.trimming import Trimmable, generalize
from jaxens.ensembles.boosting.monitoring import Measures
from jaxens.ensembles.warm_start import splice, splice_history


class FittedRounds(Trimmable):
    """A boosted model. Its scores are `start` plus the sum of the members' predictions, each times its step size.

    Attributes:
        start: The initial scores, which are the best constant.
        members: The base learner's parameters, with leading axes (rounds, scores), or (rounds, 1) if they are joint.
            Rounds long after `best_round` may be left out.
        step_sizes: The same axes, as long as the histories, and 0 after `best_round`.
        train_loss: (n_rounds,), the mean loss after each round, and NaN for rounds not run.
        validation_loss: The same on held-out rows, or None if there were none.
        best_round: The number of rounds used for prediction.
        rounds_run: The number of rounds fitted, which is below `n_rounds` after early stopping.
        train_metric: (n_rounds,), the booster's metric after each round, if it has one and no rows were held out.
        validation_metric: The same on held-out rows, if there were any.
    """

    start: Array
    members: PyTree
    step_sizes: Array
    train_loss: Array
    validation_loss: Array | None
    best_round: Array
    rounds_run: Array
    loss: Loss
    train_metric: Array | None = None
    validation_metric: Array | None = None

    @property
    def stopped_early(self) -> Array:
        return self.rounds_run < self.train_loss.shape[-1]

    @property
    def stored_step_sizes(self) -> Array:
        """The step sizes of the rounds that `members` holds."""
        leaves = jax.tree.leaves(self.members)
        return self.step_sizes[: len(leaves[0])] if leaves else self.step_sizes

    def trimmed(self) -> Self:
        # A power of two keeps the number of distinct shapes, and so of compiled programs, small.
        n_kept = next_power_of_two(int(self.best_round.max()))
        # In a stack of boosters, the rounds' axis comes after the stack's own.
        stack_axes = (slice(None),) * self.best_round.ndim
        kept = (*stack_axes, slice(n_kept))
        return self.replace(members=jax.tree.map(lambda leaf: leaf[kept].copy(), self.members))

    def generalized(self) -> Self:
        return self.replace(members=generalize(self.members))

    @bounded_jit
    def followed_by(self, later: "FittedRounds") -> "FittedRounds":
        """This model up to its best round, with `later`'s rounds appended, for a warm start."""
        at = self.best_round

        def joined(name: str) -> Array | None:
            if getattr(self, name) is None and getattr(later, name) is None:
                return None
            return splice_history(_history_or_nan(self, name), _history_or_nan(later, name), at, jnp.nan)

        return later.replace(
            members=splice(self.members, later.members, at),
            step_sizes=splice_history(self.step_sizes, later.step_sizes, at, 0),
            best_round=at + later.best_round,
            rounds_run=at + later.rounds_run,
            **{name: joined(name) for name in Measures._fields},
        )


def _history_or_nan(fitted: FittedRounds, name: str) -> Array:
    history: Array | None = getattr(fitted, name)
    return jnp.nan * fitted.train_loss if history is None else history
