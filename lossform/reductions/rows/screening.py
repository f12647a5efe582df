"""The screening rule: which rows the passes keep."""

from dataclasses import dataclass, replace

import numpy as np

from lossform.data.arrays import Array
from lossform.data.rows import Rows
from lossform.data.survey import is_small
from lossform.reductions.rows.fold import NO_BAND, Rule
from lossform.reductions.rows.iterate import Iterate, evaluate
from lossform.reductions.rows.scaled import ScaledProblem
from lossform.reductions.rows.subproblem import require_room
from lossform.reductions.rows.working_set import Point

BAND_ROWS = 2.5  # times (p²n)^⅓, which is the order of the rows that a smoothed fit leaves in doubt
WIDENING = 2.5  # of the band, after a step that it could not hold
ON_BREAK = 1e-9  # of y's spread: further than the error of an exact step
MOST_PINNED = 5000  # rows at the bounds, beyond which the furthest are let go


def band_size(rows: Rows) -> float:
    return BAND_ROWS * ((rows.p + 3) ** 2 * rows.n) ** (1 / 3)


@dataclass(frozen=True)
class Screening:
    """About `count` rows near the breaks of the loss, and the `worst` rows at each bound."""

    problem: ScaledProblem
    count: float
    worst: int
    by_leverage: bool  # whether each row's band grows with its leverage
    cusps: bool = False  # whether rows near the curves' cusps are kept too

    @classmethod
    def of(cls, problem: ScaledProblem) -> "Screening":
        rows = problem.survey.rows
        worst = max(60, min(4 * rows.p, rows.p + 200))  # a few times the p + 1 that can bind
        few = is_small(rows) and (problem.row_loss.is_sum or rows.n < 5 * worst)
        count = band_size(rows) if problem.options.reduce and not few else np.inf
        return cls(problem, count, worst, by_leverage=not problem.survey.even)

    @property
    def keeps_all(self) -> bool:
        return self.count >= self.problem.survey.rows.n

    @property
    def can_widen(self) -> bool:
        loss = self.problem.row_loss
        has_more = not self.keeps_all or (bool(loss.cusps) and not self.cusps)
        return has_more and not (loss.is_quadratic and loss.is_sum)

    def widened(self) -> "Screening":
        return replace(self, count=WIDENING * self.count, by_leverage=True, cusps=True)

    def gradient_pass(self, point: Point, last: Iterate | None = None) -> Iterate | None:
        """Only the rows at the bounds are kept, and no Hessian is formed."""
        k = self.problem.scaling.k
        return evaluate(self.problem, point, self._at_bounds(point, last), np.zeros((k, k)))

    def subproblem_pass(
        self, point: Point, last: Iterate | None = None, crossings: bool = False, hessian: Array | None = None
    ) -> Iterate | None:
        """It keeps the last iterate's rows, and either a new band or the rows that crossed a break since.

        `hessian` is that of a quadratic loss, if it is known.
        """
        problem, survey, loss = self.problem, self.problem.survey, self.problem.row_loss
        cusps, reduce = self.cusps and bool(loss.cusps), problem.options.reduce
        points = loss.breaks + (loss.cusps if cusps else ())
        if last is not None and loss.is_quadratic:
            hessian = last.model.hessian
        if self.keeps_all:
            require_room(survey.rows.n if points or not (loss.is_sum and reduce) else 0, problem)
            return evaluate(problem, point, Rule(band=np.inf, cusps=cusps, squares=not reduce), hessian)
        rule = self._at_bounds(point, last)
        rule = rule._replace(band=NO_BAND, cusps=cusps, most_crossings=self.count + len(rule.pinned) / 2)
        if points and (cusps or not crossings):
            rule = rule._replace(band=self._band(point.x[: survey.rows.p + 1], points))
        if points and self.by_leverage:
            rare = np.sqrt(survey.rows.n / self.count)  # one such row alone can outweigh the band
            rule = rule._replace(probe=survey.shape.probe, row_norms=survey.row_norms, rare=rare)
        if points and crossings and last is not None:
            rule = rule._replace(previous=last.theta)
        return evaluate(problem, point, rule, hessian)

    def _at_bounds(self, point: Point, last: Iterate | None) -> Rule:
        loss, duals = self.problem.row_loss, point.duals
        pinned = last.subproblem.keys if last else duals.keys[duals.rows != 0]
        only_bounds = not (loss.breaks or (self.cusps and loss.cusps))
        if last and only_bounds and len(pinned) > max(6 * self.worst, MOST_PINNED):
            pinned = pinned[np.argsort(-last.subproblem.program.b[-len(pinned) :])[: 3 * self.worst]]
        return Rule(pinned=np.sort(pinned), worst=self.worst, stride=max(self.problem.survey.rows.n // self.worst, 1))

    def _band(self, theta: Array, points: tuple[float, ...]) -> float:
        """The distance from the points within which the sample expects `count` rows."""
        survey, sample = self.problem.survey, self.problem.survey.sample
        r = sample.rowwise(lambda block: block.residuals(theta))
        if self.problem.row_loss.by_tags:
            points = tuple(plq.knot for plq in self.problem.row_loss.on(sample.tags).plqs)
        distance = np.min([np.abs(r - point) for point in points], axis=0)
        if self.by_leverage:
            distance /= survey.sample_norms
        stands_for = np.ones(sample.n) if sample.count is None else sample.count
        if survey.rows.count is not None:
            stands_for = stands_for * (survey.rows.n / stands_for.sum())
        expected = self.count * sample.n / stands_for.sum()
        few = min(int(8 * expected) + 100, sample.n)  # surely enough, and far fewer to sort
        nearest = np.argpartition(distance, few - 1)[:few]
        nearest = nearest[distance[nearest].argsort()]
        band = distance[nearest[min(stands_for[nearest].cumsum().searchsorted(self.count), few - 1)]]
        # Tied rows lie in clumps. The band that untied ones would need holds all the clumps on a break, not one.
        untied = distance[distance > ON_BREAK * survey.levels.spread]
        band = max(band, 2 * np.median(untied if len(untied) else survey.levels.spread) * self.count / survey.rows.n)
        require_room(stands_for @ (distance <= band), self.problem)
        return float(band)
