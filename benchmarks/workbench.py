"""Paths, tuning, and the other interfaces."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from harness import Case, make_data, median_time, show
from peers import theta
from sklearn import linear_model, model_selection

import lossform as lf
from lossform.sklearn import Regressor


def paths():
    print("| 50-step path | Size | Path | 50 cold fits | Cost in cold fits |\n|---|---|---|---|---|")
    for shape in ((2000, 10), (100_000, 20), (1_000_000, 20)):
        X, y = make_data(*shape)
        alphas = len(y) * np.geomspace(0.3, 1e-3, 50)
        for name, models in {
            "Huber δ": [lf.Model(lf.Huber(delta)) for delta in np.geomspace(5, 0.5, 50)],
            "Huber, lasso α": [lf.Model(lf.Huber(1.345), lf.Lasso(alpha)) for alpha in alphas],
            "L2, lasso α": [lf.Model(lf.L2(), lf.Lasso(alpha)) for alpha in alphas],
            "Quantile τ": [lf.Model(lf.Quantile(tau)) for tau in np.linspace(0.2, 0.8, 50)],
        }.items():
            warm = median_time(partial(lf.path, models, X, y))[0]
            cold = median_time(lambda models=models, X=X, y=y: [model.fit(X, y) for model in models])[0]
            print(
                f"| {name} | {shape[0]:,} × {shape[1]} | {show(warm)} | {show(cold)} | {50 * warm / cold:.0f} |",
                flush=True,
            )


def tuning():
    def grid(estimator, **values):
        search = model_selection.GridSearchCV(estimator, values, cv=5, scoring="neg_median_absolute_error")
        return lambda X, y: theta(search.fit(X, y).best_estimator_)

    def tuned(models):
        return lambda X, y: theta(lf.tune(models, X, y).fit)

    def error(X, y, found):
        return np.median(np.abs(y - X @ found[1:] - found[0]))

    widths, alphas = np.geomspace(1.05, 5, 10), np.geomspace(0.1, 1e-4, 10)
    for n, p in ((2000, 10), (100_000, 20)):
        rival = {"GridSearchCV": grid(linear_model.HuberRegressor(), epsilon=widths)}
        ours = tuned([lf.Model(lf.Huber(delta)) for delta in widths])
        yield Case(
            f"Huber, 10 δ × 5 folds, {n:,} × {p}",
            partial(make_data, n, p),
            ours,
            rival,
            error,
        )
    rival = {"GridSearchCV": grid(linear_model.QuantileRegressor(), alpha=alphas)}
    ours = tuned([lf.Model(lf.Quantile(0.5), lf.Lasso(2000 * alpha)) for alpha in alphas])
    yield Case(
        "Median with lasso, 10 α × 5 folds, 2,000 × 10",
        partial(make_data, 2000, 10),
        ours,
        rival,
        error,
    )


def interfaces():
    print("| Huber(1.345) | Array | pandas | polars | float32 | Estimator |\n|---|---|---|---|---|---|")
    loss = lf.Huber(1.345)
    for n, p in ((1000, 5), (100_000, 20), (1_000_000, 20)):
        X, y = make_data(n, p, seed=1)
        forms = [X, pd.DataFrame(X).add_prefix("x"), pl.DataFrame(X), X.astype(np.float32)]
        works = [partial(lf.fit, form, y, loss) for form in forms] + [partial(Regressor(loss).fit, X, y)]
        print(f"| {n:,} × {p} | {' | '.join(show(median_time(work)[0]) for work in works)} |", flush=True)
