"""The pairs of rows within queries, each with the NDCG that is at stake in its order.

`SortedPairs` takes any queries. `TablePairs` gives the same sums with no sort, and is used where all queries are short.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.numerics.arrays import (
    add_rows,
    divide,
    matmul,
    next_power_of_two,
    put,
    round_up,
    take,
    take_cells,
    to_ordinal,
)
from jaxens.core.numerics.sums import total
from jaxens.core.pytree import Struct, static

_MAX_SLOTS = 65
# A table may have this many times the entries of the sorted layout, since each costs less and it needs no sort.
_MAX_TABLE_OVERHEAD = 2


class RankingTargets(Struct):
    """`Data.y` under `Lambdarank`. The queries are here so that they follow the targets wherever rows are selected.

    Attributes:
        relevance: The user's `y`.
        query: Int32 codes.
        gain: `2 ** relevance - 1`, over the ideal DCG of the query, which would otherwise cost a sort in each round.
        slot: The number of earlier rows in the query, if the queries are known to be short.
        table_shape: Then, bounds on `slot` and `query`.
    """

    relevance: Array
    query: Array
    gain: Array
    slot: Array | None = None
    table_shape: tuple[int, int] | None = static(default=None)

    def with_slots(self, query: np.ndarray, has_weight: np.ndarray) -> "RankingTargets":
        """From the host's copy of `query`. The bounds are coarse, so that similar data shares a compiled program."""
        rows = np.flatnonzero(has_weight)
        sizes = np.bincount(query[rows])
        if sizes.max() > _MAX_SLOTS:
            return self
        slot = np.zeros_like(query)
        slot[rows[np.argsort(query[rows], kind="stable")]] = np.arange(len(rows)) - (sizes.cumsum() - sizes).repeat(
            sizes
        )
        n_queries = round_up(len(sizes), max(next_power_of_two(len(sizes)) // 8, 8))
        return self.replace(slot=slot, table_shape=(round_up(max(int(sizes.max()) - 1, 1), 4) + 1, n_queries))


def discount(rank: Array) -> Array:
    return 1 / jnp.log2(rank.astype(float) + 2)


def _sort_keys(scores: Array) -> Array:
    """Integers that fall as the scores rise, and are compared faster than floats. -0.0 ties with 0.0."""
    return to_ordinal(jnp.where(scores == 0, 0, -lax.stop_gradient(scores)))


class Ranking(NamedTuple):
    """The rows sorted by query, and within it by falling score. Ties keep their order, and rows of weight 0 come last.

    Attributes:
        order: The row at each position.
        first: For each position, that of its query's top row.
        rank: For each position, the number of rows above it in its query.
    """

    order: Array
    first: Array
    rank: Array

    @classmethod
    def of(cls, scores: Array, query: Array, weights: Array) -> "Ranking":
        position = jnp.arange(len(scores), dtype=jnp.int32)
        query = jnp.where(weights > 0, query, jnp.iinfo(jnp.int32).max)
        query, _, order = lax.sort((query, _sort_keys(scores), position), num_keys=2)
        first = lax.cummax(jnp.where(query != jnp.roll(query, 1), position, 0))
        return cls(order, first, position - first)

    def query_sums(self, columns: Array) -> Array:
        """Sums of (positions, columns) over each query, at the position of its top row, and 0 at the others."""
        return add_rows(jnp.zeros_like(columns), self.first, columns)

    def by_row(self, by_position: Array) -> Array:
        return jnp.zeros_like(by_position).at[self.order].set(by_position, unique_indices=True)


class Pairs(Struct):
    """The pairs that have a row among the top `truncation` of their query, in an array with room to spare.

    Attributes:
        differences: The first row's score less the second's.
        signed_weights: The pair's weight times the change in NDCG from swapping it. It is negative if the second row is
            the more relevant, and 0 where there is no pair.
        total_weight: That of all the queries.
    """

    differences: Array
    signed_weights: Array
    total_weight: Array

    def sums_by_row(self, terms: Array, sign_if_second: int) -> Array:
        """For each row of positive weight, the sum of the terms of all the pairs that it is in."""
        raise NotImplementedError


def pairs_of(scores: Array, y: RankingTargets, weights: Array, truncation: int) -> Pairs:
    scores = jnp.where(weights > 0, jnp.asarray(scores, float), 0)
    if y.table_shape is not None:
        n_slots, n_queries = y.table_shape
        # Not if most of the table would be empty, as for a minibatch, or for queries of very uneven length.
        if n_queries * math.comb(n_slots, 2) <= _MAX_TABLE_OVERHEAD * len(scores) * min(truncation, _MAX_SLOTS):
            return TablePairs.of(scores, y, weights, truncation)
    return SortedPairs.of(scores, y, weights, truncation)


class SortedPairs(Pairs):
    """(positions, truncation): the top rows of a query, each paired with every row of the ranking below it."""

    ranking: Ranking

    @classmethod
    def of(cls, scores: Array, y: RankingTargets, weights: Array, truncation: int) -> "SortedPairs":
        ranking = Ranking.of(scores, y.query, weights)
        scores, gains, weights = (take(column, ranking.order) for column in (scores, y.gain, weights))
        query_weights = divide(*ranking.query_sums(jnp.stack([weights, weights > 0], 1)).T)
        shares = divide(weights, take(query_weights, ranking.first))

        upper_rank = jnp.arange(min(truncation, len(scores)), dtype=jnp.int32)[None]
        exists = upper_rank < ranking.rank[:, None]
        upper = jnp.where(exists, ranking.first[:, None] + upper_rank, 0)
        delta_ndcg = (take(gains, upper) - gains[:, None]) * (discount(upper_rank) - discount(ranking.rank)[:, None])
        signed_weights = jnp.where(exists, delta_ndcg * take(weights, upper) * shares[:, None], 0)
        differences = jnp.where(exists, take(scores, upper) - scores[:, None], 0)
        return cls(differences, signed_weights, total(query_weights), ranking)

    def sums_by_row(self, terms: Array, sign_if_second: int) -> Array:
        _, first, rank = self.ranking
        width = terms.shape[1]
        as_upper = take_cells(self.ranking.query_sums(terms), first, jnp.minimum(rank, width - 1))
        return self.ranking.by_row(jnp.where(rank < width, as_upper, 0) + sign_if_second * terms.sum(1))


class TablePairs(Pairs):
    """(distances, slots, queries), from a table of (slots, queries) in which each row has its `cell`.

    The slots form a ring. Their number is odd, so pairing each with those up to half way round gives every pair once.
    """

    cell: Array

    @classmethod
    def of(cls, scores: Array, y: RankingTargets, weights: Array, truncation: int) -> "TablePairs":
        assert y.slot is not None and y.table_shape is not None
        shape = n_slots, n_queries = y.table_shape
        cell, has_weight = y.slot * n_queries + y.query, weights > 0
        empty = jnp.zeros(n_slots * n_queries)
        scores, gains, weights = (
            put(empty, cell, each, has_weight).reshape(shape) for each in (scores, y.gain, weights)
        )
        query_weights = divide(total(weights), total((weights > 0).astype(float)))
        shares = divide(weights, query_weights[None])

        rank = _ranks_in_columns(scores, weights > 0)
        discounts = discount(rank)
        delta_ndcg = (gains[None] - _partners(gains)) * abs(discounts[None] - _partners(discounts))
        if truncation < n_slots:
            delta_ndcg = jnp.where(jnp.minimum(rank[None], _partners(rank)) < truncation, delta_ndcg, 0)
        signed_weights = delta_ndcg * weights[None] * _partners(shares)
        return cls(scores[None] - _partners(scores), signed_weights, total(query_weights), cell)

    def sums_by_row(self, terms: Array, sign_if_second: int) -> Array:
        n_distances, n_slots, n_queries = terms.shape
        distance, first = np.mgrid[1 : n_distances + 1, :n_slots].reshape(2, 1, -1)
        slot = np.arange(n_slots)[:, None]
        incidence = jnp.asarray((slot == first) + sign_if_second * (slot == (first + distance) % n_slots), float)
        return take(matmul(incidence, terms.reshape(-1, n_queries)).ravel(), self.cell)


def _partners(table: Array) -> Array:
    """`table[(slot + distance) % n_slots]`, for distances from 1. Reshaping is twice as fast on a CPU as a gather."""
    n_slots, n_distances = len(table), len(table) // 2
    cycles = jnp.tile(table, (n_distances + 2, 1))[: (n_distances + 1) * (n_slots + 1)]
    return cycles.reshape(n_distances + 1, n_slots + 1, -1)[1:, :n_slots]


def _ranks_in_columns(scores: Array, exists: Array) -> Array:
    """For each cell, how many in its column have a higher score, or an equal one and an earlier slot."""
    keys = _sort_keys(scores)
    keys = jnp.where(exists, keys, jnp.iinfo(keys.dtype).max)
    slots = jnp.arange(len(keys))[:, None]

    # A loop is 10 times faster on a CPU than a sum over a third axis.
    def count(slot: Array, ranks: Array) -> Array:
        return ranks + (keys[slot][None] - (slot < slots).astype(keys.dtype) < keys).astype(jnp.int32)

    ranks: Array = lax.fori_loop(0, len(keys), count, jnp.zeros_like(keys, jnp.int32))
    return ranks
