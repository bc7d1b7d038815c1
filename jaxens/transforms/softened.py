"""The learner of a softened model, and the walk that gives each of its trees their spreads."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.blocks import map_row_blocks, tuned_for_cpu
from jaxens.core.capabilities import Capabilities
from jaxens.core.constraints import is_named
from jaxens.core.data import Data
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import take
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, brief, is_built_in, snake_case_name
from jaxens.core.refitting import refit_params
from jaxens.core.walk import Part
from jaxens.learners.oblique import FittedOblique, ObliqueTree
from jaxens.learners.tree import Tree
from jaxens.transforms.leaf_targets import FittedLeafTargets, LeafTargets
from jaxens.transforms.transform import Transform
from jaxens.trees.soft import FittedSoftTree, map_soft_trees, soft_trees_in
from jaxens.trees.spreads import column_quantiles, medians_and_spreads, rows_from_quantiles, spreads_by_group


class Softened(Learner):
    """A sum or mean of trees with sigmoid splits. A fit is that of `learner`, softened afterwards.

    The parameters are those of `learner`, with a `FittedSoftTree` in the place of each tree's. It is no `Transform`,
    since it does not predict as `learner` does.
    """

    learner: Learner
    temperature: Array

    @property
    def capabilities(self) -> Capabilities:
        return self.learner.capabilities.replace(refits_leaves=False, uses_kernels=False)

    def prepare(self, data: Data) -> PyTree:
        return self.learner.prepare(data)

    def check_weights(self, weights: Array, loss: Loss) -> None:
        self.learner.check_weights(weights, loss)

    def fit(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
        params = self.learner.fit(key, prepared, data, loss)
        return with_spreads(self.learner, params, rows_from_quantiles(column_quantiles(data.X, data.weights)))

    def predict(self, params: PyTree, X: Array) -> Array:
        if not _is_tree(self.learner):
            return _in_row_blocks(partial(self._with_soft_members().predict, params), params, X)
        # A traced temperature could not be checked.
        is_valid = (self.temperature >= 0) & jnp.isfinite(self.temperature)
        predictions: Array = params.predict(X, self.temperature)
        return predictions * jnp.where(is_valid, 1, jnp.nan)

    def predict_scores(self, params: PyTree, X: Array, loss: Loss) -> Array:
        if _is_tree(self.learner):
            return super().predict_scores(params, X, loss)
        return _in_row_blocks(lambda X: self._with_soft_members().predict_scores(params, X, loss), params, X)

    def _predict_stack(self, stacked_params: PyTree, X: Array) -> Array:
        n_members = len(jax.tree.leaves(stacked_params)[0])
        values_per_member = len(X) * _count_tests(stacked_params) // n_members
        # One small tree on a minibatch is too little work for a step of a loop. A remainder would compile twice.
        most = min(n_members, (2**17 if tuned_for_cpu() else 2**26) // max(values_per_member, 1))
        size = next((size for size in range(most, 1, -1) if n_members % size == 0), None)
        predictions: Array = lax.map(lambda params: self.predict(params, X), stacked_params, batch_size=size)
        return predictions

    def _refit(self, key: Array, params: PyTree, data: Data, loss: Loss) -> PyTree:
        """The hard trees get new leaves, and keep their thresholds and spreads."""
        # A quantile forest's targets were dropped when it was softened.
        hard = _map_trees(lambda tree: tree.learner if isinstance(tree, LeafTargets) else tree, self.learner)
        refitted = refit_params(hard, key, map_soft_trees(_without_spreads, params), data, loss)

        def with_new_leaves(former: PyTree, new: PyTree) -> PyTree:
            if not isinstance(former, FittedSoftTree):
                return new
            return former.replace(tree=new.tree if isinstance(new, FittedOblique) else new)

        return jax.tree.map(with_new_leaves, params, refitted, is_leaf=lambda node: isinstance(node, FittedSoftTree))

    def _unwrap(self, part: Part) -> Part | None:
        return None if _is_tree(self.learner) else part._replace(learner=self._with_soft_members())

    def _with_soft_members(self) -> Learner:
        """`learner`, with each of its trees softened on its own."""
        return _map_trees(lambda tree: Softened(tree, self.temperature), self.learner)


def _map_trees(change: Callable[[Any], Learner], learner: Any) -> Learner:
    if _is_tree(learner):
        return change(learner)
    changed: Learner
    if is_named(learner, "averaging"):
        changed = learner.replace(learners=tuple(_map_trees(change, each) for each in learner.learners))
    else:
        changed = learner.replace(learner=_map_trees(change, learner.learner))
    return changed


def _is_tree(learner: Learner) -> bool:
    # A user's subclass may predict in any way.
    return isinstance(learner, Tree | ObliqueTree | LeafTargets) and is_built_in(type(learner))


def _in_row_blocks(predict: Callable[[Array], Array], params: PyTree, X: Array) -> Array:
    """`predict(X)`, such that a gradient keeps what the members and transforms computed for one block at a time."""
    return map_row_blocks(predict, X, _count_tests(params), checkpoint=True)


def _count_tests(params: PyTree) -> int:
    """About how many values each row needs: one for each column that a node tests."""
    return sum(trees.spreads.size for trees in soft_trees_in(params))


def check_can_soften(learner: Any) -> None:
    """Raise unless it is a sum or mean of trees."""
    if _is_tree(learner):
        return
    if isinstance(learner, Transform):
        if learner._overrides("predict", "predict_scores"):
            raise TypeError(
                f"soften cannot reach the trees inside {snake_case_name(learner)}, which has its own predict"
            )
    elif not any(is_named(learner, name) for name in ("boosting", "replicate", "averaging")):
        advice = ". Soften the model before freezing it." if is_named(learner, "frozen") else ""
        raise TypeError(f"soften needs a sum or mean of trees, which {brief(learner)} is not{advice}")
    elif getattr(learner, "combine", None) == "vote":
        raise TypeError(
            f'soften needs combine="mean" or "scores": {brief(learner)} counts votes, which have no gradient'
        )
    for member in learner.learners if is_named(learner, "averaging") else [learner.learner]:
        check_can_soften(member)


class _Measured(NamedTuple):
    """Trees whose spreads are NaN where no rows gave one, and the model's column that each node tests."""

    trees: FittedSoftTree
    columns: Array | None


