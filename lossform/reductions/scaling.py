"""Standardised coordinates. A step z, in the units of y, moves the regulariser's variables x by M·z."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import Array, Matrix, dense, row_max, scale_rows
from lossform.data.rows import Block
from lossform.data.survey import Survey
from lossform.reductions.snapping import Snapper
from lossform.terms.program import Program

CANCELLED = 1e-14  # a sum this small beside its terms is only their rounding
NULL_ROUNDING = 1e-11  # the accuracy of a computed null direction
MILD = 10  # the squared size, in whitened coordinates, up to which a regulariser leaves the whitening as it is
BALL_RADII = 10  # a step of y's size may reach this many radii of a ball before the ball sets the scale
LONGEST_CHAIN = 30  # of rows through which a scale is passed on; the cones of a power need up to a dozen
LIFTED_ACCURACY, LIFTED_FLOOR = 1e-5, 1e-35  # a lifted step is exact to its own rounding, however small it is


class Basis(NamedTuple):
    T: Array  # θ moves by T·z
    seen: Array  # T without what X cannot see, so that rounding cannot pass for signal


@dataclass(frozen=True, eq=False)
class Scaling:
    regulariser: Regulariser
    T: Array
    seen: Array
    M: Matrix  # T, then the scales of the regulariser's own variables
    sizes: Array  # the expected size of each entry of x
    row_factors: Array
    program: Program  # the regulariser in z, with rows of size 1 and the objective as a mean over the data's rows
    column_norms: Array  # mean|column| of the design in z
    design_norms: Array  # and in θ
    cross_norms: Array  # mean|column in z|·|column in θ|: how rounding in the residuals reaches the gradient
    links: Array | None = None  # if given, z must keep links·z = 0: see `lifted`

    @classmethod
    def of(cls, survey: Survey, regulariser: Regulariser, cap: Array | float, slope: float) -> "Scaling":
        """`cap` bounds the size of the coefficients; `slope` is the loss's typical one, or 0 if unknown."""
        return cls._in_basis(survey, regulariser, _basis(survey, regulariser, cap, slope))

    def lifted(self, survey: Survey) -> "Scaling":
        """No one basis suits both the data and a regulariser that ignores its units, so give each its own.

        In z = (v, φ), the data sees only the whitened v, and the regulariser only φ, which is θ over its expected size.
        """
        shape, (d, rank) = survey.shape, survey.shape.whiten.shape
        first = d - len(shape.root)
        T = np.column_stack([0 * shape.whiten, np.diag(self.sizes[:d] / self.sizes[0])[:, first:]])
        picks_v = np.eye(rank, T.shape[1])
        scaling = self._in_basis(survey, self.regulariser, Basis(T, shape.whiten @ picks_v))
        return replace(scaling, links=picks_v - shape.root[:rank] @ T[first:])

    @classmethod
    def _in_basis(cls, survey: Survey, regulariser: Regulariser, basis: Basis) -> "Scaling":
        (T, seen), spread, given = basis, survey.levels.spread, regulariser.program
        M, factors, program, scales, d = T, given.b, Program.empty(T.shape[1]), np.empty(0), len(T)
        if not regulariser.is_empty:
            scales = balancing_scales(given, given.A[:, :d] @ T, given.A[:, d:], spread, 1 / spread)
            M = _block_diagonal(T, scales, given.is_dense)
            program = given.substituted(M)
            if survey.shape.null.shape[1] > survey.shape.constant and program.is_dense:
                _clear_null_rounding(program.A, given.A[:, :d], basis, survey.shape.spread)
            factors = row_factors(program, spread)
            program = program.with_rows_scaled(factors).in_units(1.0, survey.rows.weight)
            own = given.integer - d
            program = program._replace(integer=own + T.shape[1], grain=1 / scales[own])
        sizes = spread * np.concatenate([[1.0], np.minimum(row_max(T[1:]), 1 / survey.shape.spread), scales])
        moments = survey.pilot.sum(lambda block: _absolute_moments(block, seen)) / survey.pilot.weight
        return cls(regulariser, T, seen, M, sizes, factors, program, moments[:-1, 0], moments[-1], moments[:-1])

    @property
    def k(self) -> int:
        """The number of entries of z that move θ."""
        return self.T.shape[1]

    @cached_property
    def own_terms(self) -> Array:
        """The expected size of each row's terms in the regulariser's own variables."""
        return abs(self.regulariser.program.A[:, len(self.T) :]) @ self.sizes[len(self.T) :]

    @cached_property
    def cancellation(self) -> Array:
        """The size of the terms that cancel when a gradient in θ, of slopes of size 1, is turned into z."""
        return self.design_norms @ np.abs(self.seen) + np.where(self.column_norms == 0, 1.0, 0.0)

    @cached_property
    def snapper(self) -> Snapper:
        return Snapper(self.regulariser.program, len(self.T))

    def moved(self, x: Array, z: Array, u: Array | None = None) -> Array:
        """x after the step z. Given the regulariser's duals there, zeros and bounds are made exact."""
        z = z[: self.M.shape[1]]
        new, terms = x + self.M @ z, np.abs(x) + abs(self.M) @ np.abs(z)
        new[np.abs(new) <= CANCELLED * terms] = 0.0
        if u is not None and len(u):
            sizes = self.sizes if self.links is None else LIFTED_ACCURACY * terms + LIFTED_FLOOR * self.sizes
            self.snapper.snap(new, held_rows(self.program, u), sizes)
        return new


