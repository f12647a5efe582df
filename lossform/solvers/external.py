"""Any installed CVXPY solver. It gets a fresh problem of plain matrices and cones each time."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import nullcontext
from functools import partial
from math import ceil
from threading import Thread
from time import perf_counter
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.data.arrays import median_of
from lossform.errors import InputError
from lossform.overlap import filtered_warnings, muted
from lossform.solvers.interface import Answer, Options, Request, Unsupported
from lossform.terms.cones import triangle
from lossform.terms.program import Cones, Program

# For a tolerance and a number of seconds, each solver's options. Every one has an iteration limit.
OPTIONS: dict[str, Callable[[float, float], dict[str, Any]]] = {
    "osqp": lambda tol, seconds: {
        **dict.fromkeys(("eps_abs", "eps_rel"), tol * 10),
        **dict.fromkeys(("eps_prim_inf", "eps_dual_inf"), 1e-8),
        "max_iter": 10_000,
        "polishing": False,  # it prints
        "adaptive_rho_interval": 50,  # by default it depends on the clock
        "time_limit": seconds,
    },
    "scs": lambda tol, seconds: {"eps_abs": tol, "eps_rel": tol, "max_iters": 10_000, "time_limit_secs": seconds},
    "highs": lambda tol, seconds: {
        "simplex_iteration_limit": 200_000,
        "qp_iteration_limit": 3000,
        "ipm_iteration_limit": 300,
        "mip_rel_gap": 0.0,  # a large constant in the objective would blind a relative gap
        "mip_abs_gap": tol,
        "time_limit": seconds,
    },
    "piqp": lambda tol, seconds: dict.fromkeys(("eps_abs", "eps_rel"), tol / 100),
    "scipy": lambda tol, seconds: {"scipy_options": {"method": "highs", "mip_rel_gap": 0.0, "time_limit": seconds}},
    "scip": lambda tol, seconds: {"limits/time": seconds},
    "glpk": lambda tol, seconds: {"tm_lim": ceil(1000 * seconds)},
    "glpk_mi": lambda tol, seconds: {"tm_lim": ceil(1000 * seconds)},
}
INTERRUPTED = {
    "osqp": lambda raw: raw.info.status == "interrupted",
    "scs": lambda raw: raw["info"]["status_val"] == -5,
}


# HiGHS withholds the answer to a QP that narrowly misses its own check, though the polish could use it.
SECOND_TRY = {"highs": {"kkt_tolerance": 1e-3}}


GRACE = 0.5  # seconds beyond its limit, in which a solver may still hand over its point


def seconds_allowed(options: Options) -> float:
    return min(max(options.seconds_left, 1e-3), 2e6)  # GLPK counts milliseconds in 32 bits


def dual_factor(program: Program) -> float:
    """By which the objective is scaled up, so that u is about 1."""
    width = (program.hi - program.lo)[program.hi > program.lo]
    return 1 / min(float(median_of(width)), 1.0) if len(width) else 1.0


def solve(name: str, request: Request) -> Answer:
    answer = _solve(name, request, {})
    if answer.status == "solver_error" and name in SECOND_TRY and not request.options.solver_options:
        return _solve(name, request, SECOND_TRY[name])
    return answer


def _solve(name: str, request: Request, extra: dict[str, Any]) -> Answer:
    program, u, options = request.program, request.u, request.options
    started = perf_counter()
    problem, z, rows, factor = _problem(program)
    seconds = seconds_allowed(options)
    given = _overridden(
        (OPTIONS[name](options.tol, seconds) if name in OPTIONS else {}) | extra, options.solver_options
    )
    with filtered_warnings("ignore"):  # statuses are read below
        try:
            data, chain, inverse = problem.get_problem_data(name.upper(), solver_opts=dict(given))
        except cp.SolverError as error:
            raise Unsupported(name) from error
        built = perf_counter() - started
        try:
            verbose = given.pop("verbose", False)
            raw = waiting(partial(_call, chain, problem, data, verbose, given), seconds)
        except TimeoutError:
            return Answer(None, u, "user_limit")
        except Exception as error:  # each solver has its own types
            if options.solver_options:
                raise InputError(f"{name} refused solver_options ({error}). See its own list of options.") from error
            return Answer(None, u, "solver_error")
        if name in INTERRUPTED and INTERRUPTED[name](raw):  # these two catch Ctrl-C themselves
            raise KeyboardInterrupt
        try:
            problem.unpack_results(raw, chain, inverse)
        except (cp.SolverError, ValueError):
            return Answer(None, u, "solver_error")
    if rows is not None and rows.dual_value is not None:
        u = -rows.dual_value / factor
    found = z.value is not None and np.isfinite(z.value).all() and np.isfinite(u).all()
    return Answer(
        z.value if found else None,
        u,
        problem.status,
        int(problem.solver_stats.num_iters or 0),
        build_seconds=built,
    )


def _overridden(ours: dict[str, Any], users: Mapping[str, Any]) -> dict[str, Any]:
    """The user's options, and those of ours that they set neither directly nor in a nested dict."""
    nested = {key: value for key, value in users.items() if isinstance(value, Mapping)}
    named = {key for group in nested.values() for key in group}
    options = {key: value for key, value in ours.items() if key not in named} | dict(users)
    return options | {key: {**ours.get(key, {}), **group} for key, group in nested.items()}


