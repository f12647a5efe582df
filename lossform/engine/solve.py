"""One fit, from start to end: to a certified `Fit`, or to an error that explains itself."""

from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from lossform.certificate.optimality import Certificate
from lossform.data.threads import ONE_THREAD, own_threads
from lossform.engine import route
from lossform.engine.explain import explain_infeasible, explain_stall, explain_unbounded, explain_unsupported
from lossform.engine.many import fit_small
from lossform.engine.problem import Problem
from lossform.engine.report import report
from lossform.errors import Infeasible, NotConverged, Unbounded
from lossform.reductions.candidate import Candidate, Start, first_certified
from lossform.result import Fit
from lossform.solvers.interface import Options, Unsupported
from lossform.terms.declaration import Declaration


class Outcome(NamedTuple):
    fit: Fit
    candidate: Candidate


def fit(problem: Problem, options: Options = Options(), theta: np.ndarray | None = None) -> Fit:
    """`theta` is the user's θ of a fit to a similar model."""
    return fit_from(problem, options, None if theta is None else Start(theta))[0]


def fit_from(problem: Problem, options: Options, start: Start | None) -> tuple[Fit, Start]:
    """The fit, and a start for a similar model on the same data."""
    started = perf_counter()
    if (small := fit_small(problem, options)) is not None:
        small.effort.solve_seconds = perf_counter() - started
        route.logger.info("route %s", small.effort.route)
        route.logger.info("optimal, with gap %.1e and violation %.1e", small.gap, small.violation)
        return small, Start(small.theta)
    found, candidate = solve(problem, options, start)
    return found, Start(found.theta, candidate.hessian, candidate.solution.row_duals)


def solve(problem: Problem, options: Options, start: Start | None = None) -> Outcome:
    try:
        found = _attempt(problem, options, start)
    except Unsupported:
        raise explain_unsupported(problem.declared, options) from None
    except Infeasible:
        raise _infeasible(problem, options) from None
    except Unbounded:
        if _constraints_conflict(problem, options):  # then there is no point to fall from
            raise _infeasible(problem, options) from None
        raise explain_unbounded(problem.declared, partial(_raises, Unbounded, problem, options)) from None

    if found and (status := _status(*found, options)):
        route.logger.info("%s, with gap %.1e and violation %.1e", status, found[1].gap, found[1].violation)
        return Outcome(report(problem, *found, status), found[0])
    if not options.expired and _constraints_conflict(problem, options):
        raise _infeasible(problem, options)
    raise NotConverged(
        explain_stall(problem.declared, options, found), found and report(problem, *found, "not_converged")
    )


def _status(candidate: Candidate, certificate: Certificate, options: Options) -> str | None:
    if candidate.has_integers and candidate.is_finished:
        return "unchecked"
    if certificate.passed and not candidate.has_integers:
        return "optimal"
    return "time_limit" if options.expired else None


def _attempt(problem: Problem, options: Options, start: Start | None) -> tuple[Candidate, Certificate] | None:
    n, p = problem.rows.n, problem.rows.p
    threads = nullcontext() if n * p < ONE_THREAD else own_threads(min(p, n // 2))
    with threads, np.errstate(all="ignore"):
        return first_certified(route.candidates(problem, options, start), options.tol)


def _infeasible(problem: Problem, options: Options) -> Infeasible:
    return explain_infeasible(problem.declared, partial(_raises, Infeasible, problem, options))


def _constraints_conflict(problem: Problem, options: Options) -> bool:
    """Rows that only define a cost can mislead a proof of infeasibility, so this looks for one without them."""
    alone = problem.declared.constraints_alone()
    return bool(alone.rules) and _raises(Infeasible, problem, options, alone)


def _raises(error: type[Exception], problem: Problem, options: Options, declared: Declaration) -> bool:
    try:
        _attempt(problem.with_declaration(declared), Options(deadline=options.deadline), None)
    except (Infeasible, Unbounded, Unsupported, NotConverged) as found:
        return isinstance(found, error)
    return False
