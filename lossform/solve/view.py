"""A fit's task, and the view of it from one point: the small problem there, and the check of that point."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from lossform.data.arrays import EPS, Array, require_memory, weighted_median
from lossform.data.rows import Block
from lossform.data.survey import MAX_INFLATION, Survey
from lossform.result import Effort
from lossform.solve.certificate import Errors, Yardstick, errors, infeasibility
from lossform.solve.fold import PART, Fold, Kept, Plan, first_wall, fold
from lossform.solve.frame import Frame
from lossform.solve.request import Request, Settings
from lossform.terms.program import NONE, Program
from lossform.terms.structure import Structure

ROUNDING = 8 * EPS  # the relative error allowed to a sum of products
REACH = 1e4  # a kink further than this many units reaches the backend as if it were this far


@dataclass
class Residuals:
    """Those of the last pass, and where it was made."""

    values: Array
    x: Array | None = None


@dataclass(frozen=True, eq=False)
class Task:
    survey: Survey
    structure: Structure
    frame: Frame
    settings: Settings
    effort: Effort
    out: Residuals | None = None  # if the rows are in memory
    window: tuple[float, float] | None = None

    def recall(self, key: Any) -> Array | None:
        """A Hessian that a fit to this data left behind, if it is in the same coordinates."""
        seen, hessian = self.survey.memo.get(key, (None, None))
        return hessian if seen is self.frame.seen or np.array_equal(seen, self.frame.seen) else None

    def remember(self, key: Any, hessian: Array) -> None:
        self.survey.memo[key] = self.frame.seen, hessian

    def on_sample(self) -> "Task":
        settings = self.settings._replace(
            solver="auto", options={}, rough=True, tol=1e-3 if self.survey.even else 1e-5
        )
        return Task(self.survey.coarser(), self.structure, self.frame, settings, Effort())

    @cached_property
    def whiten(self) -> Array | None:
        return self.frame.seen if self.survey.shape.inflation > MAX_INFLATION else None

    @cached_property
    def fine(self) -> float:
        """Residuals are exact to the rounding of a number of this size. Cones cost four digits."""
        return self.survey.levels[2] * (1e4 if self.frame.program.cones else 1.0)

    @cached_property
    def unseen(self) -> Array | None:
        """The null directions of X in z, if the frame mixes them with the others."""
        frame, null = self.frame, self.survey.shape.null
        if (
            not (frame.side.parts and null.size)
            or frame.side.has_loss
            or not frame.seen[:, -null.shape[1] :].any()
        ):
            return None
        first = len(frame.T) - frame.T.shape[1]
        return np.linalg.qr(linalg.solve_triangular(frame.T[first:], null[first:]))[0]

    @cached_property
    def top_weight(self) -> float:
        return top_weight(self.survey)

    def standardised_moment(self, moment: Any) -> Array:
        """A sum of rows from a pass, in z and as a mean."""
        if np.ndim(moment) == 0:
            return np.zeros(self.frame.seen.shape[1])
        return (moment @ self.frame.seen if self.whiten is None else moment) / self.survey.rows.weight

    def standardised(self, gram: Any) -> Array:
        """A Hessian from a pass, in z and as a mean."""
        seen = self.frame.seen
        if np.ndim(gram) == 0:
            return np.zeros((seen.shape[1],) * 2)
        return (seen.T @ gram @ seen if self.whiten is None else gram) / self.survey.rows.weight


def top_weight(survey: Survey) -> float:
    pilot = survey.pilot
    return (
        1.0 if pilot.w is None else float((pilot.w if pilot.count is None else pilot.w / pilot.count).max())
    )


def typical_slope(structure: Structure, survey: Survey, size: float) -> float:
    """The loss's slope at residuals of this size, as a mean over rows. 0 if it has no structure."""
    slopes = structure.derivatives(np.array([-size, size]), 0.0)[0]
    slope = np.abs(slopes).max() or max(
        (min(h.hi - h.lo, size / (h.soft or 1e-300)) for h in structure.hinges), default=0.0
    )
    w = top_weight(survey) if not structure.additive else 1.0
    peaks = structure.peak + sum(k * np.tanh(w * size / t) for k, t in structure.smooth_peaks)
    return float(min(slope, 1e150) + peaks * w / survey.rows.weight)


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


