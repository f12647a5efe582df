"""The standard form in which terms describe themselves and backends receive their work."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix, scale_rows

NONE = np.empty(0, dtype=np.intp)


class Cones(NamedTuple):
    """Cones of one kind and size: each line of `rows` lists the rows of one cone."""

    kind: str  # "soc", "exp", "power" or "psd", laid out as for SCS
    rows: Array
    alpha: Array | None = None  # the exponents of power cones


class Program(NamedTuple):
    """minimise ½zᵀPz + cᵀz + Σᵢ hingeᵢ(rᵢ), where r = b − Az and

        hingeᵢ(r) = max of u·r − ½·softᵢ·u² over loᵢ ≤ u ≤ hiᵢ.

    The box [−1, 1] gives |r|, and Huber's loss if it is soft. (−∞, 0] gives the constraint r ≥ 0, and
    (−∞, ∞) gives r = 0. The rows in `cones` have that last box, but must lie in their cone instead.
    The maximiser u is the dual variable; at the solution, Pz + c = Aᵀu.
    """

    P: Matrix
    c: Array
    A: Matrix
    b: Array
    lo: Array
    hi: Array
    soft: Array
    cones: tuple[Cones, ...] = ()
    integer: Array = NONE  # the entries of z that must be whole multiples of
    grain: Array = NONE

    @classmethod
    def of_rows(cls, A: Array, b: Any, lo: Any, hi: Any) -> "Program":
        m, k = A.shape
        b, lo, hi, soft = (np.full(m, value, dtype=float) for value in (b, lo, hi, 0.0))
        return cls(np.zeros((k, k)), np.zeros(k), A, b, lo, hi, soft).without_infinities()

    @classmethod
    def empty(cls, k: int) -> "Program":
        none = np.empty(0)
        return cls(np.zeros((k, k)), np.zeros(k), np.empty((0, k)), none, none, none, none)

    @classmethod
    def stack(cls, programs: Sequence["Program"], shared: int) -> "Program":
        """The sum of programs that share their first variables, and each have the rest to themselves."""
        if len(programs) == 1:
            return programs[0]
        k = shared + sum(len(part.c) - shared for part in programs)
        m = sum(len(part.b) for part in programs)
        is_dense = all(isinstance(part.A, np.ndarray) for part in programs)
        A: Any
        P, A = (np.zeros((k, k)), np.zeros((m, k))) if is_dense else (sparse.csr_array((k, k)), [])
        c, cones, integer, row, column = np.zeros(k), [], [], 0, shared
        for part in programs:
            width = len(part.c)
            place = np.arange(width)
            place[shared:] += column - shared
            c[place] += part.c
            if not is_dense:
                E = sparse.csr_array((np.ones(width), (np.arange(width), place)), shape=(width, k))
                P = P + E.T @ sparse.csr_array(part.P) @ E
                A.append(sparse.csr_array(part.A) @ E)
            elif column == shared or width == shared:
                P[:width, :width] += part.P
                A[row : row + len(part.b), :width] = part.A
            else:
                P[np.ix_(place, place)] += part.P
                A[row : row + len(part.b), place] = part.A
            cones += [group._replace(rows=group.rows + row) for group in part.cones]
            integer.append(place[part.integer])
            row, column = row + len(part.b), column + width - shared
        b, lo, hi, soft = (np.concatenate(field) for field in zip(*(part[3:7] for part in programs), strict=True))
        grain = np.concatenate([part.grain for part in programs])
        A = A if is_dense else sparse.vstack(A, format="csr")
        return cls(P, c, A, b, lo, hi, soft, tuple(cones), np.concatenate(integer), grain)

    def without_infinities(self) -> "Program":
        """A row r = ∞ ≥ 0 always holds: it becomes a row that does nothing."""
        idle = self.b == np.inf
        if not idle.any():
            return self
        return self._replace(b=np.where(idle, 0.0, self.b), lo=np.where(idle, 0.0, self.lo))

    def substituted(self, M: Matrix) -> "Program":
        """The program in x, where z = M·x."""
        if sparse.issparse(self.A):
            M = sparse.csr_array(M)
        return self._replace(P=M.T @ self.P @ M, c=self.c @ M, A=self.A @ M)

    def with_quadratic(self, H: Array) -> "Program":
        """With ½zᵀHz added, on the first variables."""
        if isinstance(self.P, np.ndarray):
            return self._replace(P=self.P + (H if len(H) == len(self.P) else np.pad(H, (0, len(self.P) - len(H)))))
        padded = sparse.csr_array(H)
        padded.resize(self.P.shape)
        return self._replace(P=self.P + padded)

    def centred(self, z: Array) -> "Program":
        """The program in the step from z."""
        return self._replace(c=self.c + self.P @ z, b=self.b - self.A @ z)

    def with_rows_scaled(self, factors: Array) -> "Program":
        """The same problem with r·factors for r; its duals are u/factors."""
        return self._replace(
            A=scale_rows(self.A, factors),
            b=self.b * factors,
            lo=self.lo / factors,
            hi=self.hi / factors,
            soft=self.soft * factors**2,
        )

    def in_units(self, unit: float, pull: float) -> "Program":
        """The same problem with z and r counted in `unit`, and u in `pull`."""
        P, c, A, b, lo, hi, soft, cones, integer, grain = self
        k = unit / pull
        return Program(P * k, c / pull, A, b / unit, lo / pull, hi / pull, soft / k, cones, integer, grain / unit)

    @property
    def is_native(self) -> bool:
        """Whether it suits lossform's own dense methods."""
        return isinstance(self.A, np.ndarray) and all(group.kind == "soc" for group in self.cones)

    def in_cone(self) -> Array:
        mask = np.zeros(len(self.b), dtype=bool)
        for group in self.cones:
            mask[group.rows] = True
        return mask

    def by_cone(self, values: Array) -> Array:
        """One value a row, raised to the largest within each cone."""
        values = values.copy() if self.cones else values
        for group in self.cones:
            values[group.rows] = values[group.rows].max(axis=1, keepdims=True)
        return values

    def heights(self) -> Array:
        """The largest finite slope of each hinge."""
        return np.maximum(np.where(self.hi < np.inf, self.hi, 0.0), np.where(self.lo > -np.inf, -self.lo, 0.0))

    def value(self, z: Array) -> float:
        """The objective of a program without soft rows, taking its constraints as met."""
        r = self.b - self.A @ z
        slopes = np.where(r > 0, self.hi, self.lo)
        return float(z @ (self.P @ z / 2 + self.c) + r @ np.where(np.isfinite(slopes), slopes, 0.0))
