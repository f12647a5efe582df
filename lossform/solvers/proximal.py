"""Accelerated proximal gradient steps (Beck and Teboulle, 2009): a cheap way to a rough sparse fit of a smooth loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lossform.data.arrays import TINY, Array
from lossform.data.rows import Block
from lossform.terms.row_loss import RowLoss
from lossform.terms.symbols import Symbols

MOST_STEPS = 300
POWER_STEPS, POWER_MARGIN = 12, 1.1  # the power method approaches its eigenvalue from below
CANCELLED = 1e-12  # of a column's mean square, below which its variance is only rounding


@dataclass(frozen=True)
class Separable:
    """Penalties and bounds that act on each column, or group of columns, by itself."""

    m: Symbols
    penalties: tuple[tuple[float, Any], ...]
    ends: list[tuple[int, Array]]  # sign·coef ≤ sign·end

    def on_columns(self, columns: Array) -> "Separable":
        m = Symbols(self.m.n, len(columns), None, self.m.has_intercept)
        penalties = tuple((k, term.on_columns(self.m, columns)) for k, term in self.penalties)
        return Separable(m, penalties, [(sign, end[columns]) for sign, end in self.ends])

    @cached_property
    def _shrinkages(self) -> list[tuple[float, Callable[[Array], Array]]]:
        ordered = sorted(self.penalties, key=lambda part: part[1].by_groups)  # their composition is exact in this order
        return [(k, term.shrinkage(self.m)) for k, term in ordered]

    def shrunk(self, values: Array) -> Array:
        """The proximal map of the penalties' norms."""
        for k, shrink in self._shrinkages:
            values = k * shrink(values / k)
        return values


def suits_proximal_gradient(loss: RowLoss) -> bool:
    """Whether its curvature is bounded."""
    return bool(loss.plqs) and loss.is_sum and not (loss.has_kinks or loss.is_curved)


def proximal_gradient(block: Block, loss: RowLoss, separable: Separable, theta: Array, tol: float) -> Array:
    """Step from θ until the gradient that is left is about `tol` of the loss's."""
    X, w, has_intercept = block.X, block.weights, separable.m.has_intercept
    mean = w @ X / w.sum() if has_intercept else np.zeros(X.shape[1])
    squares = np.maximum(w @ (X * X) - w.sum() * mean**2, CANCELLED * w.sum() * mean**2 + TINY)
    if any(term.by_groups for _, term in separable.penalties):  # a group's members need steps of one size
        squares[:] = squares.mean()

    # The loss's Hessian is at most diag(d). The power method finds by how much correlation raises that.
    v = np.random.default_rng(0).standard_normal(len(mean)) / np.sqrt(squares)
    for _ in range(POWER_STEPS):
        v = (w * (X @ v - mean @ v)) @ X / squares
        v /= (stretch := np.sqrt(squares @ v**2) + TINY)
    curvature = sum(1 / plq.smoothing for plq in loss.plqs)
    d = curvature * np.append(w.sum(), POWER_MARGIN * max(stretch, 1.0) * squares)
    ridge = sum(k * alphas for k, term in separable.penalties if (alphas := term.ridge(separable.m)) is not None)

    x = np.append(theta[0] + mean @ theta[1:], theta[1:])  # with the intercept of the centred columns
    ahead, run = x, 0
    for _ in range(MOST_STEPS):
        slopes = loss.slopes(block.y - X @ ahead[1:] - (ahead[0] - mean @ ahead[1:]))
        total = w @ slopes if has_intercept else 0.0
        coef = separable.shrunk((w * slopes) @ X - total * mean + d[1:] * ahead[1:]) / (d[1:] + ridge)
        for sign, end in separable.ends:
            coef = sign * np.minimum(sign * coef, sign * end)
        new = np.append(ahead[0] + total / d[0], coef)
        step = new - ahead
        run = run + 1 if (d * step) @ (new - x) > 0 else 0  # momentum that points uphill is dropped
        x, ahead = new, new + run / (run + 3) * (new - x)
        if not stretch * curvature * (d @ step**2) > tol**2 * (w @ slopes**2):
            break
    return np.append(x[0] - mean @ x[1:], x[1:])
