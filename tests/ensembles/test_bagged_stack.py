"""The stack of `auto`, whose members stop early on their test folds."""

import numpy as np
import pytest

import jaxens as je
from tests.helpers import KEY, fit, regression

BOOSTER = je.boosting(je.stump(), n_rounds=60, learning_rate=0.9, patience=5)
X, Y = regression(181)
# With few values, each fold has the bins of all the rows.
X = X.round().clip(-1, 1)


def stack_of(*learners, folds=3):
    return je.auto().replace(learners=learners, folds=folds)


@pytest.mark.parametrize("groups", [None, np.arange(181) // 20])
def test_each_fold_model_is_the_fit_that_validates_on_its_test_fold(groups):
    weights = np.random.default_rng(0).integers(1, 4, 181).astype(np.float32)
    model = fit(stack_of(BOOSTER, je.constant()), X, Y, weights=weights, groups=groups)
    held_out = np.asarray(je.out_of_fold(model))
    # The constant's prediction tells the folds apart.
    folds = np.unique(held_out[:, 1], return_inverse=True)[1]
    assert folds.max() == 2
    for is_test in folds == np.arange(3)[:, None]:
        validation = X[is_test], Y[is_test], weights[is_test]
        alone = fit(BOOSTER, X, Y, weights=weights * ~is_test, validation=validation)
        assert alone.params.stopped_early
        np.testing.assert_allclose(held_out[is_test, 0], alone(X[is_test]), atol=1e-5)


def test_the_users_validation_rows_take_the_place_of_the_test_fold():
    model = fit(stack_of(BOOSTER), X, Y, validation=(X[:20], -Y[:20]))
    assert model.params.fits.members[0].best_round.max() <= 1


def test_each_fold_has_its_own_randomness():
    model = fit(stack_of(je.subspace(je.linear(), max_features=1), folds=8), X, Y)
    assert len(np.unique(model.params.fits.members[0].columns)) > 1


def test_a_fold_with_nothing_to_stop_on_repeats_another():
    model = fit(stack_of(BOOSTER, folds=5), X, Y, groups=np.arange(181) % 2)
    first, second, *others = model.params.fits.members[0].start.ravel().tolist()
    assert others == [first, second, first]
    assert je.evaluate(model, X, Y) < Y.var() / 2


@pytest.mark.slow
@pytest.mark.parametrize(("n_rows", "n_positive"), [(120, 60), (181, 12)])
def test_a_small_fold_has_no_say_in_the_model_that_it_tests(n_rows, n_positive):
    """Its weights can reach that model only through early stopping."""
    y, stack = np.arange(n_rows) < n_positive, stack_of(BOOSTER, je.linear())

    def fitted(weights):
        return fit(stack, X[:n_rows], y, weights=weights, loss=je.losses.logistic()).params.fits

    plain = fitted(np.ones(n_rows))
    of_first_fold = stack.predict_folds(plain, X[:n_rows])[0, 1]
    is_tested = np.isclose(plain.held_out[:, 1], of_first_fold, rtol=1e-5)
    assert is_tested.sum() == -(-n_rows // 3)
    reweighted = fitted(np.where(is_tested & y, 50.0, 1.0))
    histories = [fits.members[0].validation_loss[:, 0] for fits in (plain, reweighted)]
    np.testing.assert_allclose(histories[0][0], histories[1][0], rtol=1e-5)
    assert not np.allclose(histories[0][-1], histories[1][-1], equal_nan=True)


def test_a_refit_to_the_same_rows_changes_nothing_if_the_members_stopped_on_their_test_folds():
    model = je.fit(KEY, stack_of(BOOSTER, je.constant()), X, Y)
    np.testing.assert_allclose(je.refit(KEY, model, X, Y)(X), model(X), atol=1e-5)
