"""How uncertain θ is, and the intervals and p-values that follow."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from lossform.data.arrays import Array

P_GRID = 2 * ndtr(-np.arange(0.01, 8.3, 0.01))  # the p-values that a bootstrap can give
ROUNDED_ZERO = 1e-9  # an end this near 0, in standard errors, is 0: tied data puts ends exactly there


class Spread(NamedTuple):
    """The covariance of θ is LᵀL; or, with `draws`, the lines of L are bootstrap draws about θ."""

    theta: Array
    L: Array
    freedom: Array  # the degrees of freedom of each entry of θ
    draws: bool = False

    def of(self, Z: Array, level: float) -> tuple[Array, Array]:
        """The standard error and the interval of each entry of Z·θ."""
        freedom = np.where(Z != 0, self.freedom, np.inf).min(axis=1)
        centre, moves = Z @ self.theta, self.L @ Z.T
        if not self.draws:
            se = np.linalg.norm(moves, axis=0)
            return se, centre[:, None] + np.outer(se * stdtrit(freedom, (1 + level) / 2), [-1, 1])
        lower, upper = _percentiles(moves, freedom, np.array([1 - level]))
        return moves.std(axis=0, ddof=1) * _inflation(freedom), np.column_stack([centre + lower[0], centre + upper[0]])

    def p_values(self, se: Array, level: float) -> Array:
        """For each entry of θ, the least 1 − level at which its interval leaves out 0."""
        if not self.draws:
            return 2 * stdtr(self.freedom, -np.abs(self.theta / se))
        grid = np.append(P_GRID, 1 - level)
        lower, upper = (self.theta + end for end in _percentiles(self.L, self.freedom, grid))
        leaves_out = (lower > ROUNDED_ZERO * se) | (upper < -ROUNDED_ZERO * se)
        return np.where(np.isnan(se), np.nan, np.where(leaves_out, grid[:, None], 1.0).min(axis=0))


def _percentiles(moves: Array, freedom: Array, alphas: Array) -> tuple[Array, Array]:
    """The ends for each α and each column, stretched from the normal's width to Student's.

    Beyond the most extreme draw, that stretch alone takes them further.
    """
    tail = np.maximum(alphas / 2, 1 / (len(moves) + 1))
    stretch = _inflation(freedom) * stdtrit(freedom, alphas[:, None] / 2) / ndtri(tail[:, None])
    lower, upper = (np.quantile(moves, share, axis=0, method="weibull") for share in (tail, 1 - tail))
    return stretch * lower, stretch * upper


def _inflation(freedom: Array) -> Array:
    """A bootstrap of n units understates the variance by (n − 1)/n."""
    return np.sqrt(1 + 1 / freedom)
