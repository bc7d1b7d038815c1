"""Bagging: many independent fits of one learner, combined."""

import math
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import settings
from jaxens.core.blocks import map_in_blocks, map_row_blocks
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.interfaces import Bagged, MemberStack
from jaxens.core.learner import Learner, checked_learner
from jaxens.core.loss import Loss, pools_by_mean
from jaxens.core.mesh import by_member
from jaxens.core.numerics.arrays import per_row, take
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, count_bytes, is_addressable, static
from jaxens.core.refitting import Refitting
from jaxens.core.row_records import RowRecords, first_entries
from jaxens.ensembles import aggregation
from jaxens.ensembles.committee import working_bytes
from jaxens.ensembles.homogeneous import HomogeneousEnsemble
from jaxens.ensembles.warm_start import check_same_structure, splice
from jaxens.transforms.resample import bootstrap

_ALL_IN_BAG = 0b11111111


class FittedMembers(RowRecords):
    """Independently fitted members.

    Attributes:
        members: Their parameters, stacked on a leading axis.
        member_weights: 1 for each member, or 0 if it drew no rows.
        in_bag: (members, ceil(rows / 8)), one bit for each row that a member saw, as `packbits` lays them out.
        n_rows: The number of training rows.
    """

    members: PyTree
    member_weights: Array
    in_bag: Array
    loss: Loss
    n_rows: int = static()

    def cut_to(self, n_rows: int) -> Self:
        in_bag = first_entries(self.in_bag, _packed_length(n_rows), self.in_bag.ndim - 1)
        return self.replace(in_bag=in_bag, n_rows=n_rows)

    def for_new_rows(self) -> Self:
        return self.replace(in_bag=None, n_rows=0)

    @bounded_jit
    def followed_by(self, later: "FittedMembers", earlier_rows: Array | None, groups: Array | None) -> "FittedMembers":
        """This model with `later`'s members appended, for a warm start. The arrays are as in `Data`."""
        n_earlier = len(self.in_bag)
        if earlier_rows is None:
            earlier_rows = jnp.full(later.n_rows, -1)
        earlier_rows = earlier_rows[: later.n_rows]

        def for_later_rows(in_bag: Array) -> Array:
            was_drawn = take(jnp.unpackbits(in_bag), jnp.maximum(earlier_rows, 0)) == 1
            if groups is not None:
                # The earlier fit may have had other groups, or none.
                group = groups[: later.n_rows]
                was_drawn = take(jnp.zeros(len(groups), bool).at[group].max(was_drawn & (earlier_rows >= 0)), group)
            # A row that the earlier fit lacked may be of one of its groups, or from a fit before that.
            return jnp.packbits(was_drawn | (earlier_rows < 0))

        earlier_in_bag = jax.lax.map(for_later_rows, self.in_bag)
        members, weights, in_bag = splice(
            (self.members, self.member_weights, earlier_in_bag),
            (later.members, later.member_weights, later.in_bag),
            at=n_earlier,
        )
        return later.replace(members=members, member_weights=weights, in_bag=in_bag)


