"""The normal equations (P + AᵀDA + diag(damping))·x = rhs of every Newton step, for dense and for sparse programs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg.blas import dtrsv

from lossform.data.arrays import Array, Matrix
from lossform.terms.program import Program

Solve = Callable[[Array], Array]

SHIFTS = (1e-14, 1e-11, 1e-8, 1e-4)  # of the diagonal, tried in turn until a semidefinite matrix factorises
LONG_ROW = 8  # entries; a longer row would fill a sparse matrix


class LowRank(NamedTuple):
    """Adds Σⱼ valuesⱼ·vectorsⱼ·vectorsⱼᵀ to D's block on each cone. Each array has one entry a cone."""

    rows: Array
    values: Array
    vectors: Array


class System(Protocol):
    def times(self, z: Array) -> Array:
        """A·z"""

    def transposed(self, u: Array) -> Array:
        """Aᵀu"""

    def factor(self, d: Array, damping: Array, updates: Sequence[LowRank] = ()) -> Solve:
        """For D = diag(d) plus the updates."""


def system_of(program: Program) -> System:
    return DenseSystem(program.P, program.A) if program.is_dense else SparseSystem(program.P, program.A)


def cholesky(H: Array) -> Solve:
    """H is semidefinite, and is overwritten."""
    diagonal = H.reshape(-1)[:: len(H) + 1]
    for shift in SHIFTS:
        diagonal += shift * (diagonal if shift in SHIFTS[:2] else diagonal.max())
        try:
            R = np.linalg.cholesky(H).T
        except np.linalg.LinAlgError:
            continue
        return lambda rhs, R=R: dtrsv(R, dtrsv(R, rhs, trans=1))  # type: ignore[misc]
    return _failed


def _failed(rhs: Array) -> Array:
    return rhs * np.nan


class DenseSystem(NamedTuple):
    P: Array
    A: Array

    def times(self, z: Array) -> Array:
        return self.A @ z

    def transposed(self, u: Array) -> Array:
        return u @ self.A

    def factor(self, d: Array, damping: Array, updates: Sequence[LowRank] = ()) -> Solve:
        A, used = self.A, d.nonzero()[0]
        B = (A if len(used) == len(d) else A[used]) * np.sqrt(d[used])[:, None]
        H = B.T @ B + self.P
        for rows, values, vectors in updates:
            V = (vectors @ A[rows]).reshape(-1, A.shape[1])
            H += (V.T * values.ravel()) @ V
        H.reshape(-1)[:: len(H) + 1] += damping
        return cholesky(H)


class SparseSystem(NamedTuple):
    P: Matrix
    A: Matrix

    def times(self, z: Array) -> Array:
        return self.A @ z

    def transposed(self, u: Array) -> Array:
        return u @ self.A

    def factor(self, d: Array, damping: Array, updates: Sequence[LowRank] = ()) -> Solve:
        """Short rows join P. Long rows border it instead, as [[H, Aᵀ], [A, −1/d]]."""
        blocks, weights = [self.A], [d]
        for rows, values, vectors in updates:
            places = np.broadcast_to(rows[:, None], vectors.shape).ravel()
            ends = np.arange(values.size + 1) * vectors.shape[2]
            blocks.append(sparse.csr_array((vectors.ravel(), places, ends), shape=(values.size, len(d))) @ self.A)
            weights.append(values.ravel())
        d = np.concatenate(weights)
        A, d = sparse.vstack(blocks, format="csr")[d != 0], d[d != 0]
        long = np.diff(A.indptr) > LONG_ROW
        H = self.P + A[~long].T @ sparse.diags_array(d[~long]) @ A[~long]
        A, d = A[long], d[long]
        H = H + sparse.diags_array(damping + 10 * SHIFTS[0] * (H.diagonal() + np.abs(d) @ A.power(2)))
        K = sparse.block_array([[H, A.T], [A, sparse.diags_array(-1 / d)]]) if len(d) else H
        try:
            ldl = qdldl.Solver(sparse.csc_matrix(K))
        except (ValueError, RuntimeError):  # a zero pivot
            return _failed
        return lambda rhs: ldl.solve(np.append(rhs, np.zeros(len(d))))[: len(rhs)]
