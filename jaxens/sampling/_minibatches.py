"""An epoch's minibatches, whose weighted gradients estimate the gradient of the mean loss without bias."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.mesh import fetch_rows, spread_rows
from jaxens.core.numerics import sharded
from jaxens.core.numerics.arrays import divide, round_up
from jaxens.core.numerics.sums import total, weighted_mean_or_zero
from jaxens.core.pytree import PyTree
from jaxens.sampling._draws import draw_in_proportion
from jaxens.sampling._units import Units

# Importance goes stale during an epoch. Drawing this fraction by weight alone bounds every importance weight.
_UNIFORM_FRACTION = 0.2


class Epoch(NamedTuple):
    """Rows (batches, size), and the factor on each one's loss. Only the first `n_batches` batches exist.

    A mesh divides the batches among its devices or, if there are fewer batches than devices, the rows of each.
    """

    rows: Array
    factors: Array
    n_batches: Array

    def minibatch(self, batch: Array, arrays: PyTree) -> tuple[PyTree, Array]:
        """A batch's rows of `arrays`, and their factors."""
        if len(self.rows) < sharded.n_shards():
            return sharded.take(arrays, self.rows[batch]), self.factors[batch]
        if sharded.n_shards() == 1:
            rows, factors = self.rows[batch], self.factors[batch]
        else:
            [rows], [factors] = fetch_rows((self.rows, self.factors), batch[None])
        rows, factors = spread_rows((rows, factors))
        return spread_rows(fetch_rows(arrays, rows)), factors


def draw_epoch(
    key: Array, weights: Array, batch_size: int, importance: Array | None = None, queries: Array | None = None
) -> Epoch:
    """As many draws as rows of positive weight: each once or, with replacement, in proportion to `importance`.

    With `queries`, which are codes, the rows of each share a batch unless the end of one falls among them.
    """
    units = Units.of(weights, None)
    n_rows = len(weights)
    row_of_unit = units.rows()
    normalized_weights = divide(weights, total(weights))
    if importance is None:
        sort_keys = [units.random_bits(key)] if queries is None else _keys_by_query(key, units, queries, row_of_unit)
        rows = sharded.take(row_of_unit, units.order_by(*sort_keys))
        factors = sharded.take(normalized_weights, rows)
    else:
        mean_importance = weighted_mean_or_zero(importance, weights)
        has_importance = mean_importance > 0
        mixed_importance = _UNIFORM_FRACTION + (1 - _UNIFORM_FRACTION) * divide(importance, mean_importance)
        oversampling = jnp.where(has_importance, mixed_importance, 1)
        probabilities = lax.stop_gradient(jnp.where(weights > 0, normalized_weights * oversampling, 0))
        unit_probabilities = jnp.where(units.exists, sharded.take(probabilities, row_of_unit), 0)
        rows = sharded.take(row_of_unit, draw_in_proportion(key, unit_probabilities))
        factors = sharded.take(divide(normalized_weights, units.count * probabilities), rows)

    # Assigning the draws to the batches round-robin leaves no short last batch.
    n_batches = (units.count - 1) // batch_size + 1
    rows_per_batch = min(batch_size, n_rows)
    max_batches = -(-n_rows // rows_per_batch)
    has_few_batches = max_batches < sharded.n_shards()
    if has_few_batches:
        rows_per_batch = round_up(rows_per_batch, sharded.n_shards())
    else:
        max_batches = round_up(max_batches, sharded.n_shards())
    batch, place = jnp.arange(max_batches)[:, None], jnp.arange(rows_per_batch)[None]
    draw = batch + n_batches * place
    # Close to 2**31 rows, `draw` overflows past the last of them.
    exists = (draw >= 0) & (draw < units.count)
    if queries is not None:
        # Batches of the same sizes, but of consecutive draws.
        size, n_larger = jnp.divmod(units.count, jnp.maximum(n_batches, 1))
        draw = batch * size + jnp.minimum(batch, n_larger) + place
        exists &= batch < n_batches
    draw = jnp.where(exists, draw, 0)
    if has_few_batches:
        rows, factors = jax.tree.map(jnp.transpose, sharded.take((rows, factors), draw.T))
    else:
        rows, factors = sharded.take((rows, factors), draw)
    return Epoch(rows, jnp.where(exists, n_batches * factors, 0), n_batches)


def _keys_by_query(key: Array, units: Units, queries: Array, row_of_unit: Array) -> list[Array]:
    """Sort keys that shuffle the queries, and then the rows of each."""
    query_key, row_key = jax.random.split(key)
    by_query = Units.of(units.weights, queries)
    query_of_unit = sharded.take(by_query.unit_of_row, row_of_unit)
    return [sharded.take(by_query.random_bits(query_key), query_of_unit), units.random_bits(row_key)]
