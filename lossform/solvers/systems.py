"""The choice between dense and sparse normal equations."""

from lossform.solvers.augmented import AugmentedSystem
from lossform.solvers.normal import DenseSystem, System
from lossform.solvers.sparse_normal import SparseSystem
from lossform.terms.program import Program


def system_of(program: Program) -> System:
    if program.is_dense:
        return DenseSystem(program.P, program.A)
    normal = SparseSystem(program.P, program.A)
    return AugmentedSystem.of(program, normal) or normal
