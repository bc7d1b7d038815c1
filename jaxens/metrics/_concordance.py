"""The concordance index, by counting pairs in O(n log n)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import take, take_rows
from jaxens.core.numerics.sums import total
from jaxens.core.pytree import PyTree
from jaxens.metrics._metric import Metric, Rule, is_finite, shape_error
from jaxens.metrics._order import Ties, sort_key, sorted_order, sums_before


class Concordance(Metric):
    """The share of the pairs of rows with different targets that the predictions put in order. A tie counts a half.

    If `y` is `(time, event)`, as for `cox`, it is Harrell's C: the predictions are hazards, so the higher should go
    with the earlier event. A pair counts if one row has its event before the other's time, or at the time when the
    other is censored. It is NaN if no pair counts.

    Example:
        >>> float(je.metrics.concordance([1.0, 2.0, 3.0], [10, 20, 30]))
        1.0
        >>> time, event = np.array([1.0, 2.0, 3.0]), np.array([1, 0, 1])
        >>> float(je.metrics.concordance([2.0, 1.0, 3.0], (time, event)))
        0.5
    """

    higher_is_better = True
    _sorts = True
    _ignores_common_origin = True
    _needs = "two different targets, or an event that another row outlasts"

    def _rules(self, predictions: Any, y: PyTree) -> list[Rule]:
        row_shapes = [leaf.shape[1:] for leaf in jax.tree.leaves(y)]
        has_valid_shape = row_shapes == [(), ()] if isinstance(y, tuple) else hasattr(y, "shape")
        if predictions.ndim != 1 or not has_valid_shape or row_shapes[0] not in ((), (2,)):
            raise shape_error(self, predictions, y, "predictions (n,), and y (n,) or (time, event)")
        time, event = _time_and_event(y)
        if event is None:
            return [is_finite("y", y)]
        return [is_finite("the time", time), Rule("the event", "0 or 1", (event == 0) | (event == 1), event)]

    def _refusal(self, loss: Loss) -> str | None:
        return "it needs one prediction a row" if loss.n_scores > 1 else None

    def _compute(self, predictions: Array, y: PyTree, weights: Array, groups: Array | None) -> Array:
        time, event = _time_and_event(y)
        if event is None:
            event = jnp.ones(len(time))
        else:
            predictions = -predictions
        # At equal times the events come first, so a pair counts if an event is before any row with other keys.
        keys = sort_key(time), (event == 0).astype(jnp.int32)
        event_weights = weights * (event != 0)

        def pairs_in_order(key: Array) -> Array:
            # Rows with equal targets are put in descending order, so that they make no rising pair.
            order = sorted_order(*keys, ~key)
            return _rising_pairs(*take_rows((key, event_weights, weights), order))

        key = sort_key(predictions)
        concordant, discordant = lax.map(pairs_in_order, jnp.stack([key, ~key]))
        *sorted_keys, earlier, later = take_rows((*keys, event_weights, weights), sorted_order(*keys))
        pairs = total(earlier * Ties.of(*sorted_keys).above(later))
        return jnp.where(pairs > 0, jnp.clip(0.5 + (concordant - discordant) / (2 * pairs), 0, 1), jnp.nan)


def _time_and_event(y: PyTree) -> tuple[Any, Any]:
    """Plain numbers have no event."""
    if isinstance(y, tuple):
        return y[0], y[1]
    return (y, None) if y.ndim == 1 else (y[:, 0], y[:, 1])


def _rising_pairs(key: Array, earlier: Array, later: Array) -> Array:
    """The sum of `earlier[i] * later[j]` over the `i < j` with `key[i] < key[j]`.

    A radix sort of the ranks, from the highest bit, counts each pair at the first bit in which its ranks differ.
    """
    position = jnp.arange(len(key), dtype=jnp.int32)
    rank = jnp.zeros_like(position).at[sorted_order(key, -position)].set(position, unique_indices=True)

    def split_blocks(rows: PyTree, bit: Array) -> tuple[PyTree, Array]:
        """The rows are in blocks whose ranks share the bits above `bit`, each in its original order."""
        rank, earlier, later = rows
        is_high = (rank >> bit) & 1
        start = position >> (bit + 1) << (bit + 1)

        def before_in_block(values: Array) -> Array:
            sums = sums_before(values)
            return sums - take(sums, start)

        pairs = total(is_high * later * before_in_block((1 - is_high) * earlier))
        n_high = before_in_block(is_high)
        destination = jnp.where(is_high, start + (1 << bit) + n_high, position - n_high)
        source = jnp.zeros_like(position).at[destination].set(position, unique_indices=True)
        return take_rows(rows, source), pairs

    bits = jnp.arange((len(key) - 1).bit_length(), dtype=jnp.int32)
    return lax.scan(split_blocks, (rank, earlier, later), bits, reverse=True)[1].sum()


concordance = Concordance()
