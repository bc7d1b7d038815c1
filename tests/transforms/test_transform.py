"""`je.Transform`, as a user would subclass it, and what becomes of wrappers that are made by hand."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxens as je
from tests.helpers import KEY, classification, fit, regression, ridge, spy

X, Y = regression(300)
VALIDATION = regression(100, seed=1)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(shop=[f"s{number % 5}" for number in range(300)])
BOOSTER = je.gradient_boosting(n_rounds=8, max_depth=2, patience=3)
FOREST = je.random_forest(n_members=6, max_depth=3)
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


class Same(je.Transform):
    pass


class Double(je.Transform):
    """Doubling is exact, so trees must find the same splits."""

    columnwise = True

    def transform(self, state, X):
        return 2 * X


class Project(je.Transform):
    size: int = je.static(default=3)

    def setup(self, key, data):
        return jax.random.normal(key, (data.X.shape[1], self.size))

    def transform(self, matrix, X):
        return jnp.matmul(X, matrix, precision="highest")


class ScaleByCovariance(je.Transform):
    columnwise = True

    def setup(self, key, data):
        return (data.weights * data.y) @ data.X

    def transform(self, covariances, X):
        return X * covariances[None]


class LogTarget(je.Transform):
    def fit(self, key, prepared, data, loss):
        validation = data.validation and data.validation.replace(y=jnp.log(data.validation.y))
        return super().fit(key, prepared, data.replace(y=jnp.log(data.y), validation=validation), loss)

    def predict(self, params, X):
        return jnp.exp(super().predict(params, X))


class ByHand(je.Learner):
    learner: je.Learner
    factor: float = je.static(default=1.0)

    def fit(self, key, prepared, data, loss):
        data = data.replace(X=self.factor * data.X)
        return self.learner.fit(key, self.learner.prepare(data), data, loss)

    def predict(self, params, X):
        return self.learner.predict(params, self.factor * X)


def assert_equal_trees(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize(
    ("make", "queries"),
    [
        (
            lambda wrap: wrap(BOOSTER),
            [je.staged_predict, je.predict_members, je.explain.shap_values],
        ),
        (
            lambda wrap: je.boosting(wrap(je.tree(max_depth=3, monotone={"a": 1})), n_rounds=8),
            [je.staged_predict, je.explain.shap_values, lambda model, X: je.explain.gain_importance(model)],
        ),
        (lambda wrap: wrap(FOREST), [je.oob_predict, je.uncertainty, je.explain.shap_values]),
        (lambda wrap: je.replicate(wrap(je.bootstrap(je.stump())), n_members=5), [je.oob_predict]),
        (lambda wrap: wrap(je.cross_fit(je.linear(), folds=2)), [lambda model, X: je.out_of_fold(model)]),
    ],
    ids=["around-boosting", "inside-boosting", "around-bagging", "inside-bagging", "around-folds"],
)
@pytest.mark.slow
def test_an_empty_subclass_is_its_learner_in_every_respect(make, queries, tmp_path):
    rows = {"loss": je.losses.logistic(), "offset": X[:, 3] / 4}
    bare, wrapped = (fit(make(wrap), FRAME, Y > 0, **rows) for wrap in (lambda learner: learner, Same))
    assert wrapped.learner.capabilities == bare.learner.capabilities
    assert_equal_trees(wrapped.params, bare.params)
    for query in partial(je.predict, offset=rows["offset"]), je.predict_scores, *queries:
        assert_equal_trees(query(wrapped, FRAME), query(bare, FRAME))
    je.save(wrapped, tmp_path / "model.npz")
    np.testing.assert_array_equal(je.load(tmp_path / "model.npz", functions={"Same": Same})(FRAME), bare(FRAME))


@pytest.mark.slow
def test_an_empty_subclass_keeps_quantiles_warm_starts_warnings_and_the_precision_of_far_targets():
    forest = je.quantile_forest(n_members=3)
    bare, wrapped = (fit(each, X, Y.astype(float) + 1e9) for each in (forest, Same(forest)))
    np.testing.assert_array_equal(je.predict_quantiles(wrapped, X, 0.9), je.predict_quantiles(bare, X, 0.9))
    bare, wrapped = (fit(each, X, Y, init=fit(each, X, Y)) for each in (FOREST, Same(FOREST)))
    assert_equal_trees(wrapped.params, bare.params)
    with pytest.warns(UserWarning, match="no tree can split"):
        fit(Same(je.stump()), X, Y, weights=np.full(300, 1 / 300))


@pytest.mark.parametrize("run", [lambda fn: fn, jax.jit], ids=["chunks", "jit"])
def test_training_validation_and_new_rows_all_get_the_same_features(run):
    booster = je.boosting(ridge, n_rounds=5, patience=2)
    model = run(lambda y: fit(Project(booster), X, y, validation=VALIDATION))(Y)
    matrix = np.asarray(model.params.state)
    by_hand = fit(booster, X @ matrix, Y, validation=(VALIDATION[0] @ matrix, VALIDATION[1]))
    assert_close(model.params.params.validation_loss, by_hand.params.validation_loss)
    assert_close(je.staged_predict(model, VALIDATION[0]), je.staged_predict(by_hand, VALIDATION[0] @ matrix))


def test_each_member_has_its_own_state_and_its_rows_stay_out_of_bag():
    model = fit(je.replicate(Project(je.bootstrap(spy)), n_members=4), X, Y)
    matrices, seen = model.params.members.state, model.params.members.params
    assert len(np.unique(matrices[:, 0, 0])) == 4
    assert_close(seen["X"], X[None] @ np.asarray(matrices))
    np.testing.assert_array_equal(np.isnan(je.oob_predict(model, X)), (seen["weights"] > 0).all(0))


def test_a_warm_start_keeps_the_state():
    learner = Project(je.boosting(ridge, n_rounds=3))
    first = fit(learner, X, Y)
    more = je.fit(jax.random.key(1), learner, X, Y, init=first)
    np.testing.assert_array_equal(more.params.state, first.params.state)
    assert_close(more(X), fit(Project(je.boosting(ridge, n_rounds=6)), X, Y)(X))


def test_a_columnwise_transform_keeps_names_categories_and_explanations(tmp_path):
    y = Y + 3 * (FRAME.shop == "s3")
    learner = je.gradient_boosting(n_rounds=6, max_depth=2, monotone={"a": 1})
    bare, doubled = fit(learner, FRAME, y), fit(Double(learner), FRAME, y)
    assert_close(doubled(FRAME), bare(FRAME))
    assert_close(je.explain.shap_values(doubled, FRAME).values, je.explain.shap_values(bare, FRAME).values)
    je.save(doubled, tmp_path / "model.npz")
    np.testing.assert_array_equal(je.load(tmp_path / "model.npz", functions={"Double": Double})(FRAME), doubled(FRAME))


def test_mixed_columns_have_sampled_shap_values_but_no_gains_and_mixed_categories_warn():
    model = fit(Project(je.stump(), size=4), X, Y)
    shap = je.explain.shap_values(model, X)
    np.testing.assert_allclose(shap.base_value + shap.values.sum(1), model(X), atol=1e-5)
    with pytest.raises(TypeError, match=r"project\(tree.* mixes"):
        je.explain.gain_importance(model)
    with pytest.warns(UserWarning, match="turns categorical columns into plain numbers"):
        fit(Project(je.stump()), FRAME, Y)


def test_no_row_is_out_of_bag_after_a_setup_that_reads_the_targets():
    assert np.isfinite(je.oob_evaluate(fit(Project(FOREST), X, Y), X, Y))
    with pytest.raises(ValueError, match=r"fit bagging\(scale_by_covariance"):
        je.oob_predict(fit(ScaleByCovariance(FOREST), X, Y), X)
    with pytest.raises(ValueError, match="before anything reads the targets"):
        je.oob_predict(fit(je.replicate(ScaleByCovariance(je.bootstrap(ridge)), n_members=3), X, Y), X)
    with pytest.warns(UserWarning, match="not wholly out of fold"):
        je.out_of_fold(fit(ScaleByCovariance(je.cross_fit(ridge)), X, Y))


@pytest.mark.slow
def test_an_overridden_fit_and_predict_are_never_bypassed():
    y, tree = np.exp(Y), je.tree(max_depth=2)
    assert_close(fit(LogTarget(BOOSTER), X, y)(X), np.exp(fit(BOOSTER, X, Y)(X)))

    class Forward(je.Transform):
        """Like any transform with its own fit, it bins each member's own sample."""

        def fit(self, *arguments):
            return super().fit(*arguments)

    members = je.predict_members(fit(je.bagging(Forward(tree), n_members=3), X, Y), X)
    assert_close(fit(je.bagging(LogTarget(tree), n_members=3), X, y)(X), np.exp(members).mean(0))
    with pytest.raises(
        TypeError, match=r"needs a boosted model.* log_target cannot answer for it, since it has its own predict"
    ):
        je.staged_predict(fit(LogTarget(BOOSTER), X, y), X)
    with pytest.raises(ValueError, match="cannot honour an offset"):
        fit(LogTarget(tree), X, y, offset=Y)


