"""Losses that are not convex, and the weights that turn each into a sequence of convex ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy.optimize import brentq

from lossform.data.arrays import EPS, Array
from lossform.errors import InputError
from lossform.terms.jets import Formula, Unreadable, formula
from lossform.terms.losses import L2, NORMAL_MAD, Loss, Quantile, WithForm
from lossform.terms.reading import knots_of, loss_parts, row_structure
from lossform.terms.row_loss import Jet, RowLoss
from lossform.terms.term import Own, describe, keep_number, require_function, required_arguments
from lossform.terms.trees import expression_of

EFFICIENCY = 0.95  # at normal errors, beside least squares
PROBES = np.geomspace(1e-9, 1e6, 3001)  # in spreads of y: where the shape of a user's loss is checked
SLOPE_ROUNDING = 1e-9  # of the largest slope up to that spread
NEAR_ZERO = 1e-100  # a residual below all data, whose square is still a float


class Reweighting(NamedTuple):
    """At a residual r, weights(r)·base has the slope of the loss ρ. If ρ is a concave function of the base, as the
    built-in ones are of r², it also lies above ρ, up to a constant."""

    base: Loss
    values: Callable[[Array], Array]  # ρ
    weights: Callable[[Array], Array]
    slopes: Callable[[Array], Array]  # ψ = ρ′

    @property
    def base_form(self) -> RowLoss:
        form = self.base.structure(1)
        assert form is not None
        return form


class NonconvexLoss(Loss):
    """Its expression defines it, but need not follow CVXPY's rules."""

    is_convex = False


@dataclass(frozen=True)
class Redescending(NonconvexLoss):
    """c²·ρ(s) with s = (r/c)², for a concave ρ. The weight of a residual is 2ρ′(s)."""

    c: float | None = None

    def __post_init__(self) -> None:
        if self.c is not None:
            keep_number(self, "c")

    @staticmethod
    def rho(s: Array) -> Array:
        raise NotImplementedError

    @staticmethod
    def weight(s: Array) -> Array:
        raise NotImplementedError

    @property
    def known_c(self) -> float:
        if self.c is None:
            raise InputError(f"{type(self).__name__}() has no c until it is fitted. Give one, or use the fit's loss.")
        return float(self.c)

    @property
    def needs_scale(self) -> bool:
        return self.c is None

    def at_scale(self, median: float) -> Loss:
        return replace(self, c=self.tuning(EFFICIENCY) * median / NORMAL_MAD) if self.needs_scale else self

    @classmethod
    @cache
    def tuning(cls, efficiency: float) -> float:
        """The c, for σ = 1, with (E ψ′)²/E ψ² = efficiency at normal errors. There E ψ′ = E r·ψ (Stein)."""
        r = np.linspace(0, 10, 4001)
        density = 2 * r[1] * np.exp(-(r**2) / 2) / np.sqrt(2 * np.pi)

        def excess(c: float) -> float:
            psi = r * cls.weight((r / c) ** 2)
            return (density @ (r * psi)) ** 2 / (density @ psi**2) - efficiency

        return brentq(excess, 0.1, 1e4)

    def values(self, r: Array) -> Array:
        return self.known_c**2 * self.rho((r / self.known_c) ** 2)

    def weights(self, r: Array) -> Array:
        return self.weight((r / self.known_c) ** 2)

    def slopes(self, r: Array) -> Array:
        return r * self.weights(r)


class Tukey(Redescending):
    """The bisquare: c²/6·(1 − max(1 − (r/c)², 0)³). Without c, it has 95% efficiency at an S-estimate's scale."""

    def __call__(self, r: Any) -> Any:
        return self.known_c**2 / 6 * (1 - cp.pos(1 - cp.square(r / self.known_c)) ** 3)

    @staticmethod
    def rho(s: Array) -> Array:
        s = np.minimum(s, 1.0)
        return s * (3 + s * (s - 3)) / 6

    @staticmethod
    def weight(s: Array) -> Array:
        return (1 - np.minimum(s, 1.0)) ** 2


class Cauchy(Redescending):
    """½c²·log(1 + (r/c)²). Without c, it has 95% efficiency at an S-estimate's scale."""

    def __call__(self, r: Any) -> Any:
        return self.known_c**2 / 2 * cp.log1p(cp.square(r / self.known_c))

    @staticmethod
    def rho(s: Array) -> Array:
        return np.log1p(s) / 2

    @staticmethod
    def weight(s: Array) -> Array:
        return 1 / (1 + s)


class Welsch(Redescending):
    """½c²·(1 − exp(−(r/c)²)). Without c, it has 95% efficiency at an S-estimate's scale."""

    def __call__(self, r: Any) -> Any:
        return self.known_c**2 / 2 * (1 - cp.exp(-cp.square(r / self.known_c)))

    @staticmethod
    def rho(s: Array) -> Array:
        return -np.expm1(-s) / 2

    @staticmethod
    def weight(s: Array) -> Array:
        return np.exp(-s)


@dataclass(frozen=True, repr=False)
class Nonconvex(Own, NonconvexLoss):
    """Your own loss of r, in CVXPY's atoms, which need not follow the DCP rules.

    It must be one function of each residual. Unless it is convex after all, it must be least at 0 and never fall away
    from 0; it may have corners that bend down, and a kink at 0 if it is concave on either side.
    """

    def __post_init__(self) -> None:
        require_function(self.function, "function for Nonconvex", "one such as lambda r: cp.log1p(cp.square(r))")
        if required_arguments(self.function) > 1:
            raise InputError("Nonconvex takes a function of the residuals alone. Write it as lambda r: ...")

    def __repr__(self) -> str:
        return f"Nonconvex({describe(self.function)})"


