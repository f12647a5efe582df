"""Penalties on the coefficients. Each one's CVXPY expression is its definition."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.data.arrays import TINY, Array, identity, scale_rows
from lossform.data.formulas import design_of
from lossform.data.labels import column_numbers, in_column_order, per_coefficient
from lossform.data.numbers import as_numbers, present_value, require_flag, require_number
from lossform.errors import InputError
from lossform.terms.program import Cones, Program
from lossform.terms.symbols import Symbols
from lossform.terms.term import Own, Sum, Term, keep_own_numbers, require_function


class Penalty(Term):
    """The base of all penalties. A subclass defines `__call__`; the other methods make it faster."""

    fast_forms = ("program", "on_columns", "shrinkage", "ridge", "sparse", "by_groups")

    sparse = False  # whether it can hold a coefficient at 0
    by_groups = False  # whether `shrinkage` couples columns

    def program(self, m: Symbols) -> Program | None:
        """The penalty in standard form, over (intercept, coef). None leaves that to CVXPY."""
        return None

    def on_columns(self, m: Symbols, columns: Array) -> "Penalty | None":
        """The penalty of these coefficients when the others are 0; None if it couples them."""
        return None

    def shrinkage(self, m: Symbols) -> Callable[[Array], Array]:
        """The proximal map of the penalty's norms: what they leave of a gradient at coefficients of 0."""
        return lambda values: values

    def ridge(self, m: Symbols) -> Array | None:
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
class Scalable(Penalty):
    """α times a function of the coefficients. Without α, `path` and `tune` choose a grid for it.

    With `standardize`, each coefficient counts times its column's standard deviation.
    """

    alpha: Any = None
    standardize: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        keep_own_numbers(self)
        require_flag(self.standardize, "standardize")

    @property
    def _given_alpha(self) -> Any:
        if self.alpha is None:
            name = type(self).__name__
            raise InputError(f"{name} has no alpha. Give one, or let lf.tune or lf.path choose a grid for it.")
        return self.alpha

    def units(self, m: Symbols) -> Array:
        """By which each coefficient is multiplied."""
        return m.spreads() if self.standardize else np.ones(m.p)

    def _scaled(self, m: Symbols) -> Any:
        return sparse.diags_array(self.units(m)) @ m.coef if self.standardize else m.coef


@dataclass(frozen=True)
class _Separable(Scalable):
    degree: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.alpha is None or isinstance(self.alpha, cp.Expression)):  # a parameter may get its value later
            self._checked(as_numbers(self.alpha, self._what))

    def _checked(self, alphas: Array) -> Array:
        if not ((alphas >= 0) & (alphas < np.inf)).all():
            raise InputError(f"{self._what} is {self.alpha!r}. Give finite numbers that are not negative.")
        return alphas

    @property
    def _what(self) -> str:
        return f"{type(self).__name__}'s alpha"

    def _alphas(self, m: Symbols) -> Array:
        alphas = self._checked(per_coefficient(self._given_alpha, self._what, m.p, m.names))
        return alphas * self.units(m) ** self.degree if self.standardize else alphas


class Ridge(_Separable):
    """½α‖coef‖². `alpha` is a number, one per coefficient, or a dict by column."""

    degree = 2

    def __call__(self, m: Symbols) -> Any:
        return self._alphas(m) @ cp.square(m.coef) / 2

    def program(self, m: Symbols) -> Program:
        return Program.empty(m.p + 1, m.is_dense).with_diagonal(np.append(0.0, self._alphas(m)))

    def on_columns(self, m: Symbols, columns: Array) -> Penalty:
        return Ridge(self._alphas(m)[columns])

    def ridge(self, m: Symbols) -> Array:
        return self._alphas(m)


class Lasso(_Separable):
    """α‖coef‖₁. `alpha` is a number, one per coefficient, or a dict by column."""

    sparse = True

    def __call__(self, m: Symbols) -> Any:
        return self._alphas(m) @ cp.abs(m.coef)

    def program(self, m: Symbols) -> Program:
        alphas = self._alphas(m)
        used = alphas > 0
        return Program.of_rows(m.coef_rows[used], 0.0, -alphas[used], alphas[used])

    def on_columns(self, m: Symbols, columns: Array) -> Penalty:
        return Lasso(self._alphas(m)[columns])

    def shrinkage(self, m: Symbols) -> Callable[[Array], Array]:
        alphas = self._alphas(m)
        return lambda values: values - values.clip(-alphas, alphas)


