"""Imported models predict as their libraries do, and are ordinary models."""

import sys

import jax
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn import ensemble
from sklearn.linear_model import LinearRegression

import jaxens as je

# Newer releases of XGBoost say so of dart and gblinear, whose models people still have.
pytestmark = pytest.mark.filterwarnings("ignore:.*booster=.* is deprecated:UserWarning")
KEY = jax.random.key(0)
XGBOOST_VERSION = tuple(map(int, xgb.__version__.split(".")[:2]))
N = 512
RNG = np.random.default_rng(0)
COMPLETE = RNG.normal(size=(N, 4))
COMPLETE[:, 2] = RNG.integers(-3, 4, N)
SIGNAL = COMPLETE[:, 0] + COMPLETE[:, 1] * COMPLETE[:, 2] / 2 + np.sin(2 * COMPLETE[:, 3])
# The last two columns have missing values only in `NEW`.
X = np.where((RNG.random((N, 4)) < 0.1) & (np.arange(4) < 2), np.nan, COMPLETE)
NEW = np.where(RNG.random((N, 4)) < 0.1, np.nan, RNG.permuted(COMPLETE, axis=0))
TARGETS = {
    "real": SIGNAL + 3,
    "positive": np.exp(SIGNAL / 2),
    "binary": (SIGNAL > 0.5).astype(int),
    "classes": np.digitize(SIGNAL, [-1, 0.5]),
    "words": np.array(["low", "mid", "high"])[np.digitize(SIGNAL, [-1, 0.5])],
    "pair": np.stack([SIGNAL, COMPLETE[:, 1]], 1),
}
FRAME = pd.DataFrame(
    {
        "size": X[:, 0],
        "colour": pd.Categorical(RNG.choice([*"zyxwvu", None], N), categories=[*"zyxwvu", "unused"]),
        "count": RNG.integers(0, 50, N),
        "zone": pd.Categorical(RNG.choice([30, 10, 2, 1, 7], N)),
    }
)
EFFECT = (
    np.nan_to_num(X[:, 0]) + 2 * FRAME.colour.isin(["y", "v"]) - FRAME.colour.isna() + 1.5 * FRAME.zone.isin([2, 30])
).to_numpy()


def lightgbm(cls=lgb.LGBMRegressor, **settings):
    small = {"n_estimators": 6, "num_leaves": 8, "min_child_samples": 5, "min_data_per_group": 5, "cat_smooth": 1}
    return cls(**small | {"verbose": -1, "n_jobs": 1} | settings)


def xgboost(cls=xgb.XGBRegressor, **settings):
    return cls(**{"n_estimators": 6, "max_depth": 3, "n_jobs": 1, "enable_categorical": True} | settings)


def histogram(cls=ensemble.HistGradientBoostingRegressor, **settings):
    return cls(**{"max_iter": 6, "max_leaf_nodes": 8, "min_samples_leaf": 5} | settings)


def classic(cls, **settings):
    return cls(**{"n_estimators": 6, "max_leaf_nodes": 8, "random_state": 0} | settings)


def predictions_of(source, X):
    if not hasattr(source, "predict_proba"):
        return source.predict(X)
    probabilities = source.predict_proba(X)
    return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, equal_nan=False)


def assert_same(source, X, model=None):
    model = model or je.import_model(source)
    assert_close(model(X), predictions_of(source, X))
    return model


