"""From raw features to leaves."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxens.core import loops
from jaxens.core.mesh import by_row, varying_like
from jaxens.core.numerics.arrays import check_width, take, take_cells
from jaxens.core.numerics.bisection import first_true
from jaxens.trees.binning import MISSING, Bins, level_codes
from jaxens.trees.categorical import is_in_level_set
from jaxens.trees.kernels import calls
from jaxens.trees.kernels.primitive import run_kernel
from jaxens.trees.nodes import Nodes, ObliqueNodes


def find_leaves(nodes: Nodes, X: Array) -> Array:
    """Each row's leaf number, by walking down from the root."""
    check_width(X, nodes.n_features)
    walk = partial(run_kernel, calls.find_leaves, find_leaves_in_jax, row_by_row=True)
    X, nodes = lax.stop_gradient((X, nodes))
    return by_row(walk, X, nodes)


def find_leaves_in_jax(nodes: Nodes, X: Array) -> Array:
    row = jnp.arange(len(X), dtype=jnp.int32)

    def goes_right(node: Array) -> Array:
        return sends_right(nodes, node, take_cells(X, row, take(nodes.feature, node)))

    return _descend(nodes, goes_right, X)


def sends_right(nodes: Nodes, node: Array, value: Array) -> Array:
    """Whether each `node` sends a row with this `value` of its feature to the right."""
    right = (value > take(nodes.threshold, node)) | (jnp.isnan(value) & take(nodes.missing_right, node))
    if nodes.levels is None:
        return right
    return right ^ is_in_level_set(nodes.levels, node, level_codes(value, 32 * nodes.levels.shape[1] - 1))


def find_binned_leaves(nodes: Nodes, bins: Bins) -> Array:
    """`find_leaves` for the rows that were binned, whose codes are a quarter as much to read."""
    return by_row(_find_binned_leaves, bins.codes, nodes, bins.upper)


def _find_binned_leaves(nodes: Nodes, upper: Array, codes: Array) -> Array:
    bins = Bins(codes, upper)

    def is_past_threshold(cut: Array) -> Array:
        return take_cells(upper, nodes.feature, jnp.minimum(cut, bins.width - 1)) >= nodes.threshold

    # Recover each node's cut from its threshold.
    ones = jnp.ones_like(nodes.left)
    cut = first_true(is_past_threshold, ones, ones * (bins.width - 1))
    if nodes.levels is not None:
        cut = jnp.where(nodes.threshold == jnp.inf, bins.width - 1, cut)
        cut = jnp.where(nodes.levels.any(1) & nodes.missing_right, MISSING, cut)
    # One gather then reads both.
    rules = (cut << 1) | nodes.missing_right

    def goes_right(node: Array) -> Array:
        code = bins.code_of(take(nodes.feature, node))
        rule = take(rules, node)
        right = (code > rule >> 1) | ((code == MISSING) & (rule & 1 > 0))
        return right if nodes.levels is None else right ^ is_in_level_set(nodes.levels, node, code)

    return _descend(nodes, goes_right, bins.codes)


def find_oblique_leaves(nodes: ObliqueNodes, features: Array) -> Array:
    """Each row's leaf number, from `features` (rows, columns) with no missing values."""
    check_width(features, nodes.n_features)
    return run_kernel(calls.find_oblique_leaves, find_oblique_leaves_in_jax, nodes, features, row_by_row=True)


def find_oblique_leaves_in_jax(nodes: ObliqueNodes, features: Array) -> Array:
    row = jnp.arange(len(features), dtype=jnp.int32)[:, None]

    def goes_right(node: Array) -> Array:
        terms = take(nodes.slopes, node) * take_cells(features, row, take(nodes.columns, node))
        return terms.sum(1) > take(nodes.threshold, node)

    return _descend(nodes, goes_right, features)


def _descend(nodes: Nodes | ObliqueNodes, goes_right: Callable[[Array], Array], rows: Array) -> Array:
    """Walk all `rows` down to their leaves. `goes_right` maps each row's current node to its side."""

    def step_down(node: Array) -> Array:
        left = take(nodes.left, node)
        return jnp.where(left > 0, left + goes_right(node), node)

    node = varying_like(jnp.zeros(len(rows), jnp.int32), (nodes, rows))
    if nodes.heap_depth is None:
        node = loops.while_loop(lambda node: jnp.any(take(nodes.left, node) > 0), step_down, node, steps_per_test=8)
        return -take(nodes.left, node)
    node = lax.fori_loop(0, nodes.heap_depth, lambda _, node: 2 * node + 1 + goes_right(node), node)
    return node - (2**nodes.heap_depth - 1)
