import jax
import numpy as np
import pytest

import jaxens as je
from jaxens.ensembles.mixture import _soft_kmeans


def two_regimes(n, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4))
    return X, np.where(X[:, 0] > 0, 2 * X[:, 1] + 1, -X[:, 2]) + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize("gate", [je.linear(l2=0.01), je.stump()], ids=["linear", "stump"])
@pytest.mark.slow
def test_it_recovers_two_regimes_under_several_keys(gate):
    (X, y), (X_new, y_new) = two_regimes(500, 0), two_regimes(500, 1)
    for seed in range(4):
        model = je.fit(jax.random.key(seed), je.mixture_of_experts([je.linear(l2=0)] * 2, gate=gate), X, 1e3 * y)
        slopes, gate_weights = np.asarray(model.params.members[0].coefficients) / 1e3, je.predict_gate(model, X_new)
        right = slopes[:, 1].argmax()
        np.testing.assert_allclose(slopes[[right, 1 - right]], [[0, 2, 0, 0], [0, 0, -1, 0]], atol=0.05)
        assert np.mean((gate_weights[:, right] > 0.5) == (X_new[:, 0] > 0)) > 0.97
        assert np.median(np.abs(model(X_new) / 1e3 - y_new)) < 0.1
        assert np.diff(model.params.log_likelihood).min() > -1e-3
        np.testing.assert_allclose(
            model(X_new), np.sum(gate_weights * je.predict_members(model, X_new).T, 1), atol=0.01
        )


@pytest.mark.slow
def test_two_linear_classifiers_solve_xor():
    X = np.random.default_rng(0).normal(size=(600, 2))
    y = X[:, 0] * X[:, 1] > 0
    model = je.fit(jax.random.key(0), je.mixture_of_experts([je.linear()] * 2), X, y, loss=je.losses.logistic())
    assert np.mean(je.predict_labels(model, X) == y) > 0.9


def test_the_initial_clusters_of_many_rows_are_right():
    """On a CPU, jaxlib 0.10.2 would get the rows after the first 32,768 wrong."""
    X = np.tile(np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32), (340, 1))
    data = je.Data(X, X[:, 0], np.ones(len(X), np.float32))
    (responsibilities,) = jax.jit(_soft_kmeans, static_argnums=2)(jax.random.key(0), data, 3)
    np.testing.assert_allclose(responsibilities, np.tile(responsibilities[:, :100], 340), atol=1e-5)
    np.testing.assert_allclose(responsibilities.sum(0), 1, atol=1e-2)
