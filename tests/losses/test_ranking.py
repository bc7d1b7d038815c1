"""`lambdarank`, against loops over the paper's formula and against LightGBM."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from jaxens.losses._pairs import SortedPairs, TablePairs, pairs_of
from jaxens.sampling._minibatches import draw_epoch
from tests.helpers import KEY

LOSS = je.losses.lambdarank()
BOOSTER = je.gradient_boosting(n_rounds=10, learning_rate=0.3, max_depth=3, max_features=None)


def documents(n=240, n_queries=24, seed=0):
    """Queries of uneven length, with their rows scattered."""
    rng = np.random.default_rng(seed)
    X, queries = rng.normal(size=(n, 3)).astype(np.float32), (n_queries * rng.random(n) ** 2).astype(int)
    return X, np.digitize(X[:, 0] + X[:, 1] / 2 + rng.normal(0, 0.3, n), [0, 1, 2]), queries


X, Y, QUERIES = documents()
NEW_X, NEW_Y, NEW_QUERIES = documents(seed=1)


def fit(learner=BOOSTER, X=X, y=Y, groups=QUERIES, **options):
    return je.fit(KEY, learner, X, y, **{"loss": LOSS, "groups": groups, **options})


@pytest.fixture(scope="module")
def model():
    return fit()


def ndcg(scores, y=NEW_Y, queries=NEW_QUERIES):
    return float(je.metrics.ndcg(5)(scores, y, groups=queries))


def reference(scores, y, queries, weights, truncation):
    """The total loss, its gradient and its Hessian's diagonal, and the total weight of the queries."""
    value, gradient, hessian, total_weight = 0.0, np.zeros(len(y)), np.zeros(len(y)), 0.0
    for query in np.unique(queries[weights > 0]):
        rows = np.flatnonzero((queries == query) & (weights > 0))
        rows = rows[np.argsort(-scores[rows], kind="stable")]
        gains, discounts = 2.0 ** y[rows] - 1, 1 / np.log2(2 + np.arange(len(rows)))
        ideal = np.sort(gains)[::-1][:truncation] @ discounts[:truncation]
        total_weight += weights[rows].mean()
        for a, i in enumerate(rows):
            for b, j in enumerate(rows):
                if y[i] > y[j] and min(a, b) < truncation:
                    delta = abs((gains[a] - gains[b]) * (discounts[a] - discounts[b])) / ideal
                    delta *= weights[i] * weights[j] / weights[rows].mean()
                    rho = 1 / (1 + np.exp(scores[i] - scores[j]))
                    value += delta * np.log1p(np.exp(scores[j] - scores[i]))
                    gradient[[i, j]] += -delta * rho, delta * rho
                    hessian[[i, j]] += delta * rho * (1 - rho)
    return value, gradient, hessian, total_weight


@pytest.mark.parametrize(
    ("truncation", "layout"), [(1, SortedPairs), (1000, SortedPairs), (6, SortedPairs), (6, TablePairs)]
)
def test_the_loss_and_its_derivatives_follow_the_formula(truncation, layout):
    loss = je.losses.lambdarank(truncation=truncation)

    @jax.jit
    def ours(scores, y, weights):
        assert isinstance(pairs_of(scores, y, weights, truncation), layout)
        return jax.value_and_grad(loss.mean)(scores, y, weights), loss._row_derivatives(scores, y, weights)

    for seed in range(6):
        rng = np.random.default_rng(seed)
        _, y, queries = documents(80, 1 + 6 * seed, seed)
        if layout is TablePairs:
            queries = rng.permutation(80) % (7, 8)[seed % 2]
        # Rounding makes ties.
        scores, weights = rng.normal(0, 2, 80).round(seed % 3), rng.choice([0, 0.5, 1, 3], 80)
        scores[weights == 0] = np.nan
        value, gradient, hessian, total_weight = reference(scores, y, queries, weights, truncation)
        targets = loss.targets(y.astype(float), queries, weights)
        if layout is SortedPairs:
            targets = targets.replace(slot=None, table_shape=None)
        (mean, mean_gradient), (row_gradient, row_hessian) = ours(scores, targets, weights)
        np.testing.assert_allclose(mean, value / total_weight, rtol=1e-5)
        np.testing.assert_allclose(mean_gradient, gradient / total_weight, atol=1e-5)
        np.testing.assert_allclose(row_gradient * weights, gradient, atol=1e-5, rtol=1e-5)
        np.testing.assert_allclose(row_hessian * weights, hessian, atol=1e-5, rtol=1e-5)


