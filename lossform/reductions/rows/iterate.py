"""One pass at a point, and what follows from it: the subproblem there, and the loop's own estimate of the error."""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import TINY, Array, weighted_median
from lossform.reductions.rows.fold import Fold, Plan, Rule, fold
from lossform.reductions.rows.scaled import ROUNDING, ResidualScale, ScaledProblem
from lossform.reductions.rows.subproblem import Quadratic, Subproblem
from lossform.reductions.rows.working_set import Point
from lossform.solvers.kkt import Normalisers, kkt_residuals
from lossform.terms.cones import infeasibility

LEAST_TOL = 1e-15  # the rounding allowances are divided by the tolerance
EXACT_FIT = 100  # roundings, within which the residuals are all 0
WELL_RESOLVED = 1e6  # roundings, above which the residuals have digits to spare
WEAK_DATA = 1e-4  # in an exact fit only the regulariser decides, however small it is beside the loss's slopes
CANCELLING_DUALS = 1e-3  # the duals of constraints can grow and cancel, so only this share of them counts
OBJECTIVE_ROUNDING = 1e-12  # of a sum over many rows
MOST_SENT = 10_000  # residuals near the median that a Dask task may send on
FEASIBLE = 1e-9  # a violation that no longer matters when two points are compared


class TooManyCrossings(Exception):
    """The step crossed the breaks of more folded rows than the working set could take in."""


class Iterate(NamedTuple):
    problem: ScaledProblem
    point: Point
    rule: Rule
    sums: Fold
    scale: ResidualScale
    model: Quadratic
    subproblem: Subproblem
    normalisers: Normalisers
    infeasibility: Array  # of each of the subproblem's rows
    gap: float
    violation: float

    @property
    def x(self) -> Array:
        return self.point.x

    @property
    def theta(self) -> Array:
        return self.x[: self.problem.regulariser.d]

    @property
    def objective(self) -> float:
        return self.model.value + self.subproblem.penalty.value

    @property
    def objective_rounding(self) -> float:
        terms = abs(self.model.value) + abs(self.subproblem.penalty.value)
        return OBJECTIVE_ROUNDING * terms + self.scale.noise * self.model.slope * self.problem.survey.rows.weight

    @property
    def has_converged(self) -> bool:
        return max(self.gap, self.violation) <= self.problem.options.tol

    @property
    def rank(self) -> tuple[float, float]:
        """The best iterate is the most feasible; of feasible ones, the lowest."""
        return max(self.violation, FEASIBLE), self.objective

    def median(self) -> float:
        """The weighted median of |r|, or NaN if the problem's window missed it."""
        sizes, *weights = np.concatenate(self.sums.inside, axis=1)
        above = self.problem.survey.rows.weight - self.sums.below - (weights[0].sum() if weights else len(sizes))
        return weighted_median(sizes, weights[0] if weights else None, self.sums.below, above)

    def with_gradient_added(self, change: Array) -> "Iterate":
        """To that of the folded rows."""
        rows = self.subproblem.rows
        c = rows.program.c + np.pad(change, (0, len(rows.program.c) - len(change)))
        subproblem = self.subproblem._replace(rows=rows._replace(program=rows.program._replace(c=c)))
        return self._replace(model=self.model._replace(gradient=self.model.gradient + change), subproblem=subproblem)


def evaluate(problem: ScaledProblem, point: Point, rule: Rule, hessian: Array | None = None) -> Iterate | None:
    """None if the loss overflows there. `hessian` stands in for the folded rows' own."""
    rows, scale = problem.survey.rows, ResidualScale.at(problem, point.x)
    plan = Plan(
        loss=problem.row_loss,
        theta=point.x[: rows.p + 1],
        rule=rule,
        margin=scale.margin,
        hessian=hessian is None,
        whiten=problem.whiten,
        top_weight=problem.survey.top_weight,
        window=problem.window,
        most_inside=MOST_SENT if rows.lazy else np.inf,
    )
    sums = fold(rows, plan)
    problem.effort.passes += 1
    if sums.not_finite:
        rows.check()
    if sums.crossed > rule.most_crossings:
        raise TooManyCrossings
    model = Quadratic.of(problem, sums, scale, problem.mean_gram(sums.hessian) if hessian is None else hessian)
    if not model.is_finite:
        return None
    subproblem = Subproblem.of(problem, point, sums, model, scale, rule.cusps)
    sums.kept = []  # the subproblem holds the one copy that is needed

    slope = model.slope or _slope_where_flat(problem, subproblem, scale)
    normalisers, program = _normalisers(problem, subproblem, model, scale, slope), subproblem.program
    residuals = kkt_residuals(program, subproblem.rows.u, normalisers.residual, slope, polished=True)
    broken_by, violation = np.empty(0), 0.0
    if problem.row_loss.bounds or not problem.regulariser.is_empty:
        broken_by = infeasibility(program, program.b)
        violation = float((broken_by / normalisers.residual).max(initial=0.0))
    point = Point(point.x, subproblem.split(subproblem.rows.u))
    gap = residuals.worst(program, normalisers)
    return Iterate(problem, point, rule, sums, scale, model, subproblem, normalisers, broken_by, gap, violation)


