"""A tight fit to a minority of the rows, where the best fit to half of them has only averaged over clutter.

Such a fit is judged a contrario (Moisan and Stival, 2004): it counts only if the clutter around it is not expected
to crowd so many rows into so thin a band by chance, in any of the ways in which one could look.
"""

from functools import partial

import numpy as np
from scipy.special import betaln

from lossform.data.arrays import Array
from lossform.subsets.breakdown import Trimmed
from lossform.subsets.inliers import CUTOFF, Reweighted, reweighted
from lossform.subsets.search import Search, Stage

LEAST_SHARE = 0.1  # of the rows, that the search looks for
MOST_SUBSETS = 4000  # enough to draw a clean one at 30% inliers with six coefficients, or at 10% with three
FEW_SUBSETS = 200  # where each is a constrained fit, or so large that hardly any could be clean
MOST_RANK = 9
LEAST_ROWS = 10  # for each coefficient; among fewer, no minority could be told from chance
SURVIVORS = 8  # the candidates that are concentrated
TIGHTER = 3.0  # than the majority's scale, so that the maximum of a heavy-tailed error does not count
AROUND = 4.0  # the clutter's density is measured out to this many times the band's width


def tight_minority(search: Search, screen: Stage, stage: Stage, majority: Reweighted) -> Reweighted | None:
    """The tightest fit that lies among the majority's inliers and is no accident, if there is one."""
    rank, floor = search.batch.rank, max(search.floor(majority.z), _resolution(stage.y))
    if majority.scale < TIGHTER * floor or len(stage.y) < LEAST_ROWS * rank:
        return None
    is_cheap = rank <= MOST_RANK and search.batch.regulariser.is_empty
    count = min(int(5 / LEAST_SHARE**rank), MOST_SUBSETS if is_cheap else FEW_SUBSETS)
    z = np.concatenate([majority.z[None], search.candidates(count, rank)])
    z = z[np.argsort(_band(screen, z))[:SURVIVORS]]
    z = stage.improve(z, partial(Trimmed(LEAST_SHARE).weigh, w=stage.w), 5)
    bands = _band(stage, z)
    found = reweighted(stage, z[bands.argmin()], 2 * float(bands.min()), floor)  # a scale is found from above
    is_tighter = TIGHTER * found.scale < majority.scale
    is_among = stage.w @ (found.inliers & majority.inliers) > stage.w @ found.inliers * 2 / 3
    if not (is_tighter and is_among) or _is_pile(stage.y[found.inliers]):
        return None
    return found if _log_false_alarms(stage, found) < 0 else None


def _band(stage: Stage, z: Array) -> Array:
    """How far each candidate must reach to take in the least share of the rows, beside those that it was fitted to."""
    count = min(int(LEAST_SHARE * len(stage.y)) + stage.batch.rank, len(stage.y) - 1)
    return np.partition(np.abs(stage.residuals(z)), count, axis=1)[:, count]


def _log_false_alarms(stage: Stage, found: Reweighted) -> float:
    """log of (subsets × widths × the chance that k of the m rows around the band fall in it), or a bound on it."""
    n, rank, sizes = len(stage.y), stage.batch.rank, np.abs(stage.residuals(found.z[None])[0])
    k, m = (int(np.count_nonzero(sizes <= reach * CUTOFF * found.scale)) - rank for reach in (1.0, AROUND))
    if k <= m / AROUND:
        return np.inf
    chance = _log_choose(m, k) + k * np.log(1 / AROUND) + (m - k) * np.log(1 - 1 / AROUND) + np.log(m - k + 1)
    return _log_choose(n, rank) + np.log(n) + chance


def _log_choose(n: int, k: int) -> float:
    return float(-np.log(n + 1) - betaln(n - k + 1, k + 1))


def _resolution(y: Array) -> float:
    """The error of rounding y to its grid, if it is on one: rows of whole numbers line up exactly by accident."""
    gaps = np.diff(np.unique(y))
    return float(gaps.min() / 2) if 0 < len(gaps) < len(y) / 2 else 0.0


def _is_pile(y: Array) -> bool:
    """Whether most of these rows share one response, as those at a floor or a ceiling do."""
    return np.unique(y, return_counts=True)[1].max(initial=0) > len(y) / 2
