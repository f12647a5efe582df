"""The check of a point on all rows: the KKT residuals and the duality gap of its small problem at z = 0.

Each error is measured against the size of the terms that make it up, so that no choice of units can hide
it, and is allowed its own rounding error, so that an exact fit can pass.
"""

from typing import Any

import numpy as np

from lossform.data.arrays import EPS, Array
from lossform.solve.balance import imbalance
from lossform.solve.kkt import Errors, Yardstick, errors, infeasibility
from lossform.solve.small import Folded, Small
from lossform.solve.task import ROUNDING, Gauge, Task
from lossform.terms.program import Program


class Certificate:
    def __init__(self, task: Task, x: Array, gauge: Gauge, folded: Folded, small: Small) -> None:
        self.task, self.gauge, self.folded, self.small = task, gauge, folded, small
        self.tol, program = max(task.settings.tol, 1e-15), small.program
        self.pull = folded.pull or self._pull_where_flat()
        self.yardstick = Yardstick(small.size + small.noise / self.tol, *self._forces())
        typical, weight = 2 * self.pull * max(gauge.scale, folded.top), task.survey.rows.weight
        if folded.pull:  # rows in a flat stretch of the loss add far less than that
            typical = min(typical, 1e-4 * typical + 5 * abs(folded.loss) / weight)
        self.worth = typical + 2 * self.pull * gauge.noise / self.tol + abs(small.side_value) / weight  # the objective

        self.broken_by = infeasibility(program) if task.frame.side.parts or task.structure.walls else np.empty(0)
        self.violation = float((self.broken_by / self.yardstick.size).max()) if len(self.broken_by) else 0.0
        self.gap, self.u = self._gap(x, small.u, program)
        # An exact fit may need no duals at all, and then the solver's are only noise.
        can_differ = self.gap > self.tol and (small.u.any() or task.frame.side.has_curved_cost)
        if can_differ and self._is_exact and (bare := self._bare_gap(x))[0] <= self.tol:
            (self.gap, self.u), small.u = bare, 0 * small.u

    def _bare_gap(self, x: Array) -> tuple[float, Array]:
        """With no duals. A cost that is 0, and cannot be less, needs none for its own variables either."""
        side, program, k = self.task.frame.side, self.small.program, self.task.frame.k
        if side.has_curved_cost and not (side.may_fall or self.task.structure.peak or side.value(x)):
            program = program._replace(c=np.where(np.arange(len(program.c)) < k, program.c, 0.0))
        return self._gap(x, 0 * self.small.u, program)

    def _gap(self, x: Array, u: Array, program: Program) -> tuple[float, Array]:
        """The worst relative error with these duals, and the valid duals nearest to them."""
        frame, size = self.task.frame, self.yardstick.size
        found = errors(program, u, size, self.pull, trust=1e-4)
        forces = self.yardstick.forces(program, found.u)
        if frame.links is not None:  # only the imbalance takes the links into account
            forces = np.append(np.full(frame.k, np.inf), forces[frame.k :])
        gap = found.worst(size, forces)
        if len(size):
            gap = max(gap, self._duality_gap(found, x) / self.worth)
        if frame.side.parts and not frame.side.has_loss and (gap <= self.tol or frame.links is not None):
            gap = max(gap, self.imbalance(x, found.u, self.pull))
        return gap, found.u

    @property
    def cone_error(self) -> float:
        """The largest error in a cone, relative to its size."""
        program, size = self.small.program, self.yardstick.size
        primal = errors(program, self.u, size, self.pull, trust=1e-4).primal
        return float((np.abs(primal) / size)[program.in_cone()].max(initial=EPS))

    @property
    def cone_weights(self) -> tuple[float, float]:
        """The largest dual of a cone: over the weakest pull of the data, and over all that could oppose it."""
        task, frame, spread, in_cone = self.task, self.task.frame, self.gauge.spread, self.small.program.in_cone()
        largest, pull = np.abs(self.u[in_cone]).max(initial=0.0), max(self.pull, task.slope_at(spread))
        linear = (np.abs(self.u) * self.small.noise / ROUNDING * ~in_cone)[: len(frame.program.b)].sum()
        others = (abs(self.small.side_value) / task.survey.rows.weight + linear) / spread
        data = pull * (task.exposure[1:] @ frame.reach[1 : len(frame.T)] / spread or 1.0)
        return largest / (pull * frame.mass[frame.mass > 0].min(initial=1.0)), largest / (data + others)

    @property
    def _is_exact(self) -> bool:
        side, rounding = self.task.frame.side, self.gauge.noise * self.folded.pull * self.task.survey.rows.weight
        return bool(side.parts and not side.has_loss and abs(self.folded.loss) <= 100 * rounding)

    def _pull_where_flat(self) -> float:
        usual = self.task.slope_at(self.task.frame.reach[0])
        return min(self.small.side_pull(self.gauge.unit), usual or np.inf) or usual or 1.0

    def _data_pull(self) -> float:
        """Where the fit is exact, only the side decides, however small it is beside the loss's slopes."""
        return self.folded.pull * (1e-4 if self._is_exact else 1.0)

    def _blur(self, noise: Any, mass: Any) -> Any:
        """The error that rounding in the residuals makes in a gradient. It cannot excuse a point that is far out."""
        blur = self.folded.curvature * noise
        return np.minimum(blur, 1e-4 * self.pull * mass) if self.gauge.scale > 1e6 * self.gauge.noise else blur

    def _forces(self) -> tuple[Array, Array]:
        """What the gradient along each variable is measured against: see `Yardstick`."""
        task, gauge, folded, small = self.task, self.gauge, self.folded, self.small
        frame, k = task.frame, task.frame.k
        blurred = self._blur(ROUNDING * (frame.blur @ gauge.terms + frame.mass * task.fine), frame.mass)
        rounding = (blurred + ROUNDING * self.pull * frame.cancellation) / self.tol
        if not folded.pull:  # a flat loss leaves a ridge free to reach 0, which is exact only to the rounding of y
            rounding += 100 * ROUNDING * frame.reach[0] * frame.program.P.diagonal()[:k] / self.tol
        force, share = np.abs(small.program.c) + 1e-300, np.ones(len(small.program.c))
        costs = np.abs(frame.program.c[k:])  # if the objective may fall for ever, the slightest of them counts
        pull = max(self.pull, folded.curvature * gauge.noise)
        least = 0.1 * pull * frame.mass[frame.mass > 0].min(initial=1e-5)  # below every pull of the data
        force[k:] += costs[costs > 0].min(initial=least) if frame.side.may_fall else least
        if frame.side.has_loss:
            force[:k] += rounding
        else:
            force[:k], share[:k] = self._data_pull() * frame.mass + rounding + 1e-300, 1e-3
        force[: len(small.side_noise)] += np.abs(small.side_gradient) + small.side_noise / self.tol
        return force, share

    def _duality_gap(self, found: Errors, x: Array) -> float:
        """A bound on it, without the constants of folded rows."""
        program, noise, frame, u = self.small.program, self.small.noise, self.task.frame, np.abs(found.u)
        gaps = np.maximum(u, program.heights()) * np.maximum(np.abs(found.primal) - noise, 0.0)
        total, d = 0.0, len(frame.T)
        # In a cone, rounding is no excuse: it can hide all that a badly scaled cone says.
        for _, rows, _ in program.cones:
            gaps[rows] = u[rows] * (self.broken_by[rows] + noise[rows] / 64)
            total += np.abs((found.u[rows] * program.b[rows]).sum(axis=1)).sum()
        if len(x) > d:
            own = x[d:] / frame.reach[d:] * frame.reach[0]
            total += np.abs(found.dual[frame.k : frame.k + len(own)]) @ np.abs(own)
        return float(total + gaps.sum())

    def imbalance(self, x: Array, u: Array, pull: float) -> float:
        """Of the forces on each coefficient. Those below the rounding of a loss with this slope are let pass."""
        frame, first = self.task.frame, len(self.task.frame.program.b)
        gradient = self.folded.gradient - (u[first:] @ self.small.program.A[first:])[: frame.k]
        force = self._data_pull() + 1e-3 * np.abs(u[first:]).sum() + self._blur(self.gauge.noise, 1.0) / self.tol
        return imbalance(self.task, x, u[:first], gradient @ frame.whitened, force, pull)
