"""The direct route: the whole model as one program, scaled by diagonals so that sparse data stays sparse."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lossform.certificate.witness import Solution
from lossform.compiler.regulariser import Regulariser
from lossform.compiler.smooth import Smooth
from lossform.data.arrays import TINY, Array, weighted_median
from lossform.data.survey import Centred
from lossform.errors import Infeasible, Unbounded
from lossform.reductions.candidate import Candidate, Start
from lossform.reductions.identification import unidentified_columns
from lossform.reductions.newton import MOST_NEWTON_STEPS, Newton
from lossform.reductions.noise import without_idle_variables, without_noise
from lossform.reductions.program_rows import solve_reduced
from lossform.reductions.rows.fixed_point import MOST_FITS, Secant
from lossform.reductions.rows.step import FARTHEST_KINK, LEAST_UNIT
from lossform.reductions.scaling import balancing_scales, held_rows, row_factors
from lossform.reductions.snapping import Snapper
from lossform.result import Effort
from lossform.solvers import rays
from lossform.solvers.interface import Options, Request
from lossform.terms.declaration import Declaration
from lossform.terms.program import NONE, Program
from lossform.terms.row_loss import RowLoss

MOST_REFINEMENTS = 2  # solves from the last answer, if the certificate rejects it
NOISE = 1e-11  # of a step of size 1: a hundred times the error of the polish
COLLAPSED = 1e-9  # of y's spread: an open scale below this is 0


def direct_candidates(
    declared: Declaration, data: Centred, options: Options, effort: Effort, start: Start | None, is_dense: bool
) -> Iterator[Candidate]:
    """Yields nothing if the model has integers: those need the whitened route."""
    declared, theta = declared.without_bounds(data.rows.w), start and start.theta
    if not declared.loss.needs_scale:
        yield from _Fit(declared, declared, data, options, effort, is_dense).candidates(theta)
        return
    s, secant, block = np.inf, Secant(), data.rows.whole  # the fixed point s = median|r|, from least squares
    for _ in range(MOST_FITS):
        fit = _Fit(declared, replace(declared, loss=declared.loss.at_scale(s)), data, options, effort, is_dense, s)
        candidates = fit.candidates(theta)
        if (found := next(candidates, None)) is None:
            return
        theta = found.solution.theta
        median = weighted_median(np.abs(block.residuals(data.from_user(theta))), block.w)
        if not s or abs(median / s - 1) <= options.tol or options.expired:
            yield found
            yield from candidates
            return
        s = secant.next(s, median) if s < np.inf else median
        s = s if s > COLLAPSED * data.levels.spread else 0.0


class Step(NamedTuple):
    """It moves the variables x by sizes·z. The duals are those of the scaled rows."""

    z: Array
    sizes: Array
    u: Array
    cleaned: Array  # u without its noise
    unidentified: Array


class _Fit:
    """One model whose loss has no open scale. `scaled` has its columns times `scales`, and its rows times `factors`."""

    def __init__(
        self,
        given: Declaration,
        declared: Declaration,
        data: Centred,
        options: Options,
        effort: Effort,
        is_dense: bool,
        median: float = np.inf,
    ) -> None:
        self.loss, self.data, self.options, self.effort, self.median = declared.loss, data, options, effort, median
        compiled = Regulariser.of(declared, data, has_loss=True, is_dense=is_dense, allow_curves=options.is_native)
        self.regulariser = replace(compiled, declared=given)
        self.program, self.smooth = self.regulariser.program, self.regulariser.smooth
        self.scales = self._scales()
        scaled = self.program.substituted(self.scales)
        self.factors = row_factors(scaled, data.levels.spread)
        self.scaled = scaled.with_rows_scaled(self.factors)

    def candidates(self, theta: Array | None) -> Iterator[Candidate]:
        """Step until Newton's method converges, which without smooth terms is at once. Refine while asked to."""
        if len(self.program.integer):
            return
        x, u, refinements = self._first_point(theta), np.zeros(len(self.program.b)), 0
        newton = Newton(self.smooth, self.program, self.options.tol)
        for _ in range(MOST_NEWTON_STEPS):
            if newton.has_no_inside:
                break
            if (step := self._step(newton, x, u)) is None:
                return
            u = step.u
            x, has_converged = newton.advance(x, step.sizes * step.z, u * self.factors)
            if has_converged or self.options.expired:
                yield from self._proposals(x, step, is_retry=refinements > 0)
                refinements += 1
                if self.options.expired or refinements > MOST_REFINEMENTS:
                    return
        yield Candidate(self._solution(x, u), self.effort, is_finished=False)

    def _step(self, newton: Newton, x: Array, u: Array) -> Step | None:
        """Solve the program, or its Newton model, in the step from x."""
        program, options, spread = self.program, self.options, self.data.levels.spread
        c, b = (program.c + program.P @ x) * self.scales, (program.b - program.A @ x) * self.factors
        model = newton.model(self.scaled._replace(c=c, b=b), x, self.scales)
        if not np.isfinite(model.c).all():
            return None
        unit = _unit(model, spread)
        dual_unit = _dual_unit(model, unit)
        request = Request.of(model.in_units(unit, dual_unit).with_kinks_within(FARTHEST_KINK), options)
        request.u[: len(u)] = u / dual_unit
        answer = solve_reduced(request, self.effort)
        self.effort.passes += 1
        is_first_solve = not (self.smooth or u.any())
        if answer.z is None or (is_first_solve and not answer.error <= options.tol):
            self._raise_if_proved(request.program, spread * self.scales)
        if answer.z is None:
            return None
        u = dual_unit * answer.u[: len(u)]
        cleaned, unidentified = without_noise(self.scaled, u, dual_unit), NONE
        if not options.expired:
            unidentified = unidentified_columns(self.regulariser, cleaned * self.factors, request.program, answer)
        return Step(answer.z, unit * self.scales, u, cleaned, unidentified)

    def _proposals(self, x: Array, step: Step, is_retry: bool) -> Iterator[Candidate]:
        """With zeros and bounds exact and the noise at 0. After a refinement, also with less of that tidying."""
        snapped = x.copy()
        Snapper(self.program, self.regulariser.d).snap(snapped, held_rows(self.scaled, step.cleaned), step.sizes)
        snapped = self.regulariser.with_norms(snapped)
        tidy = without_idle_variables(self.regulariser, np.where(np.abs(x) > NOISE * step.sizes, snapped, 0.0))
        others = [(snapped, step.u), (x, step.u), (tidy, 0 * step.u)] if is_retry else []
        for point, u in [(tidy, step.cleaned), *others]:
            yield Candidate(self._solution(point, u), self.effort, step.unidentified)

    def _scales(self) -> Array:
        """Each column of the data gets entries of size 1. Any other variable balances the rows that it is in."""
        block, program, spread = self.data.pilot.whole, self.program, self.data.levels.spread
        scales = np.zeros(len(program.c))
        counts, totals = (block.X != 0).sum(axis=0), abs(block.X).sum(axis=0)
        scales[0], scales[1 : self.regulariser.d] = 1.0, counts / (totals + TINY)
        if program.P.diagonal().any():  # a ridge may hold a coefficient harder than the data does
            slope = _dual_unit(program._replace(P=0 * program.P), spread)
            scales /= np.sqrt(1 + program.P.diagonal() * scales**2 * spread / slope)
        if (is_open := scales == 0).any():
            known = program.A * scales
            scales[is_open] = balancing_scales(program, known, program.A[:, is_open], spread, 1.0)
        return scales

    def _first_point(self, theta: Array | None) -> Array:
        x, levels = np.zeros(len(self.scales)), self.data.levels
        if theta is not None:
            x[: len(theta)] = self.data.from_user(theta)
        x[0] = (levels.middle if theta is None else x[0]) if self.regulariser.declared.m.has_intercept else 0.0
        for term in self.smooth:
            x = _with_divisor(term, x, levels.spread)
        return x

    def _raise_if_proved(self, program: Program, sizes: Array) -> None:
        regulariser, deadline = self.regulariser, self.options.deadline
        if self.options.expired:
            return
        if regulariser.declared.rules and rays.is_infeasible(regulariser.program, sizes, deadline):
            raise Infeasible
        if regulariser.may_fall and not self.smooth and rays.is_unbounded(program, deadline):
            raise Unbounded

    def _solution(self, x: Array, u: Array) -> Solution:
        theta = self.data.to_user(x[: self.regulariser.d])
        return Solution(self.loss, RowLoss(), self.regulariser, theta, x, u * self.factors, median=self.median)


