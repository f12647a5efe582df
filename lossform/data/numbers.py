"""Arrays of real numbers, parameters and flags: each is understood, or refused with the reason."""

from collections.abc import Mapping
from datetime import date, timedelta
from numbers import Real
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix
from lossform.errors import InputError

ENCODE = "Encode it as numbers (for example with pandas.get_dummies), or drop it."
COUNT_TIME = "Convert it to a number, such as days since a start date, or drop it."


def real_array(data: Any, what: str) -> Matrix:
    """An array of a real type; None and masked entries become NaN."""
    if isinstance(data, np.ma.MaskedArray):
        data = np.where(np.ma.getmaskarray(data), np.nan, real_array(data.data, what))
    try:
        values = data if sparse.issparse(data) else np.asarray(data)
        if values.dtype == object:
            values = values.astype(_type_of_objects(values))
    except (TypeError, ValueError) as error:
        if any(map(_is_time, np.array(data, dtype=object).flat)):
            raise _holds_times(what) from None
        raise InputError(
            f"{what} is not an array of numbers ({error}). Give rows of equal length, "
            "and check the order of the arguments."
        ) from None
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind in "mM":
        raise _holds_times(what)
    kind = "text" if values.dtype.kind in "SUT" else f"{values.dtype} values"
    raise InputError(f"{what} holds {kind}, not real numbers. {ENCODE}")


def _type_of_objects(values: Array) -> type:
    """NumPy would read the text "1" as a number."""
    return str if any(isinstance(entry, str | bytes) for entry in values.flat) else float


def _is_time(entry: Any) -> bool:
    return isinstance(entry, date | timedelta) or hasattr(entry, "to_timestamp")  # the last is a pandas Period


def _holds_times(what: str) -> InputError:
    return InputError(f"{what} holds dates or durations, not numbers. {COUNT_TIME}")


def present_value(value: Any, what: str) -> Any:
    """The value that a CVXPY parameter has now. Anything else is returned as it is."""
    if not isinstance(value, cp.Expression):
        return value
    if not value.is_constant():
        raise InputError(f"{what} holds a CVXPY variable. Give numbers, or write the term as a function of m.")
    if value.value is None:
        raise InputError(f"{what} is a parameter, {value.name()}, without a value. Set its .value.")
    return value.value


def as_numbers(value: Any, what: str, default: float = np.nan) -> Array:
    """The numbers in a parameter, with `default` in place of None."""
    entries = list(value.values()) if isinstance(value, Mapping) else value
    if isinstance(entries, list | tuple):
        entries = [default if entry is None else present_value(entry, what) for entry in entries]
    entries = default if entries is None else present_value(entries, what)
    return real_array(entries, what).astype(float)


def snapshot(value: Any) -> Any:
    """A copy that later changes to the user's arrays, lists and dicts cannot reach. CVXPY parameters stay live."""
    if isinstance(value, Mapping) and not sparse.issparse(value):
        return {key: snapshot(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return value.copy() if hasattr(value, "copy") and not isinstance(value, cp.Expression) else value


def require_number(value: Any, what: str, low: float = 0.0, high: float = np.inf, ends: str = "()") -> float:
    """A number in the interval from `low` to `high`, whose `ends` are open or closed."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if low < number < high or (number, ends[0]) == (low, "[") or (number, ends[1]) == (high, "]"):
            return number
    raise InputError(f"{what} is {value!r}. Give a number in {ends[0]}{low:.12g}, {high:.12g}{ends[1]}.")


def require_count(value: Any, what: str, low: int, high: float = np.inf) -> int:
    number = require_number(value, what, low, high, "[)" if high == np.inf else "[]")
    if not number.is_integer():
        raise InputError(f"{what} is {value!r}. Give a whole number.")
    return int(value) if isinstance(value, int | np.integer) else int(number)


def require_flag(value: Any, what: str) -> bool:
    """Python takes any text for true, "False" and "decreasing" included."""
    if isinstance(value, int | np.integer | np.bool_) and value in (0, 1):
        return bool(value)
    raise InputError(f"{what} is {value!r}. Give True or False.")


def read_seed(seed: Any) -> np.random.Generator:
    given = seed is None or isinstance(seed, np.random.Generator)
    return np.random.default_rng(seed if given else require_count(seed, "seed", 0))
