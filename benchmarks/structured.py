"""Models outside tall dense data with one function of r. Each is written once, and goes to lossform and to CVXPY."""

import resource
from functools import partial
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
from harness import Case, isolated, make_data, show
from robust import in_r
from scipy import sparse

import lossform as lf


def by_hand(terms, X, y):
    m = SimpleNamespace(coef=cp.Variable(X.shape[1]), intercept=cp.Variable() if terms.get("intercept", True) else 0.0)
    m.residuals = y - X @ m.coef - m.intercept
    cost = cp.sum(terms["loss"](m.residuals)) + terms.get("penalty", lambda m: 0)(m)
    return cp.Problem(cp.Minimize(cost), terms.get("constraints", lambda m: [])(m)).solve("CLARABEL")


def case(name, data, **terms):
    def ours(X, y):
        return lf.fit(X, y, **terms).objective

    return Case(name, data, ours, {"CVXPY": partial(by_hand, terms)}, lambda X, y, value: value)


def signal(n):
    rng = np.random.default_rng(1)
    trend = np.interp(np.arange(n), np.linspace(0, n, 30), np.sort(3 * rng.normal(size=30)))
    return sparse.eye_array(n, format="csr"), trend + 0.3 * rng.standard_t(3, n)


def image(side):
    disc = np.hypot(*np.mgrid[:side, :side]) < side / 2
    return sparse.eye_array(side**2, format="csr"), disc.ravel() + 0.3 * np.random.default_rng(1).normal(size=side**2)


def panel(n, units):
    (X, y), unit = make_data(n, 5), np.arange(n) % units
    return sparse.hstack([X, sparse.csr_array((np.ones(n), (np.arange(n), unit)))], format="csr"), y + np.sin(unit)


def squares(r):
    return cp.sum_squares(r) / 2


def signals(sizes=(10_000, 100_000)):
    for n in sizes:
        data, free = partial(signal, n), {"intercept": False}
        bends = {"loss": lambda r: cp.huber(r, 1), "penalty": lambda m: 100 * cp.norm1(cp.diff(m.coef, 2))}
        yield case(f"Huber trend filter, {n:,}", data, **free, **bends)
        yield case(f"Total variation, {n:,}", data, **free, loss=squares, penalty=lambda m: 3 * cp.tv(m.coef))
        yield case(f"Isotonic L1, {n:,}", data, **free, loss=cp.abs, constraints=lambda m: [cp.diff(m.coef) >= 0])


def long_signals():
    def peak_bytes(long):
        long.ours(*long.data())
        return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    print("| Problem | Time | Peak memory of the process |\n|---|---|---|")
    for long in signals([1_000_000]):
        seconds, peak = isolated(partial(peak_bytes, long))
        print(f"| {long.name} | {show(seconds)} | {peak / 1e9:.1f} GB |", flush=True)


def effects():
    n, units = 100_000, 10_000
    design = f'as(as(cbind(Matrix::Matrix(X), Matrix::sparseMatrix(1:{n}, 0:{n - 1} %% {units} + 1)), "CsparseMatrix")'
    sfn = in_r(
        "quantreg",
        "rq.fit.sfn(A, y)$coef",
        f'A <- {design}, "RsparseMatrix"); A <- new("matrix.csr", ra=A@x, ja=A@j + 1L, ia=A@p + 1L, dimension=A@Dim)',
    )
    yield Case(
        f"L1, {n:,} × 5 and {units:,} fixed effects",
        partial(panel, n, units),
        lambda X, y: lf.fit(X, y, lf.L1(), intercept=False).coef,
        {"rq.fit.sfn": lambda X, y: sfn(X[:, :5].toarray(), y)},
        lambda X, y, coef: np.abs(y - X @ coef).sum(),
    )


def structured():
    yield from signals()
    yield from effects()
    tall, wide = partial(make_data, 20_000, 15), partial(make_data, 150, 800, active=10)
    widths, scale = np.random.default_rng(1).uniform(0.2, 2, 20_000), cp.Variable(nonneg=True)
    signs, grid = np.sign(tall()[1]), np.random.default_rng(1).normal(size=(5000, 15))
    yield case("A width for each row, 20,000 × 15", tall, loss=lambda r: cp.pos(cp.abs(r) - widths))
    yield case(
        "Logistic with labels, 20,000 × 15",
        lambda: (tall()[0], 0 * signs),
        loss=lambda r: cp.logistic(cp.multiply(signs, r)),
    )
    yield case("`norm2(r)`, 20,000 × 15", tall, loss=cp.norm2)
    yield case("The worst twentieth, 20,000 × 15", tall, loss=lambda r: cp.sum_largest(cp.abs(r), 1000))
    yield case("Huber with a joint scale, 20,000 × 15", tall, loss=lambda r: scale + cp.huber(r, 1.35, scale))
    bridge = {"loss": lambda r: cp.huber(r, 1), "penalty": lambda m: 50 * cp.sum(cp.abs(m.coef) ** 1.25)}
    yield case("Huber with a power penalty, 20,000 × 15", tall, **bridge)
    cubes = {"loss": cp.abs, "constraints": lambda m: [cp.sum(cp.abs(m.coef) ** 3) <= 5]}
    yield case("L1 under a budget of cubes, 20,000 × 15", tall, **cubes)
    limited = {"loss": cp.abs, "constraints": lambda m: [grid @ m.coef <= 5]}
    yield case("L1 under 5,000 constraints, 2,000 × 15", partial(make_data, 2000, 15), **limited)
    yield case("Pasted lasso, 150 × 800", wide, loss=squares, penalty=lambda m: 40 * cp.norm1(m.coef))
    yield case("Square-root lasso, 150 × 800", wide, loss=cp.norm2, penalty=lambda m: 2 * cp.norm1(m.coef))
    yield case("Fused lasso, 150 × 800", wide, loss=squares, penalty=lambda m: 30 * cp.tv(m.coef) + cp.norm1(m.coef))
    ball = {"loss": cp.abs, "constraints": lambda m: [cp.norm2(m.coef) <= 1]}
    yield case("L1 in a ball, 50 × 3", partial(make_data, 50, 3), **ball)
    flat = {"loss": squares, "penalty": lambda m: cp.tv(cp.reshape(m.coef, (80, 80), order="C")) / 2}
    yield case("Total variation of an image, 80 × 80", partial(image, 80), intercept=False, **flat)
