"""Cross-validation schemes, which divide rows into training and test sets."""

import abc
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import checks, settings
from jaxens.core.checks import ArrayLike
from jaxens.core.numerics import sharded
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import Spec, is_traced, static
from jaxens.core.settings import Number
from jaxens.sampling._draws import choose
from jaxens.sampling._units import Units


class Folds(NamedTuple):
    """The training and test sets of each fold, as row weights. It unpacks as `train, test`.

    Attributes:
        train: Weights of shape `(n_folds, n)`, which are 0 for the rows that a fold does not train on.
        test: Weights of shape `(n_folds, n)`, which are 0 for the rows that a fold does not test on.
    """

    train: Array
    test: Array


class FoldScheme(Spec, abc.ABC):
    """A rule for dividing rows. Calling it is `split` with this scheme."""

    def count_folds(self) -> int:
        return int(getattr(self, "n_folds", 1))

    @property
    @abc.abstractmethod
    def min_units(self) -> int:
        """The fewest rows or groups of positive weight that can be divided."""

    @abc.abstractmethod
    def divide(self, key: Array, units: Units, strata: Array | None) -> Folds:
        """The folds, for checked arguments."""

    def __call__(
        self,
        key: Array,
        n: int,
        weights: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        strata: ArrayLike | None = None,
    ) -> Folds:
        if isinstance(self, GroupKfold) and groups is None:
            raise ValueError(f"{self} needs groups")
        if isinstance(self, StratifiedKfold) != (strata is not None):
            raise ValueError("strata, usually the class labels, and stratified_kfold() must be given together")
        units = Units.from_user(n, weights, groups)
        n_units = n if is_traced(units.count) else int(units.count)
        if n_units < self.min_units:
            what = "rows" if groups is None else "groups"
            raise ValueError(f"{self} needs at least {self.min_units} {what} of positive weight, got {n_units}")
        stratum_codes = checks.codes("strata", strata, n, checks.known(units.weights) > 0)
        return self._compiled_divide(key, units, stratum_codes)

    @bounded_jit
    def _compiled_divide(self, key: Array, units: Units, strata: Array | None) -> Folds:
        return self.divide(key, units, strata)


class Holdout(FoldScheme):
    fraction: Array

    @property
    def min_units(self) -> int:
        return 2

    def divide(self, key: Array, units: Units, strata: Array | None) -> Folds:
        units = units.at_rows_if_sharded()
        held_out = choose(key, units, count_held_out(self.fraction, units.count))
        return Folds(units.reweight(~held_out)[None], units.reweight(held_out)[None])


def count_held_out(fraction: Array, n_units: Array) -> Array:
    """Rounded, with at least one unit on each side."""
    return jnp.clip(jnp.round(fraction * n_units.astype(float)).astype(jnp.int32), 1, n_units - 1)


class Partition(FoldScheme):
    """Every row is tested in exactly one fold."""

    n_folds: int = static()

    @property
    def min_units(self) -> int:
        return self.n_folds

    def _assign(self, units: Units, order: Array, fold_in_order: Array) -> Folds:
        """The folds in which unit `order[i]` is tested in fold `fold_in_order[i]`."""
        fold = sharded.scatter(jnp.zeros_like(order), order, fold_in_order, "set")
        return _from_ids(units.for_rows(fold), self.n_folds, units.weights)


class Kfold(Partition):
    shuffle: bool = static(default=True)

    def divide(self, key: Array, units: Units, strata: Array | None) -> Folds:
        if self.shuffle:
            units = units.at_rows_if_sharded()
            return self._assign(units, units.order_by(units.random_bits(key)), units.index % self.n_folds)
        return self._assign(units, units.index, _consecutive_blocks(units, self.n_folds))


class StratifiedKfold(Partition):
    def divide(self, key: Array, units: Units, strata: Array | None) -> Folds:
        assert strata is not None
        units = units.at_rows_if_sharded()
        order = units.order_by(units.largest(strata), units.random_bits(key))
        return self._assign(units, order, units.index % self.n_folds)


class GroupKfold(Partition):
    def divide(self, key: Array, units: Units, strata: Array | None) -> Folds:
        # Assigning the heaviest first, to folds 0, 1, ..., 1, 0 and so on, evens out the folds' weights.
        cycle_position = units.index % (2 * self.n_folds)
        order = units.order_by(-units.total_weights(), units.random_bits(key))
        fold_in_order = jnp.minimum(cycle_position, 2 * self.n_folds - 1 - cycle_position)
        return self._assign(units, order, fold_in_order)


