"""The one pass over the data: fold the settled rows into a quadratic, and keep the doubtful ones.

A row's loss is a sum of parts: its hinges, a cusp, the walls and the two sides of the peak. Each part
of each row is folded or kept on its own, under the key part·2⁴⁸ + row.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix
from lossform.data.rows import Block, Rows
from lossform.data.survey import reach_of
from lossform.terms.program import NONE
from lossform.terms.structure import Structure

PART = 2**48
ALL = slice(None)
NO_BAND = -1.0  # keeps only the pinned rows and those that crossed


class Plan(NamedTuple):
    structure: Structure
    theta: Array
    margin: float  # curves are not differentiated nearer to a cusp than this
    band: float | None = None  # keep the rows this near a break; None keeps no row, ∞ every row
    probe: Array | None = None  # if given, each row's band grows with its leverage
    reach: Array | None = None  # by these factors, if they are already known
    rare: float = np.inf  # rows whose factor is above this are kept wherever they are
    pinned: Array = NONE  # the sorted keys of rows to keep in any case
    previous: Array | None = None  # keep the rows that crossed a break since this θ
    limit: float = np.inf  # but give up if more than this many did
    worst: int = 0  # keep this many rows nearest to each wall
    stride: int = 0  # and every so-manyth row, so that the small problem is bounded
    cusps: bool = False  # model the curves' sharpest bend as a kink
    fold_squares: bool = True  # fold hinges that have no break, even if every row is kept
    hessian: bool = True
    whiten: Array | None = None  # form the sums in these coordinates
    top_weight: float = 1.0  # the peak's rows are divided by this
    window: tuple[float, float] | None = None  # collect the |r| in this range, for their median
    out: Array | None = None  # where to store the residuals
    out_is_previous: bool = False  # and whether it now holds those at `previous`


class Kept(NamedTuple):
    """Rows of a program, with A = gain·[1, X]. The table's lines are b, lo, hi, soft, u and gain."""

    keys: Array
    X: Matrix
    table: Array

    @staticmethod
    def join(parts: list["Kept"]) -> "Kept":
        if len(parts) == 1:
            return parts[0]
        keys, Xs, tables = zip(*parts, strict=True)
        X = np.concatenate(Xs) if isinstance(Xs[0], np.ndarray) else sparse.vstack(Xs, format="csr")
        return Kept(np.concatenate(keys), X, np.concatenate(tables, axis=1))

    def largest(self, count: int) -> "Kept":
        index = _largest(self.table[0], count)
        return Kept(self.keys[index], self.X[index], self.table[:, index])


@dataclass
class Fold:
    """Sums over rows. The folded rows' loss changes by −momentᵀδ + ½δᵀ·hessian·δ for a step δ in θ."""

    value: float = 0.0
    moment: Any = 0.0
    hessian: Any = 0.0
    squares: float = 0.0  # of the slopes of all rows
    present: int = 0
    crossed: int = 0
    broken: bool = False  # some residual is not finite
    top: float = 0.0  # max|w·r|
    kept: list[Kept] = field(default_factory=list)
    worst: list[Kept] = field(default_factory=list)  # one for each wall
    softmax: list[list[Any]] = field(default_factory=list)  # Σe, Σ|slope|, moment, Gram; e = exp((±wr − top)/t)
    below: float = 0.0  # the weight of the rows under the window
    inside: list[Array] = field(default_factory=list)  # (|r|, w) of those in it


def fold(rows: Rows, plan: Plan) -> Fold:
    return rows.total(partial(_fold_block, plan), partial(_merge, plan._replace(pinned=NONE)))


def _fold_block(plan: Plan, block: Block) -> Fold:
    structure, n = plan.structure, len(block.y)
    out = None if plan.out is None else plan.out[block.start : block.start + n]
    before = None
    if plan.previous is not None:
        before = out.copy() if out is not None and plan.out_is_previous else block.residuals(plan.previous)
    r = block.residuals(plan.theta, out)
    total = Fold(present=n, broken=not np.isfinite(r.sum()))
    present = None if block.w is None or block.w.all() else block.w > 0
    if present is not None:
        r, total.present = r * present, int(present.sum())
    chooser = _Chooser(plan, block, r, before, present)
    if structure.hinges or structure.curves or structure.tilt:
        _fold_sum(chooser, total)
    total.value += structure.constant * block.weights.sum() if structure.constant else 0.0
    if not structure.additive:
        _fold_extremes(chooser, total)
    if plan.window is not None:
        size = np.abs(r)
        under = size < plan.window[0]
        inside = np.flatnonzero((size <= plan.window[1]) ^ under)
        total.below = float(np.count_nonzero(under) if block.w is None else block.w @ under)
        total.inside = [size[inside][None] if block.w is None else np.array([size[inside], block.w[inside]])]
    return total


