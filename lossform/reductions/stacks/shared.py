"""Problems on the same tall rows, which differ in their terms or their weights. Each pass over the rows serves all.

As for one fit, quasi-Newton steps solve a smooth loss, and bring a kinked one so near that a band of rows settles it.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from lossform.certificate.stacked import Totals, Verdicts, certify_stack, slopes_and_total, totals_of, unlisted_rows
from lossform.data.arrays import TINY, Array, times, with_ones
from lossform.data.rows import Rows
from lossform.data.survey import Survey
from lossform.reductions.rows.iterate import OBJECTIVE_ROUNDING
from lossform.reductions.rows.quasi_newton import KINKED_BLEND, SAMPLED_BLEND, bfgs
from lossform.reductions.rows.screening import band_size
from lossform.reductions.stacks.step import Scaled, Solved, Stack, slope_at
from lossform.solvers.interface import Options
from lossform.solvers.stacked import solve_stack
from lossform.terms.program import Program
from lossform.terms.row_loss import RowLoss
from lossform.terms.stacks import with_rows

MOST_STEPS, MOST_WARM_UP_STEPS, MOST_BANDS = 20, 6, 3
NEAR, FAR = 3e-7, 0.2  # steps, in units of the residuals: after one the next is within tol; after the other H is stale
WARM_SHARE = 0.5  # the step cuts that gradient by three or more
BISECTIONS = 12  # for the first intercept, to well within the error of a sample


class Shared(NamedTuple):
    survey: Survey
    weights: Array | None  # a line for each problem, in place of the rows' own

    def take(self, index: Array) -> "Shared":
        return self if self.weights is None else self._replace(weights=self.weights[index])

    def totals(self, stack: Stack, theta: Array) -> Totals:
        totals = totals_of(self.survey.rows, self.weights, stack.loss, theta)
        if not stack.has_intercept:
            totals.moment[:, 0] = 0.0
        return totals

    def weights_in(self, sample: Rows) -> Array:
        """Of a sample's rows, so that they stand for all. They are tagged with their numbers."""
        return sample.whole.weights if self.weights is None else sample.count * self.weights[:, sample.tags]


class Position(NamedTuple):
    theta: Array
    totals: Totals
    objective: Array
    u: Array  # the regulariser's duals

    def take(self, index: Array) -> "Position":
        return Position(
            self.theta[index], Totals(*(line[index] for line in self.totals)), self.objective[index], self.u[index]
        )


def suits_shared(loss: RowLoss) -> bool:
    return loss.is_sum and bool(loss.plqs) and len({plq.is_kink for plq in loss.plqs}) == 1


def solve_shared(stack: Stack, data: Shared, start: Array, options: Options) -> Iterator[Solved]:
    """`start` is a θ for the centred rows, near to some of the solutions."""
    theta, u = np.tile(start, (len(stack.T), 1)), np.zeros(stack.regulariser.b.shape)
    if _has_one_hessian(stack, data):
        first = data.totals(stack.take(np.arange(1)), theta[:1])
        totals = Totals(*(np.broadcast_to(line, (len(theta), *line.shape[1:])) for line in first))
    else:
        theta = _with_best_intercepts(stack, data, theta) if stack.has_intercept and data.weights is None else theta
        totals = data.totals(stack, theta)
    at = Position(theta, totals, np.full(len(theta), np.inf), u)  # it may break a constraint
    H, unit = _hessians(stack, data, theta)
    if stack.loss.has_kinks:
        yield from _bands(stack, data, _warmed_up(stack, data, at, H, unit, options), options)
        return
    numbers, is_exact = np.arange(len(theta)), _has_one_hessian(stack, data)
    for steps in range(1, MOST_STEPS + 1):
        trial, H = _quasi_newton_step(stack, data, at, H, unit, options)
        lengths = (np.abs(trial.theta - at.theta) / (unit * np.abs(stack.T).sum(axis=2) + TINY)).max(axis=1)
        at = _better(at, trial)
        if lengths.max() > FAR and not is_exact:
            H, unit = _hessians(stack, data, at.theta)
        if not (is_exact or np.mean(lengths <= NEAR) >= 0.5 or steps == MOST_STEPS or options.expired):
            continue
        verdicts = _certified(stack, data, stack.regulariser, trial, trial.u, trial.totals.moment, options.tol)
        yield _solved(numbers, data, trial, verdicts, options.tol, steps, 0)
        if not len(again := np.flatnonzero(~verdicts.passed(options.tol))) or options.expired:
            return
        stack, data, at = stack.take(again), data.take(again), at.take(again)
        numbers, H, unit = numbers[again], H[again], unit[again]


