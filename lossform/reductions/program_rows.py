"""Solving a program with far more rows than variables: thousands of constraints, or a loss with its own constants.

A fit to a sample shows which rows are near a break. The others are folded into the cost on the piece that they are on,
and any that the solution moves off its piece joins the working set (Portnoy and Koenker, 1997).
"""

import numpy as np

from lossform.data.arrays import TINY, Array, scale_rows
from lossform.result import Effort
from lossform.solvers import dispatch
from lossform.solvers.interface import Answer, Request
from lossform.terms.program import Program

LEAST_SAVING = 5  # the rows over the sample, below which two smaller solves cost more than one
LEAST_SAMPLE = 100  # rows; a smaller solve costs no less
SAMPLE_TOL = 1e-4  # of the fit to the sample, whose own error is larger
MOST_ROUNDS = 12
BROKEN = 1e-12  # a folded row's distance from its piece, in a program of size 1, that is more than rounding


def solve_reduced(request: Request, effort: Effort) -> Answer:
    program, (m, k) = request.program, request.program.A.shape
    size = int((m * k) ** (2 / 3) / 2)
    if not (program.is_dense and request.options.reduce and m > LEAST_SAVING * max(size, LEAST_SAMPLE)):
        return _solve(request, effort)
    is_needed = program.in_cone() | (np.isinf(program.lo) & np.isinf(program.hi) & (program.smoothing == 0))
    z, sampled = _fit_to_sample(request, is_needed, size)
    if z is None:
        return _solve(request, effort)
    norms = np.sqrt(np.einsum("ij,ij->i", program.A, program.A)) + TINY
    is_constraint = (program.smoothing == 0) & np.isinf(program.hi - program.lo)
    kept = is_needed | (sampled & is_constraint)
    for _ in range(MOST_ROUNDS):
        r = program.b - program.A @ z
        pieces = _pieces(program, r)
        distances = np.minimum(*(np.abs(r - _breaks(program, end)) for end in (program.lo, program.hi))) / norms
        kept |= (distances <= np.partition(distances, size)[size]) | (is_constraint & (pieces == 0))
        while not request.options.expired:
            answer = _solve_folded(request, kept, pieces, effort)
            if answer.z is None:
                break
            moved = program.b - program.A @ answer.z
            crossed = (
                ~kept & (_pieces(program, moved - BROKEN) != pieces) & (_pieces(program, moved + BROKEN) != pieces)
            )
            if not crossed.any():
                return answer
            if np.count_nonzero(crossed) > size:
                break
            kept |= crossed
        if (size := 2 * size) > m / 2 or request.options.expired:
            break
    return _solve(request, effort)


def _solve(request: Request, effort: Effort) -> Answer:
    """The first answer that is good enough, or else the best."""
    best, effort.kept_rows = Answer(None, request.u, ""), len(request.u)
    for answer in dispatch.answers(request, effort):
        if answer.z is not None and (best.z is None or answer.error < best.error):
            best = answer
        if best.error <= request.options.tol or request.options.expired or answer.status == "infeasible":
            break
    return best


def _breaks(program: Program, end: Array) -> Array:
    """The residual at which each row's slope reaches this end of its box."""
    return np.where(program.smoothing > 0, program.smoothing * end, 0.0)


def _pieces(program: Program, r: Array) -> Array:
    """−1 where the slope is at its lowest, 1 at its highest, and 0 between them or beyond a constraint."""
    slopes = program.slopes(r)
    return np.where(slopes <= program.lo, -1, np.where(slopes >= program.hi, 1, 0))


def _rows(program: Program, kept: Array, weights: Array | float = 1.0) -> Program:
    place = kept.cumsum() - 1
    return program._replace(
        A=program.A[kept],
        b=program.b[kept],
        lo=program.lo[kept] * weights,
        hi=program.hi[kept] * weights,
        smoothing=program.smoothing[kept] / weights,
        cones=tuple(group._replace(rows=place[group.rows]) for group in program.cones),
    )


def _fit_to_sample(request: Request, is_needed: Array, size: int) -> tuple[Array | None, Array]:
    """A row's chance grows with its slope, and with its share of any one column, so that rare kinds appear."""
    program = request.program
    slopes = np.minimum(program.hi - program.lo, 1 / program.smoothing)
    slopes, sizes = np.where(np.isfinite(slopes), slopes, 1.0), np.abs(program.A)
    shares = slopes * (sizes @ (1 / (slopes @ sizes + TINY)))
    chances = np.where(is_needed, 1.0, np.minimum(size * shares / shares.sum(), 1.0))
    sampled = np.random.default_rng(0).random(len(chances)) < chances
    rough = request.options._replace(solver="auto", solver_options={}, rough=True, tol=SAMPLE_TOL)
    return _solve(Request.of(_rows(program, sampled, 1 / chances[sampled]), rough), Effort()).z, sampled


def _solve_folded(request: Request, kept: Array, pieces: Array, effort: Effort) -> Answer:
    program = request.program
    curved = np.flatnonzero(~kept & (pieces == 0) & (program.smoothing > 0))
    u = np.where(kept, 0.0, np.where(pieces < 0, program.lo, np.where(pieces > 0, program.hi, 0.0)))
    u[curved] = program.b[curved] / program.smoothing[curved]
    root = scale_rows(program.A[curved], 1 / np.sqrt(program.smoothing[curved]))
    folded = _rows(program, kept)._replace(P=program.P + root.T @ root, c=program.c - u @ program.A)
    small = Request.of(folded, request.options)
    gradient = np.full(len(program.c), 1 + np.abs(u).mean() * np.sqrt(len(u)))  # the size of the folded sums
    answer = _solve(small._replace(normalisers=small.normalisers._replace(gradient=gradient)), effort)
    if answer.z is not None:
        u[curved] -= root @ answer.z / np.sqrt(program.smoothing[curved])
        u[kept] = answer.u
    return answer._replace(u=u)
