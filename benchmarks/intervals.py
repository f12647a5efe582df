"""How often a 95% interval holds the true slope, which is 0. A withheld interval counts as a miss."""

from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from scipy import stats

import lossform as lf

SANDWICH_SETS, BOOTSTRAP_SETS, DRAWS = 1000, 200, 200


def even(n, rng):
    return rng.normal(size=(n, 3)), rng.standard_t(5, n), {}


def uneven(n, rng):
    X = rng.normal(size=(n, 3))
    return X, rng.standard_t(5, n) * (0.5 + np.abs(X[:, 0])), {}


def skewed(n, rng, tau=0.5):
    x = rng.lognormal(size=n)
    return x, x * (rng.standard_t(5, n) - stats.t.ppf(tau, 5)), {}


def noisy_group(n, rng):
    group = np.arange(n) < n / 10
    return group, rng.standard_t(5, n) * np.where(group, 20, 1), {}


def surveyed(n, rng):
    return *even(n, rng)[:2], {"weights": rng.lognormal(5, 0.8, n)}


def classic(name, n, rng):
    table = np.loadtxt(Path(__file__).parents[1] / "examples" / "data" / f"{name}.csv", delimiter=",", skiprows=1)
    return table[:, :-1], rng.standard_t(5, n), {}


def clustered(n, rng):
    (X, y, _), cluster = even(n, rng), np.arange(n) // 10
    shared = rng.normal(size=(n // 10, 4))[cluster]
    return X + shared[:, :3], y + shared[:, 3], {"cluster": cluster}


def panel(n, rng):
    X, y, options = clustered(n, rng)
    return np.column_stack([X[:, 0], np.eye(n // 10)[options["cluster"]][:, 1:]]), y, options


CORE = lf.L2(), lf.Huber(), lf.L1()
DESIGNS = [
    *((loss, 100, "even", even, "auto") for loss in (*CORE, lf.LogCosh(1.0))),
    (lf.Quantile(0.8), 400, "even", even, "auto"),
    *((loss, 400, "grow with abs(x)", uneven, "auto") for loss in CORE),
    *((loss, 200, "grow with a log-normal x", skewed, "auto") for loss in CORE),
    (lf.Quantile(0.9), 400, "grow with a log-normal x", partial(skewed, tau=0.9), "auto"),
    *((loss, 1000, "20 times larger in a tenth of the rows", noisy_group, "auto") for loss in CORE),
    *((loss, 500, "even, with survey weights", surveyed, "auto") for loss in CORE),
    (lf.Huber(), 21, "even, at the X of the stack loss data", partial(classic, "stackloss"), "auto"),
    (lf.Huber(), 75, "even, at the X of the HBK data", partial(classic, "hbk"), "auto"),
    (lf.L1(), 30, "even", even, "bootstrap"),
    (lf.L1(), 200, "grow with a log-normal x", skewed, "bootstrap"),
    (lf.Huber(1.345), 100, "even, with survey weights", surveyed, "bootstrap"),
    (lf.Huber(1.345), 300, "30 clusters", clustered, "bootstrap"),
    (lf.L1(), 200, "20 clusters, each with a dummy", panel, "bootstrap"),
]


def _row(design):
    loss, n, errors, draw, method = design
    rng, hits = np.random.default_rng(1), []
    for _ in range(SANDWICH_SETS if method == "auto" else BOOTSTRAP_SETS):
        X, y, options = draw(n, rng)
        found = lf.intervals(lf.Model(loss), X, y, method=method, draws=DRAWS, **options)
        hits.append(found.coef[0, 0] <= 0 <= found.coef[0, 1])
    return f"| {loss} | {n:,} | {errors} | {found.method} | {np.mean(hits):.1%} |"


def coverage():
    print("| Model | Rows | Errors | Method | Coverage |\n|---|---|---|---|---|")
    with Pool() as pool:
        for row in pool.imap(_row, DESIGNS):
            print(row, flush=True)
