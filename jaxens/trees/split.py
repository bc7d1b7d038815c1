"""The best split of each node, from the sums to the left of each candidate cut."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxens.core.numerics.arrays import reduce_along
from jaxens.trees.binning import MISSING
from jaxens.trees.fixed_point import Scale
from jaxens.trees.problem import Problem

# Gains this close are a tie, settled by order: rounding must not choose between splits that are equally good.
TIE = 1e-5
_NO_CUT = 2**20


class Candidates(NamedTuple):
    """Cuts in any order, and the integer sums that give their gains.

    Attributes:
        cuts: (cuts, features, nodes), or broadcastable to it. Codes up to a cut go left.
        left: (cuts, stats, features, nodes). Sums over the codes up to each cut, missing values included.
        missing: (stats, features, nodes). Sums over the missing values.
        totals: (stats, nodes). Sums over all of each node's rows.
    """

    cuts: Array
    left: Array
    missing: Array
    totals: Array

    def left_sums(self, problem: Problem) -> list[Array]:
        """The sums on the left if missing values go right, and then, if there may be any, if they go left."""
        if not problem.bins.may_be_missing:
            return [self.left]
        return [self.left - self.missing[None], self.left]


class Splits(NamedTuple):
    """One entry a node. `gain` is the fall in squared error, and -inf if no candidate was allowed.

    `levels` (nodes, words) are the sets of codes that go the other way from what `goes_right` says.
    """

    feature: Array
    cut: Array
    missing_right: Array
    gain: Array
    left_weight: Array
    right_weight: Array
    levels: Array | None = None

    def goes_right(self, codes: Array) -> Array:
        return jnp.where(codes == MISSING, self.missing_right, codes > self.cut)


def candidates_from_prefix_sums(prefix_sums: Array) -> Candidates:
    """A cut after every bin, from a histogram's prefix sums (bins, stats, features, nodes)."""
    cuts = jnp.arange(len(prefix_sums), dtype=jnp.int32)[:, None, None]
    return Candidates(cuts, left=prefix_sums, missing=prefix_sums[MISSING], totals=prefix_sums[-1, :, 0])


def candidates_from_rows(codes: Array, stats: Array) -> Candidates:
    """Compare every pair of a node's few rows: `codes` (rows, features, nodes), `stats` (rows, stats, nodes)."""
    codes = codes.astype(jnp.int32)
    cuts = jnp.concatenate([codes, jnp.full_like(codes[:1], MISSING)])
    terms = [
        jnp.where((code[None] <= cuts)[:, None], row[None, :, None], 0) for code, row in zip(codes, stats, strict=True)
    ]
    left = sum(terms[1:], terms[0])
    return Candidates(cuts, left, missing=left[-1], totals=stats.sum(0, dtype=jnp.int32))


