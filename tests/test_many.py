"""Many fits at once: groups, paths, grids and bootstraps equal the fits made one by one."""

from dataclasses import replace

import cvxpy as cp
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from support import make_data

import lossform as lf
from lossform.reductions.rows import iterate
from lossform.reductions.stacks import shared, step

LOSSES = [lf.L1(), lf.L2(), lf.Huber(), lf.Huber(1.0), lf.Quantile(0.8), lf.LInf(), lf.Expectile(0.3), lf.LogCosh(1.0)]
LOSSES += [lf.L1() + lf.L2(), lambda r: cp.pos(cp.abs(r) - 0.5), lambda r: cp.mean(cp.abs(r))]
PENALTIES = [
    None,
    lf.Lasso(0.3),
    lf.Ridge(1.0, standardize=True),
    lf.TotalVariation(0.3),
    lambda m: cp.norm2(m.coef) / 3,
]
CONSTRAINTS = [None, lf.Bounds(0), lf.Simplex(), lambda m: [m.intercept <= 0.5, m.coef[0] >= m.coef[1]]]
MODELS = st.builds(lf.Model, *map(st.sampled_from, (LOSSES, PENALTIES, CONSTRAINTS)), st.booleans())


def assert_same(fit, model, X, y, weights=None):
    """As low as Clarabel's fit by itself, with the objective and the residuals of its own coefficients."""
    alone = model.fit(X, y, weights=weights, solver="clarabel")
    assert fit.status == "optimal" and fit.gap <= 1e-7
    assert fit.objective == pytest.approx(alone.objective, rel=1e-6)
    np.testing.assert_allclose(fit.residuals, y - fit.predict(X), atol=1e-9)
    assert replace(model, loss=fit.loss).check(X, y, fit.coef, fit.intercept, weights=weights).passed


@given(MODELS, st.integers(0, 1000), st.booleans())
def test_groups_equal_single_fits(model, seed, is_weighted):
    (X, y), rng = make_data(150, 3, seed), np.random.default_rng(seed)
    groups = rng.permutation(np.repeat([3, 1, 7, 5], [25, 28, 31, 66]))
    weights = rng.integers(0, 4, 150) if is_weighted else None
    found = lf.by_group(model, X, y, groups, weights=weights)
    assert found["group"].tolist() == [1, 3, 5, 7]
    for label, fit in zip(found["group"], found.fits, strict=True):
        own = groups == label
        assert_same(fit, model, X[own], y[own], None if weights is None else weights[own])


def test_each_group_has_its_own_units_and_offsets():
    (X, y), groups = make_data(400, 2), np.arange(400) // 100
    units, offsets = np.array([1e-9, 1, 1e9, 1]), np.array([0, 0, 0, 1e7])
    moved = lf.by_group(lf.Model(), X + offsets[groups, None], y * units[groups] + offsets[groups], groups)
    np.testing.assert_allclose(moved.coef / units[:, None], lf.by_group(lf.Model(), X, y, groups).coef, rtol=1e-6)


def test_a_group_that_cannot_be_fitted_is_a_row_with_its_reason():
    (X, y), groups = make_data(90, 2), pd.Series(np.repeat(["a", "b", "c"], 30))
    y[5], y[30:60] = np.nan, np.linspace(-100, 100, 30)
    found = lf.by_group(lf.Model(constraints=lambda m: cp.abs(m.residuals) <= 20), X, y, groups)
    assert found["status"].tolist() == ["refused", "infeasible", "optimal"] and "row 5" in found["reason"][0]
    assert found.fits[0] is None and np.isnan(found.coef[:2]).all() and np.isfinite(found.predict(X)[:, 2]).all()
    assert lf.by_group(lf.Model(), X, y, groups)["status"].tolist() == ["refused", "optimal", "optimal"]


def test_the_users_functions_are_not_called_for_each_group():
    calls, (X, y) = [], make_data(600, 2)

    def counted(function):
        return lambda argument: calls.append(1) or function(argument)

    model = lf.Model(counted(lambda r: cp.abs(r) ** 1.5), counted(lambda m: cp.norm2(m.coef)))
    assert len(lf.by_group(model, X, y, np.sqrt(np.arange(200, 800)).astype(int))) == 15 > len(calls)


