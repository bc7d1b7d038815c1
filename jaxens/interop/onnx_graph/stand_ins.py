"""What takes the place of each base learner while a model is traced.

Ensembles and transforms stay as they are, so the graph follows their own code. A stand-in only predicts, so it is
registered as a `Learner` and does not inherit from it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.capabilities import Capabilities
from jaxens.core.constraints import is_named
from jaxens.core.learner import Learner, layers
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import take
from jaxens.core.pytree import PyTree, Struct, brief
from jaxens.core.walk import Part
from jaxens.interop.onnx_graph.graph import Unsupported
from jaxens.interop.onnx_graph.translate import LEARNER_PREFIX
from jaxens.interop.onnx_graph.trees import sum_leaves
from jaxens.learners.neighbors import Neighbors
from jaxens.learners.oblique import FittedOblique, ObliqueTree
from jaxens.learners.tree import Tree
from jaxens.transforms.subspace import Subspace
from jaxens.transforms.transform import Transform
from jaxens.trees.nodes import FittedTree
from jaxens.trees.predict import find_oblique_leaves_in_jax


def with_stand_ins(tree: PyTree) -> PyTree:
    """A model, or any part of one, with a stand-in for each base learner, those of frozen models included."""

    def stand_in(node: Any) -> Any:
        if not isinstance(node, Learner):
            return node
        if isinstance(node, Neighbors):
            raise Unsupported("a search of its training rows", brief(node))
        if is_named(node, "softened"):
            # It holds a learner of trees, whose `predict` it never calls.
            return _Named(node)
        if _is_tree(node):
            return _Trees(node)
        if type(node).predict is ObliqueTree.predict:
            return _ObliqueTree(node)
        inner = jax.tree.map(stand_in, node, is_leaf=lambda each: each is not node and isinstance(each, Learner))
        has_members = len(list(layers(node))) > 1
        return inner if has_members else _Named(inner)

    return jax.tree.map(stand_in, tree, is_leaf=lambda node: isinstance(node, Learner))


def _is_tree(learner: Learner) -> bool:
    """Whether it predicts as one axis-aligned tree on some of the columns."""
    if isinstance(learner, Transform):
        keeps_values = type(learner) is Subspace or not learner._overrides("transform", "predict", "predict_scores")
        return keeps_values and _is_tree(learner.learner)
    return type(learner).predict is Tree.predict and type(learner).predict_scores is Tree.predict_scores


@Learner.register
class _StandIn(Struct):
    """It holds the learner, so that a committee's members fall into the batches that they were fitted in."""

    learner: Any

    predict_scores = Learner.predict_scores
    _predict_stack = Learner._predict_stack
    _add_predictions = Learner._add_predictions

    def __getattr__(self, name: str) -> Any:
        return getattr(self.learner, name)

    def __repr__(self) -> str:
        return repr(self.learner)


class _Named(_StandIn):
    """Marks the learner's part of the jaxpr, so that a refusal can name it."""

    def predict(self, params: PyTree, X: Array) -> Array:
        return self._marked(lambda: self.learner.predict(params, X))

    def predict_scores(self, params: PyTree, X: Array, loss: Loss) -> Array:
        return self._marked(lambda: self.learner.predict_scores(params, X, loss))

    def _marked(self, compute: Callable[[], Array]) -> Array:
        compute.__name__ = LEARNER_PREFIX + brief(self.learner)
        result: Array = jax.jit(compute)()
        return result


class _ObliqueTree(_StandIn):
    """Walks down in plain JAX, since ONNX's trees have no planes."""

    def predict(self, params: FittedOblique, X: Array) -> Array:
        return take(params.tree.leaf_values, find_oblique_leaves_in_jax(params.tree.nodes, params.scaler.features(X)))


class _Trees(_StandIn):
    """Makes one operator of a whole stack of trees."""

    @property
    def capabilities(self) -> Capabilities:
        # A forest then asks for the sum of its trees, in place of each one's predictions.
        capabilities: Capabilities = self.learner.capabilities
        return capabilities.replace(uses_kernels=True)

    def predict(self, params: PyTree, X: Array) -> Array:
        return self._predict_stack(jax.tree.map(lambda leaf: leaf[None], params), X)[0]

    def _predict_stack(self, stacked_params: PyTree, X: Array) -> Array:
        trees = self._trees(stacked_params, X)
        n_trees, n_leaves = trees.leaf_weights.shape
        if n_leaves > 2**24:
            raise Unsupported("trees with more leaves than float32 can count", brief(self.learner))
        numbers = jnp.broadcast_to(jnp.arange(n_leaves)[None, :, None], (n_trees, n_leaves, 1))
        leaves = sum_leaves(trees.nodes, numbers, jnp.ones(n_trees, bool), X, n_trees)[..., 0].astype(jnp.int32)
        return jax.vmap(take, (0, 1))(trees.leaf_values, leaves)

    def _add_predictions(self, stacked_params: PyTree, factors: Array, start: Array, X: Array) -> Array:
        if X.dtype == jnp.float64:
            # The operator's sums are float32, so it only finds the leaves.
            predictions = self._predict_stack(stacked_params, X).reshape(*factors.shape, len(X), -1)
            steps = jnp.where(factors[..., None, None] == 0, 0, predictions * factors[..., None, None])
            sums = steps.sum(0).swapaxes(0, 1)
        else:
            trees = self._trees(stacked_params, X)
            values = trees.leaf_values.reshape(*trees.leaf_weights.shape, -1) * factors.reshape(-1, 1, 1)
            sums = sum_leaves(trees.nodes, values, factors.ravel() != 0, X, factors.shape[1])
        return start[None] + sums.reshape(len(X), *start.shape)

    def _trees(self, stacked_params: PyTree, X: Array) -> FittedTree:
        """The trees inside any transforms, with their features as columns of `X`."""

        def innermost(params: PyTree) -> FittedTree:
            part = Part(self.learner, params, X).innermost()
            tree: FittedTree = part.params
            if part.columns is None:
                return tree
            nodes = tree.nodes.replace(feature=part.columns[tree.nodes.feature], n_features=X.shape[1])
            return tree.replace(nodes=nodes)

        return jax.vmap(innermost)(stacked_params)
