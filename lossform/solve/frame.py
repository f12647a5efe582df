"""Standardised coordinates. A step z, in the units of y, moves the user's variables by M·z."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from lossform.data.arrays import Array, Matrix, dense, row_max
from lossform.data.rows import Block
from lossform.data.survey import Survey
from lossform.solve.side import Side
from lossform.solve.snapping import Snapper
from lossform.terms.program import Program


@dataclass(frozen=True, eq=False)
class Frame:
    side: Side
    T: Array  # θ moves by T·z
    seen: Array  # T without what X cannot see, so that rounding cannot pass for signal
    M: Matrix  # T, then the scales of the side's own variables
    reach: Array  # the expected size of each entry of x
    row_factors: Array
    program: Program  # the side in z, with rows of size 1 and the objective as a mean
    mass: Array  # mean|z-column|
    blur: Array  # mean|z-column|·|θ-column|: how rounding in the residuals reaches the gradient
    magnitude: Array  # mean|θ-column|
    whitened: Array  # the z that moves the fit along each of the data's whitened directions
    links: Array | None = None  # if given, z must keep links·z = 0: see `lifted`

    @classmethod
    def of(cls, survey: Survey, side: Side, cap: Array | float, pull: float) -> "Frame":
        """`cap` bounds the size of coefficients; `pull` is the loss's typical slope, or 0 if unknown."""
        return cls._in_basis(survey, side, *_basis(survey, side, cap, pull))

    def lifted(self, survey: Survey) -> "Frame":
        """No one basis suits both the data and a side that ignores its units, so give each its own, and link them.

        In z = (v, φ), the data sees only the whitened v, and the side only φ, which is θ in units of its reach.
        """
        shape, (d, rank) = survey.shape, survey.shape.whiten.shape
        first = d - len(shape.root)
        T = np.column_stack([0 * shape.whiten, np.diag(self.reach[:d] / self.reach[0])[:, first:]])
        whitened = np.eye(T.shape[1], rank)
        frame = self._in_basis(survey, self.side, T, shape.whiten @ whitened.T, whitened)
        return replace(frame, links=whitened.T - shape.root[:rank] @ T[first:])

    @classmethod
    def _in_basis(cls, survey: Survey, side: Side, T: Array, seen: Array, whitened: Array) -> "Frame":
        spread, weight, given = survey.levels.spread, survey.rows.weight, side.program
        sums = survey.pilot.sum(lambda block: _absolute_moments(block, seen)) / survey.pilot.weight
        M, factors, program, scales = T, given.b, Program.empty(T.shape[1]), np.empty(0)
        if side.parts:
            d = len(T)
            scales = _balance(given, given.A[:, :d] @ T, given.A[:, d:], spread, 1 / spread)
            M = _block_diagonal(T, scales, isinstance(given.A, np.ndarray))
            program = given.substituted(M)
            if survey.shape.null.shape[1] > survey.shape.constant and isinstance(program.A, np.ndarray):
                _clear_null_rounding(program.A, given.A[:, :d], T, seen, survey.shape.spread)
            sizes = program.by_cone(row_max(program.A))
            factors = 1 / np.where(sizes > 0, sizes, given.by_cone(np.abs(given.b) / spread + (given.b == 0)))
            program = program.with_rows_scaled(factors).in_units(1.0, weight)
            own = given.integer - d
            program = program._replace(integer=own + T.shape[1], grain=1 / scales[own])
        reach = spread * np.concatenate([[1.0], np.minimum(row_max(T[1:]), 1 / survey.shape.spread), scales])
        return cls(side, T, seen, M, reach, factors, program, sums[:-1, 0], sums[:-1], sums[-1], whitened)

    @property
    def k(self) -> int:
        """The number of entries of z that move θ."""
        return self.T.shape[1]

    @cached_property
    def own_floor(self) -> Array:
        """A size for each row that has some of the side's own variables, should its terms nearly vanish."""
        return 1e-3 * abs(self.side.program.A[:, len(self.T) :]) @ self.reach[len(self.T) :]

    @cached_property
    def cancellation(self) -> Array:
        """The size of the terms that cancel when a gradient in θ, of slopes of size 1, is turned into z."""
        return self.magnitude @ np.abs(self.seen) + (self.mass == 0)

    @cached_property
    def snapper(self) -> Snapper:
        return Snapper(self.side.program, len(self.T))

    def moved(self, x: Array, z: Array, u: Array | None = None) -> Array:
        """x after the step z. Given the side's duals there, zeros and bounds are made exact."""
        z = z[: self.M.shape[1]]
        new, terms = x + self.M @ z, np.abs(x) + abs(self.M) @ np.abs(z)
        new[np.abs(new) <= 1e-14 * terms] = 0.0  # only rounding is left
        if u is not None and len(u):
            program = self.program
            inside = (u > program.lo) & (u < program.hi)
            # A lifted step is exact to its own rounding, however small it is.
            reach = self.reach if self.links is None else 1e-5 * terms + 1e-35 * self.reach
            self.snapper.snap(new, inside & (program.by_cone(np.abs(u)) + program.heights() > 0), reach)
        return new


