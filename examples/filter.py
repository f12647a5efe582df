"""A low-pass filter with the quietest stop band that a limit on the pass band's ripple allows."""

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np

import lossform as lf

frequency = np.linspace(0, 1, 1500)  # as a share of the Nyquist frequency
response = np.cos(np.pi * np.outer(frequency, np.arange(26)))  # of 51 symmetric taps
passing, stop = response[frequency <= 0.2], response[frequency >= 0.28]

figure, (whole, detail) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained", width_ratios=[2, 1])
for ripple in (0.05, 0.01, 0.002):

    def flat(m, ripple=ripple):
        return cp.abs(m.predict(passing) - 1) <= ripple

    fit = lf.fit(stop, np.zeros(len(stop)), lf.LInf(), constraints=flat, intercept=False)
    gain = fit.predict(response)
    whole.plot(frequency, 20 * np.log10(abs(gain)), label=f"ripple {ripple}: {20 * np.log10(fit.objective):.0f} dB")
    detail.plot(frequency[: len(passing)], gain[: len(passing)])
whole.set(title="Less ripple costs attenuation", xlabel="frequency", ylabel="gain, dB", ylim=(-80, 5))
whole.legend(fontsize="small")
detail.set(title="The pass band", xlabel="frequency", ylabel="gain")
figure.savefig("filter.png", dpi=90)
