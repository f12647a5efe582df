"""Any model of one output."""

from lossform.data.arrays import Array
from lossform.engine import solve as engine
from lossform.engine.problem import Problem
from lossform.families.nonconvex import fit_nonconvex
from lossform.reductions.candidate import Start
from lossform.result import Fit
from lossform.solvers.interface import Options


def solve(problem: Problem, options: Options = Options(), start: Start | None = None) -> tuple[Fit, Start]:
    """The fit, and a start for a similar model on the same data."""
    if not problem.terms.loss.is_convex:
        fit = fit_nonconvex(problem, options, start and start.theta)
        return fit, Start(fit.theta)
    return engine.fit_from(problem, options, start)


def fit(problem: Problem, options: Options = Options(), theta: Array | None = None) -> Fit:
    return solve(problem, options, None if theta is None else Start(theta))[0]