BAGGED = {"boosting_type": "rf", "subsample": 0.6, "subsample_freq": 1}
CASES = {
    "lightgbm": (lightgbm(), "real"),
    "lightgbm-binary": (lightgbm(lgb.LGBMClassifier), "binary"),
    "lightgbm-sigmoid": (lightgbm(lgb.LGBMClassifier, sigmoid=0.7), "binary"),
    "lightgbm-words": (lightgbm(lgb.LGBMClassifier), "words"),
    "lightgbm-cross-entropy": (lightgbm(objective="cross_entropy"), "binary"),
    "lightgbm-rf": (lightgbm(**BAGGED), "real"),
    "lightgbm-rf-classes": (lightgbm(lgb.LGBMClassifier, **BAGGED), "classes"),
    "lightgbm-dart": (lightgbm(boosting_type="dart", drop_rate=0.5, skip_drop=0), "real"),
    "lightgbm-no-missing": (lightgbm(use_missing=False), "real"),
    "lightgbm-no-split": (lightgbm(min_child_samples=N), "real"),
    **{
        f"lightgbm-{name}": (lightgbm(objective=name), "positive")
        for name in ("l1", "huber", "quantile", "poisson", "gamma", "tweedie")
    },
    "xgboost": (xgboost(), "real"),
    "xgboost-binary": (xgboost(xgb.XGBClassifier), "binary"),
    "xgboost-classes": (xgboost(xgb.XGBClassifier), "classes"),
    "xgboost-softmax": (xgboost(xgb.XGBClassifier, objective="multi:softmax"), "classes"),
    "xgboost-dart": (xgboost(booster="dart", rate_drop=0.5), "real"),
    "xgboost-pruned": (xgboost(tree_method="exact", gamma=20, enable_categorical=False), "real"),
    "xgboost-parallel": (xgboost(xgb.XGBClassifier, num_parallel_tree=3, subsample=0.5), "classes"),
    "xgboost-forest": (xgboost(n_estimators=1, num_parallel_tree=6, learning_rate=1, subsample=0.8), "real"),
    "xgboost-outputs": (xgboost(), "pair"),
    "xgboost-joint": (xgboost(multi_strategy="multi_output_tree"), "pair"),
    "xgboost-joint-parallel": (xgboost(multi_strategy="multi_output_tree", num_parallel_tree=2), "pair"),
    "xgboost-joint-classes": (xgboost(xgb.XGBClassifier, multi_strategy="multi_output_tree"), "classes"),
    "xgboost-quantile": (xgboost(objective="reg:quantileerror", quantile_alpha=0.8), "real"),
    "xgboost-no-split": (xgboost(gamma=1e9), "real"),
    **{
        f"xgboost-{name}": (xgboost(objective=name), "positive")
        for name in ("reg:absoluteerror", "count:poisson", "reg:gamma", "reg:tweedie")
    },
    "forest": (classic(ensemble.RandomForestRegressor, max_leaf_nodes=None), "real"),
    "forest-binary": (classic(ensemble.RandomForestClassifier, class_weight="balanced"), "binary"),
    "forest-words": (classic(ensemble.RandomForestClassifier), "words"),
    "forest-outputs": (classic(ensemble.RandomForestRegressor), "pair"),
    "forest-poisson": (classic(ensemble.RandomForestRegressor, criterion="poisson"), "positive"),
    "forest-median": (classic(ensemble.RandomForestRegressor, criterion="absolute_error"), "real"),
    "extra-trees": (classic(ensemble.ExtraTreesRegressor, min_samples_leaf=0.01), "real"),
    "extra-trees-classes": (classic(ensemble.ExtraTreesClassifier), "classes"),
    "histogram": (histogram(), "real"),
    "histogram-binary": (histogram(ensemble.HistGradientBoostingClassifier), "binary"),
    "histogram-words": (histogram(ensemble.HistGradientBoostingClassifier), "words"),
    "histogram-stopped": (histogram(max_iter=50, early_stopping=True, n_iter_no_change=1, tol=0.1), "real"),
    **{
        f"histogram-{name}": (histogram(loss=name, quantile=0.8), "positive")
        for name in ("absolute_error", "quantile", "poisson", "gamma")
    },
}


@pytest.mark.parametrize("name", CASES)
def test_predictions_match_with_missing_values(name, tmp_path):
    source, target = CASES[name]
    model = assert_same(source.fit(X, TARGETS[target]), NEW)
    assert model.feature_names is None
    if hasattr(source, "classes_"):
        assert model.classes.tolist() == source.classes_.tolist()
    je.save(model, tmp_path / "model.npz")
    np.testing.assert_array_equal(je.load(tmp_path / "model.npz")(NEW), model(NEW))


