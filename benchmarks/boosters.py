"""Five libraries' boosters behind one interface. Each uses every core.

Equal settings are a rate of 0.1, an L2 penalty of 1, about 255 bins and every column at every split. Leaves hold 20
rows or more where a library can say so. CatBoost's trees of depth 6 are oblivious, which is its fastest way.
"""

import os
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from common import fit, plain_boosting
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from xgboost import XGBClassifier, XGBRegressor


class Library(NamedTuple):
    """`fit(task, n_rounds, **settings)` gives a model, and `predict(model, X, n_rounds)` uses its first rounds, or all.

    `fit` takes a frame with text. `predict` takes what `ready(X, training_X)` makes of one.
    """

    fit: Callable
    predict: Callable
    ready: Callable
    depth_6: dict
    leaves_31: dict
    penalty: str


def _text_columns(X):
    return list(X.select_dtypes(exclude="number")) if isinstance(X, pd.DataFrame) else []


def _as_categories(X, training_X=None):
    if not (names := _text_columns(X)):
        return X
    X = X.astype(dict.fromkeys(names, "category"))
    if training_X is None:
        return X
    return X.assign(
        **{name: X[name].cat.set_categories(training_X[name].astype("category").cat.categories) for name in names}
    )


def _without_gaps_in_text(X, training_X=None):
    """CatBoost refuses a missing category."""
    names = _text_columns(X)
    return _as_categories(X.fillna(dict.fromkeys(names, "missing"))) if names else X


def _fit_ours(task, n_rounds, **settings):
    return fit(plain_boosting(n_rounds=n_rounds, **settings), *task.train, loss=task.loss)


def _predict_ours(model, X, n_rounds=None):
    if n_rounds is None:
        return model(X)
    sizes = model.params.step_sizes
    kept = (np.arange(len(sizes)) < n_rounds)[:, None]
    return model.replace(params=model.params.replace(step_sizes=sizes * kept))(X)


def _fitter(classifier, regressor, rounds="n_estimators", **always):
    def fit_peer(task, n_rounds, **settings):
        (X, y), kind = task.train, classifier if task.classifies else regressor
        return kind(**{rounds: n_rounds}, **always, **settings).fit(_as_categories(X), y)

    return fit_peer


def _fit_catboost(task, n_rounds, **settings):
    (X, y), kind = task.train, CatBoostClassifier if task.classifies else CatBoostRegressor
    model = kind(n_estimators=n_rounds, verbose=0, allow_writing_files=False, **settings)
    return model.fit(_without_gaps_in_text(X), y, cat_features=_text_columns(X))


def _predictor(first_rounds):
    def predict(model, X, n_rounds=None):
        return getattr(model, "predict_proba", model.predict)(X, **(first_rounds(n_rounds) if n_rounds else {}))

    return predict


def _predict_sklearn(model, X, n_rounds=None):
    method = "predict_proba" if hasattr(model, "predict_proba") else "predict"
    if n_rounds is None:
        return getattr(model, method)(X)
    return next(islice(getattr(model, f"staged_{method}")(X), n_rounds - 1, None))


def _library(fit, predict, depth_6, leaves_31, penalty="reg_lambda", ready=_as_categories):
    both = {"learning_rate": 0.1, penalty: 1}
    return Library(fit, predict, ready, both | {"max_depth": 6} | depth_6, both | leaves_31, penalty)


LIBRARIES = {
    "jaxens": _library(
        _fit_ours,
        _predict_ours,
        {"min_leaf_weight": 20},
        {"min_leaf_weight": 20, "max_depth": None, "max_leaves": 31},
        penalty="l2",
    ),
    "LightGBM": _library(
        _fitter(LGBMClassifier, LGBMRegressor, verbose=-1, n_jobs=os.cpu_count()),
        _predictor(lambda n: {"num_iteration": n}),
        {"num_leaves": 64},
        {"num_leaves": 31},
    ),
    "XGBoost": _library(
        _fitter(XGBClassifier, XGBRegressor, enable_categorical=True),
        _predictor(lambda n: {"iteration_range": (0, n)}),
        {},
        {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 31},
    ),
    "CatBoost": _library(
        _fit_catboost,
        _predictor(lambda n: {"ntree_end": n}),
        {},
        {"grow_policy": "Lossguide", "max_depth": 16, "max_leaves": 31, "min_data_in_leaf": 20},
        ready=_without_gaps_in_text,
    ),
    "scikit-learn": _library(
        _fitter(HistGradientBoostingClassifier, HistGradientBoostingRegressor, "max_iter", early_stopping=False),
        _predict_sklearn,
        {"max_leaf_nodes": 64},
        {"max_leaf_nodes": 31},
        penalty="l2_regularization",
    ),
}
