"""One pass over the data: fold the settled rows into a quadratic, and copy out the doubtful ones."""

from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.data.rows import Block, Rows
from lossform.data.survey import row_norms
from lossform.reductions.rows.working_set import PART, WorkingSet, cusp_part, first_bound
from lossform.terms.program import NONE
from lossform.terms.row_loss import CUSP_ROUNDING, PLQ, RowLoss, of_rows, weighted_sum

ALL = slice(None)
NO_BAND = -1.0  # keeps only the pinned rows and those that crossed
BINS = 4000  # each pass then narrows the range of the median by about that factor
FADED = 50  # temperatures below the largest residual, where a row's share of a smooth maximum is below rounding
SAMPLE_STRIDE = 16  # about √(a block's rows / those wanted), which balances the two selections in `_largest`


class Rule(NamedTuple):
    """The screening rule of one pass: which rows it keeps."""

    band: float | None = None  # those this near a break; None keeps none, and ∞ all
    probe: Array | None = None  # if given, each row's band grows with the root of its leverage
    row_norms: Array | None = None  # those roots, if they are already known
    rare: float = np.inf  # rows whose root is above this are kept wherever they are
    pinned: Array = NONE  # the sorted keys of rows to keep in any case
    previous: Array | None = None  # the rows that crossed a break since this θ
    most_crossings: float = np.inf  # but the pass gives up if more did
    worst: int = 0  # this many rows nearest to each bound
    stride: int = 0  # and every so-manyth row, so that the subproblem is bounded
    cusps: bool = False  # the curves' sharpest bend counts as a kink
    squares: bool = False  # also the terms that have no break


class Plan(NamedTuple):
    """All that a worker needs for one pass."""

    loss: RowLoss
    theta: Array
    rule: Rule
    margin: float  # curves are not differentiated nearer to a cusp than this
    hessian: bool  # whether to add it up
    whiten: Array | None  # form the sums in these coordinates
    top_weight: float  # the rows of the maximum are divided by this
    window: tuple[float, float] | None  # collect the |r| in this range
    most_inside: float = np.inf  # more of them are pooled into bins


class Softmax(NamedTuple):
    """Sums for one smooth maximum, with e± = exp((±wr − top)/t)."""

    total: float  # Σ e₊ + e₋
    slopes: float  # Σ w·|e₊ − e₋|
    moment: Array
    gram: Array


@dataclass
class Fold:
    """Sums over rows. The folded rows' loss changes by −momentᵀδ + ½δᵀ·hessian·δ for a step δ in θ."""

    value: float = 0.0
    moment: Any = 0.0
    hessian: Any = 0.0
    squares: float = 0.0  # Σ w·ρ′², over all rows
    crossed: int = 0
    not_finite: int = 0  # blocks with such a residual
    top: float = 0.0  # max|w·r|
    kept: list[WorkingSet] = field(default_factory=list)
    worst: list[WorkingSet] = field(default_factory=list)  # one for each bound, and each side of the maximum
    softmax: list[Softmax] = field(default_factory=list)
    below: float = 0.0  # the weight of the rows under the window
    inside: list[Array] = field(default_factory=list)  # |r|, and w if there is one, of those in it
    blur: float = 0.0  # how far pooling has moved any of them


def fold(rows: Rows, plan: Plan) -> Fold:
    rule = plan.rule
    merging = plan._replace(rule=Rule(rule.band, most_crossings=rule.most_crossings, worst=rule.worst))
    return rows.total(partial(_fold_block, plan), partial(_merge, merging))


def _fold_block(plan: Plan, block: Block) -> Fold:
    loss = plan.loss.on(block.tags)
    chooser = _Chooser(plan._replace(loss=loss), block)
    total = Fold(not_finite=0 if np.isfinite(chooser.r.sum()) else 1)
    if loss.plqs or loss.curves or loss.linear:
        _fold_sum(chooser, total)
    total.value += weighted_sum(loss.constant, block.w, len(block.y))
    if not loss.is_sum:
        _keep_extremes(chooser, total)
        total.softmax = [_softmax(chooser, total.top, term.temperature) for term in loss.smooth_maxima]
    if plan.window is not None:
        sizes, (low, high) = np.abs(chooser.r), plan.window
        under = sizes < low
        inside = np.flatnonzero((sizes <= high) ^ under)
        total.below = float(np.count_nonzero(under) if block.w is None else block.w @ under)
        is_even = block.w is None and plan.most_inside == np.inf
        total.inside = [sizes[inside][None] if is_even else np.array([sizes[inside], block.weights[inside]])]
    return total


