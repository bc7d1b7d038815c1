"""An ONNX graph under construction, as plain Python and NumPy."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

INPUT, OUTPUT = "X", "predictions"
_NATIVE_TYPES = ("bool", "int32", "int64", "float32", "float64")
# Few of onnxruntime's operators take these, so the graph holds them as int64.
_WIDENED_TYPES = ("int8", "int16", "uint8", "uint16", "uint32")


class Unsupported(Exception):
    """The model uses `what`, which has no translation. `learner` is the one that does, where that is known."""

    def __init__(self, what: str, learner: str | None = None) -> None:
        self.what, self.learner = what, learner


class Tensor(NamedTuple):
    """An array that depends on the row, with its `shape` and `dtype` for one row.

    The graph holds it as a matrix with a flattened copy for each row of the batch.
    """

    name: str
    shape: tuple[int, ...]
    dtype: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Value = Tensor | np.ndarray
"""A NumPy array is the same for all rows."""

Rule = Callable[..., Any]
"""From `(graph, equation, *values)` to the equation's result, or a list if it has several.

A result is a `Value`, or the name of a matrix laid out as a `Tensor`'s is.
"""


class Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    domain: str

    def walk(self) -> Iterator["Node"]:
        """This node, and all those in the body of a loop."""
        yield self
        for attribute in self.attributes.values():
            if isinstance(attribute, Body):
                for node in attribute.nodes:
                    yield from node.walk()


class Port(NamedTuple):
    """An input or an output. A text in `shape` stands for a size that varies."""

    name: str
    dtype: Any
    shape: tuple[int | str, ...]


class Body(NamedTuple):
    """The nodes of the whole graph or of a loop."""

    inputs: list[Port]
    nodes: list[Node]
    outputs: list[Port]


class Graph:
    """Operators take the names of earlier results, or arrays, and give the names of their own."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self._constant_names: dict[Any, str] = {}
        self._numbers = itertools.count()
        self._n_rows = self.add("Shape", INPUT, end=1)

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def add(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> str:
        return self.add_with_outputs([self.new_name()], operator, *inputs, domain=domain, **attributes)[0]

    def add_with_outputs(
        self, outputs: list[str], operator: str, *inputs: Any, domain: str = "", **attributes: Any
    ) -> list[str]:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(Node(operator, names, outputs, attributes, domain))
        return outputs

    @contextmanager
    def collecting(self) -> Iterator[list[Node]]:
        """Divert new nodes to a list of their own, for the body of a loop."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

    def matrix(self, value: Value) -> str:
        """The name of the value as a matrix (rows, size), even if it is a constant."""
        if isinstance(value, Tensor):
            return value.name
        return self.add("Expand", value.reshape(1, -1), self.add("Concat", self._n_rows, integers(1), axis=0))

    def reshape(self, name: str, *shape: int) -> str:
        """To (rows, *shape)."""
        return self.add("Reshape", name, integers(0, *shape))

    def cast(self, name: str, dtype: Any) -> str:
        return self.add("Cast", name, to=stored_type(np.dtype(dtype)))

    def wrap(self, name: str, dtype: Any) -> str:
        """The result of arithmetic, after the overflow that a narrow integer would have had."""
        if dtype.name not in _WIDENED_TYPES:
            return name
        lowest, span = np.int64(np.iinfo(dtype).min), np.int64(256**dtype.itemsize)
        return self.add("Add", self.add("Mod", self.add("Sub", name, lowest), span), lowest)

    def where(self, condition: Any, if_true: Any, if_false: Any, dtype: Any) -> str:
        if dtype != np.bool_:
            return self.add("Where", condition, if_true, if_false)
        # onnxruntime has no `Where` for booleans.
        otherwise = self.add("And", self.add("Not", condition), if_false)
        return self.add("Or", self.add("And", condition, if_true), otherwise)

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, stored_type(value.dtype), order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constant_names:
            name = self._constant_names[key] = self.new_name()
            self.constants[name] = array
        return self._constant_names[key]


def stored_type(dtype: Any) -> np.dtype[Any]:
    """The type in which the graph holds an array of `dtype`."""
    if dtype.name not in _NATIVE_TYPES + _WIDENED_TYPES:
        raise Unsupported(f"arrays of {dtype.name}")
    return np.dtype(dtype.name if dtype.name in _NATIVE_TYPES else "int64")


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def needed_nodes(nodes: Sequence[Node], outputs: Sequence[Port]) -> list[Node]:
    """Without those on which the `outputs` do not depend."""
    needed_names = {port.name for port in outputs}
    kept = []
    for node in reversed(nodes):
        if needed_names.intersection(node.outputs):
            kept.append(node)
            needed_names.update(name for each in node.walk() for name in each.inputs)
    return kept[::-1]
