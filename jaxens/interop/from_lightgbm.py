"""Reading LightGBM's boosters."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxens import losses
from jaxens.core.extras import needing
from jaxens.core.loss import Loss
from jaxens.interop.source import Categories, Source, SourceTree, listed_codes, read_trees, require_trees, unsupported
from jaxens.interop.source_columns import PASS_FRAME, column_names, frame_levels

# LightGBM reads any value of at most this size as 0.
_ZERO = float(np.float32(1e-35))
_LOG_LINK_OBJECTIVES = "poisson", "gamma", "tweedie"


def read_object(source: Any, frame: Any) -> Source:
    import lightgbm

    if isinstance(source, lightgbm.Booster):
        return _read(source, frame)
    if not isinstance(source, lightgbm.LGBMModel):
        raise TypeError(f"source must be LightGBM's Booster or one of its estimators, got {type(source).__name__}")
    if not source.__sklearn_is_fitted__():
        raise ValueError(f"fit the {type(source).__name__} before importing it")
    return dataclasses.replace(_read(source.booster_, frame), classes=getattr(source, "classes_", None))


def read_file(path: Path, content: bytes, frame: Any) -> Source:
    with needing("peers", "importing a LightGBM file"):
        import lightgbm

    # LightGBM trusts the sizes in the header, and ends the process if they are wrong.
    content = content.replace(b"\r\n", b"\n")
    sizes = re.search(rb"^tree_sizes=([\d ]*)\n\n", content, re.MULTILINE)
    if (
        sizes is None
        or not content.startswith(b"end of trees", sizes.end() + sum(map(int, sizes[1].split())))
        or b"\nend of parameters" not in content
    ):
        raise ValueError(f"{path} is damaged: part of the LightGBM model is missing")
    try:
        # Without the sizes it reads on one thread, from which an error reaches Python.
        booster = lightgbm.Booster(model_str=(content[: sizes.start()] + content[sizes.end() - 1 :]).decode())
    except (lightgbm.basic.LightGBMError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    return _read(booster, frame)


def _read(booster: Any, frame: Any) -> Source:
    import lightgbm
    import treelite

    require_trees(booster.num_trees())
    # Both the text and the dump end at the best iteration, as `predict` does. The copy has every parameter under its
    # main name, and the dump has what treelite drops.
    try:
        text, dump = booster.model_to_string(), booster.dump_model()
    except RecursionError:
        reason = "it is too deep for Python to read LightGBM's dump. Limit max_depth, or raise sys.setrecursionlimit."
        raise unsupported("one of this booster's trees", reason) from None
    params = lightgbm.Booster(model_str=text).params
    if "\nis_linear=1\n" in text:
        raise unsupported("LightGBM's linear trees (linear_tree=True)", "their leaves are not constants")
    loss, scale = _loss_and_scale(dump, params)
    parsed = read_trees(treelite.frontend.from_lightgbm(booster))
    trees = [_completed(tree, info, scale) for tree, info in zip(parsed, dump["tree_info"], strict=True)]

    stored = dump["feature_names"]
    is_unnamed = stored == [f"Column_{position}" for position in range(len(stored))]
    names = column_names(None if is_unnamed else stored, len(stored), frame, lambda name: str(name).replace(" ", "_"))
    max_depth = params.get("max_depth", -1)
    source = Source(
        trees=trees,
        loss=loss,
        classes=None,
        names=names,
        categories=_categories(dump, params, trees, None if frame is None else frame_levels(frame, names)),
        precision="float64",
        tree_settings={
            "max_depth": max_depth if max_depth > 0 else None,
            "max_leaves": params.get("num_leaves", 31),
            "min_leaf_weight": params.get("min_data_in_leaf", 20),
            "l2": params.get("lambda_l2", 0.0),
        },
        learning_rate=params.get("learning_rate", 0.1),
        step_sizes=np.array([info["shrinkage"] for info in dump["tree_info"]], float).reshape(-1, loss.n_scores),
    )
    if dump["average_output"]:
        return _as_forest(source)
    if dump["objective"].split()[0] in _LOG_LINK_OBJECTIVES and source.step_sizes[0, 0] == 1:
        return _with_own_start(source, dump["tree_info"][0]["tree_structure"])
    return source


def _with_own_start(source: Source, root: dict[str, Any]) -> Source:
    """LightGBM adds its initial score to the first tree. Under a log link, a refit's step from 0 falls far short."""
    start = root["internal_value"] if "internal_value" in root else root["leaf_value"]
    first, *others = source.trees
    return dataclasses.replace(
        source,
        trees=[dataclasses.replace(first, values=first.values - start), *others],
        start=start,
        keeps_start=False,
        step_sizes=np.vstack([[source.learning_rate], source.step_sizes[1:]]),
    )


