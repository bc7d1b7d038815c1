"""Path-dependent TreeSHAP, in which a column that is left out follows the training rows down both sides of its splits.

Products of the `NodeFactors` pass down the tree and their sums pass up, so the cost follows the nodes, not the paths.
A CPU visits one node at a time. An accelerator takes all of them at once, in a logarithmic number of steps.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.blocks import block_bytes, even_block, map_in_blocks, map_row_blocks, tuned_for_cpu
from jaxens.core.mesh import varying_like
from jaxens.core.numerics.arrays import count_below, pad_rows, round_up, running_total
from jaxens.core.numerics.sums import unfused
from jaxens.core.pytree import PyTree
from jaxens.explain._node_factors import FAILED_BEFORE, FAILS, PASSES, NodeFactors, for_cases
from jaxens.learners.tree import Tree
from jaxens.trees.ancestry import depth_bound, path_totals, range_sums
from jaxens.trees.nodes import FittedTree, Nodes
from jaxens.trees.predict import sends_right

# A tree that may be deeper is seldom nearly as deep as it may be, so testing for the end saves steps.
_MAX_UNTESTED_DEPTH = 64


def tree_shap(learner: Tree, tree: FittedTree, X: Array) -> tuple[Array, Array]:
    """The values (rows, columns, outputs) and the base value (outputs,), for leaf values of (leaves, outputs)."""
    factors = NodeFactors.of(tree, min(X.shape[1], learner.max_depth or len(tree.nodes.left)), X.dtype)
    if len(X) == 0:
        return jnp.zeros((*X.shape, len(factors.base))), factors.base
    return (_node_by_node if tuned_for_cpu() else _all_nodes_at_once)(tree, factors, X), factors.base


def _passes_test(nodes: Nodes, parent: Array, node: Array, value: Array) -> Array:
    """Whether a row with this `value` of the parent's feature goes on to `node`."""
    return sends_right(nodes, parent, value) == (node != nodes.left[parent])


