"""The walk from a model through its ensembles to the learners that have no members."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxens.api.model import Model, checked_model, placeholder_row
from jaxens.core.composite import Composite, Composition
from jaxens.core.interfaces import Homogeneous, MemberStack
from jaxens.core.pytree import PyTree, is_addressable, is_built_in, is_traced
from jaxens.core.walk import Part


def on_host(params: PyTree) -> PyTree:
    """As NumPy arrays unless they are traced, so that taking out a member compiles nothing."""
    return jax.device_get(params) if is_addressable(params) else params


def root_part(model: Model) -> Part:
    """The start of a walk that predicts nothing."""
    return Part(checked_model(model).learner, on_host(model.params), placeholder_row(model))


def require_concrete(model: Model, caller: str) -> None:
    if is_traced(checked_model(model)):
        raise TypeError(f"{caller} runs on the host, so the model cannot be traced")
    if np.ndim(model.valid):
        raise ValueError(f"{caller} needs one model, but this is a stack of them from vmap: index its arrays first")
    if not model.valid:
        raise ValueError(f"{caller} needs a valid model, but this one met bad values in a traced fit")


def composition_of(part: Part) -> Composition | None:
    # A user's subclass may predict in any way.
    if isinstance(part.learner, Composite) and is_built_in(type(part.learner)):
        return part.learner.composition(part.params)
    return None


def stack_of(part: Part) -> MemberStack | None:
    """The fits of one learner, with a weight for each that is stored."""
    if not isinstance(part.learner, Homogeneous):
        return None
    stack = part.learner.member_stack(part.params)
    leaves = jax.tree.leaves(stack.params)
    # AdaBoost, if it stopped early, may store fewer members than weights.
    return stack._replace(weights=stack.weights[: len(leaves[0])]) if leaves else stack


def first_member(part: Part, stack: MemberStack) -> Part:
    return part._replace(learner=stack.learner, params=stack.member((0,) * stack.weights.ndim))


def used_members(part: Part, composition: Composition) -> dict[int, Part]:
    """By position, the members that are not known to have weight 0."""
    weights = composition.weights
    is_unused = np.zeros(len(composition.members), bool)
    if weights is not None and is_addressable(weights):
        is_unused = np.asarray(weights) == 0
    return {
        position: part._replace(learner=learner, params=params)
        for position, (learner, params) in enumerate(composition.members)
        if not is_unused[position]
    }


def descendants(part: Part) -> Iterator[Part]:
    """Every part within this one that the output depends on. The first of many fits of a learner stands for all."""
    *_, last = parts = list(part.walk())
    yield from parts
    if (stack := stack_of(last)) is not None:
        yield from descendants(first_member(last, stack))
    elif (composition := composition_of(last)) is not None:
        for member in used_members(last, composition).values():
            yield from descendants(member)


def has_part(part: Part, kind: Any) -> bool:
    return any(isinstance(each.learner, kind) for each in descendants(part))
