"""Judging an answer that came from elsewhere. A solve supplies the evidence; the verdict is the certificate's."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lossform.certificate.optimality import Certificate, certify
from lossform.certificate.rounding import ResidualErrors, noticeable_changes
from lossform.certificate.rows import Loss
from lossform.certificate.witness import RowDuals, Solution
from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import TINY, Array, weighted_median
from lossform.engine.problem import Problem
from lossform.engine.report import report
from lossform.engine.solve import solve
from lossform.reductions.candidate import Candidate
from lossform.reductions.identification import unidentified_in
from lossform.reductions.scaling import row_factors
from lossform.result import Effort, Fit
from lossform.solvers.interface import Options, Request
from lossform.solvers.polish import polish

ELASTIC = 1e-9  # the smoothing of the constraints while own variables are fitted to an answer that may break them


@np.errstate(all="ignore")
def check(problem: Problem, theta: Array, tol: float, best: Solution | None = None) -> Certificate:
    """The best verdict that any of the evidence gives. `best` is the optimum, if it is known."""
    if problem.terms.loss.needs_scale:
        problem = problem.with_terms(problem.terms._replace(loss=problem.terms.loss.at_scale(_median(problem, theta))))
    best = best or solve(problem, Options()).candidate.solution
    verdicts = [given := _judged(best, theta, tol)]
    if not given.passed:
        for near, distance in _with_exact_zeros(best, theta, tol):
            verdict = _judged(best, near, tol)
            verdicts.append(_at_distance(given, verdict, distance, has_penalty=bool(problem.declared.costs)))
    return replace(min(verdicts, key=_rank), residuals=problem.in_users_terms(given.residuals))


def _judged(best: Solution, theta: Array, tol: float) -> Certificate:
    return min((certify(solution, tol) for solution in _evidence(best, theta, tol)), key=_rank)


def _rank(verdict: Certificate) -> tuple[float, float]:
    """The larger of its two errors; of equals, the more feasible."""
    return max(verdict.gap, verdict.violation), verdict.violation


def _with_exact_zeros(best: Solution, theta: Array, tol: float) -> Iterator[tuple[Array, float]]:
    """Beside its own size, any number is far from 0. So these points have exact zeros where θ has nearly so: in the
    residuals, if the optimum fits exactly; and in the coefficients. Each comes with its relative distance from θ.

    A coefficient is measured against the one that would move a prediction by a typical residual; if its column is all
    0, against the largest coefficient.
    """
    data = best.regulariser.data
    errors = ResidualErrors.of(data, best.x[: len(theta)], tol, is_sampled=True)
    sizes = noticeable_changes(data, errors, otherwise=np.abs(theta[1:]).max(initial=TINY))
    if errors.is_exact:
        yield best.theta, float(np.abs((data.from_user(theta) - data.from_user(best.theta)) / sizes).max())
    moves = np.abs(theta) / sizes
    choices = [(theta != 0) & is_zero for is_zero in (best.theta == 0, moves <= np.sqrt(tol))]
    for chosen in np.unique(choices, axis=0):
        if chosen.any() and not best.regulariser.is_empty:
            near = np.where(chosen, 0.0, theta)
            if not chosen[0]:  # the intercept takes up the columns' offsets
                near[0] += data.origin[1:] @ (theta - near)[1:]
            yield near, float(moves[chosen].max())


def _at_distance(given: Certificate, near: Certificate, distance: float, has_penalty: bool) -> Certificate:
    """The verdict on an answer, from that on a point at this relative distance. A penalty can make a short one dear."""
    change = abs(given.objective - near.objective) / (abs(near.objective) + TINY) if has_penalty else 0.0
    errors = {**near.errors, "the distance to exact zeros": max(distance, change)}
    return replace(given, errors=errors, violation=max(near.violation, min(given.violation, distance)))


@np.errstate(all="ignore")
def evaluate(problem: Problem, theta: Array) -> Fit:
    """The user's θ as a fit, with its residuals and objective but no claim that it minimises anything."""
    loss = problem.declared.loss
    loss = loss.at_scale(_median(problem, theta)) if loss.needs_scale else loss
    declared = replace(problem.declared, loss=loss, rules=())
    data = problem.survey
    regulariser = Regulariser.of(declared, data, has_loss=declared.row_loss is None, allow_curves=True)
    x = np.pad(data.from_user(theta), (0, len(regulariser.program.c) - len(theta)))
    solution = Solution(
        loss, declared.within_bounds(declared.row_loss), regulariser, theta, x, 0 * regulariser.program.b
    )
    unidentified = unidentified_in(data, regulariser, solution.duals)
    fit = report(problem, Candidate(solution, Effort(), unidentified), certify(solution, Options().tol), "estimate")
    objective = np.nan if fit.variables else fit.objective  # the user's own variables have no values here
    return replace(fit, objective=objective, violation=0.0, variables={})


