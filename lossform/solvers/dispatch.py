"""The solvers behind one interface: a function from a `Request` to an `Answer`."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from time import perf_counter

import cvxpy as cp
import numpy as np

from lossform.result import Effort
from lossform.solvers import clarabel, external, native
from lossform.solvers.interface import Answer, Request, Unsupported
from lossform.solvers.polish import polish
from lossform.terms.cones import project

BACKENDS: dict[str, Callable[[Request], Answer]] = {"native": native.solve, "clarabel": clarabel.solve}

SMALL = 8000  # entries, below which Python's overhead on cones costs more than Clarabel's sparse algebra
SPARSE_STEPS, SPARSE_AIM = 60, 1e-5  # of the polish of a sparse program, where each step is dear; the aim is of tol


@cache
def cvxpy_solvers() -> list[str]:
    return [name.lower() for name in cp.installed_solvers()]


def installed() -> list[str]:
    return list(dict.fromkeys([*BACKENDS, *cvxpy_solvers()]))


def answers(request: Request, effort: Effort) -> Iterator[Answer]:
    """The polished answer of the named solver, or of each that "auto" tries in turn."""
    supported = False
    for name in _candidates(request):
        started = perf_counter()
        try:
            raw = BACKENDS.get(name, partial(external.solve, name))(request)
        except Unsupported:
            continue
        supported, solved = True, perf_counter()
        if not request.options.rough:
            effort.solver, effort.status = name, raw.status
        answer = _polished(request, raw, effort)
        if name == "native":  # Newton's method is half of this solver, not a repair
            effort.gap, solved = answer.error, perf_counter()
            effort.iterations += answer.iterations
        else:
            effort.polish_steps += answer.iterations
        effort.iterations += raw.iterations
        effort.solve_seconds += solved - started - raw.build_seconds
        effort.polish_seconds += perf_counter() - solved
        yield answer
    if not supported:
        raise Unsupported(request.options.solver)


def _candidates(request: Request) -> list[str]:
    program, options = request.program, request.options
    if options.solver != "auto":
        return [options.solver]
    if len(program.integer):
        others = [name for name in cvxpy_solvers() if name != "ecos_bb"]  # CVXPY does not trust that one either
        return sorted(others, key=lambda name: (name != "highs", name != "scip"))
    is_linear = not (program.cones or program.smoothing.any() or program.P.diagonal().any())
    simplex = ["highs"] if is_linear else []
    if any(group.kind != "soc" for group in program.cones):
        return ["clarabel", *simplex, "scs"]
    if program.cones and not options.rough and _is_small_and_cold(request):
        return ["clarabel", "native"]
    return ["native"] if options.rough else ["native", "clarabel", *simplex]


def _is_small_and_cold(request: Request) -> bool:
    """Newton's method alone is quick only if the cones' duals are known, or few other rows can change their piece."""
    program, in_cone = request.program, request.program.in_cone()
    is_hard = request.is_cold or np.count_nonzero(~in_cone) > 2 * len(program.c)
    return bool(program.is_dense and program.A.size < SMALL and is_hard and not request.u[in_cone].any())


def _polished(request: Request, raw: Answer, effort: Effort) -> Answer:
    """The answer with its error measured, and its iterations now those of the polish."""
    options, unpolished = request.options, raw._replace(iterations=0)
    if raw.z is None or len(request.program.integer):
        return unpolished
    if options.rough and raw.iterations and raw.status.startswith("optimal"):
        return unpolished._replace(error=0.0)
    effort.gap = error = request.error(raw.z, raw.u)
    if raw.status != "optimal" and (options.solver_options or options.expired):  # the user's limit stopped it
        return unpolished._replace(error=error)
    if request.program.is_dense:
        return polish(request, raw.z, raw.u, error)
    if error <= options.tol and raw.iterations:  # each dual that is nearer to its end than r is to 0 goes to that end
        moved = project(request.program, raw.u + request.program.centred(raw.z).b)
        is_at_end = (request.program.smoothing == 0) & ((moved == request.program.lo) | (moved == request.program.hi))
        return unpolished._replace(u=np.where(is_at_end, moved, raw.u), error=error)
    return polish(request, raw.z, raw.u, error, SPARSE_STEPS, SPARSE_AIM * options.tol, raw.system)
