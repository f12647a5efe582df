"""A loss whose parameter follows the residuals: the fixed point s = median|r| of the fit at scale s."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.optimize import brentq

from lossform.data.arrays import Array, weighted_median
from lossform.data.rows import Block
from lossform.data.survey import is_small
from lossform.solve.approach import minimise
from lossform.solve.focus import Focus
from lossform.solve.loop import Stalled
from lossform.solve.small import Duals
from lossform.solve.smoothing import can_glide, glide
from lossform.solve.task import Gauge, Task
from lossform.solve.view import View
from lossform.terms.declaration import Declaration


class ScaleSearch:
    """Finds the fixed point that is reached from least squares (s = ∞); s = 0 if that iteration collapses."""

    def __init__(self, declared: Declaration) -> None:
        self.declared, self.s = declared, np.inf

    def run(self, task: Task, x: Array, duals: Duals) -> View:
        x, duals, found = self._follow(task, x, duals)
        if found is not None:
            return found
        if not 0 < self.s < np.inf:
            self.s = np.inf
            view, self.s = self._fit(task, x, duals)
            x, duals = view.x, Duals(view.duals.side)
        secant, sides = Secant(), {}
        for _ in range(200):
            noise = Gauge(task, x).noise
            if self.s <= 100 * noise:
                self.s = 0.0
                return minimise(self._at(task, 0.0), x, Duals(duals.side))
            view, median = self._fit(task, x, duals)
            if abs(median - self.s) <= task.settings.tol * self.s + noise:
                return view
            sides[median > self.s] = view
            if secant.high - secant.low < 1e-12 * self.s:
                if found := self._between(view, sides[False], sides[True]):
                    return found
                if self.s > 10 * view.gauge.margin:
                    break
                self.s = 0.0  # the jump was only the fits' error: s has sunk below what they resolve
                continue
            if task.settings.seconds_left < 0:
                break
            x, duals, self.s = view.x, view.duals, secant.next(self.s, median)
        raise Stalled(view)

    def _between(self, view: View, under: View, over: View) -> View | None:
        """At this s the fit jumps, so all points between its two ends are optimal. Take the one whose median is s."""

        def at(t: float, end: View = view) -> View:
            return Focus(view.task).look(under.x + t * (over.x - under.x), end.duals, end)

        t = brentq(lambda t: _median(at(t)) - self.s, 0.0, 1.0)
        return next((found for end in (under, over) if (found := at(t, end)).passes), None)

    def _at(self, task: Task, s: float, window: tuple[float, float] | None = None) -> Task:
        declared = self.declared
        return replace(
            task, structure=declared.structure(declared.loss.at_scale(s).structure(declared.m.n)), window=window
        )

    def _fit(self, task: Task, x: Array, duals: Duals) -> tuple[View, float]:
        """The fit at the present scale, and the median of its |r|."""
        view = minimise(self._at(task, self.s, _window(task, x)), x, duals, warm=self.s < np.inf)
        return view, _median(view)

    def _follow(self, task: Task, x: Array, duals: Duals) -> tuple[Array, Duals, View | None]:
        """On many rows: from the sample's fixed point, let s follow the median from pass to pass."""
        if not can_glide(self._at(task, 1.0)):
            return x, duals, None
        coarse = task.on_sample()
        x, duals, _ = self._follow(coarse, x, duals)
        if self.s == np.inf:
            with suppress(Stalled):
                view = self.run(coarse.roughly(1e-2), x, duals)
                x, duals = view.x, Duals(view.duals.side)
        if not 0 < self.s < np.inf:
            return x, duals, None
        x, duals, found = glide(self._at(task, self.s, _window(task, x, 6)), x, duals, retune=self._retune)
        return x, Duals(duals.side), found

    def _retune(self, view: View) -> bool:
        """Move s to the view's median, and correct its gradient for that by what the sample shows."""
        old, median, sample = view.task, _median(view), view.task.survey.sample
        if median <= 100 * view.gauge.noise:
            self.s = 0.0
            return True
        if abs(median - self.s) <= old.settings.tol * self.s:
            return False
        spread = min(5 * max(abs(median - self.s), view.gap * median), median / 20)
        view.task, self.s = self._at(old, median, (median - spread, median + spread)), median

        def change(block: Block) -> Array:
            r = block.residuals(view.theta)
            before, after = (task.structure.derivatives(r, 0.0)[0] for task in (old, view.task))
            return block.moment(block.weigh(before - after))

        view.tilt(sample.sum(change) @ old.frame.seen / sample.weight)
        return True


def _median(view: View) -> float:
    """The exact median of |r|. A pass collects only the values in a window; if that missed, widen it."""
    median, width = view.median(), 4.0
    while np.isnan(median):
        wider = replace(view.task, window=_window(view.task, view.x, width))
        median, width = Focus(wider).glance(view.x, Duals(view.duals.side)).median(), 4 * width
    return median


def _window(task: Task, x: Array, width: float = 4.0) -> tuple[float, float]:
    """The range of |r| within `width` standard errors of the sample's median."""
    rows, sample = task.survey.rows, task.survey.sample
    share = width / np.sqrt(sample.n)
    if share >= 1 or is_small(rows):
        return 0.0, np.inf
    sizes = np.abs(sample.rowwise(lambda block: block.residuals(x[: rows.p + 1])))
    weights = None if task.survey.even and rows.w is None else sample.w
    extra = share * (sample.n if weights is None else sample.weight)
    low, high = weighted_median(sizes, weights, below=extra), weighted_median(sizes, weights, above=extra)
    return (0.0 if np.isnan(low) else low), (np.inf if np.isnan(high) else high)


class Secant:
    """The iteration s ← median(s), sped up by secants that may not leap past the first fixed point."""

    def __init__(self) -> None:
        self.last: tuple[float, float] | None = None
        self.low, self.high = 0.0, np.inf  # the median is above s at `low`, and below it at `high`
        self.slope = np.nan

    def next(self, s: float, median: float) -> float:
        self.low, self.high = (s, self.high) if median > s else (self.low, s)
        new = median
        if self.last is not None and self.last[0] != s:
            slope = (median - self.last[1]) / (s - self.last[0])
            leap = 1e-3 if abs(slope - self.slope) < 1e-6 else 0.85  # far, if three points lie on one line
            secant = s + (median - s) / (1 - slope) if slope < 1 else np.inf if median > s else 0.0
            new, self.slope = float(np.clip(secant, min(median, s * leap), max(median, s / 0.85))), slope
        self.last = s, median
        return new if self.low < new < self.high or not (new or self.low) else (self.low + self.high) / 2
