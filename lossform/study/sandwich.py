"""The covariance of an M-estimate, H⁻¹·J·H⁻¹, with ψ the slope of the loss:

    H = Σ wᵢ·κᵢ·zᵢzᵢᵀ,   κᵢ = (ψ(rᵢ + bᵢ) − ψ(rᵢ − bᵢ)) / 2bᵢ,   J = Σ wᵢ²·ψ(rᵢ)²·zᵢzᵢᵀ / (1 − leverageᵢ).

For a smooth loss of (y, f), κ is its second derivative. For least squares κ = 1, and this is HC2.
 At a kink, κ is a kernel estimate of the residuals' density. Each row's
bandwidth bᵢ follows the standard error of its own fitted value, as in Brown and Wang's induced smoothing, so a noisy
group gets a wide one. That error depends on H in turn, so the two are iterated.
"""

import numpy as np

from lossform.data.arrays import Array, weighted_median
from lossform.study.sample import Sample
from lossform.study.spread import Spread
from lossform.terms.row_loss import RowLoss

BANDWIDTH = 1.25  # b = this·error·m^⅙ for a fitted value that rests on m rows: Hall and Sheather's rate, m^−⅓
MOST_ROUNDS, SETTLED = 10, 0.05  # the iteration ends when no variance moves by more than this share
FLOOR = 1e-3  # of the mean κ is added to each row's, so that a group with no row in its window has some
ON_KINK = 1e-9  # relative to the residuals' scale
ROWS_EACH_SIDE = 10  # of a kink, for each coefficient; with fewer, the bootstrap covers better


def sandwich(
    sample: Sample, structure: RowLoss, theta: Array, r: Array, freedom: Array, is_smooth: bool
) -> Spread | None:
    """None where ties or too few rows leave the density at a kink unknown."""
    w, identity = sample.weights, np.eye(sample.rank)
    r = np.where(w > 0, r, 0.0)
    scale = weighted_median(np.abs(r), sample.rows.w) or float(np.abs(r).max()) or 1.0
    if not all(_has_density(sample, r - plq.knot, scale) for plq in structure.plqs if plq.is_kink):
        return None

    slope = structure.slopes
    # For a row on a kink, |ψ(r−)·ψ(r+)| is the variance of its slope.
    squares = np.where(w > 0, np.abs(slope(r - ON_KINK * scale) * slope(r + ON_KINK * scale)), 0.0)

    def root_of_J(hat: Array) -> Array:
        return _root(sample.gram(w * sample.each * squares / np.maximum(1 - hat, FLOOR)))

    if is_smooth or structure.is_quadratic:
        kappa = np.where(w > 0, structure.curvatures(r, 0.0), 0.0)
        inverse = np.linalg.pinv(sample.gram(w * kappa), hermitian=True)
        root = inverse @ root_of_J(sample.each * kappa * sample.squared_norms(_root(inverse)))
        return Spread(theta, root.T @ sample.to_theta.T, freedom)
    J_root = root_of_J(sample.each * sample.squared_norms(identity))

    rests_on = 1 / (sample.squared_norms(_root(sample.gram(w * sample.each))) + 1e-300)
    bandwidth, variances = np.full(len(r), scale), np.zeros(sample.rank)
    for _ in range(MOST_ROUNDS):
        kappa = np.maximum(slope(r + bandwidth) - slope(r - bandwidth), 0.0) / (2 * bandwidth)
        H = sample.gram(w * (kappa + FLOOR * np.average(kappa, weights=w)))
        if not 0 < H.trace() < np.inf:
            return None
        root = np.linalg.solve(H, J_root)
        last, variances = variances, np.square(root).sum(axis=1)
        if np.allclose(variances, last, rtol=SETTLED, atol=0):
            break
        bandwidth = BANDWIDTH * np.sqrt(sample.squared_norms(root)) * rests_on ** (1 / 6) + ON_KINK * scale
    freedom = np.minimum(freedom, _freedom_of_curvature(sample, kappa, H, root))
    return Spread(theta, root.T @ sample.to_theta.T, np.maximum(freedom, 1.0))


def _has_density(sample: Sample, distance: Array, scale: float) -> bool:
    on_kink = np.abs(distance) <= ON_KINK * scale
    below = sample.counts @ np.where(on_kink, 0.5, distance < 0)
    # A fit passes through as many rows as it has coefficients. Many more are ties.
    is_tied = np.count_nonzero(on_kink & (sample.counts > 0)) > 2 * sample.rank + len(distance) / 100
    return bool(min(below, sample.size - below) >= ROWS_EACH_SIDE * sample.rank and not is_tied)


def _freedom_of_curvature(sample: Sample, kappa: Array, H: Array, root: Array) -> Array:
    """2V²/var(V) for the variance V of each entry of θ, given the noise in κ.

    A change in κᵢ moves V by −2wᵢ·aᵢ·cᵢ times as much, with aᵢ = eᵀH⁻¹zᵢ and cᵢ = eᵀ·covariance·zᵢ.
    """
    entries = sample.to_theta.T / (np.linalg.norm(sample.to_theta @ root, axis=1) + 1e-300)  # so that each V is 1
    noise = []
    for a, c in zip(*map(sample.projections, (np.linalg.solve(H, entries), root @ root.T @ entries)), strict=True):
        local_mean = (sample.weights * kappa) @ a**2 / (sample.weights @ a**2 + 1e-300)
        noise.append(4 * (sample.weights * sample.each) @ ((kappa[:, None] - local_mean) * a * c) ** 2)
    return 2 / (np.concatenate(noise) + 1e-300)


def _root(S: Array) -> Array:
    """L with L·Lᵀ = S."""
    values, vectors = np.linalg.eigh(S)
    return vectors * np.sqrt(np.maximum(values, 0.0))