class FoldIds(FoldScheme):
    """Folds that the user gives as each row's fold id, with -1 for a row that is never tested."""

    ids: ArrayLike
    n_folds: int = static()

    @property
    def min_units(self) -> int:
        return 1

    def divide(self, key: Array, units: Units, strata: Array | None) -> Folds:
        return _from_ids(checks.column("folds", self.ids, units.size), self.n_folds, units.weights)


class ForwardFolds(FoldScheme):
    n_folds: int = static()
    gap: int = static(default=0)

    @property
    def min_units(self) -> int:
        return (self.n_folds + 1) * self.gap + 1 if self.gap else self.n_folds + 1

    def divide(self, key: Array, units: Units, strata: Array | None) -> Folds:
        # The axes are (folds, units or rows).
        block = _consecutive_blocks(units, self.n_folds + 1)[None]
        test_block = jnp.arange(1, self.n_folds + 1)[:, None]
        is_tested = units.for_rows(block[0])[None] == test_block
        test = jnp.where(is_tested, units.weights[None], 0)
        n_train_units = jnp.sum(block < test_block, 1, keepdims=True) - self.gap
        is_in_train_unit = units.unit_of_row[None] < n_train_units
        # An earlier group may still have rows after the test block begins.
        precedes_test = units.index[None] < jnp.argmax(test > 0, 1)[:, None]
        train = jnp.where(is_in_train_unit & precedes_test, units.weights[None], 0)
        return Folds(train, test)


def holdout(*, fraction: Number = 0.2) -> FoldScheme:
    """A single random split into a training set and a test set.

    Args:
        fraction: The fraction of the rows or groups to test on, strictly between 0 and 1. Their number is rounded, and
            each side gets at least one. As a learner's `folds`, it is stratified by class or event.

    Returns:
        A fold scheme for `split`, or for a learner's `folds` argument. It makes one fold.

    Example:
        >>> train, test = je.sampling.split(jax.random.key(0), je.sampling.holdout(fraction=0.3), 10)
        >>> train.shape, float(train.sum()), float(test.sum())
        ((1, 10), 7.0, 3.0)
    """
    return Holdout(settings.proper_fraction("fraction", fraction))


def kfold(*, n_folds: int = 5, shuffle: bool = True) -> FoldScheme:
    """K-fold cross-validation, with equally many rows or groups in each fold, to within one.

    Args:
        n_folds: The number of folds, at least 2.
        shuffle: Whether to assign the rows or groups at random. Otherwise each fold tests a consecutive block.

    Returns:
        A fold scheme for `split`, or for a learner's `folds` argument. It tests every row exactly once.

    Example:
        >>> folds = je.sampling.split(jax.random.key(0), je.sampling.kfold(n_folds=2, shuffle=False), 5)
        >>> folds.test.astype(int).tolist()
        [[1, 1, 1, 0, 0], [0, 0, 0, 1, 1]]
    """
    return Kfold(settings.count("n_folds", n_folds, least=2), settings.flag("shuffle", shuffle))


def stratified_kfold(*, n_folds: int = 5) -> FoldScheme:
    """K-fold cross-validation that spreads each stratum evenly over random folds.

    `split` needs `strata` with this scheme, and they are usually the class labels. A group whose rows are in several
    strata counts in the last of them, in sorted order.

    Args:
        n_folds: The number of folds, at least 2.

    Returns:
        A fold scheme for `split`, or for a learner's `folds` argument. It tests every row exactly once.

    Example:
        >>> y = np.array([0, 0, 0, 0, 1, 1])
        >>> folds = je.sampling.split(jax.random.key(0), je.sampling.stratified_kfold(n_folds=2), 6, strata=y)
        >>> folds.test[:, y == 1].sum(1).tolist()
        [1.0, 1.0]
    """
    return StratifiedKfold(settings.count("n_folds", n_folds, least=2))


def group_kfold(*, n_folds: int = 5) -> FoldScheme:
    """K-fold cross-validation over whole groups, with about equal weight in each fold.

    `split` needs `groups` with this scheme. `kfold` also keeps groups whole, but balances their number instead.

    Args:
        n_folds: The number of folds, from 2 to the number of groups.

    Returns:
        A fold scheme for `split`, or for a learner's `folds` argument. It tests every row exactly once.

    Example:
        >>> groups = list("abbcccdddd")
        >>> folds = je.sampling.split(jax.random.key(0), je.sampling.group_kfold(n_folds=2), 10, groups=groups)
        >>> folds.test.sum(1).tolist()
        [5.0, 5.0]
    """
    return GroupKfold(settings.count("n_folds", n_folds, least=2))


