"""From the user's labels, positions and masks to column numbers. A label is a label, as in pandas."""

from collections.abc import Hashable, Mapping
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from lossform.data.arrays import Array
from lossform.data.formulas import design_of
from lossform.data.numbers import as_numbers
from lossform.data.rows import Names
from lossform.data.tables import SHOWN_LABELS
from lossform.errors import InputError


def column_number(column: Any, p: int, names: Names) -> int:
    """The column with this label, or with a label that prints so. An integer is a position only if no label
    could be meant."""
    by_position = not has_numeric_labels(names)
    is_position = by_position and isinstance(column, int | np.integer) and not _is_flag(column) and -p <= column < p
    found = _find(column, names)
    if is_position and found not in (None, column):
        raise InputError(f"{column} is a position, but '{column}' is the label of another column. Give the label.")
    if found is not None:
        return found
    if is_position:
        return int(column) % p
    known = list(design.terms) if (design := design_of(names)) else list(names or ())
    labels = f"one of {known[:SHOWN_LABELS]}" if names else "a data frame for X to have names"
    remedy = f"a position from 0 to {p - 1}, or {labels}" if by_position else f"a label, {labels}"
    raise InputError(f"There is no column {column!r}. Use {remedy}.")


def column_numbers(key: Any, p: int, names: Names) -> int | Array:
    """One column's number for a label or a position; an array for a formula's term, a list, a mask or a slice."""
    if (term := _term(key, names)) is not None:
        return term
    if isinstance(key, slice):
        return _slice_numbers(key, p, names)
    if isinstance(key, str) or not hasattr(key, "__len__") or _find(key, names) is not None:
        return column_number(key, p, names)
    entries = list(key)
    if not (entries and all(map(_is_flag, entries))):
        found = (column_number(entry, p, names) if (term := _term(entry, names)) is None else term for entry in entries)
        return np.hstack([np.empty(0, dtype=np.intp), *found])
    if len(entries) != p:
        raise InputError(f"A mask of columns has {len(entries)} entries, but there are {p} columns. Give one each.")
    return np.flatnonzero(in_column_order(key, "A mask of columns", p, names))


def in_column_order(values: Any, what: str, p: int, names: Names) -> list[Any]:
    """One entry per column, from a sequence, or from a dict or Series that has every column."""
    if not is_keyed(values, what, names):
        return list(values)
    by_number = {column_number(column, p, names): entry for column, entry in values.items()}
    if len(by_number) < p:
        raise InputError(f"{what} has entries for {len(by_number)} of the {p} columns. Give one for each.")
    return [by_number[j] for j in range(p)]


def per_coefficient(value: Any, what: str, p: int, names: Names, default: float = 0.0, broadcast: bool = True) -> Array:
    """One number per coefficient, from a number, a sequence, or a dict or Series keyed by column."""
    numbers = as_numbers(value, what, default)
    if is_keyed(value, what, names):
        terms = [
            column_number(key, p, names) if (term := _term(key, names)) is None else term for key, _ in value.items()
        ]
        columns = [j for term in terms for j in np.atleast_1d(term)]
        if len(set(columns)) < len(columns) or numbers.size != len(terms):
            raise InputError(f"{what} has several numbers for one column. Give each column one at most.")
        values = np.full(p, default)
        values[columns] = numbers.ravel().repeat(list(map(np.size, terms)))
        return values
    if numbers.ndim > 1 or not (numbers.size == p or (broadcast and numbers.size == 1)):
        choices = f"one number, or {p}" if broadcast else f"{p} numbers"
        raise InputError(f"{what} has shape {numbers.shape}. Give {choices}: one per coefficient.")
    return np.full(p, numbers)


def is_keyed(value: Any, what: str, names: Names) -> bool:
    """Whether this is a dict, or a pandas Series whose index holds column labels."""
    if not nw.dependencies.is_pandas_series(value):
        return isinstance(value, Mapping)
    if has_numeric_labels(names) or value.index.dtype.kind not in "iu":
        return True
    if list(value.index) != list(range(len(value))):
        raise InputError(
            f"{what} is a Series whose index is neither column labels nor 0, 1, 2, …. "
            "Index it by the labels of X, or pass .to_numpy() to match by position."
        )
    return False


def pick_columns(present: list[Any], wanted: tuple[Any, ...], what: str) -> list[int]:
    """Where each wanted label is among those present. 14 and "14" match, as a table saved to CSV needs."""
    places = {str(label): j for j, label in enumerate(present)} | {label: j for j, label in enumerate(present)}
    if missing := [label for label in wanted if label not in places and str(label) not in places]:
        raise InputError(f"{what} lacks the columns {missing}. Give it every column of the fitted data.")
    return [places[label] if label in places else places[str(label)] for label in wanted]


def has_numeric_labels(names: Names) -> bool:
    return any(isinstance(label, Real) for label in names or ())


def _term(key: Any, names: Names) -> Array | None:
    """The columns of a formula's term, or of all the terms of one variable alone. A column's own name comes first."""
    if (design := design_of(names)) is None or not isinstance(key, str) or key in (names or ()):
        return None
    found = (columns for term, columns in design.terms.items() if _plain(term) == _plain(key))
    return next((np.array(columns, dtype=np.intp) for columns in found), None)


def _plain(term: str) -> list[str]:
    return sorted(term.replace(" ", "").replace('"', "'").replace("`", "").split(":"))


def _find(column: Any, names: Names) -> int | None:
    if not names or not isinstance(column, Hashable):
        return None
    if not _is_flag(column) and column in names:  # True == 1, but a flag finds only a label that prints as it does
        return names.index(column)
    printed = list(map(str, names))
    return printed.index(str(column)) if str(column) in printed else None


def _slice_numbers(key: slice, p: int, names: Names) -> Array:
    ends = (key.start, key.stop)
    if has_numeric_labels(names) or not all(end is None or isinstance(end, int | np.integer) for end in ends):
        raise InputError(f"The slice {key} could mean labels. List the columns, or slice .coef by position.")
    return np.arange(p)[key]


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)
