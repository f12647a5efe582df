"""Confidence intervals: sandwich errors where they are valid, else a bootstrap, else none."""

from dataclasses import replace
from typing import Any

import numpy as np

from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import Array, dense, with_ones
from lossform.data.inputs import read_labels, read_new, require_same_index
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import read_seed, require_count, require_flag, require_number
from lossform.data.threads import own_threads
from lossform.engine import solve as engine
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.model import Model, require_model
from lossform.result import Fit, binds, column_labels
from lossform.study.bootstrap import bootstrap
from lossform.study.sample import Sample
from lossform.study.sandwich import ON_KINK, sandwich
from lossform.study.spread import Spread
from lossform.table import Table
from lossform.terms.program import Program
from lossform.terms.row_loss import RowLoss

LEAST_CLUSTERS = 5
LEAST_BEYOND = 5  # rows on each side of a quantile, below which it follows the laws of extremes
RESOLUTION = 1e-11  # a standard error this small beside its estimate is the fit's own error
CANCELLED = 1e-6  # a sum this small beside its terms is 0, to the accuracy of a computed direction
NAMED_TERMS = 10  # in one note

# Why a term has no interval.
EXTREMES = "a few extreme rows decide this fit, and neither a sandwich nor a bootstrap is valid for that"
PINNED = "on a bound, tied to another or at a penalty's zero, where no standard method is valid"
FEW_ROWS = "it rests on one or two rows"
FEW_CLUSTERS = "it rests on one or two clusters"
UNIDENTIFIED = "not identified by the data"
NO_SPREAD = "fixed by the model, or by tied or exactly fitted data"


class Intervals(Table):
    """A regression summary. Where no method is valid the entries are NaN, and a note says why.

    Attributes:
        fit: The fit that the intervals are about.
        coef: The lower and upper end for each coefficient, p × 2.
        intercept: The same for the intercept.
        se: The standard error of each coefficient.
        intercept_se: The same for the intercept.
        method: "sandwich", "bootstrap", "cluster bootstrap" or "none".
    """

    def __init__(self, fit: Fit, spread: Spread, level: float, method: str, barred: dict[str, Array]) -> None:
        """`barred` holds, for each reason, directions in θ along which there is no interval."""
        self.fit, self.level, self.method, self._spread, self._barred = fit, level, method, spread, barred
        theta, entries = spread.theta, np.eye(len(spread.theta))
        se, ends = spread.of(entries, level)
        invalid = {why: _depends_on(entries, directions) for why, directions in barred.items()}
        invalid[NO_SPREAD] = ~(se > RESOLUTION * np.abs(theta)) & ~np.any(list(invalid.values()), axis=0)
        bad = np.any(list(invalid.values()), axis=0)
        se[bad], ends[bad] = np.nan, np.nan
        self.coef, self.intercept, self.se, self.intercept_se = ends[1:], ends[0], se[1:], float(se[0])
        terms = np.array(["(intercept)", *column_labels(fit.names, len(fit.coef))], dtype=object)
        p_values = np.array([float(f"{p:.2g}") for p in spread.p_values(se, level)])
        columns = {"term": terms, "estimate": theta, "se": se, "lower": ends[:, 0], "upper": ends[:, 1], "p": p_values}
        named = {why: "any term" if mask.all() else _listed(terms[mask]) for why, mask in invalid.items()}
        notes = [f"No interval for {names}: {why}." for why, names in named.items() if names]
        super().__init__(columns, f"{fit.loss}: {100 * level:g}% intervals, method: {method}", notes)

    def band(self, X: Any) -> Array:
        """The interval for the fitted value (not for a new response) at each row of X: rows × 2."""
        Z = with_ones(read_new(X, len(self.fit.coef), self.fit.names))
        ends = self._spread.of(Z, self.level)[1]
        for directions in self._barred.values():
            ends[_depends_on(Z, directions)] = np.nan
        return ends


def _depends_on(Z: Array, directions: Array) -> Array:
    """Whether each entry of Z·θ changes along any of the directions, by more than their rounding."""
    return (np.abs(Z @ directions) > CANCELLED * np.abs(Z) @ np.abs(directions)).any(axis=1)


def _listed(terms: Array) -> str:
    more = f" and {len(terms) - NAMED_TERMS} more" if len(terms) > NAMED_TERMS else ""
    return ", ".join(terms[:NAMED_TERMS]) + more


