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


class Batch:
    """Works in standardised coordinates: Z is `design(rows)`, and each line of z is one fit.

    A set of rows stands for all the data, so the penalty counts in proportion to the set's weight.
    Constraints on residuals are left to the final fit.
    """

    def __init__(self, declared: Declaration, survey: Survey, options: Options) -> None:
        self.declared, self.survey = declared, _ignoring_far_rows(survey, declared.m.has_intercept)
        self.options = Options(deadline=options.deadline)
        problem = standardise(declared, self.survey, self.options)
        self.scaling, self.regulariser, self.structure = problem.scaling, problem.regulariser, problem.row_loss
        self.program = problem.scaling.program  # the regulariser's
        self.k, self.rank = self.scaling.T.shape[1], max(self.survey.shape.whiten.shape[1], 1)
        self.spread = survey.levels.spread
        slopes = self.structure.far_slopes(TINY)
        self.favours_zero = slopes[0] <= 0 <= slopes[1] or np.abs(slopes).max() < 1e-12 * self._slope(self.spread)

    def _slope(self, size: float) -> float:
        return typical_slope(self.structure, self.survey, size)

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
        z = solve_each(Z, y) if square else _least_squares(Z.mT @ Z, (y[:, None] @ Z)[:, 0])
        if size <= self.rank and self.favours_zero and not self.declared.costs:
            redo = self._infeasible(z)  # the others pass through their rows, which no loss can better
        else:
            redo = np.ones(count, dtype=bool)
        z = np.pad(z, ((0, 0), (0, len(self.program.c) - self.k)))
        Z, y = Z[redo], y[redo]
        structure = self.structure
        if self.declared.loss.needs_scale and size > self.rank:
            median = np.median(np.abs(y - (Z @ z[redo, : self.k, None])[..., 0]))
            structure = self.declared.loss.at_scale(median).structure(self.declared.m.n) or structure
        if not len(y):
            return z
        if structure.is_quadratic and structure.is_sum and not structure.linear:
            z[redo] = self.squares(Z.mT @ Z / size, (y[:, None] @ Z)[:, 0] / size)
        else:
            z[redo] = self._stacked(*_rows_of(structure, Z, y, self.spread), np.abs(y).max(axis=1))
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
        z = z0 + _least_squares(G + P, g - regulariser.c[:k] - z0 @ P)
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
        solved, slope = (
            [],
            cache(self._slope if own.A.shape[1] else lambda unit: self._slope(self.spread) * unit / self.spread),
        )
        for first in range(0, count, step):
            part = own._replace(**{name: getattr(own, name)[first : first + step] for name in ("P", "c", "A", "b")})
            units = self.spread * 4 ** np.ceil(np.log2(np.maximum(sizes[first : first + step] / self.spread, 1.0)) / 2)
            program = _block_diagonal(self.program, part, extra, units, np.array([slope(unit) for unit in units]))
            k = len(program.c)
            options = Options(rough=len(units) > 40)  # only a few are worth polishing
            request = Request.of(program, options)
            answer = next(
                (found for found in dispatch.answers(request, Effort()) if found.z is not None and found.error < 1e-4),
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


def _least_squares(G: Array, g: Array) -> Array:
    """G⁻¹g for each set; a direction that a set leaves open stays at 0."""
    G, index = G.copy(), np.arange(G.shape[1])
    G[:, index, index] += 1e-13 * G[:, index, index] + 1e-14 * np.median(G[:, index, index]) + 1e-300
    return np.linalg.solve(G, g[..., None])[..., 0]


def _rows_of(structure: RowLoss, Z: Array, y: Array, spread: float) -> tuple[Program, int]:
    """Each set's loss as plq rows, and how many variables that adds. A smooth maximum counts as a sharp one."""
    count, size, k = Z.shape
    plqs, linear = structure.plqs, structure.linear
    if structure.curves:  # interpolate the slope between a few knots on each side
        knots = spread * np.array([-16, -4, -1, -1 / 4, -1 / 16, 0, 1 / 16, 1 / 4, 1, 4, 16])
        slopes = structure.smoothed_curves(knots, 1e-9 * spread).slope
        linear += slopes[5]
        for i, rise in enumerate(np.diff(slopes)):
            box = (-rise if i else -np.inf, 0.0, knots[i + 1]) if i < 5 else (0.0, rise if i < 9 else np.inf, knots[i])
            plqs += (
                (PLQ(box[0], box[1], box[2], (knots[i + 1] - knots[i]) / rise),)
                if rise > 1e-12 * np.abs(slopes).max()
                else ()
            )
    rows = [(1.0, 0.0, PLQ(lo / size, hi / size, knot, smoothing * size)) for lo, hi, knot, smoothing in plqs]
    maximum = structure.sharpened().maximum / size
    rows += [(sign, 1.0, PLQ(0.0, np.inf)) for sign in (1.0, -1.0) if maximum]
    extra = int(bool(maximum))
    A = np.concatenate(
        [np.concatenate([sign * Z, np.full((count, size, extra), t)], axis=2) for sign, t, _ in rows], axis=1
    )
    b = np.concatenate([sign * y - plq.knot for sign, _, plq in rows], axis=1)
    lo, hi, _, smoothing = np.repeat([plq for _, _, plq in rows], size, axis=0).T
    c = np.column_stack([-linear * Z.mean(axis=1), np.full((count, extra), maximum)])
    return Program(np.zeros((count, k + extra, k + extra)), c, A, b, lo, hi, smoothing), extra


def _block_diagonal(regulariser: Program, own: Program, extra: int, units: Array, dual_units: Array) -> Program:
    """A copy of the regulariser beside each set's own program, each in its own units."""
    count, m, k_own = own.A.shape
    shared = k_own - extra
    width, height = len(regulariser.c) + k_own - shared, len(regulariser.b) + m
    place = np.r_[:shared, len(regulariser.c) : width]
    P, A, c = np.zeros((count, width, width)), np.zeros((count, height, width)), np.zeros((count, width))
    (
        P[:, : len(regulariser.c), : len(regulariser.c)],
        A[:, : len(regulariser.b), : len(regulariser.c)],
        c[:, : len(regulariser.c)],
    ) = (
        dense(regulariser.P),
        dense(regulariser.A),
        regulariser.c,
    )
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
    far = (away[:, typical > 0] / typical[typical > 0]).max(axis=1, initial=0.0) / 30
    if far.max() <= 1:
        return survey
    damped = replace(survey.pilot, w=survey.pilot.whole.weigh(1 / np.maximum(far, 1.0) ** 2))
    return replace(survey, shape=shape_of(damped, survey.origin, intercept))
