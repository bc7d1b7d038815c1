"""What every learner and transform must do. To cover a new one, add a line to CASES."""

import inspect
import os
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxens as je
from jaxens.core.learner import Learner, layers
from jaxens.core.refitting import Refitting
from jaxens.learners.embedded_mlp import embedded_mlp
from jaxens.transforms.softened import Softened
from tests.helpers import KEY, PROJECTION, classification, regression, ridge


class Rescale(je.Transform):
    """A user's transform, with a numeric setting and a state."""

    power: float

    def setup(self, key, data):
        return jnp.average(jnp.abs(data.X), axis=0, weights=data.weights) ** self.power

    def transform(self, scales, X):
        return X / scales[None]


losses, holdout = je.losses, je.sampling.holdout
FIRST_COLUMN = je.frozen(lambda X: X[:, 0])
# Each case is a learner as a function of a numeric setting from 0 to 1, and a loss.
CASES = {
    "constant": (lambda rate: je.constant(), losses.quantile([0.25, 0.5])),
    "stump": (lambda rate: je.stump(l2=rate), losses.softmax(3)),
    "tree": (lambda rate: je.tree(min_leaf_weight=10 * rate), losses.normal()),
    "best-first": (lambda rate: je.tree(max_leaves=6, max_features=2, l2=rate), losses.squared_error()),
    "bootstrap": (lambda rate: je.bootstrap(ridge, kind="weighted"), losses.squared_error()),
    "subsample": (lambda rate: je.subsample(ridge, fraction=rate), losses.squared_error()),
    "subspace": (lambda rate: je.subspace(je.stump(l2=rate), max_features=2), losses.squared_error()),
    "forest": (lambda rate: je.random_forest(n_members=3, min_leaf_weight=5 * rate), losses.logistic()),
    "honest": (lambda rate: je.bagging(je.honest(je.tree(), fraction=rate / 2), n_members=2), losses.logistic()),
    "extra-trees": (lambda rate: je.extra_trees(n_members=3, max_depth=2, combine="vote"), losses.softmax(3)),
    "boosting": (
        lambda rate: je.gradient_boosting(n_rounds=4, learning_rate=rate, max_depth=2, patience=2),
        losses.softmax(3),
    ),
    "quantile-forest": (
        lambda rate: je.quantile_forest(n_members=2, max_depth=3, depth_limit=1 + 3 * rate),
        losses.squared_error(),
    ),
    "survival": (lambda rate: je.boosting(ridge, n_rounds=3, learning_rate=rate), losses.cox()),
    "oblivious": (lambda rate: je.oblivious_tree(max_depth=3, max_features=3, l2=rate), losses.squared_error()),
    "sampled-and-sketched": (
        lambda rate: je.gradient_boosting(
            n_rounds=3, learning_rate=rate, max_depth=2, search_fraction=0.5, sketch_size=2
        ),
        losses.softmax(3),
    ),
    "categories": (
        lambda rate: je.gradient_boosting(
            n_rounds=2, learning_rate=rate, max_depth=2, categorical=[3], monotone={0: 1}, interactions=[[0, 3]]
        ),
        losses.squared_error(),
    ),
    "target-encode": (
        lambda rate: je.target_encode(ridge, categorical=[3], min_levels=2, level_smoothing=rate),
        losses.squared_error(),
    ),
    "transform": (
        lambda rate: je.bagging(Rescale(ridge, jnp.asarray(rate, float)), n_members=2),
        losses.squared_error(),
    ),
    "boosted-user": (lambda rate: je.boosting(ridge, n_rounds=3, learning_rate=rate), losses.huber(0.5)),
    "nested": (
        lambda rate: je.boosting(je.bagging(je.stump(), n_members=2), n_rounds=3, learning_rate=rate),
        losses.absolute_error(),
    ),
    "linear": (lambda rate: je.linear(l2=rate), losses.softmax(3)),
    "svm": (lambda rate: je.svm(l2=rate, n_landmarks=12), losses.logistic()),
    "mlp": (
        lambda rate: je.deep_ensemble(n_members=2, hidden=(4,), l2=rate, n_epochs=3, batch_size=25, patience=2),
        losses.normal(),
    ),
    "network": (
        lambda rate: je.standardize(je.network(*PROJECTION, learning_rate=rate / 9, n_epochs=2, sampling="importance")),
        losses.softmax(3),
    ),
    "neighbors": (
        lambda rate: je.neighbors(embed=PROJECTION, learning_rate=rate / 9, n_episodes=3, weighting="distance"),
        losses.logistic(),
    ),
    "oblique": (lambda rate: je.oblique_tree(max_depth=2, max_features=3, l2=rate), losses.squared_error()),
    "softened": (
        lambda rate: Softened(je.gradient_boosting(n_rounds=2, max_depth=2, subsample=0.8), jnp.asarray(rate, float)),
        losses.logistic(),
    ),
    "soft-trees": (
        lambda rate: je.soft_trees(n_trees=3, depth=2, l2=rate, n_epochs=3, batch_size=25, patience=2),
        losses.softmax(3),
    ),
    "averaging": (lambda rate: je.averaging([ridge, FIRST_COLUMN], weights=[rate, 1]), losses.squared_error()),
    "stacking": (
        lambda rate: je.stacking([je.subsample(ridge, fraction=rate), FIRST_COLUMN], folds=3),
        losses.squared_error(),
    ),
    "greedy": (lambda rate: je.stacking([ridge, FIRST_COLUMN], meta=je.greedy(), refit=False), losses.huber(0.5)),
    "bagged-stack": (
        lambda rate: je.auto().replace(
            learners=(je.boosting(ridge, n_rounds=9, learning_rate=rate, patience=2), FIRST_COLUMN), folds=3
        ),
        losses.squared_error(),
    ),
    "embedded-mlp": (
        lambda rate: embedded_mlp(hidden=(4, 3), weight_decay=rate, n_epochs=3, batch_size=25),
        losses.softmax(3),
    ),
    "inverse-error": (
        lambda rate: je.stacking(
            [ridge, FIRST_COLUMN], meta=je.inverse_error(power=rate), folds=holdout(fraction=rate / 2)
        ),
        losses.squared_error(),
    ),
    "selection": (
        lambda rate: je.selection(je.grid(partial(je.subsample, ridge), fraction=[rate, 1.0]), folds=2),
        losses.squared_error(),
    ),
    "bayesian": (lambda rate: je.bayesian_averaging([ridge, FIRST_COLUMN], prior=[rate, 1]), losses.squared_error()),
    "calibrate": (lambda rate: je.calibrate(je.subsample(ridge, fraction=rate)), losses.squared_error()),
    "isotonic": (lambda rate: je.calibrate(FIRST_COLUMN, method="isotonic", folds=2), losses.squared_error()),
    "cross-fit": (lambda rate: je.cross_fit(je.subsample(ridge, fraction=rate)), losses.squared_error()),
    "adaboost": (lambda rate: je.adaboost(je.stump(), n_rounds=4, learning_rate=rate), losses.softmax(3)),
    "mixture": (
        lambda rate: je.mixture_of_experts([ridge, ridge], gate=je.linear(l2=rate), n_rounds=2, n_starts=2),
        losses.squared_error(),
    ),
}
CORE = {"forest", "boosting", "linear", "mlp", "oblique", "stacking", "adaboost"}
DETERMINISTIC = {"constant", "stump", "tree", "survival", "boosted-user", "linear", "averaging", "adaboost"}
# "half" of four columns is all of them, and a frozen member predicts alike in every fold.
DETERMINISTIC |= {"categories", "isotonic"}
N_ROWS = 90

