"""A model on one data set. What several fits can share is worked out once."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from lossform.compiler.recognition import as_built_in
from lossform.data.arrays import Array
from lossform.data.rows import Rows
from lossform.data.survey import PILOT_ROWS, Centred, Survey, centre, survey
from lossform.errors import InputError
from lossform.reductions.dense import require_columns
from lossform.result import Source
from lossform.terms.declaration import Declaration, Terms
from lossform.terms.losses import Loss, ResponseLoss
from lossform.terms.responses import GivenResponses, for_partitions, present_responses, working_responses
from lossform.terms.symbols import Symbols


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows, and what is learnt of them for models with or without an intercept."""

    rows: Rows
    has_intercept: bool

    @cached_property
    def stored_weights(self) -> Array | None:
        """A copy for the fits to keep, since the user may change the original."""
        return None if self.rows.w is None else np.array(self.rows.w)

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
    given: Rows | None = None  # the user's rows, if the data has working responses in place of their y

    @classmethod
    def of(cls, terms: Terms, rows: Rows | Dataset) -> "Problem":
        data = rows if isinstance(rows, Dataset) else Dataset(rows, terms.intercept)
        if not (data.rows.p or terms.intercept):
            raise InputError("X is empty and the model has no intercept, so nothing can be fitted. Give a column.")
        m = Symbols(data.rows.n, data.rows.p, data.rows.names, terms.intercept, spreads=data.rows.spreads)
        declared = Declaration.of(terms, m)
        if isinstance(terms.loss, ResponseLoss):
            return cls._with_working_responses(terms, data.rows, declared)
        if not m.is_dense and (built_in := as_built_in(terms, declared)) is not terms:
            terms, declared = built_in, Declaration.of(built_in, m)
        if data.rows.w is not None:
            declared.require_weighable()
        return cls(terms, data, declared)

    @classmethod
    def of_intercept_alone(cls, loss: Loss, rows: Rows) -> "Problem":
        return cls.of(Terms(loss, None, (), True), replace(rows, X=np.empty((rows.n, 0)), names=None))

    @classmethod
    def _with_working_responses(cls, terms: Terms, given: Rows, declared: Declaration) -> "Problem":
        loss: Loss
        if given.lazy:
            if declared.bounds:
                raise InputError("On Dask data, a loss of (y, f) takes no limit on m.residuals. Call compute() first.")
            loss = for_partitions(terms.loss, given.draw(PILOT_ROWS).whole.y)
            rows = given.with_responses(partial(working_responses, terms.loss))
        else:
            y = given.y.astype(float, copy=False)
            loss = GivenResponses.at(terms.loss, present_responses(given))
            rows = replace(given, y=loss.z)
            if (declared.trees or declared.bounds) and (y != loss.z).any():
                declared = declared.without_bounds(given.w).with_residuals_moved(y - loss.z)
        return cls(terms, Dataset(rows, terms.intercept), replace(declared, loss=loss), False, given)

    def in_users_terms(self, residuals: Any) -> Any:
        """y − prediction, from the engine's residuals."""
        if self.given is None:
            return residuals
        if self.given.lazy:
            return residuals + self.rows.rowwise(lambda block: block.tags - block.y)
        return residuals + (self.given.y - self.rows.y)

    @property
    def rows(self) -> Rows:
        return self.data.rows

    @property
    def survey(self) -> Survey:
        return self.data.survey

    @property
    def m(self) -> Symbols:
        return self.declared.m

    @cached_property
    def source(self) -> Source | None:
        return None if self.rows.lazy else Source(self.terms, self.data.stored_weights)

    def with_terms(self, terms: Terms) -> "Problem":
        """Another model on the same data."""
        if self.given is not None:
            return Problem.of(terms, self.given)
        return Problem.of(terms, self.data if terms.intercept == self.terms.intercept else self.rows)

    def with_rows(self, rows: Rows) -> "Problem":
        """The same model on other rows: a subset, or other weights."""
        return replace(self, data=Dataset(rows, self.terms.intercept))

    def tagged(self) -> "Problem | None":
        """With a fast form for a loss whose constants differ from row to row, if there is one."""
        if (loss := self.declared.loss.varying(self.m.n)) is None:
            return None
        return self.numbered.with_declaration(replace(self.declared, loss=loss))

    @cached_property
    def numbered(self) -> "Problem":
        """With each row tagged with its number."""
        return self.with_rows(replace(self.rows, tags=np.arange(self.rows.n)))

    def with_declaration(self, declared: Declaration) -> "Problem":
        """A variant of the model that only its declaration describes."""
        return replace(self, declared=declared, has_terms=False)
