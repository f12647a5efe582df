"""Losses that are not convex."""

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from support import make_data, real_data

import lossform as lf

LMROB = {  # from R's robustbase
    "stackloss": ([-41.524612, 0.93884548, 0.57955274, -0.11292186], 1.9123519),
    "stars": ([-4.9693877, 2.2531613], 0.4714579),
    "hbk": ([-0.18961614, 0.085273566, 0.041013149, -0.053713401], 0.7891732),  # with nResample=5000
    "engel": ([85.523508, 0.55388344], 76.327898),
}
LOSSES = {  # each with its formula in NumPy
    "tukey": (lf.Tukey(4.0), lambda r: 16 / 6 * (1 - np.maximum(1 - (r / 4) ** 2, 0) ** 3)),
    "cauchy": (lf.Cauchy(2.0), lambda r: 2 * np.log1p((r / 2) ** 2)),
    "welsch": (lf.Welsch(3.0), lambda r: 4.5 * (1 - np.exp(-((r / 3) ** 2)))),
    "ratio": (lf.Nonconvex(lambda r: r**2 / (4 + r**2)), lambda r: r**2 / (4 + r**2)),
    "truncated": (lf.Nonconvex(lambda r: cp.minimum(r**2, 9)), lambda r: np.minimum(r**2, 9)),
    "kinked": (lf.Nonconvex(lambda r: cp.log1p(cp.abs(r))), lambda r: np.log1p(np.abs(r))),
    "steep": (lf.Nonconvex(lambda r: cp.multiply(r**2, r**2)), lambda r: r**4),
    "sum": (lf.Cauchy(2.0) + 0.1 * lf.L2(), lambda r: 2 * np.log1p((r / 2) ** 2) + 0.05 * r**2),
}


@pytest.mark.parametrize("name", LMROB)
def test_tukey_and_mm_equal_lmrob(name):
    (X, y), (expected, scale) = real_data(name), LMROB[name]
    fit = lf.fit(X, y, lf.Tukey())
    assert fit.status == "stationary" and fit.loss.c == pytest.approx(4.685061 * scale, rel=1e-5)
    np.testing.assert_allclose([fit.theta, lf.mm(X, y).theta], [expected] * 2, rtol=1e-4)


def test_efficiency_equals_lmrob():
    fit = lf.mm(*real_data("stackloss"), efficiency=0.85)
    np.testing.assert_allclose(fit.theta, [-37.562004, 0.81777022, 0.54460331, -0.073268487], rtol=1e-4)


@pytest.mark.parametrize("solver", ["auto", "osqp"])
@pytest.mark.parametrize("name", LOSSES)
def test_no_nearby_feasible_point_is_lower(name, solver):
    (loss, rho), (X, y), rng = LOSSES[name], make_data(120), np.random.default_rng(1)
    weights, model = rng.integers(0, 3, 120), lf.Model(loss, lf.Lasso(2.0), lf.Bounds(upper=1.5))
    fit = model.fit(X, y, weights=weights, solver=solver, start=lf.fit(X, y))

    def objective(theta):
        coef = np.minimum(theta[1:], 1.5)
        return weights @ rho(y - theta[0] - X @ coef) + 2 * np.abs(coef).sum()

    assert fit.status == "stationary" and fit.gap <= 1e-7 and fit.coef.max() <= 1.5
    assert fit.objective == pytest.approx(objective(fit.theta), rel=1e-12)
    assert min(objective(fit.theta + 1e-5 * step) for step in rng.normal(size=(200, 5))) > fit.objective
    assert model.check(X, y, fit.coef, fit.intercept, weights=weights).passed
    assert not model.check(X, y, fit.coef, fit.intercept + 1e-3, weights=weights).passed


@given(st.sampled_from(list(LOSSES)), st.integers(0, 1000))
def test_a_fit_is_never_above_its_start(name, seed):
    (loss, rho), (X, y) = LOSSES[name], make_data(50, 2, seed)
    start = np.random.default_rng(seed).normal(size=3)
    assert lf.fit(X, y, loss, start=start).objective <= rho(y - start[0] - X @ start[1:]).sum()


def test_cauchy_equals_scipy():
    X, y = make_data(5000)
    tight = dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
    found = optimize.least_squares(lambda t: y - t[0] - X @ t[1:], np.zeros(5), loss="cauchy", f_scale=2.0, **tight)
    fit = lf.fit(X, y, lf.Cauchy(2.0))
    np.testing.assert_allclose([*fit.theta, fit.objective], [*found.x, found.cost], rtol=1e-6, atol=1e-7)
    lazy = lf.fit(da.from_array(X, (2000, 4)), da.from_array(y, 2000), lf.Cauchy(2.0))
    np.testing.assert_allclose(lazy.theta, fit.theta, atol=1e-6)


