"""The certificate's one pass over the data: residuals, the loss, its gradient, and the rows' own conditions."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lossform.certificate.complementarity import BESIDE, Slopes, duality_gaps, subgradient_errors
from lossform.certificate.rounding import ResidualErrors
from lossform.certificate.stationarity import Terms
from lossform.certificate.witness import RowDuals
from lossform.data.arrays import TINY, Array
from lossform.data.rows import Block, Rows
from lossform.terms.row_loss import RowLoss

LARGEST_TERMS = 500  # of a smooth maximum are taken from each block, since a sample could miss them all


class Loss(NamedTuple):
    """A row loss at one θ. Given the value of each smooth maximum, every row has a slope of its own."""

    form: RowLoss
    levels: tuple[float, ...]  # t·log Σ 2cosh(wr/t)
    medians: tuple[float, float] | None = None  # the range in which median|r| must lie, if the loss follows it

    @classmethod
    def at(cls, form: RowLoss, rows: Rows, theta: Array) -> "Loss":
        def level(t: float) -> float:
            return t * float(rows.total(partial(_log_sum, theta, t), np.logaddexp.reduce))

        return cls(form, tuple(level(term.temperature) for term in form.smooth_maxima))

    def on(self, block: Block) -> "Loss":
        """For these rows, if it differs from row to row."""
        return self._replace(form=self.form.on(block.tags))

    def slopes(self, w: Any, r: Array) -> Array:
        """The derivative of the loss by each r, for rows of weight w."""
        u = self.form.slopes(r) if w is None else w * self.form.slopes(r)
        for (k, t), level in zip(self.form.smooth_maxima, self.levels, strict=True):
            w = 1.0 if w is None else w
            u = u + k * w * np.sign(r) * np.exp((w * np.abs(r) - level) / t) * -np.expm1(-2 * w * np.abs(r) / t)
        return u

    def bounded_slopes(self, w: Any, r: Array) -> Array:
        """Infinite beyond a bound."""
        u = self.slopes(w, r)
        for bound in self.form.bounds:
            u = np.where(bound.side * (r - bound.at) > 0, bound.side * np.inf, u)
        return u


class Sums(NamedTuple):
    """Over some rows."""

    value: float  # Σ w·ρ(r)
    moment: Array  # Σ u·(1, x), the gradient's negative
    largest: float  # max |w·r|, less its rounding
    least_held: float  # the least ±w·r, with its rounding, of a row that holds a dual of the maximum
    top: float  # max |w·r|
    subgradient: float  # the worst error of a listed dual
    duality_gap: float
    violation: float  # of the bounds
    outside: Array  # the weight of the rows whose |r| is below the range of medians, and of those above it
    terms: list[Terms]  # of the listed rows, in X's columns


def add_up(rows: Rows, loss: Loss, duals: RowDuals, errors: ResidualErrors, out: Array | None) -> Sums:
    """The residuals go to `out`."""
    return rows.total(partial(_add_block, loss, duals, errors, out), _merge)


def sampled_terms(sample: Rows, loss: Loss, errors: ResidualErrors, tol: float) -> Terms:
    """Each row's least slope within the rounding of its residual, and the range that this rounding gives it."""
    block = sample.whole
    loss = loss.on(block)
    count = 1.0 if sample.count is None else sample.count
    w, r, (delta, _) = block.weights / count, block.residuals(errors.theta), errors.at(block)
    leeway = sizes = np.abs(_least_slopes(loss, w, r, delta))
    if loss.form.smooth_maxima or not loss.form.is_piecewise_linear:
        smooth = loss._replace(form=loss.form.smooth_part + RowLoss(smooth_maxima=loss.form.smooth_maxima))
        leeway = sizes + (smooth.slopes(w, r + delta) - smooth.slopes(w, r - delta)) / tol
    return Terms(block.X, count * sizes, count * leeway)


def _least_slopes(loss: Loss, w: Any, r: Array, delta: Array) -> Array:
    """The subgradients nearest to 0, within the rounding of the residuals."""
    return np.clip(0.0, loss.slopes(w, r - delta), loss.slopes(w, r + delta))


