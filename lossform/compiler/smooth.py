"""A smooth cost that is not quadratic, such as a logistic loss with a label for each row. It needs no cones: the
direct route takes Newton steps on it, and the certificate takes its gradient."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import TINY, Array, Matrix
from lossform.terms.jets import Formula, formula


class Expansion(NamedTuple):
    """To second order, the cost changes by Σ −slopes·(A·dx) + ½Σ curvatures·(bent·dx)²."""

    value: float
    slopes: Array
    curvatures: Array
    bent: Matrix


@dataclass(frozen=True)
class Smooth:
    """Σ weights·f(r), with r = b − A·x. If it has a divisor, the last row is t, and the cost is Σ weights·t·f(r/t)."""

    A: Matrix
    b: Array
    weights: Array
    has_divisor: bool
    node: Any  # f, as a CVXPY expression of `argument`
    argument: Any
    f: Formula

    def _arguments(self, x: Array) -> tuple[Array, float]:
        r = self.b - self.A @ x
        return (r[:-1] / r[-1], r[-1]) if self.has_divisor else (r, 1.0)

    def value(self, x: Array) -> float:
        """NaN outside the domain."""
        r, t = self._arguments(x)
        return float(t * self._weighed(self.f(r).value).sum()) if t > 0 else np.nan

    def _weighed(self, values: Any) -> Array:
        return np.where(self.weights != 0, self.weights * values, 0.0)

    def expansion(self, x: Array) -> Expansion:
        r, t = self._arguments(x)
        values, slopes, curvatures = map(self._weighed, self.f(r))
        value, curvatures = float(t * values.sum()) if t > 0 else np.nan, np.nan_to_num(curvatures, posinf=0.0)
        if not self.has_divisor:
            return Expansion(value, slopes, curvatures, self.A)
        ratios = r[:, None] if isinstance(self.A, np.ndarray) else sparse.csr_array(r[:, None])
        bent = self.A[:-1] - ratios @ self.A[-1:]
        return Expansion(value, np.append(slopes, (values - r * slopes).sum()), curvatures / t, bent)

    def extended(self, x: Array, share: float) -> "Smooth":
        """Finite everywhere: each atom with a limited domain turns into a parabola before its edge, at this share of
        the size that its argument has at x."""
        r, _ = self._arguments(x)

        def edge(inner: Formula) -> float:
            sizes = np.abs(inner(r).value)
            return share * float(np.median(sizes[sizes > TINY]) if (sizes > TINY).any() else 1.0)

        return replace(self, f=formula(self.node, self.argument, edge))
