import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from tests.helpers import classification, fit, regression, ridge, spy


def test_it_sees_unshifted_features_and_targets():
    X = 1.7e9 + 1000 * np.arange(20.0)[:, None]
    seen = fit(spy, X, X[:, 0]).params
    np.testing.assert_allclose(seen["X"], X, rtol=1e-7)
    np.testing.assert_allclose(seen["y"], X[:, 0], rtol=1e-7)


def test_boosting_gives_it_newton_targets_and_weights_times_curvature():
    X, y = classification()
    weights = np.linspace(1, 2, 200)
    seen = fit(je.boosting(spy, n_rounds=1), X, y, loss=je.losses.logistic(), weights=weights).params.members
    p = np.average(y, weights=weights)
    np.testing.assert_allclose(seen["weights"][0, 0], weights * p * (1 - p), rtol=1e-5)
    np.testing.assert_allclose(seen["y"][0, 0], (y - p) / (p * (1 - p)), rtol=1e-5)


def test_an_offset_and_a_wrong_shape_are_refused():
    X, y = regression()
    with pytest.raises(ValueError, match="cannot honour an offset"):
        fit(je.bagging(ridge), X, y, offset=y)
    with pytest.raises(ValueError, match=r"must predict shape \(200,\)"):
        fit(je.learner(lambda *_: 0.0, lambda params, X: X[:, :1]), X, y)


def test_a_subclass_gets_its_preparation_without_targets_and_its_settings_as_leaves():
    class ShrunkMean(je.Learner):
        factor: float

        def prepare(self, data):
            assert data.y is None
            return data.weights.sum()

        def fit(self, key, prepared, data, loss):
            return self.factor * jnp.sum(data.y * data.weights) / prepared

        def predict(self, params, X):
            return jnp.full(len(X), params)

    X, y = regression()
    np.testing.assert_allclose(fit(je.replicate(ShrunkMean(0.5), n_members=2), X, y)(X), y.mean() / 2, rtol=1e-5)
