"""Four losses on Brownlee's stack loss data, which has four outlying days; then one with a constraint."""

from pathlib import Path

import numpy as np

import lossform as lf

data = np.loadtxt(Path(__file__).parent / "data" / "stackloss.csv", delimiter=",", skiprows=1)
X, y = data[:, :3], data[:, 3]

print("loss    intercept  air flow  water temp  acid conc   median |r|      gap")
for loss in (lf.L2(), lf.Huber(), lf.L1(), lf.LInf()):
    fit = lf.fit(X, y, loss=loss)
    coef = "".join(f"{value:11.3f}" for value in fit.coef)
    print(f"{type(loss).__name__:7}{fit.intercept:10.2f}{coef}{np.median(abs(fit.residuals)):12.3f}{fit.gap:9.0e}")

print("\nHuber, where no input may lower the stack loss:\n")
fit = lf.fit(X, y, loss=lf.Huber(), constraints=lambda m: [m.coef >= 0])
print(fit)
print("\nThe dual of coef >= 0, which says what each bound costs:", fit.duals[0].round(2))
