"""The certificate for a stack of problems, each on well-conditioned columns and without cones.

The conditions and the rounding model are those of `optimality`, less its allowances for hard cases: a problem that
needs them fails here, and is then solved and judged by itself.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from lossform.certificate.rounding import rounding, row_rounding
from lossform.certificate.stationarity import SHIFT, componentwise
from lossform.data.arrays import TINY, Array, times, with_ones
from lossform.data.rows import Block, Rows
from lossform.terms.program import Program
from lossform.terms.row_loss import RowLoss

PASS_ARRAYS = 4  # with a number for each row and problem, that a pass holds at once


class Totals(NamedTuple):
    """Over all rows of data that the problems share, with a line for each problem."""

    residuals: Array
    value: Array  # Σ w·ρ(r)
    moment: Array  # Σ w·ρ′(r)·(1, x)


class Unlisted(NamedTuple):
    """The rows that a program leaves out. A sample of them, as rows of their own, gives the sizes of their terms."""

    moment: Array
    Z: Array
    leeway: Array


class Verdicts(NamedTuple):
    gap: Array
    violation: Array
    duals: Array  # made valid

    def passed(self, tol: float) -> Array:
        return (self.gap <= tol) & (self.violation <= tol)


def slopes_and_total(loss: RowLoss, r: Array, w: Array | None) -> tuple[Array, Array]:
    """w·ρ′(r), and Σ w·ρ(r) for each problem."""
    slopes = [plq.slope(r) for plq in loss.plqs] or [0 * r]
    total = sum(plq.total(r, u, w) for plq, u in zip(loss.plqs, slopes, strict=False)) + np.zeros(len(r))
    u = sum(slopes[1:], slopes[0])
    if np.any(loss.linear) or np.any(loss.constant):
        u, rest = u + loss.linear, loss.linear * r + loss.constant
        total += (rest if w is None else w * rest).sum(axis=1)
    return u if w is None else w * u, total


def totals_of(rows: Rows, weights: Array | None, loss: RowLoss, theta: Array) -> Totals:
    """One pass serves all. `weights`, if given, has a line for each problem, in place of the rows' own."""
    residuals = np.empty((len(theta), rows.n))

    def visit(block: Block) -> Array:
        r = np.subtract(block.y, np.ascontiguousarray(theta[:, 1:]) @ block.X.T, out=residuals[:, block.span])
        r -= theta[:, :1]
        u, value = slopes_and_total(loss, r, block.w if weights is None else weights[:, block.span])
        return np.column_stack([value, u.sum(axis=1), u @ block.X])

    sums = rows.total(visit, partial(reduce, np.add), width=PASS_ARRAYS * len(theta))
    return Totals(residuals, sums[:, 0], sums[:, 1:])


def unlisted_rows(loss: RowLoss, moment: Array, sample: Block, w: Array, theta: Array, tol: float) -> Unlisted:
    """`w` weighs the sample's rows so that they stand for all."""
    Z = with_ones(sample.X)
    r, delta = sample.y - theta @ Z.T, row_rounding(Z) * (np.abs(sample.y) + np.abs(theta) @ np.abs(Z.T))
    low, high = (slopes_and_total(loss, r + side * delta, w)[0] for side in (-1, 1))
    sizes = np.abs(np.clip(0.0, low, high))
    return Unlisted(moment, Z, sizes if loss.has_kinks else sizes + (high - low) / tol)


def certify_stack(
    stack: Program, x: Array, u: Array, own: int, typical: Array, objective: Array, tol: float, rest: Unlisted | None
) -> Verdicts:
    """The first `own` rows are the regulariser's. The others are measured against the `typical` residual at most."""
    magnitudes = np.abs(stack.A)
    r, terms = stack.b - times(stack.A, x), np.abs(stack.b) + times(magnitudes, np.abs(x))
    delta, scale = rounding(x.shape[1] + 2) * terms, terms + TINY
    scale[:, own:] = np.minimum(scale[:, own:], typical + delta[:, own:] + TINY)

    # A smooth row's dual is its slope. So is that of a row which is clearly off its kink.
    is_smooth, end = stack.smoothing > 0, np.where(r > 0, stack.hi, stack.lo)
    distance = np.where(is_smooth, 0.0, np.maximum(np.abs(r) - delta, 0.0))
    errors, is_broken = distance / scale, np.isinf(end)
    u = np.where((errors > tol) & ~is_broken, end, np.minimum(np.maximum(u, stack.lo), stack.hi))
    leeway = np.abs(u)
    if is_smooth.any():
        u = np.where(is_smooth, stack.slopes(r), u)
        leeway = np.abs(u) + np.where(is_smooth, stack.slopes(r + delta) - stack.slopes(r - delta), 0.0) / tol
    complementarity = np.where(u != end, errors, 0.0).max(axis=1, initial=0.0)
    duality_gap = np.vecdot(np.abs(np.where(is_broken, 0.0, end) - u), distance)
    resolution = np.vecdot(leeway, delta)

    gradient = times(stack.P, x) + stack.c - times(stack.A.mT, u)
    alone = times(np.abs(stack.P), np.abs(x)) + np.abs(stack.c)
    sums, count = alone + times(magnitudes.mT, leeway), np.count_nonzero(leeway, axis=1)
    gram = (stack.A.mT * leeway[:, None] ** 2) @ stack.A
    if rest is not None:
        gradient, sums = gradient - rest.moment, sums + rest.leeway @ np.abs(rest.Z)
        gram += (rest.Z.T * rest.leeway[:, None] ** 2) @ rest.Z
        count += np.count_nonzero(rest.leeway, axis=1)
    stationarity = np.maximum(componentwise(gradient, sums).max(axis=1), _joint(gradient, gram, alone, count))
    gap = np.max([stationarity, complementarity, duality_gap / (np.abs(objective) + resolution / tol + TINY)], axis=0)
    return Verdicts(gap, np.where(is_broken, errors, 0.0).max(axis=1, initial=0.0), u)


def _joint(gradient: Array, gram: Array, alone: Array, count: Array) -> Array:
    """As `stationarity.joint`, from the Gram matrix of the terms."""
    identity = np.eye(gradient.shape[1])
    units = np.sqrt(gram.diagonal(axis1=1, axis2=2) + alone**2) + TINY
    scaled = np.nan_to_num((gram + alone[:, None] ** 2 * identity) / units[:, None] / units[..., None])
    solved = np.linalg.solve(scaled + SHIFT * identity, (gradient / units)[..., None])[..., 0]
    return np.sqrt(np.abs(np.vecdot(solved, gradient / units)) / np.maximum(count, 1))
