"""Wide and sparse problems, and the memory of tall ones."""

import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
from scipy import optimize, sparse
from support import assert_solves, by_cvxpy, make_data, theta

import lossform as lf
from lossform.data.rows import Block
from lossform.solvers.proximal import Separable, proximal_gradient
from lossform.terms.symbols import Symbols

GROUPS = np.arange(400) // 4


def wide_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 400)) + 3
    return X, X[:, :6] @ [3, -3, 2, -2, 2, 1] + rng.standard_t(3, 50)


@pytest.mark.parametrize("loss", [lf.L2(), lf.Huber(1.0), lf.L1(), 30 * lf.LInf(), lf.LogCosh(1.0)])
@pytest.mark.parametrize(
    "penalty, constraints",
    [
        (lf.Lasso(10.0), None),
        (lf.Lasso(np.arange(400) % 199 / 8) + lf.Ridge(2.0), None),
        (lf.GroupLasso(15.0, GROUPS), None),
        (lf.GroupLasso(8.0, GROUPS) + 2 * lf.Lasso(2.0), lf.Bounds(0)),
        (lf.Lasso(10.0), lf.Bounds({9: 0.5, 1: 0}, 1)),
        (lf.Ridge(np.linspace(50, 500, 400)), None),
    ],
)
def test_wide_problems(loss, penalty, constraints):
    (X, y), weights = wide_data(), np.arange(50) % 3
    model = lf.Model(loss, penalty, constraints)
    fit = model.fit(X, y, weights=weights)
    assert_solves(fit, by_cvxpy(model, X, y, weights))
    assert isinstance(penalty, lf.Ridge) or np.count_nonzero(fit.coef) < 200


def test_wide_non_negative_least_squares_and_its_duals():
    X, y = wide_data()
    X = np.abs(X - 3)
    fit = lf.fit(X, y, lf.L2(), constraints={"sign": lf.Bounds(0)}, intercept=False)
    assert fit.objective == pytest.approx(optimize.nnls(X, y)[1] ** 2 / 2)
    np.testing.assert_allclose(fit.duals["sign"], -X.T @ fit.residuals, atol=1e-8)
    assert lf.fit(X, y, lf.L2(), constraints=lf.Bounds(0)).objective < 1e-20


def test_wide_lasso_at_hubers_own_scale_and_beyond_the_last_knot():
    X, y = wide_data()
    fit = lf.fit(X, y, penalty=lf.Lasso(25.0))
    assert fit.loss.delta == pytest.approx(1.345 * np.median(np.abs(fit.residuals)) / 0.67449, rel=1e-6)
    assert_solves(fit, by_cvxpy(lf.Model(fit.loss, lf.Lasso(25.0)), X, y))
    assert not lf.fit(X, y, lf.L1(), lf.Lasso(1e4)).coef.any()


@pytest.mark.parametrize("loss", [lf.L2(), lf.Huber(), lf.L1(), lf.LInf()])
@pytest.mark.parametrize("penalty", [None, lf.Lasso(2.0)])
def test_sparse_equals_dense(loss, penalty):
    rng, n = np.random.default_rng(0), 20_000
    columns = [
        sparse.random_array((n, 20 if penalty is None else 160), density=0.02, rng=rng),
        np.eye(3)[np.arange(n) % 3],
        1.7e9 + np.arange(n)[:, None],
    ]
    X = sparse.hstack([sparse.csr_array(part) for part in columns], format="csc")
    y = X[:, :5] @ np.arange(5) + np.arange(n) / n + rng.standard_t(3, n)
    fit, expected = lf.fit(X, y, loss, penalty), lf.fit(X.toarray(), y, loss, penalty)
    assert fit.objective == pytest.approx(expected.objective, rel=1e-6 if loss == lf.Huber() else 1e-9)


def peak_bytes(work):
    tracemalloc.start()
    result = work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak, result


