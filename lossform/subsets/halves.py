"""Sets of rows that are likely to be clean, found from the shape of the data alone.

With many columns nearly every random subset holds an outlier. These sets do not depend on that chance.
"""

import numpy as np
from scipy.special import chdtri

from lossform.data.arrays import Array, median_of, times
from lossform.errors import InputError

MCD_TAIL = 0.025  # the customary share of normal rows that lie beyond the cutoff
MCD_ROWS, MCD_STEPS = 2000, 20  # enough for the half of least determinant to settle


def inner_halves(X: Array, y: Array) -> Array:
    """Masks, one a line, of about half of the rows: the nearest to the middle by several measures."""
    points = np.column_stack([X, y])
    points = points - np.median(points, axis=0)
    scale = np.median(np.abs(points), axis=0)
    if not (scale > 0).any():
        return np.ones((1, len(y)), dtype=bool)
    points = np.clip(points[:, scale > 0] / scale[scale > 0], -1e6, 1e6)  # dummies say nothing of distance
    # A cluster of outliers lies out along a leading direction, on one side.
    directions = points / (np.linalg.norm(points, axis=1, keepdims=True) + 1e-300)
    leading = points @ np.linalg.eigh(directions.T @ directions)[1][:, -2:]
    measures = [np.square(points).sum(axis=1), np.square(points[:, :-1]).sum(axis=1), *leading.T, *-leading.T]
    measures += [np.abs(points[:, -1]), points[:, -1], -points[:, -1]]
    halves = _lower_halves(np.array(measures))
    return np.concatenate([halves, _concentrated(points, halves)])


def _lower_halves(measures: Array) -> Array:
    return measures <= median_of(measures)[:, None]


def _concentrated(points: Array, halves: Array, steps: int = 5) -> Array:
    """Steps from each half towards the one whose covariance has the least determinant."""
    for _ in range(steps):
        halves = _lower_halves(_mahalanobis(points, halves)[0])
    return halves


def _mahalanobis(points: Array, sets: Array) -> tuple[Array, Array]:
    """For each set of the points: all squared distances from it, and the log determinant of its covariance."""
    sizes = sets.sum(axis=1, keepdims=True)
    away = points - (sets @ points / sizes)[:, None]
    values, vectors = np.linalg.eigh((away * sets[..., None]).mT @ away)
    values = np.maximum(values, 1e-14 * values[:, -1:] + 1e-300) / sizes
    return times(np.square(away @ vectors), 1 / values), np.log(values).sum(axis=1)


def robust_distances(X: Array) -> tuple[Array, float]:
    """From the reweighted minimum covariance determinant (Rousseeuw, 1984), without the columns that are mostly one
    value. Also the distance beyond which 2.5% of normal rows lie."""
    X = X - np.median(X, axis=0)
    scale = np.median(np.abs(X), axis=0)
    points = X[:, scale > 0] / scale[scale > 0]
    if not (p := points.shape[1]) or len(points) < 2 * (p + 1):
        raise InputError("Robust distances need a continuous column, and over two rows for each. Use plot.residuals.")
    stride = -(-len(points) // MCD_ROWS)
    some, cutoff = points[::stride], chdtri(p, MCD_TAIL)
    halves = _concentrated(some, inner_halves(some[:, :-1], some[:, -1]), MCD_STEPS)
    best = np.zeros((1, len(points)), dtype=bool)
    best[0, ::stride] = halves[_mahalanobis(some, halves)[1].argmin()]
    for _ in range(2):  # the half, then the rows that are near it
        squares = _mahalanobis(points, best)[0]
        squares *= chdtri(p, 0.5) / np.median(squares)
        best = squares <= cutoff
    return np.sqrt(squares[0]), float(np.sqrt(cutoff))
