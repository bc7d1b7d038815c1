"""`metric=` in `greedy` and `selection`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from sklearn import metrics as sk

import jaxens as je
from tests.helpers import KEY, classification, fit, regression

LOGISTIC = je.losses.logistic()


def members():
    """Probabilities of which the first ranks best, but is so badly calibrated that it has the highest loss."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=120)
    scores = (2 * y - 1)[:, None] + rng.normal(size=(120, 4)) * np.array([0.7, 1.2, 1.4, 2])
    scores[:, 0] = scores[:, 0] / 10 + 2
    return special.expit(scores), y, rng.integers(3, size=120)


def forward_selection(predictions, y, weights, score, n_rounds):
    def standing(chosen):
        average = predictions[:, chosen].mean(1)
        return -round(score(y, average, sample_weight=weights), 9), sk.log_loss(y, average, sample_weight=weights)

    rounds = [[]]
    for _ in range(n_rounds):
        rounds.append(min(([*rounds[-1], each] for each in range(predictions.shape[1])), key=standing))
    best = min(rounds[1:], key=standing)
    return np.bincount(best, minlength=predictions.shape[1]) / len(best)


@pytest.mark.parametrize(
    ("name", "score"),
    [("auc", sk.roc_auc_score), ("accuracy", lambda y, p, **options: sk.accuracy_score(y, p > 0.5, **options))],
)
def test_greedy_equals_forward_selection_with_ties_broken_by_the_loss(name, score):
    predictions, y, weights = members()
    params = fit(je.greedy(n_rounds=6, metric=name), predictions, y, loss=LOGISTIC, weights=weights).params
    np.testing.assert_allclose(params.member_weights, forward_selection(predictions, y, weights, score, 6), atol=1e-6)
    expected = [score(y, column, sample_weight=weights) for column in predictions.T]
    np.testing.assert_allclose(params.member_metrics, expected, atol=1e-6)


def test_greedy_adds_the_offset():
    predictions, y, _ = members()
    offset = np.linspace(-2, 2, len(y))
    params = fit(je.greedy(n_rounds=1, metric="auc"), predictions, y, loss=LOGISTIC, offset=offset).params
    expected = [sk.roc_auc_score(y, special.logit(column) + offset) for column in predictions.T]
    np.testing.assert_allclose(params.member_metrics, expected, atol=1e-6)


def test_an_undefined_metric_raises_or_under_a_trace_gives_nan():
    predictions, y, _ = members()
    learner = je.greedy(n_rounds=2, metric="auc")
    with pytest.raises(ValueError, match="auc is undefined on the held-out rows"):
        fit(learner, predictions, y, loss=LOGISTIC, weights=y)
    with pytest.raises(ValueError, match="for auc, y must be a class"):
        fit(learner, predictions, y / 2, loss=LOGISTIC)
    traced = jax.vmap(lambda weights: fit(learner, predictions, y, loss=LOGISTIC, weights=weights)(predictions))
    assert np.isnan(traced(jnp.stack([y, y + 1]))).all(1).tolist() == [True, False]


def test_selection_chooses_by_the_metric_and_breaks_ties_by_the_loss():
    X, y = classification()
    labels = np.array(["no", "yes"])[y]
    # The strongest penalty ranks as well as any, but predicts nearly a constant.
    candidates, rows = je.grid(je.linear, l2=[1e5, 10, 1e3]), X[:, :1]
    model = fit(je.selection(candidates, metric="auc"), rows, labels, loss=LOGISTIC, validation=(rows, labels))
    np.testing.assert_allclose(model.params.member_metrics, sk.roc_auc_score(y, X[:, 0]), atol=1e-4)
    assert model.params.best == 1
    assert repr(model.learner).endswith("metric=auc)")

    timid = je.metrics.custom(lambda predictions, y, weights: predictions.std(), higher_is_better=False)
    model = fit(je.selection(candidates, folds=2, metric=timid), rows, labels, loss=LOGISTIC)
    assert model.params.best == 0
    assert model.params.member_losses.argmin() == 1


@pytest.mark.slow
def test_a_stack_records_the_metric_of_its_out_of_fold_predictions_and_refits():
    X, y = regression()
    y = y.astype(float) + 1e7
    model = fit(je.stacking([je.constant(), je.linear()], meta=je.greedy(metric="r2"), folds=2), X, y)
    expected = [sk.r2_score(y, column) for column in je.out_of_fold(model).T]
    np.testing.assert_allclose(model.params.member_metrics, expected, atol=1e-4)
    assert je.refit(KEY, model, X, y[::-1]).params.member_metrics.max() < 0.1


def test_selection_passes_over_a_learner_whose_metric_is_nan():
    def correlation(predictions, y, weights):
        return jnp.where(jnp.ptp(predictions) > 0, -jnp.corrcoef(predictions, y)[0, 1], jnp.nan)

    X, y = regression()
    learner = je.selection([je.constant(), je.linear()], metric=je.metrics.custom(correlation, higher_is_better=True))
    with pytest.warns(UserWarning, match=r"NaN for the learners \[0\]"):
        assert fit(learner, X, y, validation=(X, y)).params.best == 1


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (sk.roc_auc_score, 'Pass metric="auc"'),
        (sk.get_scorer("neg_mean_absolute_error"), 'Pass metric="mae"'),
        (sk.make_scorer(sk.cohen_kappa_score), r"cohen_kappa_score\(y, predictions, sample_weight=weights\)"),
        (sk.log_loss, "Leave metric out"),
        ("roc_auc", 'Pass metric="auc"'),
        ("acuracy", 'Did you mean "accuracy"'),
        ("ndcg@0", "k must be at least 1"),
        (je.metrics.ndcg, r"ndcg\(5\)"),
        (["auc", "f1"], "one metric"),
        (lambda predictions, y, weights: 0, "je.metrics.custom"),
    ],
)
def test_other_things_get_the_right_call(metric, message):
    for make in (je.greedy, je.gradient_boosting, lambda metric: je.selection([je.constant()], metric=metric)):
        with pytest.raises((TypeError, ValueError), match=message):
            make(metric=metric)