@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("real", {}),
        ("real", {"loss": "huber"}),
        ("real", {"loss": "quantile", "init": "zero"}),
        ("real", {"n_estimators": 50, "n_iter_no_change": 1, "tol": 0.2}),
        ("binary", {"init": "zero"}),
        ("binary", {"loss": "exponential"}),
        ("words", {}),
    ],
)
def test_gradient_boosting_matches(target, settings):
    cls = ensemble.GradientBoostingRegressor if target == "real" else ensemble.GradientBoostingClassifier
    frame = pd.DataFrame(COMPLETE, columns=["a b", "c", "d", "e"])
    model = assert_same(classic(cls, **settings).fit(frame, TARGETS[target]), frame)
    assert model.feature_names == tuple(frame.columns)


@pytest.mark.parametrize(
    ("source", "centre"),
    [
        (histogram(), 1e9),
        (classic(ensemble.GradientBoostingRegressor), 1e9),
        (lightgbm(), 1e7),
        (lightgbm(**BAGGED), 1e7),
        (classic(ensemble.RandomForestRegressor), 1e6),
        (classic(ensemble.RandomForestRegressor), [1e6, 0]),
    ],
)
def test_targets_far_from_zero_keep_their_digits(source, centre):
    rows = COMPLETE[:, 2:3]
    y = np.squeeze(np.add(centre, rows if isinstance(source, lgb.LGBMModel) else rows / 7))
    model = je.import_model(source.fit(rows, y))
    assert_close(model(rows) - centre, source.predict(rows) - centre)


def test_targets_far_from_zero_can_be_refitted():
    y = 1e9 + SIGNAL
    source = histogram().fit(X, y)
    assert_close(je.refit(KEY, je.import_model(source), X, y)(X) - 1e9, source.predict(X) - 1e9)


def test_several_quantiles_are_sorted_with_a_warning():
    source = xgboost(objective="reg:quantileerror", quantile_alpha=[0.2, 0.8]).fit(X, SIGNAL)
    with pytest.warns(UserWarning, match="quantiles cross"):
        model = je.import_model(source)
    assert_close(model(NEW), np.sort(source.predict(NEW)))


# Thresholds


def thresholds_of(source):
    if isinstance(source, lgb.LGBMModel):
        return source.booster_.trees_to_dataframe().threshold.dropna().to_numpy(float)
    if isinstance(source, xgb.XGBModel):
        return source.get_booster().trees_to_dataframe().Split.dropna().to_numpy(np.float32).astype(float)
    if hasattr(source, "estimators_"):
        return np.concatenate([tree.tree_.threshold for tree in source.estimators_])
    return np.concatenate([tree.nodes["num_threshold"] for (tree,) in source._predictors])


def around(values):
    """`N` rows of one column, which hold the values and their neighbours in their own precision."""
    neighbours = np.concatenate([values, np.nextafter(values, -np.inf), np.nextafter(values, np.inf)])
    # XLA reads a subnormal as 0.
    return np.resize(np.where(abs(neighbours) < 1e-37, 0, neighbours), (N, 1))


MAKERS = {
    "lightgbm": lightgbm,
    "xgboost": xgboost,
    "histogram": histogram,
    "forest": lambda: classic(ensemble.RandomForestRegressor),
}
COLUMNS = {"normal": COMPLETE[:, :1], "integers": COMPLETE[:, 2:3], "seconds": 1.7e9 + np.arange(N)[:, None] * 3.0}


def fitted_to(library, column):
    return MAKERS[library]().fit(column, np.sin(3 * (column[:, 0] - column.mean()) / column.std()))


@pytest.mark.parametrize("library", MAKERS)
@pytest.mark.parametrize("column", COLUMNS)
def test_float32_values_on_and_beside_thresholds_take_the_librarys_side(library, column):
    # Histogram boosting splits at the training values, which the next test covers for float64.
    source = fitted_to(library, COLUMNS[column].astype(np.float32 if library == "histogram" else float))
    rows = around(thresholds_of(source).astype(np.float32))
    model = assert_same(source, rows)
    assert_close(jax.jit(je.predict)(model, rows), source.predict(rows))


@pytest.mark.parametrize("library", MAKERS)
@pytest.mark.parametrize("column", COLUMNS)
def test_float64_training_values_take_the_librarys_side(library, column):
    assert_same(fitted_to(library, COLUMNS[column]), COLUMNS[column])


