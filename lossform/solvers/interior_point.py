"""Mehrotra's interior-point method on the boxes of the duals.

Each finite end of a box has a slack, s = u − lo or hi − u, and a multiplier λ. The method follows s·λ = μ down to 0 on

    Pz + c = Aᵀu,   b − Az − smoothing·u + λ_lo − λ_hi = 0.

The rows of a second-order cone have a slack in that cone, and follow its central path.

A stack of programs without cones has a leading axis on every array, and each program takes its own step.
"""

from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import TINY, Array, times
from lossform.solvers import second_order
from lossform.solvers.augmented import Factors
from lossform.solvers.interface import Answer, Options, Request
from lossform.solvers.normal import Solve, StackedSystem, System
from lossform.solvers.second_order import ConeScaling
from lossform.solvers.sparse_normal import SparseSystem
from lossform.solvers.systems import system_of
from lossform.terms.program import Program

MOST_ITERATIONS, MOST_STACKED_ITERATIONS = 200, 40  # in a stack, all wait for the slowest
SETTLING = 10  # iterations, during which a long step says nothing about boundedness
DIVERGED = 1e12
DAMPING = 1e-11  # of the variables, so that one which no row holds stays put
EQUATION_SMOOTHING = 1e-8  # an equation has no barrier to give it a finite weight
LEAST_SMOOTHING = 1e-11  # far along the path, a heavier row would round away the others in its columns
INSET = 0.002  # of its box, by which a starting dual stays inside
COLD_DUAL = 10.0  # it costs few iterations to shrink a dual, and many to grow one
COLD_RANGE = (1.0, 30.0)  # of the residuals in the starting μ, from afar
STALLED, NEARLY_DONE = 0.01, 1e-4  # so short a step, once μ has shrunk this far, is due to rounding
RESIDUAL_RANGE = (1e-6, 3.0)  # in the starting μ, so that neither zeros nor outliers set it


class Ends(NamedTuple):
    """The rows with a finite lower end, and those with a finite upper one. Their slacks are stacked in that order."""

    lower: Any
    upper: Any
    split: int

    @classmethod
    def of(cls, program: Program) -> "Ends":
        lo, hi = (np.atleast_2d(end)[0] for end in (program.lo, program.hi))  # alike in a stack
        lower, upper = (np.flatnonzero(np.isfinite(end) & (hi > lo)) for end in (lo, hi))
        return cls(_as_slice(lower), _as_slice(upper), len(lower))

    def signed(self, values: Array) -> Array:
        """The change in the slacks, from that in the duals."""
        return np.concatenate([values[..., self.lower], -values[..., self.upper]], axis=-1)

    def added(self, total: Array, values: Array, upper_sign: float) -> Array:
        """Each row's total, plus the value at its lower end, plus or minus that at its upper end."""
        total = total.copy()
        total[..., self.lower] += values[..., : self.split]
        if upper_sign > 0:
            total[..., self.upper] += values[..., self.split :]
        else:
            total[..., self.upper] -= values[..., self.split :]
        return total


class Direction(NamedTuple):
    dz: Array
    along: Array  # A·dz
    du: Array
    ds: Array
    dlam: Array
    slacks: list[Array]  # the changes in those of the cones
    primal: Array  # the longest step that keeps λ positive
    dual: Array  # and s


class Newton(NamedTuple):
    """What the predictor and the corrector share."""

    solve: Solve
    d: Array
    scalings: list[ConeScaling]
    gradient: Array


