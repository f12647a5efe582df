"""Robust trend filtering: a piecewise-linear trend through 20,000 points, with a stretch of spikes."""

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
from scipy import sparse

import lossform as lf

rng, n = np.random.default_rng(0), 20_000
t = np.linspace(0, 10, n)
truth = np.interp(t, [0, 2, 5, 6, 10], [0, 3, 1, 4, 2])
y = truth + rng.normal(0, 0.4, n) + np.where((rng.random(n) < 0.3) & (abs(t - 3.5) < 1.5), rng.exponential(6, n), 0)


def bends(m):
    return 3000 * cp.norm1(cp.diff(m.coef, 2))


figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
axes.plot(t[::4], y[::4], ".", color="0.8", markersize=2)
axes.plot(t, truth, "k:", label="truth")
for loss in (lf.L2(), lf.Huber(0.2)):
    fit = lf.fit(sparse.eye_array(n), y, loss, bends, intercept=False)  # one coefficient for each point
    print(f"{loss!r}: {fit.status} in {fit.seconds:.2f} s; {fit.effort.route}")
    axes.plot(t, fit.coef, label=repr(loss))
axes.set(title="Spikes lift the least-squares trend, and barely move Huber's", xlabel="t", ylim=(-1.5, 8))
axes.legend(fontsize="small")
figure.savefig("trend.png", dpi=90)
