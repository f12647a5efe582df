"""A model on one data set. What several fits can share is worked out once."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lossform.data.arrays import Array, require_memory
from lossform.data.rows import Rows
from lossform.data.survey import Survey, survey
from lossform.data.threads import own_threads
from lossform.errors import InputError
from lossform.result import Fit
from lossform.solve.columns import WorkingSet, suits_working_set
from lossform.solve.driver import evaluate, solve
from lossform.solve.request import Settings
from lossform.solve.rowspace import solve_in_row_space, suits_row_space
from lossform.terms.constraints import Constraint
from lossform.terms.declaration import Declaration, Terms
from lossform.terms.symbols import Symbols
from lossform.terms.term import Own

WIDE = 150  # columns


@dataclass(frozen=True, eq=False)
class Problem:
    terms: Terms
    rows: Rows
    surveys: dict[bool, Survey] = field(default_factory=dict)  # with and without an intercept

    def __post_init__(self) -> None:
        if not (self.rows.p or self.terms.intercept):
            raise InputError("X is empty and the model has no intercept, so nothing can be fitted. Give a column.")

    @cached_property
    def m(self) -> Symbols:
        return Symbols(self.rows.n, self.rows.p, self.rows.names, self.terms.intercept)

    @cached_property
    def declared(self) -> Declaration:
        require_memory(
            12 * self.rows.p**2,
            f"A fit of {self.rows.p:,} columns at once",
            "Use fewer columns, or a Lasso or GroupLasso penalty, which works on a few columns at a time.",
        )
        declared = Declaration.of(self.terms, self.m)
        structure = declared.loss_structure
        if self.rows.w is not None and self.has_own_terms and structure and structure.smooth_peaks:
            declared.loss.total(self.m.residuals, np.ones(self.rows.n))  # refuses a user's own: it is no sum over rows
        return declared

    @property
    def survey(self) -> Survey:
        intercept = self.terms.intercept
        if intercept not in self.surveys:
            self.surveys[intercept] = survey(self.rows, intercept)
        return self.surveys[intercept]

    @property
    def has_own_terms(self) -> bool:
        """Whether any term is the user's own."""
        loss, _, constraints, _ = self.terms
        own = any(isinstance(term, Own) for _, term in (*loss.parts, *self.terms.penalties))
        return own or not all(isinstance(function, Constraint) for _, function in constraints)

    def with_terms(self, terms: Terms) -> "Problem":
        """Another model on the same data."""
        return replace(self, terms=terms)

    def fit(self, settings: Settings, start: Array | None = None) -> Fit:
        if self.rows.lazy and not settings.reduce:
            raise InputError("reduce=False needs all the rows at once. Leave it on, or call compute() on the data.")
        if self.rows.p > WIDE and settings.reduce and not self.rows.lazy:
            if suits_working_set(self.terms, self.m):
                return WorkingSet(self.terms, self.m, self.rows).solve(settings, start)
            if suits_row_space(self.terms, self.m):
                return solve_in_row_space(self.terms, self.m, self.rows, settings)
        with own_threads(self.rows.p):
            return solve(self.declared, self.survey, settings, start)

    def fit_to(
        self, rows: Rows, settings: Settings, start: Array | None = None, declared: Declaration | None = None
    ) -> Fit:
        """The same model, or a variant of its declaration, on other rows: a subset, or other weights."""
        return solve(declared or self.declared, survey(rows, self.terms.intercept), settings, start)

    def evaluate(self, theta: Array) -> Fit:
        return evaluate(self.declared, self.survey, theta)
