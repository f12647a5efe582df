"""The search for a ray that shows a program infeasible or unbounded. The certificate judges what is found."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from lossform.certificate.rays import CANCELS, proves_infeasible, proves_unbounded
from lossform.data.arrays import Array, identity, row_max, scale_rows
from lossform.solvers.interface import Answer, Options, Request
from lossform.solvers.polish import polish
from lossform.terms.program import Program

RUIZ_ROUNDS = 12  # each takes the root of the imbalance
NOISE_LEVELS = (1e-3, 1e-6, 1e-9)  # below which a dual may be only the solver's noise
GRADIENT_SCALE = 1e-3  # the cost is near 0 here, so the duals' own terms set the scale
NEAR = 1e-8  # the error of a start that an earlier solve gave


def is_infeasible(program: Program, sizes: Array, deadline: float) -> bool:
    """In the units of the variables' expected `sizes`, or in those that the constraints themselves suggest."""
    return any(_has_farkas_ray(program._replace(A=program.A * units), deadline) for units in (sizes, _units(program)))


def is_unbounded(program: Program, deadline: float) -> bool:
    """Whether a direction d has P·d = 0, keeps the constraints, and lowers the objective at a steady rate.

    The least of ½‖d‖² + that rate is at d = 0 unless one does.
    """
    k, program = len(program.c), program.in_units(1.0, max(np.abs(program.c).max(), 1.0))
    sizes = row_max(program.P)
    flat = Program.of_rows(scale_rows(program.P[sizes > 0], 1 / sizes[sizes > 0]), 0.0, -np.inf, np.inf)
    far_out = program._replace(P=0 * program.P, b=0 * program.b, smoothing=0 * program.smoothing)
    recession = Program.stack([far_out, flat], k)
    ridge = identity(k, recession.is_dense)
    first = _solve(recession._replace(P=ridge), deadline)
    if first.z is None or not (length := np.abs(first.z).max()) > 0:
        return False
    if proves_unbounded(recession, first.z / length):
        return True
    start = first._replace(z=first.z / length, u=first.u / length)  # a slight rate needs its own units
    d = _solve(recession.in_units(1.0, length)._replace(P=ridge), deadline, start).z
    return d is not None and proves_unbounded(recession, d / np.abs(d).max())


def _solve(program: Program, deadline: float, start: Answer | None = None) -> Answer:
    request = Request.of(program, Options(deadline=deadline))
    request = request._replace(
        normalisers=request.normalisers._replace(gradient=np.full(len(program.c), GRADIENT_SCALE))
    )
    if start is None or start.z is None:
        return polish(request, np.zeros(len(program.c)), request.u, 1.0)
    return polish(request, start.z, start.u, NEAR)


def _has_farkas_ray(program: Program, deadline: float) -> bool:
    """The duals at the point of least violation are that ray, if there is one."""
    distances = (
        program._replace(smoothing=0 * program.smoothing).constraints()._replace(smoothing=np.ones(len(program.b)))
    )
    program = _equilibrated(distances._replace(P=0 * program.P, c=0 * program.c))
    nearest = _solve(program, deadline)
    if nearest.z is None or not (violation := np.abs(nearest.u).max(initial=0.0)) > CANCELS:
        return False
    u = _solve(program.centred(nearest.z).in_units(violation, violation), deadline).u  # again, in the violation's units
    sizes = program.by_cone(np.abs(u))
    return any(proves_infeasible(program, np.where(sizes > noise, u, 0.0)) for noise in NOISE_LEVELS)


def _equilibrated(program: Program) -> Program:
    """With the rows and columns of [A, b] of size 1 (Ruiz), and those rows cleared that constrain nothing."""
    live = np.where(program.hi > program.lo, 1.0, 0.0)
    A, b = sparse.csr_array(scale_rows(program.A, live)), program.b * live
    rows = _inverse_root(program.by_cone(row_max(A))) ** 2
    A, b = scale_rows(A, rows), rows * b
    for _ in range(RUIZ_ROUNDS):
        rows = _inverse_root(program.by_cone(np.maximum(row_max(A), np.abs(b))))
        A, b = scale_rows(A, rows), rows * b
        A, b = A @ sparse.diags_array(_inverse_root(row_max(A.T))), b * _inverse_root(np.abs(b).max(initial=0.0))
    return program._replace(A=A.toarray() if program.is_dense else sparse.csr_array(A), b=b)


def _inverse_root(sizes: Array) -> Array:
    return 1 / np.sqrt(np.where(sizes > 0, sizes, 1.0))


def _units(program: Program) -> Array:
    """Units for the variables that, with some for the rows, bring the entries of [A, b] nearest to 1 in the log."""
    M = sparse.coo_array(sparse.hstack([sparse.coo_array(program.A), sparse.coo_array(program.b[:, None])]))
    M.eliminate_zeros()
    (m, k), entries = M.shape, np.arange(M.nnz)
    pairs = sparse.csr_array((np.ones(2 * M.nnz), (np.tile(entries, 2), np.append(M.row, m + M.col))), (M.nnz, m + k))
    logs = lsqr(pairs, -np.log(np.abs(M.data)), iter_lim=200)[0]
    return np.exp(logs[m:-1] - logs[-1])
