"""Making zeros and bounds exact. The check comes afterwards, so a wrong guess here cannot pass."""

import numpy as np

from lossform.data.arrays import Array, dense
from lossform.terms.program import Program


class Snapper:
    def __init__(self, program: Program, d: int) -> None:
        """Only the first d variables are put on their bounds."""
        self.program, self.pattern = program, (program.A != 0).astype(float)
        counts = self.pattern.sum(axis=1)
        columns = (self.pattern @ np.arange(self.pattern.shape[1])).astype(np.intp)
        single = (counts == 1) & (columns < d) & ~program.in_cone()
        self.rows, self.columns = np.flatnonzero(single), columns[single]
        self.factors = program.A.sum(axis=1)[single]
        self.targets = program.b[single] / self.factors + 0.0
        self.pairs = np.flatnonzero(
            (counts == 2) & (self.pattern[:, :d].sum(axis=1) == 2) & (program.b == 0) & ~program.in_cone()
        )
        if len(self.pairs):
            A = dense(program.A[self.pairs])
            self.ends, self.gains = A.nonzero()[1].reshape(-1, 2), A[A != 0].reshape(-1, 2)
        self.homogeneous = ~single & (program.by_cone(np.abs(program.b)) == 0)

    def snap(self, x: Array, held: Array, reach: Array) -> None:
        """`held` marks the rows that their duals put on a kink or a bound; `reach` is x's expected size."""
        program, columns, targets = self.program, self.columns, self.targets
        if self.homogeneous.any():  # a row, or a cone, all of whose variables are next to 0
            large = program.by_cone(self.pattern @ (np.abs(x) > 1e-10 * reach))
            vanished = self.homogeneous & (large == 0) & (held | (program.heights() == 0))
            x[vanished @ self.pattern > 0] = 0.0
        close = np.abs(x[columns] - targets) <= held[self.rows] * 1e-7 * reach[columns] + 1e-14 * np.abs(targets)
        x[columns[close]] = targets[close]
        if len(self.pairs):
            trust = reach * np.linspace(1, 1.001, len(reach))  # no two alike, so that one of each pair leads
            trust[columns[close]] = 0.0
            self._fuse(x, held, trust)
        r = (targets - x[columns]) * self.factors
        broken = (np.where(r > 0, program.hi[self.rows], -program.lo[self.rows]) == np.inf) & (r != 0)
        x[columns[broken]] = targets[broken]

    def _fuse(self, x: Array, held: Array, error: Array) -> None:
        """Where a row ties two variables, as in an ordering, the one with the smaller error sets the other."""
        hi, lo = self.program.hi[self.pairs], self.program.lo[self.pairs]
        for _ in self.pairs:
            r = -(self.gains * x[self.ends]).sum(axis=1)
            tied = (held[self.pairs] | (np.where(r > 0, hi, -lo) == np.inf)) & (
                np.abs(r) <= 1e-7 * (np.abs(self.gains) * error[self.ends]).max(axis=1)
            )
            moved = False
            for source, target in ((0, 1), (1, 0)):
                i, j = self.ends[:, source], self.ends[:, target]
                if (go := tied & (error[i] < error[j])).any():
                    x[j[go]], error[j[go]] = (
                        x[i[go]] * (-self.gains[go, source] / self.gains[go, target]),
                        error[i[go]],
                    )
                    moved = True
            if not moved:
                return
