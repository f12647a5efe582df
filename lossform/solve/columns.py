"""Many columns, most of whose coefficients are 0: fit a working set of them, and check the others."""

from dataclasses import replace
from typing import Any

import numpy as np

from lossform.data.arrays import Array, require_memory
from lossform.data.rows import Block, Rows
from lossform.data.survey import survey
from lossform.data.threads import own_threads
from lossform.errors import NotConverged
from lossform.result import Fit
from lossform.solve.balance import balanced
from lossform.solve.descent import Holds, can_descend, descend
from lossform.solve.driver import find
from lossform.solve.report import Outcome, duals_by_name, report
from lossform.solve.request import Settings
from lossform.solve.view import View
from lossform.terms.constraints import Bounds
from lossform.terms.declaration import Declaration, Terms, names_of_parts
from lossform.terms.penalties import Penalty
from lossform.terms.structure import Structure
from lossform.terms.symbols import Symbols


def suits_working_set(terms: Terms, m: Symbols) -> bool:
    """Whether something holds coefficients at 0, and no term ties the working set to the other columns."""
    penalties = [term for _, term in terms.penalties]
    if not (any(term.sparse for term in penalties) or (terms.constraints and m.p > m.n)):
        return False
    if any(term.on_columns(m, np.arange(0)) is None for term in penalties) or sum(t.by_groups for t in penalties) > 1:
        return False
    structure = terms.loss.at_scale(np.inf).structure(m.n)
    return bool(structure and not structure.smooth_peaks) and all(isinstance(f, Bounds) for _, f in terms.constraints)


