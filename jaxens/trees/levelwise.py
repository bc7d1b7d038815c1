"""The grower for shallow trees: all nodes of a level at once, in a complete heap."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.arrays import pad_rows, take, take_rows
from jaxens.core.sums import segment_totals, total, weighted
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


class _Counts(NamedTuple):
    histograms: Array
    scale: Scale
    is_mixed: Array | bool


def grow_levelwise(problem: Problem) -> tuple[Nodes, Array]:
    """The tree, and the leaf of every row, those of weight 0 too."""
    depth, bins = problem.max_depth, problem.bins
    assert depth is not None
    targets = jax.vmap(partial(problem.target, None))(problem.rows)
    # Later rounds recover what one scale for the whole tree rounds away. A tree on its own has no second chance.
    count = partial(_count_afresh, problem, targets) if problem.curvature is None else _subtractor(problem, targets)
    state = _Level(
        node_of_row=jnp.zeros(problem.n_rows, jnp.int32),
        is_open=jnp.ones(1, bool),
        seeds=problem.seed[None],
        lighter_child=jnp.zeros(1, jnp.int32),
        parent_histograms=histogram.empty_table(bins.n_features, 1, bins.width, problem.padded_stats),
        heap=jnp.zeros((2 ** (depth + 1) - 1, 4), jnp.int32),
    )
    for first, stop in _stages(depth):
        split_level = partial(_split_level, problem, count)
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


def _split_level(problem: Problem, count: Callable[[_Level], _Counts], level: Array, state: _Level) -> _Level:
    node, width = state.node_of_row, len(state.lighter_child)
    histograms, scale, is_mixed = count(state)
    splits = _search(problem, histograms, scale, state.seeds[:width])
    accepted = state.is_open[:width] & is_mixed & is_worthwhile(problem, splits)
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


def _subtractor(problem: Problem, targets: Array) -> Callable[[_Level], _Counts]:
    """Under one scale for all nodes, count the rows of each lighter child, and get its sibling by subtraction."""
    sizes = magnitudes_of(problem.curvature, targets)
    scale = Scale.of(jnp.stack([total(weighted(size, problem.weights)) for size in sizes]))
    stats = problem.quantize(problem.weights, problem.curvature, targets, scale)

    def count(state: _Level) -> _Counts:
        width = len(state.lighter_child)
        n_parents, parent = max(width // 2, 1), state.node_of_row >> 1
        counted = ((state.node_of_row & 1) == take(state.lighter_child, parent)) & (problem.weights > 0)
        light = histogram.of_counted_rows(problem.bins.codes, parent, stats, counted, n_parents, problem.bins.width)
        heavy = state.parent_histograms[:, :n_parents] - light
        is_light = state.lighter_child[:n_parents, None] == jnp.arange(2)[None]
        children = jnp.where(is_light[None, :, :, None, None], light[:, :, None], heavy[:, :, None])
        return _Counts(children.reshape(len(light), -1, *light.shape[2:])[:, :width], scale, True)

    return count


def _count_afresh(problem: Problem, targets: Array, state: _Level) -> _Counts:
    """Count every node's rows under its own origin and scale."""
    node, width, counted = state.node_of_row, len(state.lighter_child), problem.weights > 0
    row, last = jnp.arange(len(node), dtype=jnp.int32), len(node) - 1
    first = take(take(targets, jnp.full(width, last, jnp.int32).at[node].min(jnp.where(counted, row, last))), node)
    sizes = problem.survey(None, targets, first)
    scale, is_mixed = Scale.and_mixedness(segment_totals(weighted(sizes, problem.weights), node, width))
    stats = problem.quantize(problem.weights, None, problem.centred(targets, first), take_rows(scale, node))
    histograms = histogram.of_counted_rows(problem.bins.codes, node, stats, counted, width, problem.bins.width)
    return _Counts(histograms, scale, is_mixed)


def _search(problem: Problem, histograms: Array, scale: Scale, seeds: Array) -> Splits:
    n_features = problem.bins.n_features
    rank = draws = None
    if problem.draws_features:
        rank = jnp.argsort(jnp.argsort(-randomness.feature_priorities(seeds, n_features))).T
    if problem.random_thresholds:
        draws = randomness.threshold_draws(seeds, jnp.arange(n_features)[:, None])
    return best_splits(problem, candidates_from_histogram(histograms, problem.n_stats), scale, rank, draws)
