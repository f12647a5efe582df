"""The route for many more columns than rows, with a ridge or no penalty: the solution lies in the space of the rows."""

from collections.abc import Iterator

import numpy as np
from scipy import linalg

from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import Array, dense, require_memory
from lossform.data.rows import Rows
from lossform.data.survey import Centred, survey
from lossform.data.threads import own_threads
from lossform.reductions.candidate import Candidate
from lossform.reductions.dense import SQUARE_MATRICES, dense_candidates
from lossform.reductions.wide import all_row_duals
from lossform.result import Effort
from lossform.solvers.interface import Options
from lossform.terms.declaration import Declaration, Terms
from lossform.terms.penalties import Ridge
from lossform.terms.symbols import Symbols

COPIES = 4  # of X, that the factorisation holds


def suits_row_space(terms: Terms, m: Symbols) -> bool:
    if m.p <= 2 * m.n or terms.constraints or any(term.ridge(m) is None for _, term in terms.penalties):
        return False
    loss = terms.loss.at_scale(np.inf).structure(m.n)
    return bool(loss and not loss.smooth_maxima and (_alphas(terms, m).all() or not terms.penalty))


def row_space_candidates(
    terms: Terms, declared: Declaration, data: Centred, options: Options, effort: Effort
) -> Iterator[Candidate]:
    """With coef = Q·γ/√α for an orthonormal basis Q of the rows of X/√α, the ridge is ½‖γ‖², and γ has n entries."""
    m, block = declared.m, data.rows.whole
    what = f"A fit to {m.n:,} rows of {m.p:,} columns"
    require_memory(COPIES * m.n * m.p + SQUARE_MATRICES * m.n**2, what, "Use a Lasso penalty, or fewer rows.")
    X = dense(block.X)
    centre = X[block.weights.argmax()] if terms.intercept else np.zeros(m.p)
    X = np.where(block.weights[:, None] > 0, X - centre, 0.0)
    largest = np.abs(X).max(axis=0)
    scale = np.sqrt(_alphas(terms, m)) if terms.penalty else np.where(largest > 0, largest, 1.0)
    order = np.argsort(-largest / scale)  # with pivoting, this keeps small columns accurate beside large ones
    Q, R, pivots = linalg.qr((X / scale)[:, order].T, mode="economic", pivoting=True)
    inner = Declaration.of(
        terms._replace(penalty=Ridge(1.0) if terms.penalty else None), Symbols(m.n, m.n, None, m.has_intercept)
    )
    regulariser, unidentified = Regulariser.of(declared, data, is_dense=False), np.arange(0 if terms.penalty else m.p)
    with own_threads(m.n):
        square = survey(Rows(R.T[pivots.argsort()], block.y, block.w), terms.intercept)
        for candidate in dense_candidates(inner, square, options, effort):
            found = candidate.solution
            coef = (Q @ found.theta[1:])[order.argsort()] / scale
            x = np.append(found.theta[0] - centre @ coef, coef)
            solution = found._replace(
                regulariser=regulariser, theta=data.to_user(x), x=x, row_duals=all_row_duals(found)[0]
            )
            yield Candidate(solution, effort, unidentified)


def _alphas(terms: Terms, m: Symbols) -> Array:
    return sum((k * term.ridge(m) for k, term in terms.penalties), np.zeros(m.p))
