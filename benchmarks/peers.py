"""The peers, each as a function of (X, y) that returns θ = (intercept, coef)."""

import cvxpy as cp
import numpy as np
import pinball
import rehline
import skglm
from scipy import optimize
from sklearn import linear_model

import lossform as lf


def theta(fitted):
    if isinstance(fitted, lf.Fit):
        return fitted.theta
    return np.append(fitted.intercept_, fitted.coef_)


def ours(model):
    return lambda X, y: theta(model.fit(X, y))


def objective(model):
    """The model's objective at θ, evaluated by CVXPY from the terms' definitions."""

    class Values:
        names = None

    def score(X, y, found):
        m = Values()
        m.coef, m.p = cp.Constant(found[1:]), X.shape[1]
        loss = cp.sum(model.loss(cp.Constant(y - X @ found[1:] - found[0])))
        return (loss + model.penalty(m) if model.penalty else loss).value

    return score


def quantreg(tau, method):
    return lambda X, y: theta(pinball.QuantileRegressor(tau=tau, method=method).fit(X, y))


def lbfgs(delta):
    def fit(X, y):
        def value_and_gradient(t):
            r = y - X @ t[1:] - t[0]
            slope = r.clip(-delta, delta)
            return slope @ r - slope @ slope / 2, -np.append(slope.sum(), slope @ X)

        return optimize.minimize(value_and_gradient, np.zeros(X.shape[1] + 1), jac=True, method="L-BFGS-B").x

    return fit


def skglm_huber(delta, alpha=0.0):
    def fit(X, y):
        solver = skglm.solvers.AndersonCD(tol=1e-5, fit_intercept=True)
        penalty = skglm.penalties.L1(alpha / len(y))
        return theta(skglm.GeneralizedLinearEstimator(skglm.datafits.Huber(delta), penalty, solver).fit(X, y))

    return fit


def sklearn_huber(X, y):
    return theta(linear_model.HuberRegressor().fit(X, y))


def sklearn_least_squares(X, y):
    return theta(linear_model.LinearRegression().fit(X, y))


def lstsq(X, y):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y)[0]


def linprog_minimax(X, y):
    Z, ones = np.column_stack([np.ones(len(y)), X]), np.ones((len(y), 1))
    cost = np.append(np.zeros(Z.shape[1]), 1.0)
    return optimize.linprog(cost, np.block([[Z, -ones], [-Z, -ones]]), np.append(y, -y), bounds=(None, None)).x[:-1]


def rehline_quantile(tau, alpha, A=None):
    """Without an intercept, which ReHLine would penalise; under A·coef ≥ 0 if A is given."""

    def fit(X, y):
        constraint = [] if A is None else [{"name": "custom", "A": A, "b": np.zeros(len(A))}]
        model = rehline.plqERM_Ridge({"name": "QR", "qt": tau}, constraint, C=1 / alpha, max_iter=100_000)
        return np.append(0.0, model.fit(X, y).coef_)

    return fit


def by_hand(loss, constraints=lambda coef: [], penalty=lambda coef: 0):
    """CVXPY as its users write it, with its default solver."""

    def fit(X, y):
        coef, intercept = cp.Variable(X.shape[1]), cp.Variable()
        cost = cp.sum(loss(y - X @ coef - intercept)) + penalty(coef)
        cp.Problem(cp.Minimize(cost), constraints(coef)).solve()
        return np.append(intercept.value, coef.value)

    return fit
