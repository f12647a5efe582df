"""Whether a ray proves a program infeasible or unbounded. A solver's word for either is never enough.

Both take a program whose rows and columns have been scaled to entries near 1.
"""

import numpy as np

from lossform.data.arrays import Array
from lossform.terms.cones import infeasibility
from lossform.terms.program import Program

CANCELS = 1e-9  # a sum this small beside its terms is 0: the rays come from solves that are good to about 1e-11
CLEAR = 1e-7  # and one this large is not
NEAREST = 1e4  # a proof must rule out every point up to this size


def proves_infeasible(program: Program, u: Array) -> bool:
    """Farkas: valid duals u with Aᵀu = 0 and bᵀu > 0.

    Each variable's terms must cancel, since one that is only small could be outdone by a point far enough away.
    """
    leak, margin = np.abs(u @ program.A), u @ program.b
    cancels = (leak <= CANCELS * (program.by_cone(np.abs(u)) @ abs(program.A))).all()
    return bool(cancels and NEAREST * leak.max() < margin and margin > CLEAR / 10 * (np.abs(u) @ np.abs(program.b)))


def proves_unbounded(recession: Program, d: Array) -> bool:
    """A direction d, of size 1, that keeps the constraints of the recession program and lowers its objective."""
    r = -(recession.A @ d)
    terms = np.abs(recession.c) @ np.abs(d) + recession.largest_slopes() @ np.abs(r)
    return bool(infeasibility(recession, r).max(initial=0.0) < CANCELS / 10 and recession.value(d) < -CLEAR * terms)
