"""The values of leaves, for any learner that divides rows among them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, vmap

from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss, best_constants
from jaxens.core.numerics.arrays import divide, per_row
from jaxens.core.numerics.segments import Row, sum_over_segments
from jaxens.core.numerics.sums import segment_totals, weighted
from jaxens.trees.ancestry import Ancestry
from jaxens.trees.leaf_sums import LeafRows
from jaxens.trees.nodes import FittedTree

_EMPTY_LEAF_SHARE = 1e-12
_LEAST_LEAF_WEIGHT = 1e-30


class LeafLearner(Learner):
    """A learner whose predictions come from `fit_leaves`."""

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(
            honours_offset=True, honours_curvature=True, refits_leaves=True, allows_shifts=True, ignores_padding=True
        )


class Leaves(NamedTuple):
    """What a fit keeps of each leaf.

    Attributes:
        values: The predictions, (leaves,) or (leaves, scores).
        weights: The sum of the rows' weights, (leaves,).
        curvatures: The sum of weight times `data.curvature`, (leaves,), or None if there is no curvature.
    """

    values: Array
    weights: Array
    curvatures: Array | None


def check_leaf_values(values: Array, loss: Loss) -> None:
    if np.isnan(np.asarray(values)).any():
        raise FloatingPointError(f"the loss {loss} is NaN or infinite on some rows, so it has no minimiser there")


def fit_leaves(data: Data, loss: Loss, leaf: Array, n_leaves: int, l2: Array) -> Leaves:
    """Fit a constant to the rows of each leaf. `leaf` is each row's leaf, (rows,).

    In a boosting round the prediction is a step, which `l2` shrinks towards 0. Otherwise it minimises the loss of the
    leaf's rows, and `l2` pools it with that much weight of the whole tree's prediction.
    """
    search = data.line_search
    if search is not None and search.gradient.ndim == 1 and data.curvature is not None:
        # The usual boosting round, in which one pass over the rows gives every sum. The search's curvature is the
        # hessian, and the data's is what the splits were weighted by: the same, or 1 under `order=1`.
        totals = LeafRows(leaf, data.weights, n_leaves).totals(search.gradient, search.curvature, data.curvature)
        weights, sum_gradients, sum_hessians, sum_curvatures = totals
        steps = search.steps_from_totals(data.weights, leaf, l2, weights, sum_gradients, sum_hessians)
        return Leaves(steps, weights, sum_curvatures)

    needs_only_class_counts = loss.traits.one_hot_statistic and data.offset is None and data.curvature is None
    if needs_only_class_counts and n_leaves * loss.n_scores < 2**31:
        return _class_frequency_leaves(data, loss.n_scores, leaf, n_leaves, l2)

    weights, curvatures = _sum_weights_and_curvatures(data, leaf, n_leaves)
    if search is not None:
        return Leaves(search.leaf_steps(data.weights, leaf, n_leaves, l2), weights, curvatures)
    segment_sum = sum_over_segments(Row(data.y, data.offset), data.weights_with_curvature(), leaf, n_leaves)
    values = best_constants(loss, segment_sum, data.y, data.offset is not None, as_scores=False)
    return Leaves(_shrink_to_overall_prediction(loss, values, weights, l2), weights, curvatures)


def refit_leaves(tree: FittedTree, data: Data, loss: Loss, leaf: Array, l2: Array, min_weight: Array) -> FittedTree:
    """`tree` with its leaves fitted to these rows. Nothing of the former leaves is kept but which of them exist.

    One that no row reaches takes no step in a boosting round. Otherwise it gets the mean prediction under its nearest
    ancestor that has rows. Under a loss that needs many rows, one below `min_weight` is shrunk as by one more.
    """
    values, weights, curvatures = fit_leaves(data, loss, leaf, len(tree.leaf_weights), l2)
    is_empty = (weights == 0) & (tree.leaf_weights > 0)
    if data.line_search is None:
        if loss.min_leaf_weight > 1:
            # A single row would give a spread of 0.
            is_thin = weights < jnp.minimum(min_weight, loss.min_leaf_weight) * (1 - 1e-6)
            values = _shrink_to_overall_prediction(loss, values, weights, is_thin.astype(float))
        ancestry = Ancestry.of(tree)
        columns = jnp.column_stack([jnp.ones_like(weights), values.reshape(len(values), -1)])
        sums = ancestry.subtree_sums(weighted(columns, weights))
        sums = sums[ancestry.nearest_marked(sums[:, 0] > 0)]
        values = jnp.where(per_row(is_empty, values), divide(sums[:, 1:], sums[:, :1]).reshape(values.shape), values)

    def with_empty_leaves(sums: Array) -> Array:
        # Weight 0 would mark a leaf as unused, and constraints and explanations would pass it by.
        least = jnp.maximum(_EMPTY_LEAF_SHARE * lax.stop_gradient(sums.sum()), _LEAST_LEAF_WEIGHT)
        return jnp.where(is_empty, least, sums)

    hessians = None if tree.leaf_hessians is None else with_empty_leaves(weights if curvatures is None else curvatures)
    return FittedTree(tree.nodes, values, with_empty_leaves(weights), hessians)


def _sum_weights_and_curvatures(data: Data, leaf: Array, n_leaves: int) -> tuple[Array, Array | None]:
    terms = [jnp.ones_like(data.weights)]
    if data.curvature is not None:
        terms.append(data.curvature)
    sums = segment_totals(weighted(jnp.stack(terms, 1), data.weights), leaf, n_leaves)
    weights = sums[:, 0]
    curvatures = None if data.curvature is None else sums[:, 1]
    return weights, curvatures


def _shrink_to_overall_prediction(loss: Loss, values: Array, weights: Array, l2: Array) -> Array:
    """Pool each leaf with the whole tree's prediction, at a weight of `l2`. An empty leaf gets that prediction."""
    overall = loss.pool(values, jnp.where(weights.max() > 0, weights, 1))
    overall = jnp.broadcast_to(overall, values.shape)
    prior_weights = jnp.where(weights > 0, l2, 1)
    shrunk = vmap(loss.pool, 1)(jnp.stack([values, overall]), jnp.stack([weights, prior_weights]))
    # Pooling with nothing would still round, and a pure leaf should predict its target exactly.
    is_unshrunk = (l2 == 0) & (weights > 0)
    return jnp.where(per_row(is_unshrunk, values), values, shrunk)


