"""Everything but the row loss, as one program: penalties, constraints, and a loss that has no fast form."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from lossform.compiler.assembly import Setting
from lossform.compiler.expressions import Compiled, compile_terms
from lossform.compiler.smooth import Smooth
from lossform.data.arrays import EPS, Array, Matrix, require_memory, row_max
from lossform.data.survey import Centred
from lossform.terms.constraints import Limit
from lossform.terms.declaration import Declaration
from lossform.terms.program import Program
from lossform.terms.trees import uses

NEGLIGIBLE = 1e-3  # of the largest argument of a power: a smaller one is resolved as finely as one of this size
SHARES = 100.0 ** -np.arange(8)  # down to where a coefficient's effect is lost in the rounding of y
COPIES = 6  # of X, that a program which holds every row and its solve need


@dataclass(frozen=True, eq=False)
class Regulariser:
    """Its variables x are θ = (intercept, coef) for the centred data, then its own. The compiled terms come first."""

    declared: Declaration
    data: Centred
    compiled: Compiled | None
    limits: list[Program]
    costs: list[Program]
    has_loss: bool
    is_dense: bool

    @classmethod
    def of(
        cls,
        declared: Declaration,
        data: Centred,
        coef_sizes: Array | float = 1.0,
        has_loss: bool = False,
        near: Array | None = None,
        is_dense: bool = True,
        allow_curves: bool = False,
    ) -> "Regulariser":
        """Powers are scaled for coefficients of these sizes, or for the point `near`."""
        m, rows = declared.m, data.rows
        costs = [cost.form for cost in declared.costs]
        forms = [rule.form for rule in declared.rules if not rule.bounds]
        expressions = [form for form in costs if not isinstance(form, Program)]
        constraints = [form for form in forms if not isinstance(form, Limit)]
        if has_loss:
            expressions.append(declared.loss.total(m.residuals, rows.w))
        compiled = None
        if expressions or constraints:
            block = None
            if any(uses(tree, m.residuals) for tree in expressions + constraints):
                entries = rows.X.nnz if sparse.issparse(rows.X) else m.n * m.p
                remedy = "Use fewer rows, or terms that treat every row alike."
                require_memory(COPIES * (entries + 8 * m.n), "Solving all rows at once", remedy)
                block = rows.check().whole
            coefs = np.random.default_rng(0).standard_normal((3, m.p)) * coef_sizes
            typical = [np.append(data.levels.middle if m.has_intercept else 0.0, coef) for coef in coefs]
            compiled = compile_terms(
                Setting(m, block, data.origin, is_dense, allow_curves), expressions, constraints, typical, near
            )
        limits = [form.program() for form in forms if isinstance(form, Limit)]
        programs = [form for form in costs if isinstance(form, Program)]
        if is_dense:
            limits, programs = ([part.densified() for part in parts] for parts in (limits, programs))
        return cls(declared, data, compiled, limits, programs, has_loss, is_dense)

    @property
    def d(self) -> int:
        """The length of θ."""
        return len(self.data.origin)

    @property
    def is_empty(self) -> bool:
        return not (self.compiled or self.limits or self.costs)

    @cached_property
    def stacked(self) -> Program:
        """The built-in terms are stated in the user's θ, and so are moved."""
        parts = [self.compiled.program] if self.compiled else []
        parts += [_shifted(part, self.data.origin) for part in self.limits + self.costs]
        return Program.stack(parts, self.d) if parts else Program.empty(self.d, self.is_dense)

    @cached_property
    def opposites(self) -> tuple[Array, Array]:
        """The rows r ≥ 0 that have a twin −r ≥ 0, and those twins."""
        A, b = self.stacked.A, self.stacked.b
        rows = np.flatnonzero((self.stacked.lo == -np.inf) & (self.stacked.hi == 0))
        if len(rows) < 2:
            return rows[:0], rows[:0]
        mix = np.cos(np.arange(A.shape[1]))
        hashes = (((A * mix).sum(axis=1) if self.stacked.is_dense else A @ mix) + b)[
            rows
        ]  # those of twins are opposite
        positive, negative = rows[hashes > 0], rows[hashes < 0]
        _, i, j = np.intersect1d(hashes[hashes > 0], -hashes[hashes < 0], return_indices=True)
        first, second = positive[i], negative[j]
        exact = (row_max(A[first] + A[second]) == 0) & (b[first] == -b[second])
        return first[exact], second[exact]

    @cached_property
    def program(self) -> Program:
        """With each pair of opposites as one equation, since their two duals could grow together without end."""
        (kept, idle), lo, hi = self.opposites, self.stacked.lo.copy(), self.stacked.hi.copy()
        hi[kept], lo[idle] = np.inf, 0.0
        return self.stacked._replace(lo=lo, hi=hi)

    @cached_property
    def smooth(self) -> tuple[Smooth, ...]:
        """The smooth costs, which `program` leaves out, over all of x."""
        terms, k = self.compiled.smooth if self.compiled else (), len(self.stacked.c)
        return tuple(replace(term, A=_widened(term.A, k, self.stacked.is_dense)) for term in terms)

    @cached_property
    def as_given(self) -> Program:
        """In the user's θ."""
        return _shifted(self.stacked, -self.data.origin)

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

    def affordable_share(self, coef_sizes: Array, gain: float) -> float:
        """The largest share t at which the compiled cost of t·coef_sizes is below t·gain; 1 if there is none."""
        assert self.compiled is not None
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(coef_sizes))
        x = np.zeros(len(self.compiled.program.c))
        x[1 : self.d] = signs * coef_sizes
        if self.compiled.cost.is_affine() or not gain:
            return 1.0
        least = self.compiled.value(0 * x)
        return next((t for t in SHARES if not self.compiled.value(t * x) - least > t * gain * len(signs)), 1.0)

    def magnification(self, x: Array) -> float:
        """How many times larger an error in the cones is, as a share of the powers' values at x."""
        return self.compiled.rescaler.magnification(x, self.raised(x)) if self.compiled and self.has_powers else 1.0

    def raised(self, x: Array, least: Array | float = 0.0) -> Array:
        """x with no coefficient below `least`, and nothing negligible beside its fellows or beside y's rounding."""
        assert self.compiled is not None
        block, d, sizes = self.data.pilot.whole, self.d, np.abs(x)
        norms = np.append(1.0, block.weights @ abs(block.X) / block.weights.sum())
        floors = np.zeros(len(x))
        floors[:d] = np.where(norms > 0, EPS / NEGLIGIBLE * self.data.levels.spread / norms, 0.0)
        used = np.where(row_max(self.compiled.program.A.T)[1:d] > 0, sizes[1:d], 0.0)
        fellows = np.fmin(used.max(initial=0.0), (used * norms[1:]).max(initial=0.0) / norms[1:])  # in value and effect
        floors[1:d] = np.fmax(floors[1:d], np.fmax(least, NEGLIGIBLE * fellows))
        for _, place in self.compiled.variables.own:
            floors[place] = NEGLIGIBLE * sizes[place].max()
        return np.copysign(np.maximum(sizes, floors), x)

    def with_norms(self, x: Array) -> Array:
        """x with each variable that bounds a norm in a built-in penalty set to that norm."""
        x, first = x.copy(), len(self.compiled.program.c) if self.compiled else self.d
        for cost in self.costs:
            own = slice(first, first := first + len(cost.c) - self.d)
            x[own] = _with_norms(cost, self.data.to_user(x[: self.d]))[self.d :]
        return x

    def value(self, x: Array) -> float:
        """The penalties, and the loss if it is here, at x."""
        theta = self.data.to_user(x[: self.d])
        total = self.compiled.value(x) if self.compiled else 0.0
        return total + sum(cost.value(_with_norms(cost, theta)) for cost in self.costs)

    def duals(self, u: Array) -> list[Any]:
        """The dual of each constraint that is not a bound on the residuals, in order."""
        (kept, idle), u = self.opposites, u.copy()
        u[kept], u[idle] = np.minimum(u[kept], 0.0), np.minimum(-u[kept], 0.0)
        row = len(self.compiled.program.b) if self.compiled else 0
        compiled, duals = iter(self.compiled.duals(u[:row]) if self.compiled else ()), []
        for rule in self.declared.rules:
            if isinstance(rule.form, Limit):
                dual = 0.0 - u[row : (row := row + rule.form.A.shape[0])]
                duals.append(dual[0] if rule.form.is_scalar else dual)
            elif not rule.bounds:
                duals.append(next(compiled))
        return duals


