"""Getting near the solution cheaply: fit a sample, then take quasi-Newton steps on all rows.

A smooth loss converges this way. A kinked one comes near enough that a thin band of rows settles it.
"""

from dataclasses import replace

import numpy as np

from lossform.data.arrays import Array
from lossform.data.survey import is_small
from lossform.solve.loop import Focus, Progress, Stalled, band_rows, band_width, settle, solve_small
from lossform.solve.view import Duals, Gauge, Task, View, with_structure


def minimise(task: Task, x: Array, duals: Duals, warm: bool = False) -> View:
    """Solve the task. `warm` says that x is already as good as a fit to the sample."""
    if task.structure.smooth_peaks and not warm:
        x = _from_peak(task, x, duals)
    if can_glide(task):
        if not warm:
            x, duals = _from_sample(task, x, duals)
        x, duals, view = glide(task, x, duals)
        if view is not None:
            return view
    return settle(task, x, duals)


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
    try:
        view = settle(coarse, x, duals)
    except Stalled as stall:
        view = stall.view
    return (x, duals) if view.overshot else (view.x, Duals(view.duals.side))


def _from_peak(task: Task, x: Array, duals: Duals) -> Array:
    """At a low temperature, the smooth peak's solution is near the sharp one's, and Newton needs that start."""
    structure = task.structure
    if min(t for _, t in structure.smooth_peaks) > Gauge(task, x[: len(task.frame.T)]).unit * task.top_weight / 10:
        return x
    sharp = replace(structure, peak=structure.peak + sum(k for k, _ in structure.smooth_peaks), smooth_peaks=())
    try:
        return settle(with_structure(task, sharp, settings=task.settings._replace(solver="auto", options={})), x, duals).x
    except Stalled as stall:
        return stall.view.x


def glide(task: Task, x: Array, duals: Duals) -> tuple[Array, Duals, View | None]:
    """Steps with the gradient of all rows and the Hessian of the sample, corrected by BFGS.

    Returns the last point, and its view if that is the solution.
    """
    structure, settings, d = task.structure, task.settings, len(task.frame.T)
    finishes = settings.is_native and not structure.kinked
    quick = task if finishes else replace(task, settings=settings._replace(solver="auto", options={}, rough=True))
    H, focus = _smoothed_hessian(task, x[:d]), Focus(quick)
    view = focus.glance(x, duals)
    if view.overshot:
        return x, duals, None
    progress = Progress(view)
    for _ in range(30 if finishes or not structure.additive else 10):
        step = solve_small(view, progress, H)
        if step is None or settings.seconds_left < 0:
            break
        x, s = task.frame.moved(view.x, step.z, step.duals.side), step.z[: len(H)]
        length = np.sqrt(s @ s)
        if (settings.rough or not finishes) and length <= _near_enough(view) and (structure.additive or (progress.solves and not view.fresh)):
            return x, step.duals, None
        trial = focus.glance(x, step.duals, view)
        if trial.overshot:
            break
        if finishes and trial.passes:
            return x, step.duals, trial
        change = trial.gradient - view.gradient
        worse = change @ s > 2 * (s @ H @ s) and view.violation <= settings.tol and not trial.fresh
        H = _smoothed_hessian(task, x[:d]) if length > view.gauge.scale and not worse else _bfgs(H, s, change)
        progress.solves += 1
        progress.slow += trial.gap > 0.7 * view.gap and not trial.fresh and not structure.kinked
        view = view if worse else trial
        if progress.slow > 3:
            break
    return view.x, view.duals, None


def _near_enough(view: View) -> float:
    """A step shorter than this leaves an error that the band covers, or that is below the sample's own."""
    task = view.task
    if "band" not in task.memo or not task.structure.additive:
        task.memo["band"] = band_width(task, view.theta, task.structure.breaks, band_rows(task))
    sampling = view.gauge.scale * np.sqrt(len(view.gradient) / task.survey.rows.n)
    return 1.5 * max(task.memo["band"], sampling)


def _bfgs(H: Array, s: Array, change: Array) -> Array:
    """The update for a step s and the gradient's change, damped so that H stays positive definite."""
    Hs = H @ s
    if not s @ Hs > 0:
        return H
    change = change if change @ s > 0.1 * (s @ Hs) else 0.1 * Hs
    return H + np.outer(change, change) / (change @ s) - np.outer(Hs, Hs) / (s @ Hs)


def _smoothed_hessian(task: Task, theta: Array) -> Array:
    """The sample's Hessian, with each sharp hinge spread over the nearest quarter of the rows."""
    structure, sample = task.structure, task.survey.sample
    gauge = Gauge(task, theta)
    widths = [np.quantile(np.abs(gauge.r - hinge.knot), 0.25) + gauge.noise for hinge in structure.hinges]

    def curvature(r: Array) -> Array:
        h = structure.curve(r, 1e-2 * gauge.scale + gauge.noise)[2] if structure.curves else np.zeros(len(r))
        for hinge, width in zip(structure.hinges, widths, strict=True):
            height = hinge.hi - hinge.lo
            if hinge.soft * height > width:
                h = h + hinge.curvature(hinge.slope(r))
            else:
                h = h + (np.abs(r - hinge.knot) <= width) * (height / (2 * width))
        return h

    blend = 0.3 if structure.kinked else 0.02  # towards the mean, which steadies rare kinds of rows
    mean = curvature(gauge.r).mean() or 1e-3 * task.frame.reach[0] ** -1 * np.abs(structure.derivatives(gauge.r, gauge.margin)[0]).mean()
    gram = sample.total(
        lambda block: block.gram(block.weigh((1 - blend) * curvature(block.residuals(theta)) + blend * mean), task.whiten), sum
    )
    return task.standardised(gram)
