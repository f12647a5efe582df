"""Second-order cones in the interior-point method, under the scaling of Nesterov and Todd.

Each line of an array is one cone's vector (t, v). A slack s stands for the rows' residuals, and y = −u.
"""

from typing import NamedTuple

import numpy as np

from lossform.data.arrays import TINY, Array
from lossform.solvers.normal import LowRank

SIDES = np.array([1.0, -1.0])


class ConeScaling(NamedTuple):
    """W, with W·y = W⁻¹·s. Its eigenvalues are η·a and η/a along two axes, and η across them."""

    eta: Array
    a: Array
    axes: Array

    @classmethod
    def of(cls, s: Array, y: Array) -> "ConeScaling":
        s_size, y_size = _size(s), _size(y)
        s, y = s / s_size, y / y_size
        twice_gamma = np.sqrt(2 + 2 * _dot(s, y))
        head, tail = (s[:, :1] + y[:, :1]) / twice_gamma, (s[:, 1:] - y[:, 1:]) / twice_gamma
        length = np.sqrt(_dot(tail, tail))
        axes = np.full((len(s), 2, s.shape[1]), np.sqrt(0.5))
        axes[:, :, 1:] *= SIDES[:, None] * (tail / (length + TINY))[:, None]
        return cls(np.sqrt(s_size / y_size), head + length, axes)

    def times(self, v: Array, power: float) -> Array:
        """Wᵖ·v"""
        along = np.einsum("ijk,ik->ij", self.axes, v) * (self.a ** (power * SIDES) - 1)
        return self.eta**power * (v + np.einsum("ij,ijk->ik", along, self.axes))

    def updates(self, rows: Array) -> LowRank:
        """W⁻² less η⁻²·I."""
        return LowRank(rows, (self.a ** (-2 * SIDES) - 1) / self.eta**2, self.axes)

    def target(self, y: Array, ds: Array, dy: Array, mu: float, trust: float) -> Array:
        """W·(λ \\ (μe − trust·W⁻¹ds ∘ W·dy)), for λ = W·y: the slack that Mehrotra's corrector aims at."""
        lam, a, b = self.times(y, 1), self.times(ds, -1), self.times(dy, 1)
        head, tail = mu - trust * _dot(a, b), -trust * (a[:, :1] * b[:, 1:] + b[:, :1] * a[:, 1:])
        first = (lam[:, :1] * head - _dot(lam[:, 1:], tail)) / _size(lam) ** 2
        return self.times(np.hstack([first, (tail - first * lam[:, 1:]) / lam[:, :1]]), 1)


def interior(v: Array) -> Array:
    """With each head raised until it is well inside its cone."""
    return np.hstack([np.maximum(v[:, :1], 1 + 2 * np.sqrt(_dot(v[:, 1:], v[:, 1:]))), v[:, 1:]])


def longest_step(v: Array, dv: Array) -> float:
    """That keeps v + step·dv in the cones."""
    size = _size(v)
    v, dv = v / size, dv / size
    head = v[:, :1] * dv[:, :1] - _dot(v[:, 1:], dv[:, 1:])
    tail = dv[:, 1:] - (head + dv[:, :1]) / (v[:, :1] + 1) * v[:, 1:]
    return float(1 / max((np.sqrt(_dot(tail, tail)) - head).max(), TINY))


def _dot(a: Array, b: Array) -> Array:
    return np.einsum("ij,ij->i", a, b)[:, None]


def _size(v: Array) -> Array:
    """√(t² − ‖v‖²)"""
    norm = np.sqrt(_dot(v[:, 1:], v[:, 1:]))
    return np.sqrt((v[:, :1] - norm) * (v[:, :1] + norm))