def _with_divisor(term: Smooth, x: Array, size: float) -> Array:
    """The nearest x at which the term's divisor, if it has one, is at least this size."""
    if not term.has_divisor:
        return x
    row = term.A[-1:].sum(axis=0)
    return x - row * max(size - (term.b[-1] - row @ x), 0.0) / (row @ row + TINY)


def _unit(program: Program, spread: float) -> float:
    """The size of a step: that of a typical residual, but never far below y's spread."""
    sizes = np.abs(program.b[program.b != 0])
    return max(float(np.quantile(sizes, 0.75)), LEAST_UNIT * spread) if len(sizes) else spread


def _dual_unit(program: Program, unit: float) -> float:
    """The typical slope of a row over such a step; or that of the linear or quadratic cost, if no row has one."""
    slopes = np.minimum(np.maximum(program.hi, -program.lo), unit / program.smoothing)
    slopes = slopes[(slopes > 0) & (slopes < np.inf)]
    if len(slopes):
        return float(min(np.quantile(slopes, 0.25), _least_cost_of_cones(program)))
    usual = float(max(np.abs(program.c).max(), unit * program.P.diagonal().max())) or 1.0
    return min(usual, _least_cost_of_cones(program))


def _least_cost_of_cones(program: Program) -> float:
    """A norm's slope is the cost of the variable that bounds it."""
    heads = [abs(program.A[group.rows[:, 0]]) @ np.abs(program.c) for group in program.cones]
    return min((float(costs[costs > 0].min(initial=np.inf)) for costs in heads), default=np.inf)
