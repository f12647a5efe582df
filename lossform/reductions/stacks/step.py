"""What the two stacked routes share: a stack of problems, and one exact step for each."""

from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import TINY, Array, times
from lossform.solvers.native import Guess
from lossform.terms.program import Program
from lossform.terms.row_loss import RowLoss
from lossform.terms.stacks import some_losses


class Stack(NamedTuple):
    """The terms of problems in θ. Without an intercept, θ₀ stays 0 and the design's first column is 0."""

    loss: RowLoss  # see `losses_of`
    regulariser: Program
    T: Array  # each problem's θ moves by T·z, for whitened z
    weight: Array  # of all its rows, as a column
    snappers: Array  # one `Snapper` for each, or none at all

    def take(self, index: Array) -> "Stack":
        return Stack(
            some_losses(self.loss, index),
            self.regulariser.mapped(lambda values: values[index]),
            self.T[index],
            self.weight[index],
            self.snappers[index] if len(self.snappers) else self.snappers,
        )

    @property
    def has_intercept(self) -> bool:
        return bool(self.T[0, 0].any())

    @property
    def own(self) -> int:
        """The number of the regulariser's rows, which come first."""
        return self.regulariser.b.shape[1]


class Solved(NamedTuple):
    """Problems by their numbers in the stack."""

    numbers: Array
    theta: Array
    residuals: Array
    objective: Array
    gap: Array
    violation: Array
    duals: Array  # of the regulariser's rows
    medians: Array  # of |r|
    iterations: int
    kept_rows: int

    def only(self, passed: Array) -> "Solved":
        if passed.all():  # so that no residuals are copied
            return self
        lines: list[Any] = [line[passed] if isinstance(line, np.ndarray) else line for line in self]
        return Solved(*lines)


class Scaled(NamedTuple):
    """A stack of programs in the step from x, with solutions, rows and mean slopes of about 1."""

    program: Program
    M: Array  # x moves by M·z
    dual_factors: Array  # from its duals to those of the program in x

    @classmethod
    def of(cls, stack: Stack, program: Program, x: Array, unit: Array) -> "Scaled":
        """`unit` is the size of the residuals, as a column."""
        (count, d, k), extra = stack.T.shape, x.shape[1] - stack.T.shape[1]
        M = np.zeros((count, d + extra, k + extra))
        M[:, :d, :k], M[:, d:, k:] = stack.T, 1.0
        step = program.centred(x)
        step = step._replace(P=M.mT @ step.P @ M, c=times(M.mT, step.c), A=(M.mT @ step.A.mT).mT)
        factors = np.ones(step.b.shape)
        if stack.own:
            largest = np.abs(step.A[:, : stack.own]).max(axis=2)
            factors[:, : stack.own] = 1 / np.where(largest > 0, largest, 1.0)
            step = step.with_rows_scaled(factors)
        dual_unit = stack.weight * slope_at(stack.loss, unit) + stack.loss.maximum
        return cls(step.in_units(unit, dual_unit), M * unit[..., None], factors * dual_unit)

    def moved(self, stack: Stack, x: Array, guess: Guess) -> Array:
        """x after the step, with zeros and bounds exact."""
        x = x + times(self.M, guess.z)
        if len(stack.snappers):
            own = self.program.mapped(lambda values: values[:, : stack.own])
            is_held = (guess.u[:, : stack.own] > own.lo) & (guess.u[:, : stack.own] < own.hi) & (own.smoothing == 0)
            d, sizes = stack.T.shape[1], np.abs(self.M).max(axis=2)
            for snapper, point, held, size in zip(stack.snappers, x, is_held, sizes, strict=True):
                snapper.snap(point[:d], held, size[:d])
        return x


def slope_at(loss: RowLoss, size: Array) -> Array:
    """The range of the loss's slopes over residuals of this size."""
    return sum((np.minimum(plq.hi - plq.lo, size / (plq.smoothing + TINY)) for plq in loss.plqs), 0 * size)
