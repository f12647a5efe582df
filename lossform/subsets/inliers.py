"""From a high-breakdown fit to the scale of its inliers, and to the fit that flags the outliers."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from lossform.data.arrays import Array
from lossform.subsets.search import Stage

CUTOFF = 2.5  # rows beyond this many robust scales are outliers
CUT_SIGMA = 0.9546  # the standard deviation of a standard normal that is cut off there
MOST_ROUNDS = 50
MOST_LEVERAGE = 2.0  # that an ordinary row of a small sample has; a row far out in X earns no more allowance
# The best of many subsets fits too well. On normal data with n from 10 to 300 and 2 to 31 coefficients k, the
# median of σ over the raw scale is near 1 + OVERFIT·(k − 1)/n·(share of rows trimmed).
OVERFIT = 5.0


class Reweighted(NamedTuple):
    z: Array
    scale: float
    inliers: Array


def raw_scale(stage: Stage, z: Array, kept: float) -> float:
    """σ from the smallest squared residuals, which make up the share `kept` of the weight."""
    squares, n, rank = stage.residuals(z[None])[0] ** 2, len(stage.y), stage.batch.rank
    order = squares.argsort()
    shares = np.diff(np.minimum(stage.w[order].cumsum(), kept), prepend=0.0)
    spare = max(kept * n - rank, 1.0)  # the fit can make `rank` residuals vanish
    share = min(spare / max(n - rank, 1), 1 - 1e-9)
    q = ndtri((1 + share) / 2)
    truncated_variance = 1 - 2 * q * np.exp(-(q**2) / 2) / np.sqrt(2 * np.pi) / share
    variance = n * shares @ np.where(shares > 0, squares[order], 0.0) / spare / truncated_variance
    return float(np.sqrt(variance) * (1 + OVERFIT * (1 - share) * (rank - 1) / n))


def reweighted(stage: Stage, z: Array, scale: float, floor: float) -> Reweighted:
    """Refit to the rows within 2.5 scales, and take the scale from them, until those rows stand.

    A row outside the fit is predicted with the variance σ²·(1 + leverage), and is judged by that.
    """
    inliers = np.abs(stage.residuals(z[None])[0]) <= CUTOFF * max(scale, floor)
    for _ in range(MOST_ROUNDS):
        if not inliers.any():
            break
        z = stage.improve(z[None], lambda _, rows=inliers: rows[None], 1)[0]  # type: ignore[misc]
        sizes = np.abs(stage.residuals(z[None])[0])
        scale = _scale_within(sizes, stage.w, inliers, stage.batch.rank)
        leverage = stage.w * np.einsum("ij,ji->i", stage.Z, stage.directions(stage.w * inliers))
        allowance = np.where(inliers, 1.0, np.sqrt(1 + leverage.clip(0.0, MOST_LEVERAGE)))
        last, inliers = inliers, sizes <= CUTOFF * max(scale, floor) * allowance
        if (inliers == last).all():
            break
    return Reweighted(z, max(scale, floor), inliers)


def inlier_scale(r: Array, w: Array, scale: float, rank: int, floor: float) -> float:
    """The σ nearest to `scale` that is the σ of the residuals within 2.5σ."""
    sizes, w = np.abs(r[w > 0]), w[w > 0]
    for _ in range(MOST_ROUNDS):
        if not (inside := sizes <= CUTOFF * scale).any():
            break
        last, scale = scale, max(_scale_within(sizes, w, inside, rank), floor)
        if abs(scale - last) <= 1e-3 * last:
            break
    return scale


def _scale_within(sizes: Array, w: Array, inside: Array, rank: int) -> float:
    count = np.count_nonzero(inside)
    variance = np.average(sizes[inside] ** 2, weights=w[inside]) * count / max(count - rank, 1)
    return float(np.sqrt(variance) / CUT_SIGMA)
