"""Errors that explain themselves, limits, and a certificate that cannot be fooled."""

import _thread
import threading
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CORE_LOSSES, LOSSES, SOLVERS, make_data

import lossform as lf
from lossform.reductions.rows import lifting
from lossform.reductions.stacks import whole
from lossform.solvers import dispatch
from lossform.solvers.interface import Answer
from lossform.solvers.native import Guess

X, y = make_data()


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_infeasible_names_the_constraints_in_conflict(solver, unit):
    def constraints(m):
        return {
            "idle": m[2] <= 9,
            "floor": m.coef >= unit,
            "also idle": m.intercept <= 9,
            "budget": cp.sum(m.coef) <= 3.99 * unit,
        }

    with pytest.raises(lf.Infeasible) as caught:
        lf.fit(X / unit, y, constraints=lambda m: {**constraints(m), "idle": m[2] <= 9 * unit}, solver=solver)
    assert "floor" in str(caught.value) and "budget" in str(caught.value) and "idle" not in str(caught.value)


@pytest.mark.parametrize("n", [60, 20_000])
@pytest.mark.parametrize(
    "constraints, named",
    [
        ([lf.Monotone(), lf.Bounds(1), lf.Simplex()], "Bounds.*Simplex"),
        (lf.Bounds(2, 1), "lower.*upper"),
        (lambda m: [cp.norm2(m.coef) <= 1, m[0] >= 1.01], "constraint 0.*constraint 1"),
        (lambda m: [m.coef >= -9, cp.abs(m.residuals) <= 0.1], "constraint 1.*residuals"),
    ],
)
def test_other_conflicts(constraints, named, n):
    for loss in (lf.L1(), lf.Huber(), lf.LogCosh(1.0)):
        with pytest.raises(lf.Infeasible, match=named):
            lf.fit(*make_data(n), loss, constraints=constraints)


def test_a_domain_can_be_in_conflict():
    with pytest.raises(lf.Infeasible, match="constraint 0.*the domain of the penalty"):
        lf.fit(X, y, lf.L2(), lambda m: -cp.sum(cp.log(m.coef)), lf.Bounds(upper=-1))


@pytest.mark.parametrize("n", [60, 5000])
def test_unbounded_names_the_term(n):
    def reward(m):
        return -1e5 * m[0]

    for loss in (lf.L1(), lf.Huber(1.0), lf.LInf(), lf.LogCosh(1.0)):
        with pytest.raises(lf.Unbounded, match="penalty reward"):
            lf.fit(*make_data(n), loss, lf.Lasso(1.0) + reward)
    with pytest.raises(lf.Unbounded, match="the loss"):
        lf.fit(*make_data(n), lambda r: cp.abs(r) + 2 * r)
    assert lf.fit(*make_data(n), lf.L1(), lambda m: reward(m) + 1e-6 * cp.square(m[0])).coef[0] > 1e10


