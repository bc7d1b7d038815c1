"""Users' random keys, as the library draws from them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core.programs import bounded_jit

_THREEFRY = "threefry2x32"


def as_threefry(key: Array) -> Array:
    """The key itself or, for another generator's, a Threefry key made from all of its bits.

    Under `vmap`, `rbg` draws from the first key alone, so members would not get their own draws.
    """
    if str(jax.random.key_impl(key)) != _THREEFRY:
        return _converted(jax.random.key_data(key))
    # A fit leaves its key usable, eagerly and under `jit` alike: a warm start is meant to get it again.
    return jax.random.clone(key) if getattr(jax.config, "jax_debug_key_reuse", False) else key


@bounded_jit
def _converted(words: Array) -> Array:
    key = jax.random.key(0, impl=_THREEFRY)
    for word in words.ravel():
        key = jax.random.fold_in(key, word)
    return key


def checked_key(key: Any) -> Array:
    """A typed Threefry key. A raw one, from `jax.random.PRNGKey`, is wrapped."""
    dtype = getattr(key, "dtype", None)
    shape = getattr(key, "shape", None)
    if dtype == np.uint32 and shape is not None and len(shape) == 1:
        return as_threefry(jax.random.wrap_key_data(key))
    if dtype is None or shape != () or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"key must be one random key, such as jax.random.key(0), got {type(key).__name__} {shape or ''}"
        )
    return as_threefry(key)
