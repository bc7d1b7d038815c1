"""Each column's share of a model's split gain."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.api.model import Model
from jaxens.core.composite import Composite
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import divide
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, brief
from jaxens.core.walk import Part
from jaxens.explain._background import recorded_background
from jaxens.explain._games import sum_by_source
from jaxens.explain._model_game import natural_scale
from jaxens.explain._parts import composition_of, first_member, has_part, root_part, stack_of, used_members
from jaxens.explain._shap import N_SAMPLES, explain_rows
from jaxens.learners.tree import Tree
from jaxens.trees.ancestry import Ancestry
from jaxens.trees.nodes import FittedTree

_N_EXPLAINED_ROWS = 128
_ADVICE = "use permutation_importance or shap_values: gain_importance needs"


def gain_shares(model: Model) -> Array:
    """(columns,), adding up to 1, or all 0."""
    root = root_part(model)
    if (obstacle := _obstacle(root)) is not None and not has_part(root, Composite):
        raise TypeError(f"{_ADVICE} {obstacle}")

    def shares_of(part: Part, rows: Any) -> Array:
        """`rows` is the background, as `part` sees it."""
        if _obstacle(part) is None:
            return _normalized(_summed_gains(part.learner, part.params, part.X))
        inner = part.innermost()
        members = None if inner.mixed_by is not None else _weighted_members(inner._replace(columns=None))
        if members is None:
            if rows is None:
                raise TypeError(
                    f"{_ADVICE} trees, or a record of the training rows, which {brief(model.learner)} lacks"
                )
            return _shap_shares(part, rows, model.loss)
        inner_rows = jax.tree.map(lambda X: part._replace(X=X).innermost().X, rows)
        sums = sum(jnp.where(weight == 0, 0, weight * shares_of(member, inner_rows)) for weight, member in members)
        return _normalized(_by_source(jnp.asarray(sums), inner, part.X))

    return shares_of(root, None if obstacle is None else recorded_background(model, root, N_SAMPLES))


def _weighted_members(part: Part) -> list[tuple[Array, Part]] | None:
    """The members whose shares are averaged, or None if the part is judged as a whole."""
    if (composition := composition_of(part)) is not None and (weights := composition.weights) is not None:
        return [(weights[position], member) for position, member in used_members(part, composition).items()]
    stack = stack_of(part)
    if stack is None or stack.combine in ("steps", "adaboost") or not has_part(part, Tree):
        return None
    return [
        (stack.weights[number], part._replace(learner=stack.learner, params=stack.member(number)))
        for number in range(len(stack.weights))
    ]


def _obstacle(part: Part) -> str | None:
    """Why this is not one tree or many fits of one, in words."""
    part = part.innermost()
    if part.mixed_by is not None:
        return f"trees on the model's own columns, which {brief(part.mixed_by)} mixes"
    if (stack := stack_of(part)) is not None:
        return _obstacle(first_member(part, stack))
    return None if isinstance(part.learner, Tree) else f"axis-aligned trees, which {brief(part.learner)} is not"


@bounded_jit
def _summed_gains(learner: Any, params: PyTree, X: Array) -> Array:
    part = Part(learner, params, X).innermost()
    stack = stack_of(part)
    if stack is None:
        gains = sum_by_source(split_gains(part.params)[None], part.params.nodes.feature, part.X.shape[1])[0]
        return _by_source(gains, part, X)
    is_average = stack.combine not in ("steps", "adaboost")
    weights = stack.weights / stack.weights.sum() if is_average else stack.weights
    members = jax.tree.map(lambda leaf: leaf.reshape(weights.size, *leaf.shape[weights.ndim :]), stack.params)

    def add_member(sums: Array, member_and_weight: tuple[PyTree, Array]) -> tuple[Array, None]:
        member, weight = member_and_weight
        return lax.cond(
            weight == 0, lambda: sums, lambda: sums + weight * _summed_gains(stack.learner, member, part.X)
        ), None

    sums, _ = lax.scan(add_member, jnp.zeros(part.X.shape[1]), (members, weights.ravel()))
    return _by_source(sums, part, X)


def split_gains(tree: FittedTree) -> Array:
    """(nodes,), and 0 for a leaf."""
    leaf_hessians = tree.leaf_hessian_sums[:, None]
    leaf_values = tree.leaf_values.reshape(len(leaf_hessians), -1)
    # The first column is the sum of hessians, and the others are that times each output's value.
    leaf_sums = jnp.where(leaf_hessians > 0, jnp.hstack([leaf_hessians, leaf_hessians * leaf_values]), 0)
    node_sums = Ancestry.of(tree).subtree_sums(leaf_sums)

    def hessian_and_mean(nodes: Array) -> tuple[Array, Array]:
        sums = node_sums[nodes]
        return sums[:, 0], divide(sums[:, 1:], sums[:, :1])

    left = tree.nodes.left
    left_hessian, left_mean = hessian_and_mean(left)
    right_hessian, right_mean = hessian_and_mean(left + 1)
    squared_difference = jnp.sum((left_mean - right_mean) ** 2, 1)
    gains = squared_difference * left_hessian * divide(right_hessian, left_hessian + right_hessian)
    return jnp.where(left > 0, gains, 0)


def _shap_shares(part: Part, background: Any, loss: Loss) -> Array:
    """Shares of the mean squared SHAP value. Like a gain, that is the variance that a column accounts for."""
    alone = Model(part.learner, loss, part.params, valid=None, _schema=None)  # type: ignore[arg-type]
    X, scale = background.rows[:_N_EXPLAINED_ROWS], natural_scale(part, loss)
    values = explain_rows(alone, X, background, jax.random.key(0), scale, N_SAMPLES).values
    values = divide(jnp.asarray(values), jnp.abs(values).max())
    return _normalized(jnp.sum(values.reshape(*X.shape, -1) ** 2, (0, 2)))


def _by_source(gains: Array, inner: Part, X: Array) -> Array:
    """From the columns that `inner` sees to those of `X`."""
    return gains if inner.columns is None else sum_by_source(gains[None], inner.columns, X.shape[1])[0]


@bounded_jit
def _normalized(gains: Array) -> Array:
    return divide(gains, gains.sum())