SEQUENCES = {
    "lasso": [lf.Model(lf.L2(), lf.Lasso(alpha)) for alpha in np.geomspace(3e4, 10, 5)],
    "huber": [lf.Model(lf.Huber(delta), lf.Lasso(500.0), lf.Bounds(upper=1.5)) for delta in np.geomspace(5, 0.5, 5)],
    "quantiles": [lf.Model(lf.Quantile(tau), intercept=False) for tau in (0.05, 0.3, 0.5, 0.7, 0.95)],
    "quantile lasso": [lf.Model(lf.Quantile(0.7), lf.Lasso(alpha)) for alpha in np.geomspace(3e3, 10, 5)],
    "tube": [lf.Model(lf.EpsilonInsensitive(width), lf.Ridge(30.0)) for width in (0.1, 0.5, 1, 2)],
    "open scale": [lf.Model(lf.Huber(), lf.Ridge(alpha)) for alpha in (1e3, 100, 0, 1)],
}


@pytest.mark.parametrize("name", SEQUENCES)
@settings(max_examples=3)
@given(st.sampled_from([200, 12_000]), st.integers(0, 1000), st.booleans())
def test_a_path_equals_single_fits(name, n, seed, is_weighted):
    X, y = make_data(n, 3, seed)
    weights = np.random.default_rng(seed).integers(0, 4, n) if is_weighted else None
    for model, fit in zip(
        SEQUENCES[name], lf.path(SEQUENCES[name], X + [0, 0, 3], y, weights=weights).fits, strict=True
    ):
        assert_same(fit, model, X + [0, 0, 3], y, weights)


@pytest.mark.parametrize("name", ["lasso", "huber", "quantile lasso"])
def test_a_tall_path_shares_its_passes_and_a_bug_in_them_is_caught(name, monkeypatch):
    X, y = make_data(12_000, 3)
    right = lf.path(SEQUENCES[name], X, y)
    assert all("share" in fit.effort.route for fit in right.fits)
    moved = step.Scaled.moved
    monkeypatch.setattr(step.Scaled, "moved", lambda *given: moved(*given) + 1e-5)
    found = lf.path(SEQUENCES[name], X, y)
    assert not any("share" in fit.effort.route for fit in found.fits)
    np.testing.assert_allclose(found.coef, right.coef, atol=1e-6)


@pytest.mark.parametrize("loss", [lf.L1(), lf.Huber(1.0), lf.L2()], ids=repr)
def test_a_tall_bootstrap_equals_its_single_fits(loss, monkeypatch):
    X, y = make_data(12_000, 2)
    together = lf.intervals(lf.Model(loss), X, y, method="bootstrap", draws=20)
    monkeypatch.setattr(shared, "MOST_BANDS", 0)
    monkeypatch.setattr(shared, "MOST_STEPS", 0)
    np.testing.assert_allclose(
        together.se, lf.intervals(lf.Model(loss), X, y, method="bootstrap", draws=20).se, rtol=1e-3
    )


def test_the_lasso_grid_starts_where_glmnet_does():
    X, y = make_data(200, 6)
    found = lf.path(lf.Model(lf.L2(), lf.Lasso()), X, y, steps=10)
    assert found["Lasso.alpha"] == pytest.approx(
        np.abs(X.T @ (y - y.mean())).max() * np.geomspace(1, 1e-3, 10), rel=1e-5
    )


@pytest.mark.parametrize(
    "loss", [lf.Huber(), lf.Quantile(0.8), cp.norm2, lambda y, f: cp.logistic(f) - cp.multiply(y > 1, f)]
)
@pytest.mark.parametrize("penalty", [lf.Lasso(), lf.GroupLasso(groups=[[0, 1], [2, 3]]), lf.TotalVariation()], ids=repr)
def test_a_grid_starts_at_the_least_alpha_that_flattens_the_fit(loss, penalty):
    X, y = make_data(100)
    found = lf.path(lf.Model(loss, penalty), X, y, steps=2)
    weaker = lf.fit(X, y, loss, replace(penalty, alpha=found[found.columns[0]][0] / 1.02))
    flat, moved = (
        np.diff(coef) if isinstance(penalty, lf.TotalVariation) else coef for coef in (found.coef[0], weaker.coef)
    )
    assert np.abs(flat).max() < 1e-9 < np.abs(moved).max()
    with pytest.raises(lf.InputError, match="no alpha"):
        lf.fit(X, y, loss, penalty)


@pytest.mark.parametrize(
    "penalty", [lf.Lasso(9.0), lf.Ridge(9.0), lf.GroupLasso(9.0, [[0, 1], [2]]), lf.TotalVariation(9.0)], ids=repr
)
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_standardize_equals_a_fit_to_standardised_columns(penalty, form):
    X, y = make_data(80)
    X = np.maximum(X, 0) * [1e-3, 1, 1e3, 5]
    fit = lf.fit(form(X), y, lf.Huber(1.0), replace(penalty, standardize=True))
    np.testing.assert_allclose(fit.coef * X.std(0), lf.fit(X / X.std(0), y, lf.Huber(1.0), penalty).coef, atol=1e-6)


