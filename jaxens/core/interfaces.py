"""What some learners can tell about their fitted models.

`api`, `explain` and `plot` know no ensemble's class. They ask `Part.find` for one of these, which ensembles declare by
inheriting from them.
"""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
from jax import Array

from jaxens.core.data import Data
from jaxens.core.learner import Learner
from jaxens.core.numerics.scaling import Scaler
from jaxens.core.pytree import PyTree

MAX_PADDED_HISTORY = 100_000
"""Up to this many rounds or epochs, a `History` has an entry for each. Above it, those never run cost nothing."""


class Ensemble(abc.ABC):
    """It has members whose predictions can be shown one by one."""

    @abc.abstractmethod
    def predict_members(self, params: PyTree, X: Array) -> Array:
        """(members, rows, ...)."""

    def member_weights(self, params: PyTree) -> Array | None:
        """(members,), on any scale, or None if there are no fixed weights."""
        return None

    @property
    def members_are_steps(self) -> bool:
        """Whether `predict_members` gives what each adds to the scores, and not predictions of the target."""
        return False


class MemberStack(NamedTuple):
    """Many fits of one learner.

    Attributes:
        params: Their parameters, with the leading axes of `weights`.
        weights: (members,), or (rounds, members of a round) for a booster's step sizes.
        combine: `"mean"`, `"scores"` or `"vote"`, as in `replicate`; `"steps"` if the scores are `start` plus the
            weighted sum of the members' predictions; or `"adaboost"` for AdaBoost's votes or median, which are no sum.
        n_used: How many entries of the first axis predict, if not all do.
    """

    learner: Learner
    params: PyTree
    weights: Array
    combine: str
    start: Array | None = None
    n_used: Array | None = None

    def member(self, index: Any) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[index], self.params)


class Homogeneous(Ensemble):
    """Its members are all fits of one learner."""

    @abc.abstractmethod
    def member_stack(self, params: PyTree) -> MemberStack: ...


class Bagged(Homogeneous):
    """Its members are independent, and it knows which training rows each one saw."""

    @abc.abstractmethod
    def bags(self, params: PyTree, n_rows: int, length: int) -> Array:
        """The rows that each member saw, which include any padding up to `length`. Raises unless `n_rows` trained."""

    @abc.abstractmethod
    def out_of_bag_weights(self, params: PyTree, bags: Array, rows: Array) -> Array:
        """(members, rows): each member's weight, or 0 if it saw the training row at that position."""

    @abc.abstractmethod
    def predict_out_of_bag(self, params: PyTree, bags: Array, X: Array) -> tuple[Array, Array]:
        """Each training row's prediction by the members that did not see it, and whether there are any."""


class Staged(abc.ABC):
    """It is built in rounds, and can predict as it stood after each."""

    n_rounds: int

    @abc.abstractmethod
    def first_rounds(self, params: PyTree, n_rounds: Array) -> PyTree:
        """Parameters of the same shapes that predict with at most this many rounds."""

    @abc.abstractmethod
    def staged_scores(self, params: PyTree, X: Array) -> Array:
        """(rounds, rows, ...)."""


class Reweighting(abc.ABC):
    """Each of its rounds gives the rows new weights."""

    @abc.abstractmethod
    def replay_weights(self, params: PyTree, data: Data) -> Array:
        """(rounds, rows), for the training data."""


class Gated(abc.ABC):
    """Its members' weights depend on the row."""

    @abc.abstractmethod
    def predict_gate(self, params: PyTree, X: Array) -> Array:
        """(rows, members)."""


class CrossValidated(abc.ABC):
    """It is fitted in folds."""

    @abc.abstractmethod
    def out_of_fold(self, params: PyTree) -> Array:
        """(rows, ...), the predictions on held-out rows."""

    @abc.abstractmethod
    def folds_ignore_padding(self, n_rows: int) -> bool:
        """Whether more rows, of weight 0, would change neither the folds nor an error about too few rows."""


class LeafQuantiles(abc.ABC):
    """Its leaves keep their training targets."""

    @abc.abstractmethod
    def quantiles(self, members: PyTree, weights: Array, X: Array, levels: Array) -> Array:
        """(rows, levels), from a stack of its fits."""


class PiecewiseConstant(abc.ABC):
    """Fitted parameters, such as a tree's, that predict one value in each leaf."""

    @property
    @abc.abstractmethod
    def n_leaves(self) -> Array:
        """With the leading axes of any stack."""


class History(NamedTuple):
    """The mean losses after each step, which is a `unit` such as a round, and the number of steps that predict.

    Attributes:
        metric: The name of the metric that was recorded too, if any was.
        train_metric: Its values, if no rows were held out.
        validation_metric: Its values, if some were.
    """

    unit: str
    train_loss: Array
    validation_loss: Array | None
    best: Array
    metric: str | None = None
    train_metric: Array | None = None
    validation_metric: Array | None = None


class Iterative(abc.ABC):
    """It records its loss as it trains."""

    @abc.abstractmethod
    def history(self, params: PyTree) -> History: ...


class StopsEarly(Iterative):
    """With `patience` and no validation set, it holds out `validation_fraction` of the rows, by `hold_out`.

    Attributes:
        validation_fraction: None without `patience`.
        min_validation_rows: If the holdout would be smaller, it holds out nothing and follows the training loss.
    """

    validation_fraction: Array | None
    min_validation_rows: ClassVar[int] = 1

    @abc.abstractmethod
    def holdout_key(self, key: Array) -> Array:
        """From the key of a fit, the one that draws its holdout."""


class KeepsScaling(abc.ABC):
    """In a warm start, it scales the columns as the first fit did."""

    # Whether NaN becomes the mean, with an indicator only in the columns where the first fit had any.
    _imputes: ClassVar[bool] = False

    @abc.abstractmethod
    def _scaler(self, params: Any) -> Scaler: ...
