"""High-breakdown starts: least trimmed squares and the S-estimate. Both improve many random starts by reweighting."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from lossform.data.arrays import TINY, Array, dense, median_of
from lossform.data.rows import Rows
from lossform.subsets.halves import inner_halves
from lossform.subsets.inliers import CUTOFF, raw_scale
from lossform.subsets.levels import follow_majorities
from lossform.subsets.search import Search
from lossform.terms.losses import NORMAL_MAD
from lossform.terms.nonconvex import Tukey

STARTS = 500
S_TUNING = 1.54764  # the bisquare's constant for 50% breakdown


class Criterion(Protocol):
    """What a search minimises. Each line of r holds one candidate's residuals; w sums to 1."""

    def cost(self, r: Array, w: Array) -> Array:
        """In the units of ½r²."""

    def weigh(self, r: Array, w: Array) -> Array:
        """Weights under which a least-squares step lowers the cost."""


@dataclass
class Trimmed:
    """The mean of the smallest squares that make up this share of the weight."""

    share: float

    def cost(self, r: Array, w: Array) -> Array:
        return np.where(self.weigh(r, w), r, 0.0) ** 2 @ w / (2 * self.share)

    def weigh(self, r: Array, w: Array) -> Array:
        sizes = np.abs(r)
        if np.ptp(w) < 0.3 * w[0]:  # as good as equal
            count = max(round(self.share * len(w)), 1)
            return sizes <= np.partition(sizes, count - 1, axis=-1)[..., count - 1, None]
        order = sizes.argsort(axis=-1)
        last = (w[order].cumsum(axis=-1) < self.share - 1e-12).sum(axis=-1, keepdims=True)
        return sizes <= np.take_along_axis(sizes, np.take_along_axis(order, last, -1), -1)


@dataclass
class SScale:
    """The scale s at which the mean of the bisquare ρ(r/s), which levels off at 1, is `mean`."""

    mean: float
    floor: float
    steps: int = 3

    def scale(self, r: Array, w: Array) -> Array:
        squares = (r / S_TUNING) ** 2
        variance = median_of(squares)[..., None] * (S_TUNING / NORMAL_MAD) ** 2 + self.floor**2
        for _ in range(self.steps):  # Newton's method in log s²
            x = np.minimum(squares / variance, 1.0)
            rest = (1 - x) ** 2
            excess, slope = 1 - (rest * (1 - x)) @ w - self.mean, 3 * (rest * x) @ w
            variance = np.maximum(
                variance * np.exp(np.clip(excess / (slope + 1e-300), -1, 1))[..., None], self.floor**2
            )
        return np.sqrt(variance)

    def cost(self, r: Array, w: Array) -> Array:
        return self.scale(r, w)[:, 0] ** 2 / 2

    def weigh(self, r: Array, w: Array) -> Array:
        return Tukey.weight((r / (S_TUNING * self.scale(r, w))) ** 2)


def best_start(search: Search, criterion: Criterion, largest: float = np.inf) -> Array:
    """Many starts get two steps on a few rows; fewer and fewer get more steps on more, up to `largest` rows."""
    rank, until = search.batch.rank, 1e-9 * search.batch.spread
    few = max(300, 12 * rank)
    stage = search.stage(min(few, largest))
    z = search.require(search.candidates(STARTS, rank, exhaustive=True))
    if search.n > 2 * few:  # on fewer rows, every start gets its steps
        z = z[np.argsort(criterion.cost(stage.residuals(z), stage.w))[:150]]
    halves = inner_halves(dense(stage.block.X), stage.y)
    z = np.concatenate([z, stage.improve(np.tile(np.median(z, axis=0), (len(halves), 1)), lambda r: halves, 1)])
    for rows, steps, survivors in ((few, 2, 10), (5 * few, 15, 2), (25 * few, 15, 1)):
        stage = stage if rows == few else search.stage(min(rows, largest))
        z = stage.improve(z, partial(criterion.weigh, w=stage.w), steps, until)
        z = z[np.argsort(criterion.cost(stage.residuals(z), stage.w) + search.batch.penalties(z))[:survivors]]
    return z


def trimmed_start(search: Search, kept: float, largest: float = np.inf) -> tuple[Array, float]:
    """The start of a trimmed fit, with each level on its own majority, and the raw scale there."""
    z, stage = best_start(search, Trimmed(kept), largest)[0], search.workshop
    scale = max(raw_scale(stage, z, kept), search.floor(z))
    z = follow_majorities(stage, z, CUTOFF * scale)
    return z, scale


class SEstimate(NamedTuple):
    theta: Array
    scale: float
    floor: float  # a scale this small is only rounding


def observations(rows: Rows) -> float:
    """Weights are repeat counts; but a row counts as one on average, however small they are."""
    return rows.weight if rows.w is None or rows.lazy else max(rows.weight, float(np.count_nonzero(rows.w)))


def _mean_of_rho(rows: Rows, rank: int) -> float:
    """A half, less for the degrees of freedom that the fit takes, as in R's lmrob."""
    size = observations(rows)
    return max(size - rank, 0.5) / size / 2


def s_estimate(search: Search, largest: float = np.inf) -> SEstimate:
    """The fit of least robust scale. It is exact on up to `largest` rows, and rough beyond."""
    rows = search.problem.rows
    criterion = SScale(_mean_of_rho(rows, search.batch.rank), 1e-14 * search.survey.levels.fine)
    z, stage = best_start(search, criterion, largest), search.stage(largest)
    criterion.floor, criterion.steps = search.floor(z[0]), 4
    rough = criterion.scale(stage.residuals(z), stage.w).item()
    z = follow_majorities(search.workshop, z[0], CUTOFF * rough)[None]
    if rows.n <= largest:
        z = stage.improve(z, partial(criterion.weigh, w=stage.w), 200, 1e-5 * rough)  # the scale's error is its square
        criterion.steps = 60 if len(stage.y) < 1e4 else 8
    scale = criterion.scale(stage.residuals(z), stage.w).item()
    return SEstimate(search.theta(z[0]), scale, criterion.floor)


def scale_of_fit(rows: Rows, theta: Array) -> float:
    """The same robust scale, for a fit from elsewhere."""
    block = rows.draw(rows.n).whole
    r, w = block.residuals(theta)[None], block.weights / block.weights.sum()
    floor = 1e-11 * float(np.median(np.abs(block.y))) + TINY
    return SScale(_mean_of_rho(rows, rows.p + 1), floor, steps=60).scale(r, w).item()
