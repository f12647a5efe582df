"""Programs with integer variables. One search must do, since no optimality check can follow it."""

import numpy as np

from lossform.data.arrays import Array
from lossform.result import Effort
from lossform.solvers import dispatch
from lossform.solvers.interface import Answer, Request
from lossform.terms.cones import infeasibility
from lossform.terms.program import Program

FAR = 1e3  # in units of the residuals: the loss of a row this far out would swamp a solver's tolerances
SLACK = 1e-5  # ten times the feasibility and integrality tolerance of HiGHS and SCIP


def search(request: Request, effort: Effort) -> Answer:
    """The best feasible point found. Its status is "optimal" only if the search finished.

    A far row is replaced by the line that its loss follows out there. That line never exceeds the loss, so a
    solution at which the two agree solves the program itself.
    """
    program = request.program
    slopes = np.where(program.b > 0, program.hi, program.lo)
    far = np.isfinite(slopes) & (slopes != 0) & (_past_knot(program, program.b, slopes) > FAR)
    if far.any():
        answer = _search(request._replace(program=_linearised(program, far, slopes)), effort)
        if answer.z is not None and (_past_knot(program, program.centred(answer.z).b, slopes)[far] >= 0).all():
            return answer
    return _search(request, effort)


def _past_knot(program: Program, r: Array, slopes: Array) -> Array:
    """How far each residual lies along the straight piece that has this slope."""
    return np.sign(slopes) * (r - program.smoothing * slopes)


def _linearised(program: Program, rows: Array, slopes: Array) -> Program:
    b, lo, hi = (np.where(rows, 0.0, values) for values in (program.b, program.lo, program.hi))
    return program._replace(c=program.c - np.where(rows, slopes, 0.0) @ program.A, b=b, lo=lo, hi=hi)


def _search(request: Request, effort: Effort) -> Answer:
    answer = next(dispatch.answers(request, effort))
    if answer.z is None or _is_feasible(request.program, answer.z):
        return answer
    return answer._replace(z=None)  # at its time limit, HiGHS hands back a vector even if it has found none


def _is_feasible(program: Program, z: Array) -> bool:
    counts = z[program.integer] / program.grain
    sizes = 1 + np.abs(program.b) + abs(program.A) @ np.abs(z)
    is_whole = np.abs(counts - counts.round()).max() <= SLACK
    return bool(
        is_whole and (infeasibility(program, program.b - program.A @ z) <= SLACK * program.by_cone(sizes)).all()
    )
