"""A new loss from idea to evidence: its shape, a fit, and its efficiency and breakdown beside Huber and Tukey."""

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np

import lossform as lf


def saturating(r):
    """Like ½r² near 0, but it never passes 7."""
    return cp.square(r) / (2 + cp.square(r) / 7)


# All three are tuned for errors of size 1.
losses = {"Huber": lf.Huber(1.345), "Tukey": lf.Tukey(4.685), "new": lf.Nonconvex(saturating)}
figure, (shape, lines, breakdown) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
lf.plot.losses(losses, span=8, ax=shape)

rng = np.random.default_rng(0)
x = rng.normal(size=200)
y = 5 * x + rng.normal(size=200)


def contaminated(share):
    """x, with a share of its rows moved far out."""
    return x + 20 * (np.arange(200) < 200 * share)


fits = {name: lf.fit(contaminated(0.1), y, losses[name]) for name in ("new", "Huber")}
lf.plot.fit(fits, contaminated(0.1), y, ax=lines).set(xlabel="x", ylim=(-20, 20))

# Efficiency: the squared error of least squares over the loss's own, where the errors are normal.
X, samples = rng.normal(size=(200, 20)), rng.normal(size=(200, 40))
squared_error = np.square(lf.fit(X, samples, lf.L2()).coef).mean()
for name, loss in losses.items():
    fits = lf.fit(X, samples, loss, start=np.zeros((21, 40)))
    print(f"{name:6} efficiency {squared_error / np.square(fits.coef).mean():.0%}")

# Breakdown: the error in the slope as a growing share of the rows moves far out in x.
shares = np.arange(0, 0.5, 0.05)
for name, loss in losses.items():
    errors = [abs(lf.fit(contaminated(share), y, loss).coef[0] - 5) for share in shares]
    breakdown.plot(shares, errors, "x--" if name == "new" else "o-", label=name)
breakdown.set(xlabel="share of outliers in x", ylabel="error in the slope")
breakdown.legend()
figure.savefig("loss_to_evidence.png", dpi=90)
