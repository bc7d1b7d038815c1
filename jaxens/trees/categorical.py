"""Splits on categories. A node ranks a column's levels by their mean targets, and the usual search cuts the ranking.

The result is a set of levels, one bit for each code: those that go the other way from missing values. So a level that
the node never saw goes with the missing values.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.mesh import add_shards, from_first_shard
from jaxens.core.numerics.arrays import divide, take, take_cells, take_rows, to_ordinal
from jaxens.core.numerics.segments import sum_over_all
from jaxens.core.numerics.sums import total
from jaxens.trees import histogram, level_noise
from jaxens.trees.binning import MISSING
from jaxens.trees.fixed_point import Scale
from jaxens.trees.problem import ChanceGains, Problem
from jaxens.trees.split import TIE, Splits, unpenalized_gain

# The sort key of a level that a node does not have, which is above all others.
_ABSENT = 2**31 - 256


class Ranking(NamedTuple):
    """Each node's ranking of the levels. Entries are in any order, and may repeat. A slot holds one feature.

    Attributes:
        codes: (entries, slots, nodes), and `MISSING` for an entry that is no level of the node.
        ranks: The same shape. The split search takes these in place of the codes.
        slot: (features,), the slot of each feature that is categorical.
        is_categorical: (features, nodes). Any axis of nodes may have length 1.
        level_sums: (entries, stats, slots, nodes), the sums over each level once, and over the missing values.
    """

    codes: Array
    ranks: Array
    slot: Array
    is_categorical: Array
    level_sums: Array

    def gain_shares(self, problem: Problem, squares: Array, weight_unit: Array, features: Array) -> Array:
        """What is left of the gains of `features` (features, nodes), given each node's sum of `row_squares`."""
        assert problem.categories is not None
        by_slot = level_noise.LevelSpread.of(problem, self.level_sums, squares, weight_unit)
        root_noise = take_rows(problem.categories.root_noise, features)
        return level_noise.gain_shares(problem, take_rows(by_slot, self.slot), self.is_categorical, root_noise)

    def to_level_sets(self, problem: Problem, splits: Splits) -> Splits:
        """Turn cuts of the ranks into sets of levels. A categorical split's cut then sends all to the missing side."""
        node = jnp.arange(len(splits.feature))

        def by_node(array: Array, index: Array) -> Array:
            return array[..., index, jnp.minimum(node, array.shape[-1] - 1)]

        codes = by_node(self.codes, self.slot[splits.feature])
        ranks = by_node(self.ranks, self.slot[splits.feature])
        is_categorical = by_node(self.is_categorical, splits.feature)
        missing_right = splits.missing_right.astype(bool)
        in_set = is_categorical[None] & (codes != MISSING) & ((ranks > splits.cut[None]) != missing_right[None])
        in_word = (codes >> 5)[..., None] == jnp.arange(problem.level_words)[None, None]
        bits = jnp.where(in_set[..., None] & in_word, (1 << (codes & 31))[..., None], 0)
        cut_to_missing_side = jnp.where(missing_right, MISSING, problem.bins.width - 1)
        cut = jnp.where(is_categorical, cut_to_missing_side, splits.cut)
        return splits._replace(cut=cut, levels=lax.reduce_or(bits.astype(jnp.int32), (0,)))


def is_in_level_set(level_sets: Array, node: Array, code: Array) -> Array:
    """Whether each code is in its node's row of `level_sets` (nodes, words). A numeric split's set is empty."""
    code = code.astype(jnp.int32)
    word = take_cells(level_sets, node, jnp.minimum(code >> 5, level_sets.shape[1] - 1))
    return (word >> (code & 31)) & 1 > 0


def rank_prefix_sums(
    problem: Problem, prefix_sums: Array, weight_unit: Array, features: Array | None
) -> tuple[Array, Ranking]:
    """Make the categorical features' prefix sums run over the ranks of their levels, in place of the codes.

    Args:
        problem: The rules.
        prefix_sums: (bins, stats, features, nodes).
        weight_unit: The `Scale.weight` of the sums.
        features: (features, nodes), the features that each node drew. None if the sums are of all.
    """
    categories = problem.categories
    assert categories is not None
    n_entries = min(categories.n_levels + 1, len(prefix_sums))
    if features is None:
        by_code = prefix_sums[:n_entries, :, categories.features]
        slot = _slots(problem)
        is_categorical = categories.is_categorical[:, None]
    else:
        by_code = prefix_sums[:n_entries]
        slot = jnp.arange(len(features))
        is_categorical = take(categories.is_categorical, features)
    level_sums = by_code[1:] - by_code[:-1]
    keys = _sorted_keys(problem, level_sums, prefix_sums[-1, :, 0], weight_unit)
    by_rank = _prefix_sums_by_rank(by_code[MISSING], level_sums, keys)
    if features is None:
        by_rank = by_rank[:, :, slot]
    by_rank = jnp.where(is_categorical[None, None], by_rank, prefix_sums[1:n_entries])
    codes, ranks = _codes_and_ranks(keys)
    ranking = Ranking(codes, ranks, slot, is_categorical, jnp.concatenate([by_code[:1], level_sums]))
    return prefix_sums.at[1:n_entries].set(by_rank), ranking


