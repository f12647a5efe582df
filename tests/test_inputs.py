"""Data as users hold it gives the fit of clean floats, or an error with the remedy."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from support import make_data, theta

import lossform as lf

NAMES = ["a", "b", "flag"]


def whole_numbers(n):
    X, y = make_data(n, 3)
    return np.column_stack([(X[:, :2] * 8 + 100).round(), X[:, 2] > 0]), (y * 2 + 100).round().clip(0, 255)


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def frame(X):
    return pd.DataFrame(X, columns=NAMES)


FORMS = {
    "lists": lambda X, y: (X.tolist(), y.tolist()),
    "uint8": lambda X, y: (X.astype(np.uint8), y.astype(np.uint8)),
    "float32": lambda X, y: (X.astype(np.float32), y.astype(np.float32)),
    "objects": lambda X, y: (X.astype(object), [Decimal(value) for value in y]),
    "column y": lambda X, y: (X, y[:, None]),
    "read-only": lambda X, y: (read_only(X), read_only(y)),
    "fortran": lambda X, y: (np.asfortranarray(X), y),
    "strided": lambda X, y: (X.repeat(2, axis=1)[::-1, ::2][::-1], y.repeat(2)[::2]),
    "big-endian": lambda X, y: (X.astype(">f8"), y.astype(">f8")),
    "masked": lambda X, y: (np.ma.array(X), np.ma.array(y)),
    "pandas": lambda X, y: (frame(X).astype({"a": int, "flag": bool}), pd.Series(y)),
    "pandas frames": lambda X, y: (pd.DataFrame(X), pd.DataFrame({"y": y})),
    "nullable": lambda X, y: (
        frame(X).astype({"a": "Int64", "b": "Float32", "flag": "boolean"}),
        pd.Series(y, dtype="Int64", name=0),
    ),
    "pandas objects": lambda X, y: (frame(X).astype(object), pd.Series(y, dtype=object, name="y")),
    "polars": lambda X, y: (
        pl.DataFrame(X, schema=NAMES).cast({"a": pl.Int32, "flag": pl.Boolean}),
        pl.Series(y),
    ),
    "arrow": lambda X, y: (pa.table(frame(X).astype({"flag": bool})), pa.array(y)),
    "arrow chunks": lambda X, y: (pa.table(frame(X)), pa.chunked_array([y[:9], y[9:]])),
    "pandas sparse": lambda X, y: (frame(X).astype(pd.SparseDtype(float, 0)), pd.Series(y, dtype="Sparse[float]")),
    "pandas partly sparse": lambda X, y: (frame(X).astype({"flag": "Sparse[bool]"}), y),
    "big-endian frame": lambda X, y: (frame(X.astype(">f8")), pd.Series(y.astype(">i4"))),
    "dict": lambda X, y: (dict(zip(NAMES, X.T, strict=True)), y),
    "dok": lambda X, y: (sparse.dok_array(X), y),
    "csr": lambda X, y: (sparse.csr_array(X), y),
    "coo matrix": lambda X, y: (sparse.coo_matrix(X.astype(int)), y),
}


@pytest.mark.parametrize("n", [50, 100_000])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_fit(form, n):
    X, y = whole_numbers(n)
    expected, (given_X, given_y) = lf.fit(X, y, lf.Huber(2.0)), FORMS[form](X, y)
    fit = lf.fit(given_X, given_y, lf.Huber(2.0))
    np.testing.assert_allclose(theta(fit), theta(expected), rtol=1e-6)
    np.testing.assert_allclose(fit.predict(given_X), expected.predict(X), rtol=1e-7)
    np.testing.assert_array_equal((X, y)[0], whole_numbers(n)[0])


def test_one_column():
    x, y = np.arange(5), [1, 3, 5, 7, 9]
    for X in (x, x.tolist(), pd.Series(x, name="x"), pl.Series("x", x), range(5)):
        fit = lf.fit(X, y, lf.L2())
        np.testing.assert_allclose([*fit.predict([10, 20]), *fit.predict(3)], [21, 41, 7])


def test_columns_are_matched_by_name():
    X, y = whole_numbers(50)
    table = frame(X)
    fit = lf.fit(
        table,
        y,
        lf.L1(),
        lf.Lasso(pd.Series({"flag": 1e4, "a": 0})),
        [lf.Bounds(upper={"b": -1}), lambda m: m.predict(table[:1][NAMES[::-1]]) == 90],
    )
    assert (fit["flag"], fit["b"], fit.names) == (0, -1, tuple(NAMES))
    for new in (table[NAMES[::-1]].assign(note="text"), pl.from_pandas(table)[NAMES[::-1]], X):
        np.testing.assert_allclose(fit.predict(new), y - fit.residuals)
    for row in (table.iloc[0][::-1], table.iloc[0].to_dict(), X[0]):
        assert fit.predict(row) == pytest.approx([90])
    with pytest.raises(lf.InputError, match=r"lacks the columns \['b'\]"):
        fit.predict(table.drop(columns="b"))
    with pytest.raises(lf.InputError, match="2 columns"):
        fit.predict(X[:, :2])


@pytest.mark.parametrize("n", [50, 100_000])
@pytest.mark.parametrize("loss", [lf.L2(), lf.L1(), lf.Huber(), lf.LInf(), lf.LogCosh(1.0)])
def test_nan_and_infinity_are_located(n, loss):
    X, y = whole_numbers(n)
    hole = np.arange(n) == n - 3
    for bad_X, bad_y, place in [
        (
            frame(X).astype({"b": "Int64"}).assign(b=lambda t: t.b.mask(hole)),
            y,
            f"X has a missing .* row {n - 3}, column 'b'",
        ),
        (
            np.where(hole[:, None] & [False, False, True], np.inf, X),
            y,
            f"X has an infinite .* row {n - 3}, column 2",
        ),
        (sparse.csr_array(np.where(hole[:, None], np.nan, X)), y, f"row {n - 3}, column 0"),
        (X, np.where(hole, -np.inf, y), f"y has an infinite .* row {n - 3}"),
        (X, np.ma.array(y, mask=hole), f"y has a missing .* row {n - 3}"),
    ]:
        with pytest.raises(lf.InputError, match=place):
            lf.fit(bad_X, bad_y, loss)


X, y = whole_numbers(12)


@pytest.mark.parametrize(
    "X, y, weights, message",
    [
        (frame(X).assign(city="Oslo"), y, None, "'city' of X holds text.*get_dummies"),
        (frame(X).astype({"a": "category"}), y, None, "'a' of X holds categorical"),
        (frame(X).assign(day=pd.Timestamp("2020-01-01")), y, None, "'day'.*days since"),
        (pl.DataFrame({"a": ["1"] * 12}), y, None, "holds text"),
        (X.astype(str), y, None, "holds text"),
        (X + 1j, y, None, "complex"),
        (np.arange(12).astype("datetime64[D]"), y, None, "dates"),
        (frame(X), pd.Series(y)[::-1], None, "indexes of X and y disagree"),
        (frame(X), y, pd.Series(y, index=range(1, 13)), "indexes of X and weights disagree"),
        (pd.DataFrame(X, columns=["a", "a", "b"]), y, None, "duplicate"),
        (pl.DataFrame(X).lazy(), y, None, "collect"),
        (X, y, -np.ones(12), "negative"),
        (X, y, np.zeros(12), "weight is zero"),
        (X, y, np.full(12, np.nan), "weights has a missing"),
        (X, y[1:], None, "12 rows but y has 11"),
        (X, X[:, None], None, "one column"),
        (X[:0], y[:0], None, "empty"),
        ([[1, 2], [3]], [1, 2], None, "equal length"),
        (X[None], y, None, "shape"),
        (None, y, None, "shape"),
    ],
)
def test_bad_data(X, y, weights, message):
    with pytest.raises(lf.InputError, match=message):
        lf.fit(X, y, weights=weights)


def test_memory_maps(tmp_path):
    X, y = make_data(100_000)
    np.save(tmp_path / "X.npy", X.astype(np.float32))
    fit = lf.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y, lf.L1())
    np.testing.assert_allclose(theta(fit), theta(lf.fit(X.astype(np.float32).astype(float), y, lf.L1())), rtol=1e-10)


def test_times_are_refused_as_times():
    for times in (pd.period_range("2020-01", periods=12, freq="M"), pd.date_range("2020-01-01", periods=12).date):
        for given in (times, pd.DataFrame({"when": times})):
            with pytest.raises(lf.InputError, match="days since"):
                lf.fit(given, y)


def test_integers_too_large_for_a_float_and_nulls_in_arrow_columns():
    stamps = 1_700_000_000_000_000_001 + 10**12 * np.arange(12)
    assert lf.fit(pa.table({"t": stamps}), np.arange(12)).coef[0] == pytest.approx(1e-12, rel=1e-8, abs=0)
    for dtype in ("double[pyarrow]", "int64[pyarrow]"):
        with pytest.raises(lf.InputError, match="row 5, column 'a'"):
            lf.fit(pd.DataFrame({"a": [*range(5), None, *range(6)], "b": range(12)}, dtype=dtype), y)


@pytest.mark.parametrize("n", [11, 20_001])
def test_no_columns_fit_the_intercept(n):
    y = make_data(n)[1]
    for loss, centre in ((lf.L1(), np.median(y)), (lf.L2(), y.mean()), (lf.LInf(), (y.min() + y.max()) / 2)):
        fit = lf.fit(np.empty((n, 0)), y, loss)
        assert fit.predict(np.empty((1, 0))) == pytest.approx([centre]) and "intercept" in repr(fit)
    with pytest.raises(lf.InputError, match="no intercept"):
        lf.fit(np.empty((n, 0)), y, intercept=False)
