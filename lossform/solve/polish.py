"""Newton's method on the augmented Lagrangian. It takes any rough answer to one that is exact to rounding.

For fixed duals u it minimises the smooth function with gradient Pz + c − Aᵀv, where

    v = Π((u + σr)/(1 + σ·soft)),   r = b − Az,

then sets u = v and raises σ. Π puts each row either on its kink or clearly off it, so the active set is exact.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import brentq

from lossform.data.arrays import Array, Matrix, row_max
from lossform.solve.cones import polar_derivative
from lossform.solve.kkt import project
from lossform.solve.normal import factor
from lossform.solve.request import Answer, Request
from lossform.terms.program import Program


def polish(request: Request, z: Array, u: Array, error: float, max_steps: int = 300, aim: float = 1e-13) -> Answer:
    """Improve (z, u), whose error is about `error`."""
    program, _, yardstick, settings, _ = request
    P, c, A, b, lo, hi, soft = program[:7]
    aim = 1e-6 if settings.rough else min(max(aim, 1e-11 * bool(program.cones)), settings.tol / 10)
    width = np.minimum(hi - lo + 1e-100, 1.0)
    # Rows that bend gently need no smoothing. Cones lose digits to a large σ, since their r stays large.
    floor, in_cone, primal = np.where(soft * width > 1e-3, 1e30, 0.0), program.in_cone(), min(error, 1.0)
    stiffness = min(max(error, 1e-10) ** -0.5, 1e5) + 10
    r, gradient = b - A @ z, P @ z + c  # updated by steps, so that small residuals keep their digits
    best, steps, inner, idle, fresh = Answer(z, u, "user_limit"), 0, 0, 0, True
    force = yardstick.forces(program, u) if program.cones else yardstick.force
    while True:
        if fresh:
            sigma = np.maximum(stiffness * width, floor)
            if program.cones:
                noise = program.by_cone(row_max(A / force)) * program.by_cone(np.abs(r))
                most = min(max(1e3, 1e12 * primal), stiffness)  # σr may be this many times a dual that matters
                sigma = np.where(in_cone, np.maximum(np.minimum(stiffness, most / noise), floor), sigma)
            gain, base = sigma / (1 + sigma * soft), u / (1 + sigma * soft)
        x = base + gain * r
        v = project(program, x)
        if fresh:
            force = yardstick.forces(program, v)
        g = gradient - v @ A
        primal = (np.abs(v - u) / (sigma * yardstick.size)).max(initial=0.0)
        dual = (np.abs(g) / force).max(initial=0.0)
        error = max(dual, primal)
        idle = 0 if error < best.error / 2 else idle + 1
        if error < best.error:
            best = Answer(z, v, "optimal" if error <= settings.tol else "user_limit", 0, error)
        patience = 4 if best.error < settings.tol / 10 else 80
        if not error > aim or idle > patience or steps >= max_steps or (steps and settings.seconds_left < 0):
            return best._replace(iterations=steps)
        fresh = dual <= primal / 10 or inner >= 40
        if fresh:
            u, stiffness, inner = v, min(stiffness * (100 if inner <= 3 else 5), 1e9), 0
            continue
        step = factor(P, *_hessian_rows(program, x, v, gain), 1e-10 * force + 1e-100)(-g)
        along, bend = A @ step, P @ step
        t = _step_length(program, x, gain * along, along, v, step @ g, step @ bend)
        z, r, gradient = z + t * step, r - t * along, gradient + t * bend
        steps, inner = steps + 1, inner + 1
        if np.abs(z).max() > request.far:
            return Answer(None, u, "unbounded", steps)


def _hessian_rows(program: Program, x: Array, v: Array, gain: Array) -> tuple[Matrix, Array]:
    """Rows B and weights d such that Bᵀ·diag(d)·B is the rows' part of the Hessian."""
    A, d = program.A, gain * ((x == v) & (program.hi > program.lo))
    if not program.cones:
        return A, d
    rows, weights = [A], [d]
    for group in program.cones:
        kappa, values, vectors = polar_derivative(group, x[group.rows])
        d[group.rows] = gain[group.rows] * kappa[:, None]
        weights.append((values * gain[group.rows[:, :1]]).ravel())
        if isinstance(A, np.ndarray):
            rows.append((vectors @ A[group.rows]).reshape(-1, A.shape[1]))
        else:
            places = np.broadcast_to(group.rows[:, None], vectors.shape).ravel()
            ends = np.arange(values.size + 1) * vectors.shape[2]
            rows.append(sparse.csr_array((vectors.ravel(), places, ends), shape=(values.size, len(x))) @ A)
    stacked = np.concatenate(rows) if isinstance(A, np.ndarray) else sparse.vstack(rows, format="csr")
    return stacked, np.concatenate(weights)


def _step_length(program: Program, x: Array, dx: Array, along: Array, v: Array, slope: float, bend: float) -> float:
    """Where the slope along the step, which only rises, comes near 0; at most 1."""

    def slope_at(t: float) -> float:
        value = slope + t * bend - along @ (project(program, x - t * dx) - v)
        return 0.0 if abs(value) < -0.02 * slope else value

    if not slope < 0 or not slope_at(1.0) > 0:
        return 1.0
    return brentq(slope_at, 0.0, 1.0, xtol=1e-300, rtol=1e-13, maxiter=80, disp=False)
