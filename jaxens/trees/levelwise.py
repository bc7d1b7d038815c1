"""The grower for shallow trees: all nodes of a level at once, in a complete heap."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.arrays import pad_rows, put, take, take_rows
from jaxens.core.sums import total, weighted
from jaxens.trees import histogram, randomness
from jaxens.trees.problem import Problem, Scale, magnitudes_of
from jaxens.trees.split import Splits, best_splits, candidates_from_histogram, is_worthwhile
from jaxens.trees.table import Nodes


class _Level(NamedTuple):
    """The state before a level is split. Arrays over nodes are as wide as the widest level of the stage."""

    node_of_row: Array
    is_open: Array
    seeds: Array
    lighter_child: Array
    parent_histograms: Array
    heap: Array


def grow_levelwise(problem: Problem) -> tuple[Nodes, Array]:
    """The tree, and the leaf of every row, those of weight 0 too."""
    depth, bins = problem.max_depth, problem.bins
    assert depth is not None
    targets = jax.vmap(partial(problem.target, None))(problem.rows) - problem.prior[None]
    scale = Scale.of(
        jnp.stack([total(weighted(size, problem.weights)) for size in magnitudes_of(problem.curvature, targets)])
    )
    stats = problem.quantize(problem.weights, problem.curvature, targets, scale)
    state = _Level(
        node_of_row=jnp.zeros(problem.n_rows, jnp.int32),
        is_open=jnp.ones(1, bool),
        seeds=problem.seed[None],
        lighter_child=jnp.zeros(1, jnp.int32),
        parent_histograms=histogram.empty_table(bins.n_features, 1, bins.width, problem.padded_stats),
        heap=jnp.zeros((2 ** (depth + 1) - 1, 4), jnp.int32),
    )
    for first, stop in _stages(depth):
        split_level = partial(_split_level, problem, targets, stats, scale)
        state = lax.fori_loop(first, stop, split_level, _resize(state, 2 ** (stop - 1)))
    feature, cut, missing_right, splits = state.heap.T
    node = jnp.arange(len(splits), dtype=jnp.int32)
    height = depth - (31 - lax.clz(node + 1))
    left = jnp.where(splits > 0, 2 * node + 1, 2**depth - ((node + 1) << height))
    return Nodes.from_cuts(bins, feature, cut, missing_right, left, depth), state.node_of_row


def _stages(depth: int) -> list[tuple[int, int]]:
    """Ranges of levels that share one compiled loop. A level costs as much as its stage's widest, but compiles once."""
    stops = [*range(depth, 3, -2)][::-1] or [depth]
    return list(zip([0, *stops], stops, strict=False))


def _resize(state: _Level, width: int) -> _Level:
    """Make room for `width` nodes and their children."""
    missing = width - state.parent_histograms.shape[1]
    return state._replace(
        is_open=pad_rows(state.is_open, 2 * width),
        seeds=pad_rows(state.seeds, 2 * width),
        lighter_child=pad_rows(state.lighter_child, width),
        parent_histograms=jnp.pad(state.parent_histograms, [(0, 0), (0, missing), (0, 0), (0, 0)]),
    )


def _split_level(problem: Problem, targets: Array, stats: Array, scale: Scale, level: Array, state: _Level) -> _Level:
    node, width = state.node_of_row, len(state.lighter_child)
    histograms = _histograms(problem, stats, state)
    splits = _search(problem, histograms, scale, state.seeds[:width])
    accepted = state.is_open[:width] & is_worthwhile(problem, splits)
    if problem.curvature is None:
        accepted &= _is_mixed(targets, problem.weights > 0, node, width)
    splits = splits._replace(
        cut=jnp.where(accepted, splits.cut, problem.bins.width), missing_right=accepted & splits.missing_right
    )
    own = take_rows(splits, node)
    codes = jnp.take_along_axis(problem.bins.codes, own.feature[:, None], 1, mode="promise_in_bounds")[:, 0]
    records = jnp.stack([splits.feature, splits.cut, splits.missing_right, accepted], 1).astype(jnp.int32)
    return _Level(
        node_of_row=2 * node + own.goes_right(codes),
        is_open=jnp.repeat(accepted, 2),
        seeds=randomness.child_seeds(state.seeds[:width]).ravel(),
        lighter_child=(~accepted | (splits.right_weight < splits.left_weight)).astype(jnp.int32),
        parent_histograms=histograms,
        # Records past the level's end are overwritten by the next level.
        heap=lax.dynamic_update_slice_in_dim(state.heap, records, (1 << level) - 1, 0),
    )


def _histograms(problem: Problem, stats: Array, state: _Level) -> Array:
    """Count the rows of each lighter child, and get its sibling by subtraction."""
    width = len(state.lighter_child)
    n_parents, parent = max(width // 2, 1), state.node_of_row >> 1
    counted = ((state.node_of_row & 1) == take(state.lighter_child, parent)) & (problem.weights > 0)
    parents = state.parent_histograms[:, :n_parents]
    light = histogram.of_counted_rows(problem.bins.codes, parent, stats, counted, n_parents, problem.bins.width)
    is_light = state.lighter_child[:n_parents, None] == jnp.arange(2)[None]
    children = jnp.where(is_light[None, :, :, None, None], light[:, :, None], (parents - light)[:, :, None])
    return children.reshape(len(parents), -1, *parents.shape[2:])[:, :width]


def _search(problem: Problem, histograms: Array, scale: Scale, seeds: Array) -> Splits:
    n_features = problem.bins.n_features
    rank = draws = None
    if problem.draws_features:
        rank = jnp.argsort(jnp.argsort(-randomness.feature_priorities(seeds, n_features))).T
    if problem.random_thresholds:
        draws = randomness.threshold_draws(seeds, jnp.arange(n_features)[:, None])
    return best_splits(problem, candidates_from_histogram(histograms, problem.n_stats), scale, rank, draws)


def _is_mixed(targets: Array, counted: Array, node: Array, n_nodes: int) -> Array:
    """Whether a node's targets differ. Rounded sums cannot tell."""
    some_row = put(jnp.zeros(n_nodes, jnp.int32), node, jnp.arange(len(node), dtype=jnp.int32), counted)
    differs = counted & jnp.any(targets != take(take(targets, some_row), node), 1)
    return put(jnp.zeros(n_nodes, bool), node, differs, differs)