def _median(problem: Problem, theta: Array) -> float:
    rows = problem.rows
    sizes = np.abs(np.asarray(rows.rowwise(lambda block: block.residuals(theta))))
    return weighted_median(sizes, None if rows.w is None else np.asarray(rows.rowwise(lambda block: block.weights)))


def _evidence(best: Solution, theta: Array, tol: float) -> Iterator[Solution]:
    """The optimum's duals for the rows that it lists, or for all; with its own variables, or ones refitted to θ."""
    regulariser, data = best.regulariser, best.regulariser.data
    x = np.append(data.from_user(theta), best.x[len(theta) :])
    points = [x, _completed(best, x)] if len(x) > len(theta) else [x]
    duals = [best.row_duals] if data.rows.lazy else [best.row_duals, *_listed(best, x[: len(theta)], tol)]
    for point in points:
        point = regulariser.with_norms(point)
        point[0] = best.x[0]  # the certificate takes this intercept only if it is the answer's, to rounding
        yield from (best._replace(theta=theta, x=point, row_duals=rows) for rows in duals)


def _listed(solution: Solution, answer: Array, tol: float) -> Iterator[RowDuals]:
    """The duals of all rows: as they are, and moved to the nearest that are valid at the answer."""
    rows, given, theta = solution.regulariser.data.rows, solution.row_duals, solution.x[: solution.regulariser.d]
    loss = Loss.at(solution.row_loss, rows, theta)
    of_loss = rows.rowwise(lambda block: loss.on(block).slopes(block.w, block.residuals(theta)))
    of_maximum, of_bounds = np.zeros(rows.n), np.zeros((len(solution.row_loss.bounds), rows.n))
    if len(given.rows):
        of_loss[given.rows], of_maximum[given.rows] = given.of_loss, given.of_maximum
        of_bounds[:, given.rows] = given.of_bounds
    yield RowDuals(np.arange(rows.n), of_loss, of_maximum, of_bounds)
    r = rows.rowwise(lambda block: block.residuals(answer))
    near, loss = tol / 2 * np.median(np.abs(r)), Loss.at(solution.row_loss.on(rows.tags), rows, answer)
    nearest = of_loss.clip(loss.slopes(rows.w, r - near), loss.slopes(rows.w, r + near))
    yield RowDuals(np.arange(rows.n), nearest, of_maximum, of_bounds)


def _completed(best: Solution, x: Array) -> Array:
    """x with the regulariser's own variables at their least cost for this θ."""
    given, d = best.regulariser.program.centred(x), best.regulariser.d
    program = given._replace(P=given.P[d:, d:], c=given.c[d:], A=given.A[:, d:])
    factors = row_factors(program, 1.0)
    unit = np.abs(x[d:]).max() or np.abs(program.b * factors).max() or 1.0
    dual_unit = np.abs(best.duals / factors).max() or 1.0
    program = program.with_rows_scaled(factors).in_units(unit, dual_unit)
    request = Request.of(program._replace(smoothing=program.smoothing + ELASTIC), Options())
    step = polish(request, np.zeros(len(x) - d), best.duals / factors / dual_unit, 1.0).z
    return x if step is None else np.append(x[:d], x[d:] + unit * step)
