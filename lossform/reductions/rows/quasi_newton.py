"""Steps with the gradient of all rows and the Hessian of a sample, corrected by BFGS.

A smooth loss converges by these alone. A kinked one comes near enough that a thin band of rows settles it.
"""

from collections.abc import Generator
from typing import Any

import numpy as np

from lossform.data.arrays import TINY, Array, times
from lossform.data.rows import Block
from lossform.data.survey import is_small
from lossform.reductions.rows.iterate import Iterate
from lossform.reductions.rows.median import following_median
from lossform.reductions.rows.proposal import Proposal
from lossform.reductions.rows.scaled import ScaledProblem
from lossform.reductions.rows.screening import Screening
from lossform.reductions.rows.step import expected_length, solve_subproblem
from lossform.reductions.rows.working_set import Point
from lossform.terms.row_loss import RowLoss

WORTHWHILE = 1e5  # n·(p + 10), below which an exact Hessian costs less than the steps that it saves
MOST_STEPS, MOST_WARM_UP_STEPS = 30, 12
FIRST_RATE = 0.4  # by which the first step is expected to cut the gradient
SLOW_RATE = 0.7  # a smooth loss's step that does no better counts against these steps
MOST_SETBACKS = 4
BAND_SHARE, UNEVEN_BAND_SHARE = 0.15, 0.1  # of the gradient that the band's rows could absorb, which is left to them
LEAST_SECANT = 0.1  # of the predicted curvature, which keeps a BFGS update positive definite (Powell)
NEAR_START = 3e-3  # a gap at which the last fit's Hessian still serves
ROWS_A_COLUMN = 30  # of a sample, below which its Hessian would cost more passes than the exact one does
# The share of the mean curvature that each row gets, to steady rare kinds of rows.
KINKED_BLEND, SAMPLED_BLEND, EXACT_BLEND = 0.3, 0.02, 1e-3


def suits_quasi_newton(problem: ScaledProblem) -> bool:
    rows, loss = problem.survey.rows, problem.row_loss
    if not problem.options.reduce or loss.smooth_maxima or loss.is_quadratic or is_small(rows):
        return False
    return problem.scaling.links is None and (loss.has_kinks or rows.n * (rows.p + 10) > WORTHWHILE)


def quasi_newton(
    problem: ScaledProblem, start: Point, hessian: Array | None = None
) -> Generator[Proposal, None, Proposal | None]:
    """Yields each point that may be the solution. Returns the last point, for the working-set loop to go on from.

    `hessian` is that of a neighbouring fit. If the problem has a window, the loss's scale follows the median.
    """
    loss, options, follows = problem.row_loss, problem.options, problem.window is not None
    finishes = options.is_native and not (loss.has_kinks or options.rough)
    if (iterate := Screening.of(problem if finishes else problem.roughly()).gradient_pass(start)) is None:
        return None
    H = _first_hessian(iterate, hessian, finishes)
    iterate = following_median(iterate) if follows else iterate
    last_gradient, setbacks = 0.0, 0
    for _ in range(MOST_STEPS if finishes or not loss.is_sum else MOST_WARM_UP_STEPS):
        if options.expired or (step := solve_subproblem(iterate, expected_length(iterate), H)) is None:
            break
        point, s = step.taken(iterate), step.z[: len(H)]
        gradient = float(np.linalg.norm(H @ s))  # that this step is to remove
        rate = min(gradient / last_gradient, 1.0) if last_gradient else FIRST_RATE
        is_within_bounds = loss.is_sum or (last_gradient and not iterate.subproblem.newcomers)
        if not finishes and is_within_bounds and rate * gradient <= near_enough(iterate):
            return Proposal(iterate, point)
        is_last = finishes and not follows and loss.is_sum and rate * iterate.gap <= options.tol / 2
        if is_last:
            yield Proposal(iterate, point, hessian=H)  # the certificate's pass then takes the place of the next
        if (trial := Screening.of(iterate.problem).gradient_pass(point, iterate)) is None:
            break
        change = trial.model.gradient - iterate.model.gradient
        moved = following_median(trial) if follows else trial
        if moved is trial and finishes and trial.has_converged:
            yield Proposal(trial, trial.point, hessian=H)
        trial, worse = moved, _is_worse(iterate, moved, change @ s > 2 * (s @ H @ s), follows)
        is_far = s @ s > iterate.scale.median**2
        H = sampled_hessian(trial) if is_far and not worse else bfgs(H, s, change)
        setbacks += _setback(iterate, trial, worse)
        iterate, last_gradient = iterate if worse and not follows else trial, gradient + TINY
        if setbacks >= MOST_SETBACKS:
            break
    return Proposal.at(iterate, is_finished=False)


