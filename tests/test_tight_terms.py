"""Terms that leave the coefficients far less room than the data asks for, or a single point."""

import cvxpy as cp
import numpy as np
import pytest
from support import CORE_LOSSES, make_data

import lossform as lf

X, y = make_data(80, 3)
W = np.array([[1.0, 0.0, 5.0], [2.0, 3.0, 0.5]])

# Each has g(t·b, t) = t²·g(b, 1).
BUDGETS = {
    "sum_squares": lambda b, t: cp.sum_squares(b),
    "sum": lambda b, t: cp.sum(b**2),
    "written out": lambda b, t: b[0] ** 2 + 3 * b[1] ** 2 + cp.sum_squares(b[2:]) / 7,
    "dot": lambda b, t: W[1] @ b**2,
    "matrix": lambda b, t: W @ b**2,
    "multiply": lambda b, t: cp.sum(cp.multiply(1e9 * W[1], b**2) / 1e9),
    "max": lambda b, t: cp.max(b**2),
    "powers": lambda b, t: cp.sum(b**4 / t**2 + t**0.5 * cp.abs(b) ** 1.5),
    "huber": lambda b, t: cp.sum(cp.huber(b, t / 4)),
    "wide huber": lambda b, t: cp.sum(cp.huber(b, 1e9 * t)),
    "elastic net": lambda b, t: cp.sum_squares(b) + t * cp.norm1(b),
}


