"""The rows whose values stand in for a column that is left out."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.model import Model, query_for
from jaxens.core.checks import ArrayLike
from jaxens.core.interfaces import KeepsScaling
from jaxens.core.kinds import MAX_LEVELS
from jaxens.core.learner import has_layer
from jaxens.core.messages import warn
from jaxens.core.numerics.arrays import divide
from jaxens.core.numerics.scaling import Scaler
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import brief, is_addressable, is_built_in
from jaxens.core.walk import Part
from jaxens.data.padding import first_rows
from jaxens.explain._parts import descendants
from jaxens.learners.tree import BaseTree
from jaxens.transforms.subspace import Subspace

_N_MADE_UP_ROWS = 256
_FEW_ROWS = 10


class Background(NamedTuple):
    """Features as learners see them: all the `rows`, which linear models use, and those `drawn` for sampling."""

    rows: Any
    drawn: Any


def given_background(model: Model, background: ArrayLike, key: Array, n_samples: int) -> Background:
    try:
        query = query_for(model, background)
    except (TypeError, ValueError) as error:
        raise type(error)(f"background must be rows like X: {error}") from None
    if query.n_rows == 0:
        raise ValueError("background must have at least one row")
    return _with_draws(first_rows(query.features, query.n_rows), key, n_samples)


def default_background(model: Model, part: Part, explained: Any, key: Array, n_samples: int) -> Background:
    """Rows like the training rows or, if the model has no record of those, the rows that are explained."""
    if (background := recorded_background(model, part, n_samples)) is not None:
        return background
    advice = f"pass background=, such as some training rows: {brief(model.learner)} keeps no record of them"
    rows = np.asarray(explained) if is_addressable(explained) else None
    if len(explained) == 1 or (rows is not None and np.array_equal(rows[1:], rows[:-1], equal_nan=True)):
        raise ValueError(f"{advice}, and X has no other row to compare with")
    if len(explained) < _FEW_ROWS:
        warn(f"{advice}, so these {len(explained)} rows are compared only with each other")
    return _with_draws(explained, key, n_samples)


def recorded_background(model: Model, part: Part, n_samples: int) -> Background | None:
    """Made-up rows, from the quantiles of a model with trees, or else from a member's scaler."""
    quantiles, scaler = model._schema.feature_quantiles, _find_scaler(part)
    by_scaler = quantiles is None or not has_layer(model.learner, BaseTree)
    if (by_scaler and scaler is None) or part.X.ndim != 2:
        return None
    n_levels = np.array([min(len(levels or ()), MAX_LEVELS) for levels in model._schema.table.levels])
    sizes = _N_MADE_UP_ROWS, n_samples
    return Background(*(_made_up_rows(quantiles, scaler, n_levels, size, by_scaler) for size in sizes))


def _with_draws(rows: Any, key: Array, n_samples: int) -> Background:
    """A sample of the rows or, if they are few, each of them equally often."""
    if len(rows) > n_samples:
        return Background(rows, jnp.asarray(rows)[jax.random.permutation(key, len(rows))[:n_samples]])
    return Background(rows, rows[np.tile(np.arange(len(rows)), -(-n_samples // len(rows)))])


def _find_scaler(part: Part) -> Scaler | None:
    """One whose first columns are the model's own, with their numbers unchanged."""
    for each in descendants(part):
        # What follows these may see other columns or other units.
        if isinstance(each.learner, Subspace) or (each.changed_by and not is_built_in(type(each.changed_by))):
            return None
        scaler = each.learner._scaler(each.params) if isinstance(each.learner, KeepsScaling) else None
        scaler = scaler or getattr(each.params, "scaler", None)
        if isinstance(scaler, Scaler):
            return scaler
    return None


@partial(bounded_jit, static_argnames=("n_rows", "by_scaler"))
def _made_up_rows(quantiles: Array | None, scaler: Scaler | None, n_levels: Any, n_rows: int, by_scaler: bool) -> Array:
    """Rows whose columns are independent, and each have evenly spaced quantiles and their share of missing values."""
    n_columns = len(n_levels)
    ranks = np.random.default_rng(0).permuted(np.broadcast_to(np.arange(n_rows)[:, None], (n_rows, n_columns)), axis=0)
    missing_share = jnp.zeros(n_columns) if scaler is None else scaler.missing_share[:n_columns]
    n_present = jnp.round(n_rows * (1 - missing_share))[None]
    is_present = ranks < n_present
    fractions = jnp.where(is_present, divide(jnp.asarray(ranks + 0.5), n_present), 0.5)
    if quantiles is None:
        values = jnp.floor(fractions * n_levels[None])
    else:
        values = jnp.take_along_axis(quantiles, (fractions * len(quantiles)).astype(jnp.int32), 0)
    if by_scaler:
        # It has the exact mean of each number, but not how common each level is.
        assert scaler is not None
        values = jnp.where(n_levels[None] > 0, values, _normal_rows(scaler, fractions))
    return jnp.where(is_present, values, jnp.nan)


def _normal_rows(scaler: Scaler, fractions: Array) -> Array:
    """Quantiles of a normal distribution that is cut to each column's range, and keeps the column's mean."""
    centre, scale, low, high = (
        each[None, : fractions.shape[1]] for each in (scaler.centre, scaler.scale, scaler.low, scaler.high)
    )
    deviations = jnp.clip(scale * jax.scipy.special.ndtri(fractions), low - centre, high - centre)
    above, below = jnp.maximum(deviations, 0), jnp.maximum(-deviations, 0)
    sum_above, sum_below = above.sum(0, keepdims=True), below.sum(0, keepdims=True)
    balanced = jnp.minimum(sum_above, sum_below)
    return centre + above * divide(balanced, sum_above) - below * divide(balanced, sum_below)
