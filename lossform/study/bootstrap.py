"""Refits to observations, or to whole clusters, drawn with replacement."""

from dataclasses import replace

import numpy as np

from lossform.data.arrays import Array
from lossform.data.numbers import require_count
from lossform.data.rows import Block
from lossform.engine.many import SHARED_NUMBERS, fit_together
from lossform.engine.problem import Problem
from lossform.families import single
from lossform.progress import progress
from lossform.solvers.interface import Options
from lossform.study.sample import LOST, Sample


def bootstrap(problem: Problem, sample: Sample, theta: Array, draws: int, rng: np.random.Generator) -> Array:
    """Each refit's θ less the fit's own, one a line."""
    copies = sample.counts if sample.cluster is None else np.sign(np.bincount(sample.cluster, sample.weights))
    count = require_count(round(copies.sum()), "The number of rows or clusters to draw", 2, 1e15)
    chances, moves, size = copies / copies.sum(), [], max(SHARED_NUMBERS // 4 // problem.rows.n, 1)
    with progress(None, "bootstrap", draws) as bar:
        for first in range(0, draws, size):
            drawn = _counts(rng, count, chances, min(size, draws - first))
            weights = sample.each * drawn if sample.cluster is None else sample.weights * drawn[:, sample.cluster]
            for w, fit in zip(weights, fit_together([problem], Options(), lambda i: theta, weights), strict=True):
                fit = fit or single.fit(problem.with_rows(replace(problem.rows, w=w)), theta=theta)
                moves.append(_identified_part(sample, w, fit.theta - theta) if fit.unidentified else fit.theta - theta)
                bar.update()
    return np.array(moves)


def _counts(rng: np.random.Generator, count: int, chances: Array, draws: int) -> Array:
    """How often each unit is drawn. With equal chances, counting the draws is five times as fast."""
    if count != len(chances) or np.ptp(chances):
        return rng.multinomial(count, chances, draws)
    return np.array([np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(draws)])


def _identified_part(sample: Sample, weights: Array, move: Array) -> Array:
    """A draw can miss a rare kind of row. The directions that only such rows determine then stay at the fit."""
    values, vectors = np.linalg.eigh(sample.gram(weights))
    missed = vectors[:, values < LOST]
    fitted = sample.rows.sum(lambda block: block.moment(block.weigh(_change(sample, block, move)), sample.whiten))
    return move - sample.to_theta @ missed @ (fitted @ missed)


def _change(sample: Sample, block: Block, move: Array) -> Array:
    """In the fitted values. The block's rows have their offsets taken off."""
    return block.X @ move[1:] + (move[0] + sample.survey.origin[1:] @ move[1:])
