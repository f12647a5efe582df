"""What a route yields, and the loop that has each such candidate certified."""

from collections.abc import Iterator
from typing import NamedTuple

from lossform.certificate.optimality import Certificate, certify
from lossform.certificate.witness import RowDuals, Solution
from lossform.data.arrays import Array
from lossform.result import Effort
from lossform.terms.program import NONE
from lossform.terms.row_loss import RowLoss


class Hessian(NamedTuple):
    """The mean Hessian of one loss on one data set, in the coordinates of one basis."""

    matrix: Array
    basis: Array
    loss: RowLoss


class Start(NamedTuple):
    """Where a fit may begin: at the user's θ of a similar one."""

    theta: Array
    hessian: Hessian | None = None  # only for the same data
    duals: RowDuals = RowDuals()  # likewise


class Candidate(NamedTuple):
    solution: Solution
    effort: Effort
    unidentified: Array = NONE  # columns
    is_finished: bool = True  # False if a search for integers was cut short
    hessian: Hessian | None = None

    @property
    def has_integers(self) -> bool:
        return len(self.solution.regulariser.program.integer) > 0


def first_certified(candidates: Iterator[Candidate], tol: float) -> tuple[Candidate, Certificate] | None:
    """The first that passes; else the most feasible, and of feasible ones the lowest. None if there is none."""
    best = None
    for candidate in candidates:
        certificate = certify(candidate.solution, tol)
        if certificate.passed or candidate.has_integers:
            return candidate, certificate
        if best is None or _rank(certificate) <= _rank(best[1]):
            best = candidate, certificate
    return best


def _rank(certificate: Certificate) -> tuple[float, float, float]:
    """Objectives that agree to the tolerance are told apart by their gaps."""
    objective = float(f"{certificate.objective:.7g}")
    return max(certificate.violation, certificate.tol), objective, certificate.gap