def test_the_start_chooses_the_basin():
    x = np.linspace(1, 2, 100)
    y = np.where(np.arange(100) % 5 < 3, 10 * x, -10 * x) + 0.1 * np.random.default_rng(0).normal(size=100)
    assert lf.fit(x, y, lf.Tukey(1.0)).coef == pytest.approx([10], abs=0.2)
    assert lf.fit(x, y, lf.Tukey(1.0), start=[0, -10]).coef == pytest.approx([-10], abs=0.2)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_and_offsets_change_nothing(unit):
    X, y = make_data(200)
    fit, moved = lf.fit(X, y, lf.Welsch()), lf.fit(X + 1e6, unit * (y + 1e6), lf.Welsch())
    np.testing.assert_allclose(moved.coef / unit, fit.coef, atol=1e-6)


@pytest.mark.parametrize(
    ("written", "convex"),
    [
        (lambda r: cp.sqrt(1 + r**2), lambda r: cp.norm(cp.vstack([r, np.ones(r.shape)]), axis=0)),
        (lambda r: cp.log(1 + cp.exp(r - 1)) + cp.abs(r + 1), lambda r: cp.logistic(r - 1) + cp.abs(r + 1)),
    ],
)
def test_a_convex_function_that_breaks_the_rules_reaches_its_minimum(written, convex):
    X, y = make_data(200)
    with pytest.raises(lf.InputError, match="Nonconvex"):
        lf.fit(X, y, written)
    np.testing.assert_allclose(lf.fit(X, y, lf.Nonconvex(written)).theta, lf.fit(X, y, convex).theta, atol=1e-6)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda r: cp.sqrt(cp.abs(r)), "infinite slope"),
        (lambda r: cp.log1p((r - 1) ** 2), "does not rise"),
        (lambda r: cp.minimum(cp.pos(cp.abs(r) - 1), 2), "kink away from 0"),
        (lambda r: cp.log1p(cp.sum_squares(r)), "not one function of each"),
    ],
)
def test_a_loss_that_reweighting_cannot_take_is_refused_by_name(function, cause):
    with pytest.raises(lf.InputError, match=f"Nonconvex.*{cause}"):
        lf.fit(*make_data(), lf.Nonconvex(function))


def test_a_limit_on_residuals_holds_for_rejected_rows_too():
    fit = lf.fit(*make_data(100), lf.Tukey(2.0), constraints=lambda m: m.residuals <= 7)
    assert fit.status == "stationary" and fit.residuals.max() == pytest.approx(7)


def test_wide_data_starts_from_the_median_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 200))
    y = 5 * X[:, 0] + 0.1 * rng.normal(size=80) + 50 * (np.arange(80) < 8)
    assert lf.fit(X, y, lf.Cauchy(2.0), lf.Lasso(15.0)).coef[0] == pytest.approx(5, abs=0.4)
    with pytest.raises(lf.InputError, match="Give c"):
        lf.fit(X, y, lf.Cauchy(), lf.Lasso(15.0))


@pytest.mark.parametrize("method", [lf.mm, lf.lts])
def test_weights_are_repeat_counts(method):
    (X, y), counts = make_data(60, 1), np.random.default_rng(0).integers(0, 4, 60)
    fit, repeated = method(X, y, weights=counts), method(X.repeat(counts, axis=0), y.repeat(counts))
    np.testing.assert_allclose(fit.theta, repeated.theta, atol=1e-5)
    assert not fit.inliers[counts == 0].any()


def test_tune_takes_them():
    X, y = make_data(100)
    tuned = lf.tune([lf.Model(lf.Tukey(c)) for c in (4.0, 400.0)], X, y, 3)
    assert tuned.best == 0 and tuned.fit.status == "stationary"
    assert lf.tune(lf.Model(lf.Tukey(), lf.Lasso()), X, y, 2, steps=2).best == 1


def test_a_penalty_that_pulls_the_fit_between_two_clusters_ends_on_the_larger():
    dummy = np.arange(200) < 60
    fit = lf.fit(dummy, 100 * dummy + np.random.default_rng(0).normal(size=200), lf.Tukey(), lf.Lasso(1e5))
    assert fit.theta == pytest.approx([0, 0], abs=0.3)


def test_a_numpy_function_in_a_loss_is_refused():
    with pytest.raises(lf.InputError, match="CVXPY's own functions"):
        lf.fit(np.arange(9.0), np.arange(9.0) % 4, lf.Nonconvex(lambda r: np.log1p(r**2)))
