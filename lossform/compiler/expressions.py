"""CVXPY expressions and constraints as one program, with the way back to their values and duals."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.compiler.assembly import Assembled, DualReader, Setting, read_terms
from lossform.compiler.powers import Rescaler, around
from lossform.compiler.smooth import Smooth
from lossform.data.arrays import EPS, TINY, Array, Matrix, dense, nonzeros, require_memory
from lossform.errors import InputError
from lossform.overlap import filtered_warnings
from lossform.terms.internals import ConeData, Equality, Inequality, NonPos, Pnorm, Zero, cone_data, set_unchecked
from lossform.terms.jets import Unreadable
from lossform.terms.program import Cones, Program
from lossform.terms.symbols import DENSE_COLUMNS
from lossform.terms.trees import scalar, substitute, summands, value_at

DIFFERENCE_STEP = 1e-9  # relative: far above rounding, and small enough to stay on one piece of a function
COMPILED_NUMBERS = 50  # that CVXPY and a solver hold for each entry of X; a row costs as much as eight entries


class Variables(NamedTuple):
    """The values of the model's symbols, and of the user's own variables, at a point x."""

    setting: Setting
    own: list[tuple[cp.Variable, slice]]  # each with its place in x

    def values(self, x: Array) -> dict[str, Any]:
        """Of the user's own variables, by name."""
        values = {}
        for variable, place in self.own:
            value = x[place].reshape(variable.shape, order="F")
            values[variable.name()] = np.asarray(variable.project(value) if _is_discrete(variable) else value)[()]
        return values

    def evaluate(self, trees: list[Any], x: Array) -> list[Any]:
        m, block, origin = self.setting.m, self.setting.block, self.setting.origin
        theta = x[: m.p + 1]
        values = {variable.id: value for (variable, _), value in zip(self.own, self.values(x).values(), strict=True)}
        values[m.coef.id] = theta[1:]
        if m.has_intercept:
            values[m.intercept.id] = theta[0] + origin[0] - origin[1:] @ theta[1:]
        if block is not None:
            values[m.residuals.id] = block.residuals(theta)
        return [value_at(tree, values) for tree in trees]


class Twins(NamedTuple):
    """For CVXPY, the expressions are rewritten on one vector x, and on a twin of each of the user's variables."""

    x: cp.Variable
    variables: Variables
    twins: list[cp.Variable]

    def evaluate(self, trees: list[Any], x: Array) -> list[Any]:
        set_unchecked(self.x, np.resize(x, self.x.size))
        for twin, value in zip(self.twins, self.variables.values(x).values(), strict=True):
            set_unchecked(twin, np.asarray(value))
        return [_value(tree) for tree in trees]


@dataclass(frozen=True, eq=False)
class Compiled:
    """The program's variables are θ, then the user's own, then CVXPY's. A longer x may be given for them."""

    program: Program
    variables: Variables
    rescaler: Rescaler
    cost: Any
    written: list[Any]  # the constraints to evaluate as they were written
    readers: list[list[DualReader]]  # for each constraint
    constant: float
    smooth: tuple[Smooth, ...]
    is_read: bool  # by lossform; CVXPY's own rewriting is trusted for what is affine

    def evaluate(self, trees: list[Any], x: Array) -> list[Any]:
        """Parts of `cost` or of `written`."""
        return self.rescaler.evaluate(trees, x)

    def _sensitivities(self, trees: list[Any], x: Array, values: list[Any]) -> list[Any]:
        """About Σⱼ |xⱼ·∂f/∂xⱼ| for each expression f: the size of its terms."""
        moved = [self.evaluate(trees, point) for point in around(x, DIFFERENCE_STEP)]
        changes = (np.abs(a - value) + np.abs(b - value) for value, a, b in zip(values, *moved, strict=True))
        return [np.nan_to_num(change) / DIFFERENCE_STEP for change in changes]

    def _programs_value(self, x: Array) -> float:
        x = x[: len(self.program.c)]
        return self.program.value(x) + self.constant + sum(term.value(x) for term in self.smooth)

    def value(self, x: Array) -> float:
        """The cost, from the expressions themselves."""
        value = scalar(self.evaluate([self.cost], x)[0])
        return value if np.isfinite(value) else self._programs_value(x)  # rounding can leave a domain

    def understatement(self, x: Array) -> float:
        """By how much the cost differs from what the program takes it to be, beyond rounding."""
        if self.cost.is_constant() or (self.cost.is_affine() and not self.is_read):
            return 0.0
        value, k = self.value(x), len(self.program.c)
        excess = value - self._programs_value(x)
        excess = abs(excess) if self.is_read else excess
        if excess <= DIFFERENCE_STEP * abs(value):  # too little to matter, so its rounding is not worth finding
            return max(excess - (k + 2) * EPS * abs(value), 0.0)
        (sensitivity,) = self._sensitivities([self.cost], x, [value])
        terms = scalar(sensitivity) + abs(self.constant) + np.abs(self.program.c) @ np.abs(x[:k])
        return max(excess - (k + 2) * EPS * terms, 0.0)

    def violation(self, x: Array) -> float:
        """Of the constraints as they were written, relative to the size of their terms."""
        worst = 0.0
        for constraint in self.written:
            left, right = values = self.evaluate(constraint.args, x)
            excess = np.abs(left - right) if isinstance(constraint, Equality) else left - right
            terms = np.abs(left) + np.abs(right)
            if np.any(excess > DIFFERENCE_STEP / 1000 * terms):
                terms = terms + sum(self._sensitivities(constraint.args, x, values))
            worst = max(worst, float(np.nan_to_num(excess / (terms + TINY)).max()))
        return worst

    def duals(self, u: Array) -> list[Any]:
        parts = [[part.read(u) for part in reader] for reader in self.readers]
        return [dual[0] if len(dual) == 1 else dual for dual in parts]


