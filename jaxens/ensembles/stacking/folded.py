"""Cross-validating a list of learners, for their out-of-fold predictions."""

import abc
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import checks, settings
from jaxens.core.blocks import map_in_blocks
from jaxens.core.checks import ArrayLike
from jaxens.core.constraints import Constraints, MayUndoConstraints
from jaxens.core.data import Data, warn_if_validation_is_stale
from jaxens.core.interfaces import CrossValidated
from jaxens.core.learner import prepare
from jaxens.core.loss import Loss, add_offset
from jaxens.core.mesh import by_member, by_row, fetch_rows, gather_rows
from jaxens.core.numerics.arrays import per_row
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, is_built_in, static
from jaxens.core.row_records import RowRecords, first_entries
from jaxens.core.stepping import SteppedLearner
from jaxens.ensembles.committee import Committee, Members, working_bytes
from jaxens.sampling._folds import FoldIds, Folds, FoldScheme, GroupKfold, Holdout, Kfold, StratifiedKfold, as_scheme
from jaxens.sampling._holdout import as_fold, draw_holdout, stratum_codes
from jaxens.sampling._units import Units

FoldsLike = FoldScheme | int | ArrayLike
_DEFAULT_FOLDS = 5
# Numbers for `Folded._extra_key`.
_SPLIT_KEY, _META_KEY, _BAG_KEY = range(3)


class FoldFits(RowRecords):
    """Fitted members, and their out-of-fold predictions.

    Attributes:
        members: Those fitted to all the rows or, with a leading axis of folds, those fitted to each fold.
        fold_weights: For the latter, 1 for each fold that had rows to train on. Otherwise None.
        held_out: (rows, members, ...), predictions with the offset, and NaN on rows that were never held out.
        n_held_out: The number of rows that were held out.
    """

    members: Members
    fold_weights: Array | None
    held_out: Array
    n_held_out: Array
    loss: Loss

    def cut_to(self, n_rows: int) -> Self:
        return self.replace(held_out=first_entries(self.held_out, n_rows, self.n_held_out.ndim))

    def for_new_rows(self) -> Self:
        return self.replace(held_out=None)


class FoldState(NamedTuple):
    """`folds.train` has the row weights of each step, including any refit. `folds.test` has only the folds'."""

    key: Array
    folds: Folds


