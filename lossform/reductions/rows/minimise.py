"""The way to a scaled problem's solution: a first guess, a fit to a sample, quasi-Newton steps, the exact loop."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from lossform.data.arrays import Array
from lossform.reductions.rows.damped import damped_steps, suits_damped_steps
from lossform.reductions.rows.failure import may_fall
from lossform.reductions.rows.fold import Rule
from lossform.reductions.rows.iterate import evaluate
from lossform.reductions.rows.loop import working_set_loop
from lossform.reductions.rows.proposal import Proposal
from lossform.reductions.rows.quasi_newton import quasi_newton, suits_quasi_newton
from lossform.reductions.rows.scaled import ResidualScale, ScaledProblem
from lossform.reductions.rows.screening import Screening
from lossform.reductions.rows.step import FARTHEST_KINK, expected_length, search_integers, solve_subproblem
from lossform.reductions.rows.working_set import Duals, Point
from lossform.result import Effort
from lossform.solvers.interface import Options
from lossform.terms.row_loss import RowLoss

T = TypeVar("T")

CLIP = 10  # spreads of y, beyond which a response does not pull the first guess
MOST_ROUGH_SOLVES = 6
ON_KINK, TIED_SHARE = 1e-3, 0.25  # in spreads of y, within which a rough fit leaves a row that is on a kink
SHIFTS, SHIFT_ROWS = np.sort(np.append(0.0, np.outer(2.0 ** np.arange(-30, 40), [1, -1]))), 100
COLD = 30  # temperatures in the largest residual, above which a smooth maximum starts from the sharp one's fit


def minimise(
    problem: ScaledProblem, start: Point, is_warm: bool = False, hessian: Array | None = None
) -> Iterator[Proposal]:
    """Yields each point that may be the solution. `is_warm` says that the start is as good as a fit to the sample."""
    loss = problem.row_loss
    if len(problem.scaling.program.integer):
        yield from _integer_fit(problem, start)
        return
    if (
        loss.is_curved and not loss.by_tags and may_fall(problem)
    ):  # Newton's method cannot tell far from endless, but this raises
        settled(minimise(_natively(problem, loss.asymptote()), start))
    is_cold = loss.smooth_maxima and not is_warm and _is_cold(problem, start)
    if is_cold and (sharp := settled(working_set_loop(_natively(problem, loss.sharpened()), start))):
        start = start._replace(x=sharp.point.x)
        if max(term.temperature for term in loss.smooth_maxima) <= problem.options.tol * sharp.iterate.sums.top:
            yield sharp._replace(row_loss=loss)
    if suits_quasi_newton(problem):
        start = start if is_warm else fit_to_sample(problem, start)
        if vertex := _tied_vertex(problem, start):
            start = vertex
        elif near := (yield from quasi_newton(problem, start, hessian)):
            start = _nearest(near)
    yield from working_set_loop(problem, start, hessian if loss.is_quadratic and problem.options.reduce else None)


def settled(proposals: Iterator[Proposal]) -> Proposal | None:
    """The first point that has had its own pass: one that has converged, or else the best."""
    return next((proposal for proposal in proposals if proposal.is_evaluated), None)


def first_guess(problem: ScaledProblem, theta: Array | None = None) -> Point:
    """The user's θ; else least squares on the pilot, with y clipped so that no outlier can carry it far."""
    survey, scaling, regulariser, d = problem.survey, problem.scaling, problem.regulariser, problem.regulariser.d
    x, has_intercept = np.zeros(len(regulariser.program.c)), regulariser.declared.m.has_intercept
    duals = np.zeros(len(scaling.program.b))
    if theta is None:
        block, levels = survey.pilot.whole, survey.levels
        x[0] = levels.middle if has_intercept else 0.0
        if survey.pilot.n > 2 * d and scaling.links is None:
            r = block.y.clip(levels.middle - CLIP * levels.spread, levels.middle + CLIP * levels.spread) - x[0]
            x[:d] += scaling.seen @ (block.moment(block.weigh(r)) @ scaling.seen) / survey.pilot.weight
        if has_intercept and problem.row_loss.by_tags and problem.row_loss.is_curved:
            x[0] += _best_shift(problem, block.residuals(x[:d]))
        return Point(x, Duals(duals))
    x[:d] = survey.from_user(theta)
    x[0] = x[0] if has_intercept else 0.0
    if regulariser.is_empty:  # no step could undo a part that the data cannot see
        return Point(survey.shape.seen(x) if survey.shape.null.size else x, Duals(duals))
    r, lo, hi = regulariser.program.centred(x).b, scaling.program.lo, scaling.program.hi
    return Point(
        x, Duals(np.where(np.isfinite(hi - lo) & (r != 0), np.where(r > 0, hi, lo), 0.0))
    )  # a penalty's slopes


