"""Rules for the primitives that treat each element on its own."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.numerics.arrays import take
from jaxens.interop.onnx_graph.graph import Graph, Rule, Value, stored_type
from jaxens.interop.onnx_graph.indexing import broadcast

_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "add_any": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "exp": "Exp",
    "floor": "Floor",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}


def _operands(graph: Graph, equation: Any, values: tuple[Value, ...]) -> list[Any]:
    return [broadcast(graph, value, equation.outvars[0].aval.shape) for value in values]


def _arithmetic(operator: str, graph: Graph, equation: Any, *values: Value) -> str:
    operands, dtype = _operands(graph, equation, values), equation.outvars[0].aval.dtype
    if values[0].dtype == np.bool_:
        # ONNX gives booleans no order.
        return graph.cast(graph.add(operator, *(graph.cast(each, np.int32) for each in operands)), dtype)
    return graph.wrap(graph.add(operator, *operands), dtype)


def _logic(operator: str, graph: Graph, equation: Any, *values: Value) -> str:
    operands, dtype = _operands(graph, equation, values), values[0].dtype
    if dtype == np.bool_:
        return graph.add(operator, *operands)
    return graph.wrap(graph.add(f"Bitwise{operator}", *operands), dtype)


def _remainder(graph: Graph, equation: Any, *values: Value) -> str:
    return graph.add("Mod", *_operands(graph, equation, values), fmod=1)


def _erf(graph: Graph, equation: Any, value: Value) -> str:
    # onnxruntime has it only in float32.
    return graph.cast(graph.add("Erf", graph.cast(graph.matrix(value), np.float32)), value.dtype)


def _select(graph: Graph, equation: Any, which: Value, *cases: Value) -> Any:
    if isinstance(which, np.ndarray) and (which == which.flat[0]).all():
        return cases[int(which.flat[0])]
    index, result, *others = _operands(graph, equation, (which, *cases))
    for number, case in enumerate(others, 1):
        is_chosen = index if which.dtype == np.bool_ else graph.add("Equal", index, np.array(number, which.dtype))
        result = graph.where(is_chosen, case, result, cases[0].dtype)
    return result


def _convert(graph: Graph, equation: Any, value: Value) -> str:
    name, dtype = graph.matrix(value), equation.outvars[0].aval.dtype
    stored = stored_type(dtype)
    if value.dtype.kind == "f" and stored.kind == "i":
        # XLA saturates and makes NaN 0, where ONNX leaves the result undefined.
        limits = np.iinfo(dtype)
        name = graph.cast(name, np.float64)
        name = graph.add("Where", graph.add("Equal", name, name), name, np.float64(0))
        name = graph.add("Clip", name, np.float64(limits.min), np.nextafter(limits.max + 1.0, 0))
    return graph.wrap(graph.cast(name, stored), dtype)


RULES: dict[str, Rule] = {
    **{name: partial(_arithmetic, operator) for name, operator in _OPERATORS.items()},
    **{name: partial(_logic, name.title()) for name in ("and", "or", "xor", "not")},
    "convert_element_type": _convert,
    "erf": _erf,
    "rem": _remainder,
    "select_n": _select,
}


def _integer_power(x: Array, *, y: int) -> Array:
    power = reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


def _log1p(x: Array, **_: Any) -> Array:
    """The quotient cancels the rounding of `1 + x`."""
    rounded = 1 + x
    return jnp.where((rounded == 1) | (x == jnp.inf), x, jnp.log(rounded) * (x / (rounded - 1)))


def _expm1(x: Array, **_: Any) -> Array:
    """The quotient cancels the rounding of `exp(x)`."""
    rounded = jnp.exp(x)
    return jnp.where(rounded == 1, x, (rounded - 1) * jnp.where(abs(x) < 1, x / jnp.log(rounded), 1))


def _shift_right(kind: str, x: Array, count: Array) -> Array:
    """As a floored quotient, since ONNX shifts only unsigned integers. `kind` is the type that the bits are read as."""
    n_bits = 8 * x.dtype.itemsize
    powers = 2 ** np.arange(n_bits - 1).astype(f"{kind}{n_bits}")
    count = jnp.where((count < 0) | (count > n_bits), n_bits, count)
    # In two steps, since the highest powers do not fit in the type.
    first = jnp.minimum(count, n_bits - 2)
    return (x.astype(powers.dtype) // take(powers, first) // take(powers, count - first)).astype(x.dtype)


DEFINITIONS: dict[str, Callable[..., Array]] = {
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "erfc": lambda x, **_: 1 - lax.erf(x),
    "expm1": _expm1,
    "integer_pow": _integer_power,
    "is_finite": lambda x: abs(x) < jnp.inf,
    # The order of a sort, in which NaN comes last.
    "le_to": lambda x, y: (x <= y) | jnp.isnan(y),
    "lt_to": lambda x, y: (x < y) | (jnp.isnan(y) & ~jnp.isnan(x)),
    "log1p": _log1p,
    # onnxruntime's `Sigmoid` loses the digits of a small probability, which a later logarithm needs.
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "ne": lambda x, y: ~(x == y),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "shift_right_arithmetic": partial(_shift_right, "int"),
    "shift_right_logical": partial(_shift_right, "uint"),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x)),
    "square": lambda x, **_: x * x,
}
"""Primitives in terms of those that have rules. Each takes the primitive's operands and parameters."""
