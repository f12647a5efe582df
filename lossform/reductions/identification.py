"""Which coefficients a fit leaves open: those that can move without changing a prediction or a row that binds."""

import numpy as np

from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import Array, dense
from lossform.data.survey import INVOLVED, Survey
from lossform.reductions.scaling import held_rows
from lossform.solvers.interface import Answer
from lossform.solvers.systems import system_of
from lossform.terms.program import NONE, Program

DAMPING = 1e-12  # of inverse iteration: a hundred times the shift of a factorisation
INVERSE_STEPS = 4


def unidentified_in(survey: Survey, regulariser: Regulariser, u: Array) -> Array:
    """From the data's null space, given the regulariser's duals."""
    if not survey.shape.null.size:
        return NONE
    program, d = regulariser.as_given, regulariser.d
    binds = held_rows(regulariser.program, u) | ((program.smoothing > 0) & np.isinf(program.hi - program.lo))
    binds |= np.isinf(program.lo) & np.isinf(program.hi) & ~program.in_cone()
    binds &= abs(program.A[:, d:]).sum(axis=1) == 0
    ridged = np.eye(d)[program.P.diagonal()[:d] > 0]
    return survey.shape.unidentified(np.vstack([ridged, dense(program.A[binds][:, :d])])[:, 1:])


def unidentified_columns(regulariser: Regulariser, u: Array, scaled: Program, answer: Answer) -> Array:
    """For a program that holds the loss. On sparse data, inverse iteration finds one direction in its null space."""
    if isinstance(regulariser.data, Survey):
        return unidentified_in(regulariser.data, regulariser, u)
    is_slack = (scaled.smoothing == 0) & (scaled.largest_slopes() == 0) & (scaled.by_cone(np.abs(answer.u)) == 0)
    is_slack &= np.isfinite(scaled.hi) | np.isfinite(scaled.lo) | scaled.in_cone()
    system, k = answer.system or system_of(scaled), len(scaled.c)
    solve = system.factor(np.where(is_slack, 0.0, 1.0), np.full(k, DAMPING))
    direction = np.random.default_rng(0).uniform(1, 2, k)
    for _ in range(INVERSE_STEPS):
        direction = DAMPING * solve(direction)
    return np.flatnonzero(np.abs(direction[1 : regulariser.d]) > INVOLVED)
