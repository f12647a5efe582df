"""The workbench."""

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn.metrics import mean_absolute_error, mean_pinball_loss
from sklearn.model_selection import GroupKFold, KFold
from support import make_data, real_data

import lossform as lf


def test_compare_formulations():
    X, y = make_data(300)
    table = lf.compare(
        {"squares": lf.Model(lf.L2()), "huber": lf.Model()}, pd.DataFrame(X, columns=["error", *"bcd"]), y
    )
    assert table["error"][1] < table["error"][0] and table["coef error"][1] == pytest.approx(lf.fit(X, y).coef[0])


@pytest.mark.parametrize("n", [100, 30_000])
@pytest.mark.parametrize(
    "make, column",
    [
        (lambda v, n: lf.Model(lf.Huber(4 * v)), "Huber.delta"),
        (lambda v, n: lf.Model(lf.Quantile(v)), "Quantile.tau"),
        (lambda v, n: lf.Model(lf.L2(), lf.Lasso(3 * n * v)), "Lasso.alpha"),
        (lambda v, n: lf.Model(lf.Huber(), lf.Ridge(n * v)), "Ridge.alpha"),
        (lambda v, n: lf.Model(lf.SmoothLInf(v**4)), "SmoothLInf.temperature"),
        (lambda v, n: lf.Model(lf.L1(), constraints=lambda m: cp.norm2(m.coef) <= v), "model"),
    ],
)
def test_a_path_equals_cold_fits(n, make, column):
    X, y = make_data(n)
    models = [make(value, n) for value in np.linspace(0.9, 0.1, 7)]
    found = lf.path(models, X, y)
    assert found.columns[0] == column and found.predict(X[:3]).shape == (3, 7)
    np.testing.assert_allclose(found.coef, [model.fit(X, y).coef for model in models], atol=2e-6)


