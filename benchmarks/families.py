"""Losses of (y, f), of several outputs, and not convex."""

from functools import partial

import cvxpy as cp
import numpy as np
import peers
from harness import Case, make_data
from scipy import optimize, special
from sklearn import linear_model

import lossform as lf


def logistic(y, f):
    return cp.logistic(f) - cp.multiply(y, f)


def labelled(n, p):
    X, rng = make_data(n, p)[0], np.random.default_rng(1)
    return X, rng.binomial(1, special.expit(X @ rng.normal(size=p) / 3)).astype(float)


def sklearn_logistic(solver):
    return lambda X, y: peers.theta(linear_model.LogisticRegression(C=np.inf, solver=solver).fit(X, y))


def with_outputs(n, p, q):
    X, rng = make_data(n, p)[0], np.random.default_rng(1)
    return X, X @ rng.normal(size=(p, q)) + rng.standard_t(3, (n, q)) + 10 * (rng.random((n, 1)) < 0.1)


def lengths_by_hand(X, Y):
    theta = cp.Variable((X.shape[1] + 1, Y.shape[1]))
    cp.Problem(cp.Minimize(cp.sum(cp.norm(Y - np.column_stack([np.ones(len(X)), X]) @ theta, axis=1)))).solve()
    return theta.value


def scipy_cauchy(X, y):
    Z = np.column_stack([np.ones(len(y)), X])
    return optimize.least_squares(lambda t: Z @ t - y, np.zeros(Z.shape[1]), lambda t: Z, loss="cauchy", f_scale=2.0).x


def families():
    yield Case(
        "Logistic, 300,000 × 20",
        partial(labelled, 300_000, 20),
        peers.ours(lf.Model(logistic)),
        {name: sklearn_logistic(name) for name in ("lbfgs", "newton-cholesky")},
        lambda X, y, found: logistic(y, cp.Constant(X @ found[1:] + found[0])).value.sum(),
    )
    yield Case(
        "Row norms, 20,000 × 10 × 3",
        partial(with_outputs, 20_000, 10, 3),
        peers.ours(lf.Model(lambda R: cp.norm(R, axis=1))),
        {"CVXPY": lengths_by_hand},
        lambda X, Y, found: np.linalg.norm(Y - X @ found[1:] - found[0], axis=1).sum(),
    )
    model = lf.Model(lf.Cauchy(2.0))
    rival = {"least_squares": scipy_cauchy}
    yield Case(
        "Cauchy(2), 200,000 × 20", partial(make_data, 200_000, 20), peers.ours(model), rival, peers.objective(model)
    )
