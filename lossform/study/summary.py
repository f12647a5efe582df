"""A regression summary: intervals, tests, and bands for new rows."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix, require_memory, with_ones
from lossform.data.inputs import at_new_rows
from lossform.data.labels import column_numbers
from lossform.data.numbers import as_numbers, require_flag
from lossform.errors import InputError
from lossform.result import Fit, column_labels, rows_used
from lossform.study.spread import LEAST_P, Spread, Wald, wald
from lossform.table import Table
from lossform.terms.losses import ResponseLoss

RESOLUTION = 1e-11  # a standard error this small beside its estimate is the fit's own error
CANCELLED = 1e-6  # a sum this small beside its terms is 0, to the accuracy of a computed direction
NAMED_TERMS = 10  # in one note

# Why a term has no interval, and what to do about it.
EXTREMES = (
    "a few extreme rows decide this fit, and neither a sandwich nor a bootstrap is valid for that. "
    "Use more rows, or a less extreme loss"
)
PINNED = (
    "on a bound, tied to another or at a penalty's zero, where no standard method is valid. "
    "To test it, fit without that constraint or penalty"
)
FEW_ROWS = "it rests on one or two rows. Merge rare levels, or collect more such rows"
FEW_CLUSTERS = "it rests on one or two clusters. That is usual for a cluster's own effect; otherwise use more clusters"
UNIDENTIFIED = "not identified by the data. Drop one of the columns that repeat each other"
NO_SPREAD = "fixed by the model, or by tied or exactly fitted data. For tied data, use a smooth loss such as Huber()"
ABSORBED = (
    "among hundreds of fixed effects, these are not shown, and bands are NaN. To compare a few levels, fit those alone"
)


class Findings(NamedTuple):
    spread: Spread
    method: str
    barred: dict[str, Matrix]  # for each reason, directions in θ along which there is no interval
    size: float  # of the sample
    clusters: int = 0


class Quality(NamedTuple):
    scale: float
    r_squared: float
    name: str  # of that R²


class WithPValues(Table):
    def _cell(self, column: str, value: Any) -> str:
        if column != "p":
            return super()._cell(column, value)
        return f"<{LEAST_P:g}" if value < LEAST_P else super()._cell(column, float(f"{value:.2g}"))


class Intervals(WithPValues):
    """A regression summary. Where no method is valid the entries are NaN, and a note says why.

    Attributes:
        fit: The fit that the intervals are about.
        coef: The lower and upper end for each coefficient, p × 2.
        intercept: The same for the intercept.
        se: The standard error of each coefficient.
        intercept_se: The same for the intercept.
        method: "sandwich", "cluster sandwich", "bootstrap", "cluster bootstrap" or "none".
        scale: Of the residuals: their standard error for least squares, and else a robust one.
        r_squared: For least squares the usual one. For a loss that rejects outliers, that of R's `lmrob` or `ltsReg`.
            Otherwise 1 − loss / (the loss of the intercept alone).
    """

    def __init__(self, fit: Fit, found: Findings, level: float, title: str, quality: Quality) -> None:
        spread, theta = found.spread, found.spread.theta
        self.fit, self.level, self.method, self._found = fit, level, found.method, found
        self.scale, self.r_squared, self._name = quality
        se, ends = spread.entries(level)
        invalid = {why: abs(directions).sum(axis=1) > 0 for why, directions in found.barred.items()}
        invalid[NO_SPREAD] = ~(se > RESOLUTION * np.abs(theta)) & ~np.any(list(invalid.values()), axis=0)
        self._bad = bad = np.any(list(invalid.values()), axis=0)
        se[bad], ends[bad] = np.nan, np.nan
        self.coef, self.intercept, self.se, self.intercept_se = ends[1:], ends[0], se[1:], float(se[0])
        terms = np.array(["(intercept)", *column_labels(fit.names, len(fit.coef))], dtype=object)
        p_values = spread.p_values(se, level)
        columns = {"term": terms, "estimate": theta, "se": se, "lower": ends[:, 0], "upper": ends[:, 1], "p": p_values}
        if fit.source and not fit.source.terms.intercept:
            invalid = {why: mask & (terms != "(intercept)") for why, mask in invalid.items()}
        named = {why: "any term" if mask.all() else _listed(terms[mask]) for why, mask in invalid.items()}
        notes = [f"No interval for {names}: {why}." for why, names in named.items() if names]
        super().__init__(
            columns, f"{title}: {100 * level:g}% intervals, method: {found.method}", [self._totals(), *notes]
        )

    def _printed_rows(self) -> Sequence[int]:
        absorbed = self._found.barred.get(ABSORBED)
        return range(len(self)) if absorbed is None else np.flatnonzero(absorbed.sum(axis=1) == 0).tolist()

    def _totals(self) -> str:
        parts = [rows_used(round(self._found.size), self.fit.dropped)]
        parts += [f"{self._found.clusters:,} clusters"] if self._found.clusters else []
        numbers = {"scale": self.scale, self._name: self.r_squared}
        return "; ".join(parts + [f"{name} {value:.4g}" for name, value in numbers.items() if np.isfinite(value)]) + "."

    def aligned(self, kept: Array) -> "Intervals":
        self.fit = self.fit if len(self.fit.residuals) == len(kept) else self.fit.aligned(kept)
        self.notes = (self._totals(), *self.notes[1:])
        return self

    @cached_property
    def cov(self) -> Array:
        """The covariance of the intercept and the coefficients, with NaN for those that have no interval."""
        require_memory(len(self._bad) ** 2, "The covariance", "Use .se and .test.")
        root = np.where(self._bad, np.nan, self._found.spread.root)
        return root.T @ root

    def band(self, X: Any, prediction: bool = False) -> Array:
        """The interval for the fitted value at each row of X: rows × 2.

        With `prediction`, that for a new response. It takes the errors to be alike at all X.
        """
        ends = partial(self._band, prediction=require_flag(prediction, "prediction"))
        return at_new_rows(ends, X, len(self.fit.coef), self.fit.names)

    def _band(self, X: Matrix, prediction: bool) -> Array:
        Z = sparse.hstack([np.ones((X.shape[0], 1)), X], format="csr") if sparse.issparse(X) else with_ones(X)
        ends = self._found.spread.of(Z, self.level)[1]
        if prediction:
            fitted, errors = (Z @ self._found.spread.theta)[:, None], self._error_quantiles()
            middle = errors.mean()
            ends = fitted + middle + np.hypot(errors - middle, ends - fitted) * [-1, 1]
        ends[self._is_barred(Z)] = np.nan
        return ends

    def _error_quantiles(self) -> Array:
        """The residuals' order statistics, widened for the coefficients that were fitted to them."""
        if isinstance(self.fit.loss, ResponseLoss):
            raise InputError("A loss of (y, f) says nothing of a new response's spread. Use the band for f.")
        r = self.fit.residuals[np.isfinite(self.fit.residuals)]
        weights = self.fit.source and self.fit.source.weights
        r = np.sort(r if weights is None or len(weights) != len(r) else r[weights > 0])
        if (len(r) + 1) * (1 - self.level) / 2 < 1:
            raise InputError(f"{len(r)} rows are too few for a {self.level:.0%} prediction interval. Lower the level.")
        ends = np.quantile(r, [(1 - self.level) / 2, (1 + self.level) / 2], method="weibull")
        spare = max(1 - np.count_nonzero(self.fit.theta) / len(r), 1 / len(r))
        return np.median(r) + (ends - np.median(r)) / np.sqrt(spare)

    def _is_barred(self, Z: Matrix) -> Array:
        """Whether each entry of Z·θ changes along a barred direction, by more than its rounding."""
        changes = (abs(Z @ D) - CANCELLED * (abs(Z) @ abs(D)) > 0 for D in self._found.barred.values())
        return np.any([change.sum(axis=1) > 0 for change in changes], axis=0)

    def test(self, terms: Any, value: Any = 0.0) -> Wald:
        """A Wald test that some coefficients are all 0, or have this value.

        Args:
            terms: A formula's term, a column, a list of those, or a matrix. A matrix has a row for each
                combination, and a column for each coefficient, with or without the intercept first.
            value: A number, or one for each coefficient or combination.
        """
        R, spread = combinations(terms, self.fit), self._found.spread
        values = as_numbers(value, "value").reshape(-1)
        if len(values) not in (1, len(R)):
            raise InputError(f"value has {len(values)} numbers for {len(R)} combinations. Give one, or one for each.")
        if self._is_barred(R).any() or not (spread.root @ R.T).any(axis=0).all():
            raise InputError(f"This test involves a term that has no interval. {' '.join(self.notes[1:])}")
        count, found = independent_rows(R), self._found
        freedom = found.clusters - 1 if found.clusters else max(found.size - np.count_nonzero(~self._bad), 1)
        freedom = spread.freedom_of(R).min() if count == 1 else freedom  # Satterthwaite's would depend on the basis
        return wald(f"of {tested(R, self.fit)}", R @ spread.theta - values, spread.root @ R.T, freedom, count)


