"""Four giant stars pull every convex loss the wrong way. A high-breakdown fit holds."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import lossform as lf

heat, light = np.loadtxt(Path(__file__).parent / "data" / "stars.csv", delimiter=",", skiprows=1).T
fits = {
    "MM": lf.mm(heat, light),
    "RANSAC": lf.ransac(heat, light),
    "Huber": lf.fit(heat, light),
    "least squares": lf.fit(heat, light, lf.L2()),
}
print(fits["MM"])

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
lf.plot.losses([lf.L2(), lf.Huber(1.0), lf.L1(), lf.Quantile(0.2), lf.EpsilonInsensitive(1.0)], span=3, ax=left)
left.set(title="Any convex loss", ylim=(-0.1, 3))
lf.plot.fit(fits, heat, light, ax=right)
right.set(
    title="Four giants in the star cluster CYG OB1", xlabel="log temperature", ylabel="log light", ylim=(3.5, 6.6)
)
figure.savefig("stars.png", dpi=90)
