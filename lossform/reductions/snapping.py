"""Making zeros, bounds and ties exact. The certificate comes afterwards, so a wrong guess here cannot pass."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lossform.data.arrays import Array, nonzeros
from lossform.terms.program import Program

VANISHED = 1e-10  # of its expected size, below which a variable is 0 if its whole row or cone is
HELD = 1e-7  # of its expected size, by which a variable may move if its row's dual holds it
ROUNDED = 1e-14  # of a bound, by which a variable may move onto it in any case
LONGEST_CHAIN = 30  # a longer run of ties with factors is exact only to rounding


class Snapper:
    def __init__(self, program: Program, d: int) -> None:
        """Only the first d variables are put on their bounds, or tied to each other."""
        self.program, self.pattern = program, (program.A != 0).astype(float)
        row, column, entries = nonzeros(program.A)
        counts, outside = (np.bincount(index, minlength=len(program.b)) for index in (row, row[column >= d]))
        plain = (outside == 0) & ~program.in_cone()
        is_single, is_pair = plain & (counts == 1), plain & (counts == 2) & (program.b == 0)
        self.rows, self.columns, self.factors = (values[is_single[row]] for values in (row, column, entries))
        self.targets = program.b[self.rows] / self.factors + 0.0
        self.pairs = np.flatnonzero(is_pair)
        self.ends, self.gains = (values[is_pair[row]].reshape(-1, 2) for values in (column, entries))
        self.homogeneous = ~is_single & (program.by_cone(np.abs(program.b)) == 0)

    def snap(self, x: Array, held: Array, sizes: Array) -> None:
        """`held` marks the rows that their duals put on a kink or a bound; `sizes` are x's expected ones."""
        program, columns, targets = self.program, self.columns, self.targets
        if self.homogeneous.any():
            large = program.by_cone(self.pattern @ (np.abs(x) > VANISHED * sizes))
            vanished = self.homogeneous & (large == 0) & (held | (program.largest_slopes() == 0))
            x[vanished @ self.pattern > 0] = 0.0
        allowed = np.where(held[self.rows], HELD * sizes[columns], 0.0) + ROUNDED * np.abs(targets)
        close = np.abs(x[columns] - targets) <= allowed
        x[columns[close]] = targets[close]
        if len(self.pairs):
            errors = sizes * np.linspace(1, 1.001, len(sizes))  # no two alike, so that one of each pair leads
            errors[columns[close]] = 0.0
            self._fuse(x, held, errors)
        broken = self._breaks(self.rows, (targets - x[columns]) * self.factors)
        x[columns[broken]] = targets[broken]

    def _breaks(self, rows: Array, r: Array) -> Array:
        """Whether each of these rows is a constraint that its residual breaks."""
        is_hard = self.program.smoothing[rows] == 0
        return is_hard & (r != 0) & np.isinf(np.where(r > 0, self.program.hi[rows], self.program.lo[rows]))

    def _fuse(self, x: Array, held: Array, errors: Array) -> None:
        """Where rows tie variables, as in an ordering, the one of each run with the least error sets the others."""
        r = -(self.gains * x[self.ends]).sum(axis=1)
        is_close = np.abs(r) <= HELD * (np.abs(self.gains) * errors[self.ends]).max(axis=1)
        tied = (held[self.pairs] | self._breaks(self.pairs, r)) & is_close
        is_plain = (self.gains[:, 0] == -self.gains[:, 1]) & (len(r) > LONGEST_CHAIN)  # a few need no graph
        if (tied & is_plain).any():
            first, second = self.ends[tied & is_plain].T
            links = sparse.csr_array((np.ones(len(first)), (first, second)), shape=(len(x), len(x)))
            count, run = connected_components(links, directed=False)
            leader, order = np.empty(count, dtype=np.intp), np.argsort(-errors)
            leader[run[order]] = order  # the last to be written has the least error
            x[:] = np.where(errors > 0, x[leader[run]], x)
        ends, gains = self.ends[tied & ~is_plain], self.gains[tied & ~is_plain]
        for _ in range(min(len(ends), LONGEST_CHAIN)):  # the others pass it on, one link at a time
            if (errors[ends[:, 0]] == errors[ends[:, 1]]).all():
                return
            for source, target in ((0, 1), (1, 0)):
                i, j = ends[:, source], ends[:, target]
                leads = errors[i] < errors[j]
                x[j[leads]] = x[i[leads]] * (-gains[leads, source] / gains[leads, target])
                errors[j[leads]] = errors[i[leads]]
