"""Losses of the response and the prediction."""

import pickle

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import sparse
from support import assert_solves, by_cvxpy, make_data

import lossform as lf


def logistic(y, f):
    return cp.logistic(f) - cp.multiply(y, f)


def poisson(y, f):
    return cp.exp(f) - cp.multiply(y, f)


def gamma(y, f):
    return f + cp.multiply(y, cp.exp(-f))


links = sm.families.links
GLMS = {
    "logistic": (logistic, sm.families.Binomial(), lambda e, rng: rng.binomial(1, 1 / (1 + np.exp(-e)))),
    "rare events": (logistic, sm.families.Binomial(), lambda e, rng: rng.binomial(1, 1 / (1 + np.exp(3.5 - e)))),
    "poisson": (poisson, sm.families.Poisson(), lambda e, rng: rng.poisson(np.exp(e))),
    "large counts": (poisson, sm.families.Poisson(), lambda e, rng: rng.poisson(np.exp(e + 13))),
    "gamma": (gamma, sm.families.Gamma(links.Log()), lambda e, rng: rng.gamma(2, np.exp(e + 20))),
    "identity link": (cp.kl_div, sm.families.Poisson(links.Identity()), lambda e, rng: rng.poisson(500 + 50 * e)),
}
KINKED = {
    "hinge": (lambda y, f: cp.pos(1 - cp.multiply(y, f)), np.sign),
    "squared hinge": (lambda y, f: cp.square(cp.pos(1 - cp.multiply(y, f))), np.sign),
    "relative": (lambda y, f: cp.abs(y - f) / y, lambda e: np.exp(e / 3)),
    "censored": (lambda y, f: cp.pos(y - f) + cp.multiply(y < 1, cp.pos(f - y)), lambda e: np.minimum(e, 1)),
    "band": (lambda y, f: cp.pos(cp.abs(y - f) - y / 10) + f / 10, lambda e: np.exp(e / 3)),
    "three lines": (lambda y, f: cp.maximum(y - f, (f - y) / 2, cp.multiply(np.abs(y), f) - 3), lambda e: e),
}