every_case = pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.xdist_group(name), pytest.mark.core if name in CORE else pytest.mark.slow]
        )
        for name in CASES
    ],
)
assert_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def with_codes(name, X):
    if name in ("categories", "target-encode"):
        X[:, 3] = np.floor(3 * np.abs(X[:, 1])) % 5
    return X


@cache
def data_for(name):
    """A third of the rows, scattered, have weight 0 and wild values."""
    n_classes = getattr(CASES[name][1], "n_labels", None)
    X, y = regression(N_ROWS) if n_classes is None else classification(N_ROWS, n_classes)
    X = with_codes(name, X)
    rng = np.random.default_rng(1)
    weights = np.where(rng.permutation(N_ROWS) < 30, 0, rng.uniform(0.5, 2, N_ROWS)).astype(np.float32)
    X[weights == 0] = rng.choice([1e30, np.nan, -np.inf], (30, 4))
    y = np.where(weights > 0, y, np.nan).astype(np.float32)
    return X, np.stack([y.round(1), rng.random(N_ROWS) < 0.7], 1) if name == "survival" else y, weights


def fit_and_predict(name, key, rate, X, y, weights):
    make, loss = CASES[name]
    return je.fit(key, make(rate), X, y, loss=loss, weights=weights)(with_codes(name, regression(25, seed=5)[0]))


@cache
def compiled(name):
    return jax.jit(partial(fit_and_predict, name))


