"""One split for all the nodes at a depth. A node that it would not help, or would leave too light, skips that depth."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.trees import randomness
from jaxens.trees.binning import MISSING
from jaxens.trees.constraints import split_signs
from jaxens.trees.fixed_point import Scale
from jaxens.trees.level_noise import LEAST_SHARE
from jaxens.trees.problem import Problem
from jaxens.trees.split import (
    TIE,
    Splits,
    best_feature,
    candidates_from_prefix_sums,
    l2_penalty,
    penalized_gain,
    unpenalized_gain,
)


def no_gains(problem: Problem) -> Array:
    """A depth's total gain for each (missing side, cut, feature), right first. It is -inf until a node allows it."""
    n_sides = 2 if problem.bins.may_be_missing else 1
    return jnp.full((n_sides, problem.bins.width, problem.bins.n_features), -jnp.inf)


def gain_factors(scale: Scale, may_split: Array) -> Array:
    """(nodes,): factors that bring the nodes' gains to common units, or 0 for a node that may not split."""
    return jnp.where(may_split, _unit_factor(scale, scale, may_split), 0)


def _unit_factor(own: Scale, scale: Scale, may_split: Array) -> Array:
    """What brings a gain from its `own` scale to the common units of the nodes that may split."""
    largest_target = jnp.where(may_split, scale.target, 0).max()
    least_hessian = jnp.where(may_split, scale.hessian, jnp.inf).min()
    return (own.target / largest_target) ** 2 * (least_hessian / own.hessian)


def add_gains(
    gains: Array, problem: Problem, prefix_sums: Array, scale: Scale, factors: Array, allowed_sets: Array | None
) -> Array:
    """Add a block of nodes to `gains`. The last four arguments have a leading axis: lighter and heavier children."""

    def node_gains(prefix_sums: Array, scale: Scale, factors: Array, allowed_sets: Array | None) -> Array:
        """(missing sides, cuts, features, nodes), and -1 where a node does not allow the split."""
        candidates = candidates_from_prefix_sums(prefix_sums)
        penalty = l2_penalty(problem, candidates.totals, scale)[None, None, None]
        signs = split_signs(problem, None, allowed_sets, len(factors))
        signs = None if signs is None else signs[None]
        unpenalized = jnp.stack(
            [unpenalized_gain(problem, left, candidates.totals, scale, signs) for left in candidates.left_sums(problem)]
        )
        factors = factors[None, None, None]
        is_allowed = (unpenalized > -jnp.inf) & (factors > 0)
        return jnp.where(is_allowed, jnp.maximum(unpenalized - penalty, 0) * factors, -1)

    by_node = jax.vmap(node_gains)(prefix_sums, scale, factors, allowed_sets)
    any_node_allows = by_node.max((0, -1)) >= 0
    block_gains = jnp.where(any_node_allows, jnp.maximum(by_node, 0).sum((0, -1)), -jnp.inf)
    # The sum if both are finite, and otherwise whichever is.
    return jnp.maximum(gains + block_gains, jnp.maximum(gains, block_gains))


def shared_split(
    problem: Problem,
    gains: Array,
    prefix_sums_of: Callable[[Array], Array],
    scale: Scale,
    may_split: Array,
    seed: Array,
    allowed_sets: Array | None,
) -> Splits:
    """The best split of a depth, with each node's own gain. `prefix_sums_of(feature)` gives (bins, stats, nodes)."""
    rank = randomness.feature_ranks(seed[None], problem.bins.n_features) if problem.draws_features else None
    # No threshold sends only the missing values left. The last cut, with them on the right, does as well.
    gains = gains.at[:, MISSING].set(-jnp.inf)
    feature_gains = gains.max((0, 1))
    if problem.chance_gains is not None:
        # Only the root's ranking can fit noise, so what the nodes gain beyond that is not discounted.
        chance_gains = problem.chance_gains.gains * _unit_factor(problem.chance_gains.scale, scale, may_split)
        feature_gains = jnp.fmax(feature_gains - chance_gains, feature_gains * LEAST_SHARE)
    feature = best_feature(feature_gains[:, None], rank, problem.n_drawn)[0]
    cut_gains = gains[:, :, feature]
    first_best = (cut_gains >= cut_gains.max() * (1 - TIE)).argmax().astype(jnp.int32)
    missing_side, cut = jnp.divmod(first_best, problem.bins.width)

    sums = prefix_sums_of(feature)
    missing, totals = sums[MISSING], sums[-1]
    left = sums[cut] - jnp.where(missing_side == 0, missing, 0)
    signs = split_signs(problem, feature[None, None], allowed_sets, len(may_split))
    signs = None if signs is None else signs[None]
    unpenalized = unpenalized_gain(problem, left[None, :, None], totals, scale, signs)[0, 0]
    can_split = may_split & (unpenalized > -jnp.inf)
    left_weight = left[0] * scale.weight
    right_weight = (totals[0] - left[0]) * scale.weight

    is_right_heavier = jnp.where(can_split, right_weight - left_weight * (1 + TIE), 0).sum() > 0
    has_missing = (can_split & (missing[0] > 0)).any()
    missing_right = jnp.where(has_missing, missing_side == 0, is_right_heavier)
    gain = penalized_gain(problem, jnp.where(can_split, unpenalized, -jnp.inf), totals, scale)
    return Splits(*jnp.broadcast_arrays(feature, cut, missing_right, gain, left_weight, right_weight))
