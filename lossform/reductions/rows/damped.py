"""Damped steps for a kinked loss, where quasi-Newton steps overshoot: with rare kinds of rows, or extreme quantiles.

A band of rows is kept exactly, and a fading multiple of the Hessian stands for the crossings of the others.
"""

from dataclasses import replace

import numpy as np

from lossform.reductions.rows.iterate import Iterate
from lossform.reductions.rows.quasi_newton import near_enough, sampled_hessian, suits_quasi_newton
from lossform.reductions.rows.scaled import ROUGH_TOL, ScaledProblem
from lossform.reductions.rows.screening import Screening
from lossform.reductions.rows.step import expected_length, solve_subproblem
from lossform.reductions.rows.working_set import Point

MOST_STEPS = 15
FIRST_DAMPING, EASING, STIFFENING = 0.2, 3, 5  # Levenberg and Marquardt's rule: ease after a gain, stiffen after a loss


def suits_damped_steps(problem: ScaledProblem) -> bool:
    return suits_quasi_newton(problem) and problem.row_loss.has_kinks and problem.row_loss.is_sum


def damped_steps(start: Iterate, count: float | None = None) -> Point:
    """A point near the solution, from a band of about `count` rows."""
    screening, H, damping = Screening.of(start.problem.roughly()), sampled_hessian(start), FIRST_DAMPING
    screening = replace(screening, by_leverage=True, count=count or screening.count)
    iterate = screening.subproblem_pass(start.point.without_rows()) or start
    for _ in range(MOST_STEPS):
        if start.problem.options.expired:
            break
        if (step := solve_subproblem(iterate, expected_length(iterate), damping * H)) is None:
            break
        point = step.taken(iterate).without_rows()
        if np.linalg.norm(damping * H @ step.z[: len(H)]) <= near_enough(iterate) / 2:
            return point
        trial = screening.subproblem_pass(point)
        is_infeasible = iterate.violation > ROUGH_TOL / 10
        if trial and (is_infeasible or trial.objective <= iterate.objective + iterate.objective_rounding):
            iterate, damping = trial, damping / EASING
        else:
            damping *= STIFFENING
    return iterate.point.without_rows()
