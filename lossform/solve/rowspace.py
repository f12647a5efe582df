"""Many more columns than rows, with a ridge or no penalty: the solution lies in the space of the rows."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from lossform.data.arrays import Array, dense, require_memory
from lossform.data.rows import Rows
from lossform.data.survey import survey
from lossform.data.threads import own_threads
from lossform.result import Fit
from lossform.solve.driver import solve
from lossform.solve.request import Settings
from lossform.terms.declaration import Declaration, Terms
from lossform.terms.penalties import Ridge
from lossform.terms.symbols import Symbols


def suits_row_space(terms: Terms, m: Symbols) -> bool:
    only_ridges = all(term.stiffness(m) is not None for _, term in terms.penalties)
    return (
        m.p > 2 * m.n and not terms.constraints and only_ridges and bool(_alphas(terms, m).all() or not terms.penalty)
    )


def solve_in_row_space(terms: Terms, m: Symbols, rows: Rows, settings: Settings) -> Fit:
    """With coef = Q·γ/√α for an orthonormal basis Q of the rows of X/√α, the ridge is ½‖γ‖², and γ has n entries."""
    what = f"A fit to {m.n:,} rows of {m.p:,} columns"
    require_memory(4 * m.n * m.p + 12 * m.n**2, what, "Use a Lasso penalty, or fewer rows.")
    X, y, w, _ = rows.check().whole
    X = dense(X)
    centre = X[0 if w is None else w.argmax()] * terms.intercept
    X = X - centre
    scale = np.sqrt(_alphas(terms, m)) if terms.penalty else np.abs(X).max(axis=0) + ~X.any(axis=0)
    X /= scale
    order = np.argsort(-np.abs(X).max(axis=0))  # with pivoting, this keeps small columns accurate beside large ones
    Q, R, pivots = linalg.qr(X[:, order].T, mode="economic", pivoting=True)
    inner = terms._replace(penalty=Ridge(1.0) if terms.penalty else None)
    declared = Declaration.of(inner, Symbols(m.n, m.n, None, terms.intercept))
    with own_threads(m.n):
        fit = solve(declared, survey(Rows(R.T[pivots.argsort()], y, w), terms.intercept), settings)
    coef = (Q @ fit.coef)[order.argsort()] / scale
    unidentified = m.labels(range(0 if terms.penalty else m.p))
    return replace(fit, coef=coef, intercept=fit.intercept - centre @ coef, names=m.names, unidentified=unidentified)


def _alphas(terms: Terms, m: Symbols) -> Array:
    return sum((k * term.stiffness(m) for k, term in terms.penalties), np.zeros(m.p))
