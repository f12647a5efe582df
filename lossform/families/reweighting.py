"""Iteratively reweighted convex fits that never raise the objective, sped up by Anderson's extrapolation.

The extrapolation only chooses where the next weights are taken. So every point is a convex fit, or lies between two,
and meets the constraints.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from lossform.certificate.reweighting import drift, magnitudes
from lossform.data.arrays import EPS, TINY, Array, weighted_median
from lossform.data.rows import Block, Rows
from lossform.data.survey import MAX_INFLATION, PILOT_ROWS, Survey
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.result import Fit
from lossform.solvers.interface import Options
from lossform.terms.nonconvex import Reweighting

MOST_FITS, MOST_LINEAR_STEPS = 300, 100
MEMORY = 5  # steps that the extrapolation combines
NEAR = 0.05  # of the residuals' scale: after a longer step, an extrapolation could leave the start's basin
STEP_LENGTHS = 0.5 ** np.arange(30)
SINGULAR = 1e-12  # of a whitened Gram matrix: a direction with less has lost all of its rows
MOST_COLUMNS = 300  # for steps by linear algebra alone

ConvexFit = Callable[[Rows, Array], Fit]  # to rows with new weights, from a θ


class NoWeights(InputError):
    """The loss gives no row a usable weight at this point."""


class Point(NamedTuple):
    theta: Array
    loss: float
    penalty: float  # or a bound on it

    @property
    def objective(self) -> float:
        return self.loss + self.penalty


class Descended(NamedTuple):
    fit: Fit  # the last convex one; its gap includes the drift of the weights
    objective: float
    has_converged: bool


class Descent:
    """`weigh_at` is where to take the next weights, and `record` is told what fit they gave."""

    def __init__(self, rows: Rows, scheme: Reweighting, theta: Array, penalty: float, tol: float) -> None:
        self.rows, self.scheme, self.tol, self.sample = rows, scheme, tol, rows.draw(PILOT_ROWS).whole
        self.here, self.weigh_at = self.point(theta, penalty), theta
        self.history: list[tuple[Array, Array]] = []  # each fit, and the change in the sample's predictions

    def point(self, theta: Array, penalty: float) -> Point:
        return Point(theta, float(self.rows.sum(partial(_total, self.scheme, theta))), penalty)

    def is_no_higher(self, point: Point) -> bool:
        """To the accuracy of the convex fits."""
        return point.objective <= self.here.objective + self.tol / 10 * (abs(point.loss) + abs(point.penalty))

    def record(self, new: Point) -> float:
        """Returns the length of that fit's step, in scales of the residuals."""
        change = self.sample.project(new.theta - self.weigh_at)
        r = magnitudes(self.sample.residuals(new.theta))
        length = np.abs(change).max() / (weighted_median(np.abs(r), self.scheme.weights(r) + TINY) + TINY)
        self.history = [*self.history[-MEMORY:], (new.theta, change.ravel())] if length < NEAR else []
        if self.is_no_higher(new):
            self.here = new
        elif self.weigh_at is self.here.theta:
            self.here = next(filter(self.is_no_higher, map(partial(self._towards, new), STEP_LENGTHS[1:])), self.here)
        else:
            self.history = []
        self.weigh_at = self._extrapolated() if len(self.history) > 1 else self.here.theta
        return length

    def _towards(self, new: Point, t: float) -> Point:
        """The penalty is convex, so its chord bounds it."""
        here = self.here
        return self.point(here.theta + t * (new.theta - here.theta), here.penalty + t * (new.penalty - here.penalty))

    def _extrapolated(self) -> Array:
        """The mix of the last fits whose steps most nearly cancel."""
        fits, changes = map(np.array, zip(*self.history, strict=True))
        shares = np.linalg.lstsq(np.diff(changes, axis=0).T, changes[-1], rcond=np.sqrt(EPS))[0]
        return fits[-1] - np.tensordot(shares, np.diff(fits, axis=0), 1)


