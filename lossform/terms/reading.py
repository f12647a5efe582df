"""Reading the structure of a user's loss or residual constraint from its expression tree."""

from functools import partial
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np

from lossform.data.arrays import Array
from lossform.errors import InputError
from lossform.terms.internals import Inequality, kind_of
from lossform.terms.jets import Formula, Unreadable, argument_of, formula
from lossform.terms.row_loss import PLQ, Jet, ResidualBound, RowLoss, SmoothMaximum
from lossform.terms.trees import scalar, substitute, summands

TINY, HUGE = 1e-100, 1e100  # the range of residual sizes in which knots are looked for
SECTIONS = 128  # into which each round of that search cuts an interval
MOST_KNOTS = 1000  # more are taken for rounding that switches a branch to and fro
SAME_KNOT = 1e-13  # the relative distance within which it does so at one knot
NEARBY, KINK_SHARE = 1e-3, 1e-4  # a jump in the slope is a kink if it is this share of the change within this radius
SLOPE_ROUNDING = 1e-14


def split(expression: Any, r: cp.Variable) -> list[tuple[float, str, Any]]:
    """A scalar as Σ factor·how(part), where `how` is "sum", "max", "constant" or "other"."""
    return [_over_rows(k, node, r) for k, node in summands(expression)]


def _over_rows(k: float, node: Any, r: cp.Variable) -> tuple[float, str, Any]:
    kind, args = kind_of(node), node.args
    if node.is_constant():
        return k, "constant", node
    if kind == "Power" and type(args[0]).__name__.startswith("Pnorm") and args[0].p == node.p.value > 1:
        kind, args = "power of norm", args[0].args
    if kind == "MulExpression" and args[0].is_constant() and args[0].shape == args[1].shape:
        args = args[::-1]
    if args and (args[0].shape == r.shape or (args[0].ndim == 1 and _chosen_rows(args[0], r) is not None)):
        x = args[0]
        if kind == "Sum":
            return k, "sum", x
        if kind == "norm1":
            return k, "sum", cp.abs(x)
        if kind == "power of norm":
            return k, "sum", cp.power(cp.abs(x), node.p.value)
        if kind == "quad_over_lin" and args[1].is_constant():
            return k / scalar(args[1].value), "sum", cp.square(x)
        if kind == "MulExpression" and args[1].is_constant():
            return k, "sum", cp.multiply(args[1], x)
        if kind in ("max", "norm_inf", "min") and x.shape == r.shape:
            return (-k, "max", -x) if kind == "min" else (k, "max", x if kind == "max" else cp.abs(x))
    return k, "other", node


def rows_of(node: Any, r: cp.Variable) -> Array | None:
    """The rows that the node picks from r; None if it is anything else."""
    if node is r:
        return np.arange(r.size)
    if kind_of(node) in ("index", "special_index") and node.ndim == 1 and node.args[0] is r:
        return np.asarray(node.numeric([np.arange(r.size)]), dtype=np.intp)
    return None


def _chosen_rows(part: Any, r: cp.Variable) -> Array | None:
    """The row of each entry, if the part is one function of some rows' residuals."""
    try:
        formula(part, argument := argument_of(part), edge=lambda inner: 0.0)
    except Unreadable:
        return None
    return rows_of(argument, r)


def loss_parts(expression: Any, r: cp.Variable) -> list[tuple[float, str, Any]]:
    if expression.ndim == 1 and expression.shape != r.shape and _chosen_rows(expression, r) is not None:
        return [(1.0, "sum", expression)]
    if expression.shape in (r.shape, (r.size, 1)):
        return [(1.0, "sum", expression if expression.ndim == 1 else cp.vec(expression, order="F"))]
    return [(1.0, "other", cp.sum(expression))] if expression.shape else split(expression, r)


def weighted_total(expression: Any, r: cp.Variable, weights: Array | None, name: str) -> Any:
    """The loss summed over rows. Weights multiply each row's loss, or r itself in a maximum of |r|."""
    if weights is None:
        return cp.sum(expression) if expression.shape else expression
    total = 0
    for k, how, part in loss_parts(expression, r):
        if how == "sum":
            rows = _chosen_rows(part, r)
            total += (weights if rows is None else weights[rows]) @ (k * part)
        elif how == "max" and _multiple_of_abs(part, r):
            total += k * cp.max(substitute(part, {r.id: cp.multiply(weights, r)}))
        elif how == "constant":
            total += k * part
        else:
            raise InputError(
                f"The loss {name} is not a sum over rows, so weights have no meaning for it. "
                "Return one value for each row, or drop the weights and put them in the function."
            )
    return total


