"""The subproblem that one pass leaves: a program in the step z from the current point."""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import Array, require_memory
from lossform.data.rows import Block
from lossform.reductions.rows.fold import Fold
from lossform.reductions.rows.scaled import ROUNDING, ResidualScale, ScaledProblem
from lossform.reductions.rows.working_set import Duals, Point, WorkingSet, cusp_part, first_bound, first_maximum
from lossform.solvers.kkt import NEGLIGIBLE
from lossform.terms.program import NONE, Program

OWN_FLOOR = 1e-3  # of their expected size, which a row's terms keep as they vanish, by at most its inverse
MATRIX_COPIES = 4  # of the working set's rows, that a solve holds at once


class Quadratic(NamedTuple):
    """The loss at the point, and the folded rows' quadratic model of it, as a mean over rows."""

    value: float  # of all rows, as a sum
    gradient: Array
    hessian: Array
    slope: float  # the typical size of ρ′
    curvature: float  # and of ρ″
    top: float  # the largest weighted residual, if the loss has a maximum

    @classmethod
    def of(cls, problem: ScaledProblem, sums: Fold, scale: ResidualScale, hessian: Array) -> "Quadratic":
        loss, weight, top_weight = problem.row_loss, problem.survey.rows.weight, problem.survey.top_weight
        value, gradient = sums.value + loss.offset + loss.maximum * sums.top, -problem.mean_moment(sums.moment)
        slope = np.sqrt(sums.squares / weight) + loss.maximum * top_weight / weight
        beside = scale.r + scale.noise / 2  # exactly on a knot, neither piece would count
        curvature = 0.0 if loss.is_piecewise_linear else problem.pilot_loss.curvatures(beside, scale.margin).mean()
        for (k, t), softmax in zip(loss.smooth_maxima, sums.softmax, strict=True):
            mean = problem.mean_moment(softmax.moment) / softmax.total
            value += k * (sums.top + t * np.log(softmax.total))
            gradient = gradient - k * mean
            hessian = hessian + k / t * (
                problem.mean_gram(softmax.gram) / softmax.total - weight * np.outer(mean, mean)
            )
            slope += k * softmax.slopes / softmax.total / weight
            curvature += k / t * top_weight**2 / weight
        top = sums.top / top_weight if loss.maximum or loss.smooth_maxima else 0.0
        return cls(value, gradient, hessian, slope, curvature, top)

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value + self.slope + self.gradient.sum() + self.hessian.trace()))


class Rows(NamedTuple):
    """Rows of the subproblem with their duals, the sizes of their terms, and their rounding errors."""

    program: Program
    u: Array
    scale: Array
    noise: Array


class Penalty(NamedTuple):
    """The regulariser at the point: its value, and its smooth part's gradient in z with that gradient's rounding."""

    value: float
    gradient: Array
    noise: Array


class Subproblem(NamedTuple):
    """Its rows are the regulariser's, then the working set's."""

    rows: Rows
    working_set: WorkingSet | None
    penalty: Penalty
    newcomers: int  # the rows that the last step found wanting

    @classmethod
    def of(
        cls, problem: ScaledProblem, point: Point, sums: Fold, model: Quadratic, scale: ResidualScale, cusps: bool
    ) -> "Subproblem":
        k, parts, newcomers = problem.scaling.k, [], sums.crossed
        penalty = Penalty(0.0, np.zeros(k), np.zeros(k))
        if not problem.regulariser.is_empty:
            penalty = _penalty(problem, point.x)
            parts.append(_regulariser_rows(problem, point, penalty))
        folded = Program.empty(k)._replace(P=model.hessian, c=model.gradient)
        kept = WorkingSet.join(sums.kept + sums.worst) if sums.kept else None
        if kept is None:
            parts.append(Rows(folded, folded.b, folded.b, folded.b))
        else:
            u, known = point.duals.at(kept.keys, kept.u / problem.survey.rows.weight)
            if cusps:  # their heights have changed since they were solved
                is_off_cusp = (kept.parts == cusp_part(problem.row_loss)) & (np.abs(kept.b) > scale.margin)
                u = np.where(is_off_cusp, kept.u / problem.survey.rows.weight, u)
            parts.append(_kept_rows(problem, kept, folded, scale, u))
            if not problem.row_loss.is_sum:
                binding = (kept.parts >= first_bound(problem.row_loss)) & (parts[-1].program.b >= 0)
                newcomers += int(np.count_nonzero(binding & ~known))
        programs, *vectors = zip(*parts, strict=True)
        return cls(Rows(Program.stack(programs, k), *map(np.concatenate, vectors)), kept, penalty, newcomers)

    @property
    def program(self) -> Program:
        return self.rows.program

    @property
    def keys(self) -> Array:
        return NONE if self.working_set is None else self.working_set.keys

    def split(self, u: Array) -> Duals:
        first = len(u) - len(self.keys)
        return Duals(u[:first], self.keys, u[first:])


