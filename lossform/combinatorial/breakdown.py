"""High-breakdown fits: least trimmed squares and MM. Both improve many random starts by reweighting."""

from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from lossform.combinatorial.levels import follow_majorities
from lossform.combinatorial.reweighting import CUTOFF, inlier_scale, raw_scale, reweighted
from lossform.combinatorial.search import RobustFit, Search
from lossform.combinatorial.starts import inner_halves
from lossform.data.arrays import Array, dense
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import require_count
from lossform.data.threads import own_threads
from lossform.model import Model, read_options, timed
from lossform.result import Fit
from lossform.terms.losses import L2, NORMAL_MAD

STARTS = 500
S_TUNING, MM_TUNING = 1.54764, 4.685061  # bisquare constants for 50% breakdown and for 95% efficiency


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BreakdownFit(RobustFit):
    """The result of `lts` or `mm`.

    Attributes:
        scale: The robust scale of the residuals, consistent with σ for normal errors.
        weights: Of each row in the final fit. For `lts`, 1 on the kept rows and 0 on the others.
        reweighted: The fit that flags the outliers. For `lts`, a refit to the inliers; for `mm`, the fit itself.
    """

    scale: float
    weights: Array
    reweighted: Fit

    def _headline(self) -> list[str]:
        return [*super()._headline(), f"scale {self.scale:.4g}"]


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
        variance = np.median(squares, axis=-1, keepdims=True) * (S_TUNING / NORMAL_MAD) ** 2 + self.floor**2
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
        return bisquare_weights(r, S_TUNING * self.scale(r, w))


def bisquare_weights(r: Array, reach: Any) -> Array:
    return (1 - np.minimum((r / reach) ** 2, 1.0)) ** 2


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


def lts(
    X: Any,
    y: Any,
    model: Model = Model(L2()),
    *,
    keep: int | None = None,
    seed: int = 0,
    solver: str = "auto",
    tol: float = 1e-7,
    time_limit: float | None = None,
) -> BreakdownFit:
    """Least trimmed squares: the model's raw fit to the `keep` rows that it fits best.

    `keep` is (n + p + 2) // 2 by default, which resists the most outliers.
    """
    started, options = perf_counter(), read_options(solver, True, tol, time_limit)
    rows = read_in_memory(X, y, None, "lts")
    with own_threads(rows.p), np.errstate(all="ignore"):
        search = Search("lts", model, rows, options, seed)
        rank = search.batch.rank
        count = min((rows.n + rows.p + 2) // 2, rows.n) if keep is None else require_count(keep, "keep", rank, rows.n)
        criterion, stage = Trimmed(count / rows.n), search.stage(np.inf)
        start, scale = trimmed_start(search, criterion.share)
        z = stage.improve(start[None], partial(criterion.weigh, w=stage.w), 1000)[0]
        floor = search.floor(z)

        def best_rows(r: Array) -> Array:
            sizes = np.maximum(np.abs(r), floor)  # of rows that fit exactly, the first are kept
            limit = np.partition(sizes, count - 1)[count - 1]
            kept = sizes < limit
            kept[np.flatnonzero(sizes == limit)[: count - kept.sum()]] = True
            return kept

        fit, kept = search.finish(z, best_rows)
        z, scale, _ = reweighted(search.workshop, start, scale, floor)
        inliers = np.abs(stage.residuals(z[None])[0]) <= CUTOFF * scale
        final = search.refit(replace(rows, w=inliers.astype(float)), fit.theta)
        scale = inlier_scale(final.residuals, scale, rank, floor)
        return timed(_flagged("LTS", fit, final, scale, floor, kept.astype(float)), started)


def mm(
    X: Any,
    y: Any,
    model: Model = Model(L2()),
    *,
    seed: int = 0,
    solver: str = "auto",
    tol: float = 1e-7,
    time_limit: float | None = None,
) -> BreakdownFit:
    """Yohai's MM fit: an S-estimate gives the start and the scale, then a bisquare fit of 95% efficiency."""
    started, options = perf_counter(), read_options(solver, True, tol, time_limit)
    rows = read_in_memory(X, y, None, "mm")
    with own_threads(rows.p), np.errstate(all="ignore"):
        search = Search("mm", model, rows, options, seed)
        criterion = SScale(max(rows.n - search.batch.rank, 0.5) / rows.n / 2, 1e-14 * search.survey.levels.fine)
        z, stage = best_start(search, criterion), search.stage(np.inf)
        criterion.floor, criterion.steps = search.floor(z[0]), 4
        rough = criterion.scale(stage.residuals(z), stage.w).item()
        z = follow_majorities(search.workshop, z[0], CUTOFF * rough)[None]
        z = stage.improve(z, partial(criterion.weigh, w=stage.w), 200, 1e-5 * rough)  # the scale's error is its square
        criterion.steps = 60 if rows.n < 1e4 else 8
        scale = criterion.scale(stage.residuals(z), stage.w).item()
        weigh = partial(bisquare_weights, reach=MM_TUNING * scale)
        fit, weights = search.finish(stage.improve(z, weigh, 500, 1e-8 * scale)[0], weigh, 1e-6)
        return timed(_flagged("MM", fit, fit, scale, criterion.floor, weights), started)


def _flagged(method: str, fit: Fit, final: Fit, scale: float, floor: float, weights: Array) -> BreakdownFit:
    return BreakdownFit(
        **fit.as_fields(),
        inliers=np.abs(final.residuals) <= CUTOFF * scale,
        threshold=CUTOFF * scale,
        exact=bool(scale <= floor),
        method=method,
        scale=scale,
        weights=weights,
        reweighted=final,
    )
