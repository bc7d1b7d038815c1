"""The part of accuracy.py in which every library is at its defaults, on raw frames, with its own categorical splits."""

import jax
import numpy as np
import pandas as pd
from common import print_header, print_row, print_setup, timed
from tasks import Task

import jaxens as je

SETS = (
    *("adult", "german_credit", "ionosphere", "letter", "pima", "spambase", "vehicle"),
    *("ames", "bike_hourly", "california", "concrete", "diamonds", "energy", "power_plant"),
)


def ours(learner):
    def predict(task):
        return je.fit(jax.random.key(0), learner, task.frames[0], task.train[1], loss=task.loss)(task.frames[1])

    return predict


def peer(classifier, regressor, convert, **settings):
    def predict(task):
        (train, test), own = convert(task), settings.copy()
        if "cat_features" in own:
            own["cat_features"] = list(train.select_dtypes(exclude="number"))
        model = (classifier if task.classifies else regressor)(**own).fit(train, task.train[1])
        return model.predict_proba(test) if task.classifies else model.predict(test)

    return predict


def as_categories(task):
    train = task.frames[0]
    types = {name: pd.CategoricalDtype(train[name].dropna().unique()) for name in train.select_dtypes(exclude="number")}
    seen = [
        frame.assign(**{name: frame[name].where(frame[name].isin(types[name].categories)) for name in types})
        for frame in task.frames
    ]
    return [frame.astype(types) for frame in seen]


def without_missing_text(task):
    return [frame.fillna(dict.fromkeys(frame.select_dtypes(exclude="number"), "")) for frame in task.frames]


def one_hot(task):
    """scikit-learn's forest has no categorical splits."""
    return [pd.get_dummies(frame) for frame in as_categories(task)]


def peers():
    from catboost import CatBoostClassifier, CatBoostRegressor
    from lightgbm import LGBMClassifier, LGBMRegressor
    from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
    from xgboost import XGBClassifier, XGBRegressor

    quiet = {"verbose": 0, "allow_writing_files": False}
    return {
        "LightGBM": peer(LGBMClassifier, LGBMRegressor, as_categories, verbose=-1),
        "XGBoost": peer(XGBClassifier, XGBRegressor, as_categories, enable_categorical=True),
        "CatBoost": peer(CatBoostClassifier, CatBoostRegressor, without_missing_text, cat_features=None, **quiet),
        "scikit-learn": peer(RandomForestClassifier, RandomForestRegressor, one_hot, n_jobs=-1, random_state=0),
    }


def compare(folder, names):
    """Test log loss or RMSE, with the seconds to fit and predict. Ours include compilation."""
    print_setup("lightgbm", "xgboost", "catboost", "sklearn")
    contenders = {"gradient_boosting()": ours(je.gradient_boosting())} | peers()
    print_header("data", "training rows", *contenders)
    table = []
    for name in names:
        task = Task(folder, name)
        jax.clear_caches()
        runs = [timed(lambda: predict(task)) for predict in contenders.values()]  # noqa: B023
        table.append(losses := [task.test_loss(np.asarray(predictions)) for predictions, _ in runs])
        cells = (f"{loss:.5g} ({seconds:.1f} s)" for loss, (_, seconds) in zip(losses, runs, strict=True))
        print_row(name, f"{len(task.train[1]):,}", *cells)
    ratios = np.exp(np.log(table / np.array(table)[:, 1:].min(1, keepdims=True)).mean(0))
    print_row("geometric mean over best peer", "", *(f"{ratio:.3f}" for ratio in ratios))
