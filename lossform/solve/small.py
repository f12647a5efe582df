"""The small problem that one pass leaves: a program in the step z from the current point."""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import Array, require_memory
from lossform.data.rows import Block
from lossform.solve.fold import PART, Fold, Kept, cusp_part, first_peak, first_wall
from lossform.solve.task import ROUNDING, Gauge, Task
from lossform.terms.program import NONE, Program


class Duals(NamedTuple):
    side: Array
    keys: Array = NONE  # of kept rows
    rows: Array = np.empty(0)

    def at(self, keys: Array, default: Array) -> tuple[Array, Array]:
        """The duals of these rows, and which of them were known."""
        if len(keys) == len(self.keys) and (keys == self.keys).all():
            return self.rows, np.ones(len(keys), dtype=bool)
        if not len(self.keys):
            return default, np.zeros(len(keys), dtype=bool)
        order = self.keys.argsort()
        place = order[np.minimum(self.keys.searchsorted(keys, sorter=order), len(order) - 1)]
        known = self.keys[place] == keys
        return np.where(known, self.rows[place], default), known


class Folded:
    """The loss at the point, and the folded rows' quadratic model of it, as a mean over rows.

    `pull` is the size of the rows' slopes, and `curvature` that of their second derivatives.
    """

    def __init__(self, task: Task, total: Fold, gauge: Gauge, hessian: Array) -> None:
        structure, weight, top_weight = task.structure, task.survey.rows.weight, task.survey.top_weight
        self.loss = total.value + structure.offset + structure.peak * total.top
        self.gradient, self.hessian = -task.mean_moment(total.moment), hessian
        self.pull = np.sqrt(total.squares / total.present) + structure.peak * top_weight / weight
        self.top = total.top / top_weight if structure.peak or structure.smooth_peaks else 0.0
        self.curvature = 0.0
        if structure.curves or any(hinge.soft for hinge in structure.hinges):
            beside = gauge.r + gauge.noise / 2  # exactly on a knot, neither piece would count
            self.curvature = structure.derivatives(beside, gauge.margin)[1].mean()
        for (k, t), (mass, slopes, moment, gram) in zip(structure.smooth_peaks, total.softmax, strict=True):
            g = task.mean_moment(moment) / mass
            self.loss += k * (total.top + t * np.log(mass))
            self.gradient = self.gradient - k * g
            self.hessian = self.hessian + k / t * (task.mean_gram(gram) / mass - weight * np.outer(g, g))
            self.pull += k * slopes / mass / weight
            self.curvature += k / t * top_weight**2 / weight

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.loss + self.gradient.sum() + self.hessian.trace()))


class Piece(NamedTuple):
    """Rows of the small problem with their duals, the sizes of their terms, and their rounding errors."""

    program: Program
    u: Array
    size: Array
    noise: Array


class Small:
    """Its rows are the side's, then the kept ones. `fresh` counts the rows that the last step found wanting."""

    def __init__(
        self, task: Task, x: Array, total: Fold, folded: Folded, gauge: Gauge, duals: Duals, cusps: bool
    ) -> None:
        self.task, self.fresh, self.keys = task, total.crossed, NONE
        self.kept = Kept.join(total.kept + total.worst) if total.kept else None
        total.kept = []
        self.side_value, self.side_gradient, self.side_noise = 0.0, np.zeros(task.frame.k), np.zeros(task.frame.k)
        pieces = [self._side(x, duals.side)] if task.frame.side.parts else []
        quadratic = Program.empty(task.frame.k)._replace(P=folded.hessian, c=folded.gradient)
        if self.kept is None:
            pieces.append(Piece(quadratic, quadratic.b, quadratic.b, quadratic.b))
        else:
            pieces.append(self._rows(self.kept, quadratic, gauge, duals, cusps))
        programs, *vectors = zip(*pieces, strict=True)
        self.program = Program.stack(programs, task.frame.k)
        self.u, self.size, self.noise = map(np.concatenate, vectors)

    def split(self, u: Array) -> Duals:
        first = len(u) - len(self.keys)
        return Duals(u[:first], self.keys, u[first:])

    def _side(self, x: Array, u: Array) -> Piece:
        frame, weight = self.task.frame, self.task.survey.rows.weight
        given, factors, magnitudes = frame.side.program, frame.row_factors, np.abs(x)
        here, terms = given.centred(x), abs(given.A) @ magnitudes + np.abs(given.b)
        self.side_value, self.side_gradient = given.value(x), here.c @ frame.M / weight
        self.side_noise = ROUNDING * (abs(given.P) @ magnitudes) @ abs(frame.M) / weight
        size = (terms + np.minimum(frame.own_floor, 1e3 * terms)) * factors + 1e-100 * frame.reach[0]
        program = frame.program._replace(c=self.side_gradient, b=here.b * factors)
        return Piece(program, u, given.by_cone(size), ROUNDING * given.by_cone(terms) * factors)

    def _rows(self, kept: Kept, quadratic: Program, gauge: Gauge, duals: Duals, cusps: bool) -> Piece:
        task, structure, weight = self.task, self.task.structure, self.task.survey.rows.weight
        self.keys, X, (b, lo, hi, soft, slopes, gain) = kept
        require_room(len(b), task)
        A = Block(X, b, None, 0).project(task.frame.seen)
        terms = abs(X) @ gauge.terms[1:] + (gauge.terms[0] + task.fine)
        size, parts = np.minimum(terms + np.abs(b), gauge.scale), self.keys // PART
        u, known = duals.at(self.keys, slopes / weight)
        if cusps:  # their heights have changed since they were solved
            u = np.where((parts == cusp_part(structure)) & (np.abs(b) > gauge.margin), slopes / weight, u)
        program = quadratic._replace(A=A, b=b, lo=lo / weight, hi=hi / weight, soft=soft * weight)
        if not structure.additive:
            A *= gain[:, None]
            terms *= np.abs(gain)
            if structure.peak:  # peak·t with ±w·r ≤ t; the last variable is the step in t from max|w·r|
                sides = parts >= first_peak(structure)
                top, cost = b[sides].max(), structure.peak * task.survey.top_weight / weight
                P, c = np.pad(program.P, (0, 1)), np.append(program.c, cost)
                program = program._replace(P=P, c=c, A=np.column_stack([A, sides]), b=b - top * sides)
                size, terms = np.where(sides, top, size), terms + sides * terms.max()
            self.fresh += int(np.count_nonzero(~known & (program.b >= 0) & (parts >= first_wall(structure))))
        return Piece(program, u, size, ROUNDING * (terms + np.abs(b)))

    def side_pull(self, unit: float) -> float:
        """The size of the side's slopes: all there is to go by, if the loss is flat here or is in the side."""
        frame = self.task.frame
        slopes = np.abs(self.side_gradient).sum() + frame.program.heights().sum()
        if not frame.side.has_loss:
            return float(max(slopes, 1e-3 * unit * frame.program.P.diagonal().sum()))
        # As a mean over the side's own variables, of which each row of the data has a few.
        return float(slopes + unit * frame.program.P.diagonal().sum()) / max(len(frame.program.c) - frame.k, 1)


def require_room(rows: float, task: Task) -> None:
    what = f"Solving {rows:,.0f} rows together (those on or near a kink, or all with reduce=False)"
    require_memory(4 * rows * task.frame.k, what, "Use a smooth loss, or fewer rows or columns.")
