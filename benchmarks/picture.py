"""The README's picture: python benchmarks/picture.py"""

from pathlib import Path

import cvxpy as cp
import families
import matplotlib.pyplot as plt
import numpy as np
import peers
from harness import isolated, make_data, show

import lossform as lf

SHAPE = (100_000, 20)


def logistic_by_hand(X, y):
    coef, intercept = cp.Variable(X.shape[1]), cp.Variable()
    cp.Problem(cp.Minimize(cp.sum(families.logistic(y, X @ coef + intercept)))).solve()


def power(r):
    return cp.abs(r) ** 1.5


def huber(r):
    return cp.huber(r, 2)


ROWS = {  # the loss, the data, the specialised solver, and CVXPY
    "L1": (lf.L1(), make_data, ("pfn", peers.quantreg(0.5, "pfn")), peers.by_hand(cp.abs)),
    "Huber": (lf.Huber(), make_data, ("HuberRegressor", peers.sklearn_huber), peers.by_hand(huber)),
    "logistic": (
        families.logistic,
        families.labelled,
        ("newton-cholesky", families.sklearn_logistic("newton-cholesky")),
        logistic_by_hand,
    ),
    "your own, |r|^1.5": (power, make_data, None, peers.by_hand(power)),
}

figure, ax = plt.subplots(figsize=(8, 3.6), layout="constrained")
for place, (name, (loss, data, special, by_hand)) in enumerate(ROWS.items()):
    X, y = data(*SHAPE)
    bars = [("lossform", peers.ours(lf.Model(loss)), (None,), "C0"), ("CVXPY", by_hand, (1, None), "0.6")]
    bars[1:1] = [(*special, (1, None), "C1")] if special else []
    for offset, (label, fit, threads, colour) in zip(np.arange(len(bars)) - (len(bars) - 1) / 2, bars, strict=True):
        seconds, why = isolated(lambda fit=fit, X=X, y=y: fit(X, y), threads)
        print(name, label, seconds, flush=True)
        if seconds < np.inf:
            ax.barh(place + 0.27 * offset, seconds, 0.25, color=colour, log=True)
        text = f"{label}, {show(seconds)}" if seconds < np.inf else f"{label}: {why}"
        ax.text(
            1.1 * (seconds if seconds < np.inf else 0.01), place + 0.27 * offset, text, va="center", fontsize="small"
        )
ax.set_yticks(range(len(ROWS)), ROWS)
ax.set(xlim=(0.01, 1000), ylim=(len(ROWS) - 0.5, -0.5), xlabel=f"seconds for {SHAPE[0]:,} rows and {SHAPE[1]} columns")
ax.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).parents[1] / "docs" / "pictures" / "speed.png", dpi=90)
