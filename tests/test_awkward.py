"""Bad scaling, degenerate data and exactness."""

from fractions import Fraction

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CORE_LOSSES, SOLVERS, assert_solves, by_cvxpy, make_data, theta

import lossform as lf

# Each for y in units of s, with the power of s by which it grows.
SCALED_LOSSES = st.sampled_from(
    [
        (lambda s: lf.L2(), 2),
        (lambda s: lf.L1(), 1),
        (lambda s: lf.Huber(s), 2),
        (lambda s: lf.Quantile(0.8), 1),
        (lambda s: lf.LInf(), 1),
        (lambda s: lf.LogCosh(s), 2),
        (lambda s: lambda r: cp.abs(r) ** 1.5, 1.5),
    ]
)
SEEDS, SIZES = st.integers(0, 10**6), st.sampled_from([25, 101, 4001])


def dyadic_data(n, seed):
    return tuple(np.round(values * 4096) / 4096 for values in make_data(n, 3, seed))


@given(
    SCALED_LOSSES,
    SIZES,
    SEEDS,
    st.lists(st.integers(-40, 50), min_size=5, max_size=5),
    st.integers(0, 30),
    st.booleans(),
)
def test_units_offsets_and_order_change_only_what_they_must(loss, n, seed, powers, offset, constrained):
    (X, y), (make, degree) = dyadic_data(n, seed), loss
    *units, s, weight = 2.0 ** np.array(powers)
    order, factors = np.random.default_rng(seed).permutation(n), np.array(units) / s

    def terms(factors, cost):
        ball = lambda m: [cp.norm2(cp.multiply(factors, m.coef)) <= 2, factors @ m.coef >= 1.5]  # noqa: E731
        return (lf.Lasso(0.1 * cost * factors), ball) if constrained else ()

    tame = lf.fit(X, y, make(1.0), *terms(np.ones(3), 1.0))
    wild_X, wild_y = ((X + 2.0**offset) * units)[order], ((y + 2.0**offset) * s)[order]
    wild = lf.fit(wild_X, wild_y, make(s), *terms(factors, weight * s**degree), weights=np.full(n, weight))
    np.testing.assert_allclose(wild.coef * factors, tame.coef, atol=1e-6)
    assert wild.objective / weight / s**degree == pytest.approx(tame.objective, rel=1e-8)


@given(st.sampled_from([lf.L2(), lf.L1(), lf.Huber(), lf.Expectile(0.3), lf.LogCosh(1.0)]), SIZES, SEEDS)
def test_weights_equal_repeated_rows(loss, n, seed):
    X, y = make_data(n, 3, seed)
    weights = np.random.default_rng(seed).integers(0, 4, n)
    y[weights == 0] = 1e12
    model = lf.Model(loss, lf.Ridge(0.5), lambda m: m.residuals <= 9)
    weighted, repeated = (
        model.fit(X, y, weights=weights),
        model.fit(X.repeat(weights, axis=0), y.repeat(weights)),
    )
    np.testing.assert_allclose(weighted.coef, repeated.coef, atol=1e-6)
    assert weighted.objective == pytest.approx(repeated.objective, rel=1e-6)


@given(SCALED_LOSSES, SEEDS, st.sampled_from(["plain", "skewed", "tied", "sorted"]))
def test_reduced_equals_whole(loss, seed, kind):
    X, y = make_data(6000, 3, seed)
    if kind == "skewed":
        X = np.column_stack([np.exp(2 * X), np.arange(6000) % 1500 == 7])
    X, y = (
        (X.round(), y.round().clip(0))
        if kind == "tied"
        else (X[y.argsort()], np.sort(y))
        if kind == "sorted"
        else (X, y)
    )
    reduced, whole = (lf.fit(X, y, loss[0](1.0), reduce=reduce) for reduce in (True, False))
    assert reduced.objective == pytest.approx(whole.objective, rel=1e-10)


@pytest.mark.parametrize("loss", [lf.Huber(0.5), lf.Huber(), lf.L1(), lf.Quantile(0.3), lf.LogCosh(0.5)])
@pytest.mark.parametrize("n, solver", [(41, solver) for solver in SOLVERS] + [(30_001, "auto")])
def test_how_far_an_outlier_lies_does_not_matter(loss, n, solver):
    X, y = make_data(n, 2)
    near, far = (lf.fit(X, np.where(np.arange(n) == 7, size, y), loss, solver=solver) for size in (200, 1e15))
    np.testing.assert_allclose(theta(far), theta(near), rtol=1e-6)


@pytest.mark.parametrize("loss", [lf.L1(), lf.Huber(1.0), lf.LogCosh(1.0), lf.EpsilonInsensitive(0.1)])
def test_constant_y_with_one_outlier(loss):
    X, _ = make_data(100, 2)
    near, far = (lf.fit(X, np.where(np.arange(100) == 7, size, 0.0), loss, lf.Ridge(1.0)) for size in (200, 1e15))
    np.testing.assert_allclose(theta(far), theta(near), atol=1e-7)


