"""From raw features to leaves."""

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.arrays import take
from jaxens.core.blocks import tuned_for_cpu
from jaxens.trees.table import Nodes

_MAX_SELECT_DEPTH = 6


def find_leaves(nodes: Nodes, X: Array) -> Array:
    """Each row's leaf number, by walking down from the root."""
    nodes, X = lax.stop_gradient((nodes, X))
    row = jnp.arange(len(X), dtype=jnp.int32)

    def step_down(node: Array) -> Array:
        value = X.at[row, take(nodes.feature, node)].get(mode="promise_in_bounds", wrap_negative_indices=False)
        right = _goes_right(value, take(nodes.threshold, node), take(nodes.missing_right, node))
        left = take(nodes.left, node)
        return jnp.where(left > 0, left + right, node)

    node = jnp.zeros_like(row)
    if nodes.heap_depth is None:
        node = lax.while_loop(lambda node: jnp.any(take(nodes.left, node) > 0), step_down, node)
    else:
        node = lax.fori_loop(0, nodes.heap_depth, lambda _, node: step_down(node), node)
    return -take(nodes.left, node)


def prefers_selection(nodes: Nodes) -> bool:
    return tuned_for_cpu() and nodes.heap_depth is not None and nodes.heap_depth <= _MAX_SELECT_DEPTH


def select_leaves(nodes: Nodes, columns: Array) -> Array:
    """`find_leaves` for a shallow heap and a transposed `X`. Testing every node with SIMD beats gathering on CPU."""
    assert nodes.heap_depth is not None
    nodes, columns = lax.stop_gradient((nodes, columns))
    inner = slice(2**nodes.heap_depth - 1)
    values = take(columns, nodes.feature[inner])
    right = _goes_right(values, nodes.threshold[inner, None], nodes.missing_right[inner, None])
    leaves = jnp.arange(2**nodes.heap_depth, dtype=jnp.uint8)[:, None]
    for level in reversed(range(nodes.heap_depth)):
        pairs = leaves.reshape(2**level, 2, -1)
        leaves = jnp.where(right[2**level - 1 : 2 ** (level + 1) - 1], pairs[:, 1], pairs[:, 0])
    return leaves[0]


def _goes_right(value: Array, threshold: Array, missing_right: Array) -> Array:
    return (value > threshold) | (jnp.isnan(value) & missing_right)
