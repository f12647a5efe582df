"""Whether the gradient of the Lagrangian vanishes. It is a sum of terms, g = Σₖ uₖ·aₖ, one for each row of the data
and of the regulariser. Both measures ask by what share those terms would have to change to make it 0."""

from typing import NamedTuple

import numpy as np
import qdldl
from scipy import linalg, sparse

from lossform.data.arrays import EPS, TINY, Array, Matrix, dense, row_max, scale_rows, with_ones

FEW_COLUMNS = 300  # with more, QR would cost more than the fit, and a shifted Cholesky factor gives a lower bound
SHIFT = 100 * EPS  # of the diagonal of BᵀB; columns that differ by less than its root count as differing by that
FILLS, MOST_DENSE_COLUMNS = 30, 6400  # entries a column, from which a sparse factor may be full; the memory limit


class Terms(NamedTuple):
    """Rows aₖ, and the dual that multiplies each."""

    A: Matrix
    sizes: Array  # |uₖ|
    leeway: Array  # what a change in uₖ is measured against: that size, and its rounding error over tol

    def with_intercept(self, columns: Array | slice) -> "Terms":
        """For rows of X: those that count, in these columns and a column of ones."""
        live = self.leeway > 0
        X = self.A if isinstance(columns, slice) else self.A[:, columns]
        X = X if live.all() else X[live]
        A = sparse.hstack([np.ones((X.shape[0], 1)), X], format="csr") if sparse.issparse(X) else with_ones(X)
        return Terms(A, self.sizes[live], self.leeway[live])

    def sums(self) -> Array:
        """Σₖ |uₖ·aₖⱼ| for each variable j; and on a second line, the same with the leeway for |uₖ|."""
        return np.array([self.sizes, self.leeway]) @ abs(self.A)


def componentwise(gradient: Array, term_sizes: Array) -> Array:
    """|gⱼ| / Σₖ |uₖ·aₖⱼ|: the backward error of Oettli and Prager. No one row or group sets the scale for all."""
    return np.abs(gradient) / (term_sizes + TINY)


def joint(gradient: Array, terms: list[Terms], own: Array) -> float:
    """The root mean square of the least e with Σₖ eₖ·|uₖ|·aₖ + diag(own)·e′ = g.

    One change must serve all the coefficients at once, so this is the first measure in orthogonalised columns.
    It sees what offsets and near dependence hide. `own` holds the terms that belong to one coefficient alone.
    """
    live = own > 0  # a coefficient without terms has no gradient
    blocks = [scale_rows(part.A, part.leeway)[:, live] for part in terms]
    count = max(sum(int(np.count_nonzero(part.leeway)) for part in terms), 1)
    if not gradient[live].any():
        return 0.0
    return _least_norm(blocks, own[live], gradient[live]) / np.sqrt(count)


def _least_norm(blocks: list[Matrix], diagonal: Array, gradient: Array) -> float:
    """The least ‖e‖ with Bᵀe = g, where B stacks the blocks and the diagonal: ‖R⁻ᵀg‖, for B = QR."""
    units = 1 / diagonal
    blocks = [block @ sparse.diags_array(units) if sparse.issparse(block) else block * units for block in blocks]
    grams = [_gram(block) for block in blocks]
    if len(units) > FEW_COLUMNS and all(sparse.issparse(gram) for gram in grams):
        gram = sum(grams, sparse.eye_array(len(units)))
        if gram.nnz < FILLS * len(units) or len(units) > MOST_DENSE_COLUMNS:
            return _sparse_least_norm(gram, gradient * units)
    gram = sum(map(dense, grams), np.eye(len(units)))
    if len(units) > FEW_COLUMNS:
        gram[np.diag_indices_from(gram)] *= 1 + SHIFT
    R, failed = linalg.lapack.dpotrf(gram)
    order = np.arange(len(units))
    has_lost_digits = not (R.diagonal() ** 2 > np.sqrt(EPS) * gram.diagonal()).all()
    if failed or (has_lost_digits and len(units) <= FEW_COLUMNS):
        B = np.vstack([*map(dense, blocks), np.eye(len(units))])
        B = B[np.argsort(-row_max(B))]  # with sorted rows and pivoted columns, light rows stay accurate
        R, order = linalg.qr(B, mode="r", pivoting=True, check_finite=False)
    return float(np.linalg.norm(linalg.blas.dtrsv(R[: len(units)], (gradient * units)[order], trans=1)))


def _gram(B: Matrix) -> Matrix:
    """A sparse product costs about a hundred times as much for each pair of entries as a dense one does."""
    if sparse.issparse(B):
        lengths = np.diff(B.indptr).astype(float)
        if 100 * lengths @ lengths > B.shape[0] * B.shape[1] ** 2 and B.shape[1] <= MOST_DENSE_COLUMNS:
            is_long = lengths > FILLS
            long, short = B[is_long].toarray(), B[~is_long]
            return long.T @ long + dense(short.T @ short)
    return B.T @ B


def _sparse_least_norm(gram: Matrix, gradient: Array) -> float:
    shifted = sparse.csc_matrix(gram + SHIFT * sparse.diags_array(gram.diagonal()))
    return float(np.sqrt(abs(gradient @ qdldl.Solver(shifted).solve(gradient))))
