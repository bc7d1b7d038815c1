"""The only classes and functions that loading a file can reach. Their names are part of the format."""

import datetime
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxens.core.groups import Row
from jaxens.core.pytree import Struct
from jaxens.learners.mlp import Frame, relu
from jaxens.learners.optimizer import adam

TIMES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date}

_ACTIVATIONS = "celu elu gelu hard_tanh identity leaky_relu mish relu relu6 selu sigmoid silu soft_sign softplus tanh"
_OPTIMIZERS = "adabelief adagrad adam adamw lion nadam radam rmsprop sgd yogi"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": relu,
    "adam": adam,
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in ("exp", "expm1", "log", "log1p", "sin")},
    **{f"optax.{name}": getattr(optax, name) for name in _OPTIMIZERS.split()},
}


@cache
def classes() -> dict[str, Any]:
    def descendants(cls: type) -> set[type]:
        return {cls}.union(*map(descendants, cls.__subclasses__()))

    own = [cls for cls in descendants(Struct) if cls.__module__.startswith("jaxens.")]
    others = Row, Frame, optax.GradientTransformation, optax.GradientTransformationExtraArgs
    return {cls.__name__: cls for cls in (*own, *others)}
