"""Solvers on a suite of problems, with the summaries that papers report."""

import os
import platform
from collections.abc import Mapping
from contextlib import closing
from importlib.metadata import distributions
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from lossform.data.numbers import require_count, require_number
from lossform.errors import InputError
from lossform.progress import progress
from lossform.solvers import dispatch
from lossform.study.comparison import Comparison, contest, read_task
from lossform.study.contestants import read_contestants
from lossform.study.worker import Worker
from lossform.table import Table, columns_of

PACKAGES = {"lossform", "cvxpy", "numpy", "scipy", "scikit-learn", "highspy"}  # and any that is named as a solver is
SOLVED = ("optimal", "stationary", "unchecked")


class Benchmark(Comparison):
    """One row for each problem and solver, with the columns of `compare`.

    Attributes:
        summary: For each solver, the share of the problems that it solved, and its shifted geometric mean time, also
            over the best solver's. A problem that it did not solve counts as the time limit.
        environment: The versions, the processor and the thread counts.
    """

    def __init__(self, lines: list[dict[str, Any]], notes: list[str], tol: float, limit: float, shift: float) -> None:
        super().__init__(columns_of(lines), notes=notes)
        self.environment, solvers = _environment(), self["solver"]
        is_solved = np.isin(self["status"], SOLVED)
        seconds, labels = np.where(is_solved, self["seconds"], limit), list(dict.fromkeys(solvers))
        means = np.array([np.expm1(np.log1p(seconds[solvers == label] / shift).mean()) * shift for label in labels])
        self.summary = Table(
            {
                "solver": labels,
                "solved": [is_solved[solvers == label].mean() for label in labels],
                "shifted_mean_seconds": means,
                "relative": means / means.min(),
            },
            f"Success rate at tol = {tol:g}, and geometric mean time with a shift of {shift:g} s",
            [", ".join(f"{name} {value}" for name, value in self.environment.items())],
        )

    def _shown(self) -> dict[str, list[Any]]:
        brief = ("problem", "solver", "status", "own_status", "excess", "gap", "seconds", "spread")
        return {name: values for name, values in super()._shown().items() if name in brief}

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.summary!r}"

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.summary._repr_html_()


def benchmark(
    problems: Mapping[Any, tuple[Any, ...]],
    solvers: Any = None,
    repeats: int = 3,
    time_limit: float = 30,
    *,
    tol: float = 1e-4,
    shift: float = 10,
) -> Benchmark:
    """Run `compare` on each problem.

    Args:
        problems: A label for each `(model, X, y)`.
        solvers: As for `compare`. Each named one gets the problem as written.
        repeats: Timed runs, after one that warms up.
        time_limit: Seconds for each run.
        tol: The largest `gap` and `violation` at which a problem counts as solved.
        shift: Seconds, added to each time in the geometric mean so that the shortest do not decide it.
    """
    if not (
        isinstance(problems, Mapping)
        and problems
        and all(isinstance(one, tuple | list) and len(one) == 3 for one in problems.values())
    ):
        raise InputError('problems must be a dict of labels and (model, X, y), such as {"small": (model, X, y)}.')
    limit, shift = require_number(time_limit, "time_limit"), require_number(shift, "shift")
    contestants, repeats = read_contestants(solvers, None, None), require_count(repeats, "repeats", 1)
    tasks = {label: read_task(model, X, y, None, tol, limit) for label, (model, X, y) in problems.items()}
    lines, notes = [], []
    with closing(Worker()) as worker, progress(None, "benchmark", len(tasks) * len(contestants)) as bar:
        for label, task in tasks.items():
            found, remarks = contest(task, contestants, repeats, worker, bar)
            lines += [{"problem": label, "rows": task.rows.n, "columns": task.rows.p, **line} for line in found]
            notes += [f"{label}, {remark}" for remark in remarks]
    return Benchmark(lines, notes, tol, limit, shift)


def _environment() -> dict[str, Any]:
    wanted = PACKAGES | set(dispatch.installed())
    versions = {found.name.lower(): found.version for found in distributions() if (found.name or "").lower() in wanted}
    threads = {f"{pool['internal_api']} threads": pool["num_threads"] for pool in threadpool_info()}
    machine = {"processor": platform.processor() or platform.machine(), "cores": os.cpu_count()}
    return {"Python": platform.python_version(), **dict(sorted(versions.items())), **machine, **threads}