def test_boosted_trees_are_lightgbms_without_its_normalisation():
    lightgbm = pytest.importorskip("lightgbm")
    order = np.argsort(QUERIES, kind="stable")
    features, y, queries = X[order].round(1), Y[order], QUERIES[order]
    peer = lightgbm.LGBMRanker(
        n_estimators=3, max_depth=2, min_data_in_bin=1, lambdarank_norm=False, lambdarank_truncation_level=5
    )
    peer.set_params(verbose=-1, n_jobs=1, min_child_samples=1)
    peer.fit(features, y, group=np.unique(queries, return_counts=True)[1])
    learner = je.gradient_boosting(n_rounds=3, max_depth=2, l2=0, min_leaf_weight=1, max_features=None)
    ours = fit(learner, features, y, queries, loss=je.losses.lambdarank(truncation=5))
    np.testing.assert_allclose(ours(features), peer.booster_.predict(features), atol=1e-3)


def test_one_long_query_among_short_ones_costs_no_more_than_its_rows():
    n = 200_000

    def gradient(scores, relevance, queries, weights):
        return jax.grad(LOSS.mean)(scores, LOSS.targets(relevance, queries, weights), weights)

    column = jnp.ones(n)
    queries = jnp.maximum(jnp.arange(n) // 2, n // 4)
    compiled = jax.jit(gradient).lower(column, column, queries, column).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 4 * n * LOSS.truncation


def test_queries_may_have_any_labels_and_need_not_be_adjacent(model):
    assert ndcg(model(NEW_X)) > 0.9
    order = np.argsort(-QUERIES, kind="stable")
    together = fit(X=X[order], y=Y[order], groups=[f"q{query}" for query in QUERIES[order]])
    np.testing.assert_allclose(together(X), model(X), atol=1e-4)


def test_a_row_of_weight_0_is_not_in_its_query(model):
    padded = [np.concatenate([np.full((9, *each.shape[1:]), np.nan), each]) for each in (X, Y, QUERIES)]
    with_absent = fit(BOOSTER, *padded, weights=np.arange(249) >= 9)
    np.testing.assert_allclose(with_absent(X), model(X), atol=1e-4)


def test_weight_3_is_the_query_three_times():
    is_heavy = QUERIES % 3 == 0
    weighted = fit(X=X.round(1), weights=1 + 2 * is_heavy)
    rows = np.concatenate([np.arange(len(X)), *[np.flatnonzero(is_heavy)] * 2])
    copy = np.repeat([0, 100, 200], [len(X), is_heavy.sum(), is_heavy.sum()])
    repeated = fit(X=X.round(1)[rows], y=Y[rows], groups=QUERIES[rows] + copy)
    np.testing.assert_allclose(weighted.params.train_loss, repeated.params.train_loss, rtol=1e-4)


def test_validation_rows_have_their_own_queries_and_offset():
    offset, new_offset = X[:, 2], NEW_X[:, 2]
    model = fit(offset=offset, validation=(NEW_X, NEW_Y, None, new_offset, NEW_QUERIES.astype(str)))
    scores = np.asarray(model(NEW_X, offset=new_offset), float)
    value, _, _, n_queries = reference(scores, NEW_Y, NEW_QUERIES, np.ones(len(scores)), 30)
    np.testing.assert_allclose(model.params.validation_loss[-1], value / n_queries, rtol=1e-4)
    evaluated = je.evaluate(model, NEW_X, NEW_Y, offset=new_offset, groups=NEW_QUERIES)
    np.testing.assert_allclose(evaluated, value / n_queries, rtol=1e-4)
    value, _, _, n_queries = reference(np.asarray(model(X, offset=offset), float), Y, QUERIES, np.ones(len(Y)), 30)
    np.testing.assert_allclose(model.params.train_loss[-1], value / n_queries, rtol=1e-4)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="pass groups= with a label for each row's query"):
        fit(groups=None)
    with pytest.raises(ValueError, match=r"pass validation=\(X, y, None, None, groups\)"):
        fit(validation=(NEW_X, NEW_Y))
    with pytest.raises(ValueError, match="validation groups has shape"):
        fit(validation=(NEW_X, NEW_Y, None, None, NEW_QUERIES[1:]))
    for y in Y - 1, Y + 30:
        with pytest.raises(ValueError, match="y must be a relevance from 0 to 30"):
            fit(y=y)
    with pytest.raises(ValueError, match=r"y must have shape \(n,\)"):
        fit(y=X)
    with pytest.raises(ValueError, match="truncation must be from 1"):
        je.losses.lambdarank(truncation=0)
    with pytest.raises(TypeError, match="groups=queries"):
        LOSS.mean(X[:, 0], Y, np.ones(len(Y)))
    with pytest.raises(ValueError, match="no query has rows of different relevance"):
        fit(groups=np.arange(len(Y)))


