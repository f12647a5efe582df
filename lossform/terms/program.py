"""The standard form in which terms describe themselves and backends receive their work."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import TINY, Array, Matrix, dense, scale_rows, times

NONE = np.empty(0, dtype=np.intp)


ARRAYS = ("P", "c", "A", "b", "lo", "hi", "smoothing")  # of a program


class Cones(NamedTuple):
    """Cones of one kind and size: each line of `rows` lists the rows of one cone."""

    kind: str  # "soc", "exp", "power" or "psd", laid out as for SCS
    rows: Array
    alpha: Array | None = None  # the exponents of power cones


class Program(NamedTuple):
    """minimise ½zᵀPz + cᵀz + Σᵢ fᵢ(rᵢ), where r = b − Az and fᵢ is the piecewise linear-quadratic function

        fᵢ(r) = max of u·r − ½·smoothingᵢ·u² over loᵢ ≤ u ≤ hiᵢ.

    The box [−1, 1] gives |r|, and Huber's loss if it is smoothed. (−∞, 0] gives the constraint r ≥ 0, and
    (−∞, ∞) gives r = 0. The rows in `cones` have that last box, but must lie in their cone instead.
    The maximiser u is the dual variable; at the solution, Pz + c = Aᵀu.

    A *stack* is many dense programs of one shape, with a leading axis on each array.
    """

    P: Matrix
    c: Array
    A: Matrix
    b: Array
    lo: Array
    hi: Array
    smoothing: Array
    cones: tuple[Cones, ...] = ()
    integer: Array = NONE  # the entries of z that must be whole multiples of
    grain: Array = NONE

    @classmethod
    def of_rows(cls, A: Matrix, b: Any, lo: Any, hi: Any, smoothing: Any = 0.0) -> "Program":
        m, k = A.shape
        P = np.zeros((k, k)) if isinstance(A, np.ndarray) else sparse.csr_array((k, k))
        b, lo, hi, smoothing = (np.full(m, value, dtype=float) for value in (b, lo, hi, smoothing))
        return cls(P, np.zeros(k), A, b, lo, hi, smoothing).without_infinities()

    @classmethod
    def empty(cls, k: int, is_dense: bool = True) -> "Program":
        none, zeros = np.empty(0), np.zeros if is_dense else sparse.csr_array
        return cls(zeros((k, k)), np.zeros(k), zeros((0, k)), none, none, none, none)

    @classmethod
    def stack(cls, programs: Sequence["Program"], shared: int) -> "Program":
        """The sum of programs that share their first variables, and each have the rest to themselves."""
        if len(programs) == 1:
            return programs[0]
        k = shared + sum(len(part.c) - shared for part in programs)
        c, places, cones, row, column = np.zeros(k), [], [], 0, shared
        for part in programs:
            place = np.arange(len(part.c))
            place[shared:] += column - shared
            c[place] += part.c
            places.append(place)
            cones += [group._replace(rows=group.rows + row) for group in part.cones]
            row, column = row + len(part.b), column + len(place) - shared
        P, A = (_dense_stack if all(part.is_dense for part in programs) else _sparse_stack)(programs, places, k)

        def joined(name: str) -> Array:
            return np.concatenate([getattr(part, name) for part in programs])

        integer = np.concatenate([place[part.integer] for part, place in zip(programs, places, strict=True)])
        b, lo, hi, smoothing, grain = map(joined, ("b", "lo", "hi", "smoothing", "grain"))
        return cls(P, c, A, b, lo, hi, smoothing, tuple(cones), integer, grain)

    @property
    def is_dense(self) -> bool:
        return isinstance(self.A, np.ndarray)

    @property
    def has_quadratic(self) -> bool:
        return bool((self.P if self.P.ndim > 2 else self.P.diagonal()).any())

    def mapped(self, function: Callable[[Array], Array]) -> "Program":
        """With the function applied to each array of a stack, as to pick some of its programs."""
        arrays: dict[str, Any] = {name: function(getattr(self, name)) for name in ARRAYS}
        return self._replace(**arrays)

    def densified(self) -> "Program":
        return self if self.is_dense else self._replace(P=dense(self.P), A=dense(self.A))

    def with_kinks_within(self, distance: float) -> "Program":
        """With each row's b moved to within this distance of where the row bends."""
        low, high = (np.where(self.smoothing > 0, self.smoothing * end, 0.0) for end in (self.lo, self.hi))
        near = np.minimum(np.maximum(self.b, low - distance), high + distance)
        return self._replace(b=np.where(self.in_cone(), self.b, near) if self.cones else near)

    def with_diagonal(self, diagonal: Array) -> "Program":
        """With ½Σ diagonalⱼ·zⱼ² added."""
        return self._replace(P=self.P + (np.diag if self.is_dense else sparse.diags_array)(diagonal))

    def without_infinities(self) -> "Program":
        """A row r = ∞ ≥ 0 always holds: it becomes a row that does nothing."""
        idle = self.b == np.inf
        if not idle.any():
            return self
        return self._replace(b=np.where(idle, 0.0, self.b), lo=np.where(idle, 0.0, self.lo))

    def substituted(self, M: Matrix) -> "Program":
        """The program in x, where z = M·x. A vector stands for a diagonal M."""
        if M.ndim == 1 and self.is_dense:
            return self._replace(P=self.P * np.outer(M, M), c=self.c * M, A=self.A * M)
        if M.ndim == 1:
            M = sparse.diags_array(M)
        if sparse.issparse(self.A):
            M = sparse.csr_array(M)
        return self._replace(
            P=M.T @ (self.P @ M) if self.is_dense else sparse.csr_array(M.T @ self.P @ M), c=self.c @ M, A=self.A @ M
        )

    def with_quadratic(self, H: Array) -> "Program":
        """With ½zᵀHz added, on the first variables."""
        if isinstance(self.P, np.ndarray):
            return self._replace(P=self.P + (H if len(H) == len(self.P) else np.pad(H, (0, len(self.P) - len(H)))))
        padded = sparse.csr_array(H)
        padded.resize(self.P.shape)
        return self._replace(P=self.P + padded)

    def centred(self, z: Array) -> "Program":
        """The program in the step from z."""
        return self._replace(c=self.c + times(self.P, z), b=self.b - times(self.A, z))

    def with_rows_scaled(self, factors: Array) -> "Program":
        """The same problem with r·factors for r; its duals are u/factors."""
        return self._replace(
            A=scale_rows(self.A, factors),
            b=self.b * factors,
            lo=self.lo / factors,
            hi=self.hi / factors,
            smoothing=self.smoothing * factors**2,
        )

    def in_units(self, unit: Any, dual_unit: Any) -> "Program":
        """The same problem with z and r counted in `unit`, and u in `dual_unit`. For a stack, these are columns."""
        ratio = unit / dual_unit
        return self._replace(
            P=self.P * (ratio[..., None] if self.P.ndim > 2 else ratio),
            c=self.c / dual_unit,
            b=self.b / unit,
            lo=self.lo / dual_unit,
            hi=self.hi / dual_unit,
            smoothing=self.smoothing * (dual_unit / unit),
            grain=self.grain / unit if len(self.grain) else self.grain,
        )

    @property
    def is_native(self) -> bool:
        """Whether it suits lossform's own dense methods."""
        return self.is_dense and all(group.kind == "soc" for group in self.cones)

    def constraints(self) -> "Program":
        """With each row reduced to the constraint that it imposes, if any."""
        lo, hi = (np.where((self.smoothing == 0) & np.isinf(end), end, 0.0) for end in (self.lo, self.hi))
        return self._replace(lo=lo, hi=hi)

    def slopes(self, r: Array) -> Array:
        """fᵢ′(rᵢ): huge beyond a constraint, and not meaningful in a cone."""
        return (r / (self.smoothing + TINY)).clip(self.lo, self.hi)

    def in_cone(self) -> Array:
        mask = np.zeros(self.b.shape[-1], dtype=bool)
        for group in self.cones:
            mask[group.rows] = True
        return mask

    def by_cone(self, values: Array) -> Array:
        """One value per row, raised to the largest within each cone."""
        values = values.copy() if self.cones else values
        for group in self.cones:
            values[group.rows] = values[group.rows].max(axis=1, keepdims=True)
        return values

    def largest_slopes(self) -> Array:
        """The largest finite slope of each row's function."""
        return np.maximum(np.where(self.hi < np.inf, self.hi, 0.0), np.where(self.lo > -np.inf, -self.lo, 0.0))

    def value(self, z: Array) -> Any:
        """The objective, taking the constraints as met."""
        r = self.b - times(self.A, z)
        is_constraint = (self.smoothing == 0) & np.isinf(np.where(r > 0, self.hi, self.lo))
        u = np.where(is_constraint, 0.0, self.slopes(r))
        return np.vecdot(z, times(self.P, z) / 2 + self.c) + np.vecdot(u, r - self.smoothing * u / 2)


def _dense_stack(programs: Sequence[Program], places: list[Array], k: int) -> tuple[Array, Array]:
    P, A, row = np.zeros((k, k)), np.zeros((sum(len(part.b) for part in programs), k)), 0
    for part, place in zip(programs, places, strict=True):
        rows, width = slice(row, row := row + len(part.b)), len(place)
        if place[-1] == width - 1:  # the leading columns, which a slice reaches faster
            P[:width, :width] += part.P
            A[rows, :width] = part.A
        else:
            P[np.ix_(place, place)] += part.P
            A[rows, place] = part.A
    return P, A


def _sparse_stack(programs: Sequence[Program], places: list[Array], k: int) -> tuple[Matrix, Matrix]:
    P, blocks = sparse.csr_array((k, k)), []
    for part, place in zip(programs, places, strict=True):
        A = sparse.csr_array(part.A)
        blocks.append(
            sparse.csr_array((A.data, place[A.indices].astype(A.indptr.dtype), A.indptr), shape=(A.shape[0], k))
        )
        if part.P.diagonal().any():
            own = sparse.coo_array(part.P)
            P = P + sparse.csr_array((own.data, (place[own.row], place[own.col])), shape=(k, k))
    return P, sparse.vstack(blocks, format="csr")
