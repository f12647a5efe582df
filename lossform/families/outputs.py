"""Several outputs: separate fits if nothing ties them, reweighting for a loss of each row's length, else one stacked
problem in all the coefficients."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.certificate.reweighting import magnitudes
from lossform.data.arrays import Array, require_memory
from lossform.data.rows import Rows
from lossform.data.survey import PILOT_ROWS, centre, is_small
from lossform.data.threads import own_threads
from lossform.engine.problem import Problem
from lossform.errors import InputError, NotConverged
from lossform.families.nonconvex import as_stationary, robust_start
from lossform.families.reweighting import linear_steps, reweighted_fit, suits_linear_steps
from lossform.families.single import solve
from lossform.reductions.candidate import Start
from lossform.result import Fit
from lossform.solvers.interface import Options
from lossform.terms.constraints import Constraint
from lossform.terms.declaration import Terms
from lossform.terms.internals import Inequality
from lossform.terms.losses import L2, LInf, Loss, SmoothLInf
from lossform.terms.nonconvex import read_reweighting
from lossform.terms.outputs import OfMatrix, OutputSymbols
from lossform.terms.penalties import Lasso, Penalty, Ridge, TotalVariation
from lossform.terms.symbols import DENSE_COLUMNS, Symbols
from lossform.terms.term import describe

MOST_DENSE = 2.5e7  # entries of the stacked X, of which all but a share 1/q are 0
ON_KINK = 1e-6  # of the median length: reweighting cannot resolve a row that is nearer to a kink at 0
SEPARABLE = (Ridge, Lasso, TotalVariation)


def fit_outputs(terms: Terms, rows: Rows, options: Options, theta: Array | None = None) -> Fit:
    """θ has a column for each output."""
    rows.check()
    loss, of_matrix = terms.loss, None
    if not (loss.is_built_in and all(not isinstance(term, LInf | SmoothLInf) for _, term in loss.parts)):
        of_matrix = OfMatrix.read(loss, rows.whole.y)
    of_entries = loss if of_matrix is None else of_matrix.of_entries()
    if of_entries is not None:
        method = _separately if _are_untied(terms) else _stacked
        fit = method(terms._replace(loss=of_entries), rows, options, theta)
        return fit if loss.needs_scale else replace(fit, loss=loss)
    assert of_matrix is not None
    if (of_lengths := of_matrix.of_lengths()) and (found := _by_lengths(terms, of_lengths, rows, options, theta)):
        return found
    if not loss.is_convex:
        raise InputError(
            f"With several outputs, the loss {loss!r} must be one function of each entry, or of cp.norm(r, axis=1)."
        )
    return replace(_stacked(terms._replace(loss=of_matrix), rows, options, theta), loss=loss)


def _are_untied(terms: Terms) -> bool:
    are_ready_made = all(isinstance(function, Constraint) and function.is_built_in for _, function in terms.constraints)
    return are_ready_made and all(type(term) in SEPARABLE for _, term in terms.penalties)


def _output(rows: Rows, k: int) -> Rows:
    return replace(rows, y=np.ascontiguousarray(rows.y[:, k]), output_names=None)


def _separately(terms: Terms, rows: Rows, options: Options, theta: Array | None) -> Fit:
    """They share the reading of X and of the terms and, for least squares, the Gram matrix."""
    fits: list[Fit] = []
    problem, hessian = Problem.of(terms, _output(rows, 0)), None
    for k in range(rows.outputs):
        start = None if theta is None else Start(theta[:, k])
        if hessian is not None and hessian.loss.is_quadratic:
            start = Start(np.zeros(rows.p + 1) if theta is None else theta[:, k], hessian)
        fit, following = solve(problem.with_rows(_output(rows, k)), options, start)
        fits.append(fit)
        hessian = following.hessian
    gaps = [fit.gap for fit in fits if fit.gap is not None]
    return replace(
        next((fit for fit in fits if fit.status == "time_limit"), fits[0]),
        coef=np.column_stack([fit.coef for fit in fits]),
        intercept=np.array([fit.intercept for fit in fits]),
        objective=sum(fit.objective for fit in fits),
        gap=max(gaps),
        violation=max(fit.violation for fit in fits),
        iterations=sum(fit.iterations for fit in fits),
        residuals=np.column_stack([fit.residuals for fit in fits]),
        duals=_side_by_side([fit.duals for fit in fits]),
        unidentified=tuple(dict.fromkeys(label for fit in fits for label in fit.unidentified)),
        loss=tuple(fit.loss for fit in fits),
        outputs=rows.output_names,
        source=None,
    )


def _side_by_side(duals: list[Any]) -> Any:
    """Each constraint's, with a last axis for the outputs."""
    if isinstance(duals[0], dict):
        return {name: np.stack([own[name] for own in duals], axis=-1) for name in duals[0]}
    return [np.stack(values, axis=-1) for values in zip(*duals, strict=True)]


