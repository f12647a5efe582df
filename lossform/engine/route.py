"""The choice of a route, made once, from the problem's structure."""

import logging
from collections.abc import Iterator

import cvxpy as cp
from scipy import sparse

from lossform.compiler.assembly import has_smooth_costs
from lossform.data.survey import MAX_INFLATION, Survey, is_small
from lossform.data.threads import own_threads
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.reductions.candidate import Candidate, Start
from lossform.reductions.columns import column_candidates, suits_columns
from lossform.reductions.dense import dense_candidates, require_columns
from lossform.reductions.direct import direct_candidates
from lossform.reductions.row_space import row_space_candidates, suits_row_space
from lossform.result import Effort
from lossform.solvers.interface import Options
from lossform.terms.constraints import Limit
from lossform.terms.declaration import Declaration

WIDE = 150  # columns, below which a fit to all of them costs less than a second fit to some
MANY_COLUMNS = 2000  # above which one dense factorisation takes a good part of a second
FEW_ENTRIES = 10_000  # of X, up to which a cone for each row takes under a second
NEWTON_ENTRIES = 500_000  # of X, up to which Newton steps on all rows cost less than cones on a working set
SPARSE_ROWS = 200  # for each column, above which sparse data gains more from folding its rows

ROWS = "rows: most are folded into sums, and a working set is solved exactly"
logger = logging.getLogger("lossform")


def candidates(problem: Problem, options: Options, start: Start | None) -> Iterator[Candidate]:
    """Each point that the route thinks may be the solution. It goes on for as long as the caller asks."""
    terms, declared, rows = problem.terms, problem.declared, problem.rows
    if rows.lazy:
        declared.require_alike("Dask data is fitted a partition at a time", allow_constants=False)
        if not options.reduce:
            raise InputError("reduce=False needs all the rows at once. Leave it on, or call compute() on the data.")
    is_wide = rows.p > WIDE and options.reduce and not rows.lazy and problem.has_terms

    if is_wide and suits_columns(terms, declared.m):
        effort = _begin("columns: a working set of them, since most coefficients are 0")
        return column_candidates(terms, declared, problem.data.centred, options, effort, start)
    if is_wide and suits_row_space(terms, declared.m):
        effort = _begin("row space: one coefficient for each row, since the columns are many more")
        return row_space_candidates(terms, declared, problem.data.centred, options, effort)
    if declared.row_loss is None and options.reduce:
        tagged = problem.tagged()
        if tagged and not _reason_for_one_program(tagged):
            return _rows_then_direct(tagged, problem, options, start)
    if reason := _reason_for_one_program(problem):
        return _direct(problem, options, _begin(f"direct: one program of all rows, since {reason}"), start)
    if options.is_native and _suits_newton(problem):
        return _direct_then_whitened(problem, options, start)
    return _whitened(problem, options, start)


def _whitened(problem: Problem, options: Options, start: Start | None) -> Iterator[Candidate]:
    if not options.reduce or (is_small(problem.rows) and not problem.rows.lazy):
        effort = _begin(f"direct: all rows at once, since {'they are few' if options.reduce else 'reduce=False'}")
    else:
        effort = _begin(ROWS)
    return dense_candidates(problem.declared, problem.survey, options, effort, start)


def _suits_newton(problem: Problem) -> bool:
    """Whether it has a smooth penalty, such as a power or an entropy, which the whitened route would put in cones."""
    rows, trees = problem.rows, [tree for _, tree in problem.declared.trees]
    constraints = [tree for tree in trees if isinstance(tree, cp.Constraint)]
    costs = [tree for tree in trees if not (isinstance(tree, cp.Constraint) or tree.is_qpwa())]
    if not costs or rows.lazy or rows.n != problem.m.n or rows.n * rows.p > NEWTON_ENTRIES:
        return False
    return has_smooth_costs(costs, constraints)


def _direct_then_whitened(problem: Problem, options: Options, start: Start | None) -> Iterator[Candidate]:
    effort = _begin("direct: one program of all rows, since a penalty is smooth")
    with own_threads(0):
        yield from direct_candidates(problem.declared, problem.survey, options, effort, start, is_dense=True)
    if not options.expired:
        yield from _whitened(problem, options, start)


def _reason_for_one_program(problem: Problem) -> str | None:
    rows = problem.rows
    if rows.lazy or rows.n != problem.m.n:  # a sample of the rows has no symbols of its own
        return None
    if rows.p > WIDE and sparse.issparse(rows.X) and (rows.n < SPARSE_ROWS * rows.p or rows.p > MANY_COLUMNS):
        return "X is sparse, with many columns"
    if rows.p > max(WIDE, 2 * rows.n):
        return "the columns are many more than the rows"
    if _has_many_constraints(problem.declared):
        return "the constraints are many"
    culprit = problem.declared.coupling_term()
    return culprit and f"{culprit} is not one function of each residual"


def _has_many_constraints(declared: Declaration) -> bool:
    """Then they shape the problem as much as the data does, and whitening the data alone would distort them."""
    forms = [rule.form for rule in declared.rules if not rule.bounds]
    count = sum(form.A.shape[0] if isinstance(form, Limit) else form.size for form in forms)
    return count > max(WIDE, 4 * declared.m.p, declared.m.n / 10)


def _rows_then_direct(tagged: Problem, problem: Problem, options: Options, start: Start | None) -> Iterator[Candidate]:
    """Only the direct route can reach the edge of a loss's domain, or prove such a loss unbounded."""
    yield from dense_candidates(tagged.declared, tagged.survey, options, _begin(ROWS), start)
    if not (options.expired or problem.declared.has_exponential_loss):
        yield from _direct(
            problem, options, _begin("direct: one program of all rows, since folding them failed"), start
        )


def _direct(problem: Problem, options: Options, effort: Effort, start: Start | None) -> Iterator[Candidate]:
    """Diagonal scaling cannot cope with columns that are nearly dependent, so whitening follows where it can."""
    rows, declared, last = problem.rows, problem.declared, None
    is_dense = rows.p <= WIDE or (not sparse.issparse(rows.X) and rows.p <= rows.n)
    if is_dense:
        require_columns(rows.p, "Use fewer columns, or give X as a sparse matrix if most of it is 0.")
    data = problem.survey if rows.p <= WIDE else problem.data.centred
    needs_whitening = isinstance(data, Survey) and (data.shape.null.size or data.shape.inflation > MAX_INFLATION)
    if not (needs_whitening and is_small(rows)) or _has_many_constraints(declared):
        with own_threads(0):  # its dense blocks are too small to share among threads
            for candidate in direct_candidates(declared, data, options, effort, start, is_dense):
                last = candidate
                yield candidate
    if (effort.passes and rows.p > MANY_COLUMNS) or options.expired:
        return
    if last is not None and last.solution.regulariser.smooth:  # whitening would need a cone for each of its rows
        if declared.has_exponential_loss and not (last.is_finished and needs_whitening):
            return  # in cones, a point far along a loss that only falls would pass for its minimum
        if not last.is_finished:  # an empty domain raises here
            domain, plain = declared.constraints_alone(), Options(deadline=options.deadline)
            next(dense_candidates(domain, problem.survey, plain, Effort()), None)
        elif not (needs_whitening or rows.n * rows.p < FEW_ENTRIES):
            return
    yield from dense_candidates(declared, problem.survey, options, effort, start)


def _begin(route: str) -> Effort:
    logger.info("route %s", route)
    return Effort(route=route)
