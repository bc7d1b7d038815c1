"""A many-level column of noise costs little, and real levels are still learned."""

import lightgbm
import numpy as np
import pandas as pd
import pytest

import jaxens as je
from tests.helpers import fit

N_TRAIN = 2000
BOOSTER, FOREST = je.gradient_boosting(), je.random_forest(n_members=30)


def slow(*values, **options):
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def table(n_levels=150, skew=0, effect=0.0, n_rows=N_TRAIN + 3000):
    """Four numeric columns, and last a categorical one whose levels' effects have the spread `effect`."""
    rng = np.random.default_rng(7)
    X = pd.DataFrame(rng.normal(size=(n_rows, 4)), columns=list("abcd"))
    frequencies = 1 / np.arange(1, n_levels + 1) ** skew
    level = rng.choice(n_levels, n_rows, p=frequencies / frequencies.sum())
    y = (2 * X.a + np.abs(X.b) + X.c * X.d / 2).to_numpy() + rng.normal(size=n_rows)
    return X.assign(level=pd.Categorical(level)), y + effect * rng.normal(size=n_levels)[level]


def held_out_loss(learner, X, y, **options):
    model = fit(learner, X[:N_TRAIN], y[:N_TRAIN], **options)
    return float(je.evaluate(model, X[N_TRAIN:], y[N_TRAIN:]))


def cost_of_the_column(learner, X, y, **options):
    return held_out_loss(learner, X, y, **options) / held_out_loss(learner, X.drop(columns="level"), y, **options)


def lightgbm_loss(X, y):
    model = lightgbm.LGBMRegressor(verbose=-1, n_jobs=1).fit(X[:N_TRAIN], y[:N_TRAIN])
    return np.mean((model.predict(X[N_TRAIN:]) - y[N_TRAIN:]) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        BOOSTER,
        FOREST,
        slow(je.extra_trees(n_members=30)),
        slow(je.tree(min_leaf_weight=10)),
        slow(je.boosting(je.oblivious_tree(l2=3), n_rounds=100, learning_rate=0.1)),
    ],
    ids=["booster", "forest", "extra", "tree", "oblivious"],
)
def test_a_column_of_noise_costs_under_a_tenth_and_has_little_importance(learner):
    for skew in 0, 1:
        assert cost_of_the_column(learner, *table(skew=skew)) < 1.1
    X, y = table()
    importance = np.asarray(je.explain.gain_importance(fit(learner, X[:N_TRAIN], y[:N_TRAIN])).values)
    assert importance[-1] < 0.08 * importance.sum()


def test_noise_costs_less_than_in_lightgbm_and_real_levels_are_learned_as_well():
    X, y = table()
    assert cost_of_the_column(BOOSTER, X, y) <= lightgbm_loss(X, y) / lightgbm_loss(X.drop(columns="level"), y)
    X, y = table(effect=1)
    assert held_out_loss(BOOSTER, X, y) < 1.05 * lightgbm_loss(X, y)
    assert cost_of_the_column(FOREST, X, y) < 0.85


@pytest.mark.slow
def test_noise_costs_a_classifier_little():
    X, y = table()
    assert cost_of_the_column(BOOSTER, X, y > 1, loss=je.losses.logistic()) < 1.05


@pytest.mark.slow
@pytest.mark.parametrize("learner", [BOOSTER, FOREST], ids=["booster", "forest"])
def test_noise_costs_little_under_uneven_weights(learner):
    weights = np.random.default_rng(0).exponential(size=N_TRAIN)
    assert cost_of_the_column(learner, *table(), weights=weights) < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("learner", [je.adaboost(je.tree(max_depth=4), n_rounds=50), je.bagging(BOOSTER, n_members=3)])
def test_noise_costs_little_under_an_ensembles_own_weights(learner):
    assert cost_of_the_column(learner, *table()) < 1.1


@pytest.mark.slow
def test_noise_costs_a_mixtures_gate_little_under_large_weights_that_are_no_counts():
    rng = np.random.default_rng(0)
    X, _ = table()
    y = np.where(X.a + rng.normal(size=len(X)) / 2 > 0, 3, -3) + rng.normal(size=len(X))
    mixture = je.mixture_of_experts([je.constant(), je.constant()], gate=je.tree(max_depth=3), n_rounds=5)
    assert cost_of_the_column(mixture, X, y, weights=rng.uniform(50, 150, N_TRAIN)) < 1.1


@pytest.mark.parametrize("learner", [BOOSTER, FOREST], ids=["booster", "forest"])
def test_the_discount_does_not_depend_on_the_targets_units(learner):
    X, y = table(effect=0.5, n_rows=N_TRAIN)
    expected = fit(learner, X, y)(X)
    for unit in 2.0**-20, 2.0**20:
        np.testing.assert_allclose(fit(learner, X, y * unit)(X) / unit, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        je.tree(max_depth=5, max_features=3),
        je.gradient_boosting(n_rounds=5),
        je.adaboost(je.tree(max_depth=3), n_rounds=4),
    ],
)
def test_integer_weights_are_repeated_rows(learner):
    X, y = table(n_levels=40, effect=0.7, n_rows=500)
    X[list("abcd")] = X[list("abcd")].round(1)
    counts = np.random.default_rng(0).integers(1, 4, len(X))
    rows = np.repeat(np.arange(len(X)), counts)
    repeated = fit(learner, X.iloc[rows], y[rows])
    np.testing.assert_allclose(fit(learner, X, y, weights=counts)(X), repeated(X), atol=1e-4)


@pytest.mark.parametrize(
    "learner",
    [je.tree(), slow(je.extra_trees(n_members=3)), slow(je.gradient_boosting(n_rounds=300, learning_rate=0.5))],
    ids=["tree", "extra", "booster"],
)
def test_noiseless_levels_are_fitted_exactly_even_if_neither_column_matters_alone(learner):
    first, second = np.random.default_rng(0).integers(0, 20, (2, N_TRAIN))
    X = pd.DataFrame({"first": pd.Categorical(first), "second": pd.Categorical(second)})
    effects = np.random.default_rng(1).normal(size=(2, 20))
    for y in effects[0, first], effects[0, first] + effects[1, second], (first + second) % 2 * 1.0:
        np.testing.assert_allclose(fit(learner, X, y)(X), y, atol=1e-2)


@pytest.mark.slow
def test_trees_that_draw_columns_fit_a_perfectly_balanced_checkerboard():
    first, second = np.divmod(np.arange(N_TRAIN) % 400, 20)
    X = pd.DataFrame({"first": pd.Categorical(first), "second": pd.Categorical(second)})
    y = (first + second) % 2 * 1.0
    np.testing.assert_allclose(fit(je.extra_trees(n_members=3), X, y)(X), y, atol=1e-5)


@pytest.mark.slow
def test_an_interaction_of_two_categories_is_found_beside_numeric_noise():
    rng, n_rows = np.random.default_rng(3), N_TRAIN + 3000
    first, second = rng.integers(0, 20, (2, n_rows))
    X = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=list("abc"))
    X = X.assign(first=pd.Categorical(first), second=pd.Categorical(second))
    y = 2.0 * ((first + second) % 2) + rng.normal(0, 0.3, n_rows)
    assert held_out_loss(BOOSTER, X, y) < 0.25
