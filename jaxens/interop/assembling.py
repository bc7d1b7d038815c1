"""From another library's ensemble to a model, made of the classes that `fit` would return."""

import dataclasses
from typing import Any, cast

import jax
import numpy as np

from jaxens.api.model import Model
from jaxens.core.learner import Learner
from jaxens.core.loss import ClassificationLoss, Loss, is_multilabel
from jaxens.core.pytree import PyTree
from jaxens.data.labels import Classes
from jaxens.data.schema import Schema
from jaxens.data.shift import FAR_FROM_ZERO, Shift
from jaxens.data.table import Table
from jaxens.ensembles.bagging import FittedMembers, bagging, replicate
from jaxens.ensembles.boosting.booster import Boosting, boosting
from jaxens.ensembles.boosting.fitted import FittedRounds
from jaxens.interop.node_tables import stack_trees
from jaxens.interop.source import Source, unsupported
from jaxens.interop.source_columns import table_of
from jaxens.learners.tree import tree
from jaxens.losses import squared_error
from jaxens.trees.nodes import FittedTree


def assemble_model(source: Source) -> Model:
    loss, table = source.loss, table_of(source.names, source.categories)
    trees, origins, depth = stack_trees(source)
    target_shift = None
    if loss.traits.translation_invariant:
        target_shift, source, trees = _centred(source, trees)
    member = _tree_learner(source, table, trees, depth)
    assemble = _forest if source.is_forest else _booster
    learner, params = assemble(source, member, trees)
    schema = Schema(Shift.to(origins), target_shift, _classes(source), table)
    learner, loss, params, valid = _on_device((learner, loss, params, np.True_))
    return Model(learner, loss, params, valid, schema)


def _centred(source: Source, trees: FittedTree) -> tuple[Shift, Source, FittedTree]:
    """As in a fit, predictions whose centre dwarfs their spread are measured from it.

    The centre is in the initial scores if there are any, and otherwise in the leaves of the first round.
    """
    # The axes are rounds, scores, trees side by side, leaves and outputs.
    values = np.asarray(trees.leaf_values).reshape(*source.step_sizes.shape, -1, *trees.leaf_values.shape[1:])
    weights = np.asarray(trees.leaf_weights).reshape(*values.shape[:-1], 1)
    shares = weights / weights.sum(3, keepdims=True)
    n_added = 1 if source.is_forest else source.n_averaged
    means = (shares * values).sum(3, keepdims=True)
    spread = n_added * np.linalg.norm((shares * abs(values - means)).sum(3).mean(2), axis=0).ravel()
    has_start = np.any(source.start)
    centre = np.broadcast_to(source.start, spread.shape) if has_start else n_added * means[0].mean(1).ravel()
    if not (hasattr(source.loss, "n_outputs") and source.loss.score_shape):
        # Several quantiles share one target.
        centre, spread = centre.mean(), spread.mean()
    shift = Shift.to(np.where((spread > 0) & (abs(centre) > FAR_FROM_ZERO * spread), centre, 0))
    if not shift.origin.any():
        return shift, source, trees
    if has_start:
        return shift, dataclasses.replace(source, start=source.start - shift.origin), trees
    origins = np.broadcast_to(shift.origin, source.loss.n_scores).reshape(-1, 1, 1, values.shape[-1])
    values = np.concatenate([values[:1] - (weights[:1] > 0) * origins / n_added, values[1:]])
    return shift, source, trees.replace(leaf_values=values.reshape(trees.leaf_values.shape))


def _tree_learner(source: Source, table: Table, trees: FittedTree, depth: int) -> Learner:
    """The limits must cover the trees, since SHAP relies on them and the library's may have changed during training."""
    settings = dict(source.tree_settings)
    if settings.get("max_depth") is not None:
        settings["max_depth"] = max(settings["max_depth"], depth, 1)
    if settings.get("max_leaves") is not None:
        settings["max_leaves"] = max(settings["max_leaves"], trees.leaf_weights.shape[1])
    # Text is categorical without being named.
    labels = [(position, table.labels[position]) for position in table.numeric_levels]
    categorical = [label if type(label) in (str, int) else position for position, label in labels]
    return tree(categorical=categorical or None, **settings)


def _forest(source: Source, member: Learner, trees: FittedTree) -> tuple[Learner, PyTree]:
    values = trees.leaf_values.reshape(*trees.leaf_weights.shape, *source.loss.score_shape)
    ensemble = bagging if source.kind == "bagging" else replicate
    members = _members(trees.replace(leaf_values=values, leaf_hessians=None), source.loss)
    return ensemble(member, n_members=len(values)), members


def _booster(source: Source, member: Learner, trees: FittedTree) -> tuple[Learner, PyTree]:
    """Leaves are stored before shrinkage, as in a fit. Trees that grew side by side become one member, their mean."""
    n_rounds, n_averaged = len(source.step_sizes), source.n_averaged
    is_joint = trees.leaf_values.shape[-1] > 1
    stack_shape = source.step_sizes.shape + ((n_averaged,) if n_averaged > 1 else ())
    factors = np.repeat(n_averaged / np.where(source.step_sizes == 0, 1, source.step_sizes), n_averaged)
    values = trees.leaf_values * factors[:, None, None]
    trees = trees.replace(leaf_values=values if is_joint else values[..., 0])
    members: PyTree = jax.tree.map(lambda field: field.reshape(*stack_shape, *field.shape[1:]), trees)
    if n_averaged > 1:
        member = (bagging if source.kind == "boosted_forest" else replicate)(member, n_members=n_averaged)
        residual_loss = squared_error().for_targets(np.zeros((1, values.shape[-1]) if is_joint else 1))
        members = _members(members, residual_loss)

    learner = cast(Boosting, boosting(member, n_rounds=n_rounds, learning_rate=source.learning_rate, joint=is_joint))
    fields: dict[str, Any] = {
        "start": np.broadcast_to(source.start, source.loss.n_scores).reshape(source.loss.score_shape),
        "step_sizes": source.step_sizes,
        "train_loss": np.full(n_rounds, np.nan),
        "best_round": np.int32(n_rounds),
        "rounds_run": np.int32(n_rounds),
    }
    params = FittedRounds(members=members, validation_loss=None, loss=source.loss, **fields)
    return learner.replace(keeps_start=source.keeps_start), params


def _members(trees: FittedTree, loss: Loss) -> FittedMembers:
    """The training rows are unknown, so none is recorded, and none can be out of bag."""
    stack_shape = trees.leaf_weights.shape[:-1]
    weights: Any = np.ones(stack_shape)
    in_bag: Any = np.packbits(np.ones((*stack_shape, 8), bool), axis=-1)
    return FittedMembers(trees, weights, in_bag, loss, n_rows=0)


def _classes(source: Source) -> Classes | None:
    loss = source.loss
    if not isinstance(loss, ClassificationLoss):
        return None
    # With several labels a row, an estimator's classes may be the numbers of the columns.
    has_codes = source.classes is None or is_multilabel(loss)
    labels = np.arange(loss.n_labels or 0) if has_codes else np.asarray(source.classes)
    if len(labels) != loss.n_labels:
        raise unsupported("this classifier", f"its objective has {loss.n_labels} classes, and it has {len(labels)}")
    return Classes.of(labels)


def _on_device(arrays: PyTree) -> PyTree:
    # Concrete even inside a trace, where the model is then a constant.
    with jax.ensure_compile_time_eval():
        return jax.device_put(jax.tree.map(np.array, arrays))
