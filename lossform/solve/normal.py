"""The Newton systems of the interior-point method and the polish."""

from collections.abc import Callable

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg.blas import dtrsv

from lossform.data.arrays import Array, Matrix


def factor(P: Matrix, A: Matrix, d: Array, damping: Array) -> Callable[[Array], Array]:
    """A solver for (P + Aᵀ·diag(d)·A + diag(damping))·x = rhs, which is positive semidefinite."""
    used = d.nonzero()[0]
    if len(used) < len(d):
        A, d = A[used], d[used]
    if not isinstance(A, np.ndarray):
        return _factor_sparse(P, A, d, damping)
    if len(d) * len(P) > 50_000 and d.min() > 0:  # NumPy does BᵀB in half the work
        B = A * np.sqrt(d)[:, None]
        H = B.T @ B
    else:
        H = (A.T * d) @ A
    H += P
    diagonal = H.reshape(-1)[:: len(H) + 1]
    diagonal += damping
    for shift in (1e-14, 1e-11, 1e-8, 1e-4):
        diagonal += shift * diagonal.max() if shift > 1e-9 else shift * diagonal
        try:
            R = np.linalg.cholesky(H).T
        except np.linalg.LinAlgError:
            continue
        return lambda rhs, R=R: dtrsv(R, dtrsv(R, rhs, trans=1))  # type: ignore[misc]
    return lambda rhs: rhs * np.nan


def _factor_sparse(P: Matrix, A: Matrix, d: Array, damping: Array) -> Callable[[Array], Array]:
    """Short rows join P. Long rows would fill it, so they border it instead, as [[H, Aᵀ], [A, −1/d]]."""
    long = np.diff(A.indptr) > 8
    H = P + A[~long].T @ sparse.diags_array(d[~long]) @ A[~long]
    A, d = A[long], d[long]
    H = H + sparse.diags_array(damping + 1e-13 * (H.diagonal() + np.abs(d) @ A.power(2)))
    K = sparse.block_array([[H, A.T], [A, sparse.diags_array(-1 / d)]]) if len(d) else H
    try:
        ldl = qdldl.Solver(sparse.csc_matrix(K))
    except (ValueError, RuntimeError):  # a zero pivot
        return lambda rhs: rhs * np.nan
    return lambda rhs: ldl.solve(np.append(rhs, np.zeros(len(d))))[: len(rhs)]
