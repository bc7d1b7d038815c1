"""Importing rankers, and XGBoost's classifiers of several labels."""

import numpy as np
import pytest

import jaxens as je
from tests.helpers import KEY, classification

lgb, xgb = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
pytest.importorskip("treelite")

X, Y = classification(200, n_classes=4, missing=0.1)
QUERIES = np.arange(200) // 10


@pytest.mark.parametrize("objective", ["lambdarank", "rank_xendcg"])
def test_lightgbms_rankers(objective):
    source = lgb.LGBMRanker(objective=objective, n_estimators=5, lambdarank_truncation_level=7, verbose=-1, n_jobs=1)
    model = je.import_model(source.fit(X, Y, group=np.bincount(QUERIES)))
    np.testing.assert_allclose(model(X), source.booster_.predict(X), atol=1e-5)
    assert repr(model.loss) == "lambdarank(truncation=7)"


@pytest.mark.parametrize("objective", ["rank:ndcg", "rank:pairwise", "rank:map"])
def test_xgboosts_rankers(objective):
    source = xgb.XGBRanker(objective=objective, n_estimators=5, max_depth=3, n_jobs=1).fit(X, Y > 1, qid=QUERIES)
    np.testing.assert_allclose(je.import_model(source)(X), source.predict(X), atol=1e-5)


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_xgboosts_several_labels(strategy):
    source = xgb.XGBClassifier(n_estimators=5, max_depth=3, multi_strategy=strategy, n_jobs=1)
    model = je.import_model(source.fit(X, Y[:, None] > np.arange(3)))
    np.testing.assert_allclose(model(X), source.predict_proba(X), atol=1e-5)
    np.testing.assert_array_equal(je.predict_labels(model, X), source.predict(X))


@pytest.mark.slow
def test_a_ranker_refits_to_its_own_leaves():
    source = lgb.LGBMRanker(n_estimators=5, lambdarank_norm=False, verbose=-1, n_jobs=1)
    model = je.import_model(source.fit(X, Y, group=np.bincount(QUERIES)))
    np.testing.assert_allclose(je.refit(KEY, model, X, Y, groups=QUERIES)(X), model(X), atol=1e-3)