def best_splits(
    problem: Problem,
    candidates: Candidates,
    scale: Scale,
    rank: Array | None,
    draws: Array | None,
    signs: Array | None,
    gain_shares: Array | None = None,
) -> Splits:
    """Choose among the candidates. `feature` is a position on their features axis.

    Args:
        problem: The rules.
        candidates: The sums.
        scale: Their units: scalars, or one a node.
        rank: (features, nodes), the order in which features are drawn, `problem.n_drawn` at a time until one can
            split. None if they all compete.
        draws: (features, nodes), uniform numbers that pick each feature's only cut. None to try every cut.
        signs: From `constraints.split_signs`.
        gain_shares: (features, nodes), what is left of each gain. It chooses among features, and moves no cut.
    """
    n_nodes = candidates.missing.shape[2]
    gains, random_cuts = _candidate_gains(problem, candidates, scale, draws, signs)
    # These are the same array if no value is missing.
    gains_if_missing_right, gains_if_missing_left = gains[0], gains[-1]
    feature_gains = jnp.maximum(gains_if_missing_right, gains_if_missing_left).max(0)
    discounted_gains = feature_gains if gain_shares is None else feature_gains * gain_shares
    feature = best_feature(discounted_gains, rank, problem.n_drawn)

    def at_best_feature(array: Array) -> Array:
        """From (..., features, nodes) to (..., nodes)."""
        cells = array.reshape(*array.shape[:-2], -1)
        if cells.shape[-1] == 1:
            return cells
        position = feature * n_nodes + jnp.arange(n_nodes, dtype=jnp.int32)
        return cells.at[..., position].get(mode="promise_in_bounds", wrap_negative_indices=False)

    cuts = at_best_feature(candidates.cuts)
    missing_weight = at_best_feature(candidates.missing[0])
    value_weights = at_best_feature(candidates.left[:, 0]) - missing_weight[None]
    best_gain = at_best_feature(feature_gains)

    # Among ties, missing values go right if they can, and the lowest cut wins.
    best_cuts = [
        jnp.where(at_best_feature(gain) >= best_gain[None] * (1 - TIE), cuts, _NO_CUT).min(0) for gain in gains
    ]
    missing_right = best_cuts[0] < _NO_CUT
    cut = jnp.where(missing_right, best_cuts[0], best_cuts[-1])
    weight_below = jnp.where(cuts <= cut[None], value_weights, 0).max(0)
    weight_above = candidates.totals[0] - missing_weight - weight_below
    next_code = jnp.where(value_weights > weight_below[None], cuts, _NO_CUT).min(0)

    # Cutting in the middle of the empty bins generalises best. With no value above, even unseen ones go left.
    cut = (cut + next_code - 1) // 2 if random_cuts is None else at_best_feature(random_cuts)
    cut = jnp.where(weight_above > 0, cut, problem.bins.width - 1)
    # A node that saw no missing values sends them to its heavier child.
    missing_right = jnp.where(missing_weight > 0, missing_right, weight_above > weight_below * (1 + TIE))
    left_weight = weight_below + jnp.where(missing_right, 0, missing_weight)
    share = 1.0 if gain_shares is None else at_best_feature(gain_shares)
    return Splits(
        feature,
        cut,
        missing_right,
        gain=penalized_gain(problem, best_gain, candidates.totals, scale, share),
        left_weight=left_weight * scale.weight,
        right_weight=(candidates.totals[0] - left_weight) * scale.weight,
    )


def _candidate_gains(
    problem: Problem, candidates: Candidates, scale: Scale, draws: Array | None, signs: Array | None
) -> tuple[list[Array], Array | None]:
    """The `unpenalized_gain` for each of the `left_sums`, and the random cuts (features, nodes), if any."""
    cuts, left, missing, totals = candidates
    value_weights = left[:, 0] - missing[None, 0]
    allowed = value_weights > 0
    random_cuts = None
    if draws is not None:
        random_cuts = _random_cuts(cuts, value_weights, totals[None, 0] - missing[0], draws)
        allowed &= cuts == jnp.where(cuts <= random_cuts[None], cuts, 0).max(0, keepdims=True)
    if signs is not None:
        # Splitting the missing values from the rest is exempt from monotone constraints, but not from interaction ones.
        signs = jnp.where(jnp.isnan(signs[None]) | (left[:, 0] < totals[None, None, 0]), signs[None], 0)
    gains = [unpenalized_gain(problem, sums, totals, scale, signs) for sums in candidates.left_sums(problem)]
    return [jnp.where(allowed, gain, -jnp.inf) for gain in gains], random_cuts


def penalized_gain(
    problem: Problem, unpenalized: Array, totals: Array, scale: Scale, share: Array | float = 1.0
) -> Array:
    """(nodes,): a `share` of each split's `unpenalized_gain` less its `l2_penalty`, in the targets' units."""
    unscaled = unpenalized - l2_penalty(problem, totals, scale)
    # For tiny targets the product underflows, but its sign must survive.
    size = jnp.abs(unscaled) * share * (scale.target / scale.hessian) * scale.target
    is_allowed = unpenalized > -jnp.inf
    return jnp.where(is_allowed, jnp.sign(unscaled) * jnp.maximum(size, jnp.finfo(size.dtype).tiny), -jnp.inf)


