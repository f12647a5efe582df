"""Tied data puts thousands of identical rows on a kink. A backend needs each only once."""

from collections.abc import Callable

import numpy as np

from lossform.data.arrays import Array
from lossform.solve.request import Request


def merge_ties(request: Request) -> tuple[Request, Callable[[Array], Array]]:
    """The request with identical rows added up, and the function that shares their duals out again."""
    program = request.program
    m, k = program.A.shape
    if (
        m < 2000
        or program.cones
        or not isinstance(program.A, np.ndarray)
        or len(np.unique(program.b[:: m // 1000])) > 900
    ):
        return request, lambda u: u
    width = program.hi - program.lo
    boxed = (width > 0) & (width < np.inf)
    mix = np.random.default_rng(0).uniform(1, 2, k + 2)
    key = program.A @ mix[:k] + program.b + mix[k] * program.lo / width + mix[k + 1] * program.soft * width
    _, first, group = np.unique(np.where(boxed, key, 1e9 + np.arange(m)), return_index=True, return_inverse=True)
    share = np.where(boxed, width / np.bincount(group, width)[group], 1.0)
    lo, hi, u = (np.bincount(group, values) for values in (program.lo, program.hi, request.u))
    merged = program._replace(A=program.A[first], b=program.b[first], lo=lo, hi=hi, soft=(program.soft * share)[first])
    yardstick = request.yardstick._replace(size=request.yardstick.size[first])

    def share_out(u: Array) -> Array:
        return np.where((u >= hi)[group], program.hi, np.where((u <= lo)[group], program.lo, u[group] * share))

    return request._replace(program=merged, u=u, yardstick=yardstick), share_out
