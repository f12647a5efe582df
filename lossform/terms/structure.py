"""What the engine needs to know of a loss, and of constraints on all the residuals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import Array

Jet = tuple[Any, Any, Any]  # a function's values, slopes and curvatures
Curve = Callable[[Array], Jet]


class Hinge(NamedTuple):
    """The function max of u·(r − knot) − ½·soft·u² over lo ≤ u ≤ hi.

    Its slope goes from `lo` to `hi`: at once (a kink), or at the rate 1/soft.
    """

    lo: float
    hi: float
    knot: float = 0.0
    soft: float = 0.0

    def slope(self, r: Array) -> Array:
        d = r - self.knot if self.knot else r
        if self.soft != 1:
            d = d * (1 / self.soft if self.soft else 1e300)
        return d.clip(self.lo, self.hi)

    def piece(self, slope: Array) -> Array:
        """−1 on the left linear piece, 1 on the right one, 0 between them."""
        return (slope >= self.hi).view(np.int8) - (slope <= self.lo).view(np.int8)

    def curvature(self, slope: Array) -> Array | float:
        if not self.soft:
            return 0.0
        return ((slope > self.lo) & (slope < self.hi)) / self.soft if self.breaks else 1 / self.soft

    @property
    def breaks(self) -> set[float]:
        """The residuals at which one piece ends and the next begins."""
        return {self.knot + self.soft * end for end in (self.lo, self.hi) if abs(end) < np.inf}


class Wall(NamedTuple):
    """The constraint side·(r − at) ≤ 0 on every row."""

    side: float
    at: float


@dataclass(frozen=True)
class Structure:
    """Σᵢ wᵢ·ρ(rᵢ) + peak·maxᵢ|wᵢrᵢ| + smooth peaks + offset, within the walls. The loss of a row is

    ρ(r) = constant + tilt·r + Σ hinges + Σ factor·curve(r).
    """

    hinges: tuple[Hinge, ...] = ()
    curves: tuple[tuple[float, Curve], ...] = ()  # convex, with a continuous slope
    cusps: tuple[float, ...] = ()  # where the curves bend most; they are never evaluated exactly there
    tilt: float = 0.0
    constant: float = 0.0
    offset: float = 0.0
    peak: float = 0.0
    smooth_peaks: tuple[tuple[float, float], ...] = ()  # (factor, t): factor·t·log Σ 2cosh(wᵢrᵢ/t)
    walls: tuple[Wall, ...] = ()

    def __add__(self, other: "Structure") -> "Structure":
        return Structure(*(getattr(self, name) + getattr(other, name) for name in self.__dataclass_fields__))

    def __mul__(self, k: float) -> "Structure":
        return Structure(
            tuple(Hinge(k * lo, k * hi, knot, soft / k) for lo, hi, knot, soft in self.hinges),
            tuple((k * factor, curve) for factor, curve in self.curves),
            self.cusps,
            k * self.tilt,
            k * self.constant,
            k * self.offset,
            k * self.peak,
            tuple((k * factor, t) for factor, t in self.smooth_peaks),
            self.walls,
        )

    @cached_property
    def kinked(self) -> bool:
        return any(not hinge.soft for hinge in self.hinges)

    @cached_property
    def breaks(self) -> tuple[float, ...]:
        return tuple({point for hinge in self.hinges for point in hinge.breaks})

    @property
    def curved(self) -> bool:
        """Whether folding gives only a Newton model of the loss."""
        return bool(self.curves or self.smooth_peaks)

    @property
    def quadratic(self) -> bool:
        """Whether the Hessian is the same everywhere."""
        return not (self.breaks or self.curved)

    @property
    def additive(self) -> bool:
        """Whether this is only a sum over rows, which a sample can estimate."""
        return not (self.peak or self.smooth_peaks or self.walls)

    def asymptote(self) -> "Structure":
        """A loss without curves that grows as this one does far out, and so is unbounded when this one is."""
        near, far = (self.derivatives(np.array([-size, size]), 0.0)[0] for size in (1e60, 1e90))
        lo, hi = np.where(np.isfinite(far) & np.isclose(near, far, rtol=1e-9, atol=0), far, [-np.inf, np.inf]).tolist()
        hinges = (Hinge(lo, hi, soft=float(hi - lo == np.inf)),) if lo < hi else ()
        return Structure(hinges, tilt=0.0 if hinges else lo, peak=self.sharpened().peak, walls=self.walls)

    def sharpened(self) -> "Structure":
        """With each smooth peak at temperature 0."""
        return replace(self, peak=self.peak + sum(k for k, _ in self.smooth_peaks), smooth_peaks=())

    def nearest_cusp(self, r: Array) -> Array | float:
        cusps = np.unique(self.cusps)
        return cusps[0] if len(cusps) == 1 else cusps[((cusps[1:] + cusps[:-1]) / 2).searchsorted(r)]

    def curve(self, r: Array, margin: float, bridge: bool = True) -> Jet:
        """The sum of the curves. Within `margin` of a cusp their slope goes straight across, or, without
        `bridge`, follows its tangent from that distance and jumps at the cusp."""
        cusp = self.nearest_cusp(r)
        reach = margin + 1e-13 * np.abs(cusp)
        value, slope, curvature = self._sum_of_curves(r)
        if len(near := np.flatnonzero(np.abs(r - cusp) < reach)):
            cusp, reach = (np.broadcast_to(part, r.shape)[near] for part in (cusp, reach))
            way = np.copysign(reach, r[near] - cusp)
            _, own, bend = self._sum_of_curves(cusp + way)
            across = (own - self._sum_of_curves(cusp - way)[1]) / (2 * way)
            bend = across if bridge else np.minimum(bend, across)
            slope[near], curvature[near] = own + bend * (r[near] - cusp - way), bend
        return value, slope, curvature

    def _sum_of_curves(self, r: Array) -> Jet:
        total = np.zeros((3, len(r)))
        for factor, curve in self.curves:
            for line, part in zip(total, curve(r), strict=True):
                line += part if factor == 1 else factor * part
        return total[0], total[1], total[2]

    def derivatives(self, r: Array, margin: float, bridge: bool = True) -> tuple[Array, Array]:
        """ρ′ and ρ″ at each residual."""
        slope, curvature = np.full(len(r), self.tilt), np.zeros(len(r))
        for hinge in self.hinges:
            u = hinge.slope(r)
            slope += u
            curvature += hinge.curvature(u)
        if self.curves:
            _, u, h = self.curve(r, margin, bridge)
            slope += u
            curvature += h
        return slope, curvature
