"""Pictures of paths, tuning and quantiles."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from lossform.data.arrays import Array
from lossform.data.labels import column_numbers
from lossform.errors import InputError
from lossform.plot.common import axes, finish, plain_text, require, short_label
from lossform.result import column_labels
from lossform.study.paths import Fits
from lossform.study.process import QuantileIntervals
from lossform.study.tuning import Tuning
from lossform.table import Table

MOST_PANELS = 24


def path(path: Fits, ax: Axes | None = None) -> Axes:
    """Each coefficient along a path or across quantiles. The ten largest are named."""
    require(path, Fits, "lf.path or lf.quantiles")
    ax = axes(ax)
    along, largest = _abscissa(ax, path), np.argsort(-np.abs(path.coef).max(axis=0))[:10]
    for j, name in enumerate(column_labels(path.fits[0].names, path.coef.shape[1])):
        style = {"label": plain_text(name)} if j in largest else {"color": "0.8", "linewidth": 0.7, "zorder": 1}
        ax.plot(along, path.coef[:, j], **style)
    return finish(ax, path.columns[0], "coefficient")


def tuning(tuning: Tuning, ax: Axes | None = None) -> Axes:
    """The held-out error of each candidate, with one standard error either side."""
    require(tuning, Tuning, "lf.tune")
    ax = axes(ax)
    along, error, se = _abscissa(ax, tuning), tuning["error"], tuning["error_se"]
    ax.fill_between(along, error - se, error + se, alpha=0.2, linewidth=0)
    ax.plot(along, error, ".-")
    ax.plot(
        along[tuning.best],
        error[tuning.best],
        "o",
        color="C3",
        label=f"best: {plain_text(short_label(tuning[tuning.best][tuning.columns[0]]))}",
    )
    return finish(ax, tuning.columns[0], "held-out error")


def coefficients(summary: QuantileIntervals, terms: Any = None) -> Array:
    """Each coefficient against τ with its band, one panel per coefficient. Returns the panels.

    Args:
        summary: From `lf.intervals` on the result of `lf.quantiles`.
        terms: Columns, or a formula's terms. By default, the intercept and all.
    """
    require(summary, QuantileIntervals, "lf.intervals(lf.quantiles(...), ...)")
    taus, summaries = list(summary.by_tau), list(summary.by_tau.values())
    fit = summaries[0].fit
    shown = (
        np.arange(len(fit.theta))
        if terms is None
        else 1 + np.atleast_1d(column_numbers(terms, len(fit.coef), fit.names))
    )
    if len(shown) > MOST_PANELS:
        raise InputError(f"{len(shown)} panels are too many to read. Choose up to {MOST_PANELS} with terms=.")
    estimates, lower, upper = (np.array([one[name] for one in summaries]) for name in ("estimate", "lower", "upper"))
    across = min(len(shown), 2 if len(shown) == 4 else 3)
    down = -(-len(shown) // across)
    figure = plt.figure(figsize=(3.4 * across, 2.6 * down), layout="constrained")
    for place, j in enumerate(shown, 1):
        ax = figure.add_subplot(down, across, place)
        ax.fill_between(taus, lower[:, j], upper[:, j], alpha=0.2, linewidth=0)
        ax.plot(taus, estimates[:, j], ".-")
        ax.set_ylim(ax.get_ylim())  # so that the line at 0 shows only if it is near
        ax.axhline(0, color="0.5", linewidth=0.8)
        ax.set_title(plain_text(summaries[0]["term"][j]), fontsize="medium")
        ax.set_xlabel("τ" if place > len(shown) - across else "")
    return np.array(figure.axes)


def _abscissa(ax: Axes, table: Table) -> Array:
    """Where each row goes: at its first column's value if that is a number, on a log axis if they are spaced so."""
    values = table[table.columns[0]]
    if values.dtype == object:
        ax.set_xticks(range(len(values)), map(plain_text, values), rotation=30, ha="right")
        return np.arange(len(values))
    if values.min() > 0 and len(values) > 2 and np.median(values) < 0.3 * values.max():
        ax.set_xscale("log")
    return values
