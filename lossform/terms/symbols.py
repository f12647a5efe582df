"""`m`, the symbolic fit that penalties and constraints are written on."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.data.arrays import Matrix, dense, identity
from lossform.data.inputs import read_new
from lossform.data.labels import column_numbers
from lossform.data.rows import Names

DENSE_COLUMNS = 150  # below this, a sparse matrix costs more to make than it saves


@dataclass(frozen=True, eq=False)
class Symbols:
    """The symbolic twin of `Fit`, in the user's units. Its CVXPY variables are made on first use."""

    n: int
    p: int
    names: Names
    has_intercept: bool
    spreads: Any = field(default=None, kw_only=True)  # a function that gives the standard deviation of each column

    @property
    def is_dense(self) -> bool:
        """Whether terms state their programs in dense matrices."""
        return self.p <= DENSE_COLUMNS

    @cached_property
    def coef_rows(self) -> Matrix:
        """The matrix that picks coef from θ."""
        return identity(self.p + 1, self.is_dense)[1:]

    @cached_property
    def coef(self) -> cp.Variable:
        return cp.Variable(self.p, name="coef")

    @cached_property
    def intercept(self) -> cp.Expression:
        return cp.Variable(name="intercept") if self.has_intercept else cp.Constant(0.0)

    @cached_property
    def residuals(self) -> cp.Variable:
        """y − prediction, for all rows in the user's order."""
        return cp.Variable(self.n, name="residuals")

    def rows_of(self, A: Matrix, intercept: float = 0.0) -> Matrix:
        """The map θ ↦ A·coef + intercept·θ₀."""
        first = np.full((A.shape[0], 1), intercept)
        if self.is_dense:
            return np.hstack([first, dense(A)])
        return sparse.hstack([sparse.csr_array(first), sparse.csr_array(A)], format="csr")

    def labels(self, columns: Any) -> tuple[Any, ...]:
        """These columns by name, or by position if they have no names."""
        return tuple(self.names[j] if self.names else int(j) for j in columns)

    def predict(self, X: Any) -> cp.Expression:
        return sparse.csr_array(read_new(X, self.p, self.names)) @ self.coef + self.intercept

    def __getitem__(self, column: Any) -> cp.Expression:
        return self.coef[column_numbers(column, self.p, self.names)]
