"""Confidence intervals: sandwich errors where they are valid, else a bootstrap, else none."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.calls import takes_formula
from lossform.combinatorial.breakdown import BreakdownFit
from lossform.combinatorial.consensus import RansacFit
from lossform.combinatorial.medians import TheilSenFit
from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import Array, dense
from lossform.data.inputs import read_labels, require_same_index
from lossform.data.labels import pick_columns
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import read_seed, require_count, require_flag, require_number
from lossform.data.rows import Rows
from lossform.data.threads import own_threads
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.families import single
from lossform.model import require_model
from lossform.progress import progress
from lossform.result import Fit, binds
from lossform.study.bootstrap import bootstrap
from lossform.study.effects import effect_columns, within_sandwich
from lossform.study.noncrossing import Quantiles
from lossform.study.process import QuantileIntervals, joint_roots
from lossform.study.quality import quality_of
from lossform.study.sample import Sample
from lossform.study.sandwich import ON_KINK, redescending_sandwich, sandwich
from lossform.study.spread import Spread
from lossform.study.summary import (
    ABSORBED,
    CANCELLED,
    EXTREMES,
    FEW_CLUSTERS,
    FEW_ROWS,
    PINNED,
    UNIDENTIFIED,
    Findings,
    Intervals,
)
from lossform.terms.losses import L2, Loss
from lossform.terms.nonconvex import Redescending, Tukey, slopes_of
from lossform.terms.program import Program
from lossform.terms.row_loss import RowLoss

LEAST_CLUSTERS = 5
RANDOM_ROWS = "Intervals treat rows as a random sample"
SAME = 1e-9  # of a residual's terms: far more than their rounding
# Least squares on the rows within 2.5σ takes its errors to be those of a fixed set of rows. But rows cross that cutoff
# as the fit moves, which for normal errors multiplies them by P/(P − 2·2.5·φ(2.5)), with P the share inside.
TRIMMING = 1.0974
LEAST_BEYOND = 5  # rows on each side of a quantile, below which it follows the laws of extremes


class Settings(NamedTuple):
    level: float
    method: str
    cluster: Array | None  # each row's, numbered from 0
    draws: int
    counts: bool
    seed: int  # the same draws serve every quantile


@takes_formula
def intervals(
    model: Any,
    X: Any,
    y: Any = None,
    level: float = 0.95,
    *,
    data: Any = None,
    method: str = "auto",
    cluster: Any = None,
    draws: int = 500,
    weights: Any = None,
    counts: bool = False,
    seed: int = 0,
) -> Any:
    """Confidence intervals for the coefficients and for fitted values, as `Intervals`.

    Args:
        model: A `Model`; or a fit to this data, also from `mm` or `lts`. The result of `quantiles` gives
            `QuantileIntervals`.
        method: "sandwich", "bootstrap", or "auto" for the sandwich wherever it is valid.
        cluster: One label per row, for errors that are correlated within each label.
        draws: Bootstrap fits.
        weights: Sampling or precision weights. Their scale does not change the size of the sample.
        counts: True makes the weights repeat counts, whose sum is the size of the sample.
    """
    if isinstance(model, str):
        raise InputError("intervals takes a Model or a fit first, as in lf.intervals(lf.Model(), formula, table).")
    if method not in ("auto", "sandwich", "bootstrap"):
        raise InputError(f'method is {method!r}. Give "auto", "sandwich" or "bootstrap".')
    require_same_index({"X": X, "cluster": cluster})
    rows = read_in_memory(X, y, weights, "intervals")
    member = None if cluster is None else read_labels(cluster, rows.n, "cluster")[1]
    if member is not None and member.max() + 1 < LEAST_CLUSTERS:
        raise InputError(
            f"There are only {member.max() + 1} clusters, too few to estimate errors from. Give at least five."
        )
    level, draws = require_number(level, "level", 0, 1), require_count(draws, "draws", 20)
    settings = Settings(
        level, method, member, draws, require_flag(counts, "counts"), int(read_seed(seed).integers(2**62))
    )
    with own_threads(rows.p), np.errstate(all="ignore"):
        if isinstance(model, Quantiles):
            return _of_quantiles(model, rows, settings)
        if isinstance(model, Fit):
            return _summary(_problem_of(model, rows), model, settings)
        problem = require_model(model).on(rows)
        problem.declared.require_alike(RANDOM_ROWS)
        return _summary(problem, single.fit(problem), settings)


def _problem_of(fit: Fit, rows: Rows) -> Problem:
    """The one that it solved, after a check that these are its rows."""
    if fit.source is None or isinstance(fit, RansacFit | TheilSenFit):
        raise InputError(
            "Intervals take a Model, a fit of one output from lf.fit, lf.mm or lf.lts, or the result of lf.quantiles. "
            "A pickled fit with functions of your own has lost its model; give the Model."
        )
    r, terms, weights = fit.residuals[~np.isnan(fit.residuals)], fit.source.terms, fit.source.weights
    if fit.names and rows.names and tuple(rows.names) != tuple(fit.names):
        columns = pick_columns(list(rows.names), fit.names, "X")
        rows = replace(rows, X=rows.X[:, columns], names=fit.names)
    is_same = (rows.n, rows.p) == (len(r), len(fit.coef))
    if is_same:
        terms_of_r = np.abs(rows.whole.y) + abs(rows.whole.X) @ np.abs(fit.coef) + abs(fit.intercept)
        is_same = (np.abs(rows.whole.residuals(fit.theta) - r) <= SAME * terms_of_r).all()
    if not is_same or not (rows.w is None or (weights is not None and np.array_equal(rows.w, weights))):
        raise InputError(
            "The fit was not made from these rows and weights. Give the same data, with no further missing values "
            "among the clusters; or give its Model."
        )
    problem = Problem.of(terms, replace(rows, w=weights))
    problem.declared.require_alike(RANDOM_ROWS)
    return problem


def _of_quantiles(fan: Quantiles, rows: Rows, settings: Settings) -> QuantileIntervals:
    problems = {tau: _problem_of(fit, rows) for tau, fit in fan.free.items()}
    data = next(iter(problems.values())).data  # they share its survey
    problems = {tau: replace(problem, data=data) for tau, problem in problems.items()}
    by_tau = {tau: _summary(problems[tau], fit, settings) for tau, fit in progress(fan.free.items(), "intervals")}

    @np.errstate(all="ignore")
    def roots() -> list[Array]:
        spreads = [summary._found.spread for summary in by_tau.values()]
        if settings.cluster is None and all(spread.bread is not None for spread in spreads):
            return joint_roots(
                list(by_tau), [spread.bread for spread in spreads], Sample.of(data.survey, settings.counts, None)
            )
        if not all(spread.draws for spread in spreads) and not all(spread.bread is not None for spread in spreads):
            drawn = settings._replace(method="bootstrap")
            spreads = [_summary(problems[tau], fit, drawn)._found.spread for tau, fit in fan.free.items()]
        return [spread.root for spread in spreads]  # their lines are the same clusters, or the same draws

    return QuantileIntervals(by_tau, roots)


def _summary(problem: Problem, fit: Fit, settings: Settings) -> Intervals:
    title, is_trimmed, start = str(fit.loss), False, fit.source and fit.source.start
    loss, reported = fit.loss, fit
    if isinstance(fit, BreakdownFit):
        if problem.terms.loss != L2():
            raise InputError(f"Intervals for {fit.method} need its model's loss to be L2(). Use that, or lf.Tukey().")
        title, reported = ("MM", fit) if fit.method == "MM" else ("Reweighted LTS", fit.reweighted)
        loss = Tukey(fit.c) if fit.method == "MM" else loss
        if fit.method == "LTS" and reported.source:
            problem, is_trimmed = problem.with_rows(replace(problem.rows, w=reported.source.weights)), True
    if problem.terms.penalty:
        title += f" with {problem.terms.penalty!r}"
    if loss is not problem.terms.loss and not loss.is_convex:  # with its scale resolved
        problem = problem.with_terms(problem.terms._replace(loss=loss))
    found = _findings(problem, reported, loss, start, settings)
    if is_trimmed:
        widened = found.spread._replace(L=TRIMMING * found.spread.L)
        found = found._replace(spread=widened, size=len(fit.residuals) - fit.dropped)
    scale = fit.scale if isinstance(fit, BreakdownFit) else start and start.scale
    return Intervals(reported, found, settings.level, title, quality_of(problem, reported.theta, loss, scale))


def _findings(problem: Problem, fit: Fit, loss: Loss, start: Any, settings: Settings) -> Findings:
    rows, theta, member = problem.rows, fit.theta, settings.cluster
    declared = replace(problem.declared, loss=loss) if problem.terms.loss.needs_scale else problem.declared
    r = fit.residuals[~np.isnan(fit.residuals)] if problem.given is None else rows.whole.residuals(theta)
    binding, rowwise = _binding(problem, fit), declared.rowwise
    if not loss.is_convex:
        structure = declared.within_bounds(slopes_of(loss, float(np.abs(r).mean()) or 1.0))
    else:
        structure = declared.within_bounds(declared.loss_of_all_rows)
    has_own_kinks = rowwise.has_kink_at(r) if rowwise else not loss.is_convex and _has_kink_at_zero(structure)
    is_plain = not (declared.costs or binding or settings.method == "bootstrap" or has_own_kinks)
    if is_plain and structure.is_sum and (effects := effect_columns(rows)) is not None:
        return _beside_effects(problem, effects, structure, theta, r, settings)

    sample = Sample.of(problem.survey, settings.counts, member)
    if sample.size < sample.rank + 1:
        raise InputError(
            f"{sample.size:g} observations leave nothing to estimate errors from. Use more rows or fewer columns."
        )
    if _rests_on_extremes(structure, sample, r) or any(rule.bounds for rule in binding):
        nothing = Spread(theta, np.zeros((1, len(theta))), np.ones(len(theta)))
        return Findings(nothing, "none", {EXTREMES: np.eye(len(theta))}, sample.size, sample.clusters)
    trusted = sample
    if isinstance(loss, Redescending):  # a row that it rejects supports nothing
        weighted = problem.with_rows(replace(rows, w=rows.whole.weigh(loss.weights(r))))
        trusted = replace(Sample.of(weighted.survey, False, member), counts=sample.counts * (weighted.rows.w > 0))
    rests_on, fragile = trusted.support()
    freedom = np.clip(rests_on - 1, 1, sample.size - sample.rank)
    spread, used = None, "sandwich"
    if is_plain and isinstance(loss, Redescending):
        origin = start and (rows.whole.residuals(start.theta), start.scale)
        spread = redescending_sandwich(sample, loss, theta, r, freedom, origin)
    elif is_plain:
        spread = sandwich(sample, structure, theta, r, freedom, bool(rowwise and rowwise.is_smooth))
    if spread is None and settings.method == "sandwich":
        raise InputError(
            "Sandwich errors are not valid with a penalty, a binding constraint, or few rows on one side of a kink. "
            'Use method="bootstrap".'
        )
    if spread is None:
        moves = bootstrap(problem, sample, theta, settings.draws, np.random.default_rng(settings.seed))
        spread, used = Spread(theta, moves, freedom, draws=True), "bootstrap"
    null = trusted.survey.shape.null
    barred = {
        PINNED: np.eye(len(theta))[:, _pinned(Regulariser.of(declared, problem.survey).as_given, theta)],
        UNIDENTIFIED: _without_rounding(trusted, null if fit.unidentified else null[:, :0]),
        FEW_ROWS if member is None else FEW_CLUSTERS: _without_rounding(trusted, trusted.whiten @ fragile),
    }
    return Findings(spread, used if member is None else f"cluster {used}", barred, sample.size, sample.clusters)


def _beside_effects(
    problem: Problem, effects: Array, structure: RowLoss, theta: Array, r: Array, settings: Settings
) -> Findings:
    rows = problem.rows
    spread, open_columns = within_sandwich(
        rows, effects, problem.terms.intercept, structure, theta, r, settings.cluster
    )
    entries = sparse.eye_array(len(theta), format="csc")
    barred = {ABSORBED: entries[:, np.append(0, effects + 1)], UNIDENTIFIED: entries[:, open_columns + 1]}
    levels = len(effects) + 1 if problem.terms.intercept else len(effects)  # the intercept stands for the base level
    clusters = levels if settings.cluster is None else int(settings.cluster.max()) + 1
    return Findings(spread, "cluster sandwich", barred, float(np.count_nonzero(rows.whole.weights)), clusters)


def _has_kink_at_zero(structure: RowLoss) -> bool:
    """Its slope then jumps as much across a short distance as across a far longer one."""
    near, far = (np.diff(structure.far_slopes(distance)).item() for distance in (1e-60, 1e-30))
    return near > far / 2 > 0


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
