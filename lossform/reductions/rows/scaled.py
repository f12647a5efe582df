"""A fit in standardised coordinates, and the scales that go with it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import EPS, TINY, Array
from lossform.data.survey import MAX_INFLATION, OUTLIER_SHARE, Centred, Survey
from lossform.reductions.scaling import Scaling
from lossform.result import Effort
from lossform.solvers.interface import Options
from lossform.terms.declaration import Declaration
from lossform.terms.losses import Loss
from lossform.terms.row_loss import RowLoss

ROUNDING = 8 * EPS  # the usual relative error of a residual
CONE_ROUNDING = 1e4  # times as large, where a cone's projection has a part in it
DRIFT = 1e4  # times y's size, that the terms of a residual may reach along what the data cannot see
LARGEST_SLOPE = 1e150  # its square is still finite
ROUGH_TOL, SAMPLE_TOL = 1e-5, 1e-3  # for a starting point; and for a fit to an even sample, whose own error is larger


@dataclass(frozen=True, eq=False)
class ScaledProblem:
    survey: Survey
    loss: Loss  # with its scale resolved
    row_loss: RowLoss
    scaling: Scaling
    options: Options
    effort: Effort
    median: float = np.inf  # of |r|, that an open scale of the loss is set for
    window: tuple[float, float] | None = None  # passes collect the |r| in this range, for their median

    @property
    def regulariser(self) -> Regulariser:
        return self.scaling.regulariser

    def roughly(self, tol: float = ROUGH_TOL) -> "ScaledProblem":
        """The problem of finding only a starting point, which is never a named solver's work."""
        return replace(self, options=self.options._replace(solver="auto", solver_options={}, rough=True, tol=tol))

    def on_sample(self) -> "ScaledProblem":
        rough = self.roughly(SAMPLE_TOL if self.survey.even else ROUGH_TOL)
        return replace(rough, survey=self.survey.coarser(), effort=Effort(), window=None)

    def at_scale(self, median: float, window: tuple[float, float] | None = None) -> "ScaledProblem":
        """With the loss's open parameter set for residuals of this median size."""
        declared = self.regulariser.declared
        loss = declared.loss.at_scale(median)
        row_loss = declared.within_bounds(loss.structure(declared.m.n))
        return replace(self, loss=loss, row_loss=row_loss, median=median, window=window)

    def slope_at(self, size: float) -> float:
        return typical_slope(self.row_loss, self.survey, size)

    @cached_property
    def pilot_loss(self) -> RowLoss:
        return self.row_loss.on(self.survey.pilot.tags)

    @cached_property
    def whiten(self) -> Array | None:
        """If X is ill conditioned, passes form their sums in z, through this matrix."""
        return self.scaling.seen if self.survey.shape.inflation > MAX_INFLATION else None

    @cached_property
    def resolution(self) -> float:
        """Residuals are exact to the rounding of a number of this size."""
        return self.survey.levels.fine * (CONE_ROUNDING if self.scaling.program.cones else 1.0)

    @cached_property
    def column_scales(self) -> Array:
        """The size of each column of the design. Its offset counts if it depends on others: θ could drift along it."""
        sizes = self.scaling.design_norms.copy()
        sizes[1:] *= 2  # a coefficient's term, and the intercept's that cancels it
        dependent = self.survey.shape.unidentified() + 1
        sizes[dependent] += np.abs(self.survey.origin[dependent])
        return sizes

    def mean_moment(self, moment: Any) -> Array:
        """A pass's sum of rows, in z and as a mean."""
        if np.ndim(moment) == 0:
            return np.zeros(self.scaling.k)
        return (moment @ self.scaling.seen if self.whiten is None else moment) / self.survey.rows.weight

    def mean_gram(self, gram: Any) -> Array:
        """A pass's Gram matrix, in z and as a mean."""
        seen = self.scaling.seen
        if np.ndim(gram) == 0:
            return np.zeros((self.scaling.k, self.scaling.k))
        return (seen.T @ gram @ seen if self.whiten is None else gram) / self.survey.rows.weight


