"""An ensemble's members, as a table."""

from typing import Any

import numpy as np

from jaxens.api.model import Model
from jaxens.api.precision import in_model_precision
from jaxens.core.composite import Composite, FoldModels
from jaxens.core.interfaces import Ensemble
from jaxens.core.pytree import brief
from jaxens.explain._member_names import member_names
from jaxens.explain._parts import require_concrete, root_part


@in_model_precision
def members(model: Model) -> dict[str, np.ndarray]:
    """A table of an ensemble's members, with their held-out losses and weights. It is the leaderboard of `auto`.

    Args:
        model: A fitted stack, selection, calibration, average, cross-fit, mixture, bagged model or AdaBoost.

    Returns:
        A dict of columns of shape `(members,)`, which `pandas.DataFrame` takes, in the order of `predict_members`.
        `name` is distinct, and shows only the settings that tell members apart. `loss` is the mean loss on held-out
        rows, or NaN if the ensemble held none out. `weight` adds up to 1, or is NaN if a meta-learner or a gate
        gives no fixed weights. If a `metric` judged the members, a further column has its name and its values.

    Example:
        >>> X = np.arange(20.0)[:, None] // 10
        >>> model = je.fit(jax.random.key(0), je.selection([je.constant(), je.stump()]), X, X[:, 0])
        >>> table = je.explain.members(model)
        >>> table["name"].tolist(), table["weight"].tolist()
        (['constant', 'tree'], [0.0, 1.0])
    """
    require_concrete(model, "members")
    part = root_part(model).find(Ensemble)
    if part is None or part.learner.members_are_steps:
        hint = "" if part is None else ": for a booster's rounds, use explain.nodes or its train_loss"
        raise TypeError(
            f"members needs an ensemble whose members each predict y, but the model is of {brief(model.learner)}{hint}"
        )
    if isinstance(part.learner, Composite):
        composition = part.learner.composition(part.params)
        learners, params = zip(*composition.members, strict=True)
        if isinstance(learners[0], FoldModels) and composition.losses is None:
            return _numbered("fold", learners[0].member_stack(params[0]).weights)
        table = _table(member_names(learners), composition.losses, composition.weights)
        if composition.metric is not None:
            name, values = composition.metric
            table["metric" if name in table else name] = np.array(values, float)
        return table
    return _numbered("member", part.learner.member_weights(part.params))


def _numbered(noun: str, weights: Any) -> dict[str, np.ndarray]:
    weights = np.asarray(weights, float)
    return _table([f"{noun} {number}" for number in range(len(weights))], None, weights / weights.sum())


def _table(names: list[str], losses: Any, weights: Any) -> dict[str, np.ndarray]:
    def column(values: Any) -> np.ndarray:
        return np.full(len(names), np.nan) if values is None else np.array(values, float)

    return {"name": np.array(names, object), "loss": column(losses), "weight": column(weights)}
