"""Penalties and constraints that treat alike coefficients whose units are far apart."""

import sys
from contextlib import suppress
from fractions import Fraction
from itertools import combinations
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CORE_LOSSES, assert_solves, by_cvxpy, make_data

import lossform as lf
from lossform.reductions import dense
from lossform.reductions.rows.lifting import lifted
from lossform.reductions.rows.scaled import standardise

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import campaign

# Problems of the campaign that once failed, as arrays in data/hard_problems.npz.
HARD = [
    # Bounds and an elastic net across units of 1e23, with 3 independent columns of 15.
    "bounds_on_low_rank",
    # A norm penalty across units of 1e16 decides a direction that the data cannot see.
    "norm_with_dependent_column",
    # Five rows fit exactly under a power loss, so only the ridge and the ball have any slope.
    "ball_on_exact_fit",
    # Two rows, and a ridge on the simplex across units of 1e18.
    "simplex_on_two_rows",
    # A ball across units of 1e23, with y at 1e11.
    "ball_without_intercept",
    # A budget of squares and a norm penalty across units of 1e25, on two rows.
    "squares_on_two_rows",
    # An ordering across units of 1e26, with a loss that is flat near 0.
    "ordering_in_a_dead_zone",
    # A bound on a prediction, where offsets hide the intercept and the rank is low.
    "prediction_with_offsets",
    # An L1 fit whose dependent columns pass for independent under too fine a rank threshold.
    "dummy_trap",
    # An ordering across units of 1e15, with offsets and a dependent column.
    "ordering_with_offsets",
    # One row repeated, with y at 1e-9 and coefficients that must add up to 1.
    "simplex_on_one_row",
    # A maximum over rows of which some have weight 0, with a dependent column.
    "minimax_with_absent_rows",
    # An ordering across units of 1e20 on 12 rows with offsets.
    "ordering_on_few_rows",
    # Only a ridge far weaker than the weights settles a dependent column.
    "weak_ridge_on_a_null_direction",
    # Two rows under r ≤ 0, so that Huber's scale collapses.
    "frontier_with_no_scale",
    # A curved loss on the simplex, without an intercept.
    "simplex_with_absent_rows",
    # The simplex is one point, and its column is constant.
    "simplex_of_one_column",
    # A budget of squares across units of 1e25, where the loss can be 0.
    "squares_in_a_dead_zone",
    # Weights of 1e-10 and units of 1e18, with no other term.
    "expectile_in_tiny_weights",
    # One row with offsets fits exactly, so the ridge alone decides.
    "one_row_on_the_simplex",
    # Huber's own scale under an active budget of squares.
    "open_scale_under_a_budget",
]
MAY_RAISE = {"simplex_on_two_rows", "weak_ridge_on_a_null_direction"}  # a term is over 1e12 weaker than the data


def power(r):
    return cp.abs(r) ** 1.5


@pytest.mark.parametrize("unit", [1e-11, 1e-22])
@pytest.mark.parametrize("loss", ["l1", "l2"])
def test_a_ball_round_tiny_columns_is_met_where_the_gradient_points(loss, unit):
    X, y = make_data(101, 5)
    gradient = X.T @ (np.sign(y - np.median(y)) if loss == "l1" else y - y.mean())
    fit = lf.fit(X * unit, y, CORE_LOSSES[loss], constraints=lambda m: cp.sum_squares(m.coef) <= 1)
    np.testing.assert_allclose(fit.coef, gradient / np.linalg.norm(gradient), atol=1e-6)


@pytest.mark.parametrize("loss", CORE_LOSSES)
def test_an_ordering_holds_across_a_column_that_does_nothing(loss):
    X, y = make_data(60, 5)
    model = lf.Model(CORE_LOSSES[loss], constraints=lf.Monotone())
    fit = model.fit(X * [1e10, 1e-12, 1e10, 1e-15, 1e10], y)
    assert fit.objective == pytest.approx(model.fit(X[:, ::2], y).objective, rel=1e-9)
    assert (np.diff(fit.coef) >= 0).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("loss", [lf.L1(), lf.L2(), power])
