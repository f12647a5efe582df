"""How uncertain θ is, and the intervals and p-values that follow."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtrc, ndtr, ndtri, stdtr, stdtrit

from lossform.data.arrays import EPS, Array, Matrix, row_max
from lossform.errors import InputError

P_GRID = 2 * ndtr(-np.arange(0.01, 8.4, 0.01))  # the p-values that a bootstrap can give
JUST_BELOW = 1 - 1e-9  # a factor that outweighs the rounding of 1 − level, and moves no interval
LEAST_P = 1e-16  # that is printed
ROUNDED_ZERO = 1e-9  # an end this near 0, in standard errors, is 0: tied data puts ends exactly there


class Spread(NamedTuple):
    """The covariance of θ is LᵀL; or, with `draws`, the lines of L are bootstrap draws about θ."""

    theta: Array
    L: Array
    freedom: Array  # the degrees of freedom of each entry of θ
    draws: bool = False
    bread: Any = None  # of a sandwich: the change in θ for a whitened score

    def of(self, Z: Matrix, level: float) -> tuple[Array, Array]:
        """The standard error and the interval of each entry of Z·θ."""
        return self._of(Z @ self.theta, self.L @ Z.T, self.freedom_of(Z), level)

    def entries(self, level: float) -> tuple[Array, Array]:
        return self._of(self.theta, self.L, self.freedom, level)

    def freedom_of(self, Z: Matrix) -> Array:
        return 1 / row_max((Z != 0) * (1 / self.freedom))

    @property
    def root(self) -> Array:
        """R, with RᵀR for the covariance."""
        return (
            (self.L - self.L.mean(axis=0)) * _inflation(self.freedom) / np.sqrt(len(self.L) - 1)
            if self.draws
            else self.L
        )

    def _of(self, centre: Array, moves: Array, freedom: Array, level: float) -> tuple[Array, Array]:
        if not self.draws:
            se = np.linalg.norm(moves, axis=0)
            return se, centre[:, None] + np.outer(se * stdtrit(freedom, (1 + level) / 2), [-1, 1])
        lower, upper = _percentiles(moves, freedom, np.array([1 - level]))
        return moves.std(axis=0, ddof=1) * _inflation(freedom), np.column_stack([centre + lower[0], centre + upper[0]])

    def p_values(self, se: Array, level: float) -> Array:
        """For each entry of θ, the least 1 − level at which its interval leaves out 0."""
        if not self.draws:
            return 2 * stdtr(self.freedom, -np.abs(self.theta / se))
        grid = np.append(P_GRID, (1 - level) * JUST_BELOW)  # so that p < 1 − level says what the interval does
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


class Wald(NamedTuple):
    """A test that some combinations of the coefficients have given values.

    Attributes:
        statistic: bᵀV⁻¹b, for their distances b from those values.
        f: That over their number, which `p` refers to an F distribution.
        df: Its two degrees of freedom.
        p: The p-value.
        subject: What was tested, in words.
    """

    statistic: float
    f: float
    df: tuple[int, float]
    p: float
    subject: str

    def __repr__(self) -> str:
        p = f"<{LEAST_P:g}" if self.p < LEAST_P else f"{self.p:.2g}"
        return (
            f"Wald test {self.subject}\n"
            f"statistic {self.statistic:.4g}; F {self.f:.4g} on {self.df[0]} and {self.df[1]:.4g} df; p {p}"
        )


def wald(subject: str, distances: Array, root: Array, freedom: float, count: int) -> Wald:
    """Their covariance is rootᵀ·root, and `count` of them are independent."""
    se = np.linalg.norm(root, axis=0)
    _, values, directions = np.linalg.svd(root[:, se > 0] / se[se > 0], full_matrices=False)
    if np.count_nonzero(values > np.sqrt(EPS)) < count:
        raise InputError(f"There are too few clusters or draws to test {count} combinations at once. Test fewer.")
    statistic = float(np.sum((directions[:count] @ (distances[se > 0] / se[se > 0]) / values[:count]) ** 2))
    return Wald(
        statistic, statistic / count, (count, float(freedom)), float(fdtrc(count, freedom, statistic / count)), subject
    )
