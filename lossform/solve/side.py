"""Everything but the folded rows, as one program: penalties, constraints, and a loss that has no structure."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, require_memory, row_max
from lossform.data.survey import Survey
from lossform.solve.compiler import Compiled, compile_terms
from lossform.terms.constraints import Limit
from lossform.terms.declaration import Declaration
from lossform.terms.program import Program
from lossform.terms.trees import uses


@dataclass(frozen=True, eq=False)
class Side:
    """Its variables x are θ = (intercept, coef) for the data without its offsets, then its own.

    The compiled terms come first.
    """

    declared: Declaration
    compiled: Compiled | None
    costs: list[Program]
    limits: list[Program]
    origin: Array
    has_loss: bool

    @classmethod
    def of(
        cls,
        declared: Declaration,
        survey: Survey,
        cap: Array | float,
        has_loss: bool,
        near: Array | None = None,
    ) -> "Side":
        """Expressions are scaled for coefficients of the data's size, up to `cap`, or for the point `near`."""
        m, rows = declared.m, survey.rows
        costs = [cost.form for cost in declared.costs]
        trees = [form for form in costs if not isinstance(form, Program)]
        trees += [declared.loss.total(m.residuals, rows.w)] if has_loss else []
        forms = [rule.form for rule in declared.rules if not rule.walls]
        constraints = [form for form in forms if not isinstance(form, Limit)]
        compiled = None
        if trees or constraints:
            block = None
            if any(uses(tree, m.residuals) for tree in trees + constraints):
                entries = rows.X.nnz if sparse.issparse(rows.X) else m.n * m.p
                require_memory(
                    50 * entries + 400 * m.n,
                    "Giving all rows to CVXPY",
                    "Use fewer rows, or terms that treat every row alike.",
                )
                block = rows.check().whole
            coefs = np.random.default_rng(0).standard_normal((3, m.p)) * np.minimum(
                survey.levels.spread / survey.shape.spread, cap
            )
            typical = [np.append(survey.levels.middle * m.has_intercept, coef) for coef in coefs]
            compiled = compile_terms(m, trees, constraints, block, typical, near, survey.origin)
        limits = [form.program() for form in forms if isinstance(form, Limit)]
        return cls(
            declared,
            compiled,
            [form for form in costs if isinstance(form, Program)],
            limits,
            survey.origin,
            has_loss,
        )

    @cached_property
    def parts(self) -> list[Program]:
        return ([self.compiled.program] if self.compiled else []) + self.limits + self.costs

    @cached_property
    def stacked(self) -> Program:
        """The built-in terms are stated in the user's θ, and so are moved."""
        d, first = len(self.origin), int(self.compiled is not None)
        parts = self.parts[:first] + [_shifted(part, self.origin) for part in self.parts[first:]]
        return Program.stack(parts, d) if parts else Program.empty(d)

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        """The rows r ≥ 0 that have a twin −r ≥ 0, and those twins."""
        A, b, lo, hi = self.stacked[2:6]
        rows = np.flatnonzero((lo == -np.inf) & (hi == 0))
        if len(rows) < 2:
            return rows[:0], rows[:0]
        keys = ((A * np.cos(np.arange(A.shape[1]))).sum(axis=1) + b)[rows]
        rising, falling = rows[keys > 0], rows[keys < 0]
        _, i, j = np.intersect1d(keys[keys > 0], -keys[keys < 0], return_indices=True)
        i, j = rising[i], falling[j]
        exact = (row_max(A[i] + A[j]) == 0) & (b[i] == -b[j])
        return i[exact], j[exact]

    @cached_property
    def program(self) -> Program:
        """With each pair as one equation. Its two duals could grow together without end, and swamp the check."""
        (kept, idle), lo, hi = self.pairs, self.stacked.lo.copy(), self.stacked.hi.copy()
        hi[kept], lo[idle] = np.inf, 0.0
        return self.stacked._replace(lo=lo, hi=hi)

    @cached_property
    def as_given(self) -> Program:
        """In the user's θ."""
        return _shifted(self.stacked, -self.origin)

    @cached_property
    def may_fall(self) -> bool:
        """False if its sign shows that the cost is bounded below."""
        return self.compiled is not None and not self.compiled.cost.is_nonneg()

    @property
    def has_curved_cost(self) -> bool:
        """Whether some rows only define a cost. They always hold, so they can only mislead a proof of infeasibility."""
        return self.compiled is not None and not self.compiled.cost.is_affine()

    @property
    def has_powers(self) -> bool:
        """Whether some cones stand for powers, and so suit only points of the size that they were scaled for."""
        return self.compiled is not None and bool(self.compiled.rescaler.atoms)

    def to_user(self, x: Array) -> Array:
        x = x.copy()
        x[0] += self.origin[0] - self.origin[1:] @ x[1 : len(self.origin)]
        return x

    def value(self, x: Array) -> float:
        """The penalties, and the loss if it is here, at x."""
        total = self.compiled.value(x[: len(self.compiled.program.c)]) if self.compiled else 0.0
        return total + sum(_least_value(cost, self.to_user(x[: len(self.origin)])) for cost in self.costs)

    def duals(self, u: Array) -> list[Any]:
        """The dual of each constraint that is not a wall, in order."""
        (kept, idle), u = self.pairs, u.copy()
        u[kept], u[idle] = np.minimum(u[kept], 0.0), np.minimum(-u[kept], 0.0)
        row = len(self.compiled.program.b) if self.compiled else 0
        compiled, duals = iter(self.compiled.duals(u[:row]) if self.compiled else ()), []
        for rule in self.declared.rules:
            if isinstance(rule.form, Limit):
                shape = rule.form.A.shape[:-1]
                duals.append((0.0 - u[row : (row := row + int(np.prod(shape)))]).reshape(shape)[()])
            elif not rule.walls:
                duals.append(next(compiled))
        return duals


def _shifted(program: Program, origin: Array) -> Program:
    """With θ₀ + origin₀ − origin₁·coef in place of the intercept."""
    if not origin.any() or not (program.c[0] or abs(program.A[:, :1]).sum() or abs(program.P[:1]).sum()):
        return program
    k = len(program.c)
    C = sparse.eye_array(k, format="lil")
    C[0, 1 : len(origin)] = -origin[1:]
    moved = program.centred(np.eye(1, k)[0] * origin[0])
    return moved.substituted(C.toarray() if isinstance(moved.A, np.ndarray) else C)


def _least_value(cost: Program, theta: Array) -> float:
    """A built-in penalty at θ. Its own variables, if any, each bound one norm and take that norm's value."""
    x = np.pad(theta, (0, len(cost.c) - len(theta))) if cost.cones else theta
    for group in cost.cones:
        norms = np.linalg.norm(cost.A[group.rows[:, 1:]] @ x, axis=1)
        x = x - norms @ cost.A[group.rows[:, 0]]
    return cost.value(x)
