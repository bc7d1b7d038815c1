"""The learner protocol."""

import abc
import operator
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import map_in_blocks, map_row_blocks
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.loss import Loss
from jaxens.core.mesh import by_row, varying_like
from jaxens.core.messages import warn
from jaxens.core.pytree import PyTree, Spec, brief, count_bytes, is_built_in

if TYPE_CHECKING:
    from jaxens.core.walk import Part


class Learner(Spec, abc.ABC):
    """A way to fit a model: an immutable pytree of settings, with pure methods.

    A subclass is a frozen dataclass. It writes `fit` and `predict`, and every other method has a default. Its fields
    can be traced and mapped over, unless they are marked `static()`. To wrap another learner, subclass `Transform`.

    Example:
        >>> class ShrunkMean(je.Learner):
        ...     prior_rows: float = 1.0
        ...     def fit(self, key, prepared, data, loss):
        ...         return data.weights @ data.y / (data.weights.sum() + self.prior_rows)
        ...     def predict(self, params, X):
        ...         return jnp.full(len(X), params)
        >>> X, y = np.zeros((3, 1)), np.array([2.0, 4.0, 6.0])
        >>> je.fit(jax.random.key(0), ShrunkMean(), X, y)(X[:1]).tolist()
        [3.0]
    """

    @abc.abstractmethod
    def fit(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
        """Fit to `data`. It must honour `data.weights`, since that is how ensembles resample rows.

        Args:
            key: A random key.
            prepared: What `prepare` returned for these features.
            data: The rows.
            loss: The loss to minimise. In a boosting round it is the squared error of the pseudo-residuals.

        Returns:
            The parameters, as any pytree of arrays.
        """

    @abc.abstractmethod
    def predict(self, params: PyTree, X: Array) -> Array:
        """Predict means, probabilities or quantiles, each from its own row only.

        Args:
            params: What `fit` returned.
            X: Features, of shape `(n, columns)`.

        Returns:
            Predictions of shape `(n,)`, or `(n, scores)` under a loss with several scores.
        """

    @property
    def capabilities(self) -> Capabilities:
        """What it supports. A subclass may set this as a class attribute."""
        return Capabilities()

    def prepare(self, data: Data) -> PyTree:
        """Do the work on the features, such as binning, that all the members of an ensemble can share.

        Learners that differ only in numeric settings share it too, so it must not depend on those.

        Args:
            data: The rows, with `y` set to None.

        Returns:
            Any pytree of arrays, which `fit` gets as `prepared`.
        """
        return None

    def predict_scores(self, params: PyTree, X: Array, loss: Loss) -> Array:
        """`predict` on the scale of the loss's scores, such as log odds. Override it to spare the link's rounding."""
        return loss.link(self.predict(params, X))

    def fit_predict(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[PyTree, Array]:
        """`fit`, and then `predict` on all of `data.X`. Override it if fitting finds those predictions anyway."""
        params = self.fit(key, prepared, data, loss)
        return params, predict_by_row(self, params, data.X)

    def row_weights(self, key: Array, data: Data, loss: Loss) -> Array:
        """The weights, of shape `(n,)`, that a fit with this key gives the rows. Those with 0 are out of bag."""
        return data.weights

    def check_weights(self, weights: Array, loss: Loss) -> None:
        """Before a fit that is not traced, warn if these row weights defeat the learner's settings."""

    def check_fit(self, params: PyTree, data: Data, loss: Loss) -> None:
        """After a fit that is not traced, warn or raise if it went wrong. `params` may be a stack of members."""

    def warm_start_from(self, earlier: Any, params: PyTree) -> tuple["Learner", "Learner"]:
        """Support `fit(..., init=model)`. By default it is refused.

        Args:
            earlier: The model's learner, which is of this class.
            params: The model's parameters.

        Returns:
            A learner whose `fit` continues from `params`, and the learner that describes the combined result.
        """
        raise TypeError(
            f"{brief(self)} has nothing to continue. init works with boosting, adaboost, bagging, forests and networks."
        )

    def _for_table(self, n_rows: int, n_columns: int, loss: Loss) -> "Learner":
        """For `fit`: the learner with any settings that follow the table's size and the loss."""
        return self

    def _refit(self, key: Array, params: PyTree, data: Data, loss: Loss) -> PyTree:
        """For `refit`: parameters for these rows, of the structure and shapes of `params`. By default, a new fit."""
        return self.fit(key, prepare(self, data), data, loss)

    @property
    def _refit_keeps_scores(self) -> bool:
        """Whether `_refit` goes on from the former scores, so that the targets must keep their origin."""
        return False

    def _leaf_indices(self, params: PyTree, X: Array) -> Array:
        """For `leaf_indices`: (trees, rows)."""
        raise TypeError(
            f"leaf_indices needs trees, alone or in forests, boosters and averages, but the model has {brief(self)}"
        )

    # Fast paths for the library's own learners. Each must give the result of its default here.

    def _predict_stack(self, stacked_params: PyTree, X: Array) -> Array:
        """`predict` for each of a stack of parameters: shape (members, rows, ...)."""
        return map_in_blocks(lambda params: self.predict(params, X), stacked_params, 8 * count_bytes(X))

    def _add_predictions(self, stacked_params: PyTree, factors: Array, start: Array, X: Array) -> Array:
        """`start` plus each member's predictions times its factor, in order. A factor of 0 leaves a member out.

        `factors` is (rounds, members of a round), and a round's members predict equal parts of `start`.
        """

        def of_block(X: Array) -> Array:
            predictions = self._predict_stack(stacked_params, X).reshape(*factors.shape, len(X), -1)
            steps = jnp.where(factors[..., None, None] == 0, jnp.nan_to_num(predictions), predictions)
            steps = (steps * factors[..., None, None]).swapaxes(1, 2).reshape(len(factors), len(X), *start.shape)
            first = jnp.broadcast_to(start.astype(jnp.result_type(start, steps)), steps.shape[1:])
            total, _ = lax.scan(lambda so_far, step: (so_far + step, None), varying_like(first, steps), steps)
            return total

        return map_row_blocks(of_block, X, len(factors) * start.size)

    def _select_columns(self, prepared: PyTree, columns: Array, narrowed: Data) -> PyTree:
        """What `prepare` gives for `narrowed`, the data with only the given columns."""
        return prepare(self, narrowed)

    def _fit_with_row_weights(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[PyTree, Array]:
        """`fit` and `row_weights`, for which a resampling learner need draw only once."""
        return self.fit(key, prepared, data, loss), self.row_weights(jax.random.clone(key), data, loss)

    def _unwrap(self, part: "Part") -> "Part | None":
        """For `Part.walk`: the part inside this one, if that makes all of its predictions."""
        return None

    if not TYPE_CHECKING:
        # Hidden from mypy, so that the library itself cannot lean on the names of release 0.1.

        def __init_subclass__(cls):
            super().__init_subclass__()
            if not is_built_in(cls):
                import_module("jaxens.core.compatibility").adapt_learner_class(cls)

        def __getattr__(self, name):
            return import_module("jaxens.core.compatibility").former_learner_member(self, name)


def predict_by_row(learner: Learner, params: PyTree, X: Array) -> Array:
    """`learner.predict`, on each device's own rows if they are sharded."""
    return by_row(type(learner).predict, X, learner, params)


def scores_by_row(learner: Learner, params: PyTree, X: Array, loss: Loss) -> Array:
    return by_row(lambda learner, params, loss, X: learner.predict_scores(params, X, loss), X, learner, params, loss)


def warm_start(learner: Learner, earlier: Learner, params: PyTree) -> tuple[Learner, Learner]:
    if type(learner) is not type(earlier):
        raise TypeError(f"init is a model of {brief(earlier)}, which {brief(learner)} cannot continue")
    return learner.warm_start_from(earlier, params)


def prepare(learner: Learner, data: Data, *, is_complete: bool = False) -> PyTree:
    """Call `learner.prepare` with the targets hidden, so that no fold can learn from another's."""
    return learner.prepare(
        Data(data.X, None, data.weights, groups=data.groups, kinds=data.kinds, is_complete=is_complete)
    )


def fold_hessian_into_weights(learner: Learner, data: Data) -> Data:
    """`data` with its curvature multiplied into the weights, unless `learner` honours curvature."""
    if data.curvature is None or learner.capabilities.honours_curvature:
        return data
    validation = data.validation and fold_hessian_into_weights(learner, data.validation)
    return data.replace(weights=data.weights * data.curvature, curvature=None, validation=validation)


def warn_if_weights_are_small(weights: Array, what: object) -> None:
    """For a penalty or a prior that counts as a row, and so outweighs rows that add up to about one."""
    if weights.sum() < 2 <= np.count_nonzero(weights) / 2:
        warn(
            f"the weights add up to {weights.sum():.3g}, so {brief(what)} is mostly its prior. "
            "Weights count as rows: scale them to a mean of 1."
        )


def layers(learner: Learner) -> Iterator[Learner]:
    """The learner and all those inside it, but for those of fitted models."""
    yield learner
    for value in vars(learner).values():
        for inner in value if isinstance(value, tuple) else (value,):
            if isinstance(inner, Learner):
                yield from layers(inner)


def has_layer(learner: Learner, kind: type) -> bool:
    return any(isinstance(layer, kind) for layer in layers(learner))


def for_table(learner: Learner, n_rows: int, n_columns: int, loss: Loss) -> Learner:
    """The learner after `_for_table` of each of its `layers`. If none changes, it is the same object."""

    def tailored(value: Any) -> Any:
        if isinstance(value, Learner):
            return for_table(value, n_rows, n_columns, loss)
        if type(value) is not tuple:
            return value
        items = tuple(map(tailored, value))
        return value if all(map(operator.is_, items, value)) else items

    fields = {name: value for name, value in vars(learner).items() if not name.startswith("_")}
    changes = {name: new for name, value in fields.items() if (new := tailored(value)) is not value}
    return (learner.replace(**changes) if changes else learner)._for_table(n_rows, n_columns, loss)


def check_honours_offset(learner: Learner, offset: Any) -> None:
    if offset is not None and not learner.capabilities.honours_offset:
        raise ValueError(f"{brief(learner)} cannot honour an offset")


def checked_learner(learner: Any, name: str = "learner") -> Learner:
    if isinstance(learner, Learner):
        return learner
    hint = f"; call it, as in {learner.__name__}()" if hasattr(learner, "__name__") else ""
    raise TypeError(f"{name} must be a jaxens learner such as tree(), got {type(learner).__name__}{hint}")
