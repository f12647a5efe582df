"""Several quantiles that do not cross on the data."""

from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from lossform.data.arrays import Array, dense
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import as_numbers, require_flag
from lossform.engine import solve as engine
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.model import Model, read_options, timed
from lossform.progress import progress
from lossform.result import Fit
from lossform.solvers.interface import Options
from lossform.study.paths import Fits, follow
from lossform.terms.constraints import Constraint, Limit
from lossform.terms.losses import Quantile
from lossform.terms.symbols import Symbols


def quantiles(
    X: Any,
    y: Any,
    taus: Any,
    penalty: Any = None,
    constraints: Any = None,
    intercept: bool = True,
    *,
    weights: Any = None,
    noncrossing: bool = True,
    **how: Any,
) -> Fits:
    """One quantile fit for each τ, in the order given. No two cross at any row of X.

    The τ nearest ½ is fitted freely. The others follow outward, each kept beyond its inner neighbour.
    `how` is as for `Model.fit`.
    """
    noncrossing = require_flag(noncrossing, "noncrossing")
    given = as_numbers(taus, "taus").reshape(-1).tolist()
    if not given:
        raise InputError("taus is empty. Give numbers between 0 and 1, such as [0.1, 0.5, 0.9].")
    models = {tau: Model(Quantile(tau), penalty, constraints, intercept) for tau in sorted(given)}
    levels = list(models)
    middle = int(np.abs(np.array(levels) - 0.5).argmin())
    free = follow([model.terms for model in models.values()], rows := read_in_memory(X, y, weights, "quantiles"), how)
    fits = dict(zip(levels, progress(free, "quantiles", len(levels)), strict=True))
    problem = models[levels[middle]].on(rows)
    for i in progress(
        [*range(middle + 1, len(levels)), *reversed(range(middle))] if noncrossing else [], "no crossing"
    ):
        tau, side = levels[i], int(np.sign(i - middle))
        started, problem = perf_counter() - fits[tau].seconds, problem.with_terms(models[tau].terms)
        fits[tau] = timed(_beyond(problem, read_options(**how), fits[tau], fits[levels[i - side]], side), started)
    return Fits({"tau": given}, [fits[tau] for tau in given])


@dataclass(frozen=True, eq=False)
class _Beyond(Constraint):
    """side·prediction ≥ side·level at the rows X."""

    X: Array
    level: Array
    side: int

    def limits(self, m: Symbols) -> list[Limit]:
        return [Limit("no crossing", -self.side * m.rows_of(self.X, intercept=1.0), -self.side * self.level)]


def _beyond(problem: Problem, options: Options, fit: Fit, neighbour: Fit, side: int) -> Fit:
    """Few rows ever bind, so add the worst crossings as constraints until there are none."""
    rows, terms, held = problem.rows, problem.terms, np.arange(0)
    present = True if rows.w is None else rows.w > 0
    rounding = 1e-13 * np.median(np.abs(neighbour.residuals))
    while fit.status == "optimal":
        crossing = side * (fit.residuals - neighbour.residuals) * present
        crossing[held] = 0.0
        if not len(worst := np.flatnonzero(crossing > rounding)):
            break
        held = np.append(held, worst[np.argsort(-crossing[worst])[: 3 * rows.p + 20]])
        X = dense(rows.block(held).X)
        constraint = _Beyond(X, neighbour.predict(X), side)
        constrained = problem.with_terms(terms._replace(constraints=(*terms.constraints, (None, constraint))))
        fit = engine.fit(constrained, options, fit.theta)
        fit = replace(fit, duals=fit.duals[:-1] if isinstance(fit.duals, list) else dict(list(fit.duals.items())[:-1]))
    return fit