def _is_worse(iterate: Iterate, trial: Iterate, overshot: bool, follows: bool) -> bool:
    """While the loss follows the median, two objectives are not comparable."""
    rose = overshot or (not follows and trial.objective > iterate.objective + iterate.objective_rounding)
    return rose and iterate.violation <= iterate.problem.options.tol and not trial.subproblem.newcomers


def _setback(iterate: Iterate, trial: Iterate, worse: bool) -> int:
    """Four slow steps end the method for a smooth loss. For a kinked one, two bad steps do, or one on uneven data."""
    problem = iterate.problem
    if not problem.row_loss.has_kinks:
        return 1 if trial.gap > SLOW_RATE * iterate.gap and not trial.subproblem.newcomers else 0
    if not (problem.row_loss.is_sum and (worse or trial.gap > iterate.gap)):
        return 0
    return MOST_SETBACKS // 2 if problem.survey.even else MOST_SETBACKS


def near_enough(iterate: Iterate) -> float:
    """A gradient that the band's rows can absorb, or, for a sample, one that is below its sampling error."""
    problem, rows = iterate.problem, iterate.problem.survey.rows
    kinks, is_sample = [plq for plq in problem.row_loss.plqs if plq.is_kink], rows.count is not None
    if is_sample or not kinks:
        sampling_error = iterate.model.slope * np.sqrt(problem.scaling.k / rows.n)
        return sampling_error / 2 if is_sample else sampling_error / 20
    # Rows on the light side of a lopsided kink are few, so that side sets what a band can absorb.
    balance = min(2 * np.sqrt(max(kink.hi, 0) * max(-kink.lo, 0)) / (kink.hi - kink.lo) or 1.0 for kink in kinks)
    absorbed = max(kink.hi - kink.lo for kink in kinks) * Screening.of(problem).count / rows.n
    return (BAND_SHARE if problem.survey.even else UNEVEN_BAND_SHARE * balance) * absorbed


def bfgs(H: Array, s: Array, change: Array) -> Array:
    """The update for a step s and the gradient's change; or those of a stack."""
    Hs = times(H, s)
    predicted = np.vecdot(s, Hs)[..., None]
    change = np.where(np.vecdot(change, s)[..., None] > LEAST_SECANT * predicted, change, LEAST_SECANT * Hs)
    gained = change[..., None] * (change / np.vecdot(change, s)[..., None])[..., None, :]
    return np.where(predicted[..., None] > 0, H + gained - Hs[..., None] * (Hs / predicted)[..., None, :], H)


def _first_hessian(iterate: Iterate, last: Array | None, finishes: bool) -> Array:
    """Along a path, the last fit's Hessian serves while the start is near; else an exact one pays for itself."""
    if last is not None and iterate.gap < NEAR_START:
        return last
    return sampled_hessian(iterate, exact=finishes and last is not None and not iterate.problem.survey.rows.lazy)


def sampled_hessian(iterate: Iterate, exact: bool = False) -> Array:
    """With each sharp bend spread over the rows nearest to it."""
    problem, theta, scale, loss = iterate.problem, iterate.theta, iterate.scale, iterate.problem.row_loss
    exact |= problem.survey.sample.n < ROWS_A_COLUMN * len(theta) and not (loss.has_kinks or problem.options.rough)
    widths = [_width(iterate, plq.knot) for plq in problem.pilot_loss.plqs]
    margin, whiten = scale.median / 100 + scale.noise, problem.whiten

    def curvature(loss: RowLoss, r: Array) -> Array:
        h = loss.smoothed_curves(r, margin).curvature if loss.curves else np.zeros(len(r))
        for plq, width in zip(loss.plqs, widths, strict=True):
            if not plq.is_kink and plq.smoothing * (plq.hi - plq.lo) > width:
                h += plq.curvature(plq.slope(r))
            else:
                h += np.where(np.abs(plq.distance(r)) <= width, (plq.hi - plq.lo) / (2 * width), 0.0)
        return h

    blend = KINKED_BLEND if loss.has_kinks else EXACT_BLEND if exact else SAMPLED_BLEND
    mean = curvature(problem.pilot_loss, scale.r).mean() or EXACT_BLEND * iterate.model.slope / scale.spread

    def gram(block: Block) -> Array:
        own = curvature(loss.on(block.tags), block.residuals(theta))
        return block.gram(block.weigh((1 - blend) * own + blend * mean), whiten)

    return problem.mean_gram((problem.survey.rows if exact else problem.survey.sample).sum(gram))


def _width(iterate: Iterate, knot: Any) -> float:
    """The distance from the knot that holds a quarter of the rows, or fewer if the knot is in a tail."""
    scale = iterate.scale
    tail = min(np.count_nonzero(scale.r <= knot), np.count_nonzero(scale.r >= knot))
    count = min(max(int(tail) // 2, 2 * len(iterate.theta)), len(scale.r) - 1)
    width = np.partition(np.abs(scale.r - knot), count)[count]
    return max(width, scale.median / 10) + scale.noise  # ties on the knot would make it 0
