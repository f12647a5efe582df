"""Pictures of losses, fits and tables. Each function draws on `ax`, or on new axes, and returns them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from lossform.data.arrays import Array, dense
from lossform.data.inputs import read_new, read_vector, require_same_index
from lossform.data.labels import column_number
from lossform.data.numbers import as_numbers
from lossform.errors import InputError
from lossform.result import Fit, column_labels
from lossform.study.paths import Fits
from lossform.study.tuning import Tuning
from lossform.subsets.inliers import CUTOFF
from lossform.table import Table
from lossform.terms.losses import NORMAL_MAD, Loss, ResponseLoss
from lossform.terms.nonconvex import Redescending
from lossform.terms.responses import of_predictions

__all__ = ["comparison", "fit", "losses", "path", "quantile_plot", "residuals", "tuning"]

from mpl_toolkits.axes_grid1 import make_axes_locatable

CURVE_POINTS = 401
MOST_POINTS = 5000  # of inliers and of outliers; more are thinned evenly


def losses(losses: Any, span: float | None = None, ax: Axes | None = None, *, y: Any = (0.0, 1.0)) -> Axes:
    """Each loss ρ of a list or a dict by label, for residuals from −span to span; beneath it, its slope ψ.

    By default the span shows every knot. A loss that finds its own scale is drawn for σ = 1, and a loss of a row of
    residuals against that row's length. A loss of (y, f) is drawn against f, once for each value of `y`.
    """
    listed = losses if isinstance(losses, list | tuple | Mapping) else [losses]
    named = listed.items() if isinstance(listed, Mapping) else [(repr(Loss.of(loss)), loss) for loss in listed]
    named = [(label, Loss.of(given).at_scale(NORMAL_MAD)) for label, given in named]
    span = span or max((_span(loss) for _, loss in named), default=0.0) or 3.0
    ax, r = _axes(ax), np.linspace(-span, span, CURVE_POINTS)
    below = make_axes_locatable(ax).append_axes("bottom", "70%", pad=0.12, sharex=ax)
    for label, loss in named:
        for suffix, values in _curves(loss, r, as_numbers(y, "y").reshape(-1)):
            (line,) = ax.plot(r, values, label=_text(f"{label}{suffix}"))
            below.plot((r[1:] + r[:-1]) / 2, np.diff(values) / np.diff(r), color=line.get_color())
    kinds = dict.fromkeys("prediction" if isinstance(loss, ResponseLoss) else "residual" for _, loss in named)
    below.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    below.set(xlabel=" or ".join(kinds), ylabel="slope ψ")
    ax.tick_params(labelbottom=False)
    return _finish(ax, "", "loss ρ")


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


def fit(fits: Any, X: Any, y: Any, column: Any = None, ax: Axes | None = None) -> Axes:
    """The data against one column, by default the first, with the line of each fit in a list, dict or table.

    The first fit's outliers are marked. With several columns, the points are moved by that fit to where they
    would be with the other columns at their medians, and the lines are drawn there.
    """
    ax = _axes(ax)
    if isinstance(fits, Fits):
        named = [
            (f"{fits.columns[0]} = {_label(row[fits.columns[0]])}", one)
            for row, one in zip(fits, fits.fits, strict=True)
        ]
        first = fits.fits[len(fits) // 2]
    else:
        listed = [fits] if isinstance(fits, Fit) else fits
        named = list(listed.items()) if isinstance(listed, Mapping) else [(_label(one.loss), one) for one in listed]
        first = named[0][1]
    require_same_index({"X": X, "y": y})
    p = len(_flagging(first).coef)
    X, j = dense(read_new(X, p, first.names)), 0 if column is None else column_number(column, p, first.names)
    y = read_vector(y, "y", len(X))
    r = y - first.predict(X)
    flagged = _outliers(first, y - _flagging(first).predict(X))
    ends = np.tile(np.median(X, axis=0), (2, 1))
    ends[:, j] = X[:, j].min(), X[:, j].max()
    shown = first.predict(ends[:1]) + first.coef[j] * (X[:, j] - ends[0, j]) + r
    _scatter(ax, X[:, j], shown, np.zeros(len(r), dtype=bool) if isinstance(fits, Fits) else flagged)
    for label, one in named:
        ax.plot(ends[:, j], one.predict(ends), label=_text(label))
    return _finish(
        ax, column_labels(first.names, p)[j], "y" if p == 1 else "y, with the other columns at their medians"
    )


def residuals(fit: Fit, y: Any, ax: Axes | None = None) -> Axes:
    """Residuals in robust scales against fitted values; y is in the order of the fit.

    The axis is linear up to 3 and logarithmic beyond.
    """
    _require(fit, Fit, "a fit")
    ax, r = _axes(ax), np.asarray(_flagging(fit).residuals)
    _scatter(ax, read_vector(y, "y", len(r)) - r, r / _scale(fit, r), _outliers(fit, r))
    for level, style in ((-CUTOFF, ":"), (0, "-"), (CUTOFF, ":")):
        ax.axhline(level, color="0.3", linestyle=style, linewidth=0.8)
    _compress(ax)
    return _finish(ax, "fitted value", "residual / robust scale")


def quantile_plot(fit: Fit, ax: Axes | None = None) -> Axes:
    """Sorted residuals in robust scales against the quantiles of a normal distribution."""
    ax, r = _axes(ax), np.sort(np.asarray(_flagging(fit).residuals))
    normal = ndtri((np.arange(len(r)) + 0.5) / len(r))
    _scatter(ax, normal, r / _scale(fit, r), _outliers(fit, r))
    ax.plot(normal[:: len(r) // 200 + 1], normal[:: len(r) // 200 + 1], color="0.3", linewidth=0.8)
    _compress(ax)
    return _finish(ax, "normal quantile", "residual / robust scale")


def path(path: Fits, ax: Axes | None = None) -> Axes:
    """Each coefficient along a path or across quantiles. The ten largest are named."""
    _require(path, Fits, "lf.path or lf.quantiles")
    ax = _axes(ax)
    along, largest = _abscissa(ax, path), np.argsort(-np.abs(path.coef).max(axis=0))[:10]
    for j, name in enumerate(column_labels(path.fits[0].names, path.coef.shape[1])):
        style = {"label": _text(name)} if j in largest else {"color": "0.8", "linewidth": 0.7, "zorder": 1}
        ax.plot(along, path.coef[:, j], **style)
    return _finish(ax, path.columns[0], "coefficient")


def tuning(tuning: Tuning, ax: Axes | None = None) -> Axes:
    """The held-out error of each candidate, with one standard error either side."""
    _require(tuning, Tuning, "lf.tune")
    ax = _axes(ax)
    along, error, se = _abscissa(ax, tuning), tuning["error"], tuning["error_se"]
    ax.fill_between(along, error - se, error + se, alpha=0.2, linewidth=0)
    ax.plot(along, error, ".-")
    ax.plot(
        along[tuning.best],
        error[tuning.best],
        "o",
        color="C3",
        label=f"best: {_text(_label(tuning[tuning.best][tuning.columns[0]]))}",
    )
    return _finish(ax, tuning.columns[0], "held-out error")


def comparison(table: Table, ax: Axes | None = None) -> Axes:
    """From `compare`: each solver's time and the gap of its own answer; or each model's held-out error."""
    _require(table, Table, "lf.compare")
    ax, rows = _axes(ax), list(table)
    if isinstance(table, Fits):
        labels = [_label(row[table.columns[0]]) for row in rows]
        ax.barh(range(len(rows)), table["error"], xerr=table["error_se"])
    else:
        both = len({row["reduced"] for row in rows}) > 1
        labels = [row["solver"] + both * (", reduced" if row["reduced"] else ", whole") for row in rows]
        colours = ["0.7" if row["status"] != "optimal" else "C1" if row["reduced"] else "C0" for row in rows]
        bars = ax.barh(range(len(rows)), table["seconds"], color=colours, log=True)
        ax.bar_label(
            bars,
            [f"own gap {row['own_gap']:.0e}" if row["status"] == "optimal" else row["status"] for row in rows],
            padding=3,
            fontsize="small",
        )
        ax.set_xlim(table["seconds"].min() / 3, table["seconds"].max() * 12)
    ax.set_yticks(range(len(rows)), map(_text, labels))
    ax.yaxis.set_inverted(True)
    return _finish(ax, "held-out error" if isinstance(table, Fits) else "seconds", "")


def _require(value: Any, kind: type, source: str) -> None:
    if not isinstance(value, kind):
        raise InputError(f"This plot cannot draw a {type(value).__name__}. Give it the result of {source}.")


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _text(label: Any) -> str:
    """Matplotlib reads $…$ as mathematics, and hides a legend entry that starts with an underscore."""
    text = str(label).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _label(value: Any) -> str:
    return (
        f"{value:.3g}"
        if isinstance(value, float)
        else re.sub(r"\d+\.\d{4,}", lambda number: f"{float(number[0]):.3g}", str(value))
    )


def _finish(ax: Axes, x: str, y: str) -> Axes:
    ax.set(xlabel=_text(x), ylabel=y)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax


def _flagging(fit: Fit) -> Fit:
    """The fit whose residuals mark the outliers."""
    if fit.coef.ndim > 1:
        raise InputError("This plot takes a fit of one output. Fit one column of y, or draw fit.residuals yourself.")
    return getattr(fit, "reweighted", fit)


def _scale(fit: Fit, r: Array) -> float:
    scale = getattr(fit, "threshold", 0.0) / CUTOFF or np.median(np.abs(r)) / NORMAL_MAD
    return float(max(scale, 1e-12 * np.abs(r).max()) or 1.0)


def _outliers(fit: Fit, r: Array) -> Array:
    return np.abs(r) > CUTOFF * _scale(fit, r)


def _scatter(ax: Axes, x: Array, y: Array, outliers: Array) -> None:
    styles: list[dict[str, Any]] = [
        {"color": "0.55", "marker": "."},
        {"color": "C3", "marker": "x", "linewidths": 1, "label": "outlier"},
    ]
    for mask, style in zip((~outliers, outliers), styles, strict=True):
        if len(index := np.flatnonzero(mask)):
            index = index[:: -(-len(index) // MOST_POINTS)]
            ax.scatter(x[index], y[index], s=28 if len(x) < 1000 else 8, **style)


def _compress(ax: Axes) -> None:
    ax.set_yscale("symlog", linthresh=3, linscale=1.5)
    ax.autoscale_view()
    low, high = ax.get_ylim()
    decades = 10.0 ** np.arange(1, 17, 1 if max(-low, high) < 1e5 else 3)
    ticks = [tick for tick in (*-decades[::-1], -CUTOFF, 0, CUTOFF, *decades) if low <= tick <= high]
    ax.set_yticks(ticks, [f"{tick:g}" for tick in ticks])


def _abscissa(ax: Axes, table: Table) -> Array:
    """Where each row goes: at its first column's value if that is a number, on a log axis if they are spaced so."""
    values = table[table.columns[0]]
    if values.dtype == object:
        ax.set_xticks(range(len(values)), map(_text, values), rotation=30, ha="right")
        return np.arange(len(values))
    if values.min() > 0 and len(values) > 2 and np.median(values) < 0.3 * values.max():
        ax.set_xscale("log")
    return values
