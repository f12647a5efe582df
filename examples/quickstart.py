"""Four losses on Brownlee's stack loss data, which has four outlying days; then a constraint, and a summary."""

from pathlib import Path

import pandas as pd

import lossform as lf

table = pd.read_csv(Path(__file__).parent / "data" / "stackloss.csv")
formula = "stack_loss ~ air_flow + water_temp + acid_conc"

losses = {"L2": lf.L2(), "Huber": lf.Huber(), "L1": lf.L1(), "Tukey": lf.Tukey()}
print(lf.path({name: lf.Model(loss) for name, loss in losses.items()}, formula, table))

print("\nHuber, where no input may lower the stack loss:\n")
fit = lf.fit(formula, table, lf.Huber(), constraints=lambda m: [m.coef >= 0])
print(fit)
print("\nThe dual of coef >= 0, which says what each bound costs:", fit.duals[0].round(2))

print("\nAn MM fit, which also resists outliers among the inputs:\n")
print(lf.intervals(lf.mm(formula, table), formula, table))
