"""Each tree of a model, with its place in the ensembles and the way back from its features to the user's columns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxens.api.model import Model
from jaxens.core.composite import FoldModels
from jaxens.core.interfaces import MemberStack
from jaxens.core.pytree import is_built_in
from jaxens.core.walk import Part
from jaxens.explain._member_names import member_names
from jaxens.explain._parts import composition_of, first_member, has_part, root_part, stack_of, used_members
from jaxens.learners.tree import BaseTree
from jaxens.transforms.standardize import Standardize


class Place(NamedTuple):
    """A part of a model, and what lies between it and the user.

    Attributes:
        part: Its `X` comes from rows that hold each category's codes in turn, and then a row of missing values.
        origin: (columns,). The user's number is `origin + unit * feature`, or NaN after a user's transform.
        unit: (columns,).
        path: The names of the members that hold it, from the outside in.
        member_weight: The share of the last of those members in the model, or NaN if it has no fixed one.
        tree_weight: Its factor in that member.
        combine: What that member adds up: as in `MemberStack`, or `"mean"` for a lone tree.
        output: If it gives only one of a booster's scores, the position of that one.
        is_in_booster: For a booster, whether it is a member of another.
    """

    part: Part
    origin: np.ndarray
    unit: np.ndarray
    path: tuple[str, ...] = ()
    member_weight: float = 1.0
    tree_weight: float = 1.0
    combine: str = "mean"
    output: int | None = None
    is_in_booster: bool = False

    @property
    def sources(self) -> np.ndarray:
        """The model's column for each of the part's."""
        return np.arange(self.part.X.shape[1]) if self.part.columns is None else np.asarray(self.part.columns)

    def inside_transforms(self) -> "Place":
        place = self
        for part in self.part.walk():
            place = place._replace(part=part)
            if part.changed_by is not None and not is_built_in(type(part.changed_by)):
                place = place._replace(unit=np.full_like(place.unit, np.nan))
            elif isinstance(part.learner, Standardize) and part.mixed_by is None:
                scaler, sources = part.learner._scaler(part.params), place.sources
                origin, unit = place.origin.copy(), place.unit.copy()
                origin[sources] += unit[sources] * scaler.centre
                unit[sources] *= scaler.scale
                place = place._replace(origin=origin, unit=unit)
        return place

    def with_member(self, learner: Any, params: Any, name: str | None, weight: float) -> "Place":
        """A member of this part. Without a name, or within a booster, it is one term of the enclosing member's sum."""
        place = self._replace(part=self.part._replace(learner=learner, params=params))
        if name is None or self.combine == "steps":
            return place._replace(tree_weight=self.tree_weight * weight)
        return place._replace(path=(*self.path, name), member_weight=self.member_weight * weight)


def root_place(model: Model) -> Place:
    part, table = root_part(model), model._schema.table
    n_levels = np.array([len(levels or ()) for levels in table.levels])
    if part.X.ndim == 2:
        codes = np.arange(n_levels.max() + 1)[:, None]
        part = part._replace(X=jax.device_put(np.where(codes < n_levels, codes, np.nan).astype(jnp.result_type(float))))
    origin = model._schema.feature_shift.origin + ([each or 0 for each in table.origins] if part.X.ndim == 2 else 0)
    return Place(part, origin, np.ones_like(origin))


def placed_trees(place: Place) -> Iterator[tuple[Place, Any]]:
    """Each tree that predicts with its parameters, and before a booster's trees its starting scores, as an array."""
    place = place.inside_transforms()
    part = place.part
    if isinstance(part.learner, BaseTree):
        yield place, part.params
    elif (stack := stack_of(part)) is not None:
        if has_part(part, BaseTree):
            yield from _trees_of_stack(place, stack)
    else:
        for member in listed_members(place):
            yield from placed_trees(member)


def listed_members(place: Place) -> list[Place]:
    """The members of a list of learners that may predict, or none for any other learner."""
    part = place.part
    composition = composition_of(part)
    if composition is None:
        return []
    names: list[Any] = member_names([learner for learner, _ in composition.members])
    weights = np.full(len(names), np.nan) if composition.weights is None else np.asarray(composition.weights, float)
    return [
        place.with_member(member.learner, member.params, names[position], weights[position])
        for position, member in used_members(part, composition).items()
    ]


def heaviest_with(place: Place, kind: type, through_bags: bool = False) -> Place:
    """The heaviest member that has a learner of this kind. It enters the first fold, and perhaps the first bag."""
    inner = place.inside_transforms()
    stack = stack_of(inner.part)
    is_of_folds = isinstance(inner.part.learner, FoldModels)
    if stack is not None and (is_of_folds or (through_bags and not isinstance(inner.part.learner, kind))):
        number = int(np.argmax(stack.weights))
        name = f"{'fold' if is_of_folds else 'member'} {number}"
        return heaviest_with(inner.with_member(stack.learner, stack.member(number), name, 1), kind, through_bags)
    candidates = [member for member in listed_members(inner) if has_part(member.part, kind)]
    if not candidates:
        return place
    return heaviest_with(max(candidates, key=lambda member: np.nan_to_num(member.member_weight)), kind, through_bags)


def _trees_of_stack(place: Place, stack: MemberStack) -> Iterator[tuple[Place, Any]]:
    weights = np.asarray(stack.weights, float)
    if stack.combine == "steps":
        place = place._replace(combine="steps", is_in_booster=place.combine == "steps")
        yield place, np.asarray(stack.start)
        for index in zip(*np.nonzero(weights), strict=True):
            member = place.with_member(stack.learner, stack.member(index), None, weights[index])
            yield from placed_trees(member._replace(output=int(index[1])) if weights.shape[1] > 1 else member)
        return
    is_of_folds = isinstance(place.part.learner, FoldModels)
    is_forest = not is_of_folds and isinstance(first_member(place.part, stack).innermost().learner, BaseTree)
    if is_forest and place.combine != "steps":
        place = place._replace(combine=stack.combine)
    for number in np.flatnonzero(weights):
        name = None if is_forest else f"{'fold' if is_of_folds else 'member'} {number}"
        member = place.with_member(stack.learner, stack.member(number), name, weights[number] / weights.sum())
        yield from placed_trees(member)
