"""Ways in which CVXPY and its solvers go silently wrong, none of which may reach a user of lossform."""

import cvxpy as cp
import numpy as np
import pytest
from support import SOLVERS, make_data

import lossform as lf

EYE, TARGET = np.eye(2), np.array([3.0, 0.0])


def fit_point(target, loss=lf.L2(), **terms):
    """coef is pulled towards `target`."""
    return lf.fit(np.eye(len(target)), target, loss, intercept=False, **terms)


def test_highs_bound_propagation():
    A = np.array([[1.0, -1.0]])
    for penalty in (
        lambda m: cp.abs(0.5 * (A @ m.coef)),
        lambda m: cp.abs(0.5 * (A[0] @ m.coef)),
        lambda m: cp.abs(0.5 * (m.coef @ A.T)),
    ):
        model = lf.Model(lf.L1(), penalty, intercept=False)
        assert model.fit(EYE, TARGET, solver="highs").objective == pytest.approx(1.5)
        assert model.build(EYE, TARGET).problem.solve("HIGHS") == pytest.approx(1.5)
    X, y = make_data()
    for loss in (lambda r: cp.maximum(0.25 * r, -0.75 * r), lf.LInf()):
        model, weights = lf.Model(loss), np.arange(60) % 3 + 1
        fit = model.fit(X, y, weights=weights, solver="highs")
        assert model.build(X, y, weights=weights).problem.solve("HIGHS") == pytest.approx(fit.objective)


def test_osqp_does_not_return_the_previous_answer():
    A = cp.Parameter((2, 2))
    model = lf.Model(1e-12 * lf.L2(), lambda m: cp.sum_squares(A @ m.coef - 1), intercept=False)
    for A.value in (
        EYE,
        np.array([[2.0, 1], [1, 2]]),
        np.array([[2.0, 0], [1, 2]]),
        np.array([[2.0, 1], [0, 2]]),
    ):
        np.testing.assert_allclose(
            model.fit(EYE, TARGET, solver="osqp").coef, np.linalg.solve(A.value, [1, 1]), rtol=1e-7
        )


def test_quad_form_keeps_its_small_directions():
    fit = fit_point([0.0, 500.0], constraints=lambda m: [cp.quad_form(m.coef, np.diag([1e12, 1])) <= 1, m.coef <= 100])
    assert fit.coef[1] == pytest.approx(1)


def test_psd_wrap_is_not_trusted():
    with pytest.raises(lf.InputError, match="indefinite"):
        fit_point(TARGET, penalty=lambda m: cp.quad_form(m.coef, cp.psd_wrap(np.diag([1.0, -1]))))
    Q = np.array([[2.0, 2], [0, 2]])
    fit = fit_point(TARGET, penalty=lambda m: cp.quad_form(m.coef, cp.psd_wrap(Q)))
    np.testing.assert_allclose(fit.coef, np.linalg.solve(EYE + Q + Q.T, TARGET))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("reduce", [True, False])
def test_scale_and_outliers(solver, reduce, capfd):
    how = {"solver": solver, "reduce": reduce}
    for far in (1e6, 1e9):
        fit = lf.fit(np.ones(5), [0, 0.1, 0.2, 0.3, far], lambda r: cp.sum(cp.huber(r)), intercept=False, **how)
        assert fit.coef[0] == pytest.approx(0.4)
    for loss in (lf.L2(), lf.L1(), lf.Huber()):
        assert lf.fit(1.7e9 + np.array([0, 1800, 3600]), [0, 1, 2], loss, **how).coef[0] == pytest.approx(1 / 1800)
    assert lf.fit([1e6], [3e6], cp.sum_squares, None, lambda m: m.coef <= 2.5, False, **how).coef[0] == 2.5
    fit = fit_point([1.0, 1.0], lambda r: 1e-8 * cp.sum_squares(r), constraints=lambda m: m.coef <= 5, **how)
    np.testing.assert_allclose(fit.coef, 1)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("centre, radius", [(0, 1e-6), (0, 1e6), (1e6, 1.0)])
def test_squares_far_from_one(centre, radius):
    fit = fit_point([9e6, 9e6], constraints=lambda m: cp.square(m.coef - centre) <= radius**2)
    np.testing.assert_allclose(fit.coef - centre, radius, rtol=1e-6)


@pytest.mark.parametrize(
    "terms, remedy",
    [
        ({"loss": lambda r: cp.abs(r - np.ones((2, 1)))}, "ravel"),
        ({"constraints": lambda m: m.predict(EYE) <= np.ones((2, 1))}, "ravel"),
        ({"loss": lambda r: cp.abs(np.array([1.0, 2.0]) * r)}, "cp.multiply"),
        ({"loss": lambda r: cp.power(r, 1.5)}, "cp.abs"),
        ({"loss": lambda r: r**3}, "cp.abs"),
        ({"penalty": lambda m: cp.sum(m.coef**3)}, "cp.abs"),
        ({"constraints": [cp.Variable(2) >= 5]}, "function of m"),
    ],
)
def test_expressions_that_do_not_mean_what_they_say(terms, remedy):
    with pytest.raises(lf.InputError, match=remedy):
        fit_point(TARGET, **terms)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("p", [1.0004, np.pi, 6])
def test_exponents_are_taken_as_written(p):
    fit = fit_point([-3.0], lambda r: cp.power(r if p == 6 else cp.abs(r), p), constraints=lf.Bounds(lower=2))
    assert fit.objective == pytest.approx(5**p, rel=1e-12)
    fit = fit_point([-9.0], penalty=lambda m: cp.power(m.coef if p == 6 else cp.abs(m.coef), p))
    assert fit.coef[0] + 9 == pytest.approx(p * (-fit.coef[0]) ** (p - 1), rel=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_infinite_bound_is_no_bound(solver):
    fit = fit_point([1e25, 3e25], constraints=lambda m: m.coef <= np.array([np.inf, 2e25]), solver=solver)
    np.testing.assert_allclose(fit.coef, [1e25, 2e25])


def test_smooth_linf_is_stable_at_low_temperature():
    X, y = make_data(20_000, 10)
    sharp = lf.fit(X, y, lf.LInf()).objective
    for t in (1.0, 1e-3, 1e-7):
        assert 0 <= lf.fit(X, y, lf.SmoothLInf(t)).objective - sharp <= t * np.log(2 * len(y))
