"""Standardised coordinates. A step z, in the units of y, moves the user's variables by M·z."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix, dense, row_max
from lossform.data.rows import Block
from lossform.data.survey import Survey
from lossform.solve.side import Side
from lossform.terms.program import Program


@dataclass(frozen=True, eq=False)
class Frame:
    side: Side
    T: Array  # θ moves by T·z
    seen: Array  # T without what X cannot see, so that rounding cannot pass for signal
    M: Matrix  # T, then the scales of the side's own variables
    reach: Array  # the expected size of each entry of θ
    row_factors: Array
    program: Program  # the side in z, with rows of size 1 and the objective as a mean
    mass: Array  # mean|z-column|
    blur: Array  # mean|z-column|·|θ-column|: how rounding in the residuals reaches the gradient
    magnitude: Array  # mean|θ-column|

    @classmethod
    def of(cls, survey: Survey, side: Side, reach: Array, cap: float, pull: float) -> "Frame":
        """`cap` bounds the size of coefficients; `pull` is the loss's typical slope, or 0 if unknown."""
        spread, weight, given = survey.levels[1], survey.rows.weight, side.program
        T, seen = _basis(survey, side, cap, pull)
        sums = survey.pilot.total(lambda block: _absolute_moments(block, seen), sum) / survey.pilot.weight
        M, factors, program = T, given.b, Program.empty(T.shape[1])
        if side.parts:
            scales = _own_scales(given, T, spread)
            M = sparse.block_diag([T, sparse.diags_array(scales)], format="csr") if len(scales) else T
            M = dense(M) if isinstance(given.A, np.ndarray) else M
            program = given.substituted(M)
            sizes = program.by_cone(row_max(program.A))
            factors = 1 / np.where(sizes > 0, sizes, np.abs(given.b) / spread + (given.b == 0))
            program = program.with_rows_scaled(factors).in_units(1.0, weight)
            own = given.integer - len(T)
            program = program._replace(integer=own + T.shape[1], grain=1 / scales[own])
        reach = np.append(spread, reach)
        return cls(side, T, seen, M, reach, factors, program, sums[:-1, 0], sums[:-1], sums[-1])

    @cached_property
    def row_floor(self) -> Array:
        """A size for side rows whose own terms vanish: a thousandth of their smallest expected term."""
        given, d = self.side.program, len(self.T)
        reach = np.append(self.reach, self.reach[0] * self.M[d:, self.T.shape[1] :].diagonal())
        entries = sparse.coo_array(given.A) if sparse.issparse(given.A) else None
        if entries is None:
            least = np.where(given.A != 0, np.abs(given.A) * reach, np.inf).min(axis=1)
        else:
            least = np.full(len(given.b), np.inf)
            np.minimum.at(least, entries.row, np.where(entries.data, np.abs(entries.data) * reach[entries.col], np.inf))
        return 1e-3 * np.where(least < np.inf, least, self.reach[0] / self.row_factors)

    @cached_property
    def _singles(self) -> tuple[Array, Array, Array]:
        return singles(self.side.program, len(self.T))

    def moved(self, x: Array, z: Array, u: Array) -> Array:
        """x after the step z, with zeros and bounds made exact. `u` holds the side's duals."""
        x = x + self.M @ z[: self.M.shape[1]]
        theta = x[: len(self.T)]
        theta[np.abs(theta) <= 1e-14 * self.reach] = 0.0
        if len(u):
            rows = self._singles[0]
            held = (u[rows] > self.program.lo[rows]) & (u[rows] < self.program.hi[rows])
            held &= ~self._in_cone[rows]
            snap(theta, self.side.program, self._singles, self.reach, np.where(held, 1e-7, 1e-12))
        return x

    @cached_property
    def _in_cone(self) -> Array:
        return in_cone(self.program)


def in_cone(program: Program) -> Array:
    mask = np.zeros(len(program.b), dtype=bool)
    for group in program.cones:
        mask[group.rows] = True
    return mask


def singles(program: Program, d: int) -> tuple[Array, Array, Array]:
    """The rows that involve one entry of θ and nothing else: their numbers, that entry, and its factor."""
    rows = np.flatnonzero((program.A != 0).sum(axis=1) == 1)
    A = program.A[rows]
    columns = (A != 0) @ np.arange(A.shape[1])
    inside = columns < d
    return rows[inside], columns[inside], A.sum(axis=1)[inside]


def snap(theta: Array, program: Program, found: tuple[Array, Array, Array], reach: Array, within: Array | float) -> None:
    """Put entries of θ on a kink or bound that they nearly touch, then back inside their bounds."""
    rows, columns, factors = found
    targets = program.b[rows] / factors + 0.0
    close = np.abs(theta[columns] - targets) <= within * (reach[columns] + np.abs(targets))
    theta[columns[close]] = targets[close]
    r = (targets - theta[columns]) * factors
    broken = (np.where(r > 0, program.hi[rows], -program.lo[rows]) == np.inf) & (r != 0) & ~in_cone(program)[rows]
    theta[columns[broken]] = targets[broken]


def _basis(survey: Survey, side: Side, cap: float, pull: float) -> tuple[Array, Array]:
    """T whitens the data, unless a penalty or the cap holds some direction harder than the data does."""
    shape, d = survey.shape, len(survey.origin)
    if not side.parts:
        T = shape.whiten if shape.whiten.shape[1] else np.zeros((d, 1))
        return T, T
    spread, program = survey.levels[1], side.program
    hold = np.append(0.0, np.full(d - 1, spread / cap))
    if pull:
        force = pull * survey.rows.weight
        hold += np.sqrt(program.P.diagonal()[:d] * spread / force) + (program.heights() @ abs(program.A))[:d] / force
    T = np.column_stack([shape.whiten, shape.null])
    if np.square(T * hold[:, None]).sum(axis=0).max() < 10:
        return T, np.column_stack([shape.whiten, 0 * shape.null])
    first = d - len(shape.root)
    T = np.zeros_like(T)
    T[first:] = np.linalg.inv(np.linalg.qr(np.vstack([shape.root, np.diag(hold[first:])]), mode="r"))
    return T, T - shape.null @ (shape.root[shape.whiten.shape[1] :] @ T[first:])


def _own_scales(program: Program, T: Array, spread: float) -> Array:
    """Scale each of the side's own variables to balance the rows that tie it to variables of known scale."""
    d = len(T)
    if len(program.c) == d:
        return np.empty(0)
    own = abs(program.A[:, d:])
    inverse = 1 / np.where(own > 0, own, np.inf) if isinstance(own, np.ndarray) else _reciprocal(own)
    sizes, scales = program.by_cone(row_max(program.A[:, :d] @ T)), np.zeros(own.shape[1])
    for seed in (0.0, np.abs(program.b) / spread):
        sizes = np.where(sizes > 0, sizes, seed)
        while (new := (scales == 0) * row_max(inverse.T * sizes)).any():
            scales += new
            sizes = np.where(sizes > 0, sizes, program.by_cone(row_max(own * scales)))
    return np.where(scales > 0, scales, 1 / spread)


def _reciprocal(A: Matrix) -> Matrix:
    A = A.copy()
    A.eliminate_zeros()
    A.data = 1 / A.data
    return A


def _absolute_moments(block: Block, T: Array) -> Array:
    """|[Z·T, 1]|ᵀ·W·|Z| for the design Z."""
    left = np.ones((len(block.y), T.shape[1] + 1))
    np.abs(block.project(T), out=left[:, :-1])
    if block.w is not None:
        left *= block.w[:, None]
    return np.column_stack([np.ones(len(left)) @ left, left.T @ abs(block.X)])