def rank_rows(
    problem: Problem, codes: Array, stats: Array, weight_unit: Array, features: Array
) -> tuple[Array, Ranking]:
    """Put ranks in place of the categorical `codes`. The shapes are those of `candidates_from_rows`."""
    assert problem.categories is not None
    codes = codes.astype(jnp.int32)
    is_categorical = take(problem.categories.is_categorical, features)
    terms = [
        jnp.where((code[None] == codes)[:, None], row[None, :, None], 0) for code, row in zip(codes, stats, strict=True)
    ]
    level_sums = sum(terms[1:], terms[0])
    is_level = is_categorical[None] & (codes != MISSING)
    row_stats = jnp.where(is_level[:, None], stats[:, :, None], 0)
    totals = stats.sum(0, dtype=jnp.int32)
    keys = lax.optimization_barrier(_sort_keys(problem, level_sums, row_stats, totals, weight_unit, codes))
    # A level counts once however many rows have it, so that a random threshold falls as it does in a histogram.
    is_first_of_level = [~(keys[:row] == key[None]).any(0) for row, key in enumerate(keys)]
    ranks = jnp.ones_like(keys)
    for key, is_first in zip(keys[:, None], is_first_of_level, strict=True):
        ranks += (key < keys) & is_first[None]
    ranks = jnp.where(keys < _ABSENT, ranks, MISSING)
    is_first_of_code = jnp.stack([~(codes[:row] == code[None]).any(0) for row, code in enumerate(codes)])
    distinct_sums = jnp.where(is_first_of_code[:, None], level_sums, 0)
    level_codes = jnp.where(keys < _ABSENT, codes, MISSING)
    ranking = Ranking(level_codes, ranks, jnp.arange(len(features)), is_categorical, distinct_sums)
    return jnp.where(is_categorical[None], ranks, codes), ranking


def rank_at_root(problem: Problem) -> tuple[Problem, Ranking]:
    """The problem with the root's ranks for codes, since the nodes of an oblivious tree must share one ranking."""
    categories, bins = problem.categories, problem.bins
    assert categories is not None
    n_slots, n_entries = len(categories.features), categories.n_levels + 1
    root = _Root.of(problem)
    keys = _sorted_keys(problem, root.level_sums[1:], root.level_sums[:, :, 0].sum(0), root.scale.weight)
    codes, ranks = _codes_and_ranks(keys)
    slot = _slots(problem)
    rank_of_code = jnp.zeros((n_slots, n_entries), bins.codes.dtype)
    rank_of_code = rank_of_code.at[jnp.arange(n_slots)[None], codes[..., 0]].set(ranks[..., 0].astype(bins.codes.dtype))
    rank_of_code = rank_of_code.at[:, MISSING].set(MISSING)
    row_ranks = take_cells(rank_of_code, slot[None], jnp.minimum(bins.codes, n_entries - 1))
    ranked = bins.with_codes(jnp.where(categories.is_categorical[None], row_ranks, bins.codes))
    chance_gains = root.chance_gains(problem, keys) if problem.discounts_levels else None
    ranking = Ranking(codes, ranks, slot, categories.is_categorical[:, None], root.level_sums)
    return problem.replace(bins=ranked, categories=None, chance_gains=chance_gains), ranking


def with_root_noise(problem: Problem) -> Problem:
    """With `Categories.root_noise`, if the discount needs it."""
    if problem.categories is None or not problem.discounts_levels or problem.curvature is not None:
        return problem
    root_noise = _by_feature(problem, _Root.of(problem).spread(problem).noise())
    return problem.replace(categories=problem.categories.replace(root_noise=root_noise))