def combinations(terms: Any, fit: Fit) -> Array:
    """As the rows of a matrix over θ."""
    p = len(fit.coef)
    if isinstance(terms, str) or np.ndim(terms) < 2:
        columns = np.atleast_1d(column_numbers(terms, p, fit.names))
        R = (columns[:, None] + 1 == np.arange(p + 1)).astype(float)
    else:
        R = as_numbers(terms, "The matrix")
        R = np.insert(R, 0, 0.0, axis=1) if R.shape[1] == p else R
    if R.shape[1:] != (p + 1,) or not (len(R) and np.isfinite(R).all() and R.any(axis=1).all()):
        raise InputError(
            f"There is nothing to test. Give terms, or a matrix with {p} or {p + 1} columns and no row of zeros."
        )
    return R


def tested(R: Array, fit: Fit) -> str:
    return _listed(np.array(["(intercept)", *column_labels(fit.names, len(fit.coef))], dtype=object)[R.any(axis=0)])


def independent_rows(R: Array) -> int:
    used = R[:, R.any(axis=0)]
    return int(np.linalg.matrix_rank(used / np.abs(used).max(axis=0)))


def _listed(terms: Array) -> str:
    more = f" and {len(terms) - NAMED_TERMS} more" if len(terms) > NAMED_TERMS else ""
    return ", ".join(terms[:NAMED_TERMS]) + more