def read_loss(expression: Any, r: cp.Variable) -> RowLoss | None:
    """The structure of a loss that treats every row alike; else None."""
    total = RowLoss()
    try:
        for k, how, part in loss_parts(expression, r):
            if how == "sum":
                total += row_structure(formula(k * part, r))
            elif how == "max" and (maximum := _multiple_of_abs(part, r)):
                total += RowLoss(maximum=k * maximum)
            elif how == "constant":
                total += RowLoss(offset=k * scalar(part.value))
            elif type(part).__name__ == "log_sum_exp" and (rate := _mirrored(part.args[0], r)):
                total += RowLoss(smooth_maxima=(SmoothMaximum(k * rate, 1 / rate),))
            else:
                return None
    except Unreadable:
        return None
    return total


def read_bounds(constraint: Any, r: cp.Variable) -> list[tuple[ResidualBound, float]] | None:
    """For g(r) ≤ 0 on every row: the ends of the interval that g allows, with |g′| at each. Else None."""
    if not isinstance(constraint, Inequality):
        return None
    g = constraint.expr
    if not g.shape:
        parts = split(g, r)
        if sorted(how for _, how, _ in parts if how != "constant") != ["max"]:
            return None
        g = sum(k * part for k, _, part in parts)
    try:
        excess = formula(g, r)
        left, right = _switches(excess, signed=True)
    except Unreadable:
        return None
    bounds = []
    for inside, outside in (*zip(left, right, strict=True), *zip(right, left, strict=True)):
        value, slope, _ = _evaluate(excess, np.array([inside, outside]))
        if value[0] <= 0 < value[1]:
            at = float(inside) if abs(inside) > TINY else 0.0
            bounds.append((ResidualBound(np.sign(outside - inside), at), abs(float(slope[1]))))
    return bounds if bounds and all(slope > TINY**0.5 for _, slope in bounds) else None


def _multiple_of_abs(part: Any, r: cp.Variable) -> float:
    """k if the expression is k·|r|, else 0."""
    if kind_of(part) == "abs" and part.args[0] is r:
        return 1.0
    try:
        structure = row_structure(formula(part, r))
    except Unreadable:
        return 0.0
    k = structure.plqs[0].hi if structure.plqs else 0.0
    return k if structure == RowLoss((PLQ(-k, k),)) else 0.0


def _mirrored(node: Any, r: cp.Variable) -> float:
    """k if the expression stacks k·r and −k·r, else 0."""
    if not node.is_affine() or node.size != 2 * r.size or [v.id for v in node.variables()] != [r.id]:
        return 0.0
    probe = np.random.default_rng(0).standard_normal(r.size)
    values = np.sort(substitute(node, {r.id: cp.Constant(probe)}).value, axis=None)
    k = values[-1] / np.abs(probe).max()
    return float(k) if np.allclose(values, k * np.sort(np.append(probe, -probe)), rtol=1e-14, atol=0) else 0.0


def _evaluate(f: Formula, r: Array) -> Jet:
    with np.errstate(all="ignore"):
        return Jet(*(part + np.zeros(len(r)) for part in f(r)))


