"""`metric=` and `groups=` in `evaluate` and `oob_evaluate`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as sk

import jaxens as je
from tests.helpers import KEY, classification, fit

X, Y = classification()
WEIGHTS = np.arange(200) % 3


def test_names_and_metrics_with_text_labels_and_under_jit():
    labels = np.array(["healthy", "diseased"])[Y]
    model = fit(je.stump(), X, labels, loss=je.losses.logistic())
    expected = sk.f1_score(labels, je.predict_labels(model, X), pos_label=model.classes[1], sample_weight=WEIGHTS)
    assert je.evaluate(model, X, labels, WEIGHTS, metric="f1") == pytest.approx(expected)
    traced = jax.jit(lambda model, X, weights: je.evaluate(model, X, labels, weights, metric=je.metrics.f1))
    assert traced(model, X, WEIGHTS) == pytest.approx(expected)
    assert np.isnan(traced(model, X, WEIGHTS - 1))
    with pytest.raises(ValueError, match="rmse does not suit the loss logistic"):
        je.evaluate(model, X, labels, metric="rmse")
    for theirs in (sk.roc_auc_score, sk.get_scorer("roc_auc")):
        with pytest.raises(TypeError, match='Pass metric="auc"'):
            je.evaluate(model, X, labels, metric=theirs)


def test_several_labels():
    y = X[:, :3] + X[:, 3:] > 0.3
    model = fit(je.tree(max_depth=3), X, y, loss=je.losses.logistic())
    assert je.evaluate(model, X, y, metric="auc") == pytest.approx(sk.roc_auc_score(y, model(X)))
    assert je.evaluate(model, X, y, metric="accuracy") == pytest.approx(sk.accuracy_score(y, model(X) > 0.5))


def test_groups_are_the_queries_of_lambdarank_and_ndcg():
    y, queries = classification(n_classes=4)[1], np.array(list("abcdefghij") * 20)
    learner = je.boosting(je.stump(), n_rounds=3)
    model = fit(learner, X, y, loss=je.losses.lambdarank(), groups=queries)
    assert je.evaluate(model, X, y, groups=queries) == pytest.approx(float(model.params.train_loss[-1]), rel=1e-5)
    expected = sk.ndcg_score(2 ** y.reshape(20, 10).T - 1, model(X).reshape(20, 10).T, k=5)
    assert je.evaluate(model, X, y, groups=queries, metric="ndcg@5") == pytest.approx(expected)
    assert je.evaluate(model, X, y, groups=queries, metric=lambda predictions, y, weights: y.sum()) == y.sum()
    with pytest.raises(ValueError, match="pass groups="):
        je.evaluate(model, X, y, metric="ndcg@5")


def test_out_of_bag():
    model = fit(je.bagging(je.stump(), n_members=3), X, Y, loss=je.losses.logistic())
    predictions = je.oob_predict(model, X)
    rows = ~np.isnan(predictions)
    assert je.oob_evaluate(model, X, Y, metric="auc") == pytest.approx(sk.roc_auc_score(Y[rows], predictions[rows]))


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["auc", "ndcg@2", "concordance"])
def test_sharded_rows(metric):
    model, groups = fit(je.linear(), X, Y, loss=je.losses.logistic()), np.arange(200) % 50
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    sharded = jax.device_put((jnp.asarray(X), jnp.asarray(Y)), sharding)
    expected = je.evaluate(model, X, Y, groups=groups, metric=metric)
    assert je.evaluate(model, *sharded, groups=groups, metric=metric) == pytest.approx(expected)


def test_permutation_importance_is_positive_whichever_way_is_better():
    X, y = classification(200)
    model = fit(je.stump(), X, y, loss=je.losses.logistic())
    rise = je.explain.permutation_importance(KEY, model, X, y, metric=lambda *arrays: je.metrics.auc(*arrays))
    fall, brier = (je.explain.permutation_importance(KEY, model, X, y, metric=name) for name in ("auc", "brier"))
    np.testing.assert_allclose([fall.values, fall.spread], [-rise.values, rise.spread], atol=1e-6)
    assert fall.values.argmax() == brier.values.argmax() and min(fall.values.max(), brier.values.max()) > 0.1


def test_permutation_importance_by_a_metric_is_that_of_repeated_rows():
    (X, y), counts = classification(200), np.arange(200) % 4
    model = fit(je.stump(), X, y, loss=je.losses.logistic())
    weighted = je.explain.permutation_importance(KEY, model, X, y, counts, metric="auc")
    repeated = je.explain.permutation_importance(KEY, model, X.repeat(counts, 0), y.repeat(counts), metric="auc")
    np.testing.assert_allclose(weighted.values, repeated.values, atol=1e-6)
