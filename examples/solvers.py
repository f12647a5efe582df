"""Every installed solver on one problem: given all the rows, and given the reduced problem."""

import numpy as np

import lossform as lf

rng = np.random.default_rng(0)
X = rng.normal(size=(4000, 6))
y = X @ np.arange(6) + rng.standard_t(2, 4000)

table = lf.compare(lf.Model(lf.L1(), lf.Lasso(5.0), lf.Monotone()), X, y, reduce="both")
print(table)
lf.plot.comparison(table).figure.savefig("solvers.png", dpi=90)