def test_in_an_exact_fit_the_lasso_picks_the_cheapest_columns(loss, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.normal(size=(3, 9)) * 10.0 ** np.array([-9, 11, 0, 12, 5, 10, -3, 11, 9]), rng.normal(size=3)
    cheapest = min(np.abs(np.linalg.solve(X[:, chosen], y)).sum() for chosen in combinations(range(9), 3))
    fit = lf.fit(X, y, loss, lf.Lasso(1.0), intercept=False)
    assert np.abs(fit.coef).sum() == pytest.approx(cheapest, rel=1e-6, abs=0)


@pytest.mark.parametrize("penalty", [lf.Ridge(1.0), lambda m: cp.norm2(m.coef)])
@pytest.mark.parametrize("loss", [lf.L1(), lf.LogCosh(1.0), power])
def test_in_an_exact_fit_a_norm_picks_the_shortest_solution(loss, penalty):
    rng = np.random.default_rng(1)
    X, y = rng.normal(size=(2, 7)) * 10.0 ** np.array([-9, 10, 0, 9, 10, -12, 8]), rng.normal(size=2)
    rows, (s, t) = np.vectorize(Fraction)(X), map(Fraction, y)
    (a, b), (_, c) = rows @ rows.T
    shortest = (np.array([c * s - b * t, a * t - b * s]) / (a * c - b * b) @ rows).astype(float)
    fit = lf.fit(X, y, loss, penalty, intercept=False)
    np.testing.assert_allclose(fit.coef, shortest, atol=1e-6 * np.abs(shortest).max())


@pytest.mark.parametrize("unit", [1e12, 1e16, 1e21])
@pytest.mark.parametrize("loss", [lf.LInf(), lf.LogCosh(1.0), lf.EpsilonInsensitive(0.1), power])
def test_a_simplex_on_a_huge_column_is_feasible(loss, unit):
    X, y = make_data(30, 1)
    for penalty in (None, lambda m: cp.norm2(m.coef)):
        assert lf.fit(X * unit, y, loss, penalty, lf.Simplex()).coef == pytest.approx([1.0])


@pytest.mark.parametrize("loss", CORE_LOSSES)
def test_a_bounded_constant_column_does_not_drift_and_blur_the_intercept(loss):
    X, y = make_data(100, 1)
    Z = np.column_stack([X, np.full(100, 1e15)])
    fit, clean = (lf.fit(data, y, CORE_LOSSES[loss], constraints=lf.Bounds(0, 3)) for data in (Z, X))
    np.testing.assert_allclose(y - fit.predict(Z), fit.residuals, atol=1e-8)
    assert fit.objective == pytest.approx(clean.objective, rel=1e-9)


@given(
    st.sampled_from([*CORE_LOSSES.values(), lf.Expectile(0.8), power]),
    st.sampled_from([None, lf.Lasso(2.0), lf.Ridge(2.0), lf.GroupLasso(3.0, [[0, 1], [2, 3]])]),
    st.sampled_from([lf.Simplex(), lf.Monotone(), lambda m: [cp.norm2(m.coef) <= 1, m.residuals <= 2]]),
    st.integers(0, 10**6),
)
def test_the_last_resort_alone_agrees_with_cvxpy(loss, penalty, constraints, seed):
    X, y = make_data(25, 4, seed)
    model = lf.Model(loss, penalty, constraints)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "standardise", lambda *given: lifted(standardise(*given)))
        fit = model.fit(X, y)
    assert_solves(fit, by_cvxpy(model, X, y))


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("name", HARD)
def test_the_hardest_problems_of_the_campaign(name):
    problem = campaign.Problem(0)
    with np.load(Path(__file__).parent / "data" / "hard_problems.npz") as stored:
        for field in vars(problem).keys() - {"delta"}:
            setattr(problem, field, stored[f"{name}.{field}"][()])
    with suppress(*[lf.NotConverged] if name in MAY_RAISE else []):
        assert problem.judge(problem.by_lossform("auto"), problem.reference()) == "right"
