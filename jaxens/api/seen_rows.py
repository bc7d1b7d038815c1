"""Keeping a fit's held-out and out-of-bag rows apart from those that it, or a model that it continues, trains on."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.model import Model
from jaxens.core.blocks import tuned_for_cpu
from jaxens.core.data import Data
from jaxens.core.interfaces import Bagged, CrossValidated, StopsEarly
from jaxens.core.learner import Learner, layers
from jaxens.core.loss import Loss
from jaxens.core.mesh import current_layout, spread_rows
from jaxens.core.messages import warn
from jaxens.core.numerics import sharded
from jaxens.core.numerics.hashing import digest
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, is_addressable, is_traced
from jaxens.core.row_records import first_entries
from jaxens.data.rows import Rows
from jaxens.data.seen import HoldoutRecipe, RowHashes, SeenRows, group_words
from jaxens.sampling._holdout import draw_holdout, strata_of
from jaxens.transforms.transform import Transform

# A warm start makes do with a smaller holdout than it wants, if that is half the size or has this many rows.
_ENOUGH_HELD_OUT = 50
# Rows that should be new draw a warning if more than this share of them were trained on.
_MAX_SHARE_TRAINED_ON = 0.1
# New rows of a common kind match more often than others do.
_MAX_SHARE_IF_COMMON = 0.9


class _HoldoutRequest(NamedTuple):
    key_data: Array
    fraction: Array
    min_rows: int
    loss: Loss


class _Holdout(NamedTuple):
    """The rows that early stopping holds out, and what may be wrong with them.

    Attributes:
        key_data: With `fraction`, what drew them.
        lacks_rows: There are none, because too few of the rows or groups are new.
        strata: (2, strata): which classes, or of censoring and event, are among them and among all the rows.
    """

    rows: Array
    key_data: Array
    fraction: Array
    lacks_rows: Array
    strata: Array


def track_rows(
    key: Array, learner: Learner, data: Data, loss: Loss, rows: Rows, init: Model | None
) -> tuple[Data, SeenRows | None]:
    """`data` with its holdout and its rows' places in `init`, and what the new model will remember.

    A model remembers its rows if it holds a learner that can continue. One from a file of format 1 remembers nothing,
    and so neither does one that continues it.
    """
    transforms, inner = _peel_transforms(learner)
    if not any(map(_can_continue, layers(inner))):
        return data, None
    gets_these_rows = not any(transform._overrides("fit") for transform in transforms)
    wants_holdout = isinstance(inner, StopsEarly) and inner.validation_fraction is not None and data.validation is None
    earlier = None if init is None else init._seen_rows
    if init is not None and wants_holdout and (earlier is None or not gets_these_rows):
        warn(
            "Pass validation= with rows that init never saw. It does not record which rows it held out, so the "
            "validation loss is too low if it was fitted to any of these."
        )
    if init is not None and earlier is None:
        return data, None

    plain = Data(data.X, data.y, data.weights, groups=data.groups)
    hashes = _hash(plain, group_words(rows.groups, data))
    is_bagged = isinstance(inner, Bagged) and gets_these_rows
    if earlier is not None:
        if is_bagged and earlier.in_order is not None:
            n_former = len(earlier.in_order.features)
            data = data.replace(_earlier_rows=_find_earlier_rows(spread_rows(earlier.in_order), hashes, n_former))
        # Its length would otherwise be part of every program's signature.
        earlier = earlier.replace(in_order=None)
        # Whoever passes the training rows as `validation` knows what they are.
        if init is not None and data.validation is not None and not data._validates_on_own_rows():
            warn_if_trained_on([init], data.validation, "validation", "init", "the validation loss is too low")

    holdout = None
    if wants_holdout and gets_these_rows:
        key_data = _holdout_key_data(key, learner)
        request = _HoldoutRequest(key_data, inner.validation_fraction, inner.min_validation_rows, loss)
        holdout = _choose_holdout(request, plain, hashes, earlier)
        _check_holdout(holdout, loss, is_warm_start=earlier is not None)
        data = data.replace(_held_out=holdout.rows)
    return data, _remember(hashes, holdout, earlier, n_rows=rows.n_rows, is_bagged=is_bagged)


def with_refit_rows(earlier: SeenRows | None, data: Data, rows: Rows) -> SeenRows | None:
    """What a model remembers after `refit`, in the same shapes. Its former holdout may now have been trained on."""
    if earlier is None:
        return None
    hashes = _hash(Data(data.X, data.y, data.weights, groups=data.groups), group_words(rows.groups, data))
    seen = _remember(hashes, None, earlier.replace(in_order=None), n_rows=rows.n_rows, is_bagged=False)
    return seen.replace(in_order=earlier.in_order)


def _can_continue(learner: Learner) -> bool:
    return not isinstance(learner, Transform) and type(learner).warm_start_from is not Learner.warm_start_from


def _is_on_host(arrays: PyTree) -> bool:
    """Whether NumPy can read them for free, which spares a compilation."""
    return tuned_for_cpu() and current_layout.value is None and is_addressable(arrays)


def _hash(data: Data, words: Array | None) -> RowHashes:
    if _is_on_host((data, words)):
        return RowHashes.of(*jax.tree.map(np.asarray, (data, words)))
    return _hash_on_device(data, words)


@bounded_jit
def _hash_on_device(data: Data, words: Array | None) -> RowHashes:
    return RowHashes.of(data, words)


def _check_holdout(holdout: _Holdout, loss: Loss, is_warm_start: bool) -> None:
    if is_traced(holdout):
        return
    lacks_rows, (held_out_strata, all_strata) = jax.device_get((holdout.lacks_rows, holdout.strata))

    def is_informative(is_present: np.ndarray) -> bool:
        # Events are compared with each other, so they need no censored row.
        return bool(is_present[1:].any() if loss.traits.couples_rows else is_present.sum() > 1)

    if lacks_rows and not is_warm_start:
        raise ValueError("patience has no validation loss to follow: there are too few rows or groups to hold any out")
    if lacks_rows:
        warn(
            "Pass validation= with new rows, or patience=None. Too few of these rows or groups are surely new to init, "
            "so none is held out and patience follows the training loss."
        )
    if held_out_strata.any() and is_informative(all_strata) and not is_informative(held_out_strata):
        warn(
            "Raise validation_fraction, or pass validation=. The rows that patience holds out are all of one class, or "
            "have no event, so they cannot tell models apart."
        )


def frozen_models(learner: Learner) -> list[Model]:
    """The fitted models that a learner holds."""
    nodes = jax.tree.leaves(learner, is_leaf=lambda node: isinstance(node, Model))
    return [node for node in nodes if isinstance(node, Model)]


def check_frozen_members(learner: Learner, data: Data) -> None:
    """Folds hold nothing out from a model that was fitted beforehand."""
    folded = [layer for layer in layers(learner) if isinstance(layer, CrossValidated)]
    models = {id(model): model for layer in folded for model in frozen_models(layer)}.values()
    warn_if_trained_on(models, data.validation or data, "this fit", "a frozen model", "its held-out loss is too low")


def warn_if_trained_on(models: Iterable[Model], data: Data, name: str, model_name: str, consequence: str) -> None:
    """For rows that should be new to these models, and to any that are frozen inside them."""
    records = [seen.replace(in_order=None) for seen in _records_of(models)]
    if not records or is_traced((records, data)):
        return
    hashes = _hash(Data(data.X, data.y, data.weights), None)
    for seen in records:
        share = _share_trained_on(seen, hashes)
        if is_addressable(share) and share:
            warn(f"Use new rows for {name}: {model_name} was trained on about {share:.0%} of these, so {consequence}.")
            return


def _records_of(models: Iterable[Model]) -> Iterator[SeenRows]:
    for model in models:
        if model._seen_rows is not None:
            yield model._seen_rows
        yield from _records_of(frozen_models(model.learner))


def _peel_transforms(learner: Learner) -> tuple[list[Transform], Any]:
    """The transforms, outermost first, and the learner that they wrap."""
    transforms = []
    while isinstance(learner, Transform):
        transforms.append(learner)
        learner = learner.learner
    return transforms, learner


@bounded_jit
def _holdout_key_data(key: Array, learner: Learner) -> Array:
    """The key that the learner itself would use, as it does when it is a member of an ensemble."""
    transforms, inner = _peel_transforms(learner)
    key = jax.random.clone(key)
    for transform in transforms:
        _, key = transform._split_key(key)
    return jax.random.key_data(inner.holdout_key(key))


@bounded_jit
def _share_trained_on(seen: SeenRows, hashes: RowHashes) -> Array:
    """Or 0, if it is too small to warn of."""
    share = seen.share_trained_on(hashes)
    limit = jnp.where(seen.may_match_as_common(hashes), _MAX_SHARE_IF_COMMON, _MAX_SHARE_TRAINED_ON)
    return jnp.where(share > limit, share, 0)


def _remember(
    hashes: RowHashes, holdout: _Holdout | None, earlier: SeenRows | None, *, n_rows: int, is_bagged: bool
) -> SeenRows:
    """What the model keeps. Outside a trace it is tied to no mesh, and no prediction needs it on a device."""
    if _is_on_host((hashes, holdout, earlier)):
        seen = _record(*jax.tree.map(np.asarray, (hashes, holdout, earlier)))
    else:
        seen = _record_on_device(hashes, holdout, earlier)
    if not is_traced(seen):
        seen = jax.tree.map(np.asarray, seen)
    if not is_bagged:
        return seen
    in_order = jax.tree.map(lambda leaf: first_entries(_readable(leaf), n_rows), hashes._replace(groups=None))
    return seen.replace(in_order=in_order)


def _readable(hashes: Array) -> Any:
    """On the host or, under a trace, where every process can read them. They stay sharded if that allows."""
    if is_addressable(hashes):
        return np.asarray(hashes)
    if sharded.is_divided(hashes) and not is_traced(hashes):
        return sharded.to_host(hashes)
    if (layout := current_layout.value) is not None and jax.process_count() > 1:
        hashes = layout.place(hashes, whole=True)
    return hashes if is_traced(hashes) else np.asarray(hashes)


def _record(hashes: RowHashes, holdout: _Holdout | None, earlier: SeenRows | None) -> SeenRows:
    """The arrays may all be NumPy's."""
    is_trained = hashes.has_weight
    recipe = HoldoutRecipe(np.zeros(2, np.uint32), np.float32(0), np.uint32(0))
    if holdout is not None:
        is_trained &= ~holdout.rows
        recipe = HoldoutRecipe(holdout.key_data, holdout.fraction, digest(hashes.features, holdout.rows))
    seen = SeenRows.after_fit(earlier, hashes, is_trained, recipe)
    if current_layout.value is not None:
        seen = jax.tree.map(lambda leaf: current_layout.value.place(jnp.asarray(leaf), whole=True), seen)
    return seen


