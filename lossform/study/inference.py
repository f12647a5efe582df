"""Confidence intervals: sandwich errors where they are valid, else a bootstrap, else none."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtr

from lossform.data.arrays import Array, dense, with_ones
from lossform.data.inputs import read_new, require_same_index
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import read_seed, require_count, require_number
from lossform.data.threads import own_threads
from lossform.errors import InputError
from lossform.model import Model, require_model
from lossform.result import Fit, binds, column_labels
from lossform.solve.posing import pose
from lossform.solve.problem import Problem
from lossform.solve.request import Settings
from lossform.study.spread import Spread, bootstrap, effective_rows, exact_whitening, read_clusters, sandwich
from lossform.table import Table
from lossform.terms.program import Program
from lossform.terms.structure import Structure

# Why a term has no interval.
EXTREMES = "a few extreme rows decide this fit, and neither a sandwich nor a bootstrap is valid for that"
PINNED = "on a bound, tied to another or at a penalty's zero, where no standard method is valid"
FEW_ROWS = "it rests on too few rows"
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

    def __init__(
        self, fit: Fit, spread: Spread, level: float, method: str, invalid: dict[str, Array], null: Array
    ) -> None:
        self.fit, self.level, self.method, self._spread, self._null = fit, level, method, spread, null
        self._barred = np.any([mask for why, mask in invalid.items() if why != UNIDENTIFIED], axis=0)
        theta = spread.theta
        se, ends = spread.of(np.eye(len(theta)), level)
        invalid[NO_SPREAD] = ~(se > 1e-11 * np.abs(theta)) & ~np.any(list(invalid.values()), axis=0)
        bad = np.any(list(invalid.values()), axis=0)
        se[bad], ends[bad] = np.nan, np.nan
        self.coef, self.intercept, self.se, self.intercept_se = ends[1:], ends[0], se[1:], float(se[0])
        terms = np.array(["(intercept)", *column_labels(fit.names, len(fit.coef))], dtype=object)
        p_values = 2 * stdtr(spread.freedom, -np.abs(theta / se))
        p_values = np.array([float(f"{p:.2g}") for p in p_values])
        columns = {"term": terms, "estimate": theta, "se": se, "lower": ends[:, 0], "upper": ends[:, 1], "p": p_values}
        named = {why: "any term" if mask.all() else ", ".join(terms[mask][:10]) for why, mask in invalid.items()}
        notes = [f"No interval for {names}: {why}." for why, names in named.items() if names]
        super().__init__(columns, f"{fit.loss}: {100 * level:g}% intervals, method: {method}", notes)

    def band(self, X: Any) -> Array:
        """The interval for the fitted value (not for a new response) at each row of X: rows × 2."""
        Z = with_ones(read_new(X, len(self.fit.coef), self.fit.names))
        ends = self._spread.of(Z, self.level)[1]
        rounding = 1e-7 * np.abs(Z) @ np.abs(self._null).max(axis=1, keepdims=True, initial=0.0)
        ends[(np.abs(Z @ self._null) > rounding).any(axis=1) | Z[:, self._barred].any(axis=1)] = np.nan
        return ends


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
    seed: int = 0,
) -> Intervals:
    """Confidence intervals for the coefficients and for fitted values.

    Args:
        method: "sandwich", "bootstrap", or "auto" for the sandwich wherever it is valid.
        cluster: One label a row. The bootstrap then draws whole clusters.
        draws: Bootstrap fits.
        weights: Repeat counts, so their sum is the size of the sample.
    """
    level, draws, rng = require_number(level, "level", 0, 1), require_count(draws, "draws", 20), read_seed(seed)
    if method not in ("auto", "sandwich", "bootstrap"):
        raise InputError(f'method is {method!r}. Give "auto", "sandwich" or "bootstrap".')
    require_same_index({"X": X, "cluster": cluster})
    problem = require_model(model).on(read_in_memory(X, y, weights, "intervals"))
    member = None if cluster is None else read_clusters(cluster, problem.rows.n)
    if member is not None and member.max() < 4:
        raise InputError(f"There are only {member.max() + 1} clusters, too few to resample. Give at least five.")
    problem.declared.require_alike("Intervals treat rows as a random sample")
    with own_threads(problem.rows.p), np.errstate(all="ignore"):
        fit, shape = problem.fit(Settings()), problem.survey.shape
        task = pose(replace(problem.declared, loss=fit.loss), problem.survey)
        theta, structure = fit.theta, task.structure
        rows, T = problem.survey.rows, exact_whitening(problem.survey.rows, shape.whiten)
        whiten, null = (_in_users_units(M, problem.survey.origin) for M in (T, shape.null))
        null *= bool(fit.unidentified)
        spare = problem.rows.weight - whiten.shape[1]
        if spare < 1:
            raise InputError(
                f"The rows' total weight, {problem.rows.weight:g}, leaves nothing to estimate errors from. "
                "Use more rows or fewer columns; weights are repeat counts."
            )
        rests_on = effective_rows(rows, T, whiten)
        spread = Spread(theta, np.zeros((1, len(theta))), np.clip(rests_on - 1, 1, spare))
        binding = _binding(problem, fit)
        if _rests_on_extremes(structure, problem.rows.weight, whiten.shape[1]) or any(rule.walls for rule in binding):
            return Intervals(fit, spread, level, "none", {EXTREMES: np.ones(len(theta), dtype=bool)}, null)

        plain = not (problem.declared.costs or binding or member is not None or method == "bootstrap")
        if (root := sandwich(rows, T, structure, fit.residuals) if plain else None) is not None:
            spread, used = spread._replace(L=root @ whiten.T), "sandwich"
        elif method == "sandwich":
            raise InputError(
                "Sandwich errors are not valid with a penalty, a binding constraint, clusters, or few rows on one "
                'side of a kink. Use method="bootstrap".'
            )
        else:
            freedom = np.minimum(spread.freedom, np.inf if member is None else member.max())
            spread = Spread(theta, bootstrap(problem, theta, member, draws, rng), freedom, draws=True)
            used = "bootstrap" if member is None else "cluster bootstrap"
        invalid = {
            PINNED: _pinned(task.frame.side.as_given, theta),
            UNIDENTIFIED: (np.abs(null) * np.append(1.0, shape.spread)[:, None] > 1e-6).any(axis=1),
            FEW_ROWS: rests_on < (2.5 if used == "sandwich" and structure.quadratic else 4.5),
        }
        return Intervals(fit, spread, level, used, invalid, null)


def _in_users_units(directions: Array, origin: Array) -> Array:
    moved = directions.copy()
    moved[0] -= origin[1:] @ directions[1:]
    return moved


def _binding(problem: Problem, fit: Fit) -> list[Any]:
    duals = fit.duals.values() if isinstance(fit.duals, dict) else fit.duals
    return [rule for rule, dual in zip(problem.declared.rules, duals, strict=True) if binds(dual)]


def _rests_on_extremes(structure: Structure, n: float, rank: int) -> bool:
    """A maximum does, and so does a quantile with only a few rows expected beyond it."""
    lo, hi = structure.derivatives(np.array([-1e90, 1e90]), 0.0)[0]
    tail = min(-lo, hi) / (hi - lo) if lo < hi else 0.5
    return bool(structure.peak or structure.smooth_peaks or (tail < 0.25 and n * tail < max(5, rank)))


def _pinned(side: Program, theta: Array) -> Array:
    """The entries of θ that a penalty or constraint holds at 0, on a bound, or level with one other."""
    A, own = dense(side.A[:, : len(theta)]), abs(side.A[:, len(theta) :]).sum(axis=1) > 0
    one_sided = np.isfinite(side.lo) | np.isfinite(side.hi)
    touching = np.abs(side.b - A @ theta) <= 1e-9 * (np.abs(A) @ np.abs(theta) + np.abs(side.b))
    held = touching & one_sided & ~own & (side.hi > side.lo) & (np.count_nonzero(A, axis=1) <= 2)
    return A[held].any(axis=0) | (A.any(axis=0) & (theta == 0))
