"""An elementwise CVXPY expression as a NumPy function that also gives its first two derivatives."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy.special import expit

from lossform.data.arrays import Array, dense
from lossform.terms.structure import Jet
from lossform.terms.trees import scalar

Marks = list[Any] | None  # if a list, each atom appends which of its branches each residual takes


class Formula(NamedTuple):
    """One node of the tree. `degree` bounds the polynomial degree of its pieces."""

    rule: Callable[..., Jet]
    args: tuple["Formula", ...]
    degree: float

    def __call__(self, r: Array, marks: Marks = None) -> Jet:
        if not self.args:
            return self.rule(r)
        return self.rule(marks, *(arg(r, marks) for arg in self.args))


class Unreadable(Exception):
    """The expression is not one function, finite everywhere, applied to each residual."""


def formula(node: Any, r: cp.Variable) -> Formula:
    if node is r:
        return Formula(_identity, (), 1)
    if node.is_constant():
        values = dense(np.asarray(node.value) if np.isscalar(node.value) else node.value)
        if values.min() != values.max():
            raise Unreadable
        return Formula(partial(_constant, float(values.flat[0])), (), 0)
    kind, children = type(node).__name__.removesuffix("Approx"), node.args
    if node.shape != r.shape or not children:
        raise Unreadable
    if type(children[0]).__name__ == "Vstack" and getattr(node, "axis", None) == 0:
        kind, children = f"{kind} of rows", children[0].args  # each column holds one residual's values
        if children[0].ndim > 1 or getattr(node, "p", 2) != 2:
            raise Unreadable
    args = tuple(formula(child, r) for child in children)
    degree = max(arg.degree for arg in args)
    if kind == "Power" and (p := scalar(node.p.value)) >= 1:
        return Formula(partial(_power, p), args, degree * p if p in (1, 2) else np.inf)
    if kind == "HuberAtom":
        return Formula(partial(_huber, scalar(node.M.value)), args, 2 * degree)
    if kind in PIECEWISE_LINEAR:
        return Formula(PIECEWISE_LINEAR[kind], args, degree)
    if kind in SMOOTH:
        return Formula(SMOOTH[kind], args, np.inf)
    raise Unreadable


def _identity(r: Array) -> Jet:
    return r, 1.0, 0.0


def _constant(value: float, r: Array) -> Jet:
    return value, 0.0, 0.0


def _chain(x: Jet, value: Any, slope: Any, curvature: Any) -> Jet:
    """The jet of f∘x, from f, f′ and f″ at x."""
    second = curvature * x[1] ** 2
    return value, slope * x[1], second + slope * x[2] if np.any(x[2]) else second


def _mark(marks: Marks, *tests: Callable[[], Any]) -> None:
    if marks is not None:
        marks += [test() for test in tests]


def _add(marks: Marks, *terms: Jet) -> Jet:
    value, slope, curvature = (sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True))
    return value, slope, curvature


def _negate(marks: Marks, x: Jet) -> Jet:
    return -x[0], -x[1], -x[2]


def _multiply(marks: Marks, a: Jet, b: Jet) -> Jet:
    """One factor is a constant, as the expression is convex."""
    k, x = (a[0], b) if np.ndim(a[0]) == 0 else (b[0], a)
    return k * x[0], k * x[1], k * x[2]


def _divide(marks: Marks, x: Jet, k: Jet) -> Jet:
    return x[0] / k[0], x[1] / k[0], x[2] / k[0]


def _abs(marks: Marks, x: Jet) -> Jet:
    _mark(marks, lambda: x[0] > 0)
    sign = (x[0] > 0) * 2.0 - 1.0
    return np.abs(x[0]), sign * x[1], sign * x[2] if np.any(x[2]) else 0.0


def _maximum(marks: Marks, *terms: Jet) -> Jet:
    def larger(a: Jet, b: Jet) -> Jet:
        first = a[0] > b[0]
        _mark(marks, lambda: first, lambda: a[1] > b[1])  # the slopes cross between two close crossings
        return np.maximum(a[0], b[0]), np.where(first, a[1], b[1]), np.where(first, a[2], b[2])

    return reduce(larger, terms)


def _minimum(marks: Marks, *terms: Jet) -> Jet:
    return _negate(marks, _maximum(marks, *(_negate(marks, term) for term in terms)))


def _power(p: float, marks: Marks, x: Jet) -> Jet:
    _mark(marks, lambda: x[0] > 0)
    if p == 2:
        return _chain(x, x[0] ** 2, 2 * x[0], 2.0)
    lower = x[0] ** (p - 1)
    return _chain(x, lower * x[0], p * lower, p * (p - 1) * lower / (x[0] + (x[0] == 0)))


def _huber(M: float, marks: Marks, x: Jet) -> Jet:
    _mark(marks, lambda: x[0] > M, lambda: x[0] < -M)
    inner = np.clip(x[0], -M, M)
    return _chain(x, inner * (2 * x[0] - inner), 2 * inner, 2.0 * (inner == x[0]))


def _exp(marks: Marks, x: Jet) -> Jet:
    value = np.exp(x[0])
    return _chain(x, value, value, value)


def _logistic(marks: Marks, x: Jet) -> Jet:
    slope = expit(x[0])
    return _chain(x, np.maximum(x[0], 0) + np.log1p(np.exp(-np.abs(x[0]))), slope, slope * (1 - slope))


def _log_sum_exp(marks: Marks, *terms: Jet) -> Jet:
    """log(eᵃ + eᵇ) = a + logistic(b − a)"""
    return reduce(lambda a, b: _add(marks, a, _logistic(marks, _add(marks, b, _negate(marks, a)))), terms)


def _norm(marks: Marks, *terms: Jet) -> Jet:
    def hypot(a: Jet, b: Jet) -> Jet:
        _mark(marks, lambda: a[0] > 0, lambda: b[0] > 0)
        norm = np.hypot(a[0], b[0])
        cos, sin = a[0] / (norm + 1e-300), b[0] / (norm + 1e-300)
        turning = (cos * b[1] - sin * a[1]) ** 2 / (norm + 1e-300)
        return norm, cos * a[1] + sin * b[1], turning + cos * a[2] + sin * b[2]

    return reduce(hypot, terms, (0.0, 0.0, 0.0))


# By the name of CVXPY's class. Atoms with a restricted domain, such as log, are left to CVXPY.
PIECEWISE_LINEAR: dict[str, Callable[..., Jet]] = {
    "AddExpression": _add,
    "NegExpression": _negate,
    "multiply": _multiply,
    "DivExpression": _divide,
    "abs": _abs,
    "maximum": _maximum,
    "minimum": _minimum,
    "Sum of rows": _add,
    "max of rows": _maximum,
    "min of rows": _minimum,
}
SMOOTH: dict[str, Callable[..., Jet]] = {
    "exp": _exp,
    "logistic": _logistic,
    "log_sum_exp of rows": _log_sum_exp,
    "Pnorm of rows": _norm,
}
