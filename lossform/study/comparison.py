"""Solvers side by side on one model, or models side by side on one data set."""

from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from lossform.calls import takes_formula
from lossform.data.lazy import read_in_memory
from lossform.data.rows import Rows
from lossform.engine import solve as engine
from lossform.errors import InputError, LossformError, NotConverged
from lossform.model import Model, read_options
from lossform.progress import progress
from lossform.result import Fit
from lossform.solvers import dispatch
from lossform.study.grids import read_models
from lossform.study.paths import Fits, follow
from lossform.study.tuning import error_columns, held_out_errors, read_folds
from lossform.table import Table, columns_of


@takes_formula
def compare(
    model: Any,
    X: Any,
    y: Any = None,
    solvers: Any = None,
    reduce: Any = False,
    tol: float = 1e-7,
    time_limit: float | None = 30,
    *,
    data: Any = None,
    weights: Any = None,
    folds: Any = 5,
    score: Any = None,
    seed: int = 0,
) -> Table:
    """One row for each solver; or, given a dict of models, one for each model.

    Args:
        solvers: Names; by default, all that are installed. Or a dict from a label to a name or to
            `(name, solver_options)`.
        reduce: False hands each solver all the rows. "both" shows reduced beside whole.
        time_limit: Seconds for each row.
        folds: For a dict of models, as for `tune`: their error is taken on held-out rows.
        score: Likewise. Models with different targets, such as two quantiles, need it.
    """
    rows = read_in_memory(X, y, weights, "compare")
    read_options(tol=tol, time_limit=time_limit)
    how = {"tol": tol, "time_limit": time_limit}
    if not isinstance(model, Model):
        if solvers is not None or reduce is not False:
            raise InputError("solvers and reduce are for comparing solvers on one model. Give one model, or drop them.")
        labels, models = read_models(model)
        chosen, errors = held_out_errors(models, rows, read_folds(folds, rows, None, seed), score, how)
        return Fits(
            labels, list(follow([entry.terms for entry in models], rows, how)), [chosen.note], error_columns(errors)
        )
    if model.terms.loss.needs_scale:  # so that all solve one and the same problem
        model = replace(model, loss=engine.fit(model.on(rows)).loss)
    if not (reduce == "both" or isinstance(reduce, bool | np.bool_)):
        raise InputError(f'reduce is {reduce!r}. Give True, False or "both".')
    ways = [
        (label, options | {"reduce": flag})
        for label, options in _read_solvers(solvers)
        for flag in ((False, True) if reduce == "both" else (reduce,))
    ]
    runs = [_run(label, model, rows, how | options) for label, options in progress(ways, "compare")]
    checked = [fit for _, fit, _ in runs if fit and fit.status in ("optimal", "unchecked")]
    best = min(checked, key=lambda fit: fit.objective, default=None)
    for row, fit, _ in runs:
        if fit and best:
            row["excess"] = (fit.objective - best.objective) / (abs(best.objective) or 1.0)
            row["distance"] = np.abs(fit.coef - best.coef).max() / (np.abs(best.coef).max() or 1.0)
    for row, _, _ in runs:  # three digits are all that these can claim
        row |= {name: float(f"{row[name]:.3g}") for name in row if isinstance(row[name], float) and name != "objective"}
    return Table(
        columns_of([row for row, _, _ in runs]),
        repr(model),
        dict.fromkeys(note for _, _, note in runs if note),
    )


def _read_solvers(solvers: Any) -> list[tuple[str, dict[str, Any]]]:
    names = dispatch.installed() if solvers is None else [solvers] if isinstance(solvers, str) else solvers
    ways = []
    for label, way in names.items() if isinstance(names, Mapping) else ((name, name) for name in names):
        if isinstance(way, Mapping):  # options, with the solver's name among them or as the label
            options = {key: value for key, value in way.items() if key != "solver"}
            way = way.get("solver", label), options.get("solver_options", options)
        name, settings = way if isinstance(way, tuple | list) and len(way) == 2 else (way, None)
        ways.append((str(label), {"solver": name, "solver_options": settings}))
    if not ways:
        raise InputError("solvers is empty. Name at least one, or leave it out for all.")
    return ways


def _run(label: str, model: Model, rows: Rows, how: dict[str, Any]) -> tuple[dict[str, Any], Fit | None, str]:
    row = {"solver": label, "reduced": bool(how["reduce"]), "status": "failed", "own_status": "-"}
    row |= dict.fromkeys(
        (
            "objective",
            "excess",
            "distance",
            "gap",
            "own_gap",
            "violation",
            "iterations",
            "polish_steps",
            "build_seconds",
            "solve_seconds",
        ),
        np.nan,
    )
    started, fit, note = perf_counter(), None, ""
    try:
        fit = engine.solve(model.on(rows), read_options(**how)).fit
    except LossformError as error:
        fit, note = error.fit if isinstance(error, NotConverged) else None, f"{label}: {error}"
    row["seconds"] = seconds = perf_counter() - started
    if fit:
        effort = fit.effort
        row |= {
            "status": fit.status,
            "own_status": effort.status or "-",
            "objective": fit.objective,
            "gap": np.nan if fit.gap is None else fit.gap,
            "own_gap": effort.gap,
            "violation": fit.violation,
            "iterations": effort.iterations,
            "polish_steps": effort.polish_steps,
            "build_seconds": seconds - effort.solve_seconds - effort.polish_seconds,
            "solve_seconds": effort.solve_seconds,
        }
    return row, fit, note