class Point:
    """The iterate, which `advance` moves. r is b − Az − smoothing·u."""

    def __init__(self, program: Program, system: System, is_cold: bool) -> None:
        self.program, self.system, self.ends = program, system, Ends.of(program)
        width = program.hi - program.lo
        # In a step from a good point, the duals of the constraints add up to about 1. From afar, each may be 1.
        constraints = max(int(np.count_nonzero(np.isinf(np.atleast_2d(width)[0]) & ~program.in_cone())), 1)
        inset = np.minimum(width / 2, COLD_DUAL if is_cold else 1 / constraints)
        self.z, self.u = np.zeros(program.c.shape), _first_duals(program, system, inset)
        self.r = program.b - program.smoothing * self.u
        above, below = self.u - program.lo, program.hi - self.u
        self.s = np.concatenate([above[..., self.ends.lower], below[..., self.ends.upper]], axis=-1)
        room, sizes = np.minimum(inset, np.minimum(above, below)), np.abs(program.b)
        mu = _dot(sizes.clip(*COLD_RANGE if is_cold else RESIDUAL_RANGE), room) / max(room.shape[-1], 1)
        self.lam = np.maximum(-self.ends.signed(program.b), 0.0) + mu / self.s
        is_equation = np.isinf(program.lo) & np.isinf(program.hi)
        self.smoothing = np.where(width > 0, program.smoothing + np.where(is_equation, EQUATION_SMOOTHING, 0.0), np.inf)
        self.smoothing += LEAST_SMOOTHING if isinstance(system, SparseSystem) else 0.0
        self.is_linear = not (program.smoothing.any() or program.has_quadratic)
        self.damping = np.full(program.c.shape[-1], DAMPING)
        self.cones = [group.rows for group in program.cones]
        self.slacks = [second_order.interior(program.b[rows]) for rows in self.cones]
        self.count = max(self.s.shape[-1] + sum(map(len, self.cones)), 1)
        for rows in self.cones:
            self.u[rows] = 0.0
            self.u[rows[:, 0]] = -1 / len(rows)

    @property
    def mu(self) -> Array:
        in_cones = sum(np.vdot(slack, self.u[rows]) for rows, slack in zip(self.cones, self.slacks, strict=True))
        return (_dot(self.s, self.lam) - in_cones) / self.count

    def advance(self) -> Array:
        """One predictor and corrector. Returns the share of the infeasibility that they removed."""
        d, mu = 1 / self.ends.added(self.smoothing, self.lam / self.s, 1), self.mu
        scalings = [ConeScaling.of(slack, -self.u[rows]) for rows, slack in zip(self.cones, self.slacks, strict=True)]
        for rows, scaling in zip(self.cones, scalings, strict=True):
            d[rows] = scaling.eta**-2
        updates = [scaling.updates(rows) for rows, scaling in zip(self.cones, scalings, strict=True)]
        gradient = self.program.c if self.is_linear else self.program.c + times(self.program.P, self.z)
        newton = Newton(self.system.factor(d, self.damping, updates), d, scalings, gradient)

        predictor = self._direction(newton, self.r, None)
        primal, dual = np.minimum(predictor.primal, 1.0), np.minimum(predictor.dual, 1.0)
        reached = _dot(self.s + dual * predictor.ds, self.lam + primal * predictor.dlam)
        for rows, slack, change in zip(self.cones, self.slacks, predictor.slacks, strict=True):
            reached -= np.vdot(slack + primal * change, self.u[rows] + dual * predictor.du[rows])
        aim = mu * np.minimum(reached / self.count / (mu + TINY), 1.0) ** 3
        trust = np.minimum(3 * np.minimum(primal, dual), 1.0)  # the second-order term misleads after a short predictor
        target = (aim - trust * predictor.ds * predictor.dlam) / self.s
        r = self.ends.added(self.r, target, -1)
        for rows, scaling, change in zip(self.cones, scalings, predictor.slacks, strict=True):
            r[rows] -= scaling.target(-self.u[rows], change, -predictor.du[rows], aim, trust)
        step = self._direction(newton, r, target)

        fraction = 0.9 + 0.099 * np.minimum(
            np.minimum(step.primal, step.dual), 1.0
        )  # nearer to the boundary after a long step
        primal, dual = np.minimum(fraction * step.primal, 1.0), np.minimum(fraction * step.dual, 1.0)
        self.z = self.z + primal * step.dz
        self.u = self.u + dual * step.du
        self.r -= (
            primal * step.along if self.is_linear else primal * step.along + dual * self.program.smoothing * step.du
        )
        self.lam += primal * step.dlam
        self.s += dual * step.ds
        self.slacks = [slack + primal * change for slack, change in zip(self.slacks, step.slacks, strict=True)]
        return np.minimum(primal, dual)

    def _weighed(self, newton: Newton, values: Array) -> Array:
        """D·values"""
        product = newton.d * values
        for rows, scaling in zip(self.cones, newton.scalings, strict=True):
            product[rows] = scaling.times(values[rows], -2)
        return product

    def _direction(self, newton: Newton, r: Array, target: Array | None) -> Direction:
        """Newton's step towards λ = target, or towards μ = 0. r has the targets added."""
        if isinstance(newton.solve, Factors):
            dz, du = newton.solve.step(r, self.system.transposed(self.u) - newton.gradient)
            along = self.system.times(dz)
        else:
            du = self._weighed(newton, r)
            dz = newton.solve(self.system.transposed(du + self.u) - newton.gradient)
            along = self.system.times(dz)
            du -= self._weighed(newton, along)
        ds = self.ends.signed(du)
        s_rate = ds / self.s
        lam_rate = -1 - s_rate if target is None else target / self.lam - 1 - s_rate
        primal, dual = (1 / (TINY - rate.min(axis=-1, initial=0.0, keepdims=True)) for rate in (lam_rate, s_rate))
        changes = []
        for rows, slack in zip(self.cones, self.slacks, strict=True):
            changes.append(self.r[rows] - along[rows] - slack)
            primal = np.minimum(primal, second_order.longest_step(slack, changes[-1]))
            dual = np.minimum(dual, second_order.longest_step(-self.u[rows], -du[rows]))
        if self.cones or not self.is_linear:  # the two sides are coupled, and must move together
            primal = dual = np.minimum(primal, dual)
        return Direction(dz, along, du, ds, lam_rate * self.lam, changes, primal, dual)


