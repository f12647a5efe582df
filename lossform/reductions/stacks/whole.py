"""Small problems, each with all of its rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lossform.certificate.stacked import certify_stack, slopes_and_total
from lossform.data.arrays import EPS, TINY, Array, times
from lossform.data.survey import MAX_INFLATION
from lossform.reductions.rows.fixed_point import Secant
from lossform.reductions.rows.iterate import EXACT_FIT
from lossform.reductions.stacks.step import Scaled, Solved, Stack
from lossform.solvers.interface import Options
from lossform.solvers.native import Guess
from lossform.solvers.normal import StackedSystem
from lossform.solvers.stacked import solve_stack
from lossform.terms.program import Program
from lossform.terms.row_loss import RowLoss
from lossform.terms.stacks import with_rows

MOST_ROUNDS = 3  # each starts from the last, in the units of its residuals
MOST_SCALES = 40  # that the fixed point of an open scale may try
POLISHED = 1e-12  # a larger error means that the active set was missed, which a single fit would find
COLLAPSED = 1e-3  # of its start: a scale that falls so far is left to the route that can follow it to 0
RIDGE = 1e-2 / MAX_INFLATION  # lets a singular Gram matrix factorise, and still shows it to be singular
WEIGHT_RANGE = 1e6  # beyond it, a Gram matrix no longer shows what the light rows say


class Groups(NamedTuple):
    """Each problem's rows, padded with rows of zeros that have the weight 0."""

    Z: Array  # problems × rows × θ, less `origin`
    y: Array
    w: Array
    origin: Array  # of (y, X)

    @classmethod
    def of(cls, X: Array, y: Array, w: Array, has_intercept: bool, may_centre: bool) -> "Groups":
        """Where all of a column's values lie within a factor of 2, one of them comes off, which is exact."""
        columns = np.empty((len(y), X.shape[2] + 1, y.shape[1]))
        columns[:, 0], columns[:, 1:] = y, X.mT
        origin, is_present = np.zeros(columns.shape[:2]), w[:, None] > 0
        if has_intercept and may_centre:
            low, high = columns.min(axis=2), columns.max(axis=2)
            origin = np.where(high - low < np.minimum(np.abs(low), np.abs(high)), low, 0.0)
        if origin.any():
            columns -= origin[..., None]
        if not is_present.all():
            columns *= is_present
        y = columns[:, 0].copy()
        columns[:, 0] = is_present[:, 0] if has_intercept else 0.0
        return cls(columns.mT, y, w, origin)

    def take(self, index: Array) -> "Groups":
        return Groups(self.Z.mT[index].mT, self.y[index], self.w[index], self.origin[index])

    def whitening(self, has_intercept: bool) -> tuple[Array, Array]:
        """T, and whether each problem is well enough conditioned for a stack."""
        first = 0 if has_intercept else 1
        Z, identity = self.Z[..., first:], np.eye(self.Z.shape[2] - first)
        gram = (Z.mT * (self.w / self.w.sum(axis=1, keepdims=True))[:, None]) @ Z
        norms = np.sqrt(gram.diagonal(axis1=1, axis2=2))
        is_sound = (np.isfinite(norms) & (norms > np.sqrt(TINY))).all(axis=1) & np.isfinite(self.y).all(axis=1)
        correlations = np.where(is_sound[:, None, None], gram / norms[:, None] / norms[..., None], identity)
        inverse = np.linalg.inv(np.linalg.cholesky(correlations + RIDGE * identity)).mT
        T = np.zeros((len(Z), self.Z.shape[2], len(identity)))
        T[:, first:] = inverse / norms[..., None]
        is_sound &= np.vecdot(inverse, inverse).max(axis=1) < MAX_INFLATION
        return T, is_sound & ((self.w * WEIGHT_RANGE > self.w.max(axis=1, keepdims=True)) | (self.w == 0)).all(axis=1)