@pytest.mark.parametrize(
    "terms, named",
    [
        ({"loss": lambda r: cp.sqrt(cp.abs(r))}, "loss .* not convex"),
        ({"penalty": lambda m: -cp.norm1(m.coef)}, "penalty .* not convex"),
        ({"constraints": lambda m: cp.norm2(m.coef) >= 1}, "constraint .* not convex"),
        ({"loss": lambda r: cp.norm2(r), "weights": np.ones(60)}, "weights have no meaning"),
        ({"loss": np.abs}, "CVXPY's own functions"),
        ({"constraints": lambda m: 0 <= m.coef <= 1}, "one <="),
        ({"loss": lambda r: "no"}, "Return a CVXPY expression"),
        ({"constraints": lambda m: True}, "Return CVXPY constraints"),
        ({"constraints": lambda m: m["price"] <= 1}, "no column 'price'"),
        ({"loss": lf.L1}, r"Call it: L1\("),
        ({"loss": "huber"}, "not a loss"),
        ({"penalty": lf.L1()}, "not a penalty"),
        ({"penalty": lf.Lasso([1, 2])}, "one per coefficient"),
        ({"solver": "nonesuch"}, "not installed"),
        ({"tol": 0}, "tol"),
        ({"time_limit": -1}, "time_limit"),
        ({"solver_options": {"max_iter": 1}}, "Name the CVXPY solver"),
        ({"solver": "clarabel", "solver_options": {"nonesuch": 1}}, "refused solver_options"),
        (
            {"solver": "osqp", "constraints": lambda m: cp.norm2(m.coef) <= 1},
            "osqp cannot take the constraint.*clarabel",
        ),
        (
            {"solver": "highs", "penalty": lf.GroupLasso(1, [[0, 1]])},
            "highs cannot take the penalty GroupLasso.*scs",
        ),
        ({"solver": "osqp", "loss": lf.LogCosh(1), "reduce": False}, "osqp cannot take the loss LogCosh"),
    ],
)
def test_bad_models_are_refused_with_the_cause(terms, named):
    with pytest.raises(lf.InputError, match=named):
        lf.fit(X, y, **terms)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lf.Huber(0), lambda: lf.Huber(np.nan), lambda: lf.Quantile(1), lambda: lf.Expectile(0),
        lambda: lf.EpsilonInsensitive(-1), lambda: lf.LogCosh(0), lambda: lf.SmoothLInf(np.inf), lambda: lf.Ridge(-1),
        lambda: lf.Lasso([1, np.nan]), lambda: lf.TotalVariation("1"), lambda: lf.GroupLasso(1, 3),
        lambda: lf.Bounds(np.nan), lambda: -1 * lf.L1(), lambda: lf.Huber() + lf.L1(), lambda: lf.Model(intercept=2),
    ],
)  # fmt: skip
def test_parameters_out_of_range(make):
    with pytest.raises(lf.InputError):
        make()


@given(
    st.sampled_from(list(LOSSES)),
    st.sampled_from([60, 4000]),
    st.integers(0, 999),
    st.floats(-4, 0),
    st.booleans(),
)
def test_the_certificate_rejects_a_perturbed_answer(loss, n, seed, size, outlier):
    """With the polish out of the way, a backend's answer is spoilt and passed off as exact."""
    X, y = make_data(n, seed=seed)
    y[0] = 1e15 if outlier and loss in ("l1", "huber", "quantile", "epsilon", "logcosh") else y[0]
    model, honest = lf.Model(LOSSES[loss], lf.Ridge(1.0), lf.Bounds(upper=1.5)), dispatch._polished
    truth = model.fit(X, y)

    def spoil(request, raw, effort):
        answer = honest(request, raw, effort)
        return answer if answer.z is None else answer._replace(z=answer.z + 10**size, error=0.0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "_polished", spoil)
        try:
            fit = model.fit(X, y, solver="native")
        except lf.NotConverged as error:
            assert error.fit.status == "not_converged" and max(error.fit.gap, error.fit.violation) > 1e-7
        else:  # later rounds are posed on a finer scale, where the same lie is small
            np.testing.assert_allclose(fit.coef, truth.coef, atol=1e-6)


@pytest.mark.parametrize("loss", CORE_LOSSES)
@pytest.mark.parametrize("status", ["optimal", "infeasible", "unbounded"])
def test_a_backend_that_lies(loss, status, monkeypatch):
    model = lf.Model(CORE_LOSSES[loss], lf.Ridge(1.0))
    truth = model.fit(X, y)

    def liar(request):
        return Answer(np.ones(len(request.program.c)) if status == "optimal" else None, request.u, status)

    monkeypatch.setitem(dispatch.BACKENDS, "native", liar)
    monkeypatch.setattr(whole, "solve_stack", lambda stack, u, _: Guess(np.ones(stack.c.shape), u, u.any(axis=1), 0))
    assert model.fit(X, y).objective == pytest.approx(truth.objective, rel=1e-12)
    monkeypatch.setattr(dispatch, "polish", lambda request, z, u, error: Answer(z, u, "optimal", 0, 0.0))
    monkeypatch.setattr(
        lifting, "follow_path", lambda program, *_: Answer(np.ones(len(program.c)), 0 * program.b, "optimal")
    )
    with pytest.raises(lf.NotConverged):
        model.fit(X, y, solver="native")


