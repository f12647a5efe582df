"""One pass at a point, and all that follows from it: the small problem there, and the check of that point."""

from functools import cached_property
from typing import Any

import numpy as np

from lossform.data.arrays import Array, row_max, weighted_median
from lossform.solve.certificate import Certificate
from lossform.solve.fold import PART, Plan, fold
from lossform.solve.small import Duals, Folded, Small
from lossform.solve.task import ROUNDING, Gauge, Task


class View:
    """`gap` and `violation` judge x itself, on all rows.

    If the step to x `overshot`, by crossing too many folded rows or by overflowing, there is no small problem.
    """

    def __init__(
        self, task: Task, x: Array, duals: Duals, hessian: Array | None = None, since: "View | None" = None, **plan: Any
    ) -> None:
        """`hessian` stands in for the folded rows' own. Rows that crossed a break `since` that view are kept."""
        rows, out = task.survey.rows, task.out
        self.task, self.x, self.theta, self.gauge = task, x, x[: rows.p + 1], Gauge(task, x)
        constant = hessian is None and task.structure.quadratic and plan.get("fold_squares", True)
        hessian = task.recall(task.structure.hinges) if constant else hessian
        plan.update(hessian=hessian is None, whiten=task.whiten, top_weight=task.survey.top_weight, window=task.window)
        if since is not None:
            plan.update(previous=since.theta, out_is_previous=out is not None and out.x is since.x)
        self.plan = Plan(task.structure, self.theta, self.gauge.margin, out=None if out is None else out.values, **plan)
        self.fold = fold(rows, self.plan)
        task.effort.passes += 1
        if out is not None:
            out.x = x
        if self.fold.broken:
            rows.check()
        hessian = task.mean_gram(self.fold.hessian) if hessian is None else hessian
        if constant:
            task.remember(task.structure.hinges, hessian)

        self.folded = Folded(task, self.fold, self.gauge, hessian)
        self.overshot = self.fold.crossed > self.plan.limit or not self.folded.is_finite
        self.gap = self.violation = self.objective = np.inf
        if not self.overshot:
            self.small = Small(task, x, self.fold, self.folded, self.gauge, duals, self.plan.cusps)
            self.certificate = Certificate(task, x, self.gauge, self.folded, self.small)
            self.gap, self.violation = self.certificate.gap, self.certificate.violation
            self.objective = self.folded.loss + self.small.side_value
        self.duals = duals if self.overshot else self.small.split(self.small.u)

    @property
    def passes(self) -> bool:
        return max(self.gap, self.violation) <= self.task.settings.tol

    @property
    def leans_on_rounding(self) -> bool:
        """Whether a better point may hide where the data cannot see: this one is so far out there that its
        rounding blurs the user's residuals, or a force there is too weak to show in the objective."""
        task, gauge, side = self.task, self.gauge, self.task.frame.side
        if not (task.survey.shape.null.size and side.parts) or side.has_loss:
            return False
        size, tol = task.exposure @ np.abs(self.theta), task.settings.tol
        far = size > 1e4 * (gauge.spread + gauge.scale) and ROUNDING * size > tol * gauge.scale
        return bool(far or self.certificate.imbalance(self.x, self.certificate.u, 0.0) > tol)

    def beats(self, other: "View") -> bool:
        """Whether this point is clearly lower, even if the rounding of the user's θ all goes against it."""
        task, noise = self.task, ROUNDING * float(self.task.exposure @ np.abs(self.theta))
        rounding = noise * max(self.folded.pull, task.slope_at(noise)) * task.survey.rows.weight
        return self.objective + rounding + task.settings.tol * abs(self.objective) < other.objective

    @property
    def rank(self) -> tuple[float, float]:
        """The best view is the most feasible; of feasible ones, the lowest."""
        return max(self.violation, 1e-9), self.objective

    @property
    def resolution(self) -> float:
        """How much of the objective is rounding error."""
        folded, weight = self.folded, self.task.survey.rows.weight
        return 1e-12 * (abs(folded.loss) + abs(self.small.side_value)) + self.gauge.noise * folded.pull * weight

    @cached_property
    def misscaling(self) -> float:
        """Above 1 if the cones of the user's expressions were scaled for a point of another size."""
        side = self.task.frame.side
        if self.overshot or not side.has_powers:
            return 0.0
        if self.gauge.sizes[-1] + self.task.exposure[1:] @ self.gauge.terms[1:] <= self.gauge.noise:
            return 0.0  # y is constant, so there is no scale to find
        assert side.compiled is not None
        return side.compiled.rescaler.magnification(self.x, self.raised(0.0), *self.certificate.cone_weights) / 10

    def raised(self, least: Array | float) -> Array:
        """x with no coefficient below `least`, and nothing negligible beside its fellows or y's rounding."""
        compiled, d, exposure = self.task.frame.side.compiled, len(self.theta), self.task.exposure
        assert compiled is not None
        sizes = np.abs(self.x)
        floors = np.zeros(len(sizes))
        floors[:d] = np.where(exposure > 0, 10 * ROUNDING * self.gauge.spread / exposure, 0.0)
        used = sizes[1:d] * (row_max(compiled.program.A.T)[1:d] > 0)
        fellows = np.fmin(used.max(), (used * exposure[1:]).max() / exposure[1:])  # in value, and in effect
        floors[1:d] = np.fmax(floors[1:d], np.fmax(least, 1e-3 * fellows))
        for _, _, place in compiled.variables.own:
            floors[place] = 1e-3 * sizes[place].max()
        return np.copysign(np.maximum(sizes, floors), self.x)

    def check_expressions(self) -> None:
        """The cones stand for the user's expressions only if they are well scaled, so check those too."""
        side = self.task.frame.side
        if side.compiled and not self.overshot:
            x = self.x[: len(side.compiled.program.c)]
            excess = side.compiled.understatement(x)
            self.gap = max(self.gap, excess / self.task.survey.rows.weight / self.certificate.worth)
            if self.misscaling:
                self.gap = max(self.gap, self.certificate.cone_error * self.misscaling)
            self.violation, self.objective = max(self.violation, side.compiled.violation(x)), self.objective + excess

    def tilt(self, change: Array) -> None:
        """Add to the folded rows' gradient."""
        program = self.small.program
        self.folded.gradient = self.folded.gradient + change
        self.small.program = program._replace(c=program.c + np.pad(change, (0, len(program.c) - len(change))))

    def slopes(self, r: Array) -> Array:
        """The weighted slope of each row's loss: the derivative for folded rows, and the dual for kept ones."""
        rows, kept = self.task.survey.rows, self.small.kept
        slopes = self.task.structure.derivatives(r, self.gauge.margin, bridge=not self.plan.cusps)[0]
        slopes = slopes if rows.w is None else np.where(rows.w > 0, rows.w * slopes, 0.0)
        if kept is not None:
            derivatives, gains = kept.table[4:]
            np.add.at(slopes, kept.keys % PART, self.duals.rows * rows.weight * gains - derivatives)
        return slopes

    def median(self) -> float:
        """The weighted median of |r|, or NaN if the task's window missed it."""
        sizes, *weights = np.concatenate(self.fold.inside, axis=1)
        above = self.task.survey.rows.weight - self.fold.below - (weights[0].sum() if weights else len(sizes))
        return weighted_median(sizes, weights[0] if weights else None, self.fold.below, above)
