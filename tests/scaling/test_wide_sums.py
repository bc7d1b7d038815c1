"""More rows on a mesh than one device's 32-bit sums can take. The limit is lowered, so that small tables pass it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxens as je
from jaxens.api.placement import find_layout
from jaxens.core.mesh import current_layout, on_shards
from jaxens.trees import fixed_point
from jaxens.trees.fixed_point import Scale
from jaxens.trees.spreads import sample_positions
from tests.helpers import classification, fit, regression

X, Y = regression(400, missing=0.1)
X[:, 3] = np.random.default_rng(0).integers(0, 9, 400)
Y += X[:, 3] % 2
# One device has most of the weight.
WEIGHTS = np.where(np.arange(400) < 100, 7.0, 1.0)


def four_devices():
    return jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))


@pytest.fixture
def lower_limit(monkeypatch):
    def lower_limit():
        monkeypatch.setattr(fixed_point, "MAX_ROWS", 100)
        jax.clear_caches()

    yield lower_limit
    jax.clear_caches()


def test_sums_beyond_int32_are_added_exactly_and_rounded_once():
    sums = np.random.default_rng(0).integers(-(2**30), 2**30, (4, 2, 500, 3, 1, 1), np.int32)
    scale = Scale(*jnp.array([8.0, 16.0, 32.0]), on_device=Scale(*jnp.ones(3)))

    def difference(own, scale):
        parent, child = (scale.add_devices(each) for each in own[0])
        return None, scale.rounded(parent - child, first_target=2)

    with current_layout(find_layout(None, four_devices())):
        _, found = jax.jit(lambda *arguments: on_shards(difference, *arguments))(sums, scale)
    parent, child = sums.astype(np.int64).sum(0)
    assert np.abs(parent - child).max() > 2**32
    np.testing.assert_array_equal(found, np.floor((parent - child) / np.reshape([8, 16, 32], (3, 1, 1)) + 0.5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("learner", "y", "loss"),
    [
        (je.boosting(je.tree(max_depth=3, categorical=[3]), n_rounds=2), Y > 0, je.losses.logistic()),
        (je.oblivious_tree(max_depth=3, categorical=[3]), Y, None),
        (je.tree(max_leaves=9, categorical=[3]), classification(400, 3)[1], je.losses.softmax()),
    ],
    ids=["subtraction", "oblivious", "queue"],
)
def test_wide_sums_give_the_one_device_model(learner, y, loss, lower_limit):
    expected = fit(learner, X, y, loss=loss, weights=WEIGHTS)(X)
    lower_limit()
    np.testing.assert_allclose(
        fit(learner, X, y, loss=loss, weights=WEIGHTS, mesh=four_devices())(X), expected, atol=1e-5
    )


@pytest.mark.parametrize(("n_rows", "n_devices"), [(2**26 + 1, 1), (2**28 + 4, 4)])
def test_too_many_rows_for_each_device_are_refused(n_rows, n_devices):
    mesh = four_devices() if n_devices > 1 else None
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((n_rows, 1), (n_rows,))]
    with pytest.raises(ValueError, match=f"at most 67,108,864 rows on each device.* on {n_devices}"):
        jax.eval_shape(lambda X, y: fit(je.stump(), X, y, mesh=mesh), *shapes)


def test_the_sample_for_column_spreads_is_found_without_moving_rows():
    weights = np.random.default_rng(0).integers(0, 4, 40_000).astype(np.float32)
    with current_layout(layout := find_layout(None, four_devices())):
        program = jax.jit(sample_positions).lower(layout.place(weights)).compile()
    np.testing.assert_allclose(program(layout.place(weights)), sample_positions(weights), atol=3)
    assert "collective-permute" not in program.as_text()