def test_new_targets_in_a_boosting_round_reach_a_trees_leaves():
    class Clip(je.Transform):
        def fit(self, key, prepared, data, loss):
            return super().fit(key, prepared, data.replace(y=jnp.clip(data.y, -0.1, 0.1)), loss)

    model = fit(je.boosting(Clip(je.stump()), n_rounds=2), X, Y)
    assert np.abs(model.params.members.leaf_values).max() <= 0.1001


def test_mistakes_in_a_transform_are_named():
    class Flat(je.Transform):
        def transform(self, state, X):
            return X.sum(1)

    class Annotated(Double):
        columnwise: bool = True

    class KeepsKey(je.Transform):
        def setup(self, key, data):
            return key

    with pytest.raises(ValueError, match=r"must give shape \(300, columns\)"):
        fit(Flat(je.stump()), X, Y)
    with pytest.raises(TypeError, match="random key in the state"):
        fit(KeepsKey(je.stump()), X, Y)
    with pytest.raises(TypeError, match="with no annotation"):
        Annotated(je.stump())
    with pytest.raises(TypeError, match=r"call it, as in tree\(\)"):
        Same(je.tree)


@pytest.mark.parametrize(
    "inner",
    [BOOSTER, je.standardize(je.mlp(hidden=(2,), n_epochs=1)), je.selection([ridge, je.constant()])],
    ids=["boosting", "network", "selection"],
)
def test_a_wrapper_that_leaves_the_validation_rows_behind_is_warned_of(inner):
    with pytest.warns(UserWarning, match="but not the validation rows"):
        je.fit(KEY, ByHand(inner, 3.0), X, Y, validation=VALIDATION)