def held_rows(program: Program, u: Array) -> Array:
    """Which rows their duals put on a kink or a bound."""
    is_inside = (u > program.lo) & (u < program.hi) & (program.smoothing == 0)
    return is_inside & (program.by_cone(np.abs(u)) + program.largest_slopes() > 0)


def row_factors(program: Program, spread: float) -> Array:
    """They bring each row's largest entry to 1; in a row of zeros, its constant to y's spread."""
    largest, constant = program.by_cone(row_max(program.A)), program.by_cone(np.abs(program.b)) / spread
    return 1 / np.where(largest > 0, largest, np.where(constant > 0, constant, 1.0))


def balancing_scales(program: Program, known: Matrix, own: Matrix, spread: float, default: float) -> Array:
    """Scales for the columns `own`, such that each balances the rows that tie it to the columns `known`."""
    if not own.shape[1]:
        return np.empty(0)
    own = abs(own)
    inverse = 1 / np.where(own > 0, own, np.inf) if isinstance(own, np.ndarray) else _reciprocal(own)
    row_sizes, scales = program.by_cone(row_max(known)), np.zeros(own.shape[1])
    for seed in (0.0, program.by_cone(np.abs(program.b)) / spread):  # constants count only where nothing else does
        row_sizes = np.where(row_sizes > 0, row_sizes, seed)
        for _ in range(LONGEST_CHAIN):
            if not (found := np.where(scales == 0, row_max(scale_rows(inverse, row_sizes).T), 0.0)).any():
                break
            scales += found
            row_sizes = np.where(row_sizes > 0, row_sizes, program.by_cone(row_max(own * scales)))
    return np.where(scales > 0, scales, default)


def _basis(survey: Survey, regulariser: Regulariser, cap: Array | float, slope: float) -> Basis:
    """T whitens the data, unless a penalty or the cap holds some direction harder than the data does."""
    shape, (d, rank) = survey.shape, survey.shape.whiten.shape
    if regulariser.is_empty:
        T = shape.whiten if rank else np.zeros((d, 1))
        return Basis(T, T)
    spread, program, first = survey.levels.spread, regulariser.program, d - len(shape.root)
    if shape.constant:  # the data gives these columns no unit, so the regulariser's rows must
        A, others = program.A[:, :d], np.column_stack([shape.whiten, shape.null[:, : -shape.constant]])
        shape = shape.rescaled(balancing_scales(program, A @ others, A @ shape.null[:, -shape.constant :], spread, 1.0))

    # How hard each coefficient is held, as the norm of a column of data that would hold it as hard.
    hold = np.append(0.0, np.full(d - 1, spread / cap))
    if slope:
        gradient = slope * survey.rows.weight
        hold += np.sqrt(program.P.diagonal()[:d] * spread / gradient)
        hold += (program.largest_slopes() @ abs(program.A))[:d] / gradient
    if regulariser.has_loss and d > max(2 * rank, 100) and shape.inflation < 100:  # whitening would only fill rows
        T = np.diag(1 / np.hypot(np.append(1.0, shape.spread), hold))
        T[0, 1:] = 0.0 if first else -shape.root[0, 1:] * T.diagonal()[1:]  # centred
        return Basis(T[:, first:], T[:, first:])
    balls = np.vstack([np.empty((0, d)), *_balls(program, d, spread)])
    T = np.column_stack([shape.whiten, shape.null])
    if np.square(T * hold[:, None]).sum(axis=0).max() + np.square(balls @ T).sum(axis=0).max() < MILD:
        return Basis(T, np.column_stack([shape.whiten, 0 * shape.null]))
    root = np.linalg.qr(np.vstack([shape.root, np.diag(hold)[:, first:], balls[:, first:]]), mode="r")
    T = np.zeros_like(T)
    T[first:] = np.linalg.inv(root)
    return Basis(T, shape.seen(T))


def _balls(program: Program, d: int, spread: float) -> Iterator[Array]:
    """For each constraint ‖Bθ − c‖ ≤ radius with about as many rows as θ has entries, B in the radius's units."""
    for group in program.cones:
        heads = group.rows[:, 0]
        if group.kind == "soc" and group.rows.shape[1] <= 4 * d:
            for cone in group.rows[(program.b[heads] > 0) & (row_max(program.A[heads]) == 0)]:
                yield dense(program.A[cone[1:], :d]) * (spread / program.b[cone[0]] / BALL_RADII)


def _clear_null_rounding(A: Array, given: Array, basis: Basis, spread: Array) -> None:
    """A row that the data can see must not seem, through rounding, to depend on a null direction."""
    null = np.flatnonzero(~basis.seen.any(axis=0) & (np.count_nonzero(basis.T[1:], axis=0) > 1))
    entries = np.where(basis.T[:, null] != 0, 1 / np.append(1.0, spread)[:, None], 0.0)
    A[:, null] = np.where(np.abs(A[:, null]) > NULL_ROUNDING * np.abs(given) @ entries, A[:, null], 0.0)


def _block_diagonal(T: Array, scales: Array, is_dense: bool) -> Matrix:
    if not is_dense:
        return sparse.block_diag([T, sparse.diags_array(scales)], format="csr")
    M = np.zeros((len(T) + len(scales), T.shape[1] + len(scales)))
    M[: len(T), : T.shape[1]], M[len(T) :, T.shape[1] :] = T, np.diag(scales)
    return M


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