class _Chooser:
    """Chooses and copies out the rows of one block that are to be kept."""

    def __init__(self, plan: Plan, block: Block, r: Array, before: Array | None, present: Array | None) -> None:
        self.plan, self.block, self.r, self.before, self.present = plan, block, r, before, present
        self.everything = plan.band == np.inf

    @cached_property
    def band(self) -> Any:
        plan = self.plan
        if plan.probe is None:
            return plan.band
        here = slice(self.block.start, self.block.start + len(self.r))
        reach = reach_of(self.block, plan.probe) if plan.reach is None else plan.reach[here]
        return np.where(reach > plan.rare, np.inf, np.float64(plan.band) * reach)

    def near(self, points: Any) -> Array:
        if self.plan.band == NO_BAND:
            return np.zeros(len(self.r), dtype=bool)
        return reduce(
            np.logical_or,
            (np.abs(self.r - point if np.any(point) else self.r) <= self.band for point in points),
        )

    def choose(self, part: int, mask: Array | None) -> Any:
        """The rows in the mask and the pinned ones; without a mask, all."""
        if mask is None:
            return ALL if self.present is None else np.flatnonzero(self.present)
        if len(pinned := self.plan.pinned):
            first = part * PART + self.block.start
            low, high = pinned.searchsorted([first, first + len(mask)])
            mask[pinned[low:high] - first] = True
        return np.flatnonzero(mask if self.present is None else mask & self.present)

    def copy(
        self,
        part: int,
        index: Any,
        b: Array,
        lo: Any,
        hi: Any,
        soft: float,
        u: Any,
        gain: Any = 1.0,
        weigh: bool = True,
    ) -> Kept:
        table = np.empty((6, len(b)))
        table[0], table[1], table[2], table[3], table[4], table[5] = b, lo, hi, soft, u, gain
        if weigh and self.block.w is not None:
            w = self.block.w[index]
            table[[1, 2, 4]] *= w
            table[3] /= w
        rows = np.arange(len(b)) if index is ALL else index
        return Kept(rows + (part * PART + self.block.start), self.block.X[index], table)


def _fold_sum(chooser: _Chooser, total: Fold) -> None:
    plan, block, r = chooser.plan, chooser.block, chooser.r
    structure = plan.structure
    curvature: Any = 0.0
    slopes, withheld = [], []
    if structure.tilt:
        slopes.append(np.full(len(r), structure.tilt))
        total.value += structure.tilt * block.weigh(r).sum()
    for part, hinge in enumerate(structure.hinges):
        u, d = hinge.slope(r), r - hinge.knot if hinge.knot else r
        wu = block.weigh(u)
        total.value += wu @ d - hinge.soft / 2 * (wu @ u) if hinge.soft else wu @ d
        h = hinge.curvature(u) if plan.hessian else 0.0
        if plan.band is not None and (hinge.breaks or not plan.fold_squares):
            mask = None if chooser.everything else chooser.near(hinge.breaks)
            index = chooser.choose(part, mask)
            if mask is not None and chooser.before is not None:
                was = hinge.slope(chooser.before)
                crossed = np.flatnonzero(hinge.piece(u) != hinge.piece(was) if hinge.soft else u != was)
                crossed = crossed[
                    ~mask[crossed] if chooser.present is None else ~mask[crossed] & chooser.present[crossed]
                ]
                total.crossed += len(crossed)
                index = np.append(index, crossed) if 0 < len(crossed) <= plan.limit else index
            total.kept.append(chooser.copy(part, index, d[index], hinge.lo, hinge.hi, hinge.soft, u[index]))
            withheld.append((index, u[index].copy()))
            if index is ALL or isinstance(h, float):
                h = 0.0
            else:
                h[index] = 0.0
        slopes.append(u)
        curvature = curvature + h
    if structure.curves:
        value, u, h = structure.curve(r, plan.margin, bridge=not plan.cusps)
        total.value += block.weigh(value).sum()
        if plan.cusps:
            withheld.append(_keep_cusps(chooser, total, u, h))
        slopes.append(u)
        curvature = curvature + h

    slope = sum(slopes[1:], slopes[0])
    total.squares = slope @ (slope if chooser.present is None else slope * chooser.present)
    for index, u in withheld:
        slope[index] -= u
    total.moment = block.moment(block.weigh(slope), plan.whiten)
    if plan.hessian and np.any(curvature):
        total.hessian = block.gram(block.weigh(np.maximum(curvature, 0.0)), plan.whiten)


