"""The measure by which cross-validation ranks models."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.data.rows import Rows
from lossform.errors import InputError
from lossform.model import Model
from lossform.terms.internals import set_unchecked
from lossform.terms.losses import Loss, ResponseLoss
from lossform.terms.nonconvex import slopes_of
from lossform.terms.responses import GivenResponses, present_responses
from lossform.terms.row_loss import RowLoss
from lossform.terms.trees import scalar

KEPT_SHARE = 0.8  # of the rows in the robust score, so that it resists as many outliers as Huber's loss does
ROBUST = "the mean of |r| without its largest fifth"
ROW_PROBES = 4  # residuals for each row, at which losses with constants of their own are compared
PROBE_SIZES = np.geomspace(1e-4, 10, 41)  # losses are compared at residuals of these multiples of y's spread


class Score(NamedTuple):
    """An error of held-out rows, from their numbers, residuals and weights; lower is better."""

    name: str
    of: Callable[[Array, Array, Array], float]

    @property
    def note(self) -> str:
        return f"The error is {self.name}, on held-out rows."


def choose_score(given: Any, models: Sequence[Model], rows: Rows) -> Score:
    """The user's score; else the loss that the models share; else, if all aim at the centre, a robust error."""
    if given is not None:
        score = _checked(given)
        return Score("the given score", lambda rows, r, w: score(r, w))
    losses, y = [model.terms.loss for model in models], rows.whole.y
    spread = float(np.median(np.abs(y - np.median(y)))) or 1.0
    distinct = {id(loss): loss for loss in losses}.values()
    forms = [_form(loss, rows, spread) for loss in distinct]
    knots = [abs(point) for form in forms for point in form.breaks if point]
    sizes = np.concatenate([spread * PROBE_SIZES, np.outer(knots, [0.9, 1.1]).ravel()])
    if any(form.by_tags for form in forms):  # each row is compared at a few of them
        sizes = np.random.default_rng(0).choice(sizes, (ROW_PROBES, rows.n))
    profiles = [_profile(form, sizes) for form in forms]
    is_open = any(loss.needs_scale for loss in losses)  # Huber() is another loss at each fit
    shared = Score(f"the loss {losses[0]!r}", partial(_mean_loss, losses[0], forms[0], rows.n))
    if not is_open and all(_agree(profile.whole, profiles[0].whole) for profile in profiles):
        return shared
    if all(_agree(profile.right, -profile.left) for profile in profiles):
        return Score(ROBUST, lambda rows, r, w: trimmed_error(r, w))
    if all(_agree(_normalised(profile.whole), _normalised(profiles[0].whole)) for profile in profiles):  # multiples
        return shared
    raise _different_targets(losses)


def _form(loss: Loss, rows: Rows, spread: float) -> RowLoss:
    """Of y − prediction. One that differs from row to row takes the residuals of all rows."""
    loss = loss.at_scale(spread)
    if not loss.is_convex:
        return slopes_of(loss, spread)
    loss = GivenResponses.at(loss, present_responses(rows), rows.whole.y) if isinstance(loss, ResponseLoss) else loss
    if (form := loss.structure(rows.n)) is not None:
        return form
    rowwise = loss.rowwise(rows.n)
    assert rowwise is not None
    return replace(rowwise.as_curve(), by_tags=lambda tags: rowwise.as_curve())


def _different_targets(losses: list[Loss]) -> InputError:
    return InputError(
        f"The losses {', '.join(dict.fromkeys(map(repr, losses)))} aim at different targets, so none of them can "
        "rank the others. Give score=, a function of the held-out residuals and their weights."
    )


def trimmed_error(r: Array, w: Array) -> float:
    """The weighted mean of |r| without its largest fifth."""
    sizes = np.abs(r)
    if np.ptp(w) == 0 and len(r) > 1000:  # one row more or less does not matter, and a partition is faster
        count = int(KEPT_SHARE * len(r))
        return float(np.partition(sizes, count)[:count].mean())
    order = sizes.argsort()
    shares = np.diff(np.minimum(w[order].cumsum() / w.sum(), KEPT_SHARE), prepend=0.0)
    return float(shares @ sizes[order] / KEPT_SHARE)


@np.errstate(all="ignore")
def _mean_loss(loss: Loss, form: RowLoss, n: int, rows: Array, r: Array, w: Array) -> float:
    """A residual outside the loss's domain counts as infinite."""
    if form.by_tags:
        residuals = np.zeros(n)
        residuals[rows] = r
        values = form.values(residuals)[rows]
        return float(np.average(np.nan_to_num(values, nan=np.inf, posinf=np.inf), weights=w))
    if form.is_sum:
        return float(np.average(form.values(r), weights=w)) + form.offset / w.sum()
    variable = cp.Variable(len(r))
    set_unchecked(variable, r)
    return scalar(loss.total(variable, None if (w == 1).all() else w).value)


class Profile(NamedTuple):
    """Numbers that two losses share only if they are the same function, up to a constant."""

    left: Array  # its slopes
    right: Array
    maxima: Array

    @property
    def whole(self) -> Array:
        return np.concatenate(self)


@np.errstate(all="ignore")
def _profile(form: RowLoss, sizes: Array) -> Profile:
    left, right = (np.ravel([form.slopes(side * line) for line in np.atleast_2d(sizes)]) for side in (-1, 1))
    smooth_maxima = sum(factor * np.tanh(sizes / t) for factor, t in form.smooth_maxima) + 0 * sizes
    return Profile(*map(np.nan_to_num, (left, right, np.append(smooth_maxima, form.maximum))))


def _normalised(profile: Array) -> Array:
    return profile / (np.abs(profile).max() or 1.0)


def _agree(a: Array, b: Array) -> bool:
    """Far more closely than two losses that are meant to differ, and far less than rounding allows."""
    return np.allclose(a, b, rtol=1e-7, atol=1e-12 * np.median(np.abs(a)))


def _checked(score: Any) -> Callable[[Array, Array], float]:
    is_scikit_learns = getattr(score, "__module__", "").startswith("sklearn")  # those take (y, prediction)
    if not callable(score) or is_scikit_learns or not _takes_two(score):
        raise InputError(
            "score must take the held-out residuals and their weights, and give an error: lower is better."
        )
    return score


def _takes_two(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None)
    except (TypeError, ValueError):
        return False
    return True
