"""Data and small learners that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxens as je

KEY = jax.random.key(0)


def regression(n=200, n_features=4, seed=0, missing=0.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, n_features)).astype(np.float32)
    y = X[:, 0] + X[:, 1] * (X[:, 2] > 0) + 0.3 * rng.normal(size=n)
    X[rng.random(X.shape) < missing] = np.nan
    return X, y.astype(np.float32)


def classification(n=200, n_classes=2, **options):
    X, y = regression(n, **options)
    return X, np.digitize(y, np.quantile(y, np.arange(1, n_classes) / n_classes))


def fit(learner, X, y, **options):
    return je.fit(KEY, learner, X, y, **options)


def signature(model):
    """What a scan's carry must keep."""
    leaves, structure = jax.tree.flatten(model)
    return structure, [(np.shape(leaf), jnp.result_type(leaf)) for leaf in leaves]


def _fit_ridge(key, X, y, weights, loss):
    design = jnp.column_stack([X, jnp.ones(len(X))])
    gram = jnp.matmul(design.T * weights[None], design, precision="highest")
    return jnp.linalg.solve(gram + 1e-3 * jnp.eye(len(gram)), jnp.matmul(design.T, weights * y, precision="highest"))


def _predict_ridge(params, X):
    return jnp.matmul(X, params[:-1], precision="highest") + params[-1]


ridge = je.learner(_fit_ridge, _predict_ridge)

# Its parameters are what it was given.
spy = je.learner(
    lambda key, X, y, weights, loss: {"X": X, "y": y, "weights": weights}, lambda params, X: jnp.zeros(len(X))
)

# A network of three outputs with no bias.
PROJECTION = (
    lambda key, X: jax.random.normal(key, (X.shape[1], 3)) / 3,
    lambda kernel, X: jnp.matmul(X, kernel, precision="highest"),
)


def assert_monotone(model, X, column, sign):
    """Along a sweep of the column through each of some rows. Returns the mean rise from end to end."""
    swept = np.repeat(X[:60], 50, 0)
    swept[:, column] = np.tile(np.linspace(-3, 3, 50), 60)
    steps = sign * np.diff(model(swept).reshape(60, 50))
    assert steps.min() >= 0
    return steps.sum(1).mean()
