"""Model selection: the learner with the best held-out loss or metric."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence, Sized
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner, checked_learner
from jaxens.core.loss import Loss
from jaxens.core.messages import warn
from jaxens.core.pytree import PyTree, format_call
from jaxens.ensembles.committee import checked_learners
from jaxens.ensembles.stacking.combiners import Best
from jaxens.ensembles.stacking.folded import FoldFits, FoldsLike, fold_settings
from jaxens.ensembles.stacking.stack import FittedStack, Stacking
from jaxens.metrics._metric import Metric
from jaxens.metrics._names import checked_metric


class FittedSelection(FittedStack):
    @property
    def best(self) -> Array:
        """The position of the chosen learner."""
        return self.meta.member_weights.argmax(-1)


class Selection(Stacking):
    """Stacking in which the best member gets all the weight."""

    meta: Best = Best()

    def params_from_folds(self, key: Array, fits: FoldFits, held_out: Data, data: Data, loss: Loss) -> FittedSelection:
        stack = super().params_from_folds(key, fits, held_out, data, loss)
        return FittedSelection(fits=stack.fits, meta=stack.meta, member_losses=stack.member_losses)

    def check_fit(self, params: FittedStack, data: Data, loss: Loss) -> None:
        self.check_folds(params.fits, data)
        self.meta.check_fit(params.meta, data, loss)
        if params.member_losses.ndim > 1:
            # These are the parameters of many selections, which may have chosen different learners.
            self.check_spread(params, data, loss)
            return
        if failed := np.flatnonzero(~np.isfinite(params.member_losses)).tolist():
            warn(f"the learners {failed} gave NaN or infinite losses, and were passed over")
        if params.member_metrics is not None:
            lacks_value = np.isnan(params.member_metrics) & np.isfinite(params.member_losses)
            if undefined := np.flatnonzero(lacks_value).tolist():
                warn(f"the metric is NaN for the learners {undefined}, so they were passed over")
        self.check_member(params.fits, int(params.meta.member_weights.argmax()), data, loss)

    def predict(self, params: FittedStack, X: Array) -> Array:
        return self._query_best(params, lambda learner, member: learner.predict(member, X))

    def predict_scores(self, params: FittedStack, X: Array, loss: Loss) -> Array:
        return self._query_best(params, lambda learner, member: learner.predict_scores(member, X, loss))

    def __repr__(self) -> str:
        return format_call(selection, self.learners, folds=self.given_folds, metric=self.meta.metric)

    def _query_best(self, params: FittedStack, query: Callable[[Learner, PyTree], Array]) -> Array:
        """`query(learner, params)` for the chosen member. The others do not run."""
        weights = params.meta.member_weights
        weights_by_batch = [weights[np.array(batch)] for batch in self.batches]

        def query_batch(batch: list[int], stack: PyTree, batch_weights: Array) -> Array:
            learner, member = _take((self.batched_learner(batch), stack), batch_weights.argmax())
            return query(learner, member)

        branches = [
            partial(query_batch, batch, stack, batch_weights)
            for batch, stack, batch_weights in zip(self.batches, params.fits.members, weights_by_batch, strict=True)
        ]
        best_batch = jnp.stack([batch_weights.sum() for batch_weights in weights_by_batch]).argmax()
        # The weights sum to 1, or to NaN if every member failed.
        return lax.switch(best_batch, branches) * weights.sum()


def _take(stack: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stack)


@factory
def selection(
    learners: Sequence[Learner], *, folds: FoldsLike | None = None, metric: Metric | str | None = None
) -> Learner:
    """Choose the learner with the lowest loss or the best metric on held-out rows, fitted to all the training rows.

    A tie goes to the first, and a candidate whose loss is NaN or infinite is skipped with a warning. Learners that
    differ only in numeric settings are fitted by one mapped program, however many there are.

    Args:
        learners: The candidates, as a list, perhaps from `grid`.
        folds: The held-out rows, as in `stacking`. By default, the `validation` rows if `fit` gets any, and otherwise 5
            folds.
        metric: One of `metrics`, or its name, to choose by in place of the loss. It is taken over the held-out rows of
            all the folds together, and the loss breaks ties.

    Returns:
        A learner. Its parameters have the scalar `best`, the chosen position in `learners`, and each candidate's mean
        held-out loss in `member_losses` and its value of any `metric` in `member_metrics`, of shape `(members,)`.

    Example:
        >>> X = np.arange(20.0)[:, None] // 10
        >>> model = je.fit(jax.random.key(0), je.selection([je.constant(), je.stump()]), X, X[:, 0])
        >>> int(model.params.best)
        1
    """
    candidates = checked_learners(learners)
    scheme, n_folds = fold_settings(folds)
    return Selection(candidates, scheme=scheme, folds=n_folds, meta=Best(metric=checked_metric(metric)))


def grid(factory: Callable[..., Learner], /, **values: Iterable[Any]) -> list[Learner]:
    """The candidates of a grid search: `factory` called with every combination of the settings' values.

    Args:
        factory: A function that makes a learner from keyword arguments, such as `linear`.
        **values: For each setting to vary, a list of its values.

    Returns:
        A list with one learner for each combination, in which the last setting varies fastest.

    Example:
        >>> je.selection(je.grid(je.linear, l2=[0.1, 10]))
        selection([linear(l2=0.1), linear(l2=10)])
    """
    if not callable(factory):
        raise TypeError(f"factory must be a function that makes a learner, such as je.linear, got {factory!r:.60}")
    for name, options in values.items():
        if isinstance(options, str) or not isinstance(options, Iterable):
            raise TypeError(f"{name} must be a list of values, such as [{options!r:.60}]")
    n_combinations = math.prod(len(options) for options in values.values() if isinstance(options, Sized))
    settings.count("the number of combinations", n_combinations, least=0, most=10**5)
    learners = []
    for combination in itertools.product(*values.values()):
        arguments = dict(zip(values, combination, strict=True))
        learners.append(checked_learner(factory(**arguments), "its result"))
    return learners
