"""RANSAC, Theil-Sen, LTS and MM."""

import pickle
from itertools import combinations

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats
from support import make_data, real_data, theta

import lossform as lf
from lossform.combinatorial.medians import spatial_median
from lossform.combinatorial.slopes import Slopes

METHODS = [lf.ransac, lf.lts, lf.mm, lf.theil_sen]


def contaminated(n, p, share, where="y", noise=0.1, seed=0):
    """y = 1 + 2·Σx, but for a share of the rows."""
    rng = np.random.default_rng(seed)
    X, bad = rng.uniform(-3, 3, (n, p)), rng.permutation(n) < share * n
    y = 1 + 2 * X.sum(axis=1) + noise * rng.normal(size=n)
    if where == "y":
        y[bad] += rng.uniform(5, 40, bad.sum())
    else:
        X[bad] += rng.uniform(10, 30, (bad.sum(), p)) * (1e9 if where == "far X" else 1)
    return X, y, bad


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("where", ["y", "X", "far X"])
@pytest.mark.parametrize("n, p, noise", [(200, 1, 0.1), (200, 1, 0.0), (20_000, 3, 0.1)])
def test_defaults_recover_a_line_among_45_percent_outliers(method, where, n, p, noise):
    X, y, bad = contaminated(n, p, 0.45, where, noise)
    fit = method(X, y)
    np.testing.assert_allclose(theta(fit), [1] + [2] * p, atol=0.05 if noise else 1e-10)
    assert fit.status == "optimal" and not fit.inliers[bad].any() and fit.inliers[~bad].mean() > 0.95
    np.testing.assert_array_equal(fit.inliers, np.abs(y - getattr(fit, "reweighted", fit).predict(X)) <= fit.threshold)


@pytest.mark.parametrize("seed", range(5))
def test_ransac_with_a_threshold_survives_80_percent(seed):
    X, y, bad = contaminated(500, 2, 0.8, seed=seed)
    fit = lf.ransac(X, y, threshold=0.4, seed=seed)
    np.testing.assert_array_equal(fit.inliers, ~bad)
    np.testing.assert_allclose(theta(fit), theta(lf.fit(X[~bad], y[~bad], lf.L2())), rtol=1e-9)
    assert (
        fit.confidence == pytest.approx(1 - (1 - stats.hypergeom.pmf(3, 500, 100, 3)) ** fit.trials)
        and fit.confidence >= 0.99
    )


def test_ransac_stops_as_told():
    X, y, _ = contaminated(200, 1, 0.2)
    assert lf.ransac(X, y, confidence=1, max_trials=2345).trials == 2345
    with pytest.raises(lf.NoConsensus, match="min_samples = 30"):
        lf.ransac(X, y, threshold=1e-3, min_samples=30, max_trials=200)
    X, y, _ = contaminated(400, 9, 0.9)
    with pytest.raises(lf.NotConverged, match="100,000 trials") as caught:
        lf.ransac(X, y, threshold=0.01)
    assert caught.value.fit.confidence < 0.5 and lf.ransac(X, y, threshold=0.01, max_trials=50).confidence < 0.5


def two_lines():
    """Eighteen rows fall, and twelve rise."""
    x = np.arange(30.0)
    rising = np.arange(30) % 5 < 2
    return x, np.where(rising, 1 + 2 * x, 300 - 3 * x), rising


@pytest.mark.parametrize("loss", [lf.L2(), lf.L1(), lf.Huber(), lf.LInf(), lambda r: cp.abs(r) ** 1.5])
@pytest.mark.parametrize("constraints", [lf.Bounds(0), lambda m: cp.norm2(m.coef) <= 2, lambda m: m.predict([0]) <= 50])
def test_a_forbidden_line_loses_to_a_smaller_one(loss, constraints):
    x, y, rising = two_lines()
    fit = lf.ransac(x, y, lf.Model(loss, constraints=constraints), threshold=0.1)
    np.testing.assert_array_equal(fit.inliers, rising)
    np.testing.assert_allclose(theta(fit), [1, 2], rtol=1e-6)


