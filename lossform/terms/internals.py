"""Every name that lossform takes from inside CVXPY. These are not documented, so a test holds each one in place."""

from typing import Any, NamedTuple

import cvxpy as cp
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import MulExpression
from cvxpy.atoms.affine.broadcast_to import broadcast_to
from cvxpy.atoms.elementwise.elementwise import Elementwise
from cvxpy.atoms.elementwise.huber import HuberAtom
from cvxpy.atoms.elementwise.power import Power, PowerApprox
from cvxpy.atoms.pnorm import Pnorm, PnormApprox
from cvxpy.atoms.quad_form import QuadForm
from cvxpy.constraints import Equality, Inequality, NonPos, Zero
from cvxpy.lin_ops.lin_utils import ID_COUNTER
from cvxpy.reductions.solvers.conic_solvers.scs_conif import SCS
from cvxpy.transforms.partial_optimize import PartialProblem

__all__ = [
    "AffAtom", "Elementwise", "Equality", "HuberAtom", "Inequality", "MulExpression", "NonPos", "PartialProblem",
    "Pnorm", "PnormApprox", "Power", "PowerApprox", "QuadForm", "Zero", "broadcast_to",
]  # fmt: skip


def kind_of(node: Any) -> str:
    """The name of an atom's class, the same for its exact and its approximate form."""
    return type(node).__name__.removesuffix("Approx")


def set_unchecked(variable: cp.Variable, value: Any) -> None:
    """Give it a value, even one that its attributes forbid."""
    variable.save_value(value)


def last_id() -> int:
    return ID_COUNTER.count


def skip_ids(last: int) -> None:
    """A pickled variable keeps its id, so this process must not give that id to another."""
    ID_COUNTER.count = max(ID_COUNTER.count, last + 1)


class _IntegerLayout(SCS):
    """Not a solver: it asks CVXPY for SCS's layout of the cones, with integer variables allowed."""

    MIP_CAPABLE = True
    MI_SUPPORTED_CONSTRAINTS = SCS.SUPPORTED_CONSTRAINTS

    def name(self) -> str:
        return "LOSSFORM"


class ConeData(NamedTuple):
    """A problem as SCS takes it."""

    data: dict[str, Any]
    constant: float
    first_column: int  # of the variable that was asked for
    boolean: Any  # columns
    integer: Any


def cone_data(problem: cp.Problem, variable: cp.Variable, is_discrete: bool) -> ConeData:
    data, _, inverse = problem.get_problem_data(_IntegerLayout() if is_discrete else "SCS")
    compiled = data["param_prob"]
    boolean, integer = (compiled.x.boolean_idx, compiled.x.integer_idx) if is_discrete else ([], [])
    return ConeData(data, float(inverse[-1]["offset"]), compiled.var_id_to_col[variable.id], boolean, integer)
