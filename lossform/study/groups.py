"""One model fitted to each group of the rows."""

from dataclasses import replace
from time import perf_counter
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.calls import takes_formula
from lossform.data.arrays import Array
from lossform.data.inputs import read_labels, read_rows, require_same_index, require_some_weight
from lossform.data.lazy import is_lazy
from lossform.data.rows import Rows, require_finite
from lossform.engine.many import fit_groups
from lossform.engine.problem import Problem
from lossform.errors import Infeasible, InputError, LossformError, NotConverged, Unbounded
from lossform.families import single
from lossform.model import Model, read_options, require_model, timed
from lossform.progress import progress
from lossform.result import Fit, Source, column_labels, rows_used
from lossform.study.paths import Fits
from lossform.terms.declaration import Terms
from lossform.terms.losses import ResponseLoss, WithForm, added
from lossform.terms.reading import loss_parts
from lossform.terms.symbols import Symbols
from lossform.terms.trees import reapplied

MOST_NOTES = 10
STATUSES = {InputError: "refused", Infeasible: "infeasible", Unbounded: "unbounded", NotConverged: "not_converged"}


class GroupFits(Fits):
    def aligned(self, kept: Array, groups: Any = None) -> "GroupFits":
        """Each fit's residuals have a place for each row of its group."""
        places = groups.groupby(groups, observed=True).indices
        self.fits = tuple(
            fit and fit.aligned(kept[places[label]])
            for label, fit in zip(self._columns["group"], self.fits, strict=True)
        )
        self.notes += (rows_used(int(kept.sum()), int(np.count_nonzero(~kept))),)
        return self


@takes_formula
def by_group(
    model: Model, X: Any, y: Any = None, groups: Any = None, *, data: Any = None, weights: Any = None, **how: Any
) -> Fits:
    """One row for each group, in sorted order. `how` is as for `Model.fit`; a `time_limit` is for each group.

    A group that cannot be fitted has NaN for its coefficients and None in `.fits`, and its row gives the reason.

    Args:
        groups: One label per row; under a formula, a column's name will do.
    """
    started, options, terms = perf_counter(), read_options(**how), require_model(model).terms
    if any(map(is_lazy, (X, y, weights, groups))):
        raise InputError("by_group needs all the rows at once. Call compute() on the data.")
    rows = read_rows(X, y, weights)
    require_same_index({"X": X, "y": y, "groups": groups})
    labels, member = read_labels(groups, rows.n, "groups")
    sizes = np.bincount(member)
    members = np.split(member.argsort(kind="stable"), sizes.cumsum()[:-1])
    shared = _for_any_size(terms, rows)
    fits: list[Fit | None] = [None] * len(labels)
    failures: dict[int, LossformError] = {}
    with progress(None, "groups", len(labels)) as bar:
        for i, fit in fit_groups(shared, rows, members, options) if shared else ():
            fits[i] = fit
            bar.update()
        share = (perf_counter() - started) / len(labels)
        for i, index in enumerate(members):
            if fits[i] is not None:
                source = Source(terms, None if rows.w is None else rows.w[index])
                vars(fits[i]).update(seconds=share, source=source)  # a copy would cost as much as the fit
                continue
            try:
                fits[i] = _fit_alone(terms, shared, rows, index, how)
            except LossformError as error:
                failures[i] = error
            bar.update()
    if len(failures) == len(labels) and all(isinstance(error, InputError) for error in failures.values()):
        raise failures[0]
    status = [fit.status if fit else STATUSES[type(failures[i])] for i, fit in enumerate(fits)]
    reasons = {"reason": [str(failures.get(i, "")) for i in range(len(labels))]} if failures else {}
    notes = [
        f"In group {label}, the data does not determine {', '.join(map(str, fit.unidentified))}."
        for label, fit in zip(labels, fits, strict=True)
        if fit and fit.unidentified
    ]
    notes[MOST_NOTES:] = [f"The same holds for {len(notes) - MOST_NOTES} more groups."] if notes[MOST_NOTES:] else []
    return GroupFits(
        {"group": labels},
        fits,
        notes,
        extra={"rows": sizes, "status": status},
        names=column_labels(rows.names, rows.p),
        after=reasons,
    )


def _for_any_size(terms: Terms, rows: Rows) -> Problem | None:
    """The model with its functions called once for all groups; None if some term depends on the rows."""
    is_standardized = any(getattr(term, "standardize", False) for _, term in terms.penalties)
    if isinstance(terms.loss, ResponseLoss) or not terms.loss.is_convex or is_standardized:
        return None
    problem = Problem.of(terms, rows)
    declared, r = problem.declared, cp.Variable(rows.n + 1)
    if _reads_rows(terms, problem.m) or declared.coupling_term():
        return None
    if declared.loss.is_built_in:
        return problem
    form, other = declared.row_loss, None if declared.loss.needs_scale else declared.loss.structure(r.size)
    probes = np.geomspace(1e-9, 1e9, 19) * np.cos(np.arange(19))
    with np.errstate(all="ignore"):
        if not (
            form
            and other
            and form.is_sum
            and not form.offset
            and np.array_equal(form.values(probes), other.values(probes))
        ):
            return None  # as with cp.mean
    by_row = added([k * part for k, _, part in loss_parts(declared.loss.declared(r), r)])
    loss = WithForm(declared.loss, form, lambda tags, residuals: reapplied(by_row, r, residuals))
    return problem.with_declaration(replace(declared, loss=loss))


def _reads_rows(terms: Terms, m: Symbols) -> bool:
    """Whether a penalty or a constraint asks for `m.residuals`, if only for their number."""
    fresh = replace(m)
    for _, function in (*terms.penalties, *terms.constraints):
        if not getattr(function, "is_built_in", False):
            function(fresh)
    return "residuals" in vars(fresh)


def _fit_alone(terms: Terms, shared: Problem | None, rows: Rows, index: Array, how: dict[str, Any]) -> Fit:
    started, group = perf_counter(), rows.take(index)
    require_finite(group.X, "X", rows.names, index)
    require_finite(group.y, "y", rows=index)
    require_some_weight(group.weight)
    problem = shared.with_rows(group) if shared and shared.m.is_dense else Problem.of(terms, group)
    return timed(single.fit(problem, read_options(**how)), started)
