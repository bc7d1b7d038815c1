"""The bound on compiled programs."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxens.core import programs
from jaxens.core.programs import bounded_jit

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def room_for_few(monkeypatch):
    monkeypatch.setattr(programs, "_programs", {})
    monkeypatch.setattr(programs, "_MOST_OPERATIONS", 0)
    monkeypatch.setattr(programs, "_FEWEST_KEPT", 2)


def test_the_least_recently_used_program_goes_and_the_users_stay():
    traced = []

    def double(x):
        traced.append(len(x))
        return 2 * x

    ours, users = bounded_jit(double), jax.jit(double)
    users(np.ones(9))
    for n in 1, 2, 1, 3, 1, 2:
        np.testing.assert_array_equal(ours(np.ones(n)), [2] * n)
    users(np.ones(9))
    assert traced == [9, 1, 2, 3, 2]


def test_static_arguments_go_by_position_or_name_and_transforms_pass_through():
    @partial(bounded_jit, static_argnames="power")
    def raised(x, power):
        return x ** int(power)

    assert [raised(2.0, 2), raised(2.0, power=3), raised(x=3.0, power=2)] == [4, 8, 9]
    np.testing.assert_array_equal(jax.vmap(jax.grad(raised), (0, None))(np.arange(3.0), 2), [0, 2, 4])
    with jax.enable_x64():
        assert raised(2.0, 2).dtype == np.float64
