"""The best polynomial approximation in the worst case, and its log-sum-exp smoothing."""

import matplotlib.pyplot as plt
import numpy as np

import lossform as lf

x = np.linspace(0, 2, 2000)
X, y = x[:, None] ** np.arange(1, 6), np.exp(-x) * np.cos(3 * x)
minimax = lf.fit(X, y, lf.LInf())
print(minimax)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
for loss in (lf.L2(), lf.SmoothLInf(0.002), lf.LInf()):
    left.plot(x, lf.fit(X, y, loss).residuals, label=repr(loss))
left.set(title="The minimax error peaks 7 times at one height", xlabel="x", ylabel="error")
left.legend(fontsize="small")

temperatures = np.geomspace(1e-1, 1e-6, 16)
smooth = lf.path([lf.Model(lf.SmoothLInf(t)) for t in temperatures], X, y)
right.loglog(temperatures, [abs(fit.residuals).max() - minimax.objective for fit in smooth.fits], ".-", label="excess")
right.loglog(temperatures, temperatures * np.log(2 * len(y)), "--", label="its bound, t·log 2n")
right.set(title="What smoothing adds to the worst error", xlabel="temperature t")
right.legend(fontsize="small")
figure.savefig("minimax.png", dpi=90)
