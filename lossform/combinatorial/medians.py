"""Theil-Sen: the median of the fits to small subsets."""

from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.special import ndtri

from lossform.calls import takes_formula
from lossform.combinatorial.slopes import Slopes
from lossform.data.arrays import Array, dense
from lossform.data.lazy import read_in_memory
from lossform.data.numbers import require_count, require_number
from lossform.data.threads import own_threads
from lossform.engine import solve as engine
from lossform.engine.check import evaluate
from lossform.errors import InputError
from lossform.model import Model, read_options, require_model, timed
from lossform.result import Fit
from lossform.subsets.search import Search
from lossform.terms.declaration import Cost
from lossform.terms.losses import L2, Loss


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TheilSenFit(Fit):
    """The result of `theil_sen`. With one column it keeps a copy of the points, for `slope_interval`."""

    _slopes: Slopes | None
    _bounds: tuple[float, float] | None

    @property
    def _title(self) -> str:
        return "Theil-Sen fit"

    def _headline(self) -> list[str]:
        """It minimises nothing, so its objective is not shown."""
        _, _, *others = super()._headline()
        return [f"{self._title}: estimate, {self.seconds:.3g} s", *others]

    def slope_interval(self, level: float = 0.95) -> tuple[float, float]:
        """Sen's distribution-free confidence interval for the slope."""
        if self._slopes is None or self._bounds is None:
            raise InputError(
                "Sen's interval is for one column, an intercept, and at most bounds on the slope. Use lf.intervals."
            )
        count = self._slopes.count
        reach = ndtri((1 + require_number(level, "level", 0, 1)) / 2) * self._slopes.spread_of_ranks()
        ranks = [max(round((count - reach) / 2) - 1, 0), min(round((count + reach) / 2), count - 1)]
        with np.errstate(all="ignore"):
            low, high = (float(np.clip(self._slopes.select([rank])[0], *self._bounds)) for rank in ranks)
        return low, high


@takes_formula
def theil_sen(
    X: Any,
    y: Any = None,
    model: Model = Model(L2()),
    *,
    data: Any = None,
    subset_size: int | None = None,
    max_subsets: int = 10_000,
    seed: int = 0,
    solver: str = "auto",
    tol: float = 1e-7,
    time_limit: float | None = None,
) -> TheilSenFit:
    """The Theil-Sen estimate.

    For one column, an intercept and at most bounds on the slope: the exact median of the slopes of all pairs
    with distinct x, and intercept = median(y − slope·x). Otherwise: the spatial median of the model's fits to
    subsets of `subset_size` rows; all subsets if there are at most `max_subsets`, else that many at random.
    """
    started, options = perf_counter(), read_options(solver, True, tol, time_limit)
    rows, count = read_in_memory(X, y, None, "theil_sen"), require_count(max_subsets, "max_subsets", 1)
    x = dense(rows.whole.X)[:, 0] if rows.p == 1 else None
    if x is not None and require_model(model).intercept and x.min() == x.max():
        raise InputError("Every x is the same, so no pair of rows has a slope. Give at least two distinct x values.")
    with own_threads(rows.p), np.errstate(all="ignore"):
        search = Search("theil_sen", require_model(model).on(rows), options, seed)
        if form := search.problem.declared.rowwise:
            left, right = form.slopes_beside(np.zeros(rows.n), search.survey.levels.spread)
            if not ((left <= 0) & (right >= 0)).all():
                raise InputError("theil_sen fits subsets exactly, but this loss is not least at r = 0. Use lf.ransac.")
        size, slopes = search.size(subset_size, "subset_size"), None
        found: dict[str, Any] = {}
        bounds = _slope_bounds(search) if size == 2 and model.intercept and x is not None else None
        if x is not None and bounds is not None:
            slopes = Slopes(x, rows.whole.y)
            slope = float(np.clip(slopes.median(), *bounds))
            theta = np.array([np.median(rows.whole.y - slope * x), slope])
        else:
            theta, found = _median_of_fits(search, search.require(search.candidates(count, size, exhaustive=True)))
        fit = replace(evaluate(search.problem, theta), status="time_limit" if search.expired else "estimate", **found)
        return timed(TheilSenFit(**fit.as_fields(), _slopes=slopes, _bounds=bounds), started)


