"""The certificate: it accepts right answers from anywhere, and rejects wrong ones, those of a broken engine too."""

from contextlib import suppress
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.optimize import linprog
from support import LOSSES, make_data

import lossform as lf
from lossform.certificate.stationarity import Terms, componentwise, joint
from lossform.reductions import columns
from lossform.reductions.rows import iterate
from lossform.reductions.rows.scaled import ScaledProblem
from lossform.terms.program import Program


def l1_by_linprog(X, y, alpha=0.0, weights=None):
    """The intercept and coefficients, and the objective."""
    n, p = X.shape
    Z, w = np.column_stack([np.ones(n), X]), np.ones(n) if weights is None else weights
    cost = np.concatenate([np.tile(np.append(0, np.full(p, alpha)), 2), w, w])
    found = linprog(cost, A_eq=np.hstack([Z, -Z, np.eye(n), -np.eye(n)]), b_eq=y)
    return found.x[: p + 1] - found.x[p + 1 : 2 * p + 2], found.fun


def test_each_coefficient_is_measured_against_its_own_terms():
    terms = Terms(np.array([[1e9, 0.0], [-1e9, 0.0], [0.0, 3.0], [0.0, -1.0]]), np.ones(4), np.ones(4))
    assert_allclose(componentwise(np.ones(4) @ terms.A, terms.sums()[0]), [0.0, 0.5])


def test_the_joint_measure_sees_what_an_offset_hides():
    x, u = np.array([-1.0, 1.0]), np.array([-1.0, 1.0])
    terms = Terms(np.column_stack([np.ones(2), x + 1e6]), np.abs(u), np.abs(u))
    assert componentwise(u @ terms.A, terms.sums()[0]).max() < 2e-6
    assert joint(u @ terms.A, [terms], np.full(2, 1e-20)) == pytest.approx(1.0, rel=1e-3)


def test_check_accepts_the_answers_of_other_libraries():
    X, y = make_data(200)
    squares, (absolute, least) = np.linalg.lstsq(np.column_stack([np.ones(200), X]), y)[0], l1_by_linprog(X, y)
    assert lf.Model(lf.L2()).check(X, y, squares[1:], squares[0]).passed
    verdict = lf.Model(lf.L1()).check(X, y, absolute[1:], absolute[0])
    assert verdict.passed and verdict.objective == pytest.approx(least)
    verdict = lf.Model(lf.L1()).check(X, y, squares[1:], squares[0])
    assert not verdict.passed and "failed" in repr(verdict) and verdict.worst in repr(verdict)


@given(st.sampled_from(list(LOSSES)), st.sampled_from([None, lf.Lasso(1.0), lf.Ridge(3.0)]), st.integers(0, 10**6))
def test_check_passes_a_fit_and_fails_any_point_beside_it(loss, penalty, seed):
    (X, y), model = make_data(41, 3, seed), lf.Model(LOSSES[loss], penalty, lf.Bounds(upper=1.5))
    fit = model.fit(X, y)
    assert model.check(X, y, fit.coef, fit.intercept).passed
    moved = fit.theta + 1e-3 * np.random.default_rng(seed).normal(size=4)
    assert not model.check(X, y, moved[1:], moved[0]).passed


def test_the_gap_shrinks_with_the_error():
    (X, y), model = make_data(2000), lf.Model(lf.Huber(1.0), constraints=lambda m: cp.norm2(m.coef) <= 2)
    fit = model.fit(X, y)
    gaps = [model.check(X, y, fit.coef, fit.intercept + shift).gap for shift in (1e-1, 1e-3, 1e-5)]
    assert gaps[0] > 10 * gaps[1] > 100 * gaps[2] > 1e-5
    assert model.check(X, y, 1.1 * fit.coef, fit.intercept).violation > 0.01


@pytest.mark.parametrize(("coef", "intercept"), [([1, 2], 0.0), ([1, 2, 3, np.nan], 0.0), (1.0, 0.0), ([1] * 4, 1.0)])
def test_check_refuses_an_answer_of_the_wrong_form(coef, intercept):
    with pytest.raises(lf.InputError):
        lf.Model(lf.L2(), intercept=False).check(*make_data(), coef, intercept)


@pytest.mark.parametrize("loss", [lf.L2(), lf.L1(), lf.Huber(1.0), lf.LogCosh(1.0)], ids=repr)
def test_a_bug_in_the_row_reduction_is_caught(loss, monkeypatch):
    fold = iterate.fold
    monkeypatch.setattr(iterate, "fold", lambda rows, plan: fold(replace(rows, y=rows.y + 1e-3), plan))
    with pytest.raises(lf.NotConverged):
        lf.fit(*make_data(20_000), loss)


