"""The reduction loop: fold the rows, solve the small problem, check all rows, repeat."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lossform.data.arrays import Array
from lossform.data.survey import is_small
from lossform.solve import backends
from lossform.solve.fold import NO_BAND
from lossform.solve.proofs import prove_failure
from lossform.solve.ties import merge_ties
from lossform.solve.view import REACH, Duals, Task, View

MAX_ROUNDS = 300


class Stalled(Exception):
    """The loop stopped short of the tolerance. `view` is the best that it saw."""

    def __init__(self, view: View) -> None:
        self.view = view


def settle(
    task: Task, x: Array, duals: Duals, nearer: Callable[[View, float], tuple[Array, Duals]] | None = None
) -> View:
    """Solve the task from x. Either rows join the kept set or the band widens, so the loop ends.

    `nearer` may offer a better point to start again from, when a band was too thin.
    """
    focus = Focus(task)
    view = focus.look(x, duals)
    progress = Progress(view)
    for _ in range(MAX_ROUNDS):
        if progress.is_done(view):
            return view
        if progress.is_stuck or task.settings.seconds_left < 0:
            break
        step = solve_small(view, progress)
        trial = None if step is None else advance(view, step, focus)
        if trial is None or trial.overshot:  # too many rows were folded, or the model of the curves is poor
            progress.idle += not focus.widen()
            restart = nearer is not None and focus.count < task.survey.rows.n
            view = (
                focus.look(*nearer(view, focus.count / 2))
                if nearer and restart
                else focus.look(view.x, view.duals, view)
            )
        else:
            focus.cusps |= progress.record(view, trial)
            view = trial
    raise Stalled(progress.best)


@dataclass
class Step:
    z: Array
    duals: Duals
    snap: bool  # False after a round that gained nothing, in case snapping undid it


def solve_small(view: View, progress: "Progress", hessian: Array | None = None) -> Step | None:
    """The small problem's solution, or the nearest thing to it; None if it has none."""
    task, unit = view.task, progress.unit(view)
    if task.structure.curved and hessian is None:  # damping that fades as the fit converges
        hessian = np.diag(task.frame.mass**2) * (0.01 * min(view.gap, 1.0) * view.pull / unit)
    request, pull = view.request(unit, hessian)
    best, complete = None, view.plan.band == np.inf or not len(view.keys)
    if not complete and view.plan.band is not None and task.structure.kinked and task.structure.additive:
        request = request._replace(far=50.0)  # so long a step would cross the folded rows anyway
    request, share_out = merge_ties(request)
    for answer in backends.answers(request, task.effort):
        if answer.z is not None and (best is None or answer.error < best.error):
            best = answer
        if answer.error <= task.settings.tol or task.settings.seconds_left < 0:
            break
        if answer.status.startswith("unbounded") and not complete:
            return None
        if not progress.failures:
            prove_failure(view, request.program, complete)
        progress.failures += 1
    task.effort.kept_rows = len(view.keys)
    if best is None:
        progress.idle += complete
        progress.floor = REACH * unit  # perhaps the solution is only far away
        return None
    progress.idle += 2 * (best.error > max(task.settings.tol, 1e-4))
    length = np.abs(best.z).max()
    progress.floor = unit * length if length > REACH / 100 else 0.0
    return Step(unit * best.z, view.split(pull * share_out(best.u)), progress.idle != 3)


def advance(view: View, step: Step, focus: "Focus") -> View | None:
    """Take the step. Where the small problem is only a Newton model, shorten it until the objective falls."""
    task, debt = view.task, 0.0
    if view.violation:  # meeting the constraints may cost this much
        debt = (
            2 * task.survey.rows.weight * np.abs(np.append(step.duals.side, step.duals.rows)) @ view.broken_by
        )
    for t in 0.25 ** np.arange(20):
        x = task.frame.moved(view.x, t * step.z, step.duals.side if t == 1 and step.snap else None)
        trial = focus.look(x, step.duals, view, crossings=True)
        if not task.structure.curved or trial.fold.crossed > trial.plan.limit or trial.passes:
            return trial
        if trial.objective <= view.objective + t * debt + resolution(view) or task.settings.seconds_left < 0:
            return trial
        focus.cusps |= t < 1
    return None


def resolution(view: View) -> float:
    """How much of the objective is rounding error."""
    return (
        1e-12 * (abs(view.loss) + abs(view.side_value))
        + view.gauge.noise * view.pull * view.task.survey.rows.weight
    )


