"""What the benchmarks share: synthetic data, timing and tables."""

import importlib
import os
import platform
import time
from functools import partial

import jax
import numpy as np

import jaxens as je

# As the peers do by default, every split sees every column.
plain_boosting = partial(je.gradient_boosting, max_features=None, l2=1)


def make_data(n_rows, n_features=28, seed=0):
    """A noisy binary task on normal features, with interactions. Columns after the 16th are irrelevant."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features), np.float32)
    log_odds = X[:, 0] * X[:, 1] + np.sin(2 * X[:, 2]) + X[:, 4] * (X[:, 3] > 0.5) + np.abs(X[:, 5]) / 2 - 0.4
    log_odds += 0.3 * X[:, 6:16].sum(1)
    return X, (rng.logistic(size=n_rows) < log_odds).astype(np.float32)


def fit(learner, X, y, **options):
    return je.fit(jax.random.key(0), learner, X, y, **{"loss": je.losses.logistic(), **options})


def sweep_inputs(n_settings, n_rows):
    """For each of 5 folds of each setting: the rate, the penalty, and which rows train."""
    rng = np.random.default_rng(0)
    rates, penalties = (np.geomspace(*ends, n_settings, dtype=np.float32) for ends in ((0.02, 0.2), (0.3, 30)))
    trains = np.arange(n_rows)[None] % 5 != np.arange(5)[:, None]
    return rates.repeat(5), rng.permutation(penalties).repeat(5), np.tile(trains, (n_settings, 1))


def sweep_loss(X, y, rate, penalty, trains):
    learner = plain_boosting(learning_rate=rate, l2=penalty, min_leaf_weight=20)
    return je.evaluate(fit(learner, X, y, weights=trains), X, y, ~trains)


def timed(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return result, time.perf_counter() - start


def race(contenders, repeats):
    """Each contender's result, first time and median later time. They take turns, so noise falls on all alike."""
    results, first = {}, {}
    for name, run in contenders.items():
        results[name], first[name] = timed(run)
    later = np.median([[timed(run)[1] for run in contenders.values()] for _ in range(repeats)], 0)
    return results, first, dict(zip(contenders, later, strict=True))


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_setup(*packages):
    versions = ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in ("jax", *packages))
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}, {versions}")
