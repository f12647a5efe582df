"""How far a point and its duals are from solving a program. This steers the solvers; it decides no status."""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.terms.cones import project
from lossform.terms.program import Program

NEGLIGIBLE = 1e-100  # a factor that removes a quantity's effect and leaves it positive
ON_KINK = 1e-12  # a residual this small beside its normaliser is only rounding
LEAST_STEP = 1e-6  # of |u|, so that σ·b does not vanish in the rounding of u
POLISHED = 1e-4  # the share of the usual proximal step that suits duals which are nearly right


class Normalisers(NamedTuple):
    """What errors are measured against, so that they do not depend on units."""

    residual: Array  # of each row
    gradient: Array  # along each variable
    dual_share: Array  # how much of |A|ᵀ|u| is added to that

    def of_gradient(self, program: Program, u: Array) -> Array:
        if not len(u):
            return self.gradient
        return self.gradient + self.dual_share * (program.by_cone(np.abs(u)) @ abs(program.A))


class Residuals(NamedTuple):
    """The point and `u` exactly solve the program with b off by `primal` and c off by `dual`."""

    u: Array
    primal: Array
    dual: Array

    def worst(self, program: Program, normalisers: Normalisers) -> float:
        primal = (np.abs(self.primal) / normalisers.residual).max(initial=0.0)
        dual = (np.abs(self.dual) / normalisers.of_gradient(program, self.u)).max(initial=0.0)
        return np.inf if np.isnan(primal + dual) else float(max(primal, dual))


def kkt_residuals(
    program: Program, u: Array, scale: Array, dual_scale: float = 1.0, polished: bool = False
) -> Residuals:
    """At z = 0, for residuals of these scales.

    The duals are first moved by a proximal step, v = Π((u + σb)/(1 + σ·smoothing)). That makes v an exact
    subgradient at the residuals b − (v − u)/σ, however wrong u was. What is left is c − Aᵀv. Any σ is valid.
    """
    if not len(u):
        return Residuals(u, u, program.c)
    b, smoothing = program.b, program.smoothing
    sigma = np.minimum(program.hi - program.lo + NEGLIGIBLE * dual_scale, dual_scale) * (POLISHED if polished else 1.0)
    sigma[(np.abs(b) <= ON_KINK * scale) & (smoothing == 0)] *= NEGLIGIBLE  # rounding must not move a tiny dual
    sigma = np.maximum(sigma, LEAST_STEP * np.abs(u))
    for group in program.cones:  # nor may a cone's u vanish in the rounding of σb
        largest = np.abs(u[group.rows]).max(axis=1, keepdims=True)
        sigma[group.rows] = np.where(polished & (largest > 0), largest, np.maximum(dual_scale, POLISHED * largest))
    sigma /= scale
    x = (u + sigma * b) / (1 + sigma * smoothing)
    v = project(program, x)
    primal = np.where(v == x, (b - smoothing * u) / (1 + sigma * smoothing), (v - u) / sigma)
    from_kink = b - smoothing * v  # every dual in the box is valid there, which may be nearer
    primal = np.where((np.abs(from_kink) < np.abs(primal)) & ~program.in_cone(), from_kink, primal)
    return Residuals(v, primal, program.c - v @ program.A)
