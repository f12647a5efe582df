"""The route for many columns, most of whose coefficients are 0: fit a working set of them, and check the others."""

from collections.abc import Iterator

import numpy as np

from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import TINY, Array
from lossform.data.rows import Block, Rows
from lossform.data.survey import Centred, survey
from lossform.data.threads import own_threads
from lossform.reductions.candidate import Candidate, Start, first_certified
from lossform.reductions.dense import dense_candidates, require_columns
from lossform.reductions.wide import all_row_duals, separable_duals
from lossform.result import Effort
from lossform.solvers.interface import Options
from lossform.solvers.proximal import Separable, proximal_gradient, suits_proximal_gradient
from lossform.terms.constraints import Bounds
from lossform.terms.declaration import Declaration, Terms
from lossform.terms.penalties import Penalty
from lossform.terms.symbols import Symbols

LEAST_NEWCOMERS = 40  # columns a round; beyond that, the working set at most doubles
# Columns at 0 leave only in the first rounds, so that the set ends up growing. An open scale can jump as they leave.
LEAVING_ROUNDS, LEAVING_ROUNDS_OPEN_SCALE = 12, 3
ROUGH_TOL = 1e-3  # for the fits while many columns are still to come
MANY = 0.1  # newcomers, as a share of the working set
MOST_GRADIENT_ROUNDS, COARSE_STEPS, FINE_STEPS = 30, 1e-2, 1e-4
CROWDED = 1.5  # columns in play for each row: they fit exactly, which gradient steps approach only slowly
NEARLY = 1.1  # a gradient that this factor would free is only just held
IN_PLAY = 1e150  # stands for the gradient of such a column, so that the rest of its group is not shrunk


def suits_columns(terms: Terms, m: Symbols) -> bool:
    """Whether something holds coefficients at 0, and no term ties the working set to the other columns."""
    penalties = [term for _, term in terms.penalties]
    if not (any(term.sparse for term in penalties) or (terms.constraints and m.p > m.n)):
        return False
    if any(term.on_columns(m, np.arange(0)) is None for term in penalties) or sum(t.by_groups for t in penalties) > 1:
        return False
    loss = terms.loss.at_scale(np.inf).structure(m.n)
    return bool(loss and not loss.smooth_maxima) and all(type(f) is Bounds for _, f in terms.constraints)


def column_candidates(
    terms: Terms, declared: Declaration, data: Centred, options: Options, effort: Effort, start: Start | None
) -> Iterator[Candidate]:
    """Fit some columns. Of the others, add those whose gradient nothing can hold at 0. Repeat."""
    columns, regulariser = _Columns(terms, declared.m, data), Regulariser.of(declared, data, is_dense=False)
    loss, needs_scale = declared.row_loss, terms.loss.needs_scale
    assert loss is not None
    theta = data.from_user(start.theta) if start else np.zeros(declared.m.p + 1)
    theta[0] = (theta[0] if start else data.levels.middle) if terms.intercept else 0.0
    excess, is_rough = columns.first_excess(theta), options.is_native and start is None
    if options.is_native and suits_proximal_gradient(loss) and not needs_scale:
        (theta, excess), is_rough = columns.descend(declared, theta, excess, options), False
    elif start and len(start.duals.rows) == data.rows.n:  # on a kink, only a dual shows a row's slope
        excess = columns.near_excess(theta[1:], start.duals.of_loss + start.duals.of_maximum)
    chosen, is_checked = columns.forced, False
    for count in range(declared.m.p + LEAVING_ROUNDS):
        may_leave = count < (LEAVING_ROUNDS_OPEN_SCALE if needs_scale else LEAVING_ROUNDS)
        chosen = columns.with_newcomers(theta[1:] != 0 if may_leave else chosen, excess)
        index, tol = np.flatnonzero(chosen), max(options.tol, ROUGH_TOL) if is_rough else options.tol
        if (inner := columns.fit(index, theta, options._replace(tol=tol), effort, is_checked)) is None:
            return
        theta = np.zeros(len(theta))
        theta[np.append(0, index + 1)] = inner.solution.theta
        row_duals, u = all_row_duals(inner.solution)
        moment = data.rows.whole.moment(u)
        excess = columns.excess(moment[1:], theta[1:], u)
        newcomers = np.count_nonzero(excess[~chosen] > options.tol / 10)
        if options.expired or not (newcomers or is_rough):
            x = regulariser.with_norms(np.pad(theta, (0, len(regulariser.program.c) - len(theta))))
            duals, _ = separable_duals(regulariser, x, moment)
            solution = inner.solution._replace(regulariser=regulariser, theta=data.to_user(theta), x=x, duals=duals)
            yield Candidate(solution._replace(row_duals=row_duals), effort, index[inner.unidentified])
            if options.expired or (is_checked and not excess[~chosen].any()):
                return
            is_checked = True
        elif loss.is_piecewise_linear:
            excess = columns.near_excess(theta[1:], u)
        is_rough = is_rough and bool(newcomers > MANY * len(index))


