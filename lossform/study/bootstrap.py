"""Refits to observations, or to whole clusters, drawn with replacement."""

from dataclasses import replace

import numpy as np

from lossform.data.arrays import Array
from lossform.data.numbers import require_count
from lossform.data.rows import Block
from lossform.engine import solve as engine
from lossform.engine.problem import Problem
from lossform.progress import progress
from lossform.study.sample import LOST, Sample


def bootstrap(problem: Problem, sample: Sample, theta: Array, draws: int, rng: np.random.Generator) -> Array:
    """Each refit's θ less the fit's own, one a line."""
    copies = sample.counts if sample.cluster is None else np.sign(np.bincount(sample.cluster, sample.weights))
    count = require_count(round(copies.sum()), "The number of rows or clusters to draw", 2, 1e15)
    moves = np.empty((draws, len(theta)))
    for i in progress(range(draws), "bootstrap"):
        drawn = rng.multinomial(count, copies / copies.sum())
        weights = sample.each * drawn if sample.cluster is None else sample.weights * drawn[sample.cluster]
        fit = engine.fit(problem.with_rows(replace(problem.rows, w=weights)), theta=theta)
        moves[i] = fit.theta - theta
        if fit.unidentified:
            moves[i] = _identified_part(sample, weights, moves[i])
    return moves


def _identified_part(sample: Sample, weights: Array, move: Array) -> Array:
    """A draw can miss a rare kind of row. The directions that only such rows determine then stay at the fit."""
    values, vectors = np.linalg.eigh(sample.gram(weights))
    missed = vectors[:, values < LOST]
    fitted = sample.rows.sum(lambda block: block.moment(block.weigh(_change(sample, block, move)), sample.whiten))
    return move - sample.to_theta @ missed @ (fitted @ missed)


def _change(sample: Sample, block: Block, move: Array) -> Array:
    """In the fitted values. The block's rows have their offsets taken off."""
    return block.X @ move[1:] + (move[0] + sample.survey.origin[1:] @ move[1:])