_record_on_device = bounded_jit(_record)


@bounded_jit
def _choose_holdout(request: _HoldoutRequest, data: Data, hashes: RowHashes, earlier: SeenRows | None) -> _Holdout:
    request, data = jax.lax.stop_gradient((request, data))

    def draw(key_data: Array, fraction: Array, is_barred: Array | None = None) -> Array:
        key = jax.random.wrap_key_data(key_data, impl="threefry2x32")
        return draw_holdout(key, fraction, data, request.loss, is_barred)

    key_data, fraction, min_rows = request.key_data, request.fraction.astype(jnp.float32), request.min_rows
    if earlier is None:
        rows = draw(key_data, fraction)
        n_held_out = rows.sum()
        lacks_rows = (n_held_out == 0) & (min_rows == 1)
    else:
        # On the same rows, the earlier holdout can be drawn again. On others, hashes tell which rows are new.
        former = draw(earlier.holdout.key_data, earlier.holdout.fraction)
        is_same = digest(hashes.features, former) == earlier.holdout.digest
        is_barred = jnp.where(is_same, ~former, earlier.may_have_seen(hashes, data.groups))
        key_data = jnp.where(is_same, earlier.holdout.key_data, key_data)
        fraction = jnp.where(is_same, jnp.minimum(fraction, earlier.holdout.fraction), fraction)
        rows = draw(key_data, fraction, is_barred)
        n_wanted = jnp.round(fraction * hashes.has_weight.sum().astype(jnp.float32)).astype(int)
        n_found = rows.sum()
        is_enough = (n_found > 0) & ((2 * n_found >= n_wanted) | (n_found >= _ENOUGH_HELD_OUT) | is_same)
        n_held_out = jnp.where(is_enough, n_found, 0)
        lacks_rows = ~is_enough & ((min_rows == 1) | (n_wanted >= min_rows))
    is_used = n_held_out >= min_rows
    rows &= is_used
    strata = _strata_among(jnp.stack([rows, data.weights > 0]), data, request.loss)
    return _Holdout(rows, key_data, jnp.where(is_used, fraction, 0), lacks_rows, strata)


