"""A primitive for sums of axis-aligned trees, and its rule, which is ONNX's tree-ensemble operator."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive

from jaxens.interop.onnx_graph.graph import Graph, Rule, Tensor, Unsupported, Value, integers
from jaxens.trees.binning import level_codes
from jaxens.trees.nodes import Nodes

_sum_leaves_p = Primitive("jaxens_sum_leaves")


@_sum_leaves_p.def_abstract_eval
def _result_type(X: Any, values: Any, *_: Any, n_outputs: int) -> Any:
    return jax.core.ShapedArray((X.shape[0], n_outputs, values.shape[2]), np.dtype(np.float32))


def sum_leaves(nodes: Nodes, values: Array, is_used: Array, X: Array, n_outputs: int) -> Array:
    """(rows, outputs, values), in float32. It can be traced and translated, but not run.

    Tree `t` of the stack adds its leaf's entry of `values` (trees, leaves, values) to output `t % n_outputs`, if it
    `is_used`.
    """
    levels = jnp.zeros((*nodes.left.shape, 0), jnp.uint32)
    if nodes.levels is not None:
        # Splits on categories read codes, which follow the columns themselves.
        levels = nodes.levels
        X = jnp.concatenate([X, level_codes(X, 32 * levels.shape[2] - 1).astype(X.dtype)], 1)
    # On an accelerator, ensembles `vmap` over their members.
    bind = jax.custom_batching.sequential_vmap(lambda *operands: _sum_leaves_p.bind(*operands, n_outputs=n_outputs))
    sums: Array = bind(X, values, is_used, nodes.feature, nodes.threshold, nodes.missing_right, nodes.left, levels)
    return sums


def _translate(graph: Graph, equation: Any, X: Value, *tables: Any) -> Any:
    if any(isinstance(table, Tensor) for table in tables):
        raise Unsupported("trees that depend on the row")
    values, is_used, feature, threshold, missing_right, left, levels = tables
    result = equation.outvars[0].aval
    if not is_used.any():
        return np.zeros(result.shape, result.dtype)
    (_, n_columns), (_, n_outputs, n_values) = X.shape, result.shape
    tree, node = _reachable_nodes(left, is_used)
    left, threshold = left[tree, node], threshold[tree, node].astype(X.dtype)
    # XLA reads subnormal numbers as 0.
    threshold[abs(threshold) < np.finfo(X.dtype).tiny] = 0
    fields = feature[tree, node].astype(np.int64), threshold, missing_right[tree, node], left, levels[tree, node]
    splits, ids = _splits(tree, node, *fields, first_code_column=n_columns // 2)

    leaves = np.flatnonzero(left <= 0)
    leaf_values = values[tree[leaves], -left[leaves]].astype(X.dtype)
    # Most of a forest's class probabilities are 0. Every leaf needs one entry, though.
    leaf, column = np.nonzero((leaf_values != 0) | (np.arange(n_values) == 0))
    leaves = leaves[leaf]
    attributes = splits | {
        "target_treeids": tree[leaves],
        "target_nodeids": ids[leaves],
        "target_ids": tree[leaves] % n_outputs * n_values + column,
        "target_weights": leaf_values[leaf, column],
    }
    if X.dtype == np.float64:
        for name in ("nodes_values", "target_weights"):
            attributes[f"{name}_as_tensor"] = attributes.pop(name)
    rows = graph.add("Reshape", graph.matrix(X), integers(-1, n_columns))
    sums = graph.add("TreeEnsembleRegressor", rows, domain="ai.onnx.ml", n_targets=n_outputs * n_values, **attributes)
    return graph.add("Reshape", sums, integers(-1, result.size))


def _reachable_nodes(left: np.ndarray, is_used: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tree and the position of each node that a walk from a root can reach, in ascending order."""
    is_reached = np.zeros(left.shape, bool)
    tree = np.flatnonzero(is_used)
    node = np.zeros_like(tree)
    while len(tree):
        is_reached[tree, node] = True
        child = left[tree, node]
        if ((child > 0) & (child <= node)).any():
            raise ValueError("a tree has a node that comes after its child")
        tree, child = tree[child > 0], child[child > 0]
        tree, node = np.tile(tree, 2), np.append(child, child + 1)
    tree, node = np.nonzero(is_reached)
    return tree, node


def _splits(
    tree: np.ndarray,
    node: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    missing_right: np.ndarray,
    left: np.ndarray,
    levels: np.ndarray,
    first_code_column: int,
) -> tuple[dict[str, Any], np.ndarray]:
    """The operator's table of nodes, and the id there of each given node.

    The operator has no sets. So a split on categories becomes a chain: a test of equality for each level in its set,
    and then the comparison with its infinite threshold, which sends all else the other way. If that is shorter, the
    chain tests the end of each run of codes in the set or out of it: onnxruntime overflows its stack on a long one.
    """
    is_split = left > 0
    with_levels = np.flatnonzero(is_split & levels.any(1))
    if np.isfinite(threshold[with_levels]).any():
        raise ValueError("a tree has a split on categories whose threshold is finite")
    bits = np.unpackbits(levels[with_levels].astype("<u4").view(np.uint8), axis=1, bitorder="little")
    ends_run = np.diff(bits, axis=1, append=np.uint8(0)) != 0
    by_runs = ends_run.sum(1) < bits.sum(1)
    owner, codes = np.nonzero(np.where(by_runs[:, None], ends_run, bits))
    lengths = 1 + np.bincount(with_levels[owner], minlength=len(node))
    starts = lengths.cumsum() - lengths
    root_starts = starts[tree.searchsorted(tree)]
    ids = starts - root_starts

    # A right child follows its sibling here too, since both are reachable.
    keys = (tree << 32) + node
    left_child = np.where(is_split, keys.searchsorted((tree << 32) + left), 0)
    left_id, right_id = ids[left_child], ids[left_child + is_split]

    source = np.repeat(np.arange(len(node)), lengths)
    own_id = np.arange(len(source)) - root_starts[source]
    tests_code = own_id < (ids + lengths - 1)[source]
    test_values = np.where(is_split, threshold, 0)[source]
    test_values[tests_code] = codes
    is_equality, true_goes_right = np.zeros((2, len(source)), bool)
    is_equality[tests_code] = ~by_runs[owner]
    true_goes_right[tests_code] = bits[owner, codes] == (threshold[with_levels[owner]] > 0)
    return {
        "nodes_treeids": tree[source],
        "nodes_nodeids": own_id,
        "nodes_modes": np.where(is_equality, b"BRANCH_EQ", np.where(is_split, b"BRANCH_LEQ", b"LEAF")[source]),
        "nodes_featureids": (feature * is_split)[source] + first_code_column * tests_code,
        "nodes_values": test_values,
        "nodes_missing_value_tracks_true": (is_split & ~missing_right)[source] & ~tests_code,
        "nodes_truenodeids": np.where(true_goes_right, right_id[source], left_id[source]),
        "nodes_falsenodeids": np.where(tests_code, own_id + 1, right_id[source]),
    }, ids


def _refuse_kernel(*_: Any) -> NoReturn:
    raise Unsupported("trees inside a function. Give frozen the model itself, and not a function that calls it")


RULES: dict[str, Rule] = {_sum_leaves_p.name: _translate, "jaxens_kernel": _refuse_kernel}
