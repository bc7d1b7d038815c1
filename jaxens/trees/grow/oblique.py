"""Oblique splits. Each node's rows are projected on its own directions and binned, and the usual search does the rest.

A node draws some of the columns that vary in it. Its candidates are a direction fitted to its gradients, sparse random
combinations relative to the columns' spread in the node, and each drawn column alone, in its quantile bins.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core import loops
from jaxens.core.numerics.arrays import divide, put, take, take_cells
from jaxens.core.pytree import PyTree
from jaxens.trees import randomness
from jaxens.trees.grow.batch import Batch, Chunk
from jaxens.trees.problem import NodeFit, Problem
from jaxens.trees.split import Splits

_MAX_TERMS = 3
_MAX_ITERATIONS = 12
# In rows. It keeps the fitted direction of a node with few rows from following their noise.
_RIDGE = 1.0
# Irrational, so that evenly spaced values do not fall on the edge of a bin.
_SQUASH = jnp.pi / 2


class Planes(NamedTuple):
    """One test a node: a row goes right if `sum(slopes * features[columns])` is above `threshold`."""

    columns: Array
    slopes: Array
    threshold: Array


class Directions(NamedTuple):
    """A batch's candidates.

    Attributes:
        columns: (nodes, drawn), with each one's `centre` in the node.
        combinations: (nodes, candidates, drawn), the slopes of the candidates that are not single columns.
        spreads: (nodes, candidates), the mean size of their projections.
    """

    columns: Array
    centre: Array
    combinations: Array
    spreads: Array

    def planes(self, splits: Splits, problem: Problem) -> Planes:
        """Each node's split, in terms of the features."""
        assert problem.oblique is not None
        node = jnp.arange(len(self.columns))
        # The candidates are the combinations, and then each drawn column alone.
        n_combined = self.combinations.shape[1]
        combination = jnp.minimum(splits.feature, n_combined - 1)
        drawn = jnp.maximum(splits.feature - n_combined, 0)
        slopes = self.combinations[node, combination]
        # The inverse of the binning in `project`.
        squashed = 2 * splits.cut / (problem.bins.width - 1) - 1
        edge = _SQUASH * divide(squashed, 1 - jnp.abs(squashed)) * self.spreads[node, combination]
        is_single_column = splits.feature >= n_combined
        column_edge = problem.oblique.bins.upper[self.columns[node, drawn], splits.cut]
        return Planes(
            self.columns,
            jnp.where(is_single_column[:, None], drawn[:, None] == jnp.arange(self.columns.shape[1])[None], slopes),
            jnp.where(is_single_column, column_edge, edge + jnp.sum(slopes * self.centre, 1)),
        )


class Projected(NamedTuple):
    """What growth keeps: each row's bins in its current node, and the plane of each node that may split."""

    codes: Array
    planes: Planes

    @classmethod
    def empty(cls, problem: Problem, n_nodes: int) -> "Projected":
        assert problem.oblique is not None
        shape = n_nodes, problem.oblique.n_columns
        return cls(problem.bins.codes, Planes(jnp.zeros(shape, jnp.int32), jnp.zeros(shape), jnp.zeros(n_nodes)))

    def with_planes(self, node: Array, planes: Planes, where: Array) -> "Projected":
        return self._replace(planes=jax.tree.map(lambda old, new: put(old, node, new, where), self.planes, planes))


