"""`auto`: a stack for any table. `_members` is the recipe."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice, starmap
from typing import Any, NamedTuple

from jaxens.core import settings
from jaxens.core.factory import factory
from jaxens.core.kinds import MAX_LEVELS
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import format_call, is_traced, static
from jaxens.ensembles.boosting.booster import boosting
from jaxens.ensembles.stacking.bagged import BaggedStacking
from jaxens.ensembles.stacking.combiners import Greedy, greedy
from jaxens.learners.embedded_mlp import embedded_mlp
from jaxens.learners.linear import linear
from jaxens.learners.oblique import oblique_tree
from jaxens.learners.oblivious import oblivious_tree
from jaxens.learners.tree import tree
from jaxens.metrics._metric import Metric
from jaxens.transforms.target_encode import target_encode

_MAX_EFFORT = 100
_MANY_ROWS = 12_000
_MANY_COLUMNS = 40
_MANY_SCORES = 10
# With more, one tree a round serves all the scores, which keeps the model small.
_MAX_TREES_PER_ROUND = 32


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
    averaging_rate: float


# fmt: off
_PLANS = (
    #     max_rows  folds  n_variants  learning_rate  n_rounds  max_features  batch_size  n_epochs  averaging_rate
    _Plan(1_500,    10,    2,          0.06,          1000,     0.4,          64,         90,       0.15),
    _Plan(5_000,    8,     2,          0.06,          800,      0.4,          128,        40,       0.07),
    _Plan(12_000,   8,     1,          0.07,          750,      0.6,          256,        36,       0.04),
    _Plan(100_000,  6,     1,          0.1,           650,      0.8,          256,        21,       0.02),
    _Plan(math.inf, 4,     1,          0.15,          600,      0.8,          512,        12,       0.02),
)
# fmt: on

# The variants of each kind of member, most useful first. They differ only in numbers, so each kind compiles once.
_LEAF_WISE = [(12, 5, 10, 0.6), (3, 3, 3, 1.2), (12, 40, 2, 0.6), (2, 5, 8, 1.5)]  # depth, l2, leaf weight, rate factor
_OBLIVIOUS = [(6, 3), (4, 2), (6, 30), (5, 10)]  # depth, l2
_OBLIQUE = [(4, 5), (2, 5), (4, 30), (3, 5)]  # depth, l2
_RANDOMIZED = [(6, 5), (3, 5), (6, 30), (4, 1)]  # depth, l2
_NETWORKS = [(0.02, 0.2), (0.006, 0.3), (0.02, 0.03), (0.02, 1.0)]  # learning rate, weight decay


def _members(plan: _Plan, n_columns: int, n_scores: int, effort: float) -> tuple[Learner, ...]:
    # Effort buys more variants and longer training in equal parts.
    breadth = math.ceil(math.sqrt(effort))
    length = effort / breadth
    n_variants = plan.n_variants * breadth

    # A round's cost grows with the scores and the columns, so there are then fewer rounds, at a higher rate.
    is_wide = n_columns > _MANY_COLUMNS
    cost = min(max(math.sqrt(n_scores), n_scores / 3) * (1.4 if is_wide else 1), 10)
    n_rounds, rate = plan.n_rounds * length / cost, min(plan.learning_rate * math.sqrt(cost) / length, 0.25)
    is_joint = n_scores > _MAX_TREES_PER_ROUND
    boost = partial(boosting, n_rounds=math.ceil(n_rounds), patience=math.ceil(3 / rate), joint=is_joint)
    sketch: dict[str, Any] = {"sketch_size": 3} if is_joint else {}

    def leaf_wise(depth: int, l2: float, leaf_weight: float, rate_factor: float) -> Learner:
        columns = 0.3 if is_wide else plan.max_features
        member = tree(
            max_leaves=31, depth_limit=depth, l2=l2, min_leaf_weight=leaf_weight, max_features=columns, **sketch
        )
        # An encoding hides how levels interact with other columns, so this kind keeps all that a tree can split.
        return target_encode(boost(member, learning_rate=rate * rate_factor), min_levels=MAX_LEVELS + 1)

    def oblivious(depth: int, l2: float) -> Learner:
        member = oblivious_tree(depth_limit=depth, l2=l2, max_features=0.3 if is_wide else "half", **sketch)
        return _encoded(boost(member, learning_rate=rate))

    def randomized(depth: int, l2: float) -> Learner:
        member = tree(max_depth=6, depth_limit=depth, l2=l2, max_features=0.6, random_thresholds=True, **sketch)
        return _encoded(boost(member, learning_rate=rate))

    def oblique(depth: int, l2: float) -> Learner:
        search: dict[str, Any] = {
            "max_features": 20 / n_columns if is_wide else "half",
            "n_bins": 31,
            "n_projections": 2,
        }
        member = oblique_tree(max_depth=4, depth_limit=depth, l2=l2, min_leaf_weight=10, **search)
        # Its rounds are dear, so it takes few and long steps.
        pace = math.sqrt(cost) / length
        steps: dict[str, Any] = {"n_rounds": math.ceil(150 / pace), "patience": math.ceil(20 / pace)}
        return _encoded(boosting(member, learning_rate=min(0.15 * pace, 0.4), joint=True, **steps))

    def network(learning_rate: float, weight_decay: float) -> Learner:
        training: dict[str, Any] = {"batch_size": plan.batch_size, "averaging_rate": plan.averaging_rate}
        n_epochs = math.ceil(plan.n_epochs * length)
        return _encoded(
            embedded_mlp(learning_rate=learning_rate, weight_decay=weight_decay, n_epochs=n_epochs, **training)
        )

    is_oblique_cheap = plan.max_rows <= _MANY_ROWS and n_scores <= _MANY_SCORES
    return (
        # With one score, rounds are cheap enough for both deep and shallow trees.
        *_variants(leaf_wise, _LEAF_WISE, max(n_variants, 2 if n_scores == 1 else 1)),
        *_variants(oblivious, _OBLIVIOUS, n_variants),
        *_variants(oblique, _OBLIQUE, breadth if is_oblique_cheap else breadth - 1),
        *_variants(randomized, _RANDOMIZED, breadth - 1),
        *_variants(network, _NETWORKS, n_variants),
        *([_encoded(linear())] if n_variants > 1 else []),
    )


def _variants(make: Callable[..., Learner], arguments: list[Any], count: int) -> Iterator[Learner]:
    """A variant that comes round again still differs by its key."""
    return starmap(make, islice(cycle(arguments), count))


def _encoded(learner: Learner) -> Learner:
    return target_encode(learner, min_levels=64)


class Auto(BaggedStacking):
    """Its members are for a table of middling size, until `fit` shows it the real one."""

    effort: float = static(default=1.0)

    def replace(self, **changes: Any) -> Any:
        """With other members or folds it is a plain stack, which `fit` leaves as it is."""
        if "effort" in changes:
            changes["effort"] = _checked_effort(changes["effort"])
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
        if not self._is_bagged or not isinstance(self.meta, Greedy):
            return super().__repr__()
        return format_call(auto, effort=self.effort, metric=self.meta.metric)


def _checked_effort(effort: float) -> float:
    if is_traced(effort):
        raise TypeError("effort fixes the number of members, so it cannot be traced")
    rule = f"above 0 and at most {_MAX_EFFORT}"
    settings.number("effort", effort, rule, lambda value: (value > 0) & (value <= _MAX_EFFORT))
    return float(effort)


@factory
def auto(*, effort: float = 1, metric: Metric | str | None = None) -> Learner:
    """A strong model of a table, with nothing to tune: a stack of boosters, networks and a linear model.

    Each member is fitted to every fold, and stops early on the rows that the fold holds out. The fold models are kept
    and averaged, and `greedy` weighs the members. Their settings follow the number of rows and the loss, and may change
    between releases. `explain.members` is the leaderboard, and `fit(..., progress=True)` shows a progress bar.
    Since members stop on their held-out rows, the leaderboard and `out_of_fold` are somewhat optimistic.

    Args:
        effort: A number above 0 and at most 100, which cannot be traced. Apart from compilation, the time grows about
            in proportion to it. It buys more members, lower learning rates and more epochs.
        metric: One of `metrics`, or its name, by which to weigh the members in place of the loss. They still train on
            the loss, and stop by it.

    Returns:
        A learner whose parameters are those of `stacking`. `print(model.learner)` shows the members that a fit got.
    """
    effort = _checked_effort(effort)
    plan = _PLANS[len(_PLANS) // 2]
    members = _members(plan, n_columns=1, n_scores=1, effort=effort)
    return Auto(members, folds=plan.folds, refit=False, meta=greedy(metric=metric), effort=effort)