def forward_folds(*, n_folds: int = 5, gap: int = 0) -> FoldScheme:
    """Time series cross-validation with an expanding window, for rows that are in time order.

    The rows or groups are cut into `n_folds + 1` consecutive blocks. Each block but the first is tested, after training
    on what precedes it.

    Args:
        n_folds: The number of folds, at least 1.
        gap: How many rows or groups to drop from the end of each training set, 0 or more.

    Returns:
        A fold scheme for `split`, or for a learner's `folds` argument. It never tests the first block.

    Example:
        >>> train, test = je.sampling.split(jax.random.key(0), je.sampling.forward_folds(n_folds=2, gap=1), 6)
        >>> train.astype(int).tolist()
        [[1, 0, 0, 0, 0, 0], [1, 1, 1, 0, 0, 0]]
        >>> test.astype(int).tolist()
        [[0, 0, 1, 1, 0, 0], [0, 0, 0, 0, 1, 1]]
    """
    return ForwardFolds(settings.count("n_folds", n_folds), settings.count("gap", gap, least=0))


def as_scheme(folds: FoldScheme | int | ArrayLike) -> FoldScheme:
    """A scheme, from a scheme, a count or each row's fold id."""
    if isinstance(folds, FoldScheme):
        return folds
    if np.ndim(folds) == 0:
        return kfold(n_folds=settings.count("folds", folds, least=2))
    if is_traced(folds):
        raise TypeError("folds fixes a shape, so fold ids cannot be traced")
    ids = np.asarray(checks.column("folds", folds, len(np.asarray(folds))))
    if not _are_fold_ids(ids):
        raise ValueError("folds must hold every whole number from 0 to its largest, and otherwise only -1")
    return FoldIds(ids.astype(np.int32), int(ids.max()) + 1)


def split(
    key: Array,
    folds: FoldScheme | int | ArrayLike,
    n: int,
    weights: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    strata: ArrayLike | None = None,
) -> Folds:
    """Divide `n` rows into training and test sets, as row weights.

    Args:
        key: A JAX random key.
        folds: A scheme such as `kfold()`; a number of shuffled folds, at least 2; or an array of shape `(n,)` with each
            row's fold id from 0, and -1 for a row that is never tested. Fold ids take no `groups` or `strata`.
        n: The number of rows.
        weights: The rows' own weights, of shape `(n,)` and not negative. By default they are all 1. In a fold, a row
            has all of its weight on one side, or none.
        groups: Labels of shape `(n,)`. Rows with the same label are never on opposite sides of a fold.
        strata: Labels of shape `(n,)`, usually the classes. Give them if and only if the scheme is `stratified_kfold`.

    Returns:
        The weights `train` and `test`, each of shape `(n_folds, n)`.

    Example:
        >>> train, test = je.sampling.split(jax.random.key(0), je.sampling.kfold(n_folds=4), 100)
        >>> test.sum(1).tolist()
        [25.0, 25.0, 25.0, 25.0]
    """
    scheme = as_scheme(folds)
    if isinstance(scheme, FoldIds) and (groups is not None or strata is not None):
        raise ValueError("fold ids already place every row, so groups and strata do not apply")
    return scheme(key, n, weights, groups=groups, strata=strata)


def _are_fold_ids(ids: np.ndarray) -> bool:
    if ids.dtype.kind not in "iu":
        return False
    n_folds = max(ids.max(), 0) + 1
    return n_folds <= len(ids) and np.array_equal(np.unique(ids[ids != -1]), np.arange(n_folds))


def _from_ids(ids: Array, n_folds: int, weights: Array) -> Folds:
    is_tested = ids[None] == jnp.arange(n_folds)[:, None]
    return Folds(jnp.where(is_tested, 0, weights[None]), jnp.where(is_tested, weights[None], 0))


def _consecutive_blocks(units: Units, n_blocks: int) -> Array:
    """Each unit's block. If the units do not divide evenly, the first blocks hold one more."""
    size, n_larger = jnp.divmod(units.count, n_blocks)
    is_in_larger = units.index < n_larger * (size + 1)
    block_if_larger = units.index // (size + 1)
    block_if_smaller = (units.index - n_larger) // jnp.maximum(size, 1)
    return jnp.where(is_in_larger, block_if_larger, block_if_smaller)
