"""Fits that are solved and checked as a stack. Each function gives None for a fit that is to be made by itself."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from lossform.data.arrays import Array, dense, times
from lossform.data.rows import Rows
from lossform.data.survey import FEW_ROWS_A_COLUMN, MAX_INFLATION, is_small
from lossform.data.threads import in_parallel, own_threads
from lossform.engine.members import Member, report_all, stacked
from lossform.engine.problem import Problem
from lossform.reductions.stacks.shared import Shared, solve_shared, suits_shared
from lossform.reductions.stacks.whole import Groups, solve_whole
from lossform.result import Fit
from lossform.solvers.interface import Options
from lossform.terms.stacks import shape_of_terms

STACK_NUMBERS = 150_000  # in the designs of small problems solved together, which then stay in the cache
SHARED_NUMBERS = 12_000_000  # residuals of tall problems solved together
FEW_ROWS = 4000  # up to which many fits with kinks take all rows; a smooth loss may have more
SMOOTH_WORK, OPEN_SCALE_WORK = 1.5e5, 4e5  # n·(p + 10), up to which Newton steps on all rows measure faster
PADDING = 1.25  # the longest group in a stack, over the shortest
LEAST_SHARED = 4  # fits, for which shared passes repay a less refined method


STACKS_AT_ONCE = 16  # shared among the threads, between two updates of a progress bar
WHOLE = "direct: all rows at once, since they are few"
SHARED = "rows: most are folded into sums, in passes that other fits share"


def takes_all_rows(member: Member, few: int = 0) -> bool:
    """Whether a stack should, or had better fold most of them."""
    rows, loss = member.problem.rows, member.loss
    limit = OPEN_SCALE_WORK if member.problem.declared.loss.needs_scale else SMOOTH_WORK
    is_smooth = loss.is_sum and not loss.has_kinks
    return is_small(rows) or rows.n <= few or (is_smooth and rows.n * (rows.p + 10) <= limit)


def fit_small(problem: Problem, options: Options) -> Fit | None:
    """One small fit, as a stack of one: it needs no sample and no threads."""
    rows = problem.rows
    if rows.n <= rows.p or not (is_small(rows) or rows.n * (rows.p + 10) <= OPEN_SCALE_WORK):
        return None
    member = Member.of(problem, options)
    if member is None or not takes_all_rows(member):
        return None
    block = rows.whole
    return _fit_whole([member], dense(block.X)[None], block.y[None], block.weights[None], [rows.n], options)[0]


def fit_groups(problem: Problem, rows: Rows, members: Sequence[Array], options: Options) -> Iterator[tuple[int, Fit]]:
    """One model on groups of the rows, each given by their numbers. Yields those that succeed, with their places."""
    if (member := Member.of(problem, options)) is None:
        return
    sizes = np.array(list(map(len, members)))
    limit = max(FEW_ROWS, FEW_ROWS_A_COLUMN * rows.p)
    order, numbers = sizes.argsort(kind="stable"), np.concatenate(members)
    order, firsts = order[(sizes[order] > rows.p) & (sizes[order] <= limit)], sizes.cumsum() - sizes

    def fit_stack(chosen: Array) -> list[Fit | None]:
        places = np.arange(sizes[chosen].max())
        is_present = places < sizes[chosen, None]
        index = numbers[firsts[chosen, None] + np.where(is_present, places, 0)]
        block = rows.block(index.ravel())
        w = np.where(is_present, block.weights.reshape(index.shape), 0.0)
        X = dense(block.X).reshape(*index.shape, rows.p)
        return _fit_whole([member], X, block.y.reshape(index.shape), w, sizes[chosen].tolist(), options)

    stacks = list(_alike_in_size(order, sizes[order], rows.p + 1))
    with own_threads(rows.p):
        for first in range(0, len(stacks), STACKS_AT_ONCE):
            some = stacks[first : first + STACKS_AT_ONCE]
            fits = [fit_stack(one) for one in some] if member.regulariser.compiled else in_parallel(fit_stack, some)
            for chosen, found in zip(some, fits, strict=True):
                yield from ((i, fit) for i, fit in zip(chosen.tolist(), found, strict=True) if fit is not None)


def _alike_in_size(order: Array, sizes: Array, d: int) -> Iterator[Array]:
    first = 0
    while first < len(order):
        room = max(STACK_NUMBERS // (d * sizes[first]), 1)
        last = min(first + room, sizes.searchsorted(max(PADDING * sizes[first], sizes[first] + 10), "right"))
        yield order[first:last]
        first = last


@np.errstate(all="ignore")
def fit_together(
    problems: Sequence[Problem], options: Options, anchor: Callable[[int], Array], weights: Array | None = None
) -> list[Fit | None]:
    """Models on the same data; or one model under each line of `weights`. `anchor(i)` gives a θ near to fit i's."""
    count = len(problems) if weights is None else len(weights)
    fits: list[Fit | None] = [None] * count
    members = [Member.of(problem, options) if problem.data is problems[0].data else None for problem in problems]
    kinds = defaultdict(list)
    for i in range(count):
        if (member := members[i if weights is None else 0]) is not None:
            shape = shape_of_terms(member.loss, member.regulariser.program)
            kinds[shape, member.problem.declared.loss.needs_scale, member.may_centre].append(i)
    rows = problems[0].rows
    with own_threads(rows.p):
        for numbers in kinds.values():
            alike = [member for i in (numbers if weights is None else [0]) if (member := members[i])]
            if takes_all_rows(alike[0], FEW_ROWS) and rows.n > rows.p:
                method, size = partial(_whole_together, options=options), STACK_NUMBERS // (rows.n * (rows.p + 1))
            elif len(numbers) >= LEAST_SHARED and _suits_shared(alike[0], options):
                size = SHARED_NUMBERS // rows.n
                start = None if alike[0].loss.is_quadratic else anchor(numbers[len(numbers) // 2])
                method = partial(_shared_together, theta=start, options=options)
            else:
                continue
            for part in np.array_split(np.arange(len(numbers)), min(-(-len(numbers) // max(size, 1)), len(numbers))):
                chosen = [numbers[j] for j in part]
                found = method([alike[j] for j in part], None) if weights is None else method(alike, weights[chosen])
                for i, fit in zip(chosen, found, strict=True):
                    fits[i] = fit
    return fits


def _suits_shared(member: Member, options: Options) -> bool:
    problem = member.problem
    if not (options.reduce and suits_shared(member.loss) and member.may_centre) or problem.declared.loss.needs_scale:
        return False
    return not problem.survey.shape.null.size and problem.survey.shape.inflation < MAX_INFLATION


def _whole_together(members: list[Member], weights: Array | None, options: Options) -> list[Fit | None]:
    block = members[0].problem.rows.whole
    w = np.tile(block.weights, (len(members), 1)) if weights is None else weights
    X, y = np.broadcast_to(dense(block.X), (len(w), *block.X.shape)), np.broadcast_to(block.y, w.shape)
    return _fit_whole(members, X, y, w, [w.shape[1]] * len(w), options)


@np.errstate(all="ignore")
def _fit_whole(
    members: list[Member], X: Array, y: Array, w: Array, sizes: list[int], options: Options
) -> list[Fit | None]:
    """One member may stand for all. Each problem's rows beyond its size are padding."""
    fits: list[Fit | None] = [None] * len(y)
    declared = members[0].problem.declared
    groups = Groups.of(X, y, w, declared.m.has_intercept, members[0].may_centre)
    T, is_sound = groups.whitening(declared.m.has_intercept)
    stack, sound = stacked(members, T, w.sum(axis=1, keepdims=True)), np.flatnonzero(is_sound)
    if len(sound) < len(y):
        stack, groups = stack.take(sound), groups.take(sound)
    for solved in solve_whole(stack, groups, declared.loss.needs_scale, options) if len(sound) else ():
        numbers = sound[solved.numbers]
        if not w.all():  # the rows of weight 0 were left out
            predictions = times(X[numbers], solved.theta[:, 1:]) + solved.theta[:, :1]
            solved = solved._replace(residuals=np.where(w[numbers] > 0, solved.residuals, y[numbers] - predictions))
        report_all(members, solved._replace(numbers=numbers), sizes, WHOLE, options.tol, fits)
    return fits


def _shared_together(
    members: list[Member], weights: Array | None, theta: Array | None, options: Options
) -> list[Fit | None]:
    problem = members[0].problem
    survey, count = (
        problem.survey if weights is None else problem.numbered.survey,
        len(members if weights is None else weights),
    )
    totals = np.full((count, 1), survey.rows.weight) if weights is None else weights.sum(axis=1, keepdims=True)
    fits: list[Fit | None] = [None] * count
    stack = stacked(members, np.tile(survey.shape.whiten, (count, 1, 1)), totals)
    start = np.zeros(problem.rows.p + 1)
    start[0] = survey.levels.middle if problem.m.has_intercept else 0.0
    for solved in solve_shared(
        stack, Shared(survey, weights), start if theta is None else survey.from_user(theta), options
    ):
        report_all(members, solved, [survey.rows.n] * count, SHARED, options.tol, fits)
    return fits