def _strata_among(row_sets: Array, data: Data, loss: Loss) -> Array:
    """(sets, strata): whether each set of rows has one of each stratum."""
    strata = strata_of(data, loss)
    if strata is None:
        return jnp.zeros((len(row_sets), 0), bool)
    is_in_stratum = strata.codes[None] == jnp.arange(strata.n_strata)[:, None]
    return (row_sets[:, None] & is_in_stratum[None]).any(2)


@bounded_jit
def _find_earlier_rows(former: RowHashes, hashes: RowHashes, n_former: int) -> Array:
    """`Data._earlier_rows`. The `k`th copy of a row is matched with its `k`th copy among the `former` rows.

    Any of those after the first `n_former` only even out the shards of a mesh.
    """
    sorted_former, former_order = sharded.sort(former.whole_rows)
    sorted_hashes, order = sharded.sort(hashes.whole_rows)
    index = jnp.arange(len(order), dtype=jnp.int32)
    copy_number = index - sharded.count_below(sorted_hashes, sorted_hashes)
    place = sharded.count_below(sorted_former, sorted_hashes) + copy_number
    last_place = len(former_order) - 1
    found_hashes, found_rows = sharded.take((sorted_former, former_order), jnp.clip(place, 0, last_place))
    # Beyond 2**30 rows, `place` may overflow.
    is_match = (place >= 0) & (place <= last_place) & (found_hashes == sorted_hashes) & (found_rows < n_former)
    matches = sharded.scatter(jnp.zeros_like(index), order, jnp.where(is_match, found_rows, -1), "set")

    # The values of a row of weight 0 are not known.
    matches = jnp.where(hashes.has_weight, matches, -1)
    has_same_order = digest(hashes.features, hashes.has_weight) == digest(former.features, former.has_weight)
    return jnp.where(has_same_order & (index < n_former), index, matches)
