"""The normal equations of a sparse program. Full columns and long rows would fill them, so those form a border:

    ⎡ S   B ⎤     S from the short rows in the other columns,
    ⎣ Bᵀ  C ⎦     B and C dense.

S is factorised, and the border is solved by its Schur complement. For wide data that is Woodbury's identity.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import qdldl
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

from lossform.data.arrays import MEMORY_LIMIT, TINY, Array, Matrix, dense, require_memory, scale_rows
from lossform.solvers.normal import SHIFTS, LowRank, Solve, cholesky, failed
from lossform.terms.program import NONE

LONG_ROW = 32  # entries; the products of a longer row's pairs cost more than a place in the border
FULL_SHARE = 0.1  # of the rows, above which a column is stored as a dense one
NARROW = 8  # diagonals beside the main one, up to which S is stored as a band
MOST_PAIRS = 12  # for each entry of A, up to which the map from D to S is stored
MANY_NEIGHBOURS, DENSE_SPEEDUP = 30, 100  # of a column in S, from which it may fill; and LAPACK's speed over qdldl's
WEAK_PIVOT = 1e-8  # dividing by one this small beside its column costs half of the digits
SHIFT = SHIFTS[0]
REMEDY = "Use fewer dense columns, or terms that each involve only a few coefficients."


class SparseSystem:
    def __init__(self, P: Matrix, A: Matrix) -> None:
        self.P, self.A, self.AT, (m, k) = P, A, A.T, A.shape
        counts = np.bincount(A.indices, minlength=k)
        is_full = counts > max(FULL_SHARE * m, 10 * np.sqrt(k))  # the second is the rule of the AMD ordering
        if is_full.any() and np.count_nonzero(is_full) > np.median(counts[is_full]):  # a wide block: its rows are fewer
            is_full[:] = False
        self.full, self.thin = np.flatnonzero(is_full), np.flatnonzero(~is_full)
        thin = A[:, self.thin] if len(self.full) else A
        is_long = np.diff(thin.indptr) > LONG_ROW
        if np.count_nonzero(is_long) > len(self.thin) or thin[is_long].nnz < FULL_SHARE / 10 * is_long.sum() ** 2:
            is_long[:] = False  # so many that the border would be the larger matrix
        self.long, self.short = np.flatnonzero(is_long), np.flatnonzero(~is_long) if is_long.any() else slice(None)
        border = len(self.full) + len(self.long)
        require_memory(3 * border * (border + k) + 2 * m * len(self.full), "The dense part of this fit", REMEDY)
        self.long_rows = A[self.long].toarray()
        self.F = A[:, self.full][self.short].toarray() if len(self.full) else np.empty((m - len(self.long), 0))
        self.P_full = P[:, self.full].toarray()
        P_thin = P[self.thin][:, self.thin] if len(self.full) else P
        self.core = _Core(P_thin, thin[self.short] if len(self.long) else thin)

    def times(self, z: Array) -> Array:
        return self.A @ z

    def transposed(self, u: Array) -> Array:
        return self.AT @ u

    def factor(self, d: Array, damping: Array, updates: Sequence[LowRank] = ()) -> Solve:
        V, values = _as_rows(self.A, updates)
        is_used = d[self.long] != 0
        rows, weights, extra = self.long_rows if is_used.all() else self.long_rows[is_used], d[self.long][is_used], None
        if len(values) > max(LONG_ROW, len(self.long)):  # many small cones
            extra = sparse.csr_array(V.T @ scale_rows(V, values))
        elif len(values):
            rows, weights = np.vstack([rows, dense(V)]), np.append(weights, values)
        full, thin, d = self.full, self.thin, d[self.short]
        if not (len(full) or len(rows)):
            return self.core.factor(d, damping, extra)

        weighted, H_full = self.F * d[:, None], self.P_full + (0.0 if extra is None else extra[:, full].toarray())
        corner = self.F.T @ weighted + H_full[full]
        corner += np.diag(damping[full] + SHIFT * corner.diagonal())
        B = np.hstack([self.core.AT @ weighted + H_full[thin], rows[:, thin].T]) if len(full) else rows.T
        C = np.block([[corner, rows[:, full].T], [rows[:, full], np.diag(-1 / weights)]])
        weak, diagonal = NONE, np.empty(0)
        if self.core.is_diagonal and extra is None:
            # Woodbury's identity would divide by a pivot that is tiny beside the long rows, so those join the border.
            diagonal, beside = self.core.diagonal(d, damping[thin]), (np.abs(weights) @ rows**2)[thin]
            weak = np.argsort(diagonal / (beside + TINY))[: 2 * len(rows)]
            weak = weak[diagonal[weak] < WEAK_PIVOT * beside[weak]]
            inverse, diagonal = 1 / diagonal, diagonal[weak] + SHIFT * beside[weak]
            inverse[weak] = 0.0
            solve_thin: Solve = lambda rhs: (rhs.T * inverse).T  # noqa: E731
        else:
            solve_thin = self.core.factor(d, damping[thin], None if extra is None else extra[thin][:, thin])
        eliminated = solve_thin(B)
        lu, pivots, _ = lapack.dgetrf(np.block([[C - B.T @ eliminated, B[weak].T], [B[weak], np.diag(diagonal)]]))

        def solve(rhs: Array) -> Array:
            x, first = np.empty(len(rhs)), solve_thin(rhs[thin])
            reduced = np.append(rhs[full], np.zeros(len(rows))) - first @ B
            border = lapack.dgetrs(lu, pivots, np.append(reduced, rhs[thin[weak]]))[0]
            x[thin] = first - eliminated @ border[: len(C)]
            x[full], x[thin[weak]] = border[: len(full)], border[len(C) :]
            return x

        return solve


class _Core:
    """S = P + AᵀDA + diag(damping). Its entries are a fixed linear map of D, and its ordering is found once."""

    def __init__(self, P: Matrix, A: Matrix) -> None:
        self.P, self.A, self.AT, self.k = P, A, A.T, A.shape[1]
        self.lengths = np.diff(A.indptr).astype(np.int64)
        self.is_diagonal = self.lengths.max(initial=0) <= 1 and not sparse.triu(P, 1).nnz
        self.ldl: qdldl.Solver | None = None  # for the mapped pattern
        self.other: qdldl.Solver | None = None  # and for that of the last matrix that was multiplied out
        self.last: Matrix = None

    def factor(self, d: Array, damping: Array, extra: Matrix | None) -> Solve:
        """The solve also takes a matrix of right-hand sides. It is valid until the next factorisation."""
        if not self.k:
            return lambda rhs: rhs
        if self.is_diagonal and extra is None:
            diagonal = self.diagonal(d, damping)
            return lambda rhs: (rhs.T / diagonal).T
        if extra is None and self._width <= NARROW:
            return self._banded(d, damping)
        if extra is None and self._is_mapped:
            S, ldl = self._mapped(d, damping), self.ldl
        else:
            S, ldl = self.P + self.AT @ scale_rows(self.A, d) + (0 if extra is None else extra), None
            S = S + sparse.diags_array(damping + SHIFT * S.diagonal())
            if self._fills:
                return _by_columns(cholesky(S.toarray()))
            S = sparse.csc_matrix(sparse.triu(S))
            if (
                self.last is not None
                and np.array_equal(S.indptr, self.last.indptr)
                and np.array_equal(S.indices, self.last.indices)
            ):
                ldl = self.other
            self.last = S
        try:
            if ldl is None:
                ldl = qdldl.Solver(S, upper=True)
            else:
                ldl.update(S, upper=True)
        except (ValueError, RuntimeError):  # a zero pivot
            return failed
        self.ldl, self.other = (ldl, self.other) if extra is None and self._is_mapped else (self.ldl, ldl)
        return _by_columns(ldl.solve)

    def diagonal(self, d: Array, damping: Array) -> Array:
        return self._squares @ d + self._own + damping

    @cached_property
    def _squares(self) -> Matrix:
        return self.A.power(2).T

    @cached_property
    def _own(self) -> Array:
        return self.P.diagonal()

    @cached_property
    def _is_mapped(self) -> bool:
        return self.lengths @ self.lengths <= 2 * MOST_PAIRS * self.A.nnz and not self._fills

    @cached_property
    def _fills(self) -> bool:
        """Whether a dense factorisation is the faster, by the envelope of S in a good ordering."""
        if 4 * 8 * self.k**2 > MEMORY_LIMIT or self.lengths @ self.lengths < MANY_NEIGHBOURS * self.k:
            return False
        S = sparse.csr_array(abs(self.AT) @ abs(self.A) + sparse.eye_array(self.k))
        if np.median(np.diff(S.indptr)) < MANY_NEIGHBOURS:
            return False
        place = reverse_cuthill_mckee(S, symmetric_mode=True).argsort()
        widths = (place - np.minimum.reduceat(place[S.indices], S.indptr[:-1])).astype(float)
        return bool(DENSE_SPEEDUP * widths @ widths > self.k**3)

    def _products(self, slot: Callable[[Array, Array], Array]) -> tuple[Array, Array, Array]:
        """For each row, the products of its entries in the columns i ≤ j: their values, slot(i, j), and where each
        row's products end."""
        A, ends = self.A.sorted_indices(), np.append(0, (self.lengths * (self.lengths + 1) // 2).cumsum())
        values, slots = np.empty(ends[-1]), np.empty(ends[-1], dtype=np.int64)
        for length in np.flatnonzero(np.bincount(self.lengths)):
            sources, targets = A.indptr[:-1][self.lengths == length], ends[:-1][self.lengths == length]
            for pair, (i, j) in enumerate(zip(*np.triu_indices(int(length)), strict=True)):
                values[targets + pair] = A.data[sources + i] * A.data[sources + j]
                slots[targets + pair] = slot(
                    A.indices[sources + i].astype(np.int64), A.indices[sources + j].astype(np.int64)
                )
        return values, slots, ends

    @cached_property
    def _width(self) -> int:
        """How far S's entries lie from its diagonal."""
        starts, P = self.A.indptr[:-1][self.lengths > 0], sparse.coo_array(self.P)
        spans = np.maximum.reduceat(self.A.indices, starts) - np.minimum.reduceat(self.A.indices, starts)
        return int(max(spans.max(initial=0), np.abs(P.row - P.col).max(initial=0)))

    @cached_property
    def _band_map(self) -> Matrix:
        """From D to LAPACK's lower band, by columns."""
        height = self._width + 1
        values, slots, ends = self._products(lambda i, j: i * height + j - i)
        return sparse.csc_array((values, _compact(slots), _compact(ends)), (height * self.k, len(self.lengths)))

    def _banded(self, d: Array, damping: Array) -> Solve:
        band = (self._band_map @ d).reshape(self.k, -1).T
        for offset in range(len(band) if self.P.nnz else 0):
            band[offset, : self.k - offset] += self.P.diagonal(offset)
        band[0] += damping + SHIFT * band[0]
        if len(band) == 2:
            pivots, multipliers, _ = lapack.dpttrf(band[0], band[1, :-1])
            return lambda rhs: lapack.dpttrs(pivots, multipliers, rhs)[0]
        factor, _ = lapack.dpbtrf(band, lower=1, overwrite_ab=1)
        return lambda rhs: lapack.dpbtrs(factor, rhs, lower=1)[0]

    @cached_property
    def _map(self) -> tuple[Matrix, Array, Matrix]:
        """S's upper triangle; P's entries in it; and the map from D to its entries."""
        k, P = self.k, sparse.coo_array(sparse.triu(self.P))
        values, keys, ends = self._products(lambda i, j: j * k + i)
        keys = np.concatenate([keys, P.col.astype(np.int64) * k + P.row, np.arange(k) * (k + 1)])
        pattern, slots = np.unique(keys, return_inverse=True)
        S = sparse.csc_matrix((np.ones(len(pattern)), pattern % k, pattern.searchsorted(np.arange(k + 1) * k)), (k, k))
        to_entries = sparse.csc_array(
            (values, _compact(slots[: len(values)]), _compact(ends)), (len(pattern), len(ends) - 1)
        )
        return S, np.bincount(slots[len(values) : len(values) + P.nnz], P.data, len(pattern)), to_entries

    def _mapped(self, d: Array, damping: Array) -> Matrix:
        S, own, to_entries = self._map
        S.data = to_entries @ d + own
        diagonal = S.indptr[1:] - 1
        S.data[diagonal] += damping + SHIFT * S.data[diagonal]
        return S


def _compact(index: Array) -> Array:
    return index.astype(np.int32) if index.max(initial=0) < 2**31 else index


def _by_columns(solve: Solve) -> Solve:
    return lambda rhs: solve(rhs) if rhs.ndim == 1 else np.column_stack([solve(column) for column in rhs.T])


def _as_rows(A: Matrix, updates: Sequence[LowRank]) -> tuple[Matrix, Array]:
    """V and λ, where the updates add Vᵀ·diag(λ)·V."""
    if not updates:
        return None, np.empty(0)
    blocks = []
    for rows, values, vectors in updates:
        places = np.broadcast_to(rows[:, None], vectors.shape).ravel()
        ends = np.arange(values.size + 1) * vectors.shape[2]
        blocks.append(sparse.csr_array((vectors.ravel(), places, ends), shape=(values.size, A.shape[0])))
    values = np.concatenate([update.values.ravel() for update in updates])
    V = sparse.vstack(blocks, format="csr")[values != 0]
    return (V if V.shape[0] > LONG_ROW else V.toarray()) @ A, values[values != 0]
