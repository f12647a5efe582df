"""Getting near the solution cheaply: fit a sample, then take quasi-Newton steps on all rows.

A smooth loss converges this way. A kinked one comes near enough that a thin band of rows settles it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from lossform.data.arrays import Array
from lossform.data.survey import is_small
from lossform.solve.loop import Focus, Progress, Stalled, band_rows, resolution, settle, solve_small
from lossform.solve.proofs import may_fall
from lossform.solve.request import Settings
from lossform.solve.view import Duals, Gauge, Task, View, with_structure


def minimise(task: Task, x: Array, duals: Duals, warm: bool = False) -> View:
    """Solve the task. `warm` says that x is already as good as a fit to the sample."""
    if task.structure.curved and may_fall(task):  # Newton's method cannot tell far from endless
        with suppress(Stalled):
            minimise(
                with_structure(
                    task, task.structure.asymptote(), settings=Settings(deadline=task.settings.deadline)
                ),
                x,
                duals,
            )
    if task.structure.smooth_peaks and not warm:
        x = _from_peak(task, x, duals)
    if can_glide(task):
        if not warm:
            x, duals = _from_sample(task, x, duals)
        x, duals, view = glide(task, x, duals, warm=warm)
        if view is not None:
            return view
    return settle(
        task,
        x,
        duals,
        creep if can_glide(task) and task.structure.kinked and task.structure.additive else None,
    )


def first_guess(task: Task) -> tuple[Array, Duals]:
    """Least squares on the pilot sample, with y clipped so that no outlier can carry it far."""
    survey, frame = task.survey, task.frame
    block, (middle, spread, _) = survey.pilot.whole, survey.levels
    x = np.zeros(len(frame.side.program.c))
    x[0] = middle * frame.side.declared.m.has_intercept
    if survey.pilot.n > 2 * len(frame.T):
        r = block.y.clip(middle - 10 * spread, middle + 10 * spread) - x[0]
        x[: len(frame.T)] += frame.seen @ (block.moment(block.weigh(r)) @ frame.seen) / survey.pilot.weight
    return x, Duals(np.zeros(len(frame.program.b)))


def can_glide(task: Task) -> bool:
    rows, structure = task.survey.rows, task.structure
    if not task.settings.reduce or structure.smooth_peaks or structure.quadratic or is_small(rows):
        return False
    return structure.kinked or rows.n * (rows.p + 10) > 1e5


def _from_sample(task: Task, x: Array, duals: Duals) -> tuple[Array, Duals]:
    coarse = task.on_sample()
    if can_glide(coarse):
        x, duals, _ = glide(coarse, *_from_sample(coarse, x, duals))
        return x, Duals(duals.side)
    if coarse.structure.curved:
        try:
            view = settle(coarse, x, duals)
        except Stalled as stall:
            view = stall.view
        return (x, duals) if view.overshot else (view.x, Duals(view.duals.side))
    progress = None
    for _ in range(6):  # a rough solve is good to a fraction of its step
        view = View(coarse, x, duals, band=np.inf)
        if view.overshot or (step := solve_small(view, progress := progress or Progress(view))) is None:
            break
        x, duals = task.frame.moved(x, step.z, step.duals.side), Duals(step.duals.side)
        if not progress.floor and Gauge(coarse, x[: len(view.theta)]).unit > view.unit / 10:
            break
    return x, duals


def _from_peak(task: Task, x: Array, duals: Duals) -> Array:
    """At a low temperature, the smooth peak's solution is near the sharp one's, and Newton needs that start."""
    structure = task.structure
    if (
        min(t for _, t in structure.smooth_peaks)
        > Gauge(task, x[: len(task.frame.T)]).unit * task.top_weight / 10
    ):
        return x
    sharp = replace(
        structure, peak=structure.peak + sum(k for k, _ in structure.smooth_peaks), smooth_peaks=()
    )
    try:
        return settle(
            with_structure(task, sharp, settings=task.settings._replace(solver="auto", options={})), x, duals
        ).x
    except Stalled as stall:
        return stall.view.x


def glide(
    task: Task, x: Array, duals: Duals, retune: Callable[[View], bool] | None = None, warm: bool = False
) -> tuple[Array, Duals, View | None]:
    """Steps with the gradient of all rows and the Hessian of the sample, corrected by BFGS.

    Returns the last point, and its view if that is the solution. `retune` may change a view's task and
    gradient to those of a nearby loss, and says whether it did.
    """
    structure, settings = task.structure, task.settings
    finishes = settings.is_native and not (structure.kinked or settings.rough)
    task = task if finishes else _rough(task)
    view = Focus(task).glance(x, duals)
    if view.overshot:
        return x, duals, None
    H, progress, last = task.recall("glide") if warm and view.gap < 3e-3 else None, Progress(view), np.inf
    H = _smoothed_hessian(view, exact=warm and finishes and "glide" in task.survey.memo) if H is None else H
    if retune:
        retune(view)
    for _ in range(30 if finishes or not structure.additive else 12):
        task.remember("glide", H)
        step = solve_small(view, progress, H)
        if step is None or settings.seconds_left < 0:
            break
        x, s = task.frame.moved(view.x, step.z, step.duals.side), step.z[: len(H)]
        force = np.linalg.norm(H @ s)  # the gradient that this step is to remove
        settled = structure.additive or (progress.solves and not view.fresh)
        if (
            not finishes
            and settled
            and force * (min(force / last, 1.0) if progress.solves else 0.4) <= _near_enough(view)
        ):
            return x, step.duals, None
        trial = Focus(view.task).glance(x, step.duals, view)
        if trial.overshot:
            break
        change = trial.gradient - view.gradient
        if not (retune and retune(trial)) and finishes and trial.passes:
            return x, step.duals, trial
        rose = change @ s > 2 * (s @ H @ s) or (
            not retune and trial.objective > view.objective + resolution(view)
        )
        worse = rose and view.violation <= settings.tol and not trial.fresh
        moved_far = s @ s > view.gauge.scale**2 and not worse
        H, last = _smoothed_hessian(trial) if moved_far else _bfgs(H, s, change), force
        progress.solves += 1
        if structure.kinked:
            progress.slow += (
                (2 if task.survey.even else 4) * (worse or trial.gap > view.gap) * structure.additive
            )
        else:
            progress.slow += trial.gap > 0.7 * view.gap and not trial.fresh
        view = view if worse and not retune else trial
        if progress.slow > 3:
            break
    if structure.kinked and structure.additive and settings.seconds_left > 0:
        return *creep(view), None
    return view.x, view.duals, None


def creep(start: View, count: float | None = None) -> tuple[Array, Duals]:
    """Where gliding overshoots, as with rare kinds of rows or extreme quantiles: keep a band of rows
    exactly, and let a fading multiple of the Hessian stand for the crossings of the others."""
    focus, H, damping = Focus(_rough(start.task)), _smoothed_hessian(start), 0.2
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
        if trial.objective <= view.objective + resolution(view) or view.violation > 1e-6:
            view, damping = trial, damping / 3
        else:
            damping *= 5
    return view.x, Duals(view.duals.side)


def _rough(task: Task) -> Task:
    return replace(task, settings=task.settings._replace(solver="auto", options={}, rough=True, tol=1e-5))


def _near_enough(view: View) -> float:
    """A gradient that the band's rows can absorb, or, for a sample, one that is below its sampling error."""
    task = view.task
    rows, heights = task.survey.rows, [h.hi - h.lo for h in task.structure.hinges if not h.soft]
    if rows.count is not None or not heights:
        return view.pull * np.sqrt(len(view.gradient) / rows.n) / (2 if rows.count is not None else 20)
    # Rows on the light side of a lopsided kink are few, so that side sets what a band can absorb.
    balance = min(
        2 * np.sqrt(max(h.hi, 0) * max(-h.lo, 0)) / (h.hi - h.lo) or 1.0
        for h in task.structure.hinges
        if not h.soft
    )
    return (0.15 if task.survey.even else 0.1 * balance) * max(heights) * band_rows(task) / rows.n


