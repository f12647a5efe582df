"""`compare` and `benchmark` measure the solver, and judge its own answer."""

import os
import time

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from sklearn import linear_model
from support import SOLVERS, make_data

import lossform as lf

X, y = make_data(200)


def least_squares(X, y):
    intercept, *coef = np.linalg.lstsq(np.column_stack([np.ones(len(y)), X]), y)[0]
    return coef, intercept


def test_each_solver_gets_the_problem_as_written_and_no_repair():
    model, solvers = (
        lf.Model(lf.L1()),
        {"loose": ("scs", {"eps": 1e3}), "short": ("scs", {"max_iters": 10}), "highs": {}},
    )
    table = lf.compare(model, X, y, solvers, repeats=3)
    loose, short, highs, auto = table
    assert table["form"].tolist() == ["plain"] * 3 + ["reduced"] and auto["solver"] == "auto"
    assert (loose["own_status"], loose["status"], short["iterations"]) == ("optimal", "not_converged", 10)
    assert highs["status"] == auto["status"] == "optimal" and abs(highs["excess"]) < 1e-12

    built = model.build(X, y)
    built.problem.solve("SCS", eps=1e3)
    verdict = model.check(X, y, built.coef.value, float(built.intercept.value))
    assert [loose["gap"], loose["objective"]] == pytest.approx([verdict.gap, verdict.objective])
    assert loose["excess"] == pytest.approx(verdict.objective / model.fit(X, y).objective - 1)
    parts = table["build_seconds"] + table["solve_seconds"] + table["polish_seconds"]
    assert parts == pytest.approx(table["seconds"]) and (table["spread"] > 0).all()


def test_as_a_backend_each_solver_is_measured_before_the_polish():
    table = lf.compare(lf.Model(lf.L1()), X, y, reduce="both")
    frame = table.to_pandas().set_index(["solver", "reduced"])
    assert set(SOLVERS) <= set(table["solver"]) and set(table["status"]) == {"optimal"}
    assert set(table["form"]) == {"scaled", "reduced"}
    assert (frame.excess < 1e-12).all() and (frame.gap < 1e-7).all() and (frame.solve_seconds > 0).all()
    assert frame.own_gap["osqp", False] > 1e3 * frame.gap["osqp", False] and frame.iterations["osqp", False] > 50


@pytest.mark.parametrize("reduce", [None, False])
def test_a_solver_that_cannot_take_the_model_is_unsupported(reduce):
    radius = cp.Variable(name="radius")
    model = lf.Model(penalty=lambda m: 50 * radius, constraints=lambda m: cp.norm2(m.coef) <= radius)
    table = lf.compare(model, X, y, {"<ok>": "clarabel", "osqp": {}, "absent": "nonesuch"}, reduce, tol=1e-3)
    assert table["status"][:3].tolist() == ["optimal", "unsupported", "failed"]
    assert "osqp cannot take" in repr(table) and "&lt;ok&gt;" in table._repr_html_()
    assert len(lf.plot.comparison(table).patches) == len(table)
    plt.close("all")


def test_the_users_own_algorithms_are_judged_alike():
    def spoils_its_input(X, y):
        y[:] = 0
        return np.zeros(4), 0.0

    solvers = [spoils_its_input, least_squares, linear_model.LinearRegression(), linear_model.Ridge(), lambda X, y: 1]
    table = lf.compare(lf.Model(lf.L2()), X, y, solvers)
    assert table["status"].tolist() == ["not_converged", "optimal", "optimal", "not_converged", "failed", "optimal"]
    assert table["solver"][2] == "LinearRegression" and "(coef, intercept)" in repr(table)


def test_a_solver_is_not_failed_for_zeros_that_are_exact_only_to_its_tolerance():
    sparse, exact = lf.Model(lf.L2(), lf.Lasso(150.0)), lf.Model(lf.L1(), constraints=lf.Bounds(0))
    problems = {"lasso": (sparse, X, y), "exact": (exact, X, X[:, 0])}
    assert not sparse.fit(X, y).coef.all()
    results = lf.benchmark(problems, ["clarabel"], repeats=1)
    assert results.summary["solved"].tolist() == [1, 1] and np.abs(results["excess"]).max() < 1e-5


def test_an_answer_that_cannot_be_read_fails_with_its_reason():
    solvers = {"nan": lambda X, y: (np.full(X.shape[1], np.nan), 0.0), "ransac": linear_model.RANSACRegressor()}
    table = lf.compare(lf.Model(lf.L2()), X, y, solvers)
    assert table["status"].tolist() == ["failed", "failed", "optimal"]
    assert "missing or infinite" in table.notes[0] and "no coef_" in table.notes[1]


def test_a_solver_that_hangs_or_crashes_is_a_row_and_is_stopped(tmp_path):
    def hangs(X, y):
        while True:
            (tmp_path / "alive").touch()
            time.sleep(0.01)

    table = lf.compare(lf.Model(lf.L2()), X, y, [hangs, lambda X, y: os._exit(3), least_squares], time_limit=0.3)
    assert table["status"].tolist() == ["time_limit", "crashed", "optimal", "optimal"]
    (tmp_path / "alive").unlink()
    time.sleep(0.1)
    assert not (tmp_path / "alive").exists()


def test_a_tighter_tolerance_gives_a_smaller_error():
    table = lf.compare(lf.Model(lf.Huber(1.0)), X, y, "scs", tolerances=[1e-1, 1e-9])
    assert table["tolerance"][:2].tolist() == [1e-1, 1e-9] and table["gap"][0] > 1e3 * table["gap"][1]
    assert lf.plot.accuracy(table).lines[0].get_ydata() == pytest.approx(table["gap"][:2])
    plt.close("all")


def test_a_benchmark_gives_success_rates_shifted_means_and_profiles():
    problems = {"squares": (lf.Model(lf.L2()), X, y), "median": (lf.Model(lf.L1()), X[:50], y[:50])}
    table = lf.benchmark(problems, [least_squares], repeats=2, time_limit=5)
    assert table["problem"].tolist() == ["squares"] * 2 + ["median"] * 2 and table.summary["solved"].tolist() == [
        0.5,
        1,
    ]
    assert table.summary["shifted_mean_seconds"][0] == pytest.approx(np.sqrt((table["seconds"][0] + 10) * 15) - 10)
    assert table.environment["cvxpy"] == cp.__version__ and "threads" in repr(table)
    assert [line.get_ydata()[-1] for line in lf.plot.profile(table).lines] == [0.5, 1]
    assert lf.plot.scaling(table).lines[1].get_ydata() == pytest.approx(table["seconds"][[3, 1]])
    plt.close("all")
