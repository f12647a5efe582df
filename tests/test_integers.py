"""Models with integer variables, against enumeration."""

from itertools import combinations, product

import cvxpy as cp
import numpy as np
import pytest
from support import make_data

import lossform as lf

X, y = make_data(30, 5)


def at_most(count, p):
    used = cp.Variable(p, boolean=True)
    return lambda m: [cp.abs(m.coef) <= 9 * used, cp.sum(used) <= count]


@pytest.mark.parametrize("solver", ["auto", "scipy"])
@pytest.mark.parametrize("outlier", [0, 500, 1e6, 1e12])
def test_the_best_subset_whatever_the_size_of_an_outlier(outlier, solver):
    near, far = (y + np.eye(30)[0] * size for size in (min(outlier, 500), outlier))
    best = min(combinations(range(5), 2), key=lambda subset: lf.fit(X[:, subset], near, lf.L1()).objective)
    fit = lf.fit(X, far, lf.L1(), constraints=at_most(2, 5), solver=solver)
    np.testing.assert_allclose(fit.coef[list(best)], lf.fit(X[:, best], near, lf.L1()).coef, atol=1e-5)
    assert (fit.status, fit.solver) == ("unchecked", "highs" if solver == "auto" else solver)


def test_only_the_listed_entries_are_integers():
    v = cp.Variable((2, 2), integer=[(0, 1), (1, 1)], name="v")
    target = np.array([0.3, 1.6, -0.7, 2.2])
    fit = lf.fit(np.eye(4), target, lf.L1(), None, lambda m: cp.vec(v, order="C") == m.coef, intercept=False)
    np.testing.assert_allclose(fit.variables["v"], [[0.3, 2], [-0.7, 2]], atol=1e-6)


def test_a_finite_set():
    allowed = [-1, 0.5, 2]
    errors = {coef: y - X @ coef for coef in product(allowed, repeat=5)}
    best = min(errors, key=lambda coef: np.abs(errors[coef] - np.median(errors[coef])).sum())
    fit = lf.fit(X, y, lf.L1(), constraints=lambda m: cp.FiniteSet(m.coef, allowed))
    np.testing.assert_allclose(fit.coef, best, atol=1e-6)


def test_logic():
    first, second = cp.Variable(boolean=True), cp.Variable(boolean=True)

    def one_or_the_other(m):
        return [cp.abs(m[0]) <= 9 * first, cp.abs(m[1]) <= 9 * second, cp.logic.Xor(first, second) == 1]

    best = min(lf.fit(np.delete(X, j, axis=1), y, lf.L1()).objective for j in (0, 1))
    assert lf.fit(X, y, lf.L1(), constraints=one_or_the_other).objective == pytest.approx(best)


def test_a_search_that_is_cut_short_is_not_called_finished():
    rng = np.random.default_rng(0)
    model, data = lf.Model(lf.L1(), constraints=at_most(15, 50)), (rng.normal(size=(200, 50)), rng.normal(size=200))
    fit = model.fit(*data, time_limit=1.0)
    assert fit.status == "time_limit" and np.count_nonzero(np.abs(fit.coef) > 1e-4) <= 15
    with pytest.raises(lf.NotConverged):
        model.fit(*data, solver="highs", solver_options={"mip_max_nodes": 1})


def test_no_integer_point_is_an_error():
    whole = cp.Variable(integer=True)
    with pytest.raises(lf.NotConverged, match="no point that meets the integer constraints"):
        lf.fit(X, y, lf.L1(), constraints=lambda m: [m[0] == whole, cp.abs(m[0] - 0.5) <= 0.1])
