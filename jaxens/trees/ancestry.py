"""Each node's parent and depth, for passes from the leaves up."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.numerics.arrays import put
from jaxens.trees.nodes import FittedTree


class Ancestry(NamedTuple):
    """A parent always comes before its children. The root, and each unused entry, has the root as parent and depth 0.

    Attributes:
        parent: (nodes,).
        depth: (nodes,).
        node_of_leaf: (leaves,), and 0 for an unused leaf.
    """

    parent: Array
    depth: Array
    node_of_leaf: Array

    @classmethod
    def of(cls, tree: FittedTree) -> "Ancestry":
        left = jnp.asarray(tree.nodes.left)
        node = jnp.arange(len(left), dtype=jnp.int32)
        parent = jnp.full_like(left, -1)
        parent = put(parent, left, node, left > 0)
        parent = put(parent, left + 1, node, left > 0)
        is_child = parent >= 0
        parent = jnp.maximum(parent, 0)

        # Pointer jumping: each step doubles the distance from a node to the ancestor that it points at.
        def is_below_root(state: tuple[Array, Array]) -> Array:
            ancestor, _ = state
            return ancestor.any()

        def jump(state: tuple[Array, Array]) -> tuple[Array, Array]:
            ancestor, distance = state
            return ancestor[ancestor], distance + distance[ancestor]

        _, depth = lax.while_loop(is_below_root, jump, (parent, is_child.astype(jnp.int32)))
        node_of_leaf = put(jnp.zeros(len(tree.leaf_weights), jnp.int32), -left, node, is_child & (left <= 0))
        return cls(parent, depth, node_of_leaf)

    def subtree_sums(self, of_leaves: Array) -> Array:
        """For each node, the sum over the leaves under it. Unused leaves must have 0."""
        n_nodes = len(self.parent)
        sums = jnp.zeros((n_nodes, *of_leaves.shape[1:]), of_leaves.dtype).at[self.node_of_leaf].add(of_leaves)

        # Each step doubles how far down the sums reach. Their number is fixed, so that `grad` can reverse them.
        def double(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, ancestor = state
            return sums.at[ancestor].add(sums, mode="drop"), ancestor.at[ancestor].get(mode="fill", fill_value=n_nodes)

        parent_or_none = jnp.where(self.depth > 0, self.parent, n_nodes)
        sums, _ = lax.fori_loop(0, self._n_doublings, double, (sums, parent_or_none))
        return sums

    def nearest_marked(self, is_marked: Array) -> Array:
        """For each leaf, the first node on the way up from it that `is_marked`, or else the root."""
        target = jnp.where(is_marked, jnp.arange(len(self.parent), dtype=jnp.int32), self.parent)
        target = lax.fori_loop(0, self._n_doublings, lambda _, target: target[target], target)
        nearest: Array = target[self.node_of_leaf]
        return nearest

    @property
    def _n_doublings(self) -> int:
        """Enough to cross any tree with this many leaves."""
        return len(self.node_of_leaf).bit_length()
