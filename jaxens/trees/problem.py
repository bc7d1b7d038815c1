"""A grower's input, and how its rows become the integer statistics that histograms add up.

A row's `target` is the vector whose variance a split reduces. Its *hessian* is its weight times the loss's curvature,
or just its weight outside boosting. Its *statistics* are its weight, its hessian, and its hessian times its target, in
fixed point: integer sums do not depend on their order.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.loss import Loss, best_constants
from jaxens.core.mesh import add_shards, count_shards
from jaxens.core.numerics.arrays import divide, reduce_along
from jaxens.core.numerics.derivatives import gradient
from jaxens.core.numerics.segments import Row, SegmentSum, segment_means
from jaxens.core.numerics.sums import total, weighted
from jaxens.core.pytree import PyTree, Struct, static
from jaxens.trees.binning import Bins
from jaxens.trees.fixed_point import Scale


class NodeFit(NamedTuple):
    """Where each node takes its gradients, if the targets are not fixed.

    Attributes:
        score: The constant score that minimises the node's loss.
        gradient_rms: The root mean square of each score's gradient there, or None to leave the gradients unscaled.
    """

    score: Array
    gradient_rms: Array | None


class Oblique(Struct):
    """The settings of oblique splits.

    Attributes:
        features: (rows, columns), with no missing values.
        bins: The bins of `features`, for splits on a single column.
        n_columns: How many columns a node draws.
        n_projections: How many random combinations of them it tries.
    """

    features: Array
    bins: Bins
    n_columns: int = static()
    n_projections: int = static()


class Categories(Struct):
    """The settings of categorical splits.

    Attributes:
        is_categorical: (features,).
        features: The positions of the categorical features, padded with any others.
        smoothing: The weight with which a level's mean target is shrunk towards its node's.
        n_levels: The most levels that a feature has.
        penalty: The strength of the discount in `level_noise.py`, or None if no feature has enough levels for it.
        root_noise: (features,), each one's `LevelSpread.noise` at the root. The JAX growers set it outside boosting.
    """

    is_categorical: Array
    features: Array
    smoothing: Array
    n_levels: int = static()
    penalty: Array | None = None
    root_noise: Array | None = None


class ChanceGains(NamedTuple):
    """What ranking each feature's levels at the root gains by chance: (features,), in the units of the root's scale."""

    gains: Array
    scale: Scale


class Problem(Struct):
    """Rows to split, and the rules for splitting them.

    Attributes:
        curvature: (rows,), the loss's second derivative in a boosting round, and otherwise None.
        seed: The root's seed, from which each node's random choices derive.
        l2: The penalty on a leaf, in the units of the hessians.
        prior: (scores,), the target that `l2` shrinks towards.
        n_drawn: How many features compete for a split.
        oblique: If not None, `bins` is only a buffer for the bins that each node gives its rows.
        depth_limit: A limit below `max_depth` that may be traced.
        monotone: For each feature, 1 or -1 if the targets must rise or fall with it, and otherwise 0.
        interaction_sets: (features, words), the bits of the interaction sets that hold each feature.
        routes_all_rows: Whether rows of weight 0 need their leaves too.
        tree_scale: Set by the work queue if the problem `shares_scale`.
        chance_gains: Set by the grower of an oblivious tree that `discounts_levels`.
    """

    bins: Bins
    rows: Row
    weights: Array
    curvature: Array | None
    loss: Loss
    seed: Array
    min_leaf_weight: Array
    l2: Array
    prior: Array
    max_depth: int | None = static()
    max_leaves: int | None = static()
    n_drawn: int = static()
    random_thresholds: bool = static(default=False)
    is_oblivious: bool = static(default=False)
    oblique: Oblique | None = None
    depth_limit: Array | None = None
    categories: Categories | None = None
    monotone: Array | None = None
    interaction_sets: Array | None = None
    routes_all_rows: bool = static(default=False)
    tree_scale: Scale | None = None
    chance_gains: ChanceGains | None = None

    @property
    def discounts_levels(self) -> bool:
        return self.categories is not None and self.categories.penalty is not None

    @property
    def level_words(self) -> int:
        """The size of a set of levels, in int32."""
        return 0 if self.categories is None else self.categories.n_levels // 32 + 1

    @property
    def n_rows(self) -> int:
        return len(self.weights)

    @property
    def n_rows_on_all_shards(self) -> int:
        return self.n_rows * count_shards()

    @property
    def leaf_capacity(self) -> int:
        """The most leaves that the tree can have."""
        capacity = self.n_rows_on_all_shards
        if self.max_depth is not None:
            capacity = min(capacity, 2 ** min(self.max_depth, 31))
        if self.max_leaves is not None:
            capacity = min(capacity, self.max_leaves)
        return capacity

    @property
    def grows_best_first(self) -> bool:
        """Whether `max_leaves` is the tightest limit, so that the order of the splits matters."""
        return self.leaf_capacity < self.replace(max_leaves=None).leaf_capacity

    @property
    def shares_scale(self) -> bool:
        """Whether one scale serves all nodes, which histogram subtraction needs.

        It rounds small nodes' sums coarsely. Later boosting rounds make up for that, unless the nodes are very deep.
        """
        is_bounded = self.max_leaves is not None or (self.max_depth is not None and self.max_depth <= 12)
        return self.curvature is not None and self.has_fixed_targets and self.oblique is None and is_bounded

    def shared_scale(self, targets: Array) -> Scale:
        """The root's scale, from `targets` (rows, scores)."""
        sums = [total(weighted(magnitude, self.weights)) for magnitude in _magnitudes(self.curvature, targets)]
        return Scale.of(jnp.stack(sums), self.n_rows)

    def split_off_rows(self) -> tuple[PyTree, "Problem"]:
        """The arrays whose first axis is the rows, and the problem without them."""
        rows = self.bins.codes, self.rows, self.weights, self.curvature
        bins = self.bins.replace(codes=None, columns=None, n_used=None)
        return rows, self.replace(bins=bins, rows=None, weights=None, curvature=None)

    def with_rows(self, row_arrays: PyTree) -> "Problem":
        """The inverse of `split_off_rows`."""
        codes, rows, weights, curvature = row_arrays
        return self.replace(bins=self.bins.with_codes(codes), rows=rows, weights=weights, curvature=curvature)

    def is_within_depth_limit(self, depth: Array) -> Array | bool:
        """Whether `depth_limit` lets a node at this depth split."""
        return True if self.depth_limit is None else depth + 1 <= self.depth_limit

    @property
    def draws_features(self) -> bool:
        return self.n_drawn < self.bins.n_features

    @property
    def n_stats(self) -> int:
        """The weight, then the hessian if there is curvature, then a target for each score."""
        return self.first_target + self.loss.n_scores

    @property
    def hessian_stat(self) -> int:
        """The position of the hessian among the statistics. Without curvature it is the weight."""
        return 0 if self.curvature is None else 1

    @property
    def first_target(self) -> int:
        """The position of the first target among the statistics."""
        return self.hessian_stat + 1

    @property
    def has_fixed_targets(self) -> bool:
        return has_fixed_targets(self.loss, self.rows)

    def fit_nodes(self, segment_sum: SegmentSum) -> NodeFit | None:
        """What `target` needs to know of each node, or None if the targets are fixed."""
        if self.has_fixed_targets:
            return None
        has_offset = self.rows.offset is not None
        score = best_constants(self.loss, segment_sum, self.rows.y, has_offset, as_scores=True, differentiable=False)
        if self.loss.n_scores == 1 or self.loss.traits.separable:
            return NodeFit(score, None)

        def squared_gradient(score: Array, row: Row) -> Array:
            return self.target(NodeFit(score, None), row) ** 2

        # Scores in different units, such as a mean and a log scale, get equal weight.
        return NodeFit(score, jnp.sqrt(segment_means(segment_sum, squared_gradient, score)))

    def target(self, node_fit: NodeFit | None, row: Row) -> Array:
        """One row's target (scores,): the loss's gradient at its node's score, up to a shift and a factor."""
        if self.has_fixed_targets:
            return jnp.ravel(jnp.asarray(self.loss.statistic(row.y)))
        assert node_fit is not None
        gradients = jnp.ravel(gradient(self.loss, row.score(node_fit.score), row.y, smooth=self.loss.traits.smooth))
        return gradients if node_fit.gradient_rms is None else divide(gradients, node_fit.gradient_rms)

    def fixed_targets(self) -> Array:
        """Every row's `target`, if the problem `has_fixed_targets`."""
        return jax.vmap(lambda row: self.target(None, row))(self.rows)

    def centred(self, targets: Array, first_targets: Array) -> Array:
        """Targets less those of their node's first row, so that deep nodes keep their precision.

        With a penalty they are centred on the prior, since the gain then depends on the origin. So does the variance
        of the gradients, if there is curvature.
        """
        is_origin_free = self.l2 == 0
        if self.curvature is not None and self.categories is not None and self.categories.penalty is not None:
            is_origin_free &= self.categories.penalty == 0
        return targets - jnp.where(is_origin_free, first_targets, self.prior[None])

    def row_magnitudes(self, curvature: Array | None, targets: Array, first_targets: Array) -> Array:
        """(rows, 4): the three `_magnitudes`, and 1 if the row's target differs from that of its node's first row.

        `scale_and_impurity` reads their weighted sums. Rounded statistics could not tell whether a node is pure.
        """
        magnitudes = _magnitudes(curvature, self.centred(targets, first_targets))
        differs = jnp.any(targets != first_targets, 1)
        return jnp.stack([*magnitudes, differs], 1)

    def quantize(self, weights: Array, curvature: Array | None, targets: Array, scale: Scale) -> Array:
        """Integer statistics (rows, n_stats). Weights round up, so that no row of positive weight vanishes."""
        scale = scale.of_rows
        hessians = weights if curvature is None else weights * curvature
        columns = [jnp.ceil(weights / scale.weight)[:, None]]
        if curvature is not None:
            columns.append(jnp.ceil(hessians / scale.hessian)[:, None])
        columns.append(jnp.round((hessians / scale.target)[:, None] * targets))
        return jnp.concatenate([jnp.where(weights[:, None] > 0, column, 0).astype(jnp.int32) for column in columns], 1)


def has_fixed_targets(loss: Loss, rows: Row) -> bool:
    """Whether the gradient at every node is the same statistic of `y`, up to a shift and a factor."""
    return rows.offset is None and loss.statistic(jax.tree.map(lambda leaf: leaf[0], rows.y)) is not None


def scale_and_impurity(problem: Problem, magnitude_sums: Array) -> tuple[Scale, Array]:
    """Each node's scale, and whether its targets differ, from this device's weighted sums of `row_magnitudes`."""
    scale = Scale.of(magnitude_sums[:, :3], problem.n_rows)
    is_impure = add_shards(magnitude_sums[:, 3]) > 0
    return scale, is_impure


def _magnitudes(curvature: Array | None, targets: Array) -> list[Array]:
    """Per unit of weight, the absolute size of each row's weight, hessian and largest target statistic."""
    ones = jnp.ones(len(targets), targets.dtype)
    curvature = ones if curvature is None else curvature
    return [ones, curvature, curvature * reduce_along(jnp.maximum, jnp.abs(targets), 1)]
