"""A warm start names the levels, columns and classes that the first fit never saw."""

import numpy as np
import pandas as pd
import pytest

import jaxens as je
from tests.helpers import KEY, fit

Y = np.arange(4.0)
FIRST = pd.DataFrame({"kind": list("bcbc"), "shop": pd.Categorical([1, 2, 2**60 + 1, 2]), "note": [None] * 4})
BOOSTER = je.boosting(je.constant(), n_rounds=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": list("abbz")}, r"\['a', 'z'\] in column 'kind'"),
        ({"shop": [1, 2, 2**60 + 2, 2]}, rf"\[{2**60 + 2}\] in column 'shop'"),
        ({"note": ["late", None, None, None]}, r"\['late'\] in column 'note'"),
        ({"note": Y}, r"columns \['note'\]: they were empty"),
        ({"size": Y}, r"Drop the columns \['size'\]"),
    ],
)
def test_what_is_new_in_a_frame_is_named(changes, message):
    first = fit(BOOSTER, FIRST, Y)
    with pytest.warns(UserWarning, match=message) as caught:
        je.fit(KEY, BOOSTER, FIRST.assign(**changes), Y, init=first)
    assert [warning.filename for warning in caught] == [__file__]


def test_known_levels_and_rows_without_weight_are_quiet():
    first = fit(BOOSTER, FIRST, Y)
    for X in FIRST.assign(kind=list("abbb")), je.encode(first, FIRST):
        assert fit(BOOSTER, X, Y, weights=[0, 1, 1, 1], init=first).levels == first.levels


@pytest.mark.parametrize("learner", [je.mlp(hidden=[], n_epochs=1, patience=None), je.standardize(BOOSTER)])
def test_columns_that_the_first_scaling_ignores_are_named(learner):
    X = np.stack([Y, np.full(4, np.nan), np.ones(4), np.ones(4)], 1)
    first = fit(learner, X, Y)
    fit(learner, X, Y, init=first)
    X[:, 1:3] = Y[:, None]
    with pytest.warns(UserWarning, match=r"columns \[1, 2\]: they were constant or empty"):
        fit(learner, X, Y, init=first)


def test_new_codes_in_an_array_are_named():
    booster = je.boosting(je.stump(categorical=[0]), n_rounds=1)
    first = fit(booster, np.array([[0], [1], [0], [1]]), Y)
    with pytest.warns(UserWarning, match=r"\[7\] in column 0"):
        fit(booster, np.array([[0], [7], [-1], [1]]), Y, init=first)


@pytest.mark.parametrize(("labels", "new"), [(list("abab"), "c"), ([0, 1, 0, 1], 2)])
def test_a_new_class_is_named(labels, new):
    first = fit(BOOSTER, FIRST, labels, loss=je.losses.softmax())
    with pytest.raises(ValueError, match=f"row 3 is {new!r}"):
        fit(BOOSTER, FIRST, [*labels[:3], new], init=first)


def test_missing_values_that_a_network_has_no_indicator_for_are_named():
    network, X = je.mlp(hidden=[], n_epochs=1, patience=None), np.stack([Y] * 4, 1)
    X[0, 0] = np.nan
    first = fit(network, X, Y)
    X[1, :2] = np.nan
    with pytest.warns(UserWarning, match=r"missing values in the columns \[1\]"):
        fit(network, X, Y, init=first)


@pytest.mark.parametrize("earlier", [0, np.nan])
def test_values_that_merge_under_the_first_fits_origin_are_named(earlier):
    times = 1.7e9 + Y
    first = fit(BOOSTER, np.full((4, 1), earlier, float), Y)
    with pytest.warns(UserWarning, match="^fit a new model.*merges most of the distinct values in column 0"):
        fit(BOOSTER, times[:, None], Y, init=first)
    with pytest.warns(UserWarning, match="merges most of the distinct values in y"):
        fit(BOOSTER, Y[:, None], times, init=first)
    fit(BOOSTER, times[:, None] + 9, times + 9, init=fit(BOOSTER, times[:, None], times))


@pytest.mark.filterwarnings("error")
def test_differences_of_prices_are_not_taken_for_values_that_merge():
    rng = np.random.default_rng(0)
    prices, discounts = rng.uniform(10, 500, 400).round(2), rng.choice([0.5, 0.99, 1.99, 4.99], 400)
    X = (prices - (prices - discounts).round(2))[:, None]
    assert len(np.unique(X)) > 20
    booster = je.boosting(je.tree(max_depth=2), n_rounds=1, learning_rate=1)
    model = fit(booster, X, discounts, init=fit(booster, X, discounts))
    np.testing.assert_allclose(model(X), discounts, atol=0.05)


def test_a_warm_start_is_not_blamed_for_values_that_no_origin_separates():
    X = np.array([0, 1e-9, *1.7e9 + np.arange(38)])[:, None]
    with pytest.warns(UserWarning, match="^centre or rescale X"):
        first = fit(BOOSTER, X, np.arange(40.0))
    with pytest.warns(UserWarning, match="^centre or rescale X"):
        fit(BOOSTER, X, np.arange(40.0), init=first)
