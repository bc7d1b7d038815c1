"""Another library's ensemble, in a form that does not depend on the library."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxens.core.loss import Loss

# Treelite's codes for a node's type and for its comparison.
_CATEGORICAL_NODE = 2
_LESS_THAN = 2


@dataclasses.dataclass(frozen=True)
class SourceTree:
    """A tree with its root at 0. Each array has an entry for each node.

    Attributes:
        left: The left child, or -1 at a leaf.
        right: The right child.
        feature: The column that is tested.
        threshold: In float64. Values above it go right.
        missing_right: Whether NaN goes right.
        code_sets: For each node that tests categories, the codes that it lists, and whether those go right.
        values: (nodes, outputs), what a leaf adds to the scores, after any shrinkage.
        weights: The training rows, or the sum of their hessians if that is all that the library keeps.
        hessians: The sum of the training rows' hessians, or else `weights`.
        gains: The gain of each split, as the library defines it.
        leaf_order: The leaves are numbered in ascending order of this.
    """

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    missing_right: np.ndarray
    code_sets: dict[int, tuple[np.ndarray, bool]]
    values: np.ndarray
    weights: np.ndarray
    hessians: np.ndarray
    gains: np.ndarray
    leaf_order: np.ndarray


class Categories(NamedTuple):
    """The levels of a column, and the code by which the library's trees know each."""

    levels: Sequence[Any]
    codes: np.ndarray

    @classmethod
    def in_order(cls, levels: Sequence[Any]) -> "Categories":
        return cls(levels, np.arange(len(levels)))

    @classmethod
    def of_codes(cls, codes: np.ndarray) -> "Categories":
        return cls(codes.tolist(), codes)


@dataclasses.dataclass(frozen=True)
class Source:
    """All that a model is made from.

    Attributes:
        trees: In the order of the axes (rounds, scores, `n_averaged`). Trees with several outputs have one score.
        loss: The objective.
        classes: The labels, if the library knows any but their codes.
        names: The columns' names, or None.
        categories: For each column, None if it is numeric.
        precision: The type to which the library converts features before it compares them.
        tree_settings: Arguments of `tree` that resemble the library's settings.
        kind: A booster, a booster's single round of bagged trees, a bagged forest, or a forest without resampling.
        splits_at_values: Whether thresholds may be training values themselves, and not only between two.
        n_averaged: The trees of a forest, or those that a booster grows side by side in one round for one score.
        start: A booster's initial scores.
        keeps_start: Whether `refit` leaves them alone.
        learning_rate: A booster's.
        step_sizes: (rounds, scores), the shrinkage that a booster's leaves have had.
    """

    trees: list[SourceTree]
    loss: Loss
    classes: np.ndarray | None
    names: tuple[Any, ...] | None
    categories: list[Categories | None]
    precision: Literal["float32", "float64"]
    tree_settings: dict[str, Any]
    kind: Literal["boosting", "boosted_forest", "bagging", "replicate"] = "boosting"
    splits_at_values: bool = False
    n_averaged: int = 1
    start: np.ndarray | float = 0.0
    keeps_start: bool = True
    learning_rate: float = 1.0
    step_sizes: np.ndarray = dataclasses.field(default_factory=lambda: np.ones((1, 1)))

    @property
    def is_forest(self) -> bool:
        return self.kind in ("bagging", "replicate")


def unsupported(what: str, reason: str) -> ValueError:
    return ValueError(f"cannot import {what}: {reason}")


def require_trees(n_trees: int) -> None:
    if n_trees == 0:
        raise unsupported("a booster without trees", "train it for at least one round")


def read_trees(parsed: Any) -> list[SourceTree]:
    """The trees of a treelite model."""
    n_outputs = int(parsed.get_header_accessor().get_field("leaf_vector_shape").prod())
    return [_read_tree(parsed.get_tree_accessor(index), n_outputs) for index in range(parsed.num_tree)]


def _read_tree(accessor: Any, n_outputs: int) -> SourceTree:
    def field(name: str, dtype: type = np.int64) -> np.ndarray:
        # A copy, since treelite frees its arrays with the model.
        return np.array(accessor.get_field(name), dtype)

    left = field("cleft")
    values = field("leaf_value", float)[:, None]
    if len(vectors := field("leaf_vector", float)):
        values = np.zeros((len(left), n_outputs))
        values[left < 0] = vectors[field("leaf_vector_begin")[left < 0, None] + np.arange(n_outputs)]

    # `x < t` is `x <= ` the number before `t`.
    threshold = field("threshold", float)
    np.nextafter(threshold, -np.inf, out=threshold, where=field("cmp") == _LESS_THAN)

    codes, begin, end = field("category_list"), field("category_list_begin"), field("category_list_end")
    listed_right = field("category_list_right_child", bool)
    categorical_nodes = np.flatnonzero(field("node_type") == _CATEGORICAL_NODE).tolist()

    sums = field("sum_hess", float)
    weights = sums if len(sums) else field("data_count", float)
    weights = np.pad(weights, (0, len(left) - len(weights)))
    gains = field("gain", float)
    return SourceTree(
        left=left,
        right=field("cright"),
        feature=field("split_index"),
        threshold=threshold,
        missing_right=~field("default_left", bool),
        code_sets={node: (codes[begin[node] : end[node]], bool(listed_right[node])) for node in categorical_nodes},
        values=values,
        weights=weights,
        hessians=weights,
        gains=np.pad(gains, (0, len(left) - len(gains))),
        leaf_order=np.arange(len(left)),
    )


def listed_codes(trees: list[SourceTree]) -> dict[int, np.ndarray]:
    """For each column that is split as categories, the codes that any split lists, in ascending order."""
    found: dict[int, list[np.ndarray]] = {}
    for tree in trees:
        for node, (codes, _) in tree.code_sets.items():
            found.setdefault(int(tree.feature[node]), []).append(codes)
    return {column: np.unique(np.concatenate(sets)) for column, sets in found.items()}