@pytest.mark.parametrize("metric", [None, "ndcg@5"])
def test_permutation_importance_is_that_of_the_ranking(model, metric):
    weights = 1 + NEW_QUERIES % 2
    options = {"groups": NEW_QUERIES, "metric": metric}
    values = je.explain.permutation_importance(KEY, model, NEW_X, NEW_Y, weights, **options).values
    assert values[0] > values[1] > abs(values[2])
    with pytest.raises(ValueError, match="pass groups="):
        je.explain.permutation_importance(KEY, model, NEW_X, NEW_Y, metric=metric)


def test_what_takes_no_groups_does_not_ask_for_them(model):
    for function in je.split_conformal, je.explain.error_correlation:
        with pytest.raises(TypeError, match="only order the rows of a query"):
            function(model, NEW_X, NEW_Y)
    with pytest.raises(ValueError, match="calibration needs probabilities or one predicted mean"):
        je.plot.calibration(model, NEW_X, NEW_Y)


def test_a_minibatch_holds_whole_queries_but_at_its_ends():
    weights = jnp.asarray(np.arange(len(QUERIES)) % 3 > 0, float)
    epoch = jax.jit(draw_epoch, static_argnums=2)(KEY, weights, 48, None, jnp.asarray(QUERIES))
    batches = [rows[factors > 0] for rows, factors in zip(*jax.device_get(epoch[:2]), strict=True)]
    assert list(map(len, batches)) == [40, 40, 40, 40, 0]
    drawn = np.concatenate(batches)
    assert sorted(drawn) == np.flatnonzero(weights).tolist()
    assert np.count_nonzero(np.diff(QUERIES[drawn])) == len(set(QUERIES[drawn])) - 1


def test_a_network_trains_on_every_pair_of_each_query():
    """With equal queries as long as a minibatch, and no steps, the mean over minibatches is the loss of all rows."""
    queries = np.arange(len(Y)) % 24
    still = je.network(lambda key, X: jnp.ones(3), lambda w, X: X @ w, learning_rate=1e-9, n_epochs=1, batch_size=10)
    model = fit(still, groups=queries)
    np.testing.assert_allclose(model.params.train_loss[0], je.evaluate(model, X, Y, groups=queries), rtol=1e-4)


