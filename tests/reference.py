"""Slow, obvious implementations in float64 NumPy."""

import numpy as np


def histogram(codes, nodes, stats, n_nodes, n_bins):
    table = np.zeros((n_bins, codes.shape[1], n_nodes, stats.shape[1]), np.int64)
    for row_codes, node, row_stats in zip(codes, nodes, stats, strict=True):
        for feature, code in enumerate(row_codes):
            table[code, feature, node] += row_stats
    return table


def divisions(x):
    """Every way to send a column's rows left: by a threshold, with NaN on either side."""
    for value in np.unique(x[~np.isnan(x)]):
        yield x <= value
        if np.isnan(x).any():
            yield (x <= value) | np.isnan(x)


def tree(X, y, weights, *, max_depth=np.inf, max_leaves=np.inf, min_leaf_weight=1, l2=0, curvature=None):
    """The training rows' predictions by an exact, best-first regression tree."""
    pulls = weights * (1.0 if curvature is None else curvature)
    prior = np.average(y, 0, weights) if curvature is None else 0
    targets, penalty = (y - prior).reshape(len(y), -1).astype(float), l2 * pulls.sum() / weights.sum()

    def value(rows):
        return pulls[rows] @ targets[rows] / (pulls[rows].sum() + penalty)

    def score(rows):
        return (value(rows) ** 2).sum() * (pulls[rows].sum() + penalty)

    def searched(rows, depth):
        best = (1e-12, None)
        for x in X[rows].T if depth < max_depth else []:
            for left in divisions(x):
                if min(weights[rows[left]].sum(), weights[rows[~left]].sum()) >= min_leaf_weight:
                    gain = score(rows[left]) + score(rows[~left]) - score(rows)
                    best = (gain, left) if gain > best[0] * (1 + 1e-9) else best
        return *best, rows, depth

    leaves = [searched(np.flatnonzero(weights), 0)]
    while len(leaves) < max_leaves:
        _, left, rows, depth = leaves[index := np.argmax([leaf[0] for leaf in leaves])]
        if left is None:
            break
        leaves[index : index + 1] = searched(rows[left], depth + 1), searched(rows[~left], depth + 1)
    predictions = np.full(targets.shape, np.nan)
    for *_, rows, _ in leaves:
        predictions[rows] = value(rows)
    return predictions.reshape(y.shape) + prior


def finite_difference(fn, x, direction, step=1e-6):
    return (fn(x + step * direction) - fn(x - step * direction)) / (2 * step)
