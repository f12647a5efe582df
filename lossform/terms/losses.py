"""Losses of the residual r = y − prediction. Each one's CVXPY expression is its definition."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.errors import InputError
from lossform.terms.reading import loss_parts, read_loss, weighted_total
from lossform.terms.row_loss import PLQ, Jet, RowLoss, SmoothMaximum
from lossform.terms.rowwise import Rowwise
from lossform.terms.term import Own, Sum, Term, keep_number, require_function, required_arguments
from lossform.terms.trees import declare, reapplied
from lossform.terms.varying import read_varying, take, typical

NORMAL_MAD = 0.67449  # median|r| / σ for normal errors


class Loss(Term):
    """The base of all losses. A subclass defines `__call__`; `structure` is optional, and saves reading it."""

    fast_forms: tuple[str, ...] = ("structure", "total")
    is_convex = True

    def structure(self, n: int) -> RowLoss | None:
        """The fast form for n rows, or None if the loss does not treat every row alike."""
        r = cp.Variable(n, name="r")
        return read_loss(self.declared(r), r) if self.is_convex else None

    def declared(self, r: cp.Variable) -> cp.Expression:
        """Its expression, checked."""
        if not self.is_convex:
            raise InputError(
                f"This needs a convex loss, and {self!r} is not one. Use lf.fit, or a loss such as Huber()."
            )
        return declare(self, r, f"The loss {self!r}")

    def varying(self, n: int) -> "WithForm | None":
        """With a fast form in which each of n rows, tagged with its number, has constants of its own."""
        r = cp.Variable(n, name="r")
        if (form := read_varying(expression := self.declared(r), r)) is None:
            return None
        by_row = added([k * part for k, _, part in loss_parts(expression, r)])
        return WithForm(self, typical(form, partial(take, form)), lambda tags, new: reapplied(by_row, r, new, tags))

    def rowwise(self, n: int) -> Rowwise | None:
        """The loss of each of n rows, if it is a sum over them; their constants may differ."""
        r = cp.Variable(n, name="r")
        return Rowwise.read(self.declared(r), r)

    def total(self, r: cp.Variable, weights: Array | None) -> cp.Expression:
        """The weighted sum over rows."""
        return weighted_total(self.declared(r), r, weights, repr(self))

    @property
    def needs_scale(self) -> bool:
        """Whether a parameter is to be found from the residuals."""
        return False

    def at_scale(self, median: float) -> "Loss":
        """This loss with its open parameter set for residuals of this median size."""
        return self

    @classmethod
    def of(cls, value: Any) -> "Loss":
        if isinstance(value, Loss):
            return value
        if value is None:
            return NoLoss()
        require_function(value, "loss", "one such as lf.Huber(), or a function such as lambda r: cp.abs(r)")
        return ResponseLoss(((1.0, OfResponses(value)),)) if required_arguments(value) == 2 else OwnLoss(value)

    @classmethod
    def summing(cls, parts: tuple[tuple[float, Any], ...]) -> "Loss":
        if len(parts) > 1 and any(term.needs_scale for _, term in parts):
            raise InputError(
                "A loss cannot find its own scale in a sum of losses. Give it, as in Huber(delta) or Tukey(c)."
            )
        has_responses = any(isinstance(term, OfResponses) for _, term in parts)
        if has_responses and not all(term.is_convex and not term.needs_scale for _, term in parts):
            raise InputError("A loss of (y, f) can only be added to convex losses of a given scale. Drop the others.")
        return ResponseLoss(parts) if has_responses else LossSum(parts)


class OwnLoss(Own, Loss):
    pass


class OfResponses(Own, Loss):
    """The user's function of (y, f)."""


@dataclass(frozen=True, repr=False)
class ResponseLoss(Sum, Loss):
    """A sum of losses of which some take (y, f). It becomes a loss of r once it is given the responses."""


@dataclass(frozen=True, eq=False, repr=False)
class WithForm(Loss):
    """A loss with a fast form that `structure` could not read: one that differs from row to row, for example."""

    source: Loss
    form: RowLoss
    expression_of: Callable[[Any, cp.Variable], Any]  # for the rows with these tags, if any, and their residuals
    wraps_own = True

    def __repr__(self) -> str:
        return repr(self.source)

    def __call__(self, r: Any) -> Any:
        return self.source(r)

    def structure(self, n: int) -> RowLoss:
        return self.form


def added(values: list[Any]) -> Any:
    """Entry by entry if their shapes agree, and else as totals."""
    alike = len({value.shape for value in values}) == 1
    return reduce(add, (value if alike else cp.sum(value) for value in values))


class LossSum(Sum, Loss):
    def __call__(self, r: Any) -> Any:
        return added([k * term(r) for k, term in self.terms])

    @property
    def is_convex(self) -> bool:  # type: ignore[override]
        return all(term.is_convex for _, term in self.terms)

    def structure(self, n: int) -> RowLoss | None:
        total = RowLoss()
        for k, term in self.terms:
            if (part := term.structure(n)) is None:
                return None
            total += part * k
        return total

    def total(self, r: cp.Variable, weights: Array | None) -> cp.Expression:
        return sum(k * term.total(r, weights) for k, term in self.terms)

    @property
    def needs_scale(self) -> bool:
        return self.terms[0][1].needs_scale

    def at_scale(self, median: float) -> Loss:
        return LossSum(tuple((k, term.at_scale(median)) for k, term in self.terms))