class WorkingSet:
    def __init__(self, terms: Terms, m: Symbols, rows: Rows) -> None:
        self.terms, self.m, self.rows = terms, m, rows
        self.boxes = [box.ends(m) for _, box in terms.constraints]
        ends = [(sign, end) for box in self.boxes for sign, end in zip((-1, 1), box, strict=True) if end is not None]
        self.holds = Holds(m, terms.penalties, ends)
        self.forced = np.any([np.zeros(m.p, dtype=bool), *(sign * end < 0 for sign, end in ends)], axis=0)
        # The mean size of each column, from a few rows of a dense X. It only scales the tolerance.
        X = rows.whole.X
        size = abs(X[:: max(m.n // 20, 1)] - X[0] * terms.intercept if isinstance(X, np.ndarray) else X).mean(axis=0)
        self.size = np.where(size > 0, size, size[size > 0].min(initial=1.0) / m.n)

    @np.errstate(all="ignore")
    def solve(self, settings: Settings, start: Array | None) -> Fit:
        """Fit some columns. Of the others, add those whose gradient nothing can hold at 0. Repeat."""
        middle = np.median(self.rows.whole.y) * self.terms.intercept
        theta = np.append(middle, np.zeros(self.m.p)) if start is None else start.copy()
        structure = self.terms.loss.at_scale(np.inf).structure(self.m.n)
        excess, rough = self._first_excess(theta), settings.is_native and start is None
        if settings.is_native and structure and can_descend(structure) and not self.terms.loss.needs_scale:
            (theta, excess), rough = self._descend(structure, theta, excess, settings), False
        chosen, rounds = self.forced, 0
        while True:
            # Columns at 0 leave only in the first rounds, so the set ends up growing and the loop ends.
            leave = rounds < (3 if self.terms.loss.needs_scale else 12)  # an open scale can jump as they do
            chosen, rounds = self._with_newcomers(theta[1:] != 0 if leave else chosen, excess), rounds + 1
            columns = np.flatnonzero(chosen)
            outcome = self._fit(columns, theta, settings._replace(tol=max(settings.tol, 1e-3)) if rough else settings)
            view, fit = outcome.view, self._spread(report(outcome), columns)
            theta = fit.theta
            excess, blocked = self._check(view, fit, settings.tol)
            gap = max(view.gap, float(excess[~chosen].max(initial=0.0)))
            if fit.status != "optimal" or (gap <= settings.tol and not (rough and self.terms.loss.needs_scale)):
                return replace(fit, gap=gap, duals=self._duals(blocked, fit.duals, columns))
            rough = rough and int(np.count_nonzero(excess[~chosen])) > len(columns) / 10

    def _check(self, view: View, fit: Fit, tol: float) -> tuple[Array, list[Array]]:
        slopes, noise = view.slopes(fit.residuals), view.folded.curvature * view.gauge.noise
        rounding = noise * self.rows.weight / tol
        if self.terms.penalty and rounding > np.abs(slopes).sum():  # it would hide the penalty's choice of columns
            slopes = slopes * (np.abs(slopes) > 100 * noise * self.rows.whole.weights)
            slopes, rounding = balanced(view.task, view.x, view.duals.side, slopes), 0.0
        return self._excess(slopes, fit.coef, rounding)

    def _with_newcomers(self, chosen: Array, excess: Array) -> Array:
        """These columns, those that a bound keeps from 0, and up to as many again of the ones most pulled on."""
        chosen = chosen | self.forced
        excess = np.where(chosen, 0.0, excess)
        count = min(max(int(chosen.sum()), 40), int(np.count_nonzero(excess))) or int(not chosen.any())
        chosen[np.argsort(-excess)[:count]] = True
        return chosen

    def _descend(self, structure: Structure, theta: Array, excess: Array, settings: Settings) -> tuple[Array, Array]:
        """Find nearly the right columns without a factorisation. Returns a rough θ, and the excess there."""
        X, y, w, _ = block = self.rows.whole
        tol = 1e-2
        for _ in range(30):
            columns = np.flatnonzero(self._with_newcomers(theta[1:] != 0, excess))
            place, some = np.append(0, columns + 1), Block(X[:, columns], y, w, 0)
            found, theta = theta[place], np.zeros(len(theta))
            theta[place] = descend(some, structure, self.holds.on_columns(columns), found, tol)
            slopes = block.weigh(structure.derivatives(some.residuals(theta[place]), 0.0)[0])
            excess = self._excess(slopes, theta[1:], 0.0)[0]
            wanting = np.count_nonzero(np.delete(excess, columns))
            # More columns in play than rows can fit exactly, which these steps approach only slowly.
            if (tol < 1e-2 and not wanting) or np.count_nonzero(theta) > 1.5 * self.m.n or settings.seconds_left < 0:
                break
            tol = 1e-2 if wanting > len(columns) / 10 else 1e-4
        return theta, excess

    def _first_excess(self, theta: Array) -> Array:
        block, loss = self.rows.whole, self.terms.loss
        r = block.residuals(theta)
        structure = loss.at_scale(np.median(np.abs(r)) or np.inf).structure(self.m.n)
        assert structure is not None
        return self._excess(block.weigh(structure.derivatives(r, 1e-300)[0] + structure.peak * r), theta[1:], 0.0)[0]

    def _excess(self, slopes: Array, coef: Array, rounding: float) -> tuple[Array, list[Array]]:
        """The force on each column that nothing resists, relative to its size; and what each bound resists."""
        force, blocked = self.rows.whole.X.T.dot(slopes - slopes.mean() * self.terms.intercept), []
        if not np.isfinite(force.sum()):
            self.rows.check()
        for sign, end in self.holds.ends:
            blocked.append(np.where(end == 0, np.maximum(sign * force, 0.0), 0.0))
            force = force - sign * blocked[-1]
        force[coef != 0] = 1e150  # a group with any member in play resists nothing more
        left = np.abs(self.holds.unresisted(force))
        return left / (self.size * (np.abs(slopes).sum() + rounding) + 1e-300), blocked

    def _fit(self, columns: Array, theta: Array, settings: Settings) -> Outcome:
        terms, (X, y, w, _) = self.terms, self.rows.whole
        require_memory(12 * len(columns) ** 2, f"A fit with {len(columns):,} active columns", "Use a stronger penalty.")
        m, parts, _ = self.holds.on_columns(columns)
        bounds = tuple((None, Bounds(*(None if end is None else end[columns] for end in box))) for box in self.boxes)
        terms = terms._replace(penalty=Penalty.summing(parts) if parts else None, constraints=bounds)
        declared = Declaration.of(terms, m)
        start = theta[np.append(0, columns + 1)] if theta[1:].any() else None
        try:
            with own_threads(len(columns)):
                return find(declared, survey(Rows(X[:, columns], y, w), terms.intercept), settings, start)
        except NotConverged as error:
            raise NotConverged(str(error), error.fit and self._spread(error.fit, columns)) from None

    def _spread(self, fit: Fit, columns: Array) -> Fit:
        coef = np.zeros(self.m.p)
        coef[columns] = fit.coef
        return replace(fit, coef=coef, names=self.m.names, unidentified=self.m.labels(columns[list(fit.unidentified)]))

    def _duals(self, blocked: list[Array], inside: list[Array], columns: Array) -> Any:
        for dual, known in zip(blocked, inside, strict=False):
            dual[columns] = known
        names = []
        for (name, _), box in zip(self.terms.constraints, self.boxes, strict=True):
            names += names_of_parts(name, sum(end is not None for end in box))
        return duals_by_name(names, blocked)
