"""The subproblem in lifted coordinates, where the data and the regulariser each keep their own, linked by equations."""

from dataclasses import replace

import numpy as np

from lossform.data.arrays import EPS, TINY, Array, row_max
from lossform.reductions.rows.iterate import Iterate
from lossform.reductions.rows.scaled import ScaledProblem
from lossform.reductions.rows.step import Step, dual_unit
from lossform.solvers.last_resort import follow_path
from lossform.terms.program import Program

MOST_VARIABLES = 402  # as for 200 independent columns; each of some hundreds of steps factorises that many
FREE_SIZE = 100  # times y's spread, that a coefficient's term may reach before its rounding is charged


def can_lift(problem: ScaledProblem) -> bool:
    regulariser = problem.regulariser
    if regulariser.is_empty or regulariser.has_loss or problem.scaling.links is not None:
        return False
    is_native = regulariser.program.is_native and problem.options.is_native and not len(regulariser.program.integer)
    return is_native and sum(problem.survey.shape.whiten.shape) <= MOST_VARIABLES


def lifted(problem: ScaledProblem) -> ScaledProblem:
    return replace(problem, scaling=problem.scaling.lifted(problem.survey))


def solve_lifted(iterate: Iterate, unit: float, hessian: Array | None) -> Step | None:
    problem, subproblem, scaling = iterate.problem, iterate.subproblem, iterate.problem.scaling
    assert scaling.links is not None
    slope = dual_unit(iterate, unit)
    program = subproblem.program if hessian is None else subproblem.program.with_quadratic(hessian)
    links = Program.of_rows(scaling.links, 0.0, -np.inf, np.inf)
    program = Program.stack([program, links, *_rounding_costs(iterate, iterate.model.slope or slope)], scaling.k)
    noise = np.pad(subproblem.rows.noise, (0, len(program.b) - len(subproblem.rows.noise)))
    answer = follow_path(program.in_units(unit, slope), noise / unit, problem.options.deadline)
    problem.effort.solver, problem.effort.status = "native", answer.status
    problem.effort.iterations += answer.iterations
    if answer.z is None:
        return None
    return Step(unit * answer.z, subproblem.split(slope * answer.u[: len(subproblem.rows.u)]), 0.0, unit)


def _rounding_costs(iterate: Iterate, slope: float) -> list[Program]:
    """cost·max(|θ| − free, 0) for each coefficient: going far must gain more than the rounding that it brings."""
    T, scales = iterate.problem.scaling.T, iterate.problem.column_scales
    cost, free = EPS * slope * scales, FREE_SIZE * iterate.scale.spread / (scales + TINY)
    paying = (cost > 0) & T.any(axis=1)
    sides = (
        Program.of_rows(s * T[paying], (free - s * iterate.theta)[paying], -cost[paying], 0.0) for s in (1.0, -1.0)
    )
    return [side.with_rows_scaled(1 / row_max(T[paying])) for side in sides]
