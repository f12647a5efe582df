"""The fast form of a loss that differs from row to row: kinks with an array for each parameter, and one curve."""

from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import cvxpy as cp
import numpy as np

from lossform.data.arrays import TINY, Array
from lossform.terms.internals import kind_of
from lossform.terms.jets import Formula, Unreadable, formula
from lossform.terms.reading import loss_parts
from lossform.terms.row_loss import PLQ, RowLoss, of_rows
from lossform.terms.trees import nodes, summands

Line = tuple[Any, Any]  # slope·r + offset, with a number or an array for each
MOST_LINES = 8  # in one maximum; the work of finding its kinks grows as their cube


def read_varying(expression: Any, r: cp.Variable) -> RowLoss | None:
    """For all the rows of r, with arrays for its parameters. None unless it is a sum of one term for each row."""
    kinks: list[PLQ] = []
    constant: Any = 0.0
    lines, smooth = [], []
    try:
        for k, how, part in loss_parts(expression, r):
            if how != "sum" or part.shape != r.shape:
                return None
            for factor, node in summands(part, k, split_affine=False):
                if node.is_affine():
                    lines.append((factor, node))
                elif node.is_pwl():
                    found, level = _kinks([_times(factor, line) for line in _lines(node, r)], r.size)
                    kinks, constant = kinks + found, constant + level
                else:
                    smooth.append((factor, node))
        if smooth:
            terms = [formula(node, r, edge=lambda inner: 0.0).times(factor) for factor, node in smooth + lines]
            curve: Any = Formula.sum(terms)
            return RowLoss(tuple(kinks), ((1.0, curve),), constant=constant)
        if not kinks:
            return None
        for slope, offset in (_times(factor, _lines(node, r)[0]) for factor, node in lines):  # these tilt a kink
            kinks[0] = kinks[0]._replace(lo=kinks[0].lo + slope, hi=kinks[0].hi + slope)
            constant = constant + slope * kinks[0].knot + offset
    except Unreadable:
        return None
    return RowLoss(tuple(kinks), constant=constant)


def take(form: RowLoss, index: Any) -> RowLoss:
    """For some of its rows."""
    plqs = tuple(plq.take(index) for plq in form.plqs)
    curves = tuple((k, curve.take(index)) for k, curve in form.curves)  # type: ignore[attr-defined]
    return RowLoss(plqs, curves, constant=of_rows(form.constant, index))


def typical(form: RowLoss, by_tags: Callable[[Array], RowLoss]) -> RowLoss:
    """One row that stands for all: it has kinks of their mean heights, and the first row's curve."""
    heights = [float(np.mean(plq.hi - plq.lo)) + TINY for plq in form.plqs]
    return RowLoss(tuple(PLQ(-height / 2, height / 2) for height in heights), take(form, 0).curves, by_tags=by_tags)


@np.errstate(all="ignore")
def first_bend(expression: Any, f: cp.Variable) -> Array:
    """For each row, the f at which the affine argument of the loss's first nonlinear atom is 0. That is y for a loss
    of y − f or f/y − 1, and 0 for one of exp(f)."""
    roots = np.full(f.size, np.nan)
    arguments = (arg for node in nodes(expression) if node.args and not node.is_atom_affine() for arg in node.args)
    for argument in arguments:
        if argument.shape == f.shape and argument.is_affine() and not argument.is_constant():
            with suppress(Unreadable):
                ((slope, offset),) = _lines(argument, f)
                roots = np.where(np.isfinite(roots), roots, np.divide(-offset, slope))
            if np.isfinite(roots).all():
                return roots + 0.0
    return np.where(np.isfinite(roots), roots, 0.0)


def _times(factor: Any, line: Line) -> Line:
    slope, offset = line
    return factor * slope, factor * offset


def _lines(node: Any, r: cp.Variable) -> list[Line]:
    """A convex piecewise-linear node is their maximum, and a concave one their minimum."""
    if node.is_affine():
        offset, slope, _ = formula(node, r, edge=lambda inner: 0.0)(np.zeros(()))
        return [(slope, offset)]
    parts, kind = summands(node, split_affine=False), kind_of(node)
    if len(parts) > 1 or parts[0][1] is not node:
        choices = product(*([_times(factor, line) for line in _lines(part, r)] for factor, part in parts))
        lines = [(sum(slope for slope, _ in choice), sum(offset for _, offset in choice)) for choice in choices]
    elif kind in ("maximum", "minimum"):
        lines = [line for arg in node.args for line in _lines(arg, r)]
    elif kind == "abs":
        (inner,) = node.args
        signs = [sign for sign, counts in ((1.0, inner.is_convex()), (-1.0, inner.is_concave())) if counts]
        lines = [_times(sign, line) for sign in signs for line in _lines(inner, r)]
    else:
        raise Unreadable
    if len(lines) > MOST_LINES:
        raise Unreadable
    return lines


@np.errstate(all="ignore")
def _kinks(lines: list[Line], n: int) -> tuple[list[PLQ], Array]:
    """The maximum of the lines, as kinks plus a constant.

    With the slopes s in order, the slope passes from sⱼ to sⱼ₊₁ where the first of the steeper lines has overtaken all
    of the others.
    """
    s, c = ([values + np.zeros(n) for values in part] for part in zip(*lines, strict=True))
    for last in reversed(range(1, len(s))):  # a bubble sort, of all rows at once
        for j in range(last):
            swap = s[j] > s[j + 1]
            for values in (s, c):
                values[j], values[j + 1] = (
                    np.where(swap, values[j + 1], values[j]),
                    np.where(swap, values[j], values[j + 1]),
                )
    kinks = []
    for j in range(len(s) - 1):
        overtakes = [
            np.max([(c[a] - c[b]) / (s[b] - s[a]) for a in range(j + 1)], axis=0) for b in range(j + 1, len(s))
        ]
        knot, base = np.where(s[j + 1] > s[j], np.min(overtakes, axis=0), 0.0), s[j] if j else 0.0
        kinks.append(PLQ(s[j] - base, s[j + 1] - base, knot))
    at = kinks[0].knot
    value = np.max([slope * at + offset for slope, offset in zip(s, c, strict=True)], axis=0)
    return kinks, value - sum(kink.value(at) for kink in kinks[1:])
