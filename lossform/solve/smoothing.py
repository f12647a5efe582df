"""Steps that treat the loss as smooth. A smooth loss converges this way, and a kinked one comes near
enough that a thin band of rows settles it."""

from collections.abc import Callable

import numpy as np

from lossform.data.arrays import Array
from lossform.data.rows import Block
from lossform.data.survey import is_small
from lossform.solve.focus import Focus
from lossform.solve.small import Duals
from lossform.solve.step import Progress, solve_small
from lossform.solve.task import Task
from lossform.solve.view import View


def can_glide(task: Task) -> bool:
    rows, structure = task.survey.rows, task.structure
    if not task.settings.reduce or structure.smooth_peaks or structure.quadratic or is_small(rows):
        return False
    return structure.kinked or rows.n * (rows.p + 10) > 1e5


def can_creep(task: Task) -> bool:
    return can_glide(task) and task.structure.kinked and task.structure.additive


def glide(
    task: Task, x: Array, duals: Duals, warm: bool = False, retune: Callable[[View], bool] | None = None
) -> tuple[Array, Duals, View | None]:
    """Steps with the gradient of all rows and the Hessian of the sample, corrected by BFGS.

    Returns the last point, and its view if that is the solution. `retune` may change a view's task and
    gradient to those of a nearby loss, and says whether it did.
    """
    structure, settings = task.structure, task.settings
    finishes = settings.is_native and not (structure.kinked or settings.rough)
    task = task if finishes else task.roughly()
    view = Focus(task).glance(x, duals)
    if view.overshot:
        return x, duals, None
    H, progress, last_force = _first_hessian(view, warm, finishes), Progress(view), 0.0
    if retune:
        retune(view)
    for _ in range(30 if finishes or not structure.additive else 12):
        task.remember("glide", H)
        if (step := solve_small(view, progress, H)) is None or settings.seconds_left < 0:
            break
        x, s = task.frame.moved(view.x, step.z, step.duals.side), step.z[: len(H)]
        force = float(np.linalg.norm(H @ s))  # the gradient that this step is to remove
        left = force * (min(force / last_force, 1.0) if last_force else 0.4)
        within_walls = structure.additive or (last_force and not view.small.fresh)
        if not finishes and within_walls and left <= _near_enough(view):
            return x, step.duals, None
        if (trial := Focus(view.task).glance(x, step.duals, view)).overshot:
            break
        change = trial.folded.gradient - view.folded.gradient
        if not (retune and retune(trial)) and finishes and trial.passes:
            return x, step.duals, trial
        rose = change @ s > 2 * (s @ H @ s) or (not retune and trial.objective > view.objective + view.resolution)
        worse = rose and view.violation <= settings.tol and not trial.small.fresh
        H = _smoothed_hessian(trial) if s @ s > view.gauge.scale**2 and not worse else _bfgs(H, s, change)
        progress.slow += _setback(view, trial, worse)
        view, last_force = view if worse and not retune else trial, force + 1e-300
        if progress.slow > 3:
            break
    if can_creep(task) and settings.seconds_left > 0:
        return *creep(view), None
    return view.x, view.duals, None


def creep(start: View, count: float | None = None) -> tuple[Array, Duals]:
    """Where gliding overshoots, as with rare kinds of rows or extreme quantiles: keep a band of rows
    exactly, and let a fading multiple of the Hessian stand for the crossings of the others."""
    focus, H, damping = Focus(start.task.roughly()), _smoothed_hessian(start), 0.2
    focus.uneven, focus.count = True, count or focus.count
    view = focus.look(start.x, Duals(start.duals.side))
    for _ in range(15):
        if view.overshot or (step := solve_small(view, Progress(view), damping * H)) is None:
            break
        x, duals = view.task.frame.moved(view.x, step.z, step.duals.side), Duals(step.duals.side)
        left = np.linalg.norm(damping * H @ step.z[: len(H)])
        if left <= _near_enough(view) / 2 or view.task.settings.seconds_left < 0:
            return x, duals
        trial = focus.look(x, duals)
        if trial.objective <= view.objective + view.resolution or view.violation > 1e-6:
            view, damping = trial, damping / 3
        else:
            damping *= 5
    return view.x, Duals(view.duals.side)


