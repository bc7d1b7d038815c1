"""`soft_trees`, as a layer and as a learner."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxens as je
from tests.helpers import KEY, classification, fit, regression

init, apply = je.soft_trees.init, je.soft_trees.apply


def reference(parameters, X):
    """The documented formula, by recursion."""
    kernel, bias, leaves = (np.asarray(parameters[name], float) for name in ("kernel", "bias", "leaves"))

    def value_of(node, tree):
        if node >= len(bias):
            return leaves[node - len(bias), tree][None]
        right = 1 / (1 + np.exp(-10 * (X @ kernel[:, node, tree] + bias[node, tree])))[:, None]
        return (1 - right) * value_of(2 * node + 1, tree) + right * value_of(2 * node + 2, tree)

    n_trees = bias.shape[1]
    return 4 / n_trees**0.5 * sum(value_of(0, tree) for tree in range(n_trees))


@pytest.mark.parametrize("depth, n_outputs", [(1, 2), (3, 1), (3, 2)])
def test_the_layer_matches_a_recursive_reference(depth, n_outputs):
    X, _ = regression(12)
    parameters = jax.jit(partial(init, n_trees=5, depth=depth, n_outputs=n_outputs))(KEY, X)
    outputs = jax.jit(apply)(parameters, X.reshape(3, 4, 4))
    np.testing.assert_allclose(outputs, reference(parameters, X).reshape(3, 4, n_outputs), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("n_outputs", [1, 2])
def test_the_layers_gradients_match_finite_differences_of_the_reference(n_outputs):
    rng = np.random.default_rng(0)
    X, _ = regression(12)
    point = jax.device_get(init(KEY, X, n_trees=3, depth=2, n_outputs=n_outputs)) | {"X": X}
    gradient = jax.jit(jax.grad(lambda point: jnp.sum(apply(point, point["X"]) ** 2)))(point)
    for name, value in point.items():
        direction = rng.normal(size=value.shape)
        ends = [point | {name: value + step * direction} for step in (1e-6, -1e-6)]
        above, below = (np.sum(reference(end, end["X"]) ** 2) for end in ends)
        np.testing.assert_allclose(np.vdot(gradient[name], direction), (above - below) / 2e-6, rtol=1e-3)


def test_it_learns_a_slanted_step_from_a_frame_in_any_units():
    X, _ = regression(600)
    y = 1e4 * ((X[:, 0] > X[:, 1]) + (X[:, 2] > 1) + (X[:, 3] > 0))
    frame = pd.DataFrame(
        {"a": X[:, 0] * 1e5, "b": X[:, 1] * 1e-5, "c": np.where(X[:, 2] > 1, np.nan, X[:, 2]), "d": X[:, 3] > 0}
    ).replace({"d": {True: "up", False: "down"}})
    model = fit(je.soft_trees(n_trees=4, depth=2, n_epochs=40, learning_rate=0.01), frame[:400], y[:400])
    assert je.evaluate(model, frame[400:], y[400:]) < 0.1 * y.var()


@pytest.mark.slow
def test_a_warm_start_trains_on_and_keeps_the_shape_of_the_trees():
    X, y = classification(200, 3)
    learner = je.soft_trees(n_trees=4, depth=2, n_epochs=3, patience=None)
    first = fit(learner, X, y, loss=je.losses.softmax())
    assert je.evaluate(fit(learner, X, y, init=first), X, y) < je.evaluate(first, X, y)
    with pytest.raises(ValueError, match="keep the n_trees and depth"):
        fit(je.soft_trees(n_trees=4, depth=3), X, y, init=first)


@pytest.mark.slow
def test_the_layer_is_a_network_that_saves_and_loads(tmp_path):
    X, y = regression(200)
    model = fit(je.network(init, apply, n_epochs=20), X, y)
    assert je.evaluate(model, X, y) < 0.3 * y.var()
    je.save(model, tmp_path / "model.npz")
    np.testing.assert_array_equal(je.load(tmp_path / "model.npz")(X), model(X))


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: je.soft_trees(depth=10**9), "depth must be from 1 to"),
        (lambda: je.soft_trees(n_trees=0), "n_trees must be"),
        (lambda: je.soft_trees(n_trees=10**9), "lower n_trees or depth"),
        (lambda: init(KEY, np.zeros((1, 10**5)), n_trees=1000, depth=8), "lower n_trees or depth"),
        (lambda: init(KEY, np.zeros((1, 0))), "at least one input"),
        (lambda: apply(jax.eval_shape(init, KEY, np.zeros((1, 3))), np.zeros((6, 2))), r"shape \(\.\.\., 3\)"),
    ],
)
def test_bad_sizes_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_it_prints_as_its_call():
    assert repr(je.soft_trees(depth=5, patience=None)) == "soft_trees(depth=5, patience=None)"