class Gauge:
    """The size of the residuals at θ, and of their rounding errors, from the pilot sample."""

    def __init__(self, task: Task, theta: Array) -> None:
        self.r = task.survey.pilot.whole.residuals(theta)
        self.sizes = np.sort(np.abs(self.r))
        self.scale = float(self.sizes[(len(self.r) - 1) // 2])
        self.spread, self.terms, shape = task.survey.levels[1], np.abs(theta), task.survey.shape
        if shape.null.size:  # drifting where the data cannot see earns no allowance for rounding
            unseen = shape.null @ (shape.root[shape.whiten.shape[1] :] @ theta[-len(shape.root) :])
            self.terms = np.minimum(
                self.terms,
                np.abs(theta - unseen) + 1e4 * (self.spread + self.scale) / np.append(1.0, shape.spread),
            )
        self.noise = ROUNDING * (task.fine + float(task.frame.magnitude @ self.terms))
        self.margin = min(task.settings.tol, 1e-7) / 10 * self.scale + self.noise

    @property
    def unit(self) -> float:
        """The median of the residuals that are more than rounding errors."""
        real = self.sizes[self.sizes.searchsorted(10 * self.noise) :]
        middle = float(real[(len(real) - 1) // 2]) if len(real) else self.noise
        return middle if len(real) > max(len(self.r) / 20, 1) else min(middle, self.spread)


class View:
    """One pass at x, and all that follows from it.

    `program` is the small problem, in the step z from x. Its rows are the side's, then the kept ones.
    `gap` and `violation` judge x itself, on all rows.
    """

    def __init__(
        self,
        task: Task,
        x: Array,
        duals: Duals,
        gauge: Gauge | None = None,
        hessian: Array | None = None,
        **plan: Any,
    ) -> None:
        rows, self.task, self.x = task.survey.rows, task, x
        self.theta = x[: rows.p + 1]
        self.gauge = gauge or Gauge(task, self.theta)
        constant = hessian is None and task.structure.quadratic and plan.get("fold_squares", True)
        hessian = task.recall(task.structure.hinges) if constant else hessian
        last = plan.pop("last", None)
        if last is not None:
            plan.update(previous=last.theta, out_is_previous=task.out is not None and task.out.x is last.x)
        self.plan = Plan(
            task.structure, self.theta, self.gauge.margin, hessian=hessian is None, whiten=task.whiten,
            top_weight=task.top_weight, window=task.window, out=task.out and task.out.values, **plan
        )  # fmt: skip
        self.fold: Fold = fold(rows, self.plan)
        task.effort.passes += 1
        if task.out is not None:
            task.out.x = x
        if self.fold.broken:
            rows.check()
        self.hessian = task.standardised(self.fold.hessian) if hessian is None else hessian
        if constant:
            task.remember(task.structure.hinges, self.hessian)
        self._total_up()
        self.overshot = self.fold.crossed > self.plan.limit
        self.gap = self.violation = self.objective = np.inf
        if not self.overshot and np.isfinite(self.loss + self.gradient.sum() + self.hessian.trace()):
            self._pose(duals)
            self._check()
        else:
            self.overshot = True

    def _total_up(self) -> None:
        """The loss, its folded gradient, and `pull`: the size of the slopes, as a mean over rows."""
        task, total = self.task, self.fold
        structure, weight = task.structure, task.survey.rows.weight
        self.loss = total.value + structure.offset + structure.peak * total.top
        self.gradient = -task.standardised_moment(total.moment)
        self.pull = np.sqrt(total.squares / total.present) + structure.peak * task.top_weight / weight
        self.curvature = 0.0
        if structure.curves or any(hinge.soft for hinge in structure.hinges):
            self.curvature = structure.derivatives(self.gauge.r, self.gauge.margin)[1].mean()
        for (k, t), (mass, slopes, moment, gram) in zip(structure.smooth_peaks, total.softmax, strict=True):
            g = task.standardised_moment(moment) * (weight / mass)
            self.loss += k * (total.top + t * np.log(mass))
            self.gradient = self.gradient - k * g / weight
            self.hessian = self.hessian + k / t * (task.standardised(gram) / mass - np.outer(g, g) / weight)
            self.pull += k * slopes / mass / weight
            self.curvature += k / t * task.top_weight**2 / weight

    def _pose(self, duals: Duals) -> None:
        """Build the program and its duals, and find the size and the rounding error of each of its rows."""
        task, frame, gauge = self.task, self.task.frame, self.gauge
        weight, k = task.survey.rows.weight, len(self.gradient)
        parts, us, sizes, noises = [], [], [], []
        self.side_value, self.side_force, self.side_noise = 0.0, 0.0, 0.0
        if frame.side.parts:
            given, magnitudes = frame.side.program, np.abs(self.x)
            here, terms = given.centred(self.x), abs(given.A) @ magnitudes + np.abs(given.b)
            parts.append(frame.program._replace(c=here.c @ frame.M / weight, b=here.b * frame.row_factors))
            us.append(duals.side)
            sizes.append(given.by_cone(terms + np.minimum(frame.row_floor, 1e3 * terms + 1e-97 * frame.row_floor)) * frame.row_factors)
            noises.append(ROUNDING * given.by_cone(terms) * frame.row_factors)
            self.side_gradient = parts[0].c
            self.side_value, self.side_force = given.value(self.x), np.abs(parts[0].c)
            self.side_noise = ROUNDING * (abs(given.P) @ magnitudes) @ abs(frame.M) / weight

        data = Program.empty(k)._replace(P=self.hessian, c=self.gradient)
        self.keys, self.fresh, self.kept = NONE, self.fold.crossed, None
        if self.fold.kept:
            self.keys, X, (b, lo, hi, soft, u, gain) = self.kept = Kept.join(self.fold.kept + self.fold.worst)
            self.fold.kept = []
            require_memory(
                4 * len(b) * k,
                "The rows that must be solved together",
                "Use fewer columns or rows, or reduce=True.",
            )
            A = Block(X, b, None, 0).project(frame.seen)
            terms = abs(X) @ gauge.terms[1:] + (gauge.terms[0] + task.fine)
            size = np.minimum(terms + np.abs(b), gauge.scale)
            slopes = u / weight
            u, known = duals.at(self.keys, slopes)
            if self.plan.cusps:  # their heights have changed since they were solved
                u = np.where(
                    (self.keys // PART == len(task.structure.hinges)) & (np.abs(b) > gauge.margin), slopes, u
                )
            data = Program(self.hessian, self.gradient, A, b, lo / weight, hi / weight, soft * weight)
            if not task.structure.additive:
                A *= gain[:, None]
                terms *= np.abs(gain)
                data, size = self._with_peak(data, size)
                terms += terms.max() * bool(task.structure.peak)
                self.fresh += np.count_nonzero(
                    ~known & (data.b >= 0) & (self.keys >= first_wall(task.structure) * PART)
                )
            us.append(u)
            sizes.append(size)
            noises.append(ROUNDING * (terms + np.abs(b)))
        self.program = Program.stack([*parts, data], k)
        self.u, self.size, self.noise = (
            np.concatenate(part) if part else np.empty(0) for part in (us, sizes, noises)
        )
        self.objective = self.loss + self.side_value

    def _with_peak(self, data: Program, size: Array) -> tuple[Program, Array]:
        """peak·max|w·r| is peak·t with ±w·r ≤ t. The last variable is the step in t from that maximum."""
        task = self.task
        if not task.structure.peak:
            return data, size
        sides = self.keys >= (first_wall(task.structure) + len(task.structure.walls)) * PART
        top = data.b[sides].max()
        cost = task.structure.peak * task.top_weight / task.survey.rows.weight
        data = data._replace(
            P=np.pad(data.P, (0, 1)),
            c=np.append(data.c, cost),
            A=np.column_stack([data.A, sides]),
            b=data.b - top * sides,
        )
        return data, np.where(sides, top, size)

    def _check(self) -> None:
        """The certificate: KKT residuals and the duality gap, each allowed its own rounding error."""
        task, frame, program = self.task, self.task.frame, self.program
        k, tol, weight = len(self.gradient), max(task.settings.tol, 1e-15), task.survey.rows.weight
        pull = (
            self.pull
            or min(
                self._side_pull(self.gauge.unit),
                typical_slope(task.structure, task.survey, frame.reach[0]) or np.inf,
            )
            or typical_slope(task.structure, task.survey, frame.reach[0])
            or 1.0
        )
        blurred = frame.blur @ self.gauge.terms + frame.mass * task.fine
        blurred *= self.curvature
        if (
            self.gauge.scale > 1e6 * self.gauge.noise
        ):  # a point so far out that its slopes are noise is not optimal
            blurred = np.minimum(blurred, 1e-4 / ROUNDING * pull * frame.mass)
        rounding = blurred + pull * (frame.magnitude @ np.abs(frame.seen) + (frame.mass == 0))
        force, share = np.abs(program.c), np.ones(len(program.c))
        force[k:] += 1e-6 * pull
        if frame.side.has_loss:
            force[:k] += ROUNDING * rounding / tol
        else:
            # Where the fit is exact, only the side decides, however small it is beside the loss's slopes.
            exact = frame.side.parts and abs(self.loss) <= 100 * self.gauge.noise * self.pull * weight
            force[:k], share[:k] = (
                self.pull * (1e-4 if exact else 1.0) * frame.mass + ROUNDING * rounding / tol,
                1e-3,
            )
        force[: np.size(self.side_force)] += self.side_force + self.side_noise / tol
        size = self.size + self.noise / tol
        self.yardstick = Yardstick(size, force + 1e-300, share)

        residual = max(
            self.gauge.scale,
            self.fold.top / task.top_weight * (not task.structure.walls or bool(task.structure.peak)),
        )
        self.worth = (
            2 * pull * (residual + self.gauge.noise / tol) + abs(self.side_value) / weight
        )  # the objective's size

        found = errors(program, self.u, size, pull, 1e-4)
        self.gap, self.violation = found.worst(size, self.yardstick.forces(program, found.u)), 0.0
        if frame.side.parts or task.structure.walls:
            self.broken_by = infeasibility(program)
            self.violation = float((self.broken_by / size).max(initial=0.0))
        if (
            task.unseen is not None
        ):  # along these, only the side acts, and no rounding of the data's is an excuse
            A, u = frame.program.A[:, :k], found.u[: len(frame.program.b)]
            terms = (self.side_force[:k] + np.abs(u) @ abs(A)) @ np.abs(task.unseen) + ROUNDING * pull / tol
            self.gap = max(
                self.gap, float((np.abs((self.side_gradient[:k] - u @ A) @ task.unseen) / terms).max())
            )
        if len(size):
            self.gap = max(self.gap, self._duality_gap(found) / self.worth)

    def _duality_gap(self, found: Errors) -> float:
        """A bound on it, without the constants of folded rows."""
        program, frame, u = self.program, self.task.frame, np.abs(found.u)
        gaps = np.maximum(u, program.heights()) * np.maximum(np.abs(found.primal) - self.noise, 0.0)
        total = 0.0
        for (
            _,
            rows,
            _,
        ) in program.cones:  # here rounding is no excuse: it can hide all that a badly scaled cone says
            gaps[rows] = u[rows] * (self.broken_by[rows] + self.noise[rows] / 64)
            total += np.abs((found.u[rows] * program.b[rows]).sum(axis=1)).sum()
        if len(own := self.x[len(self.theta) :]):
            k = len(self.gradient)
            total += (
                np.abs(found.dual[k : k + len(own)])
                @ np.abs(own / frame.reach[len(self.theta) :])
                * frame.reach[0]
            )
        return float(total + gaps.sum())

    def check_expressions(self) -> None:
        """The cones stand for the user's expressions only if they are well scaled, so check those too."""
        side = self.task.frame.side
        if side.compiled and not self.overshot:
            x = side.to_user(self.x)[: len(side.compiled.program.c)]
            self.violation = max(self.violation, side.compiled.violation(x))
            excess = side.compiled.understatement(x) / self.task.survey.rows.weight
            self.gap, self.objective = (
                max(self.gap, excess / self.worth),
                self.objective + excess * self.task.survey.rows.weight,
            )

    def _side_pull(self, unit: float) -> float:
        """The size of the side's slopes: all there is to go by, if the loss is flat here or is in the side."""
        if not self.task.frame.side.parts:
            return 0.0
        side = self.task.frame.program
        slopes = np.sum(self.side_force) + side.heights().sum()
        return float(slopes + unit * side.P.diagonal().sum() * (self.task.frame.side.has_loss or not slopes))

    @property
    def passes(self) -> bool:
        return max(self.gap, self.violation) <= self.task.settings.tol

    @property
    def duals(self) -> Duals:
        return self.split(self.u)

    def split(self, u: Array) -> Duals:
        first = len(u) - len(self.keys)
        return Duals(u[:first], self.keys, u[first:])

    @property
    def unit(self) -> float:
        """The expected length of the step: the size of the residuals, or the way to the constraints."""
        task, unit = self.task, self.gauge.unit
        if task.structure.peak or task.structure.smooth_peaks:
            unit = max(unit, self.fold.top / task.top_weight)
        elif self.curvature:
            unit = (
                max(unit, self.pull / self.curvature if self.fold.squares else 0.0)
                if not task.structure.curves
                else unit
            )
        return max(unit, self.broken_by.max()) if self.violation else unit

    def request(self, unit: float, hessian: Array | None = None) -> tuple[Request, float]:
        """The program scaled for a backend, and the unit of its duals. `hessian` adds to the folded rows' own."""
        task, program, (size, force, share) = self.task, self.program, self.yardstick
        if task.frame.side.has_loss:
            pull = self._side_pull(unit) or 1.0
        elif self.pull or not task.frame.side.parts:
            pull = (
                max(
                    self.pull,
                    typical_slope(task.structure, task.survey, unit)
                    if task.frame.side.parts or self.violation or not self.pull
                    else 0.0,
                )
                or 1.0
            )
        else:
            pull = (
                (self._side_pull(unit) if self.u.any() else 0.0)
                or typical_slope(task.structure, task.survey, unit)
                or 1.0
            )
        if hessian is not None:
            P = (
                np.pad(hessian, (0, len(program.c) - len(hessian)))
                if len(program.c) > len(hessian)
                else hessian
            )
            program = program._replace(
                P=program.P + type(program.P)(P) if not isinstance(program.P, np.ndarray) else program.P + P
            )
        program = program.in_units(unit, pull)
        if len(program.b) and not len(program.integer):
            ends = [np.where(program.soft > 0, program.soft * end, 0.0) for end in (program.lo, program.hi)]
            b = np.minimum(np.maximum(program.b, ends[0] - REACH), ends[1] + REACH)
            for group in program.cones:
                b[group.rows] = program.b[group.rows]
            program = program._replace(b=b)
        force = force / pull
        force[: len(self.gradient)] += 1e-3 * task.frame.mass * (not self.pull or self.violation > 0)
        yardstick = Yardstick(program.by_cone((size / unit).clip(1e-4, 1.0)), force, share)
        return Request(program, self.u / pull, yardstick, task.settings), pull

    def tilt(self, change: Array) -> None:
        """Add to the folded rows' gradient."""
        self.gradient = self.gradient + change
        self.program = self.program._replace(
            c=self.program.c + np.pad(change, (0, len(self.program.c) - len(change)))
        )

    def slopes(self, r: Array) -> Array:
        """The weighted slope of each row's loss: the derivative for folded rows, and the dual for kept ones."""
        rows = self.task.survey.rows
        slopes = self.task.structure.derivatives(r, self.gauge.margin, bridge=not self.plan.cusps)[0]
        slopes = slopes if rows.w is None else np.where(rows.w > 0, rows.w * slopes, 0.0)
        if self.kept is not None:
            np.add.at(
                slopes,
                self.keys % PART,
                self.duals.rows * rows.weight * self.kept.table[5] - self.kept.table[4],
            )
        return slopes

    def median(self) -> float:
        """The weighted median of |r|, or NaN if the task's window missed it."""
        inside = np.concatenate(self.fold.inside, axis=1)
        weights = inside[1] if len(inside) > 1 else None
        held = inside.shape[1] if weights is None else weights.sum()
        return weighted_median(
            inside[0], weights, self.fold.below, self.task.survey.rows.weight - self.fold.below - held
        )


def with_structure(task: Task, structure: Structure, **changes: Any) -> Task:
    return replace(task, structure=structure, **changes)