def require_room(rows: float, problem: ScaledProblem) -> None:
    what = f"Solving {rows:,.0f} rows together (those on or near a kink, or all with reduce=False)"
    require_memory(MATRIX_COPIES * rows * problem.scaling.k, what, "Use a smooth loss, or fewer rows or columns.")


def _penalty(problem: ScaledProblem, x: Array) -> Penalty:
    given, M, weight = problem.regulariser.program, problem.scaling.M, problem.survey.rows.weight
    noise = ROUNDING * (abs(given.P) @ np.abs(x)) @ abs(M) / weight
    return Penalty(given.value(x), (given.c + given.P @ x) @ M / weight, noise)


def _regulariser_rows(problem: ScaledProblem, point: Point, penalty: Penalty) -> Rows:
    given, scaling = problem.regulariser.program, problem.scaling
    terms = abs(given.A) @ np.abs(point.x) + np.abs(given.b)
    floor = np.minimum(OWN_FLOOR * scaling.own_terms, terms / OWN_FLOOR)
    scale = (terms + floor) * scaling.row_factors + NEGLIGIBLE * scaling.sizes[0]
    program = scaling.program._replace(c=penalty.gradient, b=(given.b - given.A @ point.x) * scaling.row_factors)
    noise = ROUNDING * given.by_cone(terms) * scaling.row_factors
    return Rows(program, point.duals.regulariser, given.by_cone(scale), noise)


def _kept_rows(problem: ScaledProblem, kept: WorkingSet, folded: Program, scale: ResidualScale, u: Array) -> Rows:
    loss, weight = problem.row_loss, problem.survey.rows.weight
    require_room(len(kept.b), problem)
    A = Block(kept.X, kept.b, None, 0).project(problem.scaling.seen)
    terms = abs(kept.X) @ scale.terms[1:] + (scale.terms[0] + problem.resolution)
    sizes = np.minimum(terms + np.abs(kept.b), scale.median)
    program = folded._replace(
        A=A, b=kept.b, lo=kept.lo / weight, hi=kept.hi / weight, smoothing=kept.smoothing * weight
    )
    if not loss.is_sum:
        A *= kept.gain[:, None]
        terms *= np.abs(kept.gain)
    if loss.maximum:  # maximum·t with ±w·r ≤ t; the last variable is the step in t from max|w·r|
        sides = kept.parts >= first_maximum(loss)
        top, cost = kept.b[sides].max(), loss.maximum * problem.survey.top_weight / weight
        program = program._replace(
            P=np.pad(program.P, (0, 1)),
            c=np.append(program.c, cost),
            A=np.column_stack([A, sides]),
            b=np.where(sides, kept.b - top, kept.b),
        )
        sizes, terms = np.where(sides, top, sizes), np.where(sides, terms + terms.max(), terms)
    return Rows(program, u, sizes, ROUNDING * (terms + np.abs(kept.b)))