class Folded(Committee, SteppedLearner, CrossValidated, MayUndoConstraints):
    """A committee that is fitted in folds. A step is a fold, and the refit is one more, so each learner compiles once.

    Attributes:
        scheme: How to split the rows, if the user gave a scheme or fold ids.
        folds: The number of folds, if the user gave one. If both are None, the validation rows are held out if there
            are any, and otherwise there are 5 folds.
        refit: Whether the final members are fitted to all the rows, or are the fold models.
    """

    scheme: FoldScheme | None = None
    folds: int | None = static(default=None)
    refit: bool = static(default=True)

    steps_are_independent = True

    @abc.abstractmethod
    def params_from_folds(self, key: Array, fits: FoldFits, held_out: Data, data: Data, loss: Loss) -> PyTree:
        """The parameters. `held_out` has the members' predictions as `X`, and `data` the features of the same rows."""

    def _constraint_warning(self, members: Constraints) -> str | None:
        if not self.refit and members.are_undone_by_sum_of("predictions"):
            return "predict with one fit to all the rows to keep the interactions constraint: averaging folds undoes it"
        return None

    def count_steps(self, data: Data) -> int:
        scheme = self._scheme(data, None)
        if scheme is None:
            return 1
        n_refits = 1 if self.refit else 0
        return scheme.count_folds() + n_refits

    def folds_ignore_padding(self, n_rows: int) -> bool:
        scheme = self.scheme or Kfold(self.folds or _DEFAULT_FOLDS)
        return is_built_in(type(scheme)) and not isinstance(scheme, FoldIds) and n_rows >= scheme.min_units

    def _scheme(self, data: Data, loss: Loss | None) -> FoldScheme | None:
        """How to split the rows, or None if the validation rows take the place of folds."""
        if self.scheme is not None:
            return self.scheme
        if self.folds is None and data.validation is not None:
            return None
        n_folds = self.folds or _DEFAULT_FOLDS
        if loss is not None and data.groups is None and loss._strata(data.y) is not None:
            return StratifiedKfold(n_folds)
        return Kfold(n_folds)

    def init(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> FoldState:
        warn_if_validation_is_stale(data)
        scheme = self._scheme(data, loss)
        all_rows = data.weights[None]
        if scheme is None:
            # One fit to all the rows, and no test folds.
            return FoldState(key, Folds(train=all_rows, test=all_rows[:0]))
        if isinstance(scheme, GroupKfold) and data.groups is None:
            raise ValueError(f"{scheme} needs groups")
        if (n_rows := len(data.X) - data.n_padding) < scheme.min_units:
            raise ValueError(f"{scheme} needs at least {scheme.min_units} rows, got {n_rows}")
        train, test = _divide(self._extra_key(key, _SPLIT_KEY), scheme, data, loss)
        # A fold with no rows to train on predicts none.
        test = jnp.where(train.any(axis=1, keepdims=True), test, 0)
        if self.refit:
            train = jnp.concatenate([train, all_rows])
        return FoldState(key, Folds(train, test))

    def steps(
        self, state: FoldState, indices: Array, prepared: PyTree, data: Data, loss: Loss
    ) -> tuple[FoldState, PyTree]:
        return state, by_member(Folded._fit_folds, indices, self, state, prepared, data, loss)

    def _fit_folds(self, state: FoldState, prepared: PyTree, data: Data, loss: Loss, indices: Array) -> PyTree:
        fit_fold = partial(self._fit_fold, state, prepared, data, loss)
        return map_in_blocks(fit_fold, indices, len(self.learners) * working_bytes(prepared, data, loss))

    def _fit_fold(
        self, state: FoldState, prepared: PyTree, data: Data, loss: Loss, index: Array
    ) -> tuple[Members, Array]:
        # One key for all folds and the refit, so the random choices that are tested are the ones that are kept.
        return self.fit_members(state.key, prepared, data.replace(weights=state.folds.train[index]), loss)

    def finish(self, state: FoldState, outputs: PyTree, data: Data, loss: Loss) -> PyTree:
        members, predictions = outputs
        uses_full_fit = self.refit or len(state.folds.test) == 0
        if uses_full_fit:
            # The last step is the fit to all the rows.
            members = jax.tree.map(lambda leaf: leaf[-1], members)
        return self._finish(state, members, predictions, data, loss, uses_full_fit)

    @partial(bounded_jit, static_argnames="uses_full_fit")
    def _finish(
        self, state: FoldState, members: Members, predictions: Array, data: Data, loss: Loss, uses_full_fit: bool
    ) -> PyTree:
        train, test = state.folds
        fold_weights = None if uses_full_fit else train.any(axis=1).astype(float)
        # `held_out` and `n_held_out` are filled in below.
        fits = FoldFits(members, fold_weights, held_out=jnp.zeros(()), n_held_out=jnp.zeros(()), loss=loss)
        data = data.without_line_search()

        validation = None
        if data.validation is not None:
            validation = data.validation.map_features(lambda X: by_row(Folded.member_features, X, self, fits))
        if len(test) == 0:
            assert validation is not None and data.validation is not None
            held_out = validation
            data = data.validation
        else:
            data, out_of_fold = _gather_out_of_fold(data, predictions, test)
            held_out = data.replace(X=out_of_fold, kinds=None, validation=validation)

        with_offset = jax.vmap(partial(add_offset, loss), in_axes=(1, None), out_axes=1)(held_out.X, held_out.offset)
        is_held_out = held_out.weights > 0
        recorded = jnp.where(per_row(is_held_out, with_offset), with_offset, jnp.nan)
        fits = fits.replace(held_out=gather_rows(recorded, held_out.n_padding), n_held_out=is_held_out.sum())
        return self.params_from_folds(self.meta_key(state.key), fits, held_out, data, loss)

    def refit_folds(self, key: Array, fits: FoldFits, data: Data, loss: Loss) -> FoldFits:
        """The members refitted, each fold model to a new fold. No row is then surely held out from them."""
        fits = fits.replace(held_out=jnp.full_like(fits.held_out, jnp.nan))
        if fits.fold_weights is None:
            return fits.replace(members=self.refit_members(key, fits.members, data, loss))

        def refit_fold(fold: tuple[Members, Array]) -> Members:
            members, weights = fold
            return self.refit_members(key, members, data.replace(weights=weights), loss)

        train = self.init(key, None, data, loss).folds.train
        members = map_in_blocks(refit_fold, (fits.members, train), len(self.learners) * working_bytes(None, data, loss))
        return fits.replace(members=members, fold_weights=train.any(axis=1).astype(float))

    def cross_validate(self, key: Array, data: Data, loss: Loss) -> tuple[Data, Data]:
        """The `held_out` and `data` of `params_from_folds`, from new fits to the folds alone."""
        in_folds, prepared = self.replace(refit=False), prepare(self, data)
        state = in_folds.init(key, prepared, data, loss)
        indices = jnp.arange(len(state.folds.test), dtype=jnp.int32)
        _, (_, predictions) = in_folds.steps(state, indices, prepared, data, loss)
        data, out_of_fold = _gather_out_of_fold(data.without_line_search(), predictions, state.folds.test)
        return data.replace(X=out_of_fold, kinds=None), data

    def meta_key(self, key: Array) -> Array:
        return self._extra_key(key, _META_KEY)

    def bag_key(self, key: Array) -> Array:
        return self._extra_key(key, _BAG_KEY)

    def _extra_key(self, key: Array, number: int) -> Array:
        """A key that no member uses: theirs fold in their positions."""
        return jax.random.fold_in(key, len(self.learners) + number)

    def member_features(self, fits: FoldFits, X: Array) -> Array:
        """The members' predictions as a meta-learner's features, (rows, members, ...). Fold models are averaged."""
        if fits.fold_weights is None:
            predictions = self.map_members(fits.members, X)
        else:
            predictions = fits.loss.pool(self.predict_folds(fits, X), fits.fold_weights)
        return jnp.moveaxis(predictions, 0, 1)

    def predict_folds(self, fits: FoldFits, X: Array) -> Array:
        """The fold models' predictions: (folds, members, rows, ...)."""
        return jax.lax.map(lambda members: self.map_members(members, X), fits.members)

    @property
    def given_folds(self) -> FoldsLike | None:
        """The `folds` argument that made this learner, for `repr`."""
        if self.scheme is None:
            return self.folds
        return getattr(self.scheme, "ids", self.scheme)

    def check_folds(self, fits: FoldFits, data: Data) -> None:
        """Raise if a group spans folds, or if no row was held out."""
        if isinstance(self.scheme, FoldIds) and data.groups is not None:
            groups, weights = map(np.asarray, gather_rows((data.groups, data.weights), data.n_padding))
            group_fold_pairs = np.unique(np.c_[groups, self.scheme.ids][weights > 0], axis=0)
            n_groups = len(np.unique(group_fold_pairs[:, 0]))
            if len(group_fold_pairs) > n_groups:
                raise ValueError("folds puts rows of one group in different folds, where they would predict each other")
        if not np.asarray(fits.n_held_out).any():
            raise ValueError("no row could be held out: the folds need more rows or groups of positive weight")

    def check_member(self, fits: FoldFits, position: int, data: Data, loss: Loss) -> None:
        """Run `check_fit` on one learner's member, or on its fold models."""
        batch_axis = 0 if fits.fold_weights is None else 1
        batch, stack = next(pair for pair in zip(self.batches, fits.members, strict=True) if position in pair[0])
        member = jax.tree.map(lambda leaf: jnp.take(leaf, batch.index(position), batch_axis), stack)
        self.learners[position].check_fit(member, data, loss)


def _divide(key: Array, scheme: FoldScheme, data: Data, loss: Loss) -> Folds:
    """The scheme's folds, with the classes or events as strata where it takes any."""
    if isinstance(scheme, Holdout):
        return as_fold(draw_holdout(key, scheme.fraction, data, loss), data)
    if isinstance(scheme, FoldIds) and data.n_padding:
        ids = checks.column("folds", scheme.ids, len(data.X) - data.n_padding)
        scheme = scheme.replace(ids=jnp.pad(ids, (0, data.n_padding), constant_values=-1))
    strata = stratum_codes(data, loss, str(scheme)) if isinstance(scheme, StratifiedKfold) else None
    return scheme.divide(key, Units.of(data.weights, data.groups), strata)


def _gather_out_of_fold(data: Data, predictions: Array, test: Array) -> tuple[Data, Array]:
    """`data` with its test weights, and each row's predictions (rows, members, ...) from the fold that held it out.

    `predictions` has shape (steps, members, rows, ...), and `test` has the weights (folds, rows).
    """
    weights = test.sum(axis=0)
    # Masks in place of indexing leave sharded rows where they are.
    is_tested = jnp.arange(len(predictions))[:, None, None] == test.argmax(axis=0)[None, None]
    out_of_fold = jnp.where(per_row(is_tested, predictions), predictions, 0).sum(axis=0).swapaxes(0, 1)

    def fill(leaf: Array, filler: Array) -> Array:
        return jnp.where(per_row(weights > 0, leaf), leaf, filler)

    # A row that was never held out becomes a copy of one that was, since rows of weight 0 must hold valid values.
    rows = data.replace(validation=None, kinds=None), out_of_fold
    filled, out_of_fold = jax.tree.map(fill, rows, fetch_rows(rows, weights.argmax()[None]))
    return filled.replace(weights=weights, validation=data.validation, kinds=data.kinds), out_of_fold


def fold_settings(folds: FoldsLike | None) -> tuple[FoldScheme | None, int | None]:
    """Check a factory's `folds`. Gives `Folded.scheme` and `Folded.folds`, of which at most one is set."""
    if folds is None:
        return None, None
    if not isinstance(folds, FoldScheme) and np.ndim(folds) == 0:
        return None, settings.count("folds", folds, least=2)
    return as_scheme(folds), None
