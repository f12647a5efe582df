"""lossform's own solver: it picks a method by the program's kinks. The polish finishes whatever this gives."""

from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import Array, times
from lossform.solvers.interface import Answer, Request, Unsupported
from lossform.solvers.interior_point import interior_point
from lossform.solvers.normal import System
from lossform.solvers.polish import polish
from lossform.solvers.systems import system_of
from lossform.terms.program import Program

SHARP = 1e-3  # a row that changes its slope within this distance acts as a kink
FEW_KINKS = 3  # for each variable, among which an active set is quickly guessed
WARM = 1e-4  # an error from which Newton's method alone converges
HANDOVER = 1e-6  # the interior-point method has found the active set once μ has shrunk this far
COLD_HANDOVER = 1e-10  # from afar, the first μ is larger
SPARSE_HANDOVER = 1e-17  # with a great many active rows the polish is slow, so this goes as far as it can
TIED = 1e-12  # a residual that is only rounding
TIED_STEPS = 12  # twice what it takes from an optimal point

MOST_GUESSES = 16
GUESS_STEP = 0.5  # σ for a kink: its dual and its residual count alike in the guess
PENALTY = 1e9  # holds a row on its kink
DAMPING = 1e-12
WILD_STEP = 100.0  # a guess that leads this far has left a direction without curvature


def solve(request: Request) -> Answer:
    program, options = request.program, request.options
    if len(program.integer):
        raise Unsupported("native")
    start = Answer(np.zeros(len(program.c)), request.u, "optimal")
    if any(group.kind != "soc" for group in program.cones) or not len(request.u):
        return start
    if request.u[program.in_cone()].any() and not request.is_cold:
        return start  # from the cones' last duals Newton's method is quick, and copes with cones that only touch
    kinks = np.count_nonzero(program.smoothing * np.minimum(program.hi - program.lo, 1.0) <= SHARP)
    bends = program.P.diagonal().any() or program.smoothing.any()
    if program.is_dense and not program.cones and bends and kinks <= FEW_KINKS * len(program.c):
        guess = active_set(program, system_of(program), request.u)
        if guess.has_settled:
            return Answer(guess.z, guess.u, "optimal", guess.steps)
    if not kinks or (request.u.any() and request.error(0 * program.c, request.u) < WARM):
        return start
    if not (request.is_cold or options.rough) and np.median(np.abs(program.b)) < TIED:
        # Most rows lie on their kinks already. If the point is optimal, Newton's method need only find their duals.
        central = np.where(np.abs(program.b) < TIED, np.clip(0.0, program.lo, program.hi), request.u)
        answer = polish(request, 0 * program.c, central, TIED, TIED_STEPS)
        if answer.error <= options.tol:
            return answer
    handover = (COLD_HANDOVER if program.is_dense else SPARSE_HANDOVER) if request.is_cold else HANDOVER
    return interior_point(request, 10 * options.tol if options.rough else handover)


class Guess(NamedTuple):
    z: Array
    u: Array
    has_settled: Any  # for each program
    steps: int


def active_set(program: Program, system: System, u: Array, most_steps: int = MOST_GUESSES) -> Guess:
    """Guess each row's piece from its dual and residual, solve for that guess, and repeat until it stands.

    This takes a few steps if the objective bends in every direction, or if the start is near. It takes a stack too.
    """
    lo, hi, smoothing = program.lo, program.hi, program.smoothing
    curvature = np.where(hi > lo, 1 / (smoothing + 1 / PENALTY), 0.0)
    sigma = np.where(smoothing > 0, PENALTY * curvature, GUESS_STEP)
    damping, shrink = np.full(program.c.shape[-1], DAMPING), 1 / (1 + sigma * smoothing)
    z, r, gradient = np.zeros(program.c.shape), program.b, program.c
    x = shrink * (u + sigma * r)
    high, low = x >= hi, x <= lo
    for steps in range(1, most_steps + 1):  # noqa: B007
        v, d = np.minimum(np.maximum(x, lo), hi), np.where(high | low, 0.0, curvature)
        v += d * (r - smoothing * v)
        step = system.factor(d, damping)(system.transposed(v) - gradient)
        along = system.times(step)
        z, u, r, gradient = z + step, v - d * along, r - along, gradient + times(program.P, step)
        x, was_high, was_low = shrink * (u + sigma * r), high, low
        high, low = x >= hi, x <= lo
        is_tame = np.abs(z).max(axis=-1) < WILD_STEP
        has_settled = is_tame & ((high == was_high) & (low == was_low)).all(axis=-1)
        if (has_settled | ~is_tame).all():
            break
    return Guess(z, u, has_settled, steps)
