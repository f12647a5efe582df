"""Data as users hold it, turned into arrays or refused with the reason."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError
from scipy import sparse

from lossform.data.arrays import Array, Matrix, dense
from lossform.data.rows import Names, Rows, require_finite
from lossform.errors import InputError

ENCODE = "Encode it as numbers (for example with pandas.get_dummies), or drop it."
COUNT_TIME = "Convert it to a number, such as days since a start date, or drop it."


@dataclass(frozen=True)
class Named:
    """An array and its column names."""

    values: Matrix
    names: Names


def read_rows(X: Any, y: Any, weights: Any = None) -> Rows:
    """Check shapes, types and weights. X is not copied if it is already an array."""
    matrix, names = read_matrix(X)
    n = matrix.shape[0]
    if 0 in matrix.shape:
        raise InputError(f"X is empty: its shape is {matrix.shape}. Give at least one row and one column.")
    response = read_vector(y, "y", n)
    w = None if weights is None else read_vector(weights, "weights", n).astype(float, copy=False)
    require_same_index({"X": X, "y": y, "weights": weights})
    if w is not None:
        require_weights(w)
        require_some_weight(w.max())
    return Rows(matrix, response, w, names)


def require_weights(w: Array, what: str = "weights") -> None:
    require_finite(w, what)
    if len(w) and w.min() < 0:
        raise InputError(
            f"{what} has a negative value in row {w.argmin()}. Weights are repeat counts: use 0 to leave a row out."
        )


def require_some_weight(total: float) -> None:
    if not total > 0:
        raise InputError("Every weight is zero, so no rows are left. Give some rows a positive weight.")


def read_matrix(X: Any, what: str = "X", columns: Names = None) -> tuple[Matrix, Names]:
    """A 2-d array and its column names. From a frame, `columns` are picked by name."""
    values, names = _read(X, what, columns)
    if values.ndim not in (1, 2):
        raise InputError(f"{what} has shape {values.shape}. Give a table with one row for each observation.")
    values = values.reshape(-1, 1) if values.ndim == 1 else values
    return (sparse.csr_array(values) if sparse.issparse(values) else values), names


def read_vector(values: Any, what: str, n: int) -> Array:
    vector = dense(_read(values, what)[0])
    if vector.ndim == 2 and vector.shape[1] == 1:
        vector = vector[:, 0]
    if vector.ndim != 1:
        raise InputError(f"{what} has shape {vector.shape}. Give one column, with a number for each row of X.")
    if len(vector) != n:
        raise InputError(f"X has {n} rows but {what} has {len(vector)}. Give them the same length.")
    return vector


def read_new(X: Any, p: int, names: Names, what: str = "X") -> Matrix:
    """Rows to predict at, with the columns of the fit in the order of the fit."""
    if isinstance(X, Mapping) or (p > 1 and names and _is_labelled(X)):
        X = [per_coefficient(X, what, p, names, default=np.nan, extra=True)]
    matrix, _ = read_matrix([X] if isinstance(X, Real) else X, what, names)
    if matrix.shape == (p, 1) and np.ndim(X) == 1:
        matrix = matrix.T
    if matrix.shape[1] != p:
        raise InputError(f"{what} has {matrix.shape[1]} columns, but the model has {p}. Give the same columns.")
    matrix = matrix.astype(float, copy=False)
    require_finite(matrix, what, names)
    return matrix


def column_number(column: Any, p: int, names: Names) -> int:
    if isinstance(column, int | np.integer) and -p <= column < p:
        return int(column) % p
    if names and column in names:
        return names.index(column)
    known = f"one of {list(names[:20])}" if names else "a data frame for X to have names"
    raise InputError(f"There is no column {column!r}. Use a position from 0 to {p - 1}, or {known}.")


def per_coefficient(value: Any, what: str, p: int, names: Names, default: float = 0.0, extra: bool = False) -> Array:
    """One number a coefficient, from a number, a sequence, or a dict or Series keyed by column."""
    if isinstance(value, Mapping) or _is_labelled(value):
        values = np.full(p, default)
        for column, entry in value.items():
            if not (extra and names and column not in names):
                values[column_number(column, p, names)] = default if entry is None else entry
        return values
    values = as_numbers(value, what, default)
    if values.shape not in ((), (p,)):
        raise InputError(f"{what} has shape {values.shape}. Give one number, or {p}: one a coefficient.")
    return np.full(p, values)


def as_numbers(value: Any, what: str, default: float = np.nan) -> Array:
    """The numbers in a parameter, with `default` in place of None."""
    entries = list(value.values()) if isinstance(value, Mapping) else value
    if entries is None or isinstance(entries, list | tuple):
        entries = np.array(entries, dtype=object)
        entries = np.where(np.equal(entries, np.array(None)), default, entries)
    return _numbers(entries, what).astype(float)


def require_number(value: Any, what: str, low: float = 0.0, high: float = np.inf, ends: str = "()") -> float:
    """A number in the interval from `low` to `high`, whose `ends` are open or closed."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number, ends[0]) == (low, "[") or (number, ends[1]) == (high, "]"):
            return number
    raise InputError(f"{what} is {value!r}. Give a number in {ends[0]}{low:.12g}, {high:.12g}{ends[1]}.")


