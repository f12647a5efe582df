"""The measure by which cross-validation ranks models."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.data.rows import Rows
from lossform.errors import InputError
from lossform.model import Model
from lossform.terms.losses import Loss
from lossform.terms.row_loss import RowLoss
from lossform.terms.rowwise import Rowwise
from lossform.terms.trees import scalar

KEPT_SHARE = 0.8  # of the rows in the robust score, so that it resists as many outliers as Huber's loss does
ROBUST = "the mean of |r| without its largest fifth"
ROW_PROBES = 4  # residuals for each row, at which losses with constants of their own are compared
PROBE_SIZES = np.geomspace(1e-4, 10, 41)  # losses are compared at residuals of these multiples of y's spread


class Score(NamedTuple):
    """An error of held-out residuals and their weights; lower is better."""

    name: str
    error: Callable[..., float]
    needs_rows: bool = False  # whether it first takes their numbers

    def of(self, rows: Array, r: Array, w: Array) -> float:
        return self.error(rows, r, w) if self.needs_rows else self.error(r, w)

    @property
    def note(self) -> str:
        return f"The error is {self.name}, on held-out rows."


def choose_score(given: Any, models: Sequence[Model], rows: Rows) -> Score:
    """The user's score; else the loss that the models share; else, if all aim at the centre, a robust error."""
    if given is not None:
        return Score("the given score", _checked(given))
    losses = [model.terms.loss for model in models]
    spread = float(np.median(np.abs(rows.whole.y - np.median(rows.whole.y)))) or 1.0
    structures = [loss.at_scale(spread).structure(rows.n) or RowLoss() for loss in losses]
    knots = [abs(point) for structure in structures for point in structure.breaks if point]
    sizes = np.concatenate([spread * PROBE_SIZES, np.outer(knots, [0.9, 1.1]).ravel()])
    profiles = [_profile(structure, sizes) for structure in structures]
    is_open = any(loss.needs_scale for loss in losses)  # Huber() is another loss at each fit
    shared = Score(f"the loss {losses[0]!r}", partial(_mean_loss, losses[0], structures[0].is_sum))
    if not is_open and all(_agree(profile, profiles[0]) for profile in profiles):
        return shared
    if all(_is_symmetric(structure, sizes) for structure in structures):
        return Score(ROBUST, trimmed_error)
    if all(_agree(_normalised(profile), _normalised(profiles[0])) for profile in profiles):  # multiples of one loss
        return shared
    raise _different_targets(losses)


def choose_rowwise_score(given: Any, models: Sequence[Model], rows: Rows) -> Score:
    """The same choice, where rows have constants of their own. Each row's slopes are compared."""
    if given is not None:
        return Score("the given score", _checked(given))
    losses = [model.terms.loss for model in models]
    spread = float(np.median(np.abs(rows.whole.y - np.median(rows.whole.y)))) or 1.0
    forms = [form for loss in losses if (form := loss.at_scale(spread).rowwise(rows.n))]
    if len(forms) < len(losses):
        raise _different_targets(losses)
    probes = spread * np.random.default_rng(0).choice(PROBE_SIZES, (ROW_PROBES, rows.n))
    profiles = [np.nan_to_num([[form.jet(r).slope for r in side] for side in (probes, -probes)]) for form in forms]
    if all(_agree(_normalised(profile), _normalised(profiles[0])) for profile in profiles):
        return Score(f"the loss {losses[0]!r}", partial(_mean_rowwise, forms[0], rows.n), needs_rows=True)
    if all(_agree(right, -left) for right, left in profiles):
        return Score(ROBUST, trimmed_error)
    raise _different_targets(losses)


def _mean_rowwise(form: Rowwise, n: int, rows: Array, r: Array, w: Array) -> float:
    """A residual outside the loss's domain counts as infinite."""
    residuals = np.zeros(n)
    residuals[rows] = r
    return float(np.average(np.nan_to_num(form.jet(residuals).value[rows], nan=np.inf, posinf=np.inf), weights=w))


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


def _mean_loss(loss: Loss, is_sum: bool, r: Array, w: Array) -> float:
    residuals = cp.Variable(len(r))
    residuals.save_value(r)
    total = scalar(loss.total(residuals, None if (w == 1).all() else w).value)
    return total / w.sum() if is_sum else total


@np.errstate(all="ignore")
def _profile(structure: RowLoss, sizes: Array) -> Array:
    """Numbers that two losses share only if they are the same function, up to a constant."""
    slopes = structure.slopes(np.append(-sizes, sizes))
    smooth_maxima = sum(factor * np.tanh(sizes / t) for factor, t in structure.smooth_maxima) + 0 * sizes
    return np.nan_to_num(np.concatenate([slopes, smooth_maxima, [structure.maximum]]))


def _normalised(profile: Array) -> Array:
    return profile / (np.abs(profile).max() or 1.0)


@np.errstate(all="ignore")
def _is_symmetric(structure: RowLoss, sizes: Array) -> bool:
    right, left = (structure.slopes(r) for r in (sizes, -sizes))
    return _agree(right, -left)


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