def _clear_null_rounding(A: Array, given: Array, T: Array, seen: Array, spread: Array) -> None:
    """A row that the data can see must not seem, through rounding, to depend on a null direction."""
    null = np.flatnonzero(~seen.any(axis=0) & (np.count_nonzero(T[1:], axis=0) > 1))
    noise = 1e-11 * np.abs(given) @ ((T[:, null] != 0) / np.append(1.0, spread)[:, None])
    A[:, null] *= np.abs(A[:, null]) > noise


def _block_diagonal(T: Array, scales: Array, is_dense: bool) -> Matrix:
    if not is_dense:
        return sparse.block_diag([T, sparse.diags_array(scales)], format="csr")
    M = np.zeros((len(T) + len(scales), T.shape[1] + len(scales)))
    M[: len(T), : T.shape[1]], M[len(T) :, T.shape[1] :] = T, np.diag(scales)
    return M


def _basis(survey: Survey, side: Side, cap: Array | float, pull: float) -> tuple[Array, Array, Array]:
    """T whitens the data, unless a penalty or the cap holds some direction harder than the data does."""
    shape, (d, rank) = survey.shape, survey.shape.whiten.shape
    if not side.parts:
        T = shape.whiten if rank else np.zeros((d, 1))
        return T, T, np.eye(T.shape[1], rank)
    spread, program = survey.levels.spread, side.program
    if shape.constant:  # the data gives these columns no unit, so the side's rows must
        A, others = program.A[:, :d], np.column_stack([shape.whiten, shape.null[:, : -shape.constant]])
        shape = shape.rescaled(_balance(program, A @ others, A @ shape.null[:, -shape.constant :], spread, 1.0))
    hold = np.append(0.0, np.full(d - 1, spread / cap))
    if pull:
        force = pull * survey.rows.weight
        hold += np.sqrt(program.P.diagonal()[:d] * spread / force) + (program.heights() @ abs(program.A))[:d] / force
    first = d - len(shape.root)
    if side.has_loss and d > max(2 * rank, 100) and shape.inflation < 100:  # whitening would only fill the side's rows
        T = np.diag(1 / np.hypot(np.append(1.0, shape.spread), hold))
        T[0, 1:] = 0.0 if first else -shape.root[0, 1:] * T.diagonal()[1:]  # centred
        return T[:, first:], T[:, first:], linalg.solve_triangular(T[first:, first:], shape.whiten[first:])
    holds = np.vstack([np.diag(hold), *_balls(program, d, spread)])
    T = np.column_stack([shape.whiten, shape.null])
    if np.square(T * hold[:, None]).sum(axis=0).max() + np.square(holds[d:] @ T).sum(axis=0).max() < 10:
        return T, np.column_stack([shape.whiten, 0 * shape.null]), np.eye(T.shape[1], rank)
    T, root = np.zeros_like(T), np.linalg.qr(np.vstack([shape.root, holds[:, first:]]), mode="r")
    T[first:] = np.linalg.inv(root)
    return T, shape.seen(T), root @ shape.whiten[first:]


def _balls(program: Program, d: int, spread: float) -> Iterator[Array]:
    """For each constraint ‖Bθ − c‖ ≤ radius, B scaled so that a step of y's size reaches ten radii."""
    for kind, rows, _ in program.cones:
        for cone in rows[(program.b[rows[:, 0]] > 0) & (row_max(program.A[rows[:, 0]]) == 0) & (kind == "soc")]:
            if len(cone) <= 4 * d:
                yield dense(program.A[cone[1:], :d]) * (spread / program.b[cone[0]] / 10)


def _balance(program: Program, known: Matrix, own: Matrix, spread: float, default: float) -> Array:
    """Scales for the columns `own`, such that each balances the rows that tie it to the columns `known`."""
    if not own.shape[1]:
        return np.empty(0)
    own = abs(own)
    inverse = 1 / np.where(own > 0, own, np.inf) if isinstance(own, np.ndarray) else _reciprocal(own)
    sizes, scales = program.by_cone(row_max(known)), np.zeros(own.shape[1])
    for seed in (0.0, program.by_cone(np.abs(program.b)) / spread):
        sizes = np.where(sizes > 0, sizes, seed)
        while (new := (scales == 0) * row_max(inverse.T * sizes)).any():
            scales += new
            sizes = np.where(sizes > 0, sizes, program.by_cone(row_max(own * scales)))
    return np.where(scales > 0, scales, default)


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