def _switches(f: Formula, signed: bool = False) -> tuple[Array, Array]:
    """The floats just left and right of each place where some atom changes branch, and of 0.

    Positive floats are ordered as their bit patterns are, so a search on the bits ends at neighbours.
    """
    ends = np.array([TINY, HUGE]).view(np.int64)
    low, high, sign = np.full(2, ends[0]), np.full(2, ends[1]), np.array([-1.0, 1.0])
    while len(low) and (high - low).max() > 1:
        step = (high - low + SECTIONS - 1) // SECTIONS
        bits = np.minimum(low[:, None] + step[:, None] * np.arange(SECTIONS + 1), high[:, None])
        marks: list[Any] = []
        with np.errstate(all="ignore"):
            value = f(bits.view(float) * sign[:, None], marks).value
        changed = np.zeros((len(low), SECTIONS), dtype=bool)
        for mark in [*marks, value > 0] if signed else marks:
            if np.ndim(mark):
                changed |= mark[:, 1:] != mark[:, :-1]
        line, place = np.nonzero(changed)
        low, high, sign = bits[line, place], bits[line, place + 1], sign[line]
        if len(low) > MOST_KNOTS:
            raise Unreadable
    a, b = low.view(float) * sign, high.view(float) * sign
    left, right = np.sort(np.append(np.minimum(a, b), -TINY)), np.sort(np.append(np.maximum(a, b), TINY))
    apart = left[1:] - right[:-1] > SAME_KNOT * np.abs(left[1:])
    return left[np.append(True, apart)], right[np.append(apart, True)]


class Knots(NamedTuple):
    """Where some atom of a function changes branch, and 0."""

    at: Array
    left: Array  # the floats just beside each
    right: Array
    kinks: list[PLQ]  # for each jump up in the slope; the one at 0, if any, comes last
    has_kink_at_zero: bool


def knots_of(f: Formula) -> Knots:
    left, right = _switches(f)
    zero = int(np.searchsorted(left, 0.0)) - 1
    knots = np.where(np.arange(len(left)) < zero, right, left)
    knots[zero] = 0.0
    below, above = _evaluate(f, left).slope, _evaluate(f, right).slope

    # A jump in the slope is a kink unless the curvature nearby explains it.
    radius = np.where(knots == 0, TINY**0.5, NEARBY * np.abs(knots))
    nearby = np.abs(_evaluate(f, right + radius).slope - _evaluate(f, left - radius).slope)
    jumps = np.where(above - below > KINK_SHARE * nearby + SLOPE_ROUNDING * np.abs(above), above - below, 0.0)
    kinks = [
        PLQ(0.0, jump, knot) if knot > 0 else PLQ(-jump, 0.0, knot)
        for knot, jump in zip(knots.tolist(), jumps.tolist(), strict=True)
        if jump and knot
    ]
    if jumps[zero]:
        kinks.append(PLQ(float(below[zero]), float(above[zero])))
    return Knots(knots, left, right, kinks, bool(jumps[zero]))


def row_structure(f: Formula) -> RowLoss:
    knots, left, right, kinks, has_kink_at_zero = knots_of(f)
    if f.degree > 2:
        curve = partial(_without_kinks, f, tuple(kinks))
        return RowLoss(tuple(kinks), ((1.0, curve),), tuple(knots.tolist()))

    # Piecewise quadratic: each curved piece is a smooth PLQ term, whose slope starts at 0 on the side of r = 0.
    edges = np.concatenate([[-np.inf], knots, [np.inf]])
    inside = np.concatenate([[2 * left[0] - 1], (right[:-1] + left[1:]) / 2, [2 * right[-1] + 1]])
    curvatures = _evaluate(f, inside).curvature
    first = np.flatnonzero(np.append(True, curvatures[1:] != curvatures[:-1]))
    pieces = zip(edges[first].tolist(), [*edges[first[1:]].tolist(), np.inf], curvatures[first].tolist(), strict=True)
    bends = []
    for a, b, h in pieces:
        knot = min(max(a, 0.0), b)
        bends += [PLQ(h * (a - knot), h * (b - knot), knot, 1 / h)] if h > 0 else []
    value, slope, _ = _evaluate(f, np.zeros(1))
    structure = RowLoss((*kinks, *bends), linear=0.0 if has_kink_at_zero else float(slope[0]), constant=float(value[0]))
    expected = _evaluate(f, inside).slope
    if not np.allclose(
        structure.slopes(inside), expected, rtol=1e-9, atol=1e-12 * np.abs(_evaluate(f, left).slope).max()
    ):
        raise Unreadable
    return structure


def _without_kinks(f: Formula, kinks: tuple[PLQ, ...], r: Array) -> Jet:
    value, slope, curvature = f(r)
    for kink in kinks:
        u = kink.slope(r)
        value, slope = value - u * (r - kink.knot), slope - u
    return Jet(value, slope, curvature)
