"""Mistaken settings are refused with a short message that says what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from jaxens.core import settings
from jaxens.core.pytree import brief
from tests.helpers import fit, regression


def test_a_flag_takes_booleans_of_any_library():
    for value in (True, 1, 1.0, np.True_, np.int8(1), np.array(True), jnp.array(True)):
        assert settings.flag("joint", value) is True
    for value in (False, 0, None, np.False_, jnp.array(False)):
        assert settings.flag("joint", value) is False


@pytest.mark.parametrize("value", ["False", "", b"1", 2, 0.5, np.nan, [True], np.array([True]), np.array("1"), len])
def test_a_flag_refuses_anything_else(value):
    with pytest.raises(TypeError, match="joint must be True or False"):
        settings.flag("joint", value)


def test_a_tree_checks_its_flag():
    with pytest.raises(TypeError, match="random_thresholds must be True or False"):
        je.extra_trees(random_thresholds="False")


def test_a_flag_cannot_be_traced():
    with pytest.raises(TypeError, match="joint changes the program"):
        jax.jit(lambda value: settings.flag("joint", value))(True)


def test_a_dict_of_large_arrays_prints_as_their_shapes():
    loss = je.losses.custom(jnp.subtract, params={"costs": np.ones((9, 9), np.float32)})
    assert repr(loss) == "custom(fn=subtract, params={'costs': float32[9, 9]})"


def test_a_long_learner_is_named_briefly():
    assert brief(je.tree(max_depth=2)) == "tree(max_depth=2)"
    assert brief(je.averaging([je.tree(max_depth=depth) for depth in range(1, 9)])) == "averaging(...)"


@pytest.mark.parametrize(
    ("factory", "name", "ending"),
    [
        (je.gradient_boosting, "num_leaves", "Use max_leaves."),
        (je.gradient_boosting, "n_estimators", "Use n_rounds."),
        (je.random_forest, "n_estimators", "Use n_members."),
        (je.deep_ensemble, "max_iter", "Use n_epochs."),
        (je.boosting, "eta", "Use learning_rate."),
        (je.svm, "C", "Use l2, which is 1 / C."),
        (je.tree, "sample_weight", "Pass weights= to fit."),
        (je.tree, "max_dept", "Did you mean max_depth?"),
        (je.bagging, "max_depth", "goes in its own call."),
        (je.tree, "n_estimators", "'n_estimators'."),
        (je.oblivious_tree, "num_leaves", "'num_leaves'."),
    ],
)
def test_a_foreign_or_misspelt_name_points_to_ours_if_there_is_one(factory, name, ending):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'") as raised:
        factory(**{name: 1})
    assert str(raised.value).endswith(ending)


def test_under_a_trace_a_learner_prints_without_its_unknown_numbers():
    texts = []
    jax.eval_shape(lambda learner: texts.append(repr(learner)), je.averaging([je.stump(l2=2), je.mlp(n_epochs=3)]))
    assert texts == ["averaging([tree(max_depth=1), mlp(n_epochs=3)])"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda large, X, y: fit(je.averaging([large, je.frozen(jnp.ravel)]), X, y, offset=y),
        lambda large, X, y: fit(large, X, y, init=fit(je.constant(), X, y)),
        lambda large, X, y: large.warm_start_from(large, None),
        lambda large, X, y: je.stacking(large),
    ],
)
def test_no_message_spells_out_a_large_learner(mistake):
    with pytest.raises((TypeError, ValueError)) as raised:
        mistake(je.stacking(je.auto().learners), *regression(16))
    assert len(str(raised.value)) < 150
