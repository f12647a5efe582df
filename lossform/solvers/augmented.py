"""The Newton equations of a banded program, without squaring its condition number.

A long run of second or third differences that are held at 0 is too ill conditioned for the normal equations.
Here the heavy rows stay apart, as [[H, Aᵀ], [A, −1/d]], and LU pivots among them. That costs ten times as much.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from lossform.data.arrays import Array, Matrix, scale_rows
from lossform.solvers.normal import LowRank, Solve, failed
from lossform.solvers.sparse_normal import LONG_ROW
from lossform.terms.program import Program

HEAVY = 1e4  # a weight whose square still leaves half of the digits


def suits_augmented(program: Program) -> bool:
    """With a long row or a full column, pivoting could fill the factors."""
    if program.is_dense or program.cones:
        return False
    return max(np.diff(program.A.indptr).max(initial=0), np.bincount(program.A.indices).max(initial=0)) <= LONG_ROW


class AugmentedSystem(NamedTuple):
    P: Matrix
    A: Matrix

    def times(self, z: Array) -> Array:
        return self.A @ z

    def transposed(self, u: Array) -> Array:
        return u @ self.A

    def factor(self, d: Array, damping: Array, updates: Sequence[LowRank] = ()) -> Solve:
        is_heavy = d > HEAVY
        H = self.P + self.A.T @ scale_rows(self.A, np.where(is_heavy, 0.0, d)) + sparse.diags_array(damping)
        A = self.A[is_heavy]
        try:
            lu = splu(sparse.block_array([[H, A.T], [A, sparse.diags_array(-1 / d[is_heavy])]], format="csc"))
        except RuntimeError:  # singular
            return failed
        return lambda rhs: lu.solve(np.pad(rhs, (0, A.shape[0])))[: len(rhs)]
