"""The kind of device that a program is traced for.

It decides block sizes and the shapes of loops, and so affects speed alone: any program runs on any platform.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.backend import backends
from jax.sharding import Mesh

from jaxens.core.pytree import PyTree

_ASSUMED_CPU_MEMORY = 2**34
# What `device_memory` finds on a GPU of 16 GiB, of which JAX takes three quarters.
_ASSUMED_ACCELERATOR_MEMORY = 2**33
_UNCHANGED = nullcontext()


class _Target(NamedTuple):
    platform: str
    is_emulated: bool


# Part of the key of every `jit` cache, as JAX's default device is.
_target = jax.make_user_context(None)


def target_platform() -> str:
    """`"cpu"`, `"gpu"` or `"tpu"`."""
    if _target.value is not None:
        return str(_target.value.platform)
    device = _default_device()
    if device is None:
        return _kind(jax.default_backend())
    return _kind(device if isinstance(device, str) else device.platform)


def device_memory() -> int:
    """The bytes that the target's device offers, rounded down to a power of two so that programs stay the same."""
    if target_platform() == "cpu":
        return _ASSUMED_CPU_MEMORY
    # Hosts that differ must still trace the same program.
    if _target.value is not None or jax.process_count() > 1:
        return _ASSUMED_ACCELERATOR_MEMORY
    device = _default_device()
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    limit: int = (device.memory_stats() or {}).get("bytes_limit", _ASSUMED_ACCELERATOR_MEMORY)
    return 1 << (limit.bit_length() - 1)


def placed_like(values: PyTree) -> AbstractContextManager[Any]:
    """Target the device of the first mesh or committed array among `values`, since JAX will run the program there."""
    if not has_accelerator():
        return _UNCHANGED
    device = next(filter(None, map(_committed_device, jax.tree.leaves(values))), None)
    return _UNCHANGED if device is None or _kind(device.platform) == target_platform() else jax.default_device(device)


def lowering_for(platform: str) -> AbstractContextManager[Any]:
    """Target the platform that a program is being lowered for. This host need not have one."""
    return _UNCHANGED if _kind(platform) == target_platform() else _target(_Target(_kind(platform), is_emulated=False))


def emulating(platform: str) -> AbstractContextManager[Any]:
    """Run a platform's code on whatever device is at hand, so that a CPU can test it and count its work."""
    context: AbstractContextManager[Any] = _target(_Target(_kind(platform), is_emulated=True))
    return context


def is_emulating() -> bool:
    return _target.value is not None and _target.value.is_emulated


def by_platform(*arguments: PyTree, default: Callable[..., PyTree], **branches: Callable[..., PyTree]) -> PyTree:
    """`lax.platform_dependent`, which chooses when the program is lowered, unless a platform is emulated."""
    if is_emulating():
        return branches.get(target_platform(), default)(*arguments)
    return lax.platform_dependent(*arguments, default=default, **branches)


@cache
def has_accelerator() -> bool:
    return set(backends()) != {"cpu"}


def _kind(platform: str) -> str:
    """JAX also names a GPU by its maker's interface, such as `"cuda"`."""
    return platform if platform in ("cpu", "tpu") else "gpu"


def _default_device() -> Any:
    config: Any = jax.config
    return config.jax_default_device


def _committed_device(value: Any) -> Any:
    if isinstance(value, Mesh):
        return next(iter(value.local_devices), None)
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and value.committed:
        return min(value.sharding.addressable_devices, key=attrgetter("id"), default=None)
    return None