def _bfgs(H: Array, s: Array, change: Array) -> Array:
    """The update for a step s and the gradient's change, damped so that H stays positive definite."""
    Hs = H @ s
    if not s @ Hs > 0:
        return H
    change = change if change @ s > 0.1 * (s @ Hs) else 0.1 * Hs
    return H + np.outer(change, change) / (change @ s) - np.outer(Hs, Hs) / (s @ Hs)


def _smoothed_hessian(view: View, exact: bool = False) -> Array:
    """The sample's Hessian, with each sharp hinge spread over the rows nearest to it."""
    task, theta, gauge = view.task, view.theta, view.gauge
    structure, sample = task.structure, task.survey.sample
    if (exact and not task.survey.rows.lazy) or (
        sample.n < 30 * len(theta) and not (structure.kinked or task.settings.rough)
    ):
        sample = task.survey.rows  # so rough a Hessian would cost more passes than the exact one does
    widths = []
    for hinge in structure.hinges:  # a quarter of the rows, or fewer if the hinge is in a tail
        tail = min(np.mean(gauge.r <= hinge.knot), np.mean(gauge.r >= hinge.knot))
        count = min(max(int(len(gauge.r) * tail / 2), 2 * len(theta)), len(gauge.r) - 1)
        widths.append(np.partition(np.abs(gauge.r - hinge.knot), count)[count] + gauge.noise)

    def curvature(r: Array) -> Array:
        h = structure.curve(r, 1e-2 * gauge.scale + gauge.noise)[2] if structure.curves else np.zeros(len(r))
        for hinge, width in zip(structure.hinges, widths, strict=True):
            height = hinge.hi - hinge.lo
            if hinge.soft * height > width:
                h = h + hinge.curvature(hinge.slope(r))
            else:
                h = h + (np.abs(r - hinge.knot) <= width) * (height / (2 * width))
        return h

    blend = (
        0.3 if structure.kinked else 0.02 if sample is task.survey.sample else 1e-3
    )  # towards the mean, which steadies rare kinds of rows
    mean = (
        curvature(gauge.r).mean()
        or 1e-3 * task.frame.reach[0] ** -1 * np.abs(structure.derivatives(gauge.r, gauge.margin)[0]).mean()
    )
    gram = sample.total(
        lambda block: block.gram(
            block.weigh((1 - blend) * curvature(block.residuals(theta)) + blend * mean), task.whiten
        ),
        sum,
    )
    return task.standardised(gram)
