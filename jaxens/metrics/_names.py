"""What `metric=` takes: a metric or its name. Other libraries' metrics get advice."""

import difflib
import re
from typing import Any

from jaxens.metrics._classification import accuracy, auc, average_precision, brier, f1
from jaxens.metrics._concordance import concordance
from jaxens.metrics._metric import Metric
from jaxens.metrics._ndcg import ndcg
from jaxens.metrics._regression import mae, r2, rmse

_BY_NAME = {each.name: each for each in (auc, average_precision, accuracy, f1, brier, rmse, mae, r2, concordance)}
# Each of ours, with the names in scikit-learn, LightGBM, XGBoost and CatBoost of those that choose the same model.
_FOREIGN_NAMES = {
    "auc": "roc_auc roc_auc_ovr",
    "average_precision": "aucpr prauc pr_auc",
    "accuracy": "binary_error multi_error error merror zero_one_loss",
    "f1": "f1_macro",
    "brier": "brier_score_loss brierscore",
    "rmse": "root_mean_squared_error mean_squared_error mse l2 l2_root",
    "mae": "mean_absolute_error l1",
    "r2": "",
    "ndcg": "",
}
_LOG_LOSSES = ("log_loss", "logloss", "binary_logloss", "multi_logloss", "mlogloss", "cross_entropy")


def checked_metric(metric: Any) -> Metric | None:
    """The setting `metric` of a learner, which must know which way is better."""
    metric = metric_or_function(metric)
    if metric is None or isinstance(metric, Metric):
        return metric
    raise TypeError("metric must know which way is better: pass je.metrics.custom(fn, higher_is_better=...)")


def metric_or_function(metric: Any) -> Any:
    """A name becomes its metric. None, a metric and a plain function stay as they are."""
    if isinstance(metric, str):
        return _named(metric)
    if metric is ndcg:
        raise TypeError('ndcg makes a metric: pass je.metrics.ndcg(5), or "ndcg@5"')
    if metric is not None and not callable(metric):
        raise TypeError(f'metric must be one metric or its name, such as "auc", got {metric!r:.60}')
    refuse_scikit_learn(metric)
    return metric


def refuse_scikit_learn(metric: Any) -> None:
    """Its functions take the targets first, so here many of them would quietly give a wrong number."""
    # A scorer or a `partial` holds the function.
    function = getattr(metric, "_score_func", getattr(metric, "func", metric))
    if not any(str(getattr(each, "__module__", "")).startswith("sklearn.") for each in (metric, function)):
        return
    name = getattr(function, "__name__", "metric")
    advice = _advice(name) or (
        f"In evaluate, pass metric=lambda predictions, y, weights: {name}(y, predictions, sample_weight=weights), with "
        "labels for predictions if it needs them. In a fit, use je.metrics.custom with a JAX function."
    )
    raise TypeError(f"scikit-learn's {name} takes (y, predictions), but metric= is called with them swapped. {advice}")


def _named(name: str) -> Metric:
    if name in _BY_NAME:
        return _BY_NAME[name]
    if match := re.fullmatch(r"ndcg(?:@([0-9]+))?", name):
        return ndcg(int(match[1]) if match[1] else None)
    close = difflib.get_close_matches(name, _BY_NAME, n=1, cutoff=0.75)
    advice = _advice(name) or (f'Did you mean "{close[0]}"?' if close else f"Use {', '.join(_BY_NAME)} or ndcg@k.")
    raise ValueError(f"there is no metric {name!r:.60}. {advice}")


def _advice(foreign: str) -> str | None:
    name = foreign.lower().removeprefix("neg_").removesuffix("_score")
    if name in _LOG_LOSSES:
        return "Leave metric out: the default is the loss, which under logistic() and softmax() is the log loss."
    for ours, theirs in _FOREIGN_NAMES.items():
        if name in (ours, *theirs.split()):
            return f'Pass metric="{ours}".'
    return None