def draw(n, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    return X, X @ [0.8, -0.5, 0.0], rng


def glm(name, n):
    (loss, family, respond), (X, e, rng) = GLMS[name], draw(n)
    y = respond(e, rng)
    return (lambda y, f: loss(y, f)), X, y, sm.GLM(y, sm.add_constant(X), family)


@pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.DomainWarning")
@pytest.mark.parametrize("n", [400, 30_000])
@pytest.mark.parametrize("name", GLMS)
def test_a_glm_equals_statsmodels(name, n):
    loss, X, y, reference = glm(name, n)
    fit = lf.fit(X, y, loss)
    assert fit.status == "optimal" and fit.effort.kept_rows == 0
    np.testing.assert_allclose(fit.theta, reference.fit(tol=1e-13, maxiter=300).params, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(fit.residuals, y - fit.predict(X), rtol=1e-12, atol=1e-9)


@pytest.mark.parametrize("name", ["logistic", "poisson", "gamma"])
def test_intervals_equal_the_robust_ones_of_statsmodels(name):
    loss, X, y, reference = glm(name, 5000)
    found = lf.intervals(lf.Model(loss), X, y)
    assert found.method == "sandwich"
    np.testing.assert_allclose(found["se"], reference.fit(method="newton", cov_type="HC0").bse, rtol=0.01)


@pytest.mark.parametrize("n", [150, 4000])
@pytest.mark.parametrize("name", KINKED)
def test_a_kinked_loss_equals_cvxpy_with_every_kind_of_term(name, n):
    (loss, respond), (X, e, rng) = KINKED[name], draw(n)
    y, weights = respond(e + rng.normal(size=n)), rng.integers(0, 3, n)
    fit = lf.fit(X, y, loss, lf.Lasso(n / 100), lambda m: m.coef[0] <= 0.2, weights=weights)
    coef, intercept = cp.Variable(3), cp.Variable()
    cost = weights @ loss(y, X @ coef + intercept) + n / 100 * cp.norm1(coef)
    assert fit.objective == pytest.approx(cp.Problem(cp.Minimize(cost), [coef[0] <= 0.2]).solve("CLARABEL"), rel=1e-6)
    assert fit.status == "optimal" and (n < 1000 or fit.effort.kept_rows < n / 2)


@pytest.mark.parametrize("name", ["logistic", "large counts", "hinge", "censored"])
def test_dask_gives_the_same_fit(name):
    if name in GLMS:
        loss, X, y, _ = glm(name, 20_000)
    else:
        (loss, respond), (X, e, rng) = KINKED[name], draw(20_000)
        y = respond(e + rng.normal(size=len(e)))
    X, y = X[y.argsort()], np.sort(y)  # so that some partitions hold one value of y
    lazy, fit = lf.fit(da.from_array(X, (3000, 3)), da.from_array(y, 3000), loss), lf.fit(X, y, loss)
    assert lazy.objective == pytest.approx(fit.objective, rel=1e-9)
    np.testing.assert_allclose(lazy.residuals.compute(), y - lazy.predict(X), rtol=1e-12, atol=1e-9)


def test_dask_refuses_a_loss_that_reads_other_rows():
    X, e, _ = draw(5000)
    with pytest.raises(lf.InputError, match="y of others"):
        lf.fit(da.from_array(X, (1000, 3)), da.from_array(e, 1000), lambda y, f: cp.abs(y - f) / y.std())


@pytest.mark.parametrize("how", [{"solver": "osqp"}, {"solver": "clarabel", "reduce": False}])
def test_a_named_solver_gives_the_same_fit(how):
    loss, X, y, _ = glm("logistic", 300)
    np.testing.assert_allclose(lf.fit(X, y, loss, **how).theta, lf.fit(X, y, loss).theta, atol=1e-5)


def test_residuals_in_a_constraint_are_y_less_the_prediction():
    loss, X, y, _ = glm("poisson", 100)
    model = lf.Model(loss, constraints=lambda m: m.residuals <= y.max() - 3)
    assert_solves(fit := model.fit(X, y), by_cvxpy(model, X, y))
    assert fit.residuals.max() == pytest.approx(y.max() - 3)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("columns", [3, 200])
def test_separable_data_has_no_fit(form, columns):
    X = np.random.default_rng(0).normal(size=(40, columns))
    with pytest.raises(lf.NotConverged, match="separable"):
        lf.fit(form(X), X[:, 0] > 0, lambda y, f: cp.logistic(cp.multiply(1 - 2 * y, f)))


def test_check_judges_an_outside_answer():
    loss, X, y, reference = glm("logistic", 2000)
    intercept, *coef = reference.fit(tol=1e-13).params
    assert lf.Model(loss).check(X, y, coef, intercept).passed
    assert not lf.Model(loss).check(X, y, coef, intercept + 1e-4).passed


def test_tune_scores_by_the_loss_on_held_out_rows():
    loss, X, y, _ = glm("logistic", 300)
    train, test = np.arange(200), np.arange(200, 300)
    tuned = lf.tune([lf.Model(loss, lf.Ridge(alpha)) for alpha in (3.0, 300.0)], X, y, [(train, test)])
    f = lf.fit(X[train], y[train], loss, lf.Ridge(2.0)).predict(X[test])
    assert tuned.best == 0 and tuned["error"][0] == pytest.approx(np.mean(np.logaddexp(0, f) - y[test] * f))


def test_it_adds_to_a_loss_of_r_and_pickles():
    X, y = make_data()
    fit = lf.fit(X, y, lf.L2() + (lambda y, f: cp.abs(y - f)))
    np.testing.assert_allclose(fit.theta, lf.fit(X, y, lf.L2() + lf.L1()).theta, atol=1e-7)
    assert pickle.loads(pickle.dumps(fit)).loss == "L2() + <lambda>"


def test_what_it_cannot_do_is_refused():
    loss, X, y, _ = glm("logistic", 100)
    with pytest.raises(lf.InputError, match="different scales"):
        lf.ransac(X, y, lf.Model(loss))
    for relative in (lambda y, f: cp.multiply(1 / y, cp.abs(y - f)), lambda y, f: cp.abs(y - f) / y):
        with pytest.raises(lf.InputError, match="infinite for some y"):
            lf.fit(X, y, relative)
        assert lf.fit(X, y, relative, weights=y).intercept == pytest.approx(1)  # a row of weight 0 is absent
