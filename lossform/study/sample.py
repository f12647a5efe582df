"""The rows as a random sample: how many observations they are, and how many of them each coefficient rests on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, dense
from lossform.data.rows import Block, Rows
from lossform.data.survey import Survey, leverage

CHUNK_NUMBERS = 2**22  # of a rows × coefficients array, at a time
FEW_UNITS = 5  # a coefficient that rests on more cannot hinge on two of them
LOST = 1e-8  # a direction that keeps less than this share of its information has lost it, but for rounding


def cluster_factor(clusters: int, size: Any, rank: Any) -> float:
    """`rank` leaves out the effects of single clusters, which cost a cluster's score nothing."""
    return float(np.sqrt(clusters / (clusters - 1) * (size - 1) / max(size - rank, 1)))


@dataclass(frozen=True, eq=False)
class Sample:
    """Row i stands for `counts[i]` observations, which share its weight. A *unit* is what is drawn at random:
    an observation, or a cluster.

    Vectors in θ's space are in whitened coordinates, in which Σ wᵢzᵢzᵢᵀ = I.
    """

    survey: Survey
    counts: Array
    cluster: Array | None  # each row's, numbered from 0

    @classmethod
    def of(cls, survey: Survey, weights_are_counts: bool, cluster: Array | None) -> "Sample":
        w = np.ones(survey.rows.n) if survey.rows.w is None else survey.rows.w
        return cls(survey, w if weights_are_counts else np.sign(w), cluster)

    @property
    def rows(self) -> Rows:
        return self.survey.rows

    @cached_property
    def size(self) -> float:
        return float(self.counts.sum())

    @cached_property
    def weights(self) -> Array:
        return self.counts if self.rows.w is None else self.rows.w

    @cached_property
    def each(self) -> Array:
        """The weight of one observation of each row."""
        return self.weights / np.where(self.counts > 0, self.counts, 1.0)

    @cached_property
    def whiten(self) -> Array:
        """The survey's whitening may come from a sample. This one holds over all rows."""
        rough = self.survey.shape.whiten
        gram = self.rows.sum(lambda block: block.gram(block.weights, rough))
        return rough @ np.linalg.inv(np.linalg.cholesky(gram)).T

    @property
    def rank(self) -> int:
        return self.whiten.shape[1]

    @cached_property
    def to_theta(self) -> Array:
        """From whitened coordinates to the user's θ."""
        return self.in_users_units(self.whiten)

    def in_users_units(self, directions: Array) -> Array:
        """Steps in θ for the data without its offsets, as steps in the user's θ."""
        moved = directions.copy()
        moved[0] -= self.survey.origin[1:] @ directions[1:]
        return moved

    def gram(self, factors: Array) -> Array:
        """Σ factorᵢ·zᵢzᵢᵀ"""
        if factors.min() < 0:
            return self.gram(np.maximum(factors, 0.0)) - self.gram(np.maximum(-factors, 0.0))
        return self.rows.sum(lambda block: block.gram(factors[block.span], self.whiten))

    def moment(self, factors: Array) -> Array:
        """Σ factorᵢ·zᵢ"""
        return self.rows.sum(lambda block: block.moment(factors[block.span], self.whiten))

    def by_cluster(self, factors: Array) -> Array:
        """That sum for each cluster, enlarged as Stata and statsmodels do for the coefficients that were fitted."""
        assert self.cluster is not None
        members = sparse.csr_array((factors, (self.cluster, np.arange(self.rows.n))))
        sums = np.hstack([members @ Z for Z in self.projections(np.eye(self.rank))])
        belongs = sparse.csr_array((self.weights > 0, (self.cluster, np.arange(self.rows.n))))
        in_clusters = np.count_nonzero(dense(belongs @ (self.rows.whole.X != 0)), axis=0)  # of each column
        return sums * cluster_factor(self.clusters, self.size, self.rank - np.count_nonzero(in_clusters == 1))

    @cached_property
    def clusters(self) -> int:
        return 0 if self.cluster is None else int(np.count_nonzero(np.bincount(self.cluster, self.weights)))

    def squared_norms(self, M: Array) -> Array:
        """‖Mᵀzᵢ‖² for each row."""
        return self.rows.rowwise(partial(leverage, probe=self.whiten @ M))

    def projections(self, M: Array) -> Iterator[Array]:
        """Z·M, a few of its columns at a time."""
        width = max(CHUNK_NUMBERS // self.rows.n, 1)
        for first in range(0, M.shape[1], width):
            yield self.rows.rowwise(partial(Block.project, T=self.whiten @ M[:, first : first + width]))

    def support(self) -> tuple[Array, Array]:
        """For each entry of θ, the number of units that it rests on. And the directions that hinge on two units.

        If unit g adds v_g to the variance of an entry, that number is (Σv)²/Σv² (Satterthwaite).
        """
        unit = np.arange(self.rows.n) if self.cluster is None else self.cluster
        copies = self.counts if self.cluster is None else np.ones(unit.max() + 1)
        per_unit = self.each if self.cluster is None else self.weights  # the weight that a row gives to one unit
        variances = sparse.csr_array((self.each * per_unit, (unit, np.arange(self.rows.n))))
        coefficients = self.to_theta.T / (np.abs(self.to_theta).max(axis=1) + 1e-300)
        effective, pairs = [], set()
        for influence in self.projections(coefficients):
            shares = variances @ influence**2
            effective.append(np.nan_to_num((copies @ shares) ** 2 / (copies @ shares**2), nan=np.inf))
            pairs |= {frozenset(np.argsort(column)[-2:]) for column in shares.T[effective[-1] < FEW_UNITS]}
        lost = [self._lost_without(np.flatnonzero(np.isin(unit, list(pair))), per_unit) for pair in pairs]
        return np.concatenate(effective), np.column_stack([np.empty((self.rank, 0)), *lost])

    def _lost_without(self, index: Array, weights: Array) -> Array:
        """The directions on which these rows hold all the information."""
        Z = self.rows.block(index).project(self.whiten) * np.sqrt(weights[index, None])
        _, values, directions = np.linalg.svd(Z, full_matrices=False)
        return directions[values**2 > 1 - LOST].T