def _has_one_hessian(stack: Stack, data: Shared) -> bool:
    """Whether all have the same quadratic loss on the same weights."""
    numbers = (*(value for plq in stack.loss.plqs for value in plq), stack.loss.linear, stack.loss.constant)
    return data.weights is None and not any(map(np.ndim, numbers)) and stack.loss.is_quadratic


def _with_best_intercepts(stack: Stack, data: Shared, theta: Array) -> Array:
    """By bisection among the sample's residuals. That takes a quantile most of its way."""
    block = data.survey.sample.whole
    r = block.residuals(theta[0])
    ordered, low, high = np.sort(r), np.zeros(len(theta), dtype=int), np.full(len(theta), len(r) - 1)
    for _ in range(BISECTIONS):
        middle = (low + high) // 2
        rises = slopes_and_total(stack.loss, r - ordered[middle, None], block.w)[0].sum(axis=1) > 0
        low, high = np.where(rises, middle, low), np.where(rises, high, middle)
    return theta + np.outer(ordered[(low + high) // 2], np.eye(theta.shape[1])[0])


def _hessians(stack: Stack, data: Shared, theta: Array) -> tuple[Array, Array]:
    """In θ, from the sample, with each kink spread over the rows nearest to it. Also the size of the residuals."""
    sample = data.survey.sample
    Z, w = sample.design, data.weights_in(sample)
    if _has_one_hessian(stack, data):
        curvature = sum(1 / plq.smoothing for plq in stack.loss.plqs)
        H = data.survey.rows.sum(lambda block: block.gram(block.weigh(curvature)))
        unit = np.median(np.abs(sample.whole.residuals(theta[0]))) + np.sqrt(TINY)
        return np.tile(H, (len(theta), 1, 1)), np.full((len(theta), 1), unit)
    r = sample.whole.y - theta @ Z.T
    unit, h = np.median(np.abs(r), axis=1, keepdims=True) + np.sqrt(TINY), np.zeros(r.shape)
    for plq in stack.loss.plqs:
        distance = plq.distance(r)
        if plq.is_kink:
            tail = np.minimum(*(np.count_nonzero(side * distance > 0, axis=1) for side in (1, -1)))
            counts = np.clip(tail // 2, 2 * Z.shape[1], sample.n - 1)[:, None]
            width = np.maximum(np.take_along_axis(np.sort(np.abs(distance), axis=1), counts, 1), unit / 10)
            h += np.where(np.abs(distance) <= width, (plq.hi - plq.lo) / (2 * width), 0.0)
        else:
            h += np.where((plq.slope(r) > plq.lo) & (plq.slope(r) < plq.hi), 1 / plq.smoothing, 0.0)
    blend = KINKED_BLEND if stack.loss.has_kinks else SAMPLED_BLEND
    rows = w * ((1 - blend) * h + blend * h.mean(axis=1, keepdims=True))
    return np.array([(Z.T * line) @ Z for line in rows]), unit


def _moved(stack: Stack, data: Shared, theta: Array, u: Array) -> Position:
    totals = data.totals(stack, theta)
    return Position(theta, totals, totals.value + np.ravel(stack.loss.offset) + stack.regulariser.value(theta), u)


def _quasi_newton_step(
    stack: Stack, data: Shared, at: Position, H: Array, unit: Array, options: Options
) -> tuple[Position, Array]:
    """Where the quadratic model is least; and H corrected by what that step shows."""
    model = stack.regulariser._replace(
        P=stack.regulariser.P + H, c=stack.regulariser.c - at.totals.moment - times(H, at.theta)
    )
    scaled = Scaled.of(stack, model, at.theta, unit)
    guess = solve_stack(scaled.program, at.u / scaled.dual_factors, options)
    trial = _moved(stack, data, scaled.moved(stack, at.theta, guess), guess.u * scaled.dual_factors)
    return trial, bfgs(H, trial.theta - at.theta, at.totals.moment - trial.totals.moment)


def _better(at: Position, trial: Position) -> Position:
    """For each problem."""
    is_worse = ~(trial.objective <= at.objective + OBJECTIVE_ROUNDING * np.abs(at.objective))
    if not is_worse.any():
        return trial

    def chosen(old: Array, new: Array) -> Array:
        return np.where(is_worse.reshape(-1, *[1] * (new.ndim - 1)), old, new)

    totals = Totals(*map(chosen, at.totals, trial.totals))
    return Position(chosen(at.theta, trial.theta), totals, chosen(at.objective, trial.objective), chosen(at.u, trial.u))


def _warmed_up(stack: Stack, data: Shared, at: Position, H: Array, unit: Array, options: Options) -> Position:
    """Until the last step removed a gradient that the band's rows could absorb, for most of the problems."""
    rows = data.survey.rows
    absorbed = WARM_SHARE * slope_at(stack.loss, unit) * stack.weight * band_size(rows) / rows.n
    for _ in range(MOST_WARM_UP_STEPS):
        trial, new = _quasi_newton_step(stack, data, at, H, unit, options)
        gradients = np.linalg.norm(times(stack.T.mT, times(H, trial.theta - at.theta)), axis=1, keepdims=True)
        at, H = _better(at, trial), new
        if np.mean(gradients <= absorbed) > 0.9 or options.expired:
            break
    return at


class Band(NamedTuple):
    """Each problem's rows nearest to a kink."""

    numbers: Array
    Z: Array
    y: Array
    w: Array
    width: Array

    @classmethod
    def of(cls, stack: Stack, data: Shared, r: Array, count: int) -> "Band":
        """A row of high leverage counts as nearer, since a step moves it more."""
        rows = data.survey.rows
        weights = rows.whole.weights[None] if data.weights is None else data.weights
        distances = reduce(np.minimum, (np.abs(plq.distance(r)) for plq in stack.loss.plqs))
        distances /= data.survey.row_norms
        if not weights.all():
            np.copyto(distances, np.inf, where=weights == 0)
        count = min(count, int(np.count_nonzero(weights, axis=1).min()))
        numbers = np.argpartition(distances, count - 1, axis=1)[:, :count]
        block = rows.block(numbers.ravel())
        Z = with_ones(block.X).reshape(*numbers.shape, -1)
        Z[..., 0] = 1.0 if stack.has_intercept else 0.0
        width = np.take_along_axis(distances, numbers, 1).max(axis=1, keepdims=True) + np.sqrt(TINY)
        return cls(numbers, Z, block.y.reshape(numbers.shape), np.take_along_axis(weights, numbers, 1), width)

    def folded(self, loss: RowLoss, totals: Totals) -> Array:
        """The moment of the other rows, and of the loss's linear part."""
        r = np.take_along_axis(totals.residuals, self.numbers, 1)
        return totals.moment - times(self.Z.mT, slopes_and_total(RowLoss(loss.plqs), r, self.w)[0])


def _bands(stack: Stack, data: Shared, at: Position, options: Options) -> Iterator[Solved]:
    """Solve exactly for the rows nearest to a kink, with the others held on their sides of it."""
    numbers, count = np.arange(len(at.theta)), int(band_size(data.survey.rows))
    for _ in range(MOST_BANDS):
        band = Band.of(stack, data, at.totals.residuals, count)
        program = with_rows(stack.regulariser, RowLoss(stack.loss.plqs), band.Z, band.y, band.w)
        model = program._replace(c=program.c - band.folded(stack.loss, at.totals))
        scaled = Scaled.of(stack._replace(weight=band.w.sum(axis=1, keepdims=True)), model, at.theta, band.width)
        guess = solve_stack(scaled.program, np.zeros(program.b.shape), options)
        u = guess.u * scaled.dual_factors
        trial = _moved(stack, data, scaled.moved(stack, at.theta, guess), u[:, : stack.own])
        verdicts = _certified(stack, data, program, trial, u, band.folded(stack.loss, trial.totals), options.tol)
        yield _solved(numbers, data, trial, verdicts, options.tol, guess.steps, band.y.shape[1])
        if not len(again := np.flatnonzero(~verdicts.passed(options.tol))) or options.expired:
            return
        numbers, stack, data, count = numbers[again], stack.take(again), data.take(again), 2 * count
        at = _better(at.take(again), trial.take(again))


def _certified(
    stack: Stack, data: Shared, program: Program, at: Position, u: Array, moment: Array, tol: float
) -> Verdicts:
    pilot = data.survey.pilot
    rest = unlisted_rows(stack.loss, moment, pilot.whole, data.weights_in(pilot), at.theta, tol)
    typical = np.median(np.abs(pilot.whole.y - at.theta @ pilot.design.T), axis=1, keepdims=True)
    return certify_stack(program, at.theta, u, stack.own, typical, at.objective, tol, rest)


def _solved(
    numbers: Array, data: Shared, at: Position, verdicts: Verdicts, tol: float, steps: int, kept: int
) -> Solved:
    theta, duals = data.survey.to_user(at.theta.T).T, verdicts.duals[:, : at.u.shape[1]]
    gap, violation, medians = verdicts.gap, verdicts.violation, np.full(len(numbers), np.inf)
    solved = Solved(numbers, theta, at.totals.residuals, at.objective, gap, violation, duals, medians, steps, kept)
    return solved.only(verdicts.passed(tol))
