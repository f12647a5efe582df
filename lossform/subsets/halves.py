"""Sets of rows that are likely to be clean, found from the shape of the data alone.

With many columns nearly every random subset holds an outlier. These sets do not depend on that chance.
"""

import numpy as np

from lossform.data.arrays import Array, median_of, times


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


def _concentrated(points: Array, halves: Array) -> Array:
    """Steps from each half towards the one whose covariance has the least determinant."""
    for _ in range(5):
        away = points - (halves @ points / halves.sum(axis=1, keepdims=True))[:, None]
        values, vectors = np.linalg.eigh((away * halves[..., None]).mT @ away)
        precisions = 1 / np.maximum(values, 1e-14 * values[:, -1:] + 1e-300)
        halves = _lower_halves(times(np.square(away @ vectors), precisions))
    return halves
