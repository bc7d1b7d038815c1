"""Fit and prediction times on CPU beside LightGBM, XGBoost and scikit-learn, with binning and every core."""

import argparse
import os
import resource
import subprocess
import sys

import jax
import numpy as np
from common import make_data, print_header, print_row, print_setup, race

import jaxens as je


def fitter(learner, X, y, loss=None):
    return lambda: je.fit(jax.random.key(0), learner, X, y, loss=loss)


def report(work, times, quality, first_calls):
    fastest_peer = min(seconds for name, seconds in times.items() if name != "jaxens")
    for name, seconds in times.items():
        ours = name == "jaxens"
        extra = f"{first_calls[name] - seconds:.1f}" if ours else ""
        ratio = f"{seconds / fastest_peer:.2f}" if ours else ""
        print_row(work if ours else "", name, f"{seconds:.3g}", extra, ratio, quality.get(name, ""))


def boosting(n_rows, repeats):
    from lightgbm import LGBMClassifier
    from sklearn.metrics import log_loss
    from xgboost import XGBClassifier

    (X, y), (X_test, y_test) = make_data(n_rows), make_data(100_000, seed=1)
    shared = {"n_estimators": 100, "max_depth": 6, "learning_rate": 0.1, "reg_lambda": 1, "n_jobs": os.cpu_count()}
    contenders = {
        "jaxens": fitter(je.gradient_boosting(n_rounds=100, max_depth=6), X, y, je.losses.logistic()),
        "LightGBM": lambda: LGBMClassifier(num_leaves=64, verbose=-1, **shared).fit(X, y),
        "XGBoost": lambda: XGBClassifier(**shared).fit(X, y),
    }
    models, first_fits, fit_times = race(contenders, repeats)
    predictors = {
        "jaxens": lambda: je.predict(models["jaxens"], X_test),
        "LightGBM": lambda: models["LightGBM"].booster_.predict(X_test),
        "XGBoost": lambda: models["XGBoost"].get_booster().inplace_predict(X_test),
    }
    predictions, first_predictions, predict_times = race(predictors, 3 * repeats)
    quality = {name: f"log loss {log_loss(y_test, p):.4f}" for name, p in predictions.items()}
    report(f"boost 100 trees of depth 6, {n_rows:,} x 28", fit_times, quality, first_fits)
    report("predict 100,000 rows with them", predict_times, {}, first_predictions)


def forest(n_rows, repeats):
    from sklearn.ensemble import RandomForestClassifier

    (X, y), (X_test, y_test) = make_data(n_rows), make_data(20_000, seed=1)
    contenders = {
        "jaxens": fitter(je.random_forest(n_members=100), X, y, je.losses.logistic()),
        "scikit-learn": lambda: RandomForestClassifier(100, n_jobs=-1, random_state=0).fit(X, y),
    }
    models, first_fits, fit_times = race(contenders, repeats)
    predictors = {
        "jaxens": lambda: je.predict_labels(models["jaxens"], X_test),
        "scikit-learn": lambda: models["scikit-learn"].predict(X_test),
    }
    labels, first_predictions, predict_times = race(predictors, repeats)
    quality = {name: f"error {np.mean(each != y_test):.4f}" for name, each in labels.items()}
    report(f"forest of 100 full trees, {n_rows:,} x 28", fit_times, quality, first_fits)
    report("predict 20,000 rows with it", predict_times, {}, first_predictions)


def memory(n_rows):
    """Runs in a process of its own, so that the peak is this fit's."""
    jax.block_until_ready(fitter(je.gradient_boosting(), *make_data(n_rows), je.losses.logistic())())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\nBoosting {n_rows:,} x 28: the process peaked at {peak / 1e9:.2f} GB, data and compiler included.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["boosting", "forest", "memory"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the numbers of training rows")
    args = parser.parse_args()
    if args.only == "memory":
        memory(int(1_000_000 * args.scale))
        sys.exit()
    print_setup("lightgbm", "scikit-learn")
    if args.only is None:
        # First, because a child inherits its parent's peak.
        subprocess.run([sys.executable, __file__, "--only=memory", f"--scale={args.scale}"], check=True)
    print_header("work", "library", "seconds", "first call, extra", "over fastest peer", "test")
    if args.only != "forest":
        boosting(int(200_000 * args.scale), args.repeats)
    if args.only != "boosting":
        jax.clear_caches()
        forest(int(20_000 * args.scale), args.repeats)
