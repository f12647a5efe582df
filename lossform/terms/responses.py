"""Losses of the response y and the prediction f, and other losses that differ from row to row.

The engine fits residuals. So a loss of (y, f) becomes one of r = z − f, for a working response z on the scale of f.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array, dense
from lossform.data.rows import Rows, require_finite
from lossform.errors import InputError
from lossform.terms.internals import kind_of
from lossform.terms.losses import Loss, OfResponses, WithForm, added
from lossform.terms.row_loss import RowLoss
from lossform.terms.trees import declare, nodes, substitute
from lossform.terms.varying import first_bend, read_varying

SAME = 1e-12  # the rounding of one row's loss


def of_predictions(loss: Loss, y: Array, f: Any) -> cp.Expression:
    """Any loss, as an expression in the predictions."""
    y = y.view()
    y.flags.writeable = False
    values = []
    for k, term in loss.parts:
        with np.errstate(all="ignore"):
            if isinstance(term, OfResponses):
                value = declare(partial(term.function, y), f, f"The loss {term!r}")
            else:
                value = term.declared(y - f)
        divisors = (node.args[1].value for node in nodes(value) if kind_of(node) == "DivExpression")
        if not (all(np.isfinite(dense(leaf.value)).all() for leaf in value.constants()) and all(map(np.all, divisors))):
            raise InputError(f"The loss {term!r} is infinite for some y, as 1/y and log(y) are at 0. Drop those rows.")
        values.append(value if k == 1 else k * value)
    return added(values)


@dataclass(frozen=True, eq=False, repr=False)
class GivenResponses(Loss):
    """A `ResponseLoss` of one data set's y, as a loss of r = z − f."""

    source: Loss
    expression: Any
    f: cp.Variable
    z: Array
    wraps_own = True

    @classmethod
    def at(cls, loss: Loss, y: Array, z: Array | None = None) -> "GivenResponses":
        """By default z is where each row's loss bends."""
        require_finite(y, "y")
        f = cp.Variable(len(y), name="f")
        expression = of_predictions(loss, y, f)
        return cls(loss, expression, f, first_bend(expression, f) if z is None else z)

    def __repr__(self) -> str:
        return repr(self.source)

    def __call__(self, r: Any) -> Any:
        return substitute(self.expression, {self.f.id: self.z - r if self.z.any() else -r})

    def declared(self, r: cp.Variable) -> cp.Expression:
        return self(r)

    def structure(self, n: int) -> None:
        return None


def present_responses(rows: Rows) -> Array:
    """y, with that of some other row in each row of weight 0. The loss need not be defined for an absent row."""
    y = rows.y.astype(float, copy=False)
    require_finite(y, "y")
    return y if rows.w is None else np.where(rows.w > 0, y, y[rows.w.argmax()])


def working_responses(loss: Loss, y: Array) -> Array:
    return GivenResponses.at(loss, y).z if len(y) else y


@np.errstate(all="ignore")
def for_partitions(loss: Loss, sample: Array) -> WithForm:
    """For rows that are never all at hand, and are tagged with their y. The function is called on each block."""
    whole = GivenResponses.at(loss, sample).varying(len(sample))
    if whole is None:
        raise InputError(
            f"Dask data is fitted a partition at a time, but the loss {loss!r} needs all the rows at once. "
            "Write it as one function of each y and f, or use lf.fit on data in memory."
        )
    lowest = np.argsort(sample)[: len(sample) // 10 + 1]
    r = np.cos(lowest)
    alone, among_all = _form(loss, sample[lowest]).values(r), whole.form.on(lowest).values(r)
    if not np.allclose(alone, among_all, rtol=SAME, atol=0, equal_nan=True):
        raise InputError(
            f"The loss {loss!r} of one row depends on the y of others, as with y.mean(), but Dask data is fitted a "
            "partition at a time. Compute that number first, and put it in the function."
        )
    return WithForm(loss, replace(whole.form, by_tags=partial(_form, loss)), partial(_expression, loss))


def _expression(loss: Loss, y: Array, r: cp.Variable) -> Any:
    return GivenResponses.at(loss, y)(r)


def _form(loss: Loss, y: Array) -> RowLoss:
    r = cp.Variable(len(y))
    form = read_varying(_expression(loss, y, r), r)
    assert form is not None
    return form