@partial(bounded_jit, static_argnames="has_rows")
def with_spreads(learner: Learner, params: PyTree, rows: Array, has_rows: bool = True) -> PyTree:
    """The parameters of `Softened(learner)`, from those of `learner`, softened or not.

    The spreads are those of `rows`, as each tree sees them. Without `has_rows`, they give only the number of columns.
    """
    check_can_soften(learner)
    measured = _measure(Part(learner, map_soft_trees(_without_spreads, params), rows), has_rows, is_boosted=False)

    def is_measured(node: PyTree) -> bool:
        return isinstance(node, _Measured)

    return jax.tree.map(lambda node: _completed(node) if is_measured(node) else node, measured, is_leaf=is_measured)


def _without_spreads(soft: FittedSoftTree) -> PyTree:
    return soft.tree if soft.scaler is None else FittedOblique(soft.scaler, soft.tree)


def _measure(part: Part, has_rows: bool, is_boosted: bool) -> PyTree:
    """The part's parameters, with `_Measured` in the place of each tree's."""
    learner, params = part.learner, part.params
    if isinstance(learner, ObliqueTree):
        return _measure_oblique(part, has_rows, is_boosted)
    if _is_tree(learner):
        tree = params.tree if isinstance(params, FittedLeafTargets) else params
        return _measure_axis_aligned(part._replace(params=tree), has_rows, is_boosted)
    if isinstance(learner, Transform):
        inner = learner._unwrap(part)
        assert inner is not None
        return learner._pack(learner._unpack(params), _measure(inner, has_rows, is_boosted))

    def measure_member(learner: Learner, member: PyTree) -> PyTree:
        inner = part._replace(learner=learner, params=member)
        return _measure(inner, has_rows, is_boosted or part.learner.members_are_steps)

    if is_named(learner, "averaging"):
        batches = zip(map(learner.batched_learner, learner.batches), params.members, strict=True)
        return params.replace(members=tuple(jax.vmap(measure_member)(*batch) for batch in batches))
    measure_stack: Callable[[PyTree], PyTree] = partial(measure_member, learner.learner)
    for _ in learner.member_stack(params).weights.shape:
        measure_stack = jax.vmap(measure_stack)
    return params.replace(members=measure_stack(params.members))


def _measure_axis_aligned(part: Part, has_rows: bool, is_boosted: bool) -> _Measured:
    nodes = lax.stop_gradient(part.params.nodes)
    spreads = jnp.full_like(nodes.threshold, jnp.nan)
    if has_rows:
        medians, spreads = (take(each, nodes.feature) for each in medians_and_spreads(part.X))
        # The sample missed the rare values that the split sets apart. They lie beyond the threshold.
        spreads = jnp.where(spreads > 0, spreads, 2 * jnp.abs(nodes.threshold - medians)).astype(nodes.threshold.dtype)
    is_numeric = (nodes.left > 0) & jnp.isfinite(nodes.threshold)
    if nodes.levels is not None:
        is_numeric &= ~nodes.levels.any(1)
    columns = nodes.feature if part.columns is None else take(part.columns, nodes.feature)
    trees = FittedSoftTree(part.params, jnp.where(is_numeric, spreads, 0), leaves_are_steps=is_boosted)
    return _Measured(trees, jnp.where(is_numeric, columns.astype(jnp.int32), -1))


def _measure_oblique(part: Part, has_rows: bool, is_boosted: bool) -> _Measured:
    scaler, tree = part.params.scaler, part.params.tree
    # The features are standardised, so that 1 is their standard deviation.
    spreads = jnp.ones_like(scaler.scale)
    if has_rows:
        _, measured = medians_and_spreads(scaler.standardized(part.X))
        spreads = jnp.where(measured > 0, measured.astype(spreads.dtype), spreads)
    # Categories have a scale of 0, and the indicators come after the columns.
    spreads = jnp.pad(jnp.where(scaler.scale > 0, spreads, 0), (0, tree.nodes.n_features - len(spreads)))
    spreads = jnp.where((tree.nodes.left > 0)[:, None], take(spreads, tree.nodes.columns), 0)
    return _Measured(FittedSoftTree(tree, spreads, scaler, is_boosted), None)


def _completed(measured: _Measured) -> FittedSoftTree:
    """Where no rows gave a column's spread, it is that of all these trees' thresholds on the column."""
    trees, columns = measured
    if columns is None:
        return trees
    is_unknown = ~jnp.isfinite(trees.spreads)

    def estimated() -> Array:
        thresholds = lax.stop_gradient(trees.tree.nodes.threshold)
        estimates = spreads_by_group(thresholds.ravel(), columns.ravel()).reshape(columns.shape)
        return jnp.where(is_unknown, estimates, trees.spreads)

    return trees.replace(spreads=lax.cond(is_unknown.any(), estimated, lambda: trees.spreads))