def test_sparse_data_is_never_made_dense():
    X = sparse.random_array((200_000, 200), density=0.01, format="csr", rng=np.random.default_rng(0))
    peak, fit = peak_bytes(lambda: lf.fit(X, X @ np.ones(200) + make_data(200_000, 1)[1], lf.L1()))
    assert peak < 8 * 200_000 * 200 / 3 and abs(np.median(theta(fit)) - 1) < 0.2


@pytest.mark.parametrize("loss", [lf.L2(), lf.Huber(), lf.L1(), lf.LInf()])
def test_a_tall_fit_needs_less_than_half_of_x(loss):
    X, y = make_data(400_000, 20)
    assert peak_bytes(lambda: lf.fit(X, y, loss))[0] < X.nbytes / 2


@pytest.mark.parametrize("tau", [0.5, 0.75])
def test_a_rating_by_category_takes_few_passes(tau):
    rng, n = np.random.default_rng(0), 200_000
    X = (rng.random((n, 8)) < np.geomspace(0.01, 0.4, 8)).astype(float)
    y = (6 + X @ rng.normal(0, 0.4, 8) + rng.normal(0, 1.7, n)).round()
    fit = lf.fit(X, y, lf.Quantile(tau))
    distinct, counts = np.unique(np.column_stack([y, X]), axis=0, return_counts=True)
    whole = lf.fit(distinct[:, 1:], distinct[:, 0], lf.Quantile(tau), weights=counts, solver="highs", reduce=False)
    assert fit.objective == pytest.approx(whole.objective, rel=1e-9)
    assert fit.effort.passes <= 20


@pytest.mark.parametrize("intercept", [True, False])
def test_a_wide_square_root_lasso_in_any_units(intercept):
    X, y = make_data(30, 120)
    units = 2.0 ** np.random.default_rng(0).integers(-30, 40, 120)
    tame = by_cvxpy(lf.Model(cp.norm2, lf.Lasso(1.0), intercept=intercept), X + 3, y)
    fit = lf.fit((X + 3) * units, y, cp.norm2, lf.Lasso(units), intercept=intercept)
    assert fit.objective == pytest.approx(tame.problem.value, rel=1e-8) and np.count_nonzero(fit.coef) <= 30


@pytest.mark.parametrize("loss, unit", [(lf.L2(), 1e15), (lf.L1(), 1e15), (lambda r: cp.abs(r) ** 1.5, 1e6)])
def test_a_weak_lasso_on_many_columns_is_basis_pursuit(loss, unit):
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(12, 400)) * 10 ** rng.uniform(-1, 0, 400), rng.normal(size=12)
    least = optimize.linprog(np.ones(800), A_eq=np.hstack([X, -X]), b_eq=y).fun
    fit = lf.fit(X * unit, y, loss, lf.Lasso(1.0), intercept=False)
    assert np.abs(fit.coef).sum() * unit == pytest.approx(least, rel=1e-8)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_descent_alone_comes_near_the_lasso(form):
    X, y = make_data(300, 40)
    X, weights = X * np.geomspace(1e-3, 1e3, 40), np.arange(300.0) % 3
    alphas, loss = 5 * X.std(axis=0), lf.Huber(1.0)
    built = by_cvxpy(lf.Model(loss, lf.Lasso(alphas)), X, y, weights)
    holds = Separable(Symbols(300, 40, None, True), ((1.0, lf.Lasso(alphas)),), [])
    found = proximal_gradient(Block(form(X), y, weights, 0), loss.structure(300), holds, np.zeros(41), 1e-5)
    np.testing.assert_allclose(found[1:] * X.std(axis=0), built.coef.value * X.std(axis=0), atol=1e-2)


@pytest.mark.parametrize("seed", range(6))
def test_hubers_scale_is_exact_on_many_columns(seed):
    X, y = make_data(12, 160, seed)
    fit = lf.fit(X, y, lf.Huber(), lf.Lasso(0.03) + lf.Ridge(0.03))
    assert fit.loss.delta == pytest.approx(1.345 * np.median(np.abs(fit.residuals)) / 0.67449, rel=1e-5)
