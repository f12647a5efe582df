"""Accelerated proximal gradient steps (Beck and Teboulle, 2009): a cheap way to a rough sparse fit of a smooth loss."""

from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.data.rows import Block
from lossform.terms.structure import Structure
from lossform.terms.symbols import Symbols


class Holds(NamedTuple):
    """Penalties and bounds that act on each column, or group of columns, by itself."""

    m: Symbols
    penalties: tuple[tuple[float, Any], ...]
    ends: list[tuple[int, Array]]  # sign·coef ≤ sign·end

    def on_columns(self, columns: Array) -> "Holds":
        m = Symbols(self.m.n, len(columns), None, self.m.has_intercept)
        penalties = tuple((k, term.on_columns(self.m, columns)) for k, term in self.penalties)
        return Holds(m, penalties, [(sign, end[columns]) for sign, end in self.ends])

    def unresisted(self, force: Array) -> Array:
        """What the penalties leave of a force on coefficients at 0."""
        for k, term in sorted(self.penalties, key=lambda part: part[1].by_groups):  # exact in this order
            force = k * term.unresisted(self.m, force / k)
        return force


def can_descend(structure: Structure) -> bool:
    """Whether the loss's curvature is bounded."""
    return bool(structure.hinges) and structure.additive and not (structure.kinked or structure.curved)


def descend(block: Block, structure: Structure, holds: Holds, theta: Array, tol: float) -> Array:
    """Step from θ until the force left is about `tol` of the loss's, or 300 times."""
    X, w, intercept = block.X, block.weights, holds.m.has_intercept
    origin = X[0] * intercept if isinstance(X, np.ndarray) else 0.0
    X = X - origin if isinstance(X, np.ndarray) else X
    mean = w @ X / w.sum() * intercept
    squares = np.maximum(w @ (X * X) - w.sum() * mean**2, 1e-12 * w.sum() * mean**2 + 1e-300)
    if any(term.by_groups for _, term in holds.penalties):  # a group's members need steps of one size
        squares[:] = squares.mean()

    # The loss's Hessian is at most diag(d). The power method finds by how much correlation raises that.
    v = np.random.default_rng(0).standard_normal(len(mean)) / np.sqrt(squares)
    for _ in range(12):
        v = (w * (X @ v - mean @ v)) @ X / squares
        v /= (stretch := np.sqrt(squares @ v**2) + 1e-300)
    curvature = sum(1 / hinge.soft for hinge in structure.hinges)
    d = curvature * np.append(w.sum(), 1.1 * max(stretch, 1.0) * squares)
    ridge = sum(k * alphas for k, term in holds.penalties if (alphas := term.stiffness(holds.m)) is not None)

    x = np.append(theta[0] + (origin + mean) @ theta[1:], theta[1:])  # with the intercept of the centred columns
    ahead, run = x, 0
    for _ in range(300):
        slopes = structure.derivatives(block.y - X @ ahead[1:] - (ahead[0] - mean @ ahead[1:]), 0.0)[0]
        total = w @ slopes * intercept
        coef = holds.unresisted((w * slopes) @ X - total * mean + d[1:] * ahead[1:]) / (d[1:] + ridge)
        for sign, end in holds.ends:
            coef = sign * np.minimum(sign * coef, sign * end)
        new = np.append(ahead[0] + total / d[0], coef)
        step = new - ahead
        run = run + 1 if (d * step) @ (new - x) > 0 else 0  # momentum that points uphill is dropped
        x, ahead = new, new + run / (run + 3) * (new - x)
        if not stretch * curvature * (d @ step**2) > tol**2 * (w @ slopes**2):
            break
    return np.append(x[0] - (origin + mean) @ x[1:], x[1:])
