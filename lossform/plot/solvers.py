"""Pictures of solver comparisons."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from lossform.data.arrays import EPS
from lossform.plot.common import axes, finish, plain_text, require, short_label
from lossform.study.comparison import Comparison
from lossform.study.paths import Fits
from lossform.study.suite import SOLVED, Benchmark
from lossform.table import Table

MOST_TICKS = 8
COLOURS = {"plain": "C0", "scaled": "C2", "reduced": "C1"}


def comparison(table: Table, ax: Axes | None = None) -> Axes:
    """From `compare`: each solver's time and the gap of its own answer, in grey if that did not pass; or each
    model's held-out error."""
    require(table, Fits if isinstance(table, Fits) else Comparison, "lf.compare")
    ax, rows = axes(ax), list(table)
    if isinstance(table, Fits):
        labels = [short_label(row[table.columns[0]]) for row in rows]
        ax.barh(range(len(rows)), table["error"], xerr=table["error_se"])
    else:
        labels, seconds = [f"{row['solver']}, {row['form']}" for row in rows], table["seconds"]
        if isinstance(table, Benchmark):
            labels = [f"{row['problem']}: {label}" for row, label in zip(rows, labels, strict=True)]
        left = np.nanmin(seconds, initial=1.0) / 3
        colours = [COLOURS[row["form"]] if row["status"] in SOLVED else "0.7" for row in rows]
        bars = ax.barh(range(len(rows)), np.nan_to_num(seconds, nan=left), color=colours, log=True)
        ax.bar_label(bars, list(map(_accuracy, rows)), padding=3, fontsize="small")
        ax.set_xlim(left, np.nanmax(seconds, initial=left) * 12)
    ax.set_yticks(range(len(rows)), map(plain_text, labels))
    ax.yaxis.set_inverted(True)
    return finish(ax, "held-out error" if isinstance(table, Fits) else "seconds", "")


def _accuracy(row: dict[str, Any]) -> str:
    if row["status"] not in (*SOLVED, "not_converged") or np.isnan(row["gap"]):
        return row["status"]
    return (
        f"gap {row['gap']:.0e}"
        if row["form"] == "plain" or row["solver"] == "auto"
        else f"own gap {row['own_gap']:.0e}"
    )


def profile(table: Benchmark, ax: Axes | None = None) -> Axes:
    """Dolan and Moré's performance profile: the share of the problems that each solver solves within a factor of the
    fastest one's time."""
    require(table, Benchmark, "lf.benchmark")
    ax, solvers, problems = axes(ax), table["solver"], [row["problem"] for row in table]
    seconds = np.where(np.isin(table["status"], SOLVED), table["seconds"], np.inf)
    fastest = {
        problem: min(time for time, other in zip(seconds, problems, strict=True) if other == problem)
        for problem in problems
    }
    ratios = np.array(
        [time / fastest[problem] if time < np.inf else np.inf for time, problem in zip(seconds, problems, strict=True)]
    )
    end = 2 * ratios[np.isfinite(ratios)].max(initial=1.0)
    for label in dict.fromkeys(solvers):
        own = np.sort(ratios[solvers == label])
        factors = np.array([1.0, *own[np.isfinite(own)], end])
        ax.step(factors, own.searchsorted(factors, "right") / len(own), where="post", label=plain_text(label))
    ax.set(xscale="log", xlim=(0.9, end), ylim=(-0.02, 1.02))
    return finish(ax, "time over the fastest solver's", "share of the problems solved")


def scaling(table: Benchmark, size: str = "rows", ax: Axes | None = None) -> Axes:
    """Time against the problems' "rows" or "columns". A line joins each solver's geometric means at each size; a
    cross marks a run that did not solve its problem. Runs that failed or crashed are left out."""
    require(table, Benchmark, "lf.benchmark")
    ax, sizes, seconds, is_solved = axes(ax), table[size], table["seconds"], np.isin(table["status"], SOLVED)
    is_timed = np.isfinite(seconds) & ~np.isin(table["status"], ("failed", "crashed"))
    for label in dict.fromkeys(table["solver"]):
        own = (table["solver"] == label) & is_timed
        along = np.unique(sizes[own])
        means = [np.exp(np.log(seconds[own & (sizes == value)]).mean()) for value in along]
        (line,) = ax.plot(along, means, label=plain_text(label))
        for marker, chosen in ((".", own & is_solved), ("x", own & ~is_solved)):
            ax.scatter(sizes[chosen], seconds[chosen], marker=marker, color=line.get_color(), linewidths=1)
    if (is_timed & ~is_solved).any():
        ax.scatter([], [], marker="x", color="0.3", linewidths=1, label="not solved")
    ax.set(xscale="log", yscale="log")
    if len(ticks := np.unique(sizes)) <= MOST_TICKS:
        ax.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
        ax.set_xticks([], minor=True)
    return finish(ax, size, "seconds")


def accuracy(table: Table, measure: str = "gap", ax: Axes | None = None) -> Axes:
    """Each solver's "gap", "excess", "distance" or "violation" against its time, from `compare` with `tolerances`."""
    require(table, Comparison, "lf.compare")
    ax, labels = (
        axes(ax),
        np.array(
            [
                row["solver"] + ("" if row["form"] == "plain" or row["solver"] == "auto" else f", {row['form']}")
                for row in table
            ]
        ),
    )
    errors = np.maximum(np.abs(table[measure]), EPS)
    for label in dict.fromkeys(labels):
        ax.plot(table["seconds"][labels == label], errors[labels == label], "o-", label=plain_text(label))
    ax.set(xscale="log", yscale="log")
    return finish(ax, "seconds", "gap (relative KKT error)" if measure == "gap" else measure)
