"""Rules for the primitives that work along axes: sums, extremes, sorts and matrix products."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxens.interop.onnx_graph.graph import Graph, Rule, Unsupported, Value, integers
from jaxens.interop.onnx_graph.indexing import pick, positions


def _numbers(graph: Graph, value: Value) -> str:
    """The value as (rows, *shape), with integers for booleans."""
    name = graph.reshape(graph.matrix(value), *value.shape)
    return graph.cast(name, np.int32) if value.dtype == np.bool_ else name


def _result(graph: Graph, name: str, variable: Any) -> str:
    dtype = variable.aval.dtype
    return graph.wrap(graph.cast(graph.reshape(name, variable.aval.size), dtype), dtype)


def _nan_as(graph: Graph, name: str, dtype: Any, replacement: float) -> str:
    """ONNX does not say where NaN comes in an order."""
    if dtype.kind != "f":
        return name
    return graph.add("Where", graph.add("Equal", name, name), name, np.array(replacement, dtype))


def _reduce(operator: str, graph: Graph, equation: Any, value: Value) -> Any:
    (variable,) = equation.outvars
    if variable.aval.size == value.size:
        return value
    name, axes = _numbers(graph, value), integers(*equation.params["axes"]) + 1
    reduced = graph.add(operator, name, axes)
    if operator in ("ReduceMax", "ReduceMin") and value.dtype.kind == "f":
        # These may pass over NaN, and a sum does not.
        nan_or_zero = graph.add("Where", graph.add("Equal", name, name), np.zeros((), value.dtype), name)
        reduced = graph.add("Add", reduced, graph.add("ReduceSum", nan_or_zero, axes))
    return _result(graph, reduced, variable)


def _position_of_extreme(operator: str, extreme: float, graph: Graph, equation: Any, value: Value) -> str:
    (axis,) = equation.params["axes"]
    name = _nan_as(graph, _numbers(graph, value), value.dtype, extreme)
    return _result(graph, graph.add(operator, name, axis=axis + 1), equation.outvars[0])


def _cumsum(graph: Graph, equation: Any, value: Value) -> str:
    axis, reverse = np.int64(equation.params["axis"] + 1), int(equation.params["reverse"])
    return _result(graph, graph.add("CumSum", _numbers(graph, value), axis, reverse=reverse), equation.outvars[0])


def _sort(graph: Graph, equation: Any, *values: Value) -> list[str]:
    if equation.params["num_keys"] > 1:
        raise Unsupported("a sort by several keys")
    keys, axis = values[0], equation.params["dimension"]
    name = _nan_as(graph, _numbers(graph, keys), keys.dtype, np.inf)
    outputs = [graph.new_name(), graph.new_name()]
    _, order = graph.add_with_outputs(outputs, "TopK", name, integers(keys.shape[axis]), axis=axis + 1, largest=0)
    return [
        _result(graph, graph.add("GatherElements", _numbers(graph, value), order, axis=axis + 1), variable)
        for value, variable in zip(values, equation.outvars, strict=True)
    ]


def _dot(graph: Graph, equation: Any, left: Value, right: Value) -> str:
    (variable,) = equation.outvars
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]

    def free_axes(value: Value, *others: int) -> list[int]:
        return [axis for axis in range(len(value.shape)) if axis not in others]

    def as_matrices(value: Value, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Any:
        groups = [batch, rows, columns] if batch else [rows, columns]
        shape = [math.prod(value.shape[axis] for axis in group) for group in groups]
        moved = pick(graph, [value], positions(value.shape).transpose([*batch, *rows, *columns]).reshape(shape))
        if isinstance(moved, np.ndarray):
            return moved.astype(variable.aval.dtype)
        return graph.cast(graph.reshape(moved.name, *shape), variable.aval.dtype)

    if variable.aval.dtype == np.bool_:
        raise Unsupported("a matrix product of booleans")
    product = graph.add(
        "MatMul",
        as_matrices(left, left_batch, free_axes(left, *left_batch, *left_summed), left_summed),
        as_matrices(right, right_batch, right_summed, free_axes(right, *right_batch, *right_summed)),
    )
    return _result(graph, product, variable)


RULES: dict[str, Rule] = {
    "argmax": partial(_position_of_extreme, "ArgMax", np.inf),
    "argmin": partial(_position_of_extreme, "ArgMin", -np.inf),
    "cumsum": _cumsum,
    "dot_general": _dot,
    "reduce_and": partial(_reduce, "ReduceMin"),
    "reduce_max": partial(_reduce, "ReduceMax"),
    "reduce_min": partial(_reduce, "ReduceMin"),
    "reduce_or": partial(_reduce, "ReduceMax"),
    "reduce_prod": partial(_reduce, "ReduceProd"),
    "reduce_sum": partial(_reduce, "ReduceSum"),
    "sort": _sort,
}
