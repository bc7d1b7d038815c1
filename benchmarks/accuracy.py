"""Accuracy on public data beside other libraries: all at their defaults, and then all at equal settings.

tasks.py describes the folder of data.
"""

import argparse
from pathlib import Path

import defaults
import numpy as np
from common import plain_boosting, print_header, print_row, print_setup
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from tasks import Task
from xgboost import XGBClassifier, XGBRegressor

import jaxens as je

SETS = "spambase", "california", "letter", "adult", "bike_hourly", "diamonds"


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
        task.error_of_ours(plain_boosting(n_rounds=200, learning_rate=0.1, max_depth=6, l2=1, min_leaf_weight=1)),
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


def at_equal_settings(folder, names, seeds):
    """Error is the share misclassified, or the RMSE."""
    tasks = {name: Task(folder, name) for name in names}
    compare(tasks, lambda task: forest_errors(task, seeds), "scikit-learn")
    compare(tasks, boosting_errors, "LightGBM", "XGBoost")
    if "spambase" in tasks:
        spambase(tasks["spambase"], seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--sets", nargs="+", choices=defaults.SETS, help="by default, each part has its own")
    parser.add_argument("--only", choices=["defaults", "equal"])
    parser.add_argument("--seeds", type=int, default=3, help="how many fits each forest's error averages")
    args = parser.parse_args()
    print_setup("lightgbm", "sklearn")
    if args.only != "equal":
        defaults.compare(args.data, args.sets or defaults.SETS)
    if args.only != "defaults":
        at_equal_settings(args.data, args.sets or SETS, args.seeds)
