"""The covariance of an M-estimate, H⁻¹·J·H⁻¹, with ψ the slope of the loss:

    H = Σ wᵢ·κᵢ·zᵢzᵢᵀ,   κᵢ = (ψ(rᵢ + bᵢ) − ψ(rᵢ − bᵢ)) / 2bᵢ,   J = Σ wᵢ²·ψ(rᵢ)²·zᵢzᵢᵀ / (1 − leverageᵢ).

For a smooth loss of (y, f), κ is its second derivative. For least squares κ = 1, and this is HC2.
 At a kink, κ is a kernel estimate of the residuals' density. Each row's
bandwidth bᵢ follows the standard error of its own fitted value, as in Brown and Wang's induced smoothing, so a noisy
group gets a wide one. That error depends on H in turn, so the two are iterated.
With clusters, J is the sum over them of each one's squared score.
"""

from collections.abc import Callable

import numpy as np

from lossform.data.arrays import Array, weighted_median
from lossform.study.sample import Sample
from lossform.study.spread import Spread
from lossform.subsets.breakdown import S_TUNING
from lossform.terms.nonconvex import Redescending, Tukey
from lossform.terms.row_loss import RowLoss

BANDWIDTH = 1.25  # b = this·error·m^⅙ for a fitted value that rests on m rows: Hall and Sheather's rate, m^−⅓
MOST_ROUNDS, SETTLED = 10, 0.05  # the iteration ends when no variance moves by more than this share
FLOOR = 1e-3  # of the mean κ is added to each row's, so that a group with no row in its window has some
ON_KINK = 1e-9  # relative to the residuals' scale
DIFFERENCE = 1e-6  # of c: the step of a central difference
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
    left, right = (np.where(w > 0, slope(r + side * ON_KINK * scale), 0.0) for side in (-1, 1))

    def root_of_J(hat: Array) -> Array:
        if sample.cluster is not None:
            return sample.by_cluster(w * (left + right) / 2).T
        # For a row on a kink, |ψ(r−)·ψ(r+)| is the variance of its slope.
        return _root(sample.gram(w * sample.each * np.abs(left * right) / np.maximum(1 - hat, FLOOR)))

    if is_smooth or structure.is_quadratic:
        kappa = np.where(w > 0, structure.curvatures(r, 0.0), 0.0)
        inverse = np.linalg.pinv(sample.gram(w * kappa), hermitian=True)
        root = inverse @ root_of_J(sample.each * kappa * sample.squared_norms(_root(inverse)))
        return Spread(theta, root.T @ sample.to_theta.T, freedom)
    J_root = root_of_J(sample.each * sample.squared_norms(identity))
    rests_on = 1 / (sample.squared_norms(_root(sample.gram(w * sample.each))) + 1e-300)
    bandwidth, variances = np.full(len(r), scale), np.zeros(sample.rank)
    for _ in range(MOST_ROUNDS):
        kappa = central_difference(slope, r, bandwidth)
        H = sample.gram(w * (kappa + FLOOR * np.average(kappa, weights=w)))
        if not (np.isfinite(H).all() and np.linalg.eigvalsh(H)[0] > 0):
            return None
        root = np.linalg.solve(H, J_root)
        last, variances = variances, np.square(root).sum(axis=1)
        if np.allclose(variances, last, rtol=SETTLED, atol=0):
            break
        errors = np.sqrt(sample.squared_norms(_root(root @ root.T)))
        bandwidth = BANDWIDTH * errors * rests_on ** (1 / 6) + ON_KINK * scale
    freedom = np.minimum(freedom, _freedom_of_curvature(sample, kappa, H, root))
    bread = np.linalg.solve(H, sample.to_theta.T).T
    return Spread(theta, root.T @ sample.to_theta.T, np.maximum(freedom, 1.0), bread=bread)


def central_difference(function: Callable[[Array], Array], r: Array, step: Array | float) -> Array:
    return (function(r + step) - function(r - step)) / (2 * step)


def redescending_sandwich(
    sample: Sample, loss: Redescending, theta: Array, r: Array, freedom: Array, start: tuple[Array, float] | None
) -> Spread | None:
    """`start` holds the residuals and the scale s of the S-estimate that set c. With χ for that estimate's ρ, a row
    moves θ by H⁻¹·(ψ·z − (χ − mean χ)·Σψ′·r·z / Σχ′·r) (Croux, Dhaene and Hoorelbeke, 2003)."""
    w, step = sample.weights, DIFFERENCE * loss.known_c
    kappa = central_difference(loss.slopes, r, step)
    H = sample.gram(w * kappa)
    if not np.linalg.eigvalsh(H)[0] > 0:
        return None
    psi, chi, pull = loss.slopes(r), np.zeros(len(r)), np.zeros(sample.rank)
    if start is not None:
        residuals, scale = start
        bisquare = Tukey(S_TUNING * scale)
        chi = bisquare.values(residuals) - np.average(bisquare.values(residuals), weights=w)
        pull = sample.moment(w * (kappa * r - psi)) / (w @ (bisquare.slopes(residuals) * residuals))
    if sample.cluster is None:
        squares = w * sample.each
        cross = np.outer(sample.moment(squares * psi * chi), pull)
        J_root = _root(sample.gram(squares * psi**2) - cross - cross.T + squares @ chi**2 * np.outer(pull, pull))
    else:
        J_root = (sample.by_cluster(w * psi) - np.outer(np.bincount(sample.cluster, w * chi), pull)).T
    return Spread(theta, np.linalg.solve(H, J_root).T @ sample.to_theta.T, freedom)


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
