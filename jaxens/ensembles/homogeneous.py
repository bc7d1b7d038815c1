"""The base of ensembles whose members are all fits of one learner."""

from math import prod

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.blocks import map_in_blocks
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.interfaces import Homogeneous
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree, count_bytes
from jaxens.core.stepping import SteppedLearner


class HomogeneousEnsemble(SteppedLearner, Homogeneous):
    """All members share the base learner's `prepare`, and by default the ensemble has its capabilities."""

    learner: Learner

    @property
    def capabilities(self) -> Capabilities:
        return self.learner.capabilities.replace(uses_kernels=False)

    def prepare(self, data: Data) -> PyTree:
        return self.learner.prepare(data)

    def check_weights(self, weights: Array, loss: Loss) -> None:
        self.learner.check_weights(weights, loss)

    def _leaf_indices(self, params: PyTree, X: Array) -> Array:
        stack = self.member_stack(params)
        # A booster's members have two leading axes, and the rounds that were not run may be left out.
        stack_shape = jax.tree.leaves(stack.params)[0].shape[: stack.weights.ndim]
        members = jax.tree.map(
            lambda leaf: leaf.reshape(prod(stack_shape), *leaf.shape[len(stack_shape) :]), stack.params
        )
        leaves = map_in_blocks(lambda member: self.learner._leaf_indices(member, X), members, 8 * count_bytes(X))
        predicts = stack.weights[: stack_shape[0]] != 0
        return jnp.where(predicts.reshape(-1, 1, 1), leaves, -1).reshape(-1, len(X))

    def _select_columns(self, prepared: PyTree, columns: Array, narrowed: Data) -> PyTree:
        return self.learner._select_columns(prepared, columns, narrowed)
