"""`auto`: a stack for any table. `_members` is the recipe."""

import dataclasses
import math
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from jaxens.core import settings
from jaxens.core.factory import factory
from jaxens.core.kinds import MAX_LEVELS
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import format_call, is_traced, static
from jaxens.ensembles.boosting.booster import boosting
from jaxens.ensembles.stacking.bagged import BaggedStacking
from jaxens.ensembles.stacking.combiners import greedy
from jaxens.learners.embedded_mlp import embedded_mlp
from jaxens.learners.linear import linear
from jaxens.learners.oblivious import oblivious_tree
from jaxens.learners.tree import tree
from jaxens.metrics._metric import Metric
from jaxens.transforms.target_encode import target_encode

_MAX_EFFORT = 100
_MANY_COLUMNS = 40
# With more, one tree a round serves all the scores, which keeps the model small.
_MANY_SCORES = 32


class _Plan(NamedTuple):
    """Settings for a table of fewer than `max_rows`, with one score and few columns, at an effort of 1."""

    max_rows: float
    folds: int
    n_variants: int
    learning_rate: float
    n_rounds: int
    max_features: float
    batch_size: int
    n_epochs: int


# fmt: off
_PLANS = (
    #     max_rows  folds  n_variants  learning_rate  n_rounds  max_features  batch_size  n_epochs
    _Plan(1_500,    10,    2,          0.06,          1000,     0.4,          64,         90),
    _Plan(5_000,    8,     2,          0.06,          800,      0.4,          128,        40),
    _Plan(12_000,   8,     1,          0.07,          750,      0.6,          256,        36),
    _Plan(100_000,  6,     1,          0.1,           600,      0.8,          256,        21),
    _Plan(math.inf, 4,     1,          0.15,          600,      0.8,          512,        12),
)
# fmt: on

# The variants of each kind of member, most useful first. They differ only in numbers, so each kind compiles once.
_OBLIVIOUS = [(6, 3), (4, 2), (6, 30), (5, 10)]  # depth, l2
_LEAF_WISE = [(12, 5, 10), (3, 3, 3), (12, 40, 2), (2, 5, 8)]  # depth, l2, least weight in a leaf
_RANDOMIZED = [(6, 5), (3, 5), (6, 30), (4, 1)]  # depth, l2
_WEIGHT_DECAYS = [0.2, 0.03, 1.0, 0.1]


def _members(plan: _Plan, n_columns: int, n_scores: int, effort: float) -> tuple[Learner, ...]:
    # Effort buys more variants and longer training in equal parts.
    breadth = math.ceil(math.sqrt(effort))
    length = effort / breadth
    n_variants = plan.n_variants * breadth

    # A round's cost grows with the scores and the columns, so there are then fewer rounds, at a higher rate.
    is_wide, is_joint = n_columns > _MANY_COLUMNS, n_scores > _MANY_SCORES
    pace = min(max(math.sqrt(n_scores), n_scores / 4) * (1.4 if is_wide else 1), 8) / length
    rate = min(plan.learning_rate * pace, 0.25)
    boost = partial(boosting, n_rounds=math.ceil(plan.n_rounds / pace), patience=math.ceil(3 / rate), joint=is_joint)
    search: dict[str, Any] = {"sketch_size": 3} if is_joint else {}

    leaf_wise = partial(tree, max_leaves=31, max_features=0.3 if is_wide else plan.max_features, **search)
    oblivious = partial(oblivious_tree, max_features=0.3 if is_wide else "half", **search)
    randomized = partial(tree, max_depth=6, max_features=0.6, random_thresholds=True, **search)
    network = partial(embedded_mlp, n_epochs=math.ceil(plan.n_epochs * length), batch_size=plan.batch_size)

    # With one score, rounds are cheap enough for both deep and shallow trees.
    n_leaf_wise = max(n_variants, 2 if n_scores == 1 else 1)
    on_levels = [
        boost(
            leaf_wise(depth_limit=depth, l2=l2, min_leaf_weight=least), learning_rate=rate * (0.6 if depth > 6 else 1.2)
        )
        for depth, l2, least in _first(n_leaf_wise, _LEAF_WISE)
    ]
    on_encodings = [
        *(
            boost(oblivious(depth_limit=depth, l2=l2), learning_rate=rate)
            for depth, l2 in _first(n_variants, _OBLIVIOUS)
        ),
        *(
            boost(randomized(depth_limit=depth, l2=l2), learning_rate=rate)
            for depth, l2 in _first(n_variants - 1, _RANDOMIZED)
        ),
        *(network(weight_decay=decay) for decay in _first(n_variants, _WEIGHT_DECAYS)),
        *([linear()] if n_variants > 1 else []),
    ]
    # An encoding hides how levels interact with other columns, so one kind keeps all the levels that trees can split.
    return (
        *(target_encode(each, min_levels=MAX_LEVELS + 1) for each in on_levels),
        *(target_encode(each, min_levels=64) for each in on_encodings),
    )


def _first(count: int, variants: list[Any]) -> list[Any]:
    """A variant that comes round again still differs by its key."""
    return list(islice(cycle(variants), count))


class Auto(BaggedStacking):
    """Its members are for a table of middling size, until `fit` shows it the real one."""

    effort: float = static(default=1.0)

    def replace(self, **changes: Any) -> Any:
        """With other members or folds it is a plain stack, which `fit` leaves as it is."""
        if changes.keys().isdisjoint({"learners", "folds"}):
            return super().replace(**changes)
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(BaggedStacking)}
        return BaggedStacking(**fields | changes)

    def _for_table(self, n_rows: int, n_columns: int, loss: Loss) -> Learner:
        plan = next(each for each in _PLANS if n_rows < each.max_rows)
        members = _members(plan, n_columns, loss.n_scores, self.effort)
        stack: Learner = self.replace(learners=members, folds=max(min(plan.folds, n_rows), 2))
        return stack

    def __repr__(self) -> str:
        return format_call(auto, effort=self.effort, metric=getattr(self.meta, "metric", None))


@factory
def auto(*, effort: float = 1, metric: Metric | str | None = None) -> Learner:
    """A strong model of a table, with nothing to tune: a stack of boosters, networks and a linear model.

    Each member is fitted to every fold, and stops early on the rows that the fold holds out. The fold models are kept
    and averaged, and `greedy` weighs the members. Their settings follow the number of rows and the loss, and may change
    between releases. `explain.members` is the leaderboard, and `fit(..., progress=True)` shows a progress bar.

    Args:
        effort: A number above 0 and at most 100, which cannot be traced. Apart from compilation, the time grows about
            in proportion to it. It buys more members, lower learning rates and more epochs.
        metric: One of `metrics`, or its name, by which to weigh the members in place of the loss. They still train on
            the loss, and stop by it.

    Returns:
        A learner whose parameters are those of `stacking`. `print(model.learner)` shows the members that a fit got.
    """
    if is_traced(effort):
        raise TypeError("effort fixes the number of members, so it cannot be traced")
    rule = f"above 0 and at most {_MAX_EFFORT}"
    settings.number("effort", effort, rule, lambda value: (value > 0) & (value <= _MAX_EFFORT))
    plan = _PLANS[len(_PLANS) // 2]
    members = _members(plan, n_columns=1, n_scores=1, effort=float(effort))
    return Auto(members, folds=plan.folds, refit=False, meta=greedy(metric=metric), effort=float(effort))