def _as_forest(source: Source) -> Source:
    """`boosting="rf"` is one round, in which each score gets the mean of its trees."""
    n_averaged, n_scores = source.step_sizes.shape
    by_score = [tree for score in range(n_scores) for tree in source.trees[score::n_scores]]
    return dataclasses.replace(
        source,
        trees=[dataclasses.replace(tree, values=tree.values / n_averaged) for tree in by_score],
        kind="boosted_forest",
        n_averaged=n_averaged,
        # It takes its one step from the best constant, which it then adds to the leaves.
        keeps_start=False,
        learning_rate=1.0,
        step_sizes=np.ones((1, n_scores)),
    )


def _loss_and_scale(dump: dict[str, Any], params: dict[str, Any]) -> tuple[Loss, float]:
    """The loss, and the factor from LightGBM's raw scores to its scores."""
    name, *options = dump.get("objective", "custom").split()
    if "sqrt" in options:
        raise unsupported("LightGBM's reg_sqrt=True", "no loss here squares its scores")
    match name:
        case "binary":
            return losses.logistic(), float(dict(option.split(":") for option in options)["sigmoid"])
        case "cross_entropy":
            loss = losses.logistic()
        case "multiclass":
            loss = losses.softmax(dump["num_class"])
        case "regression":
            loss = losses.squared_error()
        case "regression_l1":
            loss = losses.absolute_error()
        case "huber":
            loss = losses.huber(params["alpha"])
        case "quantile":
            loss = losses.quantile(params["alpha"])
        case "poisson":
            loss = losses.poisson()
        case "gamma":
            loss = losses.gamma()
        case "tweedie":
            power = params["tweedie_variance_power"]
            loss = losses.poisson() if power == 1 else losses.tweedie(power)
        case "lambdarank" | "rank_xendcg":
            loss = losses.lambdarank(truncation=params.get("lambdarank_truncation_level", 30))
        case _:
            raise unsupported(f"LightGBM's objective {name!r}", "no loss here matches it")
    return loss, 1.0


def _completed(tree: SourceTree, info: dict[str, Any], scale: float) -> SourceTree:
    """Add the leaves' numbers and hessians, from a walk down the dump beside treelite's tree."""
    leaf_order, hessians = tree.leaf_order.copy(), tree.hessians.copy()
    pending = [(0, info["tree_structure"])]
    while pending:
        node, dumped = pending.pop()
        if tree.left[node] < 0:
            leaf_order[node] = dumped.get("leaf_index", 0)
            hessians[node] = dumped.get("leaf_weight", hessians[node])
            continue
        # It can be represented only where 0 falls on the side of the missing values anyway.
        if dumped["missing_type"] == "Zero" and node not in tree.code_sets:
            threshold = dumped["threshold"]
            if not (threshold >= _ZERO if dumped["default_left"] else threshold <= -_ZERO):
                raise unsupported("LightGBM's zero_as_missing=True", "a split here cannot route 0 apart. Use NaN.")
        pending += [(tree.left[node], dumped["left_child"]), (tree.right[node], dumped["right_child"])]
    is_just_below_zero = (tree.threshold >= -_ZERO) & (tree.threshold < 0)
    return dataclasses.replace(
        tree,
        threshold=np.where(is_just_below_zero, np.nextafter(-_ZERO, -np.inf), tree.threshold),
        values=tree.values * scale,
        hessians=hessians / scale**2,
        leaf_order=leaf_order,
    )


