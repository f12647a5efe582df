"""The exact median of |r| over all rows. A pass collects only the values in a window around the sample's median."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lossform.data.arrays import Array, weighted_median
from lossform.data.rows import Block
from lossform.data.survey import is_small
from lossform.reductions.rows.iterate import EXACT_FIT, Iterate
from lossform.reductions.rows.scaled import ScaledProblem
from lossform.reductions.rows.screening import Screening

STANDARD_ERRORS = 4.0  # of the sample's median, on each side
NEXT_MOVES, WIDEST = 5, 0.05  # a following window holds this many moves like the last, and at most this share of s


def window(problem: ScaledProblem, x: Array, width: float = STANDARD_ERRORS) -> tuple[float, float]:
    """The range of |r| within `width` standard errors of the sample's median."""
    rows, sample = problem.survey.rows, problem.survey.sample
    share = width / np.sqrt(sample.n)
    if share >= 1 or is_small(rows):
        return 0.0, np.inf
    sizes = np.abs(sample.rowwise(lambda block: block.residuals(x[: rows.p + 1])))
    weights = None if problem.survey.even and rows.w is None else sample.w
    extra = share * (sample.n if weights is None else sample.weight)
    low, high = weighted_median(sizes, weights, below=extra), weighted_median(sizes, weights, above=extra)
    return (0.0 if np.isnan(low) else low), (np.inf if np.isnan(high) else high)


def exact_median(iterate: Iterate, is_enough: Callable[[float, float], bool] = lambda median, blur: False) -> float:
    """If the window missed it, a wider one is tried. If it was blurred by pooling, a narrower one is."""
    median, blur, width = iterate.median(), iterate.sums.blur, STANDARD_ERRORS
    while np.isnan(median):
        median, blur = _median_within(iterate, window(iterate.problem, iterate.x, width))
        width *= 4
    while blur > iterate.problem.options.tol / 10 * median and not is_enough(median, blur):
        finer, less = _median_within(iterate, (median - blur, median + 2 * blur))
        if not (finer >= 0 and less < blur):  # it lies in a gap between two clusters
            break
        median, blur = finer, less
    return median


def _median_within(iterate: Iterate, ends: tuple[float, float]) -> tuple[float, float]:
    again = Screening.of(replace(iterate.problem, window=ends)).gradient_pass(iterate.point.without_rows())
    assert again is not None
    return again.median(), again.sums.blur


def following_median(iterate: Iterate) -> Iterate:
    """The iterate with its loss moved to the median's scale, and its gradient corrected by what the sample shows.

    It is returned as it is if the scale already fits.
    """
    old = iterate.problem
    median = exact_median(iterate, lambda median, blur: blur < abs(median - old.median) / 10)
    if abs(median - old.median) <= old.options.tol * old.median:
        return iterate
    median = max(median, EXACT_FIT * iterate.scale.noise)
    radius = min(NEXT_MOVES * max(abs(median - old.median), iterate.gap * median), WIDEST * median)
    new = old.at_scale(median, (median - radius, median + radius))

    def change(block: Block) -> Array:
        r = block.residuals(iterate.theta)
        return block.moment(block.weigh(old.row_loss.slopes(r) - new.row_loss.slopes(r)))

    sample = old.survey.sample
    return iterate._replace(problem=new).with_gradient_added(sample.sum(change) @ old.scaling.seen / sample.weight)
