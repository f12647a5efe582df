"""The cases for RANSAC, Theil-Sen and LTS. The R peers need `Rscript` with robustbase and robslopes."""

import subprocess
import tempfile
from functools import partial

import cvxpy as cp
import numpy as np
from harness import Case, Timed, make_data
from peers import theta
from sklearn import linear_model

import lossform as lf


def in_r(package, call, setup=""):
    """A peer in R, timed there. `call` sees X and y, and gives (intercept, coef); `setup` is not timed."""

    def fit(X, y):
        with tempfile.NamedTemporaryFile() as file:
            np.column_stack([y, X]).T.tofile(file.name)
            script = f"""
                suppressMessages(library({package}))
                D <- matrix(readBin("{file.name}", "double", {y.size + X.size}), {y.size}); y <- D[, 1]; X <- D[, -1]
                {setup}
                seconds <- system.time(found <- {call})[3]
                cat(sprintf("%.17g", c(seconds, found)))"""
            seconds, *found = map(
                float,
                subprocess.run(["Rscript", "-e", script], capture_output=True, check=True).stdout.split(),
            )
        return Timed(np.array(found), seconds)

    return fit


def residuals(X, y, found):
    return y - X @ found[1:] - found[0]


def combinatorial():
    def outside(X, y, found):
        return np.count_nonzero(np.abs(residuals(X, y, found)) > 3)

    def sklearn_ransac(X, y):
        peer = linear_model.RANSACRegressor(residual_threshold=3, max_trials=1000, stop_probability=1, random_state=0)
        return theta(peer.fit(X, y).estimator_)

    def ours(model):
        return lambda X, y: theta(lf.ransac(X, y, model, threshold=3, max_trials=1000, confidence=1))

    tall = partial(make_data, 100_000, 20)
    variants = {
        "": lf.Model(lf.L2()),
        ", Huber loss": lf.Model(lf.Huber(1.345)),
        ", bounds": lf.Model(lf.L2(), constraints=lf.Bounds(-3, 3)),
        ", norm ball": lf.Model(lf.L2(), constraints=lambda m: cp.norm2(m.coef) <= 6),
    }
    for name, model in variants.items():
        yield Case(
            f"RANSAC{name}, 100,000 × 20, 1,000 trials",
            tall,
            ours(model),
            {"scikit-learn": sklearn_ransac},
            outside,
        )

    def sen(X, y):
        return theta(lf.theil_sen(X, y))

    peer = in_r("robslopes", "with(TheilSen(X, y, verbose = FALSE), c(intercept, slope))")
    yield Case(
        "Theil-Sen, 1,000,000 points",
        partial(make_data, 1_000_000, 1),
        sen,
        {"robslopes": peer},
        lambda X, y, found: found[1],
    )
    rival = {"scikit-learn": lambda X, y: theta(linear_model.TheilSenRegressor(random_state=0).fit(X, y))}

    def median_error(X, y, found):
        return np.median(np.abs(residuals(X, y, found)))

    yield Case(
        "Theil-Sen, 1,000 × 5, 10,000 subsets",
        partial(make_data, 1000, 5),
        sen,
        rival,
        median_error,
    )  # different estimators: no common objective

    def trimmed_sum(X, y, found):
        return np.sort(residuals(X, y, found) ** 2)[: (len(y) + X.shape[1] + 2) // 2].sum()

    peer = in_r("robustbase", "ltsReg(X, y, mcd = FALSE)$raw.coefficients")
    yield Case(
        "LTS, 100,000 × 20",
        tall,
        lambda X, y: theta(lf.lts(X, y)),
        {"ltsReg": peer},
        trimmed_sum,
    )
    peer = in_r("robustbase", "coef(lmrob(y ~ X))")
    yield Case(
        "MM, 100,000 × 20",
        tall,
        lambda X, y: theta(lf.mm(X, y)),
        {"lmrob": peer},
        median_error,
    )
