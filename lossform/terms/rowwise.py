"""A loss that adds up one function of each residual, in which each row may have constants of its own."""

from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.terms.jets import Formula, Unreadable, argument_of, formula
from lossform.terms.reading import loss_parts, rows_of
from lossform.terms.row_loss import Jet, RowLoss

BESIDE = 1e-9  # of the residuals' size: further than a fit's error, and too near for a smooth slope to change
JUMP = 1e-3  # of the largest slope


class Rowwise(NamedTuple):
    """Each part is a function of some rows' residuals. Every method takes the residuals of all rows."""

    parts: tuple[tuple[Array, Formula], ...]

    @classmethod
    def read(cls, expression: Any, r: cp.Variable) -> "Rowwise | None":
        """None if the loss couples rows, or has variables of its own."""
        parts = []
        try:
            for k, how, part in loss_parts(expression, r):
                if how == "sum" and (rows := rows_of(argument := argument_of(part), r)) is not None:
                    parts.append((rows, formula(k * part, argument, edge=lambda inner: 0.0)))
                elif how != "constant":
                    return None
        except Unreadable:
            return None
        return cls(tuple(parts))

    @np.errstate(all="ignore")
    def jet(self, r: Array) -> Jet:
        total = np.zeros((3, len(r)))
        for rows, f in self.parts:
            total += [np.bincount(rows, line + np.zeros(len(rows)), len(r)) for line in f(r[rows])]
        return Jet(*total)

    @property
    def is_smooth(self) -> bool:
        return all(f.is_smooth for _, f in self.parts)

    def as_curve(self) -> RowLoss:
        """For those who only ask for the slopes of all rows."""
        return RowLoss(curves=((1.0, self.jet),))

    def slopes_beside(self, r: Array, size: float) -> tuple[Array, Array]:
        return self.jet(r - BESIDE * size).slope, self.jet(r + BESIDE * size).slope

    def has_kink_at(self, r: Array) -> bool:
        left, right = self.slopes_beside(r, float(np.abs(r).mean()))
        return bool((right - left > JUMP * np.nanmax(np.abs(right))).any())
