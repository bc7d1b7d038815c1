"""`refit` against NumPy, LightGBM and finite differences."""

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pandas as pd
import pytest
from jax.test_util import check_grads

import jaxens as je
from tests.helpers import KEY, assert_monotone, classification, fit, regression, signature

X, y = regression(300, missing=0.05)
NEW_X, NEW_Y = regression(250, seed=1, missing=0.05)
WEIGHTS = np.random.default_rng(2).uniform(0.5, 2, 250).astype(np.float32)


def leaf_means(leaves, values, weights):
    return np.bincount(leaves, weights * values, 999) / np.maximum(np.bincount(leaves, weights, 999), 1e-30)


@pytest.mark.parametrize("make", [je.tree, je.oblivious_tree, je.oblique_tree])
def test_a_tree_keeps_its_splits_and_gets_the_weighted_means(make):
    model = fit(make(max_depth=3), X, y)
    refitted = je.refit(KEY, model, NEW_X, NEW_Y, weights=WEIGHTS)
    np.testing.assert_array_equal(je.leaf_indices(refitted, X), je.leaf_indices(model, X))
    leaves = je.leaf_indices(model, NEW_X)[:, 0]
    np.testing.assert_allclose(refitted(NEW_X), leaf_means(leaves, NEW_Y, WEIGHTS)[leaves], atol=1e-5)


def test_a_leaf_without_rows_predicts_as_its_nearest_ancestor_that_has_some():
    steps = np.arange(8.0)[:, None]
    model = fit(je.tree(), steps, steps[:, 0])
    refitted = je.refit(KEY, model, steps[[0, 4, 6, 7]], np.array([10.0, 20, 30, 50]), weights=[1, 1, 3, 1])
    np.testing.assert_allclose(refitted(steps), [10, 10, 10, 10, 20, 20, 30, 50])
    refitted = je.refit(KEY, refitted, steps[[6, 7]], np.array([30.0, 50]), weights=[3, 1])
    np.testing.assert_allclose(refitted(steps), [35, 35, 35, 35, 35, 35, 30, 50])
    assert refitted.params.n_leaves == 8
    shap = je.explain.shap_values(refitted, steps)
    np.testing.assert_allclose(shap.base_value + shap.values.sum(1), refitted(steps), rtol=1e-5)


def test_the_ancestor_is_found_in_a_tree_as_deep_as_it_has_leaves():
    steps = np.arange(30.0)[:, None]
    model = fit(je.tree(), steps, 4 ** steps[:, 0] / 4**20)
    np.testing.assert_allclose(je.refit(KEY, model, steps[[0]], np.array([7.0]))(steps), 7, rtol=1e-6)


def test_a_booster_takes_newton_steps_round_by_round():
    labels = NEW_Y > 0
    model = fit(je.boosting(je.tree(max_depth=3), n_rounds=6, learning_rate=0.3), X, y > 0, loss=je.losses.logistic())
    share = np.average(labels, weights=WEIGHTS)
    scores = np.full(len(labels), np.log(share / (1 - share)))
    for leaves in je.leaf_indices(model, NEW_X).T:
        p = 1 / (1 + np.exp(-scores))
        scores += 0.3 * leaf_means(leaves, (labels - p) / (p * (1 - p)), WEIGHTS * p * (1 - p))[leaves]
    refitted = je.refit(KEY, model, NEW_X, labels, weights=WEIGHTS)
    np.testing.assert_allclose(je.predict_scores(refitted, NEW_X), scores, atol=1e-4)
    np.testing.assert_allclose(refitted.params.train_loss[-1], je.evaluate(refitted, NEW_X, labels, WEIGHTS), rtol=1e-5)


@pytest.mark.parametrize("objective", ["regression", "binary"])
def test_it_matches_lightgbms_refit_with_no_decay(objective):
    old_y, new_y = (y, NEW_Y + 1) if objective == "regression" else (y > 0, NEW_Y > 0.5)
    settings = {"objective": objective, "num_leaves": 6, "learning_rate": 0.2, "verbose": -1}
    booster = lightgbm.train(settings, lightgbm.Dataset(X, old_y), 10)
    expected = booster.refit(NEW_X, new_y, decay_rate=0).predict(X)
    assert np.abs(expected - booster.predict(X)).mean() > 0.05
    np.testing.assert_allclose(je.refit(KEY, je.import_model(booster), NEW_X, new_y)(X), expected, atol=1e-5)


