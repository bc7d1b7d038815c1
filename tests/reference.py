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


def oblivious_tree(X, y, weights, *, max_depth, min_leaf_weight=1, l2=0):
    """The training rows' predictions. A node takes its level's split only if that is allowed and helps it."""
    prior = np.average(y, 0, weights)
    targets, nodes = (y - prior).reshape(len(y), -1).astype(float), [np.ones(len(y), bool)]

    def value(rows):
        return weights[rows] @ targets[rows] / (weights[rows].sum() + l2)

    def score(rows):
        return (value(rows) ** 2).sum() * (weights[rows].sum() + l2)

    def gain(rows, left):
        if min(weights[rows & left].sum(), weights[rows & ~left].sum()) < min_leaf_weight:
            return 0
        return max(score(rows & left) + score(rows & ~left) - score(rows), 0)

    for _ in range(max_depth):
        left = max(
            (left for x in X.T for left in divisions(x)), key=lambda left: sum(gain(rows, left) for rows in nodes)
        )
        nodes = [child for rows in nodes for child in ([rows & left, rows & ~left] if gain(rows, left) else [rows])]
    return sum(np.outer(rows, value(rows)) for rows in nodes).reshape(y.shape) + prior
