"""Setting to 0 what a solver left as noise. The certificate comes afterwards, so a wrong guess here cannot pass."""

import numpy as np

from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import TINY, Array, row_max, scale_rows
from lossform.terms.program import Program

DUAL_NOISE = 1e-10  # of the typical dual: a thousand times the polish's error
VARIABLE_NOISE = 1e-12  # of a row's terms: ten times that error


def without_idle_variables(regulariser: Regulariser, x: Array) -> Array:
    """With 0 for each of the regulariser's own variables that is negligible in every row that it is in."""
    program, d = regulariser.program, regulariser.d
    if len(x) == d:
        return x
    terms = np.abs(program.b) + abs(program.A) @ np.abs(x)
    shares = row_max(scale_rows(program.A[:, d:], 1 / (terms + TINY)).T) * np.abs(x[d:])
    return np.append(x[:d], np.where((shares > 0) & (shares <= VARIABLE_NOISE), 0.0, x[d:]))


def without_noise(program: Program, u: Array, typical: Array | float) -> Array:
    """With 0 for each dual, or each cone's duals, that is negligible beside the typical one and beside its own box."""
    noise = DUAL_NOISE * np.minimum(program.hi - program.lo, typical)
    return np.where((program.by_cone(np.abs(u)) <= noise) & (program.lo <= 0) & (program.hi >= 0), 0.0, u)
