"""The fast form of a loss that treats every row alike, and of bounds on all the residuals."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import Array

STEP = 1e300  # the rate at which a slope changes at a kink: as good as infinite, but 0·STEP is 0
FAR = 1e90  # a residual beyond every knot, whose cube is still finite
CUSP_ROUNDING = 1e-13  # a cusp's place is known to this relative accuracy


class Jet(NamedTuple):
    """A function's values and its first two derivatives."""

    value: Any
    slope: Any
    curvature: Any


Curve = Callable[[Array], Jet]


def of_rows(values: Any, index: Any) -> Any:
    """Some rows' entries of a constant that is one number for all rows, or an array."""
    return values[index] if isinstance(values, np.ndarray) else values


def weighted_sum(values: Any, w: Array | None, n: int) -> Any:
    """Over n rows, of one number for all or of an array."""
    if not isinstance(values, np.ndarray):
        return values and values * (n if w is None else w.sum())
    return values.sum() if w is None else w @ values


class PLQ(NamedTuple):
    """A piecewise linear-quadratic function: the maximum of u·(r − knot) − ½·smoothing·u² over lo ≤ u ≤ hi.

    Its slope goes from `lo` to `hi`: at once (a kink), or at the rate 1/smoothing.
    Its parameters may be arrays, with one entry per row, or a line for each problem in a stack.
    """

    lo: Any
    hi: Any
    knot: Any = 0.0
    smoothing: float = 0.0

    @property
    def is_kink(self) -> bool:
        return not isinstance(self.smoothing, np.ndarray) and not self.smoothing

    def distance(self, r: Array) -> Array:
        return r - self.knot if isinstance(self.knot, np.ndarray) or self.knot else r

    def slope(self, r: Array) -> Array:
        unclipped = self.distance(r)
        if isinstance(self.smoothing, np.ndarray) or self.smoothing != 1:
            unclipped = unclipped * (STEP if self.is_kink else 1 / self.smoothing)
        return unclipped.clip(self.lo, self.hi)

    def value(self, r: Array) -> Array:
        u = self.slope(r)
        return u * (self.distance(r) - self.smoothing / 2 * u)

    def total(self, r: Array, u: Array, w: Array | None) -> Any:
        """Σ w·value(r) along the last axis, given the slopes u."""
        weighted = u if w is None else w * u
        total = np.vecdot(weighted, self.distance(r))
        return total if self.is_kink else total - np.squeeze(self.smoothing) / 2 * np.vecdot(weighted, u)

    def curvature(self, slope: Array) -> Array | float:
        if self.is_kink:
            return 0.0
        if not self.breaks:
            return 1 / self.smoothing
        return ((slope > self.lo) & (slope < self.hi)).astype(float) / self.smoothing

    def changed_piece(self, slope: Array, other: Array) -> Array:
        """Whether two slopes belong to different pieces."""
        if self.is_kink:
            return slope != other
        return ((slope >= self.hi) != (other >= self.hi)) | ((slope <= self.lo) != (other <= self.lo))

    @property
    def breaks(self) -> list[float]:
        """The residuals at which one piece ends and the next begins."""
        if self.is_kink:
            return [self.knot]
        return [self.knot + self.smoothing * end for end in (self.lo, self.hi) if abs(end) < np.inf]

    def take(self, index: Any) -> "PLQ":
        return PLQ(*(of_rows(values, index) for values in self))

    def times(self, k: float) -> "PLQ":
        return PLQ(k * self.lo, k * self.hi, self.knot, self.smoothing / k)


class ResidualBound(NamedTuple):
    """The constraint side·(r − at) ≤ 0 on every row."""

    side: float
    at: float


class SmoothMaximum(NamedTuple):
    """factor·t·log Σ 2cosh(wᵢrᵢ/t), at the temperature t."""

    factor: float
    temperature: float


