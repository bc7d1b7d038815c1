"""The optax optimiser of a learner that descends by minibatches."""

from collections.abc import Callable
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxens.core import settings
from jaxens.core.pytree import PyTree, Struct, describe, static
from jaxens.core.settings import Number

OptimizerLike: TypeAlias = optax.GradientTransformation | Callable[[Array], optax.GradientTransformation]
_DEFAULT_RATE = 0.003


def adam(learning_rate: Array) -> optax.GradientTransformation:
    """Without `eps_root`, a parameter whose gradient is 0 makes the derivative of the whole fit NaN."""
    return optax.adam(learning_rate, eps_root=1e-16)


class Optimizer(Struct):
    """A finished optimiser, or the factory of one with a rate that falls along a cosine from `learning_rate` to 0."""

    source: Any = static()
    learning_rate: Array | None

    @classmethod
    def checked(cls, optimizer: OptimizerLike, learning_rate: Number | None) -> Self:
        if isinstance(optimizer, optax.GradientTransformation):
            if learning_rate is not None:
                raise ValueError("a finished optimizer has its own rate: pass learning_rate with optimizer=optax.adam")
            return cls(optimizer, None)
        if not callable(optimizer):
            raise TypeError(f"optimizer must be like optax.adam or optax.adam(0.01), got {optimizer!r}")
        rate = _DEFAULT_RATE if learning_rate is None else learning_rate
        return cls(optimizer, settings.non_negative("learning_rate", rate))

    def init(self, parameters: PyTree) -> PyTree:
        # Weakly typed entries would change type in the first step.
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), self._at(0.0).init(parameters))

    def descend(
        self, objective: Callable[[PyTree], Array], parameters: PyTree, state: PyTree, progress: Array
    ) -> tuple[PyTree, PyTree, Array]:
        """One step, at `progress` from 0 to 1: the new parameters and state, and the objective before it."""
        value, gradient = jax.value_and_grad(objective)(parameters)
        extras = {"value": value, "grad": gradient, "value_fn": objective}
        updates, state = self._at(progress).update(gradient, state, parameters, **extras)
        return optax.apply_updates(parameters, updates), state, value

    def _at(self, progress: Array | float) -> Any:
        if self.learning_rate is None:
            return optax.with_extra_args_support(self.source)
        return optax.with_extra_args_support(self.source(self.learning_rate * (1 + jnp.cos(jnp.pi * progress)) / 2))

    @property
    def settings(self) -> dict[str, Any]:
        """As a factory's arguments, for printing."""
        is_default = describe(self.learning_rate) == describe(_DEFAULT_RATE)
        source = optax.GradientTransformation if self.learning_rate is None else self.source
        return {"optimizer": source, "learning_rate": None if is_default else self.learning_rate}
