"""`soften` and `trainable`, against a slow reference, the hard model and finite differences."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxens as je
from jaxens.trees.soft import soft_trees_in
from tests.helpers import KEY, classification, fit, regression
from tests.storage.kinds import FRAME, SAVED

losses = je.losses
slow = pytest.mark.slow


def assert_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def table(n_rows=120, seed=0, n_classes=None):
    """Three numeric columns with missing values, and one of category codes."""
    options = {"seed": seed, "missing": 0.1}
    X, y = regression(n_rows, **options) if n_classes is None else classification(n_rows, n_classes, **options)
    X[:, 3] = (np.digitize(y, [0.5]) * 2 + np.arange(n_rows) % 3) % 5
    return X, y


def wild_rows():
    X, _ = table(30, seed=1)
    X[:3, 0], X[3:6, 1] = [np.inf, -np.inf, 1e30], [-np.inf, np.inf, -1e30]
    X[6] = np.nan
    return X


class Rotate(je.Transform):
    def setup(self, key, data):
        return jax.random.orthogonal(key, data.X.shape[1])

    def transform(self, rotation, X):
        return jnp.where(jnp.isfinite(X), X, 0) @ rotation


SHALLOW, FEW = je.tree(max_depth=2), {"n_rounds": 3, "max_depth": 2}
MODELS = {
    "full": (je.tree(categorical=[3]), None),
    "heap": (je.tree(max_depth=3, min_leaf_weight=12, categorical=[3]), None),
    "oblique": (je.oblique_tree(max_depth=3), None),
    "booster": (je.gradient_boosting(**FEW), 3),
    "best-first": (je.tree(max_leaves=7), 3),
    "oblivious": (je.boosting(je.oblivious_tree(max_depth=2), n_rounds=3, joint=True), 3),
    "forest": (je.random_forest(n_members=3), 2),
    "scores": (je.random_forest(n_members=3, min_leaf_weight=20, combine="scores"), 2),
    "quantile-forest": (je.quantile_forest(n_members=2), None),
    "oblique-forest": (je.oblique_forest(n_members=2), 2),
    "stopped": (je.gradient_boosting(n_rounds=60, learning_rate=0.8, patience=2, max_leaves=5, subsample=0.8), None),
    "subspace": (je.boosting(je.subspace(je.standardize(SHALLOW)), n_rounds=3), None),
    "encoded": (je.target_encode(je.gradient_boosting(**FEW), categorical=[3], min_levels=2), 3),
    "rotated": (je.bagging(Rotate(SHALLOW), n_members=2), None),
    "nested": (je.bagging(je.boosting(je.bagging(je.stump(), n_members=2), n_rounds=2), n_members=2), 2),
    "average": (je.averaging([je.stump(l2=1), je.gradient_boosting(**FEW), je.stump(l2=9)], weights=[1, 2, 3]), None),
}
QUICK = {"full", "heap", "oblique", "booster"}


def cases(*names):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=() if name in QUICK else slow) for name in names])


@cache
def fitted(name):
    learner, n_classes = MODELS[name]
    loss = {None: losses.squared_error(), 2: losses.logistic(), 3: losses.softmax(3)}[n_classes]
    return fit(learner, *table(n_classes=n_classes), loss=loss)


def spreads_of(model):
    """The first stack's spreads at its numeric splits, and their columns."""
    (trees, *_) = jax.device_get(soft_trees_in(model.params))
    is_split = (trees.tree.nodes.left > 0) & np.isfinite(trees.tree.nodes.threshold)
    return trees.spreads[is_split], trees.tree.nodes.feature[is_split]


