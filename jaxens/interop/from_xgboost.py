"""Reading XGBoost's boosters."""

import dataclasses
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxens import losses
from jaxens.core.extras import needing
from jaxens.core.kinds import MAX_LEVELS
from jaxens.core.loss import Loss
from jaxens.core.messages import warn
from jaxens.interop.source import Categories, Source, SourceTree, listed_codes, read_trees, require_trees, unsupported
from jaxens.interop.source_columns import PASS_FRAME, column_names, frame_levels

_DEFAULT_RATE = 0.3
_USUAL_PENALTIES = 1.0, 0.0, 0.01, 0.1, 0.2, 0.5, 2.0, 3.0, 5.0, 10.0, 20.0, 50.0, 100.0
# Under these, XGBoost replaces each leaf's Newton step by a quantile.
_OBJECTIVES_WITH_QUANTILE_LEAVES = "reg:absoluteerror", "reg:quantileerror"


def read_object(source: Any, frame: Any) -> Source:
    import xgboost

    if isinstance(source, xgboost.Booster):
        return _read(source, frame, stops_at_best=False)
    if not isinstance(source, xgboost.XGBModel):
        raise TypeError(f"source must be XGBoost's Booster or one of its estimators, got {type(source).__name__}")
    if not source.__sklearn_is_fitted__():
        raise ValueError(f"fit the {type(source).__name__} before importing it")
    if source.missing is not None and not np.isnan(source.missing):
        raise unsupported(f"XGBoost's missing={source.missing}", "only NaN is a missing value here")
    if callable(source.objective):
        raise unsupported("a custom objective of XGBoost", "no loss here matches it")
    read = _read(source.get_booster(), frame, stops_at_best=True)
    return dataclasses.replace(read, classes=getattr(source, "classes_", None))


def read_file(path: Path, content: bytes, frame: Any) -> Source:
    with needing("peers", "importing an XGBoost file"):
        import xgboost

    try:
        booster = xgboost.Booster(model_file=bytearray(content))
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or is not an XGBoost model") from error
    # The estimators predict with the best iteration, and a `Booster` with all.
    return _read(booster, frame, stops_at_best=booster.attr("scikit_learn") is not None)


def _read(booster: Any, frame: Any, stops_at_best: bool) -> Source:
    import treelite
    import xgboost

    try:
        document = json.loads(booster.save_raw("json"))
    except ValueError as error:
        raise ValueError("train the XGBoost Booster before importing it") from error
    learner = document["learner"]
    if learner["gradient_booster"]["name"] == "gblinear":
        raise unsupported("XGBoost's booster='gblinear'", "it has no trees")
    loss = _loss(learner)
    # Dart wraps an ordinary booster, and has a weight for each tree.
    dart_weights = learner["gradient_booster"].get("weight_drop")
    learner["gradient_booster"] = learner["gradient_booster"].get("gbtree", learner["gradient_booster"])
    model, params = learner["gradient_booster"]["model"], _training_params(booster)
    require_trees(len(model["trees"]))
    # Treelite refuses a model that has the names of its categories.
    encodings = model.pop("cats", {}).get("enc")
    parsed = treelite.frontend.from_xgboost_json(json.dumps(document))
    trees = read_trees(parsed)

    n_averaged = int(model["gbtree_model_param"]["num_parallel_tree"])
    shape = _stack_shape(model, trees, loss, n_averaged)
    if stops_at_best and booster.attr("best_iteration") is not None:
        shape = (min(shape[0], int(booster.attr("best_iteration")) + 1), *shape[1:])
    trees = [_with_hessians_per_output(tree) for tree in trees[: np.prod(shape)]]
    rate, l2 = float(f"{float(params['eta']):.7g}"), float(params["lambda"])
    # A file holds no training parameters, so a booster that was loaded reports the defaults.
    has_defaults = params == _training_params(xgboost.Booster(model_file=booster.save_raw()))
    if has_defaults and learner["objective"]["name"] not in _OBJECTIVES_WITH_QUANTILE_LEAVES:
        rate, l2 = _estimate_rate_and_l2(trees, n_averaged, l2)
    weights = np.ones(len(trees)) if dart_weights is None else np.array(dart_weights[: len(trees)])

    names = column_names(booster.feature_names, booster.num_features(), frame)
    return Source(
        trees=[dataclasses.replace(tree, values=tree.values * each) for tree, each in zip(trees, weights, strict=True)],
        loss=loss,
        classes=None,
        names=names,
        categories=_categories(booster, encodings, trees, names, frame),
        precision="float32",
        # The trees' own depth replaces a lower limit.
        tree_settings={"max_depth": 1, "max_leaves": int(params["max_leaves"]) or None, "l2": l2},
        n_averaged=n_averaged,
        start=np.array(parsed.get_header_accessor().get_field("base_scores")),
        learning_rate=rate,
        step_sizes=rate * weights.reshape(shape).mean(2),
    )


def _training_params(booster: Any) -> Any:
    config = json.loads(booster.save_config())["learner"]["gradient_booster"]
    return config.get("gbtree", config)["tree_train_param"]


