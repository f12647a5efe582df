"""Pictures of losses, fits and tables. Each function draws on `ax`, or on new axes, and returns them."""

from lossform.plot.fits import fit, outlier_map, quantile_plot, residuals
from lossform.plot.shapes import losses
from lossform.plot.tables import coefficients, comparison, path, tuning

__all__ = ["coefficients", "comparison", "fit", "losses", "outlier_map", "path", "quantile_plot", "residuals", "tuning"]
