"""Averaging, voting, stacking, selection, Bayesian averaging, cross-fitting and calibration."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import norm
from sklearn.ensemble import StackingRegressor
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor

import jaxens as je
from tests.helpers import KEY, classification, fit, regression, ridge, spy

losses = je.losses
(X, Y), (X_NEW, Y_NEW) = regression(), regression(300, seed=1)
IDS = np.arange(200) % 4
FIRST_COLUMN = je.frozen(lambda X: X[:, 0])
assert_close = partial(np.testing.assert_allclose, atol=1e-4)


def always(value):
    return je.frozen(lambda X: jnp.broadcast_to(jnp.array(value), (len(X), *np.shape(value))))


def test_bagging_is_averaging_of_bootstrapped_learners():
    bagged = fit(je.bagging(je.stump(), n_members=4), X, Y)
    assert_close(fit(je.averaging([je.bootstrap(je.stump())] * 4), X, Y)(X_NEW), bagged(X_NEW), atol=1e-6)


def test_averaging_is_stacking_with_a_fixed_mean():
    members = [je.bootstrap(ridge), FIRST_COLUMN, je.bootstrap(ridge)]
    stacked = fit(je.stacking(members, meta=je.frozen(lambda X: X.mean(1))), X, Y)
    assert_close(fit(je.averaging(members), X, Y)(X_NEW), stacked(X_NEW), atol=1e-6)


def test_a_bootstrap_by_indices_and_by_weights_fit_the_same_tree():
    """Every value is drawn at least once, so both have the same bins."""
    codes = np.random.default_rng(0).integers(0, 6, (200, 4))
    rows, weights = je.sampling.bootstrap_indices(KEY, 200), je.sampling.bootstrap_weights(KEY, 200)
    by_rows, by_weights = (
        fit(je.tree(max_depth=4), codes[rows], Y[rows]),
        fit(je.tree(max_depth=4), codes, Y, weights=weights),
    )
    jax.tree.map(np.testing.assert_array_equal, by_rows.params.nodes, by_weights.params.nodes)
    assert_close(by_rows(codes), by_weights(codes), atol=1e-6)


def test_given_weights_follow_the_members_order_and_a_model_can_be_frozen():
    earlier = fit(ridge, X_NEW, Y_NEW)
    model = fit(je.averaging([je.frozen(earlier), always(7.0), je.frozen(fit(ridge, X, Y))], weights=[2, 1, 0]), X, Y)
    assert_close(model(X), (2 * earlier(X) + 7) / 3)
    assert_close(je.predict_members(model, X)[1], 7)


def test_a_frozen_model_must_agree_on_columns_and_cannot_hide_merged_targets():
    frame = pd.DataFrame(X, columns=list("abcd"))
    earlier = je.frozen(fit(ridge, frame, Y))
    with pytest.raises(ValueError, match="frozen model has the columns"):
        fit(earlier, frame[list("dcba")], Y)
    with pytest.warns(UserWarning, match="merges most of the distinct values in y"):
        fit(earlier, frame, 1e9 + Y.astype(float))


def test_a_linear_meta_on_scores_keeps_a_log_link_in_proportion():
    counts, truth = np.random.default_rng(0).poisson(np.exp(3 + X[:, 0])), je.frozen(lambda X: jnp.exp(3 + X[:, 0]))
    model = fit(je.stacking([truth], meta=je.linear(), use_scores=True), X, counts, loss=losses.poisson())
    np.testing.assert_allclose(model(X_NEW), np.exp(3 + X_NEW[:, 0]), rtol=0.1)


def test_they_print_as_the_calls_that_make_them():
    for call in (
        "stacking([mlp(), svm(kernel='linear')], meta=greedy(), folds=forward_folds(n_folds=3), refit=False)",
        "bayesian_averaging([calibrate(linear(), method='isotonic'), neighbors(n_neighbors=2)], prior=[1, 2])",
        "cross_fit(adaboost(mlp(hidden=[8], learning_rate=0.1, patience=None), n_rounds=3), folds=2)",
    ):
        assert repr(eval(call, vars(je) | vars(je.sampling))) == call


def test_a_tied_vote_goes_to_the_first_class():
    members, labels = [always([0.1, 0.2, 0.7]), always([0.3, 0.4, 0.3])], np.array(["a", "b", "c"])[IDS % 3]
    tied = fit(je.voting(members), X, labels, loss=losses.softmax())
    assert tied(X[:1]).tolist() == [[0, 0.5, 0.5]]
    assert je.predict_labels(tied, X[:1]) == "b"
    assert je.predict_labels(fit(je.voting(members, weights=[3, 2]), X, labels, loss=losses.softmax()), X[:1]) == "c"


@pytest.mark.slow
@pytest.mark.parametrize("passthrough", [False, True])
def test_stacking_matches_scikit_learn(passthrough):
    peers = [("ridge", Ridge(1e-3)), ("near", KNeighborsRegressor())]
    peer = StackingRegressor(peers, Ridge(2), cv=PredefinedSplit(IDS), passthrough=passthrough).fit(X, Y)
    stack = je.stacking([ridge, je.neighbors()], meta=je.linear(l2=2), folds=IDS, passthrough=passthrough)
    model = fit(stack, X, Y)
    assert_close(model(X_NEW), peer.predict(X_NEW))
    assert_close(je.out_of_fold(model).T, [cross_val_predict(each, X, Y, cv=peer.cv) for _, each in peers])
    assert model.params.member_weights is None


@pytest.mark.slow
def test_a_stack_passes_the_categories_of_a_subspace_through_to_its_meta_learner():
    frame = pd.DataFrame({"noise": X[:, 0], "kind": pd.Categorical(np.arange(200) % 3)})
    y = np.array([0.0, 5.0, 1.0])[frame.kind]
    stack = je.stacking([je.constant()], meta=je.linear(l2=1e-3), folds=2, passthrough=True)
    np.testing.assert_allclose(fit(je.subspace(stack, max_features=2), frame, y)(frame), y, atol=0.01)


def test_fold_models_are_pooled_without_a_refit():
    folds = np.array([LinearRegression().fit(X[k != IDS], Y[k != IDS]).predict(X_NEW) for k in range(4)])
    crossed = fit(je.cross_fit(ridge, folds=IDS), X, Y)
    assert_close(je.predict_members(crossed, X_NEW), folds)
    assert_close(crossed(X_NEW), folds.mean(0))
    stack = fit(je.stacking([ridge, FIRST_COLUMN], meta=je.greedy(), folds=IDS, refit=False), X, Y)
    assert_close(stack(X_NEW), np.asarray(stack.params.member_weights) @ [folds.mean(0), X_NEW[:, 0]])
    assert_close(stack.params.member_losses, np.mean((je.out_of_fold(stack) - Y[:, None]) ** 2, 0))


def test_cross_val_predict_keeps_offsets_and_far_targets_and_marks_untested_rows():
    ids, y = np.where(np.arange(200) < 8, -1, IDS), 1e9 + Y.astype(float)
    found = je.cross_val_predict(KEY, je.constant(), X, y, folds=ids, offset=X[:, 0])
    means = np.array([np.mean((y - X[:, 0])[ids != k]) for k in range(4)])
    np.testing.assert_allclose(found - 1e9, np.where(ids < 0, np.nan, means[ids] + X[:, 0] - 1e9), atol=1e-4)


def test_a_count_of_folds_balances_classes():
    found = je.cross_val_predict(KEY, je.constant(), X, np.arange(200) < 10, loss=losses.logistic())
    assert_close(found, 0.05)


def test_meta_gets_the_members_view_of_the_validation_rows():
    meta = je.boosting(ridge, n_rounds=3)
    model = fit(je.stacking([ridge, FIRST_COLUMN], meta=meta, passthrough=True), X, Y, validation=(X_NEW, Y_NEW))
    assert model.params.meta.validation_loss[-1] == pytest.approx(je.evaluate(model, X_NEW, Y_NEW), rel=1e-4)


def test_a_holdout_shows_meta_only_its_rows():
    model = fit(je.stacking([spy], meta=spy, folds=je.sampling.holdout(fraction=0.25), refit=False), X, Y)
    trained, tested = model.params.fits.members[0]["weights"][0, 0], model.params.meta["weights"]
    assert tested.sum() == 50
    np.testing.assert_array_equal(trained, 1 - tested)


def test_selection_over_a_grid_matches_a_grid_search():
    (X, y), penalties = regression(200, n_features=60), [0.1, 3, 30, 100, 1000]
    peer = GridSearchCV(Ridge(), {"alpha": penalties}, cv=PredefinedSplit(IDS), scoring="neg_mean_squared_error")
    model = fit(je.selection([always(0.0), *je.grid(je.linear, l2=penalties)], folds=IDS), X, y)
    assert_close(model.params.member_losses[1:], -peer.fit(X, y).cv_results_["mean_test_score"])
    assert model.params.best - 1 == peer.best_index_ > 0
    assert_close(model(X), peer.predict(X))


def test_a_grid_is_traced_once_however_long():
    traces = []

    def fit_mean(key, X, y, weights, loss):
        traces.append(key)
        return jnp.average(y, weights=weights)

    mean = je.learner(fit_mean, lambda params, X: jnp.full(len(X), params))
    fit(je.selection(je.grid(partial(je.subsample, mean), fraction=np.linspace(0.1, 1, 30))), X, Y)
    assert len(traces) == 1


def test_selection_uses_validation_rows_and_skips_a_failure():
    with pytest.warns(UserWarning, match=r"learners \[0\]"):
        model = fit(je.selection([always(np.nan), always(0.0), always(5.0)]), X, Y, validation=(X_NEW, Y_NEW + 5))
    assert_close(model(X), 5)
    assert je.out_of_fold(model).shape == (300, 3)


def test_bayesian_weights_are_prior_times_likelihood():
    y, chances = np.arange(200) < 104, np.array([0.5, 0.55, 0.6])
    model = fit(je.bayesian_averaging(list(map(always, chances)), prior=[1, 2, 3]), X, y, loss=losses.logistic())
    posterior = softmax(np.log([1, 2, 3]) + 104 * np.log(chances) + 96 * np.log(1 - chances))
    assert_close(model.params.member_weights, posterior)
    assert_close(model(X), posterior @ chances)


def test_regression_weights_fit_the_noise_and_a_bootstrap_softens_them():
    y = 1e4 * Y
    guesses = y.mean() + y.std() * np.array([0.05, -0.2])
    posterior = softmax([norm.logpdf(y, guess, np.sqrt(np.mean((y - guess) ** 2))).sum() for guess in guesses])
    plain, softened = (fit(je.bayesian_averaging(list(map(always, guesses)), n_draws=n), X, y) for n in (None, 2000))
    assert_close(plain.params.member_weights, posterior)
    draws = np.random.default_rng(0).dirichlet(np.ones(200), 20_000) @ (y[:, None] - guesses) ** 2
    assert_close(softened.params.member_weights, softmax(-100 * np.log(draws), 1).mean(0), atol=0.03)
    assert softened.params.member_weights[0] < posterior[0] - 0.05


def test_affine_calibration_finds_the_temperature():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(4000, 3))
    y = np.argmax(scores + rng.gumbel(size=scores.shape), 1)
    bold = je.frozen(lambda X: jax.nn.softmax(1.5 * X + jnp.array([[1.0, 0, 0]])))
    assert np.abs(fit(je.calibrate(bold), scores, y, loss=losses.softmax())(scores) - softmax(scores, 1)).mean() < 0.01


def test_isotonic_calibration_matches_scikit_learn():
    (X, y), weights = classification(), np.random.default_rng(0).integers(0, 3, 200)
    coarse = je.frozen(lambda X: jax.nn.sigmoid(jnp.round(5 * X[:, 0]) / 5))
    model = fit(je.calibrate(coarse, method="isotonic"), X, y, loss=losses.logistic(), weights=weights)
    peer = IsotonicRegression(out_of_bounds="clip").fit(coarse.predict_fn(X), y, weights)
    assert_close(model(X_NEW), peer.predict(coarse.predict_fn(X_NEW)))


@given(st.integers(0, 1000), st.sampled_from([0, 0.01, 1]), st.sampled_from([0, 1]), st.sampled_from([0, -1000]))
def test_isotonic_regression_of_noisy_constant_or_plunging_data(seed, noise, spread, plunge):
    rng = np.random.default_rng(seed)
    x = (5 + spread * np.sort(rng.normal(size=1000))).astype(np.float32)
    y = x + noise * rng.normal(size=1000) + plunge * (np.arange(1000) == 999)
    model = fit(je.calibrate(FIRST_COLUMN, method="isotonic"), x[:, None], y)
    assert_close(model(x[:, None]), IsotonicRegression().fit_transform(x.astype(float), y), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        je.boosting(je.bagging(je.stump(), n_members=2), n_rounds=30, learning_rate=0.5),
        je.bagging(je.stacking([ridge, je.neighbors()], meta=je.greedy(), folds=2), n_members=2),
        je.boosting(je.linear(), n_rounds=10, learning_rate=0.5),
        je.boosting(je.selection([ridge, je.neighbors()], folds=2), n_rounds=5, learning_rate=0.5),
        je.subspace(je.stacking([je.cross_fit(ridge, folds=2)], meta=ridge, passthrough=True), max_features=4),
    ],
    ids=["boosted-bags", "bagged-stacks", "boosted-linear", "boosted-selection", "two-levels"],
)
def test_nestings_learn(learner):
    assert je.evaluate(fit(learner, X, Y), X_NEW, Y_NEW) < 0.35 * Y_NEW.var()


@pytest.mark.slow
def test_one_table_with_missing_values_and_text_labels_feeds_a_mixed_stack():
    (X, y), (X_new, y_new) = (classification(300, 3, missing=0.05, seed=seed) for seed in (0, 1))
    members = [je.linear(), je.svm(n_landmarks=30), je.mlp(n_epochs=20), je.neighbors(), je.oblique_stump()]
    model = fit(je.stacking(members, folds=2), X, np.array(list("abc"))[y], loss=losses.softmax())
    member_losses = -np.log(np.maximum(je.predict_members(model, X_new)[:, np.arange(300), y_new], 1e-7)).mean(1)
    assert je.evaluate(model, X_new, np.array(list("abc"))[y_new]) < 1.05 * member_losses.min() < 0.75
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X_new), model(X_new))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: je.stacking(ridge), {}, "must be a list"),
        (lambda: je.stacking([je.linear]), {}, "call it"),
        (lambda: je.stacking([ridge], passthrough=True), {}, "needs another meta"),
        (lambda: je.averaging([ridge], weights=[1, 2]), {}, "one entry for each"),
        (lambda: je.voting([ridge]), {}, "needs a classification loss"),
        (lambda: je.cross_fit(ridge, folds=IDS[:50]), {}, "lengths must match"),
        (lambda: je.cross_fit(ridge, folds=300), {}, "at least 300 rows"),
        (lambda: je.cross_fit(ridge, folds=je.sampling.group_kfold()), {}, "needs groups"),
        (lambda: je.cross_fit(ridge), {"groups": np.zeros(200)}, "no row could be held out"),
        (lambda: je.cross_fit(ridge, folds=IDS), {"groups": np.arange(200) // 2}, "one group in different folds"),
        (lambda: je.stacking([ridge, je.linear()]), {"offset": Y}, "cannot honour an offset"),
        (lambda: je.selection(je.grid(je.linear, l2=1)), {}, "list of values"),
    ],
)
def test_mistakes_are_named(make, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(make(), X, Y, **options)


def test_fold_models_are_averaged_alike_for_many_rows_and_for_few():
    """On a CPU, jaxlib 0.10.2 would give the later members the predictions of the first ones."""
    X, y = regression(60)
    model = fit(je.stacking([je.linear(l2=4.0**power) for power in range(8)], folds=10, refit=False), X, y)
    many = je.predict_members(model, np.tile(X, (150, 1)))
    np.testing.assert_allclose(many, np.tile(je.predict_members(model, X), 150), atol=1e-5)
