"""Searching and partitioning a batch of nodes, at a cost that follows their rows.

Each node owns a slice of `order`, a list of row numbers. A batch lays its slices end to end and works through them in
chunks of a fixed size. `order` has two halves, and a split moves a node's rows to the same place in the other half.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.mesh import add_shards, from_first_shard
from jaxens.core.numerics.arrays import (
    count_below,
    put,
    reduce_along,
    running_count,
    running_total,
    take,
    take_cells,
    take_rows,
)
from jaxens.core.numerics.segments import Row, RowFunction
from jaxens.core.numerics.sums import segment_totals, weighted
from jaxens.core.pytree import PyTree, Struct, static
from jaxens.trees import categorical, constraints, histogram, level_noise, randomness
from jaxens.trees.fixed_point import Scale
from jaxens.trees.problem import NodeFit, Problem, scale_and_impurity
from jaxens.trees.split import (
    Candidates,
    Splits,
    best_splits,
    candidates_from_prefix_sums,
    candidates_from_rows,
    is_worthwhile,
)

# Beyond this, a bisection finds each row's node.
_MOST_SLOTS_COMPARED = 256


class OpenNodes(NamedTuple):
    """Nodes that may yet split, as int32 arrays.

    Attributes:
        node: Its position in the node table.
        leaf: The leaf number that the node has for now, and hands to its left child.
        start: Where its slice of `order` starts.
        size: Its number of rows on this device; 0 for an unused entry.
        depth: Its depth.
        seed: The bits of its random seed.
        n_draws: How many draws of features have found no split.
        min_priority: The bits of the lowest priority among those features.
    """

    node: Array
    leaf: Array
    start: Array
    size: Array
    depth: Array
    seed: Array
    n_draws: Array
    min_priority: Array

    def packed(self) -> Array:
        """One array (nodes, fields), so that a single scatter moves them all."""
        return jnp.stack([jnp.asarray(field, jnp.int32) for field in jnp.broadcast_arrays(*self)], -1)

    @classmethod
    def unpack(cls, records: Array) -> "OpenNodes":
        return cls(*records.T)

    @property
    def size_on_all_shards(self) -> Array:
        return add_shards(self.size)

    def only(self, wanted: Array) -> "OpenNodes":
        """With the other nodes marked as unused."""
        return self._replace(size=jnp.where(wanted, self.size, 0))


class SearchResult(NamedTuple):
    """A node either `should_split`, must `draw_again` as `redrawn`, or stays a leaf."""

    splits: Splits
    should_split: Array
    draw_again: Array
    redrawn: OpenNodes


class _Sums(NamedTuple):
    """What a search reads. `squares` are the nodes' sums of `row_squares`, if the problem `discounts_levels`."""

    candidates: Candidates
    ranking: categorical.Ranking | None
    squares: Array | None


class Chunk(NamedTuple):
    """A fixed number of a batch's rows. Every array is (entries,).

    Attributes:
        slot: The position of the entry's node in the batch.
        offset: The entry's position among that node's rows.
        is_valid: False for padding.
        row: Its row number.
    """

    slot: Array
    offset: Array
    is_valid: Array
    row: Array


