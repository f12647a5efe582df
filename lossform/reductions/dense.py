"""The route for data with few enough columns to whiten: standardise the fit, and minimise it by row reduction."""

from collections.abc import Generator, Iterator

import numpy as np

from lossform.data.arrays import Array, require_memory
from lossform.data.survey import Survey
from lossform.reductions.candidate import Candidate, Hessian, Start
from lossform.reductions.identification import unidentified_in
from lossform.reductions.rows.fixed_point import fixed_point
from lossform.reductions.rows.lifting import can_lift, lifted
from lossform.reductions.rows.minimise import first_guess, minimise
from lossform.reductions.rows.proposal import Proposal
from lossform.reductions.rows.scaled import DRIFT, ROUNDING, ScaledProblem, standardise
from lossform.result import Effort
from lossform.solvers.interface import Options
from lossform.terms.declaration import Declaration

SQUARE_MATRICES = 12  # of p × p numbers, that a fit holds at once
MOST_RESCALINGS = 12
MISSCALED = 10  # the magnification of the cones' errors, above which another scale does better than another step
NOISE = 1e-4  # of its expected size, below which a coefficient of a failed fit may be only noise
HEADROOM = 10  # the cap on a coefficient, over its last value


def require_columns(p: int, remedy: str) -> None:
    require_memory(SQUARE_MATRICES * p**2, f"A fit of {p:,} columns at once", remedy)


def dense_candidates(
    declared: Declaration, survey: Survey, options: Options, effort: Effort, start: Start | None = None
) -> Iterator[Candidate]:
    """First in the data's own units. While the caller asks for more: with any powers scaled for the point just
    found; and last, in lifted coordinates."""
    loss = declared.row_loss
    compile_loss = loss is None or (loss.is_curved and not (options.reduce or options.is_native))
    problem = standardise(declared, survey, options, effort, compile_loss)
    for count in range(MOST_RESCALINGS):
        near = yield from _candidates(problem, start)
        if options.expired or len(problem.scaling.program.integer):
            return
        if near is None or (count and problem.regulariser.magnification(near) <= MISSCALED):
            break
        cap, start = HEADROOM * np.abs(near[1 : declared.m.p + 1]), None
        problem = standardise(declared, survey, options, effort, compile_loss, cap, near)
    if can_lift(problem):
        yield from _candidates(lifted(problem), None)
        if survey.shape.null.size:
            yield from _candidates(problem, None, may_drift=True)


def _candidates(
    problem: ScaledProblem, start: Start | None, may_drift: bool = False
) -> Generator[Candidate, None, Array | None]:
    """Returns the point to scale any powers for. It stops early if they were scaled for one of another size."""
    regulariser, point = problem.regulariser, first_guess(problem, start and start.theta)
    if regulariser.declared.loss.needs_scale:
        proposals = fixed_point(problem, point)
    else:
        proposals = minimise(problem, point, start is not None, _usable_hessian(problem, start))
    near = None
    for proposal in proposals:
        if not may_drift and _has_drifted(proposal) and can_lift(problem) and not problem.options.expired:
            break  # lifted steps pay for their drift
        for solution in proposal.solutions():
            unidentified = unidentified_in(problem.survey, regulariser, solution.duals)
            yield Candidate(solution, problem.effort, unidentified, proposal.is_finished, _hessian(proposal))
        if regulariser.has_powers and problem.scaling.links is None:
            near = regulariser.raised(proposal.point.x, NOISE * problem.scaling.sizes[1 : regulariser.d])
            if regulariser.magnification(near) > MISSCALED:
                break
    return near


def _has_drifted(proposal: Proposal) -> bool:
    """Whether it lies so far along what the data cannot see that its rounding blurs the user's residuals."""
    problem, scale = proposal.iterate.problem, proposal.iterate.scale
    if not problem.survey.shape.null.size:
        return False
    theta, survey = np.abs(proposal.point.x[: problem.regulariser.d]), problem.survey
    offsets = problem.column_scales[1:] - 2 * problem.scaling.design_norms[1:]
    size = theta[0] + offsets @ theta[1:] + 2 * np.median(abs(survey.pilot.whole.X) @ theta[1:])
    return size > DRIFT * (scale.spread + scale.median) and ROUNDING * size > problem.options.tol * scale.median


def _hessian(proposal: Proposal) -> Hessian | None:
    problem = proposal.iterate.problem
    is_exact = problem.row_loss.is_quadratic and problem.options.reduce
    matrix = proposal.iterate.model.hessian if is_exact else proposal.hessian
    return None if matrix is None else Hessian(matrix, problem.scaling.seen, problem.row_loss)


def _usable_hessian(problem: ScaledProblem, start: Start | None) -> Array | None:
    """That of a quadratic loss must be its own. Any other only starts the quasi-Newton steps."""
    if start is None or start.hessian is None or not np.array_equal(start.hessian.basis, problem.scaling.seen):
        return None
    is_other = problem.row_loss.is_quadratic and start.hessian.loss != problem.row_loss
    return None if is_other else start.hessian.matrix
