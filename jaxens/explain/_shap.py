"""Path-dependent TreeSHAP, in which a column that is left out follows the training rows down both sides of its splits.

For one leaf, let the zero fraction `z[j]` be the fraction of the training rows that pass its tests of column `j`, and
the one fraction `o[j]` be 1 if the explained row does, or else 0. With `a[j](t) = z[j] + (o[j] - z[j]) t`, column `i`
gets the leaf's value times the integral from 0 to 1 of `(o[i] - z[i]) / a[i]` times the product of all `a[j]`. That is
a polynomial, so Gaussian quadrature is exact. Products pass down the tree and their sums pass up, so the cost follows
the nodes, not the paths.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.api.model import Model, postprocess, predictor, query_for
from jaxens.api.precision import in_model_precision
from jaxens.core.blocks import map_row_blocks
from jaxens.core.checks import ArrayLike
from jaxens.core.numerics.arrays import divide
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Struct, static
from jaxens.data.padding import first_rows, with_less_padding
from jaxens.explain._trees import Attribution, TreeSum
from jaxens.learners.tree import Tree
from jaxens.trees.ancestry import Ancestry
from jaxens.trees.nodes import FittedTree
from jaxens.trees.predict import sends_right

# Exact for 64 columns on one path. Beyond that the error is far below rounding.
_MAX_QUADRATURE_POINTS = 32


class Shap(Struct):
    """SHAP values, which divide each row's output among the columns.

    `base_value + values.sum(1)` is each row's score for a booster, and its prediction for a tree or a forest.

    Attributes:
        values: `(n, columns)`, or `(n, columns, scores)`.
        base_value: The mean output over the training rows: a scalar, or `(scores,)`.
        features: `(n, columns)`, the rows that were explained, with codes for categories.
        names: The columns' names, or their positions.
        categorical: The positions of the columns that hold categories.
    """

    values: Any
    base_value: Any
    features: Any
    names: tuple[Any, ...] = static()
    categorical: tuple[int, ...] = static()


@in_model_precision
def shap_values(model: Model, X: ArrayLike) -> Shap:
    """The exact SHAP values of a tree, a forest or a booster: what each column adds to each row's output.

    For a row, let `v(S)` be the expected output if only the columns in the set `S` are known: a split on any other
    column is followed both ways, in proportion to the training rows that took each. With `p` columns:

        values[j] = sum over S without j of |S|! * (p - |S| - 1)! / p! * (v(S + {j}) - v(S))

    The output is a booster's score, without any offset, or the prediction of a tree or a forest. A forest with
    `combine="scores"` is explained on that scale. It works under `jit`.

    Args:
        model: A fitted axis-aligned tree, or a forest or booster of them.
        X: The rows to explain, of shape `(n, columns)`. The time is proportional to the rows times the nodes.

    Returns:
        A `Shap`, with `values` of shape `(n, columns)` and a scalar `base_value`. Under a loss with several scores,
        each has a last axis for them.

    Example:
        >>> X = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
        >>> shap = je.explain.shap_values(je.fit(jax.random.key(0), je.tree(), X, 4 * X[:, 0] + 2 * X[:, 1]), X[3:])
        >>> shap.base_value.tolist(), shap.values.round(5).tolist()
        (3.0, [[2.0, 1.0]])

    References:
        Lundberg, Erion, Chen and others (2020). From local explanations to global understanding with explainable AI for
        trees. Nature Machine Intelligence 2.
    """
    rows = query_for(model, X)
    values, base = _shap(predictor(model), with_less_padding(rows.features, rows.n_rows))
    values, features = first_rows((values, rows.features), rows.n_rows)
    table = model._schema.table
    return Shap(
        values=postprocess(model, X, values, shift=False),
        base_value=postprocess(model, X, base),
        features=features,
        names=table.labels,
        categorical=tuple(table.categorical),
    )


@bounded_jit
def _shap(model: Model, X: Array) -> tuple[Array, Array]:
    params, X = lax.stop_gradient((model.params, X))
    tree_sum = TreeSum(_tree_shap, model.loss, is_additive=True, caller="shap_values")
    values, base = tree_sum.over(model.learner, params, X)
    return values.reshape(*X.shape, *model.loss.score_shape), base.reshape(model.loss.score_shape)


class _Paths(NamedTuple):
    """The path from the root to each node. The fractions are for the column of the test just above the node.

    Attributes:
        zero_fractions: (nodes,).
        one_fractions: (nodes, rows), as booleans.
        products: (nodes, points, rows), the product of `a[j]` over the path's columns at each quadrature point.
    """

    zero_fractions: Array
    one_fractions: Array
    products: Array


def _tree_shap(learner: Tree, tree: FittedTree, X: Array) -> Attribution:
    nodes = tree.nodes
    n_nodes = len(nodes.left)
    n_outputs = tree.leaf_values.shape[1]
    max_path_columns = min(X.shape[1], learner.max_depth or n_nodes)
    t, quadrature_weights = _gauss_legendre(max_path_columns, X.dtype)
    n_points = len(t)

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

    def factor(zero_fraction: Array, one_fraction: Array) -> Array:
        """`a(t)`, (points, rows)."""
        return zero_fraction * (1 - t) + one_fraction[None] * t

    def pass_down(X: Array) -> _Paths:
        def extend_path(node: Array, paths: _Paths) -> _Paths:
            parent = ancestry.parent[node]
            previous = previous_test[node]
            is_right_child = node != nodes.left[parent]
            passes_test = sends_right(nodes, parent, X[:, parent_feature[node]]) == is_right_child
            # Here and below, a table is read again only after its write. Otherwise XLA copies it for every node.
            zeros = paths.zero_fractions.at[node].set(
                paths.zero_fractions[previous] * divide(cover[node], cover[parent])
            )
            ones = paths.one_fractions.at[node].set(paths.one_fractions[previous] & passes_test)
            # The column's new factor replaces that of its previous test.
            change = divide(factor(zeros[node], ones[node]), factor(zeros[previous], ones[previous]))
            return _Paths(zeros, ones, products=paths.products.at[node].set(paths.products[parent] * change))

        ones = _Paths(jnp.ones(n_nodes), jnp.ones((n_nodes, len(X)), bool), jnp.ones((n_nodes, n_points, len(X))))
        paths: _Paths = lax.fori_loop(1, n_used, extend_path, ones)
        return paths

    def explain_block(X: Array) -> Array:
        paths = pass_down(X)

        def log_derivative(node: Array) -> Array:
            """`(o - z) / a(t)`, which is 0 at the root."""
            zero_fraction, one_fraction = paths.zero_fractions[node], paths.one_fractions[node]
            return divide(one_fraction[None] - zero_fraction, factor(zero_fraction, one_fraction))

        def pass_up(step: Array, state: PyTree) -> PyTree:
            subtree_sums, values = state
            node = n_used - step
            left = jnp.maximum(nodes.left[node], 0)
            children_sum = subtree_sums[left] + subtree_sums[left + 1]
            leaf_term = node_values[node][:, None, None] * paths.products[node][None]
            subtree_sums = subtree_sums.at[node].set(jnp.where(left > 0, children_sum, leaf_term))
            # Only a column's last test above a leaf counts, so each test takes back what the previous one gave.
            difference = log_derivative(node) - log_derivative(previous_test[node])
            integral = jnp.sum(subtree_sums[node] * (quadrature_weights * difference)[None], 1)
            is_in_tree = ancestry.depth[node] > 0
            return subtree_sums, values.at[parent_feature[node]].add(integral * is_in_tree)

        subtree_sums = jnp.zeros((n_nodes, n_outputs, n_points, len(X)))
        values = jnp.zeros((X.shape[1], n_outputs, len(X)))
        _, values = lax.fori_loop(1, n_used, pass_up, (subtree_sums, values))
        return values.transpose(2, 0, 1)

    if len(X) == 0:
        return Attribution(jnp.zeros((*X.shape, n_outputs)), base)
    return Attribution(map_row_blocks(explain_block, X, n_nodes * n_points * (1 + n_outputs)), base)


def _gauss_legendre(max_path_columns: int, dtype: Any) -> tuple[Array, Array]:
    """Points from 0 to 1 and their weights, both (points, 1), that integrate a path's polynomial exactly."""
    n_points = min(math.ceil(max_path_columns / 2), _MAX_QUADRATURE_POINTS)
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return jnp.asarray((points + 1) / 2, dtype)[:, None], jnp.asarray(weights / 2, dtype)[:, None]


def _previous_tests(ancestry: Ancestry, parent_feature: Array) -> Array:
    """For each node, its nearest ancestor with the same `parent_feature`, or else the root."""

    def is_searching(ancestor: Array) -> Array:
        return (ancestor > 0) & (parent_feature[ancestor] != parent_feature)

    def climb(ancestor: Array) -> Array:
        return jnp.where(is_searching(ancestor), ancestry.parent[ancestor], ancestor)

    return lax.while_loop(lambda ancestor: is_searching(ancestor).any(), climb, ancestry.parent)
