"""Fit and prediction times on CPU beside LightGBM, XGBoost, CatBoost and scikit-learn, with binning and every core."""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from boosters import LIBRARIES
from common import make_data, print_header, print_row, print_setup, race, sweep_inputs, sweep_loss, timed
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.metrics import log_loss
from tasks import SyntheticTask, Task

import jaxens as je

# For each library, the most rounds and the quickest settings found by trial. LightGBM's defaults compete as well.
QUICK_ON_MANY_ROWS = {
    "jaxens": (30, {"learning_rate": 0.9, "n_bins": 31, "max_depth": 8, "search_fraction": 0.1}),
    "LightGBM": (30, {"learning_rate": 0.8, "max_bin": 63}),
    "XGBoost": (40, {"learning_rate": 0.5, "max_bin": 63}),
    "CatBoost": (30, {"learning_rate": 0.9, "border_count": 63, "subsample": 0.1, "leaf_estimation_iterations": 1}),
}
QUICK_ON_LETTER = {
    "jaxens": (100, {"learning_rate": 0.3, "max_depth": 8, "l2": 20, "sketch_size": 2}),
    "LightGBM": (100, {}),
    "XGBoost": (150, {}),
    "CatBoost": (600, {"learning_rate": 0.3}),
}


class Result(NamedTuple):
    """`seconds` and `losses` are by library."""

    work: str
    target: float | None
    seconds: dict
    first_call_extra: float
    losses: dict

    @property
    def fastest_peer(self):
        return min((name for name in self.seconds if name != "jaxens"), key=self.seconds.get)

    @property
    def ratio(self):
        return self.seconds["jaxens"] / self.seconds[self.fastest_peer]

    def cells(self):
        ours, *peers = self.seconds
        others = ", ".join(f"{name} {self.seconds[name]:.3g}" for name in sorted(peers, key=self.seconds.get))
        loss = f"{self.losses[ours] / self.losses[self.fastest_peer]:.3f}" if self.losses else ""
        timing = f"{self.seconds[ours]:.3g}", others, f"{self.ratio:.2f}", self.target or ""
        return self.work, *timing, loss, f"{self.first_call_extra:.1f}"


def contest(work, target, contenders, repeats, loss_of=None, n_calls=1):
    """Ours comes first. A contender makes `n_calls` calls, and `loss_of(name, result)` judges what it returns."""
    jax.clear_caches()
    results, first, seconds = race(contenders, repeats)
    losses = {name: loss_of(name, result) for name, result in results.items()} if loss_of else {}
    each = {name: total / n_calls for name, total in seconds.items()}
    return Result(work, target, each, first["jaxens"] - seconds["jaxens"], losses)


def synthetic_tasks(args, *sizes):
    for n_rows in (max(int(size * args.scale), 200) for size in sizes):
        yield f"{n_rows:,} x 28", SyntheticTask(n_rows)


def real_tasks(args, *names):
    return ((name, Task(args.data, name)) for name in names if args.data)


def loss_after(task, name, model, n_rounds):
    return task.test_loss(LIBRARIES[name].predict(model, task.test[0], n_rounds))


def boosting(args):
    for title, task in (*synthetic_tasks(args, 20_000, 200_000, 1_000_000), *real_tasks(args, "flights", "adult")):
        fits = {name: partial(library.fit, task, 100, **library.depth_6) for name, library in LIBRARIES.items()}
        yield contest(f"boost, {title}", 1.0, fits, args.repeats, partial(loss_after, task, n_rounds=100))


def time_to_loss(args):
    for title, task in synthetic_tasks(args, 1_000_000):
        yield race_to_loss(title, 0.7, task, QUICK_ON_MANY_ROWS, args.repeats)
    for title, task in real_tasks(args, "letter"):
        yield race_to_loss(title, 0.5, task, QUICK_ON_LETTER, args.repeats)


