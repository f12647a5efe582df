"""What the two routes for wide data share: the way back from a fit to a few columns, or to combinations of them."""

import numpy as np
from scipy import linalg

from lossform.certificate.witness import RowDuals, Solution
from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import EPS, TINY, Array, row_max, with_ones
from lossform.data.rows import Block
from lossform.terms.cones import project
from lossform.terms.program import Program

BLURRED = 1e-10  # the rounding of the slopes, relative to their size, above which they are corrected
MOST_ROUNDINGS = 1e4  # by which a slope is corrected; more comes only from dependent rows
LEAST_TERM = 1e-8  # of the weakest penalty's pull on the data, with which an unpenalised column counts


def all_row_duals(solution: Solution) -> tuple[RowDuals, Array]:
    """With every row listed; and each row's whole dual."""
    data, listed, loss = solution.regulariser.data, solution.row_duals, solution.row_loss
    block, theta = data.rows.whole, solution.x[: solution.regulariser.d]
    of_loss, of_maximum = block.weigh(loss.slopes(block.residuals(theta))), np.zeros(data.rows.n)
    of_loss[block.weights == 0] = 0.0
    of_loss[listed.rows], of_maximum[listed.rows] = listed.of_loss, listed.of_maximum
    if not loss.is_piecewise_linear:
        of_loss = _corrected(solution, block, of_loss + block.weigh(of_maximum)) - block.weigh(of_maximum)
    duals = RowDuals(np.arange(data.rows.n), of_loss, of_maximum, np.empty((0, data.rows.n)))
    return duals, of_loss + block.weigh(of_maximum)


def _corrected(solution: Solution, block: Block, u: Array) -> Array:
    """Near an exact fit the slopes are mostly rounding, which would hide the penalty's choice of columns.
    So they get the least change that balances the regulariser."""
    regulariser, program, d = solution.regulariser, solution.regulariser.program, solution.regulariser.d
    theta = solution.x[:d]
    r, delta = block.residuals(theta), d * EPS * (np.abs(block.y) + abs(block.X) @ np.abs(theta[1:]) + abs(theta[0]))
    smooth = solution.row_loss.smooth_part
    room = block.weigh(smooth.slopes(r + delta) - smooth.slopes(r - delta))
    if room.sum() <= BLURRED * np.abs(u).sum():
        return u
    kept = np.where(np.abs(u) > room, u, 0.0)  # the others are only rounding, and are found afresh
    Z, first = with_ones(block.X), 0 if regulariser.declared.m.has_intercept else 1
    pull = (program.P @ solution.x + program.c - solution.duals @ program.A)[:d]
    norms = np.abs(Z).sum(axis=0) + TINY
    terms = (abs(program.P) @ np.abs(solution.x) + program.largest_slopes() @ abs(program.A))[:d] + np.abs(pull)
    terms += LEAST_TERM * norms * (terms / norms)[terms > 0].min(initial=1.0)
    B, wanted = ((Z * room[:, None]).T / terms[:, None])[first:], ((pull - kept @ Z) / terms)[first:]
    order = np.argsort(-row_max(B))
    shares = linalg.lstsq(B[order], wanted[order], check_finite=False, lapack_driver="gelsy", cond=TINY)[0]
    return kept + room * shares if np.abs(shares).max() <= MOST_ROUNDINGS else u


def separable_duals(regulariser: Regulariser, x: Array, moment: Array) -> tuple[Array, Array]:
    """The duals that best balance the data's Σ u·(1, x), and the gradient that is left.

    Each part of the regulariser acts on each coefficient through one row at most, so it can take its share in one
    projection. Bounds go first and groups last, which is the order in which that is exact.
    """
    program, parts = regulariser.program, regulariser.limits + regulariser.costs
    r = program.b - program.A @ x
    valid = _subdifferential(regulariser.stacked, r)
    u = _fixed_duals(valid, r, -program.c @ program.A.T)
    gradient = program.P @ x + program.c - u @ program.A
    gradient[: len(moment)] -= moment
    ends = np.cumsum([0, *(len(part.b) for part in parts)])
    for i in sorted(range(len(parts)), key=lambda i: bool(parts[i].cones)):
        rows = slice(ends[i], ends[i + 1])
        wanted = u.copy()
        wanted[rows] += program.A[rows] @ gradient
        change = (_nearest(valid, r, wanted) - u)[rows]
        u[rows] += change
        gradient -= change @ program.A[rows]
    (first, second), merged = regulariser.opposites, u.copy()
    merged[first], merged[second] = u[first] - u[second], 0.0
    return merged, gradient


def _subdifferential(program: Program, r: Array) -> Program:
    """With each box shrunk to the duals that are valid at these residuals."""
    fixed = np.where(r > 0, program.hi, program.lo)
    is_fixed = (r != 0) & np.isfinite(fixed)
    return program._replace(lo=np.where(is_fixed, fixed, program.lo), hi=np.where(is_fixed, fixed, program.hi))


def _fixed_duals(valid: Program, r: Array, costs: Array) -> Array:
    """The valid duals nearest to 0. The head of a group's cone carries that group's α."""
    u = project(valid._replace(cones=()), np.zeros(len(r)))
    for group in valid.cones:
        u[group.rows[:, 0]] = -costs[group.rows[:, 0]]
    return _nearest(valid, r, u)


def _nearest(valid: Program, r: Array, u: Array) -> Array:
    """A group's dual is α times its direction or, if the group is 0, anything no longer than α."""
    u = project(valid._replace(cones=()), u)
    for group in valid.cones:
        heads, tails = group.rows[:, :1], group.rows[:, 1:]
        alpha, length = -u[heads], np.linalg.norm(u[tails], axis=1, keepdims=True)
        inside = u[tails] * np.minimum(alpha / (length + TINY), 1.0)
        u[tails] = np.where(r[heads] > 0, alpha * r[tails] / (r[heads] + TINY), inside)
    return u
