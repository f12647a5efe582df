"""Sequences of models: a list, a dict, or one model whose penalty leaves α to be chosen."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.data.numbers import require_count, require_flag
from lossform.data.rows import Rows
from lossform.data.survey import PILOT_ROWS, centre
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.families import single
from lossform.model import Model, read_options, require_model
from lossform.result import Fit
from lossform.solvers.interface import Options
from lossform.terms.nonconvex import slopes_of
from lossform.terms.penalties import Penalty, Ridge, Scalable
from lossform.terms.trees import scalar, value_at

STEPS = 50
TALL_RANGE, WIDE_RANGE = 1e-3, 1e-2  # of the last α to the first; on wide data a weaker one only interpolates
RIDGE_RANGE = (1e2, 1e-4)  # of the loss's curvature: from coefficients a hundredth of their size, to nearly all of it
CLOSE = 1.01  # the factor within which the first α is found
MOST_WIDENINGS = 8  # each cubes the last factor
SAME = 1e-6  # a relative change in the penalty that is only the error of the fits


class Candidates(NamedTuple):
    labels: dict[str, list[Any]]  # columns that tell them apart
    models: list[Model]


def read_candidates(models: Any, rows: Rows, steps: int, standardize: bool, how: Mapping[str, Any]) -> Candidates:
    is_standardized = require_flag(standardize, "standardize")

    def prepared(model: Any) -> Model:
        model = require_model(model)
        return _with_penalties(model, lambda term: replace(term, standardize=True)) if is_standardized else model

    if not isinstance(models, Model):
        labels, listed = read_models(models)
        return Candidates(labels, list(map(prepared, listed)))
    if not (open_terms := [term for _, term in models.terms.penalties if _is_open(term)]):
        raise InputError(
            "Give several models, such as [lf.Model(lf.Huber(d)) for d in deltas], or one whose penalty has no "
            "alpha, such as lf.Lasso()."
        )
    model = prepared(models)
    alphas = _grid(model, rows, require_count(steps, "steps", 2), read_options(**how)).tolist()
    return Candidates({f"{type(open_terms[0]).__name__}.alpha": alphas}, [_at(model, alpha) for alpha in alphas])


def _is_open(term: Any) -> bool:
    return isinstance(term, Scalable) and term.alpha is None


def _with_penalties(model: Model, change: Callable[[Any], Any]) -> Model:
    parts = tuple((k, change(term) if isinstance(term, Scalable) else term) for k, term in model.terms.penalties)
    if len(parts) == 1 and parts[0][0] == 1:
        return replace(model, penalty=parts[0][1])
    return replace(model, penalty=Penalty.summing(parts)) if parts else model


def _at(model: Model, alpha: float) -> Model:
    return _with_penalties(model, lambda term: replace(term, alpha=alpha) if _is_open(term) else term)


@np.errstate(all="ignore")
def _grid(model: Model, rows: Rows, steps: int, options: Options) -> Array:
    """From the least α beyond which the fit no longer changes, which is where every coefficient reaches 0."""
    problem = _at(model, 1.0).on(rows)
    parts = [(k, replace(term, alpha=1.0)) for k, term in model.terms.penalties if _is_open(term)]
    norms = [(k, term) for k, term in parts if not isinstance(term, Ridge)]
    k, leading = (norms or parts)[0]
    units, spreads = leading.units(problem.m), rows.spreads()
    sizes = (spreads / units)[spreads > 0] if spreads.any() else np.ones(1)

    def fit_at(alpha: float) -> Fit:
        return single.fit(problem.with_terms(_at(model, alpha).terms), options)

    def size(fit: Fit) -> float:
        return sum(k * scalar(value_at(cp.sum(term(problem.m)), {problem.m.coef.id: fit.coef})) for k, term in norms)

    slope, curvature = _slope_and_curvature(problem)
    if not norms:
        ends = RIDGE_RANGE[0] * sizes.max() ** 2, RIDGE_RANGE[1] * sizes.min() ** 2
        return curvature * rows.weight / k * np.geomspace(*ends, steps)

    alpha = rows.p * slope * rows.weight * sizes.max() / k  # about a bound on any sum of gradients
    strongest = fit_at(alpha)
    for _ in range(MOST_WIDENINGS):  # a constraint may keep the penalty above 0
        if not (least := size(strongest)) or size(stronger := fit_at(100 * alpha)) >= least * (1 - SAME):
            break
        alpha, strongest = 100 * alpha, stronger
    guess = _largest_gradient(problem, strongest, units) / k
    top = _threshold(lambda alpha: size(fit_at(alpha)) <= least * (1 + SAME), guess if 0 < guess < np.inf else alpha)
    return top * np.geomspace(1, TALL_RANGE if rows.n > rows.p else WIDE_RANGE, steps)


def _slope_and_curvature(problem: Problem) -> tuple[float, float]:
    """Their means over the rows, around the fit of the intercept alone. A loss that couples rows counts as squares."""
    rows, loss = problem.given or problem.rows, problem.terms.loss
    rows = rows.draw(PILOT_ROWS) if rows.lazy else rows
    alone = Problem.of_intercept_alone(loss, rows)
    spread = centre(alone.rows, True).levels.spread
    if loss.is_convex:
        fit = single.fit(alone)
        declared, level = replace(alone.declared, loss=fit.loss) if loss.needs_scale else alone.declared, fit.intercept
        form = declared.loss_of_all_rows
    else:
        form, level = slopes_of(loss.at_scale(spread), spread), np.median(rows.y)
    slopes, r = form.slopes if form and form.is_sum else np.positive, alone.rows.whole.y - level
    sizes = np.nan_to_num(np.abs([slopes(r), (slopes(r + spread / 2) - slopes(r - spread / 2)) / spread]))
    slope, curvature = np.average(sizes, axis=1, weights=rows.whole.weights)
    return slope or 1.0, curvature or (slope or 1.0) / spread


def _largest_gradient(problem: Problem, fit: Fit, units: Array) -> float:
    """For a lasso and a smooth loss, this is the first α itself. Otherwise it is where the search for that begins."""
    form = None if problem.given else fit.loss.structure(problem.m.n)
    slopes = form.slopes if form and form.is_sum else np.positive
    moment = (problem.given or problem.rows).sum(
        lambda block: block.moment(block.weigh(slopes(block.residuals(fit.theta))))
    )
    return float(np.abs(moment[1:] / units)[units > 0].max(initial=0.0)) * (1 + SAME)


def _threshold(holds: Callable[[float], bool], guess: float) -> float:
    """The least α at which it holds: by ever longer steps from the guess, then by bisection."""
    at_guess, factor, near = holds(guess), CLOSE, guess
    for _ in range(MOST_WIDENINGS):
        far = near / factor if at_guess else near * factor
        if holds(far) != at_guess:
            break
        near, factor = far, factor**3
    else:
        raise InputError("The penalty's alpha changes nothing in this fit, so it has no grid. Drop it, or give alpha.")
    low, high = sorted((near, far))
    while high > CLOSE * (1 + SAME) * low:
        middle = np.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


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