def _add_block(of_all: Loss, duals: RowDuals, errors: ResidualErrors, out: Array | None, block: Block) -> Sums:
    loss = of_all.on(block)
    form = loss.form
    r = block.residuals(errors.theta, None if out is None else out[block.span])
    if block.w is not None and not block.w.all():
        r = np.where(block.w > 0, r, 0 * r)  # an absent row counts for nothing, but its NaN still shows
    value, u = _value_and_slopes(loss, block, r)
    if errors.is_exact:  # then the slopes are only rounding, which would hide a weak penalty
        u = _least_slopes(loss, block.w, r, errors.at(block)[0])
    terms = []
    if form.smooth_maxima:
        leading = np.argsort(-np.abs(u))[:LARGEST_TERMS]
        spread = np.abs(
            loss.slopes(block.weights[leading], r[leading] + errors.at(block.take(leading))[0]) - u[leading]
        )
        terms.append(Terms(block.X[leading], np.abs(u[leading]), np.abs(u[leading]) + spread / errors.tol))

    here = slice(*duals.rows.searchsorted([block.start, block.start + len(r)]))
    index = duals.rows[here] - block.start
    subgradient, duality_gap, least_held = 0.0, 0.0, np.inf
    if len(index):
        listed = block if len(index) == len(r) else block.take(index)
        loss = loss if listed is block else of_all.on(listed)
        (delta, scale), slopes = errors.at(listed), partial(loss.bounded_slopes, listed.w)
        given = duals.of_loss[here] + sum(b.side * v[here] for b, v in zip(form.bounds, duals.of_bounds, strict=True))
        given = np.where(listed.weights > 0, given, 0.0)
        wrong = subgradient_errors(slopes, r[index], given, delta, scale)
        subgradient = wrong.max()
        duality_gap = duality_gaps(slopes(r[index]), given, wrong * scale).sum() if subgradient else 0.0
        held = duals.of_maximum[here]
        least_held = listed.weigh(np.sign(held) * r[index] + delta)[held != 0].min(initial=np.inf)
        u[index] = given + listed.weigh(held)
        # A sample stands for the slope of every row, so only what a dual has beyond that is added.
        sampled = np.abs(_least_slopes(loss, listed.w, r[index], delta)) if errors.is_sampled else 0.0
        sizes = np.maximum(np.abs(given) + np.abs(listed.weigh(held)) - sampled, 0.0)
        room = _room(slopes, r[index], given, delta, errors.tol) if errors.is_sampled and form.has_kinks else 0.0
        terms.append(Terms(listed.X, sizes, sizes + room))

    top, largest = _maximum(block, r, errors) if form.maximum else (0.0, 0.0)
    violation = max((_violation(block, side * (r - at), errors) for side, at in form.bounds), default=0.0)
    outside = np.zeros(2)
    if loss.medians:
        sizes, (low, high) = np.abs(r), loss.medians
        outside[:] = [
            np.count_nonzero(side) if block.w is None else block.w @ side for side in (sizes < low, sizes > high)
        ]
    return Sums(value, block.moment(u), largest, least_held, top, subgradient, duality_gap, violation, outside, terms)


def _room(slopes: Slopes, r: Array, u: Array, delta: Array, tol: float) -> Array:
    """How far each dual can move either way and stay valid, over tol; on a kink, no more than the kink is high."""
    low, high = slopes(r - delta - BESIDE), slopes(r + delta + BESIDE)
    room = np.minimum(np.minimum(u - low, high - u) / tol, high - low)
    return np.where(np.isfinite(room), np.maximum(room, 0.0), 0.0)


def _value_and_slopes(loss: Loss, block: Block, r: Array) -> tuple[float, Array]:
    """Σ w·ρ(r), and each row's slope."""
    form = loss.form
    value, slopes = form.total_and_slopes(r, block.w)
    return value, loss.slopes(block.w, r) if form.smooth_maxima else block.weigh(slopes)


def _maximum(block: Block, r: Array, errors: ResidualErrors) -> tuple[float, float]:
    """max|wr|, and the same with each residual less its rounding."""
    sizes = np.abs(block.weigh(r))

    def at_least(index: Array) -> float:
        rows = block.take(index)
        return float((sizes[index] - rows.weigh(errors.at(rows)[0])).max())

    return float(sizes.max()), at_least(np.flatnonzero(~(sizes < at_least(sizes.argmax(keepdims=True)))))


def _violation(block: Block, excess: Array, errors: ResidualErrors) -> float:
    """The largest excess over a bound, beyond its rounding and relative to its scale."""
    broken = np.flatnonzero((excess > 0) & (block.weights > 0))
    delta, scale = errors.at(block.take(broken))
    return float(((excess[broken] - delta) / (scale + TINY)).max(initial=0.0))


def _log_sum(theta: Array, t: float, block: Block) -> float:
    x = block.weigh(block.residuals(theta))[block.weights > 0] / t
    return float(np.logaddexp.reduce(np.logaddexp(x, -x), initial=-np.inf))


def _merge(parts: list[Sums]) -> Sums:
    return Sums(
        value=sum(part.value for part in parts),
        moment=np.sum([part.moment for part in parts], axis=0),
        largest=max(part.largest for part in parts),
        least_held=min(part.least_held for part in parts),
        top=max(part.top for part in parts),
        subgradient=max(part.subgradient for part in parts),
        duality_gap=sum(part.duality_gap for part in parts),
        violation=max(part.violation for part in parts),
        outside=np.sum([part.outside for part in parts], axis=0),
        terms=[terms for part in parts for terms in part.terms],
    )