class _Columns:
    """The data's columns, and what holds each at 0."""

    def __init__(self, terms: Terms, m: Symbols, data: Centred) -> None:
        self.terms, self.m, self.block = terms, m, data.rows.whole
        self.boxes = [box.ends(m) for _, box in terms.constraints]
        ends = [(sign, end) for box in self.boxes for sign, end in zip((-1, 1), box, strict=True) if end is not None]
        self.separable = Separable(m, terms.penalties, ends)
        self.forced = np.any([np.zeros(m.p, dtype=bool), *(sign * end < 0 for sign, end in ends)], axis=0)
        # A rough size for each column, which only orders the newcomers.
        X = self.block.X
        size = np.median(np.abs(X[:: max(m.n // 5, 1)]), axis=0) if isinstance(X, np.ndarray) else abs(X).mean(axis=0)
        self.size = np.where(size > 0, size, size[size > 0].min(initial=1.0) / m.n)

    def excess(self, moment: Array, coef: Array, u: Array) -> Array:
        """The gradient of each column at 0 that nothing holds, relative to its size."""
        for sign, end in self.separable.ends:
            moment = moment - sign * np.where(end == 0, np.maximum(sign * moment, 0.0), 0.0)
        left = self.separable.shrunk(np.where(coef != 0, IN_PLAY, moment))
        return np.abs(left) / (self.size * np.abs(u).sum() + TINY)

    def near_excess(self, coef: Array, u: Array) -> Array:
        """Also of the columns that are only just held. Without them, a kinked loss swaps columns for many rounds."""
        return self.excess(NEARLY * self.block.X.T.dot(u), coef, u)

    def first_excess(self, theta: Array) -> Array:
        r = np.where(self.block.weights > 0, self.block.residuals(theta), 0.0)
        loss = self.terms.loss.at_scale(np.median(np.abs(r)) or np.inf).structure(self.m.n)
        assert loss is not None
        return self._excess_of_slopes(loss.slopes(r) + loss.maximum * r, theta[1:])

    def _excess_of_slopes(self, slopes: Array, coef: Array) -> Array:
        """With the intercept's share taken out, as a fit would."""
        w = self.block.weights
        u = w * (slopes - np.average(slopes, weights=w) if self.terms.intercept else slopes)
        return self.excess(self.block.X.T.dot(u), coef, u)

    def with_newcomers(self, chosen: Array, excess: Array) -> Array:
        """These columns, those that a bound keeps from 0, and up to as many again of the largest excess."""
        chosen = chosen | self.forced
        excess = np.where(chosen, 0.0, excess)
        count = min(max(int(chosen.sum()), LEAST_NEWCOMERS), int(np.count_nonzero(excess)))
        chosen[np.argsort(-excess)[: count if count or chosen.any() else 1]] = True
        return chosen

    def descend(self, declared: Declaration, theta: Array, excess: Array, options: Options) -> tuple[Array, Array]:
        """Find nearly the right columns without a factorisation. Returns a rough θ, and the excess there."""
        loss, tol = declared.row_loss, COARSE_STEPS
        assert loss is not None
        for _ in range(MOST_GRADIENT_ROUNDS):
            index = np.flatnonzero(self.with_newcomers(theta[1:] != 0, excess))
            place, some = np.append(0, index + 1), self._block(index)
            found, theta = theta[place], np.zeros(len(theta))
            theta[place] = proximal_gradient(some, loss, self.separable.on_columns(index), found, tol)
            excess = self._excess_of_slopes(loss.slopes(some.residuals(theta[place])), theta[1:])
            newcomers = np.count_nonzero(np.delete(excess, index))
            if (tol == FINE_STEPS and not newcomers) or np.count_nonzero(theta) > CROWDED * self.m.n or options.expired:
                break
            tol = COARSE_STEPS if newcomers > MANY * len(index) else FINE_STEPS
        return theta, excess

    def fit(self, index: Array, theta: Array, options: Options, effort: Effort, is_checked: bool) -> Candidate | None:
        """The first candidate usually passes, and the whole fit is checked anyway."""
        require_columns(len(index), "Use a stronger penalty, which leaves fewer columns in play.")
        inner, block = self.separable.on_columns(index), self._block(index)
        bounds = tuple((None, Bounds(*(None if end is None else end[index] for end in box))) for box in self.boxes)
        penalty = Penalty.summing(inner.penalties) if inner.penalties else None
        declared = Declaration.of(self.terms._replace(penalty=penalty, constraints=bounds), inner.m)
        start = Start(theta[np.append(0, index + 1)]) if theta[1:].any() else None
        with own_threads(len(index)):
            data = survey(Rows(block.X, block.y, block.w), self.terms.intercept)
            candidates = dense_candidates(declared, data, options, effort, start)
            if not is_checked:
                return next(candidates, None)
            found = first_certified(candidates, options.tol)
        return found[0] if found else None

    def _block(self, index: Array) -> Block:
        return self.block._replace(X=self.block.X[:, index])
