"""The working-set loop: fold the rows, solve the subproblem, look at all rows again, and repeat."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from lossform.data.arrays import Array
from lossform.reductions.rows.damped import damped_steps, suits_damped_steps
from lossform.reductions.rows.failure import raise_if_infeasible
from lossform.reductions.rows.iterate import Iterate, TooManyCrossings
from lossform.reductions.rows.lifting import solve_lifted
from lossform.reductions.rows.proposal import Proposal
from lossform.reductions.rows.scaled import ScaledProblem
from lossform.reductions.rows.screening import Screening
from lossform.reductions.rows.step import FARTHEST_KINK, Step, expected_length, is_whole, solve_subproblem
from lossform.reductions.rows.working_set import Point

MOST_ROUNDS, MOST_ROUGH_ROUNDS = 300, 25
MOST_SETBACKS = 5  # rounds that gain nothing, before the loop gives up
SLOW_ROUNDS = 2  # that cut the gap by less than three, after which the cusps are kept
BADLY_SOLVED = 1e-4  # the error of a subproblem, above which another round is unlikely to do better
ILL_CONDITIONED = 100  # variance inflation, above which least squares needs one step of refinement to match QR
ZOOM, FINEST_ZOOM = 1e3, 1e-10  # a zoomed unit is this many times the error that is left
DAMPING_RANGE = (0.01, 10.0)
STEP_LENGTHS = 0.25 ** np.arange(20)


class Remedy(Enum):
    """What to change in the next round, after one that gained nothing."""

    NONE = auto()
    ZOOM = auto()  # pose the subproblem on the scale of the error that is left
    ZOOM_UNSNAPPED = auto()  # and leave zeros and bounds inexact, in case making them exact undoes each step


REMEDIES = (Remedy.NONE, Remedy.ZOOM, Remedy.NONE, Remedy.ZOOM_UNSNAPPED, Remedy.NONE, Remedy.ZOOM)


@dataclass
class Progress:
    """The loop's own state."""

    screening: Screening
    best: Iterate
    steps: int = 0
    setbacks: int = 0
    slow_rounds: int = 0
    least_unit: float = 0.0  # it rises when the solution seems far away
    damping: float = DAMPING_RANGE[0]  # of Newton's model; it rises when a step must be cut far short

    @property
    def remedy(self) -> Remedy:
        return REMEDIES[min(self.setbacks, MOST_SETBACKS)]

    def record(self, old: Iterate, new: Iterate) -> None:
        halved = new.gap < min(old.gap, self.best.gap) / 2
        fell = new.objective < old.objective - old.objective_rounding
        if self.steps and not (halved or fell or new.subproblem.newcomers):
            self.setbacks += 1
        if new.gap > old.gap / 3:
            self.slow_rounds += 1
        if self.slow_rounds >= SLOW_ROUNDS:
            self.screening = replace(self.screening, cusps=True)
        self.steps += 1
        self.best = min(new, self.best, key=lambda iterate: iterate.rank)


def working_set_loop(problem: ScaledProblem, start: Point, hessian: Array | None = None) -> Iterator[Proposal]:
    """Yields each point that may be the solution, and goes on if the caller asks for another; last, its best point.

    Each round, rows join the working set or the band widens, so the loop ends. `hessian` is that of a quadratic loss.
    """
    screening = Screening.of(problem)
    if (iterate := screening.subproblem_pass(start, hessian=hessian)) is None:
        return
    progress, least_steps = Progress(screening, iterate), _least_steps(problem)
    for _ in range(MOST_ROUGH_ROUNDS if problem.options.rough else MOST_ROUNDS):
        if progress.setbacks > MOST_SETBACKS or problem.options.expired:
            break
        trial, step = None, _solve(iterate, progress)
        if step is not None:
            point = step.taken(iterate, snap=progress.remedy is not Remedy.ZOOM_UNSNAPPED)
            if progress.steps + 1 >= least_steps and _is_likely_exact(iterate, step, point):
                yield Proposal(iterate, point)  # the certificate's pass then takes the place of the next
            trial = _advance(iterate, step, point, progress)
        if trial is not None:
            progress.record(iterate, trial)
            iterate = trial
            if progress.steps >= least_steps and iterate.has_converged and not _is_borderline(iterate, progress):
                yield Proposal.at(iterate)
        else:
            if not progress.screening.can_widen:
                progress.setbacks += 1
            progress.screening = progress.screening.widened()
            iterate = _restart(iterate, progress.screening) or iterate
    yield Proposal.at(progress.best, is_finished=False)
    if not problem.options.expired:
        raise_if_infeasible(progress.best)


def _is_borderline(iterate: Iterate, progress: Progress) -> bool:
    """Whether one more Newton step would take the point well inside tol, where any good duals can show it."""
    return (
        iterate.problem.row_loss.is_curved and not progress.setbacks and iterate.gap > iterate.problem.options.tol / 4
    )