def _best_shift(problem: ScaledProblem, r: Array) -> float:
    """Of the intercept, among powers of two. It brings a loss such as exp(f) − y·f to its scale, or into its domain."""
    few = slice(None, None, -(-len(r) // SHIFT_ROWS))
    block, shifts = problem.survey.pilot.whole.take(few), problem.survey.levels.spread * SHIFTS
    totals = problem.row_loss.on(block.tags).values(r[few] - shifts[:, None]) @ block.weights
    totals = np.where(np.isfinite(totals), totals, np.inf)
    falls_for_ever = totals.min() >= min(totals[0], totals[-1])
    return 0.0 if falls_for_ever else float(shifts[totals.argmin()])


def fit_to_sample(problem: ScaledProblem, start: Point) -> Point:
    """Recursively, from a fit to the sample's own sample."""
    coarse = problem.on_sample()
    if suits_quasi_newton(coarse):
        start = fit_to_sample(coarse, start)
        if _is_tied(coarse, start):
            return start
        found = returned(quasi_newton(coarse, start))
        return (_nearest(found) if found and not _may_have_no_minimum(coarse, found) else start).without_rows()
    if coarse.row_loss.is_curved or coarse.scaling.links is not None:
        found = settled(working_set_loop(coarse, start))
        return (found.point if found and not _may_have_no_minimum(coarse, found) else start).without_rows()
    return _rough_fit(coarse, start)


def _may_have_no_minimum(problem: ScaledProblem, end: Proposal) -> bool:
    """A sample can be separable where all the rows are not. Its fit then runs off, and is no start for theirs."""
    return bool(problem.row_loss.by_tags and problem.row_loss.is_curved and not end.is_finished)


def _is_tied(problem: ScaledProblem, point: Point) -> bool:
    """Whether a large share of the rows lie on a kink. The objective is then a sharp cone, and has no Hessian."""
    if not (problem.row_loss.has_kinks and problem.row_loss.is_sum):
        return False
    survey, kinks = problem.survey, [plq for plq in problem.pilot_loss.plqs if plq.is_kink]
    r = survey.pilot.whole.residuals(point.x[: problem.regulariser.d])
    distances = np.min([np.abs(kink.distance(r)) for kink in kinks], axis=0)
    return bool(
        np.count_nonzero(distances < ON_KINK * survey.levels.spread) > max(TIED_SHARE * len(r), 3 * survey.rows.p)
    )


def _tied_vertex(problem: ScaledProblem, point: Point) -> Point | None:
    """The tip of that cone, exactly, from the pilot sample."""
    if not _is_tied(problem, point):
        return None
    pilot = replace(problem.survey, rows=problem.survey.pilot, sample=problem.survey.pilot)
    small = replace(
        problem, survey=pilot, options=Options(reduce=False, deadline=problem.options.deadline), effort=Effort()
    )
    found = settled(working_set_loop(small, point))
    return found.point.without_rows() if found and _is_tied(problem, found.point) else None


def _nearest(end: Proposal) -> Point:
    """Where the quasi-Newton steps ended or, if they gave up, where damped steps lead from there."""
    gave_up = not end.is_finished and suits_damped_steps(end.iterate.problem)
    return damped_steps(end.iterate) if gave_up else end.point


def returned(steps: Generator[Proposal, None, T]) -> T:
    """What the steps return. Anything that they propose on the way is passed over."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def _rough_fit(problem: ScaledProblem, point: Point) -> Point:
    """A rough solve is good to a fraction of its step, so repeat it while the residuals collapse."""
    least_unit = 0.0
    for _ in range(MOST_ROUGH_SOLVES):
        if (iterate := evaluate(problem, point, Rule(band=np.inf))) is None:
            break
        unit = max(expected_length(iterate), least_unit)
        if (step := solve_subproblem(iterate, unit)) is None:
            break
        point, length = step.taken(iterate).without_rows(), np.abs(step.z).max()
        least_unit = length if length > FARTHEST_KINK / 100 * unit else 0.0
        if not least_unit and ResidualScale.at(problem, point.x).unit > unit / 10:
            break
    return point


def _integer_fit(problem: ScaledProblem, start: Point) -> Iterator[Proposal]:
    screening = Screening.of(problem)
    if (iterate := screening.subproblem_pass(start)) is not None:
        step, is_finished = search_integers(iterate)
        if (found := screening.subproblem_pass(step.taken(iterate, snap=False))) is not None:
            yield Proposal.at(found, is_finished)


def _natively(problem: ScaledProblem, loss: RowLoss) -> ScaledProblem:
    return replace(problem, row_loss=loss, options=Options(deadline=problem.options.deadline))


def _is_cold(problem: ScaledProblem, start: Point) -> bool:
    largest = ResidualScale.at(problem, start.x).sizes[-1] * problem.survey.top_weight
    return COLD * min(term.temperature for term in problem.row_loss.smooth_maxima) <= largest
