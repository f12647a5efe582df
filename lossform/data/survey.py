"""A first look at the data: its offsets, the shape of its columns, and a sample that stands for it."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import EPS, TINY, Array, dense, scale_rows
from lossform.data.rows import Block, Rows, concatenate

MAX_INFLATION = 1e8  # the variance inflation up to which a Gram matrix is accurate enough
FEW_ROWS, FEW_ROWS_A_COLUMN = 1500, 12  # up to these, solving all rows costs less than a fit to a sample first
SAMPLE_RANGE, SAMPLE_ROWS_A_COLUMN = (400, 2**18), 6  # fewer rows give a poor Hessian; more leave the cache
PILOT_ROWS = 1000  # enough for a median to a few per cent
PROBE_COLUMNS = 24  # of a random projection, which finds a leverage to about 30%
OFFSET_ROWS, OFFSET_SPREADS = 64, 10  # a median of so many rows counts as an offset beyond so many spreads
SKETCH_ROWS = 2000  # keep the geometry of a few hundred columns
SVD_ROUNDING = 200  # roundings of the largest singular value, that exactly dependent columns can leave
INVOLVED = 1e-6  # a column's share in a null direction, above the error of that direction
OUTLIER_SHARE = 0.05  # if no more values than this differ from the rest, they may all be outliers


@dataclass(frozen=True, eq=False)
class Shape:
    """The geometry of the design Z = [1, X], in the weighted mean over rows.

    Z·whiten has orthonormal columns and Z·null = 0. `root` is the inverse of [whiten, null].
    Without an intercept the first row of both is 0.
    """

    whiten: Array
    null: Array
    root: Array
    spread: Array  # of each column of X about its mean (about 0 without an intercept); 1 if it has none
    inflation: float  # the condition number, squared, roughly
    constant: int = 0  # the last so many null directions are each one constant column

    def seen(self, theta: Array) -> Array:
        """θ, or each column of a matrix of them, without its part in the null directions."""
        return theta - self.null @ (self.root[self.whiten.shape[1] :] @ theta[-len(self.root) :])

    def rescaled(self, factors: Array) -> "Shape":
        """With the constant columns' directions this much longer."""
        null, root = self.null.copy(), self.root.copy()
        null[:, -self.constant :] *= factors
        root[-self.constant :] /= factors[:, None]
        return replace(self, null=null, root=root)

    def unidentified(self, fixed: Array | None = None) -> Array:
        """The columns of X whose coefficients the data leaves open, if something else settles fixed·coef."""
        N = self.null[1:] * self.spread[:, None]
        if N.size and fixed is not None and len(fixed):
            fixed = fixed / self.spread
            _, values, Vt = np.linalg.svd(fixed / (np.abs(fixed).max(axis=1, keepdims=True) + TINY) @ N)
            N = N @ Vt[np.count_nonzero(values > INVOLVED) :].T
        return np.flatnonzero(np.abs(N).max(axis=1, initial=0.0) > INVOLVED)

    @cached_property
    def probe(self) -> Array:
        """T with ‖z·T‖² near z's leverage over the mean leverage: a random projection if Z is wide."""
        rank = self.whiten.shape[1]
        if rank <= 2 * PROBE_COLUMNS:
            return self.whiten / np.sqrt(max(rank, 1))
        return (
            self.whiten
            @ np.random.default_rng(0).standard_normal((rank, PROBE_COLUMNS))
            / np.sqrt(PROBE_COLUMNS * rank)
        )


class Levels(NamedTuple):
    """Robust sizes of y."""

    middle: float
    spread: float
    fine: float  # of its finest detail


