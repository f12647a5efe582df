"""Semismooth Newton steps on the augmented Lagrangian. They take any rough answer to one that is exact to rounding.

For fixed duals u they minimise the smooth function with gradient Pz + c − Aᵀv, where

    v = Π((u + σr)/(1 + σ·smoothing)),   r = b − Az.

Then u becomes v, and σ rises. Π puts each row either on its kink or clearly off it, so the active set is exact.
"""

import numpy as np
from scipy.optimize import brentq

from lossform.data.arrays import TINY, Array, row_max
from lossform.solvers.interface import Answer, Request
from lossform.solvers.kkt import NEGLIGIBLE
from lossform.solvers.normal import LowRank, System
from lossform.solvers.systems import system_of
from lossform.terms.cones import polar_derivative, project
from lossform.terms.program import Program

EXACT = 1e-13  # the error at which to stop; a thousand roundings
EXACT_IN_CONES = 1e-11  # a projection onto a cone costs two more digits
ROUGH = 1e-6
MOST_STEPS = 300
MOST_INNER_STEPS = 40  # for one σ
PATIENCE, PATIENCE_WITHIN_TOL = 80, 4  # rounds that may pass without halving the error

SIGMA_RANGE = (10.0, 1e5)  # of the first σ, which is 1/√error: rows that near a kink are taken to be on it
LARGEST_SIGMA = 1e9  # beyond this, Cholesky's method loses what the other rows say
FAST_RISE, SLOW_RISE, FEW_STEPS = 100, 5, 3  # σ rises fast after an inner problem that took few steps
GENTLE = 1e-3  # a row that bends over more than this distance needs no σ
CONE_NOISE = (1e3, 1e12)  # σr may exceed a dual that matters by the first factor, or by the second times the error
DAMPING = 1e-10
FLAT = 0.02  # the line search ends where the slope is this share of the first


def polish(
    request: Request,
    z: Array,
    u: Array,
    error: float,
    max_steps: int = MOST_STEPS,
    aim: float = EXACT,
    system: System | None = None,
) -> Answer:
    """Improve (z, u), whose error is about `error`."""
    program, normalisers, options = request.program, request.normalisers, request.options
    system, smoothing = system or system_of(program), program.smoothing
    aim = ROUGH if options.rough else min(max(aim, EXACT_IN_CONES if program.cones else 0.0), options.tol / 10)
    strength = SIGMA_RANGE[0] + min(1 / np.sqrt(error + TINY), SIGMA_RANGE[1])
    r, gradient = program.b - system.times(z), program.P @ z + program.c  # updated by steps, to keep their digits
    best, primal = Answer(z, u, "user_limit"), min(error, 1.0)
    gradient_scale = normalisers.of_gradient(program, u) if program.cones else normalisers.gradient
    steps = inner_steps = idle = 0
    while True:
        if not inner_steps:
            sigma = _sigma(program, strength, r, gradient_scale, primal)
            gain, base = sigma / (1 + sigma * smoothing), u / (1 + sigma * smoothing)
        x = base + gain * r
        v = project(program, x)
        if not inner_steps:
            gradient_scale = normalisers.of_gradient(program, v)
        g = gradient - system.transposed(v)
        primal = (np.abs(v - u) / (sigma * normalisers.residual)).max(initial=0.0)
        dual = (np.abs(g) / gradient_scale).max(initial=0.0)
        error = max(dual, primal)
        idle = 0 if error < best.error / 2 else idle + 1
        if error < best.error:
            best = Answer(z, v, "optimal" if error <= options.tol else "user_limit", 0, error)
        patience = PATIENCE_WITHIN_TOL if best.error < options.tol / 10 else PATIENCE
        if not error > aim or idle > patience or steps >= max_steps or (steps and options.expired):
            return best._replace(iterations=steps, system=system)

        if dual <= primal / 10 or inner_steps >= MOST_INNER_STEPS:  # the inner problem is solved well enough
            rise = FAST_RISE if inner_steps <= FEW_STEPS else SLOW_RISE
            u, strength, inner_steps = v, min(strength * rise, LARGEST_SIGMA), 0
            continue
        d, updates = _derivative(program, x, v, gain)
        step = system.factor(d, DAMPING * gradient_scale + NEGLIGIBLE, updates)(-g)
        along, bend = system.times(step), program.P @ step
        t = _step_length(program, x, gain * along, along, v, step @ g, step @ bend)
        z, r, gradient = z + t * step, r - t * along, gradient + t * bend
        steps, inner_steps = steps + 1, inner_steps + 1
        if np.abs(z).max() > request.longest_step:
            return Answer(None, u, "unbounded", steps)


def _sigma(program: Program, strength: float, r: Array, gradient_scale: Array, primal: float) -> Array:
    """For each row, in proportion to the width of its box."""
    width = np.minimum(program.hi - program.lo + NEGLIGIBLE, 1.0)
    sigma = strength * width
    if program.cones:  # an active cone keeps a large r, so a large σ would round its dual away
        noise = program.by_cone(row_max(program.A / gradient_scale)) * program.by_cone(np.abs(r))
        most = min(max(CONE_NOISE[0], CONE_NOISE[1] * primal), strength)
        sigma = np.where(program.in_cone(), np.minimum(strength, most / noise), sigma)
    return np.where(program.smoothing * width > GENTLE, 1 / NEGLIGIBLE, sigma)


def _derivative(program: Program, x: Array, v: Array, gain: Array) -> tuple[Array, list[LowRank]]:
    """Of v by r: a diagonal, and updates of low rank on the cones."""
    d, updates = np.where((x == v) & (program.hi > program.lo), gain, 0.0), []
    for group in program.cones:
        kappa, values, vectors = polar_derivative(group, x[group.rows])
        d[group.rows] = gain[group.rows] * kappa[:, None]
        updates.append(LowRank(group.rows, values * gain[group.rows[:, :1]], vectors))
    return d, updates


def _step_length(program: Program, x: Array, dx: Array, along: Array, v: Array, slope: float, bend: float) -> float:
    """Where the slope along the step, which only rises, comes near 0; at most 1."""

    def slope_at(t: float) -> float:
        value = slope + t * bend - along @ (project(program, x - t * dx) - v)
        return 0.0 if abs(value) < -FLAT * slope else value

    if not slope < 0 or not slope_at(1.0) > 0:
        return 1.0
    return brentq(slope_at, 0.0, 1.0, xtol=TINY, rtol=EXACT, maxiter=80, disp=False)
