"""On a GPU or TPU: check fits against the CPU, and time the histograms and whole fits. Needs only scikit-learn."""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from common import make_data, print_header, print_row, print_setup, race, timed
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import log_loss

import jaxens as je
from jaxens.trees import histogram


def fit(learner, X, y):
    return je.fit(jax.random.key(0), learner, X, y, loss=je.losses.logistic())


def agreement(n_rows):
    X, y = make_data(n_rows)
    print_header("model", "two fits are identical", "largest difference from CPU")
    for name, learner in (
        ("10 boosted trees", je.gradient_boosting(n_rounds=10)),
        ("forest of 4", je.random_forest(n_members=4)),
    ):
        first, second = (fit(learner, X, y)(X) for _ in range(2))
        with jax.default_device(jax.devices("cpu")[0]):
            on_cpu = fit(learner, X, y)(X)
        print_row(name, np.array_equal(first, second), f"{np.abs(first - on_cpu).max():.1g}")


def histograms(n_rows, n_features=28):
    back_ends = {
        "GPU": histogram.replicated_scatter,
        "GPU, one copy": partial(histogram.replicated_scatter, cells=1),
        "CPU": histogram.scatter_by_feature,
        "TPU": histogram.one_hot_matmul,
    }
    jitted = {name: jax.jit(back_end) for name, back_end in back_ends.items()}
    print_header(f"ms for {n_rows:,} x {n_features}", *(f"{name} back end" for name in back_ends))
    rng = np.random.default_rng(0)
    for n_nodes, n_values in (1, 256), (16, 256), (256, 256), (1, 2), (16, 2):
        codes = rng.integers(0, n_values, (n_rows, n_features), np.uint8)
        rows = codes, rng.integers(0, n_nodes, n_rows, np.int32), rng.integers(1, 100, (n_rows, 3), np.int32)
        arguments = histogram.empty_table(n_features, n_nodes, 256, 3), *map(jnp.asarray, rows)
        tables, _, times = race({name: partial(run, *arguments) for name, run in jitted.items()}, 3)
        assert all(np.array_equal(table, tables["GPU"]) for table in tables.values())
        print_row(f"{n_nodes} nodes, {n_values} values", *(f"{1000 * seconds:.2f}" for seconds in times.values()))


def fits(scale):
    def boosters(depth):
        peer = HistGradientBoostingClassifier(max_depth=depth, max_leaf_nodes=None, early_stopping=False)
        return f"boost 100 trees of depth {depth}", je.gradient_boosting(max_depth=depth), peer

    forests = "forest of 100 full trees", je.random_forest(), RandomForestClassifier(n_jobs=-1)
    print_header("work", "seconds", "first call, extra", "log loss", "scikit-learn on the host, seconds", "log loss")
    for (name, learner, peer), n_rows, n_features in (
        (boosters(6), 200_000, 28),
        (boosters(6), 1_000_000, 28),
        (boosters(10), 10_000_000, 8),
        (forests, 20_000, 28),
        (forests, 200_000, 28),
    ):
        (X, y), (X_test, y_test) = make_data(int(n_rows * scale), n_features), make_data(20_000, n_features, seed=1)
        models, first, times = race({"ours": partial(fit, learner, X, y)}, 3)
        peer_seconds = timed(partial(peer.fit, X, y))[1]
        ours = (
            f"{times['ours']:.2f}",
            f"{first['ours'] - times['ours']:.0f}",
            f"{log_loss(y_test, models['ours'](X_test)):.4f}",
        )
        theirs = f"{peer_seconds:.2f}", f"{log_loss(y_test, peer.predict_proba(X_test)):.4f}"
        print_row(f"{name}, {len(X):,} x {n_features}", *ours, *theirs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="a factor on the numbers of rows")
    scale = parser.parse_args().scale
    print_setup("scikit-learn")
    histograms(int(4_000_000 * scale))
    fits(scale)
    agreement(int(20_000 * scale))
