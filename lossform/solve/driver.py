"""From a declared model and its data to a checked `Fit`, or to an error that explains itself."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

from lossform.data.arrays import Array
from lossform.data.survey import Survey
from lossform.errors import Infeasible, NotConverged, Unbounded
from lossform.result import Fit
from lossform.solve.approach import first_guess, minimise
from lossform.solve.explain import explain_infeasible, explain_stall, explain_unbounded, explain_unsupported
from lossform.solve.focus import Focus
from lossform.solve.loop import Stalled
from lossform.solve.posing import lift, pose, tasks
from lossform.solve.proofs import prove_infeasible
from lossform.solve.report import Outcome, report
from lossform.solve.request import Settings, Unsupported
from lossform.solve.scale import ScaleSearch
from lossform.solve.task import Task
from lossform.solve.view import View
from lossform.terms.declaration import Declaration


def solve(declared: Declaration, survey: Survey, settings: Settings, start: Array | None = None) -> Fit:
    """`start` is the user's θ of a fit to a similar model."""
    return report(find(declared, survey, settings, start))


@np.errstate(all="ignore")
def find(declared: Declaration, survey: Survey, settings: Settings, start: Array | None = None) -> Outcome:
    if survey.rows.lazy:
        declared.require_alike("Dask data is fitted a partition at a time")
    try:
        return _attempts(declared, survey, settings, start)
    except Infeasible:
        raise explain_infeasible(declared, partial(_raises, Infeasible, survey, settings)) from None
    except Unbounded:
        if _is_infeasible(declared, survey, settings):  # then there is no point to fall from
            raise explain_infeasible(declared, partial(_raises, Infeasible, survey, settings)) from None
        raise explain_unbounded(declared, partial(_raises, Unbounded, survey, settings)) from None
    except Unsupported:
        raise explain_unsupported(declared, settings) from None


def evaluate(declared: Declaration, survey: Survey, theta: Array) -> Fit:
    """The user's θ as a fit, with its residuals and objective but without a check."""
    residuals = replace(survey.rows, origin=None).rowwise(lambda block: block.residuals(theta))
    loss = declared.loss
    if loss.needs_scale:
        loss = loss.at_scale(float(np.median(np.abs(residuals))))
    task = pose(replace(declared, loss=loss, rules=()), survey)
    fit = report(Outcome(Focus(task).glance(*first_guess(task, theta)), loss, "estimate"), residuals)
    objective = np.nan if fit.variables else fit.objective  # the user's own variables have no values here
    return replace(fit, coef=theta[1:], intercept=float(theta[0]), objective=objective, violation=0.0, variables={})


def _raises(error: type[Exception], survey: Survey, settings: Settings, declared: Declaration) -> bool:
    try:
        _attempts(declared, survey, Settings(deadline=settings.deadline), None)
    except (Infeasible, Unbounded, Unsupported, NotConverged) as found:
        return isinstance(found, error)
    return False


def _is_infeasible(declared: Declaration, survey: Survey, settings: Settings) -> bool:
    bare = declared.constraints_alone()
    return bool(bare.rules) and _raises(Infeasible, survey, settings, bare)


def _attempts(declared: Declaration, survey: Survey, settings: Settings, start: Array | None) -> Outcome:
    failed: list[View] = []
    outcomes, bare_fails = [], cache(partial(_is_infeasible, declared, survey, settings))
    for task in tasks(declared, survey, settings, failed):
        task = replace(task, bare_fails=bare_fails)
        outcome = _attempt(task, declared, None if failed else start)
        doubtful = outcome.status == "optimal" and outcome.view.leans_on_rounding
        if not failed and (doubtful or outcome.status == "not_converged"):  # far out, rounding can meet anything
            prove_infeasible(outcome.view)
        if doubtful and (lifted := lift(task)):
            finer = _attempt(lifted, declared, None)
            return finer if finer.status == "optimal" and not outcome.view.beats(finer.view) else outcome
        if outcome.status != "not_converged":
            return outcome
        failed.append(outcome.view)
        outcomes.append(outcome)
        if settings.seconds_left < 0 or (settings.options and outcome.view.misscaling <= 1):
            break
    best = min(outcomes, key=lambda outcome: outcome.view.rank)
    if settings.seconds_left < 0:
        return best._replace(status="time_limit")
    raise NotConverged(explain_stall(best.view), None if best.view.overshot else report(best))


def _attempt(task: Task, declared: Declaration, start: Array | None) -> Outcome:
    x, duals = first_guess(task, start)
    search, solved = ScaleSearch(declared), True
    try:
        view = search.run(task, x, duals) if declared.loss.needs_scale else minimise(task, x, duals, start is not None)
    except Stalled as stall:
        view, solved = stall.view, False
    loss = declared.loss.at_scale(search.s)
    if solved and len(task.frame.program.integer):
        return Outcome(view, loss, "unchecked")
    view.check_expressions()
    return Outcome(view, loss, "optimal" if solved and view.passes else "not_converged")
