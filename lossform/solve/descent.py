"""Accelerated proximal gradient steps (Beck and Teboulle, 2009): a cheap way to a rough sparse fit of a smooth loss."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array
from lossform.data.rows import Block
from lossform.terms.structure import Structure

Prox = Callable[[Array, Array], Array]  # (force, d) ↦ the coef that minimises penalty − force·coef + ½Σd·coef²


def can_descend(structure: Structure) -> bool:
    """Whether the loss's curvature is bounded."""
    return bool(structure.hinges) and structure.additive and not (structure.kinked or structure.curved)


def descend(
    block: Block, structure: Structure, prox: Prox, theta: Array, intercept: bool, alike: bool, tol: float
) -> Array:
    """Step from θ until a step's force is `tol` of the loss's. If `alike`, all columns take steps of one size."""
    X, w = block.X, block.weights
    mean = w @ X / w.sum() * intercept
    if not sparse.issparse(X):
        X, shift = X - mean, 0 * mean
    else:
        shift = mean
    squares = np.maximum(w @ (X * X) - w.sum() * shift**2, 1e-300)
    squares = np.full(len(squares), squares.mean()) if alike else squares
    # The loss's curvature is at most diag(d); the power method finds by how much correlation raises it.
    v = np.ones(len(mean)) / np.sqrt(squares)
    for _ in range(12):
        v = (w * (X @ v - shift @ v)) @ X / squares
        v /= (stretch := np.sqrt(squares @ v**2) + 1e-300)
    curvature = sum(1 / hinge.soft for hinge in structure.hinges)
    d = curvature * np.append(w.sum(), 1.1 * stretch * squares)

    x = np.append(theta[0] + mean @ theta[1:], theta[1:])
    ahead, run = x, 0
    for _ in range(300):
        slopes = w * structure.derivatives(block.y - X @ ahead[1:] - (ahead[0] - shift @ ahead[1:]), 0.0)[0]
        total = slopes.sum() * intercept
        new = np.append(ahead[0] + total / d[0], prox(slopes @ X - total * shift + d[1:] * ahead[1:], d[1:]))
        step = new - ahead
        run = run + 1 if (d * step) @ (new - x) > 0 else 0  # momentum that points uphill is dropped
        x, ahead = new, new + run / (run + 3) * (new - x)
        if not stretch * (d @ step**2) / curvature > tol**2 * (slopes**2 @ (1 / (w + 1e-300))) / curvature**2:
            break
    return np.append(x[0] - mean @ x[1:], x[1:])
