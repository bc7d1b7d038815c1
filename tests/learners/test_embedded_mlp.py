"""The network of `auto`."""

import numpy as np
import pandas as pd

import jaxens as je
from jaxens.learners.embedded_mlp import embedded_mlp
from tests.helpers import fit

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "town": RNG.choice(list("abc"), 400),
        "skewed": np.where(RNG.random(400) < 0.1, np.nan, RNG.lognormal(0, 3, 400)),
        "rooms": RNG.integers(0, 5, 400),
        "same": 7.0,
    }
)
Y = np.sin(np.log(FRAME["skewed"].fillna(1))) + FRAME["rooms"] % 2 + (FRAME["town"] == "b")
NETWORK = embedded_mlp(hidden=(16, 16), weight_decay=0.1, n_epochs=90, batch_size=32)


def test_it_follows_a_column_over_many_orders_of_magnitude():
    model = fit(NETWORK, FRAME[:300], Y[:300])
    assert je.evaluate(model, FRAME[300:], Y[300:]) < 0.1 * Y.var()
    far_out = FRAME[:3].assign(skewed=[1e38, -np.inf, np.inf], same=[-1e38, np.nan, 0])
    assert np.abs(model(far_out)).max() < 10


def test_the_ramps_interpolate_between_distinct_quantiles():
    model = fit(NETWORK, FRAME[:300], Y[:300])
    ramps, X = model.params.fixed.ramps, np.nan_to_num(je.encode(model, FRAME))
    assert ramps.columns.tolist() == [1, 2, 3]
    assert [len(np.unique(knots)) for knots in ramps.knots.T] == [17, 5, 1]
    knots = np.asarray(ramps.knots[:, 0])
    expected = np.stack([np.interp(X[:, 1], ends, [0, 1]) for ends in np.c_[knots[:-1], knots[1:]]], 1)
    features = np.asarray(ramps(X)).reshape(400, 16, 3)
    np.testing.assert_allclose(2 * features[..., 0] + ramps.means[None, :, 0], expected, atol=1e-5)
    assert not features[..., 2].any()


def test_it_needs_no_numeric_column():
    model = fit(NETWORK, FRAME[["town"]], FRAME["town"] == "b", loss=je.losses.logistic())
    assert je.evaluate(model, FRAME[["town"]], FRAME["town"] == "b") < 0.05
