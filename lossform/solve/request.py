"""What a backend is asked, and what it answers."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from lossform.data.arrays import Array
from lossform.solve.kkt import Yardstick, errors
from lossform.terms.program import Program


class Settings(NamedTuple):
    """How to solve: the options of `Model.fit`."""

    solver: str = "auto"
    reduce: bool = True
    tol: float = 1e-7
    deadline: float = np.inf  # by perf_counter
    options: Mapping[str, Any] = {}
    rough: bool = False  # only a starting point is wanted

    @property
    def seconds_left(self) -> float:
        return self.deadline - perf_counter()

    @property
    def is_native(self) -> bool:
        return self.solver in ("auto", "native")


class Request(NamedTuple):
    """A program scaled so that its solution, its residuals and its gradient are about 1."""

    program: Program
    u: Array  # the duals to start from, with z = 0
    yardstick: Yardstick
    settings: Settings
    far: float = 1e8  # a step this long counts as unbounded

    def error(self, z: Array, u: Array) -> float:
        found = errors(self.program.centred(z), u, self.yardstick.size)
        return found.worst(self.yardstick.size, self.yardstick.forces(self.program, found.u))


class Answer(NamedTuple):
    """`z` is None if the backend has no point to offer. `status` is in CVXPY's words."""

    z: Array | None
    u: Array
    status: str
    iterations: int = 0
    error: float = np.inf  # as lossform measures it; a backend leaves this alone
    build_seconds: float = 0.0  # spent before the solver itself started


class Unsupported(Exception):
    """The backend cannot take this kind of program."""
