"""Every node of every tree, as a table."""

from collections import Counter
from typing import Any, cast

import numpy as np

from jaxens.api.model import Model
from jaxens.api.precision import in_model_precision
from jaxens.core.loss import ClassificationLoss, Loss, as_votes, has_identity_link
from jaxens.core.pytree import brief
from jaxens.explain._parts import require_concrete
from jaxens.explain._placed_trees import Place, placed_trees, root_place
from jaxens.explain._shap import output_names
from jaxens.explain._values import as_dates
from jaxens.trees.nodes import FittedTree, Nodes

Table = dict[str, np.ndarray]


@in_model_precision
def nodes(model: Model) -> dict[str, np.ndarray]:
    """A table of every node of every tree that predicts, in the units, names and levels of the training data.

    A row goes `left` if its value of `column` is at most `threshold`, or is among `levels`. A missing value or a new
    level goes left if `missing_left`. A member's output is the sum over its trees of `tree_weight` times the `value` of
    the row's leaf.

    Args:
        model: A fitted model with trees, inside any ensembles and transforms.

    Returns:
        A dict of columns of shape `(nodes,)`, which `pandas.DataFrame` takes.

        - `member`, `member_weight` and `scale`: the forest, booster or lone tree, as a path of names that is empty for
          the model itself; its share of the model; and whether it adds up `"predictions"` or `"scores"`.
        - `tree` and `tree_weight`: the tree's number in the member, and its factor. A booster's starting score is a
          tree of one leaf, with a negative number.
        - `node`, `depth`, `left` and `right`: numbers within the tree, from 0 at the root. A leaf's children are -1.
        - `column`, `threshold`, `levels` and `missing_left`: the test. An oblique split has no `column`, and a split
          behind a transform of your own has no `threshold`.
        - `weight` and `gain`: the weight of the training rows that reached the node, and its split's gain.
        - `value`: a leaf's output, or the weighted mean of the leaves below. With several outputs there is a column for
          each, such as `value_0`, or `value_setosa` for a class.

    Example:
        >>> X, y = np.arange(4.0)[:, None], np.array([0.0, 0.0, 2.0, 2.0])
        >>> table = je.explain.nodes(je.fit(jax.random.key(0), je.stump(), X, y))
        >>> table["threshold"].tolist(), table["value"].tolist()
        ([1.5, nan, nan], [1.0, 0.0, 2.0])
    """
    require_concrete(model, "nodes")
    tables = []
    counts: Counter[tuple[tuple[str, ...], bool]] = Counter()
    for place, fitted in placed_trees(root_place(model)):
        is_start = isinstance(fitted, np.ndarray)
        table = _start_table(model, fitted) if is_start else tree_table(model, place, fitted, place.combine)
        is_of_scores = place.combine in ("steps", "scores") and not has_identity_link(model.loss)
        constants = {
            "member": " / ".join(place.path),
            "member_weight": place.member_weight,
            "scale": "scores" if is_of_scores else "predictions",
            "tree": -1 - counts[place.path, True] if is_start else counts[place.path, False],
            "tree_weight": place.tree_weight,
        }
        counts[place.path, is_start] += 1
        tables.append((constants, table | {"value": _as_outputs(model, place, table["value"], is_start)}))
    if not tables:
        raise TypeError(f"nodes needs a model in which hard trees predict, but it is of {brief(model.learner)}")

    return _joined(model, tables)


def _joined(model: Model, tables: list[tuple[dict[str, Any], Table]]) -> Table:
    """From each tree's constants and columns."""
    first_constants, first_table = tables[0]
    lengths = [len(table["node"]) for _, table in tables]
    columns = {}
    for name, first in first_constants.items():
        by_tree = np.array([constants[name] for constants, _ in tables], object if isinstance(first, str) else None)
        columns[name] = np.repeat(by_tree, lengths)
    for name in first_table:
        columns[name] = np.concatenate([table[name] for _, table in tables])
    values, names = columns.pop("value"), output_names(model)
    value_names = ["value"] if names is None else [f"value_{name}" for name in names]
    return columns | dict(zip(value_names, values.T, strict=True))


def tree_table(model: Model, place: Place, fitted: Any, combine: str = "mean") -> Table:
    """One tree's nodes, level by level. `value` is (nodes, outputs): what `combine` averages, or else as stored."""
    tree: FittedTree = fitted if isinstance(fitted, FittedTree) else fitted.tree
    levels = _nodes_by_depth(tree.nodes)
    stored = np.concatenate(levels)
    is_split = tree.nodes.left[stored] > 0
    left = np.where(is_split, 2 * np.cumsum(is_split) - 1, -1)
    depth = np.repeat(np.arange(len(levels)), list(map(len, levels)))

    leaf = np.where(is_split, 0, -tree.nodes.left[stored])
    weight, hessian = (np.array(each[leaf], float) for each in (tree.leaf_weights, tree.leaf_hessian_sums))
    outputs = _averaged(model.loss, tree.leaf_values, combine)
    # Gains are in terms of `step`, the stored values' means by hessian.
    value, step = (np.asarray(each, float)[leaf].reshape(len(leaf), -1) for each in (outputs, tree.leaf_values))
    gain = np.full(len(leaf), np.nan)
    for level in reversed(range(len(levels) - 1)):
        parents = np.flatnonzero(is_split & (depth == level))
        low, high = left[parents], left[parents] + 1
        for sums, means in (weight, value), (hessian, step):
            sums[parents] = sums[low] + sums[high]
            share = sums[high] / np.maximum(sums[parents], 1e-300)
            means[parents] = means[low] + share[:, None] * (means[high] - means[low])
        gain[parents] = hessian[low] * share * ((step[high] - step[low]) ** 2).sum(1)

    structure = {"node": np.arange(len(leaf)), "depth": depth, "left": left, "right": np.where(is_split, left + 1, -1)}
    tests = _no_tests(model, len(leaf))
    if isinstance(tree.nodes, Nodes) and place.part.mixed_by is None:
        for name, column in _tests(model, place, tree.nodes, stored[is_split]).items():
            tests[name][is_split] = column
    return structure | tests | {"weight": weight, "gain": gain, "value": value}


