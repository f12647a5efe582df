"""Robust regression with CVXPY's freedom: fast, and every answer checked."""

from importlib import import_module
from types import ModuleType

from lossform.certificate.optimality import Certificate
from lossform.combinatorial.breakdown import BreakdownFit, lts, mm
from lossform.combinatorial.consensus import RansacFit, ransac
from lossform.combinatorial.medians import TheilSenFit, theil_sen
from lossform.errors import Infeasible, InputError, LossformError, NoConsensus, NotConverged, Unbounded
from lossform.model import Built, Model, fit
from lossform.result import Fit
from lossform.study.comparison import compare
from lossform.study.groups import by_group
from lossform.study.inference import intervals
from lossform.study.noncrossing import Quantiles, quantiles
from lossform.study.paths import Fits, path
from lossform.study.process import QuantileIntervals
from lossform.study.suite import Benchmark, benchmark
from lossform.study.summary import Intervals
from lossform.study.tuning import Tuning, tune
from lossform.table import Table
from lossform.terms.constraints import Bounds, Linear, Monotone, Simplex
from lossform.terms.losses import (
    L1,
    L2,
    EpsilonInsensitive,
    Expectile,
    Huber,
    LInf,
    LogCosh,
    Loss,
    Quantile,
    SmoothLInf,
)
from lossform.terms.nonconvex import Cauchy, Nonconvex, Tukey, Welsch
from lossform.terms.penalties import GroupLasso, Lasso, Penalty, Ridge, TotalVariation

__version__ = "0.2.0"

__all__ = [
    "Benchmark", "Bounds", "BreakdownFit", "Built", "Cauchy", "Certificate", "EpsilonInsensitive", "Expectile", "Fit",
    "Fits", "GroupLasso", "Huber", "Infeasible", "InputError", "Intervals", "L1", "L2", "LInf", "Lasso", "Linear",
    "LogCosh", "Loss", "LossformError", "Model", "Monotone", "NoConsensus", "Nonconvex", "NotConverged", "Penalty",
    "Quantile", "QuantileIntervals", "Quantiles", "RansacFit", "Ridge", "Simplex", "SmoothLInf", "Table",
    "TheilSenFit", "TotalVariation", "Tukey", "Tuning", "Unbounded", "Welsch", "benchmark", "by_group", "compare",
    "fit", "intervals", "lts", "mm", "path", "quantiles", "ransac", "theil_sen", "tune",
]  # fmt: skip


def __getattr__(name: str) -> ModuleType:
    """`lossform.plot` and `lossform.sklearn` need extras, so they load on first use."""
    if name in ("plot", "sklearn"):
        return import_module(f"lossform.{name}")
    raise AttributeError(f"module 'lossform' has no attribute {name!r}")