class _Root(NamedTuple):
    """The root's integer sums by code (entries, stats, slots, 1), its sum of `row_squares`, and their scale."""

    level_sums: Array
    squares: Array
    scale: Scale

    @classmethod
    def of(cls, problem: Problem) -> "_Root":
        categories, weights, curvature = problem.categories, problem.weights, problem.curvature
        assert categories is not None
        shard_sum = sum_over_all(problem.rows, weights)
        node_fit = problem.fit_nodes(lambda fn, state: add_shards(shard_sum(fn, state)))
        root_fit = jax.tree.map(lambda leaf: leaf[0], node_fit)
        targets = jax.vmap(partial(problem.target, root_fit))(problem.rows)
        if not problem.shares_scale:
            has_weight = weights > 0
            first_targets = from_first_shard(targets[has_weight.argmax()][None], has_weight.any(keepdims=True))
            targets = problem.centred(targets, first_targets)
        scale = problem.shared_scale(targets)
        stats = problem.quantize(weights, curvature, targets, scale)
        codes = jnp.minimum(problem.bins.codes[:, categories.features], categories.n_levels)
        empty = histogram.zeros(categories.n_levels + 1, len(categories.features), 1, problem.n_stats)
        sums = histogram.accumulate(empty, codes, jnp.zeros(problem.n_rows, jnp.int32), stats)
        squares = total(level_noise.row_squares(problem, stats))
        level_sums = scale.rounded(scale.add_devices(sums.transpose(0, 3, 1, 2)), problem.first_target)
        return cls(level_sums, scale.add_squares(squares), scale)

    def spread(self, problem: Problem) -> level_noise.LevelSpread:
        return level_noise.LevelSpread.of(problem, self.level_sums, self.squares, self.scale.weight)

    def chance_gains(self, problem: Problem, sorted_keys: Array) -> ChanceGains:
        """Each feature's best gain, times its doubt and its spread by chance over its observed spread."""
        missing = self.level_sums[MISSING]
        by_rank = _prefix_sums_by_rank(missing, self.level_sums[1:], sorted_keys)
        totals = by_rank[-1, :, 0]
        gains = [
            unpenalized_gain(problem, left, totals, self.scale, None) for left in (by_rank - missing[None], by_rank)
        ]
        spread = self.spread(problem)
        best_gains = jnp.concatenate(gains).max(0, initial=0)
        by_slot = best_gains * spread.doubt_by_weight(problem) * divide(spread.by_chance, spread.observed)
        return ChanceGains(_by_feature(problem, by_slot), self.scale)


def _by_feature(problem: Problem, by_slot: Array) -> Array:
    """From (slots, 1) to (features,), with 0 for those that are numeric."""
    assert problem.categories is not None
    return jnp.where(problem.categories.is_categorical, by_slot[_slots(problem), 0], 0)


def _prefix_sums_by_rank(missing: Array, level_sums: Array, sorted_keys: Array) -> Array:
    sorted_sums = jnp.take_along_axis(level_sums, (sorted_keys[:, None] & 255) - 1, 0, mode="promise_in_bounds")
    return histogram.cumsum_by_scan(missing, sorted_sums)


def _slots(problem: Problem) -> Array:
    """Each categorical feature's position among the categorical ones."""
    assert problem.categories is not None
    return jnp.maximum(jnp.cumsum(problem.categories.is_categorical) - 1, 0)


def _codes_and_ranks(sorted_keys: Array) -> tuple[Array, Array]:
    codes = jnp.where(sorted_keys < _ABSENT, sorted_keys & 255, MISSING)
    return codes, 1 + lax.broadcasted_iota(jnp.int32, codes.shape, 0)


def _sorted_keys(problem: Problem, level_sums: Array, totals: Array, weight_unit: Array) -> Array:
    """The `_sort_keys` in ascending order, for `level_sums` that have one entry for each level."""
    codes = 1 + lax.broadcasted_iota(jnp.int32, level_sums[:, 0].shape, 0)
    keys = _sort_keys(problem, level_sums, level_sums, totals, weight_unit, codes)
    return lax.sort(keys, dimension=0, is_stable=False)


def _sort_keys(
    problem: Problem, level_sums: Array, entry_sums: Array, totals: Array, weight_unit: Array, codes: Array
) -> Array:
    """Each level's mean target, shrunk towards the node's, with its code as the last byte: one array sorts fastest.

    Args:
        problem: The rules.
        level_sums: (entries, stats, slots, nodes), the sums over each entry's level.
        entry_sums: The same shape: the entry's own part of them. An entry is a whole level, or one row.
        totals: (stats, nodes).
        weight_unit: The `Scale.weight` of the sums.
        codes: (entries, slots, nodes), as is the result.
    """
    assert problem.categories is not None
    hessian_stat = slice(problem.hessian_stat, problem.first_target)
    target_stats = slice(problem.first_target, None)
    level_sums = level_sums.astype(float)
    totals = totals.astype(float)[None, :, None]
    hessian, total_hessian = level_sums[:, hessian_stat], totals[:, hessian_stat]
    smoothing = problem.categories.smoothing / jnp.broadcast_to(weight_unit, totals.shape[-1:])[None, None, None]
    node_mean = divide(totals[:, target_stats], total_hessian)
    excess = level_sums[:, target_stats] - hessian * node_mean
    prior_hessian = smoothing * divide(total_hessian, totals[:, :1])
    means = divide(excess, hessian + prior_hessian)
    if problem.loss.n_scores > 1:
        # The first score on which the levels differ about the most.
        spread = jnp.sum(entry_sums[:, hessian_stat] * means**2, 0, keepdims=True)
        is_largest = spread >= spread.max(1, keepdims=True) * (1 - TIE)
        means = jnp.take_along_axis(means, is_largest.argmax(1, keepdims=True), 1)
    leading_bits = to_ordinal(means[:, 0].astype(jnp.float32)) & -256
    return jnp.where(entry_sums[:, 0] > 0, leading_bits, _ABSENT) | (codes & 255)
