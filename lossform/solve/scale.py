"""A loss whose parameter follows the residuals: the fixed point s = median|r| of the fit at scale s."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lossform.data.arrays import Array, weighted_median
from lossform.data.rows import Block
from lossform.data.survey import is_small
from lossform.solve.approach import can_glide, glide, minimise
from lossform.solve.loop import Focus, Stalled
from lossform.solve.view import Duals, Gauge, Task, View, with_structure
from lossform.terms.structure import Structure


def minimise_at_own_scale(
    task: Task, structure_at: Callable[[float], Structure], x: Array, duals: Duals
) -> tuple[View, float]:
    """The solution and its scale: the fixed point reached from least squares (s = ∞), or 0 if s collapses."""
    follower = Follower(structure_at)
    x, duals, view = follower.approach(task, x, duals)
    if view is not None:
        return view, follower.s
    if not (s := follower.s):
        view, s = _fit(task, structure_at(np.inf), x, duals, warm=False)
        x, duals = view.x, Duals(view.duals.side)
    search = Search()
    for _ in range(200):
        noise = Gauge(task, x[: len(task.frame.T)]).noise
        if s <= 100 * noise:
            return minimise(with_structure(task, structure_at(0.0)), x, Duals(duals.side)), 0.0
        view, median = _fit(task, structure_at(s), x, duals, warm=True)
        if abs(median - s) <= task.settings.tol * s + noise or search.high - search.low < 1e-12 * s:
            return view, s
        if task.settings.seconds_left < 0:
            break
        x, duals, s = view.x, view.duals, search.next(s, median)
    raise Stalled(view)


class Follower:
    """On many rows, s follows the median from one pass to the next while the fit converges."""

    def __init__(self, structure_at: Callable[[float], Structure]) -> None:
        self.structure_at, self.s = structure_at, 0.0

    def approach(self, task: Task, x: Array, duals: Duals) -> tuple[Array, Duals, View | None]:
        """As `glide`, from the sample's own fixed point. It leaves s at 0 if there is none."""
        if not can_glide(with_structure(task, self.structure_at(1.0))):
            return x, duals, None
        coarse = task.on_sample()
        x, duals, _ = self.approach(coarse, x, duals)
        if not self.s:
            with suppress(Stalled):
                view, self.s = minimise_at_own_scale(
                    replace(coarse, settings=coarse.settings._replace(tol=1e-2)), self.structure_at, x, duals
                )
                x, duals = view.x, Duals(view.duals.side)
        if not self.s:
            return x, duals, None
        window = _window(task, x[: len(task.frame.T)], 6 / np.sqrt(task.survey.sample.n))
        x, duals, view = glide(
            with_structure(task, self.structure_at(self.s), window=window), x, duals, self.retune
        )
        return x, Duals(duals.side), view

    def retune(self, view: View) -> bool:
        """Move s to the view's median, and correct its gradient for that by what the sample shows."""
        task, median = view.task, _median(view)
        if abs(median - self.s) <= task.settings.tol * self.s or median <= 100 * view.gauge.noise:
            self.s *= median > 100 * view.gauge.noise
            return not self.s
        old, new, sample = task.structure, self.structure_at(median), task.survey.sample

        def change(block: Block) -> Array:
            r = block.residuals(view.theta)
            return block.moment(block.weigh(old.derivatives(r, 0.0)[0] - new.derivatives(r, 0.0)[0]))

        spread = 5 * max(abs(median - self.s), view.gap * median)
        view.tilt(sample.total(change, sum) @ task.frame.seen / sample.weight)
        view.task, self.s = (
            with_structure(
                task, new, window=(median - min(spread, median / 20), median + min(spread, median / 20))
            ),
            median,
        )
        return True


def _fit(task: Task, structure: Structure, x: Array, duals: Duals, warm: bool) -> tuple[View, float]:
    """The fit and the median of its |r|."""
    window = (
        (0.0, np.inf)
        if is_small(task.survey.rows) and not task.survey.rows.lazy
        else _window(task, x[: len(task.frame.T)], 4 / np.sqrt(task.survey.sample.n))
    )
    view = minimise(with_structure(task, structure, window=window), x, duals, warm)
    return view, _median(view)


def _median(view: View) -> float:
    """The exact median of |r|. A pass collects only the values in a window; if that missed, widen it."""
    task, median = view.task, view.median()
    spread = 4 / np.sqrt(task.survey.sample.n)
    while np.isnan(median):
        wider = replace(task, window=_window(task, view.theta, spread))
        median, spread = Focus(wider).glance(view.x, Duals(view.duals.side)).median(), 4 * spread
    return median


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
        self.slope = np.nan

    def next(self, s: float, median: float) -> float:
        self.low, self.high = (s, self.high) if median > s else (self.low, s)
        new = median
        if self.last is not None and self.last[0] != s:
            slope = (median - self.last[1]) / (s - self.last[0])
            leap = (
                1e-3 if abs(slope - self.slope) < 1e-6 else 0.85
            )  # further, if three points lie on one line
            secant = s + (median - s) / (1 - slope) if slope < 1 else np.inf if median > s else 0.0
            new, self.slope = float(np.clip(secant, min(median, s * leap), max(median, s / 0.85))), slope
        self.last = s, median
        return new if self.low < new < self.high or not (new or self.low) else (self.low + self.high) / 2
