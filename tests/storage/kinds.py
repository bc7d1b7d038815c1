"""A small model of each kind. `python -m tests.storage.kinds` saves those that the current format's folder lacks.

A saved file is never rewritten: every later release must open it.
"""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jaxens as je
from jaxens.learners.embedded_mlp import embedded_mlp
from jaxens.storage.archive import FORMAT_VERSION
from jaxens.transforms.softened import Softened
from tests.helpers import KEY

losses, sampling = je.losses, je.sampling
SAVED = Path(__file__).parent / "saved"

_row = np.arange(60)
FRAME = pd.DataFrame(
    {
        "x": np.where(_row % 11 == 3, np.nan, np.sin(_row)),
        "cost in $": _row * 7 % 13,
        "town": np.array(["Århus", "b", None, "c", "d"], object)[_row % 5],
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(_row * 5 % 17, "D"),
    }
)
REAL = np.sin(_row) + (_row % 5 == 1) + _row * 7 % 13 / 10 + np.cos(_row**2) / 3
TWO, THREE = np.where(REAL > 0.8, "yes", "no"), np.digitize(REAL, [0.4, 1.2]) - 1
POSITIVE, COUNTS = np.exp(REAL), np.exp(REAL).round()
LABELS = np.c_[REAL > 0.8, _row % 5 == 1, _row * 7 % 13 > 5]


class Line(NamedTuple):
    slope: jax.Array
    rest: dict


class Divide(je.Transform):
    columnwise = True

    def setup(self, key, data):
        return jnp.nanmax(jnp.abs(data.X), 0)

    def transform(self, largest, X):
        return X / largest[None]


def fit_line(key, X, y, weights, loss):
    return Line(
        jnp.average(y, weights=weights) / 6, {"key": jax.random.key_data(key), "tiny": jnp.ones(2, jnp.bfloat16)}
    )


def predict_line(line, X):
    return line.slope * X[:, 1]


def init(key, X):
    return {"kernel": jax.random.normal(key, (2,))}


def apply(parameters, X):
    return jnp.nan_to_num(X[:, :2]) @ parameters["kernel"]


def cauchy(score, y, scale):
    return jnp.log1p(((score - y) / scale) ** 2)


def laplace(score, y):
    return -jnp.abs(y - score)


def spread_of_errors(scores, y, weights):
    errors = scores - y
    return jnp.average((errors - jnp.average(errors, weights=weights)) ** 2, weights=weights)


def worst_error(predictions, y, weights):
    return jnp.max(jnp.where(weights > 0, abs(predictions - y), 0))


def second_column(X):
    return X[:, 1] / 6


def measured_by(*metrics):
    return je.averaging([je.boosting(je.stump(), n_rounds=2, metric=metric) for metric in metrics])


