"""The shapes of losses."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cvxpy as cp
import numpy as np
from matplotlib.axes import Axes
from mpl_toolkits.axes_grid1 import make_axes_locatable

from lossform.data.arrays import Array
from lossform.data.numbers import as_numbers
from lossform.errors import InputError
from lossform.plot.common import axes, finish, plain_text
from lossform.terms.losses import NORMAL_MAD, Loss, ResponseLoss
from lossform.terms.nonconvex import Redescending
from lossform.terms.responses import of_predictions

CURVE_POINTS = 401


def losses(losses: Any, span: float | None = None, ax: Axes | None = None, *, y: Any = (0.0, 1.0)) -> Axes:
    """Each loss ρ of a list or a dict by label, for residuals from −span to span; beneath it, its slope ψ.

    By default the span shows every knot. A loss that finds its own scale is drawn for σ = 1, and a loss of a row of
    residuals against that row's length. A loss of (y, f) is drawn against f, once for each value of `y`.
    """
    listed = losses if isinstance(losses, list | tuple | Mapping) else [losses]
    named = listed.items() if isinstance(listed, Mapping) else [(repr(Loss.of(loss)), loss) for loss in listed]
    named = [(label, Loss.of(given).at_scale(NORMAL_MAD)) for label, given in named]
    span = span or max((_span(loss) for _, loss in named), default=0.0) or 3.0
    ax, r = axes(ax), np.linspace(-span, span, CURVE_POINTS)
    below = _lower_part(ax)
    for label, loss in named:
        for suffix, values in _curves(loss, r, as_numbers(y, "y").reshape(-1)):
            (line,) = ax.plot(r, values, label=plain_text(f"{label}{suffix}"))
            below.plot((r[1:] + r[:-1]) / 2, np.diff(values) / np.diff(r), color=line.get_color())
    kinds = dict.fromkeys("prediction" if isinstance(loss, ResponseLoss) else "residual" for _, loss in named)
    below.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    below.set(xlabel=" or ".join(kinds), ylabel="slope ψ")
    ax.tick_params(labelbottom=False)
    return finish(ax, "", "loss ρ")


def _lower_part(ax: Axes) -> Axes:
    """New axes in the lower part of its place. A layout engine leaves room only for the labels of axes in a grid."""
    if (place := ax.get_subplotspec()) is None:
        return make_axes_locatable(ax).append_axes("bottom", "70%", pad=0.12, sharex=ax)
    grid = place.subgridspec(2, 1, height_ratios=(1.0, 0.7), hspace=0.05)
    ax.set_subplotspec(grid[0])
    return ax.figure.add_subplot(grid[1], sharex=ax)


def _span(loss: Loss) -> float:
    parts = [term for _, term in loss.parts]
    spans = [2 * term.c for term in parts if isinstance(term, Redescending) and term.c]
    with suppress(InputError):  # a loss of a row of residuals has no knots to read
        form = None if isinstance(loss, ResponseLoss) else loss.structure(CURVE_POINTS)
        spans += [3 * abs(point) for point in form.breaks] if form else []
    return max(spans, default=0.0)


@np.errstate(all="ignore")
def _curves(loss: Loss, r: Array, responses: Array) -> list[tuple[str, Array]]:
    """Its values, each with what to add to its label."""
    if isinstance(loss, ResponseLoss):
        curves = []
        for y in responses:
            with suppress(InputError):  # such as a relative error at y = 0
                curves.append((f", y = {y:g}", of_predictions(loss, np.full(len(r), y), cp.Constant(r)).value))
        if not curves:
            raise InputError(f"The loss {loss!r} has no value at y = {responses.tolist()}. Give other values as y=.")
        return curves
    try:
        points, values = r, loss(cp.Constant(r)).value
    except ValueError:  # it asks for an axis that a vector lacks
        points = np.column_stack([r, 0 * r])
        values = loss(cp.Constant(points)).value
    if np.shape(values) != r.shape:
        values = np.array([cp.sum(loss(cp.Constant(point[None]))).value for point in points])
    return [("", values)]
