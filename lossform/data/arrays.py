"""Array types, and small operations that treat dense and sparse matrices alike."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from lossform.errors import InputError

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Any  # a 2-d NumPy array or a SciPy sparse array
Entries: TypeAlias = tuple[Array, Array, Array]  # of a matrix: their rows, columns and values

EPS = float(np.finfo(float).eps)
TINY = 1e-300  # added to a divisor that may be 0
MEMORY_LIMIT = 4e9  # bytes that the working matrices of one fit may take


def dense(A: Matrix) -> Array:
    return A.toarray() if sparse.issparse(A) else A


def scale_rows(A: Matrix, factors: Array) -> Matrix:
    if isinstance(A, np.ndarray):
        return A * factors[..., None]
    A = sparse.csr_array(A)
    return sparse.csr_array((A.data * factors.repeat(np.diff(A.indptr)), A.indices.copy(), A.indptr.copy()), A.shape)


def times(A: Matrix, x: Array) -> Array:
    """A·x, or that of each pair in a stack."""
    return A @ x if x.ndim == 1 else (A @ x[..., None])[..., 0]


def row_max(A: Matrix) -> Array:
    """The largest magnitude in each row."""
    if isinstance(A, np.ndarray) or 0 in A.shape:
        return np.abs(dense(A)).max(axis=1, initial=0.0)
    A, largest = sparse.csr_array(A), np.zeros(A.shape[0])
    is_filled = np.diff(A.indptr) > 0
    largest[is_filled] = np.maximum.reduceat(np.abs(A.data), A.indptr[:-1][is_filled])
    return largest


def nonzeros(A: Matrix) -> Entries:
    """Row by row."""
    if isinstance(A, np.ndarray):
        row, column = A.nonzero()
        return row, column, A[row, column]
    A = sparse.coo_array(sparse.csr_array(A))
    return A.row[A.data != 0], A.col[A.data != 0], A.data[A.data != 0]


def identity(size: int, is_dense: bool) -> Matrix:
    return np.eye(size) if is_dense else sparse.eye_array(size, format="csr")


def with_ones(X: Matrix) -> Array:
    """The dense design [1, X]."""
    design = np.empty((X.shape[0], X.shape[1] + 1))
    design[:, 0] = 1.0
    design[:, 1:] = dense(X)
    return design


def median_of(values: Array) -> Array:
    """Along the last axis, the lower of two middle values. On short lines this is five times as fast as NumPy's."""
    middle = (values.shape[-1] - 1) // 2
    return np.partition(values, middle, axis=-1)[..., middle]


def weighted_median(values: Array, weights: Array | None, below: float = 0.0, above: float = 0.0) -> float:
    """The median, with weights as repeat counts.

    `below` and `above` are the weights of smaller and larger values that were left out.
    The result is NaN if the median is among those.
    """
    if weights is None:
        middle = (below + len(values) + above - 1) / 2 - below
        first, last = int(np.floor(middle)), int(np.ceil(middle))
        if first < 0 or last >= len(values):
            return np.nan
        values = np.partition(values, last)
        return float(values[last] if first == last else (values[:last].max() + values[last]) / 2)
    order = np.flatnonzero(weights)
    order = order[values[order].argsort()]
    reached = np.concatenate([[below], below + weights[order].cumsum()])
    half = (reached[-1] + above) / 2
    first, last = reached.searchsorted([half * (1 - 1e-12), half * (1 + 1e-12)]) - 1
    if first < 0 or last >= len(order):
        return np.nan
    return float(values[order[first]] + values[order[last]]) / 2


def require_memory(numbers: float, what: str, remedy: str) -> None:
    """Refuse work that needs more than the memory limit."""
    if 8 * numbers > MEMORY_LIMIT:
        raise InputError(
            f"{what} would need about {8 * numbers / 1e9:,.1f} GB of memory, "
            f"and the limit is {MEMORY_LIMIT / 1e9:.0f} GB. {remedy}"
        )
