"""How uncertain θ is: by the sandwich formula, or by the bootstrap."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy.special import ndtr, ndtri, stdtrit

from lossform.data.arrays import Array
from lossform.data.labels import column_number
from lossform.data.numbers import require_count
from lossform.data.rows import Block, Rows
from lossform.data.survey import leverage
from lossform.errors import InputError
from lossform.progress import progress
from lossform.solve.problem import Problem
from lossform.solve.request import Settings
from lossform.terms.structure import Structure


class Spread(NamedTuple):
    """The covariance of θ is LᵀL; or, with `draws`, the lines of L are bootstrap draws about θ."""

    theta: Array
    L: Array
    freedom: Array  # the degrees of freedom of each entry of θ
    draws: bool = False

    def of(self, Z: Array, level: float) -> tuple[Array, Array]:
        """The standard error and the interval of each entry of Z·θ."""
        freedom = np.where(Z != 0, self.freedom, np.inf).min(axis=1)
        centre, moves, t = Z @ self.theta, self.L @ Z.T, stdtrit(freedom, (1 + level) / 2)
        if not self.draws:
            se = np.linalg.norm(moves, axis=0)
            return se, centre[:, None] + np.outer(se * t, [-1, 1])
        # Percentiles, stretched from the normal's width to Student's.
        widen, z = np.sqrt(1 + 1 / freedom), ndtri((1 + level) / 2)
        ends = np.quantile(moves, [ndtr(-z), ndtr(z)], axis=0, method="weibull") * (widen * t / z)
        return moves.std(axis=0, ddof=1) * widen, (centre + ends).T


def exact_whitening(rows: Rows, T: Array) -> Array:
    """The survey's T may come from a sample. This one makes Z·T orthonormal over all rows."""
    return T @ np.linalg.inv(np.linalg.cholesky(rows.sum(lambda block: block.gram(block.weigh(1.0), T)))).T


def effective_rows(rows: Rows, T: Array, whiten: Array) -> Array:
    """How many rows each entry of θ rests on: (Σa²)²/Σa⁴, where a is each row's pull on it (Satterthwaite).

    `whiten` is T for the user's θ.
    """
    T = T @ (whiten / (np.abs(whiten).max(axis=1, keepdims=True) + 1e-300)).T

    def powers(block: Block) -> Array:
        squares, w = block.project(T) ** 2, block.weights
        return np.array([w @ squares, w @ squares**2])

    second, fourth = rows.sum(powers)
    return np.nan_to_num(second**2 / fourth, nan=np.inf)


def sandwich(rows: Rows, T: Array, structure: Structure, r: Array) -> Array | None:
    """L with LᵀL = H⁻¹·J·H⁻¹, in whitened coordinates; None if H cannot be estimated.

    H sums ρ″·xxᵀ, and J sums ρ′²·xxᵀ/(1 − leverage), as in HC2. A kink's ρ″ is its height times a kernel
    estimate of the density of the residuals there.
    """
    w, n, rank = np.ones(len(r)) if rows.w is None else rows.w, rows.weight, T.shape[1]
    r = np.where(w > 0, r, 0.0)
    quartiles = np.quantile(r, [0.25, 0.75], weights=w, method="inverted_cdf")
    scale = min(np.ptp(quartiles) / 1.34, np.sqrt(np.cov(r, aweights=w, ddof=0)))
    slope, curvature = structure.derivatives(r, 0.02 * scale)
    for lo, hi, knot, _ in (hinge for hinge in structure.hinges if not hinge.soft):
        on_kink = np.abs(r - knot) <= 1e-9 * scale
        tau = w @ np.where(on_kink, 0.5, r < knot) / n
        if n * min(tau, 1 - tau) < 10 * rank or np.count_nonzero(on_kink & (w > 0)) > 2 * rank + len(r) / 100:
            return None
        z = ndtri(tau)  # Hall and Sheather's bandwidth
        step = (1.96**2 * 1.5 * np.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1) / n) ** (1 / 3)
        width = scale * (ndtri(min(tau + step, (1 + tau) / 2)) - ndtri(max(tau - step, tau / 2)))
        curvature += (hi - lo) * 0.75 * np.maximum(1 - ((r - knot) / width) ** 2, 0.0) / width * ~on_kink

    def gram(values: Array) -> Array:
        return rows.sum(lambda block: block.gram((w * values)[block.start : block.start + len(block.y)], T))

    H = gram(curvature)
    if not np.isfinite(H).all() or np.linalg.cond(H) > 1e10:
        return None
    leverages = rows.rowwise(partial(leverage, probe=T))
    values, vectors = np.linalg.eigh(gram(slope**2 / np.maximum(1 - leverages, 1e-3)))
    return np.linalg.solve(H, vectors * np.sqrt(np.maximum(values, 0.0))).T


def read_clusters(cluster: Any, n: int) -> Array:
    """Each row's cluster, numbered from 0."""
    series = nw.from_native(cluster, pass_through=True, series_only=True)
    labels = np.asarray(cluster).reshape(-1)
    missing = series.is_null().any() if isinstance(series, nw.Series) else any(x is None or x != x for x in labels)
    if len(labels) != n or missing:
        raise InputError(f"cluster must have a label for each of the {n} rows, with none missing.")
    return np.unique(labels.astype(str), return_inverse=True)[1]


def bootstrap(problem: Problem, theta: Array, member: Array | None, draws: int, rng: np.random.Generator) -> Array:
    """Refits to rows drawn with replacement, or to whole clusters if `member` says whose each row is; less θ."""
    rows = problem.rows
    w = np.ones(rows.n) if rows.w is None else rows.w
    chances = w if member is None else 1.0 * (np.bincount(member, w) > 0)
    count = require_count(round(chances.sum()), "The number of rows or clusters to draw", 2, 1e15)
    moves = np.empty((draws, len(theta)))
    for i in progress(range(draws), "bootstrap"):
        drawn = 1.0 * rng.multinomial(count, chances / chances.sum())
        fit = problem.fit_to(replace(rows, w=drawn if member is None else w * drawn[member]), Settings(), theta)
        moves[i] = fit.theta - theta
        if not problem.survey.shape.null.size:  # a draw can miss a rare kind of row
            moves[i, [1 + column_number(column, rows.p, rows.names) for column in fit.unidentified]] = np.nan
    moves[:, np.isnan(moves).mean(axis=0) > 0.1] = 0.0
    return np.where(np.isnan(moves), np.nanmedian(moves, axis=0), moves)
