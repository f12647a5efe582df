"""A loss that is not convex: a high-breakdown start, then reweighted convex fits to a stationary point."""

from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.certificate.optimality import Certificate
from lossform.certificate.reweighting import drift
from lossform.data.arrays import Array
from lossform.data.rows import Rows
from lossform.data.survey import PILOT_ROWS, centre
from lossform.data.threads import own_threads
from lossform.engine import solve as engine
from lossform.engine.check import check
from lossform.engine.problem import Problem
from lossform.errors import InputError, NotConverged
from lossform.families.reweighting import (
    Descended,
    Descent,
    NoWeights,
    linear_steps,
    reweighted_fit,
    suits_linear_steps,
    with_weights_at,
)
from lossform.result import Fit
from lossform.solvers.interface import Options
from lossform.subsets.breakdown import SEstimate, s_estimate, scale_of_fit
from lossform.subsets.search import Search
from lossform.terms.constraints import Limit
from lossform.terms.losses import L1, L2, NORMAL_MAD, Loss
from lossform.terms.nonconvex import Reweighting, as_convex, reweighting
from lossform.terms.program import Program
from lossform.terms.trees import uses

MOST_SEARCHED = 300  # columns; with more, hardly any subset is free of outliers
ROWS_A_COLUMN = 10  # from which the S-estimate needs no penalty, and its scale should not depend on one
START_ROWS = 5000  # settle a start that need not give a scale
ROUTE = "reweighting: convex fits, each with the weights of the last; {}"


def fit_nonconvex(problem: Problem, options: Options, theta: Array | None) -> Fit:
    loss, spread = problem.terms.loss, _spread(problem)
    with own_threads(problem.rows.p):
        try:
            reweighting(loss.at_scale(1.0), spread)
        except InputError:
            if (convex := as_convex(loss, spread)) is None:
                raise
            fit = engine.fit(problem.with_declaration(replace(problem.declared, loss=convex)), options, theta)
            return replace(fit, status="stationary") if fit.status == "optimal" else fit
        source = problem.source
        if theta is None or loss.needs_scale:
            start = robust_start(problem, options, loss.needs_scale)
            source = source and source._replace(start=start if loss.needs_scale else None)
            theta, loss = start.theta if theta is None else theta, loss.at_scale(NORMAL_MAD * start.scale)
        try:
            found = descend(problem, loss, theta, options)
        except NoWeights:
            if not (problem.declared.costs or problem.declared.rules):
                raise
            # They pulled the fit away from every row. The median fit under them passes through some.
            found = descend(problem, loss, _median_fit(problem, options), options)
        return replace(as_stationary(found, loss, options), source=source)


def _median_fit(problem: Problem, options: Options) -> Array:
    return engine.fit(problem.with_terms(problem.terms._replace(loss=L1())), options).theta


def descend(problem: Problem, loss: Loss, theta: Array, options: Options) -> Descended:
    """From θ, for this loss under the problem's penalty and constraints."""
    scheme = reweighting(loss, _spread(problem))
    convex = convex_problem(problem, scheme)
    if scheme.base == L2() and suits_linear_steps(problem, options):
        theta = linear_steps(problem.survey, problem.rows, scheme, theta, options)

    def convex_fit(rows: Rows, start: Array) -> Fit:
        return engine.fit(convex.with_rows(rows), options, start)

    penalty = np.inf if problem.declared.costs or problem.declared.rules else 0.0
    return reweighted_fit(problem.rows, scheme, convex_fit, theta, penalty, options)


def convex_problem(problem: Problem, scheme: Reweighting) -> Problem:
    """A row that the loss rejects gets no weight, but limits on the residuals still hold for it."""
    convex = problem.with_terms(problem.terms._replace(loss=scheme.base))
    if not convex.declared.bounds:
        return convex
    return convex.with_declaration(convex.declared.without_bounds(None if problem.rows.lazy else problem.rows.w))


def as_stationary(found: Descended, loss: Loss, options: Options) -> Fit:
    """Or as optimal, if the loss is convex after all."""
    last = found.fit
    fit = replace(
        last, objective=found.objective, loss=loss, effort=replace(last.effort, route=ROUTE.format(last.effort.route))
    )
    if found.has_converged:
        return replace(fit, status="stationary") if last.status == "optimal" and not loss.is_convex else fit
    if options.expired:
        return replace(fit, status="time_limit")
    raise NotConverged(
        f"Reweighting did not settle on a stationary point of {loss!r}. Give it a wider scale or another start; the "
        "error's .fit holds the last point.",
        replace(fit, status="not_converged"),
    )


def check_nonconvex(problem: Problem, theta: Array, tol: float) -> Certificate:
    """The first-order conditions: θ must be optimal under its own weights."""
    loss, rows = problem.terms.loss, problem.rows
    if loss.needs_scale:
        loss = loss.at_scale(NORMAL_MAD * robust_start(problem, Options(), needs_scale=True).scale)
    scheme = reweighting(loss, _spread(problem))
    verdict = check(convex_problem(problem, scheme).with_rows(with_weights_at(rows, scheme, theta)), theta, tol)
    penalty = verdict.objective - drift(rows, scheme, theta, theta, tol).convex_value
    return replace(verdict, objective=Descent(rows, scheme, theta, penalty, tol).here.objective)


@np.errstate(all="ignore")
def robust_start(problem: Problem, options: Options, needs_scale: bool) -> SEstimate:
    """The S-estimate, under the terms that act on the coefficients alone. On too many columns, the L1 fit."""
    rows = problem.rows
    if not rows.lazy:
        rows.check()
    squares = problem.with_terms(problem.terms._replace(loss=L2()))
    declared, size = squares.declared, rows.n if rows.lazy or rows.w is None else np.count_nonzero(rows.w)
    if rows.p <= MOST_SEARCHED and rows.p + 1 < size:
        r = declared.m.residuals

        def suits_subsets(term: Any) -> bool:
            if isinstance(term.form, Program | Limit):
                return True
            return not (uses(term.form, r) or cp.Problem(cp.Minimize(0), _constraints(term.form)).is_mixed_integer())

        costs, rules = tuple(filter(suits_subsets, declared.costs)), tuple(filter(suits_subsets, declared.rules))
        costs = costs if size < ROWS_A_COLUMN * rows.p else ()
        search = Search("lf.fit", squares.with_declaration(replace(declared, costs=costs, rules=rules)), options, 0)
        return s_estimate(search, np.inf if needs_scale else START_ROWS)
    if needs_scale and rows.p + 1 >= size:
        raise InputError(f"{rows.p} columns fit any {size} rows exactly, so there is no scale to set c by. Give c.")
    theta = _median_fit(problem, options)
    return SEstimate(theta, scale_of_fit(rows, theta), 0.0)


def _constraints(tree: Any) -> list[Any]:
    return [tree if isinstance(tree, cp.Constraint) else tree <= 0]


def _spread(problem: Problem) -> float:
    rows = problem.rows
    return centre(rows, problem.terms.intercept, rows.draw(PILOT_ROWS)).levels.spread
