"""Tables as people hold them."""

import datetime
import decimal
import io
import sys

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import jaxens as je
from tests.helpers import fit, spy

NAN = np.nan
DAYS = [datetime.date(2024, 1, day) for day in (1, 2, 3)]
COLUMNS = {
    "city": ["Zürich", None, "$x$", "Zürich"],
    "flag": [True, False, None, True],
    "count": [3, None, 1, 2],
    "price": [decimal.Decimal("0.5"), None, decimal.Decimal(2), decimal.Decimal(1)],
    "day": [*DAYS, None],
    "moment": [None, *(datetime.datetime(2024, 1, 1, 12, 0, second, tzinfo=datetime.UTC) for second in (0, 1, 2))],
    "wait": [datetime.timedelta(seconds=90), None, datetime.timedelta(0), datetime.timedelta(days=1)],
    "opens": [datetime.time(0, 1), None, datetime.time(1), datetime.time(0)],
    "empty": [None] * 4,
}
SEEN = np.transpose(
    [
        [1, NAN, 0, 1],
        [1, 0, NAN, 1],
        [3, NAN, 1, 2],
        [0.5, NAN, 2, 1],
        [-86400, 0, 86400, NAN],
        [NAN, -1, 0, 1],
        [90, NAN, 0, 86400],
        [60, NAN, 3600, 0],
        [NAN] * 4,
    ]
)
FRAMES = {
    "pandas": lambda: pd.DataFrame(COLUMNS),
    "objects": lambda: pd.DataFrame(COLUMNS, dtype=object),
    "nullable": lambda: pd.DataFrame(COLUMNS).convert_dtypes(),
    "category": lambda: pd.DataFrame(COLUMNS).astype({"city": pd.CategoricalDtype(["unused", "Zürich", "$x$"])}),
    "arrow-backed": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "enum": lambda: pl.DataFrame(COLUMNS).cast({"city": pl.Enum(["Zürich", "$x$"])}),
    "pyarrow": lambda: pa.table(COLUMNS),
    "dictionary": lambda: pa.table(COLUMNS | {"city": pa.array(COLUMNS["city"]).dictionary_encode()}),
}
Y = np.arange(4.0)


@pytest.mark.parametrize("kind", FRAMES)
def test_every_library_and_type_gives_the_same_numbers(kind):
    model = fit(spy, FRAMES[kind](), Y)
    np.testing.assert_array_equal(model.params["X"], SEEN)
    assert model.levels == {"city": ("$x$", "Zürich")}
    assert model.feature_names == tuple(COLUMNS)
    for other in FRAMES.values():
        np.testing.assert_array_equal(je.encode(model, other()), SEEN)


def test_encode_gives_the_frames_predictions_under_jit():
    frame = pd.DataFrame(COLUMNS).assign(zip=[90210, 10001, 90210, 60601], band=pd.cut([1, 2, 8, 9], 2))
    model = fit(je.tree(categorical=["zip"]), frame, Y, validation=(frame.iloc[:, ::-1], Y))
    assert model.levels["zip"] == (10001, 60601, 90210)
    np.testing.assert_array_equal(jax.jit(je.predict)(model, je.encode(model, frame)), Y)


def test_a_frames_own_numbers_mean_the_same_as_an_array():
    frame = pd.DataFrame({"code": pd.Categorical([30, 10, 20, 10]), "time": 1.7e9 + np.arange(4)})
    model = fit(je.tree(), frame, Y)
    np.testing.assert_array_equal(model(frame.to_numpy(float)), Y)
    with pytest.warns(UserWarning, match=r"jit will round the columns \['time'\]"):
        np.testing.assert_array_equal(model(je.encode(model, frame)), Y)


def test_a_csv_with_a_target_column_of_any_library_classifies():
    text = "kind,size,label\nred,1,no\nblue,,yes\n,3,yes\nred,4,no\n"
    for frame in pd.read_csv(io.StringIO(text)), pl.read_csv(io.StringIO(text)):
        model = fit(je.tree(), frame[["kind", "size"]], frame["label"], loss=je.losses.logistic())
        assert je.predict_labels(model, frame).tolist() == ["no", "yes", "yes", "no"]
        assert model(frame[:0]).shape == (0,)


