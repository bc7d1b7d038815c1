"""How often `mean ± 1.645 * sqrt(epistemic)` holds the true mean, on simulated data. It should be 90% of the time."""

import argparse

import jax
import numpy as np
from common import print_header, print_row

import jaxens as je

N_COLUMNS, N_POINTS, N_ROWS = 5, 200, 1000
MEANS = {
    "linear": lambda X: X[:, 0] + X[:, 1] / 2,
    "curved": lambda X: np.sin(3 * X[:, 0]) + 2 * X[:, 1] * X[:, 2],
}
ENSEMBLES = {
    "bagged linear": je.bagging(je.linear(), n_members=50),
    "forest": je.random_forest(),
    "honest forest": je.bagging(je.honest(je.tree(min_leaf_weight=5))),
    "bagged forests": je.bagging(je.random_forest(n_members=25), n_members=20),
    "bagged boosters": je.bagging(je.gradient_boosting(n_rounds=100, max_depth=3), n_members=20),
    "deep ensemble": je.deep_ensemble(n_members=10, hidden=(32, 32)),
    "bagged networks": je.bagging(je.mlp(hidden=(32, 32)), n_members=10),
}


def measure(learner, true_mean, n_rows, repeats):
    """Over new data sets and points: the coverage, the mean epistemic variance, and the mean's squared error."""
    results = []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        X, points = (rng.uniform(-1, 1, (n, N_COLUMNS)) for n in (n_rows, N_POINTS))
        model = je.fit(jax.random.key(seed), learner, X, true_mean(X) + rng.normal(size=n_rows))
        mean, _, variance = je.uncertainty(model, points)
        squared_errors = (mean - true_mean(points)) ** 2
        results.append([squared_errors <= 1.645**2 * variance, variance, squared_errors])
    return np.mean(results, (0, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=ENSEMBLES, default=list(ENSEMBLES))
    options = parser.parse_args()
    print_header("ensemble", *(f"{name} mean" for name in MEANS), "epistemic on noise, 500 rows", "8,000 rows")
    for name in options.only:
        cells = []
        for true_mean in MEANS.values():
            coverage, variance, squared_error = measure(ENSEMBLES[name], true_mean, N_ROWS, options.repeats)
            cells.append(f"{coverage:.0%} ({np.sqrt(variance / squared_error):.1f})")
        for n_rows in 500, 8000:
            _, variance, _ = measure(ENSEMBLES[name], lambda X: 0 * X[:, 0], n_rows, 3)
            cells.append(f"{variance:.2g}")
        print_row(name, *cells)


if __name__ == "__main__":
    main()
