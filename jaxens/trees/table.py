"""The flat node table that serves every tree."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core.arrays import next_power_of_two
from jaxens.core.pytree import Struct, static
from jaxens.core.trimming import Trimmable
from jaxens.trees.binning import Bins


class Nodes(Struct):
    """A tree's structure, with the root at 0. All zeros is a tree of one leaf.

    Attributes:
        feature: The column that a node tests.
        threshold: Values above it go right. In the units of `X`.
        missing_right: Whether NaN goes right.
        left: If positive, the left child, which the right child follows. Otherwise the node is leaf number `-left`.
        heap_depth: If not None, node `i` has children `2i + 1` and `2i + 2` down to this depth, where the leaves are
            numbered in order. An earlier leaf has the number of its leftmost descendant, and sends every row there.
    """

    feature: Array
    threshold: Array
    missing_right: Array
    left: Array
    heap_depth: int | None = static(default=None)

    @classmethod
    def from_cuts(
        cls, bins: Bins, feature: Array, cut: Array, missing_right: Array, left: Array, heap_depth: int | None = None
    ) -> Self:
        splits = left > 0
        return cls(
            jnp.where(splits, feature, 0).astype(np.min_scalar_type(bins.n_features - 1)),
            jnp.where(splits, bins.upper[feature, cut], jnp.inf),
            splits & missing_right.astype(bool),
            left.astype(jnp.int32),
            heap_depth,
        )


class ObliqueNodes(Struct):
    """As `Nodes`, but a row goes right if `sum(slopes * features[columns])` is above the threshold."""

    columns: Array
    slopes: Array
    threshold: Array
    left: Array
    heap_depth: ClassVar[None] = None


class FittedTree(Trimmable):
    """`Nodes` or `ObliqueNodes`, with each leaf's prediction and training weight. Unused leaves have weight 0."""

    nodes: Any
    leaf_values: Array
    leaf_weights: Array

    @property
    def n_leaves(self) -> Array:
        return (self.leaf_weights > 0).sum(-1)

    def generalized(self) -> Self:
        return self if self.nodes.heap_depth is None else self.replace(nodes=self.nodes.replace(heap_depth=None))

    def trimmed(self) -> Self:
        if self.nodes.heap_depth is not None:
            return self
        n_leaves = next_power_of_two(max((int(self.nodes.left.max()) + 3) // 2, 1 - int(self.nodes.left.min())))
        stack = (slice(None),) * (self.leaf_weights.ndim - 1)
        nodes, leaves = (*stack, slice(2 * n_leaves - 1)), (*stack, slice(n_leaves))
        return self.replace(
            nodes=jax.tree.map(lambda field: field[nodes].copy(), self.nodes),
            leaf_values=self.leaf_values[leaves].copy(),
            leaf_weights=self.leaf_weights[leaves].copy(),
        )
