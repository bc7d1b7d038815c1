"""Draws of rows that a mesh divides: the sample of one device, with no array of all the rows on any."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxens as je
from jaxens.api.seen_rows import _find_earlier_rows
from jaxens.core.data import Data
from jaxens.core.mesh import Layout, current_layout, spread_rows
from jaxens.core.numerics import sharded
from jaxens.data.seen import RowHashes
from jaxens.sampling import _draws
from jaxens.sampling._holdout import draw_holdout
from jaxens.sampling._minibatches import draw_epoch
from jaxens.sampling._units import Units

KEY = jax.random.key(0)
N = 204
RNG = np.random.default_rng(0)
# One shard has no weight at all.
WEIGHTS = (RNG.integers(0, 4, N) * (np.arange(N) // 51 != 1)).astype(np.float32)
GROUPS = (3 * RNG.integers(0, 60, N)).astype(np.int32)
CLASSES = RNG.integers(0, 3, N).astype(np.int32)


def layout_for(shape, axes):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return Layout(Mesh(devices, ("a", "b")[: len(shape)], (AxisType.Auto,) * len(shape)), axes, "rows")


LAYOUTS = {
    "four": ((4,), ("a",)),
    "three": ((3,), ("a",)),
    "two axes in another order": ((2, 2), ("b", "a")),
    "a further axis": ((2, 2), ("b",)),
}


def on_mesh(fn, name="four"):
    def run(*rows):
        with current_layout(layout_for(*LAYOUTS[name])):
            return fn(*spread_rows(rows))

    return jax.jit(run)


def whole_arrays(text, n_rows):
    """The shapes in a device's program that have an axis of half the rows or more."""
    shapes = set(re.findall(r"\w+\[([\d,]+)\]", text))
    return sorted(shape for shape in shapes if max(map(int, shape.split(","))) >= n_rows // 2)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow][: name != "four"]) for name in LAYOUTS])
def test_row_operations_agree_with_numpy(name):
    def operate(weights, groups, classes):
        return {
            "count": sharded.running_count(weights > 0),
            "take": sharded.take(jnp.stack([weights, -weights], 1), groups),
            "scatter": sharded.scatter(classes, groups, classes, "add"),
            "totals": sharded.segment_totals(weights[:, None], groups)[:, 0],
            "order": sharded.sort(classes, -weights)[-1],
            "below": sharded.count_below(jnp.arange(N) // 7, groups // 5),
            "gradient": jax.grad(lambda table: sharded.take(table, groups) @ weights)(weights),
        }

    expected = {
        "count": np.cumsum(WEIGHTS > 0),
        "take": np.c_[WEIGHTS, -WEIGHTS][GROUPS],
        "scatter": CLASSES + np.bincount(GROUPS, CLASSES, N),
        "totals": np.bincount(GROUPS, WEIGHTS, N),
        "order": np.lexsort((-WEIGHTS, CLASSES)),
        "below": np.searchsorted(np.arange(N) // 7, GROUPS // 5),
        "gradient": np.bincount(GROUPS, WEIGHTS, N),
    }
    jax.tree.map(np.testing.assert_array_equal, on_mesh(operate, name)(WEIGHTS, GROUPS, CLASSES), expected)


@pytest.mark.parametrize("size", range(2, 14))
def test_the_sorting_network_sorts_any_number_of_shards(size):
    # A network that sorts every sequence of zeros and ones sorts anything.
    bits = (np.arange(2**size)[:, None] >> np.arange(size)) & 1
    for partners in sharded._merge_exchange_rounds(size):
        bits = np.where(np.arange(size) < partners, bits & bits[:, partners], bits | bits[:, partners])
    np.testing.assert_array_equal(bits, np.sort((np.arange(2**size)[:, None] >> np.arange(size)) & 1))


def test_traced_labels_get_numpys_codes():
    labels = RNG.choice(np.array([-2.5, -0.0, 0.0, 7, np.inf, np.nan, -np.nan], np.float32), N - 1)
    codes = on_mesh(lambda: sharded.label_codes(labels))()
    np.testing.assert_array_equal(codes, [*np.unique(labels, return_inverse=True)[1], 0])


def test_rows_reach_the_host_a_shard_at_a_time():
    with current_layout(layout_for(*LAYOUTS["two axes in another order"])):
        np.testing.assert_array_equal(sharded.to_host(spread_rows(GROUPS)), GROUPS)


@pytest.mark.slow
def test_a_warm_start_finds_its_earlier_rows_on_other_shards():
    former = RNG.permutation(300)[:150].astype(np.uint32) + 1
    later = RNG.permutation(300)[:N].astype(np.uint32) + 1
    find = on_mesh(lambda old, new: _find_earlier_rows(RowHashes(old, old), RowHashes(new, new), len(former)))
    np.testing.assert_array_equal(
        find(former, later), [[*former, each].index(each) % 151 if each in former else -1 for each in later]
    )


def bootstraps(key, weights, groups, classes):
    units = Units.of(weights, groups)
    return {kind: _draws.resample(key, units, kind, classes if kind == "stratified" else None) for kind in _draws.KINDS}


def subsets(key, weights, groups, classes):
    data, units = Data(weights[:, None], classes, weights, groups=groups), Units.of(weights, groups)
    loss = je.losses.softmax(n_classes=3)
    return {
        "subsample": _draws.subsample(key, units, jnp.float32(0.4)),
        "holdout": draw_holdout(key, jnp.float32(0.2), data, loss, classes + weights == 3),
        "plain holdout": je.sampling.holdout().divide(key, units, None),
    }


def folds(key, weights, groups, classes):
    names = ("kfold", "stratified_kfold", "group_kfold", "forward_folds")
    schemes = [getattr(je.sampling, name)(n_folds=3) for name in names] + [je.sampling.kfold(shuffle=False)]
    return {repr(scheme): scheme.divide(key, Units.of(weights, groups), classes) for scheme in schemes}


def minibatches(key, weights, groups, classes):
    def second_batch(size, importance=None):
        epoch = draw_epoch(key, weights, size, importance, groups)
        rows, factors = epoch.minibatch(jnp.int32(1), weights + 4 * classes)
        return rows @ factors, (rows**2) @ factors, epoch.n_batches

    return {
        "small": second_batch(7),
        "large": second_batch(len(weights) // 3 + 1),
        "importance": second_batch(7, classes + 0.5),
    }


DRAWS = pytest.mark.parametrize("draw", [bootstraps, subsets, folds, minibatches])
GROUPED = pytest.mark.parametrize("is_grouped", [False, True], ids=["rows", "groups"])


@pytest.mark.slow
@DRAWS
@GROUPED
def test_mapped_draws_on_a_mesh_are_those_of_one_device(draw, is_grouped):
    def draw_twice(*rows):
        return jax.vmap(lambda key: draw(key, *rows))(jax.random.split(KEY))

    rows = WEIGHTS, GROUPS if is_grouped else None, CLASSES
    found = on_mesh(draw_twice, "three" if is_grouped else "four")(*rows)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-5), found, jax.jit(draw_twice)(*rows))


@pytest.mark.slow
@DRAWS
def test_draws_and_their_gradients_hold_no_array_of_all_the_rows(draw):
    def with_gradient(weights, groups, classes):
        def outcome(weights):
            return sum((leaf * leaf).sum(dtype=float) for leaf in jax.tree.leaves(draw(KEY, weights, groups, classes)))

        return jax.value_and_grad(outcome)(weights)

    n_rows, sharding = 2**31 - 4, NamedSharding(layout_for(*LAYOUTS["four"]).mesh, PartitionSpec("a"))
    rows = [jax.ShapeDtypeStruct((n_rows,), dtype, sharding=sharding) for dtype in ("float32", "int32", "int32")]
    assert not whole_arrays(on_mesh(with_gradient).lower(*rows).compile().as_text(), n_rows)


@pytest.mark.slow
def test_a_gradient_through_a_ring_keeps_no_step():
    def gradient(table, index):
        return jax.grad(lambda table: (sharded.take(table, index) ** 2).sum())(table)

    # An array with a row for each step would be as large as all the rows.
    assert "[4,51" not in on_mesh(gradient).lower(WEIGHTS, GROUPS).compile().as_text()


@pytest.mark.slow
def test_a_bagged_fit_with_groups_and_no_weights_holds_no_array_of_all_the_rows():
    mesh = layout_for(*LAYOUTS["four"]).mesh
    learner = je.bagging(je.constant(), n_members=2)
    n_rows, sharding = 4_000_000, NamedSharding(mesh, PartitionSpec("a"))
    X, y = (jax.ShapeDtypeStruct(shape, "float32", sharding=sharding) for shape in ((n_rows, 1), (n_rows,)))
    program = jax.jit(lambda X, y, groups: je.fit(KEY, learner, X, y, groups=groups, mesh=mesh)).lower(X, y, y)
    assert not whole_arrays(program.compile().as_text(), n_rows)


COMPILE_FOR_8_DEVICES = """
import json, sys
import conftest
import jax
from jax.sharding import NamedSharding, PartitionSpec
import jaxens as je

jax.config.update("jax_num_cpu_devices", 8)
n_rows, n_features, settings = json.loads(sys.argv[1])
mesh = jax.make_mesh((8,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
sharding = NamedSharding(mesh, PartitionSpec("rows"))
X, y = (jax.ShapeDtypeStruct(shape, "float32", sharding=sharding) for shape in ((n_rows, n_features), (n_rows,)))

def fit(X, y, weights):
    return je.fit(jax.random.key(0), je.gradient_boosting(**settings), X, y, weights=weights, mesh=mesh)

program = jax.jit(fit).lower(X, y, y).compile()
memory = program.memory_analysis()
n_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
print(json.dumps([n_bytes, program.as_text()]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"subsample": 0.5, "patience": 5}], ids=["plain", "sampled"])
def test_boosting_400_million_rows_takes_memory_in_proportion_to_a_devices_share(settings):
    n_rows, n_features = 400_000_000, 3
    arguments = json.dumps([n_rows, n_features, {"max_depth": 6, **settings}])
    command = [sys.executable, "-c", COMPILE_FOR_8_DEVICES, arguments]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    n_bytes, text = json.loads(output)
    assert not whole_arrays(text, n_rows)
    assert 0.6 < n_bytes / (n_rows / 8) / (14 * n_features + 100) <= 1