def class_frequencies(data: Data, n_classes: int) -> Array:
    """Each class's fraction of the total weight, (classes,)."""
    weights, labels = _weights_and_labels(data, n_classes)
    counts = segment_totals(weights, labels, n_classes)[:, 0]
    return divide(counts, counts.sum())


def _weights_and_labels(data: Data, n_classes: int) -> tuple[Array, Array]:
    weights = weighted(jnp.ones((len(data.y), 1)), data.weights)
    labels = jnp.clip(data.y.astype(jnp.int32), 0, n_classes - 1)
    return weights, labels


def _class_frequency_leaves(data: Data, n_classes: int, leaf: Array, n_leaves: int, l2: Array) -> Leaves:
    """`fit_leaves` under softmax, with one add for each row in place of one for each class."""
    weights, labels = _weights_and_labels(data, n_classes)
    counts = segment_totals(weights, leaf * n_classes + labels, n_leaves * n_classes).reshape(n_leaves, n_classes)
    leaf_weights = counts.sum(1, keepdims=True)
    prior_weights = jnp.where(leaf_weights > 0, l2, 1)
    frequencies = (counts + prior_weights * class_frequencies(data, n_classes)[None]) / (leaf_weights + prior_weights)
    # Division may be done as a product, and a pure leaf should predict exactly 1.
    is_pure = (counts == leaf_weights) & (prior_weights == 0)
    return Leaves(jnp.where(is_pure, 1, frequencies), leaf_weights[:, 0], curvatures=None)
