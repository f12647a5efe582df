"""The data as the engine sees it: blocks of rows, visited by passes whose results add up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix, dense, scale_rows, with_ones
from lossform.data.threads import in_parallel
from lossform.errors import InputError

CONSTANT = 1e-13  # of a column's mean: a spread below this is only the rounding of that mean
BLOCK_NUMBERS = 700_000

T = TypeVar("T")
Names = tuple[Any, ...] | None  # the labels of the columns


class Block(NamedTuple):
    """Consecutive rows as floats. Coefficient vectors θ are (intercept, coef).

    Products use `dot`, which lets other threads run; `@` does not.
    """

    X: Matrix
    y: Array
    w: Array | None
    start: int  # the number of the first row
    tags: Array | None = None

    def residuals(self, theta: Array, out: Array | None = None) -> Array:
        r = np.subtract(self.y, self.X.dot(theta[1:]), out=out)
        r -= theta[0]
        return r

    @property
    def weights(self) -> Array:
        """`w`, or ones if there is none."""
        return np.ones(len(self.y)) if self.w is None else self.w

    @property
    def span(self) -> slice:
        """Where these rows lie among all."""
        return slice(self.start, self.start + len(self.y))

    def take(self, index: Any) -> "Block":
        return Block(self.X[index], self.y[index], _taken(self.w, index), 0, _taken(self.tags, index))

    def weigh(self, values: Any) -> Any:
        return values if self.w is None else self.w * values

    def project(self, T: Array) -> Array:
        """[1, X]·T"""
        Z = self.X.dot(T[1:])
        Z += T[0]
        return Z

    def moment(self, values: Array, T: Array | None = None) -> Array:
        """Zᵀ·values, with Z as in `gram`."""
        if T is not None:
            return values.dot(self.project(T))
        total = np.empty(self.X.shape[1] + 1)
        total[0] = values.sum()
        total[1:] = self.X.T.dot(values)
        return total

    def gram(self, h: Array | float, T: Array | None = None) -> Array:
        """Zᵀ·diag(h)·Z for Z = [1, X], or for Z = [1, X]·T, which does not square X's condition number."""
        root = np.sqrt(h)
        if T is not None:
            Z = self.project(T) * np.reshape(root, (-1, 1))
            return Z.T.dot(Z)
        if not isinstance(h, np.ndarray):
            Z, root, factor = self.X, np.ones(len(self.y)), h
        else:
            Z, factor = scale_rows(self.X, root), 1.0
        G = np.empty((Z.shape[1] + 1,) * 2)
        G[0, 0] = root @ root
        G[0, 1:] = G[1:, 0] = Z.T.dot(root)
        G[1:, 1:] = dense(Z.T.dot(Z))
        G *= factor
        return G


def _taken(values: Array | None, index: Any) -> Array | None:
    return None if values is None else values[index]


def require_finite(values: Matrix, what: str, names: Names = None, rows: Any = None) -> None:
    """Name the first NaN or infinity. `rows` holds the user's number of each row."""
    if np.isfinite(values if isinstance(values, np.ndarray) else values.data).all():
        return
    entries = sparse.coo_array(values.reshape(values.shape[0], -1))
    first = np.flatnonzero(~np.isfinite(entries.data))[0]
    row, column = int(entries.row[first]), int(entries.col[first])
    place = f"row {row if rows is None else rows[row]}"
    if values.ndim == 2:
        place += f", column {names[column]!r}" if names else f", column {column}"
    kind = "a missing value (NaN)" if np.isnan(entries.data[first]) else "an infinite value"
    raise InputError(f"{what} has {kind} in {place}. Drop that row or fill in the value.")


