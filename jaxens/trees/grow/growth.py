"""A tree that grows a batch of nodes at a time, and the size of batch that suits each platform."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.numerics.arrays import next_power_of_two, put, running_total, take_rows, true_positions
from jaxens.core.platforms import target_platform
from jaxens.trees.constraints import all_interaction_sets
from jaxens.trees.grow.batch import Batch, OpenNodes, SearchResult, new_nodes, partition, search
from jaxens.trees.grow.oblique import Projected, project
from jaxens.trees.nodes import Nodes, ObliqueNodes
from jaxens.trees.problem import Problem
from jaxens.trees.split import Splits

FEW_ROWS = 16
"""Most nodes of a full tree have so few rows that comparing all pairs is cheaper than clearing and scanning bins."""
LEFT_FIELD = 3
"""The position of `Nodes.left` in a node's record. Any set of levels follows it."""


class _Limits(NamedTuple):
    """The most that a batch holds. `codes` bounds a chunk's rows times the features that each one reads."""

    large_nodes: int
    small_nodes: int
    cells: int
    rows: int
    codes: int


# A CPU's batch stays in its cache, a GPU waits for the host after each, and a TPU pays for every row in every node.
_LIMITS = {
    "cpu": _Limits(large_nodes=32, small_nodes=2**7, cells=2**19, rows=2**10, codes=2**30),
    "gpu": _Limits(large_nodes=512, small_nodes=2**14, cells=2**23, rows=2**20, codes=2**25),
    "tpu": _Limits(large_nodes=256, small_nodes=2**11, cells=2**23, rows=2**15, codes=2**25),
}


def nodes_per_batch(problem: Problem, *, pairwise: bool) -> int:
    limits = _LIMITS[target_platform()]
    if pairwise:
        max_nodes, n_cuts, rows_per_node = limits.small_nodes, FEW_ROWS, 8
    else:
        max_nodes, n_cuts, rows_per_node = limits.large_nodes, problem.bins.width, 64
    cells_per_node = problem.n_drawn * problem.n_stats * n_cuts
    expected = min(problem.n_rows // rows_per_node, problem.leaf_capacity // 2)
    return next_power_of_two(max(2, min(max_nodes, limits.cells // cells_per_node, expected)))


def rows_per_chunk(problem: Problem, *, pairwise: bool) -> int:
    if pairwise:
        return nodes_per_batch(problem, pairwise=True) * FEW_ROWS
    limits = _LIMITS[target_platform()]
    return min(limits.rows, limits.codes // problem.n_drawn, problem.n_rows)


class Growth(NamedTuple):
    """The tree so far.

    Attributes:
        order: Row numbers, of which each open node owns a slice. See `batch.py`.
        leaf_of_row: Each row's leaf.
        records: A row for each node: feature, cut, missing_right, `Nodes.left` and any set of levels.
        n_nodes: How many of the records are in use.
        projected: The state of an oblique tree.
        allowed_sets: (nodes, words), the interaction sets that each node may still use.
    """

    order: Array
    leaf_of_row: Array
    records: Array
    n_nodes: Array
    projected: Projected | None
    allowed_sets: Array | None

    @classmethod
    def start(cls, problem: Problem, max_leaves: int) -> tuple["Growth", OpenNodes]:
        """A tree of one leaf with room for `max_leaves`, and its root."""
        order, n_positive = true_positions(problem.weights > 0, 2 * problem.n_rows)
        max_nodes = 2 * max_leaves - 1
        growth = cls(
            order=order,
            leaf_of_row=jnp.zeros(problem.n_rows, jnp.int32),
            records=jnp.zeros((max_nodes, LEFT_FIELD + 1 + problem.level_words), jnp.int32),
            n_nodes=jnp.int32(1),
            projected=None if problem.oblique is None else Projected.empty(problem, max_nodes),
            allowed_sets=all_interaction_sets(problem, max_nodes),
        )
        zero = jnp.zeros(1, jnp.int32)
        seed = lax.bitcast_convert_type(problem.seed, jnp.int32)
        root = new_nodes(node=zero, leaf=zero, start=zero, size=n_positive[None], depth=zero, seed=seed[None])
        return growth, root.only(zero + problem.is_within_depth_limit(zero) > 0)

    def node_table(self, problem: Problem) -> Nodes | ObliqueNodes:
        feature, cut, missing_right, left = self.records.T[: LEFT_FIELD + 1]
        if self.projected is not None and problem.oblique is not None:
            return ObliqueNodes(*self.projected.planes, left, problem.oblique.features.shape[1])
        level_sets = self.records[:, LEFT_FIELD + 1 :] if problem.level_words else None
        return Nodes.from_cuts(problem.bins, feature, cut, missing_right, left, level_sets)

    def batch(self, problem: Problem, nodes: OpenNodes, pairwise: bool = False) -> Batch:
        chunk_size = rows_per_chunk(problem, pairwise=pairwise)
        if self.projected is not None:
            problem = problem.replace(bins=problem.bins.replace(codes=self.projected.codes))
        return Batch(problem, self.order, nodes, chunk_size, pairwise)

    def search(self, batch: Batch) -> tuple["Growth", SearchResult]:
        """Search a batch. An oblique tree first projects its rows, and then keeps the planes of the best splits."""
        node_fit = batch.problem.fit_nodes(batch.segment_sum)
        if self.projected is None:
            return self, search(batch, node_fit, take_rows(self.allowed_sets, batch.nodes.node))
        projected, directions = project(batch, node_fit, self.projected)
        growth = self._replace(projected=projected)
        result = search(growth.batch(batch.problem, batch.nodes, batch.pairwise), node_fit)
        planes = directions.planes(result.splits, batch.problem)
        return growth._replace(projected=projected.with_planes(batch.nodes.node, planes, result.should_split)), result

    def split(self, batch: Batch, splits: Splits) -> tuple["Growth", OpenNodes]:
        """Split the nodes of the batch that have rows, and record them and their children."""
        problem = batch.problem
        is_split = batch.nodes.size_on_all_shards > 0
        is_child = jnp.repeat(is_split, 2)
        rank = running_total(is_split)
        first_child = self.n_nodes + 2 * (rank - 1)
        order, leaf_of_row, children = partition(batch, splits, self.leaf_of_row, first_child)

        parent_records = jnp.stack([splits.feature, splits.cut, splits.missing_right, first_child], 1).astype(jnp.int32)
        if splits.levels is not None:
            parent_records = jnp.concatenate([parent_records, splits.levels], 1)
        # A child is a leaf for now, so its record is all zeros but for `Nodes.left`.
        child_records = jnp.pad(-children.leaf[:, None], [(0, 0), (LEFT_FIELD, problem.level_words)])
        new_records = jnp.concatenate([parent_records, child_records])
        positions = jnp.append(batch.nodes.node, children.node)
        records = put(self.records, positions, new_records, jnp.append(is_split, is_child))

        allowed_sets = self.allowed_sets
        if allowed_sets is not None and problem.interaction_sets is not None:
            still_allowed = allowed_sets[batch.nodes.node] & problem.interaction_sets[splits.feature]
            allowed_sets = put(allowed_sets, children.node, jnp.repeat(still_allowed, 2, 0), is_child)
        return Growth(order, leaf_of_row, records, self.n_nodes + 2 * rank[-1], self.projected, allowed_sets), children
