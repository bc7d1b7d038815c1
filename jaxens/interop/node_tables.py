"""Another library's trees as one stack of node tables."""

import jax.numpy as jnp
import numpy as np

from jaxens.interop.source import Categories, Source, SourceTree
from jaxens.interop.thresholds import round_thresholds
from jaxens.trees.nodes import FittedTree, Nodes

# A leaf of weight 0 counts as unused, and a library may record 0 for one that predicts.
_MIN_LEAF_WEIGHT = 1e-12


def stack_trees(source: Source) -> tuple[FittedTree, np.ndarray, int]:
    """The trees on a leading axis, the origin of each column, and the greatest depth.

    The arrays are on the host, and the leaf values are (trees, leaves, outputs), in float64.
    """
    orders, depths = zip(*map(_breadth_first, source.trees), strict=True)
    n_trees, n_nodes, n_features = len(orders), max(3, *map(len, orders)), len(source.categories)
    leaves_shape = n_trees, (n_nodes + 1) // 2
    feature = np.zeros((n_trees, n_nodes), np.min_scalar_type(n_features - 1))
    threshold = np.full((n_trees, n_nodes), np.inf)
    missing_right = np.zeros((n_trees, n_nodes), bool)
    left = np.zeros((n_trees, n_nodes), np.int32)
    values = np.zeros((*leaves_shape, source.trees[0].values.shape[1]))
    weights, hessians = np.zeros(leaves_shape), np.zeros(leaves_shape)
    is_categorical = np.array([each is not None for each in source.categories])
    level_sets: dict[tuple[int, int], np.ndarray] = {}

    for index, (tree, order) in enumerate(zip(source.trees, orders, strict=True)):
        splits = np.flatnonzero(tree.left[order] >= 0)
        feature[index, splits] = tree.feature[order[splits]]
        threshold[index, splits] = tree.threshold[order[splits]]
        missing_right[index, splits] = tree.missing_right[order[splits]]
        left[index, splits] = 1 + 2 * np.arange(len(splits))
        for node in splits[is_categorical[feature[index, splits]]].tolist():
            categories = source.categories[feature[index, node]]
            assert categories is not None
            level_sets[index, node] = _levels_against_missing(tree, order[node], categories)

        leaves = np.flatnonzero(tree.left[order] < 0)
        leaves = leaves[np.argsort(tree.leaf_order[order[leaves]])]
        left[index, leaves] = -np.arange(len(leaves))
        values[index, : len(leaves)] = tree.values[order[leaves]]
        weights[index, : len(leaves)] = np.maximum(tree.weights[order[leaves]], _MIN_LEAF_WEIGHT)
        hessians[index, : len(leaves)] = np.maximum(tree.hessians[order[leaves]], _MIN_LEAF_WEIGHT)

    tests_levels = (left > 0) & is_categorical[feature]
    rounded, origins = _round_by_column(source, feature, threshold, (left > 0) & ~tests_levels)
    rounded[tests_levels & missing_right] = -np.inf
    levels = _as_bits(level_sets, left.shape) if is_categorical.any() else None
    nodes = Nodes(feature, rounded, missing_right, left, levels, n_features)  # type: ignore[arg-type]
    return FittedTree(nodes, values, weights, hessians), origins, max(depths)  # type: ignore[arg-type]


def _breadth_first(tree: SourceTree) -> tuple[np.ndarray, int]:
    """The nodes that the root reaches, with each right child after its sibling, and the depth."""
    layers = [np.zeros(1, int)]
    while len(splits := layers[-1][tree.left[layers[-1]] >= 0]):
        layers.append(np.stack([tree.left[splits], tree.right[splits]], 1).ravel())
        if len(np.unique(layers[-1])) < len(layers[-1]) or len(layers) > len(tree.left):
            raise ValueError("the source is damaged: a node of one of its trees has two parents")
    return np.concatenate(layers), len(layers) - 1


def _levels_against_missing(tree: SourceTree, node: int, categories: Categories) -> np.ndarray:
    """The positions of the levels that take the other side from missing values."""
    if node in tree.code_sets:
        codes, listed_right = tree.code_sets[node]
        goes_right = np.isin(categories.codes, codes) == listed_right
    else:
        # LightGBM splits the codes of an ordered category as numbers.
        goes_right = categories.codes > tree.threshold[node]
    return np.flatnonzero(goes_right != tree.missing_right[node])


def _as_bits(level_sets: dict[tuple[int, int], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """`Nodes.levels`, with as many words as the highest level needs."""
    highest_bit = 1 + max((levels.max(initial=0) for levels in level_sets.values()), default=0)
    words = np.zeros((*shape, highest_bit // 32 + 1), np.uint32)
    for node, levels in level_sets.items():
        bits = levels.astype(np.uint32) + 1
        np.bitwise_or.at(words[node], bits // 32, np.uint32(1) << bits % 32)
    return words


def _round_by_column(
    source: Source, feature: np.ndarray, threshold: np.ndarray, is_numeric: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The thresholds in the working precision, infinite where not `is_numeric`, and the columns' origins."""
    rounded, origins = np.full(threshold.shape, np.inf, jnp.result_type(float)), np.zeros(len(source.categories))
    nodes = np.flatnonzero(is_numeric)
    nodes = nodes[np.argsort(feature.flat[nodes], kind="stable")]
    columns, starts = np.unique(feature.flat[nodes], return_index=True)
    for column, own in zip(columns.tolist(), np.split(nodes, starts)[1:], strict=True):
        label = source.names[column] if source.names else column
        rounded.flat[own], origins[column] = round_thresholds(threshold.flat[own], source, label)
    return rounded, origins