class Replicate(HomogeneousEnsemble, Bagged):
    """A step is a member, and the state is only the key. `earlier` is the model that a warm start continues."""

    n_members: int = static()
    combine: str = static(default="mean")
    earlier: FittedMembers | None = None

    steps_are_independent = True

    def warm_start_from(self, earlier: Any, params: FittedMembers) -> tuple[Learner, Learner]:
        check_same_structure(self.learner, earlier.learner)
        combined = self.replace(n_members=earlier.n_members + self.n_members)
        return self.replace(earlier=params), combined

    def count_steps(self, data: Data) -> int:
        return self.n_members

    def init(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> Array:
        aggregation.check_loss(self.combine, loss)
        return key

    def steps(self, state: Array, indices: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[Array, PyTree]:
        n_earlier = 0 if self.earlier is None else len(self.earlier.member_weights)
        return state, by_member(Replicate._fit_members, n_earlier + indices, self, state, prepared, data, loss)

    def _fit_members(self, key: Array, prepared: PyTree, data: Data, loss: Loss, indices: Array) -> PyTree:
        """The parameters and the in-bag bits of the members at `indices`."""

        def fit_member(index: Array) -> tuple[PyTree, Array]:
            member_key = jax.random.fold_in(key, index)
            params, weights = self.learner._fit_with_row_weights(member_key, prepared, data, loss)
            return params, jnp.packbits(weights > 0)

        # Outside a trace the driver runs chunks in parallel. Inside one, all members are one chunk, and the kernels
        # spread a block's trees over the cores.
        is_only_chunk = len(indices) == self.n_members
        one_per_core = self.learner.capabilities.uses_kernels and is_only_chunk
        return map_in_blocks(fit_member, indices, working_bytes(prepared, data, loss), one_per_core=one_per_core)

    def finish(self, state: Array, outputs: PyTree, data: Data, loss: Loss) -> FittedMembers:
        members, in_bag = outputs
        n_rows = len(data.X) - data.n_padding
        fitted = FittedMembers(
            members=members,
            member_weights=in_bag.any(axis=1).astype(float),
            in_bag=in_bag[:, : _packed_length(n_rows)],
            loss=loss,
            n_rows=n_rows,
        )
        return fitted if self.earlier is None else self.earlier.followed_by(fitted, data._earlier_rows, data.groups)

    def _refit(self, key: Array, params: FittedMembers, data: Data, loss: Loss) -> FittedMembers:
        def refit_member(index_and_member: tuple[Array, PyTree]) -> tuple[PyTree, Array]:
            index, member = index_and_member
            member_key = jax.random.fold_in(key, index)
            member, weights = Refitting(self.learner, member)._fit_with_row_weights(member_key, None, data, loss)
            return member, weights.any()

        indices = jnp.arange(len(params.member_weights), dtype=jnp.int32)
        members, has_rows = map_in_blocks(refit_member, (indices, params.members), working_bytes(None, data, loss))
        # Any member may now have seen any row.
        in_bag = jnp.full_like(params.in_bag, _ALL_IN_BAG)
        return params.replace(members=members, member_weights=has_rows.astype(float), in_bag=in_bag)

    def row_weights(self, key: Array, data: Data, loss: Loss) -> Array:
        def add_member(index: Array, sums: Array) -> Array:
            return sums + self.learner.row_weights(jax.random.fold_in(key, index), data, loss)

        sums = jax.lax.fori_loop(0, self.n_members, add_member, jnp.zeros_like(data.weights))
        return sums / self.n_members

    def check_fit(self, params: FittedMembers, data: Data, loss: Loss) -> None:
        self.learner.check_fit(params.members, data, loss)

    def predict(self, params: FittedMembers, X: Array) -> Array:
        weights, loss = params.member_weights, params.loss
        if self.combine == "mean" and pools_by_mean(loss) and self.learner.capabilities.uses_kernels:
            # The kernels sum the trees without storing each one's predictions.
            sums = self.learner._add_predictions(params.members, weights[:, None], jnp.zeros(loss.score_shape), X)
            return sums / weights.sum()

        def predict_block(X: Array) -> Array:
            return aggregation.aggregate(self.combine, self._member_outputs(params, X), weights, loss)

        return map_row_blocks(predict_block, X, self.n_members * loss.n_scores)

    def predict_members(self, params: FittedMembers, X: Array) -> Array:
        return self.learner._predict_stack(params.members, X)

    def member_weights(self, params: FittedMembers) -> Array:
        return params.member_weights

    def member_stack(self, params: FittedMembers) -> MemberStack:
        return MemberStack(self.learner, params.members, params.member_weights, self.combine)

    def bags(self, params: FittedMembers, n_rows: int, length: int) -> Array:
        if is_addressable(params.in_bag) and np.asarray(params.in_bag).min() == _ALL_IN_BAG:
            raise ValueError(
                "no row is out of bag: every member may have seen them all, as in a refitted or an imported forest"
            )
        if n_rows != params.n_rows:
            raise ValueError(f"X must be the {params.n_rows} training rows, in their order, but has {n_rows} rows")
        if length == n_rows:
            return params.in_bag
        # Padding rows count as in bag, including those whose bits share a byte with the last real rows.
        padded = np.full((len(params.in_bag), _packed_length(length)), _ALL_IN_BAG, np.uint8)
        padded[:, : params.in_bag.shape[1]] = params.in_bag
        n_full_bytes, n_extra_rows = divmod(n_rows, 8)
        padded[:, n_full_bytes] |= _ALL_IN_BAG >> n_extra_rows
        return jax.device_put(padded)

    def out_of_bag_weights(self, params: FittedMembers, bags: Array, rows: Array) -> Array:
        packed = bags[:, rows // 8]
        # `packbits` puts a byte's first row in its highest bit.
        shifts = (7 - rows % 8).astype(jnp.uint8)
        in_bag = (packed >> shifts[None]) & 1
        return params.member_weights[:, None] * (1 - in_bag)

    def predict_out_of_bag(self, params: FittedMembers, bags: Array, X: Array) -> tuple[Array, Array]:
        aggregate_each_row = jax.vmap(partial(aggregation.aggregate, self.combine, loss=params.loss), in_axes=1)

        def predict_block(block: tuple[Array, Array]) -> tuple[Array, Array]:
            X, rows = block
            weights = self.out_of_bag_weights(params, bags, rows)
            has_members = weights.any(axis=0)
            outputs = self._member_outputs(params, X)
            # A row that every member saw gets placeholder weights here, and NaN below.
            weights = jnp.where(has_members[None], weights, 1)
            return aggregate_each_row(outputs, weights), has_members

        rows = jnp.arange(len(X))
        predictions, has_members = map_row_blocks(predict_block, (X, rows), self.n_members * params.loss.n_scores)
        return jnp.where(per_row(has_members, predictions), predictions, jnp.nan), has_members

    def _member_outputs(self, params: FittedMembers, X: Array) -> Array:
        """What is averaged: each member's predictions, scores or votes."""
        loss = params.loss
        if self.combine == "scores":
            return map_in_blocks(
                lambda member: self.learner.predict_scores(member, X, loss), params.members, 8 * count_bytes(X)
            )
        return aggregation.member_outputs(self.combine, self.predict_members(params, X), loss)


def _packed_length(n_rows: int) -> int:
    """The number of bytes that hold one bit for each row."""
    return math.ceil(n_rows / 8)


@factory
def replicate(learner: Learner, *, n_members: int = 100, combine: str = "mean") -> Learner:
    """Fit `learner` with `n_members` different random keys, and average the fits.

    Args:
        learner: A learner that uses its key, such as `bootstrap(...)`. Otherwise all members are the same.
        n_members: The number of fits.
        combine: `"mean"` averages the predictions, `"scores"` averages the scores and then applies the inverse link,
            and `"vote"` gives each class's fraction of the members' votes.

    Returns:
        A learner. Its parameters have `members`, the base learner's parameters with a leading axis of `n_members`, and
        `member_weights`, of shape `(n_members,)`, which is 1, or 0 for a member that drew no rows.

    Example:
        >>> je.replicate(je.subspace(je.stump(), max_features=2), n_members=10, combine="vote")
        replicate(subspace(tree(max_depth=1), max_features=2), n_members=10, combine='vote')
    """
    return Replicate(
        checked_learner(learner),
        n_members=settings.count("n_members", n_members),
        combine=aggregation.checked_combine(combine),
    )


@factory
def bagging(learner: Learner, *, n_members: int = 100, combine: str = "mean") -> Learner:
    """Bootstrap aggregating: average fits of `learner` to bootstrap samples. It is `replicate(bootstrap(learner))`.

    `oob_predict` and `oob_evaluate` predict each training row with the members whose samples left it out.

    Args:
        learner: The base learner. Those of high variance, such as deep trees, gain the most.
        n_members: The number of bootstrap samples, each with one fit.
        combine: What is averaged: `"mean"`, `"scores"` or `"vote"`, as in `replicate`.

    Returns:
        A learner whose parameters are those of `replicate`: the stacked `members`, and `member_weights` of shape
        `(n_members,)`.

    Example:
        >>> je.bagging(je.stump(), n_members=10)
        replicate(bootstrap(tree(max_depth=1)), n_members=10)

    References:
        Breiman (1996). Bagging predictors. Machine Learning 24.
    """
    return replicate(bootstrap(learner), n_members=n_members, combine=combine)
