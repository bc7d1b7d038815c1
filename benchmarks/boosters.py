"""Four libraries' boosters behind one interface. Each uses every core."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from catboost import CatBoostClassifier, CatBoostRegressor
from common import fit, plain_boosting
from lightgbm import LGBMClassifier, LGBMRegressor
from xgboost import XGBClassifier, XGBRegressor


class Library(NamedTuple):
    """`fit(task, n_rounds, **settings)` gives a model, and `predict(model, X, n_rounds)` uses its first rounds."""

    fit: Callable
    predict: Callable
    depth_6: dict


def _fit_ours(task, n_rounds, **settings):
    return fit(plain_boosting(n_rounds=n_rounds, **settings), *task.train, loss=task.loss)


def _predict_ours(model, X, n_rounds):
    sizes = model.params.step_sizes
    kept = (np.arange(len(sizes)) < n_rounds)[:, None]
    return model.replace(params=model.params.replace(step_sizes=sizes * kept))(X)


def _peer(classifier, regressor, first_rounds, depth_6, **always):
    def fit_peer(task, n_rounds, **settings):
        kind = classifier if task.classifies else regressor
        return kind(n_estimators=n_rounds, **always, **settings).fit(*task.train)

    def predict(model, X, n_rounds):
        return getattr(model, "predict_proba", model.predict)(X, **first_rounds(n_rounds))

    return Library(fit_peer, predict, {"max_depth": 6, "learning_rate": 0.1, "reg_lambda": 1, **depth_6})


LIBRARIES = {
    "jaxens": Library(_fit_ours, _predict_ours, {"min_leaf_weight": 20}),
    "LightGBM": _peer(
        LGBMClassifier,
        LGBMRegressor,
        lambda n: {"num_iteration": n},
        {"num_leaves": 64},
        verbose=-1,
        n_jobs=os.cpu_count(),
    ),
    "XGBoost": _peer(XGBClassifier, XGBRegressor, lambda n: {"iteration_range": (0, n)}, {}),
    "CatBoost": _peer(
        CatBoostClassifier, CatBoostRegressor, lambda n: {"ntree_end": n}, {}, verbose=0, allow_writing_files=False
    ),
}