def _keep_cusps(chooser: _Chooser, total: Fold, slope: Array, curvature: Array) -> tuple[Any, Array]:
    """Where the slope saturates, Newton's model overshoots. So model the row as height·|d| + ½h·d² about
    the nearest cusp, with the same slope and curvature at the row's own distance d."""
    plan, r = chooser.plan, chooser.r
    structure, part = plan.structure, cusp_part(plan.structure)
    cusps = np.unique(structure.cusps)
    reach = 2 * plan.margin + 2e-13 * np.abs(cusps)
    middle = (structure.curve(cusps - reach, plan.margin)[1] + structure.curve(cusps + reach, plan.margin)[1]) / 2
    cusp = structure.nearest_cusp(r)
    d, sign = r - cusp, np.copysign(1.0, r - cusp)
    height = np.maximum(sign * (slope - middle[cusps.searchsorted(cusp)]) - curvature * np.abs(d), 0.0)
    index = chooser.choose(part, None if chooser.everything else chooser.near([cusp]))
    u = (sign * height)[index]
    total.kept.append(chooser.copy(part, index, d[index], -height[index], height[index], 0.0, u))
    return index, u


def cusp_part(structure: Structure) -> int:
    """Parts are numbered in this order: the hinges, the cusp, the walls, the peak's two sides."""
    return len(structure.hinges)


def first_wall(structure: Structure) -> int:
    return cusp_part(structure) + 1


def first_peak(structure: Structure) -> int:
    return first_wall(structure) + len(structure.walls)


def _fold_extremes(chooser: _Chooser, total: Fold) -> None:
    plan, block, r = chooser.plan, chooser.block, chooser.r
    structure, ones = plan.structure, np.ones(len(r))
    weighted = block.weigh(r)
    total.top = float(np.maximum(weighted.max(), -weighted.min()))
    sides = [(side * ones, at) for side, at in structure.walls]
    if structure.peak:
        sides += [(block.weigh(side / plan.top_weight * ones), 0.0) for side in (1.0, -1.0)]
    for part, (gain, at) in enumerate(sides, first_wall(structure)):
        excess, mask = gain * (r - at), None
        if not chooser.everything:
            mask = np.zeros(len(r), dtype=bool)
            mask[-block.start % plan.stride :: plan.stride] = True
        index = chooser.choose(part, mask)
        total.kept.append(chooser.copy(part, index, excess[index].copy(), 0.0, np.inf, 0.0, 0.0, gain[index], False))
        if mask is not None:
            excess[mask if chooser.present is None else mask | ~chooser.present] = -np.inf
            index = _largest(excess, plan.worst)
            total.worst.append(chooser.copy(part, index, excess[index], 0.0, np.inf, 0.0, 0.0, gain[index], False))
    for _, t in structure.smooth_peaks:
        live = np.abs(weighted) >= total.top - 50 * t
        live &= True if chooser.present is None else chooser.present
        index = ALL if live.all() else np.flatnonzero(live)
        rows = Block(block.X[index], block.y[index], None if block.w is None else block.w[index], 0)
        size = np.abs(weighted[index])
        larger, gap = np.exp((size - total.top) / t), -np.expm1(-2 * size / t)
        both, slope = larger * (2 - gap), rows.weigh(np.copysign(larger * gap, weighted[index]))
        gram = rows.gram(rows.weigh(rows.weigh(both)), plan.whiten)
        total.softmax.append([both.sum(), np.abs(slope).sum(), rows.moment(slope, plan.whiten), gram])


def _largest(values: Array, count: int) -> Array:
    index = np.arange(len(values)) if count >= len(values) else np.argpartition(values, -count)[-count:]
    return index[values[index] > -np.inf]


def _merge(plan: Plan, parts: list[Fold]) -> Fold:
    added = ("value", "moment", "hessian", "squares", "present", "crossed", "broken", "below")
    sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in added}
    total = Fold(**sums)
    total.top = max(part.top for part in parts)
    if total.crossed <= plan.limit:
        total.kept = [kept for part in parts for kept in part.kept]
    total.worst = [
        Kept.join(list(wall)).largest(plan.worst) for wall in zip(*(part.worst for part in parts), strict=True)
    ]
    total.inside = [values for part in parts for values in part.inside]
    for j, (_, t) in enumerate(plan.structure.smooth_peaks):
        fades = [np.exp((part.top - total.top) / t) for part in parts]
        total.softmax.append(
            [sum(k * part.softmax[j][i] for k, part in zip(fades, parts, strict=True)) for i in range(4)]
        )
    return total
