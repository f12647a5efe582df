"""The reduction loop: fold the rows, solve the small problem, check all rows, repeat."""

from collections.abc import Callable

import numpy as np

from lossform.data.arrays import Array
from lossform.errors import NotConverged
from lossform.solve.focus import Focus
from lossform.solve.small import Duals
from lossform.solve.step import Progress, Step, integer_step, solve_small
from lossform.solve.task import Task
from lossform.solve.view import View

MAX_ROUNDS = 300

Nearer = Callable[[View, float], tuple[Array, Duals]]


class Stalled(Exception):
    """The loop stopped short of the tolerance. `view` is the best that it saw."""

    def __init__(self, view: View) -> None:
        self.view = view


def settle(task: Task, x: Array, duals: Duals, nearer: Nearer | None = None) -> View:
    """Solve the task from x. Each round, rows join the kept set or the band widens, so the loop ends.

    `nearer` may offer a better point to start again from, when a band was too thin.
    """
    focus = Focus(task)
    view = focus.look(x, duals)  # fold the settled rows, keep the doubtful ones
    if len(task.frame.program.integer):
        return _search(view, focus)
    progress = Progress(view)
    for _ in range(MAX_ROUNDS):
        if progress.is_done(view):
            return view
        if progress.is_stuck:
            break
        step = solve_small(view, progress)
        # Check all rows at the new point, and keep any that crossed a break.
        trial = None if step is None else _advance(view, step, focus, progress)
        if trial is not None and not trial.overshot:
            progress.record(view, trial)
            view, focus.cusps = trial, focus.cusps or progress.slow >= 2
            continue
        progress.idle += not focus.widen()
        if nearer is None or focus.keeps_all:
            view = focus.look(view.x, view.duals, view)
        else:
            view = focus.look(*nearer(view, focus.count / 2))
    if progress.is_done(progress.best):
        return progress.best
    raise Stalled(progress.best)


def _search(view: View, focus: Focus) -> View:
    step, finished = integer_step(view)
    if step is None:
        stop = "before the time limit" if view.task.settings.seconds_left < 0 else f"({view.task.effort.status})"
        raise NotConverged(
            f"{view.task.effort.solver} found no point that meets the integer constraints {stop}. "
            "Check that they can all hold, or allow it more time."
        )
    view = focus.look(view.task.frame.moved(view.x, step.z), step.duals)
    if not finished:
        raise Stalled(view)
    return view


def _advance(view: View, step: Step, focus: Focus, progress: Progress) -> View | None:
    """Take the step. Where the small problem is only a Newton model, shorten it until the objective falls."""
    task, debt = view.task, 0.0
    if view.violation:  # meeting the constraints may cost this much
        duals = np.abs(np.append(step.duals.side, step.duals.rows))
        debt = 2 * task.survey.rows.weight * duals @ view.certificate.broken_by
    for t in 0.25 ** np.arange(20):
        snap = t == 1 and progress.idle != 3  # once without, in case snapping is what undoes each step
        x = task.frame.moved(view.x, t * step.z, step.duals.side if snap else None)
        trial = focus.look(x, step.duals, view, crossings=True)
        if not task.structure.curved or trial.fold.crossed > trial.plan.limit or trial.passes:
            return trial
        if trial.objective <= view.objective + t * debt + view.resolution or task.settings.seconds_left < 0:
            progress.damping = np.clip(progress.damping / (4 * t), 0.01, 10.0)
            if t < 1 or view.violation > task.settings.tol or not _swung_back(view, trial):
                return trial
            half = focus.look(task.frame.moved(view.x, step.z / 2), step.duals, view, crossings=True)
            return min(trial, half, key=lambda view: view.objective)
        focus.cusps |= t < 1
    return None


def _swung_back(view: View, trial: View) -> bool:
    """Whether the step only turned the gradient round, as Newton's does on |r|^1.5 near an exact fit."""
    before, after = view.folded.gradient, trial.folded.gradient
    return bool(before @ after < -(before @ before) / 2)
