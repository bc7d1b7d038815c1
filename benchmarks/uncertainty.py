"""Predicted distributions beside NGBoost, the coverage of intervals, and survival beside XGBoost."""

import argparse
from contextlib import redirect_stdout
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from common import plain_boosting, print_header, print_row, print_setup, timed
from ngboost import NGBRegressor
from scipy import stats
from tasks import Task, tenths
from xgboost import XGBRegressor

import jaxens as je

KEY = jax.random.key(0)
# NGBoost keeps its defaults, trees of depth 3 at a rate of 0.01. Both stop on a fifth of the training rows.
MOST_ROUNDS, PATIENCE = 2000, 50
DISTRIBUTIONAL = plain_boosting(n_rounds=MOST_ROUNDS, learning_rate=0.05, max_depth=4, subsample=0.5, patience=PATIENCE)


def distributions(args):
    print_header("data", "jaxens", "NGBoost", "jaxens, s", "NGBoost, s", "times faster", "first call, extra s")
    for name in "concrete", "energy", "yacht", "power_plant":
        task, indicators = Task(args.data, name), pd.read_csv(args.data / f"splits/{name}_test_indicator.csv.gz")
        runs = np.array([one_split(task, is_test == 1) for is_test in indicators.to_numpy().T[: args.splits]])
        (ours, theirs, seconds, peer_seconds), extra = runs[:, :4].mean(0), runs[0, 4] - runs[0, 2]
        print_row(
            name,
            *(f"{each:.3f}" for each in (ours, theirs, seconds)),
            *(f"{each:.1f}" for each in (peer_seconds, peer_seconds / seconds, extra)),
        )


def one_split(task, is_test):
    rest = np.random.default_rng(0).permutation(np.flatnonzero(~is_test))
    stop, train, test = ((task.X[rows], task.y[rows]) for rows in (*np.split(rest, [len(rest) // 5]), is_test))

    def fit_ours():
        return je.fit(KEY, DISTRIBUTIONAL, *train, loss=je.losses.normal(), validation=stop)

    first, (model, seconds) = timed(fit_ours)[1], timed(fit_ours)
    peer = NGBRegressor(n_estimators=MOST_ROUNDS, early_stopping_rounds=PATIENCE, verbose=False, random_state=0)
    # NGBoost prints a line for each fit, even when it is not verbose, and that would break up the table.
    with redirect_stdout(None):
        peer_seconds = timed(lambda: peer.fit(*train, *stop))[1]
    theirs = peer.pred_dist(test[0], max_iter=peer.best_val_loss_itr + 1).params
    losses = (
        -stats.norm.logpdf(test[1], *each).mean() for each in (model(test[0]).T, (theirs["loc"], theirs["scale"]))
    )
    return *losses, seconds, peer_seconds, first


def intervals(args):
    print_header("data", "90% intervals", "coverage", "mean width")
    for name in "california", "diamonds":
        task = Task(args.data, name)
        (X, y), (X_new, y_new) = task.train, task.test
        is_held = np.random.default_rng(0).random(len(X)) < 0.2
        part, whole = (je.fit(KEY, je.quantile_forest(), X, y, weights=each) for each in (~is_held, None))
        forest = je.fit(KEY, je.random_forest(), X[~is_held], y[~is_held])
        methods = {
            "a quantile forest's own": je.predict_quantiles(whole, X_new, [0.05, 0.95]),
            "split, around a forest": je.split_conformal(forest, X[is_held], y[is_held])(X_new),
            "split, around a quantile forest": je.split_conformal(part, X[is_held], y[is_held])(X_new),
            "jackknife+ of a forest": je.jackknife_plus(task.fit(je.random_forest()), X, y)(X_new),
        }
        for method, ends in methods.items():
            covered = (ends[:, 0] <= y_new) & (y_new <= ends[:, 1])
            print_row(name, method, f"{covered.mean():.1%}", f"{np.diff(ends).mean():.4g}")


def survival(args):
    task = Task(args.data, "gbsg2")
    X, event, time = task.X[:, :-1], task.X[:, -1] == 1, task.y

    def ours(learner):
        return lambda train: je.fit(KEY, learner, X, (time, event), loss=je.losses.cox(), weights=train)

    peer = XGBRegressor(objective="survival:cox", n_estimators=100, learning_rate=0.05, max_depth=3)
    fits = {
        "boosting": ours(plain_boosting(learning_rate=0.05, max_depth=3)),
        "XGBoost": lambda train: peer.fit(X[train], np.where(event, time, -time)[train]).predict,
        "forest": ours(je.random_forest()),
        "linear": ours(je.linear()),
    }
    tests = [ids == fold for ids in tenths(len(X), 3) for fold in range(10)]
    print_header("gbsg2", *fits)
    scores = ([concordance(fit(~test)(X[test]), time[test], event[test]) for test in tests] for fit in fits.values())
    print_row("concordance", *(f"{np.mean(each):.3f}" for each in scores))


def concordance(risk, time, event):
    fails_first = event[:, None] & (time[:, None] < time[None])
    return (np.sign(np.subtract.outer(risk, risk))[fails_first].mean() + 1) / 2


if __name__ == "__main__":
    parts = {part.__name__: part for part in (distributions, intervals, survival)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder as tasks.py describes")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--splits", type=int, default=20, help="how many of the standard splits")
    args = parser.parse_args()
    print_setup("ngboost", "xgboost")
    for name in args.only:
        parts[name](args)
