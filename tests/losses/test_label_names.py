"""A data frame of several labels a row is matched by name."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxens as je
from tests.helpers import KEY

LOSS = je.losses.logistic()
X = np.random.default_rng(0).normal(size=(80, 3))
Y = pd.DataFrame(X + np.random.default_rng(1).normal(size=X.shape) > [0, 1, -1], columns=["a", "b", "c"])
REORDERED = Y[["c", "a", "b"]]


def fit(y=Y, learner=None, **options):
    return je.fit(KEY, learner or je.linear(), X, y, loss=LOSS, **options)


def booster():
    return je.boosting(je.linear(), n_rounds=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        lambda y: je.evaluate(fit(), X, y),
        lambda y: je.evaluate(fit(), X, y, metric="auc"),
        lambda y: je.refit(KEY, fit(), X, y)(X),
        lambda y: fit(learner=booster(), validation=(X, y)).params,
        lambda y: fit(y, booster(), init=fit(learner=booster()))(X),
    ],
    ids=["evaluate", "metric", "refit", "validation", "warm start"],
)
def test_the_order_of_the_columns_does_not_matter(use):
    jax.tree.map(np.testing.assert_array_equal, use(REORDERED), use(Y))


@pytest.mark.parametrize("library, make", [("pandas", "DataFrame"), ("polars", "DataFrame"), ("pyarrow", "table")])
def test_names_are_saved_and_other_columns_are_ignored(library, make, tmp_path):
    frame = getattr(pytest.importorskip(library), make)
    je.save(fit(frame(Y.to_dict("list"))), tmp_path / "model")
    wider = frame(REORDERED.assign(note="text").to_dict("list"))
    assert je.evaluate(je.load(tmp_path / "model"), X, wider) == je.evaluate(fit(), X, Y)


def test_missing_and_repeated_labels_are_named():
    with pytest.raises(ValueError, match=r"validation y lacks the label columns .*'b'"):
        fit(learner=booster(), validation=(X, Y.rename(columns={"b": "d"})))
    with pytest.raises(ValueError, match=r"y has the label columns .*'a'.* more than once"):
        je.evaluate(fit(), X, Y[["a", "b", "c", "a"]])


def test_a_frozen_model_must_have_the_same_order():
    with pytest.raises(ValueError, match="a frozen model has the labels"):
        fit(REORDERED, je.averaging([je.frozen(fit()), je.linear()]))


def test_arrays_and_repeated_names_go_by_position():
    expected = je.evaluate(fit(), X, REORDERED.to_numpy())
    assert expected > je.evaluate(fit(), X, Y)
    assert je.evaluate(fit(Y.to_numpy()), X, REORDERED) == expected
    assert je.evaluate(fit(Y.set_axis(["a", "a", "b"], axis=1)), X, REORDERED) == expected


def test_the_outputs_of_a_regression_go_by_position():
    model = je.fit(KEY, je.linear(), X, Y.astype(float))
    assert je.evaluate(model, X, REORDERED.astype(float)) == je.evaluate(model, X, REORDERED.to_numpy(float))


def test_the_classifier_matches_its_validation_labels():
    def params(y_val):
        return je.sklearn.Classifier(booster(), random_state=0).fit(X, Y, X_val=X, y_val=y_val).model_.params

    jax.tree.map(np.testing.assert_array_equal, params(REORDERED), params(Y))
