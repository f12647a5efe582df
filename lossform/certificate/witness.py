"""What is to be judged. Only `theta` is the answer; the rest is evidence, which need not be true."""

from typing import NamedTuple

import numpy as np

from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import Array
from lossform.terms.losses import Loss
from lossform.terms.program import NONE
from lossform.terms.row_loss import RowLoss


class RowDuals(NamedTuple):
    """The duals of some rows, with their weights included. That of any other row is the slope of its loss."""

    rows: Array = NONE  # their numbers, in order
    of_loss: Array = np.empty(0)  # of the sum over rows, and of the smooth maxima
    of_maximum: Array = np.empty(0)  # of max|wr|: each has the sign of its r, and their sizes add up to its factor
    of_bounds: Array = np.empty((0, 0))  # one line for each bound on the residuals; none is negative


class Solution(NamedTuple):
    loss: Loss  # with its scale resolved
    row_loss: RowLoss  # its fast form, unless the regulariser holds it, with the bounds on the residuals
    regulariser: Regulariser  # it holds the data too
    theta: Array  # the user's intercept and coefficients
    x: Array  # the regulariser's variables: θ for the centred data, then its own
    duals: Array  # of the regulariser's rows
    row_duals: RowDuals = RowDuals()
    median: float = np.inf  # of |r|, that an open scale of the loss was set for
