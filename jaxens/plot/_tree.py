"""A plot of one tree."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxens.api.model import Model
from jaxens.api.precision import in_model_precision
from jaxens.core import settings
from jaxens.core.pytree import brief
from jaxens.explain._nodes import Table, tree_table
from jaxens.explain._parts import require_concrete, stack_of
from jaxens.explain._placed_trees import Place, heaviest_with, root_place
from jaxens.explain._shap import output_names
from jaxens.learners.tree import Tree
from jaxens.plot._axes import column_title
from jaxens.plot._boxes import Box, draw_boxes

_MAX_LEVELS_SHOWN = 4
_MAX_OUTPUTS_SHOWN = 5
_MAX_LINE_LENGTH = 20
_MAX_LINES = 3


@in_model_precision
def tree(model: Model, member: int = 0, *, max_depth: int = 3, ax: Axes | None = None) -> Axes:
    """The top of a tree, or of one member of a forest or booster. Rows that pass a test go left.

    Each box has a test or a leaf's prediction, and the weight of the training rows that reached it. A booster's leaves
    are steps, before the learning rate.

    Args:
        model: A fitted axis-aligned tree, or an ensemble of them. Of a stack or an average, it draws from the heaviest
            member that has trees, which the title names. `explain.nodes` has them all.
        member: Which tree of an ensemble, from 0. A booster's are counted round by round, with one for each score.
        max_depth: The most splits to draw from the root down, from 1 to 8. A deeper subtree is shown as the mean of its
            leaves, above `...`.
        ax: The Matplotlib axes to draw on, to which the text is shrunk. By default those of a new figure that fits it.

    Returns:
        The axes, with their frame and ticks hidden.
    """
    require_concrete(model, "plot.tree")
    place = _find_tree(model, settings.count("member", member, least=0))
    max_depth = settings.count("max_depth", max_depth, most=8)
    table = tree_table(model, place, place.part.params)

    def make_box(node: int) -> Box:
        weight = table["weight"][node]
        weight_text = "1 row" if round(weight) == 1 else f"{weight:,.0f} rows"
        left, right = table["left"][node], table["right"][node]
        if left > 0 and table["depth"][node] < max_depth:
            return Box(f"{_test_text(model, table, node)}\n{weight_text}", [make_box(left), make_box(right)])
        value_text = _value_text(model, table["value"][node], is_boosted=place.combine == "steps")
        return Box(f"{value_text}\n{weight_text}" + ("\n..." if left > 0 else ""), [])

    return draw_boxes(make_box(0), " / ".join(place.path), ax)


def _find_tree(model: Model, member: int) -> Place:
    place = heaviest_with(root_place(model), Tree).inside_transforms()
    while (stack := stack_of(place.part)) is not None:
        n_used = len(stack.weights) if stack.n_used is None else int(stack.n_used)
        stack_shape = (n_used, *stack.weights.shape[1:])
        n_members = np.prod(stack_shape)
        if member >= n_members:
            raise ValueError(f"member must be below {n_members}, got {member}")
        if stack.combine == "steps":
            place = place._replace(combine="steps")
        place = place.with_member(stack.learner, stack.member(np.unravel_index(member, stack_shape)), None, 1)
        place = heaviest_with(place, Tree).inside_transforms()
        # Within a member that is itself an ensemble, show the first.
        member = 0
    is_changed = np.isnan(place.unit).any()
    if is_changed or not isinstance(place.part.learner, Tree):
        obstacle = place.part.changed_by if is_changed else place.part.learner
        raise TypeError(f"plot.tree needs axis-aligned trees on the model's own columns, not {brief(obstacle)}")
    return place


def _test_text(model: Model, table: Table, node: int) -> str:
    """The condition under which a row goes left."""
    column, threshold, missing_left = (table[name][node] for name in ("column", "threshold", "missing_left"))
    name = _wrapped(column_title(column))
    if (left_levels := table["levels"][node]) is not None:
        if not missing_left:
            return f"{name} in\n{_levels_text(left_levels)}"
        # Missing values and new levels pass such a test.
        goes_left = set(left_levels)
        others = tuple(level for level in model.levels[column] if level not in goes_left)
        return f"{name} not in\n{_levels_text(others)}" if others else f"{name} is anything"
    if isinstance(threshold, np.datetime64):
        limit = str((threshold + np.timedelta64(500, "ms")).astype("datetime64[s]")).replace("T", " ")
    elif np.isinf(threshold):
        return f"{name} is {'missing' if missing_left else 'present'}"
    else:
        # A shifted column lies far from 0 for its spread, so its thresholds differ only in their last digits.
        is_shifted = model._schema.feature_shift.origin[model._schema.table.labels.index(column)] != 0
        limit = f"{threshold:.15g}" if is_shifted else f"{threshold:.5g}"
    separator = " " if len(name) + len(limit) + 3 <= _MAX_LINE_LENGTH else "\n"
    return f"{name}{separator}≤ {limit}" + ("\nor missing" if missing_left else "")


def _levels_text(levels: tuple[Any, ...]) -> str:
    text = _wrapped(", ".join(map(str, levels[:_MAX_LEVELS_SHOWN])))
    return text if len(levels) <= _MAX_LEVELS_SHOWN else f"{text}\nand {len(levels) - _MAX_LEVELS_SHOWN:,} more"


def _value_text(model: Model, values: np.ndarray, is_boosted: bool) -> str:
    names = output_names(model) if len(values) > 1 else None
    if names is not None and model.loss.traits.couples_by_logsumexp and not is_boosted:
        return f"{_wrapped(str(names[values.argmax()]))}: {values.max():.0%}"
    shift, digits = model._schema.target_shift, 4
    if shift is not None and shift.origin.any() and not is_boosted:
        shaped: Any = values.reshape(model.loss.score_shape)
        values, digits = np.ravel(model.loss.translate(shaped, shift.origin)), 12
    if names is None:
        return ", ".join(f"{value:.{digits}g}" for value in values)
    largest = np.sort(np.argsort(-np.abs(values), kind="stable")[:_MAX_OUTPUTS_SHOWN])
    lines = [f"{_wrapped(str(names[each]))}: {values[each]:.{digits}g}" for each in largest]
    return "\n".join(lines + [f"and {len(values) - len(lines)} more"] * (len(values) > len(lines)))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _MAX_LINE_LENGTH, max_lines=_MAX_LINES, placeholder=" ...")
