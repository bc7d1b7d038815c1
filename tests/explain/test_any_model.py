"""SHAP values and gains through stacks, averages and learners that are not trees, against enumerated coalitions."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxens as je
from tests.helpers import KEY, fit, regression, ridge

explain, losses = je.explain, je.losses
X, Y = regression(120)
FRAME = pd.DataFrame(regression(120, missing=0.1)[0], columns=list("abcd")).assign(
    d=np.array(list("uvwxyz"))[np.arange(120) % 6], unused=1.0
)
THREE = np.digitize(Y + np.arange(120) % 2, [0, 1])
WIDE = regression(120, n_features=8)[0]
SHALLOW = je.tree(max_depth=2)
BOOSTER = je.boosting(SHALLOW, n_rounds=3, learning_rate=0.7)
NETWORK = je.mlp(hidden=(4,), n_epochs=3)


def enumerated(value, n_columns):
    """The definition, for a `value` of (rows, ...) for each mask of known columns."""
    values = {known: value(np.array(known)) for known in itertools.product([False, True], repeat=n_columns)}

    def of_column(j):
        return sum(
            (values[(*known[:j], True, *known[j + 1 :])] - without) / (n_columns * math.comb(n_columns - 1, sum(known)))
            for known, without in values.items()
            if not known[j]
        )

    return np.stack([of_column(j) for j in range(n_columns)], 1)


def interventional(predict, rows, background):
    def value(known):
        hybrids = np.where(known, rows[:, None], background[None])
        outputs = np.asarray(predict(hybrids.reshape(-1, rows.shape[1])), float)
        return outputs.reshape(*hybrids.shape[:2], *outputs.shape[1:]).mean(1)

    return enumerated(value, rows.shape[1])


def assert_adds_up(model, rows, **options):
    shap = explain.shap_values(model, rows, **options)
    output = {"scores": je.predict_scores, "predictions": je.predict}[shap.scale](model, rows)
    np.testing.assert_allclose(shap.base_value + shap.values.sum(1), output, atol=3e-5, rtol=0)
    return shap


def frozen(function, X):
    return fit(je.frozen(function), X, Y)


@pytest.mark.core
def test_a_linear_model_is_exact_with_levels_and_missing_values():
    model = fit(je.linear(), FRAME, THREE, loss=losses.softmax())
    rows, background = je.encode(model, FRAME[:5]), je.encode(model, FRAME[60:])
    shap = assert_adds_up(model, FRAME[:5], background=FRAME[60:])
    expected = interventional(lambda X: je.predict_scores(model, X), rows, background)
    np.testing.assert_allclose(shap.values, expected, atol=1e-5)
    assert shap.scale == "scores" and shap.output_names == (0, 1, 2)


def test_one_row_is_compared_with_the_training_rows():
    skewed = np.exp(X)
    model = fit(je.linear(), skewed, Y)
    expected = model.params.coefficients * (skewed[0] - skewed.mean(0))
    np.testing.assert_allclose(explain.shap_values(model, skewed[:1]).values[0], expected, atol=1e-5)
    np.testing.assert_allclose(explain.shap_values(model, skewed[:8]).values[0], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("learner", [je.linear(), je.target_encode(je.linear(), min_levels=2)])
def test_the_default_background_has_each_level_as_often_as_the_training_rows(learner):
    kind = np.where(np.arange(120) < 4, "rare", "usual")
    frame, weights = pd.DataFrame({"a": np.exp(X[:, 0]), "kind": kind}), np.where(kind == "rare", 5, 1)
    model = fit(learner, frame, Y + 10 * (kind == "rare"), weights=weights)
    shap = assert_adds_up(model, frame)
    # A linear model's values are its terms less their means, so they average to 0.
    number, level = np.average(shap.values, 0, weights)
    assert abs(number) < 1e-5 and abs(level) < 0.2
    np.testing.assert_allclose(shap.base_value, np.average(model(frame), weights=weights), atol=0.2)


def test_a_learner_with_no_record_of_its_rows_needs_others_to_compare_with():
    model = fit(ridge, X, Y)
    expected = np.asarray(model.params)[None, :-1] * (X[:20] - X[:20].mean(0))
    np.testing.assert_allclose(explain.shap_values(model, X[:20]).values, expected, atol=1e-5)
    with pytest.raises(ValueError, match="pass background="):
        explain.shap_values(model, X[:1])
    with pytest.warns(UserWarning, match="compared only with each other"):
        explain.shap_values(model, X[:2])
    with pytest.raises(ValueError, match=r"background must be rows like X: .* 3 columns"):
        explain.shap_values(model, X, background=X[:, :3])
    with pytest.raises(ValueError, match="at least one row"):
        explain.shap_values(model, X, background=X[:0])


@pytest.mark.core
def test_any_function_of_few_columns_is_exact():
    model = frozen(lambda X: jnp.tanh(X[:, 0] * X[:, 1] + X[:, 2]), X)
    shap = assert_adds_up(model, X[:5], background=X[50:57])
    np.testing.assert_allclose(shap.values, interventional(model, X[:5], X[50:57]), atol=1e-5)
    assert not shap.values[:, 3].any()


def test_sampling_is_exact_for_pairs_and_converges_for_the_rest():
    rows, background = WIDE[:4], WIDE[50:54]
    pairs = frozen(lambda X: X[:, 0] * X[:, 7] + jnp.sin(X[:, 2] + X[:, 3]), WIDE)
    shap = assert_adds_up(pairs, rows, background=background)
    np.testing.assert_allclose(shap.values, interventional(pairs, rows, background), atol=1e-5)
    deep = frozen(lambda X: jnp.tanh(X[:, :7].sum(1)), WIDE)
    first, second = (
        assert_adds_up(deep, rows, background=background, key=jax.random.key(seed), n_samples=2000) for seed in (0, 1)
    )
    np.testing.assert_allclose(first.values, interventional(deep, rows, background), atol=0.02)
    assert (first.values != second.values).any() and not first.values[:, 7].any()


def test_members_that_share_the_draws_still_answer_for_the_whole_background():
    model = fit(je.bagging(ridge, n_members=5), WIDE[:20], Y[:20])
    shap = assert_adds_up(model, WIDE[:4], background=WIDE[50:62])
    np.testing.assert_allclose(shap.values, interventional(model, WIDE[:4], WIDE[50:62]), atol=1e-5)


@pytest.mark.slow
def test_an_average_has_the_average_of_its_members_values_and_gains():
    members = [BOOSTER, je.linear(), je.frozen(lambda X: jnp.nan * X[:, 0])]
    model = fit(je.averaging(members, weights=[3, 1, 0]), X, Y)
    booster, linear = (explain.shap_values(fit(each, X, Y), X, background=X) for each in members[:2])
    np.testing.assert_allclose(
        assert_adds_up(model, X, background=X).values, 0.75 * booster.values + 0.25 * linear.values, atol=1e-5
    )
    variances = linear.values.var(0)
    expected = 0.75 * explain.gain_importance(fit(BOOSTER, X, Y)).values + 0.25 * variances / variances.sum()
    np.testing.assert_allclose(explain.gain_importance(model).values, expected, atol=0.02)
    traced = jax.jit(lambda model, X: explain.shap_values(model, X, background=X).values)(model, X)
    np.testing.assert_allclose(traced, 0.75 * booster.values + 0.25 * linear.values, atol=1e-5)


def test_a_member_of_weight_zero_is_never_run():
    calls = []
    model = fit(je.averaging([je.stump(), je.frozen(lambda X: calls.append(1) or X[:, 0])], weights=[1, 0]), X, Y)
    calls.clear()
    explain.shap_values(model, X[:1]), explain.gain_importance(model)
    assert not calls


def test_averaged_probabilities_have_the_shapley_values_of_the_members_sums():
    members = [BOOSTER, je.linear()]
    model = fit(je.averaging(members, weights=[1, 3]), X, Y > 0, loss=losses.logistic())
    parts = [explain.shap_values(fit(each, X, Y > 0, loss=losses.logistic()), X, background=X) for each in members]

    def value(known):
        return np.average([expit(part.base_value + part.values @ known) for part in parts], 0, [1, 3])

    shap = assert_adds_up(model, X, background=X)
    assert shap.scale == "predictions"
    np.testing.assert_allclose(shap.values, enumerated(value, 4), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        je.stacking([je.linear(), je.linear(l2=30)], meta=je.tree(max_depth=3), folds=2, refit=False),
        je.stacking([je.linear()], meta=NETWORK, folds=2, passthrough=True, use_scores=True),
        je.calibrate(je.linear(), folds=2),
        je.calibrate(je.cross_fit(je.linear(), folds=2), method="isotonic", folds=2),
        je.mixture_of_experts([je.linear(), je.linear()], n_rounds=3, n_starts=1),
    ],
    ids=["tree-meta", "passthrough", "affine", "isotonic", "mixture"],
)
def test_any_combination_of_additive_members_is_exact_against_one_row(learner):
    model = fit(learner, X, Y > 0, loss=losses.logistic())
    shap = assert_adds_up(model, X[:6], background=X[9:10])
    predict = (lambda X: je.predict_scores(model, X)) if shap.scale == "scores" else model
    np.testing.assert_allclose(shap.values, interventional(predict, X[:6], X[9:10]), atol=1e-4)


@pytest.mark.slow
def test_a_selection_is_explained_as_its_winner():
    model = fit(je.selection([je.constant(), BOOSTER], folds=2), X, Y > 0, loss=losses.logistic())
    winner = fit(BOOSTER, X, Y > 0, loss=losses.logistic())
    shap = assert_adds_up(model, X)
    assert shap.scale == "scores"
    np.testing.assert_allclose(shap.values, explain.shap_values(winner, X).values, atol=1e-5)
    np.testing.assert_allclose(explain.gain_importance(model).values, explain.gain_importance(winner).values, atol=1e-5)
    traced = jax.jit(explain.shap_values)(model, X)
    assert traced.scale == "predictions"
    np.testing.assert_allclose(traced.base_value + traced.values.sum(1), model(X), atol=1e-5)


JOINT = je.boosting(je.oblivious_tree(max_depth=2), n_rounds=3, joint=True)
ENCODED = [je.target_encode(each, min_levels=2) for each in (JOINT, je.extra_trees(n_members=2), je.linear(), NETWORK)]
ANY = {
    "stack": (je.stacking(ENCODED, meta=je.inverse_error(), folds=2, refit=False), THREE, losses.softmax()),
    "encoded-stack": (je.target_encode(je.cross_fit(JOINT, folds=2), min_levels=2), THREE, losses.softmax()),
    "votes": (je.voting([BOOSTER, SHALLOW, je.neighbors()]), Y > 0, losses.logistic()),
    "scores": (je.averaging([je.random_forest(n_members=2), je.svm()], combine="scores"), Y > 0, losses.logistic()),
    "bagged-boosters": (je.bagging(BOOSTER, n_members=2), np.abs(Y), losses.poisson()),
    "bagged-stacks": (je.bagging(je.calibrate(SHALLOW, folds=2), n_members=2), Y > 0, losses.logistic()),
    "spread": (je.bagging(SHALLOW, n_members=2), Y, losses.normal()),
    "far-target": (je.bayesian_averaging([BOOSTER, je.linear()], folds=2), 1e9 + Y.astype(float), None),
    "boosted-average": (je.boosting(je.averaging([je.stump(), je.linear()]), n_rounds=2), THREE, losses.softmax()),
    "adaboost": (je.adaboost(je.stump(), n_rounds=3), THREE, losses.softmax()),
    "oblique": (je.bagging(je.oblique_tree(max_depth=2), n_members=2), Y, None),
    "soft": (je.soft_trees(n_trees=2, depth=2, n_epochs=3), Y, None),
    "labels": (je.cross_fit(BOOSTER, folds=2), np.c_[Y > 0, Y > 1], losses.logistic()),
    "constant": (je.constant(), THREE, losses.softmax()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ANY)
def test_any_model_adds_up_and_gives_an_unused_column_nothing(name):
    learner, y, loss = ANY[name]
    frame = FRAME.assign(e=WIDE[:, 0], f=WIDE[:, 1])
    model = fit(learner, frame, y, loss=loss)
    shap = assert_adds_up(model, pd.concat([frame] * 3))
    assert shap.values.shape == (360, 7, *model.loss.score_shape) and not shap.values[:, 4].any()
    np.testing.assert_allclose(shap.values[:120], shap.values[240:], atol=1e-5)
    if name in ("stack", "encoded-stack", "votes", "bagged-stacks", "boosted-average"):
        gains = explain.gain_importance(model).values
        assert gains.sum() == pytest.approx(1) and gains[4] == 0


@pytest.mark.slow
def test_a_ranker_is_explained():
    model = fit(je.averaging([BOOSTER, je.stump()]), X, THREE, loss=losses.lambdarank(), groups=np.arange(120) // 10)
    assert np.abs(assert_adds_up(model, X).values).mean(0).argmax() == 0


def test_no_rows_have_no_values_and_gains_need_trees_or_members():
    model = fit(je.linear(), X, Y)
    assert explain.shap_values(model, X[:0], key=KEY).values.shape == (0, 4)
    with pytest.raises(TypeError, match="use permutation_importance or shap_values"):
        explain.gain_importance(model)


def test_a_tree_of_several_outputs_copies_no_table_for_each_node():
    """XLA has done so, which made the time grow with the square of the nodes."""
    model = fit(je.tree(), WIDE, THREE, loss=losses.softmax())
    text = jax.jit(lambda model, X: explain.shap_values(model, X).values).lower(model, WIDE[:16]).compile().as_text()
    table = f"f32[{len(model.params.nodes.left)},3,4,16]"
    lines = [line for line in text.splitlines() if f"= {table}" in line]
    assert lines and not any(" copy(" in line for line in lines)


# The package's own deprecations, and those of Matplotlib that it meets.
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning", "ignore::FutureWarning")
def test_the_shap_package_plots_an_explanation():
    shap = pytest.importorskip("shap")
    import matplotlib.pyplot as plt

    frame = FRAME.assign(unused=1e9 + np.arange(120) / 8, day=pd.date_range("2020-01-01", periods=120))
    model = fit(BOOSTER, frame, np.array(["low", "mid", "top"])[THREE], loss=losses.softmax())
    ours = explain.shap_values(model, frame)
    explanation = ours.to_explanation()
    assert explanation.feature_names == list(frame) and list(explanation.output_names) == ["low", "mid", "top"]
    assert explanation.display_data[1, 3] == "v" and explanation.display_data[1, 5] == "2020-01-02T00:00:00"
    np.testing.assert_array_equal(explanation.data[:, 4], frame["unused"])
    top = explanation[:, :, "top"]
    np.testing.assert_allclose(top.base_values + top.values.sum(1), je.predict_scores(model, frame)[:, 2], atol=1e-5)
    for each in top, explain.shap_values(fit(je.linear(), X, Y), X).to_explanation():
        for plot, part in [
            (shap.plots.beeswarm, each),
            (shap.plots.bar, each),
            (shap.plots.waterfall, each[0]),
            (shap.plots.scatter, each[:, 0]),
            (shap.plots.scatter, each[:, 3]),
        ]:
            plot(part, show=False)
            assert plt.gcf().axes
            plt.close("all")
