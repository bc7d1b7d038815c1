"""Test error on public data beside scikit-learn, LightGBM and XGBoost, at equal settings.

The folder holds NAME.csv.gz with a header and the column `target`, and splits/spambase_test_indicator.csv.gz.
Text columns become integer codes, the same for every library. Error is the share misclassified, or the RMSE.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from common import print_header, print_row, print_setup
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from xgboost import XGBClassifier, XGBRegressor

import jaxens as je

CLASSIFIES = {
    "spambase": True,
    "california": False,
    "letter": True,
    "adult": True,
    "bike_hourly": False,
    "diamonds": False,
}
LEADING_TRAINING_ROWS = {"adult": 32_561, "letter": 16_000}


class Task:
    def __init__(self, folder, name):
        frame = pd.read_csv(folder / f"{name}.csv.gz")
        target = frame.pop("target")
        for column in frame.select_dtypes(exclude="number"):
            frame[column] = frame[column].astype("category").cat.codes.where(frame[column].notna())
        self.classifies = CLASSIFIES[name]
        X = frame.to_numpy(np.float32)
        y = np.unique(target, return_inverse=True)[1] if self.classifies else target.to_numpy(float)
        if name == "spambase":
            is_test = pd.read_csv(folder / "splits/spambase_test_indicator.csv.gz").iloc[:, 0].to_numpy() == 1
        elif name in LEADING_TRAINING_ROWS:
            is_test = np.arange(len(X)) >= LEADING_TRAINING_ROWS[name]
        else:
            is_test = np.random.default_rng(0).permutation(len(X)) < len(X) // 5
        self.train, self.test = (X[~is_test], y[~is_test]), (X[is_test], y[is_test])

    def error(self, predict):
        predictions, y = predict(self.test[0]), self.test[1]
        return np.mean(predictions != y) if self.classifies else np.sqrt(np.mean((predictions - y) ** 2))

    def error_of_ours(self, learner, seed=0):
        if not self.classifies:
            return self.error(je.fit(jax.random.key(seed), learner, *self.train))
        loss = je.losses.logistic() if self.train[1].max() == 1 else je.losses.softmax()
        model = je.fit(jax.random.key(seed), learner, *self.train, loss=loss)
        return self.error(lambda X: je.predict_labels(model, X))

    def error_of_peer(self, classifier, regressor, **settings):
        return self.error((classifier if self.classifies else regressor)(**settings).fit(*self.train).predict)


def forest_errors(task, seeds):
    drawn, peers_drawn = ("sqrt", "sqrt") if task.classifies else ("third", 1 / 3)
    peer = {"n_estimators": 100, "max_features": peers_drawn, "n_jobs": -1}
    errors = [
        (
            task.error_of_ours(je.random_forest(n_members=100, max_features=drawn), seed),
            task.error_of_peer(RandomForestClassifier, RandomForestRegressor, random_state=seed, **peer),
        )
        for seed in range(seeds)
    ]
    return np.mean(errors, 0)


def boosting_errors(task):
    """Each library's limit on a leaf is set to one row. `l2` is 1 in each library's own unit."""
    peer = {"n_estimators": 200, "learning_rate": 0.1, "max_depth": 6, "reg_lambda": 1, "min_child_weight": 1e-3}
    return (
        task.error_of_ours(je.gradient_boosting(n_rounds=200, learning_rate=0.1, max_depth=6, l2=1, min_leaf_weight=1)),
        task.error_of_peer(LGBMClassifier, LGBMRegressor, num_leaves=64, min_child_samples=1, verbose=-1, **peer),
        task.error_of_peer(XGBClassifier, XGBRegressor, **peer),
    )


def compare(tasks, errors_of, *peers):
    print_header("data", "jaxens", *peers, "over best peer")
    ratios = []
    for name, task in tasks.items():
        ours, *others = errors_of(task)
        ratios.append(ours / min(others))
        cells = [f"{error:.2%}" if task.classifies else f"{error:.5g}" for error in (ours, *others)]
        print_row(name, *cells, f"{ratios[-1]:.3f}")
    print_row("mean", *[""] * (1 + len(peers)), f"{np.mean(ratios):.3f}")


def spambase(task, seeds):
    print_header("spambase, 500 trees", "jaxens", "published")
    for name, learner, published in (
        ("forest", je.random_forest(n_members=500), "4.88%"),
        ("bagging", je.bagging(je.tree(), n_members=500), "5.4%"),
    ):
        print_row(name, f"{np.mean([task.error_of_ours(learner, seed) for seed in range(seeds)]):.2%}", published)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--sets", nargs="+", choices=list(CLASSIFIES), default=list(CLASSIFIES))
    parser.add_argument("--seeds", type=int, default=3, help="how many fits each forest's error averages")
    args = parser.parse_args()
    print_setup("lightgbm", "scikit-learn")
    tasks = {name: Task(args.data, name) for name in args.sets}
    compare(tasks, lambda task: forest_errors(task, args.seeds), "scikit-learn")
    compare(tasks, boosting_errors, "LightGBM", "XGBoost")
    if "spambase" in tasks:
        spambase(tasks["spambase"], args.seeds)
