"""A committee's members one by one, as `core.composite` lists them."""

from operator import itemgetter
from typing import Any

import jax
from jax import Array

from jaxens.core.composite import FoldModels
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree
from jaxens.ensembles.committee import Committee, Members


def separate_members(
    committee: Committee, members: Members, loss: Loss, fold_weights: Array | None = None
) -> tuple[tuple[Any, PyTree], ...]:
    """Each learner and its parameters, in order. With `fold_weights`, `members` have a leading axis of folds."""
    found: dict[int, tuple[Any, PyTree]] = {}
    for batch, stack in zip(committee.batches, members, strict=True):
        for index, position in enumerate(batch):
            learner = committee.learners[position]
            if fold_weights is None:
                found[position] = learner, jax.tree.map(itemgetter(index), stack)
            else:
                fits = jax.tree.map(itemgetter((slice(None), index)), stack)
                found[position] = FoldModels(learner, loss), (fits, fold_weights)
    return tuple(found[position] for position in sorted(found))
