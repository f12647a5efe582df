"""Calling the user's functions, and keeping CVXPY's silent traps out of what they return."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import cvxpy as cp
import numpy as np
from scipy import sparse

from lossform.data.arrays import dense
from lossform.errors import InputError, LossformError
from lossform.overlap import filtered_warnings
from lossform.terms.internals import (
    AffAtom,
    Elementwise,
    Equality,
    Inequality,
    MulExpression,
    PartialProblem,
    PnormApprox,
    Power,
    PowerApprox,
    QuadForm,
    broadcast_to,
    kind_of,
)


def scalar(value: Any) -> float:
    """CVXPY takes an array of shape (1,) wherever it takes a number."""
    return float(np.asarray(value).item())


def nodes(tree: Any) -> Iterator[Any]:
    """From the root down."""
    yield tree
    for arg in tree.args:
        yield from nodes(arg)


def rewrite(tree: Any, rule: Callable[[Any], Any]) -> Any:
    """A copy of an expression or constraint with `rule` applied to each node, leaves first."""
    done: dict[int, Any] = {}

    def visit(node: Any) -> Any:
        if id(node) not in done:
            args = [visit(arg) for arg in node.args]
            same = all(new is old for new, old in zip(args, node.args, strict=True))
            done[id(node)] = rule(node if same else node.copy(args))
        return done[id(node)]

    return visit(tree)


def substitute(tree: Any, replacements: dict[int, Any]) -> Any:
    """Replace variables, given by their ids."""
    return rewrite(tree, lambda node: replacements.get(node.id, node) if isinstance(node, cp.Variable) else node)


def reapplied(node: Any, argument: Any, new: Any, index: Any = slice(None)) -> Any:
    """An elementwise function of `argument`, applied to `new` instead. `index` picks the constants that go with it."""
    if node is argument:
        return new
    if not node.is_constant():
        return node.copy([reapplied(arg, argument, new, index) for arg in node.args])
    values = np.asarray(dense(node.value), dtype=float)
    if values.size > 1 and values.min() < values.max():
        return cp.Constant(values[..., index])
    stacked = values.shape[: max(values.ndim - argument.ndim, 0)]
    return cp.Constant(np.full(stacked + new.shape, values.flat[0]) if values.ndim else values)


def summands(node: Any, factor: Any = 1.0, split_affine: bool = True) -> list[tuple[Any, Any]]:
    """An expression as Σ factor·node, entry by entry. A factor is a number, or has one for each entry."""
    kind, args = kind_of(node), node.args
    if node.is_constant() or (node.is_affine() and not split_affine):
        return [(factor, node)]
    if kind == "AddExpression" or (kind == "Sum" and not args[0].shape):
        parts = [(factor, arg) for arg in args]
    elif kind == "NegExpression":
        parts = [(-factor, args[0])]
    elif kind == "DivExpression" and args[1].is_constant():
        parts = [(factor / _entries(args[1]), args[0])]
    elif kind == "multiply" and any(arg.is_constant() for arg in args):
        constant, other = args if args[0].is_constant() else args[::-1]
        parts = [(factor * _entries(constant), other)]
    else:
        return [(factor, node)]
    return [term for k, part in parts for term in summands(part, k, split_affine)]


def _entries(constant: Any) -> Any:
    values = np.asarray(dense(constant.value), dtype=float).ravel()
    return values if len(values) > 1 else float(values[0])


def term_sizes(node: Any) -> Any:
    """The value that an expression would have if no terms of its sums cancelled. Its rounding is relative to that."""
    if isinstance(node, AffAtom) and not node.is_constant():
        return np.abs(dense(node.numeric([term_sizes(arg) for arg in node.args])))
    return abs(node.value)


def value_at(node: Any, values: Mapping[int, Any]) -> Any:
    """By each atom's own definition, with the variables' values given by their ids. No variable is changed."""
    if isinstance(node, cp.Variable):
        return values[node.id]
    return node.numeric([value_at(arg, values) for arg in node.args]) if node.args else node.value


def uses(tree: Any, variable: cp.Variable) -> bool:
    return any(other is variable for other in tree.variables())


def text(tree: Any) -> str:
    """An expression or constraint on one short line."""
    with np.printoptions(threshold=6, edgeitems=2, precision=6):
        line = " ".join(str(tree).split()).replace("Approx", "")
    return line if len(line) <= 100 else f"{line[:60]} … {line[-35:]}"


@contextmanager
def calling(what: str) -> Iterator[None]:
    """Around a user's function: CVXPY only warns when `*` means a matrix product."""
    with filtered_warnings("error", r"\s*This use of ``\*``"):
        try:
            yield
        except LossformError:
            raise
        except Exception as error:
            if "``*``" in str(error):
                raise InputError(
                    f"{what} uses * between two vectors, which CVXPY reads as a dot product. "
                    "Write cp.multiply(a, b) for the elementwise product, or a @ b for the dot product."
                ) from None
            raise InputError(
                f"{what} raised {type(error).__name__}: {str(error).strip()} "
                "Use CVXPY's own functions, such as cp.abs; "
                'm["name"] for a coefficient; and one <=, >= or == a constraint.'
            ) from error