def reweighting(loss: Loss, spread: float) -> Reweighting:
    """`spread` is the size of y, around which a user's loss is checked."""
    if type(loss) in (Tukey, Cauchy, Welsch):
        assert isinstance(loss, Redescending)
        return Reweighting(L2(), loss.values, loss.weights, loss.slopes)
    r = cp.Variable(3, name="r")
    return read_reweighting(expression_of(loss, r, f"The loss {loss!r}"), r, spread, repr(loss))


@np.errstate(all="ignore")
def read_reweighting(
    expression: Any, r: cp.Variable, spread: float, name: str, by_squares: bool = False
) -> Reweighting:
    """The base is the loss's kink at 0, if it has one and `by_squares` is false; else ½r²."""

    def refusal(why: str, remedy: str) -> InputError:
        return InputError(f"The loss {name} {why}, so reweighting cannot minimise it. {remedy}")

    try:
        knots = knots_of(f := _formula(expression, r))
    except Unreadable:
        atoms = "+, −, /, multiply, abs, maximum, minimum, huber, power, sqrt, exp, log, log1p and logistic"
        raise refusal("is not one function of each residual", f"Write it with numbers and {atoms}.") from None
    slopes = partial(_slopes, f)
    outward = np.array([side * slopes(side * spread * PROBES) for side in (-1.0, 1.0)])
    at_zero, beside = (np.array([-1, 1]) * slopes(np.array([-size, size])) for size in (NEAR_ZERO, NEAR_ZERO**0.5))
    rounding = SLOPE_ROUNDING * np.abs(outward[:, PROBES <= 1][np.isfinite(outward[:, PROBES <= 1])]).max(initial=0.0)
    if not np.isfinite(outward[:, 0]).all() or not np.isfinite(at_zero).all():
        raise refusal("is not finite on both sides of 0", "Apply log and sqrt to something positive, such as 1 + r².")
    if (outward < -rounding).any() or not (outward > 0).any():
        raise refusal("does not rise on both sides of r = 0", "Shift y, or drop the part in which it falls.")
    if (at_zero > 2 * beside + rounding).any():
        raise refusal("has an infinite slope at 0", "Move it off that point, as in cp.sqrt(cp.abs(r) + 0.01).")
    if any(kink.knot for kink in knots.kinks):
        raise refusal("has a kink away from 0 at which it bends up", "Round that kink off, as cp.huber does.")
    if by_squares or not knots.has_kink_at_zero:
        return Reweighting(L2(), partial(_values, f), partial(_over_residuals, f, EPS * spread), slopes)
    if not (at_zero > 0).all() or (np.diff(outward) > rounding).any():
        raise refusal("has a kink at 0, and is not concave on either side", "Round that kink off, as cp.huber does.")
    left, right = at_zero.tolist()
    base = (left + right) * Quantile(right / (left + right))
    return Reweighting(base, partial(_values, f), partial(_over_kink, f, left, right), slopes)


@np.errstate(all="ignore")
def as_convex(loss: Loss, spread: float) -> Loss | None:
    """With a fast form, if its slope never falls. The engine then takes it whatever its kinks and its minimum."""
    r = cp.Variable(3, name="r")
    try:
        f = _formula(expression_of(loss, r, f"The loss {loss!r}"), r)
        slopes = _slopes(f, spread * np.append(-PROBES[::-1], PROBES))
        slopes = slopes[np.isfinite(slopes)]
        is_convex = (np.diff(slopes) >= -SLOPE_ROUNDING * np.abs(slopes[1:])).all()
        form = row_structure(f)
    except Unreadable:
        return None
    return WithForm(loss, form, lambda tags, residuals: loss(residuals)) if is_convex else None


def slopes_of(loss: Loss, spread: float) -> RowLoss:
    """For those who ask only for its values and slopes."""
    if type(loss) in (Tukey, Cauchy, Welsch):
        scheme = reweighting(loss, spread)
        values, slopes = scheme.values, scheme.slopes
    else:
        r = cp.Variable(3, name="r")
        try:
            f = _formula(expression_of(loss, r, f"The loss {loss!r}"), r)
        except Unreadable:
            raise InputError(f"The loss {loss!r} is not one function of each residual. Write it as one.") from None
        values, slopes = partial(_values, f), partial(_slopes, f)
    return RowLoss(curves=((1.0, lambda r: Jet(values(r), slopes(r), 0.0)),))


def _formula(expression: Any, r: cp.Variable) -> Formula:
    parts = loss_parts(expression, r)
    if any(how != "sum" for _, how, _ in parts):
        raise Unreadable
    return Formula.sum([formula(part, r, edge=lambda inner: 0.0).times(k) for k, _, part in parts])


def _off_zero(r: Array) -> Array:
    """At 0 itself, a formula may divide by it."""
    return np.where(r == 0, NEAR_ZERO, r)


def _values(f: Formula, r: Array) -> Array:
    return f(_off_zero(r)).value + np.zeros(r.shape)


def _slopes(f: Formula, r: Array) -> Array:
    return f(_off_zero(r)).slope + np.zeros(r.shape)


def _over_residuals(f: Formula, least: float, r: Array) -> Array:
    """ψ(r)/r, taken no nearer to 0 than rounding resolves; there it may be infinite."""
    r = np.where(np.abs(r) < least, np.copysign(least, r), r)
    return np.maximum(_slopes(f, r) / r, 0.0)


def _over_kink(f: Formula, left: float, right: float, r: Array) -> Array:
    return np.maximum(_slopes(f, r) / np.where(r < 0, -left, right), 0.0)
