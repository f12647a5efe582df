"""From a declared model and its data to a checked `Fit`, or to an error that explains itself."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, row_max
from lossform.data.survey import Survey
from lossform.errors import Infeasible, NotConverged, Unbounded
from lossform.result import Effort, Fit
from lossform.solve.approach import first_guess, minimise
from lossform.solve.explain import explain_infeasible, explain_unbounded, explain_unsupported
from lossform.solve.fold import PART, first_wall
from lossform.solve.frame import Frame
from lossform.solve.loop import Focus, Stalled, rank
from lossform.solve.request import Settings, Unsupported
from lossform.solve.scale import minimise_at_own_scale
from lossform.solve.side import Side
from lossform.solve.snapping import Snapper
from lossform.solve.view import Duals, Residuals, Task, View, typical_slope
from lossform.terms.declaration import Declaration
from lossform.terms.losses import Loss
from lossform.terms.structure import Structure


def solve(declared: Declaration, survey: Survey, settings: Settings, start: Array | None = None) -> Fit:
    """`start` is the user's θ of a fit to a similar model."""
    return report(*solve_for_view(declared, survey, settings, start))


def solve_for_view(
    declared: Declaration, survey: Survey, settings: Settings, start: Array | None = None
) -> tuple[View, Loss, str]:
    if survey.rows.lazy:
        declared.require_alike("Dask data is fitted a partition at a time")
    with np.errstate(all="ignore"):
        try:
            return _attempts(declared, survey, settings, start)
        except Infeasible:
            raise explain_infeasible(
                declared, lambda part: _raises(Infeasible, part, survey, settings)
            ) from None
        except Unbounded:
            raise explain_unbounded(
                declared, lambda part: _raises(Unbounded, part, survey, settings)
            ) from None
        except Unsupported:
            raise explain_unsupported(declared, settings) from None


def _raises(error: type[Exception], declared: Declaration, survey: Survey, settings: Settings) -> bool:
    try:
        _attempts(declared, survey, Settings(deadline=settings.deadline), None)
    except (Infeasible, Unbounded, Unsupported, NotConverged) as found:
        return isinstance(found, error)
    return False


def _attempts(
    declared: Declaration, survey: Survey, settings: Settings, start: Array | None
) -> tuple[View, Loss, str]:
    """Try each way to pose the problem until one passes the check, which depends on none of them."""
    effort, failed = Effort(), []
    for task in _tasks(declared, survey, settings, effort, failed):
        view, loss, solved = _attempt(task, declared, None if failed else start)
        if len(task.frame.program.integer) and solved:
            return view, loss, "unchecked"
        view.check_expressions()
        if solved and view.passes:
            return view, loss, "optimal"
        failed.append((view, loss))
        if settings.seconds_left < 0 or settings.options:
            break
    best = min(failed, key=lambda attempt: rank(attempt[0]))
    if settings.seconds_left < 0:
        return *best, "time_limit"
    remedy = "Try another solver or a larger tol" if settings.solver == "auto" else 'Use solver="auto"'
    raise NotConverged(
        f"{settings.solver} did not reach tol={settings.tol:g}: the best point has gap {best[0].gap:.1e} and "
        f"violation {best[0].violation:.1e} (the backend's status: {effort.status or 'none'}). "
        f"{remedy}; the error's .fit holds that point.",
        None if best[0].overshot else report(*best, "not_converged"),
    )


def _attempt(task: Task, declared: Declaration, start: Array | None) -> tuple[View, Loss, bool]:
    (x, duals), tried = _starting_at(task, start), [np.inf]

    def structure_at(s: float) -> Structure:
        tried.append(s)
        return declared.loss.at_scale(s).structure(declared.m.n) + declared.walls

    try:
        if declared.loss.needs_scale:
            view, scale = minimise_at_own_scale(task, structure_at, x, duals)
            return view, declared.loss.at_scale(scale), True
        return minimise(task, x, duals, warm=start is not None), declared.loss, True
    except Stalled as stall:
        return stall.view, declared.loss.at_scale(tried[-1]), False


def _tasks(
    declared: Declaration, survey: Survey, settings: Settings, effort: Effort, failed: list[tuple[View, Loss]]
) -> Iterator[Task]:
    """First in the data's own units. Then with the user's expressions scaled for the point just found. Then
    with the coefficients' units capped lower and lower, for terms that hold them far below the data's, and
    then each capped at the size it has in the best point so far.
    Last, a loss that defeats Newton's method goes to CVXPY whole."""
    rows, given = survey.rows, declared.loss_structure
    task = partial(
        pose, declared, survey, settings, effort, None if rows.lazy else Residuals(np.empty(rows.n))
    )
    whole = given is None or (given.curved and not settings.reduce and not settings.is_native)
    yield (first := task(whole))
    side = first.frame.side
    if side.parts and not len(side.program.integer):
        for _ in range(2 * bool(side.compiled and side.program.cones)):
            yield task(whole, near=side.to_user(failed[-1][0].theta))
        for cap in _caps(first):
            yield task(whole, cap)
        for _ in range(4):
            best = min(
                (view for view, _ in failed),
                key=lambda view: view.objective if view.violation < 1e-3 else np.inf,
            )
            yield task(whole, np.abs(best.theta[1:]) + first.frame.reach[1 : rows.p + 1].min())
    if (
        not whole
        and first.structure.curved
        and settings.solver == "auto"
        and not rows.lazy
        and rows.n * rows.p < 5e6
    ):
        yield task(True)