def exact_least_squares(Z, y):
    rows = [[Fraction(value) for value in row] for row in np.column_stack([Z, y])]
    system = [[sum(row[i] * row[j] for row in rows) for j in range(Z.shape[1] + 1)] for i in range(Z.shape[1])]
    for i in range(len(system)):
        pivot = [value / system[i][i] for value in system[i]]
        system = [
            pivot if k == i else [a - row[i] * b for a, b in zip(row, pivot, strict=True)]
            for k, row in enumerate(system)
        ]
    return np.array([float(row[-1]) for row in system])


@pytest.mark.parametrize("n, degree", [(60, 4), (60, 9), (3000, 8)])
def test_least_squares_on_raw_polynomials_is_as_accurate_as_qr(n, degree):
    x = np.linspace(3, 9, n)
    Z, y = x[:, None] ** np.arange(degree + 1), np.sin(x) + 0.01 * np.cos(40 * x)
    truth = exact_least_squares(Z, y)
    Q, R = np.linalg.qr(Z)
    errors = [
        np.abs(found / truth - 1).max() for found in (theta(lf.fit(Z[:, 1:], y, lf.L2())), np.linalg.solve(R, Q.T @ y))
    ]
    assert errors[0] <= 10 * errors[1]


@pytest.mark.parametrize("loss", CORE_LOSSES)
@pytest.mark.parametrize("n", [30, 5000])
def test_dependent_columns_are_named(loss, n):
    X, y = make_data(n, 2)
    group = np.eye(3)[np.arange(n) % 3]
    time = 1.7e9 + 60.0 * np.arange(n)
    frame = pd.DataFrame(
        np.column_stack([X, group, time, time / 3600, np.full(n, 0.1)]), columns=[*"abuvw", "s", "h", "one"]
    )
    fit, clean = lf.fit(frame, y, CORE_LOSSES[loss]), lf.fit(frame[[*"abuvs"]], y, CORE_LOSSES[loss])
    assert fit.unidentified == ("u", "v", "w", "s", "h", "one") and clean.unidentified == ()
    assert fit.objective == pytest.approx(clean.objective, rel=1e-8) and fit["one"] == 0
    assert lf.fit(frame, y, CORE_LOSSES[loss], lf.Ridge(1.0)).unidentified == ()


@pytest.mark.parametrize("loss", [*CORE_LOSSES.values(), lf.Huber(), lf.LogCosh(1.0), lambda r: cp.abs(r) ** 1.5])
@pytest.mark.parametrize("n, p", [(1, 1), (1, 3), (4, 9), (50, 3), (9000, 3), (20, 400)])
def test_exact_fits(loss, n, p):
    X, _ = make_data(n, p)
    for y in (X @ np.arange(p) / p + 0.1, np.full(n, 7.3), np.zeros(n)):
        fit = lf.fit(X, y, loss)
        np.testing.assert_allclose(fit.predict(X), y, atol=1e-10)
        assert fit.status == "optimal" and bool(fit.unidentified) == (p >= n)


@pytest.mark.parametrize("loss", [lf.L2(), lf.L1(), lf.Huber(), lf.Quantile(0.99)])
def test_a_dummy_with_a_single_one_in_a_million_rows(loss):
    X, y = make_data(1_000_000, 1)
    fit = lf.fit(np.column_stack([X, np.arange(len(y)) == 123_456]), y + 500 * (np.arange(len(y)) == 123_456), loss)
    assert abs(fit.residuals[123_456]) < 1e-6 and fit.unidentified == ()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "lasso", [lf.Lasso([30, 30, 30, 1e-9]), lambda m: 30 * cp.norm1(m.coef[:3]) + 1e-9 * cp.abs(m[3])]
)
def test_zeros_and_bounds_are_exact_and_a_small_coefficient_survives(solver, lasso):
    X = np.linalg.qr(np.column_stack([np.ones(40), make_data(40)[0]]))[0][:, 1:]
    y = X @ [100, 20, 90, 1e-6] + 5
    fit = lf.fit(X, y, lf.L2(), lasso, lambda m: [m[0] <= 0.1 + 0.2, m.intercept >= 5.3], solver=solver)
    assert (fit.coef[0], fit.coef[1], fit.intercept) == (0.1 + 0.2, 0, 5.3)
    np.testing.assert_allclose(fit.coef[2:], [60, 1e-6 - 1e-9], rtol=1e-6)


def test_groups_vanish_and_neighbours_fuse_exactly():
    X, y = make_data()
    assert list(lf.fit(X, y + X[:, 3], lf.L1(), lf.GroupLasso(20.0, [[0, 1], [2, 3]])).coef != 0) == [
        True,
        True,
        False,
        False,
    ]
    assert len(set(lf.fit(X * [1, 7, 0.3, 2], y, lf.L1(), constraints=lf.Monotone()).coef)) == 1


