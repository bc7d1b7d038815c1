"""Normalised discounted cumulative gain."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxens.core import settings
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import divide, take, take_rows
from jaxens.core.numerics.sums import segment_totals, weighted_mean
from jaxens.core.pytree import PyTree, static
from jaxens.metrics._metric import Metric, Rule, shape_error
from jaxens.metrics._order import Ties, sort_key, sorted_order

_MAX_RELEVANCE = 31


class Ndcg(Metric):
    k: int | None = static(default=None)

    higher_is_better = True
    _sorts = True

    @property
    def name(self) -> str:
        return "ndcg" if self.k is None else f"ndcg@{self.k}"

    def __repr__(self) -> str:
        return f"ndcg({self.k or ''})"

    @property
    def _uses_groups(self) -> bool:
        return True

    def _rules(self, predictions: Any, y: PyTree) -> list[Rule]:
        if predictions.ndim != 1 or getattr(y, "shape", None) != predictions.shape:
            raise shape_error(self, predictions, y, "predictions (n,) and y (n,)")
        return [Rule("y", f"a relevance from 0 to {_MAX_RELEVANCE}", (y >= 0) & (y <= _MAX_RELEVANCE), y)]

    def _refusal(self, loss: Loss) -> str | None:
        return "it needs one prediction a row" if loss.n_scores > 1 else None

    def _compute(self, predictions: Array, y: Array, weights: Array, groups: Array | None) -> Array:
        if groups is None:
            raise ValueError(
                f"{self.name} needs each row's query: pass groups=, or in a validation set a fifth entry. For a single "
                "list, give every row the same group"
            )
        n_rows = len(y)
        has_weight = weights > 0
        # Rows of weight 0 go after every query, and take no places.
        groups = jnp.where(has_weight, groups, jnp.iinfo(jnp.int32).max)
        relevance = y.astype(float)
        gains = jnp.where(has_weight, jnp.exp2(relevance) - 1, 0)

        order, ideal_order = sorted_order(groups, ~sort_key(predictions)), sorted_order(groups, ~sort_key(relevance))
        groups, key, sorted_gains, weights = take_rows((groups, sort_key(predictions), gains, weights), order)
        query_start, ties = Ties.of(groups).first, Ties.of(groups, key)
        place = jnp.arange(n_rows, dtype=jnp.int32) - query_start
        discounts = jnp.where(place < min(self.k or n_rows, n_rows), 1 / jnp.log2(place + 2.0), 0)
        # Tied rows share their places, which gives the mean over all their orders.
        shared = take(segment_totals(discounts[:, None], ties.first, n_rows)[:, 0], ties.first)
        shared /= ties.last - ties.first + 1

        terms = [sorted_gains * shared, take(gains, ideal_order) * discounts, weights, (weights > 0).astype(float)]
        dcg, ideal_dcg, query_weights, sizes = segment_totals(jnp.stack(terms, 1), query_start, n_rows).T
        return weighted_mean(jnp.where(ideal_dcg > 0, divide(dcg, ideal_dcg), 1), divide(query_weights, sizes))


def ndcg(k: int | None = None) -> Metric:
    """Normalised discounted cumulative gain: how well the predictions rank the rows of each query.

        dcg = sum((2 ** y - 1) / log2(1 + place) for the first k places, by descending prediction)

    Each query's `dcg` is divided by that of its best order, and the metric is the mean over the queries. Tied rows
    share their places. As in LightGBM, a query with no relevant row scores 1, and a query's weight is the mean of its
    rows' weights. Rows of weight 0 are left out.

    Args:
        k: How many places count. None counts them all.

    Returns:
        A metric, called as `metric(predictions, y, weights=None, groups=queries)`. `y` holds relevances from 0 to 31,
        and `groups` each row's query. The rows of a query need not be adjacent.

    Example:
        >>> float(je.metrics.ndcg(1)([0.9, 0.1, 0.9, 0.1], [1, 0, 0, 1], groups=["a", "a", "b", "b"]))
        0.5

    References:
        Järvelin and Kekäläinen (2002). Cumulated gain-based evaluation of IR techniques. *ACM Transactions on
            Information Systems* 20(4).
    """
    return Ndcg(settings.optional(settings.count, "k", k))