def is_exact_fit(problem: ScaledProblem, model: Quadratic, scale: ResidualScale) -> bool:
    """Whether the row loss is 0, to the rounding of the residuals."""
    return abs(model.value) <= EXACT_FIT * scale.noise * model.slope * problem.survey.rows.weight


def regulariser_slope(problem: ScaledProblem, subproblem: Subproblem, unit: float) -> float:
    """The size of its slopes: all there is to go by, if the loss is flat here or is compiled with it."""
    program = problem.scaling.program
    slopes = np.abs(subproblem.penalty.gradient).sum() + program.largest_slopes().sum()
    over_a_step = unit * program.P.diagonal().sum()
    if not problem.regulariser.has_loss:
        return float(max(slopes, CANCELLING_DUALS * over_a_step))
    return float(slopes + over_a_step) / max(len(program.c) - problem.scaling.k, 1)  # each row has a few variables


def _slope_where_flat(problem: ScaledProblem, subproblem: Subproblem, scale: ResidualScale) -> float:
    usual = problem.slope_at(scale.spread)
    return min(regulariser_slope(problem, subproblem, scale.unit), usual or np.inf) or usual or 1.0


def _normalisers(
    problem: ScaledProblem, subproblem: Subproblem, model: Quadratic, scale: ResidualScale, slope: float
) -> Normalisers:
    """The sizes of the terms of each residual and of each entry of the gradient, and their rounding over tol."""
    scaling, regulariser, k = problem.scaling, problem.regulariser, problem.scaling.k
    tol, norms = max(problem.options.tol, LEAST_TOL), scaling.column_norms
    gradient, share = np.abs(subproblem.program.c) + TINY, np.ones(len(subproblem.program.c))

    # θ: the data's slopes, and what rounding in the residuals and in the change of coordinates does to them.
    noise = model.curvature * ROUNDING * (scaling.cross_norms @ scale.terms + norms * problem.resolution)
    if scale.median > WELL_RESOLVED * scale.noise:  # then rounding cannot excuse a point that is far out
        noise = np.minimum(noise, WEAK_DATA * slope * norms)
    noise += ROUNDING * slope * scaling.cancellation
    if not model.slope:  # a flat loss leaves a ridge free to reach 0, which is exact only to the rounding of y
        noise += EXACT_FIT * ROUNDING * scale.spread * scaling.program.P.diagonal()[:k]
    if regulariser.has_loss:
        gradient[:k] += noise / tol
    else:
        is_exact = not regulariser.is_empty and is_exact_fit(problem, model, scale)
        gradient[:k] = model.slope * (WEAK_DATA if is_exact else 1.0) * norms + noise / tol + TINY
        share[:k] = CANCELLING_DUALS

    # The regulariser's own variables: less than any gradient of the data, or than any cost that may fall for ever.
    least = max(slope, model.curvature * scale.noise) * norms[norms > 0].min(initial=WEAK_DATA / 10) / 10
    costs = np.abs(scaling.program.c[k:])
    gradient[k:] += costs[costs > 0].min(initial=least) if regulariser.may_fall else least
    penalty = subproblem.penalty
    gradient[: len(penalty.noise)] += np.abs(penalty.gradient) + penalty.noise / tol
    return Normalisers(subproblem.rows.scale + subproblem.rows.noise / tol, gradient, share)