NEEDED = [Line, Divide, predict_line, apply, second_column]
LINE, FIXED, STUMP = je.learner(fit_line, predict_line), je.frozen(second_column), je.stump()
PAIR, SHORT = [LINE, FIXED], {"n_rounds": 3}
KINDS = {
    "constant": (je.constant(), REAL, losses.quantile([0.2, 0.8])),
    "tree": (je.tree(), 1e9 + REAL, None),
    "forest": (je.random_forest(n_members=3, categorical=["cost in $"]), TWO, losses.logistic()),
    "honest_forest": (je.bagging(je.honest(je.tree(max_depth=3)), n_members=2), REAL, None),
    "extra_trees": (je.extra_trees(n_members=2, max_depth=2, combine="vote"), THREE, losses.softmax()),
    "quantile_forest": (je.quantile_forest(n_members=2), REAL, None),
    "oblique_forest": (je.oblique_forest(n_members=2, max_depth=2), REAL, None),
    "boosting": (
        je.gradient_boosting(**SHORT, max_depth=2, subsample=0.8, patience=2, monotone={"x": 1}, interactions=[[0, 2]]),
        COUNTS,
        losses.poisson(),
    ),
    "joint_boosting": (je.boosting(je.oblivious_tree(max_depth=2), **SHORT, joint=True), THREE, losses.softmax()),
    "scheduled_boosting": (
        je.boosting(je.subspace(STUMP), **SHORT, learning_rate=optax.linear_schedule(1, 0.1, 3)),
        REAL,
        losses.custom(cauchy, params=2.0),
    ),
    "survival": (je.boosting(STUMP, **SHORT), (POSITIVE, _row % 4 > 0), losses.cox()),
    "coupled": (je.boosting(STUMP, **SHORT), REAL, losses.coupled(spread_of_errors)),
    "adaboost": (je.adaboost(STUMP, **SHORT), REAL > 0.8, losses.exponential()),
    "linear": (je.linear(), POSITIVE, losses.gamma()),
    "svm": (je.svm(n_landmarks=8), TWO, losses.hinge()),
    "deep_ensemble": (
        je.deep_ensemble(n_members=2, hidden=(3,), activation=jax.nn.gelu, n_epochs=2),
        REAL,
        losses.normal(),
    ),
    "soft_trees": (je.soft_trees(n_trees=2, depth=2, n_epochs=2), THREE, losses.softmax()),
    "softened": (
        Softened(je.averaging([je.gradient_boosting(**SHORT, max_depth=2), je.oblique_stump()]), np.array(0.3)),
        REAL,
        None,
    ),
    "network": (je.standardize(je.network(init, apply, optimizer=optax.sgd(0.1), n_epochs=2)), REAL, losses.huber()),
    "neighbors": (je.standardize(je.neighbors()), REAL, losses.absolute_error()),
    "embedding": (je.neighbors(embed=(init, apply), n_episodes=2), TWO, losses.logistic()),
    "target_encode": (je.target_encode(STUMP, min_levels=2), REAL, losses.student_t()),
    "transform": (Divide(STUMP), REAL, None),
    "averaging": (je.averaging(PAIR, weights=[1, 2]), COUNTS, losses.tweedie(1.5)),
    "voting": (je.voting([STUMP, je.constant()]), TWO, losses.logistic()),
    "bayesian_averaging": (je.bayesian_averaging(PAIR, folds=sampling.forward_folds(n_folds=2)), REAL, None),
    "selection": (je.selection(PAIR, folds=sampling.holdout()), REAL, losses.epsilon_insensitive()),
    "stacking": (je.stacking([LINE, je.stacking(PAIR, meta=je.greedy(), refit=False)], folds=_row % 2), REAL, None),
    "inverse_error": (
        je.stacking(PAIR, meta=je.inverse_error(), folds=sampling.kfold()),
        REAL,
        losses.log_density(laplace),
    ),
    "calibrate": (je.calibrate(STUMP, folds=sampling.stratified_kfold(n_folds=2)), TWO, losses.logistic()),
    "isotonic": (je.calibrate(FIXED, method="isotonic", folds=sampling.group_kfold()), REAL, None),
    "cross_fit": (je.cross_fit(je.constant(), folds=2), COUNTS, losses.negative_binomial()),
    "mixture": (je.mixture_of_experts(PAIR, n_rounds=2, n_starts=1), REAL, None),
    "stopped_on_auc": (je.boosting(STUMP, **SHORT, patience=2, metric="auc"), TWO, losses.logistic()),
    "ndcg_history": (je.boosting(STUMP, **SHORT, metric="ndcg@3"), THREE + 1.0, None),
    "selection_by_rmse": (je.selection(PAIR, metric="rmse"), REAL, None),
    "greedy_by_f1": (je.stacking([STUMP, je.constant()], meta=je.greedy(metric="f1"), folds=2), TWO, losses.logistic()),
    "class_metrics": (measured_by("average_precision", "accuracy", "brier"), TWO, losses.logistic()),
    "real_metrics": (measured_by("mae", "r2", "concordance"), REAL, None),
    "custom_metric": (
        je.boosting(STUMP, **SHORT, metric=je.metrics.custom(worst_error, higher_is_better=False)),
        REAL,
        None,
    ),
    "bagged_stack": (
        je.auto().replace(learners=(embedded_mlp(hidden=(3, 2), weight_decay=0.1, n_epochs=9, batch_size=8),), folds=2),
        REAL,
        None,
    ),
    "ranker": (je.gradient_boosting(**SHORT, max_depth=2), THREE + 1, losses.lambdarank(truncation=5)),
    "multilabel": (je.gradient_boosting(**SHORT, max_depth=2), LABELS, losses.logistic()),
}
GROUPS = {"isotonic": _row // 2, "ndcg_history": _row // 6, "ranker": _row // 6}


INTERVALS = {
    "split_conformal": lambda: je.split_conformal(fitted("constant"), FRAME, REAL),
    "jackknife_plus": lambda: je.jackknife_plus(fitted("quantile_forest"), FRAME, REAL),
}


def fitted(name):
    if name in INTERVALS:
        return INTERVALS[name]()
    learner, y, loss = KINDS[name]
    return je.fit(KEY, learner, FRAME, y, loss=loss, groups=GROUPS.get(name))


if __name__ == "__main__":
    folder = SAVED / f"format_{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for name in KINDS | INTERVALS:
        if not (path := folder / f"{name}.npz").exists():
            je.save(model := fitted(name), path)
            np.savetxt(path.with_suffix(".txt"), model(FRAME[:20]), "%.17g")
