"""Every error that lossform raises. Each message names the cause and a remedy."""

from typing import Any


class LossformError(Exception):
    """The root of lossform's errors."""


class InputError(LossformError, ValueError):
    """The data, the model or an option cannot be used as given."""


class UnsupportedModel(InputError):
    """The named solver cannot take this kind of model."""


class Infeasible(LossformError):
    """The constraints cannot all hold."""


class Unbounded(LossformError):
    """The objective has no lower bound."""


class NotConverged(LossformError):
    """No answer passed the check. `fit` is the best one found, or None."""

    def __init__(self, message: str, fit: Any = None) -> None:
        super().__init__(message)
        self.fit = fit


class NoConsensus(LossformError):
    """RANSAC found no fit that enough rows agree with."""