def _value(tree: Any) -> Any:
    try:
        return tree.value
    except AssertionError:  # CVXPY's perspective has no value where its scale is 0
        return np.full(tree.shape, np.nan)


def compile_terms(
    setting: Setting, costs: list[Any], constraints: list[cp.Constraint], typical: list[Array], near: Array | None
) -> Compiled:
    """`typical` are values of θ of the expected size, and `near` is an earlier answer. Both are for the data less
    its origin, as is the program, so that no offset is summed over rows and rounded.

    lossform's own reader is tried first. It takes all of the terms or none.
    """
    m, cost = setting.m, sum(costs[1:], costs[0]) if costs else cp.Constant(0.0)
    symbols = {m.coef.id, m.residuals.id} | ({m.intercept.id} if m.has_intercept else set())
    own = list({v.id: v for tree in (cost, *constraints) for v in tree.variables() if v.id not in symbols}.values())
    if len({variable.name() for variable in own}) < len(own):
        raise InputError("Two of the model's own CVXPY variables share a name. Give each its own name.")
    ends = np.cumsum([m.p + 1, *(variable.size for variable in own)])
    variables = Variables(setting, [(variable, slice(*ends[i : i + 2])) for i, variable in enumerate(own)])
    try:
        program, constant, readers, smooth = read_terms(setting, cost, constraints, own)
    except Unreadable:
        typical = [np.pad(theta, (0, ends[-1] - len(theta))) for theta in typical]
        return _compiled_by_cvxpy(variables, cost, constraints, typical, near)
    rescaler = Rescaler(variables.evaluate, [], None)
    return Compiled(program, variables, rescaler, cost, constraints, readers, constant, smooth, is_read=True)


def _compiled_by_cvxpy(
    variables: Variables, cost: Any, constraints: list[Any], typical: list[Array], near: Array | None
) -> Compiled:
    setting = variables.setting
    m, block, origin = setting.m, setting.block, setting.origin
    x = cp.Variable(len(typical[0]) + sum(np.prod(shape, dtype=int) for c in constraints for shape in _dual_shapes(c)))
    coef, intercept = x[1 : m.p + 1], x[0] if m.has_intercept else cp.Constant(0.0)
    users = intercept + origin[0] - origin[1:] @ coef if origin.any() else intercept
    replacements = {m.coef.id: coef} | ({m.intercept.id: users} if m.has_intercept else {})
    if block is not None:
        entries = block.X.nnz if sparse.issparse(block.X) else block.X.size
        remedy = "Use fewer rows, or terms that treat every row alike."
        require_memory(COMPILED_NUMBERS * (entries + 8 * m.n), "Giving all rows to CVXPY", remedy)
        replacements[m.residuals.id] = block.y - block.X @ coef - intercept
    twins, slots = [_twin(variable) for variable, _ in variables.own], _Slots(x, m.p + 1)
    replacements |= {variable.id: twin for (variable, _), twin in zip(variables.own, twins, strict=True)}
    links = [twin == slots.take(twin.shape)[0] for twin in twins]
    rescaler = Rescaler(Twins(x, variables, twins).evaluate, typical, near)
    cost, *constraints = (substitute(tree, replacements) for tree in (cost, *constraints))
    program, constant, readers, _ = _canonicalised(setting, cost, constraints, links, slots, rescaler)
    written = [form for form in constraints if isinstance(form, Inequality) and not form.expr.is_affine()]
    return Compiled(program, variables, rescaler, cost, written, readers, constant, (), is_read=False)


@dataclass
class _Slots:
    """Hands out the entries of x in turn."""

    x: cp.Variable
    used: int

    def take(self, shape: tuple[int, ...]) -> tuple[Any, slice]:
        place = slice(self.used, self.used + int(np.prod(shape)))
        self.used = place.stop
        if not shape:
            return self.x[place.start], place
        return self.x[place] if len(shape) == 1 else cp.reshape(self.x[place], shape, order="F"), place


