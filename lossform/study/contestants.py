"""The solvers that `compare` and `benchmark` time, and one run of each."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.data.inputs import Named
from lossform.data.labels import is_keyed, per_coefficient
from lossform.data.numbers import require_number
from lossform.data.rows import Rows
from lossform.engine import solve as engine
from lossform.engine.explain import explain_unsupported
from lossform.errors import InputError, LossformError, NotConverged, UnsupportedModel
from lossform.families import single
from lossform.model import Model, read_options
from lossform.overlap import filtered_warnings, muted
from lossform.result import Fit
from lossform.solvers import dispatch
from lossform.solvers.interface import Options

# The options that set each solver's accuracy.
TOLERANCES = {
    "clarabel": ("tol_gap_abs", "tol_gap_rel", "tol_feas"),
    "osqp": ("eps_abs", "eps_rel"),
    "scs": ("eps_abs", "eps_rel"),
    "piqp": ("eps_abs", "eps_rel"),
    "highs": ("primal_feasibility_tolerance", "dual_feasibility_tolerance"),
}
OUR_FORMS = {False: ("scaled",), True: ("reduced",), "both": ("scaled", "reduced")}


class Contestant(NamedTuple):
    label: str
    solver: Any  # a name, a function or an estimator
    options: Mapping[str, Any]
    form: str  # "plain", "scaled" or "reduced"
    tolerance: float | None = None


class Task(NamedTuple):
    model: Model  # with any open scale resolved
    X: Any  # as the user gave them
    y: Any
    rows: Rows
    tol: float
    time_limit: float | None


class Run(NamedTuple):
    """What a solver gave. Only lossform's own forms come with a verdict."""

    theta: Array | None = None
    own_status: str = "-"
    status: str = ""
    note: str = ""
    seconds: float = np.nan
    solve_seconds: float = np.nan
    iterations: float = np.nan
    fit: Fit | None = None


def read_contestants(solvers: Any, reduce: Any, tolerances: Any) -> list[Contestant]:
    if not (reduce is None or reduce == "both" or isinstance(reduce, bool | np.bool_)):
        raise InputError(f'reduce is {reduce!r}. Give None, True, False or "both".')
    if solvers is None:
        solvers = dispatch.installed() if reduce is not None else dispatch.cvxpy_solvers()
    is_one = isinstance(solvers, str) or not isinstance(solvers, Iterable)
    labelled = (
        solvers.items() if isinstance(solvers, Mapping) else ((None, way) for way in ([solvers] if is_one else solvers))
    )
    found: list[Contestant] = []
    for label, way in labelled:
        solver, options = _solver_and_options(label, way)
        label = _name(solver, options) if label is None else str(label)
        while label in (other.label for other in found):
            label += "′"
        found += [Contestant(label, solver, options, form) for form in _forms(solver, reduce)]
    if not found:
        raise InputError("solvers is empty. Name at least one, or leave it out for all.")
    if reduce is None and not any(one.solver == "auto" for one in found if isinstance(one.solver, str)):
        found.append(Contestant("auto", "auto", {}, "reduced"))
    if tolerances is None:
        return found
    levels = [require_number(level, "A tolerance", 0, 1) for level in np.ravel(tolerances)]
    return [swept for one in found for swept in _at_tolerances(one, levels)]


def _solver_and_options(label: Any, way: Any) -> tuple[Any, Mapping[str, Any]]:
    if isinstance(way, Mapping):  # options, with the solver's name among them or as the label
        rest = {key: value for key, value in way.items() if key != "solver"}
        way = way.get("solver", label), rest.get("solver_options", rest)
    solver, options = way if isinstance(way, tuple | list) and len(way) == 2 else (way, None)
    if isinstance(solver, type) or not (isinstance(solver, str) or callable(solver) or hasattr(solver, "fit")):
        raise InputError(
            f"{solver!r} is not a solver. Give a name, (name, options), a function of (X, y) that gives "
            "(coef, intercept), or an instance of a scikit-learn estimator."
        )
    return solver.lower() if isinstance(solver, str) else solver, options or {}


def _name(solver: Any, options: Mapping[str, Any]) -> str:
    name = solver if isinstance(solver, str) else getattr(solver, "__name__", type(solver).__name__)
    return " ".join([name, *(f"{key}={value}" for key, value in options.items())])


def _forms(solver: Any, reduce: Any) -> tuple[str, ...]:
    if not isinstance(solver, str):
        return ("plain",)
    if reduce is not None:
        return OUR_FORMS[reduce]
    is_ours = solver in dispatch.BACKENDS and solver not in dispatch.cvxpy_solvers()  # it takes only our standard form
    return ("reduced",) if solver == "auto" else ("scaled",) if is_ours else ("plain",)


