"""The scale and the R² that a summary reports."""

import numpy as np
from scipy.special import ndtri

from lossform.data.arrays import EPS, Array, weighted_median
from lossform.engine import solve as engine
from lossform.engine.problem import Problem
from lossform.errors import NotConverged, Unbounded
from lossform.study.summary import Quality
from lossform.terms.losses import L2, NORMAL_MAD, Loss
from lossform.terms.nonconvex import slopes_of

NORMAL_POINTS = 2000  # quantiles, whose mean stands for an expectation to about three digits


def quality_of(problem: Problem, theta: Array, loss: Loss, scale: float | None) -> Quality:
    """`scale` is the fit's own, if it has one."""
    rows = problem.given or problem.rows
    block, has_intercept = rows.present().whole, problem.terms.intercept
    r, w = block.residuals(theta), block.weights
    if loss == L2():
        variance = w @ r**2 / w.mean() / max(len(r) - np.count_nonzero(theta), 1)
        return Quality(scale or float(np.sqrt(variance)), _explained(block.y, r, w, has_intercept, 1.0), "R²")
    scale = scale or weighted_median(np.abs(r), block.w) / NORMAL_MAD
    if not loss.is_convex:  # Renaud and Victoria-Feser (2010), whose correction makes it consistent for normal errors
        normal = scale * ndtri((np.arange(NORMAL_POINTS) + 0.5) / NORMAL_POINTS)
        slopes = slopes_of(loss, scale).slopes
        correction = (slopes(normal) / normal).mean() * scale**2 / (slopes(normal) * normal).mean()
        r = np.where(r == 0, EPS * scale, r)
        return Quality(
            scale, _explained(block.y, r, w * np.maximum(slopes(r) / r, 0.0), has_intercept, correction), "robust R²"
        )
    alone = Problem.of_intercept_alone(loss, rows)
    try:
        level = engine.fit(alone).theta if has_intercept else np.zeros(1)
    except (NotConverged, Unbounded):
        return Quality(scale, np.nan, "pseudo R²")
    fitted, flat = (_total(alone, residuals) for residuals in (rows.whole.residuals(theta), rows.whole.y - level[0]))
    return Quality(
        np.nan if problem.given else scale, 1 - fitted / flat if fitted >= 0 and flat > 0 else np.nan, "pseudo R²"
    )


def _explained(y: Array, r: Array, w: Array, has_intercept: bool, correction: float) -> float:
    total, left = w @ (y - (np.average(y, weights=w) if has_intercept else 0.0)) ** 2, w @ r**2
    return float((total - left) / (total + (correction - 1) * left))


def _total(problem: Problem, residuals: Array) -> float:
    """The loss at these values of y − prediction."""
    declared, w = problem.declared, problem.rows.whole.weights
    if problem.given is not None:
        residuals = residuals + (problem.rows.y - problem.given.y)
    form = declared.loss_of_all_rows
    return float(w @ np.where(w > 0, form.values(residuals), 0.0)) if form and form.is_sum else np.nan