def _canonicalised(
    setting: Setting, cost: Any, constraints: list[Any], links: list[Any], free: _Slots, rescaler: Rescaler
) -> Assembled:
    """Everything is written on one vector x, so that the columns are known. Each constraint also gets a
    variable added to it, whose columns E show where its dual went (−Eᵀu), and which is then dropped.
    """
    x, kept = free.x, free.used
    marked, markers = [], []
    for given in constraints:
        constraint, rate = rescaler.constraint(given)
        slots = [free.take(shape) for shape in _dual_shapes(constraint)]
        args = [arg + slot for arg, (slot, _) in zip(constraint.args, slots, strict=False)]
        if _is_ball(constraint):  # one cone with a constant bound, which shows how far the variables can move
            inside = cp.vec(constraint.args[0].args[0], order="F")
            marked.append(cp.SOC(constraint.args[1] - slots[0][0], inside))
        else:
            marked.append(constraint.copy(args + constraint.args[len(args) :]))
        sign = -1.0 if isinstance(constraint, Inequality | Equality | Zero | NonPos) else 1.0
        is_inequality = isinstance(constraint, Inequality)
        markers.append([(place, np.broadcast_to(sign * rate, slot.shape), is_inequality) for slot, place in slots])

    rows = marked + links or [0 * x[0] >= -1]  # SCS needs one
    unrecorded = replace(rescaler, atoms=[])  # a quadratic cost needs no cone
    objective = sum(k * (unrecorded if term.is_qpwa() else rescaler).tree(term) for k, term in summands(cost))
    problem = cp.Problem(cp.Minimize(objective + 0 * cp.sum(x)), rows)
    discrete = problem.is_mixed_integer() or any(isinstance(form, cp.FiniteSet) for form in constraints)
    with filtered_warnings("ignore"):
        try:
            found = cone_data(problem, x, discrete)
        except cp.SolverError as error:
            raise InputError(
                f"The model has a term that is not a convex cone constraint. Rewrite it. {error}"
            ) from None
    first, A = found.first_column, sparse.csc_array(found.data["A"])
    columns = np.r_[first : first + kept, :first, first + x.size : A.shape[1]]
    readers = [
        [DualReader(nonzeros(A[:, first + at.start : first + at.stop]), rate, signed) for at, rate, signed in marker]
        for marker in markers
    ]
    program = _program(found.data, A, columns, setting.is_dense and len(columns) - setting.m.p <= DENSE_COLUMNS)
    program = _with_integers(program, found, columns) if discrete else program
    return Assembled(program, found.constant, readers)


def _dual_shapes(constraint: cp.Constraint) -> list[tuple[int, ...]]:
    if isinstance(constraint, Inequality | Equality):
        return [constraint.shape]
    return [] if isinstance(constraint, cp.FiniteSet) else [arg.shape for arg in constraint.args]


def _is_ball(constraint: cp.Constraint) -> bool:
    norm, bound = constraint.args[0], constraint.args[-1]
    if not (isinstance(constraint, Inequality) and isinstance(norm, Pnorm) and not constraint.shape):
        return False
    return norm.p == 2 and norm.args[0].is_affine() and bound.is_constant() and bound.value < np.inf


def _is_discrete(var: cp.Variable) -> bool:
    return bool(var.attributes["integer"] or var.attributes["boolean"])


def _with_integers(program: Program, found: ConeData, columns: Array) -> Program:
    """Mark the integer variables, and hold the boolean ones between 0 and 1."""
    boolean, integer = (np.flatnonzero(np.isin(columns, index)) for index in (found.boolean, found.integer))
    picks = sparse.eye_array(len(columns), format="csr")[boolean].toarray()
    bounds = Program.of_rows(np.vstack([-picks, picks]), np.repeat([0.0, 1.0], len(boolean)), -np.inf, 0.0)
    integer = np.append(boolean, integer)
    return Program.stack([program, bounds], len(columns))._replace(integer=integer, grain=np.ones(len(integer)))


def _twin(var: cp.Variable) -> cp.Variable:
    twin = cp.Variable(var.shape, **var.attributes)
    set_unchecked(twin, np.zeros(var.shape))
    return twin


def _program(data: dict[str, Any], A: Matrix, columns: Array, make_dense: bool) -> Program:
    dims, b = data["dims"], data["b"]
    P = sparse.csr_array(data.get("P", (A.shape[1],) * 2), dtype=float)[columns][:, columns]
    hi = np.full(len(b), np.inf)
    hi[dims.zero : dims.zero + dims.nonneg] = 0.0
    cones, row = [], dims.zero + dims.nonneg
    psd = [order * (order + 1) // 2 for order in dims.psd]
    for kind, listed in (
        ("soc", dims.soc),
        ("psd", psd),
        ("exp", [3] * dims.exp),
        ("power", [3] * len(dims.p3d)),
    ):
        sizes = np.array(listed, dtype=np.intp)
        firsts, row = row + sizes.cumsum() - sizes, row + sizes.sum()
        alpha = np.array(dims.p3d) if kind == "power" else None
        cones += [Cones(kind, firsts[sizes == size, None] + np.arange(size), alpha) for size in np.unique(sizes)]
    A = A[:, columns].tocsr()
    P, A = (dense(P), dense(A)) if make_dense else (P, A)
    program = Program(P, data["c"][columns], A, b, np.full(len(b), -np.inf), hi, np.zeros(len(b)), tuple(cones))
    return program.without_infinities()