@pytest.mark.parametrize("other", [0, 1])
def test_weights_count_in_the_vote(other):
    x, y, rising = two_lines()
    for threshold in (0.1, None):
        np.testing.assert_array_equal(
            lf.ransac(x, y, threshold=threshold, weights=np.where(rising, 3, other)).inliers, rising
        )


def test_trials_share_their_compilations(monkeypatch):
    calls, compile_ = [], cp.Problem.get_problem_data
    monkeypatch.setattr(
        cp.Problem, "get_problem_data", lambda *args, **options: calls.append(1) or compile_(*args, **options)
    )
    X, y, _ = contaminated(300, 2, 0.3)
    lf.ransac(
        X,
        y,
        lf.Model(lf.Huber(0.1), constraints=lambda m: cp.norm(m.coef, 4) <= 3),
        threshold=0.4,
        max_trials=1000,
        confidence=1,
    )
    assert 0 < len(calls) < 30


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n", [400, 20_000])
def test_rare_dummies_and_dependent_columns(method, n):
    X, y, _ = contaminated(n, 1, 0.1)
    dummies = np.eye(200)[np.arange(n) % 200][:, :3] if n > 400 else np.eye(40)[np.arange(n) % 40][:, :3]
    X, y = np.column_stack([X, dummies, 2 * X]), y + dummies @ [50, -50, 20]
    fit = method(X, y)
    np.testing.assert_allclose([fit.coef[0] + 2 * fit.coef[4], *fit.coef[1:4]], [2, 50, -50, 20], atol=0.4)
    assert fit.unidentified == (0, 4)


@pytest.mark.parametrize("method", METHODS)
def test_the_model_carries_over(method):
    X, y, _ = contaminated(300, 2, 0.15, noise=0.5)
    fit = method(
        X,
        y,
        lf.Model(lf.Huber(1.0), lf.Ridge(1.0), [lf.Bounds(upper=[1.9, 9]), lambda m: m[1] == m[0] + 0.1]),
    )
    np.testing.assert_allclose(fit.coef, [1.9, 2.0], atol=0.15)
    assert fit.coef[0] <= 1.9 and fit.coef[1] - fit.coef[0] == pytest.approx(0.1, abs=1e-9)
    np.testing.assert_array_equal(theta(pickle.loads(pickle.dumps(fit))), theta(fit))
    np.testing.assert_allclose(method(sparse.csr_array(X), y).coef, method(X, y).coef)
    np.testing.assert_allclose(
        method(X * [1e-9, 1e9] + [0, 1e15], y * 1e-6).coef, method(X, y).coef * [1e3, 1e-15], rtol=1e-6
    )
    assert method(X, y, time_limit=1e-9).status == "time_limit"
    with pytest.raises(lf.InputError, match="needs all the rows"):
        method(X, y, lf.Model(lambda r: cp.abs(cp.cumsum(r))))
    with pytest.raises(lf.Infeasible):
        method(X, y, lf.Model(lf.L2(), constraints=lf.Bounds(2, 1)))


@pytest.mark.parametrize("method", METHODS[:3])
def test_the_four_giant_stars(method):
    fit = method(*real_data("stars"), solver="clarabel")
    assert not fit.inliers[[10, 19, 29, 33]].any() and fit.inliers.sum() >= 40 and fit.solver == "clarabel"


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("seed", range(4))
def test_outliers_that_mask_each_other(method, seed):
    """A line through the ten outliers holds more rows than the true one does, but loosely."""
    fit = method(*real_data("hbk"), seed=seed)
    assert not fit.inliers[:10].any() and fit.inliers[10:].mean() > 0.9


