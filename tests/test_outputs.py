"""Several outputs."""

from functools import partial
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import lossform as lf
from lossform.sklearn import RANSACRegressor, Regressor


def lengths(R):
    return cp.norm(R, axis=1)


MODELS = {
    "separate": lf.Model(lf.L1(), lf.Lasso(3.0), lf.Bounds(-0.5)),
    "lengths": lf.Model(lengths),
    "huber of lengths": lf.Model(lambda R: cp.huber(lengths(R), 2.0), lf.Ridge(5.0)),
    "dead zone": lf.Model(lambda R: cp.pos(lengths(R) - 1)),
    "rows of coef": lf.Model(lf.Huber(1.0), lambda m: 20 * cp.sum(cp.norm(m.coef, axis=1))),
    "groups": lf.Model(lf.L2(), lf.GroupLasso(60.0, [[0, 1], [2], [3]])),
    "nuclear": lf.Model(lf.L2(), lambda m: 50 * cp.normNuc(m.coef)),
    "tied": lf.Model(lf.L1(), constraints=lambda m: [m.coef[0, 0] == m.coef[1, 1], m.intercept >= 1.5]),
    "simplex": lf.Model(lengths, constraints=[lf.Simplex(), lf.Monotone()]),
    "a scale each": lf.Model(lambda R: cp.abs(R / np.array([[1.0, 2.0, 3.0]]))),
}


def make_outputs(n, p=4, q=3):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X @ rng.normal(size=(p, q)) + 1 + rng.standard_t(3, (n, q)) + 10 * (rng.random((n, 1)) < 0.1)


@pytest.mark.parametrize("n", [60, 1600])
@pytest.mark.parametrize("name", MODELS)
def test_it_equals_cvxpy(name, n):
    model, (X, Y), weights = MODELS[name], make_outputs(n), np.arange(n) % 3
    m = SimpleNamespace(coef=cp.Variable((4, 3)), intercept=cp.Variable((1, 3)), p=4, names=None)
    cost = cp.sum(weights @ model.loss(Y - X @ m.coef - np.ones((n, 1)) @ m.intercept))
    cost += cp.sum(model.penalty(m)) if model.penalty else 0
    rules = [rule for _, function in model.terms.constraints for rule in function(m)]
    fit = model.fit(X, Y, weights=weights)
    assert fit.status == "optimal" and fit.coef.shape == (4, 3) and fit.intercept.shape == (3,)
    assert fit.objective == pytest.approx(cp.Problem(cp.Minimize(cost), rules).solve("CLARABEL"), rel=1e-6)
    np.testing.assert_allclose(fit.residuals, Y - fit.predict(X), atol=1e-9)
    np.testing.assert_allclose(fit.coef, m.coef.value, atol=1e-3)


@pytest.mark.parametrize("loss", [lf.Huber(), lf.Tukey(), lf.L2(), lambda R: cp.sum(cp.abs(R) ** 1.5)])
def test_untied_outputs_are_separate_fits(loss):
    X, Y = make_outputs(200)
    Y *= [1, 1e-8, 1e8]
    expected = np.column_stack([lf.fit(X, y, loss).theta for y in Y.T])
    np.testing.assert_allclose(lf.fit(X, Y, loss).theta, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("points", "median"),
    [
        ([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -5]], [0, 0]),  # one of the points
        ([[0, 0], [4, 0], [5, 5], [0, 4]], [2, 2]),  # where the diagonals cross
    ],
)
def test_the_geometric_median(points, median):
    assert lf.fit(np.empty((len(points), 0)), points, lengths).intercept == pytest.approx(median, abs=1e-6)


def test_offsets_change_nothing_in_a_tied_fit():
    (X, Y), model = make_outputs(100), MODELS["rows of coef"]
    np.testing.assert_allclose(model.fit(X + 1e8, Y + [1e8, 0, -1e8]).coef, model.fit(X, Y).coef, atol=1e-6)


def test_a_non_convex_loss_of_lengths_is_stationary():
    X, Y = make_outputs(200)
    fit = lf.fit(X, Y, lf.Nonconvex(lambda R: cp.log1p(lengths(R) ** 2)))
    slopes = fit.residuals / (1 + (fit.residuals**2).sum(axis=1, keepdims=True))
    assert fit.status == "stationary" and np.abs(np.column_stack([np.ones(200), X]).T @ slopes).max() < 1e-5


def test_a_multinomial_model_equals_statsmodels():
    X, Y = make_outputs(150, 2)
    labels = np.argmax(Y + 3 * np.random.default_rng(1).normal(size=Y.shape), axis=1)
    fit = lf.fit(
        X,
        np.eye(3)[labels],
        lambda Y, F: cp.log_sum_exp(F, axis=1) - cp.sum(cp.multiply(Y, F), axis=1),
        constraints=lambda m: [m.coef[:, 0] == 0, m.intercept[0] == 0],
    )
    np.testing.assert_allclose(fit.theta[:, 1:], sm.MNLogit(labels, sm.add_constant(X)).fit(disp=0).params, atol=1e-5)


@pytest.mark.parametrize("threshold", [None, 0.05])
def test_ransac_finds_an_affine_map(threshold):
    rng, A = np.random.default_rng(0), np.array([[1.0, 2.0], [-3.0, 0.5]])
    X = rng.normal(size=(300, 2))
    Y = X @ A + 1e6 + 0.01 * rng.normal(size=(300, 2))
    Y[:90, 0] += rng.uniform(1, 9, 90)  # each outlier is wrong in only one output
    Y[90:170, 1] -= rng.uniform(1, 9, 80)
    fit = lf.ransac(X, Y, threshold=threshold)
    assert fit.inliers.shape == (300,) and not fit.inliers[:170].any() and fit.inliers[170:].mean() > 0.97
    np.testing.assert_allclose(fit.coef, A, atol=0.01)


@pytest.mark.parametrize("estimator", [Regressor(), RANSACRegressor()])
def test_the_estimators_lay_out_coef_as_scikit_learn_does(estimator):
    X, Y = make_outputs(100)
    assert estimator.fit(X, Y).coef_.shape == (3, 4)
    np.testing.assert_allclose(estimator.predict(X), estimator.fit_.predict(X))


def test_labels_reach_the_fit():
    X, Y = make_outputs(50, 2, 2)
    fit = lf.fit(pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame(Y, columns=["east", "north"]), lengths)
    assert "north" in repr(fit) and (fit["b"] == fit.coef[1]).all()


@pytest.mark.parametrize(
    "tool", [lf.mm, lf.theil_sen, lf.Model().build, partial(lf.intervals, lf.Model()), partial(lf.path, [lf.Model()])]
)
def test_other_tools_say_that_they_take_one_output(tool):
    with pytest.raises(lf.InputError, match="several outputs"):
        tool(*make_outputs(30))
