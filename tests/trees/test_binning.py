import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxens.trees.binning import bin_features

pytestmark = pytest.mark.core
rng = np.random.default_rng(0)


def binned(x, weights=None, n_bins=16):
    bins = bin_features(
        jnp.asarray(x, float)[:, None], jnp.ones(len(x)) if weights is None else jnp.asarray(weights, float), n_bins
    )
    return np.asarray(bins.codes)[:, 0], np.asarray(bins.upper)[0]


@given(
    arrays(np.float32, 40, elements=st.floats(width=32, allow_subnormal=False), fill=st.nothing()),
    st.sampled_from([2, 5, 40]),
)
def test_codes_agree_with_edges_for_any_floats(x, n_bins):
    codes, upper = binned(x, n_bins=n_bins)
    np.testing.assert_array_equal(codes, np.where(np.isnan(x), 0, 1 + np.searchsorted(upper[1:], x)))
    assert codes.max() <= n_bins
    if len(np.unique(x)) <= n_bins:
        assert len(np.unique(codes)) == len(np.unique(x))


def test_bins_hold_equal_weight():
    x = rng.lognormal(size=5000)
    weights = rng.random(5000) * (1 + 5 * (x > 1))
    np.testing.assert_allclose(np.bincount(binned(x, weights)[0], weights)[1:], weights.sum() / 16, rtol=0.02)


def test_weights_equal_repeats():
    x, counts = rng.normal(size=5000).round(2), rng.integers(0, 4, 5000)
    np.testing.assert_array_equal(binned(x, counts)[1], binned(x.repeat(counts))[1])


def test_a_common_value_is_alone_and_leaves_the_other_bins_to_rare_ones():
    x = np.where(np.arange(5000) < 100, rng.normal(size=5000), 0)
    codes = binned(x)[0]
    assert codes[-1] not in codes[:100]
    assert len(np.unique(codes)) >= 14


def test_a_run_of_common_values_takes_one_bin_each():
    x = np.append(np.arange(10).repeat(1000), 10 + rng.random(500))
    codes = binned(x)[0]
    assert [len(np.unique(x[codes == code])) for code in np.unique(codes)[:10]] == [1] * 10
    assert len(np.unique(codes)) >= 14


def test_more_than_255_bins():
    x = rng.permutation(5000) % 1000
    np.testing.assert_array_equal(binned(x, n_bins=1000)[0], x + 1)


MANY = 150_000
LARGE_COLUMNS = {
    "normal": lambda: rng.normal(size=MANY),
    "heavy-tailed": lambda: rng.standard_cauchy(MANY),
    "narrow-with-an-outlier": lambda: np.append(1 + rng.random(MANY - 1) / 1000, -1e30),
    "with-infinities": lambda: np.append(rng.normal(size=MANY - 2), [np.inf, -np.inf]),
}


@pytest.mark.parametrize("name", LARGE_COLUMNS)
def test_bins_of_a_column_too_large_to_sort_hold_equal_weight(name):
    x, weights = LARGE_COLUMNS[name]().astype(np.float32), rng.random(MANY)
    codes, upper = binned(x, weights)
    np.testing.assert_array_equal(codes, 1 + np.searchsorted(upper[1:], x))
    shares = np.bincount(codes[np.isfinite(x)], weights[np.isfinite(x)]) / weights.sum()
    shares = shares[shares > 0]
    assert len(shares) >= (12 if np.isinf(x).any() else 16)
    assert not set(codes[np.isinf(x)]) & set(codes[np.isfinite(x)])
    np.testing.assert_allclose(shares, 1 / len(shares), rtol=0.25)


def test_a_large_column_keeps_rare_values_however_close():
    x = np.zeros(MANY, np.float32)
    x[:4] = 1, np.nextafter(np.float32(1), 2), -1e30, 1e30
    assert len(np.unique(binned(x)[0])) == 5
