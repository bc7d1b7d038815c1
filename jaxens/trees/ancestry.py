"""Each node's parent and depth, and totals along a tree's paths and over its subtrees."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import tuned_for_cpu
from jaxens.core.mesh import varying_like
from jaxens.core.numerics.arrays import per_row, put, take
from jaxens.trees.nodes import FittedTree


class LeafOrder(NamedTuple):
    """The leaves from left to right, so that those under any node are a range.

    Attributes:
        leaf_nodes: (leaves,), the node at each position, and 0 after the last.
        start: (nodes,), the position of the first leaf under a node.
        stop: (nodes,), the position after its last. The range is empty for an unused entry, or a root with no split.
    """

    leaf_nodes: Array
    start: Array
    stop: Array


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
        depth = path_totals(jnp.add, is_child.astype(jnp.int32), parent, depth_bound(tree))
        node_of_leaf = put(jnp.zeros(len(tree.leaf_weights), jnp.int32), -left, node, is_child & (left <= 0))
        return cls(parent, depth, node_of_leaf)

    def subtree_sums(self, of_leaves: Array) -> Array:
        """For each node, the sum over the leaves under it. Unused leaves must have 0."""
        if tuned_for_cpu():
            return self._scattered_sums(of_leaves)
        # A float scatter on a GPU adds in no fixed order, so its result changes from run to run.
        order = self.leaf_order()
        in_order = put(jnp.zeros_like(of_leaves), order.start[self.node_of_leaf], of_leaves, self.node_of_leaf > 0)
        return range_sums(in_order, order.start, order.stop).at[0].set(of_leaves.sum(0))

    def leaf_order(self) -> LeafOrder:
        is_used = self.node_of_leaf > 0
        counts = self._scattered_sums(is_used.astype(jnp.int32))
        is_right_child = (jnp.roll(self.depth, 1) > 0) & (jnp.roll(self.parent, 1) == self.parent) & (self.depth > 0)
        skipped = jnp.where(is_right_child, jnp.roll(counts, 1), 0)
        start = path_totals(jnp.add, skipped, self.parent, len(is_used) - 1)
        leaf_nodes = put(jnp.zeros_like(self.node_of_leaf), start[self.node_of_leaf], self.node_of_leaf, is_used)
        return LeafOrder(leaf_nodes, start, start + counts)

    def nearest_marked(self, is_marked: Array) -> Array:
        """For each leaf, the first node on the way up from it that `is_marked`, or else the root."""
        target = jnp.where(is_marked, jnp.arange(len(self.parent), dtype=jnp.int32), self.parent)
        target = lax.fori_loop(0, self._n_doublings, lambda _, target: target[target], target)
        nearest: Array = target[self.node_of_leaf]
        return nearest

    def _scattered_sums(self, of_leaves: Array) -> Array:
        n_nodes = len(self.parent)
        sums = jnp.zeros((n_nodes, *of_leaves.shape[1:]), of_leaves.dtype).at[self.node_of_leaf].add(of_leaves)

        # Each step doubles how far down the sums reach. Their number is fixed, so that `grad` can reverse them.
        def double(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            sums, ancestor = state
            return sums.at[ancestor].add(sums, mode="drop"), ancestor.at[ancestor].get(mode="fill", fill_value=n_nodes)

        parent_or_none = jnp.where(self.depth > 0, self.parent, n_nodes)
        sums, _ = lax.fori_loop(0, self._n_doublings, double, (sums, parent_or_none))
        return sums

    @property
    def _n_doublings(self) -> int:
        """Enough to cross any tree with this many leaves."""
        return len(self.node_of_leaf).bit_length()


def depth_bound(tree: FittedTree) -> int:
    """The greatest depth that a tree of these shapes can have."""
    return tree.nodes.heap_depth or len(tree.leaf_weights) - 1


def path_totals(combine: Callable[[Array, Array], Array], values: Array, parent: Array, max_depth: int | None) -> Array:
    """Combine each node's values with those of all its ancestors. The root's must be the identity of `combine`.

    Given `max_depth`, an accelerator takes a fixed number of steps, and so does not wait for the host.
    """

    # Pointer jumping: each step doubles the distance from a node to the ancestor that it points at.
    def jump(state: tuple[Array, Array]) -> tuple[Array, Array]:
        totals, ancestor = state
        return combine(totals, totals[ancestor]), ancestor[ancestor]

    if max_depth is None or tuned_for_cpu():
        totals, _ = lax.while_loop(lambda state: state[1].any(), jump, (values, parent))
    else:
        totals, _ = lax.fori_loop(0, max(max_depth - 1, 0).bit_length(), lambda _, state: jump(state), (values, parent))
    return totals


def range_sums(values: Array, start: Array, stop: Array) -> Array:
    """Each `values[start:stop].sum(0)`, from a segment tree. Differences of prefix sums would lose the small ones."""
    levels = [values]
    while n_pairs := len(levels[-1]) // 2:
        levels.append(levels[-1][: 2 * n_pairs].reshape(n_pairs, 2, *values.shape[1:]).sum(1, dtype=values.dtype))
    table, offsets = jnp.concatenate(levels), np.cumsum([0, *map(len, levels[:-1])], dtype=np.int32)

    def entries(index: Array, is_taken: Array) -> Array:
        # Those that are not taken all read one entry, which stays in the cache.
        taken = take(table, jnp.where(is_taken, index, 0))
        return jnp.where(per_row(is_taken, taken), taken, 0)

    def add_level(state: tuple[Array, Array, Array], offset: Array) -> tuple[tuple[Array, Array, Array], None]:
        # An end of the range that splits a pair is added now. The rest of it is a range of pairs.
        sums, start, stop = state
        first = entries(offset + start, (start < stop) & (start & 1 > 0))
        last = entries(offset + stop - 1, (start < stop) & (stop & 1 > 0))
        return (sums + (first + last), (start + 1) >> 1, stop >> 1), None

    # Unrolled, the levels' gathers could all be in memory at once.
    zeros = varying_like(jnp.zeros((len(start), *values.shape[1:]), values.dtype), (values, start, stop))
    (sums, _, _), _ = lax.scan(add_level, (zeros, start, stop), jnp.asarray(offsets))
    return sums