@pytest.mark.parametrize("loss", CORE_LOSSES)
@pytest.mark.parametrize(
    "terms",
    [
        {"constraints": lf.Simplex()},
        {"penalty": lambda m: 3 * cp.norm2(m.coef)},
        {"constraints": lambda m: cp.sum_squares(m.coef) <= 1},
    ],
)
def test_terms_that_hold_a_coefficient_far_below_its_columns_scale(loss, terms):
    X, y = make_data()
    model = lf.Model(CORE_LOSSES[loss], **terms)
    assert_solves(model.fit(X * [1, 1e-12, 1, 1], y), by_cvxpy(model, X * [1, 0, 1, 1], y))


@pytest.mark.parametrize("loss", [lf.L1(), lf.LogCosh(1.0), lambda r: cp.abs(r) ** 1.5])
def test_a_constraint_on_a_prediction_opens_no_null_direction(loss):
    X, y = make_data(30, 2)
    doubled = np.column_stack([X, X[:, 0] - X[:, 1]])
    fit, clean = (lf.fit(Z, y, loss, constraints=lambda m, Z=Z: m.predict(Z[:1]) <= -9) for Z in (doubled, X))
    assert fit.objective == pytest.approx(clean.objective, rel=1e-9) and np.abs(fit.coef).max() < 1e3


@pytest.mark.parametrize("size", [1e5, 1e9, 1e15])
def test_max_losses_with_one_far_outlier(size):
    X, y = make_data(200, 3)
    near, far = (np.where(np.arange(200) == 0, value, y) for value in (1e3, size))
    mixed = lf.L1() + lf.LInf()
    np.testing.assert_allclose(theta(lf.fit(X, far, mixed)), theta(lf.fit(X, near, mixed)), rtol=1e-6)
    excess = lf.fit(X, far, lf.SmoothLInf(1.0)).objective - lf.fit(X, far, lf.LInf()).objective
    assert -1e-15 * size <= excess <= np.log(400) + 1e-15 * size


def test_basis_pursuit():
    X, y = make_data(30, 100)
    model = lf.Model(lf.L2(), lf.Lasso(1.0), lambda m: m.residuals == 0)
    assert_solves(model.fit(X, y), by_cvxpy(model, X, y))


@pytest.mark.parametrize("loss", CORE_LOSSES)
def test_a_thin_ellipsoid(loss):
    X, y = make_data(200, 3)
    fit = lf.fit(X, y, CORE_LOSSES[loss], constraints=lambda m: cp.quad_form(m.coef, np.diag([1e16, 1, 1])) <= 1)
    flat = lf.fit(X[:, 1:], y, CORE_LOSSES[loss], constraints=lambda m: cp.norm2(m.coef) <= 1)
    assert fit.objective == pytest.approx(flat.objective, rel=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_a_whole_loss_in_large_units_is_not_called_infeasible(seed):
    X, y = make_data(20, seed=seed)

    def fit(s):
        terms = lambda m: 0.3 * s * cp.norm2(m.coef / s), lambda m: cp.sum_squares(m.coef / s) <= 1  # noqa: E731
        return lf.fit(X, y * s, lambda r: cp.sum_largest(cp.abs(r), 5), *terms)

    assert fit(1e9).objective == pytest.approx(1e9 * fit(1.0).objective, rel=1e-8)


@pytest.mark.parametrize("alpha", [1e-12, 1.0, 1e9])
def test_a_tube_that_holds_every_row(alpha):
    X, y = make_data()
    fit = lf.fit(X, y, lf.EpsilonInsensitive(100.0), lf.Ridge(alpha))
    assert np.abs(fit.coef).max() < 1e-9 and np.abs(fit.residuals).max() <= 100 + 1e-9


def test_an_exact_fit_of_a_power_loss_does_not_crawl():
    X, _ = make_data(2500, 3)
    fit = lf.fit(X + 100, X @ [0.25, 0.5, 0.875], lambda r: cp.abs(r) ** 1.5, constraints=lf.Bounds(0.25, 1))
    np.testing.assert_allclose(fit.coef, [0.25, 0.5, 0.875], rtol=1e-9)
    assert fit.effort.passes < 60


@pytest.mark.parametrize("solver", ["auto", "osqp"])
@pytest.mark.parametrize("loss", [lf.L2(), lf.L1(), lf.Huber()])
def test_an_own_penalty_settles_a_column_of_zeros(loss, solver):
    X, y = make_data(60, 3)
    X = np.column_stack([X, np.zeros(60)])
    prior = lf.fit(X, y, loss, lambda m: cp.sum_squares(m.coef - [1, 2, 3, 4]), solver=solver)
    smooth = lf.fit(X, y, loss, lambda m: cp.sum_squares(cp.diff(m.coef)), solver=solver)
    assert prior.coef[3] == pytest.approx(4) and smooth.coef[3] == pytest.approx(smooth.coef[2])
