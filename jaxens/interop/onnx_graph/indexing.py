"""Rules for the primitives that only move elements.

Running such a primitive on the elements' positions shows where each one goes, so one rule serves them all.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from jaxens.interop.onnx_graph.graph import Graph, Rule, Tensor, Unsupported, Value, integers


def positions(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def pick(graph: Graph, values: Sequence[Value], chosen: np.ndarray) -> Value:
    """The elements at the `chosen` positions, counting through all the `values` in turn."""
    sizes = np.array([value.size for value in values])
    ends = sizes.cumsum()
    source = ends.searchsorted(chosen, "right")
    is_used = np.isin(np.arange(len(values)), source)
    chosen = chosen - np.where(is_used, 0, sizes).cumsum()[source]
    used = [value for value, flag in zip(values, is_used, strict=True) if flag]
    constants = [value.ravel() for value in used if isinstance(value, np.ndarray)]
    if len(constants) == len(used):
        return np.asarray(np.concatenate(constants)[chosen])
    name = graph.add("Concat", *map(graph.matrix, used), axis=1) if len(used) > 1 else graph.matrix(used[0])
    if not np.array_equal(chosen.ravel(), np.arange(sizes[is_used].sum())):
        name = graph.add("Gather", name, chosen.astype(np.int32).ravel(), axis=1)
    return Tensor(name, chosen.shape, used[0].dtype)


def as_operand(value: Value) -> Any:
    """What an operator takes for it, where a constant's one row can broadcast against the batch."""
    return value.name if isinstance(value, Tensor) else value.reshape(1, -1)


def broadcast(graph: Graph, value: Value, shape: Sequence[int]) -> Any:
    """`as_operand`, for an operator whose result has `shape`."""
    if isinstance(value, np.ndarray) and value.size == 1:
        return as_operand(value)
    return as_operand(pick(graph, [value], np.broadcast_to(positions(value.shape), shape)))


def _rearrange(data: slice, graph: Graph, equation: Any, *values: Value) -> Any:
    """`data` selects the operands whose elements move. The others say where to."""
    operands, start = list(values), 0
    for index in range(len(values))[data]:
        operands[index] = positions(values[index].shape) + np.int32(start)
        start += values[index].size
    if any(isinstance(each, Tensor) for each in operands):
        raise Unsupported(f"the JAX operation {equation.primitive.name} with indices that depend on the row")
    moved = equation.primitive.bind(*operands, **equation.params)
    if equation.primitive.multiple_results:
        return [pick(graph, values[data], np.asarray(each)) for each in moved]
    return pick(graph, values[data], np.asarray(moved))


def _gather(graph: Graph, equation: Any, table: Value, indices: Value) -> Any:
    params, shape = equation.params, equation.outvars[0].aval.shape
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    fill_value = np.array(params["fill_value"] if fills else 0, table.dtype)

    def gathered_positions(indices: np.ndarray) -> np.ndarray:
        mode = "fill" if fills else "clip"
        return np.asarray(lax.gather(positions(table.shape), indices, numbers, sizes, mode=mode, fill_value=table.size))

    if isinstance(indices, np.ndarray):
        return pick(graph, [table, fill_value], gathered_positions(indices))

    # An element's position is the one for indices of 0, plus each index times the stride of its axis.
    position: Any = gathered_positions(np.zeros(indices.shape, np.int32)).astype(np.int64).reshape(1, -1)
    is_inside: Any = np.True_
    for component, axis in enumerate(numbers.start_index_map):
        chosen = np.expand_dims(positions(indices.shape)[..., component], numbers.offset_dims)
        index = graph.cast(graph.matrix(pick(graph, [indices], np.broadcast_to(chosen, shape))), np.int64)
        clipped = graph.add("Clip", index, np.int64(0), np.int64(table.shape[axis] - sizes[axis]))
        is_inside = graph.add("And", is_inside, graph.add("Equal", index, clipped))
        position = graph.add("Add", position, graph.add("Mul", clipped, integers(math.prod(table.shape[axis + 1 :]))))
    if isinstance(table, Tensor):
        found = graph.add("GatherElements", table.name, position, axis=1)
    else:
        found = graph.add("Gather", table.ravel(), position)
    return graph.where(is_inside, found, fill_value, table.dtype) if fills else found


def _same_elements(graph: Graph, equation: Any, *values: Value) -> Any:
    return list(values) if equation.primitive.multiple_results else values[0]


_ALL_OPERANDS_MOVE = (
    "broadcast_in_dim",
    "concatenate",
    "pad",
    "reshape",
    "rev",
    "slice",
    "split",
    "squeeze",
    "stack",
    "tile",
    "transpose",
    "unstack",
)
RULES: dict[str, Rule] = {
    **dict.fromkeys(_ALL_OPERANDS_MOVE, partial(_rearrange, slice(None))),
    **dict.fromkeys(("copy", "device_put", "name", "optimization_barrier", "stop_gradient"), _same_elements),
    "dynamic_slice": partial(_rearrange, slice(1)),
    "dynamic_update_slice": partial(_rearrange, slice(2)),
    "gather": _gather,
    "scatter": partial(_rearrange, slice(0, 3, 2)),
}