def _node_by_node(tree: FittedTree, factors: NodeFactors, X: Array) -> Array:
    nodes = tree.nodes
    ancestry, parent_feature, previous_test, changes, differences, node_values, _ = factors
    (n_nodes, n_outputs), n_points = node_values.shape, changes.shape[2]
    n_used = jnp.where(nodes.left[0] > 0, nodes.left.max() + 2, 1)

    def explain_block(X: Array) -> Array:
        by_column = X.T

        def pass_down(node: Array, state: PyTree) -> PyTree:
            """`products` is (nodes, points, rows): the product of `a[j]` over the path's columns."""
            cases, products = state
            parent = ancestry.parent[node]
            passes = _passes_test(nodes, parent, node, by_column[parent_feature[node]])
            case = jnp.where(passes, PASSES, FAILS).astype(cases.dtype)
            # Here and below, a table is read again only after its write. Otherwise XLA copies it for every node.
            cases = cases.at[node].set(jnp.where(cases[previous_test[node]] == PASSES, case, FAILED_BEFORE))
            return cases, products.at[node].set(products[parent] * for_cases(changes[node], cases[node]))

        at_root = jnp.full((n_nodes, len(X)), PASSES, jnp.int32), jnp.ones((n_nodes, n_points, len(X)))
        cases, products = lax.fori_loop(1, n_used, pass_down, varying_like(at_root, (tree, X)))

        def pass_up(step: Array, state: PyTree) -> PyTree:
            subtree_sums, values = state
            node = n_used - step
            left = jnp.maximum(nodes.left[node], 0)
            children_sum = subtree_sums[left] + subtree_sums[left + 1]
            leaf_term = node_values[node][:, None, None] * products[node][None]
            subtree_sums = subtree_sums.at[node].set(jnp.where(left > 0, children_sum, leaf_term))
            terms = subtree_sums[node] * for_cases(differences[node], cases[node])[None]
            # With `terms.sum(1)`, XLA copies the table for every node of a tree with several outputs.
            integral = sum(terms[:, point] for point in range(n_points))
            return subtree_sums, values.at[parent_feature[node]].add(integral)

        subtree_sums = jnp.zeros((n_nodes, n_outputs, n_points, len(X)))
        values = jnp.zeros((X.shape[1], n_outputs, len(X)))
        _, values = lax.fori_loop(1, n_used, pass_up, varying_like((subtree_sums, values), (tree, X)))
        return values.transpose(2, 0, 1)

    # A node has a cost of its own, so blocks of 4 times the usual memory pay.
    values: Array = map_row_blocks(explain_block, X, n_nodes * n_points * (1 + n_outputs) // 4 + 1)
    return values


def _all_nodes_at_once(tree: FittedTree, factors: NodeFactors, X: Array) -> Array:
    """Products come from pointer jumping among the splits, and a subtree's sum is that of a range of leaves."""
    ancestry, parent_feature, previous_test, changes, differences, node_values, _ = factors
    n_nodes, _, n_points = changes.shape
    parent, max_depth, order = ancestry.parent, depth_bound(tree), ancestry.leaf_order()
    is_split = tree.nodes.left > 0
    # Both lists are filled out with the root, which changes no product and credits no column.
    leaves = order.leaf_nodes
    (splits,) = jnp.nonzero(is_split, size=len(leaves), fill_value=0)
    parent_split = jnp.maximum(running_total(is_split) - 1, 0)[parent]
    # Sorted, each column's terms are a range too. A float scatter on a GPU would add them in no fixed order.
    credited_columns = parent_feature[jnp.concatenate([splits, leaves])]
    by_column = jnp.argsort(credited_columns)
    column_bounds = count_below(credited_columns[by_column], jnp.arange(X.shape[1] + 1, dtype=jnp.int32))

    def explain_block(X: Array) -> Array:
        node = jnp.arange(n_nodes, dtype=jnp.int32)
        passes = _passes_test(tree.nodes, parent[:, None], node[:, None], X.T[parent_feature])
        passes_all = path_totals(jnp.logical_and, passes | (ancestry.depth == 0)[:, None], previous_test, max_depth)
        cases = jnp.where(passes_all[previous_test], jnp.where(passes, PASSES, FAILS), FAILED_BEFORE).astype(jnp.int8)

        def by_row(table: Array, nodes: Array) -> Array:
            return for_cases(table[nodes], cases[nodes])

        def integrals(sums: Array, nodes: Array) -> Array:
            return unfused(sums * by_row(differences, nodes)).sum(1)

        untested_depth = max_depth - 1 if max_depth <= _MAX_UNTESTED_DEPTH else None
        split_products = path_totals(jnp.multiply, by_row(changes, splits), parent_split[splits], untested_depth)
        leaf_products = split_products[parent_split[leaves]] * by_row(changes, leaves)

        def of_output(leaf_values: Array) -> Array:
            leaf_terms = leaf_values[:, None, None] * leaf_products
            subtree_sums = range_sums(leaf_terms, order.start[splits], order.stop[splits])
            terms = jnp.concatenate([integrals(subtree_sums, splits), integrals(leaf_terms, leaves)])
            return range_sums(terms[by_column], column_bounds[:-1], column_bounds[1:])

        values: Array = map_in_blocks(of_output, node_values[leaves].T, len(X) * row_bytes)
        return values.T

    # About twice what XLA takes for one output. Further ones share a block only if the rows leave room.
    row_bytes = changes.dtype.itemsize * (5 * n_nodes * (n_points + 1) + 4 * X.shape[1])
    size = even_block(len(X), max(1, block_bytes() // row_bytes))
    values: Array = lax.map(explain_block, pad_rows(X, round_up(len(X), size)).reshape(-1, size, X.shape[1]))
    return values.reshape(-1, *values.shape[2:])[: len(X)]
