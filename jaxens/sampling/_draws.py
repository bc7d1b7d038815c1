"""Bootstraps and subsamples."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import checks, settings
from jaxens.core.checks import ArrayLike
from jaxens.core.numerics import sharded
from jaxens.core.numerics.arrays import divide, next_power_of_two, pad_rows, take
from jaxens.core.numerics.sums import total
from jaxens.core.programs import bounded_jit
from jaxens.core.settings import Number
from jaxens.sampling._units import Units

KINDS_WITH_DRAWS = ("uniform", "weighted", "stratified")
KINDS = (*KINDS_WITH_DRAWS, "poisson", "bayesian")

_POISSON_CDF = np.cumsum([math.exp(-1) / math.factorial(k) for k in range(10)])


def bootstrap_weights(
    key: Array,
    n: int,
    weights: ArrayLike | None = None,
    *,
    kind: str = "uniform",
    groups: ArrayLike | None = None,
    strata: ArrayLike | None = None,
) -> Array:
    """Draw a bootstrap sample of `n` rows, as new row weights.

    There are as many draws as there are rows, or groups, of positive weight. For every `kind`, a row's expected new
    weight is its old weight.

    Args:
        key: A JAX random key.
        n: The number of rows.
        weights: The rows' own weights, of shape `(n,)` and not negative. By default they are all 1.
        kind: How to draw. `"uniform"` multiplies each weight by the number of times that the row is drawn.
            `"stratified"` does so within each of the `strata`. `"weighted"` draws in proportion to the weights, and
            gives each draw the mean weight. `"poisson"` multiplies by independent Poisson(1) counts, and `"bayesian"`
            by Dirichlet weights of mean 1.
        groups: Labels of shape `(n,)`. Rows with the same label are drawn together, as in a cluster bootstrap.
        strata: Labels of shape `(n,)`, usually the classes. Give them if and only if `kind="stratified"`.

    Returns:
        The new weights, of shape `(n,)`. They are 0 for the rows that are out of bag.

    Example:
        >>> float(je.sampling.bootstrap_weights(jax.random.key(0), 50).sum())
        50.0

    References:
        Efron (1979). Bootstrap methods: another look at the jackknife. *Annals of Statistics* 7(1).
        Rubin (1981). The Bayesian bootstrap. *Annals of Statistics* 9(1).
        Oza and Russell (2001). Online bagging and boosting. *Artificial Intelligence and Statistics*.
    """
    units = Units.from_user(n, weights, groups)
    return resample(key, units, settings.choice("kind", kind, KINDS), _checked_strata(kind, strata, units))


def bootstrap_indices(
    key: Array, n: int, weights: ArrayLike | None = None, *, kind: str = "uniform", strata: ArrayLike | None = None
) -> Array:
    """Draw a bootstrap sample of `n` rows, as row indices.

    There is no `groups` argument, and no `"poisson"` or `"bayesian"` kind, because those draw no fixed number of rows.

    Args:
        key: A JAX random key.
        n: The number of rows, and of indices drawn.
        weights: The rows' own weights, of shape `(n,)` and not negative. A row of weight 0 is never drawn.
        kind: `"uniform"` draws all the other rows with equal probability, `"stratified"` does so within each of the
            `strata`, and `"weighted"` draws in proportion to the weights.
        strata: Labels of shape `(n,)`, usually the classes. Give them if and only if `kind="stratified"`.

    Returns:
        Integer indices of shape `(n,)`, drawn with replacement. If `m` rows have positive weight, the first `m` indices
        are the draws that `bootstrap_weights` counts under the same key. Invalid weights that are traced cannot raise
        an error, and make every index `n`, which is out of range.

    Example:
        >>> key = jax.random.key(0)
        >>> counts = jnp.bincount(je.sampling.bootstrap_indices(key, 8), length=8)
        >>> bool(jnp.all(counts == je.sampling.bootstrap_weights(key, 8)))
        True
    """
    units = Units.from_user(n, weights, None)
    return _draw_rows(key, units, settings.choice("kind", kind, KINDS_WITH_DRAWS), _checked_strata(kind, strata, units))


def subsample_weights(
    key: Array, n: int, weights: ArrayLike | None = None, *, fraction: Number = 0.5, groups: ArrayLike | None = None
) -> Array:
    """Draw a fraction of `n` rows without replacement, as new row weights.

    Args:
        key: A JAX random key.
        n: The number of rows.
        weights: The rows' own weights, of shape `(n,)` and not negative. By default they are all 1. All rows of
            positive weight are equally likely to be drawn.
        fraction: The fraction of the rows or groups to keep, above 0 and at most 1. Their number is rounded, and is at
            least one.
        groups: Labels of shape `(n,)`. Rows with the same label are kept or dropped together.

    Returns:
        Weights of shape `(n,)`, which are unchanged for the rows that are drawn and 0 for the others.

    Example:
        >>> float(je.sampling.subsample_weights(jax.random.key(0), 20, fraction=0.25).sum())
        5.0
    """
    return subsample(key, Units.from_user(n, weights, groups), settings.fraction("fraction", fraction))


@partial(bounded_jit, static_argnames="kind")
def resample(key: Array, units: Units, kind: str, strata: Array | None) -> Array:
    """`bootstrap_weights`, for checked arguments."""
    if kind == "poisson":
        # Inverse transform sampling.
        exceeds_cdf = jax.random.uniform(key, (units.size, 1)) > _POISSON_CDF[None]
        return units.reweight(exceeds_cdf.sum(1))
    if kind == "bayesian":
        # Normalised exponential variates have a flat Dirichlet distribution.
        variates = jnp.where(units.exists, jnp.maximum(jax.random.exponential(key, (units.size,)), 1e-12), 0)
        return units.reweight(variates * divide(units.count, total(variates)))
    zeros = jnp.zeros_like(units.index)
    counts = sharded.scatter(zeros, _draw_units(key, units, kind, strata), units.exists.astype(jnp.int32), "add")
    if kind == "weighted":
        mean_weight = divide(total(units.weights), units.count)
        return units.reweight(divide(counts * mean_weight, units.total_weights()))
    return units.reweight(counts)


@bounded_jit
def subsample(key: Array, units: Units, fraction: Array) -> Array:
    """`subsample_weights`, for checked arguments."""
    n_chosen = jnp.maximum(jnp.round(fraction * units.count), 1).astype(jnp.int32)
    units = units.at_rows_if_sharded()
    return units.reweight(choose(key, units, n_chosen))


def choose(key: Array, units: Units, n_chosen: Array, among: Array | None = None) -> Array:
    """A mask of `n_chosen` random units: those with the smallest random bits, found by bisection to avoid a sort."""
    bits = units.random_bits(key)
    among = units.exists if among is None else among

    def set_next_bit(step: Array, cutoff: Array) -> Array:
        candidate = cutoff | (jnp.uint32(2**31) >> jnp.uint32(step))
        n_below = total(among & (bits < candidate))
        return jnp.where(n_below < n_chosen, candidate, cutoff)

    cutoff = lax.fori_loop(0, 32, set_next_bit, jnp.uint32(0))
    is_below = among & (bits < cutoff)
    is_tied = among & (bits == cutoff)
    # The first of the ties at the cutoff make up the number.
    return is_below | (is_tied & (sharded.running_count(is_tied) <= n_chosen - total(is_below)))


def _checked_strata(kind: str, strata: ArrayLike | None, units: Units) -> Array | None:
    if (kind == "stratified") != (strata is not None):
        raise ValueError('strata and kind="stratified" must be given together')
    return checks.codes("strata", strata, units.size, checks.known(units.weights) > 0)


@partial(bounded_jit, static_argnames="kind")
def _draw_rows(key: Array, units: Units, kind: str, strata: Array | None) -> Array:
    rows = sharded.take(units.rows(), _draw_units(key, units, kind, strata))
    # Invalid traced weights are NaN, and leave no unit.
    return jnp.where(units.count > 0, rows, units.size)


def _draw_units(key: Array, units: Units, kind: str, strata: Array | None) -> Array:
    """`units.size` units, drawn with replacement."""
    if kind == "weighted":
        return draw_in_proportion(key, lax.stop_gradient(units.total_weights()))
    if strata is None:
        return jax.random.randint(key, (units.size,), 0, units.count, jnp.int32)
    # Each unit is replaced by one from its own stratum, which is a range of positions once the units are sorted.
    stratum = units.largest(strata)
    order = units.order_by(stratum)
    sorted_strata = jnp.where(units.exists, sharded.take(stratum, order), jnp.iinfo(jnp.int32).max)
    stratum_of_draw = sharded.take(stratum, units.index % jnp.maximum(units.count, 1))
    start = sharded.count_below(sorted_strata, stratum_of_draw)
    stop = sharded.count_below(sorted_strata, stratum_of_draw + 1)
    drawn: Array = sharded.take(order, jax.random.randint(key, (units.size,), start, stop, jnp.int32))
    return drawn


def draw_in_proportion(key: Array, weights: Array) -> Array:
    """`len(weights)` indices, drawn with replacement and with probabilities in proportion to `weights`.

    Each draw walks down a binary tree of sums. A float32 running total of millions of weights would misplace draws.
    """
    if sharded.is_divided(weights):
        return _draw_from_shards(key, weights)
    n_leaves = next_power_of_two(len(weights))
    layers = [pad_rows(weights, n_leaves)]
    while len(layers[-1]) > 1:
        layers.append(layers[-1].reshape(-1, 2).sum(1))
    # The root is node 1, and the children of node `i` are `2 * i` and `2 * i + 1`.
    heap = jnp.concatenate([jnp.zeros(1), *reversed(layers)])

    def step_down(node: Array, layer: Array) -> tuple[Array, None]:
        left_child = 2 * node
        return left_child + _goes_right(key, layer, take(heap, left_child), take(heap, left_child + 1)), None

    layers_from_root = jnp.arange(len(layers) - 1, 0, -1)
    leaf_nodes, _ = lax.scan(step_down, jnp.ones(len(weights), jnp.int32), layers_from_root)
    return leaf_nodes - n_leaves


def _draw_from_shards(key: Array, weights: Array) -> Array:
    """The same draws. A node's two sums are kept at the first row of its right half, so the tree divides as rows do."""
    row = sharded.keep_divided(jnp.arange(len(weights), dtype=jnp.int32))
    last_row = len(weights) - 1
    layers = jnp.arange(1, last_row.bit_length() + 1, dtype=jnp.int32)

    def add_layer(sums: tuple[Array, Array], layer: Array) -> tuple[tuple[Array, Array], None]:
        left, right = sums
        half = 1 << (layer - 1)
        sibling = row ^ half
        other = jnp.where(sibling <= last_row, sharded.take(right, jnp.minimum(sibling, last_row)), 0)
        place = row & (half | (half - 1))
        return (jnp.where(place == half, other, left), jnp.where(place == 0, right + other, right)), None

    sums, _ = lax.scan(add_layer, (jnp.zeros_like(weights), weights), layers)

    def step_down(start: Array, layer: Array) -> tuple[Array, None]:
        middle = start + (1 << (layer - 1))
        left, right = sharded.take(sums, jnp.minimum(middle, last_row))
        return jnp.where((middle <= last_row) & _goes_right(key, layer, left, right), middle, start), None

    drawn, _ = lax.scan(step_down, jnp.zeros_like(row), layers, reverse=True)
    return drawn


def _goes_right(key: Array, layer: Array, left_weight: Array, right_weight: Array) -> Array:
    uniform = jax.random.uniform(jax.random.fold_in(key, layer), left_weight.shape)
    return (right_weight > 0) & (uniform * (left_weight + right_weight) >= left_weight)
