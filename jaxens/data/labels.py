"""Class labels of any type, and their codes."""

from typing import Any

import numpy as np

from jaxens.core import checks
from jaxens.core.loss import ClassificationLoss, is_multilabel
from jaxens.core.messages import listed
from jaxens.core.pytree import Struct, is_addressable, is_traced, static
from jaxens.data.columns import indices_of, look_up
from jaxens.losses import softmax

_MAX_ITEM_SIZE = 2**16


class Classes(Struct):
    """Sorted labels. The dtype is kept too, since as static values `(0, 1)` and `(False, True)` are equal."""

    labels: tuple[Any, ...] = static()
    dtype: str = static()

    @classmethod
    def of(cls, labels: np.ndarray) -> "Classes":
        # Loading refuses a wider type, and NumPy's strings of any length have no name that it can read back.
        is_unusual = labels.dtype.itemsize > _MAX_ITEM_SIZE or labels.dtype.kind == "T"
        return cls(tuple(labels.tolist()), np.dtype(object).str if is_unusual else labels.dtype.str)

    def _check_loaded(self) -> None:
        if np.dtype(self.dtype).itemsize > _MAX_ITEM_SIZE:
            raise ValueError(f"the class labels cannot have the type {self.dtype}")

    @property
    def array(self) -> np.ndarray:
        if np.dtype(self.dtype) == object:
            # `np.array` would make tuples into rows.
            return np.fromiter(self.labels, object, len(self.labels))
        return np.array(self.labels, self.dtype)

    @property
    def are_codes(self) -> bool:
        return self.labels == tuple(range(len(self.labels)))

    def encode(self, name: str, y: Any, has_weight: Any) -> tuple[Any, checks.Validity]:
        """Codes for labels. Rows of weight 0 may hold anything."""
        if self.are_codes and (is_traced(y) or y.dtype.kind in "biuf"):
            return y, True
        if is_traced(y) and self.array.dtype.kind not in "biuf":
            raise TypeError(f"{name} is traced, so it cannot hold the model's labels {listed(self.labels)}")
        rule = f"one of the model's classes {listed(self.labels)}"
        are_integers = np.dtype(self.dtype).kind in "iu"
        if are_integers and y.dtype.kind in "iuf" and len(np.unique(self.array.astype(y.dtype))) < len(self.labels):
            raise TypeError(f"pass {name} as {np.dtype(self.dtype)} on the host: {y.dtype} merges the model's classes")
        codes: Any = -1
        try:
            if y.dtype.kind in "OUT" and y.ndim == 1:
                codes = look_up(indices_of(self.labels), y.tolist(), -1)
            else:
                # Arithmetic in place of indexing, so that it works on NumPy arrays and on tracers.
                for code, label in enumerate(self.array if y.dtype.kind in "Mm" else self.labels):
                    codes = codes + (code + 1) * (y == label)
        except TypeError as error:
            raise TypeError(f"{name} must be {rule}: {error}") from error
        return codes, checks.require(name, rule, (codes >= 0) | ~has_weight, y)


def find_classes(
    loss: ClassificationLoss, y: Any, has_weight: Any, on_host: bool
) -> tuple[ClassificationLoss, Classes]:
    """The loss, which now knows the number of classes, and the classes. A JAX array must hold codes already."""
    if is_multilabel(loss):
        return loss, Classes.of(np.array([0, 1], bool if on_host and y.dtype == bool else int))
    if not is_addressable(y):
        return loss, _codes_as_classes(loss.n_labels or loss.n_scores)
    labels = checks.distinct("y", y, has_weight if is_addressable(has_weight) else None)
    are_numbers = labels.dtype.kind in "biuf"

    # Codes: some classes may be absent.
    if are_numbers and loss.n_labels is None and not on_host:
        largest_code = int(np.clip(labels.max(), 0, len(y)))
        loss = _softmax_for(largest_code + 1)
    if are_numbers and loss.n_labels is not None and (not on_host or loss.admits(labels.astype(float)).all()):
        if on_host and np.array_equal(labels, np.arange(loss.n_labels)):
            # These keep their dtype, such as bool.
            return loss, Classes.of(labels)
        return loss, _codes_as_classes(loss.n_labels)

    # Other labels: every class must be present.
    if labels.dtype.kind == "f" and not np.all(_is_integer(labels)):
        is_ignored = ~np.isin(y, labels)
        checks.require("y", f"a class label under {loss}, not a measurement", _is_integer(y) | is_ignored, y)
    if loss.n_labels is None:
        loss = _softmax_for(len(labels))
    if len(labels) == loss.n_labels:
        return loss, Classes.of(labels)
    if are_numbers:
        # They are neither codes nor a full set of labels; checking them as codes will name the first bad row.
        return loss, _codes_as_classes(loss.n_labels or 0)
    shown = ", ".join(map(repr, labels[:6].tolist())) + (", ..." if len(labels) > 6 else "")
    raise ValueError(f"{loss} needs {loss.n_labels} classes, but y has {len(labels)}: {shown}")


def _codes_as_classes(n_classes: int) -> Classes:
    return Classes.of(np.arange(n_classes))


def _is_integer(values: np.ndarray) -> Any:
    return np.isfinite(values) & (values == values.round())


def _softmax_for(n_classes: int) -> ClassificationLoss:
    if n_classes < 2:
        raise ValueError("y has only one class; if others exist, pass softmax(n_classes) and codes from 0")
    loss = softmax(n_classes)
    assert isinstance(loss, ClassificationLoss)
    return loss