def interior_point(request: Request, shrink: float) -> Answer:
    """Run until μ and the infeasibility have both shrunk by this factor."""
    point = Point(request.program, system_of(request.program), request.is_cold)
    first, infeasibility = point.mu.item(), 1.0
    for iteration in range(1, MOST_ITERATIONS + 1):
        last = Answer(point.z, point.u, "optimal", iteration, system=point.system)
        is_nearly_done = max(point.mu.item() / (first + TINY), infeasibility) <= NEARLY_DONE
        share = point.advance().item()
        if is_nearly_done and not (share > STALLED and point.mu.item() >= 0):
            return last
        infeasibility *= 1 - share
        length, mu = np.abs(point.z).max(), point.mu.item()
        if not length < (request.longest_step if iteration > SETTLING else DIVERGED):
            return Answer(None, point.u, "solver_error" if np.isnan(length) else "unbounded", iteration)
        if mu <= shrink * first and infeasibility <= shrink:
            return Answer(point.z, point.u, "optimal", iteration, system=point.system)
        if request.options.expired or mu > DIVERGED * first:
            break
    return Answer(point.z, point.u, "user_limit", iteration, system=point.system)


def interior_points(stack: Program, shrink: float, options: Options) -> tuple[Array, Array, int]:
    """The same for a stack: z, u and the iterations. Each program keeps the first point that is good enough."""
    point = Point(stack, StackedSystem(stack.P, stack.A), is_cold=False)
    z, u, first = point.z, point.u, point.mu
    infeasibility, is_running = np.ones(first.shape), np.ones(first.shape, dtype=bool)
    for iteration in range(1, MOST_STACKED_ITERATIONS + 1):  # noqa: B007
        infeasibility *= 1 - point.advance()
        is_running &= np.abs(point.z).max(axis=-1, keepdims=True) < DIVERGED
        z, u = np.where(is_running, point.z, z), np.where(is_running, point.u, u)
        is_running &= np.maximum(point.mu / first, infeasibility) > shrink
        if not is_running.any() or options.expired:
            break
    return z, u, iteration


def _dot(a: Array, b: Array) -> Array:
    """One number per program, on an axis of its own."""
    return np.vecdot(a, b)[..., None]


def _first_duals(program: Program, system: System, inset: Array) -> Array:
    """Near 0; or, if there is a linear cost, all as far across their boxes as balances it best."""
    lo, hi = program.lo, program.hi
    u = np.where((lo < 0) & (hi > 0), 0.0, np.where(hi > 0, lo + inset, hi - inset))
    span = np.where(np.isfinite(hi - lo), hi - lo, 0.0)
    if not (program.c.any() and span.any()):
        return u
    sweep, base = system.transposed(span), np.where(span > 0, lo, u)
    share = _dot(sweep, program.c - system.transposed(base)) / (_dot(sweep, sweep) + TINY)
    return base + span * np.clip(share, INSET, 1 - INSET)


def _as_slice(index: Array) -> Any:
    """A slice gathers without a copy."""
    is_run = len(index) > 0 and index[-1] - index[0] == len(index) - 1
    return slice(index[0], index[-1] + 1) if is_run else index