def race_to_loss(title, target, task, quick, repeats):
    """Each library's rounds are found first, untimed. A peer that never gets there is left out."""
    goal, rounds = loss_after(task, "LightGBM", LIBRARIES["LightGBM"].fit(task, 100), 100), {}
    for name, (most, settings) in quick.items():
        model = LIBRARIES[name].fit(task, most, **settings)
        loss = partial(loss_after, task, name, model)
        needed = next((n for n in range(1, most + 1, 1 + most // 200) if loss(n) <= goal), None)
        if needed or name in ("jaxens", "LightGBM"):
            rounds[name] = needed or most
    fits = {name: partial(LIBRARIES[name].fit, task, n, **quick[name][1]) for name, n in rounds.items()}
    return contest(
        f"reach LightGBM's loss, {title}",
        target,
        fits,
        repeats,
        lambda name, m: loss_after(task, name, m, rounds[name]),
    )


def forests(args):
    for title, task in (*synthetic_tasks(args, 20_000, 200_000), *real_tasks(args, "letter", "california")):
        n_trees = 100 if len(task.train[0]) < 100_000 else 20
        peer = RandomForestClassifier if task.classifies else RandomForestRegressor
        fits = {
            "jaxens": partial(task.fit, je.random_forest(n_members=n_trees)),
            "scikit-learn": partial(peer(n_trees, max_features="sqrt", n_jobs=-1, random_state=0).fit, *task.train),
        }
        yield contest(f"forest of {n_trees}, {title}", 0.5, fits, args.repeats, partial(forest_error, task))


def forest_error(task, name, model):
    if name != "jaxens":
        return task.error(model.predict)
    return task.error(partial(je.predict_labels, model) if task.classifies else model)


def prediction(args):
    ((_, task),) = synthetic_tasks(args, 200_000)
    models = {name: library.fit(task, 100, **library.depth_6) for name, library in LIBRARIES.items()}
    oblivious = task.fit(je.boosting(je.oblivious_tree(l2=1)))
    X, repeats, xgboost = task.test[0], 5 * args.repeats, models["XGBoost"].get_booster()
    calls = {"jaxens": partial(models["jaxens"], X), "XGBoost": partial(xgboost.inplace_predict, X)}
    yield contest("predict 100,000 rows", 0.7, calls, repeats, lambda _, p: task.test_loss(p))
    calls = {"jaxens": partial(oblivious, X), "CatBoost": partial(models["CatBoost"].predict_proba, X)}
    yield contest("the same, oblivious trees", 1.0, calls, repeats, lambda _, p: task.test_loss(p))

    calls = {
        "jaxens": partial(jax.jit(models["jaxens"].__call__), jnp.asarray(X[:1])),
        "LightGBM": partial(models["LightGBM"].booster_.predict, X[:1], num_threads=1),
        "XGBoost": partial(xgboost.inplace_predict, X[:1]),
        "CatBoost": partial(models["CatBoost"].predict_proba, X[0], thread_count=1),
    }
    in_a_row = {name: partial(call_often, call, 1000) for name, call in calls.items()}
    yield contest("predict one row", 0.5, in_a_row, repeats, n_calls=1000)
    negate = partial(call_often, partial(jax.jit(jnp.negative), jnp.zeros(1)), 1000)
    floor = {"jaxens": in_a_row["jaxens"], "a jitted negation": negate}
    yield contest("the same, beside JAX's own overhead", None, floor, repeats, n_calls=1000)


def call_often(call, n_calls):
    for _ in range(n_calls):
        np.asarray(call())


def sweep(args):
    X, y = make_data(2000)
    inputs = sweep_inputs(max(int(64 * args.scale), 1), len(X))

    def loss_of(library, rate, penalty, trains):
        task = argparse.Namespace(classifies=True, train=(X[trains], y[trains]))
        # Our penalty counts rows, whose curvature is about a quarter.
        settings = {"learning_rate": float(rate), "reg_lambda": float(penalty) / 4}
        model = library.fit(task, 100, **library.depth_6 | settings)
        return log_loss(y[~trains], library.predict(model, X[~trains], 100))

    def loop(fit_one, inputs):
        return np.array(list(map(fit_one, *inputs)))

    mapped, first_few = jax.jit(jax.vmap(partial(sweep_loss, X, y))), [each[:5] for each in inputs]
    sweeps = {
        "jaxens": partial(mapped, *first_few),
        "our own loop": partial(loop, partial(sweep_loss, X, y), first_few),
    }
    yield contest("5 folds by vmap", 1.0, sweeps, args.repeats)

    peers = {name: partial(loss_of, library) for name, library in LIBRARIES.items() if name != "jaxens"}
    fastest = min(peers, key=lambda name: timed(partial(loop, peers[name], first_few))[1])
    sweeps = {"jaxens": partial(mapped, *inputs), fastest: partial(loop, peers[fastest], inputs)}
    work = f"{len(inputs[0]) // 5} settings x 5 folds, 2,000 x 28"
    yield contest(work, 0.5, sweeps, 1, lambda _, losses: losses.reshape(-1, 5).mean(1).min())


def plot(results, path):
    figure, axes = plt.subplots(figsize=(8, 1 + 0.32 * len(results)), layout="constrained")
    names, ratios, targets = zip(*((each.work, each.ratio, each.target) for each in results), strict=True)
    colours = ["tab:blue" if ratio <= target else "tab:orange" for ratio, target in zip(ratios, targets, strict=True)]
    axes.barh(names, ratios, color=colours)
    for name, ratio, target in zip(names, ratios, targets, strict=True):
        axes.annotate(f"{ratio:.2f}", (max(ratio, target), name), (4, 0), textcoords="offset points", va="center")
    axes.margins(x=0.1)
    axes.scatter(targets, names, marker="|", s=300, color="black", label="target", zorder=3)
    axes.set(xlabel="jaxens's time over the fastest peer's (shorter is better)", ylim=(len(names) - 0.4, -0.6))
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (boosting, time_to_loss, forests, prediction, sweep)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder as tasks.py describes; without it, synthetic data alone")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the numbers of training rows and settings")
    parser.add_argument("--plot", type=Path, help="where to save a picture of the ratios")
    parser.add_argument("--synchronous", action="store_true", help="JAX computes on the calling thread")
    args = parser.parse_args()
    jax.config.update("jax_cpu_enable_async_dispatch", not args.synchronous)
    print_setup("lightgbm", "xgboost", "catboost", "sklearn")
    print_header("work", "jaxens, s", "peers, s", "time ratio", "target", "loss ratio", "first call, extra s")
    results = []
    for result in (result for name in args.only for result in parts[name](args)):
        print_row(*result.cells())
        results.append(result)
    if args.plot:
        plot([each for each in results if each.target], args.plot)
