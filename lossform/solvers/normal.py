"""The normal equations (P + AᵀDA + diag(damping))·x = rhs of every Newton step, and their dense solver."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.linalg.blas import dtrsv

from lossform.data.arrays import Array, times

Solve = Callable[[Array], Array]

SHIFTS = (1e-14, 1e-11, 1e-8, 1e-4)  # of the diagonal, tried in turn until a semidefinite matrix factorises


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
    return failed


def failed(rhs: Array) -> Array:
    return rhs * np.nan


class StackedSystem(NamedTuple):
    """Of a stack of programs."""

    P: Array
    A: Array

    def times(self, z: Array) -> Array:
        return (z[:, None] @ self.A.mT)[:, 0]

    def transposed(self, u: Array) -> Array:
        return times(self.A.mT, u)

    def factor(self, d: Array, damping: Array, updates: Sequence[LowRank] = ()) -> Solve:
        H = (self.A.mT * d[:, None]) @ self.A + self.P
        diagonals = H.reshape(len(H), -1)[:, :: H.shape[1] + 1]
        diagonals += SHIFTS[0] * diagonals + damping  # so that no pivot is exactly 0
        return lambda rhs: np.linalg.solve(H, rhs[..., None])[..., 0]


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
