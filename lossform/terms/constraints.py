"""Ready-made constraints. Each is a function of `m` whose CVXPY constraints are its definition."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array, Matrix
from lossform.data.inputs import read_new, require_same_index
from lossform.data.labels import per_coefficient
from lossform.data.numbers import as_numbers, require_flag
from lossform.errors import InputError
from lossform.terms.program import Program
from lossform.terms.symbols import Symbols
from lossform.terms.term import Declared, keep_own_numbers


class Limit(NamedTuple):
    """A·θ ≤ b, or A·θ = b: the fast form of one CVXPY constraint, with the same dual."""

    text: str
    A: Matrix
    b: Any
    equal: bool = False
    is_scalar: bool = False

    def program(self) -> Program:
        return Program.of_rows(self.A, self.b, -np.inf, np.inf if self.equal else 0.0)


class Constraint(Declared):
    """The base of the ready-made constraints."""

    fast_forms = ("limits",)

    def __call__(self, m: Symbols) -> list[cp.Constraint]:
        raise NotImplementedError

    def limits(self, m: Symbols) -> list[Limit] | None:
        """None leaves the constraint to CVXPY."""
        return None


def _check_ends(name: str, lower: Any, upper: Any) -> None:
    for end, value, impossible in (("lower", lower, np.inf), ("upper", upper, -np.inf)):
        if isinstance(value, cp.Expression):  # a parameter may get its value later
            continue
        values = as_numbers(value, f"The {end} end of {name}", -impossible)
        is_mask = np.asarray(value).dtype == bool
        if is_mask or np.isnan(values).any() or (values == impossible).any():
            raise InputError(f"The {end} end of {name} is {value!r}. Give numbers, or None for no limit.")


def _between(x: Any, lower: Array | None, upper: Array | None) -> list[cp.Constraint]:
    lower, upper = (end if end is None or x.ndim == 1 else np.tile(end[:, None], x.shape[1]) for end in (lower, upper))
    return ([] if lower is None else [x >= lower]) + ([] if upper is None else [x <= upper])


def _limits_between(text: str, A: Matrix, lower: Array | None, upper: Array | None) -> list[Limit]:
    below = [] if lower is None else [Limit(f"{text} >= lower", -A, -lower)]
    return below + ([] if upper is None else [Limit(f"{text} <= upper", A, upper)])


@dataclass(frozen=True)
class Bounds(Constraint):
    """lower ≤ coef ≤ upper. Each end is None, a number, one per coefficient, or a dict by column."""

    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        keep_own_numbers(self)
        _check_ends("Bounds", self.lower, self.upper)

    def ends(self, m: Symbols) -> list[Array | None]:
        return [
            None if value is None else per_coefficient(value, f"The {end} bound", m.p, m.names, default)
            for end, value, default in (("lower", self.lower, -np.inf), ("upper", self.upper, np.inf))
        ]

    def __call__(self, m: Symbols) -> list[cp.Constraint]:
        return _between(m.coef, *self.ends(m))

    def limits(self, m: Symbols) -> list[Limit]:
        return _limits_between("coef", m.coef_rows, *self.ends(m))


@dataclass(frozen=True)
class Simplex(Constraint):
    """coef ≥ 0 and Σ coef = 1."""

    def __call__(self, m: Symbols) -> list[cp.Constraint]:
        return [m.coef >= 0, cp.sum(m.coef, axis=0) == 1]

    def limits(self, m: Symbols) -> list[Limit]:
        total = m.rows_of(np.ones((1, m.p)))
        return [Limit("coef >= 0", -m.coef_rows, 0.0), Limit("sum(coef) == 1", total, 1.0, equal=True, is_scalar=True)]


@dataclass(frozen=True)
class Monotone(Constraint):
    """The coefficients never fall (or never rise) from one column to the next."""

    increasing: bool = True

    def __post_init__(self) -> None:
        require_flag(self.increasing, "Monotone's increasing")

    def __call__(self, m: Symbols) -> list[cp.Constraint]:
        if m.p <= 1:
            return []
        return [cp.diff(m.coef) >= 0 if self.increasing else cp.diff(m.coef) <= 0]

    def limits(self, m: Symbols) -> list[Limit]:
        D = m.coef_rows[1:] - m.coef_rows[:-1]
        limit = Limit("diff(coef) >= 0", -D, 0.0) if self.increasing else Limit("diff(coef) <= 0", D, 0.0)
        return [limit] if m.p > 1 else []


@dataclass(frozen=True)
class Linear(Constraint):
    """lower ≤ A·coef ≤ upper. Each end is None, a number, or one for each row of A."""

    A: Any
    lower: Any = None
    upper: Any = None

    def __post_init__(self) -> None:
        keep_own_numbers(self)
        _check_ends("Linear", self.lower, self.upper)
        if isinstance(self.lower, Mapping) or isinstance(self.upper, Mapping):
            raise InputError("An end of Linear is a dict. Give a number, or one for each row of A.")
        if np.ndim(self.A) == 2:
            require_same_index({"A": self.A, "lower": self.lower, "upper": self.upper})

    def _read(self, m: Symbols) -> tuple[Matrix, Array | None, Array | None]:
        A = read_new(self.A, m.p, m.names and tuple(m.names), "Linear's A")

        def end(value: Any, default: float) -> Array | None:
            values = as_numbers(value, "An end of Linear", default).reshape(-1)
            if len(values) not in (1, A.shape[0]):
                raise InputError(f"Linear's A has {A.shape[0]} rows but an end has {len(values)}. Give one per row.")
            return None if value is None else np.full(A.shape[0], values)

        return A, end(self.lower, -np.inf), end(self.upper, np.inf)

    def __call__(self, m: Symbols) -> list[cp.Constraint]:
        A, lower, upper = self._read(m)
        return _between(A @ m.coef, lower, upper)

    def limits(self, m: Symbols) -> list[Limit]:
        A, lower, upper = self._read(m)
        return _limits_between("A @ coef", m.rows_of(A), lower, upper)
