"""What a solver is asked, and what it answers."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.solvers.kkt import Normalisers, kkt_residuals
from lossform.solvers.normal import System
from lossform.terms.program import Program

UNBOUNDED_STEP = 1e8  # in a program whose solution should be about 1


class Options(NamedTuple):
    """How to solve: the options of `Model.fit`."""

    solver: str = "auto"
    reduce: bool = True
    tol: float = 1e-7
    deadline: float = np.inf  # by perf_counter
    solver_options: Mapping[str, Any] = {}
    rough: bool = False  # only a starting point is wanted

    @property
    def seconds_left(self) -> float:
        return self.deadline - perf_counter()

    @property
    def expired(self) -> bool:
        return self.seconds_left < 0

    @property
    def is_native(self) -> bool:
        return self.solver in ("auto", "native")


class Request(NamedTuple):
    """A program scaled so that its solution, its residuals and its gradient are about 1."""

    program: Program
    u: Array  # the duals to start from, with z = 0
    normalisers: Normalisers
    options: Options
    longest_step: float = UNBOUNDED_STEP  # a longer one counts as unbounded
    is_cold: bool = False  # whether z = 0 says nothing about which rows are near their breaks

    @classmethod
    def of(cls, program: Program, options: Options) -> "Request":
        """From a cold start, with every error measured against 1."""
        m, k = program.A.shape
        return cls(program, np.zeros(m), Normalisers(np.ones(m), np.ones(k), np.ones(k)), options, is_cold=True)

    def error(self, z: Array, u: Array) -> float:
        program = self.program.centred(z)
        return kkt_residuals(program, u, self.normalisers.residual).worst(program, self.normalisers)


class Answer(NamedTuple):
    """`z` is None if the solver has no point to offer. `status` is in CVXPY's words."""

    z: Array | None
    u: Array
    status: str
    iterations: int = 0
    error: float = np.inf  # as lossform measures it; a solver leaves this alone
    build_seconds: float = 0.0  # spent before the solver itself started
    system: System | None = None  # the normal equations, whose analysis the polish can use again


class Unsupported(Exception):
    """The solver cannot take this kind of program."""
