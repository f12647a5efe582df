"""Confidence intervals: sandwich errors where they are valid, else a bootstrap, else none."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from lossform.data.arrays import Array, dense, with_ones
from lossform.data.inputs import column_number, read_new, require_count, require_number, require_same_index
from lossform.data.lazy import read_in_memory
from lossform.data.rows import Block
from lossform.data.threads import own_threads
from lossform.errors import InputError
from lossform.model import Model, require_model
from lossform.progress import progress
from lossform.result import Fit, column_labels
from lossform.solve.posing import pose
from lossform.solve.problem import Problem
from lossform.solve.request import Settings
from lossform.table import Table
from lossform.terms.structure import Structure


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
        self, fit: Fit, spread: "Spread", level: float, method: str, invalid: dict[str, Array], null: Array
    ) -> None:
        self.fit, self.level, self.method, self._spread, self._null = fit, level, method, spread, null
        self._pinned = np.any(
            [
                np.zeros(len(null), dtype=bool),
                *(mask for why, mask in invalid.items() if why != UNIDENTIFIED),
            ],
            axis=0,
        )
        theta, unit = np.append(fit.intercept, fit.coef), np.eye(len(null))
        se, ends = spread.of(unit, level)
        invalid[NO_SPREAD] = ~(se > 1e-11 * np.abs(theta)) & ~np.any([self._pinned, *invalid.values()], axis=0)
        bad = np.any(list(invalid.values()), axis=0)
        se[bad], ends[bad] = np.nan, np.nan
        self.coef, self.intercept, self.se, self.intercept_se = ends[1:], ends[0], se[1:], float(se[0])
        terms = np.array(["(intercept)", *column_labels(fit.names, len(fit.coef))], dtype=object)
        p_values = 2 * stdtr(spread.freedom, -np.abs(theta / se))
        columns = {
            "term": terms,
            "estimate": theta,
            "se": se,
            "lower": ends[:, 0],
            "upper": ends[:, 1],
            "p": p_values,
        }
        notes = [
            f"No interval for {'any term' if mask.all() else ', '.join(terms[mask][:10])}: {why}."
            for why, mask in invalid.items()
            if mask.any()
        ]
        super().__init__(columns, f"{fit.loss}: {100 * level:g}% intervals, by {method}", notes)

    def band(self, X: Any) -> Array:
        """The interval for the fitted value (not for a new response) at each row of X: rows × 2."""
        Z = with_ones(read_new(X, len(self.fit.coef), self.fit.names))
        ends = self._spread.of(Z, self.level)[1]
        estimable = (
            np.abs(Z @ self._null) <= 1e-7 * np.abs(Z) @ np.abs(self._null).max(axis=1, keepdims=True, initial=0.0)
        ).all(axis=1)
        ends[~estimable | Z[:, self._pinned].any(axis=1)] = np.nan
        return ends


EXTREMES = "a few extreme rows decide this fit, and neither a sandwich nor a bootstrap is valid for that"
PINNED = "on a bound, tied to another or at a penalty's zero, where no standard method is valid"
UNIDENTIFIED = "not identified by the data"
NO_SPREAD = "fixed by the model, or by tied or exactly fitted data"


class Spread:
    """The uncertainty of θ: its covariance is LᵀL, or the lines of L are bootstrap draws about θ."""

    def __init__(self, theta: Array, L: Array, freedom: float, draws: bool) -> None:
        self.theta, self.L, self.freedom, self.draws = theta, L, freedom, draws

    def of(self, Z: Array, level: float) -> tuple[Array, Array]:
        """The standard error and the interval of each entry of Z·θ."""
        centre, moves, t = Z @ self.theta, self.L @ Z.T, stdtrit(self.freedom, (1 + level) / 2)
        if not self.draws:
            se = np.linalg.norm(moves, axis=0)
            return se, centre[:, None] + np.outer(se, [-t, t])
        widen = np.sqrt(1 + 1 / self.freedom)  # Hesterberg's expanded percentiles
        tail = ndtr(-t * widen)
        return moves.std(axis=0, ddof=1) * widen, (
            centre + np.quantile(moves, [tail, 1 - tail], axis=0, method="weibull")
        ).T


def intervals(
    model: Model, X: Any, y: Any, level: float = 0.95, *, method: str = "auto", cluster: Any = None,
    draws: int = 500, weights: Any = None, seed: int = 0,
) -> Intervals:  # fmt: skip
    """Confidence intervals for the coefficients and for fitted values.

    Args:
        method: "sandwich", "bootstrap", or "auto" for the sandwich wherever it is valid.
        cluster: One label a row. The bootstrap then draws whole clusters.
        draws: Bootstrap fits.
        weights: Repeat counts, so their sum is the size of the sample.
    """
    level, draws = require_number(level, "level", 0, 1), require_count(draws, "draws", 20)
    if method not in ("auto", "sandwich", "bootstrap"):
        raise InputError(f'method is {method!r}. Give "auto", "sandwich" or "bootstrap".')
    require_same_index({"X": X, "cluster": cluster})
    problem = require_model(model).on(read_in_memory(X, y, weights, "intervals"))
    problem.declared.require_alike("Intervals treat rows as a random sample")
    with own_threads(problem.rows.p), np.errstate(all="ignore"):
        fit = problem.fit(Settings())
        task = pose(replace(problem.declared, loss=fit.loss), problem.survey)
        theta, structure, side = np.append(fit.intercept, fit.coef), task.structure, task.frame.side
        whiten, null = (
            np.apply_along_axis(side.to_user, 0, M) - np.eye(len(theta), 1) * side.origin[0] if M.size else M
            for M in (problem.survey.shape.whiten, problem.survey.shape.null)
        )
        freedom = problem.rows.weight - whiten.shape[1]
        if freedom < 1:
            raise InputError(
                f"The rows' total weight, {problem.rows.weight:g}, leaves nothing to estimate errors from. Use more rows or fewer columns; weights are repeat counts."
            )
        duals = list(fit.duals.values()) if isinstance(fit.duals, dict) else fit.duals
        binding = [
            rule
            for rule, dual in zip(problem.declared.rules, duals, strict=True)
            if any(np.any(part) for part in (dual if isinstance(dual, list) else [dual]))
        ]
        if structure.peak or structure.smooth_peaks or any(rule.walls for rule in binding):
            return Intervals(
                fit,
                Spread(theta, np.zeros((1, len(theta))), freedom, False),
                level,
                "none",
                {EXTREMES: np.ones(len(theta), dtype=bool)},
                null,
            )

        null = null * bool(fit.unidentified)
        sizes = np.abs(null) * np.append(1.0, problem.survey.shape.spread)[:, None]
        invalid = {PINNED: _pinned(side.as_given, theta), UNIDENTIFIED: sizes.max(axis=1, initial=0.0) > 1e-6}
        plain = not (problem.declared.costs or binding or cluster is not None)
        root = _sandwich(problem, structure, fit.residuals) if plain and method != "bootstrap" else None
        if root is not None:
            return Intervals(fit, Spread(theta, root @ whiten.T, freedom, False), level, "sandwich", invalid, null)
        if method == "sandwich":
            raise InputError(
                "Sandwich errors are not valid with a penalty, a binding constraint, clusters, or few rows on one "
                'side of a kink. Use method="bootstrap".'
            )
        spread = _bootstrap(problem, theta, cluster, draws, freedom, np.random.default_rng(seed))
        return Intervals(fit, spread, level, "bootstrap" if cluster is None else "cluster bootstrap", invalid, null)


def _pinned(side: Any, theta: Array) -> Array:
    """The entries of θ that a penalty or constraint holds at 0, on a bound, or level with one other."""
    A, own = dense(side.A[:, : len(theta)]), dense(abs(side.A[:, len(theta) :]).sum(axis=1)) > 0
    one_sided = np.isfinite(side.lo) | np.isfinite(side.hi)
    touching = np.abs(side.b - A @ theta) <= 1e-9 * (np.abs(A) @ np.abs(theta) + np.abs(side.b))
    held = touching & one_sided & ~own & (side.hi > side.lo) & (np.count_nonzero(A, axis=1) <= 2)
    return A[held].any(axis=0) | (A.any(axis=0) & (theta == 0))


def _sandwich(problem: Problem, structure: Structure, r: Array) -> Array | None:
    """L with LᵀL = H⁻¹·J·H⁻¹·n/(n − p), in whitened coordinates; None if H cannot be estimated.

    J sums ρ′²·xxᵀ and H sums ρ″·xxᵀ. A kink's ρ″ is its height times a kernel estimate of the density there.
    """
    survey = problem.survey
    block, n, T = survey.rows.whole, survey.rows.weight, survey.shape.whiten
    w, rank = block.weigh(np.ones(len(r))), T.shape[1]
    quartiles = np.quantile(r, [0.25, 0.75], weights=w, method="inverted_cdf")
    scale = min(np.ptp(quartiles) / 1.34, np.sqrt(np.cov(r, fweights=None, aweights=w, ddof=0)))
    r = np.where(w > 0, r, 0.0)
    slope, curvature = structure.derivatives(r, 0.02 * scale)
    for lo, hi, knot, soft in structure.hinges:
        if soft:
            continue
        on_kink = np.abs(r - knot) <= 1e-9 * scale
        tau = (w @ (r < knot) + w @ on_kink / 2 - w @ (on_kink & (r < knot))) / n
        if n * min(tau, 1 - tau) < 10 * rank or np.count_nonzero(on_kink & (w > 0)) > 2 * rank + len(r) / 100:
            return None
        z = ndtri(tau)  # Hall and Sheather's bandwidth
        step = (1.96**2 * 1.5 * np.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1) / n) ** (1 / 3)
        width = scale * (ndtri(min(tau + step, (1 + tau) / 2)) - ndtri(max(tau - step, tau / 2)))
        curvature += (hi - lo) * 0.75 * np.maximum(1 - ((r - knot) / width) ** 2, 0.0) / width * ~on_kink
    H, J = (_gram(block, w * values, T) for values in (curvature, slope**2))
    values, vectors = np.linalg.eigh(J)
    if not np.isfinite(H).all() or np.linalg.cond(H) > 1e10:
        return None
    return np.linalg.solve(H, vectors * np.sqrt(np.maximum(values, 0.0) * n / (n - rank))).T


def _gram(block: Block, h: Array, T: Array) -> Array:
    parts = (slice(first, first + 2**14) for first in range(0, len(h), 2**14))
    return sum(Block(block.X[part], h[part], None, 0).gram(h[part], T) for part in parts)  # type: ignore[return-value]


def _bootstrap(
    problem: Problem, theta: Array, cluster: Any, draws: int, freedom: float, rng: np.random.Generator
) -> Spread:
    rows = problem.rows
    w = rows.whole.weigh(np.ones(rows.n))
    if cluster is not None:
        labels = np.asarray(cluster).reshape(-1)
        if len(labels) != rows.n or any(label is None or label != label for label in labels):
            raise InputError(f"cluster must have a label for each of the {rows.n} rows, with none missing.")
        member = np.unique(labels.astype(str), return_inverse=True)[1]
        chances = np.bincount(member, w) > 0
        freedom = require_count(int(chances.sum()), "The number of clusters", 2) - 1
    moves = np.empty((draws, len(theta)))
    for i in progress(range(draws), "bootstrap"):
        if cluster is None:
            counts = 1.0 * rng.multinomial(round(rows.weight), w / w.sum())
        else:
            counts = w * rng.multinomial(freedom + 1, chances / chances.sum())[member]
        fit = problem.fit_to(replace(rows, w=counts), Settings(), theta)
        moves[i] = np.append(fit.intercept, fit.coef) - theta
        if fit.unidentified and not problem.survey.shape.null.size:  # the draw missed a rare kind of row
            moves[i, [1 + column_number(column, rows.p, rows.names) for column in fit.unidentified]] = np.nan
    moves[:, np.isnan(moves).mean(axis=0) > 0.1] = 0.0
    return Spread(theta, np.where(np.isnan(moves), np.nanmedian(moves, axis=0), moves), freedom, True)
