"""One model fitted to many small sets of rows at once.

Least squares, with or without a ridge, is batched linear algebra. Anything else is a stack of programs, so the
user's terms are compiled once.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from lossform.data.arrays import TINY, Array, dense, median_of
from lossform.data.rows import Block
from lossform.data.survey import Survey, shape_of
from lossform.reductions.rows.scaled import standardise, typical_slope
from lossform.solvers.interface import Options
from lossform.solvers.stacked import solve_stack
from lossform.terms.cones import polar
from lossform.terms.declaration import Declaration
from lossform.terms.program import Program
from lossform.terms.row_loss import PLQ, RowLoss
from lossform.terms.stacks import stack_of, with_rows

STACKED_NUMBERS = 500_000  # entries in one stack
MOST_POLISHED = 40  # sets in one stack; more are only starting points
RIDGE = 1e-13  # of a Gram matrix's diagonal: just above its rounding
FAR_SPREADS = 30  # beyond which a row of X is an outlier
KNOTS = 4.0 ** np.arange(-2, 3)  # in spreads of y, between which a curve's slope is interpolated


class Batch:
    """Works in standardised coordinates: Z is `design(rows)`, and each line of z is one fit.

    A set of rows stands for all the data, so the penalty counts in proportion to the set's weight.
    Constraints on residuals are left to the final fit.
    """

    def __init__(self, declared: Declaration, survey: Survey, options: Options) -> None:
        self.declared, self.survey = declared, _ignoring_far_rows(survey, declared.m.has_intercept)
        self.options = Options(deadline=options.deadline)
        problem = standardise(declared, self.survey, self.options)
        self.scaling, self.regulariser, self.row_loss = problem.scaling, problem.regulariser, problem.row_loss
        self.program = problem.scaling.program  # the regulariser's
        self.k, self.rank = self.scaling.T.shape[1], max(self.survey.shape.whiten.shape[1], 1)
        self.spread = survey.levels.spread
        slopes = self.row_loss.far_slopes(TINY)
        self.favours_zero = slopes[0] <= 0 <= slopes[1] or np.abs(slopes).max() < 1e-12 * self._slope(self.spread)

    def _slope(self, size: float) -> float:
        return typical_slope(self.row_loss, self.survey, size)

    def design(self, block: Block) -> Array:
        return block.project(self.scaling.seen)

    def thetas(self, z: Array) -> Array:
        return z[..., : self.k] @ self.scaling.T.T

    def penalties(self, z: Array) -> Array:
        """As a mean over rows, and in the units of ½r²."""
        if not self.declared.costs:
            return np.zeros(len(z))
        return self._regularisers(len(z)).value(z) * (self.spread / self._slope(self.spread))

    def fit(self, Z: Array, y: Array) -> Array:
        """The model's fit to each set of rows: Z is sets × rows × columns."""
        count, size, _ = Z.shape
        square = size == self.k == self.rank
        z = solve_each(Z, y) if square else least_squares(Z.mT @ Z, (y[:, None] @ Z)[:, 0])
        if size <= self.rank and self.favours_zero and not self.declared.costs:
            redo = self._infeasible(z)  # the others pass through their rows, which no loss can better
        else:
            redo = np.ones(count, dtype=bool)
        z = np.pad(z, ((0, 0), (0, len(self.program.c) - self.k)))
        Z, y = Z[redo], y[redo]
        row_loss = self.row_loss
        if self.declared.loss.needs_scale and size > self.rank:
            median = np.median(np.abs(y - (Z @ z[redo, : self.k, None])[..., 0]))
            row_loss = self.declared.loss.at_scale(median).structure(self.declared.m.n) or row_loss
        if not len(y):
            return z
        if row_loss.is_quadratic and row_loss.is_sum and not row_loss.linear:
            z[redo] = self.squares(Z.mT @ Z / size, (y[:, None] @ Z)[:, 0] / size)
        else:
            z[redo] = self._in_parts(partial(self._fit_rows, _piecewise(row_loss, self.spread)), Z, y)
        return z

    def _in_parts(self, solve: Callable[[Array, Array], Array], matrices: Array, vectors: Array) -> Array:
        numbers = len(vectors) * (vectors.shape[1] + len(self.program.b) + self.k) * len(self.program.c)
        parts = np.array_split(np.arange(len(vectors)), min(-(-numbers // STACKED_NUMBERS), len(vectors)))
        return np.concatenate([solve(matrices[part], vectors[part]) for part in parts])

    def _fit_rows(self, loss: RowLoss, Z: Array, y: Array) -> Array:
        stack = with_rows(self._regularisers(len(y)), loss, Z, y, np.full(y.shape, 1 / y.shape[1]))
        return self._solved(stack, np.abs(y).max(axis=1), self._slope)

    def _fit_squares(self, curvature: float, G: Array, g: Array) -> Array:
        stack = self._regularisers(len(g))
        stack.P[:, : self.k, : self.k] += G
        stack.c[:, : self.k] -= g
        sizes = np.abs(g).max(axis=1) / np.maximum(np.abs(G).max(axis=(1, 2)), curvature)
        return self._solved(stack, sizes, lambda unit: curvature * unit)

    def squares(self, G: Array, g: Array, start: Array | None = None) -> Array:
        """Minimise ½sᵀGs − gᵀs with the model's penalty and constraints, in the step s from `start`.

        G and g are means over rows. They are scaled to the slope of the model's own loss.
        """
        regulariser, k = self.program, self.k
        curvature = self._slope(self.spread) / self.spread
        G, g = curvature * G, curvature * g
        z0 = np.zeros((len(g), k)) if start is None else start[:, :k]
        P = dense(regulariser.P[:k, :k])
        z = z0 + least_squares(G + P, g - regulariser.c[:k] - z0 @ P)
        redo = self._infeasible(z) | regulariser.largest_slopes().any()
        z = np.pad(z, ((0, 0), (0, len(regulariser.c) - k)))
        if redo.any():
            g = g[redo] + (G[redo] @ z0[redo, :, None])[..., 0]
            z[redo] = self._in_parts(partial(self._fit_squares, curvature), G[redo], g)
        return z

    def _infeasible(self, z: Array) -> Array:
        """Which fits break a constraint; all, if the regulariser has variables of its own to set."""
        regulariser = self.program
        if len(regulariser.c) > self.k:
            return np.ones(len(z), dtype=bool)
        r = regulariser.b - z @ dense(regulariser.A).T
        constraints = regulariser.constraints()
        excess = r.clip(constraints.lo, constraints.hi)
        for group in regulariser.cones:
            alpha = None if group.alpha is None else np.tile(group.alpha, len(z))
            lines = r[:, group.rows].reshape(-1, group.rows.shape[1])
            excess[:, group.rows] = polar(group._replace(alpha=alpha), lines).reshape(len(z), *group.rows.shape)
        return excess.any(axis=1)

    def _solved(self, stack: Program, sizes: Array, slopes: Callable[[float], float]) -> Array:
        """Each program in units that suit the size of its solution, and the loss's slope at that size."""
        units = self.spread * 4 ** np.ceil(np.log2(np.maximum(sizes / self.spread, 1.0)) / 2)
        scaled = stack.in_units(units[:, None], np.array(list(map(cache(slopes), units)))[:, None])
        options = self.options._replace(rough=len(units) > MOST_POLISHED)
        return solve_stack(scaled, np.zeros(scaled.b.shape), options).z[:, : len(self.program.c)] * units[:, None]

    def _regularisers(self, count: int) -> Program:
        return stack_of([self.program.densified()], count)


def solve_each(A: Array, b: Array) -> Array:
    """Aᵢ⁻¹bᵢ for each square system. A singular one is nudged, and gives a huge answer."""
    try:
        return np.linalg.solve(A, b[..., None])[..., 0]
    except np.linalg.LinAlgError:
        singular = np.linalg.slogdet(A)[0] == 0
        nudge = np.random.default_rng(int(singular.sum())).standard_normal(A.shape) * singular[:, None, None]
        return solve_each(A + 1e-15 * nudge * (1 + np.abs(A)), b)


def least_squares(G: Array, g: Array) -> Array:
    """G⁻¹g for each set, where g is a vector or a matrix; a direction that a set leaves open stays at 0."""
    G, index = G.copy(), np.arange(G.shape[1])
    G[:, index, index] += RIDGE * (G[:, index, index] + median_of(G[:, index, index].ravel()) / 10) + TINY
    return np.linalg.solve(G, g.reshape(*G.shape[:2], -1)).reshape(g.shape)


def _piecewise(loss: RowLoss, spread: float) -> RowLoss:
    """With its curves interpolated, and a smooth maximum as a sharp one."""
    curves = _interpolant(loss, spread) if loss.curves else RowLoss()
    return RowLoss(loss.plqs, linear=loss.linear, maximum=loss.sharpened().maximum) + curves


def _interpolant(loss: RowLoss, spread: float) -> RowLoss:
    """The curves with their slope interpolated linearly between the knots, and extended beyond the last ones."""
    plqs, middle = [], loss.smoothed_curves(np.zeros(1), 1e-9 * spread).slope[0]
    for side in (-1.0, 1.0):
        knots = side * spread * np.append(0.0, KNOTS)
        slopes = loss.smoothed_curves(knots, 1e-9 * spread).slope
        rises = np.diff(slopes)
        ends = np.append(rises[:-1], side * np.inf)
        for knot, width, rise, end in zip(knots[:-1], np.diff(knots), rises, ends, strict=True):
            if side * rise > RIDGE * np.abs(slopes).max():
                plqs.append(PLQ(min(end, 0.0), max(end, 0.0), knot, width / rise))
    return RowLoss(tuple(plqs), linear=middle)


def _ignoring_far_rows(survey: Survey, intercept: bool) -> Survey:
    """The survey with a shape that outliers in X cannot distort."""
    X = dense(survey.pilot.whole.X)
    away = np.abs(X - np.median(X, axis=0))
    typical = np.median(away, axis=0)
    far = (away[:, typical > 0] / typical[typical > 0]).max(axis=1, initial=0.0) / FAR_SPREADS
    if far.max() <= 1:
        return survey
    damped = replace(survey.pilot, w=survey.pilot.whole.weigh(1 / np.maximum(far, 1.0) ** 2))
    return replace(survey, shape=shape_of(damped, survey.origin, intercept))
