"""Many problems of one shape, as one `Program` or `RowLoss` with a leading axis."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from lossform.data.arrays import Array, times
from lossform.terms.program import ARRAYS, Program
from lossform.terms.row_loss import PLQ, RowLoss, of_rows

NUMBERS = ("linear", "constant", "offset", "maximum")  # of a `RowLoss`


def shape_of_terms(loss: RowLoss, regulariser: Program) -> Hashable:
    """Equal for problems that can share a stack: it shows which ends are finite, and which rows are smoothed."""
    rows = [np.isfinite(regulariser.lo), np.isfinite(regulariser.hi), regulariser.hi > regulariser.lo]
    plqs = tuple((np.isfinite(plq.lo), np.isfinite(plq.hi), plq.is_kink) for plq in loss.plqs)
    return plqs, loss.maximum > 0, np.array([*rows, regulariser.smoothing > 0]).tobytes()


def stack_of(programs: Sequence[Program], count: int) -> Program:
    """One program may stand for all."""
    if len(programs) == 1:
        return programs[0].mapped(lambda values: values[None].repeat(count, axis=0))
    arrays: dict[str, Any] = {name: np.array([getattr(one, name) for one in programs]) for name in ARRAYS}
    return programs[0]._replace(**arrays)


def losses_of(losses: Sequence[RowLoss]) -> RowLoss:
    """Its parameters are columns, with a line for each loss; or numbers, if all are the same."""
    if all(loss == losses[0] for loss in losses):
        return losses[0]

    def column(values: Iterable[float]) -> Any:
        line = np.array(list(values))
        return line[:, None] if line.min() < line.max() else float(line[0])

    plqs = tuple(
        PLQ(*map(column, zip(*parts, strict=True))) for parts in zip(*(loss.plqs for loss in losses), strict=True)
    )
    return RowLoss(plqs, **{name: column(getattr(loss, name) for loss in losses) for name in NUMBERS})


def some_losses(loss: RowLoss, index: Array) -> RowLoss:
    numbers = {name: of_rows(getattr(loss, name), index) for name in NUMBERS}
    return RowLoss(tuple(plq.take(index) for plq in loss.plqs), **numbers)


def with_rows(regulariser: Program, loss: RowLoss, Z: Array, y: Array, w: Array) -> Program:
    """Each problem's regulariser, then its loss on the rows y − Z·x, part by part.

    Z is problems × rows × the first variables. A maximum adds a last variable t, with ±w·r ≤ t.
    """
    (count, n, d), (_, own, k) = Z.shape, regulariser.A.shape
    has_maximum = bool(np.any(loss.maximum))
    parts: list[Any] = [(1.0, y - plq.knot, w * plq.lo, w * plq.hi, plq.smoothing / w) for plq in loss.plqs]
    parts += [(side * w[:, None], side * w * y, 0.0, np.inf, 0.0) for side in (1.0, -1.0) if has_maximum]
    m, width = own + n * len(parts), k + 1 if has_maximum else k
    columns, vectors = np.zeros((count, width, m)), np.empty((4, count, m))  # with the rows last, products are faster
    columns[:, :k, :own] = regulariser.A.mT
    vectors[..., :own] = regulariser.b, regulariser.lo, regulariser.hi, regulariser.smoothing
    for part, (gain, *values) in enumerate(parts):
        rows = slice(own + part * n, own + (part + 1) * n)
        np.multiply(gain, Z.mT, out=columns[:, :d, rows])
        for vector, value in zip(vectors, values, strict=True):
            vector[:, rows] = value
    P, c = np.zeros((count, width, width)), np.zeros((count, width))
    P[:, :k, :k], c[:, :k] = regulariser.P, regulariser.c
    if np.any(loss.linear):
        c[:, :d] -= loss.linear * times(Z.mT, w)
    if has_maximum:
        columns[:, k, m - 2 * n :], c[:, k:] = 1.0, loss.maximum
    b, lo, hi, smoothing = vectors
    return Program(P, c, columns.mT, b, lo, hi, smoothing, regulariser.cones)
