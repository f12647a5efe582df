"""The one reader of formulas: it lets a function of (X, y) take a formula and a table instead."""

import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import numpy as np

from lossform.data.arrays import Array
from lossform.data.formulas import read_formula
from lossform.data.inputs import Named
from lossform.data.tables import read_extra
from lossform.errors import InputError, NotConverged
from lossform.terms.declaration import Terms

MODELS = ("self", "model", "models")  # arguments that hold them
PER_ROW = ("weights", "cluster", "groups")  # arguments that may name a column

F = TypeVar("F", bound=Callable[..., Any])


def takes_formula(function: F) -> F:
    """The function gets the design and the response of the complete rows, and models with the formula's intercept.
    Its result then gets a place for each row that was left out."""
    signature = inspect.signature(function)
    place = list(signature.parameters).index("X")

    @wraps(function)
    def called(*args: Any, **options: Any) -> Any:
        if not isinstance(args[place] if len(args) > place else options.get("X"), str):
            if options.get("data") is not None:
                raise InputError(
                    'data= is the table for a formula. Give a formula, such as "y ~ a + b", in place of X.'
                )
            if isinstance(args[place + 1] if len(args) > place + 1 else None, str):
                raise InputError("y is text. Give its values; or give a formula first, and then its table.")
            return function(*args, **options)
        bound = signature.bind(*args, **options)
        given = bound.arguments
        if (given.get("y") is None) == (given.get("data") is None):
            raise InputError("A formula takes one table: after it, or as data=. With data=, name the other arguments.")
        table = given.pop("y") if given.get("data") is None else given.pop("data")
        extras = {name: given[name] for name in PER_ROW if given.get(name) is not None}
        found = read_formula(given["X"], table, extras, _callers_scope())
        has_intercept = found.names.design.has_intercept
        given |= {name: _with_intercept(value, has_intercept) for name, value in given.items() if name in MODELS}
        given |= {"X": Named(found.X, found.names), "y": Named(found.y, found.outputs), **found.extras}
        if "intercept" in signature.parameters and "coef" not in signature.parameters:
            given["intercept"] = has_intercept
        if isinstance(given.get("folds"), Iterable) and not found.kept.all():
            given["folds"] = [[_among_kept(part, found.kept) for part in pair] for pair in given["folds"]]
        try:
            result = function(*bound.args, **bound.kwargs)
        except NotConverged as error:
            error.fit = error.fit and error.fit.aligned(found.kept)
            raise
        if found.kept.all() or not hasattr(result, "aligned"):
            return result
        if function.__name__ == "by_group":
            return result.aligned(found.kept, read_extra(table, extras["groups"], "groups", len(found.kept)))
        return result.aligned(found.kept)

    return called  # type: ignore[return-value]


def _with_intercept(value: Any, intercept: bool) -> Any:
    """A model, or a list or dict of them."""
    if isinstance(getattr(value, "terms", None), Terms):
        return value if value.intercept == intercept else replace(value, intercept=intercept)
    if isinstance(value, Mapping):
        return {label: _with_intercept(model, intercept) for label, model in value.items()}
    is_several = isinstance(value, list | tuple | Iterator)
    return [_with_intercept(model, intercept) for model in value] if is_several else value


def _among_kept(rows: Any, kept: Array) -> Array:
    numbers = np.arange(len(kept))[np.asarray(rows)]
    return (kept.cumsum() - 1)[numbers[kept[numbers]]]


def _callers_scope() -> Mapping[str, Any]:
    """The names that the user's code sees, as a formula in R or statsmodels does."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("lossform."):
        frame = frame.f_back
    return ChainMap(dict(frame.f_locals), frame.f_globals)