def _categories(
    dump: dict[str, Any], params: dict[str, Any], trees: list[SourceTree], of_frame: dict[int, list[Any]] | None
) -> list[Categories | None]:
    """A column with a pandas dtype has its categories. Any other categorical column has the codes that were seen."""
    # A column that LightGBM found useless has no entry.
    infos = [dump["feature_infos"].get(name) for name in dump["feature_names"]]
    categories: list[Categories | None] = [None] * len(infos)
    in_splits = listed_codes(trees)
    for position, info in enumerate(infos):
        codes = np.union1d(info["values"] if info else [], in_splits.get(position, [])).astype(int)
        if len(codes):
            categories[position] = Categories.of_codes(codes[codes >= 0])

    level_lists = dump["pandas_categorical"] or []
    if of_frame is None:
        declared = {position for position, each in enumerate(categories) if each is not None}
        declared |= {each for each in params.get("categorical_feature", ()) if isinstance(each, int)}
        positions = _positions_of_dtypes(level_lists, infos, declared)
    elif dump["pandas_categorical"] is None:
        # It was trained on an array, so the frame says what the codes stand for.
        positions, level_lists = list(of_frame), list(of_frame.values())
    elif len(of_frame) == len(level_lists):
        positions = list(of_frame)
    else:
        raise ValueError(f"X has {len(of_frame)} categorical columns, but the source had {len(level_lists)}")
    for position, levels in zip(positions, level_lists, strict=True):
        if of_frame is not None and infos[position] and infos[position]["max_value"] >= len(levels):
            raise ValueError(
                f"the column of X at position {position} has {len(levels)} categories, but the source was fitted to "
                f"codes up to {infos[position]['max_value']}. If it saw the values themselves, give it a numeric dtype."
            )
        categories[position] = Categories.in_order(levels)
    return categories


def _positions_of_dtypes(level_lists: list[list[Any]], infos: list[Any], declared: set[int]) -> list[int]:
    """The columns that had categorical dtypes. LightGBM lists their categories but not their positions.

    They are usually the `declared` columns. But a dtype may have been left numeric, and integers may be declared, so
    the range of each column must leave only one way to match them.
    """

    def highest(position: int) -> float:
        return float(infos[position]["max_value"] if infos[position] else -1)

    def may_hold_codes(position: int, size: int) -> bool:
        if (info := infos[position]) is None:
            return True
        low, high = info["min_value"], info["max_value"]
        return bool(high < size and (position in declared or (low >= 0 and low % 1 == 0 and high % 1 == 0)))

    def only_match(bars: list[float]) -> list[int]:
        """A column that is not declared must reach the dtype's bar."""
        fitting = [
            [
                each
                for each in range(len(infos))
                if (each in declared or highest(each) >= bar) and may_hold_codes(each, size)
            ]
            for size, bar in zip(map(len, level_lists), bars, strict=True)
        ]
        # Every match lies between the leftmost and the rightmost.
        leftmost, rightmost = [-1], [len(infos)]
        for from_left, from_right in zip(fitting, reversed(fitting), strict=True):
            leftmost.append(min((each for each in from_left if each > leftmost[-1]), default=len(infos)))
            rightmost.append(max((each for each in from_right if each < rightmost[-1]), default=-1))
        if leftmost[1:] != rightmost[:0:-1]:
            raise ValueError(f"LightGBM did not record which columns its categories belong to. {PASS_FRAME}")
        return leftmost[1:]

    def bar_for_rivals(levels: list[Any], position: int) -> float:
        # Numbers on the wrong column would go unnoticed, so a tie is a doubt. Text there is refused by `predict`.
        if not any(isinstance(level, str) for level in levels) and levels != list(range(len(levels))):
            return max(highest(position), 0)
        return max(highest(position) + 1, len(levels) - 1)

    if len(level_lists) > len(declared):
        return only_match([-1] * len(level_lists))
    among_declared = only_match([np.inf] * len(level_lists))
    return only_match(list(map(bar_for_rivals, level_lists, among_declared)))