def test_rounds_keep_their_own_rates_and_only_the_kept_ones_run():
    first = fit(je.boosting(je.stump(), n_rounds=3, learning_rate=0.9), X, y)
    model = fit(je.boosting(je.stump(), n_rounds=3, learning_rate=0.1), X, y, init=first)
    np.testing.assert_allclose(je.refit(KEY, model, X, y)(X), model(X), atol=1e-5)

    stopped = fit(je.boosting(je.tree(max_depth=3), n_rounds=200, learning_rate=0.7, patience=5), X, y)
    params = je.refit(KEY, stopped, NEW_X, NEW_Y).params
    assert params.best_round == stopped.params.best_round < 50
    assert np.isfinite(params.train_loss).sum() == np.count_nonzero(params.step_sizes) == params.best_round
    assert np.isnan(params.validation_loss).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        je.random_forest(n_members=3),
        je.gradient_boosting(n_rounds=4, max_depth=3),
        je.bagging(je.honest(je.tree()), n_members=2),
        je.linear(),
        je.deep_ensemble(n_members=2, hidden=(4,), activation=jnp.tanh, n_epochs=2, patience=None),
    ],
    ids=["forest", "booster", "honest", "linear", "deep ensemble"],
)
def test_gradients_in_the_targets_and_the_weights_match_finite_differences(learner):
    with jax.enable_x64():
        model = fit(learner, X[:80], y[:80].astype(float))

        @jax.jit
        def predictions(targets, weights):
            return je.refit(KEY, model, NEW_X[:60], targets, weights=weights)(X[:10])

        arguments = jnp.asarray(NEW_Y[:60], float), jnp.asarray(WEIGHTS[:60], float)
        check_grads(predictions, arguments, order=1, modes=["rev"], eps=1e-5, atol=1e-4, rtol=1e-4)
        assert all(gradient.any() for gradient in jax.grad(lambda *a: predictions(*a).sum(), (0, 1))(*arguments))


def test_a_deep_ensemble_trains_its_own_members_on():
    model = fit(je.deep_ensemble(n_members=3, hidden=(8,), n_epochs=4, learning_rate=0.01), X, y)
    refitted = je.refit(jax.random.key(1), model, X, y)
    assert je.evaluate(refitted, X, y) < 0.9 * je.evaluate(model, X, y)
    before, after = (np.asarray(each.params.members.parameters[0][0]).reshape(3, -1) for each in (model, refitted))
    distances = np.linalg.norm(before[:, None] - after[None], axis=2)
    assert distances.argmin(1).tolist() == [0, 1, 2] and distances.diagonal().max() < distances.max() / 3


def test_a_monotone_constraint_holds_against_the_new_rows_and_in_empty_leaves():
    complete, targets = regression(300)
    for learner in je.tree(monotone={0: 1}), je.gradient_boosting(n_rounds=5, max_depth=4, monotone={0: 1}):
        model = fit(learner, complete, targets)
        refitted = je.refit(KEY, model, complete[:40], np.sin(3 * complete[:40, 0]))
        assert assert_monotone(refitted, complete, 0, 1) > 0


def test_a_quantile_forest_gives_the_new_targets_and_has_room_for_no_more_rows():
    model = fit(je.quantile_forest(n_members=5, max_depth=4), X, y)
    prices = np.round(20 + NEW_Y[:100].astype(float), 2)
    refitted = je.refit(KEY, model, NEW_X[:100], prices)
    assert signature(refitted) == signature(model)
    assert np.isin(je.predict_quantiles(refitted, NEW_X[:100], [0.1, 0.5, 1.0]), prices).all()
    with pytest.raises(ValueError, match="at most the 300 of the first fit, not 600"):
        je.refit(KEY, model, np.tile(X, (2, 1)), np.tile(y, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        je.neighbors(),
        je.svm(),
        je.calibrate(je.linear(), method="isotonic"),
        je.stacking([je.linear(), je.constant()], meta=je.linear()),
        je.selection([je.constant(), je.linear()]),
    ],
    ids=str,
)
def test_learners_with_no_splits_are_fitted_again(learner):
    refitted = je.refit(KEY, fit(learner, X, y), NEW_X[:100], NEW_Y[:100] + 3)
    np.testing.assert_allclose(refitted(X), fit(learner, NEW_X[:100], NEW_Y[:100] + 3)(X), atol=2e-3)


@pytest.mark.slow
def test_a_stack_does_not_trust_splits_that_saw_the_rows():
    noise = np.random.default_rng(0).normal(size=300).astype(np.float32)
    model = fit(je.stacking([je.tree(), je.constant()], folds=3), X, noise)
    refitted = je.refit(jax.random.key(1), model, X, noise)
    assert refitted.params.member_weights[0] < 0.2
    with pytest.raises(ValueError, match="after refit"):
        je.out_of_fold(refitted)


def test_no_row_counts_as_held_out_afterwards():
    forest = je.refit(KEY, fit(je.random_forest(n_members=3), X, y), NEW_X, NEW_Y)
    with pytest.raises(ValueError, match=r"no row is out of bag.*refitted"):
        je.oob_evaluate(forest, NEW_X, NEW_Y)
    booster = je.refit(KEY, fit(je.boosting(je.stump(), n_rounds=3), X, y), NEW_X, NEW_Y)
    for rows in (X, y), (NEW_X, NEW_Y):
        with pytest.warns(UserWarning, match="was trained on"):
            je.split_conformal(booster, *rows)


