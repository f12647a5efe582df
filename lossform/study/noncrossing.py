"""Several quantiles that do not cross on the data."""

from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from lossform.calls import takes_formula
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


class Quantiles(Fits):
    """The result of `quantiles`.

    Attributes:
        free: The fit at each τ by itself, by τ.
    """

    def __init__(self, *given: Any, free: dict[float, Fit]) -> None:
        super().__init__(*given)
        self.free = free


@takes_formula
def quantiles(
    X: Any,
    y: Any = None,
    taus: Any = None,
    penalty: Any = None,
    constraints: Any = None,
    intercept: bool = True,
    *,
    data: Any = None,
    weights: Any = None,
    noncrossing: bool = True,
    **how: Any,
) -> Quantiles:
    """One quantile fit for each τ, in the order given. `how` is as for `Model.fit`.

    Args:
        noncrossing: Whether to keep the fits from crossing at any row of X. The τ nearest ½ is then fitted freely, and
            the others follow outward, each kept beyond its inner neighbour. The table shows at how many rows that
            binds, and by what share it raises the objective. False gives each τ its own fit, as R's `rq` does.
    """
    noncrossing = require_flag(noncrossing, "noncrossing")
    given = [] if taus is None else as_numbers(taus, "taus").reshape(-1).tolist()
    if not given:
        raise InputError("taus is empty. Give numbers between 0 and 1, such as [0.1, 0.5, 0.9].")
    models = {tau: Model(Quantile(tau), penalty, constraints, intercept) for tau in sorted(given)}
    levels = list(models)
    middle = int(np.abs(np.array(levels) - 0.5).argmin())
    free = follow([model.terms for model in models.values()], rows := read_in_memory(X, y, weights, "quantiles"), how)
    fits = dict(zip(levels, progress(free, "quantiles", len(levels)), strict=True))
    if not noncrossing:
        return Quantiles({"tau": given}, [fits[tau] for tau in given], free=fits)
    problem, plain, binding = models[levels[middle]].on(rows), dict(fits), dict.fromkeys(levels, 0)
    for i in progress([*range(middle + 1, len(levels)), *reversed(range(middle))], "no crossing"):
        tau, side = levels[i], int(np.sign(i - middle))
        started, problem = perf_counter() - fits[tau].seconds, problem.with_terms(models[tau].terms)
        fit, binding[tau] = _beyond(problem, read_options(**how), fits[tau], fits[levels[i - side]], side)
        fits[tau] = timed(fit, started)
    costs = [max(fits[tau].objective / (plain[tau].objective or 1.0) - 1, 0.0) for tau in given]
    extra = {"binding": [binding[tau] for tau in given], "cost": [float(f"{cost:.2g}") for cost in costs]}
    notes = []
    if count := np.count_nonzero(list(binding.values())):
        notes.append(
            f"Keeping the fits from crossing binds for {count} of the {len(levels)} values of tau, so they depend on "
            "this grid. binding counts rows; cost is the relative rise in the objective. noncrossing=False lifts it."
        )
    return Quantiles({"tau": given}, [fits[tau] for tau in given], notes, extra, free=plain)


@dataclass(frozen=True, eq=False)
class _Beyond(Constraint):
    """side·prediction ≥ side·level at the rows X."""

    X: Array
    level: Array
    side: int

    def limits(self, m: Symbols) -> list[Limit]:
        return [Limit("no crossing", -self.side * m.rows_of(self.X, intercept=1.0), -self.side * self.level)]


def _beyond(problem: Problem, options: Options, fit: Fit, neighbour: Fit, side: int) -> tuple[Fit, int]:
    """Few rows ever bind, so add the worst crossings as constraints until there are none. Also counts them."""
    rows, terms, held, binding = problem.rows, problem.terms, np.arange(0), 0
    present = True if rows.w is None else rows.w > 0
    rounding = 1e-13 * np.median(np.abs(neighbour.residuals))
    while fit.status == "optimal":
        crossing = side * (fit.residuals - neighbour.residuals) * present
        crossing[held] = 0.0
        if not len(worst := np.flatnonzero(crossing > rounding)):
            break
        held = np.append(held, worst[np.argsort(-crossing[worst])[: 3 * rows.p + 20]])
        X = dense(rows.block(held).X)
        constraint = _Beyond(X, X @ neighbour.coef + neighbour.intercept, side)
        constrained = problem.with_terms(terms._replace(constraints=(*terms.constraints, (None, constraint))))
        fit = engine.fit(constrained, options, fit.theta)
        *own, last = fit.duals if isinstance(fit.duals, list) else fit.duals.items()
        binding = int(np.count_nonzero(last if isinstance(fit.duals, list) else last[1]))
        fit = replace(fit, duals=type(fit.duals)(own), source=None)
    return fit, binding
