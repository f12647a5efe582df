"""Dask data gives the in-memory answer, on the local scheduler and on a cluster."""

import os
import pickle

import cvxpy as cp
import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster
from support import make_data, theta

import lossform as lf
from lossform.data.lazy import LazyRows

N = 40_000
MODELS = {
    "l2": lf.Model(lf.L2(), lf.Lasso(300.0)),
    "huber": lf.Model(),
    "quantile": lf.Model(lf.Quantile(0.8), constraints=lf.Bounds(upper=1.5)),
    "linf": lf.Model(lf.LInf(), lf.Ridge(0.1)),
    "smooth_linf": lf.Model(lf.SmoothLInf(8.0)),
    "own": lf.Model(lambda r: cp.abs(r) ** 1.5, constraints=lambda m: [cp.norm2(m.coef) <= 2, m.residuals <= 30]),
}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1", silence_logs=50
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def table(order):
    X, y = make_data(N, 3)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "a": X[:, 0],
            "b": X[:, 1] + 1e6,
            "c": X[:, 2],
            "dummy": rng.random(N) < 0.001,
            "y": y,
            "w": rng.integers(0, 3, N),
        }
    )
    return frame.sort_values(order, kind="stable").reset_index(drop=True)


@pytest.mark.xdist_group("cluster")
@pytest.mark.parametrize("order", ["y", "dummy"])
@pytest.mark.parametrize("name", MODELS)
def test_sorted_and_empty_partitions_on_a_cluster(client, name, order):
    frame = table(order)
    X, y, w = frame.iloc[:, :4].to_numpy(float), frame.y.to_numpy(), frame.w.to_numpy()
    chunks = (0, 9000, 0, 30_990, 10)
    expected = MODELS[name].fit(X, y, weights=w)
    with dask_on(client):
        fit = MODELS[name].fit(da.from_array(X, (chunks, 2)), da.from_array(y, 7000), weights=w)
        np.testing.assert_allclose(fit.residuals.compute(), y - fit.predict(X), atol=1e-8)
    assert fit.objective == pytest.approx(expected.objective, rel=1e-6 if name == "huber" else 1e-10)
    np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-5)


def dask_on(client):
    return dask.config.set(scheduler=client)


@pytest.mark.xdist_group("cluster")
def test_a_worker_lost_in_mid_fit(client, monkeypatch):
    X, y = make_data(N)
    passes, total = [], LazyRows.total

    def losing_a_worker(self, visit, merge):
        passes.append(1)
        if len(passes) == 2:
            psutil.Process(next(iter(client.run(os.getpid).values()))).kill()
        return total(self, visit, merge)

    monkeypatch.setattr(LazyRows, "total", losing_a_worker)
    with dask_on(client):
        fit = lf.fit(client.persist(da.from_array(X, (5000, -1))), y, lf.L1())
    assert len(passes) > 2
    np.testing.assert_allclose(theta(fit), theta(lf.fit(X, y, lf.L1())), rtol=1e-10)


def test_parquet_with_unknown_sizes_stays_lazy(tmp_path):
    frame, columns = table("a"), ["a", "b", "c", "dummy"]
    dd.from_pandas(frame, npartitions=6).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    lazy, frame = lazy[lazy.a > -0.5], frame[frame.a > -0.5]
    fit, expected = (lf.fit(data[columns], data.y, lf.L1(), weights=data.w) for data in (lazy, frame))
    np.testing.assert_allclose(fit.coef[:3], expected.coef[:3], rtol=1e-9)
    assert fit.names == tuple(columns) and isinstance(fit.residuals, da.Array) and fit.effort.kept_rows < N / 10
    np.testing.assert_allclose(fit.predict(lazy).compute(), fit.predict(frame))


def test_ransac():
    X, y = make_data(N)
    fit, expected = (
        lf.ransac(da.from_array(X, (9000, -1)), da.from_array(y, 9000), threshold=3),
        lf.ransac(X, y, threshold=3),
    )
    np.testing.assert_allclose(theta(fit), theta(expected), atol=0.02)
    fit = pickle.loads(pickle.dumps(fit))
    assert isinstance(fit.inliers, da.Array)
    np.testing.assert_array_equal(fit.inliers.compute(), np.abs(y - fit.predict(X)) <= 3)


def test_a_few_rows():
    X, y = make_data(30)
    for loss in (lf.Huber(), lf.L1()):
        fit = lf.fit(da.from_array(X, (7, -1)), y, loss)
        np.testing.assert_allclose(theta(fit), theta(lf.fit(X, y, loss)), rtol=1e-6)
        np.testing.assert_allclose(fit.predict(da.from_array(X, (7, 2))).compute(), fit.predict(X))


def test_rows_are_never_collected_silently():
    X, y = make_data(N)
    lazy = da.from_array(X, (9000, -1))
    for work in (
        lambda: lf.fit(lazy, y, lambda r: cp.abs(cp.cumsum(r))),
        lambda: lf.fit(lazy, y, constraints=lambda m: m.residuals[:5] == 0),
        lambda: lf.fit(lazy, y, reduce=False),
        lambda: lf.Model().build(lazy, y),
        lambda: lf.lts(lazy, y),
    ):
        with pytest.raises(lf.InputError, match="all the rows at once"):
            work()
    X[30_001, 2] = np.nan
    for method in (lf.fit, lf.ransac):
        with pytest.raises(lf.InputError, match="row 30001, column 2"):
            method(da.from_array(X, (9000, -1)), y)


def test_selections_that_dask_partitions_differently_are_paired_row_by_row(tmp_path):
    X, y = make_data(9000, 12)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    dd.from_pandas(frame, npartitions=12).to_parquet(tmp_path)
    lazy, used = dd.read_parquet(tmp_path), [f"x{j}" for j in range(8)]
    for given in ((lazy[used].values, lazy.y.values), (lazy[used], lazy.y.values), (lazy[used].values, y)):
        np.testing.assert_allclose(lf.fit(*given, lf.L2()).theta, lf.fit(X[:, :8], y, lf.L2()).theta)