@dataclass(frozen=True)
class RowLoss:
    """Σᵢ wᵢ·ρ(rᵢ) + maximum·maxᵢ|wᵢrᵢ| + smooth maxima + offset, within the bounds. The loss of a row is

    ρ(r) = constant + linear·r + Σ plqs + Σ factor·curve(r).

    If it differs from row to row, this is a typical row's, which only shows its structure; `on` gives the true one.
    """

    plqs: tuple[PLQ, ...] = ()
    curves: tuple[tuple[float, Curve], ...] = ()  # convex, with a continuous slope
    cusps: tuple[float, ...] = ()  # where the curves bend most
    linear: float = 0.0
    constant: Any = 0.0
    offset: float = 0.0
    maximum: float = 0.0
    smooth_maxima: tuple[SmoothMaximum, ...] = ()
    bounds: tuple[ResidualBound, ...] = ()
    by_tags: Callable[[Array], "RowLoss"] | None = None

    def on(self, tags: Array | None) -> "RowLoss":
        """The loss of the rows with these tags. Its methods take one residual for each of them."""
        if self.by_tags is None:
            return self
        assert tags is not None
        return replace(self.by_tags(tags), bounds=self.bounds) if len(tags) else self

    def __add__(self, other: "RowLoss") -> "RowLoss":
        names = (entry.name for entry in fields(self) if entry.name != "by_tags")
        return RowLoss(**{name: getattr(self, name) + getattr(other, name) for name in names})

    def __mul__(self, k: float) -> "RowLoss":
        return replace(
            self,
            plqs=tuple(plq.times(k) for plq in self.plqs),
            curves=tuple((k * factor, curve) for factor, curve in self.curves),
            linear=k * self.linear,
            constant=k * self.constant,
            offset=k * self.offset,
            maximum=k * self.maximum,
            smooth_maxima=tuple(term._replace(factor=k * term.factor) for term in self.smooth_maxima),
        )

    @cached_property
    def has_kinks(self) -> bool:
        return any(plq.is_kink for plq in self.plqs)

    @cached_property
    def breaks(self) -> tuple[float, ...]:
        return tuple({point for plq in self.plqs for point in plq.breaks})

    @property
    def is_curved(self) -> bool:
        """Whether some piece is not quadratic, so that folding gives only a Newton model of the loss."""
        return bool(self.curves or self.smooth_maxima)

    @property
    def is_quadratic(self) -> bool:
        """Whether the Hessian is the same everywhere."""
        return not (self.breaks or self.is_curved)

    @property
    def is_sum(self) -> bool:
        """Whether this is only a sum over rows, which a sample can estimate."""
        return not (self.maximum or self.smooth_maxima or self.bounds)

    @cached_property
    def smooth_part(self) -> "RowLoss":
        """The terms of ρ whose slopes change, and do so continuously."""
        return RowLoss(tuple(plq for plq in self.plqs if not plq.is_kink), self.curves, self.cusps)

    @property
    def is_piecewise_linear(self) -> bool:
        return not (self.smooth_part.plqs or self.curves)

    def values(self, r: Array) -> Array:
        """ρ at each residual."""
        parts = [plq.value(r) for plq in self.plqs] + [factor * curve(r).value for factor, curve in self.curves]
        return sum(parts, self.constant + self.linear * r)

    def slopes(self, r: Array) -> Array:
        """ρ′ at each residual; at a kink, one of its subgradients."""
        parts = [plq.slope(r) for plq in self.plqs] + [factor * curve(r).slope for factor, curve in self.curves]
        if self.linear or not parts:
            parts.append(np.full(r.shape, self.linear))
        return sum(parts[1:], parts[0])

    def total_and_slopes(self, r: Array, w: Array | None) -> tuple[float, Array]:
        """Σ w·ρ(r), and ρ′ at each residual, from one evaluation."""
        total, slopes = weighted_sum(self.constant, w, len(r)), []
        for plq in self.plqs:
            slopes.append(u := plq.slope(r))
            total += plq.total(r, u, w)
        for factor, curve in self.curves:
            jet = curve(r)
            slopes.append(jet.slope if factor == 1 else factor * jet.slope)
            total += factor * weighted_sum(jet.value, w, len(r))
        if self.linear or not slopes:
            slopes.append(np.full(len(r), self.linear))
            total += self.linear * weighted_sum(r, w, len(r))
        return float(total), sum(slopes[1:], slopes[0])

    def curvatures(self, r: Array, margin: float) -> Array:
        """ρ″ at each residual, with `margin` as for `smoothed_curves`."""
        total = self.smoothed_curves(r, margin).curvature if self.curves else np.zeros(len(r))
        for plq in self.plqs:
            total = total + plq.curvature(plq.slope(r))
        return total

    @np.errstate(all="ignore")
    def far_slopes(self, distance: float = FAR) -> Array:
        """ρ′ far to the left and far to the right."""
        return self.slopes(np.array([-distance, distance]))

    def asymptote(self) -> "RowLoss":
        """A loss without curves that grows as this one does far out, and so is unbounded when this one is."""
        near, far = self.far_slopes(np.sqrt(FAR)), self.far_slopes()
        is_straight = np.isfinite(far) & np.isclose(near, far, rtol=1e-9, atol=0)
        lo, hi = np.where(is_straight, far, [-np.inf, np.inf]).tolist()
        extremes = RowLoss(maximum=self.sharpened().maximum, bounds=self.bounds)
        if lo >= hi:
            return replace(extremes, linear=lo)
        return replace(extremes, plqs=(PLQ(lo, hi, smoothing=1.0 if hi - lo == np.inf else 0.0),))

    def sharpened(self) -> "RowLoss":
        """With each smooth maximum at temperature 0."""
        return replace(self, maximum=self.maximum + sum(term.factor for term in self.smooth_maxima), smooth_maxima=())

    def nearest_cusp(self, r: Array) -> Array | float:
        cusps = np.unique(self.cusps)
        return cusps[0] if len(cusps) == 1 else cusps[((cusps[1:] + cusps[:-1]) / 2).searchsorted(r)]

    def smoothed_curves(self, r: Array, margin: float, bridge: bool = True) -> Jet:
        """The sum of the curves, with a bounded curvature. Within `margin` of a cusp the slope goes straight
        across; or, without `bridge`, it follows its tangent from that distance and jumps at the cusp."""
        jet = self._sum_of_curves(r)
        if not self.cusps:
            return jet
        cusp = self.nearest_cusp(r)
        radius = margin + CUSP_ROUNDING * np.abs(cusp)
        if len(near := np.flatnonzero(np.abs(r - cusp) < radius)):
            cusp, radius = (np.broadcast_to(values, r.shape)[near] for values in (cusp, radius))
            outward = np.copysign(radius, r[near] - cusp)
            edge, opposite = self._sum_of_curves(cusp + outward), self._sum_of_curves(cusp - outward)
            across = (edge.slope - opposite.slope) / (2 * outward)
            jet.curvature[near] = across if bridge else np.minimum(edge.curvature, across)
            jet.slope[near] = edge.slope + jet.curvature[near] * (r[near] - cusp - outward)
        return jet

    def _sum_of_curves(self, r: Array) -> Jet:
        total = Jet(*np.zeros((3, len(r))))
        for factor, curve in self.curves:
            for line, part in zip(total, curve(r), strict=True):
                line += part if factor == 1 else factor * part
        return total