def test_a_transform_with_its_own_fit_and_predict_keeps_its_trees_splits():
    class Centre(je.Transform):
        def fit(self, key, prepared, data, loss):
            mean = jnp.average(data.y, weights=data.weights)
            return {"mean": mean, "inner": self.learner.fit(key, prepared, data.replace(y=data.y - mean), loss)}

        def predict(self, params, X):
            return params["mean"] + self.learner.predict(params["inner"], X)

    learner = je.tree(min_leaf_weight=20)
    wrapped, plain = (je.refit(KEY, fit(each, X, y), NEW_X, NEW_Y + 5) for each in (Centre(learner), learner))
    np.testing.assert_allclose(wrapped(X), plain(X), atol=1e-5)


def test_frames_labels_and_offsets_are_read_as_in_the_first_fit():
    frame = pd.DataFrame({"town": list("abc") * 20, "time": 1.7e9 + np.arange(60)})
    model = fit(je.tree(), frame, np.where(frame.town == "a", "yes", "no"), loss=je.losses.logistic())
    flipped = np.where(frame.town == "a", "no", "yes")
    np.testing.assert_array_equal(
        je.predict_labels(je.refit(KEY, model, frame[["time", "town"]], flipped), frame), flipped
    )
    with pytest.warns(UserWarning, match="Fit a new model to learn new levels.*'d'"):
        je.refit(KEY, model, frame.replace("c", "d"), flipped)
    with pytest.raises(ValueError, match="maybe"):
        je.refit(KEY, model, frame, ["maybe"] * 60)

    model = fit(je.stump(), X, y)
    np.testing.assert_allclose(je.refit(KEY, model, X, y + X[:, 3] ** 0, offset=np.ones(300))(X), model(X), atol=1e-5)


def test_bad_input_raises_or_under_a_trace_gives_nan():
    features, labels = classification(100)
    model = fit(je.adaboost(je.stump(), n_rounds=3), features, labels, loss=je.losses.logistic())
    with pytest.raises(ValueError, match="cannot honour an offset"):
        je.refit(KEY, model, features, labels, offset=np.zeros(100))
    with pytest.raises(TypeError, match="model must be"):
        je.refit(KEY, je.stump(), features, labels)
    with pytest.raises(ValueError, match="weights"):
        je.refit(KEY, model, features, labels, weights=-np.ones(100))
    traced = jax.jit(lambda weights: je.refit(KEY, model, features, labels, weights=weights))(-np.ones(100))
    assert np.isnan(traced(features)).all()

    keeps_rows = fit(je.learner(lambda key, X, y, w, loss: y, lambda y, X: jnp.full(len(X), y[0])), X, y)
    with pytest.raises(ValueError, match="cannot keep the shapes"):
        je.refit(KEY, keeps_rows, NEW_X, NEW_Y)


@pytest.mark.slow
def test_sharded_rows_give_the_same_model():
    model = fit(je.gradient_boosting(n_rounds=3, max_depth=3), X, y)
    rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    sharded_X, sharded_y = jax.device_put((NEW_X[:248], NEW_Y[:248]), rows)
    expected = je.refit(KEY, model, NEW_X[:248], NEW_Y[:248])
    np.testing.assert_allclose(je.refit(KEY, model, sharded_X, sharded_y)(X), expected(X), atol=1e-5)
    np.testing.assert_array_equal(je.leaf_indices(model, sharded_X), je.leaf_indices(model, NEW_X[:248]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner", [je.boosting(je.oblique_stump(), n_rounds=3), je.quantile_forest(n_members=2, max_depth=2)], ids=str
)
def test_refitting_and_softening_commute(learner):
    model = fit(learner, X, y)
    refitted = je.refit(KEY, je.soften(model, temperature=0.3), NEW_X, NEW_Y)
    expected = je.soften(je.refit(KEY, model, NEW_X, NEW_Y), temperature=0.3)
    np.testing.assert_allclose(refitted(X), expected(X), atol=1e-5)


def test_the_targets_may_move_far_from_those_of_the_first_fit():
    learner = je.boosting(je.stump(), n_rounds=5)
    near, far = fit(learner, X, y), fit(learner, X, y.astype(float) + 1e9)
    np.testing.assert_allclose(je.refit(KEY, far, X, jnp.asarray(y))(X), near(X), atol=1e-5)
    np.testing.assert_allclose(je.refit(KEY, near, X, y.astype(float) + 1e9)(X) - 1e9, near(X), atol=1e-5)
    network = fit(je.mlp(hidden=(), n_epochs=1), X, y.astype(float) + 1e9)
    with pytest.warns(UserWarning, match="fit a new model, whose origin"):
        je.refit(KEY, network, X, jnp.asarray(y))


def test_target_encoding_follows_the_scale_of_the_new_targets():
    rng = np.random.default_rng(0)
    codes = rng.integers(40, size=(300, 1))
    targets = rng.normal(size=40)[codes[:, 0]] + 0.1 * y
    model = fit(je.target_encode(je.tree(max_depth=3), categorical=[0]), codes, targets)
    np.testing.assert_allclose(100 * je.refit(KEY, model, codes, targets / 100)(codes), model(codes), atol=1e-4)
