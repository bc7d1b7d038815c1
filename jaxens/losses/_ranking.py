"""LambdaRank: a logistic loss on the pairs of each query, weighted by what swapping them would do to its NDCG."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import add_rows, divide, take, take_cells
from jaxens.core.numerics.derivatives import gradient_and_curvature
from jaxens.core.numerics.sums import total
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, static
from jaxens.losses._classification import softplus
from jaxens.losses._coupled import CoupledLoss
from jaxens.losses._regression import squared_error

_MAX_RELEVANCE = 30
_MAX_TRUNCATION = 10**6


class RankingTargets(NamedTuple):
    """`Data.y` under `Lambdarank`. The queries are here so that they follow the targets wherever rows are selected.

    Attributes:
        relevance: The user's `y`.
        query: Int32 codes.
        gain: `2 ** relevance - 1`, over the ideal DCG of the query, which would otherwise cost a sort in each round.
    """

    relevance: Array
    query: Array
    gain: Array


class _Ranking(NamedTuple):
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
    def of(cls, scores: Array, query: Array, weights: Array) -> "_Ranking":
        position = jnp.arange(len(scores), dtype=jnp.int32)
        query = jnp.where(weights > 0, query, jnp.iinfo(jnp.int32).max)
        query, _, order = lax.sort((query, -lax.stop_gradient(scores), position), num_keys=2)
        first = lax.cummax(jnp.where(query != jnp.roll(query, 1), position, 0))
        return cls(order, first, position - first)

    def query_sums(self, columns: Array) -> Array:
        """Sums of (positions, columns) over each query, at the position of its top row, and 0 at the others."""
        return add_rows(jnp.zeros_like(columns), self.first, columns)

    def by_row(self, by_position: Array) -> Array:
        return jnp.zeros_like(by_position).at[self.order].set(by_position, unique_indices=True)


class _Pairs(NamedTuple):
    """Each row of a ranking, paired with the top rows of its query that lie above it: (positions, truncation).

    Attributes:
        differences: The upper row's score less the lower row's.
        signed_weights: The pair's weight times the NDCG that swapping it would lose. It is negative if the lower row is
            the more relevant, and 0 where there is no pair.
        total_weight: That of all the queries.
    """

    ranking: _Ranking
    differences: Array
    signed_weights: Array
    total_weight: Array

    @classmethod
    def of(cls, scores: Array, y: RankingTargets, weights: Array, truncation: int) -> "_Pairs":
        scores = jnp.where(weights > 0, jnp.asarray(scores, float), 0)
        ranking = _Ranking.of(scores, y.query, weights)
        scores, gains, weights = (take(column, ranking.order) for column in (scores, y.gain, weights))
        query_weights = divide(*ranking.query_sums(jnp.stack([weights, weights > 0], 1)).T)
        shares = divide(weights, take(query_weights, ranking.first))

        upper_rank = jnp.arange(min(truncation, len(scores)), dtype=jnp.int32)[None]
        exists = upper_rank < ranking.rank[:, None]
        upper = jnp.where(exists, ranking.first[:, None] + upper_rank, 0)
        lost_ndcg = (take(gains, upper) - gains[:, None]) * (_discount(upper_rank) - _discount(ranking.rank)[:, None])
        signed_weights = jnp.where(exists, lost_ndcg * take(weights, upper) * shares[:, None], 0)
        differences = jnp.where(exists, take(scores, upper) - scores[:, None], 0)
        return cls(ranking, differences, signed_weights, total(query_weights))

    def sums_by_row(self, terms: Array, sign_if_lower: int) -> Array:
        """For each row, the sum of the terms of all the pairs that it is in."""
        _, first, rank = self.ranking
        width = terms.shape[1]
        as_upper = take_cells(self.ranking.query_sums(terms), first, jnp.minimum(rank, width - 1))
        return self.ranking.by_row(jnp.where(rank < width, as_upper, 0) + sign_if_lower * terms.sum(1))


def _discount(rank: Array) -> Array:
    return 1 / jnp.log2(rank.astype(float) + 2)


def _pair_loss(difference: Array, signed_weight: Array) -> Array:
    return jnp.abs(signed_weight) * softplus(jnp.where(signed_weight > 0, -difference, difference))


class Lambdarank(CoupledLoss):
    domain = f"a relevance from 0 to {_MAX_RELEVANCE}"

    truncation: int = static(default=30)

    def mean(self, scores: Array, y: RankingTargets, weights: Array) -> Array:
        if not isinstance(y, RankingTargets):
            raise TypeError(f"use je.evaluate(model, X, y, groups=queries): {self} needs each row's query")
        pairs = _Pairs.of(scores, y, weights, self.truncation)
        return divide(_pair_loss(pairs.differences, pairs.signed_weights).sum(), pairs.total_weight)

    def _row_derivatives(self, scores: Array, y: RankingTargets, weights: Array) -> tuple[Array, Array]:
        pairs = _Pairs.of(scores, y, weights, self.truncation)
        derivatives = partial(gradient_and_curvature, _pair_loss, smooth=True)
        slopes, curvatures = jax.vmap(jax.vmap(derivatives))(pairs.differences, pairs.signed_weights)
        return divide(pairs.sums_by_row(slopes, -1), weights), divide(pairs.sums_by_row(curvatures, 1), weights)

    def admits(self, y: Array) -> Array:
        return (y >= 0) & (y <= _MAX_RELEVANCE)

    @bounded_jit
    def targets(self, relevance: Array, query: Array, weights: Array) -> RankingTargets:
        """From checked relevances, query codes and weights."""
        gains = jnp.exp2(relevance) - 1
        ideal = _Ranking.of(relevance, query, weights)
        terms = jnp.where(ideal.rank < self.truncation, take(gains, ideal.order) * _discount(ideal.rank), 0)
        ideal_dcg = ideal.by_row(take(ideal.query_sums(terms[:, None])[:, 0], ideal.first))
        return RankingTargets(relevance, query, divide(gains, ideal_dcg))

    def _metric_targets(self, y: RankingTargets) -> Array:
        return y.relevance

    def _queries(self, y: RankingTargets) -> Array:
        return y.query

    def _row_wise_surrogate(self, y: RankingTargets, weights: Array, offset: Array | None) -> tuple[Loss, PyTree, None]:
        """Regression on the relevance, less any offset, and less the mean of its query, which no ranking shows."""
        residuals = y.relevance if offset is None else y.relevance - offset
        sums = add_rows(jnp.zeros((len(weights), 2)), y.query, jnp.stack([weights * residuals, weights], 1))
        return squared_error(), residuals - take(divide(*sums.T), y.query), None


def lambdarank(*, truncation: int = 30) -> Loss:
    """The LambdaRank loss, for putting each query's rows in order of relevance. Boosting trees under it is LambdaMART.

    A query's loss is a sum over its pairs of rows in which `i` is more relevant than `j`:

        loss = sum(abs(delta_ndcg[i, j]) * log(1 + exp(score[j] - score[i])))

    `delta_ndcg` is the change in the query's NDCG if the two swapped places in the current ranking, with gains of
    `2 ** y - 1`. It is a constant to autodiff. The mean loss is over queries.

    Give each row's query as `groups` in `fit` and `evaluate`, and as the fifth entry of `validation`. A query's rows
    need not be adjacent. A query counts as often as the mean weight of its rows, and a row of weight 0 is not in it.

    Args:
        truncation: Only pairs with a row among this many at the top count, so time and memory grow as
            `n * truncation`. Set it somewhat above the `k` of the NDCG that matters.

    Returns:
        A loss for `y` of shape `(n,)`, which holds relevances from 0 to 30. The predictions `(n,)` are the scores
        themselves, and only their order within a query has a meaning.

    Example:
        >>> X, y = np.array([[0.0], [2.0], [1.0], [0.0], [1.0]]), [0, 2, 1, 3, 4]
        >>> queries = ["a", "a", "a", "b", "b"]
        >>> model = je.fit(jax.random.key(0), je.gradient_boosting(), X, y, loss=je.losses.lambdarank(), groups=queries)
        >>> np.argsort(-model(X[:3])).tolist()
        [1, 2, 0]

    References:
        Burges (2010). From RankNet to LambdaRank to LambdaMART: an overview. Microsoft Research, MSR-TR-2010-82.
    """
    return Lambdarank(settings.count("truncation", truncation, most=_MAX_TRUNCATION))
