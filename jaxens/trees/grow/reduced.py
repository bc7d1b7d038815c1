"""Smaller problems with nearly the same best splits: fewer targets, or fewer rows. Leaves still use everything."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.numerics import sharded
from jaxens.core.numerics.arrays import divide, matmul, take, true_positions
from jaxens.core.numerics.segments import Row
from jaxens.core.numerics.sums import total, weighted
from jaxens.losses import squared_error
from jaxens.trees import randomness
from jaxens.trees.problem import Problem


def sketch_targets(problem: Problem, size: int) -> Problem:
    """With `size` random combinations of the targets in their place (Iosipoi and Vakhrushev 2022)."""
    targets = _centred_targets(problem, "sketch_size")
    if targets.shape[1] <= size:
        return problem
    draws = randomness.uniform(~problem.seed, jnp.arange(targets.shape[1] * size)).reshape(-1, size)
    return _with_targets(problem, matmul(targets, 2 * draws.astype(targets.dtype) - 1))


def sample_rows(problem: Problem, fraction: float, *, drop_rows: bool) -> Problem:
    """A minimal-variance sample (Ibragimov and Gusev 2019).

    The other rows get weight 0, or with `drop_rows` are dropped.

    A row's hessian is divided by its probability of being drawn. Its weight is not, so `min_leaf_weight` still holds.
    """
    targets = _centred_targets(problem, "search_fraction")
    weights = problem.weights
    curvature = jnp.ones_like(weights) if problem.curvature is None else problem.curvature
    probability = lax.stop_gradient(inclusion_probabilities(weights * curvature, targets, fraction))
    is_drawn = randomness.uniform(problem.seed, sharded.running_count(weights > 0)) < probability
    if not drop_rows:
        return _with_targets(problem, targets).replace(
            weights=jnp.where(is_drawn, weights, 0), curvature=divide(curvature, probability)
        )
    expected = fraction * problem.n_rows
    # Six standard deviations above the expected size.
    capacity = min(math.ceil(expected + 6 * math.sqrt(expected) + 8), problem.n_rows)
    rows, count = true_positions(is_drawn, capacity)
    return _with_targets(problem, take(targets, rows)).replace(
        bins=problem.bins.with_codes(take(problem.bins.codes, rows)),
        weights=jnp.where(jnp.arange(capacity) < count, take(weights, rows), 0),
        curvature=divide(take(curvature, rows), take(probability, rows)),
    )


def inclusion_probabilities(hessians: Array, targets: Array, fraction: float) -> Array:
    """(rows,): in proportion to each row's gradient, but at most 1.

    They add up to at most `fraction` of the rows whose hessian is positive.
    """
    gradient_sizes = jnp.abs(targets).sum(1)
    mean_size = divide(total(weighted(gradient_sizes, hessians)), total(hessians))
    # A row with no gradient still adds to the hessian sums, so it needs some probability.
    importance = weighted(gradient_sizes + 0.1 * mean_size, hessians)
    sample_size = fraction * total(hessians > 0)

    def raise_factor(_: Array, factor: Array) -> Array:
        is_certain = importance * factor >= 1
        return jnp.maximum(factor, divide(sample_size - total(is_certain), total(jnp.where(is_certain, 0, importance))))

    factor = lax.fori_loop(0, 3, raise_factor, jnp.zeros((), importance.dtype))
    return jnp.minimum(importance * factor, 1)


def _centred_targets(problem: Problem, setting: str) -> Array:
    if not problem.has_fixed_targets:
        raise ValueError(
            f"{setting} needs a tree that is boosted, or whose leaves are means: under {problem.loss}, or with an "
            "offset, each node takes its own gradients"
        )
    return problem.fixed_targets() - problem.prior[None]


def _with_targets(problem: Problem, targets: Array) -> Problem:
    return problem.replace(
        rows=Row(targets), loss=squared_error().for_targets(targets), prior=jnp.zeros_like(targets[0])
    )
