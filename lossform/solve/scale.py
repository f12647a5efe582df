"""A loss whose parameter follows the residuals: the fixed point s = median|r| of the fit at scale s."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lossform.data.arrays import Array, weighted_median
from lossform.data.survey import is_small
from lossform.solve.approach import can_glide, minimise
from lossform.solve.loop import Stalled
from lossform.solve.view import Duals, Task, View, with_structure
from lossform.terms.structure import Structure


def minimise_at_own_scale(task: Task, structure_at: Callable[[float], Structure], x: Array, duals: Duals) -> tuple[View, float]:
    """The solution and its scale: the fixed point reached from least squares (s = ∞), or 0 if s collapses."""
    view, s = None, 0.0
    if can_glide(with_structure(task, structure_at(1.0))):
        coarse = task.on_sample()
        try:
            view, s = minimise_at_own_scale(coarse, structure_at, x, duals)
        except Stalled:
            view = None
    if view is None or not s:
        view, s = _fit(task, structure_at(np.inf), x, duals, 1.0, False)
    tol, search, xs = task.settings.tol, Search(), []
    x, duals = view.x, Duals(view.duals.side)
    for _ in range(200):
        if s <= 100 * view.gauge.noise:
            return minimise(with_structure(task, structure_at(0.0)), x, duals), 0.0
        loose = search.error / 30 if len(xs) < 4 and task.survey.rows.n > 20_000 else 0.0
        view, median = _fit(replace(task, settings=task.settings._replace(tol=max(tol, loose))), structure_at(s), x, duals, search.error, True)
        if abs(median - s) <= tol * s + view.gauge.noise and max(view.gap, view.violation) <= tol:
            return view, s
        if task.settings.seconds_left < 0:
            break
        xs.append((s, view.x))
        s = search.next(s, median, exact=loose <= tol)
        x, duals = view.x, view.duals
        if len(xs) > 1 and xs[-1][0] != xs[-2][0]:  # the solution is piecewise linear in s
            (s0, x0), (s1, x1) = xs[-2:]
            x = x1 + (x1 - x0) * np.clip((s - s1) / (s1 - s0), -1.0, 3.0)
    raise Stalled(view)


def _fit(task: Task, structure: Structure, x: Array, duals: Duals, error: float, warm: bool) -> tuple[View, float]:
    """The fit and the exact median of its |r|. The passes collect only the values near the expected median."""
    rows, sample = task.survey.rows, task.survey.sample
    window = (0.0, np.inf)
    if warm and not is_small(rows):
        window = _window(task, x[: rows.p + 1], 4 / np.sqrt(sample.n))
    view = minimise(with_structure(task, structure, window=window if warm or not rows.lazy else (0.0, 0.0)), x, duals, warm)
    median, spread = view.median(), 4 / np.sqrt(sample.n)
    while np.isnan(median):
        wider = replace(view.task, window=_window(task, view.theta, spread))
        median, spread = View(wider, view.x, Duals(view.duals.side), hessian=view.hessian, worst=1, stride=rows.n).median(), 4 * spread
    return view, median


def _window(task: Task, theta: Array, spread: float) -> tuple[float, float]:
    """The sample's quantiles of |r| at ½ ± spread/2."""
    sample = task.survey.sample
    if spread >= 1:
        return 0.0, np.inf
    sizes, total = np.abs(sample.rowwise(lambda block: block.residuals(theta))), sample.weight
    weights = None if task.survey.even and task.survey.rows.w is None else sample.w
    extra = spread * (sample.n if weights is None else total)
    low, high = weighted_median(sizes, weights, below=extra), weighted_median(sizes, weights, above=extra)
    return (low if low == low else 0.0), (high if high == high else np.inf)


class Search:
    """The iteration s ← median(s), sped up by secants that may not leap past the first fixed point."""

    def __init__(self) -> None:
        self.last: tuple[float, float] | None = None
        self.low, self.high = 0.0, np.inf  # the median is above s at `low`, and below it at `high`
        self.error = 3e-3  # the relative change of s in the last step
        self.slope = np.nan

    def next(self, s: float, median: float, exact: bool) -> float:
        if exact:
            self.low, self.high = (s, self.high) if median > s else (self.low, s)
        new = median
        if self.last is not None and self.last[0] != s:
            slope = (median - self.last[1]) / (s - self.last[0])
            straight = abs(slope - self.slope) < 1e-6  # three points on one line: one linear piece
            secant = s + (median - s) / (1 - slope) if slope < 1 else np.inf if median > s else 0.0
            leap = max(1e-3 if straight else 0.0, 0.0) or 0.85
            new = float(np.clip(secant, min(median, s * leap), max(median, s / 0.85)))
            self.slope = slope
        if exact and self.high < np.inf and (self.low > 0 or new > 0) and not self.low < new < self.high:
            new = (self.low + self.high) / 2
        self.last, self.error = (s, median), min(abs(new - s) / s, self.error if not exact else 1.0)
        return new
