"""Built-in terms among the user's expressions, such as `cp.norm1(m.coef)`. The routes for wide data need them."""

from typing import Any

import cvxpy as cp
import numpy as np

from lossform.compiler.assembly import Setting, read_terms
from lossform.terms.constraints import Bounds, Limit
from lossform.terms.declaration import Declaration, Terms
from lossform.terms.internals import Inequality
from lossform.terms.jets import Unreadable
from lossform.terms.penalties import GroupLasso, Lasso, Penalty, Ridge
from lossform.terms.program import Program
from lossform.terms.symbols import Symbols
from lossform.terms.trees import scalar, substitute

AGREES = 1e-12  # the rounding of a sum over the columns


def as_built_in(terms: Terms, declared: Declaration) -> Terms:
    """The same model in built-in penalties and bounds, if all of its expressions are such; else the terms as given."""
    m, constraints = declared.m, terms.constraints
    penalties: list[tuple[float, Penalty]] = []
    if not declared.trees:
        return terms
    try:
        for (k, term), cost in zip(terms.penalties, declared.costs, strict=True):
            penalties += [(k, term)] if isinstance(cost.form, Program) else _penalties(cost.form, m)
        if not all(isinstance(rule.form, Limit) for rule in declared.rules):
            constraints = tuple((rule.name, _bounds(rule.form, m)) for rule in declared.rules)
    except Unreadable:
        return terms
    return terms._replace(penalty=Penalty.summing(tuple(penalties)) if penalties else None, constraints=constraints)


def _read(m: Symbols, cost: Any) -> Program:
    """If each row has one entry."""
    if any(variable is not m.coef for variable in cost.variables()):
        raise Unreadable
    found = read_terms(Setting(m, None, np.zeros(m.p + 1), is_dense=False), cost, [], [])
    if found.constant or (np.diff(found.program.A.indptr) != 1).any():
        raise Unreadable
    return found.program


def _penalties(expression: Any, m: Symbols) -> list[tuple[float, Penalty]]:
    """The lasso, ridge and group lasso that its rows suggest, if their sum has its value at a random point."""
    program = _read(m, expression)
    columns, plain = program.A.indices - 1, ~program.in_cone()
    if program.b.any() or program.smoothing.any() or (program.lo != -program.hi).any() or (columns[plain] >= m.p).any():
        raise Unreadable
    lasso = np.bincount(columns[plain], (program.hi * np.abs(program.A.data))[plain], m.p)
    ridge = program.P.diagonal()[1 : m.p + 1]
    groups = [columns[rows[1:]] for cones in program.cones for rows in cones.rows]
    if not np.isfinite(lasso).all() or any(group.max() >= m.p for group in groups):
        raise Unreadable
    found: list[Penalty] = [make(alphas) for make, alphas in ((Lasso, lasso), (Ridge, ridge)) if alphas.any()]
    found += [GroupLasso(program.c.max(), groups)] if groups else []
    probe = {m.coef.id: cp.Constant(np.random.default_rng(0).standard_normal(m.p))}
    given, *parts = (scalar(substitute(tree, probe).value) for tree in (expression, *(term(m) for term in found)))
    if program.c[: m.p + 1].any() or not abs(given - sum(parts)) <= AGREES * abs(given):
        raise Unreadable
    return [(1.0, term) for term in found]


def _bounds(constraint: Any, m: Symbols) -> Bounds:
    """coef ≤ b or coef ≥ b, whose duals are those of the `Bounds`."""
    if not isinstance(constraint, Inequality) or constraint.shape != (m.p,):
        raise Unreadable
    left, right = constraint.args
    if left is m.coef and right.is_constant():
        return Bounds(upper=np.broadcast_to(right.value, m.p).astype(float))
    if right is m.coef and left.is_constant():
        return Bounds(lower=np.broadcast_to(left.value, m.p).astype(float))
    raise Unreadable
