"""Losses × penalties × constraints × backends, against the model built whole in CVXPY."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from support import CORE_LOSSES, LOSSES, SOLVERS, assert_solves, by_cvxpy, make_data

import lossform as lf

LINEAR_PENALTIES = {
    "none": None,
    "ridge": lf.Ridge(3.0),
    "elastic": lf.Lasso([4, 0, 9, 0.3]) + 2 * lf.Ridge(0.5),
}
PENALTIES = LINEAR_PENALTIES | {
    "tv": lf.TotalVariation(2.0),
    "group": lf.GroupLasso(6.0, [[0, 1], [2, 3]]),
    "own": lambda m: 2 * cp.norm_inf(m.coef) + cp.square(m.intercept),
}
LINEAR_CONSTRAINTS = {
    "none": None,
    "bounds": lf.Bounds(0, [1, None, np.inf, 2]),
    "simplex": lf.Simplex(),
    "linear": [lf.Monotone(), lf.Linear([[1, 1, 0, 0], [0, 1, 0, 1]], [1, -np.inf], 1.5)],
}
CONSTRAINTS = LINEAR_CONSTRAINTS | {
    "ball": lambda m: [cp.norm2(m.coef) <= 1, m.predict([[1, 1, 1, 1]]) <= 1],
    "frontier": lambda m: m.residuals <= 2,
}


@pytest.mark.parametrize(
    "loss, penalty, constraint", [*itertools.product(CORE_LOSSES, LINEAR_PENALTIES, LINEAR_CONSTRAINTS)]
)
def test_every_backend_reaches_the_tolerance(loss, penalty, constraint):
    X, y = make_data()
    model = lf.Model(LOSSES[loss], PENALTIES[penalty], CONSTRAINTS[constraint])
    for solver, reduce in itertools.product(SOLVERS, [True, False]):
        fit = model.fit(X, y, solver=solver, reduce=reduce)
        assert fit.solver == solver
        assert_solves(fit, by_cvxpy(model, X, y))


@pytest.mark.parametrize("loss, penalty", [*itertools.product(LOSSES, PENALTIES)])
def test_every_mix_of_terms_with_weights(loss, penalty):
    X, y = make_data(seed=1)
    weights = np.random.default_rng(1).integers(0, 4, len(y))
    for constraint in CONSTRAINTS.values():
        model = lf.Model(
            LOSSES[loss],
            PENALTIES[penalty],
            constraint,
            intercept=penalty != "tv" or constraint is CONSTRAINTS["frontier"],
        )
        assert_solves(model.fit(X, y, weights=weights), by_cvxpy(model, X, y, weights))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "penalty, constraint", [("none", "none"), ("elastic", "ball"), ("group", "simplex"), ("none", "frontier")]
)
def test_reduced_equals_whole(loss, penalty, constraint):
    X, y = make_data(9000, seed=2)
    weights = np.random.default_rng(2).integers(0, 3, len(y)) if constraint == "ball" else None
    model = lf.Model(LOSSES[loss], PENALTIES[penalty], CONSTRAINTS[constraint])
    whole = model.fit(X, y, weights=weights, reduce=False)
    for solver in ("auto", "clarabel"):
        fit = model.fit(X, y, weights=weights, solver=solver)
        assert fit.effort.kept_rows < len(y) / 2
        np.testing.assert_allclose(fit.objective, whole.objective, rtol=1e-9)
        np.testing.assert_allclose(fit.residuals, y - fit.predict(X), atol=1e-12)


@pytest.mark.parametrize("loss", ["l1", "huber", "linf", "epsilon", "mix"])
def test_reduced_agrees_with_cvxpy(loss):
    X, y = make_data(8000, seed=3)
    model = lf.Model(LOSSES[loss], lf.Lasso(5.0), lf.Bounds(upper=1.5))
    assert_solves(model.fit(X, y), by_cvxpy(model, X, y))


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("loss", CORE_LOSSES)
def test_every_backend_on_many_tied_rows(solver, loss):
    X, y = (values.round() for values in make_data(30_000, 5))
    model = lf.Model(LOSSES[loss], lf.Ridge(5.0), lambda m: m.residuals >= -3)
    assert model.fit(X, y, solver=solver).objective == pytest.approx(model.fit(X, y).objective, rel=1e-9)
