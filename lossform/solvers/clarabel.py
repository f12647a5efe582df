"""Clarabel, called directly: its input is so near the standard form that CVXPY would only compile it a second time."""

from time import perf_counter
from typing import Any

import clarabel
import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, nonzeros
from lossform.errors import InputError
from lossform.solvers.external import dual_factor, seconds_allowed, waiting
from lossform.solvers.interface import Answer, Request, Unsupported
from lossform.terms.cones import triangle
from lossform.terms.program import Cones, Program

INSTANT = 10_000  # entries of A, up to which a solve ends before anyone could interrupt it
MARGIN, INSTANT_MARGIN = 100, 1e5  # by which it aims below tol; the second leaves the polish a step or two
STATUSES = {
    "Solved": "optimal",
    "AlmostSolved": "optimal_inaccurate",
    "InsufficientProgress": "optimal_inaccurate",
    "MaxIterations": "user_limit",
    "MaxTime": "user_limit",
    "PrimalInfeasible": "infeasible",
    "AlmostPrimalInfeasible": "infeasible_inaccurate",
    "DualInfeasible": "unbounded",
    "AlmostDualInfeasible": "unbounded_inaccurate",
}


def solve(request: Request) -> Answer:
    if len(request.program.integer):
        raise Unsupported("clarabel")
    started, factor, options = perf_counter(), dual_factor(request.program), request.options
    signs = np.where(request.program.lo == 0, -1.0, 1.0)  # a row that is free of cost on one side is then free above
    problem, rows = _conic(_mirrored(request.program.in_units(1.0, 1 / factor), signs))
    settings, seconds = clarabel.DefaultSettings(), seconds_allowed(options)
    is_instant = request.program.A.size < INSTANT  # then its iterations cost less than those of the polish
    aim = options.tol / (INSTANT_MARGIN if is_instant and options.solver == "auto" else MARGIN)
    ours = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), aim) | {"time_limit": seconds}
    try:
        for name, value in (ours | {"verbose": False} | dict(options.solver_options)).items():
            if name != "accept_unknown":  # CVXPY's option for what is always done here
                setattr(settings, name, value)
    except (AttributeError, TypeError, OverflowError) as error:
        raise InputError(f"clarabel refused solver_options ({error}). See its own list of options.") from error
    built = perf_counter() - started

    def run() -> Any:
        return clarabel.DefaultSolver(*problem, settings).solve()

    try:
        raw = run() if is_instant else waiting(run, seconds)
    except TimeoutError:
        return Answer(None, request.u, "user_limit")
    except Exception as error:
        if options.solver_options:
            raise InputError(f"clarabel refused solver_options ({error}). See its own list of options.") from error
        return Answer(None, request.u, "solver_error")
    status, z, u = STATUSES.get(str(raw.status), "solver_error"), np.array(raw.x), request.u.copy()
    u[rows] = -signs[rows] * raw.z[: len(rows)] / factor
    has_point = status.startswith(("optimal", "user_limit")) and np.isfinite(z.sum() + u.sum())
    if not has_point:
        return Answer(None, request.u, status, raw.iterations, build_seconds=built)
    return Answer(z[: len(request.program.c)], u, status, raw.iterations, build_seconds=built)


def _mirrored(program: Program, signs: Array) -> Program:
    """The same program, with each residual and its dual times its sign."""
    scaled = program.with_rows_scaled(signs)  # in which a negative sign has swapped the ends of the box
    return scaled._replace(lo=np.minimum(scaled.lo, scaled.hi), hi=np.maximum(scaled.lo, scaled.hi))


def _conic(program: Program) -> tuple[tuple[Any, ...], Any]:
    """Clarabel's arguments, and the program's row for each of its first rows, whose dual is −u.

    Each residual is split as r = √smoothing·v + above − below, at the cost ½v² + hi·above − lo·below. Where above is
    free of cost, the row is an inequality instead.
    """
    m, lo, hi, smoothing = len(program.b), program.lo, program.hi, program.smoothing
    is_inequality = (hi == 0) & (lo < 0)
    soft = np.flatnonzero(smoothing)
    above = np.flatnonzero(np.isfinite(hi) & ~is_inequality)
    below = np.flatnonzero(np.isfinite(lo))
    index = np.concatenate([soft, above, below])
    entries = np.concatenate([np.sqrt(smoothing[soft]), np.ones(len(above)), -np.ones(len(below))])

    equations, inequalities = np.flatnonzero(~is_inequality & ~program.in_cone()), np.flatnonzero(is_inequality)
    rows = np.concatenate([equations, inequalities, *(_ordered(group).ravel() for group in program.cones)])
    cones = [clarabel.ZeroConeT(len(equations)), clarabel.NonnegativeConeT(len(inequalities))]
    cones += [cone for group in program.cones for cone in _cones(group)]
    signed = len(above) + len(below)
    k, width, place = len(program.c), len(program.c) + len(index), np.empty(m, dtype=np.intp)
    place[rows] = np.arange(m)
    (i, j, values), parts = nonzeros(program.A), k + np.arange(len(index))
    A = (
        np.concatenate([values, entries, -np.ones(signed)]),
        (np.concatenate([place[i], place[index], m + np.arange(signed)]), np.r_[j, parts, parts[len(soft) :]]),
    )
    i, j, values = nonzeros(program.P)
    upper, softs = i <= j, parts[: len(soft)]
    P = np.append(values[upper], np.ones(len(soft))), (np.append(i[upper], softs), np.append(j[upper], softs))
    problem = (
        sparse.csc_matrix(P, shape=(width, width)),
        np.concatenate([program.c, np.zeros(len(soft)), hi[above], -lo[below]]),
        sparse.csc_matrix(A, shape=(m + signed, width)),
        np.append(program.b[rows], np.zeros(signed)),
        [*cones, clarabel.NonnegativeConeT(signed)],
    )
    return problem, rows


def _ordered(group: Cones) -> Any:
    """Clarabel lists a matrix's upper triangle by columns, and the standard form by rows."""
    if group.kind != "psd":
        return group.rows
    _, i, j, _ = triangle(group.rows.shape[1])
    return group.rows[:, np.lexsort((i, j))]


def _cones(group: Cones) -> list[Any]:
    count, size = group.rows.shape
    if group.alpha is not None:
        return [clarabel.PowerConeT(alpha) for alpha in group.alpha]
    if group.kind == "exp":
        return [clarabel.ExponentialConeT()] * count
    if group.kind == "psd":
        return [clarabel.PSDTriangleConeT(triangle(size)[0])] * count
    return [clarabel.SecondOrderConeT(size) if size > 1 else clarabel.NonnegativeConeT(1)] * count
