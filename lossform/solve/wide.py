"""Many columns. A sparse penalty needs only a working set of them; a ridge needs only their row space."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg

from lossform.data.arrays import Array, dense, require_memory
from lossform.data.rows import Rows
from lossform.data.survey import survey
from lossform.data.threads import own_threads
from lossform.errors import NotConverged
from lossform.result import Fit
from lossform.solve.driver import find, solve
from lossform.solve.report import duals_by_name, report
from lossform.solve.request import Settings
from lossform.terms.constraints import Bounds
from lossform.terms.declaration import Declaration, Terms
from lossform.terms.penalties import Penalty, Ridge
from lossform.terms.symbols import Symbols

WIDE = 150  # columns


def solve_wide(terms: Terms, m: Symbols, rows: Rows, settings: Settings, start: Array | None) -> Fit | None:
    """The fit, or None if the model needs all its columns at once."""
    if rows.p <= WIDE or rows.lazy or not settings.reduce:
        return None
    parts, none = terms.penalty.parts if terms.penalty else (), np.arange(0)
    if any(term.on_columns(m, none) is None for _, term in parts) or sum(term.by_groups for _, term in parts) > 1:
        return None
    if any(type(term).unresisted is not Penalty.unresisted for _, term in parts) or (
        terms.constraints and rows.p > rows.n
    ):
        return _by_working_set(terms, m, rows, settings, start)
    return _in_row_space(terms, m, rows, settings) if rows.p > 2 * rows.n and not terms.constraints else None


@np.errstate(all="ignore")
def _by_working_set(terms: Terms, m: Symbols, rows: Rows, settings: Settings, start: Array | None) -> Fit | None:
    """Fit some columns. Of the others, add those whose gradient the penalty cannot hold at 0. Repeat."""
    structure = terms.loss.at_scale(np.inf).structure(m.n)
    boxes = [function.ends(m) if isinstance(function, Bounds) else None for _, function in terms.constraints]
    if structure is None or structure.smooth_peaks or None in boxes:
        return None
    ends = [(sign, end) for box in boxes for sign, end in zip((-1, 1), box or (), strict=True) if end is not None]
    X, y, w, _ = block = rows.whole
    parts = sorted(
        terms.penalty.parts if terms.penalty else (), key=lambda part: part[1].by_groups
    )  # exact in this order
    # The mean size of each column, from a few rows of a dense X. It only scales the tolerance.
    size = (
        np.abs(X[:: max(m.n // 20, 1)] - X[0] * terms.intercept).mean(axis=0)
        if isinstance(X, np.ndarray)
        else abs(X).mean(axis=0)
    )
    size[size == 0] = size[size > 0].min(initial=1.0) / m.n

    def excess(slopes: Array, coef: Array) -> tuple[Array, list[Array]]:
        """The force on each column that nothing resists, relative to its size; and what each bound resists."""
        force, blocked = X.T.dot(slopes - slopes.mean() * terms.intercept), []
        if not np.isfinite(force.sum()):
            rows.check()
        for sign, end in ends:
            blocked.append(np.where(end == 0, np.maximum(sign * force, 0.0), 0.0))
            force = force - sign * blocked[-1]
        force[coef != 0] = 1e150  # a group with any member in play resists nothing more
        for k, term in parts:
            force = k * term.unresisted(m, force / k)
        return np.abs(force) / (size * np.abs(slopes).sum() + 1e-300), blocked

    theta = np.zeros(m.p + 1) if start is None else start.copy()
    theta[0] = np.median(y) * terms.intercept if start is None else theta[0]
    r = block.residuals(theta)
    first = terms.loss.at_scale(np.median(np.abs(r)) or np.inf).structure(m.n) or structure
    slopes = block.weigh(first.derivatives(r, 1e-300)[0] + first.peak * r)
    chosen = theta[1:] != 0
    forced = np.any([sign * end < 0 for sign, end in ends], axis=0) if ends else False  # 0 is out of bounds
    score, rough = excess(slopes, theta[1:])[0], settings.is_native and start is None
    for round_ in range(1000):
        chosen = (theta[1:] != 0 if round_ < 12 else chosen) | forced
        score[chosen] = 0.0
        count = min(max(np.count_nonzero(chosen), 40), np.count_nonzero(score))
        chosen[np.argsort(-score)[: count or int(not chosen.any())]] = True
        columns = np.flatnonzero(chosen)
        declared = Declaration.of(_on_columns(terms, m, columns), Symbols(m.n, len(columns), None, terms.intercept))
        kept = np.append(0, columns + 1)
        try:
            with own_threads(len(columns)):
                found = survey(Rows(X[:, columns], y, w), terms.intercept)
                how = settings._replace(tol=max(settings.tol, 1e-3)) if rough else settings
                outcome = find(declared, found, how, theta[kept] if theta[1:].any() else None)
        except NotConverged as error:
            raise NotConverged(str(error), error.fit and _spread(error.fit, m, columns)) from None
        view, fit = outcome.view, report(outcome)
        theta[1:], theta[kept] = 0.0, np.append(fit.intercept, fit.coef)
        score, blocked = excess(view.slopes(fit.residuals), theta[1:])
        score[chosen] = 0.0
        if fit.status != "optimal" or (score.max() <= settings.tol and view.gap <= settings.tol):
            break
        rough = rough and int(np.count_nonzero(score)) > len(columns) / 10
    for dual, inside in zip(blocked, fit.duals, strict=True):
        dual[columns] = inside
    names = [name for (name, _), box in zip(terms.constraints, boxes, strict=True) for name in _names(name, box)]
    return replace(_spread(fit, m, columns), gap=max(view.gap, float(score.max())), duals=duals_by_name(names, blocked))


def _names(name: Any, box: Any) -> list[Any]:
    count = sum(end is not None for end in box)
    return [name] * count if name is None or count == 1 else [f"{name}[{i}]" for i in range(count)]


def _on_columns(terms: Terms, m: Symbols, columns: Array) -> Terms:
    require_memory(12 * len(columns) ** 2, f"A fit with {len(columns):,} active columns", "Use a stronger penalty.")
    parts = tuple((k, term.on_columns(m, columns)) for k, term in (terms.penalty.parts if terms.penalty else ()))
    bounds = (Bounds(*(None if end is None else end[columns] for end in box.ends(m))) for _, box in terms.constraints)
    return terms._replace(
        penalty=Penalty.summing(parts) if parts else None, constraints=tuple((None, box) for box in bounds)
    )


def _spread(fit: Fit, m: Symbols, columns: Array) -> Fit:
    coef = np.zeros(m.p)
    coef[columns] = fit.coef
    return replace(fit, coef=coef, names=m.names, unidentified=m.labels(columns[list(fit.unidentified)]))


def _in_row_space(terms: Terms, m: Symbols, rows: Rows, settings: Settings) -> Fit | None:
    """With coef = Q·γ/√α for an orthonormal basis Q of the rows of X/√α, the ridge is ½‖γ‖², and γ has n entries."""
    alphas = sum((k * term.stiffness(m) for k, term in (terms.penalty.parts if terms.penalty else ())), np.zeros(m.p))
    if terms.penalty and not alphas.all():
        return None
    require_memory(
        4 * m.n * m.p + 12 * m.n**2,
        f"A fit to {m.n:,} rows of {m.p:,} columns",
        "Use a Lasso penalty, or fewer rows.",
    )
    X, y, w, _ = rows.check().whole
    X = dense(X)
    centre = X[0 if w is None else w.argmax()] * terms.intercept
    X = X - centre
    scale = np.sqrt(alphas) if terms.penalty else np.abs(X).max(axis=0) + ~X.any(axis=0)
    X /= scale
    order = np.argsort(-np.abs(X).max(axis=0))  # with pivoting, this keeps small columns accurate beside large ones
    Q, R, pivots = linalg.qr(X[:, order].T, mode="economic", pivoting=True)
    design = R.T[pivots.argsort()]
    inner = terms._replace(penalty=Ridge(1.0) if terms.penalty else None)
    with own_threads(m.n):
        fit = solve(
            Declaration.of(inner, Symbols(m.n, m.n, None, terms.intercept)),
            survey(Rows(design, y, w), terms.intercept),
            settings,
        )
    coef = (Q @ fit.coef)[order.argsort()] / scale
    open_columns = np.arange(0 if terms.penalty else m.p)
    return replace(
        fit,
        coef=coef,
        intercept=fit.intercept - centre @ coef,
        names=m.names,
        unidentified=m.labels(open_columns),
    )
