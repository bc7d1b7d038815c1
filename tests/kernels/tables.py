"""Random tables and problems on which the kernels are compared with the JAX code."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from jaxens.core.kinds import Kinds
from jaxens.core.learner import prepare

needs_kernels = pytest.mark.skipif(not je.kernels_enabled(), reason="the kernels are off")
N_LEVELS = 0, 0, 0, 0, 0, 5, 40


def table(seed, n_rows):
    """Smooth, coarse, constant and categorical columns, a signal in them, and weights of which some may be 0."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, len(N_LEVELS)))
    X[:, 2], X[:, 3] = X[:, 2].round(rng.integers(2)), X[:, 3] if seed % 3 else 1
    X[:, 5:] = rng.integers(0, N_LEVELS[5:], (n_rows, 2))
    signal = X[:, 0] + X[:, 1] * (X[:, 2] > 0) + rng.normal(size=40)[X[:, 5:].astype(int)].sum(1) / 2
    X[rng.random(X.shape) < rng.choice([0, 0.15], len(N_LEVELS))[None]] = np.nan
    weights = [np.ones(n_rows), rng.poisson(1, n_rows), rng.exponential(size=n_rows) * (rng.random(n_rows) < 0.8)]
    return X, signal + rng.normal(size=n_rows) / 2, weights[seed % 3]


def problem_of(learner, task, seed, n_rows, *, categories=True):
    """`task` is "mean", "means", "classes", "round" or "joint round"."""
    X, y, weights = table(seed, n_rows)
    rng, loss, curvature = np.random.default_rng(seed + 1), je.losses.squared_error(), None
    if task == "classes":
        y, loss = np.digitize(y, [-1, 0, 0.5, 2]), je.losses.softmax(6)
    if task in ("means", "joint round"):
        y = np.stack([y, np.nan_to_num(X[:, 4]) + rng.normal(size=n_rows), -y / 2], 1)
    if task.endswith("round"):
        curvature = jnp.asarray(rng.uniform(0.01, 0.25, n_rows))
    kinds = Kinds(N_LEVELS) if categories else None
    data = je.Data(jnp.asarray(X), jnp.asarray(y), jnp.asarray(weights, float), curvature, kinds=kinds)
    return data, _problem(learner, jax.random.key(seed), data, loss.for_targets(data.y))


@jax.jit
def _problem(learner, key, data, loss):
    return learner.problem(key, prepare(learner, data), data, loss)