def intervals(
    model: Model,
    X: Any,
    y: Any,
    level: float = 0.95,
    *,
    method: str = "auto",
    cluster: Any = None,
    draws: int = 500,
    weights: Any = None,
    counts: bool = False,
    seed: int = 0,
) -> Intervals:
    """Confidence intervals for the coefficients and for fitted values.

    Args:
        method: "sandwich", "bootstrap", or "auto" for the sandwich wherever it is valid.
        cluster: One label a row. The bootstrap then draws whole clusters.
        draws: Bootstrap fits.
        weights: Sampling or precision weights. Their scale does not change the size of the sample.
        counts: True makes the weights repeat counts, whose sum is the size of the sample.
    """
    level, draws, rng = require_number(level, "level", 0, 1), require_count(draws, "draws", 20), read_seed(seed)
    if method not in ("auto", "sandwich", "bootstrap"):
        raise InputError(f'method is {method!r}. Give "auto", "sandwich" or "bootstrap".')
    require_same_index({"X": X, "cluster": cluster})
    counts = require_flag(counts, "counts")
    problem = require_model(model).on(read_in_memory(X, y, weights, "intervals"))
    member = None if cluster is None else read_labels(cluster, problem.rows.n, "cluster")[1]
    if member is not None and member.max() + 1 < LEAST_CLUSTERS:
        raise InputError(f"There are only {member.max() + 1} clusters, too few to resample. Give at least five.")
    problem.declared.require_alike("Intervals treat rows as a random sample")
    with own_threads(problem.rows.p), np.errstate(all="ignore"):
        fit, sample = engine.fit(problem), Sample.of(problem.survey, counts, member)
        declared = replace(problem.declared, loss=fit.loss) if problem.terms.loss.needs_scale else problem.declared
        r = fit.residuals if problem.given is None else problem.rows.whole.residuals(fit.theta)
        theta, binding, rowwise = fit.theta, _binding(problem, fit), declared.rowwise
        structure = declared.within_bounds(rowwise.as_curve() if rowwise else declared.row_loss)
        if sample.size < sample.rank + 1:
            raise InputError(
                f"{sample.size:g} observations leave nothing to estimate errors from. Use more rows or fewer columns."
            )
        if _rests_on_extremes(structure, sample, r) or any(rule.bounds for rule in binding):
            nothing = Spread(theta, np.zeros((1, len(theta))), np.ones(len(theta)))
            return Intervals(fit, nothing, level, "none", {EXTREMES: np.eye(len(theta))})

        rests_on, fragile = sample.support()
        freedom = np.clip(rests_on - 1, 1, sample.size - sample.rank)
        is_plain = not (problem.declared.costs or binding or member is not None or method == "bootstrap")
        is_plain = is_plain and not (rowwise and rowwise.has_kink_at(r))  # each row has its own kinks
        spread, used = (
            sandwich(sample, structure, theta, r, freedom, bool(rowwise and rowwise.is_smooth)) if is_plain else None,
            "sandwich",
        )
        if spread is None and method == "sandwich":
            raise InputError(
                "Sandwich errors are not valid with a penalty, a binding constraint, clusters, or few rows on one "
                'side of a kink. Use method="bootstrap".'
            )
        if spread is None:
            spread = Spread(theta, bootstrap(problem, sample, theta, draws, rng), freedom, draws=True)
            used = "bootstrap" if member is None else "cluster bootstrap"
        null = problem.survey.shape.null
        barred = {
            PINNED: np.eye(len(theta))[:, _pinned(Regulariser.of(declared, problem.survey).as_given, theta)],
            UNIDENTIFIED: _without_rounding(sample, null if fit.unidentified else null[:, :0]),
            FEW_ROWS if member is None else FEW_CLUSTERS: _without_rounding(sample, sample.whiten @ fragile),
        }
        return Intervals(fit, spread, level, used, barred)


def _without_rounding(sample: Sample, directions: Array) -> Array:
    """The directions in the user's θ, with 0 for each entry whose effect on the fit is only rounding."""
    effects = np.abs(directions) * np.append(1.0, sample.survey.shape.spread)[:, None]
    directions = np.where(effects > CANCELLED * effects.max(axis=0), directions, 0.0)
    moved = sample.in_users_units(directions)
    moved[0, np.abs(moved[0]) <= CANCELLED * np.abs(directions[0])] = 0.0
    return moved


def _binding(problem: Problem, fit: Fit) -> list[Any]:
    duals = fit.duals.values() if isinstance(fit.duals, dict) else fit.duals
    return [rule for rule, dual in zip(problem.declared.rules, duals, strict=True) if binds(dual)]


def _rests_on_extremes(structure: RowLoss, sample: Sample, r: Array) -> bool:
    """A maximum does, and so does a piecewise-linear loss with only a few rows beyond each of its kinks."""
    if structure.maximum or structure.smooth_maxima:
        return True
    if not structure.is_piecewise_linear:
        return False
    rounding = ON_KINK * np.median(np.abs(r))
    enough = min(max(LEAST_BEYOND, sample.rank), sample.size / 4)
    for plq in structure.plqs:
        below = sample.counts @ np.where(np.abs(r - plq.knot) <= rounding, 0.5, r < plq.knot)
        if min(below, sample.size - below) >= enough:
            return False
    return True


def _pinned(program: Program, theta: Array) -> Array:
    """The entries of θ that a penalty or constraint holds at 0, on a bound, or level with one other."""
    A, own = dense(program.A[:, : len(theta)]), abs(program.A[:, len(theta) :]).sum(axis=1) > 0
    one_sided = np.isfinite(program.lo) | np.isfinite(program.hi)
    touching = np.abs(program.b - A @ theta) <= 1e-9 * (np.abs(A) @ np.abs(theta) + np.abs(program.b))
    held = touching & one_sided & ~own & (program.hi > program.lo) & (np.count_nonzero(A, axis=1) <= 2)
    return A[held].any(axis=0) | (A.any(axis=0) & (theta == 0))
