"""The one rounding model: a sum of k products is known to k·ε times the sum of their sizes.

The manual's page on the certificate derives what follows from it.
"""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import EPS, Array, Matrix, median_of, row_max
from lossform.data.rows import Block
from lossform.data.survey import Centred


def rounding(terms: float) -> float:
    """γ, the relative error of a sum of this many products. ε is two roundings: one for us, and one for the solver."""
    return terms * EPS


def row_rounding(A: Matrix) -> float:
    """γ for b − A·x."""
    return rounding(2 + (A.shape[1] if isinstance(A, np.ndarray) else np.diff(A.indptr).max(initial=0)))


class ResidualErrors(NamedTuple):
    """How well the residuals at θ are known, and what a change in one is measured against."""

    theta: Array
    gamma: float
    resolution: float  # a response of 0 is known as well as the smallest ones beside it
    allowed: float  # the most that the rounding of x·θ counts for
    median: float  # of |r|
    is_exact: bool  # whether that is only rounding
    tol: float
    is_sampled: bool  # whether the sizes of the gradient's terms come from a sample of the rows

    @classmethod
    def of(cls, data: Centred, theta: Array, tol: float, is_sampled: bool) -> "ResidualErrors":
        """Huge coefficients that cancel could excuse anything. So their rounding counts only up to √tol of the
        typical residual or, for an exact fit, up to tol of y's spread or of the row's own y."""
        block, gamma = data.pilot.whole, row_rounding(data.pilot.whole.X)
        median = float(median_of(np.abs(block.residuals(theta))))
        typical = gamma * float(median_of(_fitted_terms(block, theta)))
        allowed = np.sqrt(tol) * median + tol * data.levels.spread + gamma * abs(data.levels.middle)
        is_exact = median <= typical + gamma * data.levels.fine
        return cls(theta, gamma, data.levels.fine, allowed, median, is_exact, tol, is_sampled)

    def at(self, block: Block) -> tuple[Array, Array]:
        """Each residual's rounding error δ, and its scale: the size of its terms, or the median residual if less."""
        fitted = _fitted_terms(block, self.theta)
        given = np.abs(block.y) + self.resolution
        delta = self.gamma * given + np.minimum(self.gamma * fitted, self.allowed + self.tol * given)
        return delta, np.minimum(given + fitted, self.median + delta)


def noticeable_changes(data: Centred, errors: ResidualErrors, otherwise: Array | float) -> Array:
    """The change in each entry of θ that moves a prediction by a typical residual; `otherwise`, if it moves none."""
    typical = data.levels.spread if errors.is_exact else errors.median
    largest = np.append(1.0, row_max(data.pilot.whole.X.T))
    return np.where(largest > 0, typical / largest, otherwise)


def _fitted_terms(block: Block, theta: Array) -> Array:
    """|θ₀| + |x|·|coef|"""
    X, coef = block.X, theta[1:]
    if isinstance(X, np.ndarray) and np.count_nonzero(coef) < len(coef) / 4:  # a sparse fit needs few of the columns
        X, coef = X[:, coef != 0], coef[coef != 0]
    return abs(X) @ np.abs(coef) + abs(theta[0])
