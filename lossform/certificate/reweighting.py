"""A weighted convex fit is a stationary point of a loss ρ if its weights are those of its own residuals.

Its dual for a row is wᵢ·base′(rᵢ), which is ρ′(rᵢ) when wᵢ = weights(rᵢ). The fit's own certificate covers the rest.
"""

from typing import Any, NamedTuple

import numpy as np

from lossform.certificate.rounding import row_rounding
from lossform.data.arrays import TINY, Array, weighted_median
from lossform.data.rows import Block, Rows
from lossform.data.survey import PILOT_ROWS
from lossform.terms.nonconvex import Reweighting


class Drift(NamedTuple):
    """Between the residuals that gave the weights and those of the fit."""

    error: float
    convex_value: float  # Σ w·weights·base(r), which the fit minimised


def magnitudes(r: Any) -> Any:
    """With several outputs, the length of each row of residuals; else the residuals as they are."""
    return r if r.ndim == 1 else np.sqrt(np.einsum("ij,ij->i", r, r))


@np.errstate(all="ignore")
def drift(rows: Rows, scheme: Reweighting, weighed_at: Array, theta: Array, tol: float) -> Drift:
    """The largest relative move of a row's residual or, if that is less, of its weight."""
    sample = rows.draw(PILOT_ROWS).whole
    r = magnitudes(sample.residuals(theta))
    scale = weighted_median(np.abs(r), sample.weigh(scheme.weights(r)) + TINY)

    def visit(block: Block) -> Drift:
        before, after = block.residuals(weighed_at), block.residuals(theta)
        old, r = scheme.weights(magnitudes(before)), magnitudes(after)
        new, size = scheme.weights(r), scale + np.abs(r) + TINY
        errors = np.minimum(np.abs(magnitudes(after - before)) / size, np.abs(new - old) / (new + old + TINY))
        if len(doubtful := np.flatnonzero((errors > tol / 10) & (block.weights > 0))):
            some, size = block.take(doubtful), size[doubtful]
            given = magnitudes(np.abs(some.y))
            fitted = row_rounding(some.X) * magnitudes(abs(some.X) @ np.abs(theta[1:]) + np.abs(theta[0]))
            delta = row_rounding(some.X) * given + np.minimum(fitted, np.sqrt(tol) * size + tol * given)
            errors[doubtful] -= 2 * delta / size  # both residuals are rounded
        value = block.weigh(old) @ np.where(old > 0, scheme.base_form.values(r), 0.0)
        return Drift(float(errors[block.weights > 0].max(initial=0.0)), float(value))

    return rows.total(visit, _merge)


def _merge(parts: list[Drift]) -> Drift:
    return Drift(float(np.max([part.error for part in parts])), sum(part.convex_value for part in parts))
