"""The last resort: a slow interior-point method that no choice of units can mislead.

Each finite end of a dual's box, and each cone, has a slack s = sign·(u − end) and a multiplier λ. The path

    Pz + c + μz = Aᵀu,   b − Az − (smoothing + μ·hard)·u + Σ sign·λ = 0,   s∘λ = μ

exists for every μ > 0, starts near z = 0, and leads to a solution that is no further out than it must be.
Terms of very different sizes each take effect as μ passes their own, so it is followed to the very end.
"""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np
from scipy import linalg

from lossform.data.arrays import TINY, Array, row_max
from lossform.solvers.barrier import Barrier, barriers
from lossform.solvers.interface import Answer
from lossform.terms.program import Program

MAX_STEPS, PATH_STEPS = 5000, 1000  # in all, and on one path
PATIENCE, LATE_PATIENCE = 100, 20  # steps that may pass without a fall in μ
LARGEST_UNIT = 1e60
VANISHING = 1e3  # times √μ: a slack below this goes to 0 with μ, and one above it stays
LAST_MU = 1e-100
GOOD_MU = 1e-20  # a path that is lost in rounding errors below this is worth checking
SHRINKS = np.array([1e-6, 1e-4, 1e-3, 1e-2, 0.03, 0.1, 0.2, 0.35, 0.5, 0.7, 0.85, 1.0])  # of μ, in one step
FAR = 10  # beyond this, z or a constraint's dual is held back by μ, and the path bends too sharply to follow
RESOLUTION = 1e-14  # a residual this small beside its own terms is taken as 0


def follow_path(program: Program, noise: Array, deadline: float) -> Answer:
    """For a native program. `noise` is the error of b.

    Whenever the path leads far, it starts again with larger units for what went there.
    """
    A, hard, steps = program.A, _is_hard(program), 0
    needed = row_max(A * (program.c / (np.square(A).sum(axis=0) + TINY)))  # the duals that would balance c
    rows, columns = program.by_cone(np.maximum(needed * hard, 1.0)), np.ones(len(program.c))
    while steps < MAX_STEPS and max(rows.max(), columns.max()) < LARGEST_UNIT and perf_counter() < deadline:
        path = Path(program.with_rows_scaled(rows).substituted(np.diag(columns)), noise * rows)
        while path.mu > LAST_MU and not path.is_far and perf_counter() < deadline and path.advance():
            pass
        duals, steps = program.by_cone(np.abs(path.u) * hard), steps + path.steps
        units, size = (rows, duals) if duals.max() > FAR / 3 else (columns, np.abs(path.z))
        if path.mu < GOOD_MU and not path.is_far:
            return Answer(path.last.z * columns, path.last.u * rows, "optimal", steps)
        if not FAR / 3 < size.max() < np.inf:
            break
        units *= np.where(size > FAR / 3, 100 * size, 1.0)
    return Answer(None, 0 * rows, "solver_error", steps)


class OnPath(NamedTuple):
    z: Array
    u: Array


