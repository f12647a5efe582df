"""A sequence of models on one data set, each started from the fits before it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Real
from time import perf_counter
from typing import Any

import numpy as np

from lossform.data.arrays import Array
from lossform.data.lazy import read_data
from lossform.data.rows import Rows
from lossform.engine import solve as engine
from lossform.engine.many import fit_together
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.families import single
from lossform.model import Model, read_options, require_model, timed
from lossform.progress import progress
from lossform.reductions.candidate import Start
from lossform.result import Fit, column_labels
from lossform.table import Table
from lossform.terms.declaration import Terms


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
        names: list[str] | None = None,
        after: Mapping[str, Any] | None = None,
        **extra: Any,
    ) -> None:
        """The `extra` columns come before the coefficients, which have these `names`."""
        self.fits: Any = tuple(fits)
        names = column_labels(self.fits[0].names, len(self.fits[0].coef)) if names is None else names
        self.coef = np.array([fit.coef if fit else np.full(len(names), np.nan) for fit in fits])
        self.intercept = np.array([fit.intercept if fit else np.nan for fit in fits])
        objectives = [fit.objective if fit else np.nan for fit in fits]
        columns = {**labels, **extra, "objective": objectives, "(intercept)": self.intercept}
        for name, values in zip(names, self.coef.T, strict=True):
            while name in columns or name in (after or ()):
                name = f"coef {name}"
            columns[name] = values
        unfinished = [(i, fit) for i, fit in enumerate(fits) if fit and fit.status not in ("optimal", "stationary")]
        notes = [*notes, *(f"Row {i} has status {fit.status}." for i, fit in unfinished if "status" not in extra)]
        super().__init__(columns | dict(after or {}), notes=notes)

    def predict(self, X: Any) -> Array:
        """Rows of X × fits."""
        found = [fit and np.asarray(fit.predict(X)) for fit in self.fits]
        return np.column_stack(np.broadcast_arrays(*(np.nan if values is None else values for values in found)))


def path(models: Any, X: Any, y: Any, *, weights: Any = None, **how: Any) -> Fits:
    """Fit each model of a list, or of a dict by label, in turn. `how` is as for `Model.fit`.

    Order the models so that neighbours are alike.
    """
    labels, listed = read_models(models)
    fits = follow([model.terms for model in listed], read_data(X, y, weights), how)
    return Fits(labels, list(progress(fits, "path", len(listed))))


def follow(sequence: Sequence[Terms], rows: Rows, how: Mapping[str, Any]) -> Iterator[Fit]:
    """Those that can are solved together. Each of the others starts from the fits before it."""
    started, problems = perf_counter(), []
    for terms in sequence:
        problems.append(problems[-1].with_terms(terms) if problems else Problem.of(terms, rows))
    yield from follow_problems(problems, how, started)


def follow_problems(problems: Sequence[Problem], how: Mapping[str, Any], started: float) -> Iterator[Fit]:
    options, thetas, start = read_options(**how), [], None
    together = fit_together(problems, options, lambda i: engine.fit(problems[i], options).theta)
    share = (perf_counter() - started) / len(problems)
    for problem, fit in zip(problems, together, strict=True):
        started = perf_counter() - share
        if fit is None:  # a loss that is not convex starts afresh, or its fit would depend on the order
            fit, start = single.solve(problem, read_options(**how), start if problem.terms.loss.is_convex else None)
        thetas.append(fit.theta)
        start = Start(_next_guess(thetas), start and start.hessian)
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


def read_models(models: Any) -> tuple[dict[str, list[Any]], list[Model]]:
    """The models, and columns that tell them apart: the dict's keys, or the parameters that vary."""
    if isinstance(models, Model) or not hasattr(models, "__iter__"):
        raise InputError("Give several models: a list, such as [lf.Model(lf.Huber(d)) for d in deltas], or a dict.")
    listed = [require_model(model) for model in (models.values() if isinstance(models, Mapping) else models)]
    if not listed:
        raise InputError("There are no models. Give at least one.")
    if isinstance(models, Mapping):
        return {"model": list(models)}, listed
    settings = [_parameters(model) for model in listed]
    if all(found.keys() == settings[0].keys() for found in settings):
        columns = {name: [found[name] for found in settings] for name in settings[0]}
        if varying := {name: values for name, values in columns.items() if len(set(values)) > 1}:
            return varying, listed
    names = [repr(model) for model in listed]
    return {"model": names if len(set(names)) == len(names) else list(range(len(listed)))}, listed


def _parameters(model: Model) -> dict[str, float]:
    loss, penalty, constraints, _ = model.terms
    found: dict[str, float] = {}
    for k, term in (
        *loss.parts,
        *(penalty.parts if penalty else ()),
        *((1.0, function) for _, function in constraints),
    ):
        values = {"multiple": k} | {
            entry.name: getattr(term, entry.name) for entry in (fields(term) if is_dataclass(term) else ())
        }
        found |= {
            f"{type(term).__name__}.{name}": float(value) for name, value in values.items() if isinstance(value, Real)
        }
    return found
