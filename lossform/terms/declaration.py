"""A model's terms, called once on the symbols of one data set and sorted by how they can be solved."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.errors import InputError
from lossform.terms.constraints import Constraint, Limit
from lossform.terms.internals import kind_of
from lossform.terms.losses import L2, Loss
from lossform.terms.penalties import Penalty
from lossform.terms.program import Program
from lossform.terms.reading import read_bounds
from lossform.terms.row_loss import ResidualBound, RowLoss
from lossform.terms.rowwise import Rowwise
from lossform.terms.symbols import Symbols
from lossform.terms.term import describe
from lossform.terms.trees import calling, declare, nodes, substitute, text, uses, vetted


class Terms(NamedTuple):
    """What a model consists of."""

    loss: Loss
    penalty: Penalty | None
    constraints: tuple[tuple[Any, Any], ...]  # (name or None, function of m)
    intercept: bool

    @property
    def penalties(self) -> tuple[tuple[float, Any], ...]:
        return self.penalty.parts if self.penalty else ()

    @property
    def is_built_in(self) -> bool:
        terms = (self.loss, *(term for _, term in self.penalties), *(function for _, function in self.constraints))
        return all(getattr(term, "is_built_in", False) for term in terms)


class Cost(NamedTuple):
    """One penalty: in standard form if it gives one, else as a CVXPY expression."""

    what: str
    form: Program | cp.Expression


class Rule(NamedTuple):
    """One CVXPY constraint: as linear limits, as bounds on each residual (with |g′| there), or as it is."""

    name: Any
    source: Any  # the function that gave it
    form: Any
    bounds: list[tuple[ResidualBound, float]] | None = None

    @property
    def what(self) -> str:
        shown = f"{self.form.text} of {type(self.source).__name__}" if isinstance(self.form, Limit) else text(self.form)
        return shown if self.name is None else f"{self.name!r} ({shown})"


@dataclass(frozen=True, eq=False)
class Declaration:
    m: Symbols
    loss: Loss
    costs: tuple[Cost, ...]
    rules: tuple[Rule, ...]

    @classmethod
    def of(cls, terms: Terms, m: Symbols) -> "Declaration":
        costs = []
        for k, penalty in terms.penalties:
            what, program = f"the penalty {penalty!r}", penalty.program(m)
            if program is None:
                costs.append(Cost(what, k * cp.sum(declare(penalty, m, f"The penalty {penalty!r}"))))
            else:
                costs.append(Cost(what, program if k == 1 else program.in_units(1.0, 1 / k)))
        rules = []
        for name, function in terms.constraints:
            for key, form in constraints_of(name, function, m, fast=True):
                on_rows = not isinstance(form, Limit) and uses(form, m.residuals)
                rules.append(Rule(key, function, form, read_bounds(form, m.residuals) if on_rows else None))
        names = [rule.name for rule in rules if rule.name is not None]
        if len(set(names)) < len(names):
            raise InputError(f"Two constraints share a name, among {names}. Give each its own.")
        return cls(m, terms.loss, tuple(costs), tuple(rules))

    @cached_property
    def row_loss(self) -> RowLoss | None:
        """None if the loss must go to CVXPY whole. A loss with an open scale starts as least squares."""
        return self.loss.at_scale(float("inf")).structure(self.m.n) if self.loss.is_convex else None

    @cached_property
    def bounds(self) -> tuple[ResidualBound, ...]:
        return tuple(bound for rule in self.rules for bound, _ in rule.bounds or ())

    def within_bounds(self, loss: RowLoss | None) -> RowLoss:
        """A loss's fast form, if any, with the bounds on the residuals."""
        return replace(loss or RowLoss(), bounds=self.bounds) if self.bounds or not loss else loss

    @cached_property
    def trees(self) -> list[tuple[str, Any]]:
        """The penalties and constraints that CVXPY must compile, each with its description."""
        costs = [(cost.what, cost.form) for cost in self.costs if not isinstance(cost.form, Program)]
        rules = [rule for rule in self.rules if not isinstance(rule.form, Limit) and not rule.bounds]
        return costs + [(f"the constraint {rule.what}", rule.form) for rule in rules]

    def with_residuals_moved(self, shift: Array) -> "Declaration":
        """With m.residuals + shift wherever a penalty or a constraint has m.residuals."""
        r = self.m.residuals

        def moved(term: Any) -> Any:
            return term._replace(form=substitute(term.form, {r.id: r + shift}))

        costs = (cost if isinstance(cost.form, Program) else moved(cost) for cost in self.costs)
        rules = (rule if isinstance(rule.form, Limit) else moved(rule)._replace(bounds=None) for rule in self.rules)
        return replace(self, costs=tuple(costs), rules=tuple(rules))

    def without_bounds(self, weights: Array | None) -> "Declaration":
        """With the bounds on the residuals as constraints like any other."""
        rules = (
            rule._replace(form=on_present_rows(rule.form, self.m, weights), bounds=None) if rule.bounds else rule
            for rule in self.rules
        )
        return replace(self, rules=tuple(rules))

    def constraints_alone(self) -> "Declaration":
        """Least squares under this model's constraints and the domains of its terms, such as those of logs."""
        costs = [(cost.what, cost.form) for cost in self.costs if not isinstance(cost.form, Program)]
        if self.row_loss is None:
            costs.append((f"the loss {self.loss!r}", self.loss.total(self.m.residuals, None)))
        domains = [
            Rule(f"the domain of {what}", None, form, read_bounds(form, self.m.residuals))
            for what, tree in costs
            for form in _domain(tree)
            if form.variables() and form.is_dcp()
        ]
        return replace(self, loss=L2(), costs=(), rules=(*self.rules, *domains))

    @cached_property
    def rowwise(self) -> Rowwise | None:
        """The loss, if it lacks a fast form only because of its rows' own constants or its domain."""
        return self.loss.rowwise(self.m.n) if self.row_loss is None and self.loss.is_convex else None

    @property
    def loss_of_all_rows(self) -> RowLoss | None:
        """For its values and slopes at the residuals of all rows, even if it differs from row to row."""
        return self.rowwise.as_curve() if self.rowwise else self.row_loss

    @property
    def has_exponential_loss(self) -> bool:
        """Such a loss may fall for ever towards a limit, as the logistic loss does on separable data."""
        if self.loss.is_built_in:
            return False
        return any(kind_of(node) in ("exp", "logistic") for node in nodes(self.loss.total(self.m.residuals, None)))

    def coupling_term(self, allow_constants: bool = False) -> str | None:
        """The first term that tells rows apart, if any."""
        if self.loss.is_convex and self.row_loss is None and not (allow_constants and self.rowwise):
            return f"the loss {self.loss!r}"
        return next((what for what, tree in self.trees if uses(tree, self.m.residuals)), None)

    def require_alike(self, purpose: str, allow_constants: bool = True) -> None:
        if culprit := self.coupling_term(allow_constants):
            raise InputError(
                f"{purpose}, but {culprit} needs all the rows at once. Write it as one function applied "
                f"to each residual, or use lf.fit{'' if allow_constants else ' on data in memory'}."
            )

    def require_weighable(self) -> None:
        """A smooth maximum of the user's own is read, but nothing says what weights mean in it."""
        if not self.loss.is_built_in and self.row_loss and self.row_loss.smooth_maxima:
            self.loss.total(self.m.residuals, np.ones(self.m.n))


