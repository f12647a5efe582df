"""When a subproblem has no solution: the programs in which to look for a proof that the fit has none."""

import numpy as np

from lossform.data.arrays import with_ones
from lossform.errors import Infeasible, Unbounded
from lossform.reductions.rows.iterate import Iterate
from lossform.reductions.rows.scaled import ScaledProblem
from lossform.reductions.rows.working_set import first_bound, first_maximum
from lossform.solvers import rays
from lossform.terms.program import Program


def raise_if_proved(iterate: Iterate, subproblem: Program, is_complete: bool) -> None:
    """Raise Infeasible or Unbounded. `is_complete` says that the subproblem has every row that it could have."""
    problem, loss = iterate.problem, iterate.problem.row_loss
    raise_if_infeasible(iterate)
    has_every_break = iterate.rule.band == np.inf or loss.is_quadratic
    is_exact = is_complete and has_every_break and not (loss.is_curved or problem.options.rough)
    if is_exact and may_fall(problem) and rays.is_unbounded(subproblem, problem.options.deadline):
        raise Unbounded


def raise_if_infeasible(iterate: Iterate) -> None:
    problem, regulariser = iterate.problem, iterate.problem.regulariser
    is_suspect = regulariser.declared.rules and not regulariser.has_curved_cost
    if is_suspect and rays.is_infeasible(_constraints(iterate), problem.scaling.sizes, problem.options.deadline):
        raise Infeasible


def may_fall(problem: ScaledProblem) -> bool:
    """False if the signs of the terms show that the objective is bounded below."""
    left, right = problem.row_loss.far_slopes()
    return left > 0 or right < 0 or problem.regulariser.may_fall or problem.row_loss.by_tags is not None


def _constraints(iterate: Iterate) -> Program:
    """The regulariser's, and the bounds of the working set, in θ, where rows that differ still look different."""
    regulariser, loss, kept = iterate.problem.regulariser, iterate.problem.row_loss, iterate.subproblem.working_set
    parts = [regulariser.program]
    if loss.bounds and kept is not None:
        kept = kept.take(np.flatnonzero((kept.parts >= first_bound(loss)) & (kept.parts < first_maximum(loss))))
        A = with_ones(kept.X) * kept.gain[:, None]
        parts.append(Program.of_rows(A, kept.b + A @ iterate.theta, 0.0, np.inf))
    program = Program.stack(parts, regulariser.d)
    free = np.ones(len(program.c))
    free[0] = 1.0 if regulariser.declared.m.has_intercept else 0.0
    return program._replace(A=program.A * free)
