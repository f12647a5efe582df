"""The choice between dense and sparse normal equations."""

from lossform.solvers.normal import DenseSystem, System
from lossform.solvers.sparse_normal import SparseSystem
from lossform.terms.program import Program


def system_of(program: Program) -> System:
    return DenseSystem(program.P, program.A) if program.is_dense else SparseSystem(program.P, program.A)
