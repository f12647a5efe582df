"""How far a point and its duals are from solving a program, whichever backend found them."""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.solve.cones import polar
from lossform.terms.program import Program


class Yardstick(NamedTuple):
    """What errors are measured against, so that they do not depend on units."""

    size: Array  # of each row's residual
    force: Array  # of the gradient along each variable
    share: Array  # how much of |A|ᵀ|u| adds to that force

    def forces(self, program: Program, u: Array) -> Array:
        return self.force + self.share * (program.by_cone(np.abs(u)) @ abs(program.A)) if len(u) else self.force


class Errors(NamedTuple):
    """The point and `u` exactly solve the program with b off by `primal` and c off by `dual`."""

    u: Array
    primal: Array
    dual: Array

    def worst(self, size: Array, force: Array) -> float:
        worst = np.maximum((np.abs(self.primal) / size).max(initial=0.0), (np.abs(self.dual) / force).max(initial=0.0))
        return float(worst) if worst == worst else np.inf


def project(program: Program, x: Array) -> Array:
    """The nearest valid duals."""
    u = np.minimum(np.maximum(x, program.lo), program.hi)
    for group in program.cones:
        u[group.rows] = polar(group, x[group.rows])
    return u


def errors(program: Program, u: Array, size: Array, pull: float = 1.0, trust: float = 1.0) -> Errors:
    """The KKT residuals at z = 0.

    The duals are first moved by a proximal step, v = Π((u + σb)/(1 + σ·soft)). That makes v an exact
    subgradient at the residuals b − (v − u)/σ, however wrong u was. What is left is c − Aᵀv.
    Any σ is valid; a small `trust` suits polished duals, which should move as little as possible.
    """
    if not len(u):
        return Errors(u, u, program.c)
    sigma = np.minimum(program.hi - program.lo + 1e-100 * pull, pull) * trust
    sigma[(np.abs(program.b) <= 1e-12 * size) & (program.soft == 0)] *= 1e-100  # rounding must not move a tiny dual
    sigma = np.maximum(sigma, 1e-6 * np.abs(u))  # large enough that σb does not vanish in the rounding of u
    for group in program.cones:
        largest = np.abs(u[group.rows]).max(axis=1, keepdims=True)
        polished = (trust < 1) & (largest > 0)  # then nor may u vanish in the rounding of σb
        sigma[group.rows] = np.where(polished, largest, np.maximum(pull, 1e-4 * largest))
    sigma /= size
    x = (u + sigma * program.b) / (1 + sigma * program.soft)
    v = project(program, x)
    primal = np.where(v == x, (program.b - program.soft * u) / (1 + sigma * program.soft), (v - u) / sigma)
    on_kink = program.b - program.soft * v  # every dual in the box is valid there, which may be nearer
    primal = np.where((np.abs(on_kink) < np.abs(primal)) & ~program.in_cone(), on_kink, primal)
    return Errors(v, primal, program.c - v @ program.A)


def infeasibility(program: Program) -> Array:
    """By how much each row breaks its constraint at z = 0."""
    hard = program.soft == 0
    lo, hi = (np.where(hard & np.isinf(end), end, 0.0) for end in (program.lo, program.hi))
    return np.abs(project(program._replace(lo=lo, hi=hi), program.b))
