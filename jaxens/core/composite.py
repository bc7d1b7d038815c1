"""How an ensemble of different learners, or of fold models, makes its output. `explain` follows it to the members."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxens.core.interfaces import Homogeneous, MemberStack
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree


class Composition(NamedTuple):
    """Fitted members, and what combines them.

    Attributes:
        members: Each one's learner, which may be `FoldModels`, and its parameters.
        combine: `"mean"`, `"scores"` or `"vote"`, as in `averaging`; `"best"` if the one member of weight 1 predicts;
            `"meta"` if `meta` predicts from the members' predictions; or `"calibration"` if it gives scores that are
            nearly linear in those of the only member.
        weights: (members,), adding up to 1, or None if a meta-learner gives no weights.
        meta: A pytree function of the members' predictions, (rows, members, ...), and of `X`.
        passthrough: Whether `meta` reads `X`.
        losses: (members,), the mean losses on held-out rows, if any were held out.
        metric: The name of a metric that judged the members, and its value for each.
    """

    members: tuple[tuple[Any, PyTree], ...]
    combine: str
    weights: Array | None
    meta: Callable[[Array, Array], Array] | None = None
    passthrough: bool = False
    losses: Array | None = None
    metric: tuple[str, Array] | None = None


class Composite(abc.ABC):
    """Its output is a function of the outputs of a list of members."""

    @abc.abstractmethod
    def composition(self, params: PyTree) -> Composition: ...


@Homogeneous.register
class FoldModels(NamedTuple):
    """Takes the place of a learner in a `Part`, for the average of its fits to folds.

    The parameters are the stack of those fits, and the folds' weights.
    """

    learner: Learner
    loss: Loss

    def predict(self, params: PyTree, X: Array) -> Array:
        fits, fold_weights = params
        return self.loss.pool(self.learner._predict_stack(fits, X), fold_weights)

    def member_stack(self, params: PyTree) -> MemberStack:
        fits, fold_weights = params
        return MemberStack(self.learner, fits, fold_weights, "mean")

    def _unwrap(self, part: Any) -> None:
        return None
