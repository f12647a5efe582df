"""A model as a member of a stack, and the way back from a solved stack to each `Fit`."""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.certificate.definition import definition_error
from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import TINY, Array
from lossform.data.survey import PILOT_ROWS, Centred
from lossform.engine.problem import Problem
from lossform.engine.report import by_name
from lossform.reductions.snapping import Snapper
from lossform.reductions.stacks.step import Solved, Stack
from lossform.result import Effort, Fit
from lossform.solvers.interface import Options
from lossform.terms.row_loss import RowLoss
from lossform.terms.stacks import losses_of, stack_of
from lossform.terms.symbols import Symbols

MOST_TERMS = 4  # rows of the penalties and constraints for each coefficient; more suit a working set


class Member(NamedTuple):
    """A model in the form that a stack takes."""

    problem: Problem
    loss: RowLoss  # an open scale is set for a median residual of 1
    regulariser: Regulariser  # in the user's θ
    snapper: Snapper | None

    @classmethod
    def of(cls, problem: Problem, options: Options) -> "Member | None":
        """None unless its loss is piecewise linear-quadratic, and its other terms are linear rows and a quadratic."""
        declared, rows, loss = problem.declared, problem.rows, problem.declared.loss
        if rows.lazy or not (options.is_native and declared.m.is_dense) or options.expired or declared.bounds:
            return None
        form = (
            loss.at_scale(1.0).structure(declared.m.n) if loss.needs_scale and loss.is_built_in else declared.row_loss
        )
        if (
            form is None
            or form.is_curved
            or not (form.plqs or form.maximum)
            or (loss.needs_scale and not loss.is_built_in)
        ):
            return None
        if not all(_has_only_rows(tree, declared.m) for _, tree in declared.trees):
            return None
        regulariser = Regulariser.of(
            declared, Centred(rows, rows.draw(PILOT_ROWS) if declared.trees else rows, np.zeros(rows.p + 1))
        )
        program = regulariser.program
        if program.cones or len(program.c) > rows.p + 1 or len(program.b) > MOST_TERMS * len(program.c):
            return None
        return cls(problem, form, regulariser, Snapper(program, rows.p + 1) if len(program.b) else None)

    @property
    def may_centre(self) -> bool:
        """Whether its terms leave the intercept alone."""
        program = self.regulariser.program
        return self.regulariser.is_empty or not (program.c[0] or program.A[:, 0].any() or program.P[0].any())


def _has_only_rows(tree: Any, m: Symbols) -> bool:
    """Whether it may compile to rows in θ alone, which saves compiling those that cannot."""
    is_plain = all(arg.is_pwl() for arg in tree.args) if isinstance(tree, cp.Constraint) else tree.is_qpwa()
    return is_plain and all(variable is m.coef or variable is m.intercept for variable in tree.variables())


def stacked(members: list[Member], T: Array, weight: Array) -> Stack:
    snappers = np.array([member.snapper for member in members] * (len(T) // len(members)) if members[0].snapper else [])
    regulariser = stack_of([member.regulariser.program for member in members], len(T))
    return Stack(losses_of([member.loss for member in members]), regulariser, T, weight, snappers)


def report_all(
    members: list[Member], solved: Solved, sizes: list[int], route: str, tol: float, fits: list[Any]
) -> None:
    """Puts each fit in its place, if the user's own terms, as they were written, agree with their standard forms."""
    for line in (solved.theta, solved.residuals):
        line.flags.writeable = False
    numbers = (solved.numbers, solved.theta[:, 0], solved.objective, solved.gap, solved.violation, solved.medians)
    for j, (i, intercept, objective, gap, violation, median) in enumerate(
        zip(*(line.tolist() for line in numbers), strict=True)
    ):
        problem, form, regulariser, _ = members[i if len(members) > 1 else 0]
        loss, theta, residuals = problem.terms.loss, solved.theta[j], solved.residuals[j, : sizes[i]]
        if (compiled := regulariser.compiled) is not None:
            objective += compiled.constant
            gap = max(gap, compiled.understatement(theta) / (abs(objective) + TINY))
            violation = max(violation, compiled.violation(theta))
        if not problem.declared.loss.is_built_in and (len(members) > 1 or not j):
            gap = max(gap, definition_error(problem.declared.loss, form, residuals, problem.m.n))
            if gap > tol and len(members) == 1:
                return
        if max(gap, violation) <= tol:
            fits[i] = Fit(
                coef=theta[1:],
                intercept=intercept,
                objective=objective,
                gap=gap,
                violation=violation,
                status="optimal",
                solver="native",
                iterations=solved.iterations,
                seconds=0.0,
                residuals=residuals,
                duals=by_name(problem.declared, regulariser.duals(solved.duals[j])) if problem.declared.rules else [],
                variables={},
                names=problem.m.names,
                unidentified=(),
                loss=problem.declared.loss.at_scale(median) if loss.needs_scale else loss,
                source=problem.source,
                effort=Effort(route, "native", "optimal", gap, solved.iterations, passes=1, kept_rows=solved.kept_rows),
            )