@dataclass(frozen=True, eq=False)
class Centred:
    """Rows with `origin` taken off, and a few that stand for them."""

    rows: Rows
    pilot: Rows  # all that are present, if they are few
    origin: Array  # offsets of (y, X) so large that they would cost digits

    @cached_property
    def levels(self) -> Levels:
        y = np.sort(self.pilot.whole.y)
        middle = y[len(y) // 2]
        away, sizes = np.sort(np.abs(y[y != middle] - middle)), np.sort(np.abs(y[y != 0]))
        offset = abs(middle + self.origin[0])
        spread = away[(len(away) - 1) // 2] if len(away) else offset or 1.0
        if len(away) <= max(OUTLIER_SHARE * len(y), 1):
            spread = min(spread, offset or 1.0)
        fine = min(sizes[len(sizes) // 10] if len(sizes) else spread, spread, offset or spread)
        return Levels(float(middle), float(spread), float(fine))

    @cached_property
    def top_weight(self) -> float:
        """The largest weight of a row in the pilot."""
        pilot = self.pilot
        return 1.0 if pilot.w is None else float((pilot.w if pilot.count is None else pilot.w / pilot.count).max())

    def to_user(self, theta: Array) -> Array:
        """θ, and any variables after it, for the data as given."""
        moved = theta.copy()
        moved[0] += self.origin[0] - self.origin[1:] @ theta[1 : len(self.origin)]
        return moved

    def from_user(self, theta: Array) -> Array:
        moved = theta.copy()
        moved[0] -= self.origin[0] - self.origin[1:] @ theta[1 : len(self.origin)]
        return moved


@dataclass(frozen=True, eq=False)
class Survey(Centred):
    """What every dense fit to one data set starts from."""

    sample: Rows  # larger than the pilot: a fit to it is near the fit to all rows
    shape: Shape
    even: bool  # no row has much more leverage than the others

    def coarser(self) -> "Survey":
        """The survey of the sample."""
        sample = self.sample if is_small(self.sample) else self.draw(self.sample, sample_size(self.sample))
        return replace(self, rows=self.sample, sample=sample)

    def draw(self, rows: Rows, size: int) -> Rows:
        return rows.draw(size) if self.even else draw_by_leverage(rows, self.shape, size)

    @cached_property
    def row_norms(self) -> Array | None:
        """√leverage of each row, if the rows are in memory."""
        return None if self.rows.lazy else self.rows.rowwise(partial(row_norms, probe=self.shape.probe))

    @cached_property
    def sample_norms(self) -> Array:
        return self.sample.rowwise(partial(row_norms, probe=self.shape.probe))


def is_small(rows: Rows) -> bool:
    return rows.n <= max(FEW_ROWS, FEW_ROWS_A_COLUMN * rows.p)


def sample_size(rows: Rows) -> int:
    """The order (np)^⅔ balances the fit to the sample against the band that it leaves (Portnoy and Koenker)."""
    least, most = SAMPLE_RANGE
    size = min(rows.n / 8, 0.6 * (rows.n * (rows.p + 1)) ** (2 / 3), most)
    return int(max(size, least, SAMPLE_ROWS_A_COLUMN * rows.p))


@np.errstate(all="ignore")
def centre(rows: Rows, intercept: bool, sample: Rows | None = None) -> Centred:
    """Take off the offsets that the sample shows. By default it is all the rows."""
    sample = sample or rows.present()
    if not np.isfinite(sample.whole.X.sum() + sample.whole.y.sum()):
        rows.check()
    origin = _offsets(sample) if intercept else np.zeros(rows.p + 1)
    if not origin.any():
        return Centred(rows, sample, origin)
    moved = rows.moved(origin)
    return Centred(moved, moved if sample is rows else sample.moved(origin), origin)


@np.errstate(all="ignore")
def survey(rows: Rows, intercept: bool) -> Survey:
    """Read a sample. Two passes over all rows follow only if it shows uneven leverage or a low rank."""
    small = not rows.lazy and is_small(rows)
    centred = centre(rows, intercept, None if small else rows.draw(sample_size(rows)))
    rows, sample, origin = centred.rows, centred.pilot, centred.origin
    if small:
        return Survey(rows, sample, origin, sample, shape_of(sample, origin, intercept), True)

    pilot_size = max(PILOT_ROWS, SAMPLE_ROWS_A_COLUMN * rows.p)
    pilot = sample if sample.n <= 2 * pilot_size else sample.draw(pilot_size)
    missed_heavy_rows = rows.weight > 2 * pilot.weight
    if not missed_heavy_rows and (shape := _shape_by_cholesky(pilot, intercept)) is not None:
        share = pilot.w / pilot.count * pilot.count.sum() / pilot.weight  # type: ignore[union-attr]
        normal_extreme = 3 + 25 / (rows.p + 1)  # above the largest of a thousand draws of χ²(p)/p
        if (leverage(pilot.whole, shape.probe) * share).max() < normal_extreme:
            return Survey(rows, pilot, origin, sample, shape, True)
    shape = shape_of(rows, origin, intercept)
    sample = draw_by_leverage(rows, shape, sample_size(rows))
    pilot = sample if sample.n <= 2 * pilot_size else draw_by_leverage(sample, shape, pilot_size)
    return Survey(rows, pilot, origin, sample, shape, False)


def leverage(block: Block, probe: Array) -> Array:
    Z = block.project(probe)
    return np.einsum("ij,ij->i", Z, Z)


def row_norms(block: Block, probe: Array) -> Array:
    return np.sqrt(leverage(block, probe), dtype=np.float32) + np.float32(1e-30)


def draw_by_leverage(rows: Rows, shape: Shape, size: int) -> Rows:
    """A sample in which rare kinds of rows are sure to appear."""
    visit = partial(_draw_block, probe=shape.probe, rate=size / rows.weight, count=rows.count)
    return rows.total(visit, concatenate)


def _draw_block(block: Block, probe: Array, rate: float, count: Array | None) -> Rows:
    chance = np.minimum(block.weigh(rate * (1 + leverage(block, probe)) / 2), 1.0)
    rng = np.random.default_rng([block.start, int(1e6 * min(rate, 1e6))])
    index = np.flatnonzero(rng.random(len(chance)) < chance)
    count = None if count is None else count[block.start :]
    return Rows(block.X, block.y, block.w, count=count, tags=block.tags).take(index, 1 / chance[index])


def _offsets(sample: Rows) -> Array:
    """The medians of (y, X) where they dwarf the spread, else 0. A median is exact for a constant."""
    X, y = sample.whole.X, sample.whole.y
    step = max(1, len(y) // OFFSET_ROWS)
    X, y = X[::step], y[::step]
    # Only a column with few zeros can have such an offset.
    full = np.arange(X.shape[1]) if isinstance(X, np.ndarray) else np.flatnonzero((X != 0).sum(axis=0) > 0.8 * len(y))
    values = np.column_stack([y, X if isinstance(X, np.ndarray) else dense(X[:, full])])
    values.sort(axis=0)
    tenth = len(values) // 10
    middle = values[len(values) // 2]
    origin = np.zeros(X.shape[1] + 1)
    origin[np.append(0, full + 1)] = np.where(
        np.abs(middle) > OFFSET_SPREADS * (values[-1 - tenth] - values[tenth]), middle, 0.0
    )
    return origin


def shape_of(rows: Rows, origin: Array, intercept: bool) -> Shape:
    return _shape_by_cholesky(rows, intercept) or _shape_by_svd(rows, origin, intercept)


def _shape_by_cholesky(rows: Rows, intercept: bool) -> Shape | None:
    """The shape from the Gram matrix, if the columns are far from dependent."""
    first = 0 if intercept else 1
    G = rows.sum(lambda block: block.gram(block.weigh(1.0)))[first:, first:] / rows.weight
    if not np.isfinite(G).all():
        rows.check()
    try:
        R = np.linalg.cholesky(G).T
    except np.linalg.LinAlgError:
        return None
    whiten = np.zeros((rows.p + 1, len(G)))
    whiten[first:] = np.linalg.inv(R)
    inflation = float((np.square(whiten[first:]).sum(axis=1) * G.diagonal()).max())
    if not inflation < MAX_INFLATION:
        return None
    spread = np.sqrt(np.square(R[1 - first :, 1 - first :]).sum(axis=0))
    return Shape(whiten, whiten[:, :0], R, spread, inflation)


def _shape_by_svd(rows: Rows, origin: Array, intercept: bool) -> Shape:
    """The shape from an orthogonal factorisation of the design, or of a random sketch of a tall one."""
    p = rows.p
    height = max(SKETCH_ROWS, SAMPLE_ROWS_A_COLUMN * p)
    Z = rows.total(partial(_sketch, height=height if rows.n > height or rows.lazy else None), _join_sketches)[0]
    Z = Z / np.sqrt(rows.weight)
    ones, X = Z[:, 0], Z[:, 1:]
    magnitude = np.linalg.norm(X, axis=0) + np.abs(origin[1:])
    mean = np.zeros(p)
    for _ in range(2 if intercept else 0):  # twice is enough to orthogonalise
        shift = ones @ X / (ones @ ones)
        X, mean = X - np.outer(ones, shift), mean + shift
    spread = np.linalg.norm(X, axis=0)
    constant = spread <= EPS * magnitude
    X[:, constant], spread[constant] = 0.0, np.where(magnitude > 0, magnitude, 1.0)[constant]
    varying = np.flatnonzero(~constant)
    _, found, turn = np.linalg.svd(np.linalg.qr((X / spread)[:, varying], mode="r"))
    values, Vt = np.pad(found, (0, p - len(found))), np.zeros((p, p))
    Vt[: len(varying), varying], Vt[len(varying) :, constant] = turn, np.eye(p - len(varying))
    # A direction is null if the rounding of the stored values, or of the SVD, can explain what it holds.
    real = values > EPS * (2 * np.abs(Vt) @ (magnitude / spread) + SVD_ROUNDING * values[0])
    order = np.argsort(~real, kind="stable")
    values, Vt, rank = np.where(real, values, 1.0)[order], Vt[order], int(real.sum())
    S = Vt.T / values / spread[:, None]
    T = np.block([[np.ones((1, 1)), -mean @ S], [np.zeros((p, 1)), S]])
    root = np.block([[np.ones((1, 1)), mean], [np.zeros((p, 1)), values[:, None] * Vt * spread]])
    first = 0 if intercept else 1
    inflation = float((np.square(T[1:, 1 : rank + 1]).sum(axis=1) * (spread**2 + mean**2)).max())
    return Shape(T[:, first : rank + 1], T[:, rank + 1 :], root[first:, first:], spread, inflation, int(constant.sum()))


def _sketch(block: Block, height: int | None) -> tuple[Array, bool]:
    """The weighted design; given a height, signed sums of its rows that keep its geometry (four per row)."""
    n = len(block.y)
    root = np.sqrt(block.weights)
    X = scale_rows(block.X, root)
    if height is None:
        return np.column_stack([root, dense(X)]), False
    rng = np.random.default_rng(block.start)
    places = rng.integers(height // 4, size=(n, 4)) + np.arange(4) * (height // 4)
    signs = rng.integers(2, size=4 * n) - 0.5
    S = sparse.csc_array((signs, places.ravel(), np.arange(n + 1) * 4), shape=(height, n))
    return np.column_stack([S @ root, dense(S @ X)]), True


def _join_sketches(parts: list[tuple[Array, bool]]) -> tuple[Array, bool]:
    matrices, summed = [matrix for matrix, _ in parts], parts[0][1]
    return (np.sum(matrices, axis=0) if summed else np.concatenate(matrices)), summed