def is_worthwhile(problem: Problem, splits: Splits) -> Array:
    """Whether to split a node that is not pure. With no penalty even a gain of 0 will do, as XOR needs."""
    if problem.curvature is None:
        return (splits.gain > 0) | ((problem.l2 == 0) & (splits.gain == 0))
    return splits.gain > 0


def unpenalized_gain(problem: Problem, left: Array, totals: Array, scale: Scale, signs: Array | None) -> Array:
    """The gain before `l2_penalty`, (cuts, features, nodes) in fixed-point units, or -inf if a cut is not allowed.

    With `G` a child's sum of targets and `H` its sum of hessians plus `l2`, this is
    `|G_L / H_L - G_R / H_R|^2 * H_L * H_R / (H_L + H_R)`. The usual `G_L^2 / H_L + G_R^2 / H_R - G^2 / H` equals it
    less the penalty, but would lose digits to cancellation. `left` and `totals` are shaped as in `Candidates`.
    """
    right = totals[None, :, None] - left
    l2 = jnp.broadcast_to(problem.l2 / scale.hessian, totals.shape[1:])[None, None]
    min_weight = jnp.broadcast_to(problem.min_leaf_weight * (1 - 1e-6) / scale.weight, totals.shape[1:])[None, None]
    left_hessian = left[:, problem.hessian_stat] + l2
    right_hessian = right[:, problem.hessian_stat] + l2
    left_mean = left[:, problem.first_target :] / left_hessian[:, None]
    right_mean = right[:, problem.first_target :] / right_hessian[:, None]
    mean_difference = left_mean - right_mean
    squared_distance = reduce_along(jnp.add, mean_difference**2, 1)
    gain = squared_distance * (left_hessian * right_hessian / (left_hessian + right_hessian))
    meets_min_weight = jnp.minimum(left[:, 0], right[:, 0]) >= jnp.maximum(min_weight, 1)
    is_monotone = True if signs is None else mean_difference[:, 0] * signs <= 0
    return jnp.where(meets_min_weight & is_monotone & (gain >= 0), gain, -jnp.inf)


def l2_penalty(problem: Problem, totals: Array, scale: Scale) -> Array:
    """(nodes,): what it costs to pay `l2` on two leaves in place of one, in fixed-point units."""
    l2 = problem.l2 / scale.hessian
    hessian = totals[problem.hessian_stat]
    squared_targets = jnp.sum(totals[problem.first_target :].astype(l2.dtype) ** 2, 0)
    return squared_targets / (hessian + l2) * (l2 / (hessian + 2 * l2))


def best_feature(gains: Array, rank: Array | None, n_drawn: int) -> Array:
    """From `gains` (features, nodes), each node's best feature in its first draw that has any."""
    if rank is None:
        rank = jnp.arange(len(gains))[:, None]
    else:
        first_usable_draw = jnp.where(gains > -jnp.inf, rank // n_drawn, len(gains)).min(0, keepdims=True)
        gains = jnp.where(rank // n_drawn == first_usable_draw, gains, -jnp.inf)
    is_best = gains >= gains.max(0, keepdims=True) * (1 - TIE)
    return jnp.where(is_best, rank, len(gains)).argmin(0).astype(jnp.int32)


def _random_cuts(cuts: Array, value_weights: Array, present_weight: Array, draws: Array) -> Array:
    """A uniform cut from each feature's lowest occupied bin to just under its highest."""
    lowest = jnp.where(value_weights > 0, cuts, _NO_CUT).min(0)
    highest = jnp.where(value_weights == present_weight[None], cuts, _NO_CUT).min(0)
    return lowest + (draws * (highest - lowest)).astype(jnp.int32)
