"""RANSAC: the fit that the most rows agree with."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from lossform.calls import takes_formula
from lossform.certificate.reweighting import magnitudes
from lossform.combinatorial.joint import JointSearch
from lossform.combinatorial.result import RobustFit
from lossform.data.arrays import Array
from lossform.data.lazy import read_data
from lossform.data.numbers import require_count, require_number
from lossform.data.rows import Block
from lossform.data.threads import own_threads
from lossform.errors import NoConsensus, NotConverged
from lossform.model import Model, read_options, require_model, timed
from lossform.progress import progress
from lossform.subsets.breakdown import trimmed_start
from lossform.subsets.inliers import CUTOFF, reweighted
from lossform.subsets.levels import follow_majorities
from lossform.subsets.minority import tight_minority
from lossform.subsets.search import Search, Stage
from lossform.terms.losses import L2


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RansacFit(RobustFit):
    """The result of `ransac`.

    Attributes:
        trials: How many subsets were drawn.
        confidence: The chance that at least one of them held only inliers.
    """

    trials: int
    confidence: float

    def _headline(self) -> list[str]:
        return [*super()._headline(), f"{self.trials:,} trials, confidence {self.confidence:.4g}"]


class Vote(NamedTuple):
    """The share of the weight that agrees with a candidate, and −Σ w·min(r², cap²)."""

    share: float
    closeness: float
    rows: int


@takes_formula
def ransac(
    X: Any,
    y: Any = None,
    model: Model = Model(L2()),
    *,
    data: Any = None,
    threshold: float | None = None,
    min_samples: int | None = None,
    max_trials: int | None = None,
    confidence: float = 0.99,
    weights: Any = None,
    seed: int = 0,
    solver: str = "auto",
    tol: float = 1e-7,
    time_limit: float | None = None,
) -> RansacFit:
    """Fit the model to random subsets, keep the fit with the largest consensus, and refit on its inliers.

    Args:
        threshold: The largest |residual| of an inlier; with several outputs, its Euclidean length.
            By default, 2.5 robust scales of the residuals;
            candidates are then compared by Σ min(r², scale²) instead of by their count of inliers.
        min_samples: Rows in a subset. By default, as many as determine a fit.
        max_trials: By default 100,000, or 10,000 with a penalty or constraints.
        confidence: Stop when a subset of inliers has been drawn with this chance. 1 runs all the trials.
        weights: Repeat counts. They count in the draw, the vote and the final fit.
    """
    started, options = perf_counter(), read_options(solver, True, tol, time_limit)
    wanted = require_number(confidence, "confidence", 0, 1, "(]")
    rows, terms = read_data(X, y, weights, several=True), require_model(model).terms
    with own_threads(rows.p), np.errstate(all="ignore"):
        if rows.outputs > 1:
            search: Search = JointSearch("ransac", terms, rows.check(), options, seed)
        else:
            search = Search("ransac", model.on(rows if rows.lazy else rows.check()), options, seed)
        size = search.size(min_samples, "min_samples")
        usual = 10_000 if not search.batch.regulariser.is_empty or size > search.batch.rank else 100_000
        cap = usual if max_trials is None else require_count(max_trials, "max_trials", 1)
        contest = Contest(search, None if threshold is None else require_number(threshold, "threshold", ends="[)"))
        trials = contest.run(size, cap, wanted)
        if contest.vote.rows < size:
            raise NoConsensus(
                f"The largest consensus in {trials:,} trials has {contest.vote.rows} rows, fewer than "
                f"min_samples = {size}. Raise the threshold (now {contest.threshold:.3g}), or lower min_samples."
            )
        winner = contest.winner()
        agrees = partial(_agrees, threshold=contest.threshold)
        fit, _ = search.finish(search.theta(search.stage(np.inf).improve(winner[None], agrees, 200)[0]), agrees)
        inliers = agrees(magnitudes(fit.residuals))
        if rows.w is not None:
            inliers = inliers & rows.rowwise(_is_present)
        share = contest.vote.share if rows.lazy else rows.whole.weigh(inliers).sum() / rows.weight
        reached = _confidence(share, search.n, size, trials)
        result = RansacFit(
            **fit.as_fields(),
            inliers=inliers,
            threshold=contest.threshold,
            exact=contest.exact,
            method="RANSAC",
            trials=trials,
            confidence=reached,
        )
    if max_trials is None and trials >= cap and reached < 0.5:
        raise NotConverged(
            f"After {trials:,} trials the best consensus holds {share:.1%} of the data, and the chance that any "
            f"subset was free of outliers is {reached:.1%}. Raise the threshold, set max_trials, or use lf.lts. "
            "The error's .fit holds the best fit.",
            timed(result, started),
        )
    return timed(result, started)


class Contest:
    """The leading candidate so far. Candidates are screened on a few rows, and only rivals face all rows."""

    def __init__(self, search: Search, threshold: float | None) -> None:
        self.search, rank = search, search.batch.rank
        self.screen, self.workshop = search.stage(max(500, 10 * rank)), search.workshop
        self.vote, self.screened, self.raw = Vote(0.0, -np.inf, 0), 0.0, 0.0
        # An estimated threshold is the scale of one fit. A rival may not win on it merely by being looser.
        self.estimated, self.exact = threshold is None, False
        self.merit = attrgetter("closeness") if threshold is None else attrgetter("share", "closeness")
        if threshold is None:
            present = len(self.workshop.y)
            z, scale = trimmed_start(search, min((present + rank + 1) // 2 / present, 1.0), present)
            majority = reweighted(self.workshop, z, scale, search.floor(z))
            start = tight_minority(search, self.screen, self.workshop, majority) or majority
            self.threshold = CUTOFF * start.scale
            self.enter(start.z[None])
        else:
            self.threshold = threshold or search.floor(np.zeros(search.batch.k) + search.batch.spread)

    @property
    def cap(self) -> float:
        """Residuals count against a candidate's closeness up to this size: one scale, if that was estimated."""
        return self.threshold / CUTOFF if self.estimated else self.threshold

    def run(self, size: int, cap: int, wanted: float) -> int:
        trials, needed = 0, cap
        with progress(None, "ransac", cap) as bar:
            while trials < needed and not (trials and self.search.expired):
                count = min(needed - trials, 2000 if wanted == 1 else max(min(2 * trials, 2000), 30))
                self.enter(self.search.candidates(count, size))
                trials += count
                miss = np.log1p(-_clean_chance(self.vote.share, self.search.n, size))
                needed = int(min(np.ceil(np.log1p(-wanted) / miss), cap)) if wanted < 1 and miss < 0 else cap
                bar.total = max(needed, trials)
                bar.update(count)
        return trials

    def winner(self) -> Array:
        """The leader, with each level on its own majority. An estimated threshold is taken from it afresh."""
        z = follow_majorities(self.workshop, self.leader, self.threshold)
        if self.estimated:
            floor = self.search.floor(z)
            z, scale, _ = reweighted(self.workshop, z, self.cap, floor)
            self.threshold, self.exact = CUTOFF * scale, scale <= floor
        return z

    def enter(self, z: Array) -> None:
        """Refine the batch's best few, unless they are far behind the best that any subset has given."""
        if not len(z):
            return
        shares = self.support(self.screen, z)
        best = np.argsort(-shares)[:4]
        self.raw = max(self.raw, shares[best[0]])
        if len(best := best[shares[best] >= 0.9 * self.raw - self._doubt(self.raw)]):
            refined = z[best]
            for widening, steps in ((3.0, 2), (1.5, 1), (1.0, 4)):
                refined = self.workshop.improve(refined, partial(_agrees, threshold=widening * self.threshold), steps)
            near = self.workshop.improve(z[best], partial(_agrees, threshold=self.threshold), 3)
            self.challenge(np.concatenate([z[best], refined, near]))

    def support(self, stage: Stage, z: Array) -> Array:
        """Each candidate's merit on a stage, from 0 to 1."""
        r = stage.residuals(z)
        return (np.maximum(1 - (r / self.cap) ** 2, 0.0) if self.estimated else _agrees(r, self.threshold)) @ stage.w

    def _doubt(self, share: float, rows: int | None = None) -> float:
        """Three standard errors of a share, unless it was counted on all rows."""
        rows = rows or len(self.screen.y)
        return 3 * np.sqrt(max(share * (1 - share), 1 / rows) / rows) if rows < self.search.n else 0.0

    def challenge(self, z: Array) -> None:
        shares = self.support(self.workshop, z)
        self.screened = max(self.screened, shares.max())
        rivals = z[shares >= self.screened - self._doubt(self.screened, len(self.workshop.y)) - 1e-12]
        if len(rivals):
            rows = self.search.survey.rows
            tally = rows.sum(partial(_tally, self.search.sizes(rivals), self.threshold, self.cap))
            if not np.isfinite(tally).all():
                rows.check()
            for line, (weight, squares, count) in zip(rivals, tally.T, strict=True):
                vote = Vote(round(weight / rows.weight, 12), -squares, int(count))
                if self.merit(vote) > self.merit(self.vote):
                    self.vote, self.leader = vote, line


def _is_present(block: Block) -> Array:
    return block.weights > 0


def _agrees(r: Any, threshold: float) -> Any:
    return abs(r) <= threshold


def _tally(sizes_of: Callable[[Block], Array], threshold: float, cap: float, block: Block) -> Array:
    """For each candidate: the weight of the rows that agree with it, Σ w·min(r², cap²), and their number."""
    sizes = sizes_of(block)
    w = block.weights
    inside = (sizes <= threshold).astype(float)
    return np.array([w.dot(inside), w.dot(np.minimum(sizes, cap) ** 2 + 0 * sizes), np.sign(w).dot(inside)])


def _clean_chance(share: float, n: int, size: int) -> float:
    """That `size` distinct rows of n are all inliers."""
    drawn = np.arange(size)
    return float(np.prod(np.clip((share * n - drawn) / (n - drawn), 0.0, 1.0)))


def _confidence(share: float, n: int, size: int, trials: int) -> float:
    return float(-np.expm1(trials * np.log1p(-_clean_chance(share, n, size))))