def test_every_kind_of_learner_has_a_case():
    def concrete(cls):
        own = {cls} if cls.__module__.startswith("jaxens") and not inspect.isabstract(cls) else set()
        return own.union(*map(concrete, cls.__subclasses__()))

    # A fit turns auto into a bagged stack of members that have cases, and test_auto.py transforms it whole.
    cases = {type(layer) for make, _ in CASES.values() for layer in layers(make(0.5))} | {type(je.auto())}
    assert concrete(Learner) - concrete(Refitting) == {je.Transform if cls is Rescale else cls for cls in cases}


@every_case
def test_jit_equals_eager_and_weight_zero_equals_no_row(name):
    X, y, weights = data_for(name)
    kept = weights > 0
    eager = fit_and_predict(name, KEY, 0.5, X[kept], y[kept], weights[kept])
    assert eager.shape == (25, *CASES[name][1].score_shape)
    assert np.isfinite(eager).all()
    assert_close(compiled(name)(KEY, 0.5, X, y, weights), eager)


@every_case
def test_vmap_over_keys_weights_and_rates_equals_a_loop(name):
    X, y, weights = data_for(name)
    keys, rates = jax.random.split(KEY, 3), [0.3, 0.6, 0.9]
    all_weights = weights * np.random.default_rng(2).integers(0, 3, (3, N_ROWS)).astype(np.float32)
    mapped = jax.jit(jax.vmap(compiled(name), (0, 0, None, None, 0)))(keys, jnp.array(rates), X, y, all_weights)
    assert_close(mapped, [compiled(name)(keys[i], rates[i], X, y, all_weights[i]) for i in range(3)])


@every_case
def test_a_new_rate_or_key_does_not_retrace(name):
    X, y, weights = data_for(name)
    make, loss = CASES[name]
    traces = []

    @jax.jit
    def count_traces(learner, loss):
        traces.append(learner)

    for rate in 0.5, 1, np.float32(0.25), jnp.asarray(0.75):
        count_traces(make(rate), loss)
    assert len(traces) == 1

    def fit(seed, rate):
        kept = weights > 0
        je.fit(jax.random.key(seed), make(rate), X[kept], y[kept], loss=loss, weights=weights[kept])

    def listen(event, duration, **_):
        traces.extend([event][: "jaxpr_to_mlir" in event])

    fit(0, 0.5)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        fit(1, 0.25)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(traces) == 1


@every_case
def test_another_key_changes_exactly_the_models_that_are_random(name):
    first, *others = (compiled(name)(jax.random.key(seed), 0.5, *data_for(name)) for seed in range(4))
    assert all(np.array_equal(first, other) for other in others) == (name in DETERMINISTIC)


@pytest.mark.slow
def test_one_key_gives_one_model_in_another_process(tmp_path):
    """Nothing may depend on the order of a set, on a global generator, or on what was compiled before."""
    names = ["forest", "categories", "target-encode", "stacking", "mlp"]
    script = (
        "import sys, numpy as np, conftest; from tests.test_conformance import KEY, data_for, fit_and_predict\n"
        "np.savez(sys.argv[1], **{name: fit_and_predict(name, KEY, 0.5, *data_for(name)) for name in sys.argv[2:]})"
    )
    command = [sys.executable, "-c", script, tmp_path / "other.npz", *reversed(names)]
    subprocess.run(command, cwd=Path(__file__).parent.parent, env=os.environ | {"PYTHONHASHSEED": "1"}, check=True)
    with np.load(tmp_path / "other.npz") as other:
        for name in names:
            np.testing.assert_array_equal(other[name], fit_and_predict(name, KEY, 0.5, *data_for(name)))


@every_case
def test_it_lowers_for_accelerators_without_callbacks(name):
    for platform in "cuda", "tpu":
        exported = jax.export.export(compiled(name), platforms=[platform])(KEY, 0.5, *data_for(name))
        assert exported.platforms == (platform,)
        assert not re.search(r"custom_call @\S*callback", exported.mlir_module())


@every_case
def test_it_works_under_x64(name):
    X, y, weights = data_for(name)
    with jax.enable_x64():
        predictions = fit_and_predict(name, KEY, 0.5, X, y, weights)
    assert predictions.dtype == np.float64
    assert np.isfinite(predictions).all()
    if name not in ("bootstrap", "network", "neighbors"):  # their draws use floats, which depend on the precision
        np.testing.assert_allclose(predictions, compiled(name)(KEY, 0.5, X, y, weights), rtol=1e-3, atol=1e-3)