def project(batch: Batch, node_fit: NodeFit | None, projected: Projected) -> tuple[Projected, Directions]:
    """Choose each node's directions, and write its rows' bins along them."""
    problem, oblique = batch.problem, batch.problem.oblique
    assert oblique is not None
    first_row = take(batch.order, batch.nodes.start)
    first = take(oblique.features, first_row)

    def deviations(chunk: Chunk) -> Array:
        return jnp.abs(take(oblique.features, chunk.row) - take(first, chunk.slot))

    total_deviation = batch.total(deviations)
    priorities = randomness.feature_priorities(batch.seeds, oblique.features.shape[1])
    _, columns = lax.top_k(jnp.where(total_deviation > 0, priorities, 0), oblique.n_columns)
    origin = jnp.take_along_axis(first, columns, 1)

    def relative_to(centre: Array, chunk: Chunk) -> Array:
        return take_cells(oblique.features, chunk.row[:, None], take(columns, chunk.slot)) - take(centre, chunk.slot)

    def curvature(chunk: Chunk) -> Array:
        if problem.curvature is None:
            return jnp.ones((len(chunk.row), 1))
        return take(problem.curvature, chunk.row)[:, None]

    def first_moments(chunk: Chunk) -> Array:
        terms = curvature(chunk) * jnp.concatenate([relative_to(origin, chunk), batch.targets(chunk, node_fit)], 1)
        return jnp.concatenate([jnp.ones_like(curvature(chunk)), curvature(chunk), terms], 1)

    sums = batch.total(first_moments)
    weight_sum, hessian_sum, column_sums, target_sums = jnp.split(sums, [1, 2, 2 + oblique.n_columns], 1)
    centre = origin + divide(column_sums, hessian_sum)
    mean_target = divide(target_sums, hessian_sum)

    def mean_of(terms: Callable[[Array, Chunk], Array]) -> Array:
        """Each node's mean of a function of its rows' centred columns."""
        sums = batch.total(lambda chunk: curvature(chunk) * terms(relative_to(centre, chunk), chunk))
        return divide(sums, hessian_sum)

    def second_moments(values: Array, chunk: Chunk) -> Array:
        cross_products = (batch.targets(chunk, node_fit) - take(mean_target, chunk.slot))[:, :, None] * values[:, None]
        return jnp.concatenate([values**2, cross_products.reshape(len(values), -1)], 1)

    moments = mean_of(second_moments).reshape(batch.n_slots, -1, oblique.n_columns)
    variances, covariances = moments[:, 0], moments[:, 1:]
    inverse_scale = divide(jnp.ones(()), jnp.sqrt(variances))

    def correlation_times(slopes: Array) -> Array:
        """The columns' correlation matrix, plus the ridge, times `slopes` (nodes, drawn)."""
        raw = slopes * inverse_scale
        along = mean_of(lambda values, chunk: values * jnp.sum(values * take(raw, chunk.slot), 1, keepdims=True))
        return along * inverse_scale + divide(_RIDGE * slopes, weight_sum)

    # A ridge regression of the targets on the drawn columns.
    fitted = _conjugate_gradients(correlation_times, _leading_correlations(covariances * inverse_scale[:, None]))
    random = _sparse_combinations(batch.seeds, columns, inverse_scale > 0, oblique.n_projections)
    combinations = jnp.concatenate([_normalized(fitted)[:, None], random], 1) * inverse_scale[:, None]

    def projections(values: Array, chunk: Chunk) -> Array:
        return jnp.sum(values[:, None] * take(combinations, chunk.slot), 2)

    spreads = mean_of(lambda values, chunk: jnp.abs(projections(values, chunk)))
    starts = batch.starts_in_batch
    n_bins = problem.bins.width - 1

    def write_chunk(index: Array | int, codes: Array) -> Array:
        chunk = batch.chunk(batch.order, starts, index)
        distances = divide(projections(relative_to(centre, chunk), chunk), take(spreads, chunk.slot))
        # Bins are narrow near the mean and ever wider in the tails, which needs no sort.
        squashed = distances / (_SQUASH + jnp.abs(distances))
        bins = jnp.clip(jnp.ceil((squashed + 1) / 2 * n_bins), 1, n_bins)
        column_codes = take_cells(oblique.bins.codes, chunk.row[:, None], take(columns, chunk.slot))
        return put(codes, chunk.row, jnp.concatenate([bins, column_codes], 1).astype(codes.dtype), chunk.is_valid)

    codes = batch.fold(write_chunk, projected.codes)
    return projected._replace(codes=codes), Directions(columns, centre, combinations, spreads)


def _normalized(vectors: Array) -> Array:
    return divide(vectors, jnp.abs(vectors).max(-1, keepdims=True))


def _leading_correlations(covariances: Array) -> Array:
    """From (nodes, targets, columns), the columns' covariance with the mix of targets that they explain best."""
    covariances = divide(covariances, jnp.abs(covariances).max((1, 2), keepdims=True))
    if covariances.shape[1] == 1:
        return covariances[:, 0]
    # The first near-largest: with two classes in a node, two targets tie, and their signs differ.
    sizes = jnp.sum(covariances**2, 2)
    leading = covariances[jnp.arange(len(sizes)), jnp.argmax(sizes >= 0.999 * sizes.max(1, keepdims=True), 1)]

    def power_step(_: Array, leading: Array) -> Array:
        return _normalized(jnp.sum(covariances * jnp.sum(covariances * leading[:, None], 2, keepdims=True), 1))

    return lax.fori_loop(0, 3, power_step, leading)


def _conjugate_gradients(matvec: Callable[[Array], Array], right_side: Array) -> Array:
    """Solve `matvec(x) = right_side` (nodes, drawn) roughly, for each node. A step is one pass over the rows."""

    def dot(left: Array, right: Array) -> Array:
        return jnp.sum(left * right, 1, keepdims=True)

    def is_unconverged(residual: Array) -> Array:
        return dot(residual, residual) > 1e-6 * dot(right_side, right_side)

    def step(state: PyTree) -> PyTree:
        count, solution, residual, direction = state
        product = matvec(direction)
        step_size = jnp.where(is_unconverged(residual), divide(dot(residual, residual), dot(direction, product)), 0)
        remaining = residual - step_size * product
        momentum = jnp.where(is_unconverged(residual), divide(dot(remaining, remaining), dot(residual, residual)), 0)
        return count + 1, solution + step_size * direction, remaining, remaining + momentum * direction

    def should_continue(state: PyTree) -> Array:
        count, _, residual, _ = state
        return (count < _MAX_ITERATIONS) & is_unconverged(residual).any()

    start = jnp.int32(0), jnp.zeros_like(right_side), right_side, right_side
    _, solution, _, _ = loops.while_loop(should_continue, step, start, steps_per_test=4)
    return solution


def _sparse_combinations(seeds: Array, columns: Array, varies: Array, count: int) -> Array:
    """(nodes, count, drawn): slopes from -1 to 1 on two or three of the columns, and 0 on the others."""
    number = jnp.arange(count, dtype=jnp.int32)[None, :, None]
    counters = (columns[:, None] * count + number).reshape(len(seeds), count * columns.shape[1])
    draws = randomness.threshold_draws(seeds, counters.T).T.reshape(len(seeds), count, columns.shape[1])
    draws = jnp.where(varies[:, None], draws, -1)
    # Take out the highest draws, one at a time: those columns get slopes.
    unchosen = draws
    for term in range(_MAX_TERMS):
        is_highest = unchosen == unchosen.max(2, keepdims=True)
        unchosen = jnp.where(is_highest & (term < 2 + number % 2), -1, unchosen)
    # The low digits of a draw are independent of its rank.
    return jnp.where(unchosen != draws, 2 * (draws * 4096 % 1) - 1, 0).astype(float)
