"""Reading scikit-learn's forests and boosters."""

import copy
import dataclasses
from typing import Any

import numpy as np

from jaxens import losses
from jaxens.core.loss import Loss
from jaxens.interop.source import Categories, Source, SourceTree, read_trees, unsupported
from jaxens.interop.source_columns import column_names


def read_object(source: Any, frame: Any) -> Source:
    from sklearn import ensemble

    readers = {
        (ensemble.RandomForestClassifier, ensemble.RandomForestRegressor): _read_forest,
        (ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor): _read_forest,
        (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor): _read_booster,
        (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor): _read_histogram_booster,
    }
    name = type(source).__name__
    read = next((read for classes, read in readers.items() if isinstance(source, classes)), None)
    if read is None:
        raise TypeError(
            f"cannot import scikit-learn's {name}: source must be a RandomForest, ExtraTrees, GradientBoosting or "
            "HistGradientBoosting classifier or regressor"
        )
    if not (hasattr(source, "estimators_") or hasattr(source, "n_iter_")):
        raise ValueError(f"fit the {name} before importing it")
    stored = source.feature_names_in_.tolist() if hasattr(source, "feature_names_in_") else None
    # These names are the frame's own, even if they look like positions.
    names = tuple(stored) if stored and frame is None else column_names(stored, source.n_features_in_, frame)
    return read(source, names)


def _read_forest(forest: Any, names: tuple[Any, ...] | None) -> Source:
    classes = getattr(forest, "classes_", None)
    if classes is None:
        loss = _regression_loss(forest.criterion, forest.n_outputs_)
    elif forest.n_outputs_ > 1:
        raise unsupported("a classifier with several outputs", "a loss here has one label for each row")
    else:
        loss = _classification_loss(classes)
    trees = read_trees(_parse(forest, n_estimators=len(forest.estimators_)))
    if classes is not None and len(classes) == 2:
        trees = [dataclasses.replace(tree, values=tree.values[:, 1:]) for tree in trees]
    first = forest.estimators_[0]
    return Source(
        trees=trees,
        loss=loss,
        classes=classes,
        names=names,
        categories=[None] * forest.n_features_in_,
        precision="float32",
        tree_settings=_tree_settings(first) | {"random_thresholds": first.splitter == "random"},
        kind="bagging" if forest.bootstrap else "replicate",
    )


def _read_booster(booster: Any, names: tuple[Any, ...] | None) -> Source:
    from sklearn.dummy import DummyClassifier, DummyRegressor

    init, classes = booster.init_, getattr(booster, "classes_", None)
    is_prior = isinstance(init, DummyClassifier) and init.strategy == "prior"
    if not (is_prior or isinstance(init, str | DummyRegressor)):
        raise unsupported(f"a booster with init={type(init).__name__}", "its initial scores must be constant")
    if classes is not None:
        loss = losses.exponential() if booster.loss == "exponential" else _classification_loss(classes)
    elif booster.loss == "huber":
        # The threshold is a quantile of the residuals. This is the last round's.
        loss = losses.huber(max(booster._loss.closs.delta, float(np.finfo(np.float32).tiny)))
    else:
        loss = _regression_loss(booster.loss, level=booster.alpha)
    parsed = _parse(booster, n_estimators=len(booster.estimators_))
    return Source(
        trees=list(map(_with_missing_to_heavier_child, read_trees(parsed))),
        loss=loss,
        classes=classes,
        names=names,
        categories=[None] * booster.n_features_in_,
        precision="float32",
        tree_settings=_tree_settings(booster.estimators_[0, 0]),
        start=_start(parsed),
        learning_rate=booster.learning_rate,
        step_sizes=np.full(booster.estimators_.shape, float(booster.learning_rate)),
    )