@pytest.mark.parametrize("library", MAKERS)
def test_float64_values_on_and_beside_thresholds_do_under_x64(library):
    source = fitted_to(library, COLUMNS["normal"])
    with jax.enable_x64():
        model = je.import_model(source)
    thresholds = thresholds_of(source)
    rounded = thresholds.astype(np.float32)
    assert_same(source, around(thresholds), model)
    for side in -np.inf, np.inf:
        assert_same(source, around(rounded.astype(float) / 2 + np.nextafter(rounded, side).astype(float) / 2), model)


@pytest.mark.parametrize("library", MAKERS)
@pytest.mark.parametrize("column", ["integers", "seconds"])
def test_float64_values_on_the_thresholds_of_whole_numbers_take_the_librarys_side(library, column):
    source = fitted_to(library, COLUMNS[column])
    assert_same(source, np.resize(thresholds_of(source), (N, 1)))


@pytest.mark.parametrize("library", MAKERS)
def test_a_decimal_halfway_between_two_training_values_takes_the_librarys_side(library):
    source = fitted_to(library, (2 * RNG.integers(-30, 30, (N, 1)) + 1) / 10)
    assert_same(source, np.resize(np.arange(-60, 60) / 10, (N, 1)))


def test_a_column_is_shifted_only_if_float32_is_too_coarse_for_it():
    steps = np.round(100 * COMPLETE[:, :1])
    pressures, latitudes = np.round(1013 + steps / 100 * 6 + COMPLETE[:, 1:2] / 50, 2), 40.7 + steps * 1e-6
    source = histogram(max_iter=20, max_leaf_nodes=31).fit(pressures, SIGNAL)
    model = je.import_model(source)
    assert not model._schema.feature_shift.origin.any()
    assert_close(jax.jit(je.predict)(model, pressures), source.predict(pressures))
    assert_same(source.fit(latitudes, SIGNAL), latitudes)


def test_thresholds_that_float32_merges_give_a_warning():
    seconds = np.where(np.arange(N)[:, None] < 50, np.arange(N)[:, None], 1.7e9 + np.arange(N)[:, None])
    source = lightgbm().fit(seconds, np.sin(np.arange(N) / 15))
    with pytest.warns(UserWarning, match="float32 merges .* column 0"):
        je.import_model(source)


@pytest.mark.parametrize("library", ["lightgbm", "histogram"])
def test_infinities_stay_apart_from_missing_values(library):
    source = MAKERS[library]().fit(X[:, :1], np.isnan(X[:, 0]) * 1.0)
    assert_same(source, np.resize([np.inf, -np.inf, np.nan, 3e38, 0], (N, 1)))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # from the binning in scikit-learn
@pytest.mark.parametrize("library", ["lightgbm", "histogram"])
@pytest.mark.parametrize("column", ["normal", "integers"])
def test_infinities_in_the_training_rows_keep_their_leaves(library, column):
    rows = np.concatenate([np.resize([np.inf, -np.inf, np.nan], (150, 1)), COLUMNS[column]])
    source = MAKERS[library]().fit(rows, np.nan_to_num(rows[:, 0], nan=20, posinf=9, neginf=-9))
    with np.errstate(over="raise", invalid="raise"):
        model = je.import_model(source)
    assert_same(source, rows, model)


# Columns


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "histogram"])
def test_a_frame_with_categories_predicts_the_same(library, tmp_path):
    source = MAKERS[library]().fit(FRAME, EFFECT)
    model, expected = assert_same(source, FRAME), source.predict(FRAME)
    assert model.feature_names == tuple(FRAME.columns)
    assert_close(model(FRAME.astype({"colour": object, "zone": int}).iloc[:, ::-1]), expected)
    assert_close(model(FRAME[:3]), expected[:3])
    assert_close(jax.jit(je.predict)(model, je.encode(model, FRAME)), expected)
    je.save(model, tmp_path / "model.npz")
    assert_close(je.load(tmp_path / "model.npz")(FRAME), expected)


