"""A stack whose fold models are also a bag: each has its own randomness, and stops early on its own test fold."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.data import Data
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import take_rows, true_positions
from jaxens.core.pytree import PyTree
from jaxens.ensembles.committee import Members
from jaxens.ensembles.stacking.folded import FoldState
from jaxens.ensembles.stacking.stack import Stacking


class BaggedStacking(Stacking):
    """No member gives up rows for early stopping. In return, the held-out losses of those that stop are a little low.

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
        # With fewer groups than folds, the last folds have nothing to stop on, and repeat the first ones.
        fold = index % jnp.maximum(test.any(1).sum(dtype=index.dtype), 1)
        validation = data.validation or _test_rows(data, loss, test[fold], len(test))
        fold_data = data.replace(weights=train[fold], validation=validation)
        return self.fit_members(jax.random.fold_in(self.bag_key(state.key), index), prepared, fold_data, loss)

    def __repr__(self) -> str:
        return f"bagged_{super().__repr__()}" if self._is_bagged else super().__repr__()


def _test_rows(data: Data, loss: Loss, weights: Array, n_folds: int) -> Data:
    """A test fold as validation rows, which are gathered if their number has a bound."""
    rows = Data(data.X, data.y, weights, data.curvature, data.offset, data.groups)
    if data.groups is None and not loss.traits.couples_rows:
        capacity = -(-len(weights) // n_folds)
        positions, n_rows = true_positions(weights > 0, capacity)
        exists = jnp.arange(capacity) < n_rows
        rows = take_rows(rows, jnp.where(exists, positions, positions[0]))
        rows = rows.replace(weights=jnp.where(exists, rows.weights, 0))
    return rows.replace(kinds=data.kinds)
