"""How far imported models are from their libraries, and the time to predict beside LightGBM.

tasks.py describes the folder of data. A difference is the largest over the rows, relative to the largest prediction if
that is above 1.
"""

import argparse
from pathlib import Path

import lightgbm
import numpy as np
import xgboost
from common import print_header, print_row, print_setup, race, timed
from sklearn import ensemble
from tasks import Task

import jaxens as je

SETS = "adult", "letter", "ames"
N_SHAP_ROWS = 200


def with_categories(task):
    """The training and test frames, with the same categorical dtypes."""
    train, test = task.frames
    dtypes = train.select_dtypes(exclude="number").astype("category").dtypes.to_dict()
    test = test.assign(**{name: test[name].where(test[name].isin(dtype.categories)) for name, dtype in dtypes.items()})
    return train.astype(dtypes), test.astype(dtypes)


def sources(task, n_rounds):
    """Each library's fitted estimator, and the test rows in the form that it takes."""
    kind = "Classifier" if task.classifies else "Regressor"
    frames, codes = with_categories(task), (task.train[0], task.test[0])
    filled = tuple(np.nan_to_num(each, nan=-1) for each in codes)
    if task.loss.n_scores > 1:
        # A round has a tree for each class.
        n_rounds //= 4
    contenders = {
        "LightGBM": (getattr(lightgbm, f"LGBM{kind}")(n_estimators=n_rounds, reg_lambda=1, verbose=-1), frames),
        "XGBoost": (getattr(xgboost, f"XGB{kind}")(n_estimators=n_rounds, enable_categorical=True), frames),
        "HistGradientBoosting": (getattr(ensemble, f"HistGradientBoosting{kind}")(max_iter=n_rounds // 5 + 1), frames),
        "GradientBoosting": (getattr(ensemble, f"GradientBoosting{kind}")(n_estimators=n_rounds // 20 + 1), filled),
        "RandomForest": (getattr(ensemble, f"RandomForest{kind}")(n_rounds // 5 + 1), codes),
        "ExtraTrees": (getattr(ensemble, f"ExtraTrees{kind}")(n_rounds // 5 + 1), codes),
    }
    for name, (estimator, (train, test)) in contenders.items():
        yield name, estimator.set_params(random_state=0).fit(train, task.train[1]), test


def predict(estimator, X):
    if not hasattr(estimator, "predict_proba"):
        return estimator.predict(X)
    probabilities = estimator.predict_proba(X)
    return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities


def difference(ours, theirs):
    return f"{abs(ours - theirs).max() / max(abs(theirs).max(), 1):.0e}"


def thresholds_of(estimator):
    """The library's own numeric splits, as pairs of a column's position and a threshold."""
    if isinstance(estimator, lightgbm.LGBMModel):
        nodes = [tree["tree_structure"] for tree in estimator.booster_.dump_model()["tree_info"]]
        for node in nodes:
            nodes += [node[side] for side in ("left_child", "right_child") if side in node]
        return [(node["split_feature"], node["threshold"]) for node in nodes if node.get("decision_type") == "<="]
    if isinstance(estimator, xgboost.XGBModel):
        booster = estimator.get_booster()
        splits = booster.trees_to_dataframe().dropna(subset="Split")
        return list(zip(map(booster.feature_names.index, splits.Feature), splits.Split, strict=True))
    if hasattr(estimator, "estimators_"):
        trees = [each.tree_ for each in np.ravel(estimator.estimators_)]
        return [pair for tree in trees for pair in zip(tree.feature, tree.threshold, strict=True) if pair[0] >= 0]
    nodes = np.concatenate([tree.nodes for trees in estimator._predictors for tree in trees])
    nodes = nodes[(nodes["is_leaf"] | nodes["is_categorical"]) == 0]
    columns = np.arange(estimator.n_features_in_)
    if estimator.is_categorical_ is not None:
        # Its trees see the categorical columns first.
        columns = np.argsort(~estimator.is_categorical_, kind="stable")
    return list(zip(columns[nodes["feature_idx"]], nodes["num_threshold"], strict=True))


def on_thresholds(estimator, X):
    """The rows, with each value of a numeric column replaced by one of that column's thresholds, in float64."""
    rng, (columns, thresholds) = np.random.default_rng(0), np.array(thresholds_of(estimator)).T
    X = X.astype(float) if isinstance(X, np.ndarray) else X.copy()
    is_finite = abs(thresholds) < 1e38
    for column in np.unique(columns[is_finite]).astype(int):
        values = rng.choice(thresholds[is_finite & (columns == column)], len(X))
        if isinstance(X, np.ndarray):
            X[:, column] = values
        else:
            X.isetitem(column, values)
    return X


def shap_difference(estimator, model, X):
    contributions = estimator.predict(X, pred_contrib=True).reshape(len(X), -1, X.shape[1] + 1)
    return difference(je.explain.shap_values(model, X).values, contributions[..., :-1].swapaxes(1, 2).squeeze())


def timings(estimator, X, repeats):
    model, import_time = timed(lambda: je.import_model(estimator))
    _, first, later = race({"ours": lambda: model(X), "LightGBM": lambda: estimator.booster_.predict(X)}, repeats)
    return [f"{1000 * each:,.1f}" for each in (import_time, first["ours"], later["ours"], later["LightGBM"])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--rounds", type=int, default=100, help="scikit-learn and letter get fewer")
    parser.add_argument("--repeats", type=int, default=5, help="how many timed calls each median is of")
    args = parser.parse_args()
    print_setup("treelite", "lightgbm", "xgboost", "sklearn")
    print_header("data", "source", "test rows", "on thresholds", "SHAP")
    times = []
    for data in SETS:
        for name, estimator, X in sources(Task(args.data, data), args.rounds):
            if name == "LightGBM":
                times.append([data, f"{len(X):,}", *timings(estimator, X, args.repeats)])
            model = je.import_model(estimator)
            differences = [
                difference(model(rows), predict(estimator, rows)) for rows in (X, on_thresholds(estimator, X))
            ]
            shap = shap_difference(estimator, model, X[:N_SHAP_ROWS]) if name == "LightGBM" else ""
            print_row(data, name, *differences, shap)
    print_header("data", "rows", "import, ms", "first call, ms", "later calls, ms", "LightGBM, ms")
    for row in times:
        print_row(*row)