@dataclass(frozen=True)
class _OneAlpha(Scalable):
    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.alpha is None or isinstance(self.alpha, cp.Expression)):  # a parameter may get its value later
            _ = self._alpha

    @property
    def _alpha(self) -> float:
        what = f"{type(self).__name__}'s alpha"
        return require_number(present_value(self._given_alpha, what), what, ends="[)")


class TotalVariation(_OneAlpha):
    """α‖diff(coef)‖₁."""

    def __call__(self, m: Symbols) -> Any:
        return self._alpha * cp.norm1(cp.diff(self._scaled(m))) if m.p > 1 else cp.Constant(0.0)

    def program(self, m: Symbols) -> Program:
        rows = scale_rows(m.coef_rows, self.units(m))
        return Program.of_rows(rows[1:] - rows[:-1], 0.0, -self._alpha, self._alpha)


@dataclass(frozen=True)
class GroupLasso(_OneAlpha):
    """α·Σ‖coef_g‖₂. `groups` lists each group's columns, or gives each column's group label.

    Under a formula it may list terms; by default, each term is a group.
    """

    groups: Any = None

    sparse = by_groups = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.groups is None or hasattr(self.groups, "__len__")) or isinstance(self.groups, str | dict):
            raise InputError(f"groups is {self.groups!r}. Give lists of columns, such as [[0, 1], [2]].")

    def _members(self, m: Symbols) -> list[Array]:
        design = design_of(m.names)
        if self.groups is None and design is None:
            raise InputError(
                "GroupLasso has no groups. Give lists of columns, such as [[0, 1], [2]], or use a formula."
            )
        groups = list(design.whole_terms if design and self.groups is None else self.groups)
        are_terms = design and all(isinstance(group, str) for group in groups) and len(set(groups)) == len(groups)
        if are_terms or not groups or any(hasattr(group, "__len__") and not isinstance(group, str) for group in groups):
            members = [np.atleast_1d(column_numbers(group, m.p, m.names)) for group in groups]
            return [group for group in members if len(group)]
        labels = in_column_order(self.groups, "groups", m.p, m.names)
        if len(labels) != m.p or any(label is None or label != label for label in labels):
            raise InputError(f"groups has {len(labels)} labels for {m.p} columns. Give one per column, none missing.")
        by_label: dict[Any, list[int]] = {}
        for j, label in enumerate(labels):
            by_label.setdefault(label, []).append(j)
        return [np.array(group) for group in by_label.values()]

    def __call__(self, m: Symbols) -> Any:
        coef = self._scaled(m)
        return self._alpha * sum((cp.pnorm(coef[group], 2) for group in self._members(m)), cp.Constant(0.0))

    def program(self, m: Symbols) -> Program:
        """α·Σ t_g with ‖coef_g‖ ≤ t_g."""
        members = self._members(m) if self._alpha else []
        if not members:
            return Program.empty(m.p + 1, m.is_dense)
        columns = np.concatenate([np.append(m.p + g, group) for g, group in enumerate(members)]) + 1
        units = np.concatenate([[1.0], self.units(m), np.ones(len(members))])
        program = Program.of_rows(-scale_rows(identity(len(units), m.is_dense), units)[columns], 0.0, -np.inf, np.inf)
        program.c[m.p + 1 :] = self._alpha
        sizes = np.array([len(group) + 1 for group in members])
        first = sizes.cumsum() - sizes
        cones = (Cones("soc", first[sizes == size, None] + np.arange(size)) for size in np.unique(sizes))
        return program._replace(cones=tuple(cones))

    def on_columns(self, m: Symbols, columns: Array) -> Penalty | None:
        members = self._members(m)
        if self.standardize or (members and np.bincount(np.concatenate(members)).max() > 1):
            return None
        place = np.full(m.p, -1)
        place[columns] = np.arange(len(columns))
        groups = (place[group] for group in members)
        return GroupLasso(self._alpha, [group[group >= 0] for group in groups if group.max() >= 0])

    def shrinkage(self, m: Symbols) -> Callable[[Array], Array]:
        members, alpha = self._members(m), self._alpha
        group_of = np.full(m.p, len(members))  # the last stands for no group
        for number, group in enumerate(members):
            group_of[group] = number

        def shrunk(values: Array) -> Array:
            norms = np.sqrt(np.bincount(group_of, values**2, len(members) + 1))
            factors = np.maximum(1 - alpha / (norms + TINY), 0.0)
            return values * np.append(factors[:-1], 1.0)[group_of]

        return shrunk
