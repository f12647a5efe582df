"""Solvers side by side on one model, or models side by side on one data set."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from lossform.calls import takes_formula
from lossform.certificate.optimality import Certificate
from lossform.certificate.witness import Solution
from lossform.data.inputs import Named
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import require_count
from lossform.engine import solve as engine
from lossform.engine.check import check
from lossform.errors import Infeasible, InputError, NotConverged, Unbounded
from lossform.families import single
from lossform.families.nonconvex import check_nonconvex
from lossform.model import Model, read_options, require_model
from lossform.progress import progress
from lossform.result import Effort, Fit
from lossform.study.contestants import Contestant, Run, Task, read_contestants
from lossform.study.grids import read_models
from lossform.study.paths import Fits, follow
from lossform.study.tuning import error_columns, held_out_errors, read_folds
from lossform.study.worker import Worker
from lossform.table import Table, columns_of

EXACT_FIT = 1e-14  # of the largest response, below which residuals are only rounding
REFERENCE_SECONDS = 120.0  # that the certified optimum may take, if the time limit is shorter


class Comparison(Table):
    """A table of solvers. It prints three digits, and leaves out the columns that say nothing."""

    def _shown(self) -> dict[str, list[Any]]:
        def says_something(name: str, values: list[Any]) -> bool:
            is_repair = name in ("own_gap", "polish_steps", "polish_seconds")
            if name == "reduced" or (is_repair and "plain" in self._columns["form"]):
                return False
            return any(isinstance(value, str) or not np.isnan(value) for value in values)

        return {name: values for name, values in self._columns.items() if says_something(name, values)}

    def _cell(self, column: str, value: Any) -> str:
        is_rough = isinstance(value, float) and column not in ("objective", "iterations")
        return super()._cell(column, float(f"{value:.3g}") if is_rough else value)


@takes_formula
def compare(
    model: Any,
    X: Any,
    y: Any = None,
    solvers: Any = None,
    reduce: Any = None,
    tol: float = 1e-7,
    time_limit: float | None = 30,
    *,
    data: Any = None,
    weights: Any = None,
    repeats: int = 1,
    tolerances: Any = None,
    folds: Any = 5,
    score: Any = None,
    seed: int = 0,
) -> Table:
    """One row for each solver; or, given a dict of models, one for each model.

    Args:
        solvers: A list, or a dict by label; by default, all of CVXPY's. Each is a name, `(name, options)`, a
            function `(X, y) -> (coef, intercept)`, or a scikit-learn estimator.
        reduce: None gives each named solver the problem as written, and adds a row for lossform's "auto". False and
            True make it lossform's backend, on the scaled or the reduced problem; "both" shows both.
        tol: The largest `gap` and `violation` that count as optimal.
        time_limit: Seconds for each run.
        repeats: Timed runs, after one that warms up. The table has the median one.
        tolerances: Runs each CVXPY solver at each of these accuracies, by its own options.
        folds: For a dict of models, as for `tune`: their error is taken on held-out rows.
        score: Likewise. Models with different targets, such as two quantiles, need it.
    """
    if isinstance(model, Model):
        contestants = read_contestants(solvers, reduce, tolerances)
        repeats, task = require_count(repeats, "repeats", 1), read_task(model, X, y, weights, tol, time_limit)
        with closing(Worker()) as worker, progress(None, "compare", len(contestants)) as bar:
            lines, notes = contest(task, contestants, repeats, worker, bar)
        return Comparison(columns_of(lines), repr(task.model), notes)
    if solvers is not None or reduce not in (None, False) or repeats != 1 or tolerances is not None:
        raise InputError(
            "solvers, reduce, repeats and tolerances are for comparing solvers on one model. "
            "Give one model, or drop them."
        )
    rows, how = read_in_memory(X, y, weights, "compare"), {"tol": tol, "time_limit": time_limit}
    read_options(tol=tol, time_limit=time_limit)
    labels, models = read_models(model)
    chosen, errors = held_out_errors(models, rows, read_folds(folds, rows, None, seed), score, how)
    fits = list(follow([entry.terms for entry in models], rows, how))
    return Fits(labels, fits, [chosen.note], error_columns(errors))


@takes_formula
def read_task(
    model: Model, X: Any, y: Any, weights: Any, tol: float, time_limit: float | None, data: Any = None
) -> Task:
    rows = read_in_memory(X, y, weights, "compare")
    read_options(tol=tol, time_limit=time_limit)
    if require_model(model).terms.loss.needs_scale:  # so that all solve one and the same problem
        model = replace(model, loss=single.fit(model.on(rows)).loss)
    X, y = (rows.X, rows.y) if isinstance(X, Named) else (X, y)
    return Task(model, X, y, rows, tol, time_limit)


class Referee:
    """It judges answers as `Model.check` does, from one solve."""

    def __init__(self, task: Task) -> None:
        self.problem, self.tol, self.note = task.model.on(task.rows), task.tol, ""
        self.best: Fit | None = None
        self.solution: Solution | None = None
        options = read_options(time_limit=task.time_limit and max(task.time_limit, REFERENCE_SECONDS))
        try:
            if task.model.terms.loss.is_convex:
                best, candidate = engine.solve(self.problem, options)
                self.solution = candidate.solution
            else:
                best = single.fit(self.problem, options)
        except (Infeasible, NotConverged, Unbounded) as error:
            self.note = f"There is no certified optimum to judge the answers by. {error}"
            return
        self.best = None if best.status == "time_limit" else best
        self.note = "" if self.best else "lossform found no certified optimum in time. Raise time_limit."

    def verdict(self, found: Run) -> dict[str, Any]:
        theta, best = found.theta, self.best
        if theta is None or not np.isfinite(theta).all():
            return {"status": found.status or "failed"}
        judged: Fit | Certificate
        if found.fit is not None:
            judged, status = found.fit, found.status
        elif best is None:
            return {"status": found.status or "unchecked"}
        else:
            judged = (
                check(self.problem, theta, self.tol, self.solution)
                if self.solution
                else check_nonconvex(self.problem, theta, self.tol)
            )
            status = found.status or (best.status if judged.passed or best.status == "unchecked" else "not_converged")
        gap = np.nan if judged.gap is None or status == "unchecked" else judged.gap
        line = {"status": status, "objective": judged.objective, "gap": gap, "violation": judged.violation}
        if best is not None:
            line["excess"] = (judged.objective - best.objective) / self._size_of_optimum(best)
            line["distance"] = np.abs(theta[1:] - best.coef).max(initial=0.0) / (
                np.abs(best.coef).max(initial=0.0) or 1.0
            )
        return line

    def _size_of_optimum(self, best: Fit) -> float:
        """1 if it is 0, as it is to rounding for an exact fit without a penalty."""
        is_exact = np.abs(best.residuals).max() <= EXACT_FIT * np.abs(self.problem.rows.y).max()
        return 1.0 if is_exact and not self.problem.declared.costs else abs(best.objective) or 1.0


def contest(
    task: Task, contestants: list[Contestant], repeats: int, worker: Worker, bar: Any
) -> tuple[list[dict[str, Any]], list[str]]:
    """A line of the table for each, and the notes."""
    referee, lines = Referee(task), []
    notes, is_sweep = [referee.note], any(one.tolerance for one in contestants)
    for one in contestants:
        runs = sorted(worker.runs(task, one, repeats), key=lambda found: found.seconds)
        found = runs[(len(runs) - 1) // 2]
        effort = found.fit.effort if found.fit else Effort()
        line: dict[str, Any] = {"solver": one.label, "form": one.form, "reduced": one.form == "reduced"}
        line |= {"tolerance": one.tolerance or np.nan} if is_sweep else {}
        line |= {"status": "", "own_status": found.own_status}
        line |= dict.fromkeys(("objective", "excess", "distance", "gap", "violation"), np.nan) | referee.verdict(found)
        line |= {"own_gap": effort.gap, "iterations": found.iterations, "polish_steps": effort.polish_steps}
        line |= {
            "build_seconds": found.seconds - found.solve_seconds - effort.polish_seconds,
            "solve_seconds": found.solve_seconds,
            "polish_seconds": effort.polish_seconds,
            "seconds": found.seconds,
            "spread": runs[-1].seconds - runs[0].seconds if len(runs) > 1 else np.nan,
        }
        lines.append(line)
        notes.append(found.note and f"{one.label}: {found.note}")
        bar.update()
    return lines, list(dict.fromkeys(filter(None, notes)))
