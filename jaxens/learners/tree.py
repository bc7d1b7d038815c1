"""Decision trees."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.blocks import CPU_BLOCK_VALUES, tuned_for_cpu
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.factory import factory, takes_settings_of
from jaxens.core.kinds import Column, checked_columns
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.mesh import divides_rows, layout_of
from jaxens.core.messages import warn
from jaxens.core.numerics import sharded
from jaxens.core.numerics.arrays import check_width, take
from jaxens.core.numerics.segments import Row
from jaxens.core.numerics.sums import weighted_mean_or_zero
from jaxens.core.pytree import static
from jaxens.core.settings import FeatureCount, Number, optional
from jaxens.learners.column_rules import (
    Interactions,
    Monotone,
    checked_interactions,
    checked_monotone,
    interaction_sets,
    link_sign,
    monotone_signs,
)
from jaxens.learners.leaves import LeafLearner, check_leaf_values, class_frequencies, fit_leaves, refit_leaves
from jaxens.trees import fixed_point
from jaxens.trees.binning import Bins, bin_features
from jaxens.trees.constraints import MAX_MONOTONE_DEPTH, enforce_monotone
from jaxens.trees.grow.dispatch import grow
from jaxens.trees.grow.reduced import sample_rows, sketch_targets
from jaxens.trees.kernels import calls
from jaxens.trees.kernels.primitive import expects_kernels, run_differentiable_kernel
from jaxens.trees.level_noise import FREE_LEVELS, level_penalty
from jaxens.trees.nodes import FittedTree
from jaxens.trees.predict import find_binned_leaves, find_leaves
from jaxens.trees.predict_by_column import ColumnPredictor, heap_predictor
from jaxens.trees.problem import Categories, Problem, has_fixed_targets

_MAX_FEATURES = 2**20
# Below this a loop over the trees costs more than their work.
_FEW_ROWS = 32


class BaseTree(LeafLearner):
    """What trees have in common, whatever their splits.

    A fit has two stages: `problem` describes the rows and the rules to a grower, and `grow` searches for the splits and
    then fits the leaves.
    """

    max_depth: int | None = static(default=None)
    max_leaves: int | None = static(default=None)
    min_leaf_weight: Array | None = None
    max_features: FeatureCount | None = static(default=None)
    l2: Array | float = 0.0
    n_bins: int = static(default=255)
    depth_limit: Array | None = None

    @property
    def capabilities(self) -> Capabilities:
        return super().capabilities.replace(uses_kernels=expects_kernels())

    def check_weights(self, weights: Array, loss: Loss) -> None:
        min_leaf_weight = float(self._min_leaf_weight(loss))
        total_weight = float(weights.sum())
        is_too_light = total_weight < 2 * min_leaf_weight * (1 - 1e-6)
        has_enough_rows = np.count_nonzero(weights) >= max(2, 2 * min_leaf_weight)
        if is_too_light and has_enough_rows:
            warn(
                f"no tree can split: the weights add up to {total_weight:.3g}, and each leaf needs "
                f"min_leaf_weight={min_leaf_weight:g}. Weights count as rows, so scale them to a mean of 1, or lower "
                "min_leaf_weight."
            )

    def _min_leaf_weight(self, loss: Loss) -> Array | float:
        return loss.min_leaf_weight if self.min_leaf_weight is None else self.min_leaf_weight

    def search_splits(self, problem: Problem) -> tuple[Any, Array]:
        """The node table, and each row's leaf."""
        return grow(problem)

    def grow(self, problem: Problem, data: Data) -> tuple[FittedTree, Array]:
        """The tree, and each row's leaf. A row of weight 0 gets its own only if `problem.routes_all_rows`."""
        nodes, leaf = self.search_splits(problem)
        n_leaves = (len(nodes.left) + 1) // 2
        leaves = fit_leaves(data, problem.loss, leaf, n_leaves, jnp.asarray(self.l2))
        return FittedTree(nodes, leaves.values, leaves.weights, leaves.curvatures), leaf

    def _with_new_leaves(self, tree: FittedTree, leaf: Array, data: Data, loss: Loss) -> FittedTree:
        return refit_leaves(tree, data, loss, leaf, jnp.asarray(self.l2), jnp.asarray(self._min_leaf_weight(loss)))

    def problem(self, key: Array, bins: Bins, data: Data, loss: Loss) -> Problem:
        """The grower's input: the binned rows, and the rules for splitting them."""
        rows = Row(data.y, data.offset)
        l2 = jnp.asarray(self.l2, float)
        if data.curvature is not None:
            # `l2` counts rows, but the grower adds it to sums of hessians.
            l2 *= weighted_mean_or_zero(data.curvature, data.weights)
        # In a boosting round, `loss` is only the squared error of the pseudo-residuals.
        model_loss = loss if data.line_search is None else data.line_search.loss.whole
        problem = Problem(
            bins=bins,
            rows=rows,
            weights=data.weights,
            curvature=data.curvature,
            loss=loss,
            seed=jax.random.bits(key, (), jnp.uint32),
            min_leaf_weight=jnp.asarray(self._min_leaf_weight(model_loss), float),
            l2=l2,
            prior=jnp.zeros(loss.n_scores),
            max_depth=self.max_depth,
            max_leaves=self.max_leaves,
            depth_limit=self.depth_limit,
            n_drawn=settings.features_drawn(self.max_features, bins.n_features),
        )
        if data.curvature is not None or not has_fixed_targets(loss, rows):
            return problem
        if loss.traits.one_hot_statistic:
            return problem.replace(prior=class_frequencies(data, loss.n_scores))
        return problem.replace(prior=weighted_mean_or_zero(problem.fixed_targets(), data.weights))


