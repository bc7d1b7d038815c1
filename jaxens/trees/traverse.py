"""From raw features to leaves."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.arrays import take, take_cells, to_ordinal
from jaxens.core.blocks import tuned_for_cpu
from jaxens.trees.table import FittedTree, Nodes, ObliqueNodes

_MAX_SELECT_DEPTH = 6


def find_leaves(nodes: Nodes, X: Array) -> Array:
    """Each row's leaf number, by walking down from the root."""
    nodes, X = lax.stop_gradient((nodes, X))
    row = jnp.arange(len(X), dtype=jnp.int32)

    def goes_right(node: Array) -> Array:
        value = take_cells(X, row, take(nodes.feature, node))
        return (value > take(nodes.threshold, node)) | (jnp.isnan(value) & take(nodes.missing_right, node))

    return _descend(nodes, goes_right, len(X))


def find_oblique_leaves(nodes: ObliqueNodes, features: Array) -> Array:
    nodes, features = lax.stop_gradient((nodes, features))
    row = jnp.arange(len(features), dtype=jnp.int32)[:, None]

    def goes_right(node: Array) -> Array:
        terms = take(nodes.slopes, node) * take_cells(features, row, take(nodes.columns, node))
        return terms.sum(1) > take(nodes.threshold, node)

    return _descend(nodes, goes_right, len(features))


def _descend(nodes: Nodes | ObliqueNodes, goes_right: Callable[[Array], Array], n_rows: int) -> Array:
    def step_down(node: Array) -> Array:
        left = take(nodes.left, node)
        return jnp.where(left > 0, left + goes_right(node), node)

    node = jnp.zeros(n_rows, jnp.int32)
    if nodes.heap_depth is None:
        node = lax.while_loop(lambda node: jnp.any(take(nodes.left, node) > 0), step_down, node)
    else:
        node = lax.fori_loop(0, nodes.heap_depth, lambda _, node: step_down(node), node)
    return -take(nodes.left, node)


def suits_selection(trees: FittedTree) -> bool:
    depth, has_one_score = trees.nodes.heap_depth, trees.leaf_values.ndim == trees.leaf_weights.ndim
    return tuned_for_cpu() and has_one_score and depth is not None and depth <= _MAX_SELECT_DEPTH


def select_values(trees: FittedTree, X: Array) -> Array:
    """The predictions of a stack of shallow heaps. On CPU, testing every node with SIMD is 5 times faster than walking.

    Values are compared as integers, from a copy with NaN lowest or one with NaN highest: one comparison a node.
    """
    columns = lax.stop_gradient(X).T
    ordinals = _ordinals(columns)
    limits = jnp.iinfo(ordinals.dtype)
    copies = jnp.concatenate([jnp.where(jnp.isnan(columns), end, ordinals) for end in (limits.min, limits.max)])
    sources = trees.nodes.feature.astype(jnp.int32) + X.shape[1] * trees.nodes.missing_right
    copies, sources, thresholds = lax.optimization_barrier((copies, sources, _ordinals(trees.nodes.threshold)))

    def of_tree(tree: tuple[Array, Array, Array]) -> Array:
        source, threshold, leaf_values = tree
        n_inner = len(leaf_values) - 1

        def below(node: int) -> Array:
            if node >= n_inner:
                return leaf_values[node - n_inner]
            column = lax.dynamic_index_in_dim(copies, source[node], keepdims=False, allow_negative_indices=False)
            return jnp.where(column > threshold[node], below(2 * node + 2), below(2 * node + 1))

        return below(0)

    return lax.map(of_tree, (sources, thresholds, trees.leaf_values))


def _ordinals(values: Array) -> Array:
    return to_ordinal(lax.stop_gradient(jnp.where(values == 0, 0, values)))
