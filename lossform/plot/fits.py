"""Pictures of one fit: its curve, its residuals and its outliers."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from lossform.data.arrays import Array, dense
from lossform.data.formulas import Design, design_of, read_formula
from lossform.data.inputs import read_new, read_vector, require_same_index
from lossform.data.labels import column_number
from lossform.data.tables import clean_frame, read_columns
from lossform.errors import InputError
from lossform.plot.common import axes, finish, plain_text, require, short_label
from lossform.result import Fit, column_labels
from lossform.study.paths import Fits
from lossform.study.summary import Intervals
from lossform.subsets.halves import robust_distances
from lossform.subsets.inliers import CUTOFF
from lossform.terms.losses import NORMAL_MAD

GRID = 200  # points along a curve
MOST_NUMBERED = 8
MOST_POINTS = 5000  # of inliers and of outliers; more are thinned evenly


def fit(
    fits: Any,
    X: Any = None,
    y: Any = None,
    column: Any = None,
    ax: Axes | None = None,
    *,
    data: Any = None,
    at: Mapping[str, Any] = {},
) -> Axes:
    """The data against one column, by default the first, with the curve of each fit in a list, dict or table.

    Fits from a formula take its table, and are drawn against a raw variable. `Intervals` are drawn with their band.
    The first fit's outliers are marked. With several columns, the points are moved by that fit to where they
    would be with the others at their medians, or at their commonest levels, and the curves are drawn there.
    Under a formula, `at` gives other values for some of those.
    """
    ax, named = axes(ax), _named(fits)
    first = _fit_of(named[len(named) // 2 if isinstance(fits, Fits) else 0][1])
    design = design_of(_flagging(first).names)
    table = next((given for given in (data, y, X) if not isinstance(given, str | None)), None)
    cut = _along_column(first, X, y, column) if design is None else _along_variable(first, design, table, column, at)
    flagged = _outliers(first, cut.y - _flagging(first).predict(cut.rows))
    shown = first.predict(cut.moved) + cut.y - first.predict(cut.rows)
    _scatter(ax, cut.x, shown, np.zeros(len(shown), dtype=bool) if isinstance(fits, Fits) else flagged)
    for label, one in named:
        (line,) = ax.plot(cut.along, _fit_of(one).predict(cut.grid), "o" if cut.ticks else "-", label=plain_text(label))
        if isinstance(one, Intervals):
            draw = ax.vlines if cut.ticks else partial(ax.fill_between, alpha=0.25, linewidth=0)
            draw(cut.along, *one.band(cut.grid).T, color=line.get_color())
    if cut.ticks:
        ax.set_xticks(cut.along, map(plain_text, cut.ticks))
    return finish(ax, cut.x_label, plain_text(cut.y_label))


class Cut(NamedTuple):
    """The data along one variable."""

    rows: Any  # as `predict` takes them
    moved: Any  # the same, with the other variables at typical values
    grid: Any  # such rows, all along it
    x: Array
    along: Array
    y: Array
    x_label: str
    y_label: str
    ticks: Sequence[Any] = ()  # its levels, if it is a factor


def _named(fits: Any) -> list[tuple[str, Any]]:
    if isinstance(fits, Fits):
        label, pairs = fits.columns[0], zip(fits, fits.fits, strict=True)
        return [(f"{label} = {short_label(row[label])}", one) for row, one in pairs if one is not None]
    listed = [fits] if isinstance(fits, Fit | Intervals) else fits
    return list(listed.items()) if isinstance(listed, Mapping) else [(_name(_fit_of(one)), one) for one in listed]


def _name(fit: Fit) -> str:
    return getattr(fit, "method", None) or short_label(fit.loss)


def _fit_of(given: Any) -> Fit:
    require(fit := given.fit if isinstance(given, Intervals) else given, Fit, "a fit")
    return fit


def _along_column(fit: Fit, X: Any, y: Any, column: Any) -> Cut:
    require_same_index({"X": X, "y": y})
    p = len(fit.coef)
    X, j = dense(read_new(X, p, fit.names)), 0 if column is None else column_number(column, p, fit.names)
    along, typical = np.linspace(X[:, j].min(), X[:, j].max(), GRID), np.median(X, axis=0)
    moved, grid = (np.where(np.arange(p) == j, values[:, None], typical) for values in (X[:, j], along))
    y_label = "y" if p == 1 else "y, with the other columns at their medians"
    return Cut(X, moved, grid, X[:, j], along, read_vector(y, "y", len(X)), column_labels(fit.names, p)[j], y_label)


def _along_variable(fit: Fit, design: Design, table: Any, column: Any, at: Mapping[str, Any]) -> Cut:
    name = next(iter(design.variables), None) if column is None else str(column)
    if name not in design.variables:
        raise InputError(f"The formula has no variable {name!r}. Use one of {design.variables}.")
    y, kept = _response(design, table)
    rows = clean_frame(read_columns(table, design.variables, "The table"), kept, set(design.levels))
    typical = {
        other: rows[other].median()
        if rows[other].dtype == float and other not in design.levels
        else rows[other].mode()[0]
        for other in rows
    }
    typical |= at
    values, ticks = rows[name], sorted(design.levels.get(name, ()), key=str)
    if ticks:
        x = np.array([ticks.index(value) for value in values]) + np.random.default_rng(0).uniform(-0.2, 0.2, len(y))
        along, grid = np.arange(len(ticks)), typical | {name: ticks}
    else:
        x = values.to_numpy(dtype=float)
        along = np.linspace(x.min(), x.max(), GRID)
        grid = typical | {name: along}
    held = ", ".join(f"{other} = {short_label(value)}" for other, value in typical.items() if other != name)
    y_label = design.formula.partition("~")[0].strip() + (held and "\n" + textwrap.shorten(f"at {held}", 50))
    return Cut(rows, typical | {name: values}, grid, x, along, y, name, y_label, ticks)


def _response(design: Design, table: Any) -> tuple[Array, Array]:
    found = read_formula(design.formula, table, {}, design.context)
    return found.y[:, 0], found.kept


def outlier_map(fit: Fit, X: Any = None, y: Any = None, ax: Axes | None = None, *, data: Any = None) -> Axes:
    """Residuals in robust scales against the robust distance of each row's X (Rousseeuw and van Zomeren, 1990).

    Rows to the right are far out in X; those of them beyond the dotted levels would wreck a convex fit. The worst rows
    are numbered. Factors are left out of the distance. A fit from a formula takes its table.
    """
    require(fit, Fit, "a fit")
    ax, r = axes(ax), np.asarray(_flagging(fit).residuals)
    if design := design_of(fit.names):
        table = next(given for given in (data, y, X) if not isinstance(given, str | None))
        columns = read_columns(table, [name for name in design.variables if name not in design.levels], "The table")
        X = np.transpose([column.to_numpy(dtype=float, na_value=np.nan) for column in columns.values()] or [0 * r])
    else:
        X = dense(read_new(X, len(fit.coef), fit.names))
    if len(X) != len(r):
        raise InputError(f"The fit has {len(r)} rows but the data has {len(X)}. Give the data that it was fitted to.")
    numbers = np.flatnonzero(np.isfinite(r))
    (distances, cutoff), r = robust_distances(X[numbers]), r[numbers]
    scaled = r / _scale(fit, r)
    _scatter(ax, distances, scaled, _outliers(fit, r))
    ax.axvline(cutoff, color="0.3", linestyle=":", linewidth=0.8)
    _levels(ax)
    badness = np.maximum(np.abs(scaled) / CUTOFF, distances / cutoff)
    for i in np.argsort(-badness)[: min(MOST_NUMBERED, int(np.count_nonzero(badness > 1)))]:
        ax.annotate(str(numbers[i]), (distances[i], scaled[i]), (4, 3), textcoords="offset points", fontsize="x-small")
    return finish(ax, "robust distance of X", "residual / robust scale")


def residuals(fit: Fit, y: Any, ax: Axes | None = None) -> Axes:
    """Residuals in robust scales against fitted values; y is in the order of the fit, or is a formula's table.

    The axis is linear up to 3 and logarithmic beyond.
    """
    require(fit, Fit, "a fit")
    ax, r = axes(ax), np.asarray(_flagging(fit).residuals)
    is_table = design_of(fit.names) and (isinstance(y, Mapping) or np.ndim(y) == 2)
    fitted = _flagging(fit).predict(y) if is_table else read_vector(y, "y", len(r)) - r
    fitted, r = fitted[np.isfinite(r)], r[np.isfinite(r)]
    _scatter(ax, fitted, r / _scale(fit, r), _outliers(fit, r))
    _levels(ax)
    return finish(ax, "fitted value", "residual / robust scale")


def _levels(ax: Axes) -> None:
    for level, style in ((-CUTOFF, ":"), (0, "-"), (CUTOFF, ":")):
        ax.axhline(level, color="0.3", linestyle=style, linewidth=0.8)
    _compress(ax)


def quantile_plot(fit: Fit, ax: Axes | None = None) -> Axes:
    """Sorted residuals in robust scales against the quantiles of a normal distribution."""
    ax, r = axes(ax), np.sort(np.asarray(_flagging(fit).residuals))
    r = r[np.isfinite(r)]
    normal = ndtri((np.arange(len(r)) + 0.5) / len(r))
    _scatter(ax, normal, r / _scale(fit, r), _outliers(fit, r))
    ax.plot(normal[:: len(r) // 200 + 1], normal[:: len(r) // 200 + 1], color="0.3", linewidth=0.8)
    _compress(ax)
    return finish(ax, "normal quantile", "residual / robust scale")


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
