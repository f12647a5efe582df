"""The ways to pose a fit. The check depends on none of them, so the next can be tried when one fails."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lossform.data.arrays import Array, row_max
from lossform.data.survey import Survey
from lossform.result import Effort
from lossform.solve.frame import Frame
from lossform.solve.request import Settings
from lossform.solve.side import Side
from lossform.solve.task import Residuals, Task, typical_slope
from lossform.solve.view import View
from lossform.terms.declaration import Declaration

MAX_RESCALINGS = 12
MAX_LIFTED = 402  # variables, as for 200 independent columns; each of some hundreds of steps factorises that many


def pose(
    declared: Declaration,
    survey: Survey,
    settings: Settings = Settings(),
    effort: Effort | None = None,
    out: Residuals | None = None,
    whole: bool = False,
    cap: Array | float = np.inf,
    near: Array | None = None,
) -> Task:
    """If `whole`, the loss goes to CVXPY with the other expressions. `cap` and `near` are as for `Side.of`."""
    structure = declared.structure(None if whole else declared.loss_structure)
    side = Side.of(declared, survey, cap, whole, near)
    if len(side.program.integer):  # one solve must do, since no check can follow it
        if structure.curved:
            return pose(declared, survey, settings, effort, out, whole=True)
        settings = settings._replace(reduce=False)
    pull = typical_slope(structure, survey, survey.levels.spread) if side.parts else 0.0
    return Task(survey, structure, Frame.of(survey, side, cap, pull), settings, effort or Effort(), out)


def lift(task: Task) -> Task | None:
    """The task in lifted coordinates, if the path-following method can take it."""
    side, variables = task.frame.side, sum(task.survey.shape.whiten.shape)
    suits = side.parts and side.program.is_native and not side.has_loss and variables <= MAX_LIFTED
    if not (suits and task.settings.is_native and task.frame.links is None):
        return None
    return replace(task, frame=task.frame.lifted(task.survey), out=task.out and Residuals(task.out.values.copy()))


def tasks(declared: Declaration, survey: Survey, settings: Settings, failed: list[View]) -> Iterator[Task]:
    """The caller adds the best view of each task that fails to `failed`."""
    out = None if survey.rows.lazy else Residuals(np.empty(survey.rows.n))
    task, tries = partial(pose, declared, survey, settings, Effort(), out), iter(range(MAX_RESCALINGS))
    for way in _ways(task, declared, survey, settings, failed):
        yield way
        # Again, with the user's expressions and the coefficients' units scaled for the point just found.
        while (view := failed[-1]).misscaling > 1 and next(tries, None) is not None:
            coef = slice(1, len(view.theta))
            near = view.raised(view.task.frame.reach[coef] / 1e4)  # a value below that may be only noise
            yield task(way.frame.side.has_loss, 10 * np.abs(near[coef]), near)


def _ways(
    task: Callable[..., Task], declared: Declaration, survey: Survey, settings: Settings, failed: list[View]
) -> Iterator[Task]:
    rows, given = survey.rows, declared.loss_structure
    whole = given is None or (given.curved and not settings.reduce and not settings.is_native)
    # In the data's own units.
    yield (first := task(whole))
    side = first.frame.side
    if side.parts and not len(side.program.integer):
        # With the data and the side each in its own coordinates. That cannot mend a power's scale, so then it waits.
        if not side.has_powers and (lifted := lift(first)):
            yield lifted
        # With the powers scaled for the last point, unless rescaling has already been tried twice.
        while side.has_powers and len(failed) < 3:
            yield task(whole, near=failed[-1].x)
        # With the coefficients' units capped lower and lower, for terms that hold them far below the data's.
        for cap in _caps(first):
            yield task(whole, cap)
        if side.has_powers and (lifted := lift(first)):
            yield lifted
        # With each capped at the size that it has in the best point so far.
        for _ in range(4):
            best = min(failed, key=lambda view: view.objective if view.violation < 1e-3 else np.inf)
            yield task(whole, np.abs(best.theta[1:]) + first.frame.reach[1 : rows.p + 1].min())
    # A loss that defeats Newton's method goes to CVXPY whole.
    if first.structure.curved and settings.solver == "auto" and not rows.lazy and rows.n * rows.p < 5e6:
        yield task(whole=True)


def _caps(task: Task) -> Array:
    """From the largest unit down to the smallest that the data, the constraints or the penalties suggest."""
    frame, d, spread = task.frame, len(task.frame.T), task.survey.levels.spread
    program, top = frame.side.as_given, spread * np.abs(frame.T[1:]).max()
    sizes = row_max(program.A[:, 1:d])
    stated = np.abs(program.b[sizes > 0]) / sizes[sizes > 0]
    pull = task.slope_at(spread) or np.inf
    linear, quadratic = np.abs(frame.program.c).max() / pull, frame.program.P.diagonal().max() * spread / pull
    heavy = max(linear, np.sqrt(quadratic), 1.0)
    bottom = min(frame.reach[1:d].min(), stated[stated > 0].min(initial=1.0), top / heavy)
    if not 0 < bottom < np.inf:
        return np.empty(0)
    return np.geomspace(top, bottom, int(np.clip(np.log10(top / bottom) / 2.5 + 2, 2, 16)))[1:]
