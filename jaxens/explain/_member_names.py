"""Short names for the members of an ensemble, which show only what tells them apart."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from jaxens.core.composite import FoldModels
from jaxens.core.learner import Learner
from jaxens.core.pytree import Struct, brief, is_built_in

_MAX_SETTINGS = 3
_MAX_LISTED = 3


def member_names(learners: Sequence[Any]) -> list[str]:
    """Distinct names, such as `boosting(tree)` and `linear l2=0.1`."""
    learners = [each.learner if isinstance(each, FoldModels) else each for each in learners]
    # A wrapper that they all have says nothing.
    while len({type(each) for each in learners}) == 1 < len(learners) and _is_wrapper(learners[0]):
        inner = [each.learner for each in learners]
        if len(set(map(repr, inner))) < len(set(map(repr, learners))):
            break
        learners = inner
    outlines, settings = list(map(_outline, learners)), list(map(_settings, learners))
    names = []
    for outline, own in zip(outlines, settings, strict=True):
        alike = [each for other, each in zip(outlines, settings, strict=True) if other == outline]
        differing = [path for path in own if any(each.get(path) != own[path] for each in alike)]
        shown = ", ".join(f"{path[-1]}={own[path]}" for path in differing[:_MAX_SETTINGS])
        names.append(f"{outline} {shown}" if shown else outline)
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} #{position}" for position, name in enumerate(names)]


def _is_wrapper(learner: Learner) -> bool:
    return isinstance(getattr(learner, "learner", None), Learner) and type(learner)._unwrap is not Learner._unwrap


def _outline(learner: Learner) -> str:
    """The nesting of learners, without their settings."""
    if (function := getattr(learner, "predict_fn", None)) is not None and is_built_in(type(learner)):
        inner = getattr(function, "learner", None)
        return f"{_factory_name(learner)}({_outline(inner) if isinstance(inner, Learner) else brief(function)})"
    members = getattr(learner, "learners", None) or [getattr(learner, "learner", None)]
    if not isinstance(members, list | tuple) or not all(isinstance(each, Learner) for each in members):
        return _factory_name(learner)
    listed = ", ".join(map(_outline, members)) if len(members) <= _MAX_LISTED else f"{len(members)} members"
    return f"{_factory_name(learner)}({listed})"


def _factory_name(learner: Learner) -> str:
    return repr(learner).partition("(")[0]


def _settings(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], str]:
    """The text of each setting, by its path of field names."""
    if isinstance(value, tuple) and value and all(isinstance(each, Learner) for each in value):
        children: dict[Any, Any] = dict(enumerate(value))
    elif isinstance(value, Struct):
        fields = [field.name for field in dataclasses.fields(value)]  # type: ignore[arg-type]
        children = {name: getattr(value, name) for name in fields if not name.startswith("_") and name != "params"}
    else:
        return {path: brief(value)}
    return {key: text for name, child in children.items() for key, text in _settings(child, (*path, name)).items()}
