"""`cross_val_predict(include_zero_weight=True)`."""

from functools import partial

import jax
import numpy as np
import pytest

import jaxens as je
from tests.helpers import KEY, fit, regression, ridge

X, y = regression(60)
IS_USED = np.random.default_rng(0).random(60) < 0.6
predict_all = partial(je.cross_val_predict, KEY, weights=IS_USED, include_zero_weight=True)


def test_each_row_gets_the_model_of_its_own_fold():
    ids = np.where(np.arange(60) < 5, -1, np.arange(60) % 3)
    expected = np.full(60, np.nan)
    for fold in range(3):
        expected[ids == fold] = fit(ridge, X, y, weights=IS_USED & (ids != fold))(X[ids == fold])
    np.testing.assert_allclose(predict_all(ridge, X, np.where(IS_USED, y, np.nan), folds=ids), expected, atol=1e-4)


def test_the_other_rows_predictions_do_not_change_also_under_jit():
    offset = X[:, 3]
    everything = predict_all(je.stump(), X, y, offset=offset)
    usual = je.cross_val_predict(KEY, je.stump(), X, y, weights=IS_USED, offset=offset)
    assert np.isfinite(everything).all() and np.isnan(usual[~IS_USED]).all()
    np.testing.assert_allclose(everything[IS_USED], usual[IS_USED], atol=1e-6)
    traced = jax.jit(lambda X, weights: predict_all(je.stump(), X, y, weights=weights, offset=offset))(X, IS_USED)
    np.testing.assert_allclose(traced, everything, atol=1e-6)


def test_no_row_is_predicted_from_its_own_group():
    groups = np.arange(60) % 10
    predictions = predict_all(je.tree(), groups[:, None], groups.astype(float), groups=groups.astype(str))
    assert (np.abs(predictions - groups) >= 1).all()


def test_a_group_with_no_weight_stays_in_one_fold():
    groups = np.arange(60) % 10
    predictions = predict_all(je.constant(), X, y, groups=groups, weights=groups > 3, folds=3)
    assert (predictions.reshape(6, 10) == predictions[None, :10]).all()


def test_forward_folds_never_predict_from_the_future():
    time = np.arange(60.0)
    predictions = predict_all(je.tree(), time[:, None], time, folds=je.sampling.forward_folds(n_folds=5))
    assert np.isnan(predictions[:5]).all() and (predictions[20:] < time[20:]).all()


def test_the_flag_is_checked():
    with pytest.raises(TypeError, match="include_zero_weight"):
        je.cross_val_predict(KEY, ridge, X, y, include_zero_weight="no")
