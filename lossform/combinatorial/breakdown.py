"""High-breakdown fits: least trimmed squares and MM. Both improve many random starts by reweighting."""

from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from lossform.calls import takes_formula
from lossform.combinatorial.result import RobustFit
from lossform.data.arrays import Array
from lossform.data.formulas import with_gaps
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import require_count, require_number
from lossform.data.threads import own_threads
from lossform.families.nonconvex import as_stationary, descend
from lossform.model import Model, read_options, require_model, timed
from lossform.result import Fit, Source
from lossform.subsets.breakdown import (
    Trimmed,
    observations,
    s_estimate,
    trimmed_start,
)
from lossform.subsets.inliers import CUTOFF, inlier_scale, reweighted
from lossform.subsets.search import Search
from lossform.terms.losses import L2
from lossform.terms.nonconvex import EFFICIENCY, Tukey

LEAST_EFFICIENCY, MOST_EFFICIENCY = 0.29, 0.9999  # the S-estimate itself has 28.7%


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BreakdownFit(RobustFit):
    """The result of `lts` or `mm`.

    Attributes:
        scale: The robust scale of the residuals, consistent with σ for normal errors.
        weights: By which the final fit multiplies each row's own. For `lts`, 1 on the kept rows, else 0.
        c: For `mm`, the bisquare's c.
        reweighted: The fit that flags the outliers. For `lts`, a refit to the inliers; for `mm`, the fit itself.
    """

    scale: float
    weights: Array
    reweighted: Fit
    c: float | None = None

    def aligned(self, kept: Array) -> Any:
        weights = with_gaps(self.weights, kept, 0.0)
        return replace(super().aligned(kept), weights=weights, reweighted=self.reweighted.aligned(kept))

    def _headline(self) -> list[str]:
        return [*super()._headline(), f"scale {self.scale:.4g}"]


@takes_formula
def lts(
    X: Any,
    y: Any = None,
    model: Model = Model(L2()),
    *,
    data: Any = None,
    keep: int | None = None,
    weights: Any = None,
    seed: int = 0,
    solver: str = "auto",
    tol: float = 1e-7,
    time_limit: float | None = None,
) -> BreakdownFit:
    """Least trimmed squares: the model's raw fit to the `keep` rows that it fits best.

    Args:
        keep: By default (n + p + 2) // 2, which resists the most outliers.
        weights: Repeat counts. n and `keep` then count repeats.
    """
    started, options = perf_counter(), read_options(solver, True, tol, time_limit)
    rows = read_in_memory(X, y, weights, "lts")
    with own_threads(rows.p), np.errstate(all="ignore"):
        search = Search("lts", require_model(model).on(rows), options, seed)
        rank, n, w = search.batch.rank, observations(rows), rows.whole.weights
        count = min((round(n) + rows.p + 2) // 2, n)
        if keep is not None:
            count = require_count(keep, "keep, the number of rows to fit,", rank, round(n))
        criterion, stage = Trimmed(min(count / n, 1.0)), search.stage(np.inf)
        start, scale = trimmed_start(search, criterion.share)
        z = stage.improve(start[None], partial(criterion.weigh, w=stage.w), 1000)[0]
        floor = search.floor(z)
        fit, kept = search.finish(search.theta(z), partial(_best_rows, w * (n / rows.weight), count, floor))
        z, scale, _ = reweighted(search.workshop, start, scale, floor)
        inliers = np.abs(rows.whole.residuals(search.theta(z))) <= CUTOFF * scale
        final = search.refit(replace(rows, w=np.where(inliers, w, 0.0)), fit.theta)
        scale = inlier_scale(final.residuals, w, scale, rank, floor)
        fit = replace(fit, source=search.problem.source)
        return timed(_flagged("LTS", fit, final, scale, floor, kept, w), started)


def _best_rows(counts: Array, keep: float, floor: float, r: Array) -> Array:
    """The share of each row's repeats that is among the `keep` smallest. Of rows that fit exactly, the first are."""
    order = np.maximum(np.abs(r), floor).argsort(kind="stable")
    room, shares = keep - (counts[order].cumsum() - counts[order]), np.zeros(len(r))
    shares[order] = np.where(counts[order] > 0, (room / counts[order]).clip(0.0, 1.0), 0.0)
    return shares


@takes_formula
def mm(
    X: Any,
    y: Any = None,
    model: Model = Model(L2()),
    *,
    data: Any = None,
    efficiency: float = EFFICIENCY,
    weights: Any = None,
    seed: int = 0,
    solver: str = "auto",
    tol: float = 1e-7,
    time_limit: float | None = None,
) -> BreakdownFit:
    """Yohai's MM fit: an S-estimate gives the start and the scale, and a bisquare fit follows.

    Args:
        efficiency: Of that fit at normal errors. A lower one has less bias under outliers.
        weights: Repeat counts.
    """
    started, options = perf_counter(), read_options(solver, True, tol, time_limit)
    tuning = Tukey.tuning(require_number(efficiency, "efficiency", LEAST_EFFICIENCY, MOST_EFFICIENCY, "[]"))
    rows = read_in_memory(X, y, weights, "mm")
    with own_threads(rows.p), np.errstate(all="ignore"):
        search = Search("mm", problem := require_model(model).on(rows), options, seed)
        start = s_estimate(search)
        loss = Tukey(tuning * start.scale)
        if problem.terms.loss == L2() and not problem.declared.bounds:
            found = descend(problem, loss, start.theta, options)
            fit = found.fit if found.has_converged else as_stationary(found, loss, options)
        else:  # the weights are then those of no one loss
            fit, _ = search.finish(start.theta, loss.weights, 1e-6)
        fit = replace(fit, source=Source(problem.terms, rows.w, start))
        robustness = loss.weights(fit.residuals)
        result = _flagged("MM", fit, fit, start.scale, start.floor, robustness, rows.whole.weights)
        return timed(replace(result, c=loss.c), started)


def _flagged(method: str, fit: Fit, final: Fit, scale: float, floor: float, weights: Array, w: Array) -> BreakdownFit:
    return BreakdownFit(
        **fit.as_fields(),
        inliers=(np.abs(final.residuals) <= CUTOFF * scale) & (w > 0),
        threshold=CUTOFF * scale,
        exact=bool(scale <= floor),
        method=method,
        scale=scale,
        weights=np.where(w > 0, weights, 0.0),
        reweighted=final,
    )
