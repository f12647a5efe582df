"""Models that are not one function of a tall dense residual: sparse structure, pasted terms, constants for each row,
shared variables, many constraints, and more columns than rows."""

import logging
import tracemalloc

import cvxpy as cp
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, sparse
from support import LOSSES, assert_solves, by_cvxpy, make_data

import lossform as lf
from lossform.compiler import atoms
from lossform.solvers.normal import DenseSystem, LowRank
from lossform.solvers.sparse_normal import SparseSystem

N, P = 40, 4
RNG = np.random.default_rng(0)
SIGNS, WIDTHS, MASK, G = (
    RNG.choice([-1.0, 1.0], N),
    RNG.uniform(0.1, 0.9, N),
    RNG.random(N) < 0.7,
    RNG.normal(size=(3, P)),
)
SHARED = cp.Variable(name="shared", nonneg=True)
OWN_LOSSES = {
    "norm": cp.norm2,
    "hinge": lambda r: cp.pos(cp.multiply(SIGNS, r)) + cp.square(r) / 10,
    "logistic": lambda r: cp.logistic(cp.multiply(SIGNS, r)) + cp.square(r) / 10,
    "widths": lambda r: cp.pos(cp.abs(r) - WIDTHS),
    "negative widths": lambda r: cp.pos(cp.abs(r) - WIDTHS + 0.5),
    "deltas": lambda r: cp.multiply(WIDTHS**2, cp.huber(r / WIDTHS, 1)),
    "taus": lambda r: cp.maximum(cp.multiply(WIDTHS, r), cp.multiply(WIDTHS - 1, r)),
    "censored": lambda r: cp.sum_squares(r[MASK]) + cp.sum_squares(cp.neg(r[~MASK])),
    "dead zones": lambda r: cp.square(cp.pos(cp.abs(r) - WIDTHS)),
    "powers": lambda r: WIDTHS @ cp.abs(r) ** 1.5,
    "barrier": lambda r: -cp.log(1 - cp.square(r / 30)),
    "inverse": lambda r: cp.inv_pos(40 - r) + cp.inv_pos(40 + r),
    "largest": lambda r: cp.sum_largest(cp.abs(r), 7.5),
    "largest squares": lambda r: cp.sum_largest(cp.square(r), 7),
    "cvar": lambda r: cp.cvar(r, 0.8) + cp.cvar(-r, 0.6),
    "joint scale": lambda r: SHARED + cp.huber(r, 1.35, SHARED),
    "joint squares": lambda r: 10 * SHARED + cp.quad_over_lin(r, SHARED),
    "pairs": lambda r: cp.max(cp.norm(cp.reshape(r, (2, N // 2), order="F"), axis=0)),
    "differences": lambda r: cp.norm1(cp.diff(r)) + cp.norm_inf(r),
    "running sum": lambda r: cp.norm1(cp.cumsum(r)),
}
PENALTIES = [
    None,
    lambda m: 2 * cp.norm1(m.coef) + cp.sum_squares(m.coef),
    lambda m: cp.norm2(G @ m.coef - 1) + cp.huber(m.intercept - 1, 0.5),
    lambda m: 3 * cp.tv(m.coef) - cp.min(m.coef),
    lambda m: cp.sum(cp.max(cp.abs(cp.reshape(m.coef, (2, 2), order="F") @ G[:2]), axis=1)),
    lf.GroupLasso(2.0, [[0, 1], [2, 3]]),
]
CONSTRAINTS = [
    None,
    lf.Simplex(),
    lambda m: [cp.abs(G @ m.coef) <= 0.5, m.coef[0] == 0.3],
    lambda m: [2 * cp.sum_squares(m.coef) <= 1, cp.norm1(m.coef) <= 1.2 - m.coef[1]],
    lambda m: [cp.reshape(m.coef, (2, 2), order="C") >= G[:2, :2], cp.minimum(m.coef[:2], m.intercept) >= -1],
    lambda m: [m.residuals <= 3],
]


def signal(n, seed=0):
    rng = np.random.default_rng(seed)
    return sparse.eye_array(n, format="csr"), np.sin(np.linspace(0, 5, n)) + 0.3 * rng.standard_t(3, n)


def panel(n, units):
    (X, y), unit = make_data(n, 3), np.arange(n) % units
    dummies = sparse.csr_array((np.ones(n), (np.arange(n), unit)))
    return sparse.hstack([X, dummies], format="csr"), y + np.cos(unit)


@pytest.mark.parametrize("name", OWN_LOSSES)
@settings(max_examples=6)
@given(st.sampled_from(PENALTIES), st.sampled_from(CONSTRAINTS), st.integers(0, 10**6))
@pytest.mark.filterwarnings("ignore")
def test_own_terms_agree_with_cvxpy(name, penalty, constraints, seed):
    X, y = make_data(N, P, seed)
    model = lf.Model(OWN_LOSSES[name], penalty, constraints)
    fit = model.fit(X, y.clip(-15, 15))
    assert_solves(fit, by_cvxpy(model, X, y.clip(-15, 15)))


@pytest.mark.parametrize("constraints", CONSTRAINTS[1:])
@pytest.mark.parametrize("loss", [lf.L2(), cp.norm2])
def test_duals_are_those_of_cvxpy(loss, constraints):
    (X, y), model = make_data(N, P), lf.Model(loss, None, constraints)
    for ours, theirs in zip(model.fit(X, y).duals, by_cvxpy(model, X, y).problem.constraints, strict=True):
        assert_allclose(ours, theirs.dual_value, rtol=1e-3, atol=1e-4)


def test_a_misread_atom_is_caught(monkeypatch):
    add_rows = atoms.Reader._add_rows
    monkeypatch.setattr(atoms.Reader, "_add_rows", lambda reader, e, w, *box: add_rows(reader, e, 1.1 * w, *box))
    with pytest.raises(lf.NotConverged):
        lf.fit(*make_data(), lf.L2(), lambda m: cp.norm1(m.coef))


@pytest.mark.parametrize("shape", ["banded", "full columns", "long rows", "wide", "filled", "cones"])
def test_the_sparse_normal_equations_equal_the_dense(shape):
    rng, k = np.random.default_rng(1), 300
    A = sparse.vstack(
        [sparse.eye_array(k), sparse.diags_array([1, -2, 1], offsets=[0, 1, 2], shape=(k - 2, k), dtype=float)]
    ).toarray()
    updates = []
    if shape == "full columns":
        A[:, :3] = rng.normal(size=(len(A), 3))
    elif shape in ("long rows", "wide"):
        A = np.vstack([A[:k] if shape == "wide" else A, rng.normal(size=(20, k))])
    elif shape == "filled":
        A = np.vstack([A, sparse.random_array((3000, k), density=0.03, rng=rng).toarray()])
    elif shape == "cones":
        updates = [LowRank(np.arange(k).reshape(-1, 3), rng.random((100, 2)), rng.normal(size=(100, 2, 3)))]
    curvature, rhs = np.diag(rng.random(k)), rng.normal(size=k)
    system = SparseSystem(sparse.csr_array(curvature), sparse.csr_array(A))
    for _ in range(2):
        d = 10 ** rng.uniform(-3, 3, len(A))
        expected = DenseSystem(curvature, A).factor(d, np.full(k, 1e-9), updates)(rhs)
        assert_allclose(system.factor(d, np.full(k, 1e-9), updates)(rhs), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_smooths_a_signal(name):
    X, y = signal(400)
    model = lf.Model(LOSSES[name], lambda m: 5 * cp.norm1(cp.diff(m.coef, 2)), intercept=False)
    assert_solves(model.fit(X, y), by_cvxpy(model, X, y))


def test_a_trend_with_long_straight_runs_is_certified():
    X, y = signal(20_000)
    t, alpha = np.arange(20_000), 3e7
    fit = lf.fit(X, y, lf.L2(), lambda m: alpha * cp.norm1(cp.diff(m.coef, 2)), intercept=False)
    assert_allclose(fit.coef, np.polyval(np.polyfit(t, y, 1), t), atol=1e-6)  # so heavy a penalty allows no bend


def test_isotonic_regression_is_exact_and_small():
    X, y = signal(30_000)
    tracemalloc.start()
    fit = lf.fit(X, y + np.linspace(0, 9, 30_000), lf.L2(), constraints=lf.Monotone(), intercept=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(fit.coef, optimize.isotonic_regression(y + np.linspace(0, 9, 30_000)).x, atol=1e-8)
    assert (np.diff(fit.coef) >= 0).all() and peak < 1500 * 30_000


@pytest.mark.parametrize(("offset", "unit"), [(1e6, 1.0), (0.0, 1e-8), (0.0, 1e9)])
def test_a_signal_may_have_any_units_and_outliers(offset, unit):
    X, y = signal(3000)
    tame = lf.fit(X, np.where(np.arange(3000) == 9, 50, y), lf.Huber(1.0), lf.TotalVariation(5.0), intercept=False)
    y = unit * np.where(np.arange(3000) == 9, 1e12, y) + offset
    wild = lf.fit(X, y, lf.Huber(unit), lf.TotalVariation(5.0 * unit), intercept=False)
    assert_allclose((wild.coef - offset) / unit, tame.coef, atol=1e-6)


def test_thousands_of_fixed_effects_are_the_within_fit():
    X, y = panel(32_000, 8000)
    dense = X[:, :3].toarray()
    within = [values - np.tile(values.reshape(4, 8000, -1).mean(axis=0), (4, 1)) for values in (dense, y[:, None])]
    fit = lf.fit(X, y, lf.L2(), intercept=False)
    assert_allclose(fit.coef[:3], np.linalg.lstsq(*within)[0][:, 0], rtol=1e-8)
    assert not fit.unidentified
    assert lf.fit(X, y, lf.L2()).unidentified == tuple(range(3, 8003))


def test_huber_finds_its_scale_on_sparse_data():
    (X, y), weights = panel(2000, 200), np.arange(2000) % 7
    fit = lf.fit(X, y, intercept=False, weights=weights)
    assert "one program" in fit.effort.route
    assert_allclose(fit.coef, lf.fit(X.toarray(), y, intercept=False, weights=weights).coef, atol=1e-5)


def test_sparse_models_without_a_solution_say_why():
    X, y = signal(3000)
    with pytest.raises(lf.Infeasible, match="cannot all hold"):
        lf.fit(X, y, lf.L2(), None, [lf.Monotone(), lambda m: m.coef[0] >= m.coef[-1] + 1], intercept=False)
    with pytest.raises(lf.Unbounded):
        lf.fit(X, y, lf.L1(), lambda m: 2 * cp.sum(m.coef), intercept=False)


@pytest.mark.parametrize(
    ("pasted", "built_in"),
    [
        ((lambda m: 9 * cp.norm1(m.coef) + cp.sum_squares(m.coef), None), (lf.Lasso(9) + lf.Ridge(2), None)),
        ((lambda m: 9 * cp.sum(cp.abs(m.coef)), lambda m: m.coef >= 0), (lf.Lasso(9), lf.Bounds(0))),
        (
            (lambda m: 9 * sum(cp.norm2(m.coef[j::4]) for j in range(4)), None),
            (lf.GroupLasso(9, np.arange(400) % 4), None),
        ),
    ],
)
def test_a_pasted_penalty_takes_the_route_of_the_built_in_one(pasted, built_in):
    X, y = make_data(50, 400)
    ours, theirs = (lf.fit(X, y, lf.L2(), *terms) for terms in (pasted, built_in))
    assert ours.effort.route.startswith("columns") and ours.objective == pytest.approx(theirs.objective)
    assert_allclose(ours.duals, theirs.duals)


@pytest.mark.parametrize(
    "penalty", [lambda m: 9 * cp.norm1(m.coef - 1), lambda m: 9 * cp.tv(m.coef) + cp.norm2(m.coef)]
)
def test_a_penalty_that_only_resembles_a_built_in_one_is_its_own(penalty):
    (X, y), model = make_data(40, 200), lf.Model(lf.L2(), penalty)
    assert_solves(model.fit(X, y), by_cvxpy(model, X, y))


def test_basis_pursuit_needs_no_loss():
    X, coef = np.random.default_rng(0).normal(size=(60, 300)), np.where(np.arange(300) % 60 == 0, 2.0, 0.0)
    fit = lf.fit(X, X @ coef, None, lambda m: cp.norm1(m.coef), lambda m: m.residuals == 0, intercept=False)
    assert_allclose(fit.coef, coef, atol=1e-9)
    assert np.count_nonzero(fit.coef) == 5


def test_thousands_of_constraints_go_through_a_working_set():
    (x, y), grid = make_data(300, 1), np.linspace(-3, 3, 20_000)
    X, rows = (np.polynomial.chebyshev.chebvander(v / 4, 6)[:, 1:] for v in (x[:, 0], grid))
    model = lf.Model(lf.Huber(1.0), None, lambda m: cp.abs(m.predict(rows)) <= 2)
    fit = model.fit(X, y)
    assert_solves(fit, by_cvxpy(model, X, y))
    assert fit.effort.kept_rows < 5000


def test_a_constant_for_each_row_is_reduced():
    (X, y), widths = make_data(60_000, 3), np.where(np.arange(60_000) % 2, 0.5, 2.0)
    fit = lf.fit(X, y, lambda r: cp.pos(cp.abs(r) / widths - 1))
    scaled = lf.fit(
        np.column_stack([np.ones(60_000), X]) / widths[:, None], y / widths, lf.EpsilonInsensitive(1), None, None, False
    )
    assert_allclose(fit.theta, scaled.coef, atol=1e-7)
    assert fit.effort.kept_rows < 12_000


def labelled(n):
    X, y = make_data(n, 3)
    signs = np.where(y > 1, 1.0, -1.0)
    return X, signs, lambda r: cp.logistic(cp.multiply(signs, r))


def test_intervals_of_a_logistic_fit_are_those_of_statsmodels():
    X, signs, loss = labelled(3000)
    found, theirs = (
        lf.intervals(lf.Model(loss), X, 0 * signs),
        sm.Logit(signs > 0, sm.add_constant(X)).fit(cov_type="HC0", disp=0),
    )
    assert_allclose(found.fit.theta, theirs.params, rtol=1e-6)
    assert_allclose(found.se, theirs.bse[1:], rtol=0.03)


@pytest.mark.parametrize("name", ["widths", "censored", "deltas"])
def test_constants_stay_with_their_rows_in_the_workbench(name):
    (X, y), loss = make_data(N, 2), OWN_LOSSES[name]
    train, test = np.arange(N) % 4 > 0, np.arange(N) % 4 == 0
    part = lf.fit(X, y, loss, lf.Ridge(0.75), weights=train * 1.0)
    held_out = lf.Model(loss).check(X, y, part.coef, part.intercept, weights=test * 1.0).objective / test.sum()
    tuned = lf.tune([lf.Model(loss, lf.Ridge(a)) for a in (1.0, 1e4)], X, y, [(train, test)])
    assert tuned.errors[0, 0] == pytest.approx(held_out) and tuned.best == 0
    assert (lf.intervals(lf.Model(loss), X, y, draws=30).se > 0).all()
    robust = lf.ransac(X, y, lf.Model(loss))
    assert robust.objective == pytest.approx(lf.fit(X, y, loss, weights=robust.inliers * 1.0).objective)


def test_weights_follow_a_mask():
    (X, y), weights = make_data(N, P), np.arange(N) % 3 + 1.0
    by_hand = lf.fit(
        X,
        y,
        lambda r: cp.norm2(cp.multiply(np.sqrt(weights), cp.abs(cp.multiply(MASK, r)) + cp.neg(cp.multiply(~MASK, r)))),
    )
    assert lf.fit(X, y, OWN_LOSSES["censored"], weights=weights).objective == pytest.approx(by_hand.objective**2)


@pytest.mark.parametrize("share", [0.7, 0.95])
@pytest.mark.parametrize("penalty", [None, lf.Lasso(1.0)], ids=repr)
def test_a_pile_of_ties_takes_few_passes(share, penalty):
    X, y = make_data(20_000, 5)
    y = np.where(np.random.default_rng(1).random(20_000) < share, 0.0, y)
    fit = lf.fit(X, y, lf.L1(), penalty)
    assert fit.objective == pytest.approx(np.abs(y).sum(), rel=1e-12)
    assert fit.effort.passes < 15


def test_constraints_can_identify_what_the_data_does_not():
    rng = np.random.default_rng(0)
    donors, target = rng.normal(size=(20, 45)), rng.normal(size=20)
    assert not lf.fit(donors, target, lf.L2(), constraints=lf.Simplex(), intercept=False).unidentified
    twins = np.column_stack([donors, donors[:, :1]])
    assert lf.fit(twins, target + 9 * donors[:, 0], lf.L2(), None, lf.Bounds(0, 20), False).unidentified


def test_the_route_is_told(caplog):
    with caplog.at_level(logging.INFO, "lossform"):
        fit = lf.fit(*make_data(), cp.norm2)
    assert fit.effort.route.startswith("direct") and "norm2" in fit.effort.route and fit.effort.route in caplog.text


def test_a_joint_scale_serves_fixed_effects():
    (X, y), model = panel(1200, 200), lf.Model(OWN_LOSSES["joint scale"], intercept=False)
    fit = model.fit(X, y)
    assert_solves(fit, by_cvxpy(model, X, y))
    assert fit.solver == "native"


def test_an_empty_domain_is_named():
    with pytest.raises(lf.Infeasible, match="No fit lies within the domain of the loss"):
        lf.fit(*make_data(500), lambda r: -cp.log(1 - cp.square(r)))


def test_ransac_takes_many_constraints_and_needs_a_loss():
    (X, y), grid = make_data(400, 2), np.random.default_rng(0).normal(size=(500, 2))
    assert (
        grid @ lf.ransac(X, y, lf.Model(lf.L2(), None, lf.Linear(grid, upper=3)), max_trials=20).coef
    ).max() < 3 + 1e-9
    with pytest.raises(lf.InputError, match="has none"):
        lf.ransac(X, y, lf.Model(None, lf.Ridge(1)))


@pytest.mark.parametrize("solver", ["clarabel", "osqp", "highs", "scs"])
def test_named_solvers_take_sparse_models(solver):
    (X, y), model = signal(300), lf.Model(lf.L1(), lf.TotalVariation(2.0), intercept=False)
    fit = model.fit(X, y, solver=solver)
    assert_solves(fit, by_cvxpy(model, X, y))
    assert fit.solver == solver


@pytest.mark.parametrize("loss", [lf.L2(), lf.L1(), lf.LogCosh(1.0)], ids=repr)
def test_check_judges_a_sparse_fit(loss):
    (X, y), model = signal(2500), lf.Model(loss, lambda m: 2 * cp.tv(m.coef), intercept=False)
    coef = model.fit(X, y).coef
    assert model.check(X, y, coef).passed
    assert not model.check(X, y, coef + 1e-3 * np.cos(np.arange(2500))).passed


def test_check_judges_a_loss_with_variables_of_its_own():
    (X, y), model = make_data(N, P), lf.Model(OWN_LOSSES["joint scale"])
    fit = model.fit(X, y)
    assert model.check(X, y, fit.coef, fit.intercept).passed
    assert not model.check(X, y, fit.coef, fit.intercept + 1e-3).passed
