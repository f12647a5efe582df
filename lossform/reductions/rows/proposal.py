"""The way back: from a point of the loop to a solution that the certificate can judge."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lossform.certificate.rows import Loss
from lossform.certificate.witness import RowDuals, Solution
from lossform.data.arrays import Array
from lossform.data.rows import Block
from lossform.reductions.noise import without_idle_variables, without_noise
from lossform.reductions.rows.iterate import EXACT_FIT, Iterate, is_exact_fit
from lossform.reductions.rows.working_set import PART, Duals, Point, WorkingSet, cusp_part, first_bound, first_maximum
from lossform.reductions.snapping import Snapper
from lossform.terms.row_loss import RowLoss

OFFSET_ROUNDING = 1e-5  # so that the snapper moves the intercept by 1e-12 of its offset at most


class Proposal(NamedTuple):
    """The iterate's own point, or the point that its subproblem leads to."""

    iterate: Iterate
    point: Point
    is_finished: bool = True  # False if the loop gave up, or an integer search was cut short
    hessian: Array | None = None  # that quasi-Newton steps have learnt
    row_loss: RowLoss | None = None  # the one to claim, if the iterate's only stood for it

    @classmethod
    def at(cls, iterate: Iterate, is_finished: bool = True) -> "Proposal":
        return cls(iterate, iterate.point, is_finished)

    @property
    def is_evaluated(self) -> bool:
        return self.point is self.iterate.point

    def solutions(self) -> Iterator[Solution]:
        """What should be 0 comes out as noise, and a term that stands alone is never negligible. So first try with
        the noise at 0; then, since weak terms can be real, with it; and for an exact fit, with no duals at all."""
        iterate, (x, duals) = self.iterate, self.point
        problem, subproblem, u = iterate.problem, iterate.subproblem, np.append(duals.regulariser, duals.rows)
        typical = np.full(len(u), max(iterate.model.slope, np.abs(u).max(initial=0.0)))
        if iterate.rule.band == np.inf and problem.row_loss.has_kinks:  # in an exact fit, all of them may be small
            typical[len(duals.regulariser) :] = np.abs(duals.rows).max(initial=0.0)
        cleaned = without_noise(subproblem.program, u, typical)
        tidy = without_idle_variables(problem.regulariser, x)
        yield self._solution(tidy, subproblem.split(cleaned))
        if (cleaned != u).any() or (tidy != x).any():
            yield self._solution(x, duals)
        d, scales = problem.regulariser.d, problem.column_scales
        effects = np.abs(x[:d]) * np.where(scales > 0, scales, iterate.scale.spread / problem.scaling.sizes[:d])
        points = []
        for floor in (EXACT_FIT * iterate.scale.noise, problem.options.tol * iterate.scale.spread):
            is_noise = np.pad((effects > 0) & (effects <= floor), (0, len(x) - len(effects)))
            points += [np.where(is_noise, 0.0, tidy)] if is_noise.any() else []
        yield from (self._solution(point, subproblem.split(cleaned)) for point in points)
        if is_exact_fit(problem, iterate.model, iterate.scale):
            yield from (self._solution(point, subproblem.split(0 * u)) for point in (tidy, x, *points))

    def _solution(self, x: Array, duals: Duals) -> Solution:
        problem = self.iterate.problem
        regulariser, kept = problem.regulariser, self.iterate.subproblem.working_set
        u = duals.regulariser * problem.scaling.row_factors * problem.survey.rows.weight
        user = problem.survey.to_user(x)
        if regulariser.compiled and problem.survey.origin.any():  # put the intercept on a bound that the offsets hid
            sizes = np.zeros(len(x))
            sizes[0] = OFFSET_ROUNDING * abs(user[0] - x[0])
            Snapper(regulariser.as_given, 1).snap(user, u != 0, sizes)
        rows = RowDuals() if kept is None else self._row_duals(kept, duals.rows * problem.survey.rows.weight)
        return Solution(
            problem.loss,
            self.row_loss or problem.row_loss,
            regulariser,
            user[: regulariser.d],
            x,
            u,
            rows,
            problem.median,
        )

    def _row_duals(self, kept: WorkingSet, u: Array) -> RowDuals:
        """Each row's dual is the sum over its parts: the subproblem's dual if the part was kept, else its slope."""
        iterate, loss, parts = self.iterate, self.iterate.problem.row_loss, kept.parts
        index, first, place = np.unique(kept.keys % PART, return_index=True, return_inverse=True)
        r, w, loss = kept.r[first], kept.w[first], loss.on(kept.tags[first])
        if not self.is_evaluated:
            r = Block(kept.X, kept.r, None, 0).residuals(self.point.x[: len(iterate.theta)] - iterate.theta)[first]

        def of_part(part: int, values: Array, default: Array) -> Array:
            default[place[parts == part]] = values[parts == part]
            return default

        total = w * loss.linear + sum(of_part(part, u, w * plq.slope(r)) for part, plq in enumerate(loss.plqs))
        if loss.curves:
            total += w * loss.smoothed_curves(r, iterate.scale.margin, bridge=not iterate.rule.cusps).slope
            total += of_part(cusp_part(loss), u - kept.u, np.zeros(len(r)))
        if loss.smooth_maxima:
            theta = self.point.x[: len(iterate.theta)]
            maxima = RowLoss(smooth_maxima=loss.smooth_maxima)
            total += Loss.at(maxima, iterate.problem.survey.rows, theta).slopes(w, r)
        bounds = [of_part(part, u, np.zeros(len(r))) for part in range(first_bound(loss), first_maximum(loss))]
        sides = np.bincount(place, np.where(parts >= first_maximum(loss), u * kept.gain / kept.w, 0.0), len(r))
        return RowDuals(index, total, sides, np.reshape(bounds, (len(bounds), len(r))))