def pose(
    declared: Declaration, survey: Survey, settings: Settings, effort: Effort, out: Residuals | None = None,
    whole: bool = False, cap: Array | float = np.inf, near: Array | None = None,
) -> Task:  # fmt: skip
    """One way to pose the problem. If `whole`, the loss goes to CVXPY with the other expressions."""
    given = declared.loss_structure
    structure = (
        declared.walls if whole or given is None else given + declared.walls if declared.rules else given
    )
    side = Side.of(declared, survey, cap, whole, near)
    if len(side.program.integer):  # one solve must do, since no check can follow it
        if structure.curved:
            return pose(declared, survey, settings, effort, out, whole=True)
        settings = settings._replace(reduce=False)
    pull = typical_slope(structure, survey, survey.levels[1]) if side.parts else 0.0
    return Task(survey, structure, Frame.of(survey, side, cap, pull), settings, effort, out)


def evaluate(declared: Declaration, survey: Survey, theta: Array) -> Fit:
    """The user's θ as a fit, with its residuals and objective but without a check."""
    residuals = replace(survey.rows, origin=None).rowwise(lambda block: block.residuals(theta))
    loss = (
        declared.loss.at_scale(float(np.median(np.abs(residuals))))
        if declared.loss.needs_scale
        else declared.loss
    )
    task = pose(replace(declared, loss=loss, rules=()), survey, Settings(), Effort())
    view = Focus(task).glance(*_starting_at(task, theta))
    objective = (
        np.nan
        if task.frame.side.compiled and task.frame.side.compiled.own
        else view.loss + task.frame.side.value(np.pad(theta, (0, len(view.x) - len(theta))))
    )
    return replace(
        report(view, loss, "estimate", residuals),
        coef=theta[1:],
        intercept=float(theta[0]),
        objective=float(objective),
        gap=None,
        violation=0.0,
    )


def _starting_at(task: Task, theta: Array | None) -> tuple[Array, Duals]:
    x, duals = first_guess(task)
    if theta is not None:
        x[: len(theta)] = theta
        x[0] -= task.survey.origin[0] - task.survey.origin[1:] @ theta[1:]
    return x, duals


def _caps(task: Task) -> Array:
    """From the largest unit down to the smallest that the data, the constraints or the penalties suggest."""
    frame, d = task.frame, len(task.frame.T)
    program, top = frame.side.as_given, frame.reach[0] * np.abs(frame.T[1:]).max()
    sizes = row_max(program.A[:, 1:d])
    stated = np.abs(program.b[sizes > 0]) / sizes[sizes > 0]
    pull = typical_slope(task.structure, task.survey, frame.reach[0]) or np.inf
    heavy = max(
        np.abs(frame.program.c).max() / pull,
        np.sqrt(frame.program.P.diagonal().max() * frame.reach[0] / pull),
        1.0,
    )
    bottom = min(frame.reach[1:d].min(), stated[stated > 0].min(initial=1.0), top / heavy)
    if not 0 < bottom < np.inf:
        return np.empty(0)
    return np.geomspace(top, bottom, int(np.clip(np.log10(top / bottom) / 2.5 + 2, 2, 16)))[1:]


def report(view: View, loss: Loss, status: str, residuals: Any = None) -> Fit:
    """The view's point in the user's terms. Its `seconds` are for the caller to fill in."""
    task, side, theta = view.task, view.task.frame.side, view.theta
    rows, effort = task.survey.rows, task.effort
    x = side.to_user(view.x)
    if side.compiled and side.origin.any():  # bounds on the intercept, which the offsets hid
        held = view.duals.side != 0
        Snapper(side.as_given, 1).snap(
            x[: len(side.as_given.c)],
            held,
            np.full(len(x), 1e-5 * abs(x[0] - theta[0])) * (np.arange(len(x)) == 0),
        )
    if residuals is None:
        residuals = (
            task.out.values
            if task.out and task.out.x is view.x
            else rows.rowwise(lambda block: block.residuals(theta))
        )
    with np.errstate(all="ignore"):
        objective = view.loss + side.value(x)
    open_columns = task.survey.shape.unidentified(side.as_given.P.diagonal()[1 : len(theta)] > 0)
    unchecked = status == "unchecked"
    return Fit(
        coef=x[1 : len(theta)],
        intercept=float(x[0]),
        objective=float(objective),
        gap=None if unchecked else float(view.gap),
        violation=float(view.violation),
        status=status,
        solver=effort.solver,
        iterations=effort.iterations + effort.polish_steps,
        seconds=0.0,
        residuals=residuals,
        duals=[] if unchecked or view.overshot else _duals(view),
        variables=side.compiled.variables(x) if side.compiled else {},
        names=rows.names,
        unidentified=side.declared.m.labels(open_columns),
        loss=loss,
        effort=effort,
    )


def _duals(view: View) -> Any:
    """One dual a constraint, in the user's units."""
    task, duals = view.task, view.duals
    frame, rows, rules = task.frame, task.survey.rows, task.frame.side.declared.rules
    if not rules:
        return []
    others, part, values = (
        iter(frame.side.duals(duals.side * frame.row_factors * rows.weight)),
        first_wall(task.structure),
        [],
    )
    for rule in rules:
        if not rule.walls:
            values.append(next(others))
            continue
        slopes = np.array([slope for _, slope in rule.walls])
        wall = duals.keys // PART - part
        held = (wall >= 0) & (wall < len(slopes)) & (duals.rows != 0)
        dual = sparse.coo_array(
            (duals.rows[held] * rows.weight / slopes[wall[held]], (duals.keys[held] % PART,)), shape=(rows.n,)
        )
        values.append(dual.sum() if not rule.form.shape else dual if rows.lazy else dual.toarray())
        part += len(slopes)
    return duals_by_name([rule.name for rule in rules], values)


def duals_by_name(names: list[Any], values: list[Any]) -> Any:
    if all(name is None for name in names):
        return values
    return {
        i if name is None else name: value for i, (name, value) in enumerate(zip(names, values, strict=True))
    }
