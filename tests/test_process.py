"""A fit leaves the process as it found it, however calls overlap."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import pytest
from support import make_data
from threadpoolctl import threadpool_info, threadpool_limits

import lossform as lf
from lossform.overlap import filtered_warnings, muted


def state():
    return sys.stdout, list(warnings.filters), [pool["num_threads"] for pool in threadpool_info()]


def test_overlapping_fits():
    def fit(k):
        return lf.fit(*make_data(100 + 3000 * (k % 2), seed=k), cp.abs, lambda m: cp.norm2(m.coef), solver="scs")

    fit(0)
    limits = threadpool_limits(2)
    try:
        with ThreadPoolExecutor(4) as pool:
            before = state()
            assert {one.status for one in pool.map(fit, range(16))} == {"optimal"}
            assert state() == before
    finally:
        limits.restore_original_limits()


def test_other_threads_print_and_warn_meanwhile(capsys):
    inside, done = threading.Event(), threading.Event()

    def quiet():
        with muted(), filtered_warnings("ignore"):
            print("hidden")
            inside.set()
            done.wait(10)

    with pytest.warns(UserWarning, match="heard"), ThreadPoolExecutor(1) as pool:
        pool.submit(quiet)
        inside.wait(10)
        print("shown")
        warnings.warn("heard", stacklevel=1)
        done.set()
    assert capsys.readouterr().out == "shown\n"


@pytest.mark.parametrize("options", [{"highs_options": {"time_limit": 50.0}}, {"time_limit": 50.0}])
def test_a_solvers_own_options_replace_ours(options):
    X, y = make_data()
    assert lf.fit(X, y, lf.L1(), solver="highs", solver_options=options).status == "optimal"
    runs = (lf.fit(X, y, lf.L1(), solver="scs", solver_options=given) for given in ({"eps_abs": 0.1}, {}))
    assert next(runs).effort.iterations < next(runs).effort.iterations
