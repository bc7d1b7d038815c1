"""The grower for deep trees: a work queue, whose cost follows the nodes that exist."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.mesh import count_shards
from jaxens.core.numerics.arrays import put, running_total
from jaxens.core.pytree import PyTree
from jaxens.trees.categorical import with_root_noise
from jaxens.trees.grow.batch import OpenNodes
from jaxens.trees.grow.best_first import grow_best_first
from jaxens.trees.grow.growth import FEW_ROWS, Growth, nodes_per_batch
from jaxens.trees.nodes import Nodes, ObliqueNodes
from jaxens.trees.problem import Problem


class _Stack(NamedTuple):
    """Packed `OpenNodes`, of which the first `height` are in use."""

    records: Array
    height: Array

    def push(self, nodes: OpenNodes) -> "_Stack":
        wanted = nodes.size_on_all_shards > 0
        rank = running_total(wanted)
        return _Stack(put(self.records, self.height + rank - 1, nodes.packed(), wanted), self.height + rank[-1])

    def pop(self, count: int) -> tuple["_Stack", OpenNodes]:
        """Take up to `count` nodes, padded with unused ones."""
        rest = jnp.maximum(self.height - count, 0)
        top = lax.dynamic_slice_in_dim(self.records, rest, count)
        return _Stack(self.records, rest), OpenNodes.unpack(top).only(jnp.arange(count) < self.height)


def grow_from_queue(problem: Problem) -> tuple[Nodes | ObliqueNodes, Array]:
    """The tree, and the leaf of each row of positive weight."""
    problem = with_root_noise(problem)
    if problem.shares_scale:
        problem = problem.replace(tree_scale=problem.shared_scale(problem.fixed_targets()))
    growth = grow_best_first(problem) if problem.grows_best_first else _grow_fully(problem)
    return growth.node_table(problem), growth.leaf_of_row


def _grow_fully(problem: Problem) -> Growth:
    """Split every node that can be split: all the large ones, and then the small ones."""
    growth, root = Growth.start(problem, problem.leaf_capacity)
    separates_small_nodes = problem.bins.width > FEW_ROWS and problem.leaf_capacity * FEW_ROWS > problem.n_rows > 256
    # Pairs of rows cannot be compared across devices.
    separates_small_nodes &= count_shards() == 1
    capacity = min(problem.leaf_capacity, problem.n_rows_on_all_shards // 2) + nodes_per_batch(problem, pairwise=True)
    empty = _Stack(jnp.zeros((capacity, len(root)), jnp.int32), jnp.int32(0))
    large = _Stack(empty.records.at[:1].set(root.packed()), jnp.int32(1))
    growth, small = _drain(problem, growth, large, empty if separates_small_nodes else None, pairwise=False)
    if small is not None:
        growth, _ = _drain(problem, growth, small, None, pairwise=True)
    return growth


def _drain(
    problem: Problem, growth: Growth, stack: _Stack, small: _Stack | None, *, pairwise: bool
) -> tuple[Growth, _Stack | None]:
    """Work until the stack is empty, setting aside nodes of few rows if there is a `small` stack for them."""
    n_nodes = nodes_per_batch(problem, pairwise=pairwise)

    def split_batch(state: PyTree) -> PyTree:
        growth, small, stack, nodes = state
        growth, result = growth.search(growth.batch(problem, nodes, pairwise))
        splitting = growth.batch(problem, nodes.only(result.should_split), pairwise)
        growth, children = growth.split(splitting, result.splits)
        # A node that draws again has no children, so it takes its left child's place.
        draws_again = jnp.pad(result.draw_again[:, None], [(0, 0), (0, 1)]).reshape(-1, 1)
        redrawn = jnp.repeat(result.redrawn.packed(), 2, 0)
        waiting = OpenNodes.unpack(jnp.where(draws_again, redrawn, children.packed()))
        if small is not None:
            small = small.push(waiting.only(waiting.size <= FEW_ROWS))
            waiting = waiting.only(waiting.size > FEW_ROWS)
        # Popping before the push would make XLA (JAX 0.10) copy the whole stack at every step.
        stack, nodes = stack.push(waiting).pop(n_nodes)
        return growth, small, stack, nodes

    def has_work(state: PyTree) -> Array:
        *_, nodes = state
        return nodes.size_on_all_shards.any()

    stack, nodes = stack.pop(n_nodes)
    growth, small, _, _ = lax.while_loop(has_work, split_batch, (growth, small, stack, nodes))
    return growth, small