class _Chooser:
    """Chooses and copies out the rows of one block that are to be kept."""

    def __init__(self, plan: Plan, block: Block) -> None:
        self.plan, self.rule, self.block, self.r = plan, plan.rule, block, block.residuals(plan.theta)
        self.present = None if block.w is None or block.w.all() else block.w > 0
        if self.present is not None:
            self.r = np.where(self.present, self.r, 0 * self.r)  # an absent row's NaN still shows
        self.keeps_all = self.rule.band == np.inf

    @cached_property
    def band(self) -> Any:
        rule = self.rule
        if rule.probe is None:
            return rule.band
        norms = row_norms(self.block, rule.probe) if rule.row_norms is None else rule.row_norms[self.block.span]
        return np.where(norms > rule.rare, np.inf, np.float64(rule.band) * norms)

    @cached_property
    def previous(self) -> Array | None:
        return None if self.rule.previous is None else self.block.residuals(self.rule.previous)

    def near(self, points: Any) -> Array | None:
        """The rows in the band around any of the points; None for all."""
        if self.keeps_all:
            return None
        if self.rule.band == NO_BAND:
            return np.zeros(len(self.r), dtype=bool)
        distances = (np.abs(self.r - point if np.any(point) else self.r) for point in points)
        return reduce(np.logical_or, (distance <= self.band for distance in distances))

    def choose(self, part: int, mask: Array | None) -> Any:
        """The rows in the mask, to which the pinned ones are added; without a mask, all."""
        if mask is None:
            return ALL if self.present is None else np.flatnonzero(self.present)
        if len(pinned := self.rule.pinned):
            first = part * PART + self.block.start
            low, high = pinned.searchsorted([first, first + len(mask)])
            mask[pinned[low:high] - first] = True
        return np.flatnonzero(mask if self.present is None else mask & self.present)

    def crossed(self, plq: PLQ, slope: Array, kept: Array) -> Array:
        """The rows, not yet kept, that were on another piece at the previous point."""
        if self.previous is None:
            return NONE
        rows = np.flatnonzero(plq.changed_piece(slope, plq.slope(self.previous)))
        return rows[~kept[rows] if self.present is None else ~kept[rows] & self.present[rows]]

    def copy(self, part: int, index: Any, b: Array, function: PLQ, u: Any, gain: Any = 1.0) -> WorkingSet:
        """The part function(b) of these rows, whose slopes are u. A constraint's box is the same at any weight."""
        ones = np.ones(len(b))
        w = ones if self.block.w is None else self.block.w[index]
        keys = (np.arange(len(b)) if index is ALL else index) + (part * PART + self.block.start)
        box = w * function.lo, w * function.hi, function.smoothing / w
        tags = keys if self.block.tags is None else self.block.tags[index]
        return WorkingSet(keys, tags, self.block.X[index], self.r[index], w, b, *box, w * u, gain * ones)


def _fold_sum(chooser: _Chooser, total: Fold) -> None:
    plan, rule, block, r, loss = chooser.plan, chooser.rule, chooser.block, chooser.r, chooser.plan.loss
    slopes, curvatures, withheld = [], [], []
    if loss.linear:
        slopes.append(np.full(len(r), loss.linear))
        total.value += loss.linear * block.weigh(r).sum()
    for part, plq in enumerate(loss.plqs):
        u, distance = plq.slope(r), plq.distance(r)
        total.value += plq.total(r, u, block.w)
        curvature = plq.curvature(u) if plan.hessian else 0.0
        if rule.band is not None and (plq.breaks or rule.squares):
            mask = chooser.near(plq.breaks)
            index = chooser.choose(part, mask)
            if mask is not None and len(crossed := chooser.crossed(plq, u, mask)):
                total.crossed += len(crossed)
                index = np.append(index, crossed) if len(crossed) <= rule.most_crossings else index
            total.kept.append(chooser.copy(part, index, distance[index], plq.take(index), u[index]))
            withheld.append((index, u[index].copy()))
            if index is ALL or not isinstance(curvature, np.ndarray):
                curvature = 0.0
            else:
                curvature[index] = 0.0
        slopes.append(u)
        curvatures.append(curvature)
    if loss.curves:
        jet = loss.smoothed_curves(r, plan.margin, bridge=not rule.cusps)
        total.value += block.weigh(jet.value).sum()
        if rule.cusps:
            withheld.append(_keep_cusps(chooser, total, jet.slope, jet.curvature))
        slopes.append(jet.slope)
        curvatures.append(np.maximum(jet.curvature, 0.0))

    slope = sum(slopes[1:], slopes[0])
    total.squares = block.weigh(slope) @ slope
    for index, u in withheld:
        slope[index] -= u
    total.moment = block.moment(block.weigh(slope), plan.whiten)
    if plan.hessian and np.any(curvature := sum(curvatures)):
        total.hessian = block.gram(block.weigh(curvature), plan.whiten)


def _keep_cusps(chooser: _Chooser, total: Fold, slope: Array, curvature: Array) -> tuple[Any, Array]:
    """Where the slope saturates, Newton's model overshoots. So model the row as height·|d| + ½h·d² about
    the nearest cusp, with the same slope and curvature at the row's own distance d."""
    loss, margin, r = chooser.plan.loss, chooser.plan.margin, chooser.r
    cusps, cusp = np.unique(loss.cusps), loss.nearest_cusp(r)
    radius = 2 * (margin + CUSP_ROUNDING * np.abs(cusps))
    middles = (
        loss.smoothed_curves(cusps - radius, margin).slope + loss.smoothed_curves(cusps + radius, margin).slope
    ) / 2
    distance = r - cusp
    side = np.copysign(1.0, distance)
    height = np.maximum(side * (slope - middles[cusps.searchsorted(cusp)]) - curvature * np.abs(distance), 0.0)
    index = chooser.choose(cusp_part(loss), chooser.near([cusp]))
    u = (side * height)[index]
    total.kept.append(chooser.copy(cusp_part(loss), index, distance[index], PLQ(-height[index], height[index]), u))
    return index, u


