"""What `refit` must do for every case of the conformance suite, and for every saved model."""

import jax
import numpy as np
import pytest

import jaxens as je
from tests.helpers import KEY, regression, signature
from tests.storage.kinds import FRAME, KINDS, NEEDED, SAVED, cauchy, fit_line, init, laplace, spread_of_errors
from tests.test_conformance import CASES, assert_close, data_for, every_case, with_codes

# These go on from where they were. The others have nothing more to learn from the same rows.
TRAIN_ON = {"mlp", "embedded-mlp", "network", "neighbors", "mixture", "soft-trees"}
# Their refits also use the rows that early stopping held out, as a bagged stack does on folds this small.
CHANGED = TRAIN_ON | {"boosting", "bagged-stack"}


@pytest.mark.slow
@every_case
def test_an_eager_model_is_a_scans_carry_and_the_same_rows_change_nothing(name):
    make, loss = CASES[name]
    X, y, weights = data_for(name)
    new_rows = with_codes(name, regression(25, seed=5)[0])
    model = je.fit(KEY, make(0.5), X, y, loss=loss, weights=weights)
    other_weights = weights * np.random.default_rng(2).integers(0, 3, len(y)).astype(np.float32)

    def step(model, batch):
        X, weights = batch
        model = je.refit(KEY, model, X, y, weights=weights)
        return model, model(new_rows)

    final, (first, second) = jax.lax.scan(step, model, (np.stack([X, X]), np.stack([weights, other_weights])))
    assert signature(final) == signature(model)
    assert np.isfinite(second).all() and not np.allclose(first, second)
    if name in CHANGED:
        assert not np.allclose(first, model(new_rows))
    else:
        assert_close(first, model(new_rows))

    # Eager equals traced, and weight 0 equals no row.
    kept = weights > 0
    eager = je.refit(KEY, model, X[kept], y[kept], weights=weights[kept])
    assert signature(eager) == signature(model)
    assert_close(eager(new_rows), first)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in KINDS if (SAVED / "format_1" / f"{name}.npz").exists()])
def test_a_model_of_the_first_release_refits_and_saves(name, tmp_path):
    learner, y, _ = KINDS[name]
    functions = [*NEEDED, cauchy, fit_line, init, laplace, spread_of_errors]
    model = je.load(SAVED / "format_1" / f"{name}.npz", functions=functions)
    # Functions that have no name of their own do not travel in the file.
    if name in ("scheduled_boosting", "network"):
        model = model.replace(learner=learner)
    reversed_y = jax.tree.map(np.flip, y)
    refitted = je.refit(KEY, model, FRAME, reversed_y, groups=np.arange(60) // 2 if name == "isotonic" else None)
    assert signature(refitted) == signature(model)
    assert np.isfinite(refitted(FRAME)).all()
    je.save(refitted, tmp_path / "model.npz")
    np.testing.assert_array_equal(je.load(tmp_path / "model.npz", functions=functions)(FRAME), refitted(FRAME))
