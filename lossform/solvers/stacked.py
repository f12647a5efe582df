"""A stack of small programs, solved together by the methods that solve one."""

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array
from lossform.result import Effort
from lossform.solvers import dispatch
from lossform.solvers.interface import Options, Request
from lossform.solvers.interior_point import interior_points
from lossform.solvers.native import FEW_KINKS, Guess, active_set
from lossform.solvers.normal import StackedSystem
from lossform.terms.program import Program

EXACT, ROUGH = 1e-8, 1e-4  # by which μ shrinks: to show the active set; or for a starting point
BLOCK_NUMBERS = 150_000  # entries in one block-diagonal program


def solve_stack(stack: Program, u: Array, options: Options) -> Guess:
    """Newton's method where it settles, and else the interior-point method first. A failure may give anything."""
    if stack.cones:
        return _block_by_block(stack, options)
    is_kink = stack.smoothing[0] == 0
    bends = stack.has_quadratic or not is_kink.all()
    guess = Guess(np.zeros(stack.c.shape), u.copy(), np.zeros(len(u), dtype=bool), 0)
    if bends and np.count_nonzero(is_kink) <= FEW_KINKS * stack.c.shape[1]:
        guess = _newton(stack, guess.z, u)
    if len(hard := np.flatnonzero(~guess.has_settled)):
        rest = stack if len(hard) == len(u) else stack.mapped(lambda values: values[hard])
        z, duals, iterations = interior_points(rest, ROUGH if options.rough else EXACT, options)
        if not options.rough:
            exact = _newton(rest, z, duals)
            z, duals = (
                np.where(exact.has_settled[:, None], exact.z, z),
                np.where(exact.has_settled[:, None], exact.u, duals),
            )
        guess.z[hard], guess.u[hard] = z, duals
        guess = guess._replace(steps=guess.steps + iterations)
    return guess


def _newton(stack: Program, z: Array, u: Array) -> Guess:
    """From z. A row is held on its kink by a penalty, whose error a second run removes."""
    system = StackedSystem(stack.P, stack.A)
    found = active_set(stack.centred(z) if z.any() else stack, system, u)
    z = z + found.z
    if not (found.has_settled.any() and (stack.smoothing[0] == 0).any()):
        return found._replace(z=z)
    again = active_set(stack.centred(z), system, found.u, most_steps=1)
    return Guess(z + again.z, again.u, found.has_settled & again.has_settled, found.steps + 1)


def _block_by_block(stack: Program, options: Options) -> Guess:
    """With cones, many programs at a time make one block-diagonal program."""
    count, m, k = stack.A.shape
    z, u, size = np.full((count, k), np.nan), np.zeros((count, m)), max(BLOCK_NUMBERS // ((m + k) * k), 1)
    for first in range(0, count, size):
        part = slice(first, first + size)
        request = Request.of(_block_diagonal(stack.mapped(lambda values, part=part: values[part])), options)  # type: ignore[misc]
        for answer in dispatch.answers(request, Effort()):
            if answer.z is not None and answer.error < ROUGH:
                z[part], u[part] = answer.z.reshape(-1, k), answer.u.reshape(-1, m)
                break
        if options.expired:
            break
    return Guess(z, u, np.isfinite(z).all(axis=1), 0)


def _block_diagonal(stack: Program) -> Program:
    count, m, _ = stack.A.shape
    cones = tuple(
        group._replace(
            rows=(group.rows + m * np.arange(count)[:, None, None]).reshape(-1, group.rows.shape[1]),
            alpha=None if group.alpha is None else np.tile(group.alpha, count),
        )
        for group in stack.cones
    )
    return stack.mapped(lambda values: values.ravel() if values.ndim == 2 else _diagonal(values))._replace(cones=cones)


def _diagonal(blocks: Array) -> Array:
    count, m, k = blocks.shape
    if count == 1:
        return blocks[0]
    which, i, j = blocks.nonzero()
    return sparse.csr_array((blocks[which, i, j], (which * m + i, which * k + j)), shape=(count * m, count * k))
