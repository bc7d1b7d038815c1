"""An imported model as a frozen member, on rows whose own levels would be coded otherwise."""

import jax
import lightgbm
import numpy as np
import pandas as pd
import pytest

import jaxens as je
from tests.helpers import fit

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "lot size": RNG.normal(size=600),
        "cut": pd.Categorical(RNG.choice(["fair", "good", "best"], 600), categories=["fair", "good", "best"]),
        "zone": pd.Categorical(RNG.choice([30, 10, 2], 600)),
        "hour": RNG.choice([3, 9, 15, 21], 600),
    }
)
Y = (FRAME["lot size"] + (FRAME.cut == "good") + (FRAME.zone == 10) + FRAME.hour.isin([3, 15])).to_numpy()
SOME = ((FRAME.cut != "good") & (FRAME.zone != 2) & (FRAME.hour != 3)).to_numpy()


@pytest.fixture(scope="module")
def source():
    estimator = lightgbm.LGBMRegressor(n_estimators=20, min_data_per_group=5, verbose=-1)
    return estimator.fit(FRAME, Y, categorical_feature=["cut", "zone", "hour"])


def test_a_stack_on_rows_that_lack_some_levels_keeps_the_librarys_predictions(source):
    frozen = je.frozen(je.import_model(source, X=FRAME))
    stack = fit(je.stacking([frozen, je.stump()], folds=2), FRAME[SOME], Y[SOME])
    np.testing.assert_allclose(je.predict_members(stack, FRAME)[0], source.predict(FRAME), atol=1e-5)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_so_does_a_fit_to_encoded_rows(source, transform):
    model = je.import_model(source, X=FRAME)
    X = je.encode(model, FRAME)
    predictions = transform(lambda rows: fit(je.frozen(model), rows, Y[SOME])(X))(X[SOME])
    np.testing.assert_allclose(predictions, source.predict(FRAME), atol=1e-5)
