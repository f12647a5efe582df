"""Whether each dual u is a subgradient of its row's function f at the residual r."""

from collections.abc import Callable

import numpy as np

from lossform.data.arrays import EPS, TINY, Array
from lossform.terms.cones import polar
from lossform.terms.program import Cones

Slopes = Callable[[Array], Array]  # f′ of each row, which never falls as r rises

BESIDE = 1e-220  # a distance below all data, at which a kink already has its full slope
INFINITE = 1e150  # a slope beyond this stands for that of a broken constraint
LARGEST_ERROR = 1 / EPS
BISECTIONS = 9  # of the exponent, which finds an error to within 15%


def subgradient_errors(slopes: Slopes, r: Array, u: Array, delta: Array, scale: Array) -> Array:
    """For each row, the least ε with  f′(r − δ − ε·scale) − ε|u| ≤ u ≤ f′(r + δ + ε·scale) + ε|u|."""

    def holds(epsilon: Array | float) -> Array:
        move, slack = delta + epsilon * scale + BESIDE, epsilon * np.abs(u)
        return (slopes(r - move) - slack <= u) & (u <= slopes(r + move) + slack)

    exact = holds(4 * EPS)  # the rounding of a weight times a slope, and of its scaling there and back
    if exact.all():
        return np.zeros(len(r))
    low, high = np.full(len(r), EPS), np.full(len(r), LARGEST_ERROR)
    for _ in range(BISECTIONS):
        middle = np.sqrt(low * high)
        enough = holds(middle)
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return np.where(exact, 0.0, high)


def duality_gaps(slopes: Array, u: Array, distances: Array) -> Array:
    """f(r) + f*(u) − u·r ≤ |f′(r) − u|·distance, if u is a subgradient within that distance of r.

    Beyond a constraint f′ is infinite, and the constraint is priced by its dual instead.
    """
    return np.abs(np.where(np.abs(slopes) < INFINITE, slopes, 0.0) - u) * distances


def cone_errors(group: Cones, r: Array, u: Array, scale: Array, dual_scale: Array) -> Array:
    """For each cone, ‖Π(u + r) − u‖∞ with r and u in their scales. It is 0 just if r lies in the cone, u in its
    polar, and r·u = 0 (Moreau)."""
    r, u = r / (scale + TINY), u / (dual_scale + TINY)
    return np.abs(polar(group, u + r) - u).max(axis=1)


def cone_gaps(group: Cones, r: Array, u: Array) -> Array:
    """For each cone, |u·r|, and r's distance from the cone priced by the dual.

    Rounding is no excuse here: where constraints only touch, it is all that holds a huge dual in place.
    """
    return np.abs((u * r).sum(axis=1)) + np.abs(u * polar(group, r)).sum(axis=1)
