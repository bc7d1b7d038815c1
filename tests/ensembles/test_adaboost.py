import numpy as np
import pytest
from sklearn.ensemble import AdaBoostClassifier

import jaxens as je
from tests.helpers import classification, fit, regression, ridge, spy

losses = je.losses


def small_integers(n_classes):
    X, y = classification(300, n_classes)
    return np.round(2 * X), y


@pytest.mark.parametrize(("loss", "n_classes", "rate"), [(losses.logistic(), 2, 1), (losses.softmax(), 4, 0.5)])
def test_it_matches_scikit_learn_round_by_round(loss, n_classes, rate):
    (X, y), weights = small_integers(n_classes), np.random.default_rng(0).uniform(1, 2, 300)
    peer = AdaBoostClassifier(n_estimators=40, learning_rate=rate).fit(X, y, weights)
    model = fit(je.adaboost(je.stump(), n_rounds=40, learning_rate=rate), X, y, loss=loss, weights=weights)
    np.testing.assert_allclose(model.params.errors, peer.estimator_errors_, atol=1e-5)
    np.testing.assert_allclose(model.params.alphas * (2 if n_classes == 2 else 1), peer.estimator_weights_, atol=1e-4)
    np.testing.assert_array_equal(loss.decide(je.staged_predict(model, X)), list(peer.staged_predict(X)))
    np.testing.assert_allclose(je.staged_predict(model, X)[-1], model(X), atol=1e-5)
    assert model.params.stop_reason == "all rounds ran"


def test_the_textbook_identities_hold():
    X, y = small_integers(2)
    model = fit(je.adaboost(je.stump(), n_rounds=20), X, y, loss=losses.exponential())
    errors, alphas, weights = model.params.errors, model.params.alphas, je.replay_weights(model, X, y)
    votes = np.where(je.predict_members(model, X) > 0.5, 1, -1)
    wrong = votes != 2 * y - 1
    np.testing.assert_allclose(alphas, np.log((1 - errors) / errors) / 2, rtol=1e-4)
    np.testing.assert_allclose(je.predict_scores(model, X), np.asarray(alphas) @ votes, atol=1e-5)
    np.testing.assert_allclose(np.mean(weights * wrong, 1), errors, atol=1e-5)
    np.testing.assert_allclose(np.mean(weights[1:] * wrong[:-1], 1), 0.5, atol=1e-5)
    assert je.evaluate(model, X, y) == pytest.approx(np.prod(2 * np.sqrt(errors * (1 - errors))), rel=1e-4)


def test_regression_matches_a_plain_r2():
    X, y = regression(80)
    design, weights, members, says = np.c_[X, np.ones(80)], np.ones(80), [], []
    for _ in range(4):
        members.append(
            design @ np.linalg.solve(design.T * weights @ design + 1e-3 * np.eye(5), design.T @ (weights * y))
        )
        mistakes = np.abs(members[-1] - y) / np.abs(members[-1] - y).max()
        beta = np.average(mistakes, weights=weights) / np.average(1 - mistakes, weights=weights)
        weights *= beta ** (1 - mistakes)
        weights /= weights.mean()
        says.append(-np.log(beta))
    median = np.quantile(members, 0.5, axis=0, weights=says, method="inverted_cdf")
    model = fit(je.adaboost(ridge, n_rounds=4), X, y, loss=losses.absolute_error())
    np.testing.assert_allclose(model.params.alphas, says, rtol=1e-3)
    np.testing.assert_allclose(model(X), median, atol=1e-4)
    np.testing.assert_allclose(je.staged_predict(model, X)[[0, -1]], [members[0], median], atol=1e-4)


def test_resampling_draws_by_the_replayed_weights():
    X, y = small_integers(2)
    y = np.arange(300) < 30
    model = fit(je.adaboost(je.bootstrap(spy, kind="weighted"), n_rounds=2), X, y, loss=losses.logistic())
    drawn = np.asarray(model.params.members["weights"][1])
    np.testing.assert_allclose(je.replay_weights(model, X, y)[1], np.where(y, 5, 5 / 9), rtol=1e-5)
    np.testing.assert_allclose(drawn, drawn.round(), atol=1e-4)
    assert 120 < drawn[y].sum() < 180


def test_labels_under_squared_error_get_a_warning():
    X, y = small_integers(2)
    with pytest.warns(UserWarning, match="AdaBoost for regression"):
        fit(je.adaboost(ridge, n_rounds=2), X, 1.0 * y)


def test_an_unlucky_resample_is_dropped_without_stopping():
    X = np.random.default_rng(0).normal(size=(300, 10))
    y, booster = np.sum(X**2, 1) > 9.34, je.adaboost(je.bootstrap(je.stump(), kind="weighted"), n_rounds=300)
    params = fit(booster, X, y, loss=losses.logistic()).params
    assert params.rounds_run == 300
    assert (params.alphas == 0).any()
    np.testing.assert_array_equal(params.alphas == 0, params.errors > 0.5 - 2.5e-6)
