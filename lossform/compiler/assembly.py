"""Expressions that `Reader` can take, as one program over x = (θ, the user's own variables, the reader's)."""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import fft, linalg, sparse

from lossform.compiler.affine import Affine, spread_over
from lossform.compiler.atoms import Norms, Reader, Rows
from lossform.compiler.powers import as_ball
from lossform.compiler.smooth import Smooth
from lossform.data.arrays import EPS, Array, Entries, Matrix, dense, nonzeros, scale_rows
from lossform.data.rows import Block
from lossform.terms.internals import Equality, Inequality
from lossform.terms.jets import Unreadable, formula
from lossform.terms.program import Cones, Program
from lossform.terms.symbols import DENSE_COLUMNS, Symbols

SIGNS = {"nonneg": 1.0, "pos": 1.0, "nonpos": -1.0, "neg": -1.0}
WELL_CONDITIONED = EPS ** (1 / 3)  # of a Gram matrix's diagonal: with smaller pivots, QR takes Cholesky's place


class DualReader(NamedTuple):
    """One part of a constraint's dual is rate·(u·E)."""

    E: Entries
    rate: Array
    is_inequality: bool

    def read(self, u: Array) -> Any:
        rows, columns, values = self.E
        dual = np.bincount(columns, u[rows] * values, self.rate.size).reshape(self.rate.shape, order="F")
        dual = dual * np.where(dual == 0, 1.0, self.rate)  # the rate can be infinite
        return (np.abs(dual) if self.is_inequality else dual)[()]  # one that holds as an equation has either sign


class Assembled(NamedTuple):
    program: Program
    constant: float
    readers: list[list[DualReader]]  # for each constraint
    smooth: tuple[Smooth, ...] = ()


class Setting(NamedTuple):
    """What the symbols stand for. `block` holds all rows, less `origin`, if any term uses the residuals."""

    m: Symbols
    block: Block | None
    origin: Array
    is_dense: bool
    allow_curves: bool = False


def read_terms(setting: Setting, cost: Any, constraints: list[Any], own: list[cp.Variable]) -> Assembled:
    """Each constraint gets a marker variable added to it, whose columns show where its dual went."""
    reader = Reader(setting.allow_curves)
    reader.add_cost(cost, np.ones(1))
    rates = [_read_constraint(reader, given, ("marker", i)) for i, given in enumerate(constraints)]
    for variable in own:
        for name in (name for name, value in variable.attributes.items() if value is not False and value is not None):
            if name not in SIGNS:
                raise Unreadable
            reader.add_inequality(reader.affine(variable).scaled(SIGNS[name]))

    layout = _Layout(setting, own, reader.added)
    blocks = [block for part in reader.parts for block in layout.blocks(part)]
    programs = [block.program for block in blocks]
    program = Program.stack(programs, layout.k) if programs else Program.empty(layout.k, layout.is_dense)
    totals = [layout.matrix(total, is_dense=True) for total in reader.linear]
    program = program._replace(c=program.c - sum(A[0] for A, _ in totals))
    readers = [
        [DualReader(_marker_columns(blocks, ("marker", i), given), rate, isinstance(given, Inequality))]
        for i, (given, rate) in enumerate(zip(constraints, rates, strict=True))
    ]
    smooth = []
    for value, weights, node, argument, divisor in reader.curves:
        A, b = layout.stacked([value] if divisor is None else [value, divisor])
        f = formula(node, argument, edge=lambda inner: 0.0)
        smooth.append(Smooth(A, b, weights, divisor is not None, node, argument, f))
    return Assembled(program, float(sum(b[0] for _, b in totals)), readers, tuple(smooth))


def has_smooth_costs(costs: list[Any], constraints: list[Any]) -> bool:
    """Whether `read_terms` can take these, and would leave some cost to Newton's method."""
    reader = Reader(allow_curves=True)
    try:
        for cost in costs:
            reader.add_cost(cost, np.ones(1))
        for i, given in enumerate(constraints if reader.curves else ()):
            _read_constraint(reader, given, ("marker", i))
    except Unreadable:
        return False
    return bool(reader.curves)


def _read_constraint(reader: Reader, given: Any, key: Hashable) -> Array:
    """Returns the rate of its dual."""
    if not isinstance(given, Inequality | Equality):
        raise Unreadable
    marker, rate = Affine.of_variable(key, given.size), 1.0
    if isinstance(given, Equality):
        reader.parts.append(Rows(reader.affine(given.expr) + marker, -np.inf, np.inf))
        return np.ones(given.shape)
    if ball := as_ball(given):
        given, rate = ball
    left, right = given.args
    if right.is_affine() and left.size == given.size:
        reader.bound(left, spread_over(right, given.shape).apply(reader.affine(right)) + marker)
    else:
        reader.bound(given.expr, marker)
    return np.broadcast_to(rate, given.shape)


class _Block(NamedTuple):
    """Consecutive rows of the program, and the affine expression whose markers they carry."""

    program: Program
    marked: Affine | None  # for the first rows


def _marker_columns(blocks: list[_Block], key: Hashable, given: Any) -> Entries:
    """In the Fortran order that `DualReader` expects."""
    rows, columns, entries, first = [np.empty(0, np.intp)], [np.empty(0, np.intp)], [np.empty(0)], 0
    for program, marked in blocks:
        if marked is not None and key in marked.blocks:
            row, column, values = nonzeros(marked.blocks[key])
            rows.append(first + row)
            columns.append(column)
            entries.append(values)
        first += len(program.b)
    place = np.arange(given.size).reshape(given.shape, order="F").ravel()
    return np.concatenate(rows), place[np.concatenate(columns)], np.concatenate(entries)


