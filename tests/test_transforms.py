"""A whole fit under `grad`, `vmap` and `export`, and the block sizes that accelerators get."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from tests.helpers import KEY, classification, fit, regression, ridge
from tests.reference import finite_difference


def cauchy(score, y, scale):
    return jnp.log1p(((score - y) / scale) ** 2)


def two_scores(score, y, scale):
    return ((y - score[0]) * jnp.exp(-score[1])) ** 2 / scale + score[1]


def booster(base):
    return je.boosting(base, n_rounds=3, learning_rate=0.5)


@pytest.mark.parametrize(
    ("learner", "make_loss"),
    [
        (booster(je.tree(max_depth=2, l2=1)), lambda scale: je.losses.squared_error()),
        (booster(je.stump(l2=1)), lambda scale: je.losses.custom(cauchy, params=scale)),
        (booster(je.stump()), lambda scale: je.losses.quantile(0.3)),
        (
            je.boosting(je.oblivious_tree(max_depth=2, search_fraction=0.7), n_rounds=3, joint=True),
            lambda scale: je.losses.custom(two_scores, params=scale, n_outputs=2),
        ),
        (booster(ridge), lambda scale: je.losses.absolute_error()),
        (je.random_forest(n_members=2, max_depth=2), lambda scale: je.losses.squared_error()),
        (je.constant(), lambda scale: je.losses.custom(two_scores, params=scale, n_outputs=2)),
        (je.linear(), lambda scale: je.losses.custom(cauchy, params=scale)),
        (je.linear(l2=1), lambda scale: je.losses.quantile(0.3)),
        (je.stacking([ridge, je.frozen(lambda X: X[:, 0])], folds=2), je.losses.huber),
        (je.mlp(hidden=(4,), n_epochs=3, activation=jnp.tanh), lambda scale: je.losses.squared_error()),
    ],
    ids=[
        "newton",
        "curved-search",
        "kinked-search",
        "joint",
        "kinked-multiplier",
        "forest",
        "coupled-scores",
        "linear",
        "kinked-linear",
        "stack",
        "mlp",
    ],
)
@pytest.mark.slow
def test_grad_through_a_fit_matches_finite_differences(learner, make_loss):
    rng = np.random.default_rng(0)
    (X, y), X_new = regression(60), regression(20, seed=1)[0]

    @jax.jit
    def outcome(inputs):
        weights, y, scale = inputs[:60], inputs[60:120], inputs[120]
        return jnp.sin(fit(learner, X, y, loss=make_loss(scale), weights=weights)(X_new)).sum()

    with jax.enable_x64():
        inputs, direction = np.concatenate([rng.uniform(1.1, 2, 60), y, [0.7]]), rng.normal(size=121)
        gradient = np.asarray(jax.jit(jax.grad(outcome))(inputs))
        expected = float(finite_difference(outcome, inputs, direction, 1e-7))
    assert abs(expected) > 0.01
    np.testing.assert_allclose(gradient @ direction, expected, rtol=1e-3)


@pytest.mark.slow
def test_grad_in_penalties_and_members_weights_matches_finite_differences():
    (X, y), held_out = regression(40), regression(20, seed=1)

    @jax.jit
    def outcome(settings):
        trees = booster(je.stump(l2=settings[0]))
        members = [trees, je.svm(l2=settings[1], gamma=settings[2], n_landmarks=8)]
        return je.evaluate(fit(je.averaging(members, weights=settings[3:]), X, y), *held_out)

    with jax.enable_x64():
        settings = np.array([3.0, 0.5, 0.2, 1.0, 2.0])
        expected = [float(finite_difference(outcome, settings, axis, 1e-6)) for axis in np.eye(5)]
        np.testing.assert_allclose(jax.jit(jax.grad(outcome))(settings), expected, rtol=1e-3)
    assert np.abs(expected).min() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "learner",
    [je.linear(), je.svm(n_landmarks=8), je.mlp(hidden=(4,), n_epochs=3, activation=jnp.tanh)],
    ids=["linear", "svm", "mlp"],
)
def test_grad_in_the_inputs_of_a_smooth_model_matches_finite_differences(learner):
    X, y = regression(40)
    with jax.enable_x64():
        model, (point, direction) = fit(learner, X, y), np.random.default_rng(0).normal(size=(2, 5, 4))
        outcome = jax.jit(lambda X: model(X).sum())
        expected = float(finite_difference(outcome, point, direction, 1e-6))
        np.testing.assert_allclose(np.vdot(jax.grad(outcome)(point), direction), expected, rtol=1e-5)
    assert expected != 0


@pytest.mark.slow
def test_grad_through_100_rounds_takes_at_most_4_times_the_memory_of_the_fit():
    def outcome(weights, X, y):
        return fit(je.gradient_boosting(), X, y, loss=je.losses.logistic(), weights=weights)(X[:8]).sum()

    def peak(function):
        shapes = [jax.ShapeDtypeStruct((200_000, *shape), jnp.float32) for shape in ((), (8,), ())]
        return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert peak(jax.grad(outcome)) <= 4 * peak(outcome)


@pytest.mark.parametrize(
    "make",
    [
        je.tree,
        je.oblivious_tree,
        lambda **depth: je.tree(max_leaves=12, **depth),
        lambda **depth: je.gradient_boosting(n_rounds=2, **depth),
    ],
    ids=["levels", "oblivious", "queue", "boosted"],
)
def test_vmap_over_a_depth_limit_equals_static_depths(make):
    X, y = regression()
    mapped = jax.jit(jax.vmap(lambda limit: fit(make(max_depth=4, depth_limit=limit), X, y)(X)))(jnp.array([0, 2, 9]))
    np.testing.assert_allclose(mapped[0], y.mean(), atol=1e-5)
    np.testing.assert_allclose(mapped[1], fit(make(max_depth=2), X, y)(X), atol=1e-5)
    assert np.mean((mapped[2] - y) ** 2) < np.mean((mapped[1] - y) ** 2)


def test_vmap_over_data_sets_equals_least_squares_on_each():
    X, y = map(np.stack, zip(*(regression(30, seed=seed) for seed in range(3)), strict=True))
    slopes = jax.vmap(lambda X, y: fit(je.linear(l2=0, intercept=False), X, y).params.coefficients)(X, y)
    np.testing.assert_allclose(slopes, [np.linalg.lstsq(*each)[0] for each in zip(X, y, strict=True)], atol=1e-4)


RUN_EXPORTED = """
import pathlib, sys, jax, numpy as np
folder = pathlib.Path(sys.argv[1])
predict, X = jax.export.deserialize(bytearray((folder / "model").read_bytes())).call, np.load(folder / "X.npy")
np.save(folder / "found.npy", np.concatenate([predict(X[:1]), predict(X[1:])]))
assert "jaxens" not in sys.modules
"""


@pytest.mark.core
@pytest.mark.slow
def test_an_export_with_any_number_of_rows_runs_without_jaxens(tmp_path):
    X, y = regression(600, missing=0.1)
    forest = fit(je.quantile_forest(n_members=8, max_depth=2), X, y)
    booster, intervals = (
        fit(je.boosting(je.stump()), X, y > 0, loss=je.losses.logistic()),
        je.jackknife_plus(forest, X, y),
    )

    def answers(X):
        asked = booster(X), je.predict_scores(booster, X), je.predict_labels(booster, X), forest(X), intervals(X)
        return jnp.column_stack([*asked, je.uncertainty(forest, X).epistemic, je.predict_quantiles(forest, X, 0.3)])

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), jnp.float32)
    (tmp_path / "model").write_bytes(jax.export.export(jax.jit(answers))(rows).serialize())
    np.save(tmp_path / "X.npy", X)
    subprocess.run([sys.executable, "-c", RUN_EXPORTED, tmp_path], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), answers(X), atol=1e-5)


def test_a_model_passes_through_jit_vmap_grad_and_export():
    X, y = classification()
    model = fit(je.gradient_boosting(n_rounds=5, max_depth=2), X, np.array(["no", "yes"])[y], loss=je.losses.logistic())
    expected = model(X)
    np.testing.assert_allclose(jax.jit(je.predict)(model, X), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(lambda row: model(row[None])[0])(X), expected, rtol=1e-5)
    restored = jax.export.deserialize(jax.export.export(jax.jit(lambda X: model(X)))(X).serialize())
    np.testing.assert_allclose(restored.call(X), expected, rtol=1e-5)
    gradient = jax.grad(lambda model: je.predict_scores(model, X).sum(), allow_int=True)(model).params.members
    np.testing.assert_allclose(gradient.leaf_values, 0.1 * model.params.members.leaf_weights, rtol=1e-5)


def test_a_fit_whose_arguments_are_all_constants_runs_inside_jit():
    X, y = regression()
    np.testing.assert_allclose(jax.jit(lambda: fit(ridge, X, y, progress=True)(X))(), fit(ridge, X, y)(X), atol=1e-5)


@pytest.mark.core
def test_vmap_over_a_value_that_a_function_closes_over():
    X, y = regression()

    def train_loss(rate):
        return je.evaluate(fit(je.boosting(ridge, n_rounds=1, learning_rate=lambda _: rate), X, y), X, y)

    np.testing.assert_allclose(
        jax.vmap(train_loss)(jnp.array([0.0, 1.0])), [y.var(), je.evaluate(fit(ridge, X, y), X, y)], rtol=1e-4
    )


def test_vmap_returns_a_stack_of_models():
    X, y = regression()
    models = jax.vmap(lambda key: je.fit(key, je.bootstrap(ridge), X, y))(jax.random.split(KEY, 3))
    assert jax.vmap(je.predict, (0, None))(models, X).shape == (3, 200)
    with pytest.raises(ValueError, match="stack of models"):
        models(X)