def _restart(iterate: Iterate, screening: Screening) -> Iterate | None:
    """With a wider band; and, where damped steps can find one, from a better point."""
    if suits_damped_steps(iterate.problem) and not screening.keeps_all:
        return screening.subproblem_pass(damped_steps(iterate, screening.count / 2))
    return screening.subproblem_pass(iterate.point, iterate)


def _least_steps(problem: ScaledProblem) -> int:
    loss = problem.row_loss
    is_least_squares = loss.is_quadratic and loss.is_sum and not problem.regulariser.has_loss
    return (
        2 if is_least_squares and problem.survey.shape.inflation > ILL_CONDITIONED and problem.options.is_native else 1
    )


def _solve(iterate: Iterate, progress: Progress) -> Step | None:
    problem, unit, hessian = iterate.problem, expected_length(iterate), None
    if progress.remedy is not Remedy.NONE:
        unit *= np.clip(ZOOM * iterate.gap, FINEST_ZOOM, 1.0)
    unit = max(unit, progress.least_unit)
    if problem.row_loss.is_curved:
        hessian = newton_damping(iterate, unit, progress.damping)
    if problem.scaling.links is None:
        step = solve_subproblem(iterate, unit, hessian, is_retry=progress.setbacks > 0)
    else:
        step = solve_lifted(iterate, unit, hessian)
    if step is None:
        progress.least_unit = FARTHEST_KINK * unit
        progress.setbacks += 1 if is_whole(iterate) else 0
        return None
    if step.error > max(problem.options.tol, BADLY_SOLVED):
        progress.setbacks += 2
    length = np.abs(step.z).max()
    progress.least_unit = length if length > FARTHEST_KINK / 100 * unit else 0.0
    return step


def newton_damping(iterate: Iterate, unit: float, strength: float = DAMPING_RANGE[0]) -> Array:
    """A Levenberg term that fades as the fit converges."""
    curvature = strength * min(iterate.gap, 1.0) * iterate.model.slope / unit
    return np.diag(curvature * iterate.problem.scaling.column_norms**2)


def _is_likely_exact(iterate: Iterate, step: Step, point: Point) -> bool:
    """Whether the subproblem was the problem itself: it is no Newton model, and no folded row seems to have crossed."""
    problem, loss, rule = iterate.problem, iterate.problem.row_loss, iterate.rule
    if loss.is_curved or problem.window is not None or not step.error <= problem.options.tol:
        return False
    if rule.band == np.inf or (loss.is_quadratic and loss.is_sum):
        return True
    if not loss.is_sum or rule.band is None:
        return False
    pilot = problem.survey.pilot.whole
    moves = np.abs(pilot.residuals(point.x[: len(iterate.theta)]) - iterate.scale.r)
    # A folded row lies outside the band, so few cross unless a typical row moves by a good part of it.
    return bool(np.quantile(moves, 0.99) < rule.band)


def _advance(iterate: Iterate, step: Step, point: Point, progress: Progress) -> Iterate | None:
    """The pass at the new point, which keeps any row that crossed a break. None if the working set was too small."""
    try:
        trial = progress.screening.subproblem_pass(point, iterate, crossings=True)
        return _line_search(iterate, step, trial, progress) if iterate.problem.row_loss.is_curved else trial
    except TooManyCrossings:
        return None


def _line_search(iterate: Iterate, step: Step, trial: Iterate | None, progress: Progress) -> Iterate | None:
    """The subproblem was only a Newton model, so shorten its step until the objective falls."""
    problem, debt = iterate.problem, 0.0
    if iterate.violation:  # meeting the constraints may cost this much
        duals = np.abs(np.append(step.duals.regulariser, step.duals.rows))
        debt = 2 * problem.survey.rows.weight * duals @ iterate.infeasibility

    def at(length: float) -> Iterate | None:
        return progress.screening.subproblem_pass(step.taken(iterate, length), iterate, crossings=True)

    for length in STEP_LENGTHS:
        trial = trial if length == 1 else at(length)
        if trial is not None and trial.has_converged:
            return trial
        allowed = iterate.objective + length * debt + iterate.objective_rounding
        if trial is not None and (trial.objective <= allowed or problem.options.expired):
            progress.damping = np.clip(progress.damping / (4 * length), *DAMPING_RANGE)
            if length < 1 or iterate.violation > problem.options.tol or not _swung_back(iterate, trial):
                return trial
            return min(trial, at(0.5) or trial, key=lambda found: found.objective)
        if length < 1:
            progress.screening = replace(progress.screening, cusps=True)
    return None


def _swung_back(iterate: Iterate, trial: Iterate) -> bool:
    """Whether the step only turned the gradient round, as Newton's does on |r|^1.5 near an exact fit."""
    before, after = iterate.model.gradient, trial.model.gradient
    return bool(before @ after < -(before @ before) / 2)