class _Layout:
    """Where each variable lies in x."""

    def __init__(self, setting: Setting, own: list[cp.Variable], added: dict[Hashable, int]) -> None:
        self.setting, m = setting, setting.m
        self.columns: dict[Hashable, Array] = {m.coef.id: np.arange(1, m.p + 1)}
        self.k = m.p + 1
        shapes = {variable.id: variable.shape for variable in own} | {key: (size,) for key, size in added.items()}
        for key, shape in shapes.items():
            size = int(np.prod(shape))
            self.columns[key] = self.k + np.arange(size).reshape(shape, order="F").ravel()
            self.k += size
        self.is_dense = setting.is_dense and self.k - m.p <= DENSE_COLUMNS

    def matrix(self, value: Affine, is_dense: bool) -> tuple[Matrix, Array]:
        """A and b, with b − A·x for the value."""
        b, parts = value.offset, []
        for columns, block, offset in self._terms(value):
            b = b + offset
            parts.append((columns, block))
        if is_dense:
            A = np.zeros((value.size, self.k))
            for columns, block in parts:
                is_run = len(columns) and (np.diff(columns) == 1).all()
                A[:, slice(columns[0], columns[-1] + 1) if is_run else columns] += dense(block)
            return A, b
        total = None
        for columns, block in parts:
            block = sparse.csr_array(block)
            A = sparse.csr_array(
                (block.data, columns[block.indices].astype(block.indptr.dtype), block.indptr),
                shape=(value.size, self.k),
            )
            total = A if total is None else total + A
        return sparse.csr_array((value.size, self.k)) if total is None else total, b

    def _terms(self, value: Affine) -> Iterator[tuple[Array, Matrix, Any]]:
        """Some columns of A, their entries, and a term of b."""
        m, data, origin = self.setting.m, self.setting.block, self.setting.origin
        first, coefs = np.zeros(1, dtype=np.intp), self.columns[m.coef.id]
        for key, block in value.blocks.items():
            if key in self.columns:
                yield self.columns[key], -block, 0.0
            elif key == m.residuals.id:
                assert data is not None
                yield coefs, block @ data.X, block @ data.y
                if m.has_intercept:
                    yield first, block.sum(axis=1)[:, None], 0.0
            elif m.has_intercept and key == m.intercept.id:  # the user's is θ₀ + origin₀ − origin·coef
                yield first, -block, block @ origin[:1]
                if origin[1:].any():
                    yield coefs, sparse.csr_array(block) @ sparse.csr_array(origin[None, 1:]), 0.0

    def stacked(self, values: list[Affine]) -> tuple[Matrix, Array]:
        matrices, offsets = zip(*(self.matrix(value, self.is_dense) for value in values), strict=True)
        return _vstack(list(matrices)), np.concatenate(offsets)

    def blocks(self, part: Rows | Norms) -> Iterator[_Block]:
        if isinstance(part, Norms):
            yield _Block(self._cones(part), part.heads)
            return
        A, b = self.matrix(part.value, self.is_dense)
        is_squares = np.all(part.smoothing) and np.isinf(part.lo).all() and np.isinf(part.hi).all()
        if is_squares and not b.any() and ((A != 0).sum(axis=1) <= 1).all():  # a ridge
            yield _Block(Program.empty(self.k, self.is_dense).with_diagonal(1 / part.smoothing @ (A * A)), None)
        elif is_squares and _is_tall(A):
            roots = 1 / np.sqrt(part.smoothing)
            yield _Block(Program.of_rows(*_compressed(scale_rows(A, roots), roots * b), -np.inf, np.inf, 1.0), None)
        else:
            yield _Block(Program.of_rows(A, b, part.lo, part.hi, part.smoothing), part.value)

    def _cones(self, part: Norms) -> Program:
        (heads, bounds), (A, b) = self.matrix(part.heads, self.is_dense), self.matrix(part.tails, self.is_dense)
        if not np.isfinite(bounds).all():
            raise Unreadable
        if len(bounds) == 1 and _is_tall(A):
            A, b = _compressed(A, b)
        count = len(bounds)
        rows = np.column_stack([np.arange(count), count + np.arange(len(b)).reshape(count, -1)])
        program = Program.of_rows(_vstack([heads, A]), np.append(bounds, b), -np.inf, np.inf)
        return program._replace(cones=(Cones("soc", rows),))


def _vstack(matrices: list[Matrix]) -> Matrix:
    if len(matrices) == 1:
        return matrices[0]
    return np.vstack(matrices) if isinstance(matrices[0], np.ndarray) else sparse.vstack(matrices, format="csr")


def _is_tall(A: Matrix) -> bool:
    return isinstance(A, np.ndarray) and A.shape[0] > 2 * (A.shape[1] + 1)


def _compressed(A: Array, b: Array) -> tuple[Array, Array]:
    """Fewer rows with the same ‖b − A·x‖ for every x: the triangular factor of [A, b], rotated.

    The rotation spreads the residual over all the rows, as it was, so that the gradient's terms keep their sizes.
    """
    gram = np.block([[A.T @ A, (moment := b @ A)[:, None]], [moment, b @ b]])
    used = gram.diagonal() > 0
    R, failed = linalg.lapack.dpotrf(gram[np.ix_(used, used)])
    if failed or not (R.diagonal() ** 2 > WELL_CONDITIONED * gram.diagonal()[used]).all():
        R = np.linalg.qr(np.column_stack([A, b])[:, used], mode="r")
    factor = np.zeros((max(len(R), 1), len(used)))
    factor[: len(R), used] = R
    factor = fft.dct(factor, norm="ortho", axis=0)
    return factor[:, :-1], factor[:, -1]