@np.errstate(all="ignore")
def reweighted_fit(
    rows: Rows, scheme: Reweighting, convex_fit: ConvexFit, theta: Array, penalty: float, options: Options
) -> Descended:
    """From θ, where the penalty is as given; ∞ if θ may break a constraint."""
    descent, iterations = Descent(rows, scheme, theta, penalty, options.tol), 0
    for _ in range(MOST_FITS):
        fit = convex_fit(with_weights_at(rows, scheme, descent.weigh_at), descent.weigh_at)
        iterations += fit.iterations
        error, convex_value = drift(rows, scheme, descent.weigh_at, fit.theta, options.tol)
        new = descent.point(fit.theta, fit.objective - convex_value)
        has_converged = error <= options.tol and descent.is_no_higher(new)
        if has_converged or options.expired:
            break
        descent.record(new)
    gap = None if fit.gap is None else max(fit.gap, error)
    return Descended(replace(fit, gap=gap, iterations=iterations), new.objective, has_converged)


def with_weights_at(rows: Rows, scheme: Reweighting, theta: Array) -> Rows:
    weighted = rows.reweighted(partial(_weights, scheme, theta))
    if not 0 < weighted.weight < np.inf:
        cause = "is flat at every residual" if weighted.weight == 0 else "overflows at some residuals"
        raise NoWeights(f"The loss {cause} of the start. Give it a wider scale, or give a start nearer to the data.")
    return weighted


def suits_linear_steps(problem: Problem, options: Options) -> bool:
    """Whether each convex fit is plain weighted least squares, on few enough columns to whiten."""
    is_plain = not (problem.declared.costs or problem.declared.rules)
    return is_plain and options.is_native and problem.rows.p <= min(MOST_COLUMNS, problem.rows.n)


@np.errstate(all="ignore")
def linear_steps(survey: Survey, rows: Rows, scheme: Reweighting, theta: Array, options: Options) -> Array:
    """The same descent with each fit as one solve and no check, so that one checked fit will do afterwards."""
    rows, T = rows.moved(survey.origin) if survey.origin.any() else rows, survey.shape.whiten
    inner = T if survey.shape.inflation > MAX_INFLATION else None
    descent = Descent(rows, scheme, survey.from_user(theta), 0.0, options.tol)
    for _ in range(MOST_LINEAR_STEPS):
        sums = rows.sum(partial(_normal_equations, scheme, descent.weigh_at, inner))
        if not np.isfinite(sums).all() or options.expired:
            break
        gram, moment = sums[:, : len(sums)], sums[:, len(sums) :]
        gram, moment = (T.T @ gram @ T, T.T @ moment) if inner is None else (gram, moment)
        step = T @ np.linalg.lstsq(gram, moment, rcond=SINGULAR)[0]
        if descent.record(descent.point(descent.weigh_at + step.reshape(theta.shape), 0.0)) < options.tol:
            return survey.to_user(descent.weigh_at)
    return survey.to_user(descent.here.theta)


def _weights(scheme: Reweighting, theta: Array, block: Block) -> Array:
    weights = scheme.weights(magnitudes(block.residuals(theta)))
    return weights if block.w is None else np.where(block.w > 0, block.w * weights, 0.0)


def _total(scheme: Reweighting, theta: Array, block: Block) -> Array:
    values = scheme.values(magnitudes(block.residuals(theta)))
    return values.sum() if block.w is None else block.w @ np.where(block.w > 0, values, 0.0)


def _normal_equations(scheme: Reweighting, theta: Array, T: Array | None, block: Block) -> Array:
    """[ZᵀWZ, ZᵀWr]"""
    r = block.residuals(theta)
    weights = block.weigh(scheme.weights(magnitudes(r)))
    return np.column_stack([block.gram(weights, T), *(block.moment(weights * line, T) for line in np.atleast_2d(r.T))])
