"""A fixed function or a fitted model, as a learner."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import as_pytree_function, format_call
from jaxens.learners.user import check_prediction_shape


class Frozen(Learner):
    predict_fn: Callable[[Array], Array]

    def fit(self, key: Array, prepared: None, data: Data, loss: Loss) -> Array:
        """Only check the shape. The parameters are a placeholder, so that a stack of fits still has a length."""
        check_prediction_shape(self, jax.ShapeDtypeStruct((), jnp.bool_), data, loss)
        return jnp.array(False)

    def predict(self, params: Array, X: Array) -> Array:
        predict = getattr(self.predict_fn, "_predict_from_codes", self.predict_fn)
        return jnp.asarray(predict(X), float)

    def __repr__(self) -> str:
        learner = getattr(self.predict_fn, "learner", None)
        if learner is None:
            return format_call(frozen, self.predict_fn)
        return f"frozen(<fitted {learner}>)"


@factory
def frozen(predict: Callable[[Array], Array]) -> Learner:
    """A fixed function, or a fitted model, as a member of an ensemble. Fitting leaves it as it is.

    If it has seen the rows of the fit, no fold is held out from it, and stacking will trust it too much. A booster,
    a bagged model or a network recognises its training rows, and `fit` then warns.

    Args:
        predict: A fitted model, or a function written in JAX from `X` of shape `(n, columns)` to predictions of shape
            `(n,)` or `(n, scores)`. It must take the fit's columns and predict its classes, both in their order.
            The fit takes over a model's categorical columns, with their levels, and its origins for dates.

    Returns:
        A learner whose parameters are only a placeholder.

    Example:
        >>> X, y = np.array([[1.0], [2.0]]), np.zeros(2)
        >>> je.fit(jax.random.key(0), je.frozen(lambda X: 10 * X[:, 0]), X, y)(X).tolist()
        [10.0, 20.0]
    """
    return Frozen(as_pytree_function("predict", predict))
