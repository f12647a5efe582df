"""Mehrotra's interior-point method on the duals' boxes, at O(rows·p²) a step.

With slacks s = (u − lo, hi − u) and their multipliers λ, it follows s·λ = μ down to 0 on

    Pz + c = Aᵀu,   b − Az − soft·u + λ_lo − λ_hi = 0.

Programs with few kinks, with cones, or with a good start are left to Newton's method in the polish.
"""

import numpy as np

from lossform.data.arrays import Array
from lossform.solve.normal import factor
from lossform.solve.request import Answer, Request, Unsupported


def solve(request: Request) -> Answer:
    program, u, settings = request.program, request.u, request.settings
    if len(program.integer):
        raise Unsupported("native")
    start = Answer(np.zeros(len(program.c)), u, "optimal")
    if program.cones or not len(u):
        return start
    kinks = np.count_nonzero(program.soft * np.minimum(program.hi - program.lo, 1.0) <= 1e-3)
    bends = program.P.diagonal().any() or program.soft.any()
    if bends and kinks <= 3 * len(program.c) and (answer := active_set(request)):
        return answer
    if not kinks or (u.any() and request.error(0 * program.c, u) < 1e-4):
        return start
    return interior_point(request, 10 * settings.tol if settings.rough else 1e-6)


def active_set(request: Request) -> Answer | None:
    """Guess each row's piece from its dual and residual, solve for that guess, and repeat until it stands.

    This takes a few steps if the objective bends in every direction. None if it does not settle.
    """
    P, c, A, b, lo, hi, soft = request.program[:7]
    u, r, pieces, damping = request.u, b, None, np.full(len(c), 1e-12)
    stiffness = 1 / (soft + 1e-9)
    sigma = np.where(soft > 0, stiffness * 1e9, 0.5)
    sigma, keep = sigma / (1 + sigma * soft), 1 / (1 + sigma * soft)
    for iteration in range(16):
        x = keep * u + sigma * r
        old, pieces = pieces, (x >= hi).view(np.int8) - (x <= lo).view(np.int8)
        if old is not None and (pieces == old).all():
            return Answer(z, u, "optimal", iteration)  # noqa: F821
        v, d = np.minimum(np.maximum(x, lo), hi), stiffness * ((pieces == 0) & (hi > lo))
        v += d * (b - soft * v)
        z: Array = factor(P, A, d, damping)(v @ A - c)
        if not np.abs(z).max() < 100:
            break
        along = A @ z
        u, r = v - d * along, b - along
    return None


def interior_point(request: Request, shrink: float) -> Answer:
    """Run until μ and the infeasibility have both shrunk by this factor."""
    P, c, A, b, lo, hi, soft = request.program[:7]
    width = hi - lo
    bounded = np.array([lo > -np.inf, hi < np.inf]) & (width > 0)
    mask = None if bounded.all() else bounded.astype(float)
    count = max(np.count_nonzero(bounded), 1)
    inset = np.minimum(width / 2, 1 / max(int(np.isinf(width).sum()), 1))
    u = np.where((lo < 0) & (hi > 0), 0.0, np.where(hi > 0, lo + inset, hi - inset))
    if c.any() and (span := np.where(width < np.inf, width, 0.0)).any():  # all as far across their boxes as balances c
        sweep, base = span @ A, np.where(span > 0, lo, u)
        u = base + span * np.clip(sweep @ (c - base @ A) / (sweep @ sweep + 1e-300), 0.002, 0.998)
    s = np.where(bounded, [u - lo, hi - u], 1.0)
    typical = np.abs(b).clip(1e-6, 3.0) @ np.minimum(inset, s.min(axis=0)) / max(len(b), 1)
    lam = (np.maximum([-b, b], 0.0) + typical / s) * bounded
    softness = np.where(width > 0, soft + 1e-9 * ~bounded.any(axis=0), np.inf)
    linear = not (soft.any() or P.diagonal().any())
    z, r, damping = np.zeros(len(c)), b - soft * u, np.full(len(c), 1e-11)
    first, infeasibility = np.vdot(s, lam) / count, 1.0
    ds = np.empty_like(s)

    def newton(target: Array | None) -> tuple[Array, Array, Array, float, float]:
        """The step towards s·λ = target·s, and the longest primal and dual step lengths."""
        rhs = d * (r if target is None else r + target[0] - target[1])
        dz = inverse(rhs @ A + residual)
        along = A @ dz
        np.subtract(rhs, d * along, out=ds[0])
        np.negative(ds[0], out=ds[1])
        relative = ds / s if mask is None else ds * mask / s
        change = -1 - relative if target is None else target / positive - 1 - relative  # dλ/λ
        primal, dual = 1 / max(-change.min(), 1e-9), 1 / max(-relative.min(), 1e-9)
        return dz, along, change * lam, *((primal, dual) if linear else (min(primal, dual),) * 2)

    for iteration in range(1, 201):  # noqa: B007
        mu = np.vdot(s, lam) / count
        ratio, positive = lam / s, lam if mask is None else lam + ~bounded
        d = 1 / (ratio[0] + ratio[1] + softness)
        inverse = factor(P, A, d, damping)
        residual = u @ A - c if linear else u @ A - c - P @ z
        _, _, dlam, primal, dual = newton(None)
        reached = np.vdot(s + min(dual, 1) * ds, lam + min(primal, 1) * dlam) / count
        trust = min(3 * primal, 3 * dual, 1.0)  # the second-order term misleads if the predictor was cut short
        target = (mu * min(reached / (mu + 1e-300), 1) ** 3 - trust * ds * dlam) / s
        dz, along, dlam, primal, dual = newton(target if mask is None else target * mask)
        fraction = 0.9 + 0.099 * min(primal, dual, 1.0)
        primal, dual = min(fraction * primal, 1.0), min(fraction * dual, 1.0)
        if not np.abs(z + primal * dz).max() < (request.far if iteration > 10 else 1e12):
            return Answer(None, u, "unbounded" if np.isfinite(dz).all() else "solver_error", iteration)
        z += primal * dz
        r -= primal * along if linear else primal * along + dual * soft * ds[0]
        lam += primal * dlam
        u += dual * ds[0]
        s += dual * ds if mask is None else dual * ds * mask
        infeasibility *= 1 - min(primal, dual)
        if np.vdot(s, lam) <= shrink * first * count and infeasibility <= shrink:
            return Answer(z, u, "optimal", iteration)
        if request.settings.seconds_left < 0 or mu > 1e12 * first:
            break
    return Answer(z, u, "user_limit", iteration)
