"""The rows that a pass keeps, and their duals.

A row's loss is a sum of parts: its piecewise linear-quadratic terms, a cusp, the bounds, and the two sides of the
maximum. Each part of each row is folded or kept on its own, under the key part·2⁴⁸ + row.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix
from lossform.terms.program import NONE
from lossform.terms.row_loss import RowLoss

PART = 2**48


def cusp_part(loss: RowLoss) -> int:
    return len(loss.plqs)


def first_bound(loss: RowLoss) -> int:
    return cusp_part(loss) + 1


def first_maximum(loss: RowLoss) -> int:
    return first_bound(loss) + len(loss.bounds)


class WorkingSet(NamedTuple):
    """Rows of a program, with A = gain·[1, X]."""

    keys: Array
    tags: Array
    X: Matrix
    r: Array  # the row's residual
    w: Array  # and its weight
    b: Array
    lo: Array
    hi: Array
    smoothing: Array
    u: Array  # the part's slope
    gain: Array

    @staticmethod
    def join(parts: list["WorkingSet"]) -> "WorkingSet":
        if len(parts) == 1:
            return parts[0]
        return WorkingSet(*(_stacked(arrays) for arrays in zip(*parts, strict=True)))

    def take(self, index: Array) -> "WorkingSet":
        return WorkingSet(*(values[index] for values in self))

    @property
    def parts(self) -> Array:
        return self.keys // PART


class Duals(NamedTuple):
    """As means over the rows, and for the regulariser's scaled rows."""

    regulariser: Array
    keys: Array = NONE  # of the working set
    rows: Array = np.empty(0)

    def without_rows(self) -> "Duals":
        return Duals(self.regulariser)

    def at(self, keys: Array, default: Array) -> tuple[Array, Array]:
        """The duals of these rows, and which of them were known."""
        if len(keys) == len(self.keys) and (keys == self.keys).all():
            return self.rows, np.ones(len(keys), dtype=bool)
        if not len(self.keys):
            return default, np.zeros(len(keys), dtype=bool)
        order = self.keys.argsort()
        place = order[np.minimum(self.keys.searchsorted(keys, sorter=order), len(order) - 1)]
        known = self.keys[place] == keys
        return np.where(known, self.rows[place], default), known


class Point(NamedTuple):
    x: Array  # θ for the centred data, then the regulariser's own variables
    duals: Duals

    def without_rows(self) -> "Point":
        return Point(self.x, self.duals.without_rows())


def _stacked(arrays: tuple[Matrix, ...]) -> Matrix:
    return np.concatenate(arrays) if isinstance(arrays[0], np.ndarray) else sparse.vstack(arrays, format="csr")