def reference(soft, X, temperature):
    """One tree, by recursion, a row at a time."""
    nodes, values = soft.tree.nodes, soft.tree.leaf_values
    features = X if soft.scaler is None else np.asarray(soft.scaler.features(X))

    def right(node, row):
        if soft.scaler is not None:
            columns, slopes = nodes.columns[node], nodes.slopes[node].astype(float)
            difference = slopes @ features[row, columns] - nodes.threshold[node]
            is_number = [column < X.shape[1] and np.isfinite(X[row, column]) for column in columns]
            spread = np.linalg.norm(slopes * soft.spreads[node] * is_number)
        else:
            value = float(X[row, nodes.feature[node]])
            if np.isnan(value):
                return float(nodes.missing_right[node])
            if nodes.levels is not None and nodes.levels[node].any():
                return float(nodes.missing_right[node] ^ bool(nodes.levels[node, 0] >> int(value + 1) & 1))
            if np.isinf([value, nodes.threshold[node]]).any():
                return float(value > nodes.threshold[node])
            difference, spread = value - float(nodes.threshold[node]), float(soft.spreads[node])
        return (1 + np.tanh(difference / spread / temperature / 2)) / 2 if spread else float(difference > 0)

    def value_of(node, row):
        if (left := nodes.left[node]) <= 0:
            return values[-left]
        share = right(node, row)
        return (1 - share) * value_of(left, row) + share * value_of(left + 1, row)

    return np.array([value_of(0, row) for row in range(len(X))])


@cases("full", "heap", "oblique", "best-first")
def test_a_tree_matches_a_recursive_reference(name):
    soft, X = je.soften(fitted(name), temperature=0.4), wild_rows()
    assert_close(soft(X), reference(jax.device_get(soft.params), X, 0.4))
    assert np.abs(soft(X) - fitted(name)(X)).max() > 0.05


def test_a_booster_adds_up_its_soft_trees():
    soft, X = je.soften(fitted("booster"), temperature=0.4), wild_rows()
    params = jax.device_get(soft.params)
    trees = [reference(jax.tree.map(lambda leaf, at=at: leaf[at], params.members), X, 0.4) for at in np.ndindex(3, 3)]
    steps = (np.reshape(trees, (3, 3, -1)) * params.step_sizes[..., None]).swapaxes(1, 2)
    assert_close(je.predict_members(soft, X), steps)
    assert_close(je.predict_scores(soft, X), params.start + steps.sum(0))


@cases(*MODELS)
def test_it_converges_to_the_hard_model(name):
    model, X = fitted(name), wild_rows()
    errors = [np.abs(je.soften(model, temperature=each)(X) - model(X)).max() for each in (1, 0.01, 1e-7, 1e-30, 0)]
    assert errors[0] > max(errors[1], 1e-3)
    assert max(errors[2:]) < 2e-6


def test_rows_on_a_threshold_and_just_past_it_converge_to_their_own_sides():
    nodes = jax.device_get(fitted("full").params.nodes)
    splits = np.flatnonzero((nodes.left > 0) & np.isfinite(nodes.threshold))[:15]
    X, _ = table(30)
    X[np.arange(30), np.tile(nodes.feature[splits], 2)] = np.append(
        nodes.threshold[splits], np.nextafter(nodes.threshold[splits], np.float32(np.inf))
    )
    for temperature in 1e-7, 0:
        assert_close(je.soften(fitted("full"), temperature=temperature)(X), fitted("full")(X))


@pytest.mark.parametrize("name", ["full", *(pytest.param(name, marks=slow) for name in MODELS if name != "full")])
def test_gradients_are_finite_at_missing_values_and_infinities(name):
    soft = je.soften(fitted(name))
    changes, _ = je.trainable(soft)

    def total(X, changes, temperature):
        _, rebuild = je.trainable(je.soften(soft, temperature=temperature))
        return je.predict_scores(rebuild(changes), X).sum()

    gradient = jax.jit(jax.grad(total, (0, 1, 2)))
    for temperature in 0.0, 1e-30, 1e-6, 0.3:
        gradients = gradient(wild_rows(), changes, temperature)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert gradients[0].any() and not np.asarray(gradients[0])[~np.isfinite(wild_rows())].any()


