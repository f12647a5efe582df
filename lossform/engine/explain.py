"""Which terms are to blame when a model is infeasible, unbounded, unsolved, or beyond a backend."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.certificate.optimality import Certificate
from lossform.data.arrays import TINY
from lossform.errors import Infeasible, Unbounded, UnsupportedModel
from lossform.overlap import filtered_warnings
from lossform.reductions.candidate import Candidate
from lossform.solvers import dispatch
from lossform.solvers.interface import Options
from lossform.terms.declaration import Declaration
from lossform.terms.program import Program


def explain_infeasible(declared: Declaration, fails: Callable[[Declaration], bool]) -> Infeasible:
    base = declared.constraints_alone()
    numbered = _fewest(list(enumerate(base.rules)), lambda kept: fails(replace(base, rules=tuple(r for _, r in kept))))
    culprits = [f"constraint {i}: {rule.what}" if i < len(declared.rules) else rule.what for i, rule in numbered]
    text, names = "; ".join(culprits), declared.m.names
    if names:
        text = re.sub(r"\bcoef\[(\d+)\]", lambda found: f"m[{names[int(found[1])]!r}]", text)
    if len(culprits) == 1 and numbered[0][0] >= len(declared.rules):
        return Infeasible(
            f"No fit lies within {numbered[0][1].name}. Widen that domain, or drop the rows that leave it."
        )
    return Infeasible(f"These cannot all hold: {text}. Relax or remove one of them.")


def explain_unbounded(declared: Declaration, fails: Callable[[Declaration], bool]) -> Unbounded:
    costs = _fewest(list(declared.costs), lambda kept: fails(replace(declared, costs=tuple(kept))))
    culprit = " with ".join(cost.what for cost in costs) or f"the loss {declared.loss!r}"
    return Unbounded(
        f"The objective is unbounded: {culprit} falls for ever as the variables grow. "
        "Add a constraint or a penalty that stops it, or check its sign."
    )


def explain_stall(declared: Declaration, options: Options, best: tuple[Candidate, Certificate] | None) -> str:
    if best is None:
        return "No point was found. If the loss overflows, give y in smaller units; else allow more time."
    candidate, certificate = best
    remedy = "Try another solver or a larger tol" if options.solver == "auto" else 'Use solver="auto"'
    # A term that falls ever more slowly, as −log does, leaves no proof that it is unbounded.
    suspects = [
        cost.what
        for cost in declared.costs
        if not (isinstance(cost.form, Program) or cost.form.is_nonneg() or cost.form.is_pwl())
    ]
    if declared.row_loss and declared.row_loss.curves and np.abs(declared.row_loss.far_slopes()).min() < np.sqrt(TINY):
        suspects.append(f"the loss {declared.loss!r}")
    elif declared.row_loss is None and declared.has_exponential_loss:
        suspects.append(f"the loss {declared.loss!r} (as a logistic loss does on separable data)")
    hint = (
        f" If {' or '.join(suspects)} can fall for ever, add a constraint or a penalty that stops it."
        if suspects
        else ""
    )
    return (
        f"{options.solver} did not reach tol={options.tol:g}: the best point has gap {certificate.gap:.1e} and "
        f"violation {certificate.violation:.1e} (worst condition: {certificate.worst}; the solver's status: "
        f"{candidate.effort.status or 'none'}). {remedy}; the error's .fit holds that point.{hint}"
    )


def _fewest(items: list[Any], fails: Callable[[list[Any]], bool]) -> list[Any]:
    """Drop items, in halves and then singly, as long as the rest still fail."""
    size = len(items)
    while size > 0:
        size = (size + 1) // 2
        for first in reversed(range(0, len(items), size)):
            if fails(rest := items[:first] + items[first + size :]):
                items = rest
        size = size if size > 1 else 0
    return items


def explain_unsupported(declared: Declaration, options: Options) -> UnsupportedModel:
    m, solver = declared.m, options.solver
    terms = list(declared.trees)
    terms += [
        (cost.what, cp.norm2(cp.Variable(2)))
        for cost in declared.costs
        if isinstance(cost.form, Program) and cost.form.cones
    ]
    terms += [
        (cost.what, cp.sum_squares(cp.Variable(2)))
        for cost in declared.costs
        if isinstance(cost.form, Program) and cost.form.P.diagonal().any()
    ]
    structure = declared.row_loss
    if structure is None or not options.reduce:
        terms.append((f"the loss {declared.loss!r}", declared.loss.at_scale(1.0).total(m.residuals, None)))
    elif structure.is_curved or any(plq.smoothing for plq in structure.plqs):
        terms.append((f"the loss {declared.loss!r}", cp.sum_squares(cp.Variable(2))))
    trees = [tree for _, tree in terms]
    culprit = next((what for what, tree in terms if not _takes(solver, [tree])), "this mix of terms")
    able = [name for name in dispatch.installed() if solver != "auto" and _takes(name, trees)]
    remedy = f'Use solver="auto", or one of {able}.' if able else "Install a mixed-integer solver, such as SCIP."
    return UnsupportedModel(
        f"{'No installed solver can' if solver == 'auto' else solver + ' cannot'} take {culprit}. {remedy}"
    )


def _takes(solver: str, trees: list[Any]) -> bool:
    costs = [tree for tree in trees if not isinstance(tree, cp.Constraint)]
    problem = cp.Problem(cp.Minimize(sum(costs)), [tree for tree in trees if isinstance(tree, cp.Constraint)])
    if solver == "auto":
        return any(_takes(name, trees) for name in dispatch.installed())
    if solver in dispatch.BACKENDS:
        return not problem.is_mixed_integer()
    try:
        with filtered_warnings("ignore"):
            problem.get_problem_data(solver.upper(), solver_opts={})
    except cp.SolverError:
        return False
    return True
