"""Refitting: new values for a model's parameters, in the shapes that they have."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree, brief, structure_of


def refit_params(learner: Learner, key: Array, params: PyTree, data: Data, loss: Loss) -> PyTree:
    """`learner._refit`, checked to have the structure, the shapes and the types of `params`."""
    refitted = learner._refit(key, params, data, loss)
    shapes, former_shapes = ([jnp.shape(leaf) for leaf in jax.tree.leaves(each)] for each in (refitted, params))
    if structure_of(refitted) != structure_of(params) or shapes != former_shapes:
        raise ValueError(
            f"refit cannot keep the shapes of the parameters of {brief(learner)}, since they depend on the rows. Give "
            "the first fit as many rows and the same arguments, and run it under jit."
        )
    return jax.tree.map(lambda new, former: jnp.asarray(new, jnp.result_type(former)), refitted, params)


class Refitting(Learner):
    """A fitted learner whose `fit` refits it, so that an ensemble's own round or fold can run again."""

    learner: Learner
    params: PyTree

    @property
    def capabilities(self) -> Capabilities:
        return self.learner.capabilities

    def fit(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> PyTree:
        return refit_params(self.learner, key, self.params, data, loss)

    def predict(self, params: PyTree, X: Array) -> Array:
        return self.learner.predict(params, X)

    def row_weights(self, key: Array, data: Data, loss: Loss) -> Array:
        return self.learner.row_weights(key, data, loss)


def check_capacity(what: str, n_rows: int, capacity: int) -> None:
    """For parameters that have an entry for each training row."""
    if n_rows > capacity:
        raise ValueError(
            f"{what} keeps its training rows, so refit takes at most the {capacity:,} of the first fit, not "
            f"{n_rows:,}. To leave room, give that fit more rows, of weight 0."
        )


def with_last_repeated(array: Array, length: int, axis: int = 0) -> Array:
    """`array`, lengthened along `axis` by copies of its last entry."""
    return jnp.take(array, jnp.minimum(jnp.arange(length), array.shape[axis] - 1), axis)


def as_history(losses: Array | None, former: Array | None) -> Array | None:
    """`losses` in the place of a `former` history, with NaN where there are none."""
    if former is None:
        return None
    blank = jnp.full_like(former, jnp.nan)
    return blank if losses is None else blank.at[: len(losses)].set(losses[: len(former)])
