"""A candidate and its certificate as a `Fit`, in the user's terms."""

from typing import Any

import numpy as np
from scipy import sparse

from lossform.certificate.optimality import Certificate
from lossform.certificate.witness import Solution
from lossform.engine.problem import Problem
from lossform.reductions.candidate import Candidate
from lossform.result import Fit
from lossform.terms.declaration import Declaration


@np.errstate(all="ignore")
def report(problem: Problem, candidate: Candidate, certificate: Certificate, status: str) -> Fit:
    """The fit's `seconds` are for the caller to fill in."""
    solution, effort = candidate.solution, candidate.effort
    regulariser, m = solution.regulariser, solution.regulariser.declared.m
    is_checked = status != "estimate" and not candidate.has_integers
    return Fit(
        coef=solution.theta[1:],
        intercept=float(solution.theta[0]),
        objective=certificate.objective,
        gap=certificate.gap if is_checked else None,
        violation=certificate.violation,
        status=status,
        solver=effort.solver,
        iterations=effort.iterations + effort.polish_steps,
        seconds=0.0,
        residuals=problem.in_users_terms(certificate.residuals),
        duals=_duals(solution) if is_checked and regulariser.declared.rules else [],
        variables=regulariser.compiled.variables.values(solution.x) if regulariser.compiled else {},
        names=m.names,
        unidentified=m.labels(candidate.unidentified),
        loss=solution.loss if problem.declared.loss.needs_scale else problem.terms.loss,
        source=problem.source,
        effort=effort,
    )


def _duals(solution: Solution) -> Any:
    """One for each constraint: a list, or a dict if any has a name."""
    rules, rows, listed = solution.regulariser.declared.rules, solution.regulariser.data.rows, solution.row_duals
    of_regulariser, of_bounds, values = iter(solution.regulariser.duals(solution.duals)), iter(listed.of_bounds), []
    for rule in rules:
        if not rule.bounds:
            values.append(next(of_regulariser))
            continue
        entries = sum(next(of_bounds) / slope for _, slope in rule.bounds)
        dual = sparse.coo_array((entries, (listed.rows,)), shape=(rows.n,))
        values.append(dual.sum() if not rule.form.shape else dual if rows.lazy else dual.toarray())
    return by_name(solution.regulariser.declared, values)


def by_name(declared: Declaration, values: list[Any]) -> Any:
    rules = declared.rules
    if all(rule.name is None for rule in rules):
        return values
    return {
        i if rule.name is None else rule.name: value for i, (rule, value) in enumerate(zip(rules, values, strict=True))
    }
