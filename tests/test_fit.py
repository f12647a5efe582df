"""The result of a fit: known answers, Huber's own scale, duals, and the object itself."""

import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from support import SOLVERS, by_cvxpy, make_data, real_data, theta
from threadpoolctl import threadpool_info, threadpool_limits

import lossform as lf


@pytest.mark.parametrize("solver", [*SOLVERS, "PIQP"])
def test_stackloss_matches_r(solver):
    """MASS rlm run to convergence, and quantreg rq."""
    X, y = real_data("stackloss")
    np.testing.assert_allclose(
        theta(lf.fit(X, y, solver=solver)), [-41.026485, 0.8293858, 0.9260594, -0.1278463], rtol=1e-4
    )
    np.testing.assert_allclose(
        theta(lf.fit(X, y, lf.L1(), solver=solver)),
        [-39.68985507246, 0.83188405797, 0.57391304348, -0.06086956522],
        rtol=1e-9,
    )


@pytest.mark.parametrize("n", [15, 200, 5000, 60_000])
@pytest.mark.parametrize("kind", ["plain", "mostly zero", "a third shifted"])
def test_huber_finds_the_scale_that_iteration_from_least_squares_finds(n, kind):
    X, y = make_data(n, 2, seed=n)
    chance = np.random.default_rng(0).random(n)
    y = {"plain": y, "mostly zero": (y + 6) * (chance > 0.55), "a third shifted": y + 20 * (chance < 0.3)}[kind]
    expected = sm.RLM(y, sm.add_constant(X)).fit(maxiter=2000, tol=1e-12, conv="coefs")
    fit = lf.fit(X, y)
    np.testing.assert_allclose(theta(fit), expected.params, rtol=1e-4, atol=1e-5)
    assert fit.loss.delta == pytest.approx(1.345 * np.median(np.abs(fit.residuals)) / 0.67449, rel=1e-6)


@pytest.mark.parametrize("n", [40, 30_000])
def test_huber_collapses_to_l1_where_most_rows_fit_exactly(n):
    X, _ = make_data(n, 2)
    y = X @ [2, -1] + 1 + 50 * (np.arange(n) % 10 == 0)
    fit = lf.fit(X, y)
    assert fit.loss == lf.L1()
    np.testing.assert_allclose(theta(fit), [1, 2, -1], rtol=1e-12)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "constraints",
    [
        [lf.Bounds(0, 0.5), lf.Monotone(False), lf.Linear([1, 0, 1, 0], lower=0.8)],
        lf.Simplex(),
        lambda m: [m.intercept == 0.5, 3 * m[0] <= 2, m.predict([[1, 2, 3, 4]]) >= 5],
        lambda m: [2 * m.residuals <= 12, m.coef >= -5],
        lambda m: cp.norm_inf(m.residuals) <= 7.5,
    ],
)
def test_duals_are_cvxpys(constraints, solver):
    X, y = make_data()
    model = lf.Model(lf.L2(), lf.Ridge(1.0), constraints)
    X = X * [1, 10, 0.1, 1] + [0, 400, 0, 0]
    fit, built = model.fit(X, y, solver=solver), by_cvxpy(model, X, y)
    assert len(fit.duals) == len(built.problem.constraints) and any(np.any(dual) for dual in fit.duals)
    for dual, constraint in zip(fit.duals, built.problem.constraints, strict=True):
        assert np.shape(dual) == constraint.shape
        np.testing.assert_allclose(dual, constraint.dual_value, rtol=1e-4, atol=1e-4)


def test_named_duals_price_their_constraints():
    X, y = make_data()

    def fit(radius):
        return lf.fit(
            X,
            y,
            lf.Huber(1.0),
            constraints=lambda m: {"ball": cp.sum_squares(m.coef) <= radius, "idle": m[0] <= 9},
        )

    duals = fit(1.0).duals
    assert duals == {
        "ball": pytest.approx((fit(0.9999).objective - fit(1.0001).objective) / 2e-4, rel=1e-6),
        "idle": 0,
    }


def test_a_fit_is_immutable_and_pickles_without_x():
    X, y = make_data(5000, 20)
    frame = pd.DataFrame(X).add_prefix("x")
    fit = lf.fit(frame, y, lambda r: cp.abs(r) ** 1.5, constraints=lambda m: [m["x0"] <= 1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.intercept = 0
    stored = pickle.dumps(fit)
    copy = pickle.loads(stored)
    assert len(stored) < 2 * y.nbytes and copy.loss == "<lambda>" and copy["x0"] == 1
    np.testing.assert_array_equal(copy.predict(frame), fit.predict(frame))
    for array in (fit.coef, fit.residuals, copy.coef):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0
    model = lf.Model(lf.L1() + lf.L2() / 2, lf.Lasso(1.0), [lf.Bounds(0), lf.Simplex()])
    assert pickle.loads(pickle.dumps(model)) == model


def test_names_stay_text():
    X, y = make_data(p=2)
    fit = lf.fit(pd.DataFrame(X, columns=["<b>&", "two\nlines"]), y)
    assert "&lt;b&gt;&amp;" in fit._repr_html_() and "<b>" not in fit._repr_html_()
    assert "two\\nlines" in repr(fit) and "optimal" in repr(fit)


def test_the_same_call_gives_the_same_numbers_on_any_number_of_threads():
    X, y = make_data(200_000, 8)
    fits = []
    for threads in (1, 2):
        with threadpool_limits(threads), ThreadPoolExecutor(2) as pool:
            before = threadpool_info()
            fits += pool.map(lambda _: lf.fit(X, y), range(2))
            assert threadpool_info() == before
    assert len({theta(fit).tobytes() for fit in fits}) == 1
