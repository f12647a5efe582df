"""From an iterate to a step: bring its subproblem to sizes near 1, and hand it to the solvers."""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.errors import NotConverged
from lossform.reductions.rows.failure import raise_if_proved
from lossform.reductions.rows.iterate import CANCELLING_DUALS, Iterate, regulariser_slope
from lossform.reductions.rows.working_set import Duals, Point
from lossform.solvers import dispatch, integers
from lossform.solvers.interface import Answer, Request
from lossform.solvers.kkt import Normalisers
from lossform.solvers.ties import merge_ties

FARTHEST_KINK = 1e4  # in units; a further one reaches the solver as if it were this far, and so no outlier's size does
LEAST_UNIT = 1e-3  # of y's spread, since a penalty can pull the fit away from a point that has no residuals
TEMPERATURES = 10  # over which Newton's model of a smooth maximum holds
LONGEST_REDUCED_STEP = 50.0  # in units; a longer one would cross the folded rows anyway
RESIDUAL_RANGE = (1e-4, 1.0)  # of the normalisers, in units: no solver resolves a row far finer than the others
TOUCHING = 1e4  # a cone's dual, above which the constraints may only touch


class Step(NamedTuple):
    z: Array
    duals: Duals
    error: float  # of the subproblem's solution
    unit: float

    def taken(self, iterate: Iterate, length: float = 1.0, snap: bool = True) -> Point:
        duals = self.duals.regulariser if snap and length == 1 else None
        return Point(iterate.problem.scaling.moved(iterate.x, length * self.z, duals), self.duals)


def expected_length(iterate: Iterate) -> float:
    """Of the step, in the units of y."""
    problem, model, loss, unit = iterate.problem, iterate.model, iterate.problem.row_loss, iterate.scale.unit
    if loss.smooth_maxima:
        unit = min(max(unit, model.top), TEMPERATURES * loss.smooth_maxima[0].temperature / problem.survey.top_weight)
    elif not (loss.plqs or loss.curves):
        unit = max(unit, model.top)
    unit = max(unit, iterate.infeasibility.max(initial=0.0))
    if model.curvature and (loss.by_tags or not loss.is_curved):  # the length of a Newton step
        unit = max(unit, np.sqrt(iterate.sums.squares / problem.survey.rows.weight) / model.curvature)
    if not (problem.regulariser.is_empty or loss.smooth_maxima):
        unit = max(unit, LEAST_UNIT * iterate.scale.spread)
    return unit


def dual_unit(iterate: Iterate, unit: float) -> float:
    problem, subproblem, slope = iterate.problem, iterate.subproblem, iterate.model.slope
    if problem.regulariser.has_loss:
        return regulariser_slope(problem, subproblem, unit) or 1.0
    if not slope:
        is_pulled = subproblem.rows.u.any() or not iterate.violation
        return (regulariser_slope(problem, subproblem, unit) if is_pulled else 0.0) or problem.slope_at(unit) or 1.0
    return slope if problem.regulariser.is_empty and not iterate.violation else max(slope, problem.slope_at(unit))


def solve_subproblem(
    iterate: Iterate, unit: float, hessian: Array | None = None, is_retry: bool = False
) -> Step | None:
    """Its solution, or the nearest thing to it; None if it has none. `hessian` is added to the folded rows' own."""
    problem, loss, options = iterate.problem, iterate.problem.row_loss, iterate.problem.options
    slope, is_complete = dual_unit(iterate, unit), is_whole(iterate)
    request, ties = merge_ties(_request(iterate, unit, slope, hessian))
    if is_retry and np.abs(request.u[request.program.in_cone()]).max(initial=0.0) > TOUCHING:
        request = request._replace(u=4 * request.u)  # there the duals must grow without end, and a start can help
    if not is_complete and iterate.rule.band is not None and loss.has_kinks and loss.is_sum:
        request = request._replace(longest_step=LONGEST_REDUCED_STEP)
    problem.effort.kept_rows = len(iterate.subproblem.keys)
    best = Answer(None, request.u, "")
    for count, answer in enumerate(dispatch.answers(request, problem.effort)):
        if answer.z is not None and (best.z is None or answer.error < best.error):
            best = answer
        if best.error <= options.tol or options.expired:
            break
        if answer.status.startswith("unbounded") and not is_complete:
            return None
        if not (count or is_retry):
            raise_if_proved(iterate, request.program, is_complete)
    if best.z is None:
        return None
    u = best.u if ties is None else ties.duals(best.u)
    return Step(unit * best.z, iterate.subproblem.split(slope * u), best.error, unit)


def search_integers(iterate: Iterate) -> tuple[Step, bool]:
    """The step to the best point that the search found, and whether the search finished."""
    problem, unit = iterate.problem, expected_length(iterate)
    request = _request(iterate, unit, dual_unit(iterate, unit), None)
    answer = integers.search(request, problem.effort)
    if answer.z is not None:
        return Step(unit * answer.z, iterate.subproblem.split(0 * answer.u), np.nan, unit), answer.status == "optimal"
    if not problem.options.expired:
        raise_if_proved(iterate, request.program, is_complete=True)
    stop = "before the time limit" if problem.options.expired else f"({problem.effort.status})"
    raise NotConverged(
        f"{problem.effort.solver} found no point that meets the integer constraints {stop}. "
        "Check that they can all hold, or allow it more time."
    )


def is_whole(iterate: Iterate) -> bool:
    """Whether no wider working set could change the subproblem."""
    return iterate.rule.band == np.inf or not len(iterate.subproblem.keys)


def _request(iterate: Iterate, unit: float, slope: float, hessian: Array | None) -> Request:
    program, scaling = iterate.subproblem.program, iterate.problem.scaling
    program = (program if hessian is None else program.with_quadratic(hessian)).in_units(unit, slope)
    if len(program.b) and not len(program.integer):
        program = program.with_kinks_within(FARTHEST_KINK)
    gradient = iterate.normalisers.gradient / slope
    if not iterate.model.slope or iterate.violation:  # the slopes here say nothing of those at the solution
        gradient[: scaling.k] += CANCELLING_DUALS * scaling.column_norms
    residual = program.by_cone((iterate.normalisers.residual / unit).clip(*RESIDUAL_RANGE))
    normalisers = Normalisers(residual, gradient, iterate.normalisers.dual_share)
    return Request(program, iterate.subproblem.rows.u / slope, normalisers, iterate.problem.options)
