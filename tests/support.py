"""Data, models and the independent answer that the tests share."""

import warnings
from pathlib import Path

import cvxpy as cp
import numpy as np

import lossform as lf

ROOT = Path(__file__).parents[1]
SOLVERS = ["native", "clarabel", "osqp", "highs", "scs"]
CORE_LOSSES = {"l2": lf.L2(), "l1": lf.L1(), "huber": lf.Huber(1.0), "linf": lf.LInf()}
LOSSES = CORE_LOSSES | {
    "quantile": lf.Quantile(0.8),
    "expectile": lf.Expectile(0.2),
    "epsilon": lf.EpsilonInsensitive(0.5),
    "logcosh": lf.LogCosh(0.7),
    "smooth_linf": lf.SmoothLInf(0.5),
    "mix": 0.7 * lf.L1() + 0.3 * lf.L2(),
    "l1_and_linf": lf.L1() + 20 * lf.LInf(),
    "power": lambda r: cp.power(cp.abs(r), 1.5),
    "dead_zone": lambda r: cp.square(cp.pos(cp.abs(r) - 1)) + cp.abs(r - 0.25),
    "kinked_curve": lambda r: cp.maximum(cp.abs(r), cp.power(cp.abs(r), 3) / 20),
}


def make_data(n=60, p=4, seed=0):
    """Correlated columns, t(3) noise, and a tenth of the responses shifted."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    y = X @ np.linspace(2, -1, p) + 1 + rng.standard_t(3, n)
    y[rng.random(n) < 0.1] += 8
    return X, y


def by_cvxpy(model, X, y, weights=None):
    """The model built whole and solved by Clarabel."""
    built = model.build(X, y, weights=weights)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tight = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), 1e-10)
        built.problem.solve("CLARABEL", **tight, max_step_fraction=0.9, accept_unknown=True)
    assert built.problem.status.startswith("optimal")
    return built


def assert_solves(fit, built, rtol=1e-6):
    """The fit is feasible for the built problem, as low as its solution, and reports its own objective."""
    best = built.problem.value
    assert fit.status == "optimal" and fit.gap <= 1e-7 and fit.violation <= 1e-7
    np.testing.assert_allclose(fit.objective, best, rtol=rtol, atol=1e-8)
    built.coef.value = fit.coef
    if isinstance(built.intercept, cp.Variable):
        built.intercept.value = fit.intercept
    for variable in built.problem.variables():
        if variable.name() in fit.variables:
            variable.save_value(np.asarray(fit.variables[variable.name()]))
    np.testing.assert_allclose(fit.objective, built.problem.objective.value, rtol=1e-9, atol=1e-10)
    assert all(np.max(constraint.violation()) < 1e-6 for constraint in built.problem.constraints)


def theta(fit):
    return np.append(fit.intercept, fit.coef)


def real_data(name):
    """X and y of one of the examples' data sets."""
    table = np.loadtxt(ROOT / "examples" / "data" / f"{name}.csv", delimiter=",", skiprows=1)
    return table[:, :-1], table[:, -1]