@pytest.mark.parametrize("library", ["lightgbm", "histogram"])
def test_unseen_levels_take_the_librarys_route(library):
    other = FRAME.assign(colour=FRAME.colour.cat.rename_categories({"y": "new", "z": "unused", "unused": "z"}))
    assert_same(MAKERS[library]().fit(FRAME, EFFECT), other.assign(zone=other.zone.cat.rename_categories({2: 3})))


@pytest.mark.parametrize("library", ["lightgbm", "xgboost", "histogram"])
def test_codes_in_an_array_predict_the_same(library):
    codes = np.c_[X[:, 0], FRAME.colour.cat.codes.where(FRAME.colour.notna()) * 3]
    if library == "lightgbm":
        source = lightgbm().fit(codes, EFFECT, categorical_feature=[1])
    elif library == "xgboost":
        source = xgboost(feature_types=["q", "c"]).fit(codes, EFFECT)
    else:
        source = histogram(categorical_features=[1]).fit(codes, EFFECT)
    codes[:40, 1] = np.resize([1, 200] if library == "xgboost" else [1, 200, -1, 1e6], 40)
    model = assert_same(source, codes)
    assert list(je.fit(KEY, model.learner, codes, EFFECT).levels) == [1]


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_more_than_255_levels_are_kept(library):
    codes = np.arange(6000) % 600
    frame = pd.DataFrame({"id": pd.Categorical([f"id {code}" for code in codes])})
    source = MAKERS[library](max_bin=1024).fit(frame, RNG.normal(size=600)[codes])
    model = assert_same(source, frame[:1024])
    assert model.params.members.nodes.levels.shape[-1] > 8
    assert_same(source, frame[:5], model)


def test_lightgbms_ordered_and_declared_columns_are_found():
    ordered = FRAME.assign(zone=FRAME.zone.cat.as_ordered(), colour=FRAME.colour.cat.as_ordered())
    assert_same(lightgbm().fit(ordered, EFFECT), ordered)
    assert_same(lightgbm().fit(FRAME, EFFECT, categorical_feature=["colour", "count", "zone"]), FRAME)
    constant = FRAME.assign(colour=pd.Categorical(["z"] * N))
    assert_same(lightgbm().fit(constant, EFFECT), constant)


def test_a_frame_settles_which_column_was_ordered():
    frame = pd.DataFrame({"flag": TARGETS["binary"], "zone": FRAME.zone.cat.as_ordered()})
    source = lightgbm().fit(frame, EFFECT)
    with pytest.raises(ValueError, match=r"which columns.*Pass X="):
        je.import_model(source)
    assert_same(source, frame, je.import_model(source, X=frame[:0]))
    with pytest.raises(ValueError, match="0 categorical columns"):
        je.import_model(source, X=frame.astype(int))


