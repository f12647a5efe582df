"""Least squares, ridge and Huber under outliers. δ runs from L1 to least squares; cross-validation picks it."""

import matplotlib.pyplot as plt
import numpy as np

import lossform as lf

rng = np.random.default_rng(0)
x = rng.uniform(0, 10, 120)
y = 1 + 2 * x + rng.normal(0, 1.5, 120)
y[(x > 7) & (rng.random(120) < 0.35)] -= 22

models = [lf.Model(lf.Huber(delta)) for delta in np.geomspace(0.03, 30, 25)]
tuned = lf.tune(models, x, y)
fits = {
    "Huber, tuned": tuned.fit,
    "least squares": lf.fit(x, y, lf.L2()),
    "ridge": lf.fit(x, y, lf.L2(), lf.Ridge(300)),
}
print(tuned.fit)

figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
lf.plot.fit(fits, x, y, ax=axes[0]).set(title="Ridge shrinks; Huber resists", xlabel="x")
lf.plot.path(lf.path(models, x, y), ax=axes[1]).set(title="The slope, from L1 to least squares")
lf.plot.tuning(tuned, ax=axes[2]).set(title="Cross-validation")
figure.savefig("huber.png", dpi=90)
