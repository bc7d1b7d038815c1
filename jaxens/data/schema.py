"""What a model remembers of its training data, so that later rows are converted in the same way."""

from typing import Any

import jax
import numpy as np

from jaxens.core.pytree import Struct, static
from jaxens.data.label_names import select_labels
from jaxens.data.labels import Classes
from jaxens.data.rows import RawRows
from jaxens.data.shift import Shift
from jaxens.data.table import Table


def is_x64_enabled() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.float64) == np.float64)


class Schema(Struct):
    """The conversion from a user's `X` and `y` to the features and targets that a learner sees.

    Attributes:
        feature_shift: What is subtracted from each row of `X`. It has the shape of a row.
        target_shift: What is subtracted from `y`; None unless the loss is translation invariant.
        classes: The class labels; None unless the loss classifies.
        table: The columns' names, categorical levels and date origins.
        x64: Whether the fit ran under `jax_enable_x64`. It is static because `jit` would round the arrays that show it.
        exact_targets: For a model that predicts quantiles, a table from `data.exact_targets`.
        held_out_origins: For a fit in folds with a large offset, the `split_digits` of the training rows' origins and
            then, if there were any, of the validation rows'. An entry is None if those rows had only `target_shift`.
        feature_quantiles: For a model with trees or categories, `(quantiles, columns)` of the features, for `soften`
            and SHAP's default background. None if the model was imported, or saved without them.
        label_names: With several labels a row, the names of the columns of `y`, if it was a data frame.
    """

    feature_shift: Shift
    target_shift: Shift | None
    classes: Classes | None = static()
    table: Table
    x64: bool = static(default=False)
    exact_targets: Any = None
    held_out_origins: tuple[Any, ...] | None = None
    feature_quantiles: Any = None
    label_names: tuple[Any, ...] | None = static(default=None)

    def __post_init__(self) -> None:
        if getattr(self.feature_shift.high, "dtype", None) == np.float64:
            object.__setattr__(self, "x64", True)

    def check_precision(self) -> None:
        """Raise if the model's numbers are about to be rounded, which may move a threshold past many rows."""
        if self.x64 and not is_x64_enabled():
            raise ValueError("set jax_enable_x64, or use `with jax.enable_x64():`. The model was fitted under it.")
        if self.x64 and self.feature_shift.high.dtype == np.float32:
            raise ValueError("move this model only under jax_enable_x64: without it, its arrays have been rounded")

    def as_when_fitted(self, features: Any) -> Any:
        """Under x64, a float32 model's features are still rounded, so that each falls on its side of a threshold."""
        if self.x64 or not is_x64_enabled():
            return features
        return features.astype(np.float32).astype(np.float64)

    def with_labels_in_order(self, raw: RawRows, prefix: str = "") -> RawRows:
        """The rows, with the columns of a data frame of several labels matched to the fit's by name."""
        return raw._replace(y=select_labels(prefix + "y", raw.y, self.label_names))

    def _check_loaded(self) -> None:
        row_shape = np.shape(self.feature_shift.high)
        if row_shape != np.shape(self.feature_shift.low) or len(self.table.levels) not in row_shape:
            raise ValueError("the model's columns differ in number from their origins")
        if self.exact_targets is not None and np.shape(self.exact_targets)[-2:-1] != (4,):
            raise ValueError("the model's table of targets must have 4 rows")
        if self.feature_quantiles is not None and np.shape(self.feature_quantiles)[-1:] != row_shape[-1:]:
            raise ValueError("the model's columns differ in number from their quantiles")

    @property
    def anonymous(self) -> "Schema":
        """For a compiled program that reads arrays: without the names of columns, levels and classes."""
        return Schema(self.feature_shift, self.target_shift, None, self.table.anonymous, self.x64)
