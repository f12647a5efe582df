"""Which rows the passes keep."""

from typing import Any

import numpy as np

from lossform.data.arrays import Array
from lossform.data.survey import is_small
from lossform.solve.fold import NO_BAND
from lossform.solve.small import Duals, require_room
from lossform.solve.task import Task
from lossform.solve.view import View


class Focus:
    """About `count` rows near the breaks of the loss, and the `worst` rows at each wall."""

    def __init__(self, task: Task) -> None:
        rows = task.survey.rows
        self.task, self.cusps, self.uneven = task, False, not task.survey.even
        self.worst = max(60, min(4 * rows.p, rows.p + 200))
        few = is_small(rows) and (task.structure.additive or rows.n < 5 * self.worst)
        # The error of a smoothed fit sets the order of the band, (p²n)^⅓.
        self.count = 2.5 * ((rows.p + 3) ** 2 * rows.n) ** (1 / 3) if task.settings.reduce and not few else np.inf

    @property
    def keeps_all(self) -> bool:
        return self.count >= self.task.survey.rows.n

    def widen(self) -> bool:
        """Keep more rows from now on; False if that changes nothing."""
        structure = self.task.structure
        more = not self.keeps_all or (bool(structure.curves) and not self.cusps)
        self.count, self.cusps, self.uneven = 2.5 * self.count, True, True
        return more and not (structure.quadratic and structure.additive)

    def glance(self, x: Array, duals: Duals, last: View | None = None) -> View:
        """A pass for the gradient alone. Only the rows at the walls are kept."""
        return View(self.task, x, duals, np.zeros((self.task.frame.k,) * 2), **self._at_walls(duals, last))

    def look(self, x: Array, duals: Duals, last: View | None = None, crossings: bool = False) -> View:
        """A pass that keeps the last view's rows, and either a new band or the rows that crossed since."""
        task, survey = self.task, self.task.survey
        cusps = self.cusps and bool(task.structure.curves)
        points = task.structure.breaks + (task.structure.cusps if cusps else ())
        if self.keeps_all:
            require_room(survey.rows.n * bool(points or not (task.structure.additive and task.settings.reduce)), task)
            return View(task, x, duals, band=np.inf, cusps=cusps, fold_squares=task.settings.reduce)
        plan = self._at_walls(duals, last)
        plan.update(cusps=cusps, limit=self.count + len(plan["pinned"]) / 2, band=NO_BAND)
        if points and (cusps or not crossings):
            plan.update(band=self._band(x[: survey.rows.p + 1], points))
        if points and self.uneven:
            plan.update(probe=survey.shape.probe, reach=survey.reach, rare=np.sqrt(survey.rows.n / self.count))
        return View(task, x, duals, since=last if crossings and points else None, **plan)

    def _at_walls(self, duals: Duals, last: View | None) -> dict[str, Any]:
        pinned = last.duals.keys if last else duals.keys[duals.rows != 0]
        if (
            last
            and not last.overshot
            and not (self.task.structure.breaks or self.cusps and self.task.structure.curves)
            and len(pinned) > max(6 * self.worst, 5000)
        ):
            # Too many to carry: let go of those that are furthest from their walls.
            pinned = pinned[np.argsort(-last.small.program.b[-len(pinned) :])[: 3 * self.worst]]
        stride = max(self.task.survey.rows.n // self.worst, 1)
        return {"pinned": np.sort(pinned), "worst": self.worst, "stride": stride}

    def _band(self, theta: Array, points: tuple[float, ...]) -> float:
        """The distance from the points within which the sample expects `count` rows."""
        survey, sample = self.task.survey, self.task.survey.sample
        r = sample.rowwise(lambda block: block.residuals(theta))
        distance = np.min([np.abs(r - point) for point in points], axis=0)
        if self.uneven:
            distance /= survey.sample_reach
        stands_for = np.ones(sample.n) if sample.count is None else sample.count
        if survey.rows.count is not None:
            stands_for = stands_for * (survey.rows.n / stands_for.sum())
        few = min(int(8 * self.count * sample.n / stands_for.sum()) + 100, sample.n)
        nearest = np.argpartition(distance, few - 1)[:few]
        nearest = nearest[distance[nearest].argsort()]
        band = distance[nearest[min(stands_for[nearest].cumsum().searchsorted(self.count), few - 1)]]
        # Tied rows lie in clumps. The band that untied ones would need holds all the clumps on a break, not one.
        band = max(band, 2 * np.median(distance) * self.count / survey.rows.n)
        require_room(stands_for @ (distance <= band), self.task)  # ties can make them many more
        return float(band)
