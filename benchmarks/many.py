"""Many fits at once, and single small ones. The peers for quantiles and the bootstrap need `Rscript` with quantreg."""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import peers
from convex import DELTA, at_own_delta, case
from harness import Case, make_data, median_time, show
from robust import in_r
from sklearn import linear_model

import lossform as lf

GROUP = 100  # rows
TAUS = np.arange(1, 100) / 100


def each_group(fit):
    return lambda X, y: np.array([fit(X[i : i + GROUP], y[i : i + GROUP]) for i in range(0, len(y), GROUP)])


def thetas(fits):
    return np.column_stack([fits.intercept, fits.coef])


def grouped(model):
    return lambda X, y: thetas(lf.by_group(model, X, y, np.arange(len(y)) // GROUP))


def group_residuals(X, y, found):
    rows = found.repeat(GROUP, axis=0)
    return y - rows[:, 0] - np.vecdot(X, rows[:, 1:])


def centred(n, p):
    """`lasso_path` fits no intercept."""
    X, y = make_data(n, p, active=20)
    return X - X.mean(axis=0), y - y.mean()


def alphas(X, y):
    return np.abs(X.T @ y).max() * np.geomspace(1, 1e-3 if len(y) > X.shape[1] else 1e-2, 50)


def lasso_paths():
    def ours(X, y):
        return lf.path([lf.Model(lf.L2(), lf.Lasso(alpha)) for alpha in alphas(X, y)], X, y).coef

    def theirs(X, y):
        return linear_model.lasso_path(X, y, alphas=alphas(X, y) / len(y), tol=1e-7)[1].T

    def total(X, y, found):
        return np.square(y - found @ X.T).sum() / 2 + alphas(X, y) @ np.abs(found).sum(axis=1)

    for n, p in ((200_000, 40), (500, 5000)):
        yield Case(
            f"Lasso path of 50 steps, {n:,} × {p:,}",
            partial(centred, n, p),
            ours,
            {"lasso_path": theirs},
            total,
        )


def pinball_total(X, y, found):
    found = found.reshape(len(TAUS), -1)
    r = y - found[:, 1:] @ X.T - found[:, :1]
    return np.maximum(TAUS[:, None] * r, (TAUS[:, None] - 1) * r).sum()


def many():
    yield Case(
        "L1, 2,000 groups of 100 × 3",
        partial(make_data, 2000 * GROUP, 3),
        grouped(lf.Model(lf.L1())),
        {method: each_group(peers.quantreg(0.5, method)) for method in ("br", "fn")},
        lambda X, y, found: np.abs(group_residuals(X, y, found)).sum(),
    )

    def at_own_deltas(X, y, found):
        fits = lf.by_group(lf.Model(), X, y, np.arange(len(y)) // GROUP).fits
        r, delta = group_residuals(X, y, found), np.repeat([fit.loss.delta for fit in fits], GROUP)
        return (r.clip(-delta, delta) * (r - r.clip(-delta, delta) / 2)).sum()

    rival = {"HuberRegressor": each_group(peers.sklearn_huber)}
    yield Case(
        "Huber(), 500 groups of 100 × 3",
        partial(make_data, 500 * GROUP, 3),
        grouped(lf.Model()),
        rival,
        at_own_deltas,
    )
    small = case("Huber()", (1000, 5), lf.Model(), {"HuberRegressor": peers.sklearn_huber})
    small.score = at_own_delta
    yield small
    yield case("L1", (1000, 5), lf.Model(lf.L1()), {"pfn": peers.quantreg(0.5, "pfn")})
    yield case("Huber(1.345)", (1000, 5), lf.Model(lf.Huber(DELTA)), {"L-BFGS-B": peers.lbfgs(DELTA)})
    yield from lasso_paths()
    tall = partial(make_data, 50_000, 20)
    yield Case(
        "99 quantiles, 50,000 × 20",
        tall,
        lambda X, y: thetas(lf.quantiles(X, y, TAUS, noncrossing=False)),
        {"rq.fit.pfnb": in_r("quantreg", "rq.fit.pfnb(Z, y, 1:99 / 100)$coefficients", "Z <- cbind(1, X)")},
        pinball_total,
    )
    yield Case(
        "200 bootstrap medians, 50,000 × 20",
        tall,
        lambda X, y: lf.intervals(lf.Model(lf.L1()), X, y, method="bootstrap", draws=200)["se"],
        {"boot.rq": in_r("quantreg", 'apply(boot.rq(Z, y, R = 200, bsmethod = "pxy", coef = b)$B, 2, sd)', BOOT_SETUP)},
        lambda X, y, found: found.mean(),
    )


BOOT_SETUP = 'Z <- cbind(1, X); b <- rq.fit(Z, y, method = "pfn")$coefficients'


def wide_tuning():
    X, y = make_data(200, 1000, active=10)
    models = [lf.Model(lf.Quantile(0.5), lf.Lasso(alpha)) for alpha in np.geomspace(30, 1.5, 20)]
    print(f"A quantile lasso, 20 α × 5 folds, 200 × 1,000: {show(median_time(lambda: lf.tune(models, X, y))[0])}")


def functions():
    """Every public function, from arrays and from a data frame."""
    warnings.simplefilter("ignore")
    model, lasso = lf.Model(), lf.Model(lf.Huber(1.345), lf.Lasso())
    calls = {
        "`fit`": lf.fit,
        "`fit`, `Tukey()`": partial(lf.fit, loss=lf.Tukey()),
        "`ransac`": lf.ransac,
        "`theil_sen`": lf.theil_sen,
        "`lts`": lf.lts,
        "`mm`": lf.mm,
        "`by_group`, groups of 50": lambda X, y: lf.by_group(model, X, y, np.arange(len(y)) // 50),
        "`path`, 50 α": partial(lf.path, lasso),
        "`tune`, 50 α × 5 folds": partial(lf.tune, lasso),
        "`quantiles`, 9 τ": partial(lf.quantiles, taus=np.arange(1, 10) / 10),
        "`intervals`": partial(lf.intervals, model),
    }
    data = [make_data(n, 5) for n in (100, 10_000, 1_000_000)]
    print("| Five columns; array / frame | 100 rows | 10,000 | 1,000,000 |\n|---|---|---|---|")
    for name, call in calls.items():
        cells = (
            " / ".join(show(median_time(partial(call, form, y), 0.3, 1)[0]) for form in (X, pd.DataFrame(X)))
            for X, y in data
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
