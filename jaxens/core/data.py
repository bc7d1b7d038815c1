"""The record that every learner is fitted to."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core.checks import known
from jaxens.core.kinds import Kinds
from jaxens.core.loss import Loss, best_constants
from jaxens.core.messages import warn
from jaxens.core.numerics.arrays import divide
from jaxens.core.numerics.segments import Row, sum_over_all
from jaxens.core.numerics.sums import weighted_mean_or_zero
from jaxens.core.pytree import PyTree, Struct, is_addressable, static
from jaxens.core.solvers.line_search import LineSearch


class Data(Struct):
    """Checked training data. Every array has one entry a row.

    Attributes:
        X: Features, as floats.
        y: Targets: an array or a pytree of arrays. Classes are codes from 0.
        weights: Never negative. Weight 3 means the row three times; weight 0 means no row.
        curvature: In a boosting round, a positive factor on each row's squared error, which does not count as rows.
        offset: Added to the scores.
        groups: Codes from 0 to n - 1 of the rows that resampling must keep together.
        validation: Held-out data, which a transform treats as it treats `X` and `y`.
        line_search: In a boosting round, the true loss, on which a learner with leaves can refit them.
        kinds: The columns' names and categories, or None if they are numeric and have no names.
        n_padding: How many of the last rows, of weight 0, only even out the shards of a mesh.
        is_complete: For `prepare`: `X` is known to hold no NaN, though it may be traced.
    """

    X: Array
    y: PyTree
    weights: Array
    curvature: Array | None = None
    offset: Array | None = None
    groups: Array | None = None
    validation: "Data | None" = None
    line_search: LineSearch | None = None
    kinds: Kinds | None = None
    n_padding: int = static(default=0)
    is_complete: bool = static(default=False)
    # On validation rows: the training rows were given new features or targets, and these were not.
    _is_stale: bool = static(default=False)
    # Which rows early stopping must hold out, if `fit` has chosen them so that the model can remember.
    _held_out: Array | None = None
    # In a warm start of a bagged model: each row's position in the earlier fit, or -1 if it had none.
    _earlier_rows: Array | None = None
    # If there are categories: how many observations each row is, which resampling and reweighting do not change.
    _counts: Array | None = None
    # For `check_fit`: an ensemble has judged this member on held-out rows.
    _is_cross_validated: bool = static(default=False)
    # For `check_fit`: the parameters were refitted, which leaves no validation losses.
    _is_refit: bool = static(default=False)

    def replace(self, **changes: Any) -> Self:
        """A copy with the given fields changed.

        With a new `X` or `y`, pass `validation` too, or a learner that reads the validation rows will warn that they
        were left behind. `map_features` changes both sets of features at once.
        """
        is_new = {name: changes.get(name, getattr(self, name)) is not getattr(self, name) for name in ("X", "y")}
        if is_new["y"]:
            # It holds the true loss of the former targets, from which a tree would take its leaves.
            changes.setdefault("line_search", None)
        if any(is_new.values()):
            changes.setdefault("validation", self.validation and self.validation.replace(_is_stale=True))
            changes.setdefault("_is_stale", False)
        return super().replace(**changes)

    @property
    def column_kinds(self) -> Kinds:
        """`kinds`, or else those of numeric columns with no names."""
        return self.kinds or Kinds((0,) * self.X.shape[1])

    def map_features(self, fn: Callable[[Array], Array], kinds: Kinds | None = None) -> "Data":
        """Apply `fn` to the training and the validation features, which are then of these `kinds`."""
        validation = self.validation
        if validation is not None:
            validation = validation.replace(X=fn(validation.X), kinds=kinds, _is_stale=validation._is_stale)
        return self.replace(X=fn(self.X), kinds=kinds, validation=validation)

    def best_constant(self, loss: Loss) -> Array:
        """The score that minimises the loss, when the offset is added to it. It is 0 if the loss couples rows."""
        if loss.traits.couples_rows:
            return jnp.zeros(())
        segment_sum = sum_over_all(Row(self.y, self.offset), self.weights_with_curvature())
        return best_constants(loss, segment_sum, self.y, self.offset is not None, as_scores=True)[0]

    def uncoupled(self, loss: Loss) -> tuple["Data", Loss]:
        """The data and a loss of single rows that stand in for a loss that couples rows. Others are unchanged."""
        loss, y, offset = loss._row_wise_surrogate(self.y, self.weights, self.offset)
        return self.replace(y=y, offset=offset), loss

    def without_line_search(self) -> "Data":
        """For members whose predictions will be judged against the targets, not the true loss."""
        return self.replace(line_search=None)

    def has_varied_targets(self) -> bool:
        """Whether the rows' targets differ. They must not be traced."""
        return any((leaf.max(0) != leaf.min(0)).any() for leaf in map(known, jax.tree.leaves(self.y)))

    def _validates_on_own_rows(self) -> bool:
        """Whether `validation` is known to be the training rows."""
        if self.validation is None or not is_addressable((self.X, self.validation.X)):
            return False
        return np.array_equal(self.X, self.validation.X, equal_nan=True)

    def weights_with_curvature(self) -> Array:
        """Each row's weight in the loss, with its curvature. The total is still that of `weights`."""
        if self.curvature is None:
            return self.weights
        return self.weights * divide(self.curvature, weighted_mean_or_zero(self.curvature, self.weights))


def warn_if_validation_is_stale(data: Data) -> None:
    """For a learner that is about to read the validation rows."""
    if data.validation is not None and data.validation._is_stale:
        warn(
            "a learner changed data.X or data.y but not the validation rows, so validation losses and early stopping "
            "are wrong. Subclass je.Transform, or use data.map_features(fn), or pass validation= to data.replace too."
        )