def test_there_is_no_such_warning_once_both_sets_are_changed_or_if_neither_is_read():
    class Careful(ByHand):
        def fit(self, key, prepared, data, loss):
            data = data.replace(X=self.factor * data.X)
            data = data.replace(validation=data.validation.replace(X=self.factor * data.validation.X))
            return self.learner.fit(key, self.learner.prepare(data), data, loss)

    expected = fit(BOOSTER, X, Y, validation=VALIDATION).params.validation_loss
    assert_close(fit(Careful(BOOSTER, 2.0), X, Y, validation=VALIDATION).params.validation_loss, expected)
    assert_close(fit(ByHand(je.stump(), 2.0), X, Y, validation=VALIDATION)(X), fit(je.stump(), X, Y)(X))


def test_boosting_warns_of_a_wrapper_that_hides_what_a_tree_can_do():
    with pytest.warns(UserWarning, match="Subclass je.Transform"):
        fit(je.boosting(ByHand(je.stump()), n_rounds=2), *classification(), loss=je.losses.logistic())


class Reweight(je.Transform):
    def fit(self, key, prepared, data, loss):
        return super().fit(key, prepared, data.replace(weights=data.weights * jnp.where(data.y > 1, 9, 1)), loss)


def test_trees_are_binned_on_the_data_that_an_overridden_fit_passes_on():
    tree = je.tree(max_depth=3, n_bins=8)
    assert_close(fit(Reweight(tree), X, Y)(X), fit(tree, X, Y, weights=np.where(Y > 1, 9, 1))(X))


def test_adaboosts_weights_are_not_replayed_through_an_overridden_fit():
    with pytest.raises(TypeError, match="reweight has its own fit"):
        je.replay_weights(fit(Reweight(je.adaboost(je.stump(), n_rounds=2)), X, Y), X, Y)


@pytest.mark.parametrize("is_outside", [True, False])
def test_a_warm_start_refuses_other_settings_for_a_transform_that_earlier_rounds_predict_through(is_outside):
    class Scale(je.Transform):
        factor: float

        def transform(self, state, X):
            return self.factor * X

    def make(factor):
        return (
            Scale(je.boosting(ridge, n_rounds=2), factor)
            if is_outside
            else je.boosting(Scale(ridge, factor), n_rounds=2)
        )

    first = fit(make(0.1), X, Y)
    assert je.evaluate(fit(make(0.1), X, Y, init=first), X, Y) < je.evaluate(first, X, Y)
    with pytest.raises(ValueError, match="whose own settings"):
        fit(make(10.0), X, Y, init=first)
    valid = jax.vmap(lambda factor: fit(make(factor), X, Y, init=first).valid)(jnp.array([0.1, 10.0]))
    assert valid.tolist() == [True, False]


def test_queries_never_give_a_transform_zero_rows():
    class Products(je.Transform):
        def transform(self, state, X):
            return (X[:, :, None] * X[:, None, :]).reshape(len(X), -1)

    products = (X[:, :, None] * X[:, None, :]).reshape(len(X), -1)
    assert_close(je.oob_predict(fit(Products(FOREST), X, Y), X), je.oob_predict(fit(FOREST, products, Y), products))


@pytest.mark.parametrize("inside", [lambda learner: learner, je.subspace], ids=["all", "subspace"])
@pytest.mark.slow
def test_a_columnwise_transform_may_append_indicators(inside):
    class Impute(je.Transform):
        columnwise = True

        def transform(self, state, X):
            return jnp.hstack([jnp.nan_to_num(X), jnp.isnan(X)])

    frame = FRAME.assign(c=FRAME.c.mask(X[:, 3] > 0.5))
    y = Y + 3 * (frame.shop == "s3") + 4 * frame.c.isna()
    tree = je.tree(max_depth=3, monotone={"a": 1})
    model = fit(je.boosting(inside(Impute(tree)), n_rounds=30, learning_rate=0.3), frame, y)
    shap = je.explain.shap_values(model, frame)
    assert_close(shap.base_value + shap.values.sum(1), model(frame), atol=1e-4)
    assert shap.values[frame.c.isna(), 2].mean() > 1
    by_hand = frame.fillna({"c": 0}).join(frame.isna().astype(float).add_suffix("_is_missing"))
    assert_close(fit(Impute(tree), frame, y)(frame), fit(tree, by_hand, y)(by_hand))
