"""Affine expressions as matrices. Every expression is flattened in C order."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix, dense, identity, scale_rows
from lossform.terms.internals import kind_of
from lossform.terms.jets import Unreadable
from lossform.terms.symbols import DENSE_COLUMNS

SELECTIONS = {"index", "special_index", "reshape", "transpose", "Promote", "broadcast_to"}
STACKS = {"Hstack", "Vstack", "Concatenate"}


@dataclass(frozen=True)
class Affine:
    """offset + Σ blocks[v]·v, over the variables v."""

    blocks: dict[Hashable, Matrix]
    offset: Array

    @classmethod
    def of_variable(cls, key: Hashable, size: int) -> "Affine":
        return cls({key: identity(size, size <= DENSE_COLUMNS)}, np.zeros(size))

    @property
    def size(self) -> int:
        return len(self.offset)

    @property
    def is_constant(self) -> bool:
        return not any(abs(block).sum() for block in self.blocks.values())

    def _mapped(self, function: Callable[[Matrix], Matrix]) -> "Affine":
        return Affine({key: function(block) for key, block in self.blocks.items()}, function(self.offset))

    def take(self, index: Array) -> "Affine":
        return self._mapped(lambda block: block[index])

    def broadcast(self, size: int) -> "Affine":
        return self if self.size == size else self.take(np.zeros(size, dtype=np.intp))

    def times(self, matrix: Matrix) -> "Affine":
        return self._mapped(lambda block: matrix @ block)

    def scaled(self, factors: Any) -> "Affine":
        if np.ndim(factors) == 0:
            return self if factors == 1 else self._mapped(lambda block: factors * block)
        return Affine({key: scale_rows(block, factors) for key, block in self.blocks.items()}, factors * self.offset)

    def __add__(self, other: "Affine") -> "Affine":
        shared = {key: self.blocks[key] + other.blocks[key] for key in self.blocks.keys() & other.blocks.keys()}
        return Affine(self.blocks | other.blocks | shared, self.offset + other.offset)

    def __neg__(self) -> "Affine":
        return self.scaled(-1.0)

    def __sub__(self, other: "Affine") -> "Affine":
        return self + -other


class LinearMap(NamedTuple):
    """How one argument enters a linear atom: as matrix·(factors·argument[index]). Each part is optional."""

    argument: Any
    picks: Array | None = None
    factors: Any = 1.0
    matrix: Matrix | None = None

    def apply(self, value: Affine) -> Affine:
        value = (value if self.picks is None else value.take(self.picks)).scaled(self.factors)
        return value if self.matrix is None else value.times(self.matrix)

    def adjoint(self, weights: Array) -> Array:
        weights = (weights if self.matrix is None else weights @ self.matrix) * self.factors
        return weights if self.picks is None else np.bincount(self.picks, weights, self.argument.size)


def constant(node: Any, shape: tuple[int, ...] | None = None) -> Array:
    value = np.asarray(dense(node.value), dtype=float)
    return (value if shape is None else np.broadcast_to(value, shape)).ravel()


def spread_over(argument: Any, shape: tuple[int, ...]) -> LinearMap:
    """NumPy's broadcasting."""
    if argument.size == np.prod(shape):
        return LinearMap(argument)
    return LinearMap(argument, np.broadcast_to(_places(argument), shape).ravel())


def linear_maps(node: Any) -> list[LinearMap] | None:
    """The node as a sum of maps of its arguments; None if it is not a linear atom."""
    kind, args = kind_of(node), node.args
    if kind == "AddExpression":
        return [spread_over(arg, node.shape) for arg in args]
    if kind == "NegExpression":
        return [LinearMap(args[0], factors=-1.0)]
    if kind in ("multiply", "DivExpression"):
        argument, factor = args if args[1].is_constant() else args[::-1]
        factors = constant(factor, node.shape)
        factors = factors[0] if factors.min() == factors.max() else factors
        return [spread_over(argument, node.shape)._replace(factors=factors if kind == "multiply" else 1 / factors)]
    if kind in SELECTIONS:
        return [LinearMap(args[0], np.ravel(node.numeric([_places(args[0])])).astype(np.intp))]
    if kind in STACKS:
        firsts = np.cumsum([0, *(arg.size for arg in args)])
        sources = np.ravel(node.numeric([first + _places(arg) for first, arg in zip(firsts, args, strict=False)]))
        targets = np.split(sources.argsort(), firsts[1:-1])
        return [LinearMap(arg, matrix=_scatter(to, node.size)) for arg, to in zip(args, targets, strict=True)]
    if kind == "Sum":
        return [LinearMap(args[0], matrix=_scatter(reduced_places(node), node.size))]
    if kind == "MulExpression":
        return [_product(*args)]
    return None


def reduced_places(node: Any) -> Array:
    """For an atom that reduces along its `axis`: the entry of the result that each entry of the argument goes to."""
    shape, axis = node.args[0].shape, getattr(node, "axis", None)
    if axis is None:
        return np.zeros(node.args[0].size, dtype=np.intp)
    kept = np.array(shape)
    kept[np.atleast_1d(axis)] = 1
    return np.broadcast_to(np.arange(node.size).reshape(kept), shape).ravel()


def _places(node: Any) -> Array:
    return np.arange(node.size).reshape(node.shape)


def _scatter(targets: Array, size: int) -> Matrix:
    """The matrix that adds each entry to its target."""
    count = len(targets)
    if size == 1 or max(size, count) <= DENSE_COLUMNS:
        return (np.arange(size)[:, None] == targets).astype(float)
    return sparse.csr_array((np.ones(count), (targets, np.arange(count))), shape=(size, count))


def _product(left: Any, right: Any) -> LinearMap:
    """C·V is (C ⊗ I)·vec V, and V·C is (I ⊗ Cᵀ)·vec V."""
    if not (left.ndim in (1, 2) and right.ndim in (1, 2)):
        raise Unreadable
    argument, value = (right, left.value) if left.is_constant() else (left, right.value.T)
    matrix = sparse.csr_array(value.reshape(-1, value.shape[-1])) if sparse.issparse(value) else np.atleast_2d(value)
    if argument.ndim == 2:
        copies = sparse.eye_array(argument.size // matrix.shape[1])
        matrix = sparse.csr_array(sparse.kron(matrix, copies) if argument is right else sparse.kron(copies, matrix))
    return LinearMap(argument, matrix=matrix)