@dataclass(frozen=True, eq=False)
class Rows:
    """X, y and the weights, in memory or memory-mapped. They are converted a block at a time."""

    X: Matrix
    y: Any
    w: Any = None
    names: Names = None
    origin: Array | None = None  # subtracted from (y, X) as they are read
    count: Array | None = None  # in a sample: how many rows each row stands for
    start: int = 0
    output_names: Names = None
    tags: Array | None = None  # by which a loss that differs from row to row knows each row, even in a sample

    lazy = False

    @property
    def n(self) -> int:
        return self.X.shape[0]

    @property
    def p(self) -> int:
        return self.X.shape[1]

    @property
    def outputs(self) -> int:
        """Only the layers above the engine take more than one."""
        return 1 if self.lazy or self.y.ndim == 1 else self.y.shape[1]

    @cached_property
    def weight(self) -> float:
        return float(self.n if self.w is None else self.w.sum())

    @cached_property
    def whole(self) -> Block:
        """All the rows as one block."""
        return self.block(slice(None))

    def block(self, index: Any) -> Block:
        X, y = self.X[index].astype(float, copy=False), self.y[index].astype(float, copy=False)
        if isinstance(X, np.ndarray) and not X.flags.forc:  # or every product would copy it
            X = X.copy(order="K")
        if self.origin is not None:
            y, shift = y - self.origin[0], self.origin[1:]
            if shift.any() and sparse.issparse(X):
                X = X - sparse.csr_array(np.ones((len(y), 1))) @ sparse.csr_array(shift[None])
            elif shift.any():
                X = X - shift
        first = index.start or 0 if isinstance(index, slice) else 0
        return Block(X, y, _taken(self.w, index), self.start + first, _taken(self.tags, index))

    def total(self, visit: Callable[[Block], T], merge: Callable[[list[T]], T], width: int = 5) -> T:
        """One pass: `visit` each block, and `merge` the results in the order of the rows.

        Blocks are small enough to stay in the processor's cache between two products, with `width` more numbers a row.
        """
        size = max(BLOCK_NUMBERS // (self.p + width), 2048) if isinstance(self.X, np.ndarray) else 2**14
        parts: list[T] = []
        with np.errstate(all="ignore"):
            if self.n <= size:
                return visit(self.whole)
            size = -(-self.n // (2 * -(-self.n // (2 * size))))  # an even number of equal blocks
            firsts, batch = range(0, self.n, size), max(2**22 // (self.p + 1) ** 2, 4)  # a result may be a p×p matrix
            for i in range(0, len(firsts), batch):
                parts += in_parallel(lambda first: visit(self.block(slice(first, first + size))), firsts[i : i + batch])
                parts = [merge(parts)]
        return parts[0]

    def sum(self, visit: Callable[[Block], Array]) -> Array:
        return self.total(visit, partial(reduce, np.add))

    def rowwise(self, compute: Callable[[Block], Array]) -> Any:
        """One value for each row."""
        return self.total(compute, np.concatenate)

    def check(self) -> "Rows":
        """Refuse NaN and infinity. A fit finds them during its first pass, without this one."""
        names = self.names

        def visit(block: Block) -> None:
            rows = range(block.start, block.start + len(block.y))
            require_finite(block.X, "X", names, rows)
            require_finite(block.y, "y", rows=rows)

        self.total(visit, lambda parts: None)
        return self

    def take(self, index: Array, count: Array | None = None) -> "Rows":
        """A copy of some rows, each standing for `count` rows."""
        X, y, w, _, tags = self.block(index)
        if count is not None:
            w = count if w is None else w * count
            count = count if self.count is None else count * self.count[index]
        return Rows(X, y, w, self.names, count=count, tags=tags)

    def present(self) -> "Rows":
        """The rows of positive weight."""
        if self.w is None or self.w.all():
            return self
        index = np.flatnonzero(self.w)
        return replace(self.take(index), count=None if self.count is None else self.count[index])

    def draw(self, size: int, seed: int = 0) -> "Rows":
        """A sample that stands for all rows: one from each of `size` equal runs."""
        pool = None if self.w is None or self.w.all() else np.flatnonzero(self.w)
        n = self.n if pool is None else len(pool)
        size = min(size, n)
        edges = np.arange(size + 1) * n // max(size, 1)
        runs = np.diff(edges)
        index = edges[:-1] + (np.random.default_rng(seed).random(size) * runs).astype(np.intp)
        return self.take(index if pool is None else pool[index], runs.astype(float))

    def reweighted(self, weigh: Callable[[Block], Array]) -> "Rows":
        """The same rows with other weights."""
        return replace(self, w=self.rowwise(weigh))

    def with_responses(self, convert: Callable[[Array], Array]) -> "Rows":
        """The same rows with convert(y) for y, and tagged with their old y."""
        y = self.y.astype(float, copy=False)
        return replace(self, y=convert(y), tags=y)

    def moved(self, origin: Array) -> "Rows":
        return replace(self, origin=origin)

    def spreads(self) -> Array:
        return self._spreads

    @cached_property
    def _spreads(self) -> Array:
        """The weighted standard deviation of each column."""
        mean = self.sum(lambda block: block.X.T.dot(block.weights)) / self.weight
        if not np.isfinite(mean).all():
            self.check()
        spreads = np.sqrt(self.sum(partial(_squares_about, mean)) / self.weight)
        return np.where(spreads > CONSTANT * np.abs(mean), spreads, 0.0)

    @cached_property
    def design(self) -> Array:
        """[1, X], dense."""
        return with_ones(self.whole.X)


def _squares_about(mean: Array, block: Block) -> Array:
    if isinstance(block.X, np.ndarray):
        return block.weights @ (block.X - mean) ** 2
    entries = sparse.coo_array(block.X)
    w, p = block.weights[entries.row], len(mean)
    of_zeros = np.maximum(block.weights.sum() - np.bincount(entries.col, w, p), 0.0) * mean**2
    return np.bincount(entries.col, w * (entries.data - mean[entries.col]) ** 2, p) + of_zeros


def concatenate(parts: list[Rows]) -> Rows:
    """Samples of several blocks, as one."""
    stack = np.concatenate if isinstance(parts[0].X, np.ndarray) else sparse.vstack
    y, w, count = (np.concatenate([getattr(part, name) for part in parts]) for name in ("y", "w", "count"))
    tags = None if parts[0].tags is None else np.concatenate([part.tags for part in parts])
    return Rows(stack([part.X for part in parts]), y, w, parts[0].names, count=count, tags=tags)