def test_tune_chooses_within_one_standard_error_and_notes_an_edge():
    X, y = make_data(200, 5)
    X = np.column_stack([X, np.random.default_rng(1).normal(size=(200, 15))])
    tuned = lf.tune(lf.Model(lf.Huber(), lf.Lasso()), X, y, one_se=True, standardize=True)
    limit = tuned["error"][tuned.best] + tuned["error_se"][tuned.best]
    assert 0 < tuned.one_se == np.flatnonzero(tuned["error"] <= limit)[0] < tuned.best
    assert tuned.model.penalty == lf.Lasso(tuned["Lasso.alpha"][tuned.one_se], standardize=True)
    assert "edge" not in repr(tuned)
    assert "edge" in repr(lf.tune([lf.Model(lf.L2(), lf.Ridge(alpha)) for alpha in (1e5, 1e4, 1e3)], X, y))


def test_a_path_sweeps_a_parameter():
    (X, y), radius = make_data(), cp.Parameter(name="radius", nonneg=True)
    found = lf.path(lf.Model(lf.L1(), constraints=lambda m: cp.norm2(m.coef) <= radius), X, y, over={radius: [0.5, 1]})
    assert np.linalg.norm(found.coef, axis=1) == pytest.approx(found["radius"]) and radius.value is None
    assert not found.notes


def test_a_path_says_when_its_parameter_changes_nothing():
    found = lf.path(lf.Model(lf.L1()), *make_data(), over={cp.Parameter(): [0.5, 1]})
    assert "Check that the model uses the parameter" in repr(found)


def test_a_fit_keeps_its_own_weights():
    (X, y), weights = make_data(60, 2), np.arange(1.0, 61)
    fit = lf.fit(X, y, lf.L2(), weights=weights)
    expected = lf.intervals(fit, X, y)["se"]
    weights[:] = weights[::-1].copy()
    np.testing.assert_array_equal(lf.intervals(fit, X, y)["se"], expected)


def test_dask_finds_hubers_scale_from_a_bounded_number_of_residuals(monkeypatch):
    (X, y), sizes, median = make_data(60_000, 2), [], iterate.Iterate.median

    def counting(self):
        sizes.append(sum(part.shape[1] for part in self.sums.inside) if self.problem.survey.rows.lazy else 0)
        return median(self)

    monkeypatch.setattr(iterate.Iterate, "median", counting)
    monkeypatch.setattr(iterate, "MOST_SENT", 500)
    monkeypatch.setattr("lossform.reductions.rows.fold.BINS", 200)
    lazy = lf.fit(da.from_array(X, (6000, 2)), da.from_array(y, 6000))
    assert lazy.loss.delta == pytest.approx(lf.fit(X, y).loss.delta, rel=1e-6) and 0 < max(sizes) <= 500


@pytest.mark.parametrize(
    "loss", [lf.Huber(), lf.L1(), lambda y, f: cp.abs(y - f) / y, lambda y, f: cp.exp(f) - cp.multiply(y, f)]
)
def test_the_ridge_grid_runs_from_nearly_all_shrinkage_to_nearly_none(loss):
    X, y = make_data(200)
    X, y = np.column_stack([X, np.full(200, 0.1)]), 1e4 * (y + 50)
    y[0] *= 1e6 if isinstance(loss, lf.Loss) else 1
    found = lf.path(lf.Model(loss, lf.Ridge()), X, y, steps=7)
    shares = found.coef[:, 0] / lf.fit(X, y, loss).coef[0]
    assert 1e-3 < shares[0] < 0.05 and shares[-1] > 0.99 and found["Ridge.alpha"][0] < 1e7 * found["Ridge.alpha"][-1]


def test_a_penalty_that_counts_the_rows_counts_those_of_each_group():
    model, (X, y) = lf.Model(lf.L1(), lambda m: m.residuals.size / 10 * cp.norm1(m.coef)), make_data(90)
    assert lf.by_group(model, X, y, np.arange(90) // 30).coef[0] == pytest.approx(model.fit(X[:30], y[:30]).coef)


def test_one_standard_error_goes_by_multiples_too():
    tuned = lf.tune([lf.Model(lf.L1(), k * lf.Lasso(1.0)) for k in (0.1, 1, 5, 10, 100)], *make_data(200), one_se=True)
    assert tuned.best < tuned.one_se < 4


@pytest.mark.parametrize("order", [1, -1])
def test_one_se_takes_the_strongest_penalty_of_your_own(order):
    def bridge(k):
        return lf.Model(lf.L2(), lambda m: k * cp.sum(cp.abs(m.coef) ** 1.5))

    models = {k: bridge(k) for k in (0.01, 0.1, 1.0, 1e4)[::order]}
    assert lf.tune(models, *make_data(), one_se=True).model is models[1.0]
