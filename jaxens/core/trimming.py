"""Dropping unused capacity from fitted parameters, which is possible only outside a trace."""

import abc
from collections.abc import Callable
from typing import Self

import jax

from jaxens.core.pytree import PyTree, Struct


class Trimmable(Struct, abc.ABC):
    """Parameters sized for the worst case. Padding their arrays with zeros must not change what they predict."""

    @abc.abstractmethod
    def trimmed(self) -> Self:
        """The same parameters in less space. The leaves are NumPy arrays, with any leading axes."""

    def generalized(self) -> Self:
        """The same parameters, without the static short cuts that depend on the training rows."""
        return self


def trim(params: PyTree) -> PyTree:
    return _map(lambda node: node.trimmed(), params)


def generalize(params: PyTree) -> PyTree:
    return _map(lambda node: node.generalized(), params)


def _map(fn: Callable[[Trimmable], Trimmable], params: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: fn(node) if isinstance(node, Trimmable) else node,
        params,
        is_leaf=lambda node: isinstance(node, Trimmable),
    )
