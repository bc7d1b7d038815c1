"""What is compiled: for accelerators, under `vmap`, and from the persistent cache."""

import math
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxens as je
from jaxens.core.platforms import lowering_for
from tests.helpers import KEY

FIT_AND_COUNT_CACHE_USE = """
import collections, jax, numpy as np, jaxens as je
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
X = np.random.default_rng(0).normal(size=(100, 3))
for learner in je.gradient_boosting(n_rounds=2, max_depth=1), je.random_forest(n_members=2, max_depth=1):
    print(je.evaluate(je.fit(jax.random.key(0), learner, X, X[:, 0]), X, X[:, 0]))
print(events["cache_hits"], events["cache_misses"])
"""


def lowered(learner, n_rows, platform):
    """The text of a fit's program, with the block sizes that an accelerator gets."""
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((n_rows, 28), (n_rows,))]
    program = jax.jit(lambda X, y: je.fit(KEY, learner, X, y)(X[:8]))
    with lowering_for(platform):
        return jax.export.export(program, platforms=[platform])(*shapes).mlir_module()


def shapes_in(program):
    return {tuple(map(int, sizes.split("x")[:-1])) for sizes in re.findall(r"tensor<((?:\d+x)+)", program)}


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_array_in_a_deep_booster_exceeds_the_rows_statistics_for_each_column(platform):
    n_rows = 10_000_000
    program = lowered(je.gradient_boosting(max_depth=10), n_rows, platform)
    assert max(map(math.prod, shapes_in(program))) <= 3 * 28 * n_rows


@pytest.mark.parametrize(
    "learner",
    [je.random_forest(n_members=7, max_depth=3), je.cross_fit(je.tree(max_depth=3), folds=7)],
    ids=["members", "folds"],
)
def test_an_accelerator_batches_histograms(learner):
    program = lowered(learner, 1000, "cuda")
    assert (7, 1000, 28, 2) in shapes_in(program)


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    command = [sys.executable, "-c", FIT_AND_COUNT_CACHE_USE]
    first, second = (subprocess.check_output(command, env=os.environ | cache, text=True).split() for _ in range(2))
    assert first[:2] == second[:2]
    assert int(first[-1]) > 0
    assert int(second[-2]) >= int(first[-1])
    assert int(second[-1]) == 0
