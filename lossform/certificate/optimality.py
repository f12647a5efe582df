"""The verdict on an answer: how small a relative change in the problem makes it meet the KKT conditions exactly."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from lossform.certificate import regulariser as regulariser_sums
from lossform.certificate import rows as row_sums
from lossform.certificate.definition import definition_error
from lossform.certificate.rounding import ResidualErrors, rounding
from lossform.certificate.stationarity import FEW_COLUMNS, Terms, componentwise, joint
from lossform.certificate.witness import RowDuals, Solution
from lossform.data.arrays import EPS, TINY, Array
from lossform.data.rows import Block
from lossform.data.survey import Centred
from lossform.terms.row_loss import RowLoss


@dataclass(frozen=True, eq=False, repr=False)
class Certificate:
    """The verdict on one answer.

    Attributes:
        objective: The loss plus the penalty.
        violation: How far the worst constraint is broken, relative to the size of its terms.
        errors: The relative error of each optimality condition, by name.
        tol: The largest `gap` and `violation` that pass.
        residuals: y − prediction, for every row.
    """

    objective: float
    violation: float
    errors: dict[str, float]
    tol: float
    residuals: Any = field(repr=False)

    @property
    def gap(self) -> float:
        """The largest of the errors."""
        return max(self.errors.values())

    @property
    def passed(self) -> bool:
        return max(self.gap, self.violation) <= self.tol

    @property
    def worst(self) -> str:
        """The condition that is furthest from holding."""
        return "feasibility" if self.violation > max(self.gap, 0.0) else max(self.errors, key=self.errors.__getitem__)

    def __repr__(self) -> str:
        return (
            f"Certificate: {'passed' if self.passed else 'failed'} at tol {self.tol:g}; worst condition: {self.worst}\n"
            f"objective {self.objective:.8g}, gap {self.gap:.1e}, violation {self.violation:.1e}"
        )


@np.errstate(all="ignore")
def certify(solution: Solution, tol: float) -> Certificate:
    regulariser, data = solution.regulariser, solution.regulariser.data
    x = _point(solution, tol)
    theta, duals = x[: regulariser.d], solution.row_duals

    # 1. The rows, from X and y. A smooth maximum with listed duals of a sharp one is judged as that.
    is_sharpened = bool(solution.row_loss.smooth_maxima) and np.abs(duals.of_maximum).sum() > 0
    form = solution.row_loss.sharpened() if is_sharpened and _is_cold(solution.row_loss, duals) else solution.row_loss
    loss = row_sums.Loss.at(form, data.rows, theta)
    is_sampled = data.rows.p <= FEW_COLUMNS or (len(duals.rows) < data.rows.n and not regulariser.has_loss)
    errors = ResidualErrors.of(data, theta, tol, is_sampled)
    # A scale that collapses gives the L1 fit, which a penalty may pull away from the residuals of 0.
    if regulariser.declared.loss.needs_scale and (solution.median or not regulariser.declared.costs):
        loss = loss._replace(medians=_range_of_medians(solution.median, data, errors))
    residuals = None if data.rows.lazy else np.empty(data.rows.n)
    rows = row_sums.add_up(data.rows, loss, duals, errors, residuals)
    if not np.isfinite(rows.moment).all():
        data.rows.check()

    # 2. The penalties and constraints.
    penalties = None if regulariser.is_empty else regulariser_sums.add_up(regulariser, x, solution.duals, errors)

    # 3. The objective, and each condition.
    levels = loss.levels if form is solution.row_loss else row_sums.Loss.at(solution.row_loss, data.rows, theta).levels
    smooth = sum(term.factor * level for term, level in zip(solution.row_loss.smooth_maxima, levels, strict=True))
    loss_value = rows.value + form.offset + solution.row_loss.maximum * rows.top + smooth
    penalty = regulariser.value(x) if penalties else 0.0
    smoothing_gap = 0.0 if form is solution.row_loss else smooth - (form.maximum - solution.row_loss.maximum) * rows.top
    duality_gap = rows.duality_gap + smoothing_gap + (penalties.duality_gap if penalties else 0.0)
    terms = rows.terms + ([row_sums.sampled_terms(data.pilot, loss, errors, tol)] if is_sampled else [])
    resolution = _resolution(terms, errors) + (penalties.resolution if penalties else 0.0)
    subgradient = max(rows.subgradient, penalties.subgradient if penalties else 0.0)
    found = {
        "stationarity": _stationarity(solution, rows.moment, terms, penalties, tol),
        "complementarity": max(subgradient, _maximum_error(form, duals, rows)),
        "duality gap": duality_gap / (abs(loss_value) + abs(penalty) + resolution / tol + TINY),
    }
    if loss.medians:
        found["the loss's scale"] = max(rows.outside.max() / data.rows.weight - 0.5 - rounding(data.rows.n), 0.0)
    if not regulariser.has_loss:
        sample = data.pilot.whole
        found["the loss's fast form"] = definition_error(
            solution.loss, solution.row_loss, sample.residuals(theta), data.rows.n, sample.tags
        )
    return Certificate(
        objective=float(loss_value + penalty),
        violation=_or_infinite(max(rows.violation, penalties.violation if penalties else 0.0)),
        errors={name: _or_infinite(error) for name, error in found.items()},
        tol=tol,
        residuals=data.rows.rowwise(partial(Block.residuals, theta=theta)) if residuals is None else residuals,
    )


def _point(solution: Solution, tol: float) -> Array:
    """The user's θ for the centred data, then the regulariser's own variables.

    Offsets cost the user's intercept digits. The solver's is taken in its place if the two agree to that rounding,
    and to √tol of y's spread.
    """
    data, theta = solution.regulariser.data, solution.theta
    x = np.append(data.from_user(theta), solution.x[len(theta) :])
    terms = abs(theta[0]) + np.abs(data.origin) @ np.append(1.0, np.abs(theta[1:]))
    if abs(x[0] - solution.x[0]) <= min(
        rounding(len(theta) + 1) * terms, np.sqrt(tol) * data.levels.spread + EPS * abs(data.origin[0])
    ):
        x[0] = solution.x[0]
    return x


def _range_of_medians(median: float, data: Centred, errors: ResidualErrors) -> tuple[float, float]:
    """At most half of the weight may lie on either side. A scale of 0 has only y's spread to be measured against."""
    slack = errors.tol * (median or data.levels.spread) + errors.at(data.pilot.whole)[0].max()
    return median - 2 * slack, median + 2 * slack  # once for the scale, and once for the fit at that scale


