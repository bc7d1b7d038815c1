"""`metric=` in boosting."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as sk

import jaxens as je
from tests.helpers import KEY, classification, fit, regression, signature

LOGISTIC = je.losses.logistic()
X, Y = classification(300)
TRAIN, TEST = slice(200), slice(200, None)


def booster(metric, **settings):
    return je.boosting(je.stump(), metric=metric, **{"n_rounds": 25, "learning_rate": 0.8, "patience": 4} | settings)


def held_out_rows(learner, X, y, **options):
    """Those that the members are given with weight 0."""
    spy = je.learner(lambda key, X, y, weights, loss: weights, lambda params, X: jnp.zeros(len(X)))
    spied = learner.replace(learner=spy, n_rounds=1, metric=None)
    with pytest.warns(UserWarning, match="no round"):
        return np.asarray(fit(spied, X, y, **options).params.members[0, 0, : len(X)]) == 0


def test_stops_on_the_auc_of_validation_rows_with_weights_offsets_and_text_labels():
    labels, weights, offset = np.array(["no", "yes"])[Y], np.arange(100) % 3, X[:, 3] / 2
    validation = X[TEST], labels[TEST], weights, offset[TEST]
    model = fit(booster("auc"), X[TRAIN], labels[TRAIN], loss=LOGISTIC, offset=offset[TRAIN], validation=validation)
    params = model.params
    history, rounds_run = np.asarray(params.validation_metric), int(params.rounds_run)
    staged = je.staged_predict(model, X[TEST], offset=offset[TEST])[: params.best_round]
    expected = [sk.roc_auc_score(Y[TEST], each, sample_weight=weights) for each in staged]
    np.testing.assert_allclose(history[: len(staged)], expected, atol=1e-6)
    assert params.best_round == np.nanargmax(history) + 1 == rounds_run - 4
    assert np.isnan(history[rounds_run:]).all() and params.train_metric is None
    assert je.evaluate(model, *validation[:3], offset=offset[TEST], metric="auc") == pytest.approx(expected[-1])
    recorded = model.learner.history(params)
    assert recorded.metric == "auc" and recorded.validation_metric is params.validation_metric


def test_the_metric_and_not_the_loss_decides():
    spread = je.metrics.custom(
        lambda p, y, weights: abs(jnp.average(p * p, weights=weights) - 0.26), higher_is_better=0
    )
    params = fit(booster(spread, learning_rate=0.1), X, Y, loss=LOGISTIC).params
    assert params.best_round == np.nanargmin(params.validation_metric) + 1 < np.nanargmin(params.validation_loss)


def test_the_loss_carries_accuracy_over_a_plateau():
    y = X[:, 0] > 1
    params = fit(booster("accuracy", learning_rate=0.02, n_rounds=50), X, y, loss=LOGISTIC).params
    history = np.asarray(params.validation_metric)
    assert history[0] == history[5] < history[params.best_round - 1]


@pytest.mark.slow
@pytest.mark.parametrize(("n_rows", "fraction"), [(300, 0.1), (5000, 0.1), (5000, 0.5)])
def test_the_holdout_is_measured_alone(n_rows, fraction):
    X, y = classification(n_rows, 3)
    learner = booster("average_precision", validation_fraction=fraction)
    model = fit(learner, X, y, loss=je.losses.softmax())
    rows = held_out_rows(learner, X, y, loss=je.losses.softmax())
    expected = sk.average_precision_score(y[rows], model(X[rows]))
    assert model.params.validation_metric[model.params.best_round - 1] == pytest.approx(expected, abs=1e-4)


def test_without_held_out_rows_it_records_the_training_rows_with_shifted_targets():
    X, y = regression()
    y = y.astype(float) + 1e9
    model = fit(booster("r2", patience=None, n_rounds=3), X, y)
    expected = [sk.r2_score(y, each) for each in je.staged_predict(model, X)]
    np.testing.assert_allclose(model.params.train_metric, expected, atol=1e-5)
    assert model.params.validation_metric is None
    assert je.evaluate(model, X, y, metric="r2") == pytest.approx(expected[-1])


@pytest.mark.slow
def test_a_custom_metric_sees_targets_that_are_far_from_zero():
    X, y = regression()
    level = je.metrics.custom(lambda p, y, weights: jnp.average(p + y, weights=weights) / 2, higher_is_better=True)
    model = fit(booster(level, patience=None, n_rounds=1), X, y.astype(float) + 1e4)
    assert model.params.train_metric[0] == pytest.approx(y.mean() + 1e4, abs=0.01)


def test_a_metric_that_is_undefined_on_the_held_out_rows_is_an_error():
    validation = X[TEST], Y[TEST], Y[TEST], np.zeros(100)
    options = {"loss": LOGISTIC, "offset": np.zeros(200), "validation": validation}
    with pytest.raises(ValueError, match="patience cannot follow auc"):
        fit(booster("auc"), X[TRAIN], Y[TRAIN], **options)


@pytest.mark.slow
def test_an_undefined_metric_gives_nan_under_vmap_and_a_warning_without_patience():
    def fitted(weights, **settings):
        return fit(
            booster("auc", **settings), X[TRAIN], Y[TRAIN], loss=LOGISTIC, validation=(X[TEST], Y[TEST], weights)
        )

    models = jax.vmap(fitted)(jnp.stack([Y[TEST], Y[TEST] + 1]))
    assert np.isnan(jax.vmap(lambda model: model(X))(models)).all(1).tolist() == [True, False]
    np.testing.assert_allclose(models.params.validation_metric[1], fitted(Y[TEST] + 1).params.validation_metric, 1e-6)
    with pytest.warns(UserWarning, match="auc is undefined"):
        assert np.isfinite(fitted(Y[TEST], patience=None)(X)).all()


@pytest.mark.parametrize(
    ("metric", "y", "loss", "message"),
    [
        ("auc", X[:, 0], None, "for auc, y must be a class, 0 or 1"),
        ("accuracy", Y * 1.0, None, "accuracy does not suit the loss squared_error"),
        ("rmse", Y, LOGISTIC, "rmse does not suit the loss logistic"),
        ("brier", Y, je.losses.hinge(), "needs probabilities"),
        ("concordance", Y, je.losses.softmax(), "one prediction a row"),
        ("mae", X[:, 0], je.losses.normal(), r"the predictions are \(n, 2\)"),
        ("ndcg@3", Y, LOGISTIC, "pass groups="),
    ],
)
def test_a_metric_that_does_not_suit_is_refused(metric, y, loss, message):
    with pytest.raises(ValueError, match=message):
        fit(booster(metric), X, y, loss=loss)


@pytest.mark.parametrize(
    "inner",
    [booster("auc"), je.subsample(booster("ndcg@3")), je.selection([je.stump(), je.constant()], metric="f1")],
    ids=["boosting", "wrapped", "selection"],
)
def test_a_metric_of_classes_or_relevances_is_refused_inside_a_booster(inner):
    with pytest.raises(ValueError, match=r"pseudo-residuals, which \S+ cannot judge"):
        fit(je.boosting(inner, n_rounds=2), X, Y, loss=LOGISTIC)


@pytest.mark.slow
def test_a_metric_of_real_targets_works_inside_a_booster():
    model = fit(je.boosting(booster("mae"), n_rounds=3, metric="auc"), X, Y, loss=LOGISTIC)
    assert model.params.train_metric[-1] == pytest.approx(sk.roc_auc_score(Y, model(X)))


@pytest.mark.slow
def test_a_warm_start_continues_the_history_of_the_same_metric_only():
    def fitted(metric, n_rounds, init=None):
        learner = booster(metric, n_rounds=n_rounds, learning_rate=0.2, patience=20)
        return fit(learner, X[TRAIN], Y[TRAIN], loss=LOGISTIC, validation=(X[TEST], Y[TEST]), init=init)

    first, whole = fitted("brier", 3), fitted("brier", 6).params.validation_metric
    np.testing.assert_allclose(fitted("brier", 3, first).params.validation_metric, whole, rtol=1e-5)
    assert np.isnan(fitted("auc", 3, first).params.validation_metric).tolist() == [True] * 3 + [False] * 3
    assert fitted(None, 3, first).params.validation_metric is None


@pytest.mark.slow
@pytest.mark.parametrize("patience", [None, 4])
def test_refit_keeps_the_shapes_and_no_stale_history(patience):
    model = fit(booster("auc", patience=patience), X[TRAIN], Y[TRAIN], loss=LOGISTIC)
    refitted = je.refit(KEY, model, X[TEST], Y[TEST])
    assert signature(refitted) == signature(model)
    if patience:
        assert np.isnan(refitted.params.validation_metric).all()
    else:
        assert refitted.params.train_metric[-1] == pytest.approx(sk.roc_auc_score(Y[TEST], refitted(X[TEST])))


def tasks():
    queries = np.random.default_rng(0).integers(30, size=300)
    time = np.exp(-regression(300)[1]).round(1)
    yield "ndcg@5", je.losses.lambdarank(), classification(300, 4)[1], queries
    yield "ndcg@5", je.losses.squared_error(), classification(300, 4)[1] * 1.0, queries
    yield "concordance", je.losses.cox(), np.stack([time, X[:, 3] < 0.5], 1), None
    yield "f1", LOGISTIC, X[:, :3] + X[:, 3:] > 0.3, None
    yield "accuracy", je.losses.hinge(), Y, None


@pytest.mark.slow
@pytest.mark.parametrize("on_mesh", [False, True])
@pytest.mark.parametrize(
    ("metric", "loss", "y", "groups"), list(tasks()), ids=["rank", "pointwise", "cox", "labels", "hinge"]
)
def test_the_history_of_other_tasks_equals_evaluate(metric, loss, y, groups, on_mesh):
    train_groups, test_groups = (None, None) if groups is None else (groups[TRAIN], groups[TEST])
    mesh = jax.make_mesh((4,), ("rows",)) if on_mesh else None
    validation = X[TEST], y[TEST], None, None, test_groups
    model = fit(booster(metric), X[TRAIN], y[TRAIN], loss=loss, groups=train_groups, validation=validation, mesh=mesh)
    history = np.asarray(model.params.validation_metric)
    expected = je.evaluate(model, X[TEST], y[TEST], groups=test_groups, metric=metric)
    assert history[model.params.best_round - 1] == np.nanmax(history) == pytest.approx(expected, abs=1e-6)
    assert expected > 0.7


@pytest.mark.slow
def test_ndcg_on_a_holdout_of_whole_queries():
    X, y = classification(5000, 4)
    queries = np.random.default_rng(0).integers(500, size=5000)
    model = fit(booster("ndcg@3"), X, y, loss=je.losses.lambdarank(), groups=queries)
    rows = held_out_rows(booster(None), X, y * 1.0, groups=queries)
    expected = je.metrics.ndcg(3)(model(X[rows]), y[rows], groups=queries[rows])
    assert model.params.validation_metric[model.params.best_round - 1] == pytest.approx(expected, abs=1e-6)
