"""Data as users hold it, turned into arrays or refused with the reason."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.exceptions import DuplicateError
from scipy import sparse

from lossform.data.arrays import Array, Matrix, dense
from lossform.data.formulas import design_of, suggested_formula, with_gaps
from lossform.data.labels import in_column_order, is_keyed, pick_columns
from lossform.data.numbers import COUNT_TIME, ENCODE, real_array
from lossform.data.rows import Names, Rows, require_finite
from lossform.errors import InputError


@dataclass(frozen=True)
class Named:
    """An array and its column names."""

    values: Matrix
    names: Names


def read_rows(X: Any, y: Any, weights: Any = None, several: bool = False) -> Rows:
    """Check shapes, types and weights. X is not copied if it is already an array. With `several`, y may be a table."""
    if isinstance(X, str) or y is None:
        raise InputError('Give X and y; or a formula, such as "y ~ a + b", and a table.')
    matrix, names = read_matrix(X)
    n = matrix.shape[0]
    if not n:
        raise InputError(f"X is empty: its shape is {matrix.shape}. Give at least one row.")
    response, output_names = _read(y, "y")
    if several and response.ndim == 2 and response.shape[0] == n and response.shape[1] > 1:
        response = dense(response)
    else:
        response, output_names = read_vector(response, "y", n), None
    w = None if weights is None else read_vector(weights, "weights", n).astype(float, copy=False)
    require_same_index({"X": X, "y": y, "weights": weights})
    if w is not None:
        require_weights(w)
        require_some_weight(w.max())
    return Rows(matrix, response, w, names, output_names=output_names)


def require_weights(w: Array, what: str = "weights") -> None:
    require_finite(w, what)
    if len(w) and w.min() < 0:
        raise InputError(f"{what} has a negative value in row {w.argmin()}. Use 0 to leave a row out.")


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
        several = " Only fit and ransac take several outputs, and only in memory." if what == "y" else ""
        raise InputError(f"{what} has shape {vector.shape}. Give one column, with a number for each row of X.{several}")
    if len(vector) != n:
        raise InputError(f"X has {n} rows but {what} has {len(vector)}. Give them the same length.")
    return vector


def read_new(X: Any, p: int, names: Names, what: str = "X") -> Matrix:
    """Rows to predict at, with the columns of the fit in the order of the fit."""
    if design := design_of(names):
        matrix, kept = design.at(X)
        if not kept.all():
            raise InputError(f"{what} has a missing value in row {kept.argmin()}. Drop that row or fill in the value.")
        return matrix
    if p > 1 and names and nw.dependencies.is_pandas_series(X) and is_keyed(X, what, names):  # one row of a frame
        X = dict(X.items())
    if _is_dict(X) and not names:
        X = dict(enumerate(in_column_order(X, what, p, None)))
    matrix, _ = read_matrix([X] if isinstance(X, Real) else X, what, names)
    if matrix.shape == (p, 1) and np.ndim(X) == 1:
        matrix = matrix.T
    if matrix.shape[1] != p:
        raise InputError(f"{what} has {matrix.shape[1]} columns, but the model has {p}. Give the same columns.")
    matrix = matrix.astype(float, copy=False)
    require_finite(matrix, what, names)
    return matrix


def at_new_rows(compute: Callable[[Matrix], Array], X: Any, p: int, names: Names) -> Array:
    """A line for each new row. Under a formula, a row with a missing value gets NaN."""
    if (design := design_of(names)) is None:
        return compute(read_new(X, p, names))
    matrix, kept = design.at(X)
    return with_gaps(compute(matrix), kept)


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


def _is_dict(data: Any) -> bool:
    return isinstance(data, Mapping) and not sparse.issparse(data)  # SciPy's DOK format is a dict too


def _read(data: Any, what: str, columns: Names = None) -> tuple[Matrix, Names]:
    if isinstance(data, Named):
        return real_array(data.values, what), data.names
    if isinstance(data, np.ndarray | list | tuple) or sparse.issparse(data):
        return real_array(data, what), None
    if _is_dict(data):
        return _dict_values(data, what, columns)
    try:
        table = nw.from_native(data, pass_through=True, allow_series=True)
    except DuplicateError as error:
        raise InputError(f"{what} has duplicate column names; rename them. {error}") from None
    if isinstance(table, nw.LazyFrame):
        raise InputError(f"{what} is a lazy frame. Call its collect() first, or use Dask for all the data.")
    if isinstance(table, nw.Series):
        return _column_values(table, what), None if table.name in (None, "") else (table.name,)
    if not isinstance(table, nw.DataFrame):
        return real_array(data, what), None
    if columns and tuple(table.columns) != columns:
        table = table[:, pick_columns(table.columns, columns, what)]
    return _frame_values(table, what), tuple(table.columns)


def _dict_values(table: Mapping[Any, Any], what: str, columns: Names) -> tuple[Array, Names]:
    """Each entry is a column, or one number for all rows."""
    labels = list(table)
    if columns:
        labels = [labels[j] for j in pick_columns(labels, columns, what)]
    entries = {f"{what}[{label!r}]": table[label] for label in labels}
    require_same_index(entries)
    vectors = [dense(_read(entry, place)[0]) for place, entry in entries.items()]
    shapes = {vector.shape for vector in vectors} - {()}
    if not vectors or len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
        raise InputError(f"The entries of {what} have the shapes {sorted(shapes)}. Give columns of one length.")
    return np.column_stack(np.broadcast_arrays(*vectors)), tuple(labels)


def _frame_values(frame: Any, what: str) -> Matrix:
    schema, native = frame.schema, frame.to_native()
    if not schema:
        return np.empty((len(frame), 0))
    if nw.dependencies.is_pandas_dataframe(native):
        dtypes = set(native.dtypes)
        if all(getattr(dtype, "fill_value", None) == 0 for dtype in dtypes):  # sparse columns
            return real_array(native.sparse.to_coo(), what)
        if dtypes == {np.dtype(float)}:
            return native.to_numpy()  # a view, where pandas can give one
    elif all(dtype == nw.Float64 for dtype in schema.values()):
        return real_array(frame.to_numpy(), what)
    factors = [name for name, dtype in schema.items() if dtype in (nw.String, nw.Categorical, nw.Enum)]
    if factors and what == "X":
        kind = "text" if schema[factors[0]] == nw.String else "categorical values"
        raise InputError(
            f"Column {factors[0]!r} of X holds {kind}, not numbers. Give a formula and the whole table in place of X "
            f'and y: lf.fit("{suggested_formula(list(schema), factors)}", table). '
            "Or encode it, as with pandas.get_dummies."
        )
    values = np.empty((len(frame), len(schema)), order="F")
    for j, column in enumerate(frame.iter_columns()):
        values[:, j] = _column_values(column, f"Column {column.name!r} of {what}")
    return values


def _column_values(column: Any, what: str) -> Array:
    """With NaN for each missing value."""
    dtype = column.dtype
    if dtype in (nw.Object, nw.Unknown):  # narwhals does not know sparse, big-endian or period columns
        return real_array(np.where(column.is_null().to_numpy(), np.nan, column.to_numpy()), what)
    if not (dtype.is_numeric() or dtype == nw.Boolean):
        kind = "text" if dtype == nw.String else f"{str(dtype).partition('(')[0].lower()} values"
        raise InputError(f"{what} holds {kind}, not numbers. {COUNT_TIME if dtype.is_temporal() else ENCODE}")
    if dtype.is_integer():  # Arrow refuses to round a large integer to a float, so NumPy does it
        return np.where(column.is_null().to_numpy(), np.nan, column.fill_null(0).to_numpy())
    return real_array(column.cast(nw.Float64).to_numpy(), what)


def read_labels(given: Any, n: int, what: str) -> tuple[list[Any], Array]:
    """The distinct labels in sorted order, and each row's place among them."""
    series = nw.from_native(given, pass_through=True, series_only=True)
    labels = np.asarray(given).reshape(-1)
    if isinstance(series, nw.Series) and series.is_null().any():
        is_missing = True
    else:
        is_missing = any(x is None or x != x for x in labels) if labels.dtype == object else (labels != labels).any()
    if len(labels) != n or is_missing:
        raise InputError(f"{what} must have a label for each of the {n} rows, with none missing.")
    if labels.dtype != object:
        distinct, places = np.unique(labels, return_inverse=True)
        return list(distinct) if labels.dtype.kind in "mM" else distinct.tolist(), places
    found = dict.fromkeys(labels)
    try:
        ordered = sorted(found)
    except TypeError:  # numbers among text
        ordered = sorted(found, key=str)
    place = {label: i for i, label in enumerate(ordered)}
    return ordered, np.fromiter(map(place.__getitem__, labels), np.intp, n)
