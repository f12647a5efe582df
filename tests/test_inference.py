"""Errors for robust fits, clusters, tests and predictions, against R and statsmodels."""

import pickle

import cvxpy as cp
import numpy as np
import pytest
import statsmodels.api as sm
from support import make_data, real_data

import lossform as lf

LMROB = {  # summary(lmrob): the standard errors, and R²
    "stackloss": ([5.2977977, 0.11742941, 0.26296303, 0.069889932], 0.9592786),
    "stars": ([3.4100348, 0.76906064], 0.37373516),
    "hbk": ([0.11674343, 0.073286158, 0.029560671, 0.03194555], 0.039755148),
    "engel": ([22.493312, 0.030518167], 0.87842798),
}


@pytest.mark.parametrize("name", LMROB)
def test_mm_and_tukey_equal_the_summary_of_lmrob(name):
    (X, y), (se, r_squared) = real_data(name), LMROB[name]
    for found in (lf.intervals(lf.mm(X, y), X, y), lf.intervals(lf.Model(lf.Tukey()), X, y)):
        # lmrob centres the S-estimate's ρ at ½ and not at its mean, which shows on 21 rows.
        np.testing.assert_allclose(found["se"], se, rtol=0.07 if name == "stackloss" else 1e-3)
        assert found.r_squared == pytest.approx(r_squared, rel=1e-3)


@pytest.mark.parametrize("loss", [lf.Cauchy(2.0), lf.Nonconvex(lambda r: 2 * cp.log1p(cp.square(r / 2)))], ids=repr)
def test_a_non_convex_loss_has_the_errors_of_its_formula(loss):
    X, y = make_data(3000)
    found, Z = lf.intervals(lf.Model(loss), X, y), sm.add_constant(X)
    s = (found.fit.residuals / 2) ** 2
    bread = np.linalg.inv((Z.T * ((1 - s) / (1 + s) ** 2)) @ Z)
    np.testing.assert_allclose(found["se"] ** 2, np.diag(bread @ (Z.T * (4 * s / (1 + s) ** 2)) @ Z @ bread), rtol=0.03)


@pytest.mark.parametrize("method", [lf.mm, lf.lts])
def test_robust_intervals_cover_under_contamination(method):
    rng, hits = np.random.default_rng(0), []
    for _ in range(25):
        X, y = rng.normal(size=(150, 8)), rng.normal(size=150)
        X[:15], y[:15] = X[:15] + 8, y[:15] + 30
        ends = lf.intervals(method(X, y), X, y).coef
        hits += [(ends[:, 0] < 0) & (ends[:, 1] > 0)]
    assert 0.9 <= np.mean(hits) <= 0.99


@pytest.mark.parametrize("clustered", [False, True])
def test_cov_and_wald_tests_equal_statsmodels(clustered):
    (X, y), cluster = make_data(300), np.arange(300) % 40
    how = {"cov_type": "cluster", "cov_kwds": {"groups": cluster}} if clustered else {"cov_type": "HC2"}
    expected = sm.OLS(y, sm.add_constant(X)).fit(**how)
    found = lf.intervals(lf.Model(lf.L2()), X, y, cluster=cluster if clustered else None)
    np.testing.assert_allclose(found.cov, expected.cov_params(), rtol=1e-8)
    assert [found.r_squared, found.scale] == pytest.approx([expected.rsquared, np.sqrt(expected.scale)])
    matrix = np.array([[0, 1, -2, 0, 0], [0, 0, 0, 1, 0]])
    for terms, R in (([2, 3], np.eye(5)[3:]), (matrix, matrix), (matrix[:, 1:], matrix)):
        assert found.test(terms).statistic == pytest.approx(expected.wald_test(R, use_f=False, scalar=True).statistic)
    assert found.test(2).p == pytest.approx(found["p"][3], rel=0.05)


def test_fixed_effects_taken_out_give_the_errors_of_the_whole_sandwich(monkeypatch):
    rng, unit = np.random.default_rng(0), np.arange(200).repeat(6)
    X = np.column_stack([rng.normal(size=(1200, 2)), np.eye(200)[unit][:, 1:]])
    fit = lf.fit(X, y := X[:, 0] + rng.normal(size=200)[unit] + rng.standard_t(3, 1200), lf.LogCosh(1.0))
    whole = lf.intervals(fit, X, y, cluster=unit)
    monkeypatch.setattr("lossform.study.effects.MANY_COLUMNS", 100)
    np.testing.assert_allclose(lf.intervals(fit, X, y, cluster=unit).se[:2], whole.se[:2], rtol=0.05)


def test_equal_slopes_agrees_with_anova_rq():
    X, y = real_data("engel")
    fan = lf.quantiles(X, y, [0.25, 0.5, 0.75])
    found = lf.intervals(fan, X, y)
    assert pickle.loads(pickle.dumps(found)).test() == found.test() and found.band(X[:2]).shape == (2, 3, 2)
    assert found.test().df == (2, 703) and found.test().f == pytest.approx(9.88008, rel=0.1)  # with se = "ker"
    assert lf.intervals(fan, X, y, method="bootstrap").test().f == pytest.approx(9.88008, rel=0.25)
    expected = sm.QuantReg(y, sm.add_constant(X)).fit(0.5).prsquared
    assert found.by_tau[0.5].r_squared == pytest.approx(expected, rel=1e-5)


def test_the_table_says_what_not_crossing_costs():
    (X, y), taus = make_data(80), np.arange(1, 20) / 20
    kept, free = lf.quantiles(X, y, taus), lf.quantiles(X, y, taus, noncrossing=False)
    assert np.diff(free.predict(X)).min() < -1e-3 < -1e-9 < np.diff(kept.predict(X)).min()
    assert free["objective"] == pytest.approx([lf.fit(X, y, lf.Quantile(tau)).objective for tau in taus])
    assert kept["cost"] == pytest.approx(kept["objective"] / free["objective"] - 1, rel=0.05, abs=1e-12)
    assert ((kept["binding"] > 0) == (kept["cost"] > 1e-12)).all() and "noncrossing=False" in repr(kept)


def test_prediction_intervals_cover_new_responses():
    (X, y), hits = make_data(20_000), []
    for first in range(0, 8000, 200):
        ends = lf.intervals(lf.Model(), X[first : first + 200], y[first : first + 200], 0.9).band(
            X[8000:], prediction=True
        )
        hits.append(np.mean((ends[:, 0] < y[8000:]) & (y[8000:] < ends[:, 1])))
    assert np.mean(hits) == pytest.approx(0.9, abs=0.015)


def test_a_fit_brings_its_model_and_weights_and_needs_its_own_rows():
    (X, y), weights = make_data(), np.arange(60) % 3 + 1.0
    fit = lf.fit(X, y, weights=weights)
    np.testing.assert_allclose(lf.intervals(fit, X, y).se, lf.intervals(lf.Model(), X, y, weights=weights).se)
    with pytest.raises(lf.InputError, match="not made from these rows"):
        lf.intervals(fit, X, y + 1)
    with pytest.raises(lf.InputError, match="lf.mm or lf.lts"):
        lf.intervals(lf.ransac(X, y), X, y)


def test_the_summary_reads_like_rs():
    X, y = make_data(2000)
    text = repr(lf.intervals(lf.Model(constraints=lf.Bounds(-0.5)), X, y, draws=20)) + repr(
        lf.intervals(lf.Model(), X, y)
    )
    assert all(
        part in text for part in ("<1e-16", "2,000 rows used", "scale", "pseudo R²", "fit without that constraint")
    )
