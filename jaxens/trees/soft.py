"""Trees whose splits are sigmoids: each row reaches every leaf, with the product of the probabilities on the way."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.blocks import map_row_blocks
from jaxens.core.numerics.arrays import check_width, divide, matmul, put, take
from jaxens.core.numerics.scaling import Scaler
from jaxens.core.pytree import PyTree, static
from jaxens.core.trimming import Trimmable
from jaxens.trees.nodes import FittedTree, Nodes, ObliqueNodes
from jaxens.trees.predict import sends_right

# In spreads. A row nearer to a threshold counts as this far from it, so that in the limit it takes its hard route.
_LEAST_MARGIN = 1e-5
# Beyond this logit, a sigmoid is within 1e-17 of 0 or 1.
_SATURATED = 40.0


class FittedSoftTree(Trimmable):
    """A tree, with the unit of temperature at each of its splits.

    Attributes:
        spreads: The spread of each column that a node tests, in the shape of the nodes' `feature` or `columns`. It is 0
            for a test that stays hard.
        scaler: For an oblique tree, what makes its features.
        leaves_are_steps: Whether the leaves are a booster's steps in the scores, and not predictions.
    """

    tree: FittedTree
    spreads: Array
    scaler: Scaler | None = None
    leaves_are_steps: bool = static(default=False)

    def trimmed(self) -> Self:
        tree = self.tree.trimmed()
        return self.replace(tree=tree, spreads=self.spreads[tuple(map(slice, tree.nodes.left.shape))].copy())

    def _check_loaded(self) -> None:
        nodes = self.tree.nodes
        if self.spreads.shape != (nodes.feature if self.scaler is None else nodes.columns).shape:
            raise ValueError("a softened tree's tables of nodes and spreads differ in size")

    @property
    def node_spreads(self) -> Array:
        """For each node, the spread along its direction, for a row with no missing value."""
        if self.scaler is None:
            return self.spreads
        return _root(jnp.sum((self.tree.nodes.slopes * self.spreads) ** 2, -1))

    def predict(self, X: Array, temperature: Array) -> Array:
        """The leaves' values, weighted by each row's probabilities of reaching them."""
        nodes, leaf_values = self.tree.nodes, self.tree.leaf_values
        if len(leaf_values) == 1:
            return jnp.repeat(leaf_values, len(X), 0)
        paths = None if nodes.heap_depth is not None else _Paths.of(nodes.left)
        splits = jnp.arange(len(nodes.left) // 2) if paths is None else paths.splits
        tests, spreads = jax.tree.map(lambda field: take(field, splits), (nodes, lax.stop_gradient(self.spreads)))
        values = leaf_values.reshape(len(leaf_values), -1)

        # The backward pass computes the probabilities again, since keeping them would take rows times nodes.
        @jax.checkpoint
        def predict_block(X: Array) -> Array:
            if self.scaler is None:
                right = _axis_aligned_splits(tests, spreads, X, temperature)
            else:
                right = _oblique_splits(tests, spreads, self.scaler, X, temperature)
            if paths is None:
                return sum_of_complete_trees(right[:, None], values[:, None])
            return matmul(values.T, paths.leaf_probabilities(right)).T

        predictions: Array = map_row_blocks(predict_block, X, 8 * self.spreads.size)
        return predictions.reshape(len(X), *leaf_values.shape[1:])


def map_soft_trees(change: Callable[..., PyTree], params: PyTree) -> PyTree:
    """Change each stack of soft trees, however deep."""
    return jax.tree.map(lambda node: change(node) if _is_soft(node) else node, params, is_leaf=_is_soft)


def soft_trees_in(params: PyTree) -> list[FittedSoftTree]:
    """The stacks of soft trees, in the order in which `map_soft_trees` visits them."""
    return list(filter(_is_soft, jax.tree.leaves(params, is_leaf=_is_soft)))


def _is_soft(node: PyTree) -> bool:
    return isinstance(node, FittedSoftTree)


def sum_of_complete_trees(right: Array, values: Array) -> Array:
    """(rows, outputs): the sum of soft trees whose nodes are numbered by level.

    Args:
        right: (splits, trees, rows), the probabilities of going right.
        values: (splits + 1, trees, outputs), the leaves.
    """
    levels = jnp.split(right, [2**depth - 1 for depth in range(1, len(right).bit_length())])
    if values.shape[2] == 1:
        # From the leaves up, which on a CPU is 3 times faster, but would cost as much again for each further output.
        for level in reversed(levels):
            on_left, on_right = jnp.unstack(values.reshape(len(level), 2, *values.shape[1:]), axis=1)
            values = on_left * (1 - level) + on_right * level
        return values[0].sum(0)[:, None]
    reached = jnp.ones_like(right[:1])
    for level in levels:
        reached = jnp.stack([reached * (1 - level), reached * level], 1).reshape(2 * len(level), *right.shape[1:])
    return matmul(lax.collapse(values, 0, 2).T, lax.collapse(reached, 0, 2)).T


class _Paths(NamedTuple):
    """How the splits and leaves of any tree hang together.

    With `n` splits, the left branch of split `i` is number `i`, and its right branch is `n + i`.

    Attributes:
        splits: (n,), each split's node. An unused entry repeats the root, and nothing hangs from it.
        into_split: (n,), the branch that leads to each split, or -1 for the root.
        into_leaf: (n + 1,), the same for each leaf, or -1 if it is unused or the root.
        is_root: (n + 1,), whether a leaf is the whole tree.
    """

    splits: Array
    into_split: Array
    into_leaf: Array
    is_root: Array

    @classmethod
    def of(cls, left: Array) -> "_Paths":
        n_splits = len(left) // 2
        is_split = left > 0
        number = jnp.cumsum(is_split, dtype=jnp.int32) - 1
        splits = put(jnp.zeros(n_splits, jnp.int32), number, jnp.arange(len(left), dtype=jnp.int32), is_split)
        into_node = put(jnp.full(len(left), -1, jnp.int32), left, number, is_split)
        into_node = put(into_node, left + 1, n_splits + number, is_split)
        into_leaf = put(jnp.full(n_splits + 1, -1, jnp.int32), -left, into_node, ~is_split & (into_node >= 0))
        return cls(splits, take(into_node, splits), into_leaf, jnp.arange(n_splits + 1) == -left[0])

    def leaf_probabilities(self, right: Array) -> Array:
        """(leaves, rows), from each split's probability of going right, (splits, rows)."""
        n_splits = len(right)

        def split_of(branch: Array) -> Array:
            return jnp.maximum(branch, 0) % n_splits

        def probability_of(branch: Array) -> Array:
            of_split = take(right, split_of(branch))
            return jnp.where((branch >= n_splits)[:, None], of_split, 1 - of_split)

        # Pointer jumping: each step doubles the length of the path whose product a split holds, until it is the root's.
        def jump(reached: Array, ancestor: Array) -> tuple[Array, Array]:
            return reached * take(reached, ancestor), take(ancestor, ancestor)

        def jump_unless_done(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            return lax.cond(state[1].any(), jump, lambda *state: state, *state), None

        first = jnp.where((self.into_split >= 0)[:, None], probability_of(self.into_split), 1)
        most_jumps = (n_splits - 1).bit_length()
        (reached, _), _ = lax.scan(jump_unless_done, (first, split_of(self.into_split)), length=most_jumps)
        probabilities = take(reached, split_of(self.into_leaf)) * probability_of(self.into_leaf)
        return jnp.where((self.into_leaf >= 0)[:, None], probabilities, self.is_root[:, None].astype(right.dtype))


def _axis_aligned_splits(nodes: Nodes, spreads: Array, X: Array, temperature: Array) -> Array:
    """(splits, rows): the probability of going right."""
    check_width(X, nodes.n_features)
    values = take(X.T, nodes.feature)
    goes_right = sends_right(nodes, jnp.arange(len(values))[:, None], values)
    return _sigmoid(values - nodes.threshold[:, None], spreads[:, None], goes_right, temperature)


def _oblique_splits(nodes: ObliqueNodes, spreads: Array, scaler: Scaler, X: Array, temperature: Array) -> Array:
    """The same. Only the numbers that a row has count towards the spread, so a test of none of them is hard."""
    features = scaler.features(X)
    check_width(features, nodes.n_features)
    projections = jnp.sum(nodes.slopes[..., None] * take(features.T, nodes.columns), 1)
    # The features after the columns of `X` are indicators, whose spreads are 0.
    is_number = take(jnp.isfinite(X).T, jnp.minimum(nodes.columns, X.shape[1] - 1))
    variances = jnp.sum(jnp.where(is_number, (nodes.slopes * spreads)[..., None] ** 2, 0), 1)
    thresholds = nodes.threshold[:, None]
    return _sigmoid(projections - thresholds, _root(variances), projections > thresholds, temperature)


def _sigmoid(differences: Array, spreads: Array, goes_right: Array, temperature: Array) -> Array:
    """`sigmoid(differences / spreads / temperature)`, or the hard route where that is saturated or not a number."""
    # NaN and infinities fail the comparison, and are masked before any product, which keeps the gradients finite.
    is_soft = jnp.maximum(jnp.abs(differences), _LEAST_MARGIN * spreads) < _SATURATED * temperature * spreads
    margins = jnp.where(is_soft, differences, 0) * divide(jnp.ones_like(spreads), spreads)
    floored = jnp.where(goes_right, jnp.maximum(margins, _LEAST_MARGIN), jnp.minimum(margins, -_LEAST_MARGIN))
    margins += lax.stop_gradient(floored - margins)
    # Below this temperature nothing is soft.
    logits = margins * (1 / jnp.maximum(temperature, _LEAST_MARGIN / _SATURATED / 2))
    return jnp.where(is_soft, jax.nn.sigmoid(logits), goes_right.astype(logits.dtype))


def _root(squares: Array) -> Array:
    """A square root whose gradient at 0 is finite."""
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)