def _setback(view: View, trial: View, worse: bool) -> int:
    """How much a step counts against gliding; at 4 it ends."""
    task = view.task
    if not task.structure.kinked:
        return trial.gap > 0.7 * view.gap and not trial.small.fresh
    return (2 if task.survey.even else 4) * (task.structure.additive and (worse or trial.gap > view.gap))


def _near_enough(view: View) -> float:
    """A gradient that the band's rows can absorb, or, for a sample, one that is below its sampling error."""
    task, rows = view.task, view.task.survey.rows
    kinks, is_sample = [hinge for hinge in task.structure.hinges if not hinge.soft], rows.count is not None
    if is_sample or not kinks:
        return view.folded.pull * np.sqrt(task.frame.k / rows.n) / (2 if is_sample else 20)
    # Rows on the light side of a lopsided kink are few, so that side sets what a band can absorb.
    balance = min(2 * np.sqrt(max(hi, 0) * max(-lo, 0)) / (hi - lo) or 1.0 for lo, hi, _, _ in kinks)
    height = max(hi - lo for lo, hi, _, _ in kinks)
    return (0.15 if task.survey.even else 0.1 * balance) * height * Focus(task).count / rows.n


def _bfgs(H: Array, s: Array, change: Array) -> Array:
    """The update for a step s and the gradient's change, damped so that H stays positive definite."""
    Hs = H @ s
    if not s @ Hs > 0:
        return H
    change = change if change @ s > 0.1 * (s @ Hs) else 0.1 * Hs
    return H + np.outer(change, change) / (change @ s) - np.outer(Hs, Hs) / (s @ Hs)


def _first_hessian(view: View, warm: bool, finishes: bool) -> Array:
    """Along a path, the last fit's Hessian serves while the start is near; else an exact one pays for itself."""
    last = view.task.recall("glide") if warm else None
    if last is not None and view.gap < 3e-3:
        return last
    return _smoothed_hessian(view, exact=finishes and last is not None and not view.task.survey.rows.lazy)


def _smoothed_hessian(view: View, exact: bool = False) -> Array:
    """The sample's Hessian, with each sharp hinge spread over the rows nearest to it."""
    task, theta, gauge, structure = view.task, view.theta, view.gauge, view.task.structure
    # With few rows a column, so rough a Hessian would cost more passes than the exact one does.
    exact |= task.survey.sample.n < 30 * len(theta) and not (structure.kinked or task.settings.rough)
    widths = []
    for hinge in structure.hinges:  # a quarter of the rows, or fewer if the hinge is in a tail
        tail = min(np.count_nonzero(gauge.r <= hinge.knot), np.count_nonzero(gauge.r >= hinge.knot))
        count = min(max(int(tail) // 2, 2 * len(theta)), len(gauge.r) - 1)
        width = np.partition(np.abs(gauge.r - hinge.knot), count)[count]
        widths.append(max(width, gauge.scale / 10) + gauge.noise)  # ties on the knot would make it 0
    margin, whiten = 1e-2 * gauge.scale + gauge.noise, task.whiten

    def curvature(r: Array) -> Array:
        h = structure.curve(r, margin)[2] if structure.curves else np.zeros(len(r))
        for hinge, width in zip(structure.hinges, widths, strict=True):
            if hinge.soft * (hinge.hi - hinge.lo) > width:
                h += hinge.curvature(hinge.slope(r))
            else:
                h += (np.abs(r - hinge.knot) <= width) * ((hinge.hi - hinge.lo) / (2 * width))
        return h

    blend = 0.3 if structure.kinked else 1e-3 if exact else 0.02  # towards the mean, to steady rare kinds of rows
    mean = curvature(gauge.r).mean() or 1e-3 * view.folded.pull / task.frame.reach[0]

    def gram(block: Block) -> Array:
        return block.gram(block.weigh((1 - blend) * curvature(block.residuals(theta)) + blend * mean), whiten)

    return task.mean_gram((task.survey.rows if exact else task.survey.sample).sum(gram))