def _read_histogram_booster(booster: Any, names: tuple[Any, ...] | None) -> Source:
    classes = getattr(booster, "classes_", None)
    if not isinstance(booster.loss, str):
        raise unsupported(f"scikit-learn's loss {type(booster.loss).__name__}", "name the loss by a string")
    loss = _regression_loss(booster.loss, level=booster.quantile) if classes is None else _classification_loss(classes)

    # Only the private encoder has the categories. Treelite takes them for integers, so it gets a copy with their codes.
    categories: list[Categories | None] = [None] * booster.n_features_in_
    preprocessor = copy.deepcopy(booster._preprocessor)
    if preprocessor is not None:
        encoder = preprocessor.named_transformers_["encoder"]
        for position, levels in zip(np.flatnonzero(booster.is_categorical_), encoder.categories_, strict=True):
            categories[position] = Categories.in_order([level for level in levels.tolist() if level == level])
        encoder.categories_ = [np.arange(len(levels)) for levels in encoder.categories_]
    parsed = _parse(booster, _preprocessor=preprocessor)
    return Source(
        trees=list(map(_without_nan_thresholds, read_trees(parsed))),
        loss=loss,
        classes=classes,
        names=names,
        categories=categories,
        precision="float64",
        tree_settings={
            "max_depth": booster.max_depth,
            "max_leaves": booster.max_leaf_nodes,
            "min_leaf_weight": booster.min_samples_leaf,
            "l2": booster.l2_regularization,
        },
        splits_at_values=True,
        start=_start(parsed),
        learning_rate=booster.learning_rate,
        step_sizes=np.full((booster.n_iter_, loss.n_scores), float(booster.learning_rate)),
    )


def _parse(estimator: Any, **attributes: Any) -> Any:
    """Treelite's model of a copy with other `attributes`. It trusts `n_estimators`, which early stopping leaves."""
    import treelite

    estimator = copy.copy(estimator)
    vars(estimator).update(attributes)
    return treelite.sklearn.import_model(estimator)


def _start(parsed: Any) -> np.ndarray:
    return np.array(parsed.get_header_accessor().get_field("base_scores"))


def _classification_loss(classes: np.ndarray) -> Loss:
    if len(classes) < 2:
        raise unsupported("a classifier of one class", "a loss here needs at least two")
    return losses.logistic() if len(classes) == 2 else losses.softmax(len(classes))


def _regression_loss(name: str, n_outputs: int = 1, level: float = 0.5) -> Loss:
    targets = np.zeros((1, n_outputs) if n_outputs > 1 else 1)
    match name:
        case "squared_error" | "friedman_mse":
            return losses.squared_error().for_targets(targets)
        case "absolute_error":
            return losses.absolute_error().for_targets(targets)
        case "quantile":
            return losses.quantile(level)
        case "gamma":
            return losses.gamma()
        case "poisson" if n_outputs == 1:
            return losses.poisson()
    outputs = f" with {n_outputs} outputs" if n_outputs > 1 else ""
    raise unsupported(f"scikit-learn's loss {name!r}{outputs}", "no loss here matches it")


def _tree_settings(tree: Any) -> dict[str, Any]:
    min_rows = tree.min_samples_leaf
    return {
        "max_depth": tree.max_depth,
        "max_leaves": tree.max_leaf_nodes,
        "min_leaf_weight": min_rows if min_rows >= 1 else min_rows * tree.tree_.weighted_n_node_samples[0],
        "max_features": None if tree.max_features_ >= tree.n_features_in_ else int(tree.max_features_),
    }


def _without_nan_thresholds(tree: SourceTree) -> SourceTree:
    """Between two infinite training values the threshold is NaN, which sends every number right."""
    is_nan = np.isnan(tree.threshold)
    is_nan[list(tree.code_sets)] = False
    return dataclasses.replace(
        tree,
        left=np.where(is_nan, tree.right, tree.left),
        right=np.where(is_nan, tree.left, tree.right),
        threshold=np.where(is_nan, np.inf, tree.threshold),
        missing_right=tree.missing_right ^ is_nan,
    )


def _with_missing_to_heavier_child(tree: SourceTree) -> SourceTree:
    """`GradientBoosting` refuses NaN, so it takes the route that it would in a tree fitted here."""
    return dataclasses.replace(tree, missing_right=tree.weights[tree.right] > tree.weights[tree.left])
