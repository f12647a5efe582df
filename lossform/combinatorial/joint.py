"""The search for several outputs at once. A row's residual is the length of its vector of residuals.

Candidates are plain least-squares fits; the model's own terms count in the final fit.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from lossform.data.arrays import EPS, Array
from lossform.data.rows import Block, Rows
from lossform.engine.problem import Problem
from lossform.families.outputs import fit_outputs
from lossform.result import Fit
from lossform.solvers.interface import Options
from lossform.subsets.batch import least_squares
from lossform.subsets.search import Search, Stage
from lossform.terms.declaration import Terms
from lossform.terms.losses import L2


class JointSearch(Search):
    """Each candidate is a line of k × q numbers. The rows are tagged with their numbers, which find their responses."""

    def __init__(self, method: str, terms: Terms, rows: Rows, options: Options, seed: Any) -> None:
        self.terms, self._rows = terms, rows
        self.middle = np.median(rows.present().whole.y, axis=0) if terms.intercept else np.zeros(rows.y.shape[1])
        self.Y = rows.whole.y - self.middle
        widest = self.Y[:, np.median(np.abs(self.Y), axis=0).argmax()]
        tagged = replace(rows, y=widest, tags=np.arange(rows.n))
        super().__init__(method, Problem.of(Terms(L2(), None, (), terms.intercept), tagged), options, seed)

    @property
    def rows(self) -> Rows:
        return self._rows

    def theta(self, z: Array) -> Array:
        theta = self.batch.scaling.T @ z.reshape(self.batch.k, -1)
        theta[0] += self.middle - self.survey.origin[1:] @ theta[1:]
        return theta

    def responses(self, block: Block) -> Array:
        return self.Y[block.tags]

    def sizes(self, z: Array) -> Callable[[Block], Array]:
        return lambda block: self._stage_of(block).residuals(z).T

    def floor(self, z: Array) -> float:
        offset = float(EPS * np.linalg.norm(self.middle))
        return offset + super().floor(np.linalg.norm(z.reshape(self.batch.k, -1), axis=1))

    def refit(self, rows: Rows, theta: Array) -> Fit:
        return fit_outputs(self.terms, rows, self.options, theta)

    def _fit_subsets(self, Z: Array, y: Array) -> Array:
        fits = least_squares(Z.mT @ Z, Z.mT @ y)
        return (fits + least_squares(Z.mT @ Z, Z.mT @ (y - Z @ fits))).reshape(len(Z), -1)  # refined once

    def _stage_of(self, block: Block) -> Stage:
        return JointStage(self.batch, block, self.responses(block))


class JointStage(Stage):
    def _vectors(self, z: Array) -> Array:
        return self.y - self.Z @ z.reshape(len(z), self.batch.k, -1)

    def residuals(self, z: Array) -> Array:
        vectors = self._vectors(z)
        return np.sqrt(np.einsum("...j,...j->...", vectors, vectors))

    def _refit(self, z: Array, r: Array, G: Array, weights: Array) -> Array:
        return z + least_squares(G, self.Z.T @ (weights[..., None] * self._vectors(z))).reshape(z.shape)