@pytest.mark.parametrize("t", [1e-3, 1e-9])
@pytest.mark.parametrize("name", BUDGETS)
def test_a_tight_budget_agrees_with_cvxpy_in_its_own_units(name, t):
    g, centred, b = BUDGETS[name], X - X.mean(axis=0), cp.Variable(3)
    rule = (g if name != "wide huber" else BUDGETS["sum"])(b, 1.0) <= 1
    # With coef = t·b, the loss is a constant plus t times this.
    cp.Problem(cp.Minimize((t * cp.sum_squares(centred @ b) / 2 - y @ centred @ b) / 100), [rule]).solve(
        "CLARABEL", tol_gap_abs=1e-10, tol_gap_rel=1e-10
    )
    fit = lf.fit(X, y, lf.L2(), constraints=lambda m: g(m.coef, t) <= t**2)
    np.testing.assert_allclose(fit.coef / t, b.value, atol=1e-4)
    np.testing.assert_allclose(fit.duals[0] * t / 100, rule.dual_value, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("name", BUDGETS)
def test_a_budget_of_zero_leaves_the_intercept(name):
    fit = lf.fit(X, y, lf.L2(), constraints=lambda m: BUDGETS[name](m.coef, 1.0) <= 0)
    assert (fit.coef == 0).all() and fit.intercept == pytest.approx(y.mean())
    assert np.isinf(fit.duals[0]).any() == (name != "elastic net")


def test_a_norm_held_at_zero_has_a_finite_dual():
    fit = lf.fit(X, y, lf.L2(), constraints=lambda m: cp.norm2(m.coef) <= 0)
    assert np.linalg.norm(X.T @ (y - y.mean())) * (1 - 1e-6) <= fit.duals[0] < np.inf


@pytest.mark.parametrize("loss", CORE_LOSSES)
@pytest.mark.parametrize(
    "rules, point",
    [
        (lambda m: [cp.norm2(m.coef) <= 1, m.coef[1] >= 1], [0, 1, 0]),
        (lambda m: [cp.sum(m.coef) == 1, cp.sum_squares(m.coef) <= 1 / 3], [1 / 3] * 3),
        (lambda m: [cp.norm2(m.coef) <= 1, cp.norm2(m.coef - np.array([2, 0, 0])) <= 1], [1, 0, 0]),
    ],
)
def test_constraints_that_only_touch_give_their_one_point(loss, rules, point):
    np.testing.assert_allclose(lf.fit(X, y, CORE_LOSSES[loss], constraints=rules).coef, point, atol=1e-6)


@pytest.mark.parametrize("unit", [1e2, 1e4, 1e6, 1e12])
def test_a_ball_that_is_multiplied_out_is_the_same_ball(unit):
    ball = lf.fit(X, y * unit, lf.L2(), constraints=lambda m: cp.norm2(m.coef + np.array([0.5, 0, 0])) <= 1.25**0.5)
    fit = lf.fit(X, y * unit, lf.L2(), constraints=lambda m: cp.sum(m.coef**2) + m.coef[0] <= 1)
    np.testing.assert_allclose(fit.coef, ball.coef, atol=1e-6)


@pytest.mark.parametrize("unit", [1e3, 1e6, 1e12])
@pytest.mark.parametrize("p", [1.5, 3, 4])
def test_a_heavy_power_penalty_balances_the_gradient(p, unit):
    fit = lf.fit(X, y * unit, lf.L2(), lambda m: 80 * unit * cp.sum(cp.abs(m.coef) ** p))
    gradient = (X - X.mean(axis=0)).T @ (y * unit - X @ fit.coef)
    expected = np.sign(gradient) * np.abs(gradient / (80 * unit * p)) ** (1 / (p - 1))
    np.testing.assert_allclose(fit.coef, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("p", [1.5, 3, 6])
def test_a_power_resolves_coefficients_of_many_sizes(p, seed):
    """The penalty's slopes at a chosen point are made the data's gradient there, so that point is the solution."""
    rng = np.random.default_rng(seed)
    units, columns = 10 ** rng.uniform(-4, 4, 5), rng.normal(size=(100, 5))
    slopes = units * rng.normal(size=5)
    coef = np.sign(slopes) * np.minimum(np.abs(slopes / p) ** (1 / (p - 1)), 1 / units)
    slopes = p * np.sign(coef) * np.abs(coef) ** (p - 1)
    residuals = np.linalg.lstsq(columns.T, slopes / units)[0]
    given = columns * units
    fit = lf.fit(given, given @ coef + residuals, lf.L2(), lambda m: cp.sum(cp.abs(m.coef) ** p), intercept=False)
    np.testing.assert_allclose(fit.coef, coef, rtol=1e-5, atol=1e-6 * np.abs(coef).max())
    np.testing.assert_allclose(fit.coef * units, coef * units, atol=1e-6)


def test_a_budget_of_cubes_leaves_most_rows_folded():
    X, y = make_data(20_000, 20)
    fit = lf.fit(X, y, lf.L1(), constraints=lambda m: cp.sum(cp.abs(m.coef) ** 3) <= 5)
    assert np.sum(np.abs(fit.coef) ** 3) == pytest.approx(5)
    assert fit.effort.passes <= 16
    assert fit.effort.kept_rows < 2000


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_power_of_an_own_variable_is_scaled_too(unit):
    b = cp.Variable(3)
    direct = lf.fit(X, y, lf.L2(), lambda m: 50 * cp.sum(cp.abs(m.coef) ** 3))
    fit = lf.fit(X, y, lf.L2(), lambda m: 50 * cp.sum(cp.abs(b) ** 3) / unit**3, lambda m: b == unit * m.coef)
    np.testing.assert_allclose(fit.coef, direct.coef, atol=1e-6)


@pytest.mark.parametrize("columns", [X[:6], 0 * X[:6]])
@pytest.mark.parametrize("loss", [lf.L2(), lambda r: cp.sum_largest(cp.square(r), 3)])
@pytest.mark.parametrize("penalty", [lambda b: cp.sum_squares(b) + 9 * cp.norm2(b), lambda b: cp.norm1(b) ** 2])
def test_a_constant_y_leaves_own_terms_at_zero(columns, loss, penalty):
    fit = lf.fit(columns, [3.0] * 6, loss, lambda m: penalty(m.coef), lambda m: cp.sum_squares(m.coef) <= m.intercept)
    np.testing.assert_allclose(fit.theta, [3, 0, 0, 0], atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("loss", ["l1", "l2"])
def test_an_exact_fit_ignores_a_penalty_that_is_zero_there(loss, seed):
    coef = -np.random.default_rng(seed).random(3)
    fit = lf.fit(X[:8], X[:8] @ coef + 3, CORE_LOSSES[loss], lambda m: cp.sum(cp.pos(m.coef - 1) ** 3))
    np.testing.assert_allclose(fit.coef, coef, atol=1e-9)