def test_lts_and_mm_match_robustbase():
    """From ltsReg's raw fit, and lmrob with its scale."""
    for name, raw, efficient, scale in [
        ("stars", [-13.6239903045, 4.2191821020], [-4.9693879803, 2.2531613478], 0.4714579032),
        (
            "stackloss",
            [-37.32332647093, 0.74092106423, 0.39152672278, 0.01113453977],
            [-41.5246154818, 0.9388453504, 0.5795531493, -0.1129218248],
            1.9123542768,
        ),
    ]:
        fit = lf.mm(*real_data(name))
        np.testing.assert_allclose([*theta(fit), fit.scale], [*efficient, scale], rtol=1e-5)
        np.testing.assert_allclose(theta(lf.lts(*real_data(name))), raw, rtol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_lts_finds_the_best_of_all_subsets(seed):
    X, y = make_data(11, 1, seed)
    sums = [np.polyfit(X[rows, 0], y[rows], 1, full=True)[1][0] for rows in map(list, combinations(range(11), 8))]
    fit = lf.lts(X, y, keep=8)
    assert 2 * fit.objective == pytest.approx(min(sums)) and fit.weights.sum() == 8


def all_slopes(x, y):
    i, j = np.nonzero(x[:, None] > x)
    return np.sort((y[i] - y[j]) / (x[i] - x[j]))


@given(
    st.integers(2, 1200),
    st.integers(0, 10**6),
    st.sampled_from([None, 2, 5, 40]),
    st.sampled_from([None, 1, 3, 50]),
    st.booleans(),
)
def test_theil_sen_equals_brute_force(n, seed, x_levels, y_levels, collinear):
    rng = np.random.default_rng(seed)
    x, y = (
        rng.normal(size=n) if levels is None else rng.integers(levels, size=n) * 1.0 for levels in (x_levels, y_levels)
    )
    x[0], y = x.max() + 1, np.where(rng.random(n) < 0.6 * collinear, x / 10, y)
    slopes, fit = all_slopes(x, y), lf.theil_sen(x, y)
    np.testing.assert_allclose(
        theta(fit), [np.median(y - np.median(slopes) * x), np.median(slopes)], rtol=1e-13, atol=1e-14
    )
    ranks = sorted(rng.integers(len(slopes), size=3).tolist() + [0, len(slopes) - 1])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(Slopes(x, y).select(ranks), slopes[ranks], rtol=1e-14)


def test_sens_interval_and_bounds():
    X, y = real_data("engel")
    fit, expected = lf.theil_sen(X, y.round(-1)), stats.theilslopes(y.round(-1), X[:, 0], 0.9)
    assert (fit.status, fit.gap, fit.objective) == (
        "estimate",
        None,
        pytest.approx(fit.residuals @ fit.residuals / 2),
    )
    assert fit.slope_interval(0.9) == (expected.low_slope, expected.high_slope)
    bounded = lf.theil_sen(X, y, lf.Model(lf.L1(), constraints=lambda m: m.coef <= 0.5))
    assert theta(bounded).tolist() == [np.median(y - 0.5 * X[:, 0]), 0.5] and bounded.slope_interval() == (
        0.5,
        0.5,
    )
    with pytest.raises(lf.InputError, match="distinct"):
        lf.theil_sen(np.ones(5), np.arange(5))
    with pytest.raises(lf.InputError, match="one column"):
        lf.theil_sen(*make_data()).slope_interval()
    assert lf.theil_sen([1, 2, 4], [1, 4, 12], lf.Model(lf.L2(), intercept=False)).coef == pytest.approx([2])


@pytest.mark.parametrize("repeats", [0, 10, 60])
def test_the_spatial_median_is_converged(repeats):
    points = np.random.default_rng(0).standard_t(2, (100, 3))
    points[:repeats] = 0.3
    x = cp.Variable(3)
    best = cp.Problem(cp.Minimize(cp.sum(cp.norm(points - x[None], axis=1)))).solve("CLARABEL")
    assert np.linalg.norm(points - spatial_median(points), axis=1).sum() <= best * (1 + 1e-9)


@pytest.mark.parametrize("loss", [lf.L2(), lf.L1(), lf.Huber(0.3), lf.LInf()])
@pytest.mark.parametrize("penalty", [None, lf.Ridge(3.0), lf.Lasso(2.0)])
def test_a_subset_fit_is_the_models_fit_with_its_share_of_the_penalty(loss, penalty):
    X, y = make_data(7, 2)
    fit = lf.theil_sen(X, y, lf.Model(loss, penalty), subset_size=7)
    assert fit.objective == pytest.approx(lf.fit(X, y, loss, penalty).objective, rel=1e-8)
    x, y = X[:, :1], y
    fits = [
        lf.fit(x[rows], y[rows], loss, penalty and penalty * (5 / 7), intercept=False).coef
        for rows in map(list, combinations(range(7), 5))
    ]
    found = lf.theil_sen(x, y, lf.Model(loss, penalty, intercept=False), subset_size=5)
    assert found.coef[0] == pytest.approx(np.median(fits), abs=1e-7)


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("where", ["X", "y"])
@pytest.mark.parametrize("p, share", [(10, 0.45), (20, 0.3), (40, 0.2)])
def test_many_columns_where_no_random_subset_is_clean(method, where, p, share):
    X, y, bad = contaminated(2000, p, share, where)
    fit = method(X, y)
    assert np.abs(fit.coef - 2).max() < 0.1 and not fit.inliers[bad].any()


@pytest.mark.parametrize("method", METHODS)
def test_more_columns_than_rows_is_refused(method):
    with pytest.raises(lf.InputError, match="leave no row out"):
        method(*make_data(20, 30), lf.Model(lf.L2(), lf.Lasso(1.0)))


@pytest.mark.parametrize("method", [lf.lts, lf.ransac])
@pytest.mark.parametrize("n, p", [(20, 3), (45, 11)])
def test_the_scale_of_a_small_clean_sample(method, n, p):
    rng = np.random.default_rng(0)
    fits = [method(rng.normal(size=(n, p)), 3 * rng.normal(size=n)) for _ in range(25)]
    assert np.mean([fit.inliers for fit in fits]) > 0.93
    assert np.median([fit.threshold for fit in fits]) == pytest.approx(2.5 * 3, rel=0.15)


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("n, size", [(240, 8), (50_000, 16)])
def test_each_level_follows_most_of_its_rows(method, n, size):
    """A quarter of each small level lies far off, the base level's too. In the tall case one level is large."""
    rng = np.random.default_rng(0)
    level = np.minimum(np.arange(n) // size, 29)
    x, effects = rng.normal(size=n), rng.normal(0, 5, 30)
    y = x + effects[level] + rng.normal(size=n) + 40 * (np.arange(n) % 4 == 0)
    options = {"max_trials": 100} if method is lf.ransac else {}
    fit = method(np.column_stack([x, np.eye(30)[level][:, 1:]]), y, **options)
    np.testing.assert_allclose(fit.intercept + np.append(0, fit.coef[1:]), effects, atol=3)


@pytest.mark.parametrize("n, p, share", [(300, 1, 0.7), (4000, 2, 0.85), (3000, 4, 0.65)])
def test_ransac_needs_no_threshold_among_mostly_clutter(n, p, share):
    X, y, bad = contaminated(n, p, share)
    fit = lf.ransac(X, np.where(bad, np.random.default_rng(1).uniform(-30, 30, n), y))
    np.testing.assert_allclose(theta(fit), [1] + [2] * p, atol=0.05)
    assert 0.2 < fit.threshold < 0.35


def test_ransac_prefers_a_loose_majority_to_a_tight_minority_or_a_grid():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 1000)
    y = np.where(np.arange(1000) < 750, 2 * x + rng.normal(size=1000), 30 - 3 * x)
    assert lf.ransac(x, y).coef[0] == pytest.approx(2, abs=0.1)
    assert lf.ransac(x.round(), (x.round() + 2 * rng.normal(size=1000)).round()).inliers.mean() > 0.95


@pytest.mark.parametrize("method, name", [(lf.ransac, "RANSAC"), (lf.lts, "LTS"), (lf.mm, "MM")])
def test_a_result_names_its_method_and_an_exact_fit(method, name):
    X, y = make_data(200, 2)
    plain, piled = method(X, y), method(X, np.maximum(y, np.quantile(y, 0.65)))
    assert repr(plain).startswith(name) and not plain.exact and "exact" not in repr(plain)
    assert piled.exact and "exact fit" in repr(piled)