@pytest.mark.parametrize(
    "name", ["heap", *(pytest.param(name, marks=slow) for name in ("full", "oblique", "booster", "scores", "subspace"))]
)
def test_gradients_match_finite_differences(name):
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        model = fitted.__wrapped__(name)
        X = table(20, seed=2)[0].astype(float)
        changes, _ = je.trainable(je.soften(model))
        point = {"X": X, "temperature": np.array(0.3)} | changes

        @jax.jit
        def total(point):
            _, rebuild = je.trainable(je.soften(model, temperature=point["temperature"]))
            return jnp.sum(rebuild({name: point[name] for name in changes})(point["X"]) ** 2)

        gradient = jax.jit(jax.grad(total))(point)
        for part in point:
            direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), point[part])
            if part == "X":
                direction[:, 3] *= name not in ("heap", "full")
            ends = [
                total(point | {part: jax.tree.map(lambda x, d, step=step: x + step * d, point[part], direction)})
                for step in (1e-6, -1e-6)
            ]
            slope = sum(map(np.vdot, jax.tree.leaves(gradient[part]), jax.tree.leaves(direction)))
            assert abs(slope) > 1e-4
            np.testing.assert_allclose(slope, (ends[0] - ends[1]) / 2e-6, rtol=1e-5)


def without_record(model):
    return model.replace(_schema=model._schema.replace(feature_quantiles=None))


@cases("heap", "oblique", "subspace")
def test_the_units_of_a_column_do_not_matter(name):
    (X, y), new = table(), table(30, seed=1)[0]
    scale, shift = np.array([1e-6, 1e6, 3, 1], np.float32), np.array([0, 5e6, -40, 0], np.float32)
    other = fit(MODELS[name][0], X * scale + shift, y)
    for prepare in (lambda model: model), without_record:
        expected = je.soften(prepare(fitted(name)), temperature=0.5)(new)
        assert_close(je.soften(prepare(other), temperature=0.5)(new * scale + shift), expected, 1e-3)


def test_the_spread_is_the_weighted_median_deviation_whatever_the_outliers():
    rng = np.random.default_rng(0)
    x = np.concatenate([3 * rng.normal(size=1000), np.full(20, 1e20), 50 * rng.normal(size=1000), np.full(900, 1e9)])
    weights = np.repeat([1, 1, 1e-4, 0], [1000, 20, 1000, 900])
    model = fit(je.stump(), x[:, None], 1.0 * (x > 0), weights=weights)
    np.testing.assert_allclose(spreads_of(je.soften(model))[0], 3 * 0.6745, rtol=0.12)
    np.testing.assert_allclose(spreads_of(je.soften(model, X=x[1020:2020, None]))[0], 50 * 0.6745, rtol=0.12)


@pytest.mark.parametrize("share", [0.45, 0.8])
def test_a_common_far_off_code_does_not_set_the_spread(share):
    rng = np.random.default_rng(0)
    x = np.where(rng.random(2920) < share, -999, rng.normal(size=2920))
    np.testing.assert_allclose(spreads_of(je.soften(fit(je.stump(), x[:, None], 1.0 * (x > 0))))[0], 0.6745, rtol=0.3)


@pytest.mark.parametrize("n_ones", [2, 300, 1460, 2918])
def test_a_flag_has_a_spread_of_1_however_rare(n_ones):
    x = 1.0 * (np.arange(2920) < n_ones)
    assert spreads_of(je.soften(fit(je.stump(), x[:, None], x)))[0] == [1]