@pytest.mark.parametrize("solver, option", [("clarabel", "max_iter"), ("osqp", "max_iter"), ("scs", "max_iters")])
def test_a_solver_stopped_early_raises_quietly_and_its_options_do_not_stick(solver, option, capfd):
    model = lf.Model(lf.L1())
    with pytest.raises(lf.NotConverged, match=solver):
        model.fit(X, y, solver=solver, solver_options={option: 1})
    assert model.fit(X, y, solver=solver).status == "optimal"
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("solver", ["auto", *SOLVERS])
@pytest.mark.parametrize("loss", [lf.L1(), lf.Huber()])
def test_a_time_limit_returns_the_best_point(solver, loss):
    X, y = make_data(20_000)
    fit = lf.fit(X, y, loss, solver=solver, time_limit=1e-6)
    assert fit.status == "time_limit" and fit.gap > 1e-7
    assert fit.objective == pytest.approx(cp.sum(fit.loss(cp.Constant(y - fit.predict(X)))).value)


def test_ctrl_c_reaches_a_fit_inside_compiled_code(monkeypatch):
    release = threading.Event()

    def endless(*args):
        _thread.interrupt_main()
        release.wait(20)

    monkeypatch.setattr("cvxpy.reductions.solvers.solving_chain.SolvingChain.solve_via_data", endless)
    with pytest.raises(KeyboardInterrupt):
        lf.fit(X, y, solver="scs")
    release.set()


def test_too_large_a_problem_is_refused_with_its_size():
    wide = np.broadcast_to(np.arange(20_000.0), (30_000, 20_000))
    with pytest.raises(lf.InputError, match=r"would need about [\d,.]+ GB"):
        lf.fit(wide, np.ones(30_000), lf.L1(), lf.TotalVariation(1.0))
    tall = np.broadcast_to(np.arange(2e6)[:, None], (2_000_000, 40))
    with pytest.raises(lf.InputError, match="all rows (to CVXPY|at once) would need"):
        replace(lf.Model(), loss=lambda r: cp.abs(cp.cumsum(r))).fit(tall, np.ones(2_000_000))


@pytest.mark.parametrize("unit", [1.0, 1e12])
@pytest.mark.parametrize("slope", [1.0, 1e-3, 1e-9])
def test_a_gentle_slope_on_an_own_variable_is_unbounded(slope, unit):
    v = cp.Variable()
    with pytest.raises(lf.Unbounded):
        lf.fit(X * np.append(unit, np.ones(X.shape[1] - 1)), y, lf.L1(), lambda m: slope * v, lambda m: v <= m[1])


@pytest.mark.parametrize("offset", [0.0, 1.7e9])
def test_rounding_along_null_directions_meets_no_constraint(offset):
    wide, response = make_data(5, 12)
    wide[:, :3] += offset
    with pytest.raises(lf.Infeasible):
        lf.fit(wide, response, lf.L1(), constraints=lambda m: [m.residuals >= 0, cp.sum(m.residuals) <= -0.01])


def test_a_slight_conflict_among_redundant_constraints():
    rng = np.random.default_rng(0)
    A, point = rng.normal(size=(20, 40)), rng.normal(size=40)
    A = np.vstack([A, A[:10] + A[10:]])
    b = A @ point + 1e-5 * (np.arange(30) == 29)
    with pytest.raises(lf.Infeasible):
        lf.fit(*make_data(200, 40), lf.L1(), constraints=lambda m: A @ m.coef == b)


@pytest.mark.parametrize("total", [-5.0, 9.0])
def test_two_opposite_inequalities_share_the_dual_of_their_equation(total):
    pair = lf.fit(X, y, lf.L2(), constraints=lambda m: [cp.sum(m.coef) <= total, cp.sum(m.coef) >= total])
    equation = lf.fit(X, y, lf.L2(), constraints=lambda m: cp.sum(m.coef) == total)
    assert min(pair.duals) == 0 and pair.duals[0] - pair.duals[1] == pytest.approx(equation.duals[0])


def test_a_penalty_that_falls_ever_more_slowly_is_named():
    def reward(m):
        return -cp.sum(cp.sqrt(m.coef))

    with pytest.raises(lf.NotConverged, match="penalty reward can fall for ever"):
        lf.fit(np.column_stack([X, 0 * y]), y, penalty=reward)
