"""The user's expressions, rewritten so that their cones are well scaled.

CVXPY's cone for a power compares its argument with 1, and loses digits if that is far larger or smaller.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array, dense
from lossform.terms.internals import HuberAtom, Inequality, Power
from lossform.terms.trees import rewrite, scalar, summands

CANCELLING = 1e-3  # an argument is sized this far from a point, so that one which cancels there keeps a size
POWERS = Power, HuberAtom, cp.quad_over_lin


@dataclass(frozen=True, eq=False)
class Rescaler:
    evaluate: Callable[[list[Any], Array], list[Any]]  # expressions, at a point
    typical: list[Array]  # points of the expected size
    near: Array | None  # a point near the solution, if one is known
    atoms: list[tuple[Any, Any, Array]] = field(default_factory=list)  # each with its argument's bound and scale

    def magnification(self, x: Array, raised: Array) -> float:
        """A cone holds (e/s)ᵖ to an absolute error, so the relative one grows by (s/e)ᵖ or by (e/s)ᵖ.

        No scale need be smaller than the argument at `raised`. A power at 0 has no error to magnify.
        """
        worst = 1.0
        for node, most, s in self.atoms:
            size, enough = (np.minimum(self._size(node, around(point, CANCELLING)), most) for point in (x, raised))
            ratio = np.maximum(size / s, s / np.maximum(size, enough))
            worst = max(worst, np.where(size > 0, ratio ** max(_exponent(node), 2.0), 1.0).max())
        return worst

    def tree(self, tree: Any) -> Any:
        return rewrite(tree, self._atom)

    @np.errstate(all="ignore")
    def constraint(self, given: cp.Constraint) -> tuple[cp.Constraint, Any]:
        """An equivalent constraint, and the ratio of the given one's dual to its own."""
        if not isinstance(given, Inequality) or given.expr.is_affine():
            return self.tree(given), 1.0
        parts = [(1.0, given.args[0]), (-1.0, given.args[1])] if given.shape else summands(given.expr)
        c = -sum(k * node.value for k, node in parts if node.is_constant())
        parts = [(k, node) for k, node in parts if not node.is_constant()]
        is_budget = all(k > 0 and node.is_nonneg() for k, node in parts) and np.all((c >= 0) & (c < np.inf))
        curved = [any(issubclass(atom, POWERS) for atom in node.atoms()) for _, node in parts]
        if not (is_budget and (any(curved) if np.any(c) else all(curved))):
            return self.tree(given), 1.0
        if len(parts) == 1 and (power := _as_power_of_norm(*parts[0])):
            k, norm, p = power  # k·‖e‖ᵖ ≤ c as ‖e‖ ≤ (c/k)^(1/p), whose cone has no scale of its own
            radius = np.power(c / k, 1 / p)
            return self.tree(norm <= radius), 1 / (p * k * radius ** (p - 1))
        first, *others = (k * self._within(node, c / k) for k, node in parts)
        return sum(others, first) <= c, 1.0 if np.any(c) else np.inf  # no finite dual holds a square at 0

    def _within(self, node: Any, top: Any) -> Any:
        """`tree` for a node that lies between 0 and `top`. That bounds its terms, often far below their usual size."""
        kind, args = type(node).__name__, node.args
        if node.is_affine():
            return self.tree(node)
        if all(arg.is_nonneg() for arg in args):
            if kind in ("AddExpression", "Sum", "max", "maximum"):
                return node.copy([self._within(arg, np.max(top)) for arg in args])
            if kind == "DivExpression":
                return self._within(args[0], top * dense(args[1].value)) / self.tree(args[1])
            if kind == "multiply" or (kind == "MulExpression" and args[args[0].is_constant()].ndim == 1):
                place = int(args[1].is_constant())
                weights = args[place].value
                if kind == "MulExpression" and weights.ndim == 2:
                    top, weights = np.max(top), weights.mean(axis=place)
                top = np.where(dense(weights) > 0, top / dense(weights), np.inf)
                return node.copy([self._within(arg, top) for arg in args])
        return self._atom(node.copy([self.tree(arg) for arg in args]), top)

    def _atom(self, node: Any, top: Any = np.inf) -> Any:
        """f(e) as sᵖ·f(e/s), with s the typical size of e given that f(e) ≤ top."""
        if isinstance(node, cp.Parameter):
            return cp.Constant(node.value)
        square = _is_sum_of_squares(node)
        if not (square or isinstance(node, Power | HuberAtom)) or node.is_constant():
            return node
        e, p, divisor = node.args[0], _exponent(node), scalar(node.args[1].value) if square else 1.0
        s = self._size(node, self.typical)
        if self.near is not None:
            s = np.where((found := self._size(node, around(self.near, CANCELLING))) > 0, found, s)
        top = top if np.shape(top) == np.shape(s) else np.max(top)
        most = np.power(top * divisor, 1 / p) if p > 1 else np.inf
        if isinstance(node, HuberAtom) and most >= node.M.value:  # its straight part reaches further
            most = top / node.M.value
        if not np.any(most):  # |e| vanishes where f(e) does, and has a slope there
            size = np.where(s > 0, s, 1.0) ** (p - 1) / divisor
            return cp.multiply(size, cp.sum(cp.abs(e), node.axis, node.keepdims) if square else cp.abs(e))
        s = np.where(s > 0, np.minimum(s, most), most)
        s = np.where((s > 0) & (s < np.inf), s, 1.0)
        self.atoms.append((node, most, s))
        if square:
            return s**2 / divisor * node.copy([e / s, cp.Constant(1.0)])
        if isinstance(node, Power):
            return cp.multiply(s**p, node.copy([e / s]))
        return s**2 * cp.huber(e / s, min(node.M.value, 2 * most) / s)

    def _size(self, node: Any, points: list[Array]) -> Any:
        """Of an atom's argument: for each entry of a power, unless they outnumber the variables, as residuals do."""
        sizes = np.max([np.abs(self.evaluate(node.args[:1], point)[0]) for point in points], axis=0)
        sizes = np.nan_to_num(sizes, posinf=0.0)
        if isinstance(node, Power) and sizes.size <= 2 * len(self.typical[0]):
            return sizes
        return sizes.max() if isinstance(node, cp.quad_over_lin) else np.median(sizes) or sizes.max()


