"""One model fitted to many small sets of rows at once.

Least squares, with or without a ridge, is batched linear algebra. Anything else is stacked into one
block-diagonal program, so the user's terms are compiled once and a backend is called once a batch.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import sparse

from lossform.data.arrays import TINY, Array, dense
from lossform.data.rows import Block
from lossform.data.survey import Survey, shape_of
from lossform.reductions.rows.scaled import standardise, typical_slope
from lossform.result import Effort
from lossform.solvers import dispatch
from lossform.solvers.interface import Options, Request
from lossform.terms.cones import infeasibility
from lossform.terms.declaration import Declaration
from lossform.terms.program import Program
from lossform.terms.row_loss import PLQ, RowLoss

STACKED_NUMBERS = 150_000  # entries in one stacked program
MOST_POLISHED = 40  # sets in one program; more are only starting points
ROUGH_ERROR = 1e-4  # that a starting point may have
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
        return np.array([self.program.value(line) for line in z]) * (self.spread / self._slope(self.spread))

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
            z[redo] = self._stacked(*_rows_of(row_loss, Z, y, self.spread), np.abs(y).max(axis=1))
        return z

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
            none = Program.empty(k)._replace(P=G[redo], c=-g, A=np.empty((len(g), 0, k)), b=np.empty((len(g), 0)))
            z[redo] = self._stacked(
                none, 0, np.abs(g).max(axis=1) / np.maximum(np.abs(G[redo]).max(axis=(1, 2)), curvature)
            )
        return z

    def _infeasible(self, z: Array) -> Array:
        """Which fits break a constraint; all, if the regulariser has variables of its own to set."""
        regulariser = self.program
        if len(regulariser.c) > self.k or regulariser.cones:
            return np.ones(len(z), dtype=bool)
        return np.count_nonzero(infeasibility(regulariser, regulariser.b - z @ dense(regulariser.A).T), axis=1) > 0

    def _stacked(self, own: Program, extra: int, sizes: Array) -> Array:
        """Solve regulariser + own for each set. `own` has a leading axis of sets, and `extra` variables after z."""
        count, width = len(own.c), len(self.program.c)
        step = max(STACKED_NUMBERS // ((own.A.shape[1] + len(self.program.b) + self.k) * self.k), 1)
        solved = []
        slope = cache(self._slope if own.A.shape[1] else lambda unit: self._slope(self.spread) * unit / self.spread)
        for first in range(0, count, step):
            part = own._replace(**{name: getattr(own, name)[first : first + step] for name in ("P", "c", "A", "b")})
            units = self.spread * 4 ** np.ceil(np.log2(np.maximum(sizes[first : first + step] / self.spread, 1.0)) / 2)
            program = _block_diagonal(self.program, part, extra, units, np.array([slope(unit) for unit in units]))
            k = len(program.c)
            options = Options(rough=len(units) > MOST_POLISHED)
            request = Request.of(program, options)
            answer = next(
                (
                    found
                    for found in dispatch.answers(request, Effort())
                    if found.z is not None and found.error < ROUGH_ERROR
                ),
                None,
            )
            z = np.full(k, np.nan) if answer is None or answer.z is None else answer.z
            solved.append(z.reshape(len(units), width + extra)[:, :width] * units[:, None])
            if self.options.seconds_left < 0:
                break
        z = np.concatenate(solved)
        return np.pad(z, ((0, count - len(z)), (0, 0)), constant_values=np.nan)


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
    G[:, index, index] += RIDGE * (G[:, index, index] + np.median(G[:, index, index]) / 10) + TINY
    return np.linalg.solve(G, g.reshape(*G.shape[:2], -1)).reshape(g.shape)


def _rows_of(row_loss: RowLoss, Z: Array, y: Array, spread: float) -> tuple[Program, int]:
    """Each set's loss as PLQ rows, and how many variables that adds. A smooth maximum counts as a sharp one."""
    count, size, k = Z.shape
    plqs, linear = row_loss.plqs, row_loss.linear
    if row_loss.curves:
        interpolant = _interpolant(row_loss, spread)
        plqs, linear = plqs + interpolant.plqs, linear + interpolant.linear
    rows = [(1.0, 0.0, PLQ(lo / size, hi / size, knot, smoothing * size)) for lo, hi, knot, smoothing in plqs]
    maximum = row_loss.sharpened().maximum / size
    rows += [(sign, 1.0, PLQ(0.0, np.inf)) for sign in (1.0, -1.0) if maximum]
    extra = int(bool(maximum))
    A = np.concatenate(
        [np.concatenate([sign * Z, np.full((count, size, extra), t)], axis=2) for sign, t, _ in rows], axis=1
    )
    b = np.concatenate([sign * y - plq.knot for sign, _, plq in rows], axis=1)
    lo, hi, _, smoothing = np.repeat([plq for _, _, plq in rows], size, axis=0).T
    c = np.column_stack([-linear * Z.mean(axis=1), np.full((count, extra), maximum)])
    return Program(np.zeros((count, k + extra, k + extra)), c, A, b, lo, hi, smoothing), extra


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


def _block_diagonal(regulariser: Program, own: Program, extra: int, units: Array, dual_units: Array) -> Program:
    """A copy of the regulariser beside each set's own program, each in its own units."""
    count, m, k_own = own.A.shape
    shared = k_own - extra
    width, height = len(regulariser.c) + k_own - shared, len(regulariser.b) + m
    place = np.r_[:shared, len(regulariser.c) : width]
    P, A, c = np.zeros((count, width, width)), np.zeros((count, height, width)), np.zeros((count, width))
    columns, rows = len(regulariser.c), len(regulariser.b)
    P[:, :columns, :columns] = dense(regulariser.P)
    A[:, :rows, :columns] = dense(regulariser.A)
    c[:, :columns] = regulariser.c
    P[:, place[:, None], place] += own.P
    A[:, len(regulariser.b) :, place] = own.A
    c[:, place] += own.c
    b = np.column_stack([np.tile(regulariser.b, (count, 1)), own.b])
    lo, hi, smoothing = (
        np.append(getattr(regulariser, name), getattr(own, name)) for name in ("lo", "hi", "smoothing")
    )
    unit, dual_unit = units[:, None], dual_units[:, None]
    offsets = height * np.arange(count)[:, None, None]
    cones = tuple(
        group._replace(
            rows=(group.rows + offsets).reshape(-1, group.rows.shape[1]),
            alpha=None if group.alpha is None else np.tile(group.alpha, count),
        )
        for group in regulariser.cones
    )
    b, lo, hi, smoothing = (
        values.ravel() for values in (b / unit, lo / dual_unit, hi / dual_unit, smoothing * dual_unit / unit)
    )
    return Program(
        _diagonal(P * (unit / dual_unit)[..., None]), (c / dual_unit).ravel(), _diagonal(A), b, lo, hi, smoothing, cones
    )


def _diagonal(blocks: Array) -> Array:
    count, m, k = blocks.shape
    if count == 1:
        return blocks[0]
    which, i, j = blocks.nonzero()
    return sparse.csr_array((blocks[which, i, j], (which * m + i, which * k + j)), shape=(count * m, count * k))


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
