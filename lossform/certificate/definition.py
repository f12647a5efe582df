"""A loss is defined by its CVXPY expression. The other checks read its fast form, so this one holds the two equal."""

import cvxpy as cp
import numpy as np

from lossform.certificate.rounding import rounding
from lossform.data.arrays import TINY, Array
from lossform.terms.internals import set_unchecked
from lossform.terms.losses import Loss, WithForm
from lossform.terms.row_loss import RowLoss
from lossform.terms.trees import scalar, term_sizes

PROBES = 64  # residuals at which they are compared


def definition_error(loss: Loss, form: RowLoss, residuals: Array, n: int, tags: Array | None = None) -> float:
    """|expression − fast form| / |fast form|, beyond rounding, on a sample of the residuals.

    A user's function may depend on the number of rows, so it gets n of them. The sample's largest tenth is left out,
    or an outlier's loss would hide the rest.
    """
    index = np.arange(0, len(residuals), -(-len(residuals) // PROBES))
    index = index[np.argsort(np.abs(residuals[index]))[: len(index) - len(index) // 10]]
    r, repeats = residuals[index], np.ones(len(index), dtype=int)
    if not (loss.is_built_in or isinstance(loss, WithForm)):
        repeats = np.bincount(np.arange(n % len(r)), minlength=len(r)) + n // len(r)
    variable = cp.Variable(repeats.sum())
    set_unchecked(variable, r.repeat(repeats))
    if isinstance(loss, WithForm):
        tags = None if tags is None else tags[index]
        expression, form = loss.expression_of(tags, variable), form.on(tags)
    else:
        expression = loss(variable) if loss.is_built_in else loss.total(variable, None)
    values = form.values(r)
    total = repeats @ values + form.offset + form.maximum * np.abs(r).max()
    for k, t in form.smooth_maxima:
        total += k * t * np.logaddexp.reduce(np.logaddexp(r / t, -r / t) + np.log(repeats))
    difference, size = abs(scalar(np.sum(expression.value)) - total), abs(total) + repeats @ np.abs(values)
    if difference > rounding(PROBES) * size:  # the expression may lose digits to cancellation
        difference = max(difference - rounding(PROBES) * np.sum(term_sizes(expression)), 0.0)
    return float(difference / (size + TINY))
