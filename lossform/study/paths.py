"""A sequence of models on one data set, each started from the fits before it."""

from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.calls import takes_formula
from lossform.data.arrays import Array
from lossform.data.lazy import read_data
from lossform.data.rows import Rows
from lossform.engine import solve as engine
from lossform.engine.many import fit_together
from lossform.engine.problem import Dataset, Problem
from lossform.errors import InputError
from lossform.families import single
from lossform.model import Model, read_options, timed
from lossform.progress import progress
from lossform.reductions.candidate import Start
from lossform.result import Fit, column_labels, rows_used
from lossform.study.grids import SAME, STEPS, read_candidates
from lossform.table import Table
from lossform.terms.declaration import Terms

SHOWN_COEFFICIENTS = 12
NO_EFFECT = "Every fit has the same objective. Check that the model uses the parameter in over, and that it binds."


class Fits(Table):
    """A table with one fit a row. Its first column says what varies.

    Attributes:
        fits: The `Fit` of each row.
        coef: Their coefficients, fits × columns.
        intercept: Their intercepts.
    """

    def __init__(
        self,
        labels: Mapping[str, Any],
        fits: Sequence[Fit | None],
        notes: Sequence[str] = (),
        extra: Mapping[str, Any] = {},
        after: Mapping[str, Any] = {},
        names: list[str] | None = None,
    ) -> None:
        """The coefficients have these `names`, and stand between the `extra` columns and those `after`."""
        self.fits: Any = tuple(fits)
        names = column_labels(self.fits[0].names, len(self.fits[0].coef)) if names is None else names
        self.coef = np.array([fit.coef if fit else np.full(len(names), np.nan) for fit in fits])
        self.intercept = np.array([fit.intercept if fit else np.nan for fit in fits])
        objectives = [fit.objective if fit else np.nan for fit in fits]
        columns = {**labels, **extra, "objective": objectives, "(intercept)": self.intercept}
        self._coef_columns = set()
        for name, values in zip(names, self.coef.T, strict=True):
            while name in columns or name in after:
                name = f"coef {name}"
            columns[name] = values
            self._coef_columns.add(name)
        unfinished = [(i, fit) for i, fit in enumerate(fits) if fit and fit.status not in ("optimal", "stationary")]
        notes = [*notes, *(f"Row {i} has status {fit.status}." for i, fit in unfinished if "status" not in extra)]
        super().__init__(columns | dict(after), notes=notes)

    def _shown(self) -> dict[str, list[Any]]:
        """Of many coefficients, only how many are not 0."""
        if self.coef.shape[1] <= SHOWN_COEFFICIENTS:
            return self._columns
        shown = {name: values for name, values in self._columns.items() if name not in self._coef_columns}
        return shown | {
            "nonzero coefficients": [int(np.count_nonzero(fit.coef)) if fit else np.nan for fit in self.fits]
        }

    def aligned(self, kept: Array) -> Any:
        self.fits = tuple(fit.aligned(kept) for fit in self.fits)
        self.notes += (rows_used(int(kept.sum()), self.fits[0].dropped),)
        return self

    def predict(self, X: Any) -> Array:
        """Rows of X × fits."""
        found = [fit and np.asarray(fit.predict(X)) for fit in self.fits]
        return np.column_stack(np.broadcast_arrays(*(np.nan if values is None else values for values in found)))


@takes_formula
def path(
    models: Any,
    X: Any,
    y: Any = None,
    *,
    data: Any = None,
    weights: Any = None,
    steps: int = STEPS,
    standardize: bool = False,
    over: Any = None,
    **how: Any,
) -> Fits:
    """Fit a list of models, or a dict by label; or one model along a grid. `how` is as for `Model.fit`.

    Args:
        models: With neighbours alike. Or one model whose penalty has no alpha, or one that `over` varies.
        steps: In an automatic grid.
        standardize: Sets that of each built-in penalty.
        over: `{parameter: values}`, for a `cp.Parameter` in the model; several move together.
    """
    rows = read_data(X, y, weights)
    if over is not None:
        (model,) = read_candidates([models], rows, steps, standardize, how).models
        return _sweep(model, rows, over, how)
    labels, listed = read_candidates(models, rows, steps, standardize, how)
    return Fits(labels, list(progress(follow([model.terms for model in listed], rows, how), "path", len(listed))))


def _sweep(model: Model, rows: Rows, over: Any, how: Mapping[str, Any]) -> Fits:
    is_dict = isinstance(over, Mapping) and over
    if not (is_dict and all(isinstance(key, cp.Parameter) and np.iterable(values) for key, values in over.items())):
        raise InputError("over must map a cp.Parameter of the model to its values, as in over={radius: [1, 2, 3]}.")
    columns, before = [list(values) for values in over.values()], [parameter.value for parameter in over]
    if len({len(values) for values in columns}) > 1 or not columns[0]:
        raise InputError("The parameters in over have different numbers of values, or none. Give each as many.")
    fits, start, data = [], None, Dataset(rows, model.intercept)
    try:
        for values in progress(zip(*columns, strict=True), "path", len(columns[0])):
            started = perf_counter()
            for parameter, value in zip(over, values, strict=True):
                try:
                    parameter.value = value
                except ValueError as error:
                    raise InputError(f"{parameter.name()} cannot be {value!r}: {error} Give other values.") from None
            problem = Problem.of(model.terms, data)
            fit, start = single.solve(problem, read_options(**how), start if model.terms.loss.is_convex else None)
            fits.append(timed(fit, started))
    finally:
        for parameter, value in zip(over, before, strict=True):
            parameter.value = value
    labels = {parameter.name(): values for parameter, values in zip(over, columns, strict=True)}
    is_flat = len(fits) > 1 and np.allclose([fit.objective for fit in fits], fits[0].objective, SAME, atol=0.0)
    return Fits(labels, fits, [NO_EFFECT] if is_flat else [])


def follow(sequence: Sequence[Terms], rows: Rows, how: Mapping[str, Any]) -> Iterator[Fit]:
    """Those that can are solved together. Each of the others starts from the fits before it."""
    problems: list[Problem] = []
    started = perf_counter()
    for terms in sequence:
        problems.append(problems[-1].with_terms(terms) if problems else Problem.of(terms, rows))
    options, thetas, start = read_options(**how), [], None
    together = fit_together(problems, options, lambda i: engine.fit(problems[i], options).theta)
    share = (perf_counter() - started) / len(problems)
    for problem, fit in zip(problems, together, strict=True):
        started = perf_counter() - share
        if fit is None:  # a loss that is not convex starts afresh, or its fit would depend on the order
            fit, start = single.solve(problem, read_options(**how), start if problem.terms.loss.is_convex else None)
        thetas.append(fit.theta)
        start = (start or Start(fit.theta))._replace(theta=_next_guess(thetas))
        yield timed(fit, started)


def _next_guess(thetas: list[Array]) -> Array:
    """Continue the path, if its last two steps point the same way. Zeros stay zeros."""
    if len(thetas) < 3:
        return thetas[-1]
    before, last = np.diff(thetas[-3:], axis=0)
    if not before @ last > 0.9 * np.linalg.norm(before) * np.linalg.norm(last):
        return thetas[-1]
    guess = thetas[-1] + last * min(before @ last / (before @ before), 2.0)
    return np.where(guess * thetas[-1] > 0, guess, thetas[-1])