def _at_tolerances(one: Contestant, levels: list[float]) -> list[Contestant]:
    """A solver whose options are not known runs once, as it is."""
    if not (isinstance(one.solver, str) and one.solver in TOLERANCES):
        return [one]
    return [
        one._replace(options={**dict.fromkeys(TOLERANCES[one.solver], level), **one.options}, tolerance=level)
        for level in levels
    ]


def run(task: Task, contestant: Contestant) -> Run:
    """Whatever goes wrong in it is its result."""
    started = perf_counter()
    try:
        with filtered_warnings("ignore"), nullcontext() if contestant.options.get("verbose") else muted():
            if not isinstance(contestant.solver, str):
                return _run_users(task, contestant)
            found = (_run_plain if contestant.form == "plain" else _run_ours)(task, contestant)
    except Exception as error:  # each solver has its own types
        cause = str(error) if isinstance(error, LossformError) else f"{type(error).__name__}: {error}"
        found = Run(status="unsupported" if isinstance(error, UnsupportedModel) else "failed", note=cause)
    return found._replace(seconds=np.nan if found.status == "unsupported" else perf_counter() - started)


def _run_plain(task: Task, contestant: Contestant) -> Run:
    """The problem as written, with no options but the user's."""
    name, options, rows = contestant.solver, dict(contestant.options), task.rows
    read_options(name)
    if not task.model.terms.loss.is_convex:
        raise UnsupportedModel(f"{name} cannot take a loss that is not convex. Give it as a backend, with reduce=True.")
    built = task.model.build(Named(rows.X, rows.names), rows.y, weights=rows.w)
    verbose = options.pop("verbose", False)
    try:
        data, chain, inverse = built.problem.get_problem_data(name.upper(), solver_opts=dict(options))
    except cp.SolverError:
        raise explain_unsupported(task.model.on(rows).declared, Options(name, reduce=False)) from None
    started = perf_counter()
    raw = chain.solve_via_data(built.problem, data, False, verbose, options)
    seconds = perf_counter() - started
    try:
        built.problem.unpack_results(raw, chain, inverse)
    except (cp.SolverError, ValueError):
        return Run(own_status="solver_error", solve_seconds=seconds)
    iterations, has_point = built.problem.solver_stats.num_iters, built.coef.value is not None
    theta = np.append(built.intercept.value, built.coef.value) if has_point else None
    return Run(
        theta, built.problem.status, solve_seconds=seconds, iterations=np.nan if iterations is None else iterations
    )


def _run_ours(task: Task, contestant: Contestant) -> Run:
    tol = min(task.tol, Options().tol) if contestant.solver == "auto" else task.tol  # like the others, at its defaults
    options = read_options(contestant.solver, contestant.form == "reduced", tol, task.time_limit, contestant.options)
    problem, note = task.model.on(task.rows), ""
    is_backend = contestant.solver != "auto" and task.model.terms.loss.is_convex  # so no stack may take its place
    try:
        fit = engine.solve(problem, options).fit if is_backend else single.fit(problem, options)
    except NotConverged as error:
        if error.fit is None:
            raise
        fit, note = error.fit, str(error)
    effort, light = fit.effort, replace(fit, residuals=None, source=None)
    return Run(
        fit.theta, effort.status or "-", fit.status, note, np.nan, effort.solve_seconds, effort.iterations, light
    )


def _run_users(task: Task, contestant: Contestant) -> Run:
    """On copies, which it may change."""
    solver, X, y, w = deepcopy((contestant.solver, task.X, task.y, task.rows.w))
    is_estimator = hasattr(solver, "fit")
    options = {**contestant.options, **({} if w is None else {"sample_weight" if is_estimator else "weights": w})}
    started = perf_counter()
    answer = (solver.fit if is_estimator else solver)(X, y, **options)
    seconds = perf_counter() - started
    if isinstance(answer, Fit):
        answer = answer.coef, answer.intercept
    elif is_estimator:
        if not (hasattr(solver, "coef_") and hasattr(solver, "intercept_")):
            raise InputError("It has no coef_ and intercept_. Wrap it in a function that returns (coef, intercept).")
        answer = solver.coef_, solver.intercept_
    if not (isinstance(answer, tuple | list) and len(answer) == 2 and np.size(answer[1]) == 1):
        raise InputError("It must return a pair: (coef, intercept).")
    coef, intercept = answer
    coef = coef if is_keyed(coef, "coef", task.rows.names) else np.ravel(coef)
    theta = np.append(
        intercept, per_coefficient(coef, "Its coef", task.rows.p, task.rows.names, np.nan, broadcast=False)
    )
    if not np.isfinite(theta).all():
        raise InputError("Its answer has a missing or infinite value. It must give a number for every column.")
    if theta[0] and not task.model.intercept:
        raise InputError(f"The model has no intercept, but its answer's is {theta[0]:g}. Fit none.")
    iterations = getattr(solver, "n_iter_", None)
    return Run(
        theta, seconds=seconds, solve_seconds=seconds, iterations=np.nan if iterations is None else np.max(iterations)
    )
