"""Trees that keep their leaves' targets, from which a forest gives any quantile (Meinshausen 2006)."""

from functools import partial
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.blocks import map_in_blocks, map_row_blocks
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.interfaces import LeafQuantiles
from jaxens.core.loss import ClassificationLoss, Loss
from jaxens.core.numerics.arrays import divide, pad_rows, take, take_cells
from jaxens.core.numerics.bisection import first_true, least_float
from jaxens.core.numerics.sums import weighted_mean
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import brief, count_bytes
from jaxens.core.refitting import check_capacity
from jaxens.core.row_records import RowRecords, first_entries
from jaxens.learners.tree import Tree
from jaxens.transforms.transform import FittedTransform, Transform
from jaxens.trees.binning import Bins
from jaxens.trees.nodes import FittedTree
from jaxens.trees.predict import find_leaves


class FittedLeafTargets(RowRecords):
    """A tree, and its training rows in order of leaf and then of target.

    Attributes:
        cumulative_shares: (rows + 1,), the running total of each row's share of its leaf, in units of 2 ** -30. It
            wraps around, which leaves differences within a leaf exact.
    """

    tree: FittedTree
    leaves: Array
    targets: Array
    cumulative_shares: Array

    def cut_to(self, n_rows: int) -> Self:
        # Rows of weight 0 come last, and are all alike.
        axis = self.leaves.ndim - 1
        return self.replace(
            leaves=first_entries(self.leaves, n_rows, axis),
            targets=first_entries(self.targets, n_rows, axis),
            cumulative_shares=first_entries(self.cumulative_shares, n_rows + 1, axis),
        )


class LeafTargets(Transform, LeafQuantiles):
    learner: Tree

    capabilities = Capabilities(allows_shifts=True, ignores_padding=True)

    def fit(self, key: Array, prepared: Bins, data: Data, loss: Loss) -> FittedLeafTargets:
        if isinstance(loss, ClassificationLoss) or loss.traits.couples_rows or getattr(data.y, "ndim", None) != 1:
            raise ValueError(f"a quantile forest needs one number a row as y, and a regression loss, not {brief(loss)}")
        tree, leaf = self.learner.grow(self.learner.problem(key, prepared, data, loss), data)
        return _with_targets(tree, leaf, data.y, data.weights)

    def _refit(self, key: Array, params: FittedLeafTargets, data: Data, loss: Loss) -> FittedLeafTargets:
        capacity = len(params.leaves)
        check_capacity("a quantile forest", len(data.X), capacity)
        tree = self.learner._refit(key, params.tree, data, loss)
        rows = find_leaves(tree.nodes, data.X), data.y, data.weights
        return _with_targets(tree, *(pad_rows(each, capacity) for each in rows))

    def _unpack(self, params: FittedLeafTargets) -> FittedTransform:
        return FittedTransform(params=params.tree)

    @bounded_jit
    def quantiles(self, members: FittedLeafTargets, weights: Array, X: Array, levels: Array) -> Array:
        """(rows, levels): the least targets at which the leaves' mean distribution function reaches each level."""
        return map_row_blocks(partial(_quantiles, members, weights, levels), X, 8 * len(weights) * len(levels))


def _with_targets(tree: FittedTree, leaf: Array, y: Array, weights: Array) -> FittedLeafTargets:
    shares = jnp.ceil(divide(weights, take(tree.leaf_weights, leaf)) * 2**30).astype(jnp.uint32)
    leaf = jnp.where(weights > 0, leaf, jnp.iinfo(jnp.int32).max)
    targets = jnp.where(weights > 0, lax.stop_gradient(y).astype(float), 0)
    leaves, targets, shares = lax.sort((leaf, targets, shares), num_keys=2)
    return FittedLeafTargets(tree, leaves, targets, jnp.cumsum(jnp.pad(shares, (1, 0)), dtype=jnp.uint32))


def _quantiles(members: FittedLeafTargets, weights: Array, levels: Array, X: Array) -> Array:
    """Arrays here are (members, rows, levels)."""
    leaf = map_in_blocks(lambda nodes: find_leaves(nodes, X), members.tree.nodes, 8 * count_bytes(X))[..., None]
    member, n_kept = jnp.arange(len(weights))[:, None, None], members.leaves.shape[1]

    def entries(table: Array, position: Array) -> Array:
        return take_cells(table, member, jnp.clip(position, 0, table.shape[1] - 1))

    def first_above(table: Array, values: Array, start: Array, stop: Array) -> Array:
        return first_true(lambda position: entries(table, position) > values, start, stop)

    everything = jnp.zeros_like(leaf), jnp.full_like(leaf, n_kept)
    start, stop = (first_above(members.leaves, last, *everything) for last in (leaf - 1, leaf))
    before = entries(members.cumulative_shares, start)
    leaf_total = (entries(members.cumulative_shares, stop) - before).astype(float)
    start, stop = (jnp.broadcast_to(end, (*leaf.shape[:2], len(levels))) for end in (start, stop))
    # After a refit, a row may fall in a leaf that has no targets. Such trees do not count.
    filled = 1 - weighted_mean((leaf_total == 0).astype(float), weights)

    def is_reached(values: Array) -> Array:
        covered = entries(members.cumulative_shares, first_above(members.targets, values[None], start, stop)) - before
        return weighted_mean(divide(covered.astype(float), leaf_total), weights) >= levels[None] * filled * (1 - 1e-6)

    lowest = jnp.where(stop > start, entries(members.targets, start), jnp.inf).min(0)
    highest = jnp.where(stop > start, entries(members.targets, stop - 1), -jnp.inf).max(0)
    return jnp.where(lowest <= highest, least_float(is_reached, lowest, highest), jnp.nan)
