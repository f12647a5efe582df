"""The choice of a route, made once, from the problem's structure."""

import logging
from collections.abc import Iterator

from lossform.data.survey import is_small
from lossform.engine.problem import Problem
from lossform.errors import InputError
from lossform.reductions.candidate import Candidate, Start
from lossform.reductions.columns import column_candidates, suits_columns
from lossform.reductions.dense import dense_candidates
from lossform.reductions.row_space import row_space_candidates, suits_row_space
from lossform.result import Effort
from lossform.solvers.interface import Options

WIDE = 150  # columns, below which a fit to all of them costs less than a second fit to some

logger = logging.getLogger("lossform")


def candidates(problem: Problem, options: Options, start: Start | None) -> Iterator[Candidate]:
    """Each point that the route thinks may be the solution. It goes on for as long as the caller asks."""
    terms, declared, rows = problem.terms, problem.declared, problem.rows
    if rows.lazy:
        declared.require_alike("Dask data is fitted a partition at a time")
        if not options.reduce:
            raise InputError("reduce=False needs all the rows at once. Leave it on, or call compute() on the data.")
    is_wide = rows.p > WIDE and options.reduce and not rows.lazy and problem.has_terms

    if is_wide and suits_columns(terms, declared.m):
        effort = _begin("columns: a working set of them, since most coefficients are 0")
        return column_candidates(terms, declared, problem.data.centred, options, effort, start)
    if is_wide and suits_row_space(terms, declared.m):
        effort = _begin("row space: one coefficient for each row, since the columns are many more")
        return row_space_candidates(terms, declared, problem.data.centred, options, effort)
    if culprit := declared.coupling_term():
        effort = _begin(f"direct: all rows at once, since {culprit} does not treat each row by itself")
    elif not options.reduce or (is_small(rows) and not rows.lazy):
        effort = _begin(f"direct: all rows at once, since {'they are few' if options.reduce else 'reduce=False'}")
    else:
        effort = _begin("rows: most are folded into sums, and a working set is solved exactly")
    return dense_candidates(declared, problem.survey, options, effort, start)


def _begin(route: str) -> Effort:
    logger.info("route %s", route)
    return Effort(route=route)
