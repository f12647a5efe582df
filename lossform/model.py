"""`Model`: the one interface for building and fitting problems. Everything else calls it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.calls import takes_formula
from lossform.certificate.optimality import Certificate
from lossform.data.arrays import Array
from lossform.data.labels import per_coefficient, pick_columns
from lossform.data.lazy import read_data, read_in_memory
from lossform.data.numbers import as_numbers, require_flag, require_number
from lossform.data.rows import Rows
from lossform.engine import solve as engine
from lossform.engine.check import check
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.families import single
from lossform.families.nonconvex import check_nonconvex
from lossform.families.outputs import fit_outputs
from lossform.result import Fit
from lossform.solvers import dispatch
from lossform.solvers.interface import Options
from lossform.terms.declaration import Terms, constraints_of, on_present_rows
from lossform.terms.losses import Huber, Loss, ResponseLoss
from lossform.terms.penalties import Penalty
from lossform.terms.responses import GivenResponses, present_responses
from lossform.terms.symbols import Symbols
from lossform.terms.term import describe, require_function
from lossform.terms.trees import declare, substitute, with_sparse_products

OPTIONS = ("solver", "reduce", "tol", "time_limit", "solver_options")


class Built(NamedTuple):
    """A plain CVXPY problem over all rows, in the user's units, and its variables."""

    problem: cp.Problem
    coef: cp.Variable
    intercept: cp.Expression


@dataclass(frozen=True)
class Model:
    """minimise Σᵢ weightᵢ·loss(yᵢ − xᵢ·coef − intercept) + penalty, subject to the constraints.

    A model is immutable and holds no data.

    Attributes:
        loss: A built-in loss, or a function of the residuals `r` that gives a convex CVXPY expression. None is
            no loss.
        penalty: A built-in penalty, or a function of `m` that gives one.
        constraints: A function of `m` that gives CVXPY constraints, or a list or dict of such functions.
        intercept: Whether to fit an intercept. It is not penalised.
    """

    loss: Any = Huber()
    penalty: Any = None
    constraints: Any = None
    intercept: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.intercept, bool | np.bool_):
            raise InputError(
                f"intercept is {self.intercept!r}. Give True or False; to fix its value, constrain m.intercept."
            )
        _ = self.terms  # refuses bad terms now, and is not changed by later changes to the user's lists

    @cached_property
    def terms(self) -> Terms:
        given = self.constraints
        if isinstance(given, Mapping):
            constraints = tuple(given.items())
        else:
            listed = () if given is None else given if isinstance(given, list | tuple) else (given,)
            constraints = tuple((None, function) for function in listed)
        for _, function in constraints:
            require_function(
                function, "constraint", "a function of m, such as lambda m: [m.coef >= 0], or lf.Bounds(0)"
            )
        penalty = None if self.penalty is None else Penalty.of(self.penalty)
        return Terms(Loss.of(self.loss), penalty, constraints, bool(self.intercept))

    def __repr__(self) -> str:
        loss, penalty, constraints, intercept = self.terms
        shown = [repr(loss)]
        if penalty is not None:
            shown.append(f"penalty={penalty!r}")
        if constraints:
            shown.append(f"constraints=[{', '.join(describe(function) for _, function in constraints)}]")
        if not intercept:
            shown.append("intercept=False")
        return f"Model({', '.join(shown)})"

    @takes_formula
    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        data: Any = None,
        weights: Any = None,
        start: Any = None,
        solver: str = "auto",
        reduce: bool = True,
        tol: float = 1e-7,
        time_limit: float | None = None,
        solver_options: Mapping[str, Any] | None = None,
    ) -> Fit:
        """Fit the model, and check the answer.

        Args:
            X: An array, list, sparse matrix, data frame or Dask collection, with one row per observation.
                Or a formula; y, or `data`, is then a table. Every function of (X, y) takes those too.
            y: One response per row, or a table with a column for each output.
            weights: They multiply each row's loss; a row of weight 0 is absent. In the two max losses they multiply r.
            start: A `Fit`, or (intercept, *coef), to begin from. Only for a non-convex loss can it change the answer.
            solver: "auto", "native", or any installed CVXPY solver, in any letter case.
            reduce: False hands the solver all the rows.
            tol: The largest `gap` and `violation` that count as optimal.
            time_limit: Seconds, after which the best point so far comes back as "time_limit".
            solver_options: Passed to a named CVXPY solver.
        """
        started = perf_counter()
        options = read_options(solver, reduce, tol, time_limit, solver_options)
        rows = read_data(X, y, weights, several=True)
        theta = None if start is None else _read_start(start, rows, self.intercept)
        if rows.outputs > 1:
            return timed(fit_outputs(self.terms, rows, options, theta), started)
        return timed(single.fit(self.on(rows), options, theta), started)

    @takes_formula
    def check(
        self,
        X: Any,
        y: Any = None,
        coef: Any = None,
        intercept: float = 0.0,
        *,
        data: Any = None,
        weights: Any = None,
        tol: float = 1e-7,
    ) -> Certificate:
        """Judge an answer from anywhere by the test that lossform's own must pass. It costs about one fit.

        `coef` has one number per column, or is a dict or Series by column. `Huber()` takes its δ from the answer.
        """
        problem, tol = self.on(read_data(X, y, weights)), require_number(tol, "tol", 0, 1)
        coefs = per_coefficient(coef, "coef", problem.m.p, problem.m.names, np.nan, broadcast=False)
        theta = np.append(require_number(intercept, "intercept", -np.inf), coefs)
        if not np.isfinite(theta).all():
            raise InputError("coef has a missing or infinite value. Give a number for every column.")
        if theta[0] and not self.intercept:
            raise InputError(f"The model has no intercept, but the answer's is {theta[0]:g}. Leave it out.")
        return (check if self.terms.loss.is_convex else check_nonconvex)(problem, theta, tol)

    def on(self, rows: Rows) -> Problem:
        """This model on checked rows."""
        return Problem.of(self.terms, rows)

    @takes_formula
    def build(self, X: Any, y: Any = None, *, data: Any = None, weights: Any = None) -> Built:
        """The problem as one would write it in CVXPY by hand. `Huber()` first has its δ found by a fit."""
        rows = read_in_memory(X, y, weights, "Model.build")
        loss, penalty, functions, intercept = self.terms
        loss = engine.fit(self.on(rows)).loss if loss.needs_scale and loss.is_convex else loss
        if isinstance(loss, ResponseLoss):
            loss = GivenResponses.at(loss, present_responses(rows), rows.whole.y)
        m = Symbols(rows.n, rows.p, rows.names, intercept, spreads=rows.spreads)
        cost = loss.total(m.residuals, rows.w)
        cost += 0 if penalty is None else cp.sum(declare(penalty, m, f"The penalty {penalty!r}"))
        block = rows.whole
        residuals = {m.residuals.id: block.y - sparse.csr_array(block.X) @ m.coef - m.intercept}
        constraints = [on_present_rows(form, m, rows.w) for pair in functions for _, form in constraints_of(*pair, m)]
        cost, *constraints = (with_sparse_products(substitute(tree, residuals)) for tree in (cost, *constraints))
        return Built(cp.Problem(cp.Minimize(cost), constraints), m.coef, m.intercept)


