"""Honest trees: splits from some of the rows, and leaves from the others."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core import settings
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.interfaces import Homogeneous
from jaxens.core.learner import Learner, checked_learner, layers
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree, brief
from jaxens.core.refitting import refit_params
from jaxens.core.settings import Number
from jaxens.learners.tree import BaseTree
from jaxens.sampling._draws import subsample
from jaxens.sampling._units import Units
from jaxens.transforms.transform import Transform


class Honest(Transform):
    """The parameters are the inner learner's."""

    fraction: Array

    @property
    def capabilities(self) -> Capabilities:
        return self.learner.capabilities

    def fit(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
        division_key, splits_key, leaves_key = jax.random.split(key, 3)
        for_splits, for_leaves = self._divide(division_key, data)
        params = self.learner.fit(splits_key, prepared, for_splits, loss)
        return refit_params(self.learner, leaves_key, params, for_leaves, loss)

    def _refit(self, key: Array, params: PyTree, data: Data, loss: Loss) -> PyTree:
        # With the key and the rows of the fit, the leaves come from the same rows again.
        division_key, _, leaves_key = jax.random.split(key, 3)
        _, for_leaves = self._divide(division_key, data)
        return self.learner._refit(leaves_key, params, for_leaves, loss)

    def _divide(self, key: Array, data: Data) -> tuple[Data, Data]:
        """The rows for the splits, and those for the leaves. Each side gets at least one row or group."""
        units = Units.of(data.weights, data.groups)
        all_but_one = 1 - 1 / jnp.maximum(units.count, 1).astype(float)
        for_splits = subsample(key, units, jnp.minimum(self.fraction, all_but_one))
        # A single one has to serve twice.
        for_leaves = jnp.where((for_splits > 0) & (units.count > 1), 0, data.weights)
        return data.replace(weights=for_splits), data.replace(weights=for_leaves)

    def check_weights(self, weights: Array, loss: Loss) -> None:
        self.learner.check_weights(weights * float(self.fraction), loss)

    def check_fit(self, params: PyTree, data: Data, loss: Loss) -> None:
        self.learner.check_fit(params, data.replace(_is_refit=True), loss)

    def warm_start_from(self, earlier: Learner, params: PyTree) -> tuple[Learner, Learner]:
        raise TypeError("put honest inside the ensemble to use init: a new division of the rows would not be honest")


@factory
def honest(learner: Learner, *, fraction: Number = 0.5) -> Learner:
    """Choose the splits of `learner` on some of the rows, and fit its leaves to the others.

    A leaf's value is then not biased by the search that made the leaf. `bagging(honest(tree()))` is an honest forest,
    in which each tree divides its own sample. Copies of a row, and `groups`, stay on one side.

    A leaf that none of the other rows reach predicts as its nearest ancestor that some do. In boosting, it takes no
    step.

    Args:
        learner: A tree of any kind, or a forest or booster of trees.
        fraction: The share of the rows or groups that chooses the splits, strictly between 0 and 1. Settings such as
            `min_leaf_weight` count only those.

    Returns:
        A learner whose parameters are those of `learner`. Its `leaf_weights` are of the rows that set the leaves.

    Example:
        >>> je.bagging(je.honest(je.tree(min_leaf_weight=5)), n_members=50)
        replicate(bootstrap(honest(tree(min_leaf_weight=5), fraction=0.5)), n_members=50)

    References:
        Athey and Imbens (2016). Recursive partitioning for heterogeneous causal effects. Proceedings of the National
        Academy of Sciences 113.

        Wager and Athey (2018). Estimation and inference of heterogeneous treatment effects using random forests.
        Journal of the American Statistical Association 113.
    """
    for layer in layers(checked_learner(learner)):
        if not isinstance(layer, BaseTree | Transform | Homogeneous):
            raise TypeError(f"honest needs a tree, or a forest or booster of trees, but got {brief(layer)}")
    return Honest(learner, settings.proper_fraction("fraction", fraction))