def standardise(
    declared: Declaration,
    survey: Survey,
    options: Options = Options(),
    effort: Effort | None = None,
    compile_loss: bool = False,
    cap: Array | float = np.inf,
    near: Array | None = None,
) -> ScaledProblem:
    """With `compile_loss`, the loss goes to CVXPY with the other expressions.

    Coefficients are expected to have the data's size, up to `cap`. Powers are scaled for that, or for the point `near`.
    """
    row_loss, spread = declared.within_bounds(None if compile_loss else declared.row_loss), survey.levels.spread
    regulariser = Regulariser.of(declared, survey, np.minimum(spread / survey.shape.spread, cap), compile_loss, near)
    if len(regulariser.program.integer):  # one solve must do, so it gets all the rows
        if row_loss.is_curved:
            return standardise(declared, survey, options, effort, compile_loss=True)
        options = options._replace(reduce=False)
    slope = 0.0 if regulariser.is_empty else typical_slope(row_loss, survey, spread)
    if regulariser.has_powers and near is None and np.all(cap == np.inf):
        sizes = spread / survey.shape.spread
        if (share := regulariser.affordable_share(sizes, slope * survey.rows.weight * spread)) < 1:
            return standardise(declared, survey, options, effort, compile_loss, share * sizes)
    scaling = Scaling.of(survey, regulariser, cap, slope)
    return ScaledProblem(survey, declared.loss.at_scale(np.inf), row_loss, scaling, options, effort or Effort())


def typical_slope(loss: RowLoss, data: Centred, size: float) -> float:
    """The loss's slope at residuals of this size, as a mean over rows. 0 if it has no fast form."""
    slope = np.abs(loss.far_slopes(size)).max()
    if loss.by_tags:
        each, sizes = loss.on(data.pilot.tags), np.full(data.pilot.n, size)
        slope = np.nan_to_num(np.fmax(np.abs(each.slopes(sizes)), np.abs(each.slopes(-sizes)))).mean()
    if not slope:  # a flat stretch: take the slope beyond it
        slope = max((min(plq.hi - plq.lo, size / (plq.smoothing + TINY)) for plq in loss.plqs), default=0.0)
    w = data.top_weight
    maxima = loss.maximum + sum(k * np.tanh(w * size / t) for k, t in loss.smooth_maxima)
    return float(min(slope, LARGEST_SLOPE) + maxima * w / data.rows.weight)


class ResidualScale(NamedTuple):
    """The size of the residuals at one point, and of their rounding errors, from the pilot sample."""

    r: Array
    sizes: Array  # sorted
    median: float
    spread: float  # of y
    terms: Array  # |θ|, as far as its rounding is allowed for
    noise: float  # the rounding error of a typical residual
    margin: float  # curves are not differentiated nearer to a cusp than this

    @classmethod
    def at(cls, problem: ScaledProblem, x: Array) -> "ResidualScale":
        survey, theta = problem.survey, x[: problem.regulariser.d]
        r = survey.pilot.whole.residuals(theta)
        sizes = np.sort(np.abs(r))
        median, spread, terms = float(sizes[(len(r) - 1) // 2]), survey.levels.spread, np.abs(theta)
        if survey.shape.null.size and problem.scaling.links is None:  # lifted steps pay for their drift
            allowed = DRIFT * (spread + median) / np.append(1.0, survey.shape.spread)
            terms = np.minimum(terms, np.abs(survey.shape.seen(theta)) + allowed)
        noise = ROUNDING * (problem.resolution + float(problem.scaling.design_norms @ terms))
        margin = min(problem.options.tol, Options().tol) / 10 * median + noise
        return cls(r, sizes, median, spread, terms, noise, margin)

    @property
    def unit(self) -> float:
        """The median of the residuals that are more than rounding errors, unless those may all be outliers."""
        real = self.sizes[self.sizes.searchsorted(10 * self.noise) :]
        middle = float(real[(len(real) - 1) // 2]) if len(real) else self.noise
        return middle if len(real) > max(OUTLIER_SHARE * len(self.r), 1) else min(middle, self.spread)