def test_without_a_record_the_spread_is_that_of_the_thresholds():
    model = without_record(fitted("full"))
    spreads, columns = spreads_of(je.soften(model))
    nodes = jax.device_get(model.params.nodes)
    for column in range(3):
        thresholds = np.sort(nodes.threshold[(nodes.feature == column) & np.isfinite(nodes.threshold)])
        distances = np.sort(np.abs(thresholds - thresholds[(len(thresholds) - 1) // 2]))
        distances = distances[distances > 0]
        assert_close(spreads[columns == column], distances[(len(distances) - 1) // 2])


@slow
@pytest.mark.parametrize("name", ["forest", "oblique_forest", "quantile_forest"])
def test_a_file_of_the_first_format_softens(name):
    model = je.load(SAVED / "format_1" / f"{name}.npz")
    assert_close(je.soften(model, temperature=0)(FRAME), model(FRAME))
    assert np.abs(je.soften(model)(FRAME) - model(FRAME)).max() > 0.01


def test_a_lone_threshold_gives_no_estimate_and_says_so():
    x = np.arange(2920.0)[:, None]
    model = without_record(fit(je.stump(), x, 1.0 * (x[:, 0] > 999)))
    with pytest.warns(UserWarning, match="pass some rows as X"):
        assert_close(je.soften(model)(x), model(x))
    assert 0.4 < je.soften(model, X=x)(x)[1000] < 0.6


@slow
def test_a_traced_fit_records_the_same_spreads_and_ignores_rows_of_weight_0():
    X, y = table()
    weights = np.arange(120) % 3
    X[weights == 0] = 1e30
    eager = je.soften(fit(SHALLOW, X.repeat(weights, 0), y.repeat(weights)))
    traced = jax.jit(lambda *data: je.soften(fit(SHALLOW, *data[:2], weights=data[2])))(X, y, weights)
    assert_close(traced(wild_rows()), eager(wild_rows()))


@slow
def test_a_fit_on_a_mesh_records_the_same_quantiles():
    X, y = table(121)
    model = fit(SHALLOW, X, y, mesh=jax.make_mesh((4,), ("rows",)))
    np.testing.assert_array_equal(model._schema.feature_quantiles, fit(SHALLOW, X, y)._schema.feature_quantiles)


def test_softening_again_changes_only_the_temperature():
    model, X = fitted("heap"), wild_rows()
    again = je.soften(je.soften(model, temperature=3), temperature=0.2)
    np.testing.assert_array_equal(again(X), je.soften(model, temperature=0.2)(X))
    assert repr(again.learner) == f"softened({model.learner}, temperature=0.2)"


def test_a_bad_temperature_raises_or_under_a_trace_gives_nan():
    with pytest.raises(ValueError, match="temperature must be finite and not negative"):
        je.soften(fitted("heap"), temperature=-1)
    soft, X = je.soften(fitted("heap")), wild_rows()
    mapped = jax.vmap(lambda each: je.soften(soft, temperature=each)(X))(jnp.array([0.1, -1, np.nan, np.inf]))
    assert_close(mapped[0], soft(X))
    assert np.isnan(mapped[1:]).all()


@slow
def test_a_tree_of_one_leaf_is_its_constant():
    X, _ = table()
    for learner in je.tree(), SHALLOW, je.tree(max_leaves=4):
        assert_close(je.soften(fit(learner, X, np.full(120, 7.0)))(X), 7)


@slow
def test_a_chain_of_a_hundred_splits_costs_only_its_nodes():
    X, y = np.arange(100.0)[:, None], np.arange(100.0) % 2
    model = fit(je.tree(), X, y)
    soft = je.soften(model, temperature=0.02)
    assert_close(soft(X), reference(jax.device_get(soft.params), X, 0.02))
    assert_close(je.soften(model, temperature=0)(X), y)


@slow
@pytest.mark.parametrize("learner", [je.random_forest(n_members=20), je.boosting(je.subspace(je.tree(max_depth=6)))])
def test_the_memory_of_a_gradient_does_not_grow_with_rows_times_trees(learner):
    changes, rebuild = je.trainable(je.soften(fit(learner, *regression(1000))))
    gradient = jax.jit(jax.grad(lambda changes, X: rebuild(changes)(X).sum(), (0, 1)))
    compiled = gradient.lower(changes, jax.ShapeDtypeStruct((10**6, 4), jnp.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 150e6


@slow
def test_it_is_an_ordinary_model(tmp_path):
    X, y = table()
    frame = pd.DataFrame(X[:, :3], columns=list("abc")).assign(d=np.array(list("vwxyz"))[X[:, 3].astype(int)])
    soft = je.soften(fit(je.gradient_boosting(**FEW, monotone={"a": 1}), frame, y), temperature=0.5)
    expected, codes = soft(frame), je.encode(soft, frame)
    je.save(soft, tmp_path / "soft.npz")
    np.testing.assert_array_equal(je.load(tmp_path / "soft.npz")(frame), expected)
    exported = jax.export.export(jax.jit(lambda X: soft(X)), platforms=["cpu", "cuda", "tpu"])(codes)
    assert_close(exported.call(codes), expected)
    assert_close(jax.jit(jax.vmap(lambda model, x: model(x[None])[0], (None, 0)))(soft, codes), expected)
    assert_close(fit(je.frozen(soft), frame, y)(frame), expected)
    assert_close(je.evaluate(soft, frame, y), np.mean((expected - y) ** 2))
    assert_close(je.staged_predict(soft, frame)[-1], expected)
    assert_close(je.fit(KEY, soft.learner, frame, y)(frame), expected)
    assert np.isfinite(jax.hessian(lambda x: soft(x[None])[0])(jnp.asarray(codes[0]))).all()


@cases("booster", "heap", "quantile-forest")
def test_what_only_a_hard_tree_can_answer_is_refused(name):
    soft, X = je.soften(fitted(name)), table()[0]
    with pytest.raises(TypeError, match="softened"):
        je.explain.gain_importance(soft)
    with pytest.raises(TypeError, match="softened"):
        je.predict_quantiles(soft, X, [0.5])


class Doubled(je.Transform):
    def predict(self, params, X):
        return 2 * self.learner.predict(params, X)


@pytest.mark.parametrize(
    "learner, message",
    [
        (je.linear(), r"which linear\(\) is not"),
        (je.boosting(je.standardize(je.mlp())), r"which mlp\(\) is not"),
        (je.averaging([SHALLOW, je.constant()]), r"which constant\(\) is not"),
        (je.adaboost(SHALLOW), "which adaboost"),
        (je.stacking([SHALLOW, je.stump()]), "which stacking"),
        (je.random_forest(combine="vote"), "counts votes"),
        (je.frozen(jnp.sum), "before freezing"),
        (Doubled(SHALLOW), "inside doubled"),
    ],
)
def test_other_models_are_refused_by_name(learner, message):
    with pytest.raises(TypeError, match=message):
        je.soften(fitted("heap").replace(learner=learner))


def test_trainable_needs_a_softened_model_and_changes_of_its_shapes():
    with pytest.raises(TypeError, match="needs what soften returned"):
        je.trainable(fitted("heap"))
    changes, rebuild = je.trainable(je.soften(fitted("heap")))
    with pytest.raises(ValueError, match="must have shapes"):
        rebuild(changes | {"leaves": [jnp.zeros(1)]})


@slow
@pytest.mark.parametrize("name", ["booster", "forest", "oblique", "average"])
def test_fine_tuning_starts_at_the_model_and_lowers_the_loss(name):
    soft = je.soften(fitted(name))
    X, y = table(seed=3, n_classes=MODELS[name][1])
    changes, rebuild = je.trainable(soft)
    assert_close(rebuild(changes)(X), soft(X))
    optimizer = optax.adam(0.03)

    @jax.jit
    def step(changes, state, rebuild):
        updates, state = optimizer.update(jax.grad(lambda each: je.evaluate(rebuild(each), X, y))(changes), state)
        return optax.apply_updates(changes, updates), state

    state = optimizer.init(changes)
    for _ in range(40):
        changes, state = step(changes, state, rebuild)
    tuned = rebuild(changes)
    assert je.evaluate(tuned, X, y) < 0.9 * je.evaluate(soft, X, y)
    assert MODELS[name][1] is None or 0 <= tuned(X).min() <= tuned(X).max() <= 1 + 1e-6
