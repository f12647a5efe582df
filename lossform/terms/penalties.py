"""Penalties on the coefficients. Each one's CVXPY expression is its definition."""

from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.data.inputs import as_numbers, column_number, per_coefficient, require_number
from lossform.errors import InputError
from lossform.terms.program import Cones, Program
from lossform.terms.symbols import Symbols
from lossform.terms.term import Own, Sum, Term, require_function


class Penalty(Term):
    """The base of all penalties. A subclass defines `__call__`; the other methods make it faster."""

    sparse = False  # whether it can hold a coefficient at 0
    by_groups = False  # whether `unresisted` couples columns

    def program(self, m: Symbols) -> Program | None:
        """The penalty in standard form, over (intercept, coef). None leaves that to CVXPY."""
        return None

    def on_columns(self, m: Symbols, columns: Array) -> "Penalty | None":
        """The penalty of these coefficients when the others are 0; None if it couples them."""
        return None

    def unresisted(self, m: Symbols, force: Array) -> Array:
        """What is left of a force on coefficients at 0, after the penalty has resisted all it can."""
        return force

    def stiffness(self, m: Symbols) -> Array | None:
        """α, if the penalty is ½Σαⱼ·coefⱼ²."""
        return None

    @classmethod
    def of(cls, value: Any) -> "Penalty":
        if isinstance(value, Penalty):
            return value
        if isinstance(value, list | tuple) and value:
            return sum(map(cls.of, value[1:]), cls.of(value[0]))
        require_function(value, "penalty", "one such as lf.Lasso(1), or a function such as lambda m: cp.tv(m.coef)")
        return OwnPenalty(value)

    @classmethod
    def summing(cls, parts: tuple[tuple[float, Any], ...]) -> "Penalty":
        return PenaltySum(parts)


class OwnPenalty(Own, Penalty):
    pass


class PenaltySum(Sum, Penalty):
    def __call__(self, m: Symbols) -> Any:
        return sum(k * cp.sum(term(m)) for k, term in self.terms)


@dataclass(frozen=True)
class _Separable(Penalty):
    alpha: Any

    def __post_init__(self) -> None:
        values = as_numbers(self.alpha, self._what)
        if not ((values >= 0) & (values < np.inf)).all():
            raise InputError(f"{self._what} is {self.alpha!r}. Give finite numbers that are not negative.")

    @property
    def _what(self) -> str:
        return f"{type(self).__name__}'s alpha"

    def _alphas(self, m: Symbols) -> Array:
        return per_coefficient(self.alpha, self._what, m.p, m.names)

    def on_columns(self, m: Symbols, columns: Array) -> Penalty:
        return type(self)(self._alphas(m)[columns])


class Ridge(_Separable):
    """½α‖coef‖². `alpha` is a number, one a coefficient, or a dict by column."""

    def __call__(self, m: Symbols) -> Any:
        return self._alphas(m) @ cp.square(m.coef) / 2

    def program(self, m: Symbols) -> Program:
        return Program.empty(m.p + 1)._replace(P=np.diag(np.append(0.0, self._alphas(m))))

    def stiffness(self, m: Symbols) -> Array:
        return self._alphas(m)


class Lasso(_Separable):
    """α‖coef‖₁. `alpha` is a number, one a coefficient, or a dict by column."""

    sparse = True

    def __call__(self, m: Symbols) -> Any:
        return self._alphas(m) @ cp.abs(m.coef)

    def program(self, m: Symbols) -> Program:
        alphas = self._alphas(m)
        used = alphas > 0
        return Program.of_rows(np.eye(m.p, m.p + 1, 1)[used], 0.0, -alphas[used], alphas[used])

    def unresisted(self, m: Symbols, force: Array) -> Array:
        alphas = self._alphas(m)
        return force - force.clip(-alphas, alphas)


@dataclass(frozen=True)
class TotalVariation(Penalty):
    """α‖diff(coef)‖₁."""

    alpha: float

    def __post_init__(self) -> None:
        require_number(self.alpha, "TotalVariation's alpha", ends="[)")

    def __call__(self, m: Symbols) -> Any:
        return self.alpha * cp.norm1(cp.diff(m.coef)) if m.p > 1 else cp.Constant(0.0)

    def program(self, m: Symbols) -> Program:
        return Program.of_rows(np.diff(np.eye(m.p, m.p + 1, 1), axis=0), 0.0, -self.alpha, self.alpha)


@dataclass(frozen=True)
class GroupLasso(Penalty):
    """α·Σ‖coef_g‖₂. `groups` lists each group's columns, or gives each column's group label."""

    alpha: float
    groups: Any

    sparse = by_groups = True

    def __post_init__(self) -> None:
        require_number(self.alpha, "GroupLasso's alpha", ends="[)")
        if not hasattr(self.groups, "__len__") or isinstance(self.groups, str | dict):
            raise InputError(f"groups is {self.groups!r}. Give lists of columns, such as [[0, 1], [2]].")

    def _members(self, m: Symbols) -> list[Array]:
        groups = list(self.groups)
        if all(np.isscalar(group) for group in groups) and groups:
            if len(groups) != m.p:
                raise InputError(f"groups has {len(groups)} labels for {m.p} columns. Give one a column.")
            _, labels, sizes = np.unique(groups, return_inverse=True, return_counts=True)
            return np.split(labels.argsort(kind="stable"), sizes.cumsum()[:-1])
        members = [[column_number(name, m.p, m.names) for name in np.array(group, object, ndmin=1)] for group in groups]
        return [np.array(group) for group in members if group]

    def __call__(self, m: Symbols) -> Any:
        return self.alpha * sum((cp.norm2(m.coef[group]) for group in self._members(m)), cp.Constant(0.0))

    def program(self, m: Symbols) -> Program:
        """α·Σ t_g with ‖coef_g‖ ≤ t_g."""
        members = self._members(m) if self.alpha else []
        if not members:
            return Program.empty(m.p + 1)
        columns = np.concatenate([np.append(m.p + g, group) for g, group in enumerate(members)]) + 1
        program = Program.of_rows(-np.eye(m.p + 1 + len(members))[columns], 0.0, -np.inf, np.inf)
        program.c[m.p + 1 :] = self.alpha
        sizes = np.array([len(group) + 1 for group in members])
        first = sizes.cumsum() - sizes
        cones = (Cones("soc", first[sizes == size, None] + np.arange(size)) for size in np.unique(sizes))
        return program._replace(cones=tuple(cones))

    def on_columns(self, m: Symbols, columns: Array) -> Penalty | None:
        members = self._members(m)
        if members and np.bincount(np.concatenate(members)).max() > 1:
            return None
        place = np.full(m.p, -1)
        place[columns] = np.arange(len(columns))
        groups = (place[group] for group in members)
        return GroupLasso(self.alpha, [group[group >= 0] for group in groups if group.max() >= 0])

    def unresisted(self, m: Symbols, force: Array) -> Array:
        left = force.copy()
        for group in self._members(m):
            norm = np.sqrt(force[group] @ force[group])
            left[group] *= 1 - self.alpha / norm if norm > self.alpha else 0.0
        return left
