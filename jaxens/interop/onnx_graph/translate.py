"""The walk over a jaxpr for one row, which computes what is constant and adds nodes for the rest."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxens.interop.onnx_graph import elementwise, indexing, reductions, trees
from jaxens.interop.onnx_graph.graph import (
    Body,
    Graph,
    Port,
    Rule,
    Tensor,
    Unsupported,
    Value,
    needed_nodes,
    stored_type,
)
from jaxens.interop.onnx_graph.indexing import as_operand, pick, positions

LEARNER_PREFIX = "learner "
"""It starts the name of a jitted function that makes one learner's predictions."""


def translate(graph: Graph, function: Callable[..., Any], *values: Value) -> Value:
    """Add `function(*values)` to the graph, for every row. It must give one array."""
    jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values))
    (result,) = _run(graph, jaxpr, values)
    return result


def _run(graph: Graph, closed: Any, arguments: Sequence[Value]) -> list[Value]:
    jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
    known = dict(zip(jaxpr.invars, arguments, strict=True))
    known.update((each, _as_value(constant, each)) for each, constant in zip(jaxpr.constvars, constants, strict=True))

    def read(variable: Any) -> Value:
        return _as_value(variable.val, variable) if isinstance(variable, Literal) else known[variable]

    for equation in jaxpr.eqns:
        results = _apply(graph, equation, list(map(read, equation.invars)))
        known.update((each, _as_value(result, each)) for each, result in zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _as_value(result: Any, variable: Any) -> Value:
    shape, dtype = variable.aval.shape, variable.aval.dtype
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise Unsupported("random numbers")
    if isinstance(result, Tensor | str):
        return Tensor(result if isinstance(result, str) else result.name, shape, dtype)
    return np.asarray(result, dtype).reshape(shape)


def _apply(graph: Graph, equation: Any, values: list[Value]) -> Any:
    """The equation's results, as a list."""
    primitive, avals = equation.primitive, [each.aval for each in equation.outvars]
    if primitive.name in _CONTROL_FLOW:
        return _CONTROL_FLOW[primitive.name](graph, equation, *values)
    if not any(aval.size for aval in avals):
        # Effects such as printing have no results, and are dropped too.
        return [np.zeros(aval.shape, aval.dtype) for aval in avals]
    if all(isinstance(value, np.ndarray) for value in values) and primitive.name not in trees.RULES:
        result = primitive.bind(*values, **equation.params)
    elif primitive.name in elementwise.DEFINITIONS:
        result = translate(graph, partial(elementwise.DEFINITIONS[primitive.name], **equation.params), *values)
    elif primitive.name in _RULES:
        result = _RULES[primitive.name](graph, equation, *values)
    else:
        raise Unsupported(f"the JAX operation {primitive.name}")
    return result if primitive.multiple_results else [result]


def _call(parameter: str, graph: Graph, equation: Any, *values: Value) -> list[Value]:
    try:
        return _run(graph, equation.params[parameter], values)
    except Unsupported as error:
        name = equation.params.get("name", "")
        if error.learner is None and name.startswith(LEARNER_PREFIX):
            error.learner = name.removeprefix(LEARNER_PREFIX)
        raise


def _cond(graph: Graph, equation: Any, index: Value, *values: Value) -> list[Any]:
    branches = equation.params["branches"]
    if isinstance(index, np.ndarray):
        return _run(graph, branches[int(index)], values)
    # Rows differ in their branches, so all of them run.
    outcomes = [_run(graph, branch, values) for branch in branches]
    return [translate(graph, jax.lax.select_n, index, *cases) for cases in zip(*outcomes, strict=True)]


def _scan(graph: Graph, equation: Any, *values: Value) -> list[Value]:
    """Unrolled, so that each member's parameters are constants."""
    params = equation.params
    body, length = params["jaxpr"].jaxpr, params["length"]
    # Counted by rank, since the parameters that give these numbers differ between releases of JAX.
    n_carried = _count_same_rank(equation.outvars, body.outvars)
    n_shared = _count_same_rank(equation.invars, body.invars) - n_carried
    shared, carry, stacks = values[:n_shared], values[n_shared:][:n_carried], values[n_shared + n_carried :]
    outputs: list[Any] = [()] * length
    for step in range(length)[:: -1 if params["reverse"] else 1]:
        results = _run(graph, params["jaxpr"], [*shared, *carry, *(_entry(graph, stack, step) for stack in stacks)])
        carry, outputs[step] = tuple(results[:n_carried]), results[n_carried:]
    stacked = [
        pick(graph, [each[number] for each in outputs], positions(aval.shape))
        if aval.size
        else np.zeros(aval.shape, aval.dtype)
        for number, aval in enumerate(each.aval for each in equation.outvars[n_carried:])
    ]
    return [*carry, *stacked]


def _count_same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(whole.aval.ndim == part.aval.ndim for whole, part in zip(outer, inner, strict=True))


def _entry(graph: Graph, stack: Value, index: int) -> Value:
    if isinstance(stack, np.ndarray):
        return stack[index, ...]
    return pick(graph, [stack], positions(stack.shape)[index, ...])


def _while(graph: Graph, equation: Any, *values: Value) -> list[str]:
    """A loop that runs until every row is done. Until then, those that are keep their state."""
    params = equation.params
    n_for_test, n_shared = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    initial = values[n_shared:]

    def state_from(carry: Sequence[Value]) -> list[Value]:
        return [*_run(graph, params["cond_jaxpr"], [*values[:n_for_test], *carry]), *carry]

    def any_running(is_running: Value) -> str:
        count = graph.add("ReduceSum", graph.cast(graph.matrix(is_running), np.int64), keepdims=0)
        return graph.cast(count, bool)

    def advance(is_running: Value, new: Value, old: Value) -> Tensor:
        # Under `vmap`, the test has the leading axes of the state.
        spread = positions(is_running.shape).repeat(old.size // is_running.size)
        condition = as_operand(pick(graph, [is_running], spread))
        return Tensor(graph.where(condition, as_operand(new), as_operand(old), old.dtype), old.shape, old.dtype)

    def ports(names: Sequence[str]) -> list[Port]:
        return [Port(name, stored_type(each.dtype), ("n", each.size)) for name, each in zip(names, first, strict=True)]

    first = state_from(initial)
    with graph.collecting() as nodes:
        is_running, *carry = state = [Tensor(graph.new_name(), each.shape, each.dtype) for each in first]
        stepped = _run(graph, params["body_jaxpr"], [*values[n_for_test:n_shared], *carry])
        last = state_from([advance(is_running, *pair) for pair in zip(stepped, carry, strict=True)])
        results = [graph.add("Identity", graph.matrix(each)) for each in last]
        outputs = [Port(any_running(last[0]), bool, ()), *ports(results)]
    counter, flag = Port(graph.new_name(), np.int64, ()), Port(graph.new_name(), bool, ())
    body = Body([counter, flag, *ports([each.name for each in state])], needed_nodes(nodes, outputs), outputs)
    names = [graph.new_name() for _ in first]
    return graph.add_with_outputs(names, "Loop", "", any_running(first[0]), *map(graph.matrix, first), body=body)[1:]


_RULES = elementwise.RULES | indexing.RULES | reductions.RULES | trees.RULES
_CONTROL_FLOW: dict[str, Rule] = {
    **dict.fromkeys(("jit", "remat2"), partial(_call, "jaxpr")),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), partial(_call, "call_jaxpr")),
    "custom_vmap_call": partial(_call, "call"),
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
