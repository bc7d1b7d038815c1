"""The base class of learners that wrap one other."""

import dataclasses
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.learner import Learner, checked_learner, prepare, warm_start
from jaxens.core.loss import Loss
from jaxens.core.messages import warn
from jaxens.core.pytree import PyTree, Struct, as_arrays, is_built_in, snake_case_name, static
from jaxens.core.refitting import Refitting, refit_params
from jaxens.core.walk import Part


class FittedTransform(Struct):
    """The parameters of a `Transform` that writes `setup` or `transform`.

    Attributes:
        state: What `setup` returned.
        params: The inner learner's parameters.
        is_categorical: The columns that a `columnwise` transform passes by, or None if there are none.
        uses_targets: Whether `setup` read the targets.
    """

    state: PyTree = None
    params: PyTree = None
    is_categorical: Array | None = None
    uses_targets: bool = static(default=False)


class Transform(Learner):
    """The base class of a learner that wraps one other, in the field `learner`.

    With no methods written, a subclass is that learner in every respect. Write `setup` and `transform` to change the
    features, for training, validation and prediction alike. `model.params` then has `state` and the inner `params`.

    A subclass may also override `fit` and `predict`, to change the targets for example. It then gives up whatever those
    could make untrue, such as offsets and out-of-bag predictions.

    Attributes:
        learner: The learner that is fitted.
        columnwise: Set this class attribute to True if `transform` gives the same columns in the same order, each a
            function of itself alone, perhaps followed by more such sets, as in `hstack([imputed, isnan(X)])`. The first
            set then keeps its names, its categorical columns pass through unchanged, and SHAP values add up by
            original column. Otherwise the inner learner sees numeric columns with no names.

    Example:
        >>> class Centre(je.Transform):
        ...     columnwise = True
        ...     def setup(self, key, data):
        ...         return jnp.average(data.X, axis=0, weights=data.weights)
        ...     def transform(self, means, X):
        ...         return X - means[None]
        >>> X, y = np.array([[1.0], [3.0]]), np.array([5.0, 7.0])
        >>> model = je.fit(jax.random.key(0), Centre(je.stump()), X, y)
        >>> model.params.state.tolist(), model(X).tolist()
        ([2.0], [5.0, 7.0])
    """

    learner: Learner
    # In a warm start, the setup of the earlier model, which the new rounds or members must share.
    _earlier_setup: FittedTransform | None = dataclasses.field(default=None, kw_only=True)

    columnwise: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checked_learner(self.learner)
        if "columnwise" in vars(self):
            raise TypeError("columnwise is a class attribute, not a field: write columnwise = True, with no annotation")

    def setup(self, key: Array, data: Data) -> PyTree:
        """Learn whatever `transform` needs. It runs once in each fit, so once for each member of an ensemble.

        Args:
            key: A random key, independent of the inner learner's.
            data: The training rows. Honour `data.weights`: rows of weight 0 are held out or out of bag.

        Returns:
            The state, as any pytree of arrays.
        """
        return None

    def transform(self, state: PyTree, X: Array) -> Array:
        """Make the inner learner's features, each row from that row alone.

        Args:
            state: What `setup` returned.
            X: Features of shape `(n, columns)`, with NaN for missing values and codes for categories.

        Returns:
            Features of shape `(n, new columns)`.
        """
        return X

    # The learner protocol, forwarded to the inner learner wherever that is sure to be right.

    @property
    def capabilities(self) -> Capabilities:
        capabilities = self.learner.capabilities
        if self._overrides("setup", "transform", "fit", "predict"):
            capabilities = capabilities.replace(allows_shifts=False, ignores_padding=False)
        if self._overrides("transform"):
            capabilities = capabilities.replace(combines_members=False)
        if self._overrides("fit", "predict"):
            capabilities = capabilities.replace(honours_offset=False, refits_leaves=False, uses_kernels=False)
        return capabilities

    def prepare(self, data: Data) -> PyTree:
        return None if self._overrides("transform") else self.learner.prepare(data)

    def fit(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
        fitted, arguments = self._inner_arguments(key, prepared, data, loss)
        return self._pack(fitted, self.learner.fit(*arguments))

    def predict(self, params: PyTree, X: Array) -> Array:
        fitted = self._unpack(params)
        return self.learner.predict(fitted.params, self._features(fitted, X))

    def predict_scores(self, params: PyTree, X: Array, loss: Loss) -> Array:
        if self._overrides("predict"):
            return super().predict_scores(params, X, loss)
        fitted = self._unpack(params)
        return self.learner.predict_scores(fitted.params, self._features(fitted, X), loss)

    def fit_predict(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[PyTree, Array]:
        if self._overrides("fit", "predict"):
            return super().fit_predict(key, prepared, data, loss)
        fitted, arguments = self._inner_arguments(key, prepared, data, loss)
        params, predictions = self.learner.fit_predict(*arguments)
        return self._pack(fitted, params), predictions

    def row_weights(self, key: Array, data: Data, loss: Loss) -> Array:
        if self._overrides("fit"):
            return data.weights
        own_key, inner_key = self._split_key(key)
        fitted = self._setup(own_key, data, loss)
        if fitted.uses_targets:
            # The setup has seen every row, whichever the inner learner then draws.
            return data.weights
        return self.learner.row_weights(inner_key, self._training_data(own_key, fitted, data, loss), loss)

    def check_weights(self, weights: Array, loss: Loss) -> None:
        self.learner.check_weights(weights, loss)

    def check_fit(self, params: PyTree, data: Data, loss: Loss) -> None:
        if not self._has_own_params:
            self.learner.check_fit(self._unpack(params).params, data, loss)

    def warm_start_from(self, earlier: Any, params: PyTree) -> tuple[Learner, Learner]:
        if self._has_own_params:
            raise TypeError(f"init cannot continue through {snake_case_name(self)}, which has its own fit and predict")
        fitted = self._unpack(params)
        continuing, combined = warm_start(self.learner, earlier.learner, fitted.params)
        resumed = self.replace(learner=continuing, _earlier_setup=fitted.replace(params=None))
        return resumed, self.replace(learner=combined)

    def _refit(self, key: Array, params: PyTree, data: Data, loss: Loss) -> PyTree:
        if self._has_own_params:
            return Learner._refit(self.replace(learner=_RefittingWithin(self.learner, params)), key, params, data, loss)
        fitted = self._unpack(params)
        # The setup is kept, since the inner learner's splits or parameters are in terms of it.
        resumed = self.replace(
            learner=Refitting(self.learner, fitted.params), _earlier_setup=fitted.replace(params=None)
        )
        return resumed.fit(key, None, data, loss)

    def _leaf_indices(self, params: PyTree, X: Array) -> Array:
        if self._has_own_params:
            return super()._leaf_indices(params, X)
        fitted = self._unpack(params)
        return self.learner._leaf_indices(fitted.params, self._features(fitted, X))

    def _predict_stack(self, stacked_params: PyTree, X: Array) -> Array:
        if self._predicts_as_inner:
            return self.learner._predict_stack(stacked_params, X)
        return super()._predict_stack(stacked_params, X)

    def _add_predictions(self, stacked_params: PyTree, factors: Array, start: Array, X: Array) -> Array:
        if self._predicts_as_inner:
            return self.learner._add_predictions(stacked_params, factors, start, X)
        return super()._add_predictions(stacked_params, factors, start, X)

    def _select_columns(self, prepared: PyTree, columns: Array, narrowed: Data) -> PyTree:
        if self._overrides("transform", "prepare"):
            return prepare(self, narrowed)
        return self.learner._select_columns(prepared, columns, narrowed)

    def _fit_with_row_weights(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[PyTree, Array]:
        if self._overrides("fit", "row_weights"):
            return super()._fit_with_row_weights(key, prepared, data, loss)
        fitted, arguments = self._inner_arguments(key, prepared, data, loss)
        params, weights = self.learner._fit_with_row_weights(*arguments)
        return self._pack(fitted, params), data.weights if fitted.uses_targets else weights

    def _unwrap(self, part: Part) -> Part | None:
        if self._overrides("predict", "predict_scores"):
            return None
        fitted = self._unpack(part.params)
        inner = part._replace(learner=self.learner, params=fitted.params, X=self._features(fitted, part.X))
        if fitted.uses_targets:
            inner = inner._replace(leaked_by=self)
        if self._overrides("fit"):
            inner = inner._replace(leaked_by=self, rows_changed_by=self)
        return self._track_columns(fitted, inner, part.X.shape[1])

    # What the library's own transforms override, to draw rows or to keep their stored form.

    def _setup(self, key: Array, data: Data, loss: Loss) -> FittedTransform:
        """All but the inner learner's parameters."""
        if self._earlier_setup is not None:
            return self._earlier_setup
        state = as_arrays(f"the state of {snake_case_name(self)}", self.setup(key, data))
        if is_built_in(type(self)):
            return FittedTransform(state)
        kinds, is_categorical = data.kinds, None
        if self.columnwise and kinds is not None and kinds.n_categorical:
            is_categorical = kinds.selected_levels > 0
        return FittedTransform(
            state, None, is_categorical, self._overrides("setup") and _reads_targets(self, key, data)
        )

    def _training_data(self, key: Array, fitted: FittedTransform, data: Data, loss: Loss) -> Data:
        """What the inner learner is fitted to."""
        if not self._overrides("transform"):
            return data
        if not self.columnwise and data.kinds is not None and data.kinds.n_categorical:
            warn(
                f"{snake_case_name(self)} turns categorical columns into plain numbers, their codes. Set columnwise = "
                "True on its class if it keeps the columns apart, or wrap it in target_encode(..., min_levels=1)."
            )
        transformed = data.map_features(partial(self._features, fitted))
        if not self.columnwise or data.kinds is None:
            return transformed
        kinds = data.kinds.with_numeric_after(transformed.X.shape[1] - data.X.shape[1])
        return transformed.map_features(lambda X: X, kinds)

    def _inner_prepared(self, fitted: FittedTransform, prepared: PyTree, transformed: Data) -> PyTree:
        # An overridden `fit` may have changed the features or the weights, from which a tree's bins were made.
        return prepare(self.learner, transformed) if self._overrides("transform", "fit") else prepared

    def _track_columns(self, fitted: FittedTransform, inner: Part, n_columns: int) -> Part:
        """Note on the inner part what became of the columns."""
        if not self._overrides("transform"):
            return inner
        if not self.columnwise:
            return inner._replace(changed_by=self, mixed_by=self)
        if inner.X.shape[1] > n_columns:
            inner = inner.with_columns_from(jnp.arange(inner.X.shape[1]) % n_columns)
        return inner._replace(changed_by=self)

    def _pack(self, fitted: FittedTransform, inner_params: PyTree) -> PyTree:
        """This learner's parameters."""
        return fitted.replace(params=inner_params) if self._overrides("setup", "transform") else inner_params

    def _unpack(self, params: PyTree) -> FittedTransform:
        return params if self._overrides("setup", "transform") else FittedTransform(params=params)

    def _split_key(self, key: Array) -> tuple[Array, Array]:
        """Its own key and the inner learner's. If it draws nothing, the inner one is fitted as it would be alone."""
        if not self._overrides("setup", "_training_data"):
            return key, key
        own_key, inner_key = jax.random.split(key)
        return own_key, inner_key

    # Helpers.

    def _inner_arguments(
        self, key: Array, prepared: PyTree, data: Data, loss: Loss
    ) -> tuple[FittedTransform, tuple[Array, PyTree, Data, Loss]]:
        """The setup, and the arguments of the inner learner's `fit`."""
        own_key, inner_key = self._split_key(key)
        fitted = self._setup(jax.random.clone(own_key), data, loss)
        transformed = self._training_data(own_key, fitted, data, loss)
        return fitted, (inner_key, self._inner_prepared(fitted, prepared, transformed), transformed, loss)

    def _features(self, fitted: FittedTransform, X: Array) -> Array:
        if not self._overrides("transform"):
            return X
        features = jnp.asarray(self.transform(fitted.state, X), X.dtype)
        if features.ndim < 2 or len(features) != len(X) or (self.columnwise and features.shape[1] % X.shape[1]):
            columns = f"a multiple of {X.shape[1]}" if self.columnwise else "columns"
            raise ValueError(
                f"the transform of {snake_case_name(self)} must give shape ({len(X)}, {columns}) here, but gave "
                f"{features.shape}"
            )
        if fitted.is_categorical is None:
            return features
        first_set = jnp.where(fitted.is_categorical[None], X, features[:, : X.shape[1]])
        return jnp.concatenate([first_set, features[:, X.shape[1] :]], 1)

    def _overrides(self, *methods: str) -> bool:
        return any(getattr(type(self), name) is not getattr(Transform, name) for name in methods)

    @property
    def _has_own_params(self) -> bool:
        """Whether its parameters may be of any form, so that the inner learner's cannot be found in them."""
        return self._overrides("fit") and self._overrides("predict")

    @property
    def _predicts_as_inner(self) -> bool:
        return not self._overrides("setup", "transform", "predict", "_unpack")


class _RefittingWithin(Refitting):
    """`params` are those of a user's transform, in any form. Unless they hold one fit of `learner`, it fits again."""

    def fit(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
        def fit_again() -> PyTree:
            return self.learner.fit(key, prepare(self.learner, data), data, loss)

        kind = type(jax.eval_shape(fit_again))
        nodes = jax.tree.leaves(self.params, is_leaf=lambda node: type(node) is kind)
        earlier = [node for node in nodes if type(node) is kind and isinstance(node, Struct)]
        return refit_params(self.learner, key, earlier[0], data, loss) if len(earlier) == 1 else fit_again()


def _reads_targets(transform: Transform, key: Array, data: Data) -> bool:
    """Whether `setup` does anything with `y`, or with the derivatives of a boosting round."""
    targets = {"y": data.y, "curvature": data.curvature, "line_search": data.line_search}
    jaxpr = jax.make_jaxpr(lambda targets: transform.setup(key, dataclasses.replace(data, **targets)))(targets).jaxpr
    used = {id(variable) for equation in jaxpr.eqns for variable in equation.invars} | set(map(id, jaxpr.outvars))
    return any(id(variable) in used for variable in jaxpr.invars)
