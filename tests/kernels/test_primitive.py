import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from tests.helpers import fit, regression
from tests.kernels.tables import needs_kernels

pytestmark = [needs_kernels, pytest.mark.core]
X, Y = regression(150, missing=0.1)


def fit_and_predict(X, y, rate=0.5):
    return fit(je.boosting(je.tree(max_depth=2), n_rounds=3, learning_rate=rate), X, y)(X)


def test_a_cpu_program_calls_the_kernels_and_an_export_does_not():
    function = jax.jit(fit_and_predict)
    program = function.lower(X, Y).as_text()
    assert all(f"@jaxens_{name}" in program for name in ("bin", "grow", "add_leaves"))
    exported = jax.export.export(function)(X, Y)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(X, Y), function(X, Y), atol=1e-5)


def test_a_program_for_another_platform_holds_no_kernel():
    model = fit(je.bagging(je.tree(), n_members=2), X, Y)
    assert "@jaxens_" not in jax.jit(model.__call__).trace(X).lower(lowering_platforms=("cuda",)).as_text()


def test_nested_maps_over_different_arguments_equal_a_loop():
    targets, rates = np.stack([Y, Y**2, -Y]), jnp.array([0.1, 1.0])
    mapped = jax.jit(jax.vmap(jax.vmap(fit_and_predict, (None, None, 0)), (None, 1, None)))(X, targets.T, rates)
    expected = [[fit_and_predict(X, y, rate) for rate in rates] for y in targets]
    np.testing.assert_allclose(mapped, expected, atol=1e-5)


def test_a_mapped_export_gives_what_the_kernels_give():
    model = fit(je.bagging(je.tree(), n_members=2), X, Y)
    mapped, batches = jax.jit(jax.vmap(model.__call__)), X.reshape(3, 50, 4)
    np.testing.assert_allclose(jax.export.export(mapped)(batches).call(batches), mapped(batches), atol=1e-6)


@pytest.mark.parametrize("learner", [je.stump(), je.bagging(je.tree(max_depth=2), n_members=2)], ids=["one", "sum"])
def test_maps_over_rows_and_models_in_either_order_equal_a_loop(learner):
    models, tables = [fit(learner, X, y) for y in (Y, Y**2)], X.reshape(25, 6, 4)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    expected = np.stack([model(X).reshape(25, 6) for model in models])
    rows_inside = jax.vmap(jax.vmap(je.predict, (None, 1)), (0, None))(stack, tables.swapaxes(0, 1))
    rows_outside = jax.vmap(jax.vmap(je.predict, (0, None)), (None, 0), 1)(stack, tables)
    np.testing.assert_allclose([rows_inside, rows_outside], [expected, expected], atol=1e-6)


def test_derivatives_pass_through_the_leaves():
    # Predictions move with the targets' origin, and scale with their unit.
    predictions, slopes = jax.jvp(lambda shift, unit: fit_and_predict(X, unit * Y + shift), (0.0, 1.0), (2.0, 1.0))
    np.testing.assert_allclose(slopes, 2 + predictions, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype float64")
def test_a_forest_fitted_in_float64_predicts_where_that_is_off():
    with jax.enable_x64(True):
        model = fit(je.bagging(je.stump(), n_members=2), X, Y)
        expected = model(X)
    np.testing.assert_allclose(model(X), expected, atol=1e-6)


def test_a_tree_predicts_with_jit_turned_off():
    model = fit(je.stump(), X, Y)
    expected = model(X)
    with jax.disable_jit():
        np.testing.assert_array_equal(model(X), expected)