class Batch(Struct):
    """Nodes and their rows. With `pairwise`, every node has an equal share of a single chunk, and fits in it."""

    problem: Problem
    order: Array
    nodes: OpenNodes
    chunk_size: int = static()
    pairwise: bool = static(default=False)

    @property
    def n_slots(self) -> int:
        return len(self.nodes.size)

    @property
    def seeds(self) -> Array:
        return _seeds(self.nodes)

    @property
    def starts_in_batch(self) -> Array:
        """Where each node's rows start, when they are laid end to end."""
        if self.pairwise:
            return jnp.arange(0, self.chunk_size, self.chunk_size // self.n_slots, dtype=jnp.int32)
        return running_total(self.nodes.size) - self.nodes.size

    def chunk(self, order: Array, starts: Array, index: Array | int) -> Chunk:
        """Chunk number `index`. `starts` is `starts_in_batch`, which callers compute outside their loops."""
        position = index * self.chunk_size + jnp.arange(self.chunk_size, dtype=jnp.int32)
        if self.pairwise:
            slot = lax.div(position, jnp.int32(self.chunk_size // self.n_slots))
        elif self.n_slots > _MOST_SLOTS_COMPARED:
            slot = count_below(starts[1:], position + 1)
        else:
            slot = jnp.sum(starts[1:, None] <= position[None], 0, dtype=jnp.int32)
        offset = position - take(starts, slot)
        is_valid = offset < take(self.nodes.size, slot)
        row = take(order, take(self.nodes.start, slot) + jnp.where(is_valid, offset, 0))
        # Without the barrier, JAX 0.10 repeats these gathers in each consumer, and copies `order` before a write.
        return Chunk(*lax.optimization_barrier((slot, offset, is_valid, row)))

    def fold(self, step: Callable[[Array | int, PyTree], PyTree], initial: PyTree) -> PyTree:
        """`state = step(index, state)` for each chunk."""
        if self.pairwise or self.chunk_size >= self.problem.n_rows:
            return step(0, initial)
        return lax.fori_loop(0, (self.nodes.size.sum() + self.chunk_size - 1) // self.chunk_size, step, initial)

    def total(self, terms: Callable[[Chunk], Array]) -> Array:
        """Each node's weighted sum (nodes, length) of `terms(chunk)`, which is (entries, length)."""
        return add_shards(self.total_on_device(terms))

    def total_on_device(self, terms: Callable[[Chunk], Array]) -> Array:
        starts = self.starts_in_batch

        def of_chunk(index: Array | int) -> Array:
            chunk = self.chunk(self.order, starts, index)
            values = weighted(terms(chunk), self.weights(chunk))
            if self.pairwise:
                return reduce_along(jnp.add, values.reshape(self.n_slots, -1, values.shape[1]), 1)
            return segment_totals(values, chunk.slot, self.n_slots)

        if self.pairwise:
            return of_chunk(0)
        zeros = jnp.zeros_like(jax.eval_shape(of_chunk, 0))
        sums: Array = self.fold(lambda index, sums: sums + of_chunk(index), zeros)
        return sums

    def segment_sum(self, fn: RowFunction, state: PyTree) -> Array:
        return self.total(lambda chunk: jax.vmap(fn)(take_rows(state, chunk.slot), self.rows(chunk)))

    def rows(self, chunk: Chunk) -> Row:
        return take_rows(self.problem.rows, chunk.row)

    def targets(self, chunk: Chunk, node_fit: NodeFit | None) -> Array:
        return jax.vmap(self.problem.target)(take_rows(node_fit, chunk.slot), self.rows(chunk))

    def weights(self, chunk: Chunk) -> Array:
        return jnp.where(chunk.is_valid, take(self.problem.weights, chunk.row), 0)

    def codes(self, row: Array, feature: Array) -> Array:
        return take_cells(self.problem.bins.codes, row, feature)


def search(batch: Batch, node_fit: NodeFit | None, allowed_sets: Array | None = None) -> SearchResult:
    """Find each node's best split among its next draw of features.

    `node_fit` is from `Problem.fit_nodes`, and `allowed_sets` are the interaction sets that each node may still use.
    """
    problem, nodes = batch.problem, batch.nodes
    first_rows = take_rows(problem.rows, take(batch.order, nodes.start))
    first_targets = from_first_shard(jax.vmap(problem.target)(node_fit, first_rows), nodes.size > 0)

    def row_magnitudes(chunk: Chunk) -> Array:
        curvature = take_rows(problem.curvature, chunk.row)
        return problem.row_magnitudes(curvature, batch.targets(chunk, node_fit), take(first_targets, chunk.slot))

    if problem.tree_scale is None:
        scale, is_impure = scale_and_impurity(problem, batch.total_on_device(row_magnitudes))
    else:
        scale = jax.tree.map(lambda unit: jnp.full(batch.n_slots, unit), problem.tree_scale)
        is_impure = nodes.size_on_all_shards > 0
    features, min_priority = _draw_features(problem, nodes)

    def codes_and_stats(chunk: Chunk) -> tuple[Array, Array]:
        targets = batch.targets(chunk, node_fit)
        if not problem.shares_scale:
            targets = problem.centred(targets, take(first_targets, chunk.slot))
        curvature = take_rows(problem.curvature, chunk.row)
        stats = problem.quantize(batch.weights(chunk), curvature, targets, take_rows(scale, chunk.slot))
        if problem.draws_features:
            return batch.codes(chunk.row[:, None], take(features, chunk.slot)), stats
        return take(problem.bins.codes, chunk.row), stats

    find_candidates = _pairwise_candidates if batch.pairwise else _histogram_candidates
    candidates, ranking, squares = find_candidates(batch, codes_and_stats, scale, features)
    draws = randomness.threshold_draws(batch.seeds, features.T) if problem.random_thresholds else None
    signs = constraints.split_signs(problem, features.T, allowed_sets, batch.n_slots)
    gain_shares = None
    if ranking is not None and squares is not None:
        gain_shares = ranking.gain_shares(problem, squares, scale.weight, features.T)
    splits = best_splits(problem, candidates, scale, None, draws, signs, gain_shares)
    if ranking is not None:
        splits = ranking.to_level_sets(problem, splits)
    has_untried_features = (nodes.n_draws + 1) * problem.n_drawn < problem.bins.n_features
    return SearchResult(
        splits._replace(feature=features[jnp.arange(batch.n_slots), splits.feature]),
        should_split=is_impure & is_worthwhile(problem, splits),
        draw_again=is_impure & (splits.gain == -jnp.inf) & has_untried_features,
        redrawn=nodes._replace(n_draws=nodes.n_draws + 1, min_priority=min_priority),
    )


def _pairwise_candidates(
    batch: Batch, codes_and_stats: Callable[[Chunk], tuple[Array, Array]], scale: Scale, features: Array
) -> _Sums:
    """A cut at each row of a small node. `features` (nodes, n_drawn) are those that the nodes drew."""

    def nodes_last(entries: Array) -> Array:
        return entries.reshape(batch.n_slots, -1, entries.shape[1]).transpose(1, 2, 0)

    codes, stats = codes_and_stats(batch.chunk(batch.order, batch.starts_in_batch, 0))
    squares = None
    if batch.problem.discounts_levels:
        squares = level_noise.row_squares(batch.problem, stats).reshape(batch.n_slots, -1).sum(1)
    codes, stats = lax.optimization_barrier((nodes_last(codes), nodes_last(stats)))
    ranking = None
    if batch.problem.categories is not None:
        ranked = categorical.rank_rows(batch.problem, codes, stats, scale.weight, features.T)
        codes, ranking = lax.optimization_barrier(ranked)
    return _Sums(candidates_from_rows(codes, stats), ranking, squares)


def _histogram_candidates(
    batch: Batch, codes_and_stats: Callable[[Chunk], tuple[Array, Array]], scale: Scale, features: Array
) -> _Sums:
    """A cut at each bin. The arguments are those of `_pairwise_candidates`."""
    problem, starts = batch.problem, batch.starts_in_batch

    def add_chunk(index: Array | int, sums: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
        by_bin, squares = sums
        chunk = batch.chunk(batch.order, starts, index)
        codes, stats = codes_and_stats(chunk)
        if squares is not None:
            squares += segment_totals(level_noise.row_squares(problem, stats), chunk.slot, batch.n_slots)[:, 0]
        return histogram.accumulate_in_order(by_bin, codes, chunk.slot, stats), squares

    empty = histogram.zeros(problem.bins.width, problem.n_drawn, batch.n_slots, problem.n_stats)
    by_bin, squares = batch.fold(add_chunk, (empty, jnp.zeros(batch.n_slots) if problem.discounts_levels else None))
    prefix_sums = scale.rounded(scale.add_devices(histogram.prefix_sums(by_bin)), problem.first_target)
    ranking = None
    if problem.categories is not None:
        drawn = features.T if problem.draws_features else None
        prefix_sums, ranking = categorical.rank_prefix_sums(problem, prefix_sums, scale.weight, drawn)
    return _Sums(candidates_from_prefix_sums(prefix_sums), ranking, jax.tree.map(scale.add_squares, squares))


def partition(batch: Batch, splits: Splits, leaf_of_row: Array, first_child: Array) -> tuple[Array, Array, OpenNodes]:
    """Move each node's rows to its children. Returns `order`, `leaf_of_row` and the children, left then right.

    Children that are too deep or too light to split come back with size 0.
    """
    problem, nodes, starts = batch.problem, batch.nodes, batch.starts_in_batch
    half = len(batch.order) // 2
    new_start = jnp.where(nodes.start < half, nodes.start + half, nodes.start - half)
    new_leaf = (first_child + 1) // 2

    def move_chunk(index: Array | int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Left rows fill a slice from its front and right rows from its back, so one pass is enough."""
        order, leaf_of_row, n_right = state
        slot, offset, is_valid, row = batch.chunk(order, starts, index)
        row_splits = take_rows(splits, slot)
        code = batch.codes(row, row_splits.feature)
        in_set = False if splits.levels is None else categorical.is_in_level_set(splits.levels, slot, code)
        right = is_valid & (row_splits.goes_right(code) ^ in_set)
        rights_before = jnp.append(jnp.int32(0), running_count(right))
        bounds = jnp.stack([starts, starts + nodes.size]) - index * batch.chunk_size
        at_start, at_end = take(rights_before, jnp.clip(bounds, 0, batch.chunk_size))
        # How many earlier rows of the same node went right, in this chunk and those before it.
        rank = rights_before[:-1] + take(n_right - at_start, slot)
        destination = take(new_start, slot) + jnp.where(right, take(nodes.size, slot) - 1 - rank, offset - rank)
        order = put(order, destination, row, is_valid)
        leaf_of_row = put(leaf_of_row, row, take(new_leaf, slot), right)
        return order, leaf_of_row, n_right + at_end - at_start

    order, leaf_of_row, n_right = batch.fold(move_chunk, (batch.order, leaf_of_row, jnp.zeros_like(nodes.size)))

    def interleave(left: Array, right: Array) -> Array:
        return jnp.stack([left, right], 1).ravel()

    n_left = nodes.size - n_right
    depth = jnp.repeat(nodes.depth + 1, 2)
    seeds = lax.bitcast_convert_type(randomness.child_seeds(_seeds(nodes)).ravel(), jnp.int32)
    children = new_nodes(
        node=interleave(first_child, first_child + 1),
        leaf=interleave(nodes.leaf, new_leaf),
        start=interleave(new_start, new_start + n_left),
        size=interleave(n_left, n_right),
        depth=depth,
        seed=seeds,
    )
    is_heavy_enough = interleave(splits.left_weight, splits.right_weight) >= 2 * problem.min_leaf_weight * (1 - 1e-5)
    max_rows = problem.n_rows_on_all_shards
    is_shallow_enough = (depth < min(problem.max_depth or max_rows, max_rows)) & problem.is_within_depth_limit(depth)
    return order, leaf_of_row, children.only(is_heavy_enough & is_shallow_enough & (children.size_on_all_shards > 1))


def new_nodes(node: Array, leaf: Array, start: Array, size: Array, depth: Array, seed: Array) -> OpenNodes:
    """Nodes that have drawn no features yet."""
    above_every_priority = jnp.full_like(node, 2**30)
    return OpenNodes(node, leaf, start, size, depth, seed, jnp.zeros_like(node), above_every_priority)


def _seeds(nodes: OpenNodes) -> Array:
    return lax.bitcast_convert_type(nodes.seed, jnp.uint32)


def _draw_features(problem: Problem, nodes: OpenNodes) -> tuple[Array, Array]:
    """Features (nodes, n_drawn), and the new `min_priority`. Features that failed before fill a short last draw."""
    n_features = problem.bins.n_features
    if not problem.draws_features:
        return jnp.broadcast_to(
            jnp.arange(n_features, dtype=jnp.int32), (len(nodes.size), n_features)
        ), nodes.min_priority
    priorities = randomness.feature_priorities(_seeds(nodes), n_features)
    is_untried = priorities < lax.bitcast_convert_type(nodes.min_priority, jnp.float32)[:, None]
    drawn, features = lax.top_k(jnp.where(is_untried, priorities, 0), problem.n_drawn)
    return features, lax.bitcast_convert_type(drawn.min(1), jnp.int32)