def solve_whole(stack: Stack, groups: Groups, follows_median: bool, options: Options) -> Iterator[Solved]:
    """With `follows_median`, the loss is that for a median residual of 1, and its slopes grow with the median."""
    numbers, Z, tol = np.arange(len(groups.y)), groups.Z, options.tol
    theta = times(stack.T, times(stack.T.mT, times(Z.mT, groups.w * groups.y))) / stack.weight  # least squares
    for _ in range(MOST_ROUNDS):
        Z, y, w = groups.Z, groups.y, groups.w
        r = y - times(Z, theta)
        unit = medians(np.abs(r), w) + EXACT_FIT * EPS * np.abs(y).mean(axis=1, keepdims=True) + np.sqrt(TINY)
        stack = stack._replace(loss=_widened(stack.loss, unit)) if follows_median else stack
        x = np.column_stack([theta, np.abs(w * r).max(axis=1)]) if np.any(stack.loss.maximum) else theta
        program = _program(stack, groups)
        scaled = Scaled.of(stack, program, x, unit)
        if follows_median:
            guess, s = _fixed_point(scaled.program, stack.own, w, options)
            stack = stack._replace(loss=_widened(stack.loss, s))
            program, scale = _widened_rows(program, stack.own, s), s * unit
        else:
            guess = solve_stack(scaled.program, np.zeros(program.b.shape), options)
        x = scaled.moved(stack, x, guess)
        theta = x[:, : Z.shape[2]]
        r = y - times(Z, theta)
        typical = medians(np.abs(r), w)
        objective = slopes_and_total(stack.loss, r, w)[1] + stack.regulariser.value(theta)
        objective += (stack.loss.offset + stack.loss.maximum * np.abs(w * r).max(axis=1, keepdims=True))[:, 0]
        verdicts = certify_stack(program, x, guess.u * scaled.dual_factors, stack.own, typical, objective, tol, None)
        is_exact = np.maximum(verdicts.gap, verdicts.violation) <= POLISHED
        if follows_median:
            verdicts = verdicts._replace(gap=np.maximum(verdicts.gap, np.abs(typical / scale - 1)[:, 0]))
            typical = scale
        passed, duals = is_exact & verdicts.passed(tol), verdicts.duals[:, : stack.own]
        users = theta.copy()
        users[:, 0] += groups.origin[:, 0] - np.vecdot(groups.origin[:, 1:], theta[:, 1:])
        gap, violation = verdicts.gap, verdicts.violation
        has_breaks = stack.loss.has_kinks or np.any(stack.loss.maximum)
        kept_rows = y.shape[1] if has_breaks or not options.reduce else 0  # Newton's method folds all into its Hessian
        solved = Solved(numbers, users, r, objective, gap, violation, duals, typical[:, 0], guess.steps, kept_rows)
        yield solved.only(passed)
        again = np.flatnonzero(~passed & np.isfinite(objective))
        if follows_median or not len(again) or options.expired:
            return
        numbers, stack, groups, theta = numbers[again], stack.take(again), groups.take(again), theta[again]


def medians(values: Array, w: Array) -> Array:
    """Of each line, as a column; as `weighted_median` has them."""
    n = values.shape[1]
    if w.min() == w.max():
        ordered = np.sort(values, axis=1)
        return (ordered[:, (n - 1) // 2, None] + ordered[:, n // 2, None]) / 2
    order = values.argsort(axis=1)
    reached = np.take_along_axis(w, order, 1).cumsum(axis=1)
    half = reached[:, -1:] / 2
    places = np.column_stack([np.count_nonzero(reached < half * side, axis=1) for side in (1 - 1e-12, 1 + 1e-12)])
    return np.take_along_axis(values, np.take_along_axis(order, places, 1), 1).mean(axis=1, keepdims=True)


def _program(stack: Stack, groups: Groups) -> Program:
    """A row of zeros only adds a constant, so it may have any weight; the method needs a positive one."""
    w = groups.w if groups.w.all() else np.where(groups.w > 0, groups.w, groups.w.max(axis=1, keepdims=True))
    return with_rows(stack.regulariser, stack.loss, groups.Z, groups.y, w)


def _widened(loss: RowLoss, factors: Array) -> RowLoss:
    return RowLoss(tuple(plq._replace(lo=plq.lo * factors, hi=plq.hi * factors) for plq in loss.plqs))


def _widened_rows(program: Program, own: int, factors: Array) -> Program:
    lo, hi = program.lo.copy(), program.hi.copy()
    lo[:, own:] *= factors
    hi[:, own:] *= factors
    return program._replace(lo=lo, hi=hi)


def _fixed_point(program: Program, own: int, w: Array, options: Options) -> tuple[Guess, Array]:
    """s = median|r| for the fit at the scale s, from least squares. The program is that for s = 1."""
    count, system = len(w), StackedSystem(program.P, program.A)
    z, u, s, steps = np.zeros(program.c.shape), np.zeros(program.b.shape), np.ones((count, 1)), 0
    if own or program.has_quadratic:  # the step starts from least squares without them
        z, u, _, steps = solve_stack(_widened_rows(program, own, np.inf * s), u, options)
        s = medians(np.abs(program.b - system.times(z))[:, own:], w)
    secant, program = Secant(), program.centred(z) if z.any() else program
    for _ in range(MOST_SCALES):
        guess = solve_stack(_widened_rows(program, own, s), u, options)
        z, u, steps, program = z + guess.z, guess.u, steps + guess.steps, program.centred(guess.z)
        median = medians(np.abs(program.b[:, own:]), w)
        is_open = (np.abs(median - s) > options.tol / 2 * s) & (median > COLLAPSED)
        if not is_open.any() or options.expired:
            break
        s = np.where(is_open, np.maximum(secant.next(s, median), COLLAPSED), s)
    return Guess(z, u, ~is_open, steps), s
