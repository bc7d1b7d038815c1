"""Every query of a model reaches through the transforms around it, with a data frame."""

import numpy as np
import pandas as pd
import pytest

import jaxens as je
from jaxens.api.model import host_features
from tests.helpers import fit

_rng = np.random.default_rng(0)
_town = _rng.integers(0, 6, 60)
FRAME = pd.DataFrame({"town": np.array(list("abcdef"))[_town], "size": _rng.normal(size=60)})
Y = _town % 3 + FRAME["size"].to_numpy() + 0.3 * _rng.normal(size=60)
NEW = FRAME.iloc[:8, ::-1]


class Double(je.Transform):
    columnwise = True

    def transform(self, state, X):
        return 2 * X


def encoded(learner):
    return je.target_encode(learner, min_levels=2)


def nested(learner):
    return je.standardize(je.subspace(Double(encoded(learner)), max_features=2))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [encoded, nested])
def test_the_stages_and_rounds_of_a_wrapped_booster_add_up(wrap):
    model = fit(wrap(je.boosting(je.stump(), n_rounds=3)), FRAME, Y)
    stages = je.staged_predict(model, NEW)
    np.testing.assert_allclose(stages[-1], model(NEW), atol=1e-5)
    np.testing.assert_allclose(np.diff(stages, axis=0), je.predict_members(model, NEW)[1:], atol=1e-5)


@pytest.mark.slow
def test_a_wrapped_forest_gives_its_spread_and_quantiles_but_no_out_of_bag_rows():
    model = fit(encoded(je.quantile_forest(n_members=3, max_depth=2)), FRAME, Y)
    members, found = je.predict_members(model, NEW), je.uncertainty(model, NEW)
    np.testing.assert_allclose([members.mean(0), found.mean], [model(NEW)] * 2, atol=1e-5)
    np.testing.assert_allclose(found.epistemic, members.var(0), atol=1e-5)
    quantiles = je.predict_quantiles(model, NEW, (np.arange(500) + 0.5) / 500)
    np.testing.assert_allclose(quantiles.mean(1), model(NEW), atol=0.02)
    for query in lambda: je.oob_predict(model, FRAME), lambda: je.jackknife_plus(model, FRAME, Y):
        with pytest.raises(ValueError, match=r"^fit bagging\(target_encode"):
            query()


@pytest.mark.slow
def test_a_wrapped_gate_weighs_the_experts():
    experts = [je.frozen(lambda X: X[:, 1]), je.constant()]
    model = fit(encoded(je.mixture_of_experts(experts, n_rounds=2, n_starts=1)), FRAME, Y)
    mixed = (je.predict_gate(model, NEW) * je.predict_members(model, NEW).T).sum(1)
    np.testing.assert_allclose(mixed, model(NEW), atol=1e-5)


@pytest.mark.slow
def test_replayed_weights_give_the_errors_of_members_that_encode_and_resample():
    learner = Double(je.adaboost(je.bootstrap(encoded(je.stump())), n_rounds=3))
    model = fit(learner, FRAME, Y > 1, loss=je.losses.logistic())
    weights = je.replay_weights(model, FRAME, Y > 1)
    is_wrong = (je.predict_members(model, FRAME) > 0.5) != (Y > 1)[None]
    np.testing.assert_allclose(np.average(is_wrong, 1, weights), model.params.params.errors, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [je.bootstrap, encoded])
def test_weights_are_not_replayed_on_other_rows_than_adaboost_got(wrap):
    model = fit(wrap(je.adaboost(je.constant(), n_rounds=2)), FRAME, Y)
    with pytest.raises(TypeError, match=r"^fit adaboost\(\w+\(\.\.\.\)\)"):
        je.replay_weights(model, FRAME, Y)


def test_a_refusal_does_not_spell_out_a_long_learner():
    model = fit(je.constant(), FRAME, Y).replace(learner=je.stacking(je.auto().learners))
    with pytest.raises(TypeError, match=r"^staged_predict needs a boosted model.{,80}(\n|$)"):
        je.staged_predict(model, NEW)
    with pytest.raises(TypeError, match=r"^predict_quantiles needs a quantile_forest.{,80}(\n|$)"):
        je.predict_quantiles(model, NEW, 0.5)


def test_rows_of_the_wrong_rank_are_reported_in_their_own_shape():
    model = fit(je.constant(), np.zeros((60, 2)), Y)
    with pytest.raises(ValueError, match=r"shape \(5, 2, 3\)"):
        host_features(model, np.zeros((5, 2, 3)))
