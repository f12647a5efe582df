"""An elementwise CVXPY expression as a NumPy function that also gives its first two derivatives."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import TINY, Array, dense
from lossform.terms.internals import kind_of
from lossform.terms.row_loss import Jet, of_rows
from lossform.terms.trees import scalar

Marks = list[Any] | None  # if a list, each atom appends which of its branches each residual takes

LEAST_EXPONENT = -600.0  # slopes are taken no further out, so that underflow cannot make a falling loss look flat


class Formula(NamedTuple):
    """One node of the tree. `degree` bounds the polynomial degree of its pieces."""

    rule: Any  # a function that gives a Jet
    args: tuple["Formula", ...]
    degree: float

    def __call__(self, r: Array, marks: Marks = None) -> Jet:
        if not self.args:
            return self.rule(r)
        return self.rule(marks, *(arg(r, marks) for arg in self.args))

    @property
    def is_smooth(self) -> bool:
        """Whether none of its atoms has a kink."""
        return self.rule not in (_abs, _maximum, _minimum, _norm) and all(arg.is_smooth for arg in self.args)

    def times(self, factor: Any) -> "Formula":
        if np.ndim(factor) == 0 and factor == 1:
            return self
        return Formula(_multiply, (Formula(Constant(factor), (), 0), self), self.degree)

    @staticmethod
    def sum(terms: list["Formula"]) -> "Formula":
        return Formula(_add, tuple(terms), max(term.degree for term in terms))

    def take(self, index: Any) -> "Formula":
        """For some of the entries, each with its own constants."""
        if isinstance(self.rule, Constant):
            return self._replace(rule=Constant(of_rows(self.rule.value, index)))
        return self._replace(args=tuple(arg.take(index) for arg in self.args))


class Constant(NamedTuple):
    value: Any

    def __call__(self, r: Array) -> Jet:
        return Jet(self.value, 0.0, 0.0)


class Unreadable(Exception):
    """The expression is not one function, finite everywhere, applied to each residual."""


def formula(node: Any, r: Any, edge: Callable[[Formula], float] | None = None) -> Formula:
    """With `edge`, each entry may have constants of its own, and atoms may have a limited domain. Given an atom's
    argument, `edge` says below what value a parabola is to stand for it; 0 leaves it exact, and NaN outside."""
    if node is r:
        return Formula(_identity, (), 1)
    if node.is_constant():
        values = np.asarray(dense(node.value), dtype=float)
        if values.min() == values.max():
            return Formula(Constant(float(values.flat[0])), (), 0)
        if edge is None or values.shape != r.shape:
            raise Unreadable
        return Formula(Constant(values.ravel()), (), 0)
    kind, children = kind_of(node), node.args
    if node.shape != r.shape or not children:
        raise Unreadable
    if kind_of(children[0]) == "Vstack" and getattr(node, "axis", None) == 0:  # each column holds one residual's values
        kind, children = f"{kind} of rows", [line for block in children[0].args for line in _lines(block)]
        if getattr(node, "p", 2) != 2:
            raise Unreadable
    if edge and kind in ("kl_div", "rel_entr") and any(child.is_constant() for child in children):
        return formula(_relative_entropy(kind, *children), r, edge)
    args = tuple(formula(child, r, edge) for child in children)
    degree, p = max(arg.degree for arg in args), scalar(node.p.value) if kind == "Power" else np.nan
    if kind == "multiply" and args[0].degree and args[1].degree:
        return Formula(_product, args, args[0].degree + args[1].degree)
    if kind == "DivExpression" and args[1].degree:
        return Formula(_product, (args[0], Formula(_reciprocal, args[1:], np.inf)), np.inf)
    if kind == "multiply" and args[0].degree:
        args = args[::-1]
    if p >= 1:
        return Formula(partial(_power, p), args, degree * p if p in (1, 2) else np.inf)
    if kind == "HuberAtom" and node.M.is_constant():
        return Formula(partial(_huber, scalar(node.M.value)), args, 2 * degree)
    if kind in PIECEWISE_LINEAR:
        return Formula(PIECEWISE_LINEAR[kind], args, degree)
    if kind in SMOOTH:
        return Formula(SMOOTH[kind], args, np.inf)
    if edge and kind == "log1p":
        return formula(cp.log(1 + children[0]), r, edge)
    if edge and (p < 1 or kind in OF_POSITIVE):
        function = partial(_root, p) if p < 1 else OF_POSITIVE[kind]
        return Formula(partial(_of_positive, function, edge(args[0])), args, np.inf)
    raise Unreadable


def argument_of(node: Any) -> Any:
    """The affine expression to whose entries the node applies a function, if it is such a node."""
    if node.is_affine() and kind_of(node) != "Vstack":
        varying = [arg for arg in node.args if not arg.is_constant()]
        if kind_of(node) not in PIECEWISE_LINEAR or len(varying) != 1 or varying[0].shape != node.shape:
            return node
    return argument_of(next((arg for arg in node.args if not arg.is_constant()), node.args[0]))


def _relative_entropy(kind: str, a: Any, b: Any) -> Any:
    """a·log(a/b), and for `kl_div` also b − a, where one of the two is constant."""
    entropy = -cp.entr(a) - cp.multiply(a, cp.log(b))
    return entropy - a + b if kind == "kl_div" else entropy


def _lines(block: Any) -> list[Any]:
    """The lines that one argument of `vstack` adds."""
    if block.ndim < 2:
        return [block]
    if not block.is_constant():
        raise Unreadable
    return [cp.Constant(line) for line in dense(block.value)]


def _identity(r: Array) -> Jet:
    return Jet(r, 1.0, 0.0)


def _chain(x: Jet, value: Any, slope: Any, curvature: Any) -> Jet:
    """The jet of f∘x, from f, f′ and f″ at x."""
    second = curvature * x.slope**2
    return Jet(value, slope * x.slope, second + slope * x.curvature if np.any(x.curvature) else second)


def _mark(marks: Marks, *tests: Callable[[], Any]) -> None:
    if marks is not None:
        marks += [test() for test in tests]


def _add(marks: Marks, *terms: Jet) -> Jet:
    return Jet(*(sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)))


def _negate(marks: Marks, x: Jet) -> Jet:
    return Jet(-x.value, -x.slope, -x.curvature)


def _multiply(marks: Marks, k: Jet, x: Jet) -> Jet:
    """The first factor is a constant."""
    return Jet(k.value * x.value, k.value * x.slope, k.value * x.curvature)


def _divide(marks: Marks, x: Jet, k: Jet) -> Jet:
    return Jet(x.value / k.value, x.slope / k.value, x.curvature / k.value)


def _product(marks: Marks, a: Jet, b: Jet) -> Jet:
    curvature = a.curvature * b.value + 2 * a.slope * b.slope + a.value * b.curvature
    return Jet(a.value * b.value, a.slope * b.value + a.value * b.slope, curvature)


def _reciprocal(marks: Marks, x: Jet) -> Jet:
    value = 1 / x.value
    return _chain(x, value, -(value**2), 2 * value**3)


def _abs(marks: Marks, x: Jet) -> Jet:
    _mark(marks, lambda: x.value > 0)
    sign = np.where(x.value > 0, 1.0, -1.0)
    return Jet(np.abs(x.value), sign * x.slope, sign * x.curvature if np.any(x.curvature) else 0.0)


def _maximum(marks: Marks, *terms: Jet) -> Jet:
    def larger(a: Jet, b: Jet) -> Jet:
        first = a.value > b.value
        _mark(marks, lambda: first, lambda: a.slope > b.slope)  # the slopes cross between two close crossings
        slope, curvature = np.where(first, a.slope, b.slope), np.where(first, a.curvature, b.curvature)
        return Jet(np.maximum(a.value, b.value), slope, curvature)

    return reduce(larger, terms)


def _minimum(marks: Marks, *terms: Jet) -> Jet:
    return _negate(marks, _maximum(marks, *(_negate(marks, term) for term in terms)))


def _power(p: float, marks: Marks, x: Jet) -> Jet:
    _mark(marks, lambda: x.value > 0)
    if p == 2:
        return _chain(x, x.value**2, 2 * x.value, 2.0)
    lower = x.value ** (p - 1)
    return _chain(x, lower * x.value, p * lower, p * (p - 1) * lower / np.where(x.value == 0, 1.0, x.value))


def _huber(M: float, marks: Marks, x: Jet) -> Jet:
    _mark(marks, lambda: x.value > M, lambda: x.value < -M)
    inner = np.clip(x.value, -M, M)
    return _chain(x, inner * (2 * x.value - inner), 2 * inner, np.where(inner == x.value, 2.0, 0.0))


def _exp(marks: Marks, x: Jet) -> Jet:
    value = np.exp(np.maximum(x.value, LEAST_EXPONENT))
    return _chain(x, value, value, value)


def _logistic(marks: Marks, x: Jet) -> Jet:
    odds = np.exp(np.maximum(-np.abs(x.value), LEAST_EXPONENT))  # of the less likely side
    likelier = 1 / (1 + odds)
    rarer = odds * likelier
    return _chain(x, np.maximum(x.value, 0) + np.log1p(odds), np.where(x.value > 0, likelier, rarer), rarer * likelier)


def _log_sum_exp(marks: Marks, *terms: Jet) -> Jet:
    """log(eᵃ + eᵇ) = a + logistic(b − a)"""
    return reduce(lambda a, b: _add(marks, a, _logistic(marks, _add(marks, b, _negate(marks, a)))), terms)


def _norm(marks: Marks, *terms: Jet) -> Jet:
    def hypot(a: Jet, b: Jet) -> Jet:
        _mark(marks, lambda: a.value > 0, lambda: b.value > 0)
        norm = np.hypot(a.value, b.value)
        cos, sin = a.value / (norm + TINY), b.value / (norm + TINY)
        turning = (cos * b.slope - sin * a.slope) ** 2 / (norm + TINY)
        return Jet(norm, cos * a.slope + sin * b.slope, turning + cos * a.curvature + sin * b.curvature)

    return reduce(hypot, terms, Jet(0.0, 0.0, 0.0))


def _log(x: Array) -> Jet:
    return Jet(np.log(x), 1 / x, -1 / x**2)


def _entropy(x: Array) -> Jet:
    return Jet(-x * np.log(x), -np.log(x) - 1, -1 / x)


def _root(p: float, x: Array) -> Jet:
    value = x**p
    return Jet(value, p * value / x, p * (p - 1) * value / x**2)


def _of_positive(function: Callable[[Array], Jet], edge: float, marks: Marks, x: Jet) -> Jet:
    """Below a positive edge, the function's Taylor parabola at that edge."""
    if not edge:
        return _chain(x, *function(np.where(x.value > 0, x.value, np.nan)))
    inside = np.maximum(x.value, edge)
    (value, slope, curvature), beyond = function(inside), x.value - inside
    return _chain(x, value + beyond * (slope + beyond * curvature / 2), slope + beyond * curvature, curvature)


# By the name of CVXPY's class.
OF_POSITIVE = {"log": _log, "entr": _entropy}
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
