"""Robust regression with CVXPY's freedom: fast, and every answer checked."""

from lossform.errors import Infeasible, InputError, LossformError, NoConsensus, NotConverged, Unbounded
from lossform.model import Built, Model, fit
from lossform.result import Fit
from lossform.table import Table
from lossform.terms.constraints import Bounds, Linear, Monotone, Simplex
from lossform.terms.losses import L1, L2, EpsilonInsensitive, Expectile, Huber, LInf, LogCosh, Loss, Quantile, SmoothLInf
from lossform.terms.penalties import GroupLasso, Lasso, Penalty, Ridge, TotalVariation
from lossform.combinatorial.breakdown import BreakdownFit, lts, mm
from lossform.combinatorial.consensus import RansacFit, ransac
from lossform.combinatorial.medians import TheilSenFit, theil_sen
