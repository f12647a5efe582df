"""A new loss in one line; and Huber's loss with a jointly fitted scale."""

from pathlib import Path

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np

import lossform as lf

income, food = np.loadtxt(Path(__file__).parent / "data" / "engel.csv", delimiter=",", skiprows=1).T


def cautious(r):
    """Misses under 30 are free, and predicting too low costs more than predicting too high."""
    return 4 * cp.pos(r - 30) + cp.neg(r + 30)


# σ + σ·huber(r/σ) is convex in both. This is the objective of scikit-learn's HuberRegressor.
sigma = cp.Variable(name="sigma", nonneg=True)
joint = lf.fit(income, food, lambda r: sigma + cp.huber(r, 1.35, sigma))
print(joint, f"\nsigma = {joint.variables['sigma']:.2f}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
lf.plot.losses([cautious, lf.L1()], span=100, ax=left)
lf.plot.fit({"Huber, joint scale": joint, "cautious": lf.fit(income, food, cautious)}, income, food, ax=right)
right.set(xlabel="income", ylabel="spending on food")
figure.savefig("new_loss.png", dpi=90)