@dataclass(frozen=True)
class NoLoss(Loss):
    """For a model in which the data enters only through penalties or constraints."""

    def __call__(self, r: Any) -> Any:
        return 0 * r

    def structure(self, n: int) -> RowLoss:
        return RowLoss()


@dataclass(frozen=True)
class L2(Loss):
    """Least squares: ½r²."""

    def __call__(self, r: Any) -> Any:
        return cp.square(r) / 2

    def structure(self, n: int) -> RowLoss:
        return RowLoss((PLQ(-np.inf, np.inf, smoothing=1.0),))


@dataclass(frozen=True)
class L1(Loss):
    """Least absolute deviations: |r|."""

    def __call__(self, r: Any) -> Any:
        return cp.abs(r)

    def structure(self, n: int) -> RowLoss:
        return RowLoss((PLQ(-1.0, 1.0),))


@dataclass(frozen=True)
class Huber(Loss):
    """½r² if |r| ≤ δ, else δ(|r| − ½δ).

    Without `delta`, δ = 1.345·median|r|/0.67449 at the fit's own solution: the fixed point reached from
    least squares. If that iteration collapses to 0, the fit is the L1 fit.
    """

    delta: float | None = None

    def __post_init__(self) -> None:
        if self.delta is not None:
            keep_number(self, "delta")

    def __call__(self, r: Any) -> Any:
        return cp.huber(r, self._known_delta) / 2

    def structure(self, n: int) -> RowLoss:
        return RowLoss((PLQ(-self._known_delta, self._known_delta, smoothing=1.0),))

    @property
    def _known_delta(self) -> float:
        if self.delta is None:
            raise InputError("Huber() has no delta until it is fitted. Give one, or use the fit's loss.")
        return float(self.delta)

    @property
    def needs_scale(self) -> bool:
        return self.delta is None

    def at_scale(self, median: float) -> Loss:
        if not self.needs_scale:
            return self
        return L2() if median == np.inf else Huber(1.345 * median / NORMAL_MAD) if median else L1()


@dataclass(frozen=True)
class Quantile(Loss):
    """Quantile regression: max(τr, (τ − 1)r)."""

    tau: float

    def __post_init__(self) -> None:
        keep_number(self, "tau", high=1)

    def __call__(self, r: Any) -> Any:
        return cp.maximum(self.tau * r, (self.tau - 1) * r)

    def structure(self, n: int) -> RowLoss:
        return RowLoss((PLQ(float(self.tau) - 1, float(self.tau)),))


@dataclass(frozen=True)
class Expectile(Loss):
    """Asymmetric least squares: |τ − 1[r < 0]|·r²."""

    tau: float

    def __post_init__(self) -> None:
        keep_number(self, "tau", high=1)

    def __call__(self, r: Any) -> Any:
        return self.tau * cp.square(cp.pos(r)) + (1 - self.tau) * cp.square(cp.neg(r))

    def structure(self, n: int) -> RowLoss:
        tau = float(self.tau)
        return RowLoss((PLQ(0.0, np.inf, smoothing=0.5 / tau), PLQ(-np.inf, 0.0, smoothing=0.5 / (1 - tau))))


@dataclass(frozen=True)
class EpsilonInsensitive(Loss):
    """The loss of support vector regression: max(|r| − ε, 0)."""

    epsilon: float

    def __post_init__(self) -> None:
        keep_number(self, "epsilon", ends="[)")

    def __call__(self, r: Any) -> Any:
        return cp.pos(cp.abs(r) - self.epsilon)

    def structure(self, n: int) -> RowLoss:
        return RowLoss((PLQ(0.0, 1.0, float(self.epsilon)), PLQ(-1.0, 0.0, -float(self.epsilon))))


@dataclass(frozen=True)
class LogCosh(Loss):
    """A smooth Huber loss: s²·log cosh(r/s)."""

    scale: float

    def __post_init__(self) -> None:
        keep_number(self, "scale")

    def __call__(self, r: Any) -> Any:
        s = self.scale
        return s**2 * (cp.logistic(2 * r / s) - r / s - np.log(2))

    def structure(self, n: int) -> RowLoss:
        return RowLoss(curves=((1.0, self._jet),), cusps=(0.0,))

    def _jet(self, r: Array) -> Jet:
        s = float(self.scale)
        x, tanh = np.abs(r / s), np.tanh(r / s)
        log_cosh = np.where(x < 1, np.log1p(-np.minimum(tanh**2, 0.9)) / -2, x - np.log1p(np.abs(tanh)))
        return Jet(s**2 * log_cosh, s * tanh, 1 - tanh**2)


@dataclass(frozen=True)
class LInf(Loss):
    """Minimax fitting: max|r|. Weights multiply r."""

    def __call__(self, r: Any) -> Any:
        return cp.max(cp.abs(r))

    def structure(self, n: int) -> RowLoss:
        return RowLoss(maximum=1.0)


@dataclass(frozen=True)
class SmoothLInf(Loss):
    """A smooth maximum: t·log Σ(e^{r/t} + e^{−r/t}). Weights multiply r."""

    temperature: float

    def __post_init__(self) -> None:
        keep_number(self, "temperature")

    def __call__(self, r: Any) -> Any:
        return self.temperature * cp.log_sum_exp(cp.hstack([r, -r]) / self.temperature)

    def total(self, r: cp.Variable, weights: Array | None) -> cp.Expression:
        return self(r if weights is None else cp.multiply(weights, r)[np.flatnonzero(weights)])

    def structure(self, n: int) -> RowLoss:
        return RowLoss(smooth_maxima=(SmoothMaximum(1.0, float(self.temperature)),))