def _widened(A: Matrix, k: int, is_dense: bool) -> Matrix:
    if is_dense:
        return A if A.shape[1] == k else np.pad(A, ((0, 0), (0, k - A.shape[1])))
    A = sparse.csr_array(A)
    return sparse.csr_array((A.data, A.indices, A.indptr), shape=(A.shape[0], k))


def _shifted(program: Program, origin: Array) -> Program:
    """With θ₀ + origin₀ − origin₁·coef in place of the intercept."""
    if not origin.any() or not (program.c[0] or abs(program.A[:, :1]).sum() or abs(program.P[:1]).sum()):
        return program
    k = len(program.c)
    C = sparse.eye_array(k, format="lil")
    C[0, 1 : len(origin)] = -origin[1:]
    moved = program.centred(np.eye(1, k)[0] * origin[0])
    return moved.substituted(C.toarray() if moved.is_dense else C)


def _with_norms(cost: Program, theta: Array) -> Array:
    """θ and a built-in penalty's own variables, each of which is the head of one cone."""
    x = np.pad(theta, (0, len(cost.c) - len(theta))) if cost.cones else theta
    for group in cost.cones:
        norms = np.linalg.norm((cost.b - cost.A @ x)[group.rows[:, 1:]], axis=1)
        x = x - norms @ cost.A[group.rows[:, 0]]
    return x
