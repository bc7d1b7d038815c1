"""Categories of many levels as numbers: the mean gradient of each level's other rows."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.capabilities import Capabilities
from jaxens.core.constraints import Constraints, MayUndoConstraints
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.kinds import MAX_LEVELS, Column, checked_columns
from jaxens.core.learner import Learner, checked_learner, prepare
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import check_indices, check_width, divide, matmul
from jaxens.core.numerics.derivatives import gradient
from jaxens.core.numerics.segments import Row
from jaxens.core.numerics.sums import segment_totals, weighted, weighted_mean_or_zero
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Struct, static
from jaxens.core.settings import Number
from jaxens.core.walk import Part
from jaxens.sampling._folds import Kfold
from jaxens.sampling._units import Units
from jaxens.transforms.transform import FittedTransform, Transform


class Encoding(Struct):
    """The first score's number takes the place of each of `columns`, and those of any others follow all the columns.

    Attributes:
        columns: Positions in `X`. An unused entry is `n_features`.
        means: (columns, 1 + levels, scores), with missing values first.
    """

    columns: Array
    means: Array
    n_features: int = static()

    def _check_loaded(self) -> None:
        check_indices("the encoded columns", self.columns, self.n_features + 1)

    def codes(self, X: Array) -> Array:
        check_width(X, self.n_features)
        values = X.at[:, self.columns].get(mode="fill", fill_value=jnp.nan).T
        return jnp.where((values >= 0) & (values < self.means.shape[1] - 1), values + 1, 0).astype(jnp.int32)

    @bounded_jit
    def __call__(self, X: Array) -> Array:
        return self.with_numbers(X, jnp.take_along_axis(self.means, self.codes(X)[..., None], 1))

    @bounded_jit
    def with_numbers(self, X: Array, numbers: Array) -> Array:
        """`X` with `numbers` (columns, rows, scores) in it."""
        numbers = numbers.swapaxes(0, 1)
        replaced = X.at[:, self.columns].set(numbers[..., 0], mode="drop")
        return jnp.concatenate([replaced, numbers[..., 1:].reshape(len(X), numbers.shape[1] * self.n_extra)], 1)

    @property
    def n_extra(self) -> int:
        return self.means.shape[-1] - 1

    @property
    def sources(self) -> Array:
        """For each column of the result, the one that it came from."""
        extra = jnp.repeat(jnp.minimum(self.columns, self.n_features - 1), self.n_extra)
        return jnp.append(jnp.arange(self.n_features), extra)


class FittedTargetEncode(Struct):
    """`encoding` is None if no column had enough levels."""

    encoding: Encoding | None
    params: PyTree


class TargetEncode(Transform, MayUndoConstraints):
    categorical: tuple[Column, ...] | None = static(default=None)
    min_levels: int = static(default=32)
    folds: int = static(default=5)
    level_smoothing: Array | float = 10.0

    @property
    def capabilities(self) -> Capabilities:
        return self.learner.capabilities.replace(combines_members=False, shards_rows=False, uses_all_levels=True)

    def _chosen(self, data: Data) -> np.ndarray:
        """Which of the user's columns to encode, or may have to."""
        return np.array(data.column_kinds.n_levels) >= self.min_levels

    def _undecided(self, data: Data) -> np.ndarray:
        """Those of them whose levels must be counted first: a traced column is taken to have `MAX_LEVELS`."""
        return self._chosen(data) & (np.array(data.column_kinds.n_levels) == MAX_LEVELS) & (self.min_levels > 1)

    def _is_encoded(self, data: Data) -> Array:
        """Which columns of `X` to encode. A refit keeps the choice of the first fit, though not its numbers."""
        if self._earlier_setup is not None:
            return jnp.zeros(data.X.shape[1], bool).at[self._earlier_setup.state.columns].set(True, mode="drop")
        kinds = data.column_kinds
        is_chosen = kinds.for_selected_columns(self._chosen(data))
        if not self._undecided(data).any():
            return is_chosen
        is_undecided = kinds.for_selected_columns(self._undecided(data))
        columns = jnp.flatnonzero(is_undecided, size=min(self._undecided(data).sum(), len(is_undecided)))
        # Rows of weight 0 count, since they are copies of others, or are left out of this fit only.
        n_levels = jnp.zeros(len(is_chosen), jnp.int32).at[columns].set(jax.vmap(_count_levels, 1)(data.X[:, columns]))
        return is_chosen & (kinds.selected_levels > 0) & (~is_undecided | (n_levels >= self.min_levels))

    def _constraint_warning(self, members: Constraints) -> str | None:
        kinds = members.kinds
        for position, n_levels in enumerate(kinds.n_levels):
            if position in members.signs and n_levels >= self.min_levels:
                name = position if kinds.names is None else kinds.names[position]
                return (
                    f"make column {name!r} numeric, or drop it from monotone: target_encode orders its levels by their "
                    "targets, so predictions will not follow the column's own order"
                )
        return None

    def _setup(self, key: Array, data: Data, loss: Loss) -> FittedTransform:
        if not self._chosen(data).any():
            return FittedTransform()
        encoding, _ = self._encode(key, data, loss)
        return FittedTransform(encoding, uses_targets=True)

    def transform(self, state: Encoding | None, X: Array) -> Array:
        return X if state is None else state(X)

    def _training_data(self, key: Array, fitted: FittedTransform, data: Data, loss: Loss) -> Data:
        """The training rows get their out-of-fold numbers, and the validation rows the encoding by all of them."""
        if fitted.state is None:
            return data
        encoding, out_of_fold = self._encode(key, data, loss)
        kinds = data.column_kinds
        undecided = self._undecided(data)
        kinds = kinds.replace(n_levels=tuple(np.where(self._chosen(data) & ~undecided, 0, kinds.n_levels).tolist()))
        if undecided.any():
            positions = kinds.for_selected_columns(np.arange(len(undecided)))
            is_numeric = self._is_encoded(data) | (kinds.selected_levels == 0)
            kinds = kinds.replace(is_encoded=jnp.zeros(len(undecided), bool).at[positions].set(is_numeric))
        encoded = data.map_features(encoding, kinds.select(encoding.sources) if encoding.n_extra else kinds)
        return encoded.replace(X=encoding.with_numbers(data.X, out_of_fold), validation=encoded.validation)

    @bounded_jit
    def _encode(self, key: Array, data: Data, loss: Loss) -> tuple[Encoding, Array]:
        """The encoding by all the rows, and each row's numbers from the folds that it is not in."""
        kinds, n_features = data.column_kinds, data.X.shape[1]
        chosen = self._chosen(data)
        columns = jnp.flatnonzero(self._is_encoded(data), size=min(chosen.sum(), n_features), fill_value=n_features)
        n_codes = 1 + max(kinds.n_levels)
        blank = Encoding(columns, jnp.zeros((len(columns), n_codes, 1)), n_features)
        test = Kfold(self.folds).divide(key, Units.of(data.weights, data.groups), None).test
        fold = jnp.where(data.weights > 0, test.argmax(0), self.folds)
        terms = weighted(
            jnp.pad(_negative_gradients(data, loss), [(0, 0), (1, 0)], constant_values=1), data.weights_with_curvature()
        )

        def encode_column(codes: Array) -> tuple[Array, Array]:
            sums = segment_totals(terms, jnp.minimum(fold, self.folds - 1) * n_codes + codes, self.folds * n_codes)
            # The last row leaves no fold out. Subtracting a fold from the total would leave a trace of it.
            outside_fold = matmul(1 - jnp.eye(self.folds + 1, self.folds), sums.reshape(self.folds, -1))
            outside_fold = outside_fold.reshape(self.folds + 1, n_codes, -1)
            means = divide(outside_fold[..., 1:], outside_fold[..., :1] + self.level_smoothing)
            return means[-1], means[fold, codes]

        def encode_uncounted_column(codes: Array) -> tuple[Array, Array]:
            """A code that no row has is no level, and so is a missing value."""
            means, numbers = encode_column(codes)
            is_seen = jnp.zeros(n_codes, bool).at[codes].set(True)
            return jnp.where(is_seen[:, None], means, means[:1]), numbers

        encode = encode_uncounted_column if MAX_LEVELS in kinds.n_levels else encode_column
        means, numbers = lax.map(encode, blank.codes(data.X))
        if self._earlier_setup is not None:
            factors = _scale_ratios(self._earlier_setup.state.means, means, blank.codes(data.X), data.weights)
            means, numbers = means * factors, numbers * factors
        if loss.n_scores > 1:
            # An unused entry still adds columns, which must not tell the folds apart.
            is_used = (columns < n_features)[:, None, None]
            means, numbers = jnp.where(is_used, means, 0), jnp.where(is_used, numbers, 0)
        return blank.replace(means=means), numbers

    def fit_predict(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[PyTree, Array]:
        if self._chosen(data).any():
            # The inner learner's own predictions would be from the out-of-fold numbers.
            return Learner.fit_predict(self, key, prepared, data, loss)
        return super().fit_predict(key, prepared, data, loss)

    def warm_start_from(self, earlier: Learner, params: FittedTargetEncode) -> tuple[Learner, Learner]:
        """Refused, since the earlier fit's out-of-fold numbers are not kept."""
        return Learner.warm_start_from(self, earlier, params)

    # With nothing to encode, members can share the inner learner's preparation.

    def prepare(self, data: Data) -> PyTree:
        return None if (self._chosen(data) & ~self._undecided(data)).any() else self.learner.prepare(data)

    def _select_columns(self, prepared: PyTree, columns: Array, narrowed: Data) -> PyTree:
        return None if prepared is None else self.learner._select_columns(prepared, columns, narrowed)

    def _inner_prepared(self, fitted: FittedTransform, prepared: PyTree, transformed: Data) -> PyTree:
        if fitted.state is None:
            return prepared
        own = prepare(self.learner, transformed)
        if prepared is None or _layout(own) != _layout(prepared):
            return own
        encodes_any = (fitted.state.columns < fitted.state.n_features).any()
        return jax.tree.map(partial(jnp.where, encodes_any), own, prepared)

    def _track_columns(self, fitted: FittedTransform, inner: Part, n_columns: int) -> Part:
        if fitted.state is None:
            return inner
        return inner.with_columns_from(fitted.state.sources)._replace(changed_by=self)

    def _pack(self, fitted: FittedTransform, inner_params: PyTree) -> FittedTargetEncode:
        return FittedTargetEncode(fitted.state, inner_params)

    def _unpack(self, params: FittedTargetEncode) -> FittedTransform:
        return FittedTransform(params.encoding, params.params, uses_targets=params.encoding is not None)


def _scale_ratios(former: Array, means: Array, codes: Array, weights: Array) -> Array:
    """(columns, 1, scores): what gives a refit's numbers the size of the `former` ones, which set the thresholds."""

    def size(table: Array) -> Array:
        of_rows = jnp.take_along_axis(table, codes[..., None], 1).swapaxes(0, 1)
        return weighted_mean_or_zero(jnp.abs(of_rows), weights)[:, None]

    return jnp.where(size(former) > 0, divide(size(former), size(means)), 1)


def _count_levels(codes: Array) -> Array:
    slots = jnp.where(codes >= 0, codes, MAX_LEVELS).astype(jnp.int32)
    return jnp.zeros(MAX_LEVELS, bool).at[slots].set(True, mode="drop").sum(dtype=jnp.int32)


def _layout(tree: PyTree) -> PyTree:
    return jax.tree.flatten(jax.tree.map(jnp.shape, tree))


def _negative_gradients(data: Data, loss: Loss) -> Array:
    """(rows, scores): each row's negative gradient at the best constant."""
    data, loss = data.uncoupled(loss)
    start = data.best_constant(loss)
    slope = partial(gradient, loss, smooth=loss.traits.smooth)
    return -jax.vmap(lambda row: slope(row.score(start), row.y))(Row(data.y, data.offset)).reshape(len(data.X), -1)


@factory
def target_encode(
    learner: Learner,
    *,
    categorical: Sequence[Column] | None = None,
    min_levels: int = 32,
    folds: int = 5,
    level_smoothing: Number = 10.0,
) -> Learner:
    """Fit `learner` with each category of many levels replaced by its level's mean gradient, one column for each score.

    A level's number is `sum(-w * g) / (sum(w) + level_smoothing)` over its rows, where `g` is the gradient at the best
    constant. Under squared error, that is proportional to the level's shrunken mean target less the overall mean.

    A training row's number comes from the other folds, which keep `groups` whole, so it never holds its own target.

    Under `jit` the levels are counted as the fit runs, so the same columns are encoded. If the loss has several scores,
    a column that is then left as it is still adds columns of zeros, which change a learner's random draws.

    Args:
        learner: What to fit.
        categorical: Names or positions of numeric columns that hold categories, as in `tree`.
        min_levels: Categorical columns with fewer levels are left as they are.
        folds: How many folds the training rows' numbers are cross-fitted over.
        level_smoothing: Each level is shrunk towards the whole as by this many more rows.

    Returns:
        A learner whose parameters hold those of `learner` as `params`.

    References:
        Micci-Barreca (2001). A preprocessing scheme for high-cardinality categorical attributes in classification and
        prediction problems. SIGKDD Explorations 3.
    """
    return TargetEncode(
        checked_learner(learner),
        settings.optional(checked_columns, "categorical", categorical),
        settings.count("min_levels", min_levels),
        settings.count("folds", folds, least=2, most=10**4),
        settings.non_negative("level_smoothing", level_smoothing),
    )
