"""Best-first growth, a batch of nodes at a time.

Splitting only the best leaf would take a pass over rows for every leaf. So each pass also splits the nodes that are
likely to be wanted later, in a larger tree of *candidates*. The best-first order is replayed on the gains found so far,
and the splits that it never reaches are pruned. The result is that of splitting one leaf at a time.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core import loops
from jaxens.core.numerics.arrays import count_below, per_row, put, running_total, take, take_rows
from jaxens.core.platforms import target_platform
from jaxens.trees.grow.batch import OpenNodes, SearchResult
from jaxens.trees.grow.growth import LEFT_FIELD, Growth, nodes_per_batch
from jaxens.trees.problem import Problem
from jaxens.trees.split import Splits

# The statistics of so many pairs of children fill the width of a TPU's matrix unit. More would each add to the cost.
_TPU_SPLITS_PER_PASS = 4
# Each pass reads the whole table of candidates, so a very large tree takes larger batches.
_MOST_FULL_PASSES = 4096


class _Candidates(NamedTuple):
    """Arrays over the nodes of the larger tree.

    Attributes:
        nodes: Packed `OpenNodes`.
        splits: Each node's best split. The gain is -inf if it has none, or has not been searched.
        ceilings: The lowest gain of the ancestors whose turn had not come when the node was made.
    """

    nodes: Array
    splits: Splits
    ceilings: Array

    @classmethod
    def empty(cls, problem: Problem, size: int) -> "_Candidates":
        integers, floats = jnp.zeros(size, jnp.int32), jnp.zeros(size)
        level_sets = jnp.zeros((size, problem.level_words), jnp.int32) if problem.level_words else None
        return cls(
            nodes=jnp.zeros((size, len(OpenNodes._fields)), jnp.int32),
            splits=Splits(integers, integers, integers > 0, floats - jnp.inf, floats, floats, level_sets),
            ceilings=floats + jnp.inf,
        )

    def with_results(self, nodes: OpenNodes, result: SearchResult) -> "_Candidates":
        def store(old: Array, new: Array) -> Array:
            return put(old, nodes.node, new, result.should_split)

        splits = jax.tree.map(store, self.splits, result.splits)
        return self._replace(nodes=store(self.nodes, nodes.packed()), splits=splits)


class _Chosen(NamedTuple):
    """The best-first tree so far, as numbers of candidates: its `leaves`, and its `splits` in the order of making."""

    leaves: Array
    splits: Array
    n_leaves: Array

    @property
    def is_leaf(self) -> Array:
        """Which entries of `leaves` are in use. Those of `splits` are `is_leaf[1:]`."""
        return jnp.arange(len(self.leaves)) < self.n_leaves


class _LeafGains(NamedTuple):
    """The leaves' gains folded into a square, beside each row's maximum, so finding the best reads two short arrays."""

    square: Array
    row_maxima: Array

    @classmethod
    def of(cls, gains: Array) -> "_LeafGains":
        width = math.isqrt(len(gains) - 1) + 1
        square = jnp.pad(gains, (0, width**2 - len(gains)), constant_values=-jnp.inf).reshape(width, width)
        return cls(square, square.max(1))

    def updated(self, leaf: Array, gains: Array) -> "_LeafGains":
        row, column = jnp.divmod(leaf, len(self.square))
        square = self.square.at[row, column].set(gains)
        return _LeafGains(square, self.row_maxima.at[row].set(square[row].max(1)))

    def best_leaf(self) -> Array:
        row = self.row_maxima.argmax()
        return (row * len(self.square) + self.square[row].argmax()).astype(jnp.int32)


class _State(NamedTuple):
    """`newest` are the nodes to search next."""

    growth: Growth
    candidates: _Candidates
    chosen: _Chosen
    newest: OpenNodes
    is_done: Array


def grow_best_first(problem: Problem) -> Growth:
    """Split the leaf that gains most, until there are `max_leaves`."""
    max_leaves, batch_size = problem.leaf_capacity, _splits_per_pass(problem)
    n_spare = max_leaves if batch_size > 1 else 0
    growth, root = Growth.start(problem, max_leaves + n_spare)

    def one_pass(state: _State) -> _State:
        growth, result = state.growth.search(state.growth.batch(problem, state.newest))
        candidates = state.candidates.with_results(state.newest, result)
        gains, left = candidates.splits.gain, growth.records[:, LEFT_FIELD]
        # A node that must draw more features may yet turn out to be the best.
        must_wait = result.draw_again.any()
        chosen, best = _replay(state.chosen, gains, left, must_wait)
        is_done = ~must_wait & ((chosen.n_leaves == max_leaves) | (gains[best] == -jnp.inf))

        # A node's turn cannot come before its ancestors'.
        priorities = jnp.minimum(gains, candidates.ceilings.at[chosen.leaves].set(jnp.inf))
        node, is_wanted = _likeliest(priorities, left, chosen, best, batch_size)
        n_unchosen_splits = growth.n_nodes // 2 - (chosen.n_leaves - 1)
        # The first is `best`, which the next replay chooses, so it needs no spare room.
        has_room = jnp.arange(batch_size) <= n_spare - n_unchosen_splits
        should_split = is_wanted & has_room & ~must_wait & ~is_done
        parents = OpenNodes.unpack(candidates.nodes[node]).only(should_split)
        growth, children = growth.split(growth.batch(problem, parents), take_rows(candidates.splits, node))

        ceilings = put(candidates.ceilings, children.node, priorities[node].repeat(2), should_split.repeat(2))
        redrawn = result.redrawn.only(result.draw_again)
        newest = OpenNodes.unpack(jnp.where(must_wait, redrawn.packed(), children.packed()))
        return _State(growth, candidates._replace(ceilings=ceilings), chosen, newest, is_done)

    start = _State(
        growth,
        _Candidates.empty(problem, len(growth.records)),
        _Chosen(jnp.zeros(max_leaves, jnp.int32), jnp.zeros(max_leaves - 1, jnp.int32), jnp.int32(1)),
        newest=OpenNodes.unpack(jnp.pad(root.packed(), [(0, 2 * batch_size - 1), (0, 0)])),
        is_done=jnp.array(False),
    )
    final = lax.while_loop(lambda state: ~state.is_done, one_pass, start)
    return _pruned(final.growth, final.chosen)


def _splits_per_pass(problem: Problem) -> int:
    most = nodes_per_batch(problem, pairwise=False) // 2
    if target_platform() == "tpu":
        most = min(most, _TPU_SPLITS_PER_PASS)
    return max(most, problem.leaf_capacity // _MOST_FULL_PASSES)


def _replay(chosen: _Chosen, gains: Array, left: Array, must_wait: Array) -> tuple[_Chosen, Array]:
    """Split the best leaf for as long as its children are known. Also gives the candidate that is then best."""

    def may_choose(state: tuple[_Chosen, _LeafGains]) -> Array:
        chosen, leaf_gains = state
        has_children = left[chosen.leaves[leaf_gains.best_leaf()]] > 0
        return has_children & (chosen.n_leaves < len(chosen.leaves)) & ~must_wait

    def choose(state: tuple[_Chosen, _LeafGains]) -> tuple[_Chosen, _LeafGains]:
        (leaves, splits, n_leaves), leaf_gains = state
        leaf = leaf_gains.best_leaf()
        children = left[leaves[leaf]] + jnp.arange(2, dtype=jnp.int32)
        # The left child keeps its parent's number.
        numbers = jnp.stack([leaf, n_leaves])
        chosen = _Chosen(leaves.at[numbers].set(children), splits.at[n_leaves - 1].set(leaves[leaf]), n_leaves + 1)
        return chosen, leaf_gains.updated(numbers, gains[children])

    leaf_gains = _LeafGains.of(jnp.where(chosen.is_leaf, gains[chosen.leaves], -jnp.inf))
    chosen, leaf_gains = loops.while_loop(may_choose, choose, (chosen, leaf_gains), steps_per_test=16)
    return chosen, chosen.leaves[leaf_gains.best_leaf()]


def _likeliest(priorities: Array, left: Array, chosen: _Chosen, best: Array, count: int) -> tuple[Array, Array]:
    """`count` candidates that have not been split, starting with `best`, and whether each one's turn may still come."""
    keys = jnp.where(left > 0, -jnp.inf, jnp.minimum(priorities, jnp.finfo(priorities.dtype).max))
    descending, node = lax.top_k(keys.at[best].set(jnp.inf), count)
    # Count the unchosen candidates that are ahead of each, without comparing all pairs.
    rivals = put(priorities, chosen.splits, jnp.full_like(priorities[:1], -jnp.inf), chosen.is_leaf[1:])
    first_overtaken = count - count_below(descending[::-1], rivals)
    n_ahead = running_total(jnp.zeros(count, jnp.int32).at[first_overtaken].add(1, mode="drop"))
    return node, (descending > -jnp.inf) & (n_ahead < len(chosen.leaves) - chosen.n_leaves)


