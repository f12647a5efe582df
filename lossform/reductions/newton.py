"""Newton's method around a program, for its smooth costs: each is replaced by its quadratic model at the point."""

from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from lossform.compiler.smooth import Smooth
from lossform.data.arrays import Array, scale_rows
from lossform.terms.cones import infeasibility
from lossform.terms.program import Program

MOST_NEWTON_STEPS = 60
FIRST_EDGE, EDGE_SHRINK = 0.1, 0.1  # where a limited domain is extended, as a share of its argument's size
SETTLED = 1e-2  # a gain, as a share of the objective, after which the edge moves in
LEAST_EDGE = 1e-12  # a point that is still outside by then has no inside to go to
STEP_LENGTHS = 0.5 ** np.arange(40)
VALUE_ROUNDING = 1e-13  # of a sum over many rows
# Levenberg's damping, as a share of the typical curvature that is added to each row's. Without it, a coefficient whose
# rows all lie on straight pieces would have no Newton step.
FIRST_DAMPING, DAMPING_RANGE, EASING = 1e-2, (1e-12, 1.0), 30


@dataclass
class Newton:
    exact: tuple[Smooth, ...]
    program: Program
    tol: float
    edge: float = FIRST_EDGE
    terms: tuple[Smooth, ...] = field(init=False)  # extended beyond their domains, until the point is inside
    is_inside: bool = False
    damping: float = FIRST_DAMPING
    value: float = 0.0  # of those terms at the point

    @property
    def has_no_inside(self) -> bool:
        return self.edge < LEAST_EDGE and not self.is_inside

    def model(self, step: Program, x: Array, scales: Array) -> Program:
        """The program in the step, with the models added."""
        self.is_inside = self.is_inside or all(np.isfinite(term.value(x)) for term in self.exact)
        self.terms = self.exact if self.is_inside else tuple(term.extended(x, self.edge) for term in self.exact)
        self.value = 0.0
        for term in self.terms:
            value, slopes, curvatures, bent = term.expansion(x)
            self.value += value
            curvatures = np.maximum(curvatures, 0.0)
            curvatures += self.damping * np.median(curvatures[curvatures > 0] if curvatures.any() else 0.0)
            step = step._replace(c=step.c - (slopes @ term.A) * scales)
            if step.is_dense:
                root = scale_rows(bent, np.sqrt(curvatures))
                step = step._replace(P=step.P + (root.T @ root) * np.outer(scales, scales))
            else:
                used = curvatures > 0
                A = bent[used] @ sparse.diags_array(scales)
                step = Program.stack([step, Program.of_rows(A, 0.0, -np.inf, np.inf, 1 / curvatures[used])], len(x))
        return step

    def advance(self, x: Array, step: Array, u: Array) -> tuple[Array, bool]:
        """The longest part of the step that lowers the objective, and whether Newton's method has converged.

        A broken constraint is charged at twice its dual. Convergence is quadratic, so a step that gains under tol
        leaves a gradient under about tol.
        """
        if not self.terms:
            return x + step, True

        def rest(point: Array) -> float:
            broken = infeasibility(self.program, self.program.b - self.program.A @ point)
            return self.program.value(point) + 2 * self.program.by_cone(np.abs(u)) @ broken

        before = rest(x)
        size, before = abs(self.value) + abs(before), self.value + before
        for length in STEP_LENGTHS:
            point = x + length * step
            gain = before - rest(point) - sum(term.value(point) for term in self.terms)
            if gain >= -VALUE_ROUNDING * size:
                self.damping = float(np.clip(self.damping / (EASING * length**2), *DAMPING_RANGE))
                self.edge *= EDGE_SHRINK if length == 1 and gain <= SETTLED * size else 1.0
                return point, self.is_inside and length == 1 and gain <= self.tol / 10 * size
        return x, True
