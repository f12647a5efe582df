"""A constrained fit to the stack loss data, and what each constraint costs."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import lossform as lf

data = pd.read_csv(Path(__file__).parent / "data" / "stackloss.csv")
X, y = data.drop(columns="stack_loss"), data.stack_loss
hot_day = {"air_flow": 80, "water_temp": 27, "acid_conc": 90}


def fit_with(cap):
    def rules(m):
        return {
            "acid never helps": m["acid_conc"] >= 0,
            "air matters": m["air_flow"] >= 0.5,
            "hot day": m.predict(hot_day)[0] <= cap,
        }

    return lf.fit(X, y, lf.Huber(3.0), constraints=rules)


fit = fit_with(35)
print(fit)
for name, dual in fit.duals.items():
    print(f"Relaxing {name!r} lowers the objective by {dual:.2f} a unit.")

caps = np.linspace(32, 40, 33)
figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
ax.plot(caps, [fit_with(cap).objective for cap in caps], label="refitted at each cap")
ax.plot(caps[:22], fit.objective - fit.duals["hot day"] * (caps[:22] - 35), "--", label="the dual's prediction")
ax.plot(35, fit.objective, "ko")
ax.set(xlabel="cap on the prediction for a hot day", ylabel="objective", title="A dual is the price of a constraint")
ax.legend()
figure.savefig("constrained.png", dpi=90)
