"""Which estimator when: outliers in y or in X, their fraction and their size, and the number of columns."""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np

import lossform as lf

METHODS = {"Huber": lf.fit, "RANSAC": lf.ransac, "Theil-Sen": partial(lf.theil_sen, max_subsets=2000), "MM": lf.mm}
SWEEPS = {"fraction": [0, 0.1, 0.2, 0.3, 0.4], "size": [1, 3, 10, 30, 100], "columns": [1, 2, 4, 8, 16]}


def error(method, where, seed, fraction=0.2, size=10, columns=2):
    """The largest error in the coefficients, all of which are 1."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, columns))
    y = X.sum(axis=1) + 0.3 * rng.normal(size=300)
    (y if where == "y" else X)[: int(300 * fraction)] += size
    fit = method(X, y)
    return np.abs([fit.intercept, *(fit.coef - 1)]).max()


figure, axes = plt.subplots(2, 3, figsize=(11, 5.6), sharey=True, layout="constrained")
for row, where in zip(axes, "yX", strict=True):
    for ax, (name, values) in zip(row, SWEEPS.items(), strict=True):
        for label, method in METHODS.items():
            errors = [np.median([error(method, where, seed, **{name: value}) for seed in range(3)]) for value in values]
            ax.semilogy(values, errors, "o-", label=label)
        ax.set(xlabel=name, xscale="linear" if name == "fraction" else "log", title=f"Outliers in {where}")
        ax.set_xticks(values, values)
        ax.minorticks_off()
    row[0].set_ylabel("largest coefficient error")
axes[0, 0].legend()
figure.savefig("which_estimator.png", dpi=90)
