"""One way of posing a fit, and the scales that go with it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lossform.data.arrays import EPS, Array
from lossform.data.survey import MAX_INFLATION, Survey
from lossform.result import Effort
from lossform.solve.frame import Frame
from lossform.solve.request import Settings
from lossform.terms.structure import Structure

ROUNDING = 8 * EPS  # the relative error allowed to a sum of products


@dataclass
class Residuals:
    """Those of the last pass, and where it was made."""

    values: Array
    x: Array | None = None


@dataclass(frozen=True, eq=False)
class Task:
    survey: Survey
    structure: Structure
    frame: Frame
    settings: Settings
    effort: Effort
    out: Residuals | None = None  # if the rows are in memory
    window: tuple[float, float] | None = None  # passes collect the |r| in this range
    bare_fails: Callable[[], bool] = bool  # whether the constraints alone prove infeasible

    def roughly(self, tol: float = 1e-5) -> "Task":
        """The task of finding only a starting point, which is never a named solver's work."""
        return replace(self, settings=self.settings._replace(solver="auto", options={}, rough=True, tol=tol))

    def on_sample(self) -> "Task":
        settings = self.roughly(1e-3 if self.survey.even else 1e-5).settings
        return Task(self.survey.coarser(), self.structure, self.frame, settings, Effort(), bare_fails=self.bare_fails)

    def recall(self, key: Any) -> Array | None:
        """A Hessian that a fit to this data left behind, if it is in the same coordinates."""
        seen, hessian = self.survey.memo.get(key, (None, None))
        return hessian if seen is self.frame.seen or np.array_equal(seen, self.frame.seen) else None

    def remember(self, key: Any, hessian: Array) -> None:
        self.survey.memo[key] = self.frame.seen, hessian

    def slope_at(self, size: float) -> float:
        return typical_slope(self.structure, self.survey, size)

    @cached_property
    def whiten(self) -> Array | None:
        """If X is ill conditioned, passes form their sums in z, through this matrix."""
        return self.frame.seen if self.survey.shape.inflation > MAX_INFLATION else None

    @cached_property
    def fine(self) -> float:
        """Residuals are exact to the rounding of a number of this size. Cones cost four digits."""
        return self.survey.levels.fine * (1e4 if self.frame.program.cones else 1.0)

    @cached_property
    def exposure(self) -> Array:
        """The size of each column of the design. Its offset counts if it depends on others: θ could drift along it."""
        shape, sizes = self.survey.shape, self.frame.magnitude.copy()
        sizes[1:] *= 2
        dependent = shape.unidentified(np.zeros(len(sizes) - 1, dtype=bool)) + 1
        sizes[dependent] += np.abs(self.survey.origin[dependent])
        return sizes

    def mean_moment(self, moment: Any) -> Array:
        """A pass's sum of rows, in z and as a mean."""
        if np.ndim(moment) == 0:
            return np.zeros(self.frame.k)
        return (moment @ self.frame.seen if self.whiten is None else moment) / self.survey.rows.weight

    def mean_gram(self, gram: Any) -> Array:
        """A pass's Gram matrix, in z and as a mean."""
        seen = self.frame.seen
        if np.ndim(gram) == 0:
            return np.zeros((self.frame.k, self.frame.k))
        return (seen.T @ gram @ seen if self.whiten is None else gram) / self.survey.rows.weight


def typical_slope(structure: Structure, survey: Survey, size: float) -> float:
    """The loss's slope at residuals of this size, as a mean over rows. 0 if it has no structure."""
    slope = np.abs(structure.derivatives(np.array([-size, size]), 0.0)[0]).max()
    if not slope:  # a flat stretch: take the slope beyond it
        slope = max((min(h.hi - h.lo, size / (h.soft or 1e-300)) for h in structure.hinges), default=0.0)
    w = survey.top_weight
    peaks = structure.peak + sum(k * np.tanh(w * size / t) for k, t in structure.smooth_peaks)
    return float(min(slope, 1e150) + peaks * w / survey.rows.weight)


class Gauge:
    """The size of the residuals at x, and of their rounding errors, from the pilot sample."""

    def __init__(self, task: Task, x: Array) -> None:
        survey, theta = task.survey, x[: len(task.frame.T)]
        self.r = survey.pilot.whole.residuals(theta)
        self.sizes = np.sort(np.abs(self.r))
        self.scale = float(self.sizes[(len(self.r) - 1) // 2])
        self.spread, self.terms = survey.levels.spread, np.abs(theta)
        # Drifting where the data cannot see earns no allowance for rounding, unless the steps paid for it.
        if survey.shape.null.size and task.frame.links is None:
            allowed = 1e4 * (self.spread + self.scale) / np.append(1.0, survey.shape.spread)
            self.terms = np.minimum(self.terms, np.abs(survey.shape.seen(theta)) + allowed)
        self.noise = ROUNDING * (task.fine + float(task.frame.magnitude @ self.terms))
        self.margin = min(task.settings.tol, 1e-7) / 10 * self.scale + self.noise

    @property
    def unit(self) -> float:
        """The median of the residuals that are more than rounding errors, unless those may all be outliers."""
        real = self.sizes[self.sizes.searchsorted(10 * self.noise) :]
        middle = float(real[(len(real) - 1) // 2]) if len(real) else self.noise
        return middle if len(real) > max(len(self.r) / 20, 1) else min(middle, self.spread)
