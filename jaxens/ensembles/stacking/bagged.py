"""A stack whose fold models are also a bag: each has its own randomness, and stops early on its own test fold."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.data import Data
from jaxens.core.loss import Loss
from jaxens.core.mesh import divides_rows
from jaxens.core.numerics.arrays import take_rows, true_positions
from jaxens.core.pytree import PyTree
from jaxens.ensembles.committee import Members
from jaxens.ensembles.stacking.folded import FoldState
from jaxens.ensembles.stacking.stack import Stacking
from jaxens.sampling._holdout import strata_of

# The least that a fold must hold both to stop and to test a fit: rows, and rows outside the commonest class.
_MIN_ROWS = 50
_MIN_MINORITY_ROWS = 10


class BaggedStacking(Stacking):
    """No member gives up rows for early stopping. In return, the held-out losses of those that stop are a little low.

    They would be far too low if the folds were small. Members then stop on the next fold, and train on neither.

    With `refit`, whose last fit has no test fold, or with a scheme of the user's, it is a plain stack.
    """

    @property
    def _is_bagged(self) -> bool:
        return self.folds is not None and self.scheme is None and not self.refit

    def _fit_fold(
        self, state: FoldState, prepared: PyTree, data: Data, loss: Loss, index: Array
    ) -> tuple[Members, Array]:
        if not self._is_bagged:
            return super()._fit_fold(state, prepared, data, loss, index)
        train, test = state.folds
        n_tested = jnp.maximum(test.any(1).sum(dtype=index.dtype), 1)
        # With fewer groups than folds, the last folds have nothing to stop on, and repeat the first ones.
        fold = index % n_tested
        fold_data = data.replace(weights=train[fold])
        if data.validation is None:
            takes_next = _has_small_folds(data, loss, len(test)) & (n_tested > 2)
            stop_on = test[(fold + takes_next) % n_tested]
            validation = _test_rows(data, loss, stop_on, len(test))
            fold_data = data.replace(weights=jnp.where(stop_on > 0, 0, train[fold]), validation=validation)
        return self.fit_members(jax.random.fold_in(self.bag_key(state.key), index), prepared, fold_data, loss)

    def __repr__(self) -> str:
        return f"bagged_{super().__repr__()}" if self._is_bagged else super().__repr__()


def _has_small_folds(data: Data, loss: Loss, n_folds: int) -> Array:
    has_weight = data.weights > 0
    is_small = has_weight.sum() < _MIN_ROWS * n_folds
    if (strata := strata_of(data, loss)) is None:
        return is_small
    codes, n_strata = strata
    sizes = jnp.zeros(n_strata, jnp.int32).at[codes].add(has_weight.astype(jnp.int32))
    return is_small | (sizes.sum() - sizes.max() < _MIN_MINORITY_ROWS * n_folds)


def _test_rows(data: Data, loss: Loss, weights: Array, n_folds: int) -> Data:
    """A test fold as validation rows, which are gathered if their number has a bound and they are on one device."""
    rows = Data(data.X, data.y, weights, data.curvature, data.offset, data.groups, n_padding=data.n_padding)
    if data.groups is None and not loss.traits.couples_rows and not divides_rows():
        capacity = -(-len(weights) // n_folds)
        positions, n_rows = true_positions(weights > 0, capacity)
        exists = jnp.arange(capacity) < n_rows
        rows = take_rows(rows, jnp.where(exists, positions, positions[0]))
        rows = rows.replace(weights=jnp.where(exists, rows.weights, 0))
    return rows.replace(kinds=data.kinds)
