import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxens as je
from jaxens.core.learner import prepare
from jaxens.core.platforms import emulating
from jaxens.trees.grow.depthwise import grow_depthwise
from jaxens.trees.grow.queued import grow_from_queue
from jaxens.trees.predict import find_leaves
from tests import reference
from tests.helpers import KEY, fit, regression


@pytest.mark.core
@pytest.mark.parametrize(
    "limits", [{"max_depth": 4}, {}, {"max_leaves": 9, "max_depth": 5}], ids=["depthwise", "queue", "best-first"]
)
@settings(max_examples=6)
@given(seed=st.integers(0, 1000), l2=st.sampled_from([0, 3]), least=st.sampled_from([1, 7]))
def test_trees_match_the_exact_reference(limits, seed, l2, least):
    X, y = regression(280, 3, seed, missing=0.1)
    X, y = (X * 8).round(), np.stack([y, np.random.default_rng(seed).normal(size=280)], 1)
    weights = np.random.default_rng(seed).integers(2, 12, 280) / 4
    options = {"l2": l2, "min_leaf_weight": least, **limits}
    predictions = fit(je.tree(**options), X, y, weights=weights)(X)
    np.testing.assert_allclose(predictions, reference.tree(X, y, weights, **options), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"max_features": 2, "random_thresholds": True}], ids=["all", "random"])
def test_both_growers_grow_the_same_tree(options):
    X, y = regression(300, 6, missing=0.1)
    X[:, 4:] = 1
    learner = je.tree(max_depth=6, **options)
    weights = jnp.asarray(np.random.default_rng(0).integers(0, 3, 300), float)
    data = je.Data(jnp.asarray(X), jnp.asarray(y), weights)
    problem = learner.problem(KEY, prepare(learner, data), data, je.losses.squared_error())
    new = jnp.asarray(np.concatenate([X, regression(1000, 6, seed=1, missing=0.1)[0]]))
    leaves = []
    for grower in grow_depthwise, grow_from_queue:
        nodes, leaf_of_row = jax.jit(grower)(problem)
        leaves.append(np.asarray(find_leaves(nodes, new)))
        np.testing.assert_array_equal(leaves[-1][:300][weights > 0], np.asarray(leaf_of_row)[weights > 0])
    assert len(set(zip(*leaves, strict=True))) == len(set(leaves[0])) == len(set(leaves[1])) > 20


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_best_first_in_batches_makes_the_splits_of_one_leaf_at_a_time(platform):
    rng, learner = np.random.default_rng(0), je.tree(max_leaves=40)
    X = rng.integers(0, 60, (2200, 2)).astype(np.float32)
    weights, noise = jnp.ones(len(X)), rng.normal(size=len(X))
    targets = {
        "smooth": np.sin(X[:, 0] / 5) * X[:, 1] / 30 + noise / 10,
        # Children gain more than their parents.
        "chequerboard": (X // 15).sum(1) % 2 + noise / 10,
        # One long branch has all the gains, so most early splits are pruned.
        "chain": (-1.1) ** X[:, 0] + noise / 10,
    }
    with emulating(platform):
        for name, y in targets.items():
            expected = reference.tree(X, y, np.asarray(weights), max_leaves=40)
            model = fit(learner, X, y)
            assert model.params.n_leaves == 40
            np.testing.assert_allclose(model(X), expected, rtol=1e-4, atol=1e-5, err_msg=name)
