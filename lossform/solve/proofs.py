"""Proofs that a problem is infeasible or unbounded. A backend's word for either is never enough."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from lossform.data.arrays import Array, row_max, scale_rows, with_ones
from lossform.errors import Infeasible, Unbounded
from lossform.solve.fold import PART, first_wall
from lossform.solve.kkt import Yardstick, infeasibility
from lossform.solve.polish import polish
from lossform.solve.request import Answer, Request, Settings
from lossform.solve.task import Task
from lossform.solve.view import View
from lossform.terms.program import Program


def prove_failure(view: View, scaled: Program, complete: bool) -> None:
    """Raise Infeasible or Unbounded if either can be proved. `complete`: the program has every row."""
    task, structure = view.task, view.task.structure
    prove_infeasible(view)
    exact = (
        complete and not (structure.curved or task.settings.rough) and (view.plan.band == np.inf or structure.quadratic)
    )
    if exact and may_fall(task) and _falls_for_ever(scaled, task.settings.deadline):
        raise Unbounded


def prove_infeasible(view: View) -> None:
    """Raise Infeasible if the side's constraints and the view's kept walls show that."""
    frame, deadline = view.task.frame, view.task.settings.deadline
    if frame.side.has_curved_cost:
        if view.task.bare_fails():
            raise Infeasible
    elif frame.side.declared.rules and not view.overshot:
        constraints = _constraints(view)
        scalings = frame.reach, _own_units(constraints)
        if any(_is_infeasible(constraints._replace(A=constraints.A * units), deadline) for units in scalings):
            raise Infeasible


def may_fall(task: Task) -> bool:
    """False if the signs of the terms show that the objective is bounded below."""
    left, right = task.structure.derivatives(np.array([-1e90, 1e90]), 0.0)[0]
    return left > 0 or right < 0 or task.frame.side.may_fall


def _constraints(view: View) -> Program:
    """The side's constraints and the kept rows' walls, in θ, where rows that differ still look different."""
    side, structure = view.task.frame.side, view.task.structure
    parts = [side.program]
    if structure.walls and view.small.kept is not None:
        keys, X, table = view.small.kept
        walls = np.isin(keys // PART - first_wall(structure), range(len(structure.walls)))
        A = with_ones(X[walls]) * table[5, walls, None]
        parts.append(Program.of_rows(A, table[0, walls] + A @ view.theta, 0.0, np.inf))
    program = Program.stack(parts, len(view.theta))
    free = np.ones(len(program.c))
    free[0] = side.declared.m.has_intercept
    return program._replace(A=program.A * free)


def _own_units(program: Program) -> Array:
    """Units for the variables that, with some for the rows, bring the entries of [A, b] nearest to 1 in the log."""
    M = sparse.coo_array(sparse.hstack([sparse.coo_array(program.A), sparse.coo_array(program.b[:, None])]))
    M.eliminate_zeros()
    (m, k), entries = M.shape, np.arange(M.nnz)
    pairs = sparse.csr_array((np.ones(2 * M.nnz), (np.tile(entries, 2), np.append(M.row, m + M.col))), (M.nnz, m + k))
    logs = lsqr(pairs, -np.log(np.abs(M.data)), iter_lim=200)[0]
    return np.exp(logs[m:-1] - logs[-1])


def _relaxed(program: Program) -> Program:
    """½·distance² from each constraint, in its place; other rows do nothing."""
    lo, hi = (np.where(np.isinf(end), end, 0.0) for end in (program.lo, program.hi))
    return program._replace(lo=lo, hi=hi, soft=np.ones(len(lo)))


def _solve(program: Program, deadline: float, start: tuple[Array, Array] | None = None) -> Answer:
    m, k = program.A.shape
    z, u = start or (np.zeros(k), np.zeros(m))
    yardstick = Yardstick(np.ones(m), np.full(k, 1e-3), np.ones(k))
    return polish(Request(program, u, yardstick, Settings(deadline=deadline)), z, u, 1e-8 if start else 1.0)


def _is_infeasible(program: Program, deadline: float) -> bool:
    """Farkas: valid duals u with Aᵀu = 0 and bᵀu > 0. The point of least violation gives them."""
    program = _relaxed(program)
    live = program.hi > program.lo
    A, b = sparse.csr_array(program.A * live[:, None]), program.b * live
    rows = _root(program.by_cone(row_max(A))) ** 2
    A, b = sparse.diags_array(rows) @ A, rows * b
    for _ in range(12):  # Ruiz equilibration of [A, b]
        rows = _root(program.by_cone(np.maximum(row_max(A), np.abs(b))))
        A, b = sparse.diags_array(rows) @ A, rows * b
        A, b = A @ sparse.diags_array(_root(row_max(A.T))), b * _root(np.abs(b).max(initial=0.0))
    A = A.toarray() if isinstance(program.A, np.ndarray) else sparse.csr_array(A)
    program = program._replace(P=0 * program.P, c=0 * program.c, A=A, b=b)
    z, u = _solve(program, deadline)[:2]
    if z is None or not (size := np.abs(u).max(initial=0.0)) > 1e-9:
        return False
    u = _solve(program.centred(z).in_units(size, size), deadline).u  # again, in units of the violation
    sizes = program.by_cone(np.abs(u))
    return any(_is_farkas(program, u * (sizes > noise)) for noise in (1e-3, 1e-6, 1e-9))


def _is_farkas(program: Program, u: Array) -> bool:
    """Each variable's terms must cancel: one that is only small could be outdone by a point far enough away."""
    leak, margin = np.abs(u @ program.A), u @ program.b
    cancels = (leak <= 1e-9 * (program.by_cone(np.abs(u)) @ abs(program.A))).all() and leak.max() < 1e-4 * margin
    return bool(cancels and margin > 1e-8 * (np.abs(u) @ np.abs(program.b)))


def _root(sizes: Array) -> Array:
    return 1 / np.sqrt(np.where(sizes > 0, sizes, 1.0))


def _falls_for_ever(program: Program, deadline: float) -> bool:
    """Whether a direction d has P·d = 0, keeps the constraints, and lowers the objective at a steady rate.

    The least of ½‖d‖² + that rate is at d = 0 unless one does.
    """
    k, program = len(program.c), program.in_units(1.0, max(np.abs(program.c).max(), 1.0))
    sizes = row_max(program.P)
    A = scale_rows(program.P[sizes > 0], 1 / sizes[sizes > 0])
    zeros = np.zeros(A.shape[0])
    flat = Program(0 * program.P, 0 * program.c, A, zeros, zeros - np.inf, zeros + np.inf, zeros)
    recession = Program.stack([program._replace(P=0 * program.P, b=0 * program.b, soft=0 * program.soft), flat], k)
    identity = np.eye(k) if isinstance(recession.A, np.ndarray) else sparse.eye_array(k, format="csr")
    d, u = _solve(recession._replace(P=identity), deadline)[:2]
    if d is None or not (length := np.abs(d).max()) > 0:
        return False
    if _is_descent(recession, d / length):
        return True
    d = _solve(recession.in_units(1.0, length)._replace(P=identity), deadline, (d / length, u / length)).z
    return d is not None and _is_descent(recession, d / np.abs(d).max())  # a slight rate needs its own units


def _is_descent(recession: Program, d: Array) -> bool:
    there = recession.centred(d)
    scale = np.abs(recession.c) @ np.abs(d) + recession.heights() @ np.abs(there.b)
    return bool(infeasibility(there).max(initial=0.0) < 1e-10 and recession.value(d) < -1e-7 * scale)
