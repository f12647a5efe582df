"""Intervals for several quantiles, and the test that their slopes are equal."""

from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from lossform.data.arrays import Array, require_memory
from lossform.errors import InputError
from lossform.study.sample import Sample
from lossform.study.spread import Wald, wald
from lossform.study.summary import Intervals, WithPValues, combinations, independent_rows, tested
from lossform.table import columns_of


class QuantileIntervals(WithPValues):
    """The summaries of all τ in one table. They are about each τ's own fit, whether or not that crosses another.

    Attributes:
        by_tau: A dict from each τ to its `Intervals`.
    """

    def __init__(self, by_tau: dict[float, Intervals], roots: Callable[[], list[Array]]) -> None:
        """`roots` gives an R for each τ, with RᵀR′ for the covariance of two fits."""
        self.by_tau, self._roots = by_tau, cache(roots)
        first = next(iter(by_tau.values()))
        rows = [{"tau": tau, **row} for tau, summary in by_tau.items() for row in summary]
        methods = " and ".join(dict.fromkeys(summary.method for summary in by_tau.values()))
        notes = (f"At tau = {tau:g}: {note}" for tau, summary in by_tau.items() for note in summary.notes[1:])
        title = f"Quantiles: {100 * first.level:g}% intervals, method: {methods}"
        super().__init__(columns_of(rows), title, [first.notes[0].partition("; scale")[0], *notes])

    def aligned(self, kept: Array) -> "QuantileIntervals":
        first, *_ = (summary.aligned(kept) for summary in self.by_tau.values())
        self.notes = (first.notes[0].partition("; scale")[0], *self.notes[1:])
        return self

    def test(self, terms: Any = slice(None)) -> Wald:
        """A Wald test that these terms, by default all but the intercept, are the same at every τ."""
        summaries = list(self.by_tau.values())
        fit = summaries[0].fit
        R = combinations(np.eye(len(fit.coef)) if isinstance(terms, slice) else terms, fit)
        if len(summaries) < 2 or any(np.isnan(summary["se"][R.any(axis=0)]).any() for summary in summaries):
            raise InputError(
                "This test needs two or more values of tau, each with intervals for these terms. Drop the others."
            )
        differences = np.diff([R @ summary.fit.theta for summary in summaries], axis=0).ravel()
        root = np.hstack([(higher - lower) @ R.T for lower, higher in pairwise(self._roots())])
        found = summaries[0]._found
        count = independent_rows(R) * (len(summaries) - 1)
        freedom = found.clusters - 1 if found.clusters else max(found.size * len(summaries) - count, 1)
        return wald(f"that these are the same at every tau: {tested(R, fit)}", differences, root, freedom, count)

    def band(self, X: Any) -> Array:
        """The interval for each quantile at each row of X: rows × τ × 2."""
        return np.stack([summary.band(X) for summary in self.by_tau.values()], axis=1)

    def __getstate__(self) -> dict[str, Any]:
        """The roots themselves, in place of a function that holds the data."""
        return {**vars(self), "_roots": partial(list, self._roots())}


def joint_roots(taus: list[float], breads: list[Array], sample: Sample) -> list[Array]:
    """The scores at τ and τ′ have the covariance (min(τ, τ′) − τ·τ′)·Σw²zzᵀ (Koenker and Bassett, 1982)."""
    require_memory((len(taus) * sample.rank) ** 2 * 3, "This test", "Use fewer values of tau.")
    across = np.linalg.cholesky(np.minimum.outer(taus, taus) - np.outer(taus, taus))
    within = np.linalg.cholesky(sample.gram(sample.weights * sample.each))
    return [np.kron(line[:, None], (bread @ within).T) for line, bread in zip(across, breads, strict=True)]
