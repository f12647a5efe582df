"""Growth curves that rise and do not cross, from a formula: the leaf weight of soybean plants."""

from pathlib import Path

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import lossform as lf

plants = pd.read_csv(Path(__file__).parent / "data" / "soybean.csv")
formula, taus = "np.log(weight) ~ bs(days, df=6) + variety", [0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97]
season = {"days": np.arange(14, 85), "variety": "F"}

free = lf.quantiles(formula, plants, taus, noncrossing=False)
rising = lf.quantiles(formula, plants, taus, constraints=lambda m: cp.diff(m.predict(season)) >= 0)
print(rising.to_pandas()[["tau", "binding", "cost", "variety[T.P]"]])

# Does the variety matter as much for light plants as for heavy ones? A plot is weighed many times.
summary = lf.intervals(free, formula, plants, cluster="plot", draws=100)
print(summary.test("variety"))

figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained", sharey=True)
for ax, (title, fan) in zip(
    panels, {"each quantile by itself": free, "rising, and not crossing": rising}.items(), strict=True
):
    lf.plot.fit(fan, plants, column="days", ax=ax).set(title=title, ylabel="log weight of variety F")
figure.savefig("growth.png", dpi=90)