def _pruned(growth: Growth, chosen: _Chosen) -> Growth:
    """Only the chosen nodes, numbered in the order of their making."""
    left, is_split = growth.records[:, LEFT_FIELD], chosen.is_leaf[1:]
    leaf = jnp.arange(len(chosen.leaves), dtype=jnp.int32)
    new_left = put(jnp.zeros_like(left), chosen.leaves, -leaf, chosen.is_leaf)
    new_left = put(new_left, chosen.splits, 2 * leaf[1:] - 1, is_split)

    children = left[chosen.splits, None] + jnp.arange(2, dtype=jnp.int32)[None]
    source = jnp.pad(children.ravel(), (1, 0))
    kept_left = jnp.where(jnp.append(True, is_split.repeat(2)), new_left[source], 0)

    def of_splits(table: Array) -> Array:
        return jnp.where(per_row(kept_left > 0, table), table[source], 0)

    projected = growth.projected
    if projected is not None:
        projected = projected._replace(planes=jax.tree.map(of_splits, projected.planes))
    return growth._replace(
        leaf_of_row=take(_chosen_leaves(left, new_left, growth.n_nodes), growth.leaf_of_row),
        records=of_splits(growth.records).at[:, LEFT_FIELD].set(kept_left),
        n_nodes=2 * chosen.n_leaves - 1,
        projected=projected,
    )


def _chosen_leaves(left: Array, new_left: Array, n_nodes: Array) -> Array:
    """For each leaf of the larger tree, the chosen leaf that it lies in."""
    node = jnp.arange(len(left), dtype=jnp.int32)
    is_pruned_split = (left > 0) & (new_left <= 0)
    ancestor = put(put(node, left, node, is_pruned_split), left + 1, node, is_pruned_split)
    # Each step doubles how far a node points up.
    ancestor = lax.fori_loop(0, len(left).bit_length(), lambda _, ancestor: ancestor[ancestor], ancestor)
    return put(jnp.zeros(len(left) // 2 + 1, jnp.int32), -left, -new_left[ancestor], (left <= 0) & (node < n_nodes))