def test_a_warm_start_keeps_the_first_levels():
    first, later = pd.DataFrame({"kind": list("bcbc")}), pd.DataFrame({"kind": list("acbc")})
    booster = je.boosting(je.stump(), n_rounds=1, learning_rate=1)
    with pytest.warns(UserWarning, match=r"\['a'\] in column 'kind'"):
        model = fit(booster, later, Y % 2, init=fit(booster, first, Y % 2))
    assert model.levels == {"kind": ("b", "c")}
    np.testing.assert_allclose(model(first), Y % 2, atol=1e-6)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"a": ["1", 2, 3, 4]}), "column 'a' of X holds int and str"),
        (pd.DataFrame({"a": ["1", 2.0, None, "4"]}), "column 'a' of X holds float and str"),
        (pd.DataFrame({"a": [[1], [2], [3], [4]]}), "column 'a' of X holds list"),
        (pl.DataFrame({"a": [[1], [2], [3], [4]]}), "column 'a' of X holds list"),
        (pd.DataFrame(np.eye(4)[:, :2], columns=["a", "a"]), "unique column names"),
        (pd.DataFrame({"a": []}), "no rows"),
        (pd.DataFrame(index=range(4)), "no columns"),
        (pl.LazyFrame({"a": Y}), r"^pass X.collect\(\).*LazyFrame"),
        (np.array([["a"]] * 4), "pass a data frame"),
        (sparse.eye_array(4).tocsr(), r"toarray\(\)"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(spy, X, Y)


@pytest.mark.parametrize(("column", "values"), [("city", Y), ("count", list("1234")), ("day", ["2024-01-01"] * 4)])
def test_a_column_whose_form_has_changed_is_named(column, values):
    with pytest.raises(TypeError, match=f"column '{column}' of X holds .*, but the model was fitted to"):
        fit(spy, pd.DataFrame(COLUMNS), Y)(pd.DataFrame(COLUMNS | {column: values}))


def test_a_fit_takes_over_a_frozen_models_levels():
    frame = pd.DataFrame({"kind": list("bcbc")})
    frozen = je.frozen(fit(je.stump(), frame, Y % 2))
    np.testing.assert_array_equal(fit(frozen, frame, Y)(frame), Y % 2)
    model = fit(frozen, pd.DataFrame({"kind": list("aacc")}), Y)
    assert model.levels == {"kind": ("b", "c", "a")}
    np.testing.assert_array_equal(model(frame), Y % 2)
    other = je.frozen(fit(je.stump(), pd.DataFrame({"kind": list("abab")}), Y % 2))
    for learner, rows in (je.averaging([frozen, other]), frame), (frozen, pd.DataFrame({"kind": [1, 2, 1, 2]})):
        with pytest.raises(ValueError, match="would misread column 'kind'"):
            fit(learner, rows, Y)


def test_a_frozen_model_keeps_its_numeric_levels_and_dates_beside_a_member_that_learns():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(200), "D")
    frame = pd.DataFrame({"zone": rng.choice([30, 0.1, 7, 12], 200), "day": days, "side": rng.choice(["l", "r"], 200)})
    y = 3.0 * frame.zone.isin([0.1, 12]) + (np.arange(200) % 100 > 50) + (frame.side == "l")
    earlier = fit(je.tree(categorical=["zone"]), frame, y)
    is_later = (np.arange(200) > 120) & (frame.zone != 7) & (frame.side == "r")
    later = frame[is_later].astype({"zone": np.float32})
    model = fit(je.averaging([je.frozen(earlier), je.tree()]), later, y[is_later])
    np.testing.assert_allclose(je.predict_members(model, frame)[0], y, atol=1e-6)
    np.testing.assert_allclose(model(later), y[is_later], atol=1e-6)


def test_a_missing_extra_is_named(monkeypatch):
    frame = pd.DataFrame(COLUMNS)
    monkeypatch.setitem(sys.modules, "narwhals.stable.v2", None)
    with pytest.raises(ModuleNotFoundError, match=r"jaxens\[frames\]"):
        fit(spy, frame, Y)


cells = st.lists(st.none() | st.text(max_size=2), min_size=4, max_size=4)


@pytest.mark.slow
@given(cells, cells, st.lists(st.integers(0, 2), min_size=4, max_size=4).filter(any), st.sampled_from([pd, pl]))
def test_the_codes_of_any_text_lead_back_to_it(first, second, weights, library):
    model = fit(spy, library.DataFrame({"a": first}), Y, weights=weights)
    seen = {cell for cell, weight in zip(first, weights, strict=True) if weight and cell is not None}
    assert set(model.levels.get("a", ())) == seen
    if seen:
        codes = je.encode(model, library.DataFrame({"a": second}))[:, 0]
        decoded = [None if np.isnan(code) else model.levels["a"][int(code)] for code in codes]
        assert decoded == [cell if cell in seen else None for cell in second]


@pytest.mark.parametrize("dtype", ["str", "string[python]", "string[pyarrow]", "category", object])
@pytest.mark.parametrize("n_rows", [1, 1000])
def test_short_and_long_columns_of_any_text_type_get_the_same_codes(dtype, n_rows):
    texts = np.array([f"a\0{number}" for number in range(300)] + [None], object)
    places = np.r_[:301, 45:300, 45:300]
    with pytest.warns(UserWarning, match="300 levels"):
        model = fit(spy, pd.DataFrame({"a": pd.Series(texts[places], dtype=dtype)}), places * 1.0)
    assert model.levels["a"] == (*sorted(texts[45:300]), *sorted(texts[:45]))
    cells = np.random.default_rng(0).choice(np.append(texts, "unseen"), n_rows)
    expected = [model.levels["a"].index(cell) if cell in model.levels["a"] else NAN for cell in cells]
    np.testing.assert_array_equal(je.encode(model, pd.DataFrame({"a": pd.Series(cells, dtype=dtype)}))[:, 0], expected)