def _slope_bounds(search: Search) -> tuple[float, float] | None:
    """The bounds on the slope, if the model has no other term; then the two-point fits have a closed form."""
    declared, program = search.problem.declared, search.batch.regulariser.as_given
    if declared.costs or declared.bounds or not search.batch.favours_zero:
        return None
    if len(program.c) > 2 or program.cones or program.A[:, 0].any():
        return None
    a = program.A[:, 1]
    live, equal = (a != 0) & (program.lo < 0), program.hi > 0
    ends = program.b / a + 0.0
    return ends[live & (equal | (a < 0))].max(initial=-np.inf), ends[live & (equal | (a > 0))].min(initial=np.inf)


def _median_of_fits(search: Search, z: Array) -> tuple[Array, dict[str, Any]]:
    """The spatial median, with each column centred and scaled robustly so that its units do not matter."""
    problem = search.problem
    X = dense(search.survey.rows.block(slice(None, None, -(-problem.rows.n // 20_000))).X)
    centre = np.median(X, axis=0) if problem.m.has_intercept else np.zeros(X.shape[1])
    away = np.abs(X - centre)
    scale = np.median(away, axis=0)
    scale = np.where(
        scale > 0,
        scale,
        np.where(away.any(axis=0), away.sum(axis=0) / (away > 0).sum(axis=0), search.survey.shape.spread),
    )
    B = np.diag(np.append(1.0, scale))
    B[0, 1:] = centre
    theta = search.survey.to_user(np.linalg.solve(B, spatial_median(search.batch.thetas(z) @ B.T)))
    if not problem.declared.rules:
        return theta, {}
    # A median of feasible fits is feasible. The nearest feasible point makes that exact, and checks it.
    m, B[0, 1:] = problem.m, centre + search.survey.origin[1:]
    distance = Cost("the distance", cp.sum_squares(B @ (cp.hstack([m.intercept, m.coef]) - theta)) / 2)
    nearest = replace(problem.declared, loss=Loss.of(None), costs=(distance,))
    fit = engine.fit(problem.with_declaration(nearest), search.options._replace(deadline=np.inf), theta)
    return fit.theta, {
        "violation": fit.violation,
        "solver": fit.solver,
        "variables": fit.variables,
    }


def spatial_median(points: Array) -> Array:
    """The point with the least sum of distances to the lines of `points`.

    Newton's steps where they shrink the gradient; else Weiszfeld's, in Vardi and Zhang's form for a point
    that lies on some of the data.
    """
    here = np.median(points, axis=0)
    if np.count_nonzero(np.ptp(points, axis=0)) <= 1:
        return here
    size = np.median(np.abs(points - here).max(axis=1))
    tiny = 1e-13 * (size + np.abs(here).max()) + 1e-300

    def pull(at: Array) -> tuple[Array, Array, Array]:
        """What is left of the gradient after the points at this place resist it; directions; 1/distances."""
        away = points - at
        distance = np.sqrt(np.einsum("ij,ij->i", away, away))
        inverse = np.where(distance > tiny, 1 / np.maximum(distance, tiny), 0.0)
        force = inverse @ away
        held = np.count_nonzero(distance <= tiny)
        return force * max(1 - held / (np.linalg.norm(force) + 1e-300), 0.0), away, inverse

    force, away, inverse = pull(here)
    for _ in range(1000):
        if np.linalg.norm(force) <= 1e-11 * len(points):
            break
        hessian = inverse.sum() * (1 + 1e-12) * np.eye(len(here)) - (away.T * inverse**3) @ away
        # The median is often one of the points, which steps only approach.
        options = (
            here + np.linalg.solve(hessian, force),
            points[inverse.argmax()],
            here + force / inverse.sum(),
        )
        for new, wanted in zip(options, (0.9 * np.linalg.norm(force), 0.0, np.inf), strict=True):
            if np.linalg.norm((found := pull(new))[0]) <= wanted:
                break
        moved, here, (force, away, inverse) = np.abs(new - here).max(), new, found
        if moved <= tiny:
            break
    return here
