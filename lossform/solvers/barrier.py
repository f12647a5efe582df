"""The barrier that keeps slacks and their multipliers inside norm cones, {(t, v): ‖v‖ ≤ t}.

An end of a box is such a cone without a v. Steps use the scaling W of Nesterov and Todd, for which W·s = λ.
"""

from typing import Any

import numpy as np

from lossform.data.arrays import TINY, Array
from lossform.terms.program import Program

NEIGHBOURHOOD = 5  # the factor by which a point near the path may miss its μ
NEAREST = 1e-10  # t − ‖v‖ has no digits left much nearer to the surface than this, relatively


class Barrier:
    """Cones of one size: each line of `rows` lists the rows of one, whose slack is s = sign·(u − end)."""

    def __init__(self, rows: Array, sign: float, end: Array, u: Array, mu: float) -> None:
        self.rows, self.sign, self.end = rows, sign, end
        self.is_cone, self.flip = rows.shape[1] > 1, np.where(np.arange(rows.shape[1]), -1.0, 1.0)
        self.s = sign * (u[rows] - end)
        self.lam = mu * self._inverse(self.s)

    def aim(self, mu: float) -> Array:
        """Linearise s∘λ = μ as dλ + W·ds = aim. Returns the aim, and its change if μ were 0."""
        s, lam = self.s, self.lam
        self.least = (NEAREST if self.is_cone else 0.0) * s[:, :1] * lam[:, :1]
        self.fall = np.maximum(mu - self.least, 0.0)
        roots = np.sqrt(_det(s)), np.sqrt(_det(lam))
        self.ratio = roots[1] / roots[0]
        if self.is_cone:
            unit_s, unit_lam = s / roots[0], lam / roots[1]
            self.w = (unit_lam + self.flip * unit_s) / np.sqrt(2 + 2 * _dot(unit_s, unit_lam))
        inverse = self._inverse(s)
        self.aims = np.array([(self.least + self.fall) * inverse - lam, -self.fall * inverse])
        return self.aims

    def scaled(self, M: Array, shift: Any = 0.0, power: float = 1.0) -> Array:
        """(shift + W)^power·M, for one matrix M a cone. W's eigenvalues are ratio·(w₀ ± ‖w₁‖)² and `ratio`."""
        usual = (shift + self.ratio) ** power
        product = usual[..., None] * M
        if self.is_cone:
            norm = _norm(self.w)
            edge = self.w / (norm + TINY)
            edge[:, 0] = 1.0
            for e, stretch in ((edge, 2), (edge * self.flip, -2)):
                extra = ((shift + self.ratio * (self.w[:, :1] + norm) ** stretch) ** power - usual) / 2
                product += (extra * e)[..., None] * (e[:, None] @ M)
        return product

    def direct(self, du: Array) -> None:
        """Take the two directions from those of the duals."""
        self.ds = self.sign * du[:, self.rows]
        self.dlam = self.aims - self.scaled(self.ds.transpose(1, 2, 0)).transpose(2, 0, 1)

    def stays_near(self, shrinks: Array) -> Array:
        """For each shrinking of μ, whether the whole step ends near the path."""
        shrinks = shrinks[:, None, None]
        s, lam = (x + dx[0] + (1 - shrinks) * dx[1] for x, dx in ((self.s, self.ds), (self.lam, self.dlam)))
        target, product, dets = self.least + shrinks * self.fall, _dot(s, lam), (_det(s), _det(lam))
        inside = (s[..., :1] > 0) & (lam[..., :1] > 0) & (np.minimum(*dets) > 0)
        return (
            inside & (product < NEIGHBOURHOOD * target) & (dets[0] * dets[1] > target * product / NEIGHBOURHOOD)
        ).all(axis=(1, 2))

    def room(self) -> float:
        """The longest step back towards the path that stays in the cones."""
        rates = [TINY]
        for x, dx in ((self.s, self.ds[0]), (self.lam, self.dlam[0])):
            root = np.sqrt(_det(x))
            x, dx = x / root, dx / root
            along = _dot(self.flip * x, dx)
            rates.append((_norm(dx - (along + dx[:, :1]) / (x[:, :1] + 1) * x) - along).max())
        return 1 / max(rates)

    def advance(self, mix: Array) -> None:
        self.s, self.lam = self.s + np.tensordot(mix, self.ds, 1), self.lam + np.tensordot(mix, self.dlam, 1)

    def _inverse(self, x: Array) -> Array:
        return self.flip * x / _det(x)


def barriers(program: Program, u: Array, mu: float) -> list[Barrier]:
    """Those of the lower ends, the upper ends and the cones, on the path at this μ for the duals u."""
    found = [Barrier(group.rows, -1.0, np.zeros(group.rows.shape), u, mu) for group in program.cones]
    for sign, end in ((1.0, program.lo), (-1.0, program.hi)):
        if len(rows := np.argwhere(np.isfinite(end) & (program.hi > program.lo))):
            found.append(Barrier(rows, sign, end[rows], u, mu))
    return found


def _dot(x: Array, y: Array) -> Array:
    return (x * y).sum(axis=-1, keepdims=True)


def _norm(x: Array) -> Array:
    return np.sqrt(_dot(x[..., 1:], x[..., 1:]))


def _det(x: Array) -> Array:
    """t² − ‖v‖²."""
    norm = _norm(x)
    return (x[..., :1] - norm) * (x[..., :1] + norm)
