"""How often a 95% interval holds the true slope, which is 0. A withheld interval counts as a miss."""

from functools import partial
from multiprocessing import Pool
from pathlib import Path

import numpy as np
from scipy import sparse, stats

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


def contaminated(n, rng):
    X, y = rng.normal(size=(n, 3)), rng.normal(size=n)
    X[: n // 10] += 8
    y[: n // 10] += 30
    return X, y, {}


def many_effects(n, rng):
    unit = np.arange(n) // 5
    x = rng.normal(size=n) + rng.normal(size=n // 5)[unit]
    X = sparse.hstack([x[:, None], sparse.eye_array(n // 5, format="csr")[unit][:, 1:]], format="csr")
    return X, rng.standard_t(5, n) * (1 + np.abs(x) / 2) + rng.normal(size=n // 5)[unit], {"cluster": unit}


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
    *((loss, 300, "30 clusters", clustered, "auto") for loss in CORE),
    *((loss, 2000, "400 clusters, each with a dummy", many_effects, "auto") for loss in CORE),
    *(
        (fit, n, "a tenth of the rows far out in X and y", contaminated, "auto")
        for fit in (lf.mm, lf.lts)
        for n in (60, 300)
    ),
    (lf.Welsch(), 100, "a tenth of the rows far out in X and y", contaminated, "auto"),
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
        model = lf.Model(loss) if isinstance(loss, lf.Loss) else loss(X, y)
        found = lf.intervals(model, X, y, method=method, draws=DRAWS, **options)
        hits.append(found.coef[0, 0] <= 0 <= found.coef[0, 1])
    return f"| {getattr(loss, '__name__', loss)} | {n:,} | {errors} | {found.method} | {np.mean(hits):.1%} |"


def _predictions(design):
    loss, n = design
    rng, hits = np.random.default_rng(1), []
    for _ in range(SANDWICH_SETS):
        X, y, _ = even(n + 100, rng)
        lower, upper = lf.intervals(lf.Model(loss), X[:n], y[:n]).band(X[n:], prediction=True).T
        hits.append(np.mean((lower <= y[n:]) & (y[n:] <= upper)))
    return f"| {loss} | {n:,} | even | for a new response | {np.mean(hits):.1%} |"


def coverage():
    print("| Model | Rows | Errors | Method | Coverage |\n|---|---|---|---|---|")
    with Pool() as pool:
        for row in pool.imap(_row, DESIGNS):
            print(row, flush=True)
        print("\n".join(pool.map(_predictions, [(lf.Huber(), 50), (lf.L1(), 300)])))
