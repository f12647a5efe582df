"""Tied data puts thousands of identical rows on a kink. A solver needs each only once."""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.solvers.interface import Request
from lossform.terms.program import Program

MANY_ROWS = 2000  # fewer are solved faster than they are sorted
SAMPLED, MOSTLY_DISTINCT = 1000, 900  # residuals that are looked at first, and how many of them may differ


class Ties(NamedTuple):
    """The way back from merged rows."""

    given: Program
    merged: Program
    group: Array  # each given row's merged row
    share: Array  # of that row's dual

    def duals(self, u: Array) -> Array:
        at_top, at_bottom = (u >= self.merged.hi)[self.group], (u <= self.merged.lo)[self.group]
        return np.where(at_top, self.given.hi, np.where(at_bottom, self.given.lo, u[self.group] * self.share))


def merge_ties(request: Request) -> tuple[Request, Ties | None]:
    """The request with identical rows added up."""
    program = request.program
    m, k = program.A.shape
    if m < MANY_ROWS or program.cones or not program.is_dense:
        return request, None
    if len(np.unique(program.b[:: m // SAMPLED])) > MOSTLY_DISTINCT:
        return request, None
    width = program.hi - program.lo
    boxed = (width > 0) & (width < np.inf)
    mix = np.random.default_rng(0).uniform(1, 2, k + 2)
    hashes = program.A @ mix[:k] + program.b + mix[k] * program.lo / width + mix[k + 1] * program.smoothing * width
    apart = 2 * np.abs(hashes[boxed]).max(initial=1.0) + np.arange(m)  # constraints stay as they are
    _, first, group = np.unique(np.where(boxed, hashes, apart), return_index=True, return_inverse=True)
    share = np.where(boxed, width / np.bincount(group, width)[group], 1.0)
    lo, hi, u = (np.bincount(group, values) for values in (program.lo, program.hi, request.u))
    merged = program._replace(A=program.A[first], b=program.b[first], lo=lo, hi=hi)
    merged = merged._replace(smoothing=(program.smoothing * share)[first])
    normalisers = request.normalisers._replace(residual=request.normalisers.residual[first])
    return request._replace(program=merged, u=u, normalisers=normalisers), Ties(program, merged, group, share)
