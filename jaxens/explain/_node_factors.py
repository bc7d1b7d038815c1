"""The part of path-dependent TreeSHAP that is the same for every row.

For one leaf, let the zero fraction `z[j]` be the fraction of the training rows that pass its tests of column `j`, and
the one fraction `o[j]` be 1 if the explained row does, or else 0. With `a[j](t) = z[j] + (o[j] - z[j]) t`, column `i`
gets the leaf's value times the integral from 0 to 1 of `(o[i] - z[i]) / a[i]` times the product of all `a[j]`. That is
a polynomial, so Gaussian quadrature is exact.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core.loops import while_loop
from jaxens.core.numerics.arrays import divide, put
from jaxens.trees.ancestry import Ancestry, depth_bound, path_totals
from jaxens.trees.nodes import FittedTree

# Whether a row passes a node's tests of one column: it failed an earlier one, fails the last, or passes them all.
FAILED_BEFORE, FAILS, PASSES = range(3)
# Exact for 64 columns on one path. Beyond that the error is far below rounding.
_MAX_QUADRATURE_POINTS = 32
_LEVELS_PER_TEST = 16


class NodeFactors(NamedTuple):
    """A node's arithmetic depends on a row only through three cases, so it is done once for each.

    Attributes:
        ancestry: The tree's.
        parent_feature: (nodes,), the column whose test leads to a node.
        previous_test: (nodes,), the nearest ancestor with the same `parent_feature`, or else the root.
        changes: (nodes, cases, points), the product of all `a[j]` at a node over that at its parent.
        differences: (nodes, cases, points), the weights of a subtree's sum of value times product in its column's
            integral.
        node_values: (nodes, outputs), a leaf's value less the base value, and 0 for any other node.
        base: (outputs,), the mean of the leaves' values.
    """

    ancestry: Ancestry
    parent_feature: Array
    previous_test: Array
    changes: Array
    differences: Array
    node_values: Array
    base: Array

    @classmethod
    def of(cls, tree: FittedTree, max_path_columns: int, dtype: Any) -> "NodeFactors":
        """For leaf values of (leaves, outputs)."""
        ancestry = Ancestry.of(tree)
        cover = ancestry.subtree_sums(tree.leaf_weights)
        parent_feature = tree.nodes.feature[ancestry.parent].astype(jnp.int32)
        previous_test = _previous_tests(ancestry, parent_feature, depth_bound(tree))

        is_used_leaf = tree.leaf_weights[:, None] > 0
        leaf_values = jnp.where(is_used_leaf, tree.leaf_values, 0)
        base = jnp.sum(leaf_values * divide(tree.leaf_weights, cover[0])[:, None], 0)
        centred_values = jnp.where(is_used_leaf, leaf_values - base[None], 0).astype(dtype)
        node_values = jnp.zeros((len(cover), len(base)), dtype)
        node_values = put(node_values, ancestry.node_of_leaf, centred_values, ancestry.node_of_leaf > 0)

        is_child = ancestry.depth > 0
        fractions = jnp.where(is_child, divide(cover, cover[ancestry.parent]), 1)
        zero_fractions = path_totals(jnp.multiply, fractions, previous_test, depth_bound(tree))
        t, quadrature_weights = _gauss_legendre(max_path_columns, dtype)
        # These are (the previous test and this one, nodes, cases, points).
        z = jnp.stack([zero_fractions[previous_test], zero_fractions])[:, :, None, None]
        o = jnp.array([[0, 1, 1], [0, 0, 1]], dtype)[:, None, :, None]
        factors = z * (1 - t) + o * t
        log_derivatives = divide(o - z, factors) * quadrature_weights
        # The column's new factor replaces that of its previous test.
        changes = jnp.where(is_child[:, None, None], divide(factors[1], factors[0]), 1)
        # Only a column's last test above a leaf counts, so each test takes back what the previous one gave.
        differences = jnp.where(is_child[:, None, None], log_derivatives[1] - log_derivatives[0], 0)
        return cls(ancestry, parent_feature, previous_test, changes, differences, node_values, base)


def for_cases(by_case: Array, cases: Array) -> Array:
    """(..., points, rows), from (..., cases, points) and each row's case, (..., rows)."""
    failed_before, fails, passes = jnp.unstack(by_case[..., None], axis=-3)
    cases = cases[..., None, :]
    return jnp.where(cases == PASSES, passes, jnp.where(cases == FAILS, fails, failed_before))


def _gauss_legendre(max_path_columns: int, dtype: Any) -> tuple[Array, Array]:
    """Points from 0 to 1 and their weights, both (1, 1, 1, points), that integrate a path's polynomial exactly."""
    n_points = min(math.ceil(max_path_columns / 2), _MAX_QUADRATURE_POINTS)
    points, weights = np.polynomial.legendre.leggauss(n_points)
    return jnp.asarray((points + 1) / 2, dtype)[None, None, None], jnp.asarray(weights / 2, dtype)[None, None, None]


def _previous_tests(ancestry: Ancestry, parent_feature: Array, max_depth: int) -> Array:
    def is_searching(ancestor: Array) -> Array:
        return (ancestor > 0) & (parent_feature[ancestor] != parent_feature)

    def climb(ancestor: Array) -> Array:
        return jnp.where(is_searching(ancestor), ancestry.parent[ancestor], ancestor)

    n_steps = min(max(max_depth - 1, 1), _LEVELS_PER_TEST)
    previous: Array = while_loop(lambda each: is_searching(each).any(), climb, ancestry.parent, steps_per_test=n_steps)
    return previous