def _call(chain: Any, problem: cp.Problem, data: Any, verbose: bool, options: dict[str, Any]) -> Any:
    with filtered_warnings("ignore"), nullcontext() if verbose else muted():  # OSQP and SCS print their errors
        return chain.solve_via_data(problem, data, False, verbose, options)


def waiting(work: Callable[[], Any], seconds: float) -> Any:
    """Run compiled code in a thread, so that Ctrl-C and the time limit reach this one."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    seconds += GRACE
    Thread(target=run, daemon=True).start()
    while not wait([future], timeout=0.1).done and seconds > 0:  # short waits, which a signal can end
        seconds -= 0.1
    return future.result(timeout=0)


def _problem(program: Program) -> tuple[cp.Problem, cp.Variable, Any, float]:
    """Split each residual, r = √smoothing·v + above − below, at the cost ½v² + hi·above − lo·below.

    The dual of that equation is −u.
    """
    m, factor = len(program.b), dual_factor(program)
    program = program.in_units(1.0, 1 / factor)
    P, c, A, b = program.P, program.c, program.A, program.b
    lo, hi, smoothing = program.lo, program.hi, program.smoothing
    z = cp.Variable(len(c))
    cost, total, constraints = c @ z, sparse.csr_array(A) @ z, []
    if P.diagonal().any():
        cost += cp.quad_form(z, cp.psd_wrap((P + P.T) / 2)) / 2

    def part(index: Any, factors: Any = 1.0, **attributes: bool) -> cp.Variable:
        nonlocal total
        x = cp.Variable(len(index), **attributes)
        entries = np.full(len(index), factors), (index, np.arange(len(index)))
        total += sparse.csr_array(entries, shape=(m, len(index))) @ x
        return x

    if len(index := np.flatnonzero(smoothing)):
        cost += cp.sum_squares(part(index, np.sqrt(smoothing[index]))) / 2
    for sign, end in ((1.0, hi), (-1.0, lo)):
        if len(index := np.flatnonzero(np.isfinite(end))):
            cost += sign * end[index] @ part(index, sign, nonneg=True)
    for group in program.cones:
        constraints += _in_cones(group, cp.reshape(part(group.rows.ravel()), group.rows.shape, order="C"))
    if len(program.integer):
        constraints.append(z[program.integer] / program.grain == cp.Variable(len(program.integer), integer=True))
    rows = total == b if m else None
    constraints.append(cp.Variable() == 0 if rows is None else rows)  # SCS needs a row
    return cp.Problem(cp.Minimize(cost), constraints), z, rows, factor


def _in_cones(group: Cones, s: Any) -> list[cp.Constraint]:
    if group.kind == "soc":
        return [cp.SOC(s[:, 0], s[:, 1:], axis=1) if s.shape[1] > 1 else s >= 0]
    if group.kind == "exp":
        return [cp.ExpCone(s[:, 0], s[:, 1], s[:, 2])]
    if group.kind == "power":
        return [cp.PowCone3D(s[:, 0], s[:, 1], s[:, 2], group.alpha)]
    order, i, j, factors = triangle(s.shape[1])
    place = np.zeros((order, order), dtype=int)
    place[i, j] = place[j, i] = np.arange(len(i))
    return [cp.reshape((line / factors)[place.ravel()], place.shape, order="C") >> 0 for line in s]
