"""The tables of members and of nodes."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxens as je
from jaxens.explain._member_names import member_names
from tests.helpers import fit, regression

explain, losses = je.explain, je.losses
X, Y = regression(150, missing=0.1)
FRAME = pd.DataFrame(
    {
        "size $": 100 + 7 * X[:, 0].astype(float),
        "far": 1e10 + X[:, 1].astype(float),
        "kind": pd.Series(np.array(list("uvwxyz"))[np.arange(150) % 6]).where(np.arange(150) % 11 > 0),
        "day": pd.Timestamp("2021-03-01") + pd.to_timedelta(np.arange(150) % 17, "D"),
    }
)
Y = Y + np.arange(150) % 2 + (np.arange(150) % 17 > 8)
THREE = np.array(["low", "mid", "top"])[np.digitize(Y, [0.5, 1.5])]
TREE = je.tree(max_depth=3, min_leaf_weight=12)


def predict_from(table, frame):
    """The output of one member, from its nodes alone."""
    total = 0
    for _, tree in table.groupby("tree"):
        nodes = tree.set_index("node").to_dict("index")
        leaves = []
        for row in frame.to_dict("records"):
            number = 0
            while (node := nodes[number])["left"] >= 0:
                value = row[node["column"]]
                if pd.isna(value):
                    goes_left = node["missing_left"]
                else:
                    goes_left = value <= node["threshold"] if node["levels"] is None else value in node["levels"]
                number = node["left" if goes_left else "right"]
            leaves.append(number)
        total = total + tree["tree_weight"].iloc[0] * tree.filter(like="value").to_numpy()[leaves]
    return total


slow = pytest.mark.slow
JOINT = je.boosting(je.oblivious_tree(max_depth=3, min_leaf_weight=12), n_rounds=3, joint=True)


@pytest.mark.parametrize(
    ("learner", "y", "loss"),
    [
        (je.tree(), 1e9 + Y.astype(float), None),
        (je.standardize(je.boosting(je.subspace(TREE, max_features=3), n_rounds=3)), THREE, losses.softmax()),
        pytest.param(je.cross_fit(je.target_encode(JOINT, min_levels=2), folds=2), THREE, losses.softmax(), marks=slow),
        pytest.param(je.bagging(TREE, n_members=3, combine="vote"), THREE, losses.softmax(), marks=slow),
        pytest.param(je.bagging(TREE, n_members=2, combine="scores"), np.abs(Y), losses.poisson(), marks=slow),
        pytest.param(je.averaging([TREE, je.bagging(JOINT, n_members=2)], weights=[1, 3]), Y, None, marks=slow),
        pytest.param(je.boosting(je.boosting(TREE, n_rounds=2), n_rounds=2), 1e9 + Y.astype(float), None, marks=slow),
    ],
    ids=["deep", "standardized", "encoded-folds", "votes", "scores", "nested", "boosted-boosters"],
)
def test_the_table_of_nodes_predicts_as_the_model_does(learner, y, loss):
    model = fit(learner, FRAME, y, loss=loss)
    total = 0
    for _, member in pd.DataFrame(explain.nodes(model)).groupby("member"):
        output = predict_from(member, FRAME).reshape(150, *model.loss.score_shape)
        output = np.asarray(model.loss.inverse_link(output)) if member["scale"].iloc[0] == "scores" else output
        total = total + member["member_weight"].iloc[0] * output
    np.testing.assert_allclose(total, model(FRAME), atol=1e-5, rtol=0)


def test_nodes_have_their_rows_means_and_gains():
    model = fit(je.tree(), FRAME, Y)
    table = pd.DataFrame(explain.nodes(model))
    assert table["weight"][0] == 150 and table["value"][0] == pytest.approx(Y.mean())
    assert (table["left"] < 0).sum() == model.params.n_leaves
    gains = table.groupby("column")["gain"].sum()[list(FRAME)]
    np.testing.assert_allclose(gains / gains.sum(), explain.gain_importance(model).values, atol=1e-5)
    assert gains.sum() == pytest.approx(150 * Y.var() - np.sum((model(FRAME) - Y) ** 2), rel=1e-4)


class Cube(je.Transform):
    columnwise = True

    def transform(self, state, X):
        return X**3


@slow
def test_tests_that_have_no_form_in_the_users_units_are_blank():
    cubed = explain.nodes(fit(Cube(je.stump()), X, Y))
    assert cubed["column"][0] == 0 and np.isnan(cubed["threshold"][0])
    oblique = explain.nodes(fit(je.oblique_tree(max_depth=1), X, Y))
    assert oblique["column"][0] is None and oblique["weight"][1:].sum() == 150


def test_the_leaderboard_has_held_out_losses_metrics_and_weights():
    model = fit(je.selection([je.constant(), je.stump()], folds=2, metric="mae"), X, Y)
    table = pd.DataFrame(explain.members(model))
    errors = je.out_of_fold(model) - Y[:, None]
    assert list(table) == ["name", "loss", "weight", "mae"] and list(table["weight"]) == [0, 1]
    np.testing.assert_allclose(table[["loss", "mae"]].T, [(errors**2).mean(0), np.abs(errors).mean(0)], rtol=1e-5)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(explain.members)(model)


def test_members_with_no_held_out_rows_have_only_weights():
    average = explain.members(fit(je.averaging([je.constant(), je.constant()], weights=[1, 3]), X, Y))
    assert list(average["weight"]) == [0.25, 0.75] and np.isnan(average["loss"]).all()
    assert list(explain.members(fit(je.cross_fit(je.constant(), folds=2), X, Y))["name"]) == ["fold 0", "fold 1"]
    assert list(explain.members(fit(je.bagging(je.constant(), n_members=2), X, Y))["weight"]) == [0.5, 0.5]
    for table in explain.members, explain.nodes:
        with pytest.raises(TypeError, match="constant"):
            table(fit(je.constant(), X, Y))


def test_names_show_only_what_tells_members_apart():
    def my_Rule(X):
        return X[:, 0]

    boosters = [je.boosting(je.tree(max_depth=depth), n_rounds=7) for depth in (2, 3)]
    learners = [*boosters, je.linear(), je.linear(), je.frozen(my_Rule)]
    assert member_names([je.target_encode(each) for each in learners]) == [
        "boosting(tree) max_depth=2",
        "boosting(tree) max_depth=3",
        "linear #2",
        "linear #3",
        "frozen(my_Rule)",
    ]
