"""The conditions on the penalties and constraints, in their standard form and as the user wrote them."""

from typing import NamedTuple

import numpy as np

from lossform.certificate.complementarity import cone_errors, cone_gaps, duality_gaps, subgradient_errors
from lossform.certificate.rounding import ResidualErrors, noticeable_changes, row_rounding
from lossform.certificate.stationarity import Terms
from lossform.compiler.regulariser import Regulariser
from lossform.data.arrays import EPS, TINY, Array
from lossform.terms.cones import infeasibility
from lossform.terms.program import Program


class Sums(NamedTuple):
    gradient: Array  # Px + c − Aᵀu
    own: Array  # |P||x| + |c|: the terms of each variable that belong to no row
    terms: list[Terms]
    subgradient: float  # the worst error of a dual
    duality_gap: float
    violation: float
    resolution: float = 0.0  # Σ|u|·δ: the change in the cost that rounding in its rows can make


def add_up(regulariser: Regulariser, x: Array, u: Array, errors: ResidualErrors) -> Sums:
    program, tol = regulariser.program, errors.tol
    r = program.b - program.A @ x
    scale = program.by_cone(np.abs(program.b) + abs(program.A) @ np.abs(x))
    delta = row_rounding(program.A) * scale
    if regulariser.has_loss:
        typical = program.by_cone(abs(program.A) @ _noticeable(regulariser, x, errors))
        delta = np.minimum(delta, np.sqrt(tol) * typical + tol * program.by_cone(np.abs(program.b)))
        scale = np.minimum(scale, typical + delta / tol)
    violation = ((infeasibility(program, r) - delta) / (scale + TINY)).max(initial=0.0)

    if regulariser.compiled:
        violation = max(violation, regulariser.compiled.violation(x))
    steepest = np.maximum(program.largest_slopes(), np.abs(program.c).max())
    zero = float(steepest @ delta) if regulariser.has_loss and errors.is_exact else 0.0
    if not (u.any() or regulariser.may_fall) and regulariser.value(x) <= zero:  # a cost of 0 needs no duals to show it
        return Sums(0 * x, 0 * x, [Terms(program.A, u, u)], 0.0, 0.0, violation)

    dual_errors = subgradient_errors(program.slopes, np.where(program.in_cone(), 0.0, r), u, delta, scale)
    duality_gap = duality_gaps(program.slopes(r), u, dual_errors * scale).sum() if dual_errors.any() else 0.0
    subgradient = dual_errors.max(initial=0.0)
    own, least = np.abs(program.c) + abs(program.P) @ np.abs(x), 0 * u
    if program.cones:
        sizes = program.by_cone(np.abs(u))
        sizes = np.maximum(sizes, _least_cone_duals(program, sizes, scale, tol))
        own[regulariser.d :] += (np.where(program.in_cone(), sizes, 0.0) @ abs(program.A))[regulariser.d :]
        in_cones = max(cone_errors(g, r[g.rows], u[g.rows], scale[g.rows], sizes[g.rows]).max() for g in program.cones)
        # A power's cone compares its argument with the scale that was chosen for it, which magnifies its errors.
        subgradient = max(subgradient, max(in_cones, EPS) * regulariser.magnification(x))
        duality_gap += sum(cone_gaps(g, r[g.rows], u[g.rows]).sum() for g in program.cones)
        least = np.where(program.in_cone(), np.sqrt(tol) * program.by_cone(np.abs(u)), 0.0)
        u = _aligned(program, r, u, np.sqrt(tol) * scale)
    if regulariser.compiled:
        duality_gap += regulariser.compiled.understatement(x)
    gradient = program.P @ x + program.c - u @ program.A
    terms = [Terms(program.A, program.by_cone(np.abs(u)), np.abs(u) + least)]  # a cone's duals are rounded together
    for term in regulariser.smooth:  # these need no duals: their slopes are known, to the rounding of their rows
        _, slopes, curvatures, _ = term.expansion(x)
        slope_errors = row_rounding(term.A) * (np.abs(term.b) + abs(term.A) @ np.abs(x))
        slope_errors *= np.pad(curvatures, (0, len(slope_errors) - len(curvatures)))
        sizes = np.abs(slopes)
        gradient -= slopes @ term.A
        terms.append(Terms(term.A, sizes, sizes + slope_errors / tol))
    priced = np.minimum(program.by_cone(np.abs(u)), steepest)
    resolution = float(priced @ delta) if regulariser.has_loss else 0.0
    return Sums(gradient, own, terms, subgradient, duality_gap, violation, resolution)


def _noticeable(regulariser: Regulariser, x: Array, errors: ResidualErrors) -> Array:
    """The change in each variable that moves a prediction by a typical residual; its own size, if it moves none.

    The loss's rows are measured against that, as a fast form's are, so that an offset in y excuses nothing.
    """
    d, changes = regulariser.d, np.abs(x)
    changes[:d] = noticeable_changes(regulariser.data, errors, otherwise=changes[:d])
    return changes


def _aligned(program: Program, r: Array, u: Array, least: Array) -> Array:
    """Away from its apex, a norm cone has one direction for its dual. Each entry is set to that, however small."""
    u = u.copy()
    for group in (group for group in program.cones if group.kind == "soc"):
        heads, tails = group.rows[:, :1], group.rows[:, 1:]
        norms = np.linalg.norm(r[tails], axis=1, keepdims=True)
        u[tails] = np.where(norms > least[heads], -u[heads] * r[tails] / norms, u[tails])
    return u


def _least_cone_duals(program: Program, sizes: Array, scale: Array, tol: float) -> Array:
    """CVXPY chains cones through variables of its own, and a light link has no digits of its own to give.
    So in those variables, a cone counts as at least √tol of the heaviest, both in its dual and in dual × residual."""
    in_cone = program.in_cone()
    heaviest = np.minimum(sizes[in_cone].max(), (sizes * scale)[in_cone].max() / (scale + TINY))
    return np.where(in_cone, np.sqrt(tol) * heaviest, 0.0)