@pytest.mark.parametrize("loss", [lf.L2(), lf.Huber(1.0)], ids=repr)
def test_a_bug_in_the_gradient_is_caught(loss, monkeypatch):
    mean_moment = ScaledProblem.mean_moment
    monkeypatch.setattr(ScaledProblem, "mean_moment", lambda problem, moment: mean_moment(problem, moment) + 1e-4)
    with pytest.raises(lf.NotConverged):
        lf.fit(*make_data(20_000), loss)


@pytest.mark.parametrize("penalty", [lf.Lasso(10.0), lf.TotalVariation(10.0)], ids=repr)
def test_a_bug_in_the_scaling_is_caught(penalty, monkeypatch):
    scaled = Program.with_rows_scaled

    def too_wide(program, factors):
        return scaled(program._replace(lo=1.01 * program.lo, hi=1.01 * program.hi), factors)

    monkeypatch.setattr(Program, "with_rows_scaled", too_wide)
    with pytest.raises(lf.NotConverged):
        lf.fit(*make_data(100), lf.L2(), penalty)


@pytest.mark.parametrize("loss", [lf.L2(), lf.L1()], ids=repr)
def test_a_bug_in_the_column_working_set_is_caught(loss, monkeypatch):
    (X, y), excess = make_data(60, 200), columns._Columns.excess
    monkeypatch.setattr(columns._Columns, "excess", lambda *given: np.append(0.0, excess(*given)[1:]))
    with pytest.raises(lf.NotConverged):
        lf.fit(X, y + 50 * X[:, 0], loss, lf.Lasso(10.0))


def test_a_fast_form_that_differs_from_its_expression_is_caught():
    class Careless(lf.Loss):
        def __call__(self, r):
            return cp.huber(r, 1) / 2

        def structure(self, n):
            return lf.Huber(1.01).structure(n)

    with pytest.raises(lf.NotConverged, match="fast form"):
        lf.fit(*make_data(), Careless())


def test_a_subclass_is_defined_by_its_own_expression():
    @dataclass(frozen=True)
    class Doubled(lf.L1):
        def __call__(self, r):
            return 2 * cp.abs(r)

    X, y = make_data()
    assert lf.fit(X, y, Doubled()).objective == pytest.approx(2 * l1_by_linprog(X, y)[1])


def test_a_constant_block_in_a_stack_counts_whole():
    fit = lf.fit(*make_data(), lambda r: cp.norm(cp.vstack([r, np.full((2, 60), 2.0)]), axis=0))
    assert fit.objective == pytest.approx(np.sqrt(fit.residuals**2 + 8).sum())


@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_a_far_row_hides_no_column_of_a_wide_lasso(weight):
    (X, y), w = make_data(120, 170), np.append(weight, np.ones(119))
    X[0] = 1e7
    assert lf.fit(X, y, lf.L1(), lf.Lasso(3.0), weights=w).objective == pytest.approx(l1_by_linprog(X, y, 3.0, w)[1])


@pytest.mark.parametrize("loss", [lf.L1(), lf.L2(), lf.Huber(1.0)], ids=repr)
def test_a_heavy_row_does_not_hide_the_others(loss):
    X, y = make_data(20_000, 3)
    pinned = lf.fit(X[1:] - X[0], y[1:] - y[0], loss, intercept=False)
    assert_allclose(lf.fit(X, y, loss, weights=np.append(1e10, np.ones(19_999))).coef, pinned.coef, atol=3e-5)


def test_precision_weights_give_the_weighted_fit():
    X, y = make_data(30_000, 2)
    sigma = np.where(np.arange(30_000) % 50, 1.0, 1e6)
    y = y + sigma * np.random.default_rng(1).exponential(size=30_000)
    Z, theta = np.column_stack([np.ones(30_000), X]), np.zeros(3)
    for _ in range(40):
        root = np.sqrt(np.where(y > Z @ theta, 0.8, 0.2)) / sigma
        theta = np.linalg.lstsq(Z * root[:, None], y * root)[0]
    assert_allclose(lf.fit(X, y, lf.Expectile(0.8), weights=sigma**-2).theta, theta, rtol=1e-6)


def test_a_loud_group_does_not_hide_a_quiet_one():
    (x, y), quiet = make_data(30_000, 1), np.arange(30_000) % 4 == 0
    own = np.column_stack([np.ones(30_000), x])
    model = lf.Model(lambda r: cp.abs(r) ** 4, intercept=False)
    both = model.fit(np.hstack([own * quiet[:, None], own * ~quiet[:, None]]), np.where(quiet, y, 100 * y))
    assert_allclose(both.coef[:2], model.fit(own[quiet], y[quiet]).coef, rtol=1e-5)