def _averaged(loss: Loss, leaf_values: Any, combine: str) -> Any:
    if combine == "vote":
        return as_votes(cast(ClassificationLoss, loss), leaf_values)
    return loss.link(leaf_values) if combine == "scores" else leaf_values


def _nodes_by_depth(nodes: Any) -> list[np.ndarray]:
    """Positions in the stored table. A heap may store an early leaf as splits that send every row left."""
    is_idle: Any = np.zeros(len(nodes.left), bool)
    if isinstance(nodes, Nodes):
        is_idle = (nodes.left > 0) & (nodes.threshold == np.inf) & ~nodes.missing_right
        is_idle &= True if nodes.levels is None else ~nodes.levels.any(1)
    levels: list[np.ndarray] = []
    level: Any = np.zeros(1, int)
    while len(level):
        while is_idle[level].any():
            level = np.where(is_idle[level], nodes.left[level], level)
        levels.append(level)
        left = nodes.left[level]
        level = (left[left > 0, None] + np.arange(2)).ravel()
    return levels


def _no_tests(model: Model, n_nodes: int) -> Table:
    has_dates = any(origin is not None for origin in model._schema.table.origins)
    return {
        "column": np.full(n_nodes, None),
        "threshold": np.full(n_nodes, np.nan, object if has_dates else float),
        "levels": np.full(n_nodes, None),
        "missing_left": np.zeros(n_nodes, bool),
    }


def _tests(model: Model, place: Place, nodes: Nodes, splits: np.ndarray) -> Table:
    table, tests = model._schema.table, _no_tests(model, len(splits))
    features = nodes.feature[splits].astype(int)
    columns = place.sources[features]
    tests["column"][:] = np.fromiter((table.labels[column] for column in columns), object)
    with np.errstate(invalid="ignore"):
        thresholds = place.origin[columns] + place.unit[columns] * nodes.threshold[splits]
    tests["threshold"][:] = thresholds
    tests["missing_left"][:] = ~nodes.missing_right[splits]
    probes = np.asarray(place.part.X)
    for index, column in enumerate(columns.tolist()):
        if (levels := table.levels[column]) is not None:
            # Trying each level sees through any encoding.
            goes_left = ~_goes_right(nodes, splits[index], probes[:, features[index]])
            tests["levels"][index] = tuple(levels[code] for code in np.flatnonzero(goes_left[: len(levels)]))
            tests["threshold"][index], tests["missing_left"][index] = np.nan, goes_left[-1]
        elif table.origins[column] is not None and np.isfinite(thresholds[index]):
            tests["threshold"][index] = as_dates(thresholds[index])
    return tests


def _goes_right(nodes: Nodes, node: int, values: np.ndarray) -> np.ndarray:
    """`trees.predict.sends_right` on the host, where a call for each node is cheap."""
    right: np.ndarray = (values > nodes.threshold[node]) | (np.isnan(values) & nodes.missing_right[node])
    if nodes.levels is None:
        return right
    bits = np.unpackbits(np.asarray(nodes.levels[node]).astype("<i4").view(np.uint8), bitorder="little").astype(bool)
    codes = np.where((values >= 0) & (values < len(bits) - 1), values + 1, 0).astype(int)
    return right ^ bits[codes]


def _start_table(model: Model, start: np.ndarray) -> Table:
    structure = {name: np.array([value]) for name, value in (("node", 0), ("depth", 0), ("left", -1), ("right", -1))}
    unknown = np.full(1, np.nan)
    return structure | _no_tests(model, 1) | {"weight": unknown, "gain": unknown, "value": start.reshape(1, -1)}


def _as_outputs(model: Model, place: Place, values: np.ndarray, is_start: bool) -> np.ndarray:
    """(nodes, the model's outputs): what the member adds up, at the origin of the targets."""
    loss, shift = model.loss, model._schema.target_shift
    if place.output is not None:
        values = np.where(np.arange(loss.n_scores)[None] == place.output, values, 0)
    values = values.reshape(len(values), *loss.score_shape).astype(float)
    # In a booster, only the starting score of the outermost has the origin.
    if shift is not None and (place.combine != "steps" or (is_start and not place.is_in_booster)):
        values = np.asarray(loss.translate(cast(Any, values), shift.origin))
    return values.reshape(len(values), -1)
