import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxens as je
from tests import reference
from tests.helpers import fit, regression

ONE_FULL_ROUND = {"n_rounds": 1, "learning_rate": 1}


@pytest.mark.parametrize(
    "wrap", [lambda tree: tree, lambda tree: je.boosting(tree, **ONE_FULL_ROUND)], ids=["alone", "boosted"]
)
@settings(max_examples=6)
@given(seed=st.integers(0, 1000), l2=st.sampled_from([0, 3]), least=st.sampled_from([1, 20]))
def test_it_matches_the_exact_reference(wrap, seed, l2, least):
    X, y = regression(280, 3, seed, missing=0.1)
    X, weights = (X * 8).round(), np.random.default_rng(seed).integers(4, 12, 280) / 4
    options = {"max_depth": 4, "l2": l2, "min_leaf_weight": least}
    predictions = fit(wrap(je.oblivious_tree(**options)), X, y, weights=weights)(X)
    np.testing.assert_allclose(predictions, reference.oblivious_tree(X, y, weights, **options), atol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("tree", [je.oblivious_tree, je.tree])
def test_testing_whole_columns_equals_walking_each_tree(tree):
    X, y = regression(300, missing=0.1)
    model = fit(je.boosting(tree(max_depth=4, min_leaf_weight=25), n_rounds=5), X.round(1), y)
    thresholds = np.unique(model.params.members.nodes.threshold)
    values = np.concatenate([thresholds, np.nextafter(thresholds, np.inf), [np.nan, -np.inf, -0.0]], dtype=np.float32)
    X_new = np.random.default_rng(0).choice(values, (2000, 4))
    one_at_a_time = jax.vmap(lambda row: model(row[None])[0])(X_new)
    np.testing.assert_allclose(model(X_new), one_at_a_time, atol=1e-6)


def test_a_depth_past_the_limit_is_refused():
    with pytest.raises(ValueError, match=r"max_depth.*12"):
        je.oblivious_tree(max_depth=13)