def _loss(learner: dict[str, Any]) -> Loss:
    objective, n_targets = learner["objective"], int(learner["learner_model_param"]["num_target"])
    targets = np.zeros((1, n_targets) if n_targets > 1 else 1)
    match name := objective["name"]:
        case "reg:squarederror":
            return losses.squared_error().for_targets(targets)
        case "reg:absoluteerror":
            return losses.absolute_error().for_targets(targets)
        case "reg:quantileerror":
            return _quantile_loss(np.ravel(json.loads(objective["quantile_loss_param"]["quantile_alpha"])))
        case "binary:logistic" | "reg:logistic":
            return losses.logistic().for_targets(targets)
        case "rank:ndcg" | "rank:pairwise" | "rank:map":
            loss = losses.lambdarank()
        case "multi:softprob" | "multi:softmax":
            loss = losses.softmax(int(learner["learner_model_param"]["num_class"]))
        case "count:poisson":
            loss = losses.poisson()
        case "reg:gamma":
            loss = losses.gamma()
        case "reg:tweedie":
            power = float(objective["tweedie_regression_param"]["tweedie_variance_power"])
            loss = losses.poisson() if power == 1 else losses.tweedie(power)
        case _:
            raise unsupported(f"XGBoost's objective {name!r}", "no loss here matches it")
    if n_targets > 1:
        raise unsupported(f"XGBoost's objective {name!r} with {n_targets} targets", f"{loss} takes only one")
    return loss


def _quantile_loss(levels: np.ndarray) -> Loss:
    if len(levels) == 1:
        return losses.quantile(float(levels[0]))
    if (np.diff(levels) <= 0).any():
        raise unsupported(f"XGBoost's quantile_alpha={levels.tolist()}", "the levels must increase")
    warn("The model sorts each row's quantiles, so it differs from XGBoost on rows where XGBoost's quantiles cross.")
    return losses.quantile(levels.tolist())


def _stack_shape(model: dict[str, Any], trees: list[SourceTree], loss: Loss, n_averaged: int) -> tuple[int, ...]:
    """(rounds, scores, parallel trees), after a check that every round has that form."""
    n_outputs = trees[0].values.shape[1]
    n_scores = loss.n_scores // n_outputs
    score_of_tree = np.repeat(np.arange(n_scores), n_averaged)
    n_rounds = len(model["iteration_indptr"]) - 1
    if not np.array_equal(model["tree_info"], np.tile(score_of_tree, n_rounds)):
        raise unsupported("this XGBoost model", "num_parallel_tree or multi_strategy changed during its training")
    return n_rounds, n_scores, n_averaged


def _with_hessians_per_output(tree: SourceTree) -> SourceTree:
    """XGBoost adds up the hessians of all a tree's outputs."""
    hessians = tree.hessians / tree.values.shape[1]
    return dataclasses.replace(tree, weights=hessians, hessians=hessians)


def _estimate_rate_and_l2(trees: list[SourceTree], n_averaged: int, l2: float) -> tuple[float, float]:
    """The learning rate and the penalty on which the splits into two leaves agree best.

    A leaf's value is `-rate * G / (H + l2)`, and a split's gain is that of `G ** 2 / (H + l2)`. So the gain that the
    values imply is `rate ** 2` times the gain that is stored.
    """
    pairs = []
    for tree in trees:
        is_last_split = (tree.left >= 0) & (tree.left[tree.left] < 0) & (tree.left[tree.right] < 0) & (tree.gains > 0)
        leaves = np.stack([tree.left[is_last_split], tree.right[is_last_split]], 1)
        pairs.append((tree.values[leaves] * n_averaged, tree.hessians[leaves][..., None], tree.gains[is_last_split]))
    values, hessians, gains = map(np.concatenate, zip(*pairs, strict=True))

    estimates = []
    for penalty in (l2, *_USUAL_PENALTIES):
        with np.errstate(divide="ignore", invalid="ignore"):
            gradients = values * (hessians + penalty)
            implied = (gradients * values).sum(1) - gradients.sum(1) ** 2 / (hessians.sum(1) + penalty)
            rates = np.sqrt(implied.sum(1) / gains)
        if len(rates := rates[rates > 0]):
            rate = np.median(rates)
            # Disagreement below the rounding of float32 is a tie, which the first penalty wins.
            estimates.append((max(np.median(abs(rates / rate - 1)), 1e-6), float(f"{rate:.4g}"), penalty))
    _, rate, l2 = min(estimates, key=lambda estimate: estimate[0], default=(0, _DEFAULT_RATE, l2))
    return float(rate), l2


def _categories(
    booster: Any, encodings: Any, trees: list[SourceTree], names: tuple[Any, ...] | None, frame: Any
) -> list[Categories | None]:
    in_splits = listed_codes(trees)
    of_frame = {} if frame is None else frame_levels(frame, names)
    declared = {position for position, kind in enumerate(booster.feature_types or ()) if kind == "c"}
    categories: list[Categories | None] = [None] * booster.num_features()
    for position in sorted(declared | in_splits.keys()):
        label = names[position] if names else position
        highest_code = int(in_splits.get(position, np.zeros(0)).max(initial=-1))
        levels = _stored_levels(encodings[position]) if encodings else None
        if levels is None and position in of_frame:
            levels = of_frame[position]
            if len(levels) <= highest_code:
                raise ValueError(f"column {label!r} of X has fewer categories than the source was fitted to")
        if levels is not None:
            categories[position] = Categories.in_order(levels)
        elif encodings or (booster.feature_names and frame is None):
            raise ValueError(f"XGBoost did not record the categories of column {label!r} in full. {PASS_FRAME}")
        else:
            # The number of codes is not recorded, and those that no split lists do not go with the missing values.
            categories[position] = Categories.of_codes(np.arange(max(MAX_LEVELS, 2 * highest_code)))
    return categories


def _stored_levels(encoding: dict[str, Any]) -> list[Any] | None:
    """None for text outside ASCII, which XGBoost cuts at offsets that count characters in place of bytes."""
    values = encoding["values"]
    if "offsets" not in encoding:
        return list(values)
    if not all(0 <= byte < 128 for byte in values):
        return None
    return [bytes(values[start:end]).decode() for start, end in itertools.pairwise(encoding["offsets"])]
