"""The user's expressions, rewritten so that their cones are well scaled.

CVXPY's cone for a power compares its argument with 1, and loses digits if that is far larger or smaller.
"""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.atoms.elementwise.power import Power
from cvxpy.constraints import Inequality

from lossform.data.arrays import Array, dense
from lossform.terms.trees import rewrite, summands

POWERS = Power, HuberAtom, cp.atoms.quad_over_lin


class Rescaler(NamedTuple):
    x: cp.Variable
    points: list[Array]  # values of x of the expected size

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
        square = isinstance(node, cp.atoms.quad_over_lin) and node.args[1].is_constant()
        if not (square or isinstance(node, Power | HuberAtom)) or node.is_constant():
            return node
        e, p = node.args[0], float(node.p.value) if isinstance(node, Power) else 2.0
        divisor, sizes = float(node.args[1].value) if square else 1.0, []
        for point in self.points:
            self.x.save_value(point)
            sizes.append(np.abs(e.value))
        s = np.nan_to_num(np.max(sizes, axis=0), posinf=0.0)
        if isinstance(node, Power) and np.size(s) < self.x.size and np.shape(top) in ((), e.shape):
            most = np.power(top, 1 / p) if p > 1 else np.inf
        else:
            s = np.max(s) if square else np.median(s) or np.max(s)
            most = np.power(np.max(top) * divisor, 1 / p) if p > 1 else np.inf
        if isinstance(node, HuberAtom) and most >= node.M.value:  # its straight part reaches further
            most = np.max(top) / node.M.value
        if not np.any(most):  # |e| vanishes where f(e) does, and has a slope there
            size = np.where(s > 0, s, 1.0) ** (p - 1) / divisor
            return cp.multiply(size, cp.sum(cp.abs(e), node.axis, node.keepdims) if square else cp.abs(e))
        s = np.where(s > 0, np.minimum(s, most), most)
        s = np.where((s > 0) & (s < np.inf), s, 1.0)
        if square:
            return s**2 / divisor * node.copy([e / s, cp.Constant(1.0)])
        if isinstance(node, Power):
            return cp.multiply(s**p, node.copy([e / s]))
        return s**2 * cp.huber(e / s, min(node.M.value, 2 * most) / s)


def _as_power_of_norm(k: float, node: Any) -> tuple[float, Any, float] | None:
    """k·node as (k′, norm, p) with k′·normᵖ, if it is one."""
    if isinstance(node, cp.atoms.quad_over_lin) and node.args[1].is_constant() and not node.shape:
        return k / float(node.args[1].value), cp.norm2(cp.vec(node.args[0], order="F")), 2.0
    if isinstance(node, Power) and (p := float(node.p.value)) > 1:
        return k, node.args[0] if node.args[0].is_nonneg() else cp.abs(node.args[0]), p
    return None