@pytest.mark.slow
def test_it_maps_over_traced_queries_and_spoils_bad_relevances(model):
    predict = jax.jit(jax.vmap(lambda y, queries: fit(y=y, groups=queries)(X)))
    good, bad = predict(np.stack([Y, Y - 1]), np.stack([QUERIES * 1000, QUERIES]))
    np.testing.assert_allclose(good, model(X), atol=1e-4)
    assert np.isnan(bad).all()


@pytest.mark.slow
def test_short_queries_give_the_same_model_from_a_table_as_from_a_sort():
    queries = np.arange(len(Y)) % 23
    from_sort = jax.jit(lambda queries: fit(groups=queries)(X))(queries)
    np.testing.assert_allclose(fit(groups=queries)(X), from_sort, atol=1e-4)


@pytest.mark.slow
def test_patience_holds_out_whole_queries():
    model = fit(je.gradient_boosting(n_rounds=1, patience=1, validation_fraction=0.04))
    scores = np.asarray(model(X), float)
    # 4% of 24 queries is one.
    losses = [reference(scores, Y, QUERIES, 1.0 * (query == QUERIES), 30)[0] for query in np.unique(QUERIES)]
    assert np.isclose(losses, model.params.validation_loss[0], rtol=1e-4).any()
    np.testing.assert_allclose(model.params.validation_loss + 23 * model.params.train_loss, sum(losses), rtol=1e-4)


@pytest.mark.slow
def test_a_warm_start_and_a_refit_repeat_the_rounds(model):
    half = je.gradient_boosting(n_rounds=5, learning_rate=0.3, max_depth=3, max_features=None)
    np.testing.assert_allclose(fit(half, init=fit(half))(X), model(X), atol=1e-4)
    np.testing.assert_allclose(je.refit(KEY, model, X, Y, groups=QUERIES)(X), model(X), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [
        je.linear(),
        je.mlp(n_epochs=40),
        je.random_forest(n_members=16),
        je.gradient_boosting(n_rounds=20, subsample=0.5, order=1),
        je.boosting(je.linear(), n_rounds=10),
        je.bagging(BOOSTER, n_members=3),
        je.stacking([je.stump(), BOOSTER], folds=2),
    ],
    ids=lambda learner: str(learner)[:30],
)
def test_other_learners_rank(learner):
    assert ndcg(fit(learner)(NEW_X)) > 0.88


@pytest.mark.slow
def test_cross_validation_ranks_queries_that_it_has_not_seen():
    scores = je.cross_val_predict(KEY, BOOSTER, X, Y, loss=LOSS, groups=QUERIES, folds=QUERIES % 2)
    is_odd = QUERIES % 2 == 1
    assert ndcg(scores, Y, QUERIES) > 0.88
    changed = np.where(is_odd, 3 - Y, Y)
    again = je.cross_val_predict(KEY, BOOSTER, X, changed, loss=LOSS, groups=QUERIES, folds=QUERIES % 2)
    np.testing.assert_allclose(again[is_odd], scores[is_odd], atol=1e-5)


@pytest.mark.slow
def test_a_wide_linear_model_stops_at_a_jump_in_the_loss():
    for seed in range(3):
        X, y, queries = documents(1000, 60, seed)
        wide = np.column_stack([X, np.random.default_rng(seed).normal(size=(1000, 100))])
        wide[:, 0] += np.random.default_rng(9).normal(size=1000)
        # It would warn if it ran out of iterations.
        assert ndcg(fit(je.linear(), wide, y, queries)(wide), y, queries) > 0.75


@pytest.mark.slow
def test_a_tree_learns_only_what_differs_within_queries():
    level = QUERIES % 5
    model = fit(je.tree(max_depth=2), np.column_stack([X, level]), Y + 5 * level)
    assert je.explain.gain_importance(model).values[-1] == 0


@pytest.mark.parametrize("learner", [je.neighbors(), je.adaboost(je.stump())], ids=str)
@pytest.mark.slow
def test_learners_that_need_each_rows_loss_refuse(learner):
    with pytest.raises((TypeError, ValueError), match="couples rows"):
        fit(learner)
