"""A fit takes large origins out of the targets, which must not change a metric unnoticed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from tests.helpers import KEY, fit, regression

X, RESIDUALS = regression(80)
RESIDUALS = RESIDUALS.astype(float)
LARGE = 1e9 + 1e6 * np.arange(80)
LEVEL = je.metrics.custom(lambda predictions, y, weights: jnp.average(y, weights=weights), higher_is_better=True)


def booster(metric):
    return je.boosting(je.stump(), n_rounds=2, metric=metric)


@pytest.mark.parametrize("metric", ["r2", "concordance", LEVEL], ids=["r2", "concordance", "custom"])
@pytest.mark.parametrize(
    "make",
    [
        booster,
        lambda metric: je.selection([je.constant(), je.stump()], metric=metric),
        lambda metric: je.stacking([je.constant(), je.stump()], meta=je.greedy(metric=metric)),
    ],
    ids=["boosting", "selection", "greedy"],
)
def test_a_metric_that_a_large_offset_would_change_is_refused(make, metric):
    with pytest.raises(ValueError, match="depends on the targets' origin, but offset is so large"):
        fit(make(metric), X, LARGE + RESIDUALS, offset=LARGE)


def test_so_it_is_for_validation_rows_and_in_refit():
    with pytest.raises(ValueError, match="but validation offset is so large"):
        fit(booster("r2"), X, RESIDUALS, offset=np.zeros(80), validation=(X, LARGE + RESIDUALS, None, LARGE))
    with pytest.raises(ValueError, match="but offset is so large"):
        je.refit(KEY, fit(booster("r2"), X, RESIDUALS), X, LARGE + RESIDUALS, offset=LARGE)


@pytest.mark.parametrize(
    ("metric", "offset"), [("rmse", LARGE), ("mae", LARGE), ("r2", np.full(80, 1e9)), ("r2", np.arange(80) / 20)]
)
def test_the_history_is_right_where_the_offset_changes_nothing(metric, offset):
    y = offset + RESIDUALS
    model = fit(booster(metric), X, y, offset=offset)
    expected = je.evaluate(model, X, y, offset=offset, metric=metric)
    assert model.params.train_metric[-1] == pytest.approx(expected, rel=1e-4)


def test_a_warm_start_from_centred_targets_refuses_a_custom_metric():
    centred = fit(booster(None), X, 1e9 + RESIDUALS)
    with pytest.raises(ValueError, match="this model centres its targets"):
        fit(booster(LEVEL), X, 1e9 + RESIDUALS, init=centred)
    plain = fit(booster(LEVEL), X, 5 + RESIDUALS, init=fit(booster(None), X, 5 + RESIDUALS))
    assert plain.params.train_metric[-1] == pytest.approx(5 + RESIDUALS.mean())


@pytest.mark.slow
def test_under_a_trace_that_warm_start_predicts_nan():
    go_on = jax.jit(lambda init, y: fit(booster(LEVEL), X, y, init=init)(X))
    assert np.isnan(go_on(fit(booster(None), X, 1e5 + RESIDUALS), 1e5 + RESIDUALS)).all()
    assert np.isfinite(go_on(fit(booster(None), X, RESIDUALS), RESIDUALS)).all()
