"""A paper's table and figures: L1, Huber and L∞ regression on OSQP, Clarabel, HiGHS and SCS."""

import matplotlib.pyplot as plt
import numpy as np

import lossform as lf

solvers, rng = ["osqp", "clarabel", "highs", "scs"], np.random.default_rng(0)
losses = {"L1": lf.L1(), "Huber": lf.Huber(1.0), "L∞": lf.LInf()}
problems = {}
for n in (50, 150, 450):
    X = rng.normal(size=(n, 5))
    y = X @ np.arange(5) + rng.standard_t(3, n)
    problems |= {f"{name}, {n}": (lf.Model(loss), X, y) for name, loss in losses.items()}

results = lf.benchmark(problems, solvers, repeats=3, time_limit=2)
print(results)
results.to_pandas().to_csv("solvers.csv", index=False)
sweep = lf.compare(*problems["L1, 450"], solvers, tolerances=[1e-2, 1e-4, 1e-6, 1e-8], time_limit=2)

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
lf.plot.profile(results, ax=left)
lf.plot.scaling(results, ax=middle)
lf.plot.accuracy(sweep, ax=right).set(title="L1, 450 rows")
figure.savefig("solvers.png", dpi=90)
