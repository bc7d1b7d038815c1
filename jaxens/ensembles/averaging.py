"""Averaging and voting: several learners, combined with fixed weights."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jaxens.core import settings
from jaxens.core.capabilities import Capabilities, shared_by
from jaxens.core.composite import Composite, Composition
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree, Struct, static
from jaxens.core.settings import Number
from jaxens.ensembles import aggregation
from jaxens.ensembles.committee import Committee, Members, checked_learners
from jaxens.ensembles.composition import separate_members


class FittedAverage(Struct):
    """The members, and their weights, which sum to 1."""

    members: Members
    member_weights: Array
    loss: Loss


class Averaging(Committee, Composite):
    weights: Array | None = None
    combine: str = static(default="mean")

    @property
    def capabilities(self) -> Capabilities:
        shared = shared_by(learner.capabilities for learner in self.learners)
        return super().capabilities.replace(
            refits_leaves=shared.refits_leaves, combines_members=shared.combines_members
        )

    def fit(self, key: Array, prepared: list[PyTree], data: Data, loss: Loss) -> FittedAverage:
        aggregation.check_loss(self.combine, loss)
        weights = self._unnormalized_weights()
        members, _ = self.fit_members(key, prepared, data, loss)
        return FittedAverage(members, weights / weights.sum(), loss)

    def _refit(self, key: Array, params: FittedAverage, data: Data, loss: Loss) -> FittedAverage:
        return params.replace(members=self.refit_members(key, params.members, data, loss))

    def _leaf_indices(self, params: FittedAverage, X: Array) -> Array:
        members = separate_members(self, params.members, params.loss)
        return jnp.concatenate([learner._leaf_indices(member, X) for learner, member in members])

    def composition(self, params: FittedAverage) -> Composition:
        return Composition(separate_members(self, params.members, params.loss), self.combine, params.member_weights)

    def check_fit(self, params: FittedAverage, data: Data, loss: Loss) -> None:
        self.check_members(params.members, data, loss)

    def member_weights(self, params: FittedAverage) -> Array:
        return params.member_weights

    def predict_members(self, params: FittedAverage, X: Array) -> Array:
        return self.map_members(params.members, X)

    def predict(self, params: FittedAverage, X: Array) -> Array:
        loss = params.loss

        def member_output(learner: Learner, member: PyTree) -> Array:
            if self.combine == "scores":
                return learner.predict_scores(member, X, loss)
            return aggregation.member_outputs(self.combine, learner.predict(member, X), loss)

        # Normalising the weights first could break a tie by rounding.
        weights = self._unnormalized_weights()
        outputs = self.map_members(params.members, X, member_output)
        return aggregation.aggregate(self.combine, outputs, weights, loss)

    def _unnormalized_weights(self) -> Array:
        return jnp.ones(len(self.learners)) if self.weights is None else self.weights


@factory
def averaging(
    learners: Sequence[Learner], *, weights: Number | Sequence[float] | None = None, combine: str = "mean"
) -> Learner:
    """Fit each learner to all the rows, and take their weighted average.

    With weights `w` and the members' predictions `p`, it predicts `sum(w * p) / sum(w)`. Under a loss that predicts a
    distribution, such as `normal`, the predicted spread also includes the members' disagreement.

    Args:
        learners: The members, as a list of at least one learner.
        weights: Each member's weight, of shape `(members,)`: not negative, and on any scale. By default they are equal.
        combine: What is averaged: `"mean"`, `"scores"` or `"vote"`, as in `replicate`.

    Returns:
        A learner. Its parameters have `member_weights`, of shape `(members,)`, which sum to 1.

    Example:
        >>> je.averaging([je.linear(), je.stump()], weights=[3, 1])
        averaging([linear(), tree(max_depth=1)], weights=[3, 1])
    """
    members = checked_learners(learners)
    member_weights = settings.optional(settings.member_weights, "weights", weights, length=len(members))
    return Averaging(members, weights=member_weights, combine=aggregation.checked_combine(combine))


@factory
def voting(learners: Sequence[Learner], *, weights: Number | Sequence[float] | None = None) -> Learner:
    """Hard voting: predict each class's fraction of the members' votes. It is `averaging` with `combine="vote"`.

    Each member votes for its most probable class. A tie, within a member or between vote totals, goes to the first of
    `model.classes`.

    Args:
        learners: The members, as a list of at least one learner. They must be fitted under a classification loss.
        weights: The weight of each member's vote, of shape `(members,)`: not negative, and on any scale. By default
            they are equal.

    Returns:
        A learner. Its parameters have `member_weights`, of shape `(members,)`, which sum to 1.

    Example:
        >>> X, y = np.arange(3.0)[:, None], np.array([0, 0, 1])
        >>> learner = je.voting([je.stump(), je.constant()], weights=[3, 1])
        >>> je.fit(jax.random.key(0), learner, X, y, loss=je.losses.logistic())(X).tolist()
        [0.0, 0.0, 0.75]
    """
    return averaging(learners, weights=weights, combine="vote")