def test_separable_data_has_no_optimal_logistic_fit():
    X, _ = make_data(300, 3)
    with pytest.raises((lf.Unbounded, lf.NotConverged), match="for ever"):
        lf.fit(X * np.sign(X[:, :1] - X[:, 1:2]), np.zeros(300), cp.logistic, intercept=False)


def test_units_near_underflow_give_the_right_fit_or_none():
    X, y = make_data()
    with suppress(lf.NotConverged, lf.InputError):
        assert_allclose(lf.fit(X * 1e-170, y).coef * 1e-170, lf.fit(X, y).coef, rtol=1e-6)


@pytest.mark.parametrize("size", [cp.sigma_max, cp.normNuc])
def test_a_matrix_constraint_that_does_not_bind_changes_nothing(size):
    X, y = make_data(100)
    held = lf.fit(X, y, lf.Huber(1.0), constraints=lambda m: size(cp.reshape(m.coef, (2, 2), order="F")) <= 20)
    assert_allclose(held.coef, lf.fit(X, y, lf.Huber(1.0)).coef, atol=1e-6)


@pytest.mark.parametrize("p", [301, 2001])
def test_nearly_dependent_columns_hide_nothing_among_many(p):
    a, z, noise = np.random.default_rng(1).normal(size=(3, 3000))
    X, y = np.eye(3000, p), 10 * z + noise
    X[:, 0], X[:, 1] = a, a + 1e-8 * z
    least = np.linalg.lstsq(np.column_stack([a, z])[p:], y[p:])[1][0] / 2  # the other columns take their own rows
    with suppress(*[lf.NotConverged] if p > 2000 else []):
        assert lf.fit(sparse.csr_array(X), y, lf.L2(), intercept=False).objective < 1.01 * least


@pytest.mark.parametrize("loss", [lf.L2(), lf.Huber(1.0), lambda r: cp.square(r[1:])])
def test_huge_coefficients_that_cancel_on_a_few_rows_excuse_nothing(loss):
    (x, y), dummy = make_data(500, 1), np.arange(500) < 100
    rest = lf.fit(x[100:], y[100:], lf.Huber(1.0) if loss == lf.Huber(1.0) else lf.L2(), intercept=False)
    X = np.column_stack([x, dummy, dummy])
    assert not lf.Model(loss, intercept=False).check(X, y + 50 * dummy, [*rest.coef, 1e17, -1e17]).passed


AT_ZERO = {
    "lasso": lf.Model(lf.L2(), lf.Lasso(100.0)),
    "bound": lf.Model(lf.L1(), constraints=lf.Bounds(0)),
    "group": lf.Model(lf.Huber(1.0), lf.GroupLasso(60.0, [[0], [1], [2]])),
    "own": lf.Model(lf.L1(), lambda m: 30 * cp.norm1(m.coef), lambda m: m.coef >= 0),
}


@pytest.mark.parametrize("offset", [0.0, 1e6])
@pytest.mark.parametrize("name", AT_ZERO)
def test_the_error_of_an_inexact_zero_shrinks_with_it(name, offset):
    rng, model = np.random.default_rng(0), AT_ZERO[name]
    X = rng.normal(size=(300, 3))
    y, X = 1 + X @ [2, 1, -0.1] + rng.standard_t(3, 300), X + offset
    fit = model.fit(X, y)
    assert fit.coef[2] == 0
    for error in (1e-2, 1e-5, 1e-8):
        verdict = model.check(X, y, fit.coef - [0, 0, error], fit.intercept + offset * error)
        assert error / 10 < max(verdict.gap, verdict.violation) < 10 * error


@pytest.mark.parametrize("model", [lf.Model(lf.L2(), lf.Lasso([0, 1e14])), lf.Model(lf.L2(), None, lf.Bounds(0))])
def test_a_coefficient_that_moves_no_prediction_is_not_thereby_a_zero(model):
    X, y = make_data(100, 2)
    X, y = X * [np.sign(np.cov(X[:, 0], y)[0, 1]), 0], y
    fit = model.fit(X, y)
    assert not model.check(X, y, [fit.coef[0], -1e-9 if model.penalty else -0.1], fit.intercept).passed


@pytest.mark.parametrize("loss", [lf.L2(), lf.L1(), lf.LInf()])
def test_the_gap_of_an_answer_to_an_exact_fit_shrinks_with_its_error(loss):
    X, coef = make_data(100, 3)[0], np.array([2.0, 1.0, 0.0])
    for error in (1e-2, 1e-5, 1e-9):
        verdict = lf.Model(loss, constraints=lf.Bounds(0)).check(X, X @ coef + 1, coef - error, 1.0)
        assert error / 10 < max(verdict.gap, verdict.violation) < 10 * error
