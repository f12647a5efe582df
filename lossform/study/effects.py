"""The cluster sandwich beside thousands of fixed effects, which are taken out first (Frisch, Waugh and Lovell).

Each effect is at its best for any other coefficients, so those see columns less their κ-weighted means in each level.
A kink is first spread over a bandwidth, and the effects are fitted again for that loss.
"""

import numpy as np
from scipy import sparse

from lossform.data.arrays import TINY, Array, dense, require_memory
from lossform.data.rows import Rows
from lossform.study.sample import LOST, cluster_factor
from lossform.study.sandwich import BANDWIDTH, DIFFERENCE, ON_KINK, central_difference
from lossform.study.spread import Spread
from lossform.terms.row_loss import PLQ, RowLoss

MANY_COLUMNS = 300  # from which the effects get no intervals of their own
BISECTIONS = 30
LEAST_SHARE = 1e-9  # of the mean κ is added to each row's, so that a level with no curvature has a mean


def effect_columns(rows: Rows) -> Array | None:
    """The longest run of columns that are the dummies of one factor, if X is wide and they are most of it."""
    if rows.p <= MANY_COLUMNS:
        return None
    X = sparse.csc_array(rows.whole.X)
    column = np.arange(rows.p).repeat(np.diff(X.indptr))
    is_dummy = np.bincount(column, X.data != 1, rows.p) == 0
    best, first, last_use = range(0), 0, np.full(rows.n, -1)
    for j in range(rows.p):
        members = X.indices[X.indptr[j] : X.indptr[j + 1]]
        first = max(first, last_use[members].max(initial=-1) + 1) if is_dummy[j] else j + 1
        last_use[members], best = j, max(best, range(first, j + 1), key=len)
    return np.array(best) if len(best) > max(rows.p / 2, MANY_COLUMNS) else None


def within_sandwich(
    rows: Rows, effects: Array, has_intercept: bool, loss: RowLoss, theta: Array, r: Array, cluster: Array | None
) -> tuple[Spread, Array]:
    """For the other columns, with the levels as the clusters by default. Also those that the effects leave open."""
    X, w = sparse.csc_array(rows.whole.X), rows.whole.weights
    others = np.setdiff1d(np.arange(rows.p), effects)
    require_memory(4 * rows.n * len(others), "Errors for the columns beside the fixed effects", "Use fewer of them.")
    level = (X[:, effects] @ np.arange(1, len(effects) + 1)).astype(np.intp)  # the base level is 0
    is_free = np.append(has_intercept, np.ones(len(effects), dtype=bool))
    cluster = level if cluster is None else cluster
    psi, kappa = _slopes_and_curvatures(loss, r, w, level, is_free)

    def sums(labels: Array, factors: Array, values: Array) -> Array:
        return (
            sparse.csr_array((factors, (labels, np.arange(rows.n))), (max(labels.max() + 1, len(is_free)), rows.n))
            @ values
        )

    given = dense(X[:, others])
    given = given - np.median(given, axis=0) if has_intercept else given
    shares = w * (kappa + LEAST_SHARE * np.average(kappa, weights=w))
    means = sums(level, shares, given) / (np.bincount(level, shares, len(is_free))[:, None] + TINY)
    within = given - (means * is_free[:, None])[level]
    norms = np.sqrt((w * kappa) @ given**2) + TINY
    values, vectors = np.linalg.eigh((within.T * (w * kappa)) @ within / np.outer(norms, norms))
    is_seen, vectors = values > LOST, vectors / norms[:, None]
    pseudoinverse = (vectors[:, is_seen] / values[is_seen]) @ vectors[:, is_seen].T  # of the Hessian
    moves = sums(cluster, w * psi, within) @ pseudoinverse
    are_nested = len(np.unique(level * (cluster.max() + 1) + cluster)) == len(np.unique(level))
    rank = np.count_nonzero(is_seen) + (1 if are_nested else len(effects))
    count = int(np.count_nonzero(np.bincount(cluster, w)))
    root = np.asarray(np.linalg.qr(moves, mode="r")) * cluster_factor(count, np.count_nonzero(w), rank)
    L, freedom = np.zeros((len(root), rows.p + 1)), np.ones(rows.p + 1)
    variances = sums(cluster, w * kappa, (within @ pseudoinverse) ** 2)  # each cluster's part in each coefficient's
    effective_clusters = np.nan_to_num(variances.sum(axis=0) ** 2 / (variances**2).sum(axis=0))  # Satterthwaite's
    L[:, others + 1] = root
    freedom[others + 1] = np.clip(effective_clusters - 1, 1, count - 1)
    is_open = (np.abs(vectors[:, ~is_seen] * norms[:, None]) > np.sqrt(LOST)).any(axis=1)
    return Spread(theta, L, freedom), others[is_open]


def _slopes_and_curvatures(loss: RowLoss, r: Array, w: Array, level: Array, is_free: Array) -> tuple[Array, Array]:
    scale = float(np.abs(r[w > 0]).mean()) or 1.0
    if not loss.has_kinks:
        return loss.slopes(r), central_difference(loss.slopes, r, DIFFERENCE * scale)
    scale = min(scale, float(np.quantile(np.abs(r[w > 0]), 0.75)) or scale)
    width = 2 * BANDWIDTH * scale * np.count_nonzero(w) ** (-1 / 3)  # Hall and Sheather's rate
    kinks, tilt = [], 0.0
    for kink in (plq for plq in loss.plqs if plq.is_kink):  # each as a line, plus a Huber function of this width
        mean_slope = (kink.lo + kink.hi) / 2
        kinks.append(PLQ(kink.lo - mean_slope, kink.hi - mean_slope, kink.knot, 2 * width / (kink.hi - kink.lo)))
        tilt += mean_slope
    smoothed = loss.smooth_part + RowLoss(tuple(kinks), linear=loss.linear + tilt)
    high = np.where(is_free, 2 * width, 0.0)
    low = -high
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        rises = np.bincount(level, w * smoothed.slopes(r - middle[level]), len(is_free))
        low, high = np.where(rises >= 0, middle, low), np.where(rises <= 0, middle, high)
    r = r - ((low + high) / 2)[level]
    return smoothed.slopes(r), smoothed.curvatures(r, ON_KINK * scale)