@pytest.mark.parametrize("n_days", [7, 12])
@pytest.mark.parametrize("ordered", [False, True])
def test_a_declared_column_does_not_take_the_levels_of_another(n_days, ordered):
    month = pd.Categorical(1 + np.arange(N) // 5 % 12, ordered=ordered)
    frame = pd.DataFrame({"day": np.arange(N) % n_days, "month": month})
    source = lightgbm().fit(frame, month.codes + frame.day % 2, categorical_feature=["day"])
    with pytest.raises(ValueError, match=r"which columns.*Pass X="):
        je.import_model(source)
    assert_same(source, frame, je.import_model(source, X=frame))


def test_small_integers_beside_automatic_categories_need_no_frame():
    frame = FRAME.assign(size=TARGETS["binary"], count=FRAME["count"] % 3)
    frame["answer"], frame["flag"] = pd.Categorical(np.where(EFFECT > 1, "yes", "no")), np.arange(N) % 2
    assert_same(lightgbm().fit(frame, EFFECT), frame)


def test_a_frame_names_an_arrays_codes_but_not_its_values():
    frame = pd.DataFrame({"hour": pd.Categorical(1 + np.arange(N) % 24)})
    codes = np.arange(N)[:, None] % 24
    source = lightgbm().fit(codes, codes[:, 0] % 3, categorical_feature=[0])
    assert_close(je.import_model(source, X=frame)(frame), source.predict(codes))
    with pytest.raises(ValueError, match=r"24 categories.*codes up to 24"):
        je.import_model(source.fit(codes + 1, codes[:, 0] % 3, categorical_feature=[0]), X=frame)


def test_a_frame_restores_the_names_that_lightgbm_rewrote():
    frame = FRAME.rename(columns={"size": "lot size", "count": "n_rooms"})
    source = lightgbm().fit(frame, EFFECT)
    assert assert_same(source, frame).feature_names[0] == "lot_size"
    model = assert_same(source, frame, je.import_model(source, X=frame.iloc[:, ::-1]))
    assert model.feature_names == tuple(frame.columns)
    with pytest.raises(ValueError, match="X lacks the columns"):
        je.import_model(source, X=FRAME)


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_positions_are_not_names(library):
    frame = FRAME.set_axis(range(4), axis=1)
    assert assert_same(MAKERS[library]().fit(frame, EFFECT), frame).feature_names is None


@pytest.mark.parametrize("library", ["lightgbm", "xgboost"])
def test_a_frame_restores_integer_names(library):
    frame = FRAME.set_axis(range(1, 5), axis=1)
    source = MAKERS[library]().fit(frame, EFFECT)
    assert assert_same(source, frame, je.import_model(source, X=frame)).feature_names == (1, 2, 3, 4)


def test_a_frame_restores_the_categories_that_xgboost_garbled():
    frame = FRAME.assign(colour=FRAME.colour.cat.rename_categories({"unused": "žlutá"}))
    source = xgboost().fit(frame, EFFECT)
    with pytest.raises(ValueError, match=r"column 'colour'.*Pass X="):
        je.import_model(source)
    assert_same(source, frame, je.import_model(source, X=frame))


# Files and early stopping


def test_lightgbm_stops_at_its_best_iteration(tmp_path):
    train = lgb.Dataset(FRAME[:60], EFFECT[:60])
    booster = lgb.train(
        {"eta": 0.9, "min_data": 1, "verbose": -1, "num_threads": 1},
        train,
        valid_sets=[train.create_valid(FRAME[60:], EFFECT[60:])],
        callbacks=[lgb.early_stopping(3, verbose=False)],
        keep_training_booster=True,
    )
    model = assert_same(booster, FRAME)
    assert model.params.best_round == booster.best_iteration < booster.num_trees()
    assert_close(model.params.step_sizes[:, 0], [1] + [0.9] * (booster.best_iteration - 1))
    booster.save_model(tmp_path / "model")
    assert_same(booster, FRAME, je.import_model(tmp_path / "model"))


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_xgboost_stops_where_its_own_predict_does(suffix, tmp_path):
    source = xgboost(n_estimators=50, learning_rate=0.9, early_stopping_rounds=3)
    source.fit(FRAME[:60], EFFECT[:60], eval_set=[(FRAME[60:], EFFECT[60:])], verbose=False)
    booster, path = source.get_booster(), tmp_path / f"model.{suffix}"
    assert assert_same(source, FRAME).params.best_round < booster.num_boosted_rounds()
    source.save_model(path)
    assert_same(source, FRAME, je.import_model(str(path)))
    booster.save_model(path)
    for each in booster, path:
        assert_close(je.import_model(each)(FRAME), booster.predict(xgb.DMatrix(FRAME, enable_categorical=True)))


@pytest.mark.parametrize("settings", [{"reg_lambda": 0}, {"reg_lambda": 5}, {"num_parallel_tree": 2}])
def test_the_rate_of_an_xgboost_file_is_recovered(settings, tmp_path):
    xgboost(xgb.XGBClassifier, learning_rate=0.07, **settings).fit(X, TARGETS["binary"]).save_model(tmp_path / "m.json")
    assert_close(je.import_model(tmp_path / "m.json").params.step_sizes, np.full((6, 1), 0.07))


def test_the_rate_of_an_xgboost_object_is_its_own():
    assert_close(je.import_model(xgboost(reg_alpha=5).fit(X, SIGNAL)).params.step_sizes, np.full((6, 1), 0.3))


# The result is an ordinary model


@pytest.mark.parametrize("target", [EFFECT, EFFECT > 1, np.digitize(EFFECT, [0, 2])], ids=["real", "two", "three"])
def test_shap_matches_lightgbm(target):
    source = lightgbm(lgb.LGBMRegressor if target is EFFECT else lgb.LGBMClassifier).fit(FRAME, target)
    shap = je.explain.shap_values(je.import_model(source), FRAME)
    expected = source.predict(FRAME, pred_contrib=True).reshape(N, -1, 5).swapaxes(1, 2).squeeze()
    assert_close(shap.values, expected[:, :-1])
    assert_close(shap.base_value, expected[0, -1])


@pytest.mark.parametrize("n_parallel", [1, 2])
def test_shap_matches_xgboost(n_parallel):
    source = xgboost(num_parallel_tree=n_parallel, subsample=0.7).fit(X, SIGNAL)
    expected = source.get_booster().predict(xgb.DMatrix(NEW), pred_contribs=True)
    assert_close(je.explain.shap_values(je.import_model(source), NEW).values, expected[:, :-1])


def test_leaves_stages_and_gains_are_lightgbms():
    source = lightgbm().fit(X, SIGNAL)
    model, leaves = je.import_model(source), source.predict(X, pred_leaf=True)
    trees = model.params.members
    np.testing.assert_array_equal(trees.leaf_weights[:, 0], [np.bincount(each) for each in leaves.T])
    assert_close(je.staged_predict(model, X)[2], source.predict(X, num_iteration=3))
    gains = source.booster_.feature_importance("gain")
    assert je.explain.gain_importance(model).values.argmax() == gains.argmax()


def test_it_can_be_frozen_in_a_stack():
    frame = pd.DataFrame({"size": X[:, 0], "colour": FRAME.colour.astype(object).astype("category")})
    source = lightgbm().fit(frame, EFFECT)
    frozen = je.frozen(je.import_model(source))
    assert_same(source, frame, je.fit(KEY, frozen, frame, EFFECT))
    stack = je.fit(KEY, je.stacking([frozen, je.constant()], folds=2), frame, EFFECT)
    assert je.evaluate(stack, frame, EFFECT) < EFFECT.var() / 2


@pytest.mark.parametrize(
    "library",
    ["lightgbm", "forest", *(pytest.param(name, marks=pytest.mark.slow) for name in ("xgboost", "histogram"))],
)
def test_training_continues(library):
    rows = X if library == "forest" else FRAME
    model = je.import_model(MAKERS[library]().fit(rows, EFFECT))
    continued = je.fit(KEY, model.learner, rows, EFFECT, init=model)
    assert_close(je.predict_members(continued, rows)[:6], je.predict_members(model, rows))
    assert je.evaluate(continued, rows, EFFECT) < 1.05 * je.evaluate(model, rows, EFFECT)


def test_the_leaves_are_lightgbms_and_a_softened_model_converges_to_it():
    source = lightgbm().fit(FRAME, EFFECT)
    model = je.import_model(source)
    np.testing.assert_array_equal(je.leaf_indices(model, FRAME), source.predict(FRAME, pred_leaf=True))
    assert_close(je.soften(model, temperature=1e-7)(FRAME), source.predict(FRAME))
    assert np.isnan(model.params.train_loss).all()


@pytest.mark.parametrize("objective", ["gamma", "tweedie"])
def test_a_refit_under_a_log_link_about_reproduces_lightgbm(objective):
    y = 1e5 * TARGETS["positive"]
    source = lightgbm(objective=objective).fit(X, y)
    np.testing.assert_allclose(je.refit(KEY, assert_same(source, X), X, y)(X), source.predict(X), rtol=0.05)


def test_a_forest_has_no_rows_out_of_bag():
    with pytest.raises(ValueError, match="an imported forest"):
        je.oob_predict(je.import_model(MAKERS["forest"]().fit(X, SIGNAL)), X)


# Refusals


def squared_error_objective(y, scores):
    return scores - y, np.ones_like(y)


@pytest.mark.parametrize(
    ("source", "y", "message"),
    [
        (lightgbm(linear_tree=True), SIGNAL, "linear_tree"),
        (lightgbm(zero_as_missing=True), SIGNAL + 5 * (COMPLETE[:, 2] == 0), "zero_as_missing"),
        (lightgbm(reg_sqrt=True), SIGNAL, "reg_sqrt"),
        (lightgbm(objective="fair"), SIGNAL, "'fair'"),
        (lightgbm(objective=squared_error_objective), SIGNAL, "'custom'"),
        (lightgbm(lgb.LGBMClassifier, objective="multiclassova"), TARGETS["classes"], "'multiclassova'"),
        (lightgbm(lgb.LGBMClassifier), np.ones(N), "has 2 classes, and it has 1"),
        (xgb.XGBRegressor(booster="gblinear", n_estimators=1, n_jobs=1), SIGNAL, "gblinear"),
        (xgboost(missing=-1), SIGNAL, "missing=-1"),
        (xgboost(n_estimators=0), SIGNAL, "without trees"),
        (xgboost(objective="reg:pseudohubererror"), SIGNAL, "pseudohuber"),
        (xgboost(objective=squared_error_objective), SIGNAL, "custom objective"),
        pytest.param(
            xgboost(objective="reg:quantileerror", quantile_alpha=[0.8, 0.2]),
            SIGNAL,
            "must increase",
            marks=pytest.mark.skipif(XGBOOST_VERSION >= (3, 3), reason="XGBoost itself refuses to train it"),
        ),
        (xgboost(objective="count:poisson"), abs(TARGETS["pair"]), "2 targets"),
        (classic(ensemble.RandomForestClassifier), TARGETS["pair"] > 0, "several outputs"),
        (classic(ensemble.RandomForestClassifier), np.ones(N), "one class"),
        (classic(ensemble.GradientBoostingRegressor, init=LinearRegression()), SIGNAL, "init=LinearRegression"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_represented_is_refused_by_name(source, y, message):
    with pytest.raises(ValueError, match=f"cannot import .*{message}"):
        je.import_model(source.fit(COMPLETE, y))


@pytest.mark.parametrize("make", [*MAKERS.values(), xgb.Booster])
def test_an_unfitted_source_is_refused(make):
    with pytest.raises(ValueError, match="before importing"):
        je.import_model(make())


@pytest.mark.parametrize("source", [None, b"tree", LinearRegression(), lgb.Dataset(X), xgb.DMatrix(X)], ids=type)
def test_other_types_are_refused(source):
    with pytest.raises(TypeError, match=type(source).__name__):
        je.import_model(source)


def test_the_text_of_a_model_is_not_taken_for_a_path():
    json = xgboost().fit(X, SIGNAL).get_booster().save_raw("json").decode()
    for text in json, lightgbm().fit(X, SIGNAL).booster_.model_to_string():
        with pytest.raises(ValueError, match="is the text of a model"):
            je.import_model(text)


def test_a_tree_too_deep_to_dump_is_refused(monkeypatch):
    # The depth at which the JSON parser gives up depends on the version of Python.
    def dump_model(self):
        raise RecursionError

    source = lightgbm().fit(X, SIGNAL)
    monkeypatch.setattr(lgb.Booster, "dump_model", dump_model)
    with pytest.raises(ValueError, match=r"cannot import .*too deep"):
        je.import_model(source)


def test_x_must_be_a_frame():
    with pytest.raises(TypeError, match="X must be a pandas data frame"):
        je.import_model(lightgbm(), X=X)


def test_missing_and_damaged_files_are_refused(tmp_path):
    path = tmp_path / "model"
    with pytest.raises(FileNotFoundError):
        je.import_model(path)
    text = lightgbm().fit(FRAME, EFFECT).booster_.model_to_string().encode()
    booster = xgboost().fit(X, SIGNAL).get_booster()
    damaged = [text[:-10], text.replace(b"\nleaf_value=", b"\nleaf_valve="), text.replace(b"\nthreshold=", b"\n", 1)]
    for whole in text, booster.save_raw("json"), booster.save_raw("ubj"):
        damaged += [whole[: len(whole) // parts] for parts in (2, 5, 50)]
    for content in [*damaged, b"", b"\x80\x04", b"{}"]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"is damaged|is neither"):
            je.import_model(path)


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "treelite", None)
    with pytest.raises(ModuleNotFoundError, match=r"jaxens\[treelite\]"):
        je.import_model("model.txt")
