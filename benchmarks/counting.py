"""Count what a program would cost an accelerator, by running its jaxpr on any device with counters beside it."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

COUNTERS = "loop tests", "branches", "matmul operations"
LOOP_TEST, BRANCH, OPERATION = np.eye(len(COUNTERS), dtype=np.float32)
CALLS = "jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"


def count(function, *arguments, skip_matmuls=False):
    """The `COUNTERS` of one call, and its result.

    A loop test is one of a `while`, whose trip count is not fixed, and a branch is a `cond`. A GPU waits for the host
    at each. With `skip_matmuls` every product is zeros, which is quick, and right if no trip count depends on one.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    run = jax.jit(partial(Interpreter(skip_matmuls).run, program))
    counts, results = run(*jax.tree.leaves(arguments))
    return dict(zip(COUNTERS, map(int, counts), strict=True)), jax.tree.unflatten(jax.tree.structure(shapes), results)


class Interpreter:
    """Each method gives the counts and a list of results."""

    def __init__(self, skip_matmuls):
        self.skip_matmuls = skip_matmuls

    def run(self, program, *arguments):
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", [])
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(variables):
            return [each.val if hasattr(each, "val") else values[each] for each in variables]

        total = jnp.zeros(len(COUNTERS), jnp.float32)
        for equation in jaxpr.eqns:
            counts, results = self.equation(equation, read(equation.invars))
            total = total if counts is None else total + counts
            values.update(zip(equation.outvars, results, strict=True))
        return total, read(jaxpr.outvars)

    def equation(self, equation, operands):
        name, params = equation.primitive.name, equation.params
        inner = [value for value in params.values() if hasattr(value, "eqns")]
        if name in CALLS:
            return self.run(*inner, *operands)
        if name == "scan":
            return self.run_scan(operands, *scan_sizes(equation), **params)
        if name in ("while", "cond"):
            return getattr(self, f"run_{name}")(operands, **params)
        assert not inner or name.startswith(("scatter", "reduce")), f"cannot count inside {name}"
        if name == "dot_general":
            return self.run_matmul(equation, operands)
        results = equation.primitive.bind(*operands, **params)
        return None, results if equation.primitive.multiple_results else [results]

    def run_matmul(self, equation, operands):
        (summed_axes, _), _ = equation.params["dimension_numbers"]
        shape = equation.outvars[0].aval
        operations = 2.0 * shape.size * math.prod(operands[0].shape[axis] for axis in summed_axes)
        if self.skip_matmuls:
            return operations * OPERATION, [jnp.zeros(shape.shape, shape.dtype)]
        return operations * OPERATION, [equation.primitive.bind(*operands, **equation.params)]

    def run_while(self, operands, *, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts):
        of_test, rest = operands[:cond_nconsts], operands[cond_nconsts:]
        of_body, start = rest[:body_nconsts], rest[body_nconsts:]

        def is_running(carry):
            return self.run(cond_jaxpr, *of_test, *carry)[1][0]

        def step(state):
            total, carry = state
            counts, results = self.run(body_jaxpr, *of_body, *carry)
            # Under `vmap` there is a flag for each member, and one that is done keeps its values.
            flags = is_running(carry)
            if jnp.ndim(flags):
                results = [
                    lax.select(lax.broadcast_in_dim(flags, old.shape, range(flags.ndim)), new, old)
                    for new, old in zip(results, carry, strict=True)
                ]
            return total + counts + LOOP_TEST, results

        return lax.while_loop(lambda state: jnp.any(is_running(state[1])), step, (LOOP_TEST, list(start)))

    def run_scan(self, operands, n_constants, n_carried, *, jaxpr, length, reverse, **_):
        constants, rest = operands[:n_constants], operands[n_constants:]

        def step(carry, inputs):
            counts, results = self.run(jaxpr, *constants, *carry, *inputs)
            return results[:n_carried], (counts, results[n_carried:])

        carry, (counts, outputs) = lax.scan(step, rest[:n_carried], rest[n_carried:], length, reverse)
        return counts.sum(0), [*carry, *outputs]

    def run_cond(self, operands, *, branches, **_):
        index, *inputs = operands
        counts, results = lax.switch(index, [partial(self.run, branch) for branch in branches], *inputs)
        return counts + BRANCH, results


def scan_sizes(equation):
    """How many operands are constants, and how many are carried. Each version of JAX records that differently."""

    def count_unscanned(variables, types):
        return sum(outer.aval.ndim == inner.ndim for outer, inner in zip(variables, types, strict=True))

    body = equation.params["jaxpr"]
    n_carried = count_unscanned(equation.outvars, body.out_avals)
    return count_unscanned(equation.invars, body.in_avals) - n_carried, n_carried
