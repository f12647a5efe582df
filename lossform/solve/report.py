"""A view as a `Fit`, in the user's terms."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array
from lossform.data.rows import Block
from lossform.result import Fit
from lossform.solve.fold import PART, first_wall
from lossform.solve.snapping import Snapper
from lossform.solve.view import View
from lossform.terms.losses import Loss


class Outcome(NamedTuple):
    view: View
    loss: Loss  # with its scale resolved
    status: str


@np.errstate(all="ignore")
def report(outcome: Outcome, residuals: Any = None) -> Fit:
    """The fit's `seconds` are for the caller to fill in."""
    view, loss, status = outcome
    task, side, theta, x = view.task, view.task.frame.side, view.theta, _in_users_units(view)
    if residuals is None and task.out and task.out.x is view.x:
        residuals = task.out.values
    elif residuals is None:
        residuals = task.survey.rows.rowwise(partial(Block.residuals, theta=theta))
    open_columns = task.survey.shape.unidentified(side.as_given.P.diagonal()[1 : len(theta)] > 0)
    checked = status != "estimate" and not len(task.frame.program.integer)
    return Fit(
        coef=x[1 : len(theta)],
        intercept=float(x[0]),
        objective=float(view.folded.loss + side.value(view.x)),
        gap=float(view.gap) if checked else None,
        violation=float(view.violation),
        status=status,
        solver=task.effort.solver,
        iterations=task.effort.iterations + task.effort.polish_steps,
        seconds=0.0,
        residuals=residuals,
        duals=_duals(view) if checked and side.declared.rules and not view.overshot else [],
        variables=side.compiled.variables.values(x) if side.compiled else {},
        names=task.survey.rows.names,
        unidentified=side.declared.m.labels(open_columns),
        loss=loss,
        effort=task.effort,
    )


def _in_users_units(view: View) -> Array:
    side = view.task.frame.side
    x = side.to_user(view.x)
    if side.compiled and side.origin.any():  # put the intercept on a bound that the offsets hid
        reach = np.zeros(len(x))
        reach[0] = 1e-5 * abs(x[0] - view.x[0])
        Snapper(side.as_given, 1).snap(x, view.duals.side != 0, reach)
    return x


def _duals(view: View) -> Any:
    """One dual a constraint."""
    frame, rows, duals = view.task.frame, view.task.survey.rows, view.duals
    rules, part, values = frame.side.declared.rules, first_wall(view.task.structure), []
    others = iter(frame.side.duals(duals.side * frame.row_factors * rows.weight))
    for rule in rules:
        if not rule.walls:
            values.append(next(others))
            continue
        slopes, wall = np.array([slope for _, slope in rule.walls]), duals.keys // PART - part
        held = (wall >= 0) & (wall < len(slopes)) & (duals.rows != 0)
        entries = duals.rows[held] * rows.weight / slopes[wall[held]]
        dual = sparse.coo_array((entries, (duals.keys[held] % PART,)), shape=(rows.n,))
        values.append(dual.sum() if not rule.form.shape else dual if rows.lazy else dual.toarray())
        part += len(slopes)
    return duals_by_name([rule.name for rule in rules], values)


def duals_by_name(names: list[Any], values: list[Any]) -> Any:
    if all(name is None for name in names):
        return values
    keys = (i if name is None else name for i, name in enumerate(names))
    return dict(zip(keys, values, strict=True))