@np.errstate(all="ignore")
def _by_lengths(terms: Terms, loss: Loss, rows: Rows, options: Options, theta: Array | None) -> Fit | None:
    """Reweighted least squares (Weiszfeld). None if the loss is convex, and cones would do better."""
    squares = terms._replace(loss=L2())
    first = Problem.of(Terms(L2(), None, (), terms.intercept), _output(rows, 0))
    is_plain = not (terms.penalty or terms.constraints) and suits_linear_steps(first, options)
    if loss.is_convex and not (options.reduce and (is_plain or not is_small(rows))):
        return None
    Y, t = rows.draw(PILOT_ROWS).whole.y, cp.Variable(3)
    middle = np.median(Y, axis=0)
    spread = float(np.median(magnitudes(Y - middle))) or 1.0
    try:
        scheme = read_reweighting(loss(t), t, spread, repr(terms.loss), by_squares=True)
    except InputError:
        if loss.is_convex:
            return None
        raise

    def is_on_kink(theta: Array) -> bool:
        lengths = magnitudes(rows.present().whole.residuals(theta))
        median = np.median(lengths)
        nearest, typical = scheme.weights(np.array([lengths.min(), median]))
        return bool(ON_KINK * nearest > typical or median < ON_KINK**2 * spread)

    with own_threads(rows.p):
        if theta is None and loss.is_convex:
            theta = np.zeros((rows.p + 1, rows.outputs))
            theta[0] = rows.present().whole.y.mean(axis=0) if terms.intercept else 0.0
        elif theta is None:
            outputs = (first.with_rows(_output(rows, k)) for k in range(rows.outputs))
            theta = np.column_stack([robust_start(problem, options, needs_scale=False).theta for problem in outputs])
        if is_plain:
            theta = linear_steps(first.survey, rows, scheme, theta, options)
        if loss.is_convex and is_plain and is_on_kink(theta):
            return None
        convex_fit = partial(_weighted_squares, squares, options)
        found = reweighted_fit(rows, scheme, convex_fit, theta, 0.0 if is_plain else np.inf, options)
    if loss.is_convex and not options.expired and (not found.has_converged or is_on_kink(found.fit.theta)):
        return None
    return as_stationary(found, terms.loss, options)


def _weighted_squares(terms: Terms, options: Options, rows: Rows, theta: Array) -> Fit:
    return fit_outputs(terms, rows, options, theta)


def _stacked(terms: Terms, rows: Rows, options: Options, theta: Array | None) -> Fit:
    """One row for each entry of y, and the design [1, X] ⊗ I. Offsets come off first, since it has no intercept."""
    (n, q), first = rows.y.shape, 0 if terms.intercept else 1
    origin = centre(_output(rows, 0), terms.intercept).origin[1:]
    middle = np.median(rows.present().whole.y, axis=0) if terms.intercept else np.zeros(q)
    block = rows.moved(np.append(0.0, origin)).whole
    Z = sparse.hstack([np.ones((n, 1)), sparse.csr_array(block.X)], format="csr")[:, first:]
    require_memory(2 * Z.nnz * q, f"A joint fit of {q} outputs", "Fit fewer rows, or each output by itself.")
    X = sparse.kron(Z, sparse.eye_array(q), format="csr")
    if not sparse.issparse(rows.X) and X.shape[1] <= DENSE_COLUMNS and X.shape[0] * X.shape[1] <= MOST_DENSE:
        X = X.toarray()
    flat = Rows(X, (block.y - middle).ravel(), None if rows.w is None else rows.w.repeat(q))

    def on_matrices(function: Any, finish: Callable[[Any], Any] = lambda given: given) -> Any:
        def wrapped(m: Symbols) -> Any:
            return finish(
                function(OutputSymbols(n, rows.p, rows.names, terms.intercept, m, origin, middle, spreads=rows.spreads))
            )

        wrapped.__name__ = describe(function)
        return wrapped

    penalty = terms.penalty and Penalty.of(on_matrices(terms.penalty))
    constraints = tuple((name, on_matrices(f, partial(_on_present_rows, rows))) for name, f in terms.constraints)
    start = None
    if theta is not None:
        start = Start(np.append(0.0, np.vstack([theta[0] - middle + origin @ theta[1:], theta[1:]])[first:]))

    def unstacked(fit: Fit) -> Fit:
        found = np.vstack([np.zeros((first, q)), fit.coef.reshape(-1, q)])
        columns = dict.fromkeys(j // q + first - 1 for j in fit.unidentified if j // q + first)
        return replace(
            fit,
            coef=found[1:],
            intercept=found[0] + middle - origin @ found[1:],
            residuals=fit.residuals.reshape(n, q),
            names=rows.names,
            outputs=rows.output_names,
            source=None,
            unidentified=tuple(rows.names[j] if rows.names else j for j in columns),
        )

    try:
        return unstacked(solve(Problem.of(Terms(terms.loss, penalty, constraints, False), flat), options, start)[0])
    except NotConverged as error:
        raise NotConverged(str(error), error.fit and unstacked(error.fit)) from None


def _on_present_rows(rows: Rows, given: Any) -> Any:
    """A limit with a line for each row does not hold for rows of weight 0."""
    if rows.w is None or rows.w.all():
        return given
    if isinstance(given, Mapping):
        return {name: _on_present_rows(rows, entry) for name, entry in given.items()}
    if isinstance(given, list | tuple):
        return [_on_present_rows(rows, entry) for entry in given]
    on_rows = isinstance(given, Inequality) and any(v.name() == "residuals" for v in given.variables())
    if not (on_rows and given.shape[:1] == (rows.n,)):
        return given
    return given.expr[np.where(rows.w > 0, np.arange(rows.n), rows.w.argmax())] <= 0
