"""The way to a task's solution: a first guess, a fit to a sample, smooth steps on all rows, the exact loop."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from lossform.data.arrays import Array
from lossform.solve.focus import Focus
from lossform.solve.loop import Stalled, settle
from lossform.solve.proofs import may_fall
from lossform.solve.request import Settings
from lossform.solve.small import Duals
from lossform.solve.smoothing import can_creep, can_glide, creep, glide
from lossform.solve.step import Progress, solve_small
from lossform.solve.task import Gauge, Task
from lossform.solve.view import View
from lossform.terms.structure import Structure


def minimise(task: Task, x: Array, duals: Duals, warm: bool = False) -> View:
    """Solve the task. `warm` says that x is already as good as a fit to the sample."""
    if task.structure.curved and may_fall(task):  # Newton's method cannot tell far from endless
        with suppress(Stalled):
            minimise(_natively(task, task.structure.asymptote()), x, duals)
    if task.structure.smooth_peaks and not warm and (sharp := _sharp_solution(task, x, duals)):
        x, temperature = sharp.x, max(t for _, t in task.structure.smooth_peaks)
        # Its duals are the smooth peak's slopes at residuals within 40 temperatures of its own.
        if sharp.passes and 40 * temperature <= task.settings.tol * sharp.fold.top:
            sharp.folded.loss = Focus(task).glance(x, duals).folded.loss
            return sharp
    if can_glide(task):
        x, duals, view = glide(task, *((x, duals) if warm else _from_sample(task, x, duals)), warm)
        if view is not None:
            return view
    return settle(task, x, duals, creep if can_creep(task) else None)


def first_guess(task: Task, start: Array | None = None) -> tuple[Array, Duals]:
    """The user's θ `start`; else least squares on the pilot, with y clipped so that no outlier can carry it far."""
    survey, frame = task.survey, task.frame
    block, (middle, spread, _), d = survey.pilot.whole, survey.levels, len(frame.T)
    x = np.zeros(len(frame.side.program.c))
    if start is not None:
        x[:d] = start
        x[0] = (start[0] - survey.origin[0] + survey.origin[1:] @ start[1:]) * frame.side.declared.m.has_intercept
        if not frame.side.parts:  # no step could undo a part that the data cannot see
            x[:d] = survey.shape.seen(x[:d]) if survey.shape.null.size else x[:d]
    else:
        x[0] = middle * frame.side.declared.m.has_intercept
        if survey.pilot.n > 2 * d and frame.links is None:
            r = block.y.clip(middle - 10 * spread, middle + 10 * spread) - x[0]
            x[:d] += frame.seen @ (block.moment(block.weigh(r)) @ frame.seen) / survey.pilot.weight
    if start is None or not frame.side.parts:
        return x, Duals(np.zeros(len(frame.program.b)))
    r, lo, hi = frame.side.program.centred(x).b, frame.program.lo, frame.program.hi  # a penalty's slopes are its duals
    return x, Duals(np.where((hi - lo < np.inf) & (r != 0), np.where(r > 0, hi, lo), 0.0))


def _natively(task: Task, structure: Structure) -> Task:
    return replace(task, structure=structure, settings=Settings(deadline=task.settings.deadline))


def _best(task: Task, x: Array, duals: Duals) -> View:
    try:
        return settle(task, x, duals)
    except Stalled as stall:
        return stall.view


def _from_sample(task: Task, x: Array, duals: Duals) -> tuple[Array, Duals]:
    coarse = task.on_sample()
    if can_glide(coarse):
        x, duals, _ = glide(coarse, *_from_sample(coarse, x, duals))
    elif coarse.structure.curved:
        view = _best(coarse, x, duals)
        x, duals = view.x, view.duals
    else:
        x, duals = _rough_solve(coarse, x, duals)
    return x, Duals(duals.side)


def _rough_solve(task: Task, x: Array, duals: Duals) -> tuple[Array, Duals]:
    """A rough solve is good to a fraction of its step, so repeat it while the residuals collapse."""
    view = View(task, x, duals, band=np.inf)
    progress = Progress(view)
    for _ in range(6):
        if view.overshot or (step := solve_small(view, progress)) is None:
            break
        x, duals = task.frame.moved(x, step.z, step.duals.side), Duals(step.duals.side)
        if not progress.floor and Gauge(task, x).unit > progress.unit(view) / 10:
            break
        view = View(task, x, duals, band=np.inf)
    return x, duals


def _sharp_solution(task: Task, x: Array, duals: Duals) -> View | None:
    """At a low temperature, a smooth peak's solution is near the sharp one's, and Newton needs that start."""
    structure = task.structure
    if min(t for _, t in structure.smooth_peaks) > Gauge(task, x).sizes[-1] * task.survey.top_weight / 30:
        return None
    return _best(_natively(task, structure.sharpened()), x, duals)
