"""Making a tree model differentiable, and fine-tuning it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.api.model import Model, checked_model, placeholder_row, query_for
from jaxens.api.precision import in_model_precision
from jaxens.core import settings
from jaxens.core.checks import ArrayLike
from jaxens.core.loss import Loss, has_identity_link
from jaxens.core.messages import warn
from jaxens.core.numerics.arrays import divide, per_row
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, brief, is_traced
from jaxens.core.settings import Number
from jaxens.data.aliases import aliased_learner, has_only_built_in_layers
from jaxens.transforms.softened import Softened, check_can_soften, with_spreads
from jaxens.trees.soft import FittedSoftTree, map_soft_trees, soft_trees_in
from jaxens.trees.spreads import rows_from_quantiles, sample_positions

Changes = dict[str, list[Array]]


@in_model_precision
def soften(model: Model, *, temperature: Number = 0.1, X: ArrayLike | None = None) -> Model:
    """Replace a tree model's splits by sigmoids, so that it is differentiable in `X`, the thresholds and the leaves.

    A tree predicts the mean of its leaves, each weighted by the product of the probabilities on the path to it:

        P(right) = sigmoid((x - threshold) / (temperature * spread))

    `spread` is the column's median distance from its median, among the values that differ from the median, or
    that of its distinct values if it is less. So the units of a column do not matter. `fit` records what is needed,
    from 512 rows. For a model that was imported, or saved by an earlier release, the spread is that of the model's
    thresholds on the column, and a column with only one threshold stays hard.
    An oblique split uses the length of `slopes * spreads`.

    Missing values, infinities and categories keep their hard routes. A row's cost follows the number of nodes, and not
    the depth. The result need not keep `monotone` constraints.

    Args:
        model: A tree, or any sum or mean of axis-aligned, oblivious or oblique trees: forests, boosters and averages,
            nested and through transforms. If it is already softened, it keeps its spreads.
        temperature: The width of a split, in spreads. It is not negative, and can be traced and differentiated. Towards
            0 and at 0, the result is the hard model, also for a row that lies on a threshold.
        X: Rows from which to measure the spreads, in place of the recorded or estimated ones.

    Returns:
        A `Model`. `trainable` gives its thresholds and leaves in a form for optax.

    Example:
        >>> X, y = np.array([[0.0], [1.0]]), np.array([0.0, 4.0])
        >>> soft = je.soften(je.fit(jax.random.key(0), je.stump(), X, y), temperature=0.25)
        >>> [round(float(value), 2) for value in soft([[0.0], [0.5], [1.0]])]
        [0.48, 2.0, 3.52]
        >>> round(float(jax.grad(lambda x: soft(x[None])[0])(jnp.array([0.5]))[0]), 2)
        4.0

    References:
        Suárez and Lutsko (1999). Globally optimal fuzzy decision trees for classification and regression. IEEE
        Transactions on Pattern Analysis and Machine Intelligence 21.
    """
    schema = checked_model(model)._schema
    schema.check_precision()
    temperature = jnp.asarray(settings.non_negative("temperature", temperature), float)
    learner = model.learner.learner if isinstance(model.learner, Softened) else model.learner
    if X is None and isinstance(model.learner, Softened):
        return model.replace(learner=Softened(learner, temperature))
    check_can_soften(learner)
    rows = _rows_to_measure(model, X)
    # Column names would recompile.
    anonymous = aliased_learner(learner, schema.table.aliases) if has_only_built_in_layers(learner) else learner
    params = with_spreads(anonymous, model.params, placeholder_row(model) if rows is None else rows, rows is not None)
    if rows is None:
        _warn_if_nothing_is_soft(params)
    return model.replace(learner=Softened(learner, temperature), params=params)


def _rows_to_measure(model: Model, X: ArrayLike | None) -> Array | None:
    if X is None:
        quantiles = model._schema.feature_quantiles
        return None if quantiles is None else bounded_jit(rows_from_quantiles)(quantiles)
    query = query_for(model, X)
    if query.n_rows == 0:
        raise ValueError("X has no rows from which to measure the spreads")
    rows: Array = query.features[sample_positions(np.ones(query.n_rows))]
    return rows


def _warn_if_nothing_is_soft(params: PyTree) -> None:
    if not is_traced(params) and not any(np.asarray(trees.spreads).any() for trees in soft_trees_in(params)):
        warn(
            "pass some rows as X: every split stays hard, since the model has no record of its columns' spreads, and "
            "no column has the two thresholds that an estimate needs"
        )


@in_model_precision
def trainable(model: Model) -> tuple[Changes, Callable[[Changes], Model]]:
    """A softened model's thresholds and leaves as a pytree of floats for optax, and the way back to a model.

    They are given as changes, which start at 0 and have no units. So one learning rate, such as 0.01 with Adam, suits
    any columns and targets, and weight decay pulls towards the original model:

        threshold = original + change * (the column's spread)
        leaf = original + change * (the standard deviation of its tree's leaves)

    Leaves change on the scale of the scores, so that a forest's probabilities remain probabilities.

    Args:
        model: What `soften` returned.

    Returns:
        `(changes, rebuild)`. `changes` is a dict of `"thresholds"` and `"leaves"`. Each is a list with an entry for
        each stack of trees, of shape `(..., nodes)` or `(..., leaves)`, followed by any axis of outputs.
        `rebuild(changes)` gives the changed model. It is differentiable, and is a pytree that can be passed to `jit`.

    Example:
        >>> X, y = np.array([[0.0], [1.0]]), np.array([0.0, 4.0])
        >>> changes, rebuild = je.trainable(je.soften(je.fit(jax.random.key(0), je.stump(), X, y), temperature=0))
        >>> rebuild(changes | {"leaves": [jnp.array([0.0, 1.0])]})(X).tolist()
        [0.0, 6.0]
    """
    if not isinstance(checked_model(model).learner, Softened):
        raise TypeError(f"trainable needs what soften returned, but the model is of {brief(model.learner)}")
    stacks = [soft.tree for soft in soft_trees_in(model.params)]
    changes = {
        "thresholds": [jnp.zeros_like(trees.nodes.threshold) for trees in stacks],
        "leaves": [jnp.zeros_like(trees.leaf_values) for trees in stacks],
    }
    return changes, jax.tree_util.Partial(_rebuild, model)


@in_model_precision
def _rebuild(model: Model, changes: Changes) -> Model:
    return model.replace(params=_changed_params(model.params, model.loss, changes))


@bounded_jit
def _changed_params(params: PyTree, loss: Loss, changes: Changes) -> PyTree:
    stacks = zip(soft_trees_in(params), changes["thresholds"], changes["leaves"], strict=True)
    changed = iter([_changed_trees(*stack, loss) for stack in stacks])
    return map_soft_trees(lambda _: next(changed), params)


def _changed_trees(soft: FittedSoftTree, thresholds: Array, leaves: Array, loss: Loss) -> FittedSoftTree:
    nodes, values = soft.tree.nodes, soft.tree.leaf_values
    if (thresholds.shape, leaves.shape) != (nodes.threshold.shape, values.shape):
        raise ValueError(
            f"the changes to thresholds and leaves must have shapes {nodes.threshold.shape} and {values.shape}, got "
            f"{thresholds.shape} and {leaves.shape}"
        )
    has_link = not (soft.leaves_are_steps or has_identity_link(loss))
    scores = loss.link(values) if has_link else values
    scores += leaves * _standard_deviations(scores, soft.tree.leaf_weights)
    nodes = nodes.replace(threshold=nodes.threshold + thresholds * soft.node_spreads)
    values = loss.inverse_link(scores) if has_link else scores
    return soft.replace(tree=soft.tree.replace(nodes=nodes, leaf_values=values))


def _standard_deviations(values: Array, leaf_weights: Array) -> Array:
    """Of each tree's leaves, for each output. The leaves' axis is kept, with length 1."""
    values, leaf_weights = lax.stop_gradient((values, leaf_weights))
    axis = leaf_weights.ndim - 1
    shares = per_row(divide(leaf_weights, leaf_weights.sum(axis, keepdims=True)), values)
    values = jnp.where(shares > 0, values, 0)
    deviations = values - jnp.sum(shares * values, axis, keepdims=True)
    # Squares are taken in units of the largest deviation, where they cannot overflow.
    largest = jnp.abs(deviations).max(axis, keepdims=True)
    return largest * jnp.sqrt(jnp.sum(shares * divide(deviations, largest) ** 2, axis, keepdims=True))
