"""The base of ensembles whose members are different learners."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core.blocks import map_in_blocks, tuned_for_cpu
from jaxens.core.capabilities import Capabilities, shared_by
from jaxens.core.data import Data
from jaxens.core.interfaces import Ensemble
from jaxens.core.learner import Learner, checked_learner, fold_hessian_into_weights
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree, brief, count_bytes
from jaxens.core.refitting import Refitting

Members = tuple[PyTree, ...]
"""One stack of parameters for each of `Committee.batches`."""


class Committee(Learner, Ensemble):
    """An ensemble of a list of learners.

    Learners that differ only in numeric settings form a batch. A batch shares one `prepare`, and is fitted by one
    mapped program.
    """

    learners: tuple[Learner, ...]

    @property
    def batches(self) -> list[list[int]]:
        """For each batch, its positions in `learners`."""
        positions: dict[Any, list[int]] = {}
        for position, learner in enumerate(self.learners):
            leaves, structure = jax.tree.flatten(learner)
            signature = (structure, *map(np.shape, leaves))
            positions.setdefault(signature, []).append(position)
        return list(positions.values())

    @property
    def capabilities(self) -> Capabilities:
        shared = shared_by(learner.capabilities for learner in self.learners)
        return Capabilities(
            honours_offset=shared.honours_offset,
            honours_curvature=True,
            allows_shifts=shared.allows_shifts,
            shards_rows=shared.shards_rows,
            ignores_padding=shared.ignores_padding,
        )

    def prepare(self, data: Data) -> list[PyTree]:
        return [self.learners[batch[0]].prepare(data) for batch in self.batches]

    def _select_columns(self, prepared: list[PyTree], columns: Array, narrowed: Data) -> list[PyTree]:
        return [
            self.learners[batch[0]]._select_columns(batch_prepared, columns, narrowed)
            for batch, batch_prepared in zip(self.batches, prepared, strict=True)
        ]

    def check_weights(self, weights: Array, loss: Loss) -> None:
        for learner in self.learners:
            learner.check_weights(weights, loss)

    def check_members(self, members: Members, data: Data, loss: Loss) -> None:
        """Run `check_fit` on each batch."""
        for batch, stack in zip(self.batches, members, strict=True):
            self.learners[batch[0]].check_fit(stack, data, loss)

    def fit_members(
        self,
        key: Array,
        prepared: list[PyTree],
        data: Data,
        loss: Loss,
        responsibilities: list[Array] | None = None,
        earlier: Members | None = None,
    ) -> tuple[Members, Array]:
        """Fit every learner. Gives the members, and their predictions (members, rows, ...) on `data.X`.

        A mixture's `responsibilities`, of shape (members, rows), multiply each member's weights: those of the training
        rows, and then those of any validation rows. If there are `earlier` members, they are refitted.
        """
        if not self.capabilities.refits_leaves:
            data = data.without_line_search()

        def fit_member(batch_prepared: PyTree, learner_and_position: tuple[Learner, Array]) -> tuple[PyTree, Array]:
            learner, position = learner_and_position
            member_data = data
            if responsibilities is not None:
                validation = data.validation
                if validation is not None:
                    validation = validation.replace(weights=validation.weights * responsibilities[1][position])
                member_data = data.replace(weights=data.weights * responsibilities[0][position], validation=validation)
            member_key = jax.random.fold_in(key, position)
            member_data = fold_hessian_into_weights(learner, member_data)
            return learner.fit_predict(member_key, batch_prepared, member_data, loss)

        members, predictions = [], []
        for number, (batch, batch_prepared) in enumerate(zip(self.batches, prepared, strict=True)):
            learner = self.batched_learner(batch)
            stack, batch_predictions = _map_batch(
                partial(fit_member, batch_prepared),
                (learner if earlier is None else Refitting(learner, earlier[number]), jnp.array(batch)),
                working_bytes(batch_prepared, data, loss),
            )
            members.append(stack)
            predictions.append(batch_predictions)
        return tuple(members), self._in_learner_order(predictions)

    def refit_members(self, key: Array, members: Members, data: Data, loss: Loss) -> Members:
        refitted, _ = self.fit_members(key, [None] * len(members), data, loss, earlier=members)
        return refitted

    def map_members(self, members: Members, X: Array, query: Callable[[Learner, PyTree], Array] | None = None) -> Array:
        """Each member's predictions, or `query(learner, params)`: (members, rows, ...)."""

        def query_member(learner_and_params: tuple[Learner, PyTree]) -> Array:
            learner, params = learner_and_params
            return learner.predict(params, X) if query is None else query(learner, params)

        outputs = [
            _map_batch(query_member, (self.batched_learner(batch), stack), 8 * count_bytes(X))
            for batch, stack in zip(self.batches, members, strict=True)
        ]
        return self._in_learner_order(outputs)

    def batched_learner(self, batch: list[int]) -> Learner:
        """The learners of a batch as one, whose numeric settings have a leading axis to map over."""
        learners = [self.learners[position] for position in batch]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *learners)

    def _in_learner_order(self, batch_outputs: list[Array]) -> Array:
        """Concatenate the batches' outputs, and restore the order of `learners`."""
        positions = np.concatenate(self.batches)
        return jnp.concatenate(batch_outputs)[np.argsort(positions)]


def _map_batch(fn: Callable[[PyTree], PyTree], items: PyTree, item_bytes: int) -> PyTree:
    """`map_in_blocks`, but a batch of one is a plain call."""
    n_items = len(jax.tree.leaves(items)[0])
    if n_items > 1:
        return map_in_blocks(fn, items, item_bytes)
    only_item = jax.tree.map(lambda leaf: leaf[0], items)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], fn(only_item))


def working_bytes(prepared: PyTree, data: Data, loss: Loss) -> int:
    """A rough estimate of the memory needed to fit one member."""
    n_stats = 2 + loss.n_scores
    # On an accelerator a tree's tables of nodes grow with its binned rows, up to the size of a full batch.
    tables = 0 if tuned_for_cpu() else min(128 * n_stats * count_bytes(prepared), 2**28)
    return count_bytes(prepared) + 64 * len(data.X) * n_stats + tables + 2**24


def checked_learners(learners: Any, name: str = "learners") -> tuple[Learner, ...]:
    if not isinstance(learners, list | tuple) or not learners:
        raise TypeError(f"{name} must be a list of at least one learner, got {brief(learners)}")
    return tuple(checked_learner(learner, f"each of {name}") for learner in learners)
