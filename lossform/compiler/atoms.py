"""The common convex atoms as rows of the standard form.

CVXPY gives each entry of |e|, huber(e) or pos(e) a variable and two constraints. Here it is one row, and a variable
is added only for a nested term that needs its epigraph. Any other atom raises `Unreadable`, and is left to CVXPY.
"""

from collections.abc import Hashable
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.compiler.affine import Affine, constant, linear_maps, reduced_places, spread_over
from lossform.data.arrays import Array
from lossform.terms.internals import kind_of
from lossform.terms.jets import Unreadable, argument_of, formula
from lossform.terms.trees import scalar


class Rows(NamedTuple):
    """A piecewise linear-quadratic function of each entry of `value`, as in `Program`."""

    value: Affine
    lo: Any
    hi: Any
    smoothing: Any = 0.0


class Norms(NamedTuple):
    """‖tails[i]‖ ≤ heads[i], with the tails one after another."""

    heads: Affine
    tails: Affine


class Curves(NamedTuple):
    """Σ weights·f(value), where `node` is f of its `argument`; with a divisor t, Σ weights·t·f(value/t)."""

    value: Affine
    weights: Array
    node: Any
    argument: Any
    divisor: Affine | None = None


class Reader:
    """Collects the parts of a program. A convex expression is the maximum of its pieces, a concave one the minimum."""

    def __init__(self, allow_curves: bool) -> None:
        self.allow_curves = allow_curves
        self.parts: list[Rows | Norms] = []
        self.curves: list[Curves] = []
        self.linear: list[Affine] = []  # scalars, whose sum is a cost
        self.added: dict[Hashable, int] = {}  # the size of each new variable

    def affine(self, node: Any) -> Affine:
        (value,) = self.pieces(node)
        return value

    def add_cost(self, node: Any, weights: Array) -> None:
        """Σ weights·node, which is convex."""
        kind, args = kind_of(node), node.args
        if not weights.any():
            return
        if node.is_affine():
            self.linear.append(self.affine(node).times(weights[None]))
        elif self.allow_curves and _is_tilted_curve(node):
            self._add_curves(node, weights)
        elif (maps := linear_maps(node)) is not None:
            for part in maps:
                self.add_cost(part.argument, part.adjoint(weights))
        elif kind in ("abs", "norm1") and args[0].is_affine():
            weights = weights[reduced_places(node)] if kind == "norm1" else weights
            self._add_rows(self.affine(args[0]), weights, -1.0, 1.0)
        elif kind in ("abs", "norm1"):
            weights = weights[reduced_places(node)] if kind == "norm1" else weights
            self.add_cost(args[0], weights if args[0].is_convex() else -weights)
        elif kind in ("maximum", "minimum"):
            pieces = self.pieces(node)
            self._add_maximum(pieces if node.is_convex() else [-piece for piece in pieces], np.abs(weights))
        elif kind == "sum_largest" and node.size == 1:
            self._add_largest(args[0], node.k, weights[0])
        elif kind == "quad_over_lin" and args[1].is_constant():
            self._add_squares(args[0], weights[reduced_places(node)] / scalar(args[1].value), np.inf)
        elif kind == "HuberAtom":
            self._add_squares(args[0], weights, scalar(node.M.value))
        elif kind == "Power" and scalar(node.p.value) == 2 and _is_piecewise_linear(args[0]):
            self._add_squares(args[0], weights, np.inf)
        elif kind == "Power" and scalar(node.p.value) == 2 and _is_norm(args[0]):
            self._add_squares(args[0].args[0], weights[reduced_places(args[0])], np.inf)
        elif kind in ("max", "min", "norm_inf") or _is_norm(node):
            self.linear.append(self._epigraph(node).times(weights[None]))
        else:
            self._add_curves(node, weights)

    def bound(self, node: Any, limit: Affine) -> None:
        """node ≤ limit if it is convex; else node ≥ limit."""
        kind, args = kind_of(node), node.args
        if node.is_constant() or not (kind in ("max", "min", "norm_inf") or _is_norm(node)):
            for piece in self.pieces(node):
                self.add_inequality(limit - piece if node.is_convex() else piece - limit)
        elif _is_norm(node):
            self.parts.append(Norms(limit, self._single(args[0]).take(reduced_places(node).argsort(kind="stable"))))
        elif kind == "min" and args[0].is_affine():
            self.add_inequality(self.affine(args[0]) - limit.take(reduced_places(node)))
        else:
            self.bound(cp.abs(args[0]) if kind == "norm_inf" else args[0], limit.take(reduced_places(node)))

    def add_inequality(self, value: Affine) -> None:
        """value ≥ 0"""
        self.parts.append(Rows(value, -np.inf, 0.0))

    def pieces(self, node: Any) -> list[Affine]:
        kind, args = kind_of(node), node.args
        if node.is_constant():
            return [Affine({}, constant(node))]
        if isinstance(node, cp.Variable):
            return [Affine.of_variable(node.id, node.size)]
        if (maps := linear_maps(node)) is not None:
            *others, last = sorted(maps, key=lambda part: not part.argument.is_affine())
            rest = [part.apply(self._single(part.argument)) for part in others]
            pieces = self.pieces(last.argument) if last.matrix is None else [self._single(last.argument)]
            return [reduce(add, rest, last.apply(piece)) for piece in pieces]
        if kind == "abs":
            pieces = self.pieces(args[0])
            above, below = args[0].is_convex(), args[0].is_concave()
            return [*(pieces if above else ()), *(-piece for piece in pieces if below)]
        if kind in ("maximum", "minimum"):
            return [spread_over(arg, node.shape).apply(piece) for arg in args for piece in self.pieces(arg)]
        if kind == "norm1":
            return self.pieces(cp.sum(cp.abs(args[0]), axis=node.axis, keepdims=node.keepdims))
        if kind in ("max", "min", "norm_inf") or _is_norm(node):
            return [self._epigraph(node)]
        raise Unreadable

    def _variable(self, size: int) -> Affine:
        key = ("added", len(self.added))
        self.added[key] = size
        return Affine.of_variable(key, size)

    def _epigraph(self, node: Any) -> Affine:
        """A new variable that bounds the node. The DCP rules see to it that the bound is tight where it matters."""
        self.bound(node, limit := self._variable(node.size))
        return limit

    def _single(self, node: Any) -> Affine:
        pieces = self.pieces(node)
        return pieces[0] if len(pieces) == 1 else self._bound_of(pieces, 1.0 if node.is_convex() else -1.0)

    def _bound_of(self, pieces: list[Affine], sign: float = 1.0) -> Affine:
        limit = self._variable(pieces[0].size)
        for piece in pieces:
            self.add_inequality((limit - piece).scaled(sign))
        return limit

    def _add_rows(self, value: Affine, weights: Array, lo: float, hi: float, smoothing: float = 0.0) -> None:
        if not weights.all():
            value, weights = value.take(np.flatnonzero(weights)), weights[weights != 0]
        self.parts.append(Rows(value, lo * weights, hi * weights, smoothing / weights))

    def _add_maximum(self, pieces: list[Affine], weights: Array) -> None:
        if (hinges := _hinges(pieces)) is not None:
            for hinge in hinges:
                self._add_rows(hinge, weights, 0.0, 1.0)
        elif len(pieces) == 2:  # max(a, b) = (a + b)/2 + |a − b|/2
            self.linear.append((pieces[0] + pieces[1]).times(weights[None] / 2))
            self._add_rows(pieces[0] - pieces[1], weights, -0.5, 0.5)
        else:
            self.linear.append(self._bound_of(pieces).times(weights[None]))

    def _add_largest(self, node: Any, count: float, weight: float) -> None:
        """The sum of the k largest of e is the least of k·t + Σ pos(e − t). Those of |e| are those of e and −e."""
        level = self._variable(1)
        self.linear.append(level.scaled(weight * min(count, node.size)))
        is_abs = kind_of(node) == "abs" and node.args[0].is_affine()
        for piece in self.pieces(node) if is_abs else [self._single(node)]:
            self._add_rows(piece - level.broadcast(node.size), np.full(node.size, weight), 0.0, 1.0)

    def _add_squares(self, node: Any, weights: Array, huber_limit: float) -> None:
        """Σ weights·e², which grows linearly beyond the limit."""
        node, slope = node.args[0] if kind_of(node) == "abs" else node, 2 * huber_limit
        if node.is_affine():
            self._add_rows(self.affine(node), weights, -slope, slope, 0.5)
            return
        pieces = [piece if node.is_convex() else -piece for piece in self.pieces(node)]
        for hinge in _hinges(pieces) or [pieces[0] if len(pieces) == 1 else self._bound_of(pieces)]:
            self._add_rows(hinge, weights, 0.0, slope, 0.5)

    def _add_curves(self, node: Any, weights: Array) -> None:
        kind, args = kind_of(node), node.args
        if not self.allow_curves:
            raise Unreadable
        if kind not in ("HuberPerspectiveAtom", "quad_over_lin"):
            argument, divisor = argument_of(node), None
            value = self.affine(argument)
        elif all(arg.is_affine() for arg in args) and args[1].size == 1:
            value, divisor, argument = self.affine(args[0]), self.affine(args[1]), cp.Variable(args[0].size)
            weights = weights[reduced_places(node)] if kind == "quad_over_lin" else weights
            node = cp.square(argument) if kind == "quad_over_lin" else cp.huber(argument, node.M)
        else:
            raise Unreadable
        formula(node, argument, edge=lambda inner: 0.0)
        self.curves.append(Curves(value, weights, node, argument, divisor))


def _hinges(pieces: list[Affine]) -> list[Affine] | None:
    """If the pieces are 0 and others of which at most one is positive at a time, then those others."""
    others = [piece for piece in pieces if piece.blocks or piece.offset.any()]
    if len(others) == len(pieces) or not 1 <= len(others) <= 2:
        return None
    if len(others) == 2 and not ((total := others[0] + others[1]).is_constant and (total.offset <= 0).all()):
        return None
    return others


def _is_tilted_curve(node: Any) -> bool:
    """Whether it is smooth terms plus affine ones, all of one argument, as logistic(f) − y·f is. Their slopes cancel
    entry by entry, so apart they would look far larger than they are."""
    if kind_of(node) != "AddExpression" or node.size == 1:
        return False
    others = [arg for arg in node.args if not arg.is_affine()]
    if len(others) == len(node.args) or any(arg.is_qpwa() for arg in others):
        return False
    try:
        f = formula(node, argument_of(node), edge=lambda inner: 0.0)
    except Unreadable:
        return False
    return f.is_smooth


def _is_norm(node: Any) -> bool:
    return kind_of(node) == "Pnorm" and node.p == 2


def _is_piecewise_linear(node: Any) -> bool:
    return bool(node.is_affine() or node.is_pwl())
