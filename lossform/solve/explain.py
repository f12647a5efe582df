"""Which terms are to blame when a model is infeasible, unbounded, unsolved, or beyond a backend."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cvxpy as cp

from lossform.errors import Infeasible, InputError, Unbounded
from lossform.overlap import filtered_warnings
from lossform.solve import backends
from lossform.solve.request import Settings
from lossform.solve.view import View
from lossform.terms.declaration import Declaration
from lossform.terms.program import Program


def explain_infeasible(declared: Declaration, fails: Callable[[Declaration], bool]) -> Infeasible:
    base = declared.constraints_alone()
    numbered = _fewest(list(enumerate(base.rules)), lambda kept: fails(replace(base, rules=tuple(r for _, r in kept))))
    culprits = [f"constraint {i}: " * (i < len(declared.rules)) + rule.what for i, rule in numbered]
    text, names = "; ".join(culprits), declared.m.names
    if names:
        text = re.sub(r"\bcoef\[(\d+)\]", lambda found: f"m[{names[int(found[1])]!r}]", text)
    return Infeasible(f"These cannot all hold: {text}. Relax or remove one of them.")


def explain_unbounded(declared: Declaration, fails: Callable[[Declaration], bool]) -> Unbounded:
    costs = _fewest(list(declared.costs), lambda kept: fails(replace(declared, costs=tuple(kept))))
    culprit = " with ".join(cost.what for cost in costs) or f"the loss {declared.loss!r}"
    return Unbounded(
        f"The objective is unbounded: {culprit} falls for ever as the variables grow. "
        "Add a constraint or a penalty that stops it, or check its sign."
    )


def explain_stall(best: View) -> str:
    settings, costs = best.task.settings, best.task.frame.side.declared.costs
    remedy = "Try another solver or a larger tol" if settings.solver == "auto" else 'Use solver="auto"'
    # A term that falls ever more slowly, as −log does, leaves no proof that it is unbounded.
    suspects = [what for what, form in costs if not (isinstance(form, Program) or form.is_nonneg() or form.is_pwl())]
    hint = f" If {' or '.join(suspects)} can fall for ever, add a constraint that stops it." if suspects else ""
    return (
        f"{settings.solver} did not reach tol={settings.tol:g}: the best point has gap {best.gap:.1e} and "
        f"violation {best.violation:.1e} (the backend's status: {best.task.effort.status or 'none'}). "
        f"{remedy}; the error's .fit holds that point.{hint}"
    )


def _fewest(items: list[Any], fails: Callable[[list[Any]], bool]) -> list[Any]:
    """Drop items, in halves and then singly, as long as the rest still fail."""
    size = len(items)
    while size := size // 2 + (size > 1 and size % 2) if size > 1 else size:
        for first in reversed(range(0, len(items), size)):
            if fails(rest := items[:first] + items[first + size :]):
                items = rest
        size *= size > 1
    return items


def explain_unsupported(declared: Declaration, settings: Settings) -> InputError:
    m, solver = declared.m, settings.solver
    terms = list(declared.trees)
    terms += [
        (cost.what, cp.norm2(cp.Variable(2)))
        for cost in declared.costs
        if isinstance(cost.form, Program) and cost.form.cones
    ]
    terms += [
        (cost.what, cp.sum_squares(cp.Variable(2)))
        for cost in declared.costs
        if isinstance(cost.form, Program) and cost.form.P.any()
    ]
    structure = declared.loss_structure
    if structure is None or not settings.reduce:
        terms.append((f"the loss {declared.loss!r}", declared.loss.at_scale(1.0).total(m.residuals, None)))
    elif structure.curved or any(hinge.soft for hinge in structure.hinges):
        terms.append((f"the loss {declared.loss!r}", cp.sum_squares(cp.Variable(2))))
    trees = [tree for _, tree in terms]
    culprit = next((what for what, tree in terms if not _takes(solver, [tree])), "this mix of terms")
    able = [name for name in backends.installed() if _takes(name, trees)]
    remedy = f'Use solver="auto", or one of {able}.' if able else "Install a mixed-integer solver, such as SCIP."
    return InputError(
        f"{'No installed solver can' if solver == 'auto' else solver + ' cannot'} take {culprit}. {remedy}"
    )


def _takes(solver: str, trees: list[Any]) -> bool:
    costs = [tree for tree in trees if not isinstance(tree, cp.Constraint)]
    problem = cp.Problem(cp.Minimize(sum(costs)), [tree for tree in trees if isinstance(tree, cp.Constraint)])
    if solver == "auto":
        return any(_takes(name, trees) for name in backends.installed())
    if solver in backends.BACKENDS:
        return not problem.is_mixed_integer()
    try:
        with filtered_warnings("ignore"):
            problem.get_problem_data(solver.upper(), solver_opts={})
    except cp.SolverError:
        return False
    return True
