"""Making each rare kind of row, such as a level of a factor, follow most of its own rows.

A level of a few rows barely counts in a criterion over all rows, so a search can leave it fitted to its outliers,
and reweighting cannot bring it back. The direction d = G⁻¹x, where G is the Gram matrix of the inliers, moves the
fit at the row x at the least cost to the inliers. For a row of such a level, d moves that level and little else.
"""

import numpy as np

from lossform.data.arrays import Array
from lossform.subsets.search import Stage

OUTNUMBERED = 1.5  # a level with over half of its rows outside has 2; this leaves room for the other columns
SLIGHT = 0.1  # d moves the rows of other levels by less than this share
REFITS = 2  # by least squares on the inliers, after a level has moved
UNSEEN = 1e4  # a direction that moves one row this many times more than the others is unseen by them, up to the ridge


def follow_majorities(stage: Stage, z: Array, threshold: float) -> Array:
    """The candidate z, with each level moved to where the most rows are within `threshold` of it."""
    if stage.y.ndim > 1:  # a distance has no side to move to
        return z
    leverage = np.einsum("ij,ji->i", stage.Z, stage.directions(stage.w))
    untried, directions = np.ones(len(stage.y), dtype=bool), None
    for _ in range(2 * stage.batch.rank):  # there are fewer levels than columns, and each may need a second look
        if directions is None:
            r = stage.residuals(z[None])[0]
            inliers = np.abs(r) <= threshold
            directions = stage.directions(stage.w * inliers)
            # All the rows like a given one, over the inliers among them.
            outnumbered = np.einsum("ij,ji->i", stage.Z, directions) / leverage
        doubtful = np.flatnonzero(untried & ~inliers & (outnumbered > OUTNUMBERED))
        if not len(doubtful):
            break
        row = doubtful[outnumbered[doubtful].argmax()]
        moves = stage.Z @ directions[:, row]
        untried &= np.abs(moves / moves[row] - 1) > 0.5
        if (d := _level_direction(stage, row, np.abs(moves) < SLIGHT * moves[row])) is None:
            continue
        moves = stage.Z @ d
        members = np.abs(moves) > SLIGHT
        moved = z.copy()
        shift = _densest(r[members] / moves[members], stage.w[members], threshold)
        if np.abs(shift * moves[~members]).max(initial=0.0) > SLIGHT * threshold:  # a cluster very far out in X
            continue
        moved[: len(d)] += d * shift
        # Only the level's own rows decide: beside them, one heavy row of the sample at the threshold would.
        gained = np.abs(stage.residuals(moved[None])[0]) <= threshold
        if stage.w[members] @ gained[members] > stage.w[members] @ inliers[members]:
            z, directions = stage.improve(moved[None], lambda r: np.abs(r) <= threshold, REFITS)[0], None
    return z


def _level_direction(stage: Stage, row: int, others: Array) -> Array | None:
    """The step that moves this row by 1 and the others not at all. A cluster far out in X has none."""
    if np.count_nonzero(others) < 2 * stage.batch.rank:  # so few rows may leave a direction free by themselves
        return None
    d = stage.directions(stage.w * others)[:, row]
    moves = stage.Z @ d
    return d / moves[row] if moves[row] > UNSEEN * np.abs(moves[others]).max() else None


def _densest(values: Array, weights: Array, radius: float) -> float:
    """The middle one of the values in the window of this radius that holds the most weight."""
    order = values.argsort()
    values, reached = values[order], np.append(0.0, weights[order].cumsum())
    ends = values.searchsorted(values + 2 * radius, "right")
    first = int((reached[ends] - reached[:-1]).argmax())
    return float(values[(first + ends[first] - 1) // 2])
