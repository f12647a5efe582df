"""The exact median of |r| over all rows. A pass collects only the values in a window around the sample's median."""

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


def exact_median(iterate: Iterate) -> float:
    """If the window missed it, a wider one is tried."""
    median, width = iterate.median(), STANDARD_ERRORS
    while np.isnan(median):
        wider = replace(iterate.problem, window=window(iterate.problem, iterate.x, width))
        again = Screening.of(wider).gradient_pass(iterate.point.without_rows())
        assert again is not None
        median, width = again.median(), 4 * width
    return median


def following_median(iterate: Iterate) -> Iterate:
    """The iterate with its loss moved to the median's scale, and its gradient corrected by what the sample shows.

    It is returned as it is if the scale already fits.
    """
    old, median = iterate.problem, exact_median(iterate)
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
