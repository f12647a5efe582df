"""Losses × penalties × constraints × sizes: against CVXPY by hand, and for growth with the rows."""

from functools import partial
from itertools import product
from time import perf_counter

import cvxpy as cp
import numpy as np
import pandas as pd
from harness import make_data, median_time, show

import lossform as lf

# Each term for lossform, and by hand.
LOSSES = {
    "L2": (lf.L2(), lambda r: cp.sum_squares(r) / 2),
    "Huber": (lf.Huber(1.345), lambda r: cp.sum(cp.huber(r, 1.345)) / 2),
    "L1": (lf.L1(), cp.norm1),
    "L∞": (lf.LInf(), cp.norm_inf),
    "LogCosh": (lf.LogCosh(1.0), lambda r: cp.sum(cp.logistic(2 * r) - r)),
    "own power": (lambda r: cp.abs(r) ** 1.5, lambda r: cp.sum(cp.abs(r) ** 1.5)),
}
PENALTIES = {
    "-": (None, lambda b: 0),
    "elastic net": (lf.Lasso(2.0) + lf.Ridge(2.0), lambda b: 2 * cp.norm1(b) + cp.sum_squares(b)),
    "own TV": (lambda m: 2 * cp.tv(m.coef), lambda b: 2 * cp.tv(b)),
}
CONSTRAINTS = {
    "-": (None, lambda b: []),
    "bounds": (lf.Bounds(0), lambda b: [b >= 0]),
    "own ball": (lambda m: cp.norm2(m.coef) <= 1, lambda b: [cp.norm2(b) <= 1]),
}


def cells():
    for names in product(LOSSES, PENALTIES, CONSTRAINTS):
        ours, theirs = zip(
            *(table[name] for table, name in zip((LOSSES, PENALTIES, CONSTRAINTS), names, strict=True)), strict=True
        )
        yield ", ".join(name for name in names if name != "-"), lf.Model(*ours), theirs


def by_hand(X, y, loss, penalty, constraints, intercept=True):
    """CVXPY with its default solver. A failure counts at the time that it took."""
    coef = cp.Variable(X.shape[1])
    cost = loss(y - X @ coef - (cp.Variable() if intercept else 0)) + penalty(coef)
    try:
        cp.Problem(cp.Minimize(cost), constraints(coef)).solve()
    except cp.SolverError:
        return


def against_cvxpy():
    print("| Rows × 10 | Input | Median ratio to CVXPY | Cells that lose | Worst cell |\n|---|---|---|---|---|")
    for n in (100, 1000, 5000):
        X, y = make_data(n, 10, seed=2)
        theirs = np.array([median_time(partial(by_hand, X, y, *terms), 0.02, 2)[0] for _, _, terms in cells()])
        for form, data in (("array", X), ("frame", pd.DataFrame(X))):
            ours = np.array([median_time(partial(model.fit, data, y), 0.05)[0] for _, model, _ in cells()])
            worst = (ours - theirs).argmax() if (ours > theirs).any() else (ours / theirs).argmax()
            cell = f"{list(cells())[worst][0]}: {show(ours[worst])} against {show(theirs[worst])}"
            losing = f"{np.count_nonzero(ours > theirs)} of {len(ours)}"
            print(f"| {n:,} | {form} | {np.median(theirs / ours):.3g}× | {losing} | {cell} |", flush=True)


def growth():
    print("| Rows × 10 | Median time | Slowest cell |\n|---|---|---|")
    for n in (10**4, 10**5, 10**6, 10**7):
        X, y = make_data(n, 10, seed=2)
        times = {}
        for name, model, _ in cells():
            started = perf_counter()
            model.fit(X, y)
            times[name] = perf_counter() - started
        slowest = max(times, key=times.get)
        print(f"| {n:,} | {show(np.median(list(times.values())))} | {slowest}: {show(times[slowest])} |", flush=True)
