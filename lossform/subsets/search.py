"""What the four methods share: drawing subsets, improving candidates by reweighting, and the final fit."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from itertools import combinations
from math import comb
from typing import Any

import numpy as np

from lossform.certificate.reweighting import magnitudes
from lossform.data.arrays import EPS, Array, dense
from lossform.data.numbers import read_seed, require_count
from lossform.data.rows import Block, Rows
from lossform.engine import solve as engine
from lossform.engine.problem import Problem
from lossform.errors import InputError, NotConverged
from lossform.result import Fit
from lossform.solvers.interface import Options
from lossform.subsets.batch import Batch
from lossform.terms.losses import L2
from lossform.terms.row_loss import RowLoss

RIDGE = 1e-9  # keeps a Gram matrix of standardised columns invertible where a level has no rows

NULL_RIDGE, SINGULAR = 1e-14, 1e-3  # a subset is singular if inverse iteration gains this share of its most
LEAVING = 0.25  # the chance for each dependent row; with more, a level often loses all of its rows at once
Weigh = Callable[[Array], Array]  # from residuals, a line for each candidate, to the weights of the rows


class Search:
    """A model on one data set. Candidates are lines of z, in the standardised coordinates of `batch`."""

    def __init__(self, method: str, problem: Problem, options: Options, seed: Any) -> None:
        self.problem, self.options, rows = problem, options, problem.rows
        if not problem.terms.loss.is_convex or (rows.lazy and problem.given is not None):
            raise InputError(
                f"{method} cannot take the loss {problem.terms.loss!r}. Use lf.fit, or a convex loss of r."
            )
        self.problem.declared.require_alike(f"{method} fits subsets of the rows", allow_constants=not rows.lazy)
        self.rng = read_seed(seed)
        self.survey = survey = self.problem.survey
        declared = self.problem.declared
        if declared.row_loss == RowLoss():
            raise InputError(f"{method} chooses rows by their loss, and the model has none. Give one, or use lf.fit.")
        if problem.given is not None and not (rows.lazy or np.allclose(problem.given.y, rows.y, rtol=1e-12, atol=0)):
            raise InputError(
                f"{method} judges rows by y − prediction, but the loss {declared.loss!r} puts the two on different "
                "scales. Use lf.fit, or a loss of y − f."
            )
        if declared.rowwise:  # its rows' own constants count in the final fit; the search is by least squares
            declared = replace(declared, loss=L2())
        if declared.rules:  # so that constraints in conflict are reported as such
            on_coef = replace(declared, rules=tuple(rule for rule in declared.rules if not rule.bounds))
            engine.fit(self.problem.with_rows(rows.draw(200)).with_declaration(on_coef))
        self.batch = Batch(declared, survey, options)
        if len(self.batch.program.integer):
            raise InputError(f"{method} cannot take integer variables. Use lf.fit, or drop them.")
        self.pool = survey.sample if rows.lazy else survey.rows  # the rows that subsets are drawn from
        self.n = self.pool.n if self.pool.w is None else int(np.count_nonzero(self.pool.w))
        if self.batch.rank == self.n < rows.p + problem.terms.intercept:
            raise InputError(
                f"{method} can leave no row out: {rows.p} columns fit any {self.n} sample rows exactly. "
                "Use fewer columns, or lf.fit with a robust loss and a penalty."
            )

    @property
    def expired(self) -> bool:
        return self.options.seconds_left < 0

    @property
    def rows(self) -> Rows:
        """Those of the final fit."""
        return self.problem.rows

    def theta(self, z: Array) -> Array:
        """One candidate, as the user's θ."""
        return self.survey.to_user(self.batch.thetas(z))

    def responses(self, block: Block) -> Array:
        return block.y

    def sizes(self, z: Array) -> Callable[[Block], Array]:
        """|r| on a block of the survey's rows, with one column for each candidate."""
        return partial(_sizes, self.batch.thetas(z).T)

    def _fit_subsets(self, Z: Array, y: Array) -> Array:
        return self.batch.fit(Z, y)

    def _stage_of(self, block: Block) -> "Stage":
        return Stage(self.batch, block, block.y)

    def size(self, given: Any, what: str) -> int:
        """The number of rows in a subset: by default, as many as determine a fit."""
        return self.batch.rank if given is None else require_count(given, what, self.batch.rank, self.n)

    def candidates(self, count: int, size: int, exhaustive: bool = False) -> Array:
        """Fits to random subsets of full rank; if `exhaustive`, to all of them when they are that few."""
        every = exhaustive and self.n < 1e4 and comb(self.n, size) <= count
        index = np.array(list(combinations(range(self.n), size))) if every else self._draw(count, size)
        pieces = []
        for part in np.array_split(index, -(-index.size * self.batch.k // 2**22)):
            block = self.pool.block(part.ravel())
            Z, y = self.batch.design(block).reshape(*part.shape, -1), self.responses(block)
            y = y.reshape(part.shape + y.shape[1:])
            sound = self._mend(Z, y, attempts=0 if every else 2 * self.batch.rank)
            pieces += [self._fit_subsets(Z[sound], y[sound])] if sound.any() else []
            if pieces and self.expired:
                break
        z = np.concatenate(pieces) if pieces else np.empty((0, len(self.batch.program.c)))
        return z[np.isfinite(z).all(axis=1)]

    def _draw(self, count: int, size: int) -> Array:
        """Distinct rows for each subset, with chances in proportion to their weights."""
        n, w = self.pool.n, self.pool.w
        if self.n <= 8 * size or (w is not None and w.max() > w.sum() / (8 * size)):
            rows = np.arange(n) if w is None else np.flatnonzero(w)
            chance = 1.0 if w is None else w[rows]
            parts = np.array_split(np.arange(count), -(-count * len(rows) // 2**22))
            keys = (self.rng.exponential(size=(len(part), len(rows))) / chance for part in parts)
            return rows[np.concatenate([np.argpartition(key, size - 1, axis=1)[:, :size] for key in keys])]
        index, repeated = np.zeros((count, size), dtype=np.intp), np.ones((count, size), dtype=bool)
        while number := np.count_nonzero(repeated):
            index[repeated] = (
                self.rng.integers(n, size=number)
                if w is None
                else self._reached.searchsorted(self.rng.random(number), "right")
            )
            index.sort(axis=1)
            repeated[:, 0], repeated[:, 1:] = False, index[:, 1:] == index[:, :-1]
        return index

    @cached_property
    def _reached(self) -> Array:
        reached = self.pool.w.cumsum()
        return reached / reached[-1]

    def _mend(self, Z: Array, y: Array, attempts: int) -> Array:
        """Where a subset's rows are dependent, swap some of those for rows that add what they lack.

        Without this, a rare dummy would be missing from nearly every subset. Returns which have full rank.
        """
        pilot, rank = self.survey.pilot.whole, self.batch.rank
        spare = self.batch.design(pilot)
        whiten = (
            np.linalg.svd(self.batch.scaling.seen, full_matrices=False)[2][:rank].T
            if self.batch.k > rank
            else np.eye(rank)
        )
        unit_spare = _unit_rows(spare @ whiten)
        todo = np.arange(len(Z))
        for attempt in range(attempts + 1):
            U = _unit_rows(Z[todo] @ whiten if self.batch.k > rank else Z[todo])
            lacking = _null_vectors(U.mT @ U, self.rng)
            length = np.linalg.norm(lacking, axis=1, keepdims=True)
            singular = ~(length[:, 0] < SINGULAR / NULL_RIDGE)
            todo, U, lacking = todo[singular], U[singular], lacking[singular] / length[singular]
            if not len(todo) or attempt == attempts:
                break
            # A row is dependent if it has a part in the null space of Uᵀ. One of those leaves, and others may.
            null = np.abs(_null_vectors(U @ U.mT, self.rng))
            lots = np.where(null > 1e-3 * null.max(axis=1, keepdims=True), self.rng.random(null.shape), 1.0)
            which, leaving = np.nonzero(lots <= np.maximum(lots.min(axis=1, keepdims=True), LEAVING))
            reached = pilot.weigh(np.abs(lacking @ unit_spare.T) > 1e-6).cumsum().reshape(len(todo), -1)
            ends = np.append(0.0, reached[:, -1])
            draws = ends[which] + np.diff(ends)[which] * self.rng.random(len(which))
            joining = reached.ravel().searchsorted(draws, "right") % len(spare)
            Z[todo[which], leaving], y[todo[which], leaving] = spare[joining], self.responses(pilot)[joining]
        return np.isin(np.arange(len(Z)), todo, invert=True)

    @cached_property
    def workshop(self) -> "Stage":
        """Enough rows to settle a scale, and to hold some thirty rows of each level of a factor."""
        return self.stage(max(2000, 60 * self.batch.rank))

    def stage(self, size: float) -> "Stage":
        """About this many rows that stand for all."""
        survey = self.survey
        if not survey.rows.lazy and survey.rows.n <= 2 * size:
            return self._stage_of(survey.rows.present().whole)
        source = survey.sample if survey.rows.lazy or survey.sample.n >= size else survey.rows
        return self._stage_of((source if source.n <= 2 * size else survey.draw(source, int(size))).whole)

    def floor(self, z: Array) -> float:
        """A scale below which residuals are rounding errors."""
        theta, survey = np.abs(self.batch.thetas(z)), self.survey
        terms = np.median(np.abs(dense(survey.pilot.whole.X)) @ theta[1:]) + theta[0] + survey.levels.fine
        return float(1e-11 * terms + 8 * EPS * (np.abs(survey.origin) @ np.append(1.0, theta[1:])))

    def finish(self, theta: Array, weigh: Weigh, settled: float = 0.0) -> tuple[Fit, Any]:
        """Alternate checked fits and new weights until the weights stand. Returns the fit and its weights."""
        rows = self.rows
        if rows.lazy:  # each round costs several passes, and the sample has done most of the work
            for _ in range(2):
                fit = self.refit(rows.reweighted(partial(_reweigh, theta, weigh)), theta)
                theta = fit.theta
            return fit, None
        weights = weigh(magnitudes(rows.rowwise(lambda block: block.residuals(theta))))
        for _ in range(100):
            fit = self.refit(replace(rows, w=1.0 * rows.whole.weigh(weights)), theta)
            new, theta = weigh(magnitudes(fit.residuals)), fit.theta
            if (
                np.abs(new - 1.0 * weights).max() <= settled
                or np.count_nonzero(rows.whole.weigh(new)) < self.batch.rank
                or self.expired
            ):
                break
            weights = new
        return replace(fit, status="time_limit") if self.expired else fit, weights

    def refit(self, rows: Rows, theta: Array) -> Fit:
        """The model's checked fit to the rows under other weights."""
        return engine.fit(self.problem.with_rows(rows), self.options, theta)

    def require(self, z: Array) -> Array:
        if not len(z):
            raise NotConverged(
                "No subset of the rows could be fitted. Check the model with lf.fit, or raise time_limit."
            )
        return z


def _reweigh(theta: Array, weigh: Weigh, block: Block) -> Array:
    return 1.0 * block.weigh(weigh(block.residuals(theta)))


def _sizes(thetas: Array, block: Block) -> Array:
    return np.abs(block.y[:, None] - block.project(thetas))


def _null_vectors(grams: Array, rng: np.random.Generator) -> Array:
    """One step of inverse iteration on each. Its result is huge, and in the null space, if there is one."""
    shifted = grams + NULL_RIDGE * np.eye(grams.shape[1])
    return np.linalg.solve(shifted, rng.standard_normal((*grams.shape[:2], 1)))[..., 0]


def _unit_rows(Z: Array) -> Array:
    return Z / (np.sqrt(np.einsum("...j,...j->...", Z, Z))[..., None] + 1e-300)


class Stage:
    """Some rows, on which many candidates are scored and improved at once."""

    def __init__(self, batch: Batch, block: Block, y: Array) -> None:
        self.batch, self.block, self.Z, self.y = batch, block, batch.design(block), y
        self.w = block.weights / block.weights.sum()

    def residuals(self, z: Array) -> Array:
        r = z[:, : self.batch.k] @ self.Z.T
        return np.subtract(self.y, r, out=r)

    def directions(self, weights: Array) -> Array:
        """G⁻¹x for each row x, one per column, with G the Gram matrix under these weights."""
        G = (self.Z.T * weights) @ self.Z
        return np.linalg.inv(G + np.diag(1e-12 * G.diagonal() + RIDGE)) @ self.Z.T

    def improve(self, z: Array, weigh: Weigh, steps: int, until: float = 0.0) -> Array:
        """Reweighted least-squares steps under the model's penalty and constraints."""
        G, last = np.zeros((len(z), self.batch.k, self.batch.k)), np.zeros((len(z), len(self.y)))
        for _ in range(steps):
            r = self.residuals(z)
            weights = self.w * weigh(r)
            changed = np.flatnonzero((weights != last).any(axis=0))
            if not len(changed) or self.batch.options.seconds_left < 0:
                break
            if len(changed) > len(self.y) / 4:  # afresh, which also sheds the rounding errors of far rows
                G = self._grams(self.Z, weights)
            else:
                G += self._grams(self.Z[changed], (weights - last)[:, changed])
            share, last = weights.sum(axis=1, keepdims=True) + 1e-300, weights
            new = self._refit(z, r, G / share[..., None], weights / share)
            new = np.where(np.isfinite(new).all(axis=1, keepdims=True) & (share > 1e-200), new, z)
            z, moved = new, np.abs(new - z)[:, : self.batch.k * self.y[0].size].max()
            if moved <= until:
                break
        return z

    def _refit(self, z: Array, r: Array, G: Array, weights: Array) -> Array:
        return self.batch.squares(G, (weights * r) @ self.Z, z)

    @staticmethod
    def _grams(Z: Array, weights: Array) -> Array:
        parts = np.array_split(weights, min(-(-len(weights) * Z.size // 2**18), len(weights)))
        return np.concatenate([(Z * part[..., None]).mT @ Z for part in parts])
