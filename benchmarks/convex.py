"""The cases for single convex fits."""

import tracemalloc
from functools import partial

import cvxpy as cp
import numpy as np
import peers
from harness import Case, make_data
from tables import TABLES

import lossform as lf

DELTA = 1.345
HUBER_PEERS = {"L-BFGS-B": peers.lbfgs(DELTA), "skglm": peers.skglm_huber(DELTA)}


def case(name, shape, model, rivals, **data):
    make = partial(make_data, *shape, **data)
    return Case(
        f"{name}, {shape[0]:,} × {shape[1]:,}",
        make,
        peers.ours(model),
        rivals,
        peers.objective(model),
    )


def at_own_delta(X, y, found):
    """HuberRegressor fits another scale, so both are scored at lossform's δ. This favours lossform."""
    return peers.objective(lf.Model(lf.fit(X, y).loss))(X, y, found)


def core():
    for n in (100_000, 1_000_000):
        yield case("L1", (n, 20), lf.Model(lf.L1()), {"pfn": peers.quantreg(0.5, "pfn")})
        yield case("Quantile(0.9)", (n, 20), lf.Model(lf.Quantile(0.9)), {"pfn": peers.quantreg(0.9, "pfn")})
        yield case("Huber(1.345)", (n, 20), lf.Model(lf.Huber(DELTA)), HUBER_PEERS)
        automatic = case("Huber()", (n, 20), lf.Model(), {"HuberRegressor": peers.sklearn_huber})
        automatic.score = at_own_delta
        yield automatic
    rivals = {"lstsq": peers.lstsq, "LinearRegression": peers.sklearn_least_squares}
    yield case("L2", (1_000_000, 20), lf.Model(lf.L2()), rivals)
    yield case("L∞", (100_000, 20), lf.Model(lf.LInf()), {"linprog": peers.linprog_minimax})

    def ordered_ball(coef):
        return [cp.norm2(coef) <= 2, cp.diff(coef[:5]) >= 0]

    model = lf.Model(lf.Huber(DELTA), constraints=lambda m: ordered_ball(m.coef))
    rival = peers.by_hand(lambda r: cp.huber(r, DELTA), ordered_ball)
    yield case("Huber, norm ball and ordering", (20_000, 20), model, {"CVXPY": rival})
    rival = peers.by_hand(cp.abs, lambda coef: [coef >= 0, cp.sum(coef) == 1])
    yield case("L1 on the simplex", (20_000, 20), lf.Model(lf.L1(), constraints=lf.Simplex()), {"CVXPY": rival})


def shapes():
    own = [
        ("abs(r)^1.5", lambda r: cp.power(cp.abs(r), 1.5)),
        ("pos(abs(r) − 0.5)", lambda r: cp.pos(cp.abs(r) - 0.5)),
    ]
    for name, loss in own:
        yield case(f"{name} as a lambda", (20_000, 20), lf.Model(loss), {"CVXPY": peers.by_hand(loss)})
    A = np.random.default_rng(0).normal(size=(10, 20))
    for name, limits in (("", None), (" and 10 constraints", A)):
        model = lf.Model(
            lf.Quantile(0.7), lf.Ridge(100.0), None if limits is None else lf.Linear(A, 0), intercept=False
        )
        yield case(
            f"Quantile with ridge{name}",
            (100_000, 20),
            model,
            {"rehline": peers.rehline_quantile(0.7, 100.0, limits)},
        )
    yield case("L1", (20_000, 200), lf.Model(lf.L1()), {"fn": peers.quantreg(0.5, "fn")})
    yield case("Huber(1.345)", (20_000, 200), lf.Model(lf.Huber(DELTA)), HUBER_PEERS)
    for alpha in (60.0, 25.0):
        model = lf.Model(lf.Huber(DELTA), lf.Lasso(alpha))
        yield case(
            f"Huber with Lasso({alpha:g})",
            (500, 5000),
            model,
            {"skglm": peers.skglm_huber(DELTA, alpha)},
            active=20,
        )


def tables():
    for name, (load, tau) in TABLES.items():
        model, rivals = (
            lf.Model(lf.Quantile(tau)),
            {method: peers.quantreg(tau, method) for method in ("fn", "pfn")},
        )
        yield Case(f"{name}, τ = {tau}", load, peers.ours(model), rivals, peers.objective(model))


def memory():
    """Peak memory that a fit allocates, as tracemalloc counts NumPy's arrays."""
    from scipy import sparse

    rng = np.random.default_rng(0)
    S = sparse.random_array((1_000_000, 1000), density=0.01, format="csr", rng=rng, data_sampler=rng.standard_normal)
    data = {
        "1,000,000 × 20": make_data(1_000_000, 20),
        "1,000,000 × 1,000 at 1%": (S, S @ rng.normal(size=1000) + rng.standard_t(3, 1_000_000)),
    }
    print("| Data | Loss | Extra memory | Time |\n|---|---|---|---|")
    for name, (X, y) in data.items():
        for loss in (lf.L2(), lf.Huber(), lf.L1(), lf.LInf()):
            tracemalloc.start()
            fit = lf.fit(X, y, loss)
            print(
                f"| {name} | {loss} | {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB | {fit.seconds:.2f} s |",
                flush=True,
            )
            tracemalloc.stop()
