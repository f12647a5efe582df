"""Terms for several outputs: `m` with matrices in it, and what a loss of an n × q matrix of residuals does."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, dense
from lossform.data.inputs import read_new
from lossform.errors import InputError
from lossform.terms.internals import kind_of
from lossform.terms.jets import Unreadable, formula
from lossform.terms.losses import Loss, OfResponses, OwnLoss, added
from lossform.terms.nonconvex import Nonconvex
from lossform.terms.responses import of_predictions
from lossform.terms.symbols import Symbols
from lossform.terms.trees import expression_of, reapplied, rewrite, substitute, summands, uses


@dataclass(frozen=True, eq=False)
class OutputSymbols(Symbols):
    """`coef` is p × q, `intercept` has q entries, and `residuals` is n × q. They are views of the symbols of the
    stacked problem, whose coefficients are θ by rows for data less `origin` and `middle`."""

    flat: Symbols
    origin: Array
    middle: Array

    @cached_property
    def _theta(self) -> Any:
        return cp.reshape(self.flat.coef, (-1, len(self.middle)), order="C")

    @cached_property
    def coef(self) -> Any:
        return self._theta[1:] if self.has_intercept else self._theta

    @cached_property
    def intercept(self) -> Any:
        if not self.has_intercept:
            return cp.Constant(np.zeros(len(self.middle)))
        return self._theta[0] + self.middle - self.origin @ self.coef

    @cached_property
    def residuals(self) -> Any:
        return cp.reshape(self.flat.residuals, (self.n, -1), order="C")

    def predict(self, X: Any) -> cp.Expression:
        X = sparse.csr_array(read_new(X, self.p, self.names))
        return X @ self.coef + np.ones((X.shape[0], 1)) @ cp.reshape(self.intercept, (1, -1), order="C")


@dataclass(frozen=True, eq=False, repr=False)
class OfMatrix(Loss):
    """A loss of the matrix R, as its parts: each has one value per entry, one per row, or is a scalar."""

    source: Loss
    R: cp.Variable
    sums: tuple[Any, ...]
    others: tuple[Any, ...]
    wraps_own = True

    @classmethod
    def read(cls, loss: Loss, Y: Array) -> "OfMatrix":
        R, sums, others = cp.Variable(Y.shape, name="r"), [], []
        for k, term in loss.parts:
            if isinstance(term, OfResponses):
                expression = of_predictions(term, Y, Y - R)
            else:
                expression = term.declared(R) if term.is_convex else expression_of(term, R, f"The loss {term!r}")
            for factor, node in [(1.0, expression)] if expression.shape else summands(expression):
                part = _summed(node) if not node.shape else node
                if part.shape in (R.shape, R.shape[:1], (len(Y), 1)):
                    is_sum_of_entries = kind_of(part) == "Sum" and part.args[0].shape == R.shape
                    sums.append(_times(k * factor, part.args[0] if is_sum_of_entries else part))
                else:
                    others.append(k * factor * cp.sum(node))
        return cls(loss, R, tuple(sums), tuple(others))

    def __repr__(self) -> str:
        return repr(self.source)

    def __call__(self, r: Any) -> Any:
        return self.total(r, None)

    def structure(self, n: int) -> None:
        return None

    def varying(self, n: int) -> None:
        return None

    def total(self, r: cp.Variable, weights: Array | None) -> cp.Expression:
        """r and the weights have one entry for each of R's, by rows."""
        if weights is None:
            parts = [cp.sum(part) for part in self.sums]
        elif self.others:
            raise InputError(
                f"The loss {self!r} is not a sum over rows, so weights have no meaning for it. "
                "Return one value for each row, or drop the weights and put them in the function."
            )
        else:
            parts = [cp.sum(weights[:: self.R.shape[1]] @ part) for part in self.sums]
        return substitute(added([*parts, *self.others]), {self.R.id: cp.reshape(r, self.R.shape, order="C")})

    def of_entries(self) -> Loss | None:
        """The loss of a vector, if this is one function of each entry."""
        if self.others or any(part.shape != self.R.shape for part in self.sums):
            return None
        return self._of_vector(added(list(self.sums)), self.R)

    def of_lengths(self) -> Loss | None:
        """The loss of each row's length, if it depends on nothing else."""
        t = cp.Variable(self.R.shape[0], name="length")

        def is_length(node: Any) -> bool:
            return kind_of(node) == "Pnorm" and node.p == 2 and node.args[0] is self.R and node.shape == t.shape

        if self.others or any(part.shape != t.shape for part in self.sums):
            return None
        expression = rewrite(added(list(self.sums)), lambda node: cp.abs(t) if is_length(node) else node)
        return None if uses(expression, self.R) else self._of_vector(expression, t)

    def _of_vector(self, expression: Any, argument: cp.Variable) -> Loss | None:
        constants = (dense(leaf.value) for leaf in expression.constants() + expression.parameters())
        if any(np.min(values) < np.max(values) for values in constants):
            return None
        try:
            formula(expression, argument, edge=lambda inner: 0.0)
        except Unreadable:
            return None

        def function(r: Any) -> Any:
            return reapplied(expression, argument, r)

        function.__name__ = repr(self)
        return OwnLoss(function) if self.source.is_convex else Nonconvex(function)


def _summed(node: Any) -> Any:
    """What a scalar adds up, if it is a sum."""
    kind = kind_of(node)
    if kind == "quad_over_lin" and node.args[1].is_constant():
        return cp.square(node.args[0]) / node.args[1]
    return node.args[0] if kind == "Sum" else cp.abs(node.args[0]) if kind == "norm1" else node


def _times(k: float, node: Any) -> Any:
    return node if k == 1 else k * node
