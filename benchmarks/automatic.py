"""auto() at three efforts, beside default boosters and AutoGluon, which needs the `autogluon` extra.

Each NAME.csv.gz in the folder has a header and the column `target`, which is a class if it is text. A random quarter of
the rows is the test set. The error is the log loss or the RMSE. The seconds to fit and predict include compilation.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from common import print_header, print_row, print_setup, timed
from defaults import ours, peers
from tasks import FrameTask

import jaxens as je

BOOSTERS = "LightGBM", "XGBoost", "CatBoost"
EFFORTS = {f"effort={effort}": effort for effort in (0.25, 1, 4)}
AUTOGLUON_SECONDS = 60
# Compilation puts the efforts close together in the plot, so their labels go to different sides.
LABEL_OFFSETS = {"effort=1": (0, -14), "effort=4": (27, -3)}


def autogluon():
    import torch  # noqa: F401  AutoGluon would import it on the clock.
    from autogluon.tabular import TabularPredictor

    def predict(task):
        (train, test), y = task.frames, task.train[1]
        kind = "regression" if not task.classifies else "binary" if y.max() == 1 else "multiclass"
        with tempfile.TemporaryDirectory() as folder:
            metric = "log_loss" if task.classifies else "root_mean_squared_error"
            model = TabularPredictor("target", problem_type=kind, eval_metric=metric, path=folder, verbosity=0).fit(
                train.assign(target=y),
                hyperparameters={"GBM": {}, "XGB": {}, "CAT": {}, "NN_TORCH": {}},
                num_bag_folds=8,
                num_stack_levels=0,
                time_limit=AUTOGLUON_SECONDS,
                ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
            )
            return model.predict_proba(test) if task.classifies else model.predict(test)

    return predict


def error_and_seconds(predict, task):
    jax.clear_caches()
    predictions, seconds = timed(lambda: predict(task))
    return task.test_loss(np.asarray(predictions)), seconds


def compare(paths, contenders):
    """Two tables, with a row for each data set and a column for each contender: errors and seconds."""
    print_header("data", "training rows", *contenders)
    errors, seconds = (pd.DataFrame(columns=list(contenders), dtype=float) for _ in range(2))
    for path in paths:
        task, name = FrameTask(path), path.name.removesuffix(".csv.gz")
        runs = [error_and_seconds(predict, task) for predict in contenders.values()]
        errors.loc[name], seconds.loc[name] = zip(*runs, strict=True)
        print_row(name, f"{len(task.train[1]):,}", *(f"{error:.5g} ({time:.1f} s)" for error, time in runs))
    return errors, seconds


def summarize(errors, title, baseline):
    print_header(f"error over {title}", "median", "geometric mean", "worst", "wins")
    for name in errors.columns.difference([*BOOSTERS, title], sort=False):
        ratios = errors[name] / baseline
        averages = (f"{average:.3f}" for average in (ratios.median(), np.exp(np.log(ratios).mean())))
        print_row(name, *averages, f"{ratios.max():.3f} ({ratios.idxmax()})", f"{(ratios < 1).sum()} of {len(ratios)}")


def plot(ratios, seconds, path):
    from matplotlib.figure import Figure

    averages, seconds = {"median": ratios.median(), "geometric mean": np.exp(np.log(ratios).mean())}, seconds.median()
    efforts = ratios.columns.intersection(EFFORTS, sort=False)
    others = ratios.columns.intersection(["AutoGluon", "CatBoost"])
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, (title, errors) in zip(figure.subplots(1, 2, sharey=True), averages.items(), strict=True):
        axes.axhline(1, color="0.8", linewidth=1)
        axes.plot(seconds[efforts], errors[efforts], "o-")
        axes.plot(seconds[others], errors[others], "s", color="0.4")
        for name in (*efforts, *others):
            offset = LABEL_OFFSETS.get(name, (0, 7))
            axes.annotate(name, (seconds[name], errors[name]), offset, textcoords="offset points", ha="center")
        axes.margins(0.15)
        axes.set(title=title, xlabel="median seconds to fit and predict")
    figure.supylabel("error over the best booster's", fontsize="medium")
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--sets", nargs="+", help="their names; by default all")
    parser.add_argument("--without", nargs="+", default=[], choices=[*EFFORTS, "AutoGluon"], help="whom to leave out")
    parser.add_argument("--plot", type=Path, help="a file for the plot of error against time")
    args = parser.parse_args()
    contenders = {name: ours(je.auto(effort=effort)) for name, effort in EFFORTS.items() if name not in args.without}
    if "AutoGluon" not in args.without:
        contenders["AutoGluon"] = autogluon()
    contenders |= {name: predict for name, predict in peers().items() if name in BOOSTERS}
    print_setup("lightgbm", "xgboost", "catboost", *(["autogluon.tabular"] if "AutoGluon" in contenders else []))
    paths = [args.data / f"{name}.csv.gz" for name in args.sets] if args.sets else sorted(args.data.glob("*.csv.gz"))
    errors, seconds = compare(paths, contenders)
    best_booster = errors[list(BOOSTERS)].min(axis=1)
    summarize(errors, "the best booster", best_booster)
    if "AutoGluon" in contenders:
        summarize(errors, "AutoGluon", errors["AutoGluon"])
    if args.plot:
        plot(errors.div(best_booster, axis=0), seconds, args.plot)
