"""Count what the code for GPUs and TPUs does, on any machine. On one that has such a device, also check fits against
the CPU, and time the histograms and whole fits. Needs only scikit-learn.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from common import fit, make_data, plain_boosting, print_header, print_row, print_setup, race, sweep_inputs, sweep_loss
from counting import count
from sklearn.metrics import log_loss

import jaxens as je
from jaxens.api.chunks import plan_chunk
from jaxens.core.platforms import emulating, has_accelerator
from jaxens.trees import histogram

COLUMNS = "work", "seconds", "first call, extra", "held-out log loss"


def counts(scale):
    print_header("work on a GPU", "loop tests", "branches")
    for work, counted in round_trips(scale):
        print_row(work, f"{counted['loop tests']:,}", f"{counted['branches']:,}")

    print_header("work on a TPU", "matmul operations")
    for depth in 6, 10:
        n_rows = int(1_000_000 * scale)
        counted = count_round("tpu", je.tree(max_depth=depth), n_rows, skip_matmuls=True)
        print_row(f"a boosted tree of depth {depth}, {n_rows:,} x 28", f"{counted['matmul operations']:.3g}")

    n_rows = int(1_000_000 * scale)
    print_header(f"a chunk of a forest of 100, {n_rows:,} x 28, 100 classes", "members", "GB returned")
    for platform, name in ("gpu", "on a GPU of 16 GiB"), ("cpu", "on a CPU"):
        chunk = forest_chunk(platform, n_rows, n_classes=100)
        print_row(name, chunk.n_steps, f"{chunk.output_bytes / 1e9:.2f}")


def round_trips(scale):
    n_rows = int(200_000 * scale)
    for name, tree, loss in (
        ("depth 6", je.tree(max_depth=6), je.losses.logistic()),
        ("31 leaves", je.tree(max_leaves=31), je.losses.logistic()),
        ("255 leaves", je.tree(max_leaves=255), je.losses.logistic()),
        ("depth 6 with a line search", je.tree(max_depth=6), je.losses.absolute_error()),
    ):
        yield f"a boosted tree of {name}, {n_rows:,} x 28", count_round("gpu", tree, n_rows, loss)
    noise = make_data(n_rows, seed=1)[1]
    counted = count_round("gpu", je.tree(max_leaves=255), n_rows, y=noise)
    yield f"a boosted tree of 255 leaves on labels of pure noise, {n_rows:,} x 28", counted
    with emulating("gpu"):
        counted, _ = count(lambda X, y: fit(je.random_forest(n_members=1), X, y).params, *make_data(n_rows))
    yield f"a full tree of a forest, {n_rows:,} x 28", counted

    X, y = make_data(int(20_000 * scale))
    forest, rows = fit(je.random_forest(n_members=100), X, y), X[:1000]

    def explain(forest, rows):
        # No trip count depends on the values, so returning none spares a CPU their arithmetic.
        je.explain.shap_values(forest, rows)

    with emulating("gpu"):
        counted, _ = count(explain, forest, rows)
    yield f"SHAP values of {len(rows):,} rows, for 100 full trees of {len(X):,} x 28", counted


def count_round(platform, tree, n_rows, loss=None, y=None, **options):
    """The counts of a whole fit of one round, binning included."""
    booster, loss = je.boosting(tree, n_rounds=1), loss or je.losses.logistic()
    X, labels = make_data(n_rows)
    with emulating(platform):
        return count(lambda X, y: fit(booster, X, y, loss=loss).params, X, labels if y is None else y, **options)[0]


def forest_chunk(platform, n_rows, n_classes):
    """From shapes alone."""
    forest, loss = je.random_forest(n_members=100), je.losses.softmax(n_classes)
    data = jax.eval_shape(lambda: je.Data(jnp.zeros((n_rows, 28)), jnp.zeros(n_rows, int), jnp.ones(n_rows)))
    with emulating(platform):
        return plan_chunk(forest, jax.random.key(0), jax.eval_shape(forest.prepare, data), data, loss)


def agreement(scale):
    X, y = make_data(int(20_000 * scale))
    print_header("model", "two fits are identical", "largest difference from CPU")
    for name, learner in (
        ("10 boosted trees", plain_boosting(n_rounds=10)),
        ("forest of 4", je.random_forest(n_members=4)),
    ):
        first, second = (fit(learner, X, y)(X) for _ in range(2))
        with jax.default_device(jax.devices("cpu")[0]):
            on_cpu = fit(learner, X, y)(X)
        print_row(name, np.array_equal(first, second), f"{np.abs(first - on_cpu).max():.1g}")
        assert np.array_equal(first, second), "the fit does not repeat itself"
        assert np.abs(first - on_cpu).mean() < 0.01, "the fit differs from the CPU's by more than rounding explains"


def histograms(scale, n_features=28):
    n_rows, rng = int(4_000_000 * scale), np.random.default_rng(0)
    back_ends = {
        "GPU": histogram.replicated_scatter,
        "GPU, one copy": partial(histogram.replicated_scatter, cells=1),
        "CPU": histogram.scatter_by_feature,
        "TPU": histogram.one_hot_matmul,
    }
    jitted = {name: jax.jit(back_end) for name, back_end in back_ends.items()}
    block = jnp.zeros(64 * n_rows, jnp.int32)
    bandwidth = 2 * block.nbytes / race({"copy": partial(jax.jit(jnp.negative), block)}, 5)[2]["copy"]
    print(f"\nMemory bandwidth: {bandwidth / 1e9:.0f} GB/s. In brackets is the share of it at which rows are read.")
    print_header(f"ms for {n_rows:,} x {n_features}", *(f"{name} back end" for name in back_ends))
    for n_nodes, n_values in (1, 256), (1, 2), (64, 256):
        codes = rng.integers(0, n_values, (n_rows, n_features), np.uint8)
        rows = codes, rng.integers(0, n_nodes, n_rows, np.int32), rng.integers(1, 100, (n_rows, 3), np.int32)
        arguments = histogram.zeros(256, n_features, n_nodes, 3), *map(jnp.asarray, rows)
        tables, _, times = race({name: partial(run, *arguments) for name, run in jitted.items()}, 3)
        assert all(np.array_equal(table, tables["GPU"]) for table in tables.values())
        floor = sum(each.nbytes for each in rows) / bandwidth
        cells = (f"{1000 * seconds:.2f} ({floor / seconds:.1%})" for seconds in times.values())
        print_row(f"{n_nodes} nodes, {n_values} values", *cells)


def boosting(scale):
    print_header(*COLUMNS)
    for depth, n_rows, n_features in (6, 100_000, 28), (6, 1_000_000, 28), (10, 10_000_000, 8):
        time_fit(f"100 trees of depth {depth}", plain_boosting(max_depth=depth), int(n_rows * scale), n_features)


def forest(scale):
    n_members = max(int(1000 * scale), 2)
    print_header(*COLUMNS)
    time_fit(f"forest of {n_members:,} full trees", je.random_forest(n_members=n_members), int(20_000 * scale), 28)


def sweep(scale):
    X, y = make_data(2000)
    inputs = sweep_inputs(max(int(200 * scale), 1), len(X))
    run = partial(jax.jit(jax.vmap(sweep_loss, (None, None, 0, 0, 0))), X, y, *inputs)
    print_header(*COLUMNS)
    work = f"sweep of {len(inputs[0]):,} fits, 100 trees of depth 6, 2,000 x 28"
    report(work, run, lambda losses: losses.reshape(-1, 5).mean(1).min())


def time_fit(name, learner, n_rows, n_features):
    (X, y), (X_test, y_test) = make_data(n_rows, n_features), make_data(20_000, n_features, seed=1)
    work = f"{name}, {n_rows:,} x {n_features}"
    report(work, partial(fit, learner, X, y), lambda model: log_loss(y_test, model(X_test)))


def report(work, run, held_out_loss):
    results, first, times = race({work: run}, 2)
    print_row(work, f"{times[work]:.2f}", f"{first[work] - times[work]:.0f}", f"{held_out_loss(results[work]):.4f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (counts, histograms, boosting, agreement, sweep, forest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts) if has_accelerator() else ["counts"])
    parser.add_argument("--scale", type=float, default=1, help="a factor on the numbers of rows, members and fits")
    args = parser.parse_args()
    print_setup("sklearn")
    for name in args.only:
        parts[name](args.scale)