class Tree(BaseTree):
    """A tree of axis-aligned splits. `tree` documents the fields."""

    random_thresholds: bool = static(default=False)
    search_fraction: float | None = static(default=None)
    sketch_size: int | None = static(default=None)
    categorical: tuple[Column, ...] | None = static(default=None)
    level_smoothing: Array | float = 10.0
    monotone: tuple[Any, ...] | None = static(default=None)
    interactions: tuple[tuple[Column, ...], ...] | None = static(default=None)

    @property
    def capabilities(self) -> Capabilities:
        return super().capabilities.replace(shards_rows=True)

    def prepare(self, data: Data) -> Bins:
        check_feature_matrix(data.X)
        bins = bin_features(data.X, data.weights, self.n_bins, data.kinds)
        return bins.replace(may_be_missing=False) if data.is_complete else bins

    def _select_columns(self, prepared: Bins, columns: Array, narrowed: Data) -> Bins:
        return prepared.select(columns)

    def problem(self, key: Array, bins: Bins, data: Data, loss: Loss) -> Problem:
        problem = super().problem(key, bins, data, loss)
        kinds = data.column_kinds
        if kinds.n_categorical:
            is_categorical = kinds.selected_levels > 0
            categories = Categories(
                is_categorical=is_categorical,
                features=jnp.flatnonzero(is_categorical, size=kinds.n_categorical),
                smoothing=jnp.asarray(self.level_smoothing),
                n_levels=int(kinds.usable_levels.max()),
            )
            if categories.n_levels >= FREE_LEVELS:
                penalty = level_penalty(data, categories.smoothing)
                categories = categories.replace(penalty=penalty)
            problem = problem.replace(categories=categories)
        if self.interactions is not None:
            problem = problem.replace(interaction_sets=interaction_sets(self.interactions, kinds))
        if self.monotone is not None:
            # Targets that are not fixed are gradients, which point away from where the score should go.
            target_sign = 1 if problem.has_fixed_targets else -link_sign(loss)
            signs = self._leaf_signs(data, loss) * target_sign
            problem = problem.replace(monotone=signs, max_depth=self._max_monotone_depth)
        return problem.replace(random_thresholds=self.random_thresholds)

    @property
    def _max_monotone_depth(self) -> int:
        return min(self.max_depth or MAX_MONOTONE_DEPTH, MAX_MONOTONE_DEPTH)

    def _leaf_signs(self, data: Data, loss: Loss) -> Array:
        """Which way the leaf values must go along each column. In a boosting round they are steps of the score."""
        assert self.monotone is not None
        if data.line_search is None:
            return monotone_signs(self.monotone, data.column_kinds, loss)
        model_loss = data.line_search.loss.whole
        return monotone_signs(self.monotone, data.column_kinds, model_loss) * link_sign(model_loss)

    def grow(self, problem: Problem, data: Data) -> tuple[FittedTree, Array]:
        fitted, leaf = super().grow(problem, data)
        return self._constrained(fitted, data, problem.loss), leaf

    def _constrained(self, fitted: FittedTree, data: Data, loss: Loss) -> FittedTree:
        if self.monotone is None:
            return fitted
        return enforce_monotone(fitted, self._leaf_signs(data, loss), self._max_monotone_depth)

    def search_splits(self, problem: Problem) -> tuple[Any, Array]:
        sketched = problem if self.sketch_size is None else sketch_targets(problem, self.sketch_size)
        if self.search_fraction is None:
            return grow(sketched)
        if expects_kernels() or divides_rows():
            # The kernels skip rows of weight 0, and gathering would move rows between devices.
            reweighted = sample_rows(sketched, self.search_fraction, drop_rows=False)
            return grow(reweighted.replace(routes_all_rows=True))
        sampled = sample_rows(sketched, self.search_fraction, drop_rows=True)
        nodes: Any
        nodes, _ = grow(sampled.replace(routes_all_rows=False))
        return nodes, find_binned_leaves(nodes, problem.bins)

    def check_fit(self, params: FittedTree, data: Data, loss: Loss) -> None:
        check_leaf_values(params.leaf_values, loss)

    def fit(self, key: Array, prepared: Bins, data: Data, loss: Loss) -> FittedTree:
        data, loss = data.uncoupled(loss)
        fitted, _ = self.grow(self.problem(key, prepared, data, loss), data)
        return fitted

    def fit_predict(self, key: Array, prepared: Bins, data: Data, loss: Loss) -> tuple[FittedTree, Array]:
        data, loss = data.uncoupled(loss)
        problem = self.problem(key, prepared, data, loss).replace(routes_all_rows=True)
        fitted, leaf = self.grow(problem, data)
        return fitted, take(fitted.leaf_values, leaf)

    def _refit(self, key: Array, params: FittedTree, data: Data, loss: Loss) -> FittedTree:
        data, loss = data.uncoupled(loss)
        fitted = self._with_new_leaves(params, find_leaves(params.nodes, data.X), data, loss)
        return self._constrained(fitted, data, loss)

    def _leaf_indices(self, params: FittedTree, X: Array) -> Array:
        return find_leaves(params.nodes, X)[None]

    def predict(self, params: FittedTree, X: Array) -> Array:
        return take(params.leaf_values, find_leaves(params.nodes, X))

    def _predict_stack(self, stacked_params: FittedTree, X: Array) -> Array:
        if len(X) < _FEW_ROWS:
            return jax.vmap(self.predict, (0, None))(stacked_params, X)
        check_width(X, stacked_params.nodes.n_features)
        has_categories = stacked_params.nodes.levels is not None
        column_predictor = None if has_categories else self.column_predictor(stacked_params, X)
        if column_predictor is None:
            return super()._predict_stack(stacked_params, X)
        # Many trees in one kernel are enough work for XLA to share among the cores.
        return lax.map(column_predictor.predict, column_predictor.trees, batch_size=max(1, CPU_BLOCK_VALUES // len(X)))

    def _add_predictions(self, stacked_params: FittedTree, factors: Array, start: Array, X: Array) -> Array:
        if layout_of("rows") is not None or not tuned_for_cpu():
            return super()._add_predictions(stacked_params, factors, start, X)
        check_width(X, stacked_params.nodes.n_features)
        return run_differentiable_kernel(
            _add_in_kernel, Learner._add_predictions, self, stacked_params, factors, start, X, row_by_row=True
        )

    def column_predictor(self, trees: FittedTree, X: Array) -> ColumnPredictor | None:
        """A way to predict by comparing whole columns, if the layout of these trees allows one."""
        return heap_predictor(trees, X)


def _add_in_kernel(_: Tree, trees: FittedTree, factors: Array, start: Array, X: Array) -> Array:
    """`Learner._add_predictions`, by the CPU kernel."""
    values = trees.leaf_values.reshape(*trees.leaf_weights.shape, -1)
    sums = calls.add_leaves(trees.nodes, values, factors.ravel(), start.reshape(factors.shape[1], -1), X)
    return sums.reshape(X.shape[0], *start.shape)


def check_feature_matrix(X: Array) -> None:
    if X.ndim != 2:
        raise ValueError(f"a tree needs X of shape (rows, columns), got {X.shape}")
    if X.shape[1] > _MAX_FEATURES:
        raise ValueError(f"a tree takes at most {_MAX_FEATURES:,} columns, got {X.shape}")
    n_shards = sharded.n_shards() if sharded.is_divided(X) else 1
    if X.shape[0] > min(n_shards * fixed_point.MAX_ROWS, fixed_point.MAX_ROWS_ON_A_MESH):
        raise ValueError(
            f"a tree takes at most {fixed_point.MAX_ROWS:,} rows on each device of a mesh, and "
            f"{fixed_point.MAX_ROWS_ON_A_MESH:,} in all, but got {X.shape[0]:,} on {n_shards}"
        )


def fields_of(cls: Any, learner: Learner) -> dict[str, Any]:
    """The checked settings that `cls` has, from a learner that `tree` made."""
    return {field.name: getattr(learner, field.name) for field in dataclasses.fields(cls)}


@factory
def tree(
    *,
    max_depth: int | None = None,
    depth_limit: Number | None = None,
    max_leaves: int | None = None,
    min_leaf_weight: Number | None = None,
    max_features: FeatureCount | None = None,
    l2: Number = 0.0,
    n_bins: int = 255,
    random_thresholds: bool = False,
    search_fraction: float | None = None,
    sketch_size: int | None = None,
    categorical: Sequence[Column] | None = None,
    level_smoothing: Number = 10.0,
    monotone: Monotone | None = None,
    interactions: Interactions | None = None,
) -> Learner:
    """A decision tree that splits on the loss's gradients. With no limits it grows until its leaves are pure.

    Each node takes the split of the highest gain. With `G` the weighted sum of its rows' gradients, and `H` their
    total weight (in boosting, the weighted sum of their hessians), the gain at `l2=0` is:

        gain = |G_left| ** 2 / H_left + |G_right| ** 2 / H_right - |G| ** 2 / H

    That is the decrease in variance under squared error, and in Gini impurity under `softmax`. A leaf predicts the
    constant that minimises the loss of its rows. A categorical column of more than five levels loses the share of its
    gain that chance would explain.

    NaN is a missing value, and each split learns its side. If a node saw none, NaN goes to the heavier child.

    Args:
        max_depth: The most splits from the root to a leaf, or None for no limit.
        depth_limit: A lower limit than `max_depth`, which fixes no shape and so can be traced and mapped over.
        max_leaves: The most leaves, at least 2. The leaf with the highest gain is split first.
        min_leaf_weight: The least total row weight in a leaf. By default 1, or 10 if the loss needs more.
        max_features: The columns that compete for a split, drawn anew at each: a count, a fraction, `"sqrt"`,
            `"third"`, or `"half"`, which is at least four. If none of them can split the node, more are drawn.
        l2: Shrinks each leaf as that many more rows would: rows at the overall prediction or, in boosting, at no step.
        n_bins: The most bins for a column's values, from 2 to 65,535. Splits fall between bins.
        random_thresholds: Try one random threshold for each column in place of all, as extra trees do.
        search_fraction: Search for splits on about this fraction of the rows, preferring those with large gradients.
            The leaves are still fitted to all the rows.
        sketch_size: With more scores than this, search for splits on this many random combinations of them.
        categorical: Names or positions of numeric columns that hold categories. A data frame's text needs no mention.
        level_smoothing: To rank a column's levels, each is shrunk towards its node as by this many more rows. 0 turns
            that off, and with it the discount on the gains of many-level columns.
        monotone: Predictions never fall (1) or never rise (-1) as a column grows: `{"age": 1}`, or a sign for each.
        interactions: Sets of columns that may interact, such as `[["age", "sex"], ["age", "region"]]`. All the splits
            above a leaf use the columns of one set. A column in none is a set of its own.

    Returns:
        A learner. `model.params` has the table of `nodes`; the `leaf_values`, of shape `(leaves,)` or
        `(leaves, scores)`; the `leaf_weights`, of shape `(leaves,)`, which are 0 for unused entries; and the scalar
        `n_leaves`, the number in use.

    Example:
        >>> X, y = jnp.array([[0.0], [1.0], [2.0], [3.0]]), jnp.array([5.0, 5.0, 7.0, 9.0])
        >>> je.fit(jax.random.key(0), je.tree(max_leaves=2), X, y)(X).tolist()
        [5.0, 5.0, 8.0, 8.0]

    References:
        Breiman, Friedman, Olshen and Stone (1984). Classification and Regression Trees. Wadsworth.
    """
    return Tree(
        max_depth=optional(settings.count, "max_depth", max_depth),
        depth_limit=optional(settings.non_negative, "depth_limit", depth_limit),
        max_leaves=optional(settings.count, "max_leaves", max_leaves, least=2),
        min_leaf_weight=optional(settings.non_negative, "min_leaf_weight", min_leaf_weight),
        max_features=settings.feature_count(max_features),
        l2=settings.non_negative("l2", l2),
        n_bins=settings.count("n_bins", n_bins, least=2, most=2**16 - 1),
        random_thresholds=settings.flag("random_thresholds", random_thresholds),
        search_fraction=optional(settings.size_fraction, "search_fraction", search_fraction),
        sketch_size=optional(settings.count, "sketch_size", sketch_size),
        categorical=optional(checked_columns, "categorical", categorical),
        level_smoothing=settings.non_negative("level_smoothing", level_smoothing),
        monotone=optional(checked_monotone, "monotone", monotone),
        interactions=optional(checked_interactions, "interactions", interactions),
    )


@factory
@takes_settings_of(tree, without=["max_depth"])
def stump(**tree_settings: Any) -> Learner:
    """A tree with one split: `tree(max_depth=1)`.

    Args:
        **tree_settings: Those of `tree`.

    Returns:
        A learner whose parameters are those of `tree`.

    Example:
        >>> X, y = jnp.array([[0.0], [1.0], [2.0], [3.0]]), jnp.array([1.0, 3.0, 8.0, 10.0])
        >>> je.fit(jax.random.key(0), je.stump(), X, y)(X).tolist()
        [2.0, 2.0, 9.0, 9.0]
    """
    return tree(max_depth=1, **tree_settings)
