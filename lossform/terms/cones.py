"""Projection onto the polar of each kind of cone, where its duals lie, and that projection's derivative."""

from collections.abc import Callable

import numpy as np

from lossform.data.arrays import EPS, TINY, Array
from lossform.terms.program import Cones, Program

BISECTIONS = 60  # a few more than a float has bits
DIFFERENCE_STEP = 1e-6  # about ∛ε, the best relative step for a central difference
NEGLIGIBLE = 1e-9  # an eigenvalue of such a difference is only its error below this


def project(program: Program, x: Array) -> Array:
    """The nearest valid duals."""
    u = np.minimum(np.maximum(x, program.lo), program.hi)
    for group in program.cones:
        u[group.rows] = polar(group, x[group.rows])
    return u


def infeasibility(program: Program, r: Array) -> Array:
    """By how much each of these residuals breaks its row's constraint."""
    return np.abs(project(program.constraints(), r))


def polar(group: Cones, x: Array) -> Array:
    """Project each line of x. By Moreau's theorem this is x minus its projection onto the cone."""
    if group.kind == "soc":
        t, norm, direction = _split(x)
        below = np.minimum(t - norm, 0.0) / 2
        above = np.minimum(t + norm, 0.0) / 2
        projected = (above - below)[:, None] * direction
        projected[:, 0] = above + below
        return np.where((t <= -norm)[:, None], x, projected)
    return x - {"exp": _onto_exp, "power": _onto_power, "psd": _onto_psd}[group.kind](x, group.alpha)


def polar_derivative(group: Cones, x: Array) -> tuple[Array, Array, Array]:
    """The derivative at each line of x, as κ·I + Σⱼ λⱼ·eⱼeⱼᵀ. Returns κ, λ and e."""
    count, size = x.shape
    if group.kind == "soc":
        t, norm, direction = _split(x)
        kappa = np.clip((1 - t / (norm + TINY)) / 2, 0.0, 1.0)
        edges = np.stack([-direction, direction], axis=1)
        edges[:, :, 0] = 1.0
        on_surface = np.abs(t) < norm
        return kappa, np.where(on_surface[:, None], np.stack([1 - kappa, -kappa], axis=1) / 2, 0.0), edges
    step = DIFFERENCE_STEP * np.abs(x).max(axis=1)[:, None, None] + TINY
    moved = x[:, None] + step * np.concatenate([np.eye(size), -np.eye(size)])
    alpha = None if group.alpha is None else group.alpha.repeat(2 * size)
    values = polar(group._replace(alpha=alpha), moved.reshape(-1, size)).reshape(count, 2, size, size)
    J = np.nan_to_num((values[:, 0] - values[:, 1]) / (4 * step))
    weights, vectors = np.linalg.eigh(J + J.mT)
    return np.zeros(count), np.where(weights > NEGLIGIBLE, weights, 0.0), vectors.mT


def triangle(size: int) -> tuple[int, Array, Array, Array]:
    """How a symmetric matrix is stored in `size` numbers: its order, their places and their factors."""
    order = int(np.sqrt(2 * size))
    i, j = np.triu_indices(order)
    return order, i, j, np.where(i == j, 1.0, np.sqrt(2))


def _split(x: Array) -> tuple[Array, Array, Array]:
    """(t, v) as t, ‖v‖ and (0, v/‖v‖)."""
    norm = np.sqrt(np.einsum("ij,ij->i", x[:, 1:], x[:, 1:]))
    direction = x / (norm[:, None] + TINY)
    direction[:, 0] = 0.0
    return x[:, 0], norm, direction


def _bisect(too_low: Callable[[Array], Array], low: Array, high: Array) -> Array:
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        rise = too_low(middle)
        low, high = np.where(rise, middle, low), np.where(rise, high, middle)
    return (low + high) / 2


def _onto_exp(x: Array, _: Array | None) -> Array:
    """Onto s·e^{r/s} ≤ t. Outside, the answer is on the ray (ρ, 1, e^ρ), where ρ is the root of

    ((ρ − 1)r + s)·e^ρ − (r − ρs)·e^{−ρ} − (ρ² − ρ + 1)·t, with both brackets positive.
    """
    r, s, t = x.T

    def too_low(angle: Array) -> Array:
        rho = np.sinh(angle)
        fade = np.exp(-np.abs(rho))
        up, down = np.where(rho > 0, 1.0, fade**2), np.where(rho > 0, fade**2, 1.0)
        return ((rho - 1) * r + s) * up - (r - rho * s) * down < (rho**2 - rho + 1) * t * fade

    ends = np.where(r > 0, 1 - s / r, -np.inf), np.where(s > 0, r / s, np.inf)
    rho = np.sinh(_bisect(too_low, *(np.arcsinh(end.clip(-1 / EPS, 1 / EPS)) for end in ends)))
    ray = np.column_stack([rho, np.ones_like(rho), np.ones_like(rho)])
    ray[:, :2] *= np.exp(-np.maximum(rho, 0))[:, None]
    ray[:, 2] = np.exp(np.minimum(rho, 0))
    projected = ray * (np.maximum((x * ray).sum(axis=1), 0) / (ray**2).sum(axis=1))[:, None]
    face = np.column_stack([r, np.zeros_like(r), np.maximum(t, 0)])
    projected = np.where(((r <= 0) & (s <= 0))[:, None], face, projected)
    projected[(r > 0) & (r * np.exp(s / r - 1) <= -t)] = 0.0
    return np.where(((s > 0) & (s * np.exp(r / s) <= t))[:, None], x, projected)


def _onto_power(x: Array, alpha: Array | None) -> Array:
    """Onto a^α·b^{1−α} ≥ |c|. For a height h, the optimality conditions give a and b; h closes the cone."""
    assert alpha is not None
    a, b, c = x.T

    def sides(h: Array) -> list[Array]:
        push = h * (np.abs(c) - h)
        roots = [(v, k * push, np.sqrt(v**2 + 4 * k * push)) for v, k in ((a, alpha), (b, 1 - alpha))]
        return [np.where(v >= 0, (v + root) / 2, 2 * q / (root - v)) for v, q, root in roots]

    def too_low(h: Array) -> Array:
        first, second = sides(h)
        return first**alpha * second ** (1 - alpha) > h

    h = _bisect(too_low, np.zeros_like(c), np.abs(c))
    return np.column_stack([*sides(h), np.copysign(h, c)])


def _onto_psd(x: Array, _: Array | None) -> Array:
    order, i, j, factors = triangle(x.shape[1])
    S = np.zeros((len(x), order, order))
    S[:, i, j] = S[:, j, i] = np.nan_to_num(x) / factors
    values, vectors = np.linalg.eigh(S)
    return ((vectors * np.maximum(values, 0)[:, None]) @ vectors.mT)[:, i, j] * factors