def test_tune_scores_all_candidates_alike_with_rescaled_penalties():
    X, y = make_data(100)
    models = [lf.Model(lf.Huber(delta), lf.Ridge(alpha)) for delta, alpha in ((1e-3, 1.0), (1.0, 1.0), (100.0, 30.0))]
    found = lf.tune(models, X, y, KFold(4))
    for i, model in enumerate(models):
        for j, (train, test) in enumerate(KFold(4).split(X)):
            fit = lf.fit(X[train], y[train], model.loss, 0.75 * model.penalty)
            assert found.errors[i, j] == pytest.approx(np.sort(np.abs(y[test] - fit.predict(X[test])))[:20].mean())
    assert found.model is models[1] and found.fit.objective == pytest.approx(models[1].fit(X, y).objective)
    assert lf.tune(models, X, y, GroupKFold(3), groups=np.arange(100) // 10, weights=np.arange(100) % 3).best == 1
    for bad in ({"folds": 1}, {"folds": 101}, {"groups": y > 0}):
        with pytest.raises(lf.InputError):
            lf.tune(models, X, y, **bad)


@pytest.mark.parametrize("offset", [0, 1e6])
def test_quantiles_do_not_cross(offset):
    X, y = make_data(80)
    X, taus = X + offset, [0.6, 0.4, 0.5, 0.45, 0.55]
    free = np.column_stack(
        [lf.fit(X, y, lf.Quantile(tau), lf.Lasso(0.1), lf.Bounds(upper=1.8)).predict(X) for tau in sorted(taus)]
    )
    found = lf.quantiles(X, y, taus, lf.Lasso(0.1), lf.Bounds(upper=1.8))
    assert np.diff(free).min() < -0.01 and np.diff(found.predict(X)[:, np.argsort(taus)]).min() > -1e-8
    floor = found.fits[4].predict(X)
    expected = lf.fit(X, y, lf.Quantile(0.6), lf.Lasso(0.1), [lf.Bounds(upper=1.8), lambda m: m.predict(X) >= floor])
    assert found.fits[0].objective == pytest.approx(expected.objective) and len(found.fits[0].duals) == 1


def test_sandwich_errors_match_statsmodels_and_quantreg():
    X, y = make_data(2000)
    X[:, 0] += 1e4
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC2", use_t=True)
    found = lf.intervals(lf.Model(lf.L2()), X, y, 0.9)
    np.testing.assert_allclose([found.intercept_se, *found.se], expected.bse, rtol=1e-6)
    # The degrees of freedom are Satterthwaite's, a third of statsmodels' here, which widens by a thousandth.
    np.testing.assert_allclose(np.diff(found.coef), np.diff(expected.conf_int(0.1))[1:], rtol=2e-3)
    band = expected.get_prediction(sm.add_constant(X)[:5]).conf_int(alpha=0.1)
    np.testing.assert_allclose(found.band(X[:5]), band, atol=2e-3 * np.diff(band).max())
    X[:, 0] -= 1e4
    np.testing.assert_allclose(lf.intervals(lf.Model(), X, y).se, sm.RLM(y, sm.add_constant(X)).fit().bse[1:], rtol=0.1)
    np.testing.assert_allclose(
        lf.intervals(lf.Model(lf.L1()), X, y).se, sm.QuantReg(y, sm.add_constant(X)).fit().bse[1:], rtol=0.15
    )
    # summary.rq gives 0.0283 with se="nid", and 0.0373 with se="ker".
    assert 0.0283 * 0.9 < lf.intervals(lf.Model(lf.Quantile(0.5)), *real_data("engel")).se[0] < 0.0373 * 1.1


def test_interval_weights_can_be_repeat_counts():
    X, y = make_data(200)
    weights = np.arange(200) % 3
    weighted, repeated = (
        lf.intervals(lf.Model(), X, y, weights=weights, counts=True),
        lf.intervals(lf.Model(), X.repeat(weights, 0), y.repeat(weights)),
    )
    np.testing.assert_allclose(weighted.coef, repeated.coef, rtol=1e-6)


def test_the_bootstrap_is_seeded_and_sees_clusters():
    X, y = make_data(60, 2)
    X, y, cluster = X.repeat(4, axis=0), y.repeat(4), np.arange(240) // 4
    model = lf.Model(lf.L2())
    rows, again = (lf.intervals(model, X, y, method="bootstrap", draws=300) for _ in range(2))
    np.testing.assert_array_equal(rows.coef, again.coef)
    np.testing.assert_allclose(rows.se, lf.intervals(model, X, y).se, rtol=0.15)
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": cluster}).bse[1:]
    np.testing.assert_allclose(lf.intervals(model, X, y, cluster=cluster, draws=300).se, expected, rtol=0.15)


@pytest.mark.parametrize(
    "model, invalid",
    [
        (lf.Model(lf.LInf()), [1, 1, 1, 1]),
        (lf.Model(lf.Quantile(0.999)), [1, 1, 1, 1]),
        (lf.Model(lf.L2(), constraints=lambda m: m.residuals <= 0), [1, 1, 1, 1]),
        (lf.Model(lf.L2(), constraints=lf.Bounds(upper=1.5)), [1, 0, 0, 0]),
        (lf.Model(lf.L1(), lf.Lasso([0, 0, 50, 0])), [0, 0, 1, 0]),
        (lf.Model(lf.L2(), constraints=lambda m: m[3] == -1), [0, 0, 0, 1]),
        (lf.Model(lf.L2(), constraints=lf.Bounds(-9, 9)), [0, 0, 0, 0]),
    ],
)
def test_no_number_where_no_method_is_valid(model, invalid):
    X, y = make_data(200)
    found = lf.intervals(model, X, y, draws=30)
    assert np.isnan(found.se).tolist() == np.isnan(found.coef[:, 0]).tolist() == invalid
    assert ("No interval" in repr(found)) == any(invalid)


def test_no_interval_for_what_the_data_cannot_identify():
    X, y = make_data(200, 2)
    X = np.column_stack([X, 2 * X[:, 1]])
    found = lf.intervals(lf.Model(lf.L2()), X, y)
    assert np.isnan(found.se).tolist() == [False, True, True]
    assert np.isnan(found.band([X[0], [0, 1, 0]])[:, 0]).tolist() == [False, True]


def test_the_labels_of_a_plot_of_losses_lie_inside_its_figure():
    figure = lf.plot.losses([lf.L1(), lf.Huber(1.0)]).figure
    figure.canvas.draw()
    assert all(figure.bbox.contains(*corner) for ax in figure.axes for corner in ax.get_tightbbox().corners())
    plt.close(figure)


def test_plots_draw_on_the_given_axes_and_keep_names_as_text():
    X, y = make_data(200, 2)
    X = pd.DataFrame(X, columns=["$\\oops{$", "_hidden"])
    fit, models = lf.fit(X, y), [lf.Model(lf.Huber(delta)) for delta in (0.1, 1.0, 10.0)]
    drawings = [
        lambda ax: lf.plot.losses([lf.Huber(), lf.LInf(), lambda r: r**4], ax=ax),
        lambda ax: lf.plot.fit({"a": fit, "b": lf.lts(X, y)}, X, y, ax=ax),
        lambda ax: lf.plot.fit(lf.quantiles(X, y, [0.2, 0.8]), X, y, "_hidden", ax=ax),
        lambda ax: lf.plot.residuals(fit, y, ax=ax),
        lambda ax: lf.plot.quantile_plot(fit, ax=ax),
        lambda ax: lf.plot.tuning(lf.tune(models, X, y), ax=ax),
        lambda ax: lf.plot.comparison(lf.compare(models[0], X, y), ax=ax),
        lambda ax: lf.plot.comparison(lf.compare(dict(enumerate(models)), X, y), ax=ax),
        lambda ax: lf.plot.path(lf.path(models, X, y), ax=ax),
    ]
    figure, axes = plt.subplots(3, 3)
    for draw, ax in zip(drawings, axes.flat, strict=True):
        assert draw(ax) is ax and ax.has_data()
    figure.canvas.draw()
    assert len(axes[2, 2].get_legend().get_texts()) == 2
    assert len(axes[1, 0].collections[1].get_offsets()) == np.count_nonzero(
        np.abs(fit.residuals) > 2.5 * fit.loss.delta / 1.345
    )
    plt.close(figure)


@pytest.mark.parametrize("count", [1, 2, 3, 6])
def test_intervals_for_a_rare_dummy_cover_or_are_withheld(count):
    rng, ends = np.random.default_rng(count), []
    for _ in range(300):
        X = np.column_stack([rng.normal(size=100), np.arange(100) < count])
        ends.append(lf.intervals(lf.Model(lf.L2()), X, rng.normal(size=100)).coef[1])
    low, high = np.transpose(ends)
    assert np.mean((low > 0) | (high < 0)) <= 0.08
    assert np.isnan(low).mean() > 0.9 if count < 3 else 0.92 <= np.mean((low < 0) & (high > 0)) <= 0.98


def test_a_warm_start_leaves_no_intercept_behind():
    X, y = make_data()
    models = [lf.Model(lf.L2()), lf.Model(lf.L2(), intercept=False)]
    found = lf.path(models, X, y + 10)
    assert found.intercept[1] == 0
    np.testing.assert_allclose(found.coef[1], np.linalg.lstsq(X, y + 10)[0])


@pytest.mark.parametrize(
    "work",
    [
        lambda models, X, y: lf.tune(models, X, y, np.arange(60) % 5),
        lambda models, X, y: lf.tune(models, X, y, GroupKFold(3)),
        lambda models, X, y: lf.tune(models, X, y, score="mae"),
        lambda models, X, y: lf.tune(models, X, y, score=lambda r, w: np.nan),
        lambda models, X, y: lf.tune(models, X, y, seed=-1),
        lambda models, X, y: lf.tune(models, X, y, score=mean_absolute_error),
        lambda models, X, y: lf.tune(models, X, y, score=lambda r: 1.0),
        lambda models, X, y: lf.intervals(models[0], X, y, cluster=np.arange(60) % 2),
        lambda models, X, y: lf.plot.path(lf.tune(models, X, y)),
        lambda models, X, y: lf.fit(X, y, sample_weight=y),
        lambda models, X, y: lf.path(models, X, y, nonesuch=1),
        lambda models, X, y: lf.path(models[0], X, y),
        lambda models, X, y: lf.compare(models, X, y, solvers=["scs"]),
        lambda models, X, y: lf.quantiles(X, y, [0.5, 1.0]),
        lambda models, X, y: lf.intervals(models[0], X, y, cluster=pd.Series(["a", None] * 30, dtype="string")),
    ],
)
def test_bad_arguments(work):
    with pytest.raises(lf.InputError):
        work([lf.Model(lf.L2()), lf.Model(lf.L1())], *make_data())


def test_tune_scores_models_by_the_loss_that_they_share():
    X, y = make_data(102)
    losses = [lf.Quantile(0.8), lambda r: cp.abs(r) / 2 + 0.3 * r]
    models = [lf.Model(loss, lf.Ridge(alpha)) for loss, alpha in zip(losses, (1.0, 30.0), strict=True)]
    found = lf.tune(models, X, y, KFold(2))
    for model, errors in zip(models, found.errors, strict=True):
        fit = lf.fit(X[51:], y[51:], model.loss, model.penalty / 2)
        assert errors[0] == pytest.approx(mean_pinball_loss(y[:51], fit.predict(X[:51]), alpha=0.8))
    assert "Quantile" in repr(found)


@pytest.mark.parametrize("rank", [lf.tune, lf.compare])
def test_models_with_different_targets_need_a_score(rank):
    models = {"median": lf.Model(lf.L1()), "upper": lf.Model(lf.Expectile(0.9))}
    with pytest.raises(lf.InputError, match="score="):
        rank(models, *make_data())
    assert np.diff(rank(models, *make_data(), score=lambda r, w: np.mean(r > 0))["error"]) < 0
