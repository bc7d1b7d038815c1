"""LambdaRank: a logistic loss on the pairs of each query, weighted by what swapping them would do to its NDCG."""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import settings
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import add_rows, divide, take
from jaxens.core.numerics.derivatives import gradient_and_curvature
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, is_addressable, static
from jaxens.losses._classification import softplus
from jaxens.losses._coupled import CoupledLoss
from jaxens.losses._pairs import Ranking, RankingTargets, discount, pairs_of
from jaxens.losses._regression import SquaredError

_MAX_RELEVANCE = 30
_MAX_TRUNCATION = 10**6


def _pair_loss(difference: Array, signed_weight: Array) -> Array:
    return jnp.abs(signed_weight) * softplus(jnp.where(signed_weight > 0, -difference, difference))


class RelativeRelevance(SquaredError):
    """The squared error that stands in for `Lambdarank` in a tree on its own."""

    min_leaf_weight = 10.0


class Lambdarank(CoupledLoss):
    traits = CoupledLoss.traits.replace(smooth=True)
    min_leaf_weight = 10.0
    domain = f"a relevance from 0 to {_MAX_RELEVANCE}"

    truncation: int = static(default=30)

    def mean(self, scores: Array, y: RankingTargets, weights: Array) -> Array:
        if not isinstance(y, RankingTargets):
            raise TypeError(f"use je.evaluate(model, X, y, groups=queries): {self} needs each row's query")
        pairs = pairs_of(scores, y, weights, self.truncation)
        return divide(_pair_loss(pairs.differences, pairs.signed_weights).sum(), pairs.total_weight)

    def _row_derivatives(self, scores: Array, y: RankingTargets, weights: Array) -> tuple[Array, Array]:
        pairs = pairs_of(scores, y, weights, self.truncation)
        derivatives = jnp.vectorize(partial(gradient_and_curvature, _pair_loss, smooth=True))
        slopes, curvatures = derivatives(pairs.differences, pairs.signed_weights)
        return divide(pairs.sums_by_row(slopes, -1), weights), divide(pairs.sums_by_row(curvatures, 1), weights)

    def admits(self, y: Array) -> Array:
        return (y >= 0) & (y <= _MAX_RELEVANCE)

    def targets(self, relevance: Array, query: Array, weights: Array) -> RankingTargets:
        """From checked relevances, query codes and weights."""
        targets = RankingTargets(relevance, query, self._normalized_gains(relevance, query, weights))
        if not is_addressable(query):
            return targets
        has_weight = np.asarray(weights) > 0 if is_addressable(weights) else np.ones(len(query), bool)
        return targets.with_slots(np.asarray(query), has_weight)

    @bounded_jit
    def _normalized_gains(self, relevance: Array, query: Array, weights: Array) -> Array:
        gains = jnp.exp2(relevance) - 1
        ideal = Ranking.of(relevance, query, weights)
        terms = jnp.where(ideal.rank < self.truncation, take(gains, ideal.order) * discount(ideal.rank), 0)
        ideal_dcg = ideal.by_row(take(ideal.query_sums(terms[:, None])[:, 0], ideal.first))
        return divide(gains, ideal_dcg)

    def _metric_targets(self, y: RankingTargets) -> Array:
        return y.relevance

    def _queries(self, y: RankingTargets) -> Array:
        return y.query

    def _row_wise_surrogate(self, y: RankingTargets, weights: Array, offset: Array | None) -> tuple[Loss, PyTree, None]:
        """Regression on the relevance, less any offset, and less the mean of its query, which no ranking shows."""
        residuals = y.relevance if offset is None else y.relevance - offset
        sums = add_rows(jnp.zeros((len(weights), 2)), y.query, jnp.stack([weights * residuals, weights], 1))
        return RelativeRelevance(), residuals - take(divide(*sums.T), y.query), None


def check_has_pairs(y: RankingTargets, weights: Array) -> None:
    """Raise if training rows that are not traced have nothing to rank."""
    if not is_addressable((y, weights)):
        return
    relevance, query = (np.asarray(column)[np.asarray(weights) > 0] for column in (y.relevance, y.query))
    one_of_query = np.zeros(len(weights), relevance.dtype)
    one_of_query[query] = relevance
    if (one_of_query[query] == relevance).all():
        raise ValueError("no query has rows of different relevance: groups needs one label for all of a query's rows")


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
        >>> ranker = je.gradient_boosting(min_leaf_weight=1)
        >>> model = je.fit(jax.random.key(0), ranker, X, y, loss=je.losses.lambdarank(), groups=queries)
        >>> np.argsort(-model(X[:3])).tolist()
        [1, 2, 0]

    References:
        Burges (2010). From RankNet to LambdaRank to LambdaMART: an overview. Microsoft Research, MSR-TR-2010-82.
    """
    return Lambdarank(settings.count("truncation", truncation, most=_MAX_TRUNCATION))
