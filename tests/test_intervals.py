"""Intervals hold the truth as often as they say, and say nothing where they cannot."""

import cvxpy as cp
import numpy as np
import pytest
import statsmodels.api as sm
from support import make_data, real_data

import lossform as lf


def coverage(loss, draw, repeats=250):
    """Of the first slope, which is 0. No interval is a miss."""
    rng = np.random.default_rng(0)
    hits = []
    for _ in range(repeats):
        X, y, weights = draw(rng)
        lower, upper = lf.intervals(lf.Model(loss), X, y, weights=weights).coef[0]
        hits.append(lower <= 0 <= upper)
    return np.mean(hits)


def noisy_group(rng):
    group = np.arange(600) < 80
    return group, rng.normal(size=600) * np.where(group, 30, 1), None


def skewed(rng):
    x = rng.lognormal(size=200)
    return x, x * rng.normal(size=200), None


def surveyed(rng):
    return rng.normal(size=500), rng.normal(size=500), 1000 * rng.lognormal(0, 0.7, 500)


def stack_loss(rng):
    return real_data("stackloss")[0], rng.standard_t(4, 21), None


@pytest.mark.parametrize(
    "loss, draw",
    [(lf.L1(), noisy_group), (lf.L1(), surveyed), (lf.Huber(), skewed), (lf.Huber(), stack_loss)],
    ids=lambda value: getattr(value, "__name__", repr(value)),
)
def test_coverage(loss, draw):
    assert 0.91 <= coverage(loss, draw) <= 0.99


@pytest.mark.parametrize("method", ["sandwich", "bootstrap"])
def test_the_scale_of_the_weights_does_not_matter(method):
    X, y = make_data(200, 2)
    weights = np.random.default_rng(0).uniform(1, 4, 200)
    small, large = (lf.intervals(lf.Model(lf.L2()), X, y, weights=k * weights, method=method) for k in (1e-4, 1e4))
    np.testing.assert_allclose(small.se, large.se)
    expected = sm.WLS(y, sm.add_constant(X), weights).fit(cov_type="HC2").bse[1:]
    np.testing.assert_allclose(small.se, expected, rtol=1e-6 if method == "sandwich" else 0.1)


@pytest.mark.parametrize("seed", range(4))
def test_p_is_the_level_at_which_the_interval_reaches_zero(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(25, 4))
    y = X @ [0, 0.3, 0.6, 1] + rng.standard_t(2, 25)
    for level in (0.6, 0.95):
        table = lf.intervals(lf.Model(lf.L1()), X, y, level, draws=60)
        holds_zero = (table["lower"] <= 0) & (table["upper"] >= 0)
        assert table.method == "bootstrap" and (holds_zero == (table["p"] > 1.001 - level)).all()


def test_a_unit_that_is_its_own_cluster_has_no_interval_for_its_level():
    rng, unit = np.random.default_rng(0), np.arange(120) // 10
    X = np.column_stack([rng.normal(size=120) + 1e4, np.eye(12)[unit][:, 1:]])
    found = lf.intervals(lf.Model(lf.L2()), X, X[:, 0] + 5 * unit + rng.normal(size=120), cluster=unit, draws=100)
    assert found.coef[0, 0] < 1 < found.coef[0, 1] < 1.5
    assert np.isnan([*found.se[1:], found.intercept_se]).all() and np.isnan(found.band(X)).all()
    assert "one or two clusters" in repr(found)


def test_logistic_regression_has_its_sandwich():
    rng = np.random.default_rng(0)
    Z = sm.add_constant(rng.normal(size=(2000, 2)))
    label = rng.random(2000) < 1 / (1 + np.exp(-Z @ [0.3, 1, -0.5]))
    signed = Z * np.where(label, 1, -1)[:, None]
    found = lf.intervals(lf.Model(cp.logistic, intercept=False), signed, np.zeros(2000))
    np.testing.assert_allclose(found.se, sm.Logit(label, Z).fit(disp=False, cov_type="HC0").bse, rtol=0.02)


@pytest.mark.parametrize("method", ["sandwich", "bootstrap"])
def test_p_agrees_with_the_interval_at_its_very_edge(method):
    rng, model = np.random.default_rng(0), lf.Model(lf.L2())
    x, y = rng.normal(size=(2, 80))
    lower = lf.intervals(model, x, y, method=method).coef[0, 0]
    for margin in (-1e-5, 1e-5):
        summary = lf.intervals(model, x, y + (margin - lower) * x, method=method)
        assert (summary["p"][1] < 0.05) == (summary.coef[0, 0] > 0) == (margin > 0)
