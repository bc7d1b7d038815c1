"""Any learner as a scikit-learn estimator."""

from typing import Any, Self

import jax
import numpy as np

from jaxens import losses
from jaxens.api.fit import fit
from jaxens.api.predict import predict_labels
from jaxens.core import checks
from jaxens.core.checks import ArrayLike
from jaxens.core.extras import needing
from jaxens.core.foreign_names import advice
from jaxens.core.learner import Learner
from jaxens.core.loss import ClassificationLoss, is_multilabel
from jaxens.core.pytree import Spec, brief
from jaxens.data.frames import is_frame
from jaxens.data.label_names import label_names_of, select_labels
from jaxens.data.labels import Classes
from jaxens.data.rows import RawRows
from jaxens.explain import gain_importance
from jaxens.factory_calls import call_that_makes
from jaxens.learners.linear import FittedLinear
from jaxens.losses._classification import Logistic, MultiLabel
from jaxens.recipes import gradient_boosting

with needing("sklearn", "jaxens.sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils import check_array, check_random_state, column_or_1d
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["Classifier", "Regressor"]

# Allows for shares that were computed in float32.
_SHARES_TOLERANCE = 1e-5


class _Estimator(BaseEstimator):
    def __init__(self, learner: Learner | None = None, *, loss: Any = None, random_state: Any = 0) -> None:
        self.learner = learner
        self.loss = loss
        self.random_state = random_state

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Get the estimator's parameters.

        Args:
            deep: Whether to include the arguments of the calls that made the learner and the loss, such as
                `learner__learning_rate` and `loss__delta`.

        Returns:
            A dict from each parameter's name to its value.
        """
        params = super().get_params(deep=False)
        if deep:
            params |= _nested_params("learner", self._learner) | _nested_params("loss", self.loss)
        return params

    def set_params(self, **params: Any) -> Self:
        """Set the estimator's parameters.

        Args:
            **params: New values, under the names that `get_params` gives. A nested name, such as `learner__max_depth`,
                makes the learner again with that setting.

        Returns:
            This estimator.
        """
        own = {name: value for name, value in params.items() if not name.startswith(("learner__", "loss__"))}
        super().set_params(**own)
        if changes := _under("learner", params):
            self.learner = _rebuild("learner", self._learner, changes)
        if changes := _under("loss", params):
            self.loss = _rebuild("loss", self.loss, changes)
        return self

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's `explain.gain_importance`, of shape `(n_features,)`. Only a model of trees has it."""
        check_is_fitted(self, "model_")
        try:
            return np.asarray(gain_importance(self.model_).values, float)
        except TypeError as error:
            raise AttributeError(f"feature_importances_ needs trees: {error}") from None

    @property
    def coef_(self) -> np.ndarray:
        """The slopes of `linear`, of shape `(n_features,)` or, for classes or several scores, a row for each score."""
        check_is_fitted(self, "model_")
        if not isinstance(self.model_.params, FittedLinear):
            raise AttributeError(f"coef_ needs linear(), but the model is of {brief(self.model_.learner)}")
        slopes = np.asarray(self.model_.params.coefficients, float).T
        if self.model_.levels:
            raise AttributeError("encode the categorical columns first: coef_ has no single slope to give for them")
        return np.atleast_2d(slopes) if isinstance(self, ClassifierMixin) else slopes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def _learner(self) -> Learner:
        return gradient_boosting() if self.learner is None else self.learner

    def _validate_X(self, X: ArrayLike, *, fitting: bool = False) -> ArrayLike:
        """A data frame is not converted to an array, so that it keeps its text and date columns."""
        if not fitting:
            check_is_fitted(self, "model_")
        return validate_data(self, X, reset=fitting, skip_check_array=is_frame(X), ensure_all_finite=False)

    def _validate_y(self, y: ArrayLike) -> np.ndarray:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        if isinstance(y, list | tuple) and np.ndim(y) == 1:
            # NumPy would turn a NaN among text labels into the text "nan".
            y = checks.rows("y", y, len(y))
        return np.asarray(check_array(y, ensure_2d=False, dtype=None, input_name="y"))

    def _validation_rows(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike, groups: Any) -> RawRows | None:
        if all(each is None for each in (X, y, sample_weight, groups)):
            return None
        if X is None or y is None:
            raise ValueError("validation rows need both X_val and y_val")
        X = validate_data(self, X, reset=False, skip_check_array=is_frame(X), ensure_all_finite=False)
        return RawRows(X, self._validate_y(y), _as_row_counts(sample_weight), groups=groups)

    def _fit(self, rows: RawRows, loss: Any, validation: RawRows | None) -> Self:
        if isinstance(self.random_state, int | np.integer):
            seed = self.random_state
        else:
            seed = check_random_state(self.random_state).randint(2**31)
        key = jax.random.key(seed)
        self.model_ = fit(key, self._learner, **rows._asdict(), loss=loss, validation=validation)
        return self


def _has_probabilities(classifier: "Classifier") -> bool:
    return not isinstance(classifier.loss, ClassificationLoss) or classifier.loss.predicts_probabilities


class Classifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier that fits any jaxens learner.

    `get_params` and `set_params` also reach the learner's settings, under names such as `learner__max_depth`.

    Args:
        learner: Any learner; `gradient_boosting()` by default.
        loss: A classification loss. By default it is `logistic()` for two classes and `softmax()` for more. Several
            labels a row need `logistic()`.
        class_weight: A factor on the weight of each class's rows, in training and validation: a dict from labels, or
            `"balanced"`, which gives every class the same total. With several labels a row, it is `"balanced"` or a
            list of dicts, and a row's factors are multiplied together.
        random_state: An int, which seeds the fit's key, or a NumPy `RandomState` or None, from which a seed is drawn.

    Attributes:
        model_: The fitted jaxens model. Its classes are positions in `classes_`.
        classes_: The sorted class labels, of shape `(n_classes,)`. Of two, the second is the positive class. With
            several labels a row, `(n_labels, 2)`: the 0 and 1 of each.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a data frame whose column names are all strings.

    Example:
        >>> from jaxens.sklearn import Classifier
        >>> X, y = np.arange(8.0)[:, None], ["low"] * 4 + ["high"] * 4
        >>> Classifier(je.stump()).fit(X, y).predict([[1.0], [6.0]]).tolist()
        ['low', 'high']
    """

    def __init__(
        self, learner: Learner | None = None, *, loss: Any = None, class_weight: Any = None, random_state: Any = 0
    ) -> None:
        super().__init__(learner, loss=loss, random_state=random_state)
        self.class_weight = class_weight

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        groups: ArrayLike = None,
        *,
        X_val: ArrayLike = None,
        y_val: ArrayLike = None,
        sample_weight_val: ArrayLike = None,
        groups_val: ArrayLike = None,
    ) -> Self:
        """Fit the learner.

        Args:
            X: A data frame, or an array of shape `(n, n_features)` with NaN for missing values.
            y: Class labels of shape `(n,)`, with at least two classes, or `(n, n_labels)` of 0 and 1.
            sample_weight: Row weights of shape `(n,)`. A weight of 3 means the row three times, and 0 means no row.
                Weights that add up to 1 are first scaled to a mean of 1.
            groups: Labels of shape `(n,)`, for rows that resampling and holdouts must keep together.
            X_val: Validation rows, for the loss history and for `patience`. A pipeline transforms them only if its
                `transform_input` names them.
            y_val: Their targets, which must come with them.
            sample_weight_val: Their weights.
            groups_val: Their groups, which are the queries under `lambdarank` and `ndcg`.

        Returns:
            This estimator, fitted.
        """
        label_names = label_names_of(y)
        X, y = self._validate_X(X, fitting=True), self._validate_labels(y)
        if y.ndim == 2:
            y_val = select_labels("y_val", y_val, label_names)
        validation = self._validation_rows(X_val, y_val, sample_weight_val, groups_val)
        # A class of weight 0 keeps its column, on which scikit-learn's meta-estimators rely.
        # The numbers of two labels' columns would look like two classes to its scorers.
        self.classes_ = np.unique(y) if y.ndim == 1 else np.tile(np.array([0, 1], y.dtype), (y.shape[1], 1))
        loss = self._loss_for(y)
        rows = RawRows(X, self._codes("y", y), _as_row_counts(sample_weight), groups=groups)
        if validation is not None:
            y_val = self._validate_labels(y_val)
            if y_val.shape[1:] != y.shape[1:]:
                raise ValueError(f"y_val must have as many columns as y, but they are {y_val.shape} and {y.shape}")
            validation = validation._replace(y=self._codes("y_val", y_val))
        if self.class_weight is not None:
            factors = self._class_factors(y, rows)
            rows, validation = _reweighted(rows, factors), validation and _reweighted(validation, factors)
        return self._fit(rows, loss, validation)

    def _validate_labels(self, y: ArrayLike) -> np.ndarray:
        labels = self._validate_y(y)
        check_classification_targets(labels)
        if labels.ndim == 1 or labels.shape[1] == 1:
            return np.asarray(column_or_1d(labels, warn=True))
        if not np.isin(labels, (0, 1)).all():
            raise ValueError("a y of several columns must hold 0 and 1; for more classes, use MultiOutputClassifier")
        return labels

    def _loss_for(self, y: np.ndarray) -> Any:
        loss, n_classes = self.loss, len(self.classes_)
        if y.ndim == 2:
            if not self._takes_several_labels:
                raise ValueError(f"use logistic(): y has several labels a row, which {loss} does not classify")
            return losses.logistic()
        if n_classes < 2:
            raise ValueError("y has only one class")
        if loss is None:
            loss = losses.logistic() if n_classes == 2 else losses.softmax(n_classes)
        elif hasattr(loss, "n_labels") and loss.n_labels is None:
            # This is `softmax()`, which has not counted its classes yet.
            loss = losses.softmax(n_classes)
        if getattr(loss, "n_labels", None) != n_classes:
            raise ValueError(f"y has {n_classes} classes, which {loss} does not classify")
        return loss

    @property
    def _takes_several_labels(self) -> bool:
        return self.loss is None or type(self.loss) in (Logistic, MultiLabel)

    def _codes(self, name: str, y: np.ndarray) -> np.ndarray:
        """Positions in `classes_`, or the 0 and 1 of several labels."""
        if y.ndim == 2:
            return y.astype(int)
        codes, _ = Classes.of(self.classes_).encode(name, y, np.ones(len(y), bool))
        checks.require(name, "one of the classes of y", np.isin(codes, np.arange(len(self.classes_))), y)
        return np.asarray(codes, int)

    def _class_factors(self, y: np.ndarray, rows: RawRows) -> np.ndarray:
        """What `class_weight` gives each class, (columns of y, classes)."""
        setting, classes = self.class_weight, self.classes_ if y.ndim == 1 else np.arange(2)
        columns = rows.y.reshape(len(y), -1).T
        if isinstance(setting, str) and setting == "balanced":
            weights, _ = checks.weights("sample_weight", rows.weights, len(y))
            totals = np.array([np.bincount(column, weights, len(classes)) for column in columns])
            equal_shares = totals.sum(1, keepdims=True) / np.count_nonzero(totals, axis=1, keepdims=True)
            return np.asarray(equal_shares / np.where(totals > 0, totals, equal_shares))
        dicts = setting if isinstance(setting, list) else [setting]
        if len(dicts) != len(columns) or not all(isinstance(each, dict) for each in dicts):
            raise ValueError(
                f'class_weight must be "balanced", a dict, or a list with a dict for each label, got {setting!r:.60}'
            )
        factors = np.array([_factors_of(each, classes.tolist()) for each in dicts], float)
        if not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"class_weight must be finite and not negative, got {setting!r:.60}")
        return factors

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict class labels.

        Args:
            X: A data frame, or an array of shape `(n, n_features)`, with the training columns in the same order.

        Returns:
            Labels from `classes_`, of shape `(n,)`, or with several labels a row `(n, n_labels)` of 0 and 1.
        """
        X = self._validate_X(X)
        codes = np.asarray(predict_labels(self.model_, X), int)
        return codes.astype(self.classes_.dtype) if codes.ndim == 2 else np.asarray(self.classes_[codes])

    @available_if(_has_probabilities)
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Predict class probabilities. This method does not exist under the `hinge` loss.

        Args:
            X: A data frame, or an array of shape `(n, n_features)`, with the training columns in the same order.

        Returns:
            Probabilities of shape `(n, n_classes)`, with one column for each of `classes_`. With several labels a
            row, each is that label's own probability.
        """
        X = self._validate_X(X)
        probabilities = np.asarray(self.model_(X), float)
        if probabilities.ndim == 1:
            return np.column_stack([1 - probabilities, probabilities])
        if is_multilabel(self.model_.loss):
            return probabilities
        # Probabilities from float32 add up to 1 only roughly in float64.
        return probabilities / probabilities.sum(1, keepdims=True)

    @available_if(lambda self: not _has_probabilities(self))
    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Predict margins. This method exists only under a loss with no probabilities, such as `hinge`.

        Args:
            X: A data frame, or an array of shape `(n, n_features)`, with the training columns in the same order.

        Returns:
            Scores of shape `(n,)`, which are positive for `classes_[1]`.
        """
        X = self._validate_X(X)
        return np.asarray(self.model_(X), float)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self._takes_several_labels
        return tags


class Regressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor that fits any jaxens learner.

    `get_params` and `set_params` also reach the learner's settings, under names such as `learner__max_depth`.

    Args:
        learner: Any learner; `gradient_boosting()` by default.
        loss: A regression loss; `squared_error()` by default. It determines what `predict` returns, such as several
            quantiles.
        random_state: An int, which seeds the fit's key, or a NumPy `RandomState` or None, from which a seed is drawn.

    Attributes:
        model_: The fitted jaxens model.
        n_features_in_: The number of columns seen in `fit`.
        feature_names_in_: Their names, if `X` was a data frame whose column names are all strings.

    Example:
        >>> from jaxens.sklearn import Regressor
        >>> X, y = np.arange(8.0)[:, None], [0.0] * 4 + [10.0] * 4
        >>> Regressor(je.stump()).fit(X, y).predict([[1.0], [6.0]]).round(2).tolist()
        [0.0, 10.0]
    """

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike = None,
        groups: ArrayLike = None,
        *,
        X_val: ArrayLike = None,
        y_val: ArrayLike = None,
        sample_weight_val: ArrayLike = None,
        groups_val: ArrayLike = None,
    ) -> Self:
        """Fit the learner.

        Args:
            X: A data frame, or an array of shape `(n, n_features)` with NaN for missing values.
            y: Targets of shape `(n,)`, or `(n, n_outputs)` if the loss takes several.
            sample_weight: Row weights of shape `(n,)`. A weight of 3 means the row three times, and 0 means no row.
                Weights that add up to 1 are first scaled to a mean of 1.
            groups: Labels of shape `(n,)`, for rows that resampling and holdouts must keep together.
            X_val: Validation rows, for the loss history and for `patience`. A pipeline transforms them only if its
                `transform_input` names them.
            y_val: Their targets, which must come with them.
            sample_weight_val: Their weights.
            groups_val: Their groups, which are the queries under `lambdarank` and `ndcg`.

        Returns:
            This estimator, fitted.
        """
        X = self._validate_X(X, fitting=True)
        y = self._validate_y(y).astype(float)
        self._is_column = y.shape[1:] == (1,)
        validation = self._validation_rows(X_val, y_val, sample_weight_val, groups_val)
        return self._fit(RawRows(X, y, _as_row_counts(sample_weight), groups=groups), self.loss, validation)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets.

        Args:
            X: A data frame, or an array of shape `(n, n_features)`, with the training columns in the same order.

        Returns:
            The loss's predictions. Their shape is `(n,)`, or `(n, n_outputs)` if `y` was two-dimensional or the loss
            predicts several values, such as quantiles.
        """
        X = self._validate_X(X)
        predictions = np.asarray(self.model_(X), float)
        return predictions[:, None] if self._is_column and predictions.ndim == 1 else predictions

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.loss is None
        return tags


def _as_row_counts(sample_weight: ArrayLike) -> np.ndarray | None:
    """Weights that add up to 1, as scikit-learn's AdaBoost passes, are shares of the rows: they get a mean of 1."""
    if sample_weight is None:
        return None
    weights: np.ndarray = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    are_shares = abs(weights.sum(dtype=float) - 1) < _SHARES_TOLERANCE and weights.min() >= 0
    return weights * np.count_nonzero(weights) if are_shares else weights


def _factors_of(class_weight: dict[Any, Any], labels: list[Any]) -> list[Any]:
    """scikit-learn's `compute_class_weight` looks up a label such as "1" as a number, and so does not find it."""
    # A fold may lack a class, so an unknown label is a mistake only if a class is left without a weight.
    unknown = [label for label in class_weight if label not in labels]
    if unknown and any(label not in class_weight for label in labels):
        raise ValueError(f"class_weight has {unknown[0]!r}, which is not one of the classes {labels!r:.200}")
    return [class_weight.get(label, 1) for label in labels]


def _reweighted(rows: RawRows, class_factors: np.ndarray) -> RawRows:
    """The rows, whose `y` holds codes, with their weights times the factors of their classes."""
    codes = rows.y.reshape(len(rows.y), -1)
    weights, _ = checks.weights("sample_weight", rows.weights, len(codes))
    return rows._replace(weights=weights * np.take_along_axis(class_factors.T, codes, 0).prod(1))


def _direct_params(value: Any) -> dict[str, Any]:
    """The arguments that made a learner, a loss or a fold scheme, or the entries of a list of learners."""
    if isinstance(value, list | tuple) and all(isinstance(each, Learner) for each in value):
        return {str(position): each for position, each in enumerate(value)}
    return call_that_makes(value).arguments if isinstance(value, Spec) else {}


def _nested_params(path: str, value: Any) -> dict[str, Any]:
    """The parameters at any depth inside `value`, under scikit-learn's names, which start with `path`."""
    params: dict[str, Any] = {}
    for name, child in _direct_params(value).items():
        child_path = f"{path}__{name}"
        params[child_path] = child
        params |= _nested_params(child_path, child)
    return params


def _full_name(path: str, value: Any, name: str) -> str:
    """The name of a setting that `value` or a learner that it wraps has. A fitted recipe is such a nesting."""
    own_name = name.split("__")[0]
    params, prefix = _direct_params(value), ""
    known = list(params)
    while own_name not in params:
        if "learner" not in params:
            invalid = f"{path}__{own_name}"
            raise ValueError(f"Invalid parameter {invalid!r}.{advice(own_name, known)} {path} has {known}.")
        params, prefix = _direct_params(params["learner"]), f"{prefix}learner__"
        known += [each for each in params if each not in known]
    return prefix + name


def _rebuild(path: str, value: Any, changes: dict[str, Any]) -> Any:
    """`value`, with `changes` to its nested parameters. Its factory is called again, and so checks the new settings."""
    params = _direct_params(value)
    changes = {_full_name(path, value, name): new for name, new in changes.items()}
    for name in params:
        params[name] = changes.get(name, params[name])
        if child_changes := _under(name, changes):
            params[name] = _rebuild(f"{path}__{name}", params[name], child_changes)
    return call_that_makes(value).factory(**params) if isinstance(value, Spec) else list(params.values())


def _under(name: str, params: dict[str, Any]) -> dict[str, Any]:
    """The parameters that are nested in `name`, without that prefix."""
    prefix = f"{name}__"
    return {each.removeprefix(prefix): value for each, value in params.items() if each.startswith(prefix)}
