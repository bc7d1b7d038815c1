"""Path-dependent TreeSHAP, in which a column that is left out follows the training rows down both sides of its splits.

For one leaf, let the zero fraction `z[j]` be the fraction of the training rows that pass its tests of column `j`, and
the one fraction `o[j]` be 1 if the explained row does, or else 0. With `a[j](t) = z[j] + (o[j] - z[j]) t`, column `i`
gets the leaf's value times the integral from 0 to 1 of `(o[i] - z[i]) / a[i]` times the product of all `a[j]`. That is
a polynomial, so Gaussian quadrature is exact. Products pass down the tree and their sums pass up, so the cost follows
the nodes, not the paths.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import map_row_blocks
from jaxens.core.numerics.arrays import divide
from jaxens.core.pytree import PyTree
from jaxens.learners.tree import Tree
from jaxens.trees.ancestry import Ancestry
from jaxens.trees.nodes import FittedTree
from jaxens.trees.predict import sends_right

# Exact for 64 columns on one path. Beyond that the error is far below rounding.
_MAX_QUADRATURE_POINTS = 32
# Whether a row passes a node's tests of one column: it failed an earlier one, fails the last, or passes them all.
_FAILED_BEFORE, _FAILS, _PASSES = range(3)


def tree_shap(learner: Tree, tree: FittedTree, X: Array) -> tuple[Array, Array]:
    """The values (rows, columns, outputs) and the base value (outputs,), for leaf values of (leaves, outputs)."""
    nodes = tree.nodes
    n_nodes = len(nodes.left)
    n_outputs = tree.leaf_values.shape[1]
    max_path_columns = min(X.shape[1], learner.max_depth or n_nodes)
    t, quadrature_weights = _gauss_legendre(max_path_columns, X.dtype)
    n_points = t.size

    ancestry = Ancestry.of(tree)
    cover = ancestry.subtree_sums(tree.leaf_weights)
    parent_feature = nodes.feature[ancestry.parent].astype(jnp.int32)
    previous_test = _previous_tests(ancestry, parent_feature)
    n_used = jnp.where(nodes.left[0] > 0, nodes.left.max() + 2, 1)

    is_used_leaf = tree.leaf_weights[:, None] > 0
    leaf_values = jnp.where(is_used_leaf, tree.leaf_values, 0)
    base = jnp.sum(leaf_values * divide(tree.leaf_weights, cover[0])[:, None], 0)
    centred_values = jnp.where(is_used_leaf, leaf_values - base[None], 0)
    node_values = jnp.zeros((n_nodes, n_outputs), X.dtype).at[ancestry.node_of_leaf].add(centred_values)

    # A node's arithmetic depends on a row only through three cases, so it is done once for each.
    is_child = ancestry.depth > 0
    zero_fractions = _products_along(previous_test, jnp.where(is_child, divide(cover, cover[ancestry.parent]), 1))
    # These are (the previous test and this one, nodes, cases, points).
    z = jnp.stack([zero_fractions[previous_test], zero_fractions])[:, :, None, None]
    o = jnp.array([[0, 1, 1], [0, 0, 1]], X.dtype)[:, None, :, None]
    factors = z * (1 - t) + o * t
    log_derivatives = divide(o - z, factors) * quadrature_weights
    # The column's new factor replaces that of its previous test.
    changes = divide(factors[1], factors[0])
    # Only a column's last test above a leaf counts, so each test takes back what the previous one gave.
    differences = jnp.where(is_child[:, None, None], log_derivatives[1] - log_derivatives[0], 0)

    def explain_block(X: Array) -> Array:
        by_column = X.T

        def pass_down(node: Array, state: PyTree) -> PyTree:
            """`products` is (nodes, points, rows): the product of `a[j]` over the path's columns."""
            cases, products = state
            parent = ancestry.parent[node]
            passes = sends_right(nodes, parent, by_column[parent_feature[node]]) == (node != nodes.left[parent])
            case = jnp.where(passes, _PASSES, _FAILS).astype(cases.dtype)
            # Here and below, a table is read again only after its write. Otherwise XLA copies it for every node.
            cases = cases.at[node].set(jnp.where(cases[previous_test[node]] == _PASSES, case, _FAILED_BEFORE))
            return cases, products.at[node].set(products[parent] * _by_row(changes[node], cases[node]))

        at_root = jnp.full((n_nodes, len(X)), _PASSES, jnp.int32), jnp.ones((n_nodes, n_points, len(X)))
        cases, products = lax.fori_loop(1, n_used, pass_down, at_root)

        def pass_up(step: Array, state: PyTree) -> PyTree:
            subtree_sums, values = state
            node = n_used - step
            left = jnp.maximum(nodes.left[node], 0)
            children_sum = subtree_sums[left] + subtree_sums[left + 1]
            leaf_term = node_values[node][:, None, None] * products[node][None]
            subtree_sums = subtree_sums.at[node].set(jnp.where(left > 0, children_sum, leaf_term))
            terms = subtree_sums[node] * _by_row(differences[node], cases[node])[None]
            # With `terms.sum(1)`, XLA copies the table for every node of a tree with several outputs.
            integral = sum(terms[:, point] for point in range(n_points))
            return subtree_sums, values.at[parent_feature[node]].add(integral)

        subtree_sums = jnp.zeros((n_nodes, n_outputs, n_points, len(X)))
        values = jnp.zeros((X.shape[1], n_outputs, len(X)))
        _, values = lax.fori_loop(1, n_used, pass_up, (subtree_sums, values))
        return values.transpose(2, 0, 1)

    if len(X) == 0:
        return jnp.zeros((*X.shape, n_outputs)), base
    # A node has a cost of its own, so blocks of 4 times the usual memory pay.
    return map_row_blocks(explain_block, X, n_nodes * n_points * (1 + n_outputs) // 4 + 1), base


def _by_row(by_case: Array, cases: Array) -> Array:
    """(points, rows), from (cases, points) and each row's case."""
    failed_before, fails, passes = by_case[..., None]
    return jnp.where(cases[None] == _PASSES, passes, jnp.where(cases[None] == _FAILS, fails, failed_before))


def _products_along(previous: Array, factors: Array) -> Array:
    """The product of each node's factor and those of its chain of `previous` nodes, which ends at the root."""

    def jump(state: tuple[Array, Array]) -> tuple[Array, Array]:
        products, earlier = state
        return products * products[earlier], earlier[earlier]

    products, _ = lax.while_loop(lambda state: state[1].any(), jump, (factors, previous))
    return products


def _gauss_legendre(max_path_columns: int, dtype: Any) -> tuple[Array, Array]:
    """Points from 0 to 1 and their weights, both (1, 1, 1, points), that integrate a path's polynomial exactly."""
    n_points = min(math.ceil(max_path_columns / 2), _MAX_QUADRATURE_POINTS)
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return jnp.asarray((points + 1) / 2, dtype)[None, None, None], jnp.asarray(weights / 2, dtype)[None, None, None]


def _previous_tests(ancestry: Ancestry, parent_feature: Array) -> Array:
    """For each node, its nearest ancestor with the same `parent_feature`, or else the root."""

    def is_searching(ancestor: Array) -> Array:
        return (ancestor > 0) & (parent_feature[ancestor] != parent_feature)

    def climb(ancestor: Array) -> Array:
        return jnp.where(is_searching(ancestor), ancestry.parent[ancestor], ancestor)

    return lax.while_loop(lambda ancestor: is_searching(ancestor).any(), climb, ancestry.parent)
