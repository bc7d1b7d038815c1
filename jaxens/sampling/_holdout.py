"""Holding out a fraction of the rows of each class, as early stopping does."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.data import Data
from jaxens.core.loss import Loss, Strata, is_multilabel
from jaxens.core.numerics.arrays import divide
from jaxens.sampling._draws import choose
from jaxens.sampling._folds import Folds, count_held_out
from jaxens.sampling._units import Units


def hold_out(key: Array, fraction: Array | None, data: Data, loss: Loss) -> Folds | None:
    """The rows that early stopping sets aside, if it is wanted and there is no validation set."""
    if fraction is None or data.validation is not None:
        return None
    return as_fold(draw_holdout(key, fraction, data, loss) if data._held_out is None else data._held_out, data)


def as_fold(is_held_out: Array, data: Data) -> Folds:
    return Folds(jnp.where(is_held_out, 0, data.weights)[None], jnp.where(is_held_out, data.weights, 0)[None])


def draw_holdout(key: Array, fraction: Array, data: Data, loss: Loss, is_barred: Array | None = None) -> Array:
    """Which rows to hold out: `fraction` of each stratum's rows or groups, or as many as have no barred row."""
    units = Units.of(data.weights, data.groups).at_rows_if_sharded()
    codes, n_strata = strata_of(data, loss) or Strata(jnp.zeros_like(units.index), 1)
    # The axes are (strata, units).
    is_in_stratum = (units.largest(codes)[None] == jnp.arange(n_strata)[:, None]) & units.exists[None]
    quotas = _quotas(is_in_stratum.sum(1), count_held_out(fraction, units.count))
    is_candidate = is_in_stratum if is_barred is None else is_in_stratum & (units.largest(is_barred) == 0)[None]
    is_chosen = jax.vmap(lambda quota, among: choose(key, units, quota, among))(quotas, is_candidate).any(0)
    return units.for_rows(is_chosen) & (data.weights > 0)


def strata_of(data: Data, loss: Loss) -> Strata | None:
    """Each row's class or event. In a boosting round, that is of the booster's target and not the pseudo-residual."""
    if data.line_search is None:
        return loss._strata(data.y)
    y, _ = data.line_search.rows.y
    return data.line_search.loss.whole._strata(y)


def stratum_codes(data: Data, loss: Loss, needed_by: str) -> Array:
    strata = strata_of(data, loss)
    if strata is None:
        task = loss if data.line_search is None else data.line_search.loss.whole
        if is_multilabel(task):
            raise ValueError(f"{needed_by} needs one class for each row, but y has several labels a row")
        raise ValueError(f"{needed_by} draws within classes, so it needs a classification loss or cox, not {task}")
    return strata.codes


def _quotas(sizes: Array, n_held_out: Array) -> Array:
    """`n_held_out` divided among strata in proportion to their sizes, leaving each at least one unit to train on."""
    sizes = jnp.where(sizes > 1, sizes, 0)
    # Rounding the running total keeps the sum right.
    cumulative_shares = divide(jnp.cumsum(sizes).astype(float), sizes.sum().astype(float))
    quotas = jnp.diff(jnp.round(cumulative_shares * n_held_out.astype(float)).astype(sizes.dtype), prepend=0)
    return jnp.minimum(quotas, jnp.maximum(sizes - 1, 0))
