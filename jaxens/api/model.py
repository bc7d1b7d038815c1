"""A fitted model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.placement import map_rows, needs_mapping
from jaxens.api.schema import Schema, checked_offset
from jaxens.core.columns import ArrayLike, Validity
from jaxens.core.learner import Learner, predict_by_row, scores_by_row
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree, Struct, count_bytes, describe, is_traced


class Model(Struct):
    """What `fit` returns: a pytree of arrays. Calling it is `predict`.

    Attributes:
        learner: The learner that was fitted.
        loss: The loss that it was fitted under.
        params: What it learned, with diagnostics such as a booster's `train_loss`.
        valid: False if the fit was traced and met values that would otherwise have raised. Predictions are then NaN.
    """

    learner: Learner
    loss: Loss
    params: PyTree
    valid: Array
    _schema: Schema

    @property
    def classes(self) -> np.ndarray | None:
        """The sorted class labels, in the order of the probability columns; None unless the loss classifies."""
        return None if self._schema.classes is None else self._schema.classes.array

    def __call__(self, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
        return predict(self, X, offset=offset)

    def __repr__(self) -> str:
        lines = [f"learner={self.learner}", f"loss={self.loss}"]
        if self.classes is not None:
            lines.append(f"classes={self.classes.tolist()}")
        if hasattr(self._schema.feature_shift.high, "shape"):
            lines.append(f"features={describe(self._schema.feature_shift.high.shape[-1])}")
        lines.append(f"params=<{count_bytes(self.params) / 1000:,.1f} kB>")
        return "Model(\n" + "".join(f"    {line},\n" for line in lines) + ")"


def predict(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None) -> Any:
    """Predictions: means, probabilities or quantiles, as the loss decides.

    Host input gives a NumPy array, and JAX input a JAX array. `offset` is added to the scores.
    """
    if needs_mapping(X):
        return map_rows(_predict, checked_model(model), X, offset)
    if isinstance(X, jax.Array) and offset is None:
        # No value needs a look from the host, and one dispatch in place of five is most of a small prediction's time.
        return _predict_on_device(checked_model(model), X)
    return _predict(model, X, offset)


def _predict(model: Model, X: ArrayLike, offset: ArrayLike | None = None) -> Any:
    features, offset, valid = inputs_for(model, X, offset)
    return deliver(model, X, predictions_of(model.learner, model.params, model.loss, features, offset), valid)


_predict_on_device = jax.jit(_predict)


def inputs_for(model: Model, X: ArrayLike, offset: ArrayLike | None = None) -> tuple[Any, Any, Validity]:
    features = checked_model(model)._schema.features("X", X)
    return features, *checked_offset("offset", offset, len(features), model.loss, np.ones(len(features), bool))


def checked_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise TypeError(f"model must be what fit returned, got {type(model).__name__}")
    return model


def unwrap(model: Model, X: Array, kind: Any, need: str) -> tuple[Any, PyTree, Array]:
    """The learner of this `kind` that does the predicting, with its parameters and features."""
    learner, params, X = model.learner.unwrap(model.params, X)
    if not isinstance(learner, kind):
        raise TypeError(f"{need}, but the model is of {model.learner}")
    return learner, params, X


def deliver(model: Model, X: ArrayLike, values: Array, valid: Validity = True, *, shift: bool = True) -> Any:
    """Values as users get them: NaN unless valid, at the target's origin, and on the host if `X` was."""
    origin = model._schema.target_shift if shift else None
    if isinstance(X, jax.Array) or is_traced((values, model.valid, valid, origin)):
        if origin is not None:
            values = model.loss.translate(model.loss.translate(values, origin.low), origin.high)
        # A product, so that gradients are NaN too.
        return values * jnp.where(model.valid & valid, 1, jnp.nan)
    on_host = np.asarray(values) * (1 if model.valid and valid else np.nan)
    return model.loss.translate(on_host, origin.origin) if origin is not None and origin.origin.any() else on_host


@jax.jit
def scores_of(learner: Learner, params: PyTree, loss: Loss, X: Array, offset: Array | None) -> Array:
    if len(X) == 0:
        return jnp.zeros((0, *loss.score_shape))
    scores = scores_by_row(learner, params, X, loss)
    return scores if offset is None else scores + offset


@jax.jit
def predictions_of(learner: Learner, params: PyTree, loss: Loss, X: Array, offset: Array | None) -> Array:
    if offset is None and len(X) > 0:
        return predict_by_row(learner, params, X)
    return loss.inverse_link(scores_of(learner, params, loss, X, offset))


@jax.jit
def members_of(learner: Any, params: PyTree, X: Array) -> Array:
    return learner.predict_members(params, X)