def declare(function: Callable[[Any], Any], argument: Any, what: str) -> cp.Expression:
    """The convex expression that a loss or a penalty gives."""
    return vetted(expression_of(function, argument, what), what)


def expression_of(function: Callable[[Any], Any], argument: Any, what: str) -> cp.Expression:
    with calling(what):
        expression = function(argument)
    if isinstance(expression, int | float):
        expression = cp.Constant(expression)
    if not isinstance(expression, cp.Expression):
        raise InputError(f"{what} returned {type(expression).__name__}. Return a CVXPY expression.")
    return expression


def vetted(tree: Any, what: str) -> Any:
    """An expression or constraint that means what it appears to mean, and is convex."""
    if any(isinstance(node, PartialProblem) for node in nodes(tree)):
        raise InputError(f"{what} uses partial_optimize. Write its objective and constraints with your own variables.")
    for leaf in tree.parameters() + tree.constants():
        if leaf.value is None:
            raise InputError(f"{what} has a parameter, {leaf.name()}, without a value. Set its .value.")
        if np.isnan(leaf.value.data if sparse.issparse(leaf.value) else leaf.value).any():
            raise InputError(f"{what} has a NaN among its constants. Replace it with a number.")
    if any(leaf.is_complex() for leaf in tree.variables() + tree.constants()):
        raise InputError(f"{what} has complex values. Write it with real ones.")
    tree = rewrite(tree, lambda node: _mend(node, what))
    if not (tree.is_dcp() if isinstance(tree, cp.Constraint) else tree.is_convex()):
        raise InputError(
            f"{what} is not convex by CVXPY's rules (DCP): {text(tree)}. Write it with convex atoms, "
            "such as cp.norm in place of the root of a sum of squares. "
            "A loss of r that breaks those rules can go in lf.Nonconvex(...)."
        )
    return tree


def _mend(node: Any, what: str) -> Any:
    if not node.args:
        return node
    shapes = [(arg.args[0] if isinstance(arg, broadcast_to) else arg).shape for arg in node.args]
    spreads = isinstance(node, Inequality | Equality | Elementwise)
    if (spreads or any(isinstance(arg, broadcast_to) for arg in node.args)) and any(
        len(shape) == 1 and shape[0] > 1 and (shape[0], 1) in shapes for shape in shapes
    ):
        raise InputError(
            f"{what} combines a vector with a column of the same length, which broadcasts to a square "
            "matrix. Flatten the column with .ravel()."
        )
    if isinstance(node, cp.Constraint) or node.is_constant():
        return node
    if isinstance(node, Power):
        return _exact_power(node, what)
    if isinstance(node, PnormApprox) and node.approx_error > 1e-12:
        return cp.pnorm(node.args[0], node.original_p, node.axis, node.keepdims, approx=False)
    if isinstance(node, QuadForm) and node.args[1].is_constant():
        return _factored(node.args[0], dense(node.args[1].value), what)
    return node


def _exact_power(node: Any, what: str) -> Any:
    base, p = node.args[0], scalar(node.p.value)
    if p > 1 and not base.is_nonneg():
        if p % 2:
            raise InputError(
                f"{what} raises {text(base)} to the power {p:g}, for which CVXPY silently requires it to be "
                f"non-negative. Write cp.power(cp.abs(...), {p:g}), or cp.pos(...) for one side only."
            )
        base = cp.abs(base) if node.domain else base  # CVXPY takes only 2, 4, 8, … as even
    rounded = isinstance(node, PowerApprox) and node.approx_error > 1e-12
    if base is node.args[0] and not rounded:
        return node
    return cp.power(base, p, approx=isinstance(node, PowerApprox) and not rounded)


def _factored(x: Any, Q: Any, what: str) -> Any:
    """xᵀQx as ±‖Rx‖². Equilibrating Q first keeps its small directions."""
    Q = np.atleast_2d(Q)
    sign = -1.0 if Q.trace() < 0 else 1.0
    scale = np.sqrt(np.abs(Q.diagonal()))
    scale[scale == 0] = 1.0
    values, vectors = np.linalg.eigh(sign * (Q + Q.T) / 2 / np.outer(scale, scale))
    if values[0] < -1e-10 * values[-1]:
        raise InputError(f"{what} is not convex: the matrix in quad_form is indefinite. Give a semidefinite one.")
    values[values < 1e-15 * values[-1]] = 0.0
    return sign * cp.sum_squares((vectors * np.sqrt(values)).T * scale @ cp.vec(x, order="F"))


def with_sparse_products(tree: Any) -> Any:
    """CVXPY's bounds for a dense matrix times a free variable are wrong, and mislead HiGHS; sparse ones are right."""

    def sparsify(arg: Any, place: int) -> Any:
        if not isinstance(arg, cp.Constant) or sparse.issparse(arg.value) or arg.ndim not in (1, 2):
            return arg
        return cp.Constant(
            sparse.csr_array(arg.value.reshape((1, -1) if place == 0 else (-1, 1)) if arg.ndim == 1 else arg.value)
        )

    def rule(node: Any) -> Any:
        if type(node) is not MulExpression or node.is_constant():
            return node
        left, right = (sparsify(arg, place) for place, arg in enumerate(node.args))
        product = left @ right
        return product if product.shape == node.shape else cp.reshape(product, node.shape, order="F")

    return rewrite(tree, rule)