def fit(
    X: Any,
    y: Any = None,
    loss: Any = Huber(),
    penalty: Any = None,
    constraints: Any = None,
    intercept: bool = True,
    **how: Any,
) -> Fit:
    """Short for `Model(loss, penalty, constraints, intercept).fit(X, y, **how)`."""
    if unknown := how.keys() - {"data", "weights", "start", *OPTIONS}:
        raise InputError(f"There is no option {min(unknown)!r}. Use intercept, weights, start, {', '.join(OPTIONS)}.")
    return Model(loss, penalty, constraints, intercept).fit(X, y, **how)


def _read_start(start: Any, rows: Rows, has_intercept: bool) -> Array:
    if isinstance(start, Fit) and start.names and rows.names:
        start = start.theta[[0, *(1 + j for j in pick_columns(list(start.names), rows.names, "start"))]]
    theta = as_numbers(start.theta if isinstance(start, Fit) else start, "start")
    shape = (rows.p + 1,) if rows.outputs == 1 else (rows.p + 1, rows.outputs)
    if not has_intercept and theta.shape == (rows.p, *shape[1:]):
        theta = np.insert(theta, 0, 0.0, axis=0)
    if theta.shape != shape or not np.isfinite(theta).all():
        raise InputError(
            f"start has shape {theta.shape}, or a missing value. Give a Fit, or finite numbers of shape {shape}: "
            "the intercept, then the coefficients."
        )
    theta[0] = theta[0] if has_intercept else 0.0
    return theta


def read_options(
    solver: Any = "auto",
    reduce: bool = True,
    tol: float = 1e-7,
    time_limit: float | None = None,
    solver_options: Any = None,
    **unknown: Any,
) -> Options:
    """Checked options. The time limit starts now."""
    if unknown:
        raise InputError(f"There is no option {min(unknown)!r}. Use {', '.join(OPTIONS)}.")
    name = str(solver).lower()
    if name != "auto" and name not in dispatch.installed():
        raise InputError(f"The solver {solver!r} is not installed. Use one of {['auto', *dispatch.installed()]}.")
    if solver_options is not None and not isinstance(solver_options, Mapping):
        raise InputError(f"solver_options is {solver_options!r}. Give a dict of the solver's own options.")
    if solver_options and name in ("auto", "native"):
        raise InputError(f'solver="{name}" takes no solver_options. Name the CVXPY solver that they are for.')
    seconds = np.inf if time_limit is None else require_number(time_limit, "time_limit", ends="(]")
    return Options(
        name,
        require_flag(reduce, "reduce"),
        require_number(tol, "tol", 0, 1),
        perf_counter() + seconds,
        solver_options or {},
    )


def require_model(model: Any) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"The model is a {type(model).__name__}, not a Model. Give one, such as lf.Model(lf.Huber()).")
    return model


def timed(result: Any, started: float) -> Any:
    return replace(result, seconds=perf_counter() - started)