def _is_cold(form: RowLoss, duals: RowDuals) -> bool:
    """Whether the duals of the maximum add up to more than its own factor, and so stand for the smooth ones too."""
    return bool(np.abs(duals.of_maximum).sum() > (form.maximum + form.sharpened().maximum) / 2)


def _maximum_error(form: RowLoss, duals: RowDuals, rows: row_sums.Sums) -> float:
    """The duals of k·max|wr| add up to k in size, and only rows at the maximum hold any. At 0 they may add to less."""
    total = np.abs(duals.of_maximum).sum()
    if not form.maximum:
        return np.inf if total else 0.0
    excess = total / form.maximum - 1
    return max(abs(excess) if rows.largest > 0 else excess, (rows.largest - rows.least_held) / (rows.top + TINY), 0.0)


def _resolution(terms: list[Terms], errors: ResidualErrors) -> float:
    """Σ|u|·δ: the change in the objective that the rounding of the responses can make."""
    return sum(part.sizes.sum() + errors.tol * part.leeway.sum() for part in terms) * errors.gamma * errors.resolution


def _stationarity(
    solution: Solution,
    moment: Array,
    terms: list[Terms],
    penalties: regulariser_sums.Sums | None,
    tol: float,
) -> float:
    data, d = solution.regulariser.data, len(moment)
    first = 0 if solution.regulariser.declared.m.has_intercept else 1
    gradient, own = (penalties.gradient.copy(), penalties.own.copy()) if penalties else np.zeros((2, d))
    gradient[:d] -= moment
    sums = np.array([own, own]) + sum(part.sums() for part in (penalties.terms if penalties else ()))
    # More terms only lower an error, so on wide data X's are added up just for the columns that still need them.
    coupled = _coupled_columns(data, solution.theta[1:])
    needed = np.flatnonzero(coupled | (np.abs(gradient[1:d]) > tol / 100 * sums[1, 1:d]))
    terms = [part.with_intercept(needed if len(needed) < d - 1 else slice(None)) for part in terms]
    columns, data_sums = np.append(0, needed + 1), np.zeros((2, d))
    data_sums[:, columns] = sum(part.sums() for part in terms)
    sums[:, :d] += data_sums
    sizes, leeway = sums
    stored = EPS * np.abs(np.append(0.0, data.origin[1:])) * data_sums[0, 0]  # X is rounded before its offsets come off
    leeway[:d] += stored / tol
    error = float(componentwise(gradient, leeway)[first:].max())
    if not (coupled.any() and error <= 1):
        return error
    terms += [part._replace(A=part.A[:, columns]) for part in penalties.terms] if penalties else []
    count = sum(int(np.count_nonzero(part.sizes)) for part in terms)
    count = max(count, data.rows.n) if solution.regulariser.has_loss else count  # a few rows may stand for all
    own = own[:d] + (rounding(count + 1) * sizes[:d] + stored + EPS**2 * leeway[:d]) / tol  # the rounding of g itself
    own[:first] = 0.0
    return max(error, joint(gradient[columns], terms, own[columns]))


def _coupled_columns(data: Centred, coef: Array) -> Array:
    """Those that may be nearly dependent without being exactly so, and so must be measured jointly.

    Of many columns that are mostly at 0, it is those in use.
    """
    X, (n, p) = data.pilot.whole.X, (data.rows.n, data.rows.p)
    if p <= FEW_COLUMNS:
        return np.ones(p, dtype=bool)
    if sparse.issparse(X) and np.diff(X.indptr).max() <= 1:  # they are orthogonal
        return np.zeros(p, dtype=bool)
    if p <= n and np.count_nonzero(coef) > p / 2:
        return np.ones(p, dtype=bool)
    return (coef != 0) & (np.count_nonzero(coef) <= n)


def _or_infinite(error: float) -> float:
    return np.inf if np.isnan(error) else float(error)
