"""Soft trees and a softened, fine-tuned booster, beside the plain booster and an MLP.

All four train on the same rows, and choose when to stop on the same validation rows, a fifth of those available. Error
is the share misclassified, or the RMSE. Times include compilation. tasks.py describes the folder of data.
"""

import argparse
from itertools import chain
from operator import itemgetter
from pathlib import Path

import jax
import numpy as np
import optax
from common import print_header, print_row, print_setup, timed
from tasks import Task

import jaxens as je

SETS = "spambase", "california", "letter", "adult", "bike_hourly", "diamonds"
TEMPERATURES = 0.02, 0.1
BATCH_SIZE, STEPS_PER_CHECK, MOST_CHECKS, PATIENCE = 128, 30, 6, 2
OPTIMIZER = optax.adam(0.01)


@jax.jit
def train(changes, state, rebuild, batches):
    def step(carry, batch):
        changes, state = carry
        updates, state = OPTIMIZER.update(jax.grad(lambda each: je.evaluate(rebuild(each), *batch))(changes), state)
        return (optax.apply_updates(changes, updates), state), None

    return jax.lax.scan(step, (changes, state), batches)[0]


def checkpoints(soft, X, y, validation):
    """The validation loss and the model after each stretch of training, until that loss stops falling."""
    changes, rebuild = je.trainable(soft)
    state, rng, losses = OPTIMIZER.init(changes), np.random.default_rng(0), []
    while len(losses) < MOST_CHECKS and (not losses or len(losses) - np.argmin(losses) <= PATIENCE):
        rows = rng.integers(len(X), size=(STEPS_PER_CHECK, BATCH_SIZE))
        changes, state = train(changes, state, rebuild, (X[rows], y[rows]))
        losses.append(float(je.evaluate(model := rebuild(changes), *validation)))
        yield losses[-1], model


def fine_tuned(booster, training, validation):
    """The best checkpoint at any of the temperatures, even if the hard booster is better."""
    X, y = je.encode(booster, training[0]), training[1]
    runs = (checkpoints(je.soften(booster, temperature=each), X, y, validation) for each in TEMPERATURES)
    return min(chain.from_iterable(runs), key=itemgetter(0))[1]


def compare(name, task, most_rows):
    rows = np.random.default_rng(0).permutation(len(task.train[1]))[:most_rows]
    validation, training = (
        (task.frames[0].iloc[part], task.train[1][part]) for part in np.split(rows, [len(rows) // 5])
    )

    def fit(learner):
        return timed(lambda: je.fit(jax.random.key(0), learner, *training, loss=task.loss, validation=validation))

    def cell(model, seconds):
        error = task.error(lambda _: (je.predict_labels if task.classifies else je.predict)(model, task.frames[1]))
        return f"{error:.2%}, {seconds:.0f} s" if task.classifies else f"{error:.4g}, {seconds:.0f} s"

    # A softened model pays for every node, so many classes share each round's tree.
    trees = je.gradient_boosting().learner
    booster, seconds = fit(je.boosting(trees, n_rounds=256, patience=20, joint=True))
    tuned, extra_seconds = timed(lambda: fine_tuned(booster, training, validation))
    cells = (
        cell(*fit(je.soft_trees())),
        cell(tuned, seconds + extra_seconds),
        cell(booster, seconds),
        cell(*fit(je.mlp())),
    )
    print_row(name, *cells, f"{tuned.learner.temperature:.2g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--rows", type=int, default=10_000, help="the most rows for training and validation together")
    args = parser.parse_args()
    print_setup("optax")
    print_header("data", "soft_trees", "softened, fine-tuned booster", "booster", "mlp", "temperature")
    for name in args.sets:
        compare(name, Task(args.data, name), args.rows)
