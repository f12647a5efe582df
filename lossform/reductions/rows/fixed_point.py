"""A loss whose parameter follows the residuals: the fixed point s = median|r| of the fit at scale s.

Of several, it is the one that is reached from least squares (s = ∞). If that iteration collapses, s = 0.
"""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from scipy.optimize import brentq

from lossform.reductions.rows.iterate import EXACT_FIT, Iterate
from lossform.reductions.rows.median import STANDARD_ERRORS, exact_median, window
from lossform.reductions.rows.minimise import minimise, returned, settled
from lossform.reductions.rows.proposal import Proposal
from lossform.reductions.rows.quasi_newton import quasi_newton, suits_quasi_newton
from lossform.reductions.rows.scaled import ResidualScale, ScaledProblem
from lossform.reductions.rows.screening import Screening
from lossform.reductions.rows.working_set import Point

MOST_FITS = 200
SAMPLE_TOL = 1e-2  # of the smallest sample's fixed point, whose own error is larger
CLOSED = 1e-12  # the relative width of a bracket across which the median must jump
STRAIGHT = 1e-6  # the difference of two secants' slopes, within which three points lie on one line
LEAP, STRAIGHT_LEAP = 0.85, 1e-3  # by which a secant may shrink s: little, or it could pass the first fixed point


def fixed_point(problem: ScaledProblem, start: Point) -> Iterator[Proposal]:
    """Yields each point that may be the solution, with its loss at the scale that fits it."""
    s, start = yield from _follow(problem, start)
    if not 0 < s < np.inf:
        if (fit := _fit(problem, np.inf, start)) is None:
            return
        s, start = exact_median(fit.iterate), fit.point.without_rows()
    secant, ends = Secant(), {}
    for _ in range(MOST_FITS):
        scale = ResidualScale.at(problem, start.x)
        if s <= EXACT_FIT * scale.noise:
            yield from minimise(problem.at_scale(0.0), start.without_rows())
            return
        proposals = minimise(problem.at_scale(s, window(problem, start.x)), start, is_warm=True)
        if (fit := settled(proposals)) is None:
            return
        median = exact_median(fit.iterate)
        if abs(median - s) <= problem.options.tol * s + scale.noise:
            yield fit
            yield from proposals
            return
        ends[median > s] = fit.iterate
        if problem.options.expired or (not fit.is_finished and fit.iterate.gap > SAMPLE_TOL):
            break
        if secant.high - secant.low >= CLOSED * s:
            start, s = fit.point, secant.next(s, median)
        elif s > 10 * scale.margin:
            yield from _between(ends[False], ends[True], s)
            break
        else:
            s = 0.0  # the jump was only the fits' error: s has sunk below what they resolve
    if fit is not None:
        yield fit._replace(is_finished=False)


def _fit(problem: ScaledProblem, s: float, start: Point) -> Proposal | None:
    return settled(minimise(problem.at_scale(s, window(problem, start.x)), start))


def _follow(problem: ScaledProblem, start: Point) -> Generator[Proposal, None, tuple[float, Point]]:
    """On many rows: from the sample's fixed point, let s follow the median from pass to pass."""
    if not suits_quasi_newton(problem.at_scale(1.0)):
        return np.inf, start
    coarse = problem.on_sample()
    s, start = returned(_follow(coarse, start))
    if s == np.inf and (found := settled(fixed_point(coarse.roughly(SAMPLE_TOL), start))):
        s, start = found.iterate.problem.median, found.point.without_rows()
    if not 0 < s < np.inf:
        return s, start
    wide = window(problem, start.x, 1.5 * STANDARD_ERRORS)  # the first steps move the median too
    near = yield from quasi_newton(problem.at_scale(s, wide), start)
    return (near.iterate.problem.median, near.point.without_rows()) if near else (s, start)


def _between(under: Iterate, over: Iterate, s: float) -> Iterator[Proposal]:
    """At this s the fit jumps, so all points between its two ends are optimal. Take the one whose median is s."""

    def at(t: float, end: Iterate) -> Iterate:
        point = Point(under.x + t * (over.x - under.x), end.point.duals)
        return Screening.of(end.problem).subproblem_pass(point, end) or end

    t = brentq(lambda t: exact_median(at(t, under)) - s, 0.0, 1.0)
    return (Proposal.at(at(t, end)) for end in (under, over))


class Secant:
    """The iteration s ← median(s), sped up by secants. s may be an array, with an entry for each problem."""

    def __init__(self) -> None:
        self.last: tuple[Any, Any] | None = None
        self.low: Any = 0.0  # the median is above s there
        self.high: Any = np.inf  # and below it there
        self.slope: Any = np.nan

    def next(self, s: Any, median: Any) -> Any:
        rises, new = np.greater(median, s), median
        self.low, self.high = np.where(rises, s, self.low), np.where(rises, self.high, s)
        if self.last is not None:
            last_s, last_median = self.last
            slope = np.divide(median - last_median, s - last_s)
            leap = np.where(np.abs(slope - self.slope) < STRAIGHT, STRAIGHT_LEAP, LEAP)
            secant = np.where(slope < 1, s + (median - s) / (1 - slope), np.where(rises, np.inf, 0.0))
            secant = np.minimum(np.maximum(secant, np.minimum(median, s * leap)), np.maximum(median, s / LEAP))
            new, self.slope = np.where(s != last_s, secant, median), slope
        self.last = s, median
        is_inside = ((self.low < new) & (new < self.high)) | ((new == 0) & (self.low == 0))
        return np.where(is_inside, new, (self.low + self.high) / 2)[()]