def require_count(value: Any, what: str, low: int, high: float = np.inf) -> int:
    if not require_number(value, what, low, high, "[)" if high == np.inf else "[]").is_integer():
        raise InputError(f"{what} is {value!r}. Give a whole number.")
    return int(value)


def read_seed(seed: Any) -> np.random.Generator:
    given = seed is None or isinstance(seed, np.random.Generator)
    return np.random.default_rng(seed if given else require_count(seed, "seed", 0))


def require_numeric_columns(schema: Mapping[Any, Any], what: str) -> None:
    for name, dtype in schema.items():
        if not (dtype.is_numeric() or dtype in (nw.Boolean, nw.Object)):
            kind = "text" if dtype == nw.String else f"{str(dtype).partition('(')[0].lower()} values"
            remedy = COUNT_TIME if dtype.is_temporal() else ENCODE
            raise InputError(f"Column {name!r} of {what} holds {kind}, not numbers. {remedy}")


def pick_columns(present: list[Any], wanted: tuple[str, ...], what: str) -> list[Any]:
    by_name = {str(name): name for name in present}
    if missing := [name for name in wanted if name not in by_name]:
        raise InputError(f"{what} lacks the columns {missing}. Give it every column of the fitted data.")
    return [by_name[name] for name in wanted]


def _read(data: Any, what: str, columns: Names = None) -> tuple[Matrix, Names]:
    if isinstance(data, Named):
        return _numbers(data.values, what), data.names
    if isinstance(data, np.ndarray | list | tuple) or sparse.issparse(data):
        return _numbers(data, what), None
    try:
        table = nw.from_native(data, pass_through=True, allow_series=True)
    except DuplicateError as error:
        raise InputError(f"{what} has duplicate column names; rename them. {error}") from None
    if isinstance(table, nw.LazyFrame):
        raise InputError(f"{what} is a lazy frame. Call its collect() first, or use Dask for all the data.")
    if isinstance(table, nw.Series):
        if table.name in (None, ""):
            return _frame_values(table.alias(what).to_frame(), what)[:, 0], None
        table = table.to_frame()
    if not isinstance(table, nw.DataFrame):
        return _numbers(data, what), None
    if columns and tuple(table.columns) != columns:
        wanted = pick_columns(table.columns, columns, what)
        table = table[:, [table.columns.index(name) for name in wanted]]
    return _frame_values(table, what), tuple(map(str, table.columns))


def _frame_values(frame: Any, what: str) -> Array:
    schema = frame.schema
    require_numeric_columns(schema, what)
    if not schema:
        return np.empty((len(frame), 0))
    if all(dtype == nw.Float64 for dtype in schema.values()):
        return _numbers(frame.to_numpy(), what)  # a view, where the library can give one
    values = np.empty((len(frame), len(schema)), order="F")
    for j, column in enumerate(frame.iter_columns()):
        if column.dtype == nw.Object:
            entries = np.where(column.is_null().to_numpy(), np.nan, column.to_numpy())
        else:
            entries = column.cast(nw.Float64).to_numpy()
        values[:, j] = _numbers(entries, f"Column {column.name!r} of {what}")
    return values


def _numbers(data: Any, what: str) -> Matrix:
    """An array of a real type; None and masked entries become NaN."""
    if isinstance(data, np.ma.MaskedArray):
        data = np.where(np.ma.getmaskarray(data), np.nan, _numbers(data.data, what))
    try:
        values = data if sparse.issparse(data) else np.asarray(data)
        if values.dtype == object:
            if any(isinstance(entry, str | bytes) for entry in values.flat):
                values = values.astype(str)
            else:
                values = values.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{what} is not an array of numbers ({error}). Give rows of equal length, "
            "and check the order of the arguments."
        ) from None
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind in "mM":
        raise InputError(f"{what} holds dates or durations, not numbers. {COUNT_TIME}")
    kind = "text" if values.dtype.kind in "SUT" else f"{values.dtype} values"
    raise InputError(f"{what} holds {kind}, not real numbers. {ENCODE}")


def _is_labelled(value: Any) -> bool:
    """Whether this is a pandas Series with names for an index."""
    return nw.dependencies.is_pandas_series(value) and all(isinstance(key, str) for key in value.index)


def require_same_index(inputs: dict[str, Any]) -> None:
    is_pandas = nw.dependencies.is_pandas_dataframe, nw.dependencies.is_pandas_series
    indexed = [
        (what, data.index)
        for what, data in inputs.items()
        if hasattr(data, "loc") and any(test(data) for test in is_pandas)
    ]
    for what, index in indexed[1:]:
        if not index.equals(indexed[0][1]):
            raise InputError(
                f"The pandas indexes of {indexed[0][0]} and {what} disagree, so their rows may not match. "
                f"Align them with {what}.loc[{indexed[0][0]}.index], or pass {what}.to_numpy() to match by position."
            )
