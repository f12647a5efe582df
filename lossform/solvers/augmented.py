"""The Newton equations of a banded program, without squaring its condition number.

A long run of second or third differences that are held at 0 is too ill conditioned for the normal equations. So once
some rows are heavy, those that tie variables stay apart, as [[H, Aᵀ], [A, −1/d]], and a banded LU pivots among them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

from lossform.data.arrays import TINY, Array
from lossform.solvers.normal import LowRank, Solve
from lossform.solvers.sparse_normal import SparseSystem
from lossform.terms.program import Program

HEAVY = 1e11  # a weight that leaves the other rows in its columns only about three digits
WIDEST = 16  # diagonals on each side


@dataclass(frozen=True, eq=False)
class Factors:
    """Calling it solves the normal equations."""

    system: "AugmentedSystem"
    d: Array
    lu: Array
    pivots: Array

    def __call__(self, rhs: Array) -> Array:
        return self.step(np.zeros(len(self.d)), rhs)[0]

    def step(self, r: Array, rhs: Array) -> tuple[Array, Array]:
        """dz and du = D·(r − A·dz), where H·dz = rhs + AᵀD·r. A heavy row's du is solved for, not multiplied out."""
        system, k, d = self.system, len(rhs), np.where(self.system.ties, 0.0, self.d)
        known = np.empty(len(system.place))
        known[system.place] = np.append(rhs + system.transposed(d * r), r[system.ties])
        found = lapack.dgbtrs(self.lu, system.width, system.width, known, self.pivots)[0][system.place]
        du = d * (r - system.times(found[:k]))
        du[system.ties] = -found[k:]
        return found[:k], du


@dataclass(frozen=True, eq=False)
class AugmentedSystem:
    normal: SparseSystem
    ties: Array  # marks the rows with several entries
    place: Array  # of each variable, and then of each such row, in the banded order
    width: int
    slots: Array  # in LAPACK's band storage, of the entries that do not change
    entries: Array

    @classmethod
    def of(cls, program: Program, normal: SparseSystem) -> "AugmentedSystem | None":
        """None if no ordering makes a narrow band, or if first differences are the worst that it has."""
        A, lengths = program.A, np.diff(program.A.indptr)
        if program.cones or not 2 < lengths.max(initial=0) <= WIDEST or np.bincount(A.indices).max() > WIDEST:
            return None
        ties = lengths > 1
        K = sparse.block_array([[program.P, A[ties].T], [A[ties], None]], format="csr")
        place = np.empty(K.shape[0], dtype=np.int32)
        place[reverse_cuthill_mckee(K, symmetric_mode=True)] = np.arange(K.shape[0])
        rows, columns = place.repeat(np.diff(K.indptr)), place[K.indices]
        if (width := int(np.abs(rows - columns).max())) > WIDEST:
            return None
        return cls(normal, ties, place, width, columns * np.int64(3 * width) + (2 * width + rows), K.data)

    def times(self, z: Array) -> Array:
        return self.normal.times(z)

    def transposed(self, u: Array) -> Array:
        return self.normal.transposed(u)

    def factor(self, d: Array, damping: Array, updates: Sequence[LowRank] = ()) -> Solve:
        if d[self.ties].max() < HEAVY:
            return self.normal.factor(d, damping)
        band = np.zeros((len(self.place), 3 * self.width + 1))
        band.reshape(-1)[self.slots] = self.entries
        singles = np.where(self.ties, 0.0, d) @ self.normal.A.power(2)
        band[self.place, 2 * self.width] += np.append(singles + damping, -1 / (d[self.ties] + TINY))
        lu, pivots, _ = lapack.dgbtrf(band.T, self.width, self.width, overwrite_ab=1)
        return Factors(self, d, lu, pivots)