class Focus:
    """Which rows the passes keep."""

    def __init__(self, task: Task) -> None:
        rows, structure = task.survey.rows, task.structure
        self.task, self.cusps, self.uneven = task, False, not task.survey.even
        self.count = band_rows(task) if task.settings.reduce else np.inf
        self.worst = max(60, 4 * rows.p)
        if is_small(rows) and (structure.additive or rows.n < 5 * self.worst):
            self.count = np.inf

    def widen(self) -> bool:
        """Keep more rows from now on; False if there are no more."""
        more = self.count < self.task.survey.rows.n or (bool(self.task.structure.curves) and not self.cusps)
        self.count, self.cusps, self.uneven = 2.5 * self.count, True, True
        return more and not (self.task.structure.quadratic and self.task.structure.additive)

    def glance(self, x: Array, duals: Duals, last: View | None = None) -> View:
        """A pass for the gradient alone. Only the rows at the walls are kept."""
        zero = np.zeros((self.task.frame.T.shape[1],) * 2)
        return View(self.task, x, duals, hessian=zero, **self._carried(duals, last))

    def _carried(self, duals: Duals, last: View | None) -> dict[str, Any]:
        pinned = last.keys if last else duals.keys[duals.rows != 0]
        return {
            "pinned": np.sort(pinned),
            "worst": self.worst,
            "stride": max(self.task.survey.rows.n // self.worst, 1),
        }

    def look(self, x: Array, duals: Duals, last: View | None = None, crossings: bool = False) -> View:
        task, n = self.task, self.task.survey.rows.n
        cusps = self.cusps and bool(task.structure.curves)
        if self.count >= n:
            return View(task, x, duals, band=np.inf, cusps=cusps, fold_squares=task.settings.reduce)
        theta = x[: task.survey.rows.p + 1]
        probe = task.survey.shape.probe if self.uneven else None
        points = task.structure.breaks + (task.structure.cusps if cusps else ())
        carried = self._carried(duals, last)
        return View(
            task, x, duals, cusps=cusps, probe=probe, reach=task.survey.reach if self.uneven else None, rare=np.sqrt(n / self.count), **carried,
            band=NO_BAND if crossings and not cusps else band_width(task, theta, points, self.count, self.uneven),
            last=last if crossings and points else None, limit=self.count + len(carried["pinned"]) / 2,
        )  # fmt: skip


def band_rows(task: Task) -> float:
    """How many rows to keep near the breaks. The error of a smoothed fit sets the order, (p²n)^⅓."""
    rows = task.survey.rows
    return 2.5 * ((rows.p + 3) ** 2 * rows.n) ** (1 / 3)


def band_width(task: Task, theta: Array, points: tuple[float, ...], count: float, uneven: bool) -> float:
    """The distance from the points within which the sample expects `count` rows."""
    sample = task.survey.sample
    if not points:
        return 0.0
    r = sample.rowwise(lambda block: block.residuals(theta))
    distance = np.min([np.abs(r - point) for point in points], axis=0)
    if uneven:
        distance /= task.survey.sample_reach
    stands_for = np.ones(sample.n) if sample.count is None else sample.count
    if task.survey.rows.count is not None:
        stands_for = stands_for * (task.survey.rows.n / stands_for.sum())
    few = min(int(8 * count * sample.n / stands_for.sum()) + 100, sample.n)
    nearest = np.argpartition(distance, few - 1)[:few]
    nearest = nearest[distance[nearest].argsort()]
    return float(distance[nearest[min(stands_for[nearest].cumsum().searchsorted(count), few - 1)]])


class Progress:
    """Whether the loop is getting anywhere, and the scale on which to pose its next problem."""

    def __init__(self, view: View) -> None:
        task = view.task
        self.best, self.solves, self.idle, self.slow, self.failures = view, 0, 0, 0, 0
        self.floor = 0.0
        # One step of refinement makes least squares as accurate as a QR solve.
        refine = task.structure.quadratic and task.structure.additive and not task.frame.side.has_loss
        self.needed = 2 if refine and task.survey.shape.inflation > 100 and task.settings.is_native else 1

    def is_done(self, view: View) -> bool:
        return self.solves >= self.needed and (view.passes or len(view.program.integer) > 0)

    @property
    def is_stuck(self) -> bool:
        return self.idle > 5 or self.best.overshot

    def unit(self, view: View) -> float:
        """After a round that gained nothing, zoom in on the error that is left."""
        frame = view.task.frame  # a penalty can pull the fit away from a point that has no residuals
        unit = max(view.unit, 1e-3 * frame.reach[0] * bool(frame.side.parts))
        return max(unit * max(min(1e3 * view.gap, 1.0), 1e-10) if self.idle % 2 else unit, self.floor)

    def record(self, old: View, new: View) -> bool:
        """Take note of a step. True once Newton's method has proved slow."""
        self.solves += 1
        fell = new.objective < old.objective - resolution(old)
        gained = new.gap < min(old.gap, self.best.gap) / 2 or fell or new.fresh or self.solves == 1
        self.idle += not gained
        self.slow += new.gap > old.gap / 3
        self.best = min(new, self.best, key=rank)
        return self.slow >= 2


def rank(view: View) -> tuple[float, float]:
    """The best view is the most feasible; of feasible ones, the lowest."""
    return max(view.violation, 1e-9), view.objective
