"""`balanced_weights`, against scikit-learn."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.utils.class_weight import compute_sample_weight

from jaxens.sampling import balanced_weights

CODES = np.random.default_rng(0).choice([0, 2, 700], 50, p=[0.7, 0.2, 0.1])


@pytest.mark.parametrize("y", [CODES, CODES > 0, CODES * 1.0, pd.Series(CODES).astype(str), list(map(str, CODES))])
def test_they_are_scikit_learns(y):
    np.testing.assert_allclose(balanced_weights(y), compute_sample_weight("balanced", np.asarray(y)), rtol=1e-6)


def test_weights_count_as_rows_also_under_jit():
    weights = np.where(CODES == 2, 0, np.arange(50) % 3)
    repeated = compute_sample_weight("balanced", CODES.repeat(weights))
    expected = np.bincount(np.arange(50).repeat(weights), repeated, 50)
    y = np.where(weights > 0, CODES, np.nan)
    for function in balanced_weights, jax.jit(balanced_weights):
        np.testing.assert_allclose(function(y, weights), expected, rtol=1e-6)


def test_what_is_no_label_raises_or_under_jit_gives_nan():
    for y, message in ([0, 1, np.nan], "present"), ([0, 1, 0.5], "not a measurement"):
        with pytest.raises(ValueError, match=message):
            balanced_weights(y)
        assert np.isnan(jax.jit(balanced_weights)(np.array(y))).all()
    for y in [], 3, np.eye(3):
        with pytest.raises(ValueError, match="shape"):
            balanced_weights(y)
