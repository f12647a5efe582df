"""What losses and penalties share: sums, positive multiples, and the user's own functions."""

import inspect
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from lossform.data.numbers import require_number, snapshot
from lossform.errors import InputError


def _with_parameters(term: Any) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.6g}"
        return reprlib.repr(value.tolist() if isinstance(value, np.ndarray) else value)

    given = (f"{name}={shown(value)}" for name, value in vars(term).items() if name != "standardize" or value)
    return f"{type(term).__name__}({', '.join(given)})"


def keep_own_numbers(term: Any) -> None:
    """Detach a frozen dataclass's fields from the user's arrays, lists and dicts."""
    for entry in fields(term):
        object.__setattr__(term, entry.name, snapshot(getattr(term, entry.name)))


def keep_number(term: Any, name: str, high: float = np.inf, ends: str = "()") -> None:
    """Check a frozen dataclass's scalar field, which starts at 0. An array of one entry becomes a number."""
    value = getattr(term, name)
    number = require_number(value, f"{type(term).__name__}'s {name}", 0.0, high, ends)
    if isinstance(value, np.ndarray):
        object.__setattr__(term, name, number)


class Declared:
    """Something that is defined by the CVXPY expressions which calling it gives.

    Its `fast_forms` restate that definition, so a subclass with a new definition does not inherit them.
    """

    fast_forms: tuple[str, ...] = ()
    wraps_own = False  # whether it stands for a function of the user's

    def __init_subclass__(cls) -> None:
        family = next(base for base in cls.__mro__ if "fast_forms" in vars(base))
        for name in cls.fast_forms:
            first = next(base for base in cls.__mro__ if vars(base).keys() & {name, "__call__"})
            if name not in vars(first):
                setattr(cls, name, vars(family)[name])

    @property
    def is_built_in(self) -> bool:
        if isinstance(self, Sum):
            return all(term.is_built_in for _, term in self.terms)
        return type(self).__module__.startswith("lossform") and not self.wraps_own


class Term(Declared):
    """A convex function, declared by the CVXPY expression that calling it gives."""

    __array_ufunc__ = None  # so that a NumPy number times a term is a term

    def __call__(self, argument: Any) -> Any:
        raise NotImplementedError

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__repr__ in (object.__repr__, _with_parameters):  # set on each class, so that @dataclass leaves it
            cls.__repr__ = _with_parameters  # type: ignore[method-assign]

    @classmethod
    def of(cls, value: Any) -> Any:
        """A term of this family, from such a term or a plain function."""
        raise NotImplementedError

    @classmethod
    def summing(cls, parts: tuple[tuple[float, Any], ...]) -> Any:
        raise NotImplementedError

    @property
    def parts(self) -> tuple[tuple[float, Any], ...]:
        """The (factor, term) pairs that add up to this term."""
        return ((1.0, self),)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Real) and other == 0:  # where sum() starts
            return self
        return self.summing(self.parts + self.of(other).parts)

    __radd__ = __add__

    def __mul__(self, factor: float) -> Any:
        k = require_number(factor, f"The multiple of {self!r}")
        return self.summing(tuple((k * old, term) for old, term in self.parts))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Any:
        return self * (1 / require_number(divisor, f"The divisor of {self!r}"))


@dataclass(frozen=True, repr=False)
class Sum:
    """Mixed into a family's base class: a sum of its terms."""

    terms: tuple[tuple[float, Any], ...]

    @property
    def parts(self) -> tuple[tuple[float, Any], ...]:
        return self.terms

    def __repr__(self) -> str:
        return " + ".join(repr(term) if k == 1 else f"{k:g} * {term!r}" for k, term in self.terms)


@dataclass(frozen=True, repr=False)
class Own:
    """Mixed into a family's base class: the user's own function."""

    function: Callable[..., Any]
    wraps_own = True

    def __call__(self, argument: Any) -> Any:
        return self.function(argument)

    def __repr__(self) -> str:
        return describe(self.function)


def describe(function: Any) -> str:
    return getattr(function, "__name__", None) or repr(function)


def require_function(value: Any, what: str, example: str) -> None:
    """Refuse anything but a plain function, where a built-in term of the right family was not given."""
    if isinstance(value, type) and value.__module__.startswith("lossform"):
        raise InputError(f"The {what} is the class {value.__name__}. Call it: {value.__name__}(...).")
    if not callable(value) or isinstance(value, Term):
        raise InputError(f"{value!r} is not a {what}. Give {example}.")


def required_arguments(function: Any) -> int:
    """How many positional arguments have no default."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some compiled functions have no signature
        return 1
    return sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty for p in parameters)
