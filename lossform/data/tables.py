"""The columns of a pandas or polars table, or of a dict, cleaned for a formula."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import narwhals as nw
import numpy as np

from lossform.data.arrays import Array
from lossform.errors import InputError

NUMBERS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")  # pandas' kinds of column
SHOWN_LABELS = 20  # in a message


def as_table(table: Any) -> Any:
    """A dict, or a data frame that can be indexed by label."""
    if nw.dependencies.is_pandas_series(table):  # one row of a frame
        return dict(table.items())
    if isinstance(table, Mapping) or nw.dependencies.is_pandas_dataframe(table):
        return table
    frame = nw.from_native(table, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise InputError(
            f"A formula needs a table in memory with named columns, not a {type(table).__name__}. Give a pandas or "
            "polars frame, or a dict of columns; collect() or compute() a lazy one."
        )
    return frame


def labels_of(table: Any) -> dict[str, Any]:
    """Each column's label, by the name that a formula has for it."""
    table = as_table(table)
    labels = list(table if isinstance(table, Mapping) else table.columns)
    if len(found := {str(label): label for label in labels}) < len(labels):
        raise InputError("The table has duplicate column names; rename them.")
    return found


def read_columns(table: Any, names: list[str], what: str) -> dict[str, Any]:
    """As pandas series. In a dict, a single value stands for all rows."""
    labels, table = labels_of(table), as_table(table)
    if missing := [name for name in names if name not in labels]:
        raise InputError(
            f"{what} must have the column {missing[0]!r}, and the columns are {list(labels)[:SHOWN_LABELS]}. "
            "Add it, or check its name."
        )
    columns = {name: _series(table[labels[name]]) for name in names}
    lengths = {len(column) for column in columns.values()}
    if len(lengths - {1}) > 1:
        raise InputError(f"{what} has columns of the lengths {sorted(lengths)}. Give them one length.")
    n = max(lengths, default=0)
    return {
        name: column if len(column) == n else column.repeat(n).reset_index(drop=True)
        for name, column in columns.items()
    }


def _series(values: Any) -> Any:
    import pandas as pd

    if isinstance(values, pd.Series):
        return values.reset_index(drop=True)
    column = nw.from_native(values, pass_through=True, series_only=True)
    if not isinstance(column, nw.Series):
        return pd.Series(values if np.ndim(values) else [values])
    if column.dtype == nw.Enum:
        return pd.Series(pd.Categorical(column.to_list(), column.dtype.categories))
    return pd.Series(column.to_numpy())


def row_count(table: Any, columns: dict[str, Any]) -> int:
    table = as_table(table)
    if columns:
        return len(next(iter(columns.values())))
    return max(map(np.size, table.values()), default=1) if isinstance(table, Mapping) else len(table)


def read_extra(table: Any, values: Any, what: str, n: int) -> Any:
    if isinstance(values, str):
        return read_columns(table, [values], f"For {what}, the table")[values]
    if (
        nw.dependencies.is_pandas_series(values)
        and nw.dependencies.is_pandas_dataframe(table)
        and not values.index.equals(table.index)
    ):
        raise InputError(
            f"The pandas indexes of the table and {what} disagree. Name a column, or pass {what}.to_numpy()."
        )
    if np.shape(values) != (n,):
        raise InputError(
            f"The table has {n} rows but {what} has shape {np.shape(values)}. Name a column, or give a value per row."
        )
    return _series(values)


def complete_rows(columns: Iterable[Any], n: int) -> Array:
    return ~reduce(np.logical_or, (column.isna().to_numpy() for column in columns), np.zeros(n, dtype=bool))


def clean_frame(columns: dict[str, Any], kept: Array, factors: set[str]) -> Any:
    """The kept rows, with numbers as floats and text as categories. Only the levels that occur are left."""
    import pandas as pd

    frame = {}
    for name, column in columns.items():
        column = (column if kept.all() else column[kept].reset_index(drop=True)).infer_objects()
        kind = pd.api.types.infer_dtype(column)
        if kind == "categorical":
            column = column.cat.remove_unused_categories()
        elif kind in NUMBERS and name in factors:  # a column of whole numbers holds floats if it had a gap
            column = pd.Series(column.convert_dtypes().to_numpy())
        elif kind in NUMBERS:
            column = column.astype(bool if kind == "boolean" else float)
        elif kind in ("string", "mixed", "mixed-integer", "bytes"):
            column = column.astype("category")
        frame[name] = column
    return pd.DataFrame(frame, index=range(int(kept.sum())), copy=False)
