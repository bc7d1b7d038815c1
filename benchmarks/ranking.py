"""NDCG@5 and fit time under lambdarank, beside LGBMRanker, over repeated folds of queries.

The folder of data holds ranking.csv.gz: LightGBM's LambdaRank example, with the columns `query` and `target`.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from common import print_header, print_row, print_setup, timed
from lightgbm import LGBMRanker

import jaxens as je


def ours(X, y, queries, seed):
    return je.fit(jax.random.key(seed), je.gradient_boosting(), X, y, loss=je.losses.lambdarank(), groups=queries)


def lightgbm(X, y, queries, seed):
    _, sizes = np.unique(queries, return_counts=True)
    return LGBMRanker(verbose=-1, random_state=seed).fit(X, y, group=sizes).booster_.predict


CONTENDERS = {"gradient_boosting()": ours, "LGBMRanker": lightgbm}


def ndcg_of_queries(scores, y, queries, k=5):
    """As LightGBM defines it: gains of `2 ** y - 1`, and 1 for a query with nothing relevant."""

    def dcg(relevances):
        return (2.0 ** relevances[:k] - 1) @ (1 / np.log2(np.arange(2, len(relevances[:k]) + 2)))

    values = []
    for query in np.unique(queries):
        relevances, ranking = y[queries == query], np.argsort(-scores[queries == query], kind="stable")
        ideal = dcg(np.sort(relevances)[::-1])
        values.append(dcg(relevances[ranking]) / ideal if ideal else 1.0)
    return np.array(values)


def cross_validate(X, y, queries, seeds, n_folds=5):
    """For each contender: the NDCG, (seeds, queries), and each fit's wall and CPU time. They take turns."""
    n_queries = queries.max() + 1
    ndcg = {name: np.zeros((len(seeds), n_queries)) for name in CONTENDERS}
    times = {name: [] for name in CONTENDERS}
    for repeat, seed in enumerate(seeds):
        fold_of_query = np.random.default_rng(seed).permutation(n_queries) % n_folds
        for fold in range(n_folds):
            is_test = fold_of_query[queries] == fold
            for name, fit in CONTENDERS.items():
                cpu_start = time.process_time()
                predict, seconds = timed(partial(fit, X[~is_test], y[~is_test], queries[~is_test], seed))
                times[name].append((seconds, time.process_time() - cpu_start))
                scores = np.asarray(predict(X[is_test]))
                ndcg[name][repeat, fold_of_query == fold] = ndcg_of_queries(scores, y[is_test], queries[is_test])
    return ndcg, times


def read(folder):
    """The features, relevances and query codes, with each query's rows together as LightGBM needs them."""
    table = pd.read_csv(folder / "ranking.csv.gz").sort_values("query", kind="stable")
    _, queries = np.unique(table.pop("query"), return_inverse=True)
    y = table.pop("target").to_numpy()
    return table.to_numpy(np.float32), y, queries


def report(ndcg, times):
    print_header("ranker", "NDCG@5", "median fit, s", "its CPU time, s", "first fit, s")
    for name in CONTENDERS:
        seconds = *np.median(times[name][1:], 0), times[name][0][0]
        print_row(name, f"{ndcg[name].mean():.4f}", *(f"{each:.2f}" for each in seconds))
    differences = np.subtract(*ndcg.values()).mean(0)
    error = differences.std(ddof=1) / np.sqrt(len(differences))
    print(f"\nDifference in NDCG@5: {differences.mean():+.4f}, with a standard error over queries of {error:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--repeats", type=int, default=10, help="how many times the queries are dealt into 5 folds")
    args = parser.parse_args()
    print_setup("lightgbm")
    report(*cross_validate(*read(args.data), seeds=range(args.repeats)))
