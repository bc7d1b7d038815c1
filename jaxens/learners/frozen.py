"""A learner that has nothing left to learn."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.data import Data
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import as_pytree_function
from jaxens.learners.user import check_prediction_shape


class Frozen(Learner):
    predict_fn: Callable[[Array], Array]

    def fit(self, key: Array, prepared: None, data: Data, loss: Loss) -> Array:
        """A placeholder, by which a stack of these has a length."""
        check_prediction_shape(self, jax.ShapeDtypeStruct((), jnp.bool_), data, loss)
        return jnp.array(False)

    def predict(self, params: Array, X: Array) -> Array:
        return jnp.asarray(self.predict_fn(X), float)


def frozen(predict: Callable[[Array], Array]) -> Learner:
    """A fixed `predict(X)`, written in JAX, as a member of an ensemble. A fitted model will do.

    It must predict on the ensemble's scale and in its order of classes. If it has seen the rows of the fit, no fold is
    held out from it, and stacking will trust it too much.
    """
    return Frozen(as_pytree_function("predict", predict))
