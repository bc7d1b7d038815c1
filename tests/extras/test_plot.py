"""The plots hold the right numbers, and users' text as it is."""

import io

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import jaxens as je
from tests.helpers import fit, regression

# As mathematics, each of these fails to parse.
FIRST, SECOND, KIND, LEVEL, LABEL = r"$\a$", r"from $1_ to $2", r"$\kind$", r"$\level$", r"_$\label$"
X, Y = regression(120)
FRAME = pd.DataFrame({FIRST: X[:, 0], SECOND: X[:, 1], KIND: np.where(X[:, 2] > 0, LEVEL, r"$\other$")})
LABELS = np.where(Y + 2 * (X[:, 2] > 0) > 1, LABEL, "plain")


@pytest.fixture(scope="module")
def model():
    learner = je.gradient_boosting(n_rounds=30, max_depth=2, learning_rate=0.9, patience=3, max_features=None)
    return fit(learner, FRAME, LABELS, loss=je.losses.logistic())


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def drawn_text(ax):
    ax.figure.savefig(io.BytesIO(), format="png")
    return "\n".join(text.get_text() for text in ax.figure.findobj(Text))


def test_the_learning_curve_is_the_history(model):
    given = plt.subplots()[1]
    assert je.plot.learning_curve(model, ax=given) is given
    np.testing.assert_array_equal(given.lines[1].get_ydata(), model.params.validation_loss)
    assert given.lines[2].get_xdata()[0] == model.params.best_round


def test_bars_and_dots_are_the_explanations_largest_first(model):
    importance, shap = je.explain.gain_importance(model), je.explain.shap_values(model, FRAME)
    bars, dots = je.plot.importance(importance), je.plot.shap_summary(shap)
    np.testing.assert_allclose([bar.get_width() for bar in bars.patches], np.sort(importance.values))
    np.testing.assert_allclose(
        dots.collections[-1].get_offsets()[:, 0], shap.values[:, np.abs(shap.values).mean(0).argmax()]
    )
    assert all(name in drawn_text(ax) for name in FRAME for ax in (bars, dots))


@pytest.mark.parametrize(
    ("metric", "text"),
    [(None, "rise in loss"), ("mae", "rise in mae"), ("r2", "fall in r2"), (lambda *_: 0.0, "rise in the metric")],
)
def test_the_axis_of_importances_names_the_metric_and_its_direction(metric, text):
    X = np.arange(8.0)[:, None]
    model = fit(je.stump(), X, X[:, 0])
    importance = je.explain.permutation_importance(jax.random.key(0), model, X, X[:, 0], metric=metric, n_repeats=1)
    assert je.plot.importance(importance).get_xlabel() == f"{text} when shuffled"
    assert je.plot.importance(je.explain.gain_importance(model)).get_xlabel() == "share of gain"


@pytest.mark.parametrize(("column", "text"), [(FIRST, FIRST), (KIND, LEVEL)])
def test_the_dependence_curve_is_the_average(model, column, text):
    dependence = je.explain.partial_dependence(model, FRAME, column)
    ax = je.plot.partial_dependence(dependence, n_individual=5)
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines[5:]], [dependence.average])
    assert text in drawn_text(ax)


def test_a_tree_shows_its_tests_and_leaves(model):
    frame = pd.DataFrame({FIRST: [1, 1, 2, 2, 2, 2, 2], KIND: ["a", "a", LEVEL, LEVEL, "a", "a", "a"]})
    ax = je.plot.tree(fit(je.tree(), frame, [50.0, 50, 1, 1, 2, 2, 2]))
    boxes = [text.get_text() for text in ax.texts if "rows" in text.get_text()]
    assert boxes == [f"{FIRST} ≤ 1.5\n7 rows", "50\n2 rows", f"{KIND} in\n{LEVEL}\n5 rows", "1\n2 rows", "2\n3 rows"]
    assert LEVEL in drawn_text(ax) and "108 rows" in drawn_text(je.plot.tree(model, 1))
    with pytest.raises(ValueError, match="member must be below"):
        je.plot.tree(model, 30)


def test_the_boundary_divides_the_plane_where_the_model_does():
    ax = je.plot.decision_boundary(
        fit(je.stump(), FRAME, labels := np.where(X[:, 0] > 0, LABEL, "plain"), loss=je.losses.logistic()),
        FRAME,
        labels,
    )
    xs, codes = ax.collections[0].get_coordinates()[0, 1:, 0], ax.collections[0].get_array()[0]
    assert abs(xs[codes == 1].max()) < 0.1
    assert LABEL in drawn_text(ax) and SECOND in drawn_text(ax)


def test_calibration_plots_each_bins_frequency():
    X, y = np.repeat([0.0, 1], 10)[:, None], np.arange(20) % 10 < np.repeat([2, 9], 10)
    ax = je.plot.calibration(fit(je.stump(), X, y, loss=je.losses.logistic()), X, ~y)
    np.testing.assert_allclose(ax.lines[1].get_xydata(), [[0.2, 0.8], [0.9, 0.1]], atol=1e-6)


@pytest.mark.parametrize("plot", [je.plot.calibration, je.plot.decision_boundary])
def test_a_plot_of_one_label_refuses_several_and_leaves_no_figure(plot):
    labels = X[:, :3] > 0
    with pytest.raises(ValueError, match=f"{plot.__name__} draws one label a row, but the model predicts 3"):
        plot(fit(je.constant(), X, labels, loss=je.losses.logistic()), X, labels)
    assert plt.get_fignums() == []


def test_a_tree_is_drawn_three_splits_deep_by_default():
    ax = je.plot.tree(fit(je.tree(max_depth=4, min_leaf_weight=5), X, X[:, 0]))
    assert sum(" row" in each.get_text() for each in ax.texts) == 1 + 2 + 4 + 8


@pytest.mark.parametrize("size", [None, (9, 4)])
def test_a_tree_of_depth_four_shows_every_leaf_and_no_box_touches_another(size):
    frame = FRAME.rename(columns={FIRST: "a name that is far too long for one line of a box"})
    fitted = fit(je.tree(max_depth=4), frame, Y)
    ax = je.plot.tree(fitted, max_depth=4, ax=size and plt.subplots(figsize=size)[1])
    text = drawn_text(ax)
    assert all(f"{value:.4g}\n" in text for value in np.unique(fitted(frame)))
    boxes = [each.get_bbox_patch().get_window_extent() for each in ax.texts]
    assert all(box.count_overlaps(boxes) == 1 and ax.figure.bbox.count_contains(box.corners()) == 4 for box in boxes)


@pytest.mark.slow
def test_a_stack_shows_its_heaviest_booster_and_that_boosters_metric():
    booster = je.boosting(je.stump(), n_rounds=4, patience=2, metric="auc")
    learner = je.stacking([je.constant(), je.target_encode(booster, min_levels=2)], folds=2, refit=False)
    stack = fit(learner, FRAME, LABELS, loss=je.losses.logistic())
    curve, title = je.plot.learning_curve(stack), "target_encode(boosting(tree)) / fold 0"
    assert title in drawn_text(curve) and title in drawn_text(je.plot.tree(stack))
    recorded = stack.params.fits.members[1].params.validation_metric[0, 0]
    np.testing.assert_array_equal(curve.figure.axes[1].lines[0].get_ydata(), recorded)
