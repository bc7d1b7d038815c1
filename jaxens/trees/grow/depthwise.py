"""The grower for shallow trees: one depth at a time, in a complete heap.

A depth is searched a block of parents at a time. So one compiled loop serves every depth, at a cost that follows its
number of nodes. While the tree grows, a depth lists the lighter child of every parent and then every heavier one, so
that histograms move in long runs.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import tuned_for_cpu
from jaxens.core.mesh import add_shards, from_first_shard
from jaxens.core.numerics.arrays import next_power_of_two, put, take, take_rows
from jaxens.core.numerics.segments import sum_over_segments
from jaxens.core.numerics.sums import segment_totals, weighted
from jaxens.trees import categorical, constraints, histogram, level_noise, randomness
from jaxens.trees.binning import MISSING
from jaxens.trees.fixed_point import Scale, are_sums_wide
from jaxens.trees.grow import oblivious
from jaxens.trees.nodes import Nodes
from jaxens.trees.problem import Problem, scale_and_impurity
from jaxens.trees.split import Splits, best_splits, candidates_from_prefix_sums, is_worthwhile

# The length of a node's record before its set of levels: see `_records`.
_N_FIELDS = 5
_CPU_BLOCK_CELLS = 2**15
_ACCELERATOR_BLOCK_CELLS = 2**22


class _State(NamedTuple):
    """The state before a depth is split. Arrays over nodes have room for the last depth searched, or for the leaves.

    Attributes:
        node_of_row: Each row's node.
        heap_position: Each node's number in the heap.
        is_open: Whether each node may split.
        seeds: Each node's random seed.
        sums: (blocks, 2, bins, stats, features x parents), the `prefix_sums` of the depth last searched, as
            `Scale.add_devices` gives them.
        heap: The `_records` so far.
        allowed_sets: The interaction sets that each node may still use.
    """

    node_of_row: Array
    heap_position: Array
    is_open: Array
    seeds: Array
    sums: Array
    heap: Array
    allowed_sets: Array | None


class _Histograms(NamedTuple):
    """How to get one depth's histograms.

    Attributes:
        of_block: Takes a block's number and `_State.sums`, and gives that block's new entry of `sums`.
        scale: By node, or scalars.
        is_impure: By node, or True for all.
        squares: By node, from `_node_squares`.
    """

    of_block: Callable[[Array, Array], Array]
    scale: Scale
    is_impure: Array | bool
    squares: Array | None


_HistogramMethod = Callable[[Array, _State], _Histograms]


def grow_depthwise(problem: Problem) -> tuple[Nodes, Array]:
    """The tree, and the leaf of every row, those of weight 0 too."""
    if problem.categories is None or not problem.is_oblivious:
        return _grow(categorical.with_root_noise(problem), lambda splits: splits)
    ranked, ranking = categorical.rank_at_root(problem)
    return _grow(ranked, partial(ranking.to_level_sets, problem))


def _grow(problem: Problem, to_level_sets: Callable[[Splits], Splits]) -> tuple[Nodes, Array]:
    max_depth, bins = problem.max_depth, problem.bins
    assert max_depth is not None
    if problem.curvature is None:
        method: _HistogramMethod = partial(_histograms_from_rows, problem)
    else:
        method = _histogram_subtraction(problem)

    def split_depth(state: _State, depth: Array) -> tuple[_State, None]:
        return _split_depth(problem, method, depth, state), None

    state, _ = lax.scan(split_depth, _root_state(problem, max_depth), jnp.arange(max_depth, dtype=jnp.int32))

    feature, cut, missing_right, is_split, _ = state.heap.T[:_N_FIELDS]
    # Entries that the tree never reached are all zeros.
    cut = jnp.where(is_split > 0, cut, bins.width - 1)
    level_sets = state.heap[:, _N_FIELDS:] if problem.level_words else None
    unused = jnp.zeros(len(cut))
    splits = to_level_sets(Splits(feature, cut, missing_right, unused, unused, unused, level_sets))

    leftmost_leaf = np.concatenate([np.arange(2**depth) << (max_depth - depth) for depth in range(max_depth + 1)])
    node = np.arange(len(is_split))
    first_leaf = 2**max_depth - 1
    has_children = node < first_leaf if problem.is_oblivious else is_split > 0
    left = jnp.where(has_children, 2 * node + 1, -leftmost_leaf)
    leaf = take(state.heap_position, state.node_of_row) - first_leaf
    return Nodes.from_cuts(bins, feature, splits.cut, missing_right, left, splits.levels, max_depth), leaf


def _root_state(problem: Problem, max_depth: int) -> _State:
    bins = problem.bins
    width = max(2 ** (max_depth - 1), 2)
    block = _block_size(problem)
    n_blocks = width // 2 // block
    if problem.is_oblivious:
        # The shared split is chosen only after the last block.
        n_kept = n_blocks
    elif problem.curvature is None:
        n_kept = 0
    else:
        # The parents of the last depth, for subtraction, and a spare entry that the last depth overwrites.
        n_kept = n_blocks // 2 + 1
    n_sums = problem.n_stats * (2 if are_sums_wide(problem.n_rows) else 1)
    return _State(
        node_of_row=jnp.zeros(problem.n_rows, jnp.int32),
        heap_position=jnp.zeros(2 * width, jnp.int32),
        is_open=jnp.arange(width) == 0,
        seeds=jnp.full(width, problem.seed),
        sums=jnp.zeros((n_kept, 2, bins.width, n_sums, bins.n_features * block), jnp.int32),
        heap=jnp.zeros((2 ** (max_depth + 1) - 1, _N_FIELDS + problem.level_words), jnp.int32),
        allowed_sets=constraints.all_interaction_sets(problem, width),
    )


def _block_size(problem: Problem) -> int:
    """Parents in a block. Each block costs a pass over the rows, and one wider than its depth wastes a search."""
    cells = max(_CPU_BLOCK_CELLS, problem.n_rows // 4) if tuned_for_cpu() else _ACCELERATOR_BLOCK_CELLS
    wanted = next_power_of_two(3 * cells // (problem.bins.n_features * problem.bins.width * problem.n_stats))
    return max(1, min(wanted, 2 ** (problem.max_depth or 0) // 4))


def _split_depth(problem: Problem, method: _HistogramMethod, depth: Array, state: _State) -> _State:
    """Find the best split of every node at `depth`, and move the rows down."""
    width, n_features = len(state.is_open), problem.bins.n_features
    block = _block_size(problem)
    n_parents = _n_parents(depth)
    histograms = method(depth, state)
    scale = histograms.scale
    may_split = state.is_open & histograms.is_impure & problem.is_within_depth_limit(depth)
    # A loop of unknown length would make a GPU wait for the host.
    is_one_block = 2 * block == width and not tuned_for_cpu()
    n_blocks = 1 if is_one_block else (n_parents + block - 1) // block * problem.is_within_depth_limit(depth)
    discards_sums = (depth + 1 == problem.max_depth) & (not problem.is_oblivious)

    def children_of(parents: Array) -> tuple[Array, Array]:
        """The children (lighter and heavier, parents), and whether they exist."""
        exists = jnp.broadcast_to(parents < n_parents, (2, len(parents)))
        return jnp.arange(2, dtype=jnp.int32)[:, None] * n_parents + parents[None], exists

    def scale_of(nodes: Array) -> Scale:
        by_node: Scale = jax.tree.map(lambda unit: take(unit, nodes) if unit.ndim else jnp.stack([unit] * 2), scale)
        return by_node

    def search_block(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """Update the kept sums, and what is `found`: an oblivious tree's total gains, or else the nodes' records."""
        sums, found = carry
        # Backwards, so that no block's sums overwrite those of parents that are still needed.
        index = n_blocks - 1 - step
        nodes, exists = children_of(index * block + jnp.arange(block, dtype=jnp.int32))
        prefix_sums = histograms.of_block(index, sums)
        if len(sums):
            slot = jnp.where(discards_sums, len(sums) - 1, index)
            sums = lax.dynamic_update_index_in_dim(sums, prefix_sums, slot, 0, allow_negative_indices=False)
        prefix_sums = prefix_sums.reshape(*prefix_sums.shape[:-1], n_features, block)
        prefix_sums = jax.vmap(Scale.rounded, (0, 0, None))(scale_of(nodes), prefix_sums, problem.first_target)
        allowed_sets = take_rows(state.allowed_sets, nodes)
        if problem.is_oblivious:
            factors = jnp.where(exists, take(oblivious.gain_factors(scale, may_split), nodes), 0)
            return sums, oblivious.add_gains(found, problem, prefix_sums, scale_of(nodes), factors, allowed_sets)
        search = jax.vmap(partial(_search, problem))
        squares = take_rows(histograms.squares, nodes)
        splits = search(prefix_sums, squares, scale_of(nodes), take(state.seeds, nodes), allowed_sets)
        return sums, put(found, nodes, _records(problem, splits, take(may_split, nodes)), exists)

    def search_blocks(found: Array) -> tuple[Array, Array]:
        if is_one_block:
            return search_block(jnp.int32(0), (state.sums, found))
        searched: tuple[Array, Array] = lax.fori_loop(jnp.int32(0), n_blocks, search_block, (state.sums, found))
        return searched

    if problem.is_oblivious:
        sums, gains = search_blocks(oblivious.no_gains(problem))
        node = jnp.arange(width, dtype=jnp.int32)
        is_heavier = jnp.minimum(node // n_parents, 1)
        parent = node % n_parents

        def sums_of(feature: Array) -> Array:
            by_node = sums[parent // block, is_heavier, :, :, feature * block + parent % block].transpose(1, 2, 0)
            return scale.rounded(by_node[:, :, None], problem.first_target)[:, :, 0]

        splits = oblivious.shared_split(problem, gains, sums_of, scale, may_split, state.seeds[0], state.allowed_sets)
        records = _records(problem, splits, may_split)
    else:
        sums, records = search_blocks(jnp.tile(_leaf_record(problem), (width, 1)))
    return _descend(problem, state._replace(sums=sums), depth, records)


def _n_parents(depth: Array) -> Array:
    """The number of nodes one depth up. The root counts as the lighter child of one parent."""
    return jnp.maximum((1 << depth) >> 1, 1)


def _search(
    problem: Problem, prefix_sums: Array, squares: Array | None, scale: Scale, seeds: Array, allowed_sets: Array | None
) -> Splits:
    """The best splits of a block of nodes, from their `prefix_sums` (bins, stats, features, nodes)."""
    n_features = problem.bins.n_features
    rank = randomness.feature_ranks(seeds, n_features) if problem.draws_features else None
    draws = randomness.threshold_draws(seeds, jnp.arange(n_features)[:, None]) if problem.random_thresholds else None
    ranking, gain_shares = None, None
    if problem.categories is not None:
        prefix_sums, ranking = categorical.rank_prefix_sums(problem, prefix_sums, scale.weight, None)
        if squares is not None:
            gain_shares = ranking.gain_shares(problem, squares, scale.weight, jnp.arange(n_features)[:, None])
    signs = constraints.split_signs(problem, None, allowed_sets, len(seeds))
    splits = best_splits(problem, candidates_from_prefix_sums(prefix_sums), scale, rank, draws, signs, gain_shares)
    return splits if ranking is None else ranking.to_level_sets(problem, splits)


def _records(problem: Problem, splits: Splits, may_split: Array) -> Array:
    """A row of integers for each node: feature, cut, missing_right, is_split, right_is_lighter, any level set."""
    is_split = may_split & is_worthwhile(problem, splits)
    right_is_lighter = ~is_split | (splits.right_weight < splits.left_weight)
    cut = jnp.where(is_split, splits.cut, problem.bins.width - 1)
    fields = [splits.feature, cut, is_split & splits.missing_right, is_split, right_is_lighter]
    if splits.levels is not None:
        fields += [is_split * word for word in jnp.unstack(splits.levels, axis=-1)]
    return jnp.stack(fields, -1).astype(jnp.int32)


def _leaf_record(problem: Problem) -> Array:
    """The record of a node that does not split."""
    return jnp.array([0, problem.bins.width - 1, 0, 0, 1, *[0] * problem.level_words], jnp.int32)


def _descend(problem: Problem, state: _State, depth: Array, records: Array) -> _State:
    """Send every row to a child. The rows of a node that does not split all go left."""
    feature, cut, missing_right, is_split, right_is_lighter = records.T[:_N_FIELDS]
    node = state.node_of_row
    position = jnp.arange(len(state.heap_position), dtype=jnp.int32)
    # Gathers are most of this pass, so a node's rule is one number.
    rule = take((cut << 2) | (missing_right << 1) | right_is_lighter, node)
    code = problem.bins.code_of(take(feature, node))
    right = (code > rule >> 2) | ((code == MISSING) & (rule & 2 > 0))
    if problem.level_words:
        right ^= categorical.is_in_level_set(records[:, _N_FIELDS:], node, code)
    allowed_sets = state.allowed_sets
    if allowed_sets is not None and problem.interaction_sets is not None:
        allowed_sets &= jnp.where(is_split[:, None] > 0, take(problem.interaction_sets, feature), -1)

    # For each node of the next depth. `is_heavier` is above 1 for the positions that it does not use.
    parent = position & ((1 << depth) - 1)
    is_heavier = position >> depth
    side = (take(right_is_lighter, parent) ^ is_heavier) & 1
    is_open = (take(is_split, parent) > 0) & (is_heavier < 2)
    if problem.is_oblivious:
        # A node that skipped this depth may take the next one's split.
        is_open |= take(state.is_open, parent) & (is_heavier == 1)
    goes_to_heavier = (rule ^ right) & 1
    width = len(records)
    return _State(
        node_of_row=node + (goes_to_heavier << depth),
        heap_position=2 * take(state.heap_position, parent) + 1 + side,
        is_open=is_open[:width],
        seeds=randomness.child_seeds(state.seeds)[parent, side][:width],
        sums=state.sums,
        heap=put(state.heap, state.heap_position[:width], records, position[:width] < 1 << depth),
        allowed_sets=take_rows(allowed_sets, parent[:width]),
    )


def _histogram_subtraction(problem: Problem) -> _HistogramMethod:
    """Under one scale for all nodes, sum the rows of each lighter child, and get its sibling by subtraction."""
    targets = problem.fixed_targets()
    scale = problem.shared_scale(targets)
    stats = problem.quantize(problem.weights, problem.curvature, targets, scale)
    block = _block_size(problem)

    def of_block(depth: Array, state: _State, index: Array, sums: Array) -> Array:
        node = state.node_of_row
        n_parents = _n_parents(depth)
        is_in_block = node >> (block.bit_length() - 1) == index
        selected = is_in_block & (node < n_parents) & (problem.weights > 0)
        by_bin = histogram.of_selected_rows(problem.bins, node, stats, selected, jnp.minimum(n_parents, block), block)
        lighter = scale.add_devices(histogram.prefix_sums(by_bin)).reshape(sums.shape[2:])
        return jnp.stack([lighter, _parent_sums(sums, index, depth, block) - lighter])

    def at_depth(depth: Array, state: _State) -> _Histograms:
        return _Histograms(
            partial(of_block, depth, state), scale, is_impure=True, squares=_node_squares(problem, stats, scale, state)
        )

    return at_depth


def _parent_sums(sums: Array, index: Array, depth: Array, block: int) -> Array:
    """The sums of a block of parents, from where the previous depth left them."""
    n_parents = _n_parents(depth)
    side, earlier = jnp.divmod(index, jnp.maximum(n_parents // 2 // block, 1))
    # Near the root, the heavier children fit into the unused slots after the lighter ones.
    merged = sums[0, 0] + jnp.roll(sums[0, 1], n_parents // 2, -1)
    return jnp.where((n_parents > 1) & (n_parents <= block), merged, sums[earlier, side])


def _histograms_from_rows(problem: Problem, depth: Array, state: _State) -> _Histograms:
    """Sum every node's rows, centred and scaled for that node."""
    node, width = state.node_of_row, len(state.is_open)
    n_parents = _n_parents(depth)
    shard_sum = sum_over_segments(problem.rows, problem.weights, node, width)
    node_fit = problem.fit_nodes(lambda fn, state: add_shards(shard_sum(fn, state)))
    targets = jax.vmap(problem.target)(take_rows(node_fit, node), problem.rows)
    has_weight = problem.weights > 0

    row = jnp.arange(len(node), dtype=jnp.int32)
    no_row = len(node)
    first_row = jnp.full(width, no_row, jnp.int32).at[node].min(jnp.where(has_weight, row, no_row))
    first_of_node = from_first_shard(take(targets, jnp.minimum(first_row, no_row - 1)), first_row < no_row)
    first_targets = take(first_of_node, node)

    magnitudes = weighted(problem.row_magnitudes(None, targets, first_targets), problem.weights)
    scale, is_impure = scale_and_impurity(problem, segment_totals(magnitudes, node, width))
    stats = problem.quantize(problem.weights, None, problem.centred(targets, first_targets), take_rows(scale, node))

    def of_block(index: Array, sums: Array) -> Array:
        block = _block_size(problem)
        parent = node & (n_parents - 1)
        selected = has_weight & (parent // block == index)
        n_used = 2 * jnp.minimum(n_parents, block)
        slot = 2 * parent + (node >= n_parents)
        by_bin = histogram.of_selected_rows(problem.bins, slot, stats, selected, n_used, 2 * block)
        interleaved = scale.add_devices(histogram.prefix_sums(by_bin))
        return jnp.stack([interleaved[..., child::2].reshape(sums.shape[2:]) for child in (0, 1)])

    return _Histograms(of_block, scale, is_impure, _node_squares(problem, stats, scale, state))


def _node_squares(problem: Problem, stats: Array, scale: Scale, state: _State) -> Array | None:
    """Each node's sum of `row_squares`, if the search needs it."""
    if not problem.discounts_levels:
        return None
    squares = level_noise.row_squares(problem, stats)
    return scale.add_squares(segment_totals(squares, state.node_of_row, len(state.is_open))[:, 0])
