"""A model on one data set. What several fits can share is worked out once."""

from dataclasses import dataclass, replace
from functools import cached_property

from lossform.compiler.recognition import as_built_in
from lossform.data.rows import Rows
from lossform.data.survey import Centred, Survey, centre, survey
from lossform.errors import InputError
from lossform.reductions.dense import require_columns
from lossform.terms.declaration import Declaration, Terms
from lossform.terms.symbols import Symbols


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows, and what is learnt of them for models with or without an intercept."""

    rows: Rows
    has_intercept: bool

    @cached_property
    def centred(self) -> Centred:
        return centre(self.rows, self.has_intercept)

    @cached_property
    def survey(self) -> Survey:
        remedy = "Use fewer columns, or a Lasso or GroupLasso penalty, which works on a few columns at a time."
        require_columns(self.rows.p, remedy)
        return survey(self.rows, self.has_intercept)


@dataclass(frozen=True, eq=False)
class Problem:
    terms: Terms
    data: Dataset
    declared: Declaration
    has_terms: bool = True  # False if only the declaration describes the model

    @classmethod
    def of(cls, terms: Terms, rows: Rows | Dataset) -> "Problem":
        data = rows if isinstance(rows, Dataset) else Dataset(rows, terms.intercept)
        if not (data.rows.p or terms.intercept):
            raise InputError("X is empty and the model has no intercept, so nothing can be fitted. Give a column.")
        m = Symbols(data.rows.n, data.rows.p, data.rows.names, terms.intercept)
        declared = Declaration.of(terms, m)
        if not m.is_dense and (built_in := as_built_in(terms, declared)) is not terms:
            terms, declared = built_in, Declaration.of(built_in, m)
        if data.rows.w is not None:
            declared.require_weighable()
        return cls(terms, data, declared)

    @property
    def rows(self) -> Rows:
        return self.data.rows

    @property
    def survey(self) -> Survey:
        return self.data.survey

    @property
    def m(self) -> Symbols:
        return self.declared.m

    def with_terms(self, terms: Terms) -> "Problem":
        """Another model on the same data."""
        return Problem.of(terms, self.data if terms.intercept == self.terms.intercept else self.rows)

    def with_rows(self, rows: Rows) -> "Problem":
        """The same model on other rows: a subset, or other weights."""
        return replace(self, data=Dataset(rows, self.terms.intercept))

    def with_declaration(self, declared: Declaration) -> "Problem":
        """A variant of the model that only its declaration describes."""
        return replace(self, declared=declared, has_terms=False)