class Path:
    """A point near the path, at `mu`. `last` holds z and the duals from when it was last on the path."""

    def __init__(self, program: Program, noise: Array) -> None:
        P, c, A, b, lo, hi = program.P, program.c, program.A, program.b, program.lo, program.hi
        self.program, self.noise, self.hard, self.root = program, noise, _is_hard(program), _root(P)
        inset = np.minimum((hi - lo) / 2, 1.0)
        self.z, self.u = np.zeros(len(c)), np.clip(0.0, lo + inset, hi - inset)
        for group in program.cones:
            self.u[group.rows[:, 0]] = -1.0
        self.mu = 100 * max(np.abs(b).max(initial=1.0), np.abs(c - self.u @ A).max())
        self.barriers, self.is_far = barriers(program, self.u, self.mu), False
        self.steps, self.waited, self.last = 0, 0, OnPath(self.z, self.u)

    def advance(self) -> bool:
        """Take the step that shrinks μ most and ends near the path, or else move towards it. False if it is lost."""
        dz, du = self._directions()
        near = np.logical_and.reduce([barrier.stays_near(SHRINKS) for barrier in self.barriers])
        shrink = SHRINKS[near.argmax()] if near.any() else 1.0
        length = 1.0 if near.any() else min(1.0, *(0.9 * barrier.room() for barrier in self.barriers))
        mix = length * np.array([1.0, 1 - shrink])
        self.z, self.u, self.mu = self.z + mix @ dz, self.u + mix @ du, self.mu * shrink
        for barrier in self.barriers:
            barrier.advance(mix)
        self.steps, self.waited = self.steps + 1, self.waited + 1 if shrink == 1 else 0
        if near.any():
            self.last = OnPath(self.z, self._duals())
            self.is_far = max(np.abs(self.z).max(), np.abs(self.u * self.hard).max()) > FAR
            if self.waited > 1:  # a corner, which no tangent follows
                self.mu, self.waited = self.mu / 2, 0
        patience = PATIENCE if self.mu > GOOD_MU**2 else LATE_PATIENCE
        return self.steps < PATH_STEPS and self.waited < patience and bool(np.isfinite(self.z.sum() + self.u.sum()))

    def _duals(self) -> Array:
        """With each slack that vanishes with μ set to 0."""
        u = self.u.copy()
        for barrier in self.barriers:
            vanished = barrier.s[:, 0] < VANISHING * np.sqrt(self.mu)
            u[barrier.rows[vanished]] = barrier.end[vanished]
        return u

    def _directions(self) -> tuple[Array, Array]:
        """Newton's step back to the path at this μ, and the change in that step if μ were 0."""
        program, z, u, mu = self.program, self.z, self.u, self.mu
        P, c, A, b, lo, hi = program.P, program.c, program.A, program.b, program.lo, program.hi
        smoothing, sizes = program.smoothing + mu * self.hard, np.abs(A)
        primal, primal_terms = b - A @ z - smoothing * u, np.abs(b) + sizes @ np.abs(z) + smoothing * np.abs(u)
        dual, dual_terms = P @ z + c + mu * z - u @ A, np.abs(P) @ np.abs(z) + np.abs(c) + np.abs(u) @ sizes
        aims, leeway = np.zeros((2, len(b))), 1 + np.abs(u)
        for barrier in self.barriers:
            primal[barrier.rows] += barrier.sign * barrier.lam
            primal_terms[barrier.rows] += np.abs(barrier.lam)
            aims[:, barrier.rows] += barrier.sign * barrier.aim(mu)
            leeway[barrier.rows] = np.minimum(leeway[barrier.rows], barrier.s[:, :1])
        primal[np.abs(primal) <= RESOLUTION * primal_terms + self.noise * self.hard] = 0.0
        dual[np.abs(dual) <= RESOLUTION * dual_terms] = 0.0
        # No row is stiffer than its rounding, or dependent rows would pin directions that they do not touch.
        compliance = np.where(hi > lo, smoothing + (RESOLUTION * primal_terms + self.noise) / leeway / 10, np.inf)
        root_of_D, units = _root_of_weights(self.barriers, compliance), 1 / (dual_terms + mu)
        B = np.vstack([root_of_D(A), self.root, np.sqrt(mu) * np.eye(len(z))]) * units
        targets = root_of_D((aims + [primal, mu * self.hard * u]).T)
        dz, y = _least_squares(B, targets, (np.array([dual, -mu * z]) * units).T)
        du = root_of_D(y).T
        for barrier in self.barriers:
            barrier.direct(du)
        return dz.T * units, du


def _is_hard(program: Program) -> Array:
    """1 for each row that is a constraint, and 0 for the others."""
    return np.where((program.hi - program.lo == np.inf) & (program.smoothing == 0), 1.0, 0.0)


def _root(P: Array) -> Array:
    """L with LᵀL = P, without the curvature that is only rounding."""
    scale = np.sqrt(P.diagonal().clip(0)) + np.sqrt(TINY)
    values, vectors = np.linalg.eigh(P / scale / scale[:, None])
    return (vectors * np.sqrt(np.abs(values))).T[values > 10 * RESOLUTION] * scale


def _root_of_weights(barriers: list[Barrier], compliance: Array) -> Callable[[Array], Array]:
    """Multiplication by D^½, where a change du in the duals goes with a change D⁻¹·du in the residuals."""
    diagonal = compliance.copy()
    for barrier in barriers:
        diagonal[barrier.rows] += barrier.ratio

    def multiply(M: Array) -> Array:
        product = M / np.sqrt(diagonal)[:, None]
        for barrier in barriers:
            if barrier.is_cone:
                shift = compliance[barrier.rows].min(axis=1, keepdims=True)
                product[barrier.rows] = barrier.scaled(M[barrier.rows], shift, -0.5)
        return product

    return multiply


def _least_squares(B: Array, targets: Array, gradients: Array) -> tuple[Array, Array]:
    """x and y with Bx + y = targets and Bᵀy = gradients. The targets, and the y returned, are of B's first rows.

    With its rows sorted and its columns pivoted, QR keeps light rows accurate beside heavy ones.
    """
    m, k, order = len(targets), B.shape[1], np.argsort(-row_max(B))
    (Q, tau), R, pivots = linalg.qr(B[order], mode="raw", pivoting=True, check_finite=False)
    y = linalg.lapack.dormqr("L", "T", Q, tau, np.pad(targets, ((0, len(B) - m), (0, 0)))[order], 128)[0]
    head = linalg.blas.dtrsm(1.0, R, gradients[pivots], trans_a=True)
    x = linalg.blas.dtrsm(1.0, R, y[:k] - head)
    y[:k] = head
    return x[pivots.argsort()], linalg.lapack.dormqr("L", "N", Q, tau, y, 128)[0][order.argsort()[:m]]