def _keep_extremes(chooser: _Chooser, total: Fold) -> None:
    """Each bound, and each side of the maximum, is a constraint gain·(r − at) ≤ 0 on every row."""
    plan, rule, block, r = chooser.plan, chooser.rule, chooser.block, chooser.r
    weighted, at_most_zero = block.weigh(r), PLQ(0.0, np.inf)
    total.top = float(np.maximum(weighted.max(), -weighted.min()))
    sides: list[tuple[Any, float]] = [(bound.side, bound.at) for bound in plan.loss.bounds]
    if plan.loss.maximum:
        sides += [(side / plan.top_weight * (1.0 if block.w is None else block.w), 0.0) for side in (1.0, -1.0)]
    for part, (gain, at) in enumerate(sides, first_bound(plan.loss)):
        excess, mask = r - at, None
        excess *= gain
        if not chooser.keeps_all:
            mask = np.zeros(len(r), dtype=bool)
            mask[-block.start % rule.stride :: rule.stride] = True
        index = chooser.choose(part, mask)
        total.kept.append(chooser.copy(part, index, excess[index].copy(), at_most_zero, 0.0, of_rows(gain, index)))
        if mask is not None:
            excess[mask if chooser.present is None else mask | ~chooser.present] = -np.inf
            index = _largest(excess, rule.worst)
            total.worst.append(chooser.copy(part, index, excess[index], at_most_zero, 0.0, of_rows(gain, index)))


def _softmax(chooser: _Chooser, top: float, t: float) -> Softmax:
    weighted = chooser.block.weigh(chooser.r)
    live = np.abs(weighted) >= top - FADED * t
    if chooser.present is not None:
        live &= chooser.present
    index = ALL if live.all() else np.flatnonzero(live)
    rows, sizes = chooser.block.take(index), np.abs(weighted[index])
    larger, difference = np.exp((sizes - top) / t), -np.expm1(-2 * sizes / t)  # the larger of e±, and 1 − their ratio
    both, slope = larger * (2 - difference), rows.weigh(np.copysign(larger * difference, weighted[index]))
    gram = rows.gram(rows.weigh(rows.weigh(both)), chooser.plan.whiten)
    return Softmax(both.sum(), np.abs(slope).sum(), rows.moment(slope, chooser.plan.whiten), gram)


def _largest(values: Array, count: int) -> Array:
    """The largest of a sample give a floor, so that few need to be ordered."""
    sample = values[::SAMPLE_STRIDE]
    floor = np.partition(sample, -count)[-count] if count < len(sample) else -np.inf
    index = np.flatnonzero(values >= floor)
    if count < len(index):
        index = index[np.argpartition(values[index], -count)[-count:]]
    return index[values[index] > -np.inf]


def _pooled(inside: list[Array]) -> tuple[Array, float]:
    """The least value and the weight of each bin, and the widest range of values in one."""
    sizes, weights = np.concatenate(inside, axis=1)
    order = sizes.argsort()
    sizes = sizes[order]
    firsts = np.unique(sizes.searchsorted(np.linspace(sizes[0], sizes[-1], BINS)))
    widest = (np.maximum.reduceat(sizes, firsts) - sizes[firsts]).max()
    return np.array([sizes[firsts], np.add.reduceat(weights[order], firsts)]), float(widest)


def _merge(plan: Plan, parts: list[Fold]) -> Fold:
    added = ("value", "moment", "hessian", "squares", "crossed", "not_finite", "below")
    sums: dict[str, Any] = {name: sum(getattr(part, name) for part in parts) for name in added}
    total = Fold(**sums, top=max(part.top for part in parts))
    total.inside, total.blur = [values for part in parts for values in part.inside], max(part.blur for part in parts)
    if sum(values.shape[1] for values in total.inside) > plan.most_inside:
        pooled, blur = _pooled(total.inside)
        total.inside, total.blur = [pooled], total.blur + blur
    if total.crossed <= plan.rule.most_crossings:
        total.kept = [kept for part in parts for kept in part.kept]
    if total.kept and plan.rule.band != np.inf:  # a block keeps so few rows that their arrays cost more to send
        total.kept = [WorkingSet.join(total.kept)]
    for side in zip(*(part.worst for part in parts), strict=True):
        joined = WorkingSet.join(list(side))
        total.worst.append(joined.take(_largest(joined.b, plan.rule.worst)))
    for j, term in enumerate(plan.loss.smooth_maxima):
        fades = [np.exp((part.top - total.top) / term.temperature) for part in parts]
        lines = zip(*(part.softmax[j] for part in parts), strict=True)
        total.softmax.append(Softmax._make(sum(map(np.multiply, fades, line)) for line in lines))
    return total