def constraints_of(name: Any, function: Any, m: Symbols, fast: bool = False) -> list[tuple[Any, Any]]:
    """The constraints that one function gives, each with its name or None."""
    what = f"The constraint {describe(function)}"
    if fast and isinstance(function, Constraint) and (limits := function.limits(m)) is not None:
        return list(_flatten(name, limits, what))
    with calling(what):
        given = function(m)
    return [(key, vetted(form, what)) for key, form in _flatten(name, given, what)]


def on_present_rows(constraint: cp.Constraint, m: Symbols, weights: Array | None) -> cp.Constraint:
    """A constraint that treats every row alike does not hold for rows of weight 0."""
    if weights is None or weights.all() or not read_bounds(constraint, m.residuals):
        return constraint
    index = np.where(weights > 0, np.arange(m.n), weights.argmax())
    return substitute(constraint, {m.residuals.id: m.residuals[index]})


def _domain(tree: Any) -> list[Any]:
    """CVXPY's `indicator` has a method where every other atom has a property, which breaks `tree.domain`."""
    if isinstance(tree, cp.transforms.indicator):
        return list(tree.args)
    if not any(isinstance(node, cp.transforms.indicator) for node in nodes(tree)):
        return tree.domain
    return [form for arg in tree.args for form in _domain(arg)]


def _names_of_parts(name: Any, count: int) -> list[Any]:
    return [name] * count if name is None or count == 1 else [f"{name}[{i}]" for i in range(count)]


def _flatten(name: Any, given: Any, what: str) -> Iterator[tuple[Any, Any]]:
    if isinstance(given, cp.Constraint | Limit):
        yield name, given
    elif isinstance(given, Mapping):
        for key, entry in given.items():
            yield from _flatten(key, entry, what)
    elif isinstance(given, list | tuple | Iterator):
        entries = list(given)
        for key, entry in zip(_names_of_parts(name, len(entries)), entries, strict=True):
            yield from _flatten(key, entry, what)
    else:
        raise InputError(
            f"{what} returned {given!r}. Return CVXPY constraints on m, such as [m.coef >= 0]. "
            "Put ready-made constraints beside the function: constraints=[lf.Simplex(), lambda m: ...]."
        )