def as_ball(given: Inequality) -> tuple[Inequality, float] | None:
    """k·‖e‖² ≤ c as ‖e‖ ≤ √(c/k), and the ratio of the given constraint's dual to that one's."""
    parts = [] if given.shape else summands(given.expr)
    varying = [(k, node) for k, node in parts if not node.is_constant()]
    if len(varying) != 1 or not (power := _as_power_of_norm(*varying[0])):
        return None
    (k, norm, p), c = power, -sum(k * scalar(node.value) for k, node in parts if node.is_constant())
    if not 0 < c < np.inf:
        return None
    radius = (c / k) ** (1 / p)
    return norm <= radius, 1 / (p * k * radius ** (p - 1))


def around(x: Array, distance: float) -> list[Array]:
    """Two points within this relative distance of x."""
    return list(x * np.random.default_rng(0).uniform(1 - distance, 1 + distance, (2, len(x))))


def _is_sum_of_squares(node: Any) -> bool:
    return isinstance(node, cp.quad_over_lin) and node.args[1].is_constant()


def _exponent(node: Any) -> float:
    return scalar(node.p.value) if isinstance(node, Power) else 2.0


def _as_power_of_norm(k: float, node: Any) -> tuple[float, Any, float] | None:
    """k·node as (k′, norm, p) with k′·normᵖ, if it is one."""
    if _is_sum_of_squares(node) and not node.shape:
        return k / scalar(node.args[1].value), cp.norm2(cp.vec(node.args[0], order="F")), 2.0
    if isinstance(node, Power) and (p := scalar(node.p.value)) > 1:
        return k, node.args[0] if node.args[0].is_nonneg() else cp.abs(node.args[0]), p
    return None
