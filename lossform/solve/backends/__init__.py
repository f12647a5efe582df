"""The backends behind one interface: a function from a `Request` to an `Answer`."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from time import perf_counter

import cvxpy as cp
import numpy as np

from lossform.result import Effort
from lossform.solve.backends import external, native
from lossform.solve.polish import polish
from lossform.solve.request import Answer, Request, Unsupported

BACKENDS: dict[str, Callable[[Request], Answer]] = {"native": native.solve}


@cache
def _cvxpy_solvers() -> list[str]:
    return [name.lower() for name in cp.installed_solvers()]


def installed() -> list[str]:
    return list(dict.fromkeys([*BACKENDS, *_cvxpy_solvers()]))


def answers(request: Request, effort: Effort) -> Iterator[Answer]:
    """The polished answer of the named backend, or of each that "auto" tries in turn."""
    names = _candidates(request)
    supported = False
    for name in names:
        started = perf_counter()
        try:
            raw = BACKENDS.get(name, partial(external.solve, name))(request)
        except Unsupported:
            continue
        supported = True
        solved = perf_counter()
        if not request.settings.rough:
            effort.solver, effort.status = name, raw.status
        answer = _polished(request, raw, effort)
        if name == "native":  # Newton's method is half of this backend, not a repair
            effort.gap, effort.iterations, solved = (
                answer.error,
                effort.iterations + answer.iterations,
                perf_counter(),
            )
        else:
            effort.polish_steps += answer.iterations
        effort.iterations += raw.iterations
        effort.solve_seconds += solved - started - raw.build_seconds
        effort.polish_seconds += perf_counter() - solved
        yield answer
    if not supported:
        raise Unsupported(request.settings.solver)


def _candidates(request: Request) -> list[str]:
    program, solver = request.program, request.settings.solver
    if solver != "auto":
        return [solver]
    if len(program.integer):
        others = [name for name in _cvxpy_solvers() if name != "ecos_bb"]  # CVXPY does not trust that one either
        return sorted(others, key=lambda name: (name != "highs", name != "scip"))
    simplex = [] if program.cones or program.soft.any() or program.P.diagonal().any() else ["highs"]
    if program.is_native and request.settings.rough:
        return ["native"]
    if program.is_native:  # from a cold start, Newton's method crawls on a large cone
        mostly_zeros = program.cones and len(program.c) > 100 and np.count_nonzero(program.A) < program.A.size / 4
        return ["clarabel", "native"] if mostly_zeros else ["native", "clarabel", *simplex]
    return ["clarabel", *simplex, "scs"]


def _polished(request: Request, raw: Answer, effort: Effort) -> Answer:
    """The answer with its error measured, and its iterations now those of the polish."""
    settings, unpolished = request.settings, raw._replace(iterations=0)
    if raw.z is None or len(request.program.integer):
        return unpolished
    if settings.rough and raw.iterations and raw.status.startswith("optimal"):
        return unpolished._replace(error=0.0)
    effort.gap = error = request.error(raw.z, raw.u)
    if raw.status != "optimal" and (settings.options or settings.seconds_left < 0):  # the user's limit stopped it
        return unpolished._replace(error=error)
    if isinstance(request.program.A, np.ndarray):
        return polish(request, raw.z, raw.u, error)
    # A large sparse program: each step is dear, and the check needs no more than this.
    return polish(request, raw.z, raw.u, error, max_steps=150, aim=settings.tol / 300)
