"""`jit` with a bounded cache.

JAX keeps a function's programs for as long as the function lives. Each holds memory and hundreds of memory maps, and a
Linux process that runs out of those crashes. So each signature gets a function of its own, which can be dropped.
"""

import dataclasses
import inspect
import itertools
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import jax

from jaxens.core.modes import standard_modes
from jaxens.core.platforms import placed_like

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# A program holds about one map for every three operations, and Linux allows 65,530.
_MOST_OPERATIONS = 40_000
_OPERATIONS_OF_OVERHEAD = 50
_FEWEST_KEPT = 8


@dataclasses.dataclass
class _Program:
    jitted: Any
    size: int
    last_use: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


_programs: dict[Hashable, _Program] = {}
_uses = itertools.count()
_lock = threading.RLock()


def bounded_jit(
    function: Callable[_Arguments, _Result], static_argnames: str | tuple[str, ...] = ()
) -> Callable[_Arguments, _Result]:
    """`jax.jit`, except that the least recently used programs of all such functions are released."""
    names = (static_argnames,) if isinstance(static_argnames, str) else static_argnames
    positions = [list(inspect.signature(function).parameters).index(name) for name in names]

    @wraps(function)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        marked: tuple[Any, ...] = arguments
        named: dict[str, Any] = keywords
        if names:
            marked = tuple(_Static(each) if place in positions else each for place, each in enumerate(arguments))
            named = {name: _Static(each) if name in names else each for name, each in keywords.items()}
        with standard_modes(), placed_like((arguments, keywords)):
            jitted, leaves = flat_jit(function, *marked, **named)
            result: _Result = jitted(*leaves)
        return result

    return call


def flat_jit(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> tuple[Any, list[Any]]:
    """A `jax.jit` of `function` that takes the leaves of these arguments and has been traced, and those leaves."""
    leaves, structure = jax.tree.flatten((arguments, keywords))
    # The inner `jit` tells apart whatever else matters, such as precision and placement.
    shapes = tuple([(leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else None for leaf in leaves])
    signature = function, structure, shapes
    if (program := _programs.get(signature)) is not None:
        program.last_use = next(_uses)
        return program.jitted, leaves
    jitted = jax.jit(_taking_leaves(function, structure))
    size = _OPERATIONS_OF_OVERHEAD + _count_operations(jitted.trace(*leaves).jaxpr)
    _keep(signature, _Program(jitted, size, next(_uses)))
    return jitted, leaves


def _taking_leaves(function: Callable[..., Any], structure: Any) -> Callable[..., Any]:
    def unmarked(argument: Any) -> Any:
        return argument.value if isinstance(argument, _Static) else argument

    def of_leaves(*leaves: Any) -> Any:
        arguments, keywords = jax.tree.unflatten(structure, leaves)
        return function(*map(unmarked, arguments), **{name: unmarked(each) for name, each in keywords.items()})

    of_leaves.__name__ = function.__name__
    return of_leaves


def _keep(signature: Hashable, program: _Program) -> None:
    with _lock:
        _programs[signature] = program
        excess = sum(each.size for each in _programs.values()) - _MOST_OPERATIONS
        for old, each in sorted(_programs.items(), key=lambda item: item[1].last_use)[:-_FEWEST_KEPT]:
            if excess <= 0:
                break
            # Dropping the function is enough. Its `clear_cache` would also empty a cache that all of JAX shares.
            del _programs[old]
            excess -= each.size


def _count_operations(jaxpr: Any) -> int:
    count = len(jaxpr.eqns)
    for equation in jaxpr.eqns:
        for value in equation.params.values():
            for inner in value if type(value) is tuple else (value,):
                count += _count_operations(inner) if hasattr(inner, "eqns") else 0
    return count
