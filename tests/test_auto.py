"""The default for a table."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import jaxens as je
from jaxens.core.learner import for_table, layers
from tests.helpers import KEY, classification, fit, regression

losses = je.losses


def recipe(learner, n_rows, n_columns=10, loss=None):
    return for_table(learner, n_rows, n_columns, loss or losses.squared_error())


def work(stack):
    """The most rounds and epochs of a fold."""
    return [sum(getattr(layer, name, 0) for each in stack.learners for layer in layers(each)) for name in STEPS]


STEPS = "n_rounds", "n_epochs"


@pytest.mark.parametrize("n_rows", [500, 20_000, 10**6])
def test_the_work_follows_effort(n_rows):
    efforts = np.array([0.25, 1, 2, 4, 30, 100])
    per_effort = np.array([work(recipe(je.auto(effort=effort), n_rows)) for effort in efforts]) / efforts[:, None]
    assert (per_effort.max(0) < 1.4 * per_effort.min(0)).all()


def test_each_kind_of_member_compiles_once():
    assert len(recipe(je.auto(effort=9), 500).batches) == 6
    assert len(recipe(je.auto(), 20_000).batches) == 3


def test_the_members_follow_the_table_wherever_auto_is_nested():
    small, large = (recipe(je.calibrate(je.averaging([je.linear(), je.auto()])), n_rows) for n_rows in (100, 50_000))
    assert repr(recipe(je.auto(), 100)) in repr(small) != repr(large)
    assert work(recipe(je.auto(), 20_000, loss=losses.softmax(26)))[0] < work(recipe(je.auto(), 20_000))[0] / 5
    assert recipe(je.auto(), 3).folds == 3
    other = je.calibrate(je.averaging([je.linear(), je.stump()]))
    assert recipe(other, 100) is other


def test_members_or_folds_that_a_user_replaced_are_kept():
    assert repr(recipe(je.auto().replace(learners=(je.linear(),)), 100).learners) == "(linear(),)"
    assert recipe(je.auto().replace(folds=3), 100).folds == 3


def test_it_prints_as_its_call():
    assert repr(je.auto()) == "auto()"
    assert repr(je.auto(effort=2, metric="auc")) == "auto(effort=2, metric=auc)"
    assert "meta=linear()" in repr(je.auto().replace(meta=je.linear()))


@pytest.mark.parametrize("effort", [0, -1, 101, np.nan, np.inf, "high", None, [1, 2]])
def test_a_bad_effort_is_refused(effort):
    with pytest.raises((TypeError, ValueError), match="effort"):
        je.auto(effort=effort)
    with pytest.raises((TypeError, ValueError), match="effort"):
        je.auto().replace(effort=effort)


def test_a_traced_effort_is_refused():
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda effort: je.auto(effort=effort))(1.0)


@pytest.mark.slow
def test_auto_beats_each_member_on_average_on_raw_frames_and_is_saved_whole(tmp_path):
    """On one table the luckiest member may win by a little."""
    errors, member_errors = [], []
    for seed in range(4):
        X, y = regression(1200, seed=seed, missing=0.05)
        shop = np.random.default_rng(seed).integers(0, 70, 1200)
        frame = pd.DataFrame(X, columns=list("abcd")).assign(shop=shop.astype(str), odd=shop % 2 > 0)
        y = y + np.sin(shop)
        model = fit(je.auto(effort=0.3), frame[:600], y[:600])
        errors.append(je.evaluate(model, frame[600:], y[600:]))
        member_errors.append(np.mean((je.predict_members(model, frame[600:]) - y[600:]) ** 2, 1))
    assert np.mean(errors) < np.mean(member_errors, 0).min() < 0.3 * y.var()
    je.save(model, tmp_path / "auto.npz")
    np.testing.assert_array_equal(je.load(tmp_path / "auto.npz")(frame[600:]), model(frame[600:]))


@pytest.mark.slow
def test_a_metric_weighs_the_members_and_is_on_the_leaderboard(capsys):
    X, y = classification(300)
    model = fit(je.auto(effort=0.1, metric="auc"), X, y, loss=losses.logistic(), progress=True)
    assert "10/10" in capsys.readouterr().err
    board, held_out = je.explain.members(model), np.asarray(je.out_of_fold(model))
    np.testing.assert_allclose(board["auc"], [roc_auc_score(y, member) for member in held_out.T], rtol=1e-5)
    assert roc_auc_score(y, held_out @ board["weight"]) >= board["auc"].max() - 1e-4
    assert not any("#" in name for name in board["name"])


@pytest.mark.slow
def test_jit_equals_eager_and_weight_zero_equals_no_row():
    X, y = regression(120)
    weights = (np.arange(120) % 4 > 0).astype(np.float32)
    learner = je.auto(effort=0.02)
    eager = fit(learner, X[weights > 0], y[weights > 0])
    traced = jax.jit(lambda X, y, weights: je.fit(KEY, learner, X, y, weights=weights))(X, y, weights)
    np.testing.assert_allclose(traced(X), eager(X), atol=1e-3)
