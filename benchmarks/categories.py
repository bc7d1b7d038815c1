"""What a categorical column of noise costs, and the error on tables whose categories are real, beside LightGBM.

tasks.py describes the folder of data.
"""

import argparse
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from common import print_header, print_row, print_setup
from lightgbm import LGBMRegressor

import jaxens as je

SETS = "ames", "flights", "more/loan_rates"
MAX_ROWS = 15_000
# Rows, levels, and the standard deviation of the noise in the target.
NOISE_CASES = (2000, 20, 1.0), (2000, 150, 1.0), (2000, 150, 0.3)


def ours(learner):
    return lambda X, y, seed: je.fit(jax.random.key(seed), learner, X, y)


def lightgbm(X, y, seed):
    return LGBMRegressor(verbose=-1, n_jobs=1, random_state=seed).fit(X, y).predict


CONTENDERS = {
    "gradient_boosting()": ours(je.gradient_boosting()),
    "booster, level_smoothing=0": ours(je.gradient_boosting(level_smoothing=0)),
    "random_forest(n_members=30)": ours(je.random_forest(n_members=30)),
    "forest, level_smoothing=0": ours(je.random_forest(n_members=30, level_smoothing=0)),
    "LightGBM": lightgbm,
}


def squared_errors(X, y, is_test, seed):
    models = (fit(X[~is_test], y[~is_test], seed) for fit in CONTENDERS.values())
    return np.array([np.mean((np.asarray(predict(X[is_test])) - y[is_test]) ** 2) for predict in models])


def cost_of_noise(n_rows, n_levels, noise, seed):
    """The test squared error with a column of noise, over that without it."""
    rng, n_all = np.random.default_rng(100 + seed), n_rows + 5000
    X = pd.DataFrame(rng.normal(size=(n_all, 5))).add_prefix("x")
    y = (X.x0 + np.sin(2 * X.x1) + X.x2 * X.x3 / 2).to_numpy() + rng.normal(0, noise, n_all)
    with_noise = X.assign(level=pd.Categorical(rng.integers(0, n_levels, n_all)))
    is_test = np.arange(n_all) >= n_rows
    return squared_errors(with_noise, y, is_test, seed) / squared_errors(X, y, is_test, seed)


def cross_validated_rmse(path, n_folds=5):
    X = pd.read_csv(path).sample(frac=1, random_state=0)[:MAX_ROWS]
    y = X.pop("target").to_numpy(float)
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude="number"), "category"))
    fold_of_row = np.arange(len(X)) % n_folds
    return np.sqrt(np.mean([squared_errors(X, y, fold_of_row == fold, fold) for fold in range(n_folds)], 0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the folder of data sets; without it, only the noise is measured")
    parser.add_argument("--seeds", type=int, default=3, help="how many synthetic tables each ratio averages")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*commonest")
    print_setup("lightgbm")
    if args.data:
        print_header("data", *CONTENDERS)
        for name in SETS:
            print_row(name, *(f"{error:.5g}" for error in cross_validated_rmse(args.data / f"{name}.csv.gz")))
    print_header("rows", "levels", "noise in y", *CONTENDERS)
    for case in NOISE_CASES:
        ratios = np.mean([cost_of_noise(*case, seed) for seed in range(args.seeds)], 0)
        print_row(*case, *(f"{ratio:.2f}" for ratio in ratios))
