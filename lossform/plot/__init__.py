"""Pictures of losses, fits and tables. Each function draws on `ax`, or on new axes, and returns them."""

from lossform.plot.fits import fit, outlier_map, quantile_plot, residuals
from lossform.plot.shapes import losses
from lossform.plot.solvers import accuracy, comparison, profile, scaling
from lossform.plot.tables import coefficients, path, tuning

__all__ = [
    "accuracy", "coefficients", "comparison", "fit", "losses", "outlier_map", "path", "profile", "quantile_plot",
    "residuals", "scaling", "tuning",
]  # fmt: skip
