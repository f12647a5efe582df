"""A formula and a table, as a design matrix. `formulaic` builds it, from columns that are checked and cleaned here."""

import ast
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from lossform.data.arrays import Array, Matrix, dense
from lossform.data.numbers import COUNT_TIME
from lossform.data.tables import (
    SHOWN_LABELS,
    clean_frame,
    complete_rows,
    labels_of,
    read_columns,
    read_extra,
    row_count,
)
from lossform.errors import InputError
from lossform.overlap import filtered_warnings

SPARSE_LEVELS = 150  # in one term, above which the design is sparse
QUOTED = re.compile(r"""`([^`]*)`|\bQ\(\s*(?:'([^']*)'|"([^"]*)")\s*\)""")


class Design(NamedTuple):
    """What turns new rows into the columns of a fit."""

    formula: str
    spec: Any  # formulaic's, for the right side
    context: dict[str, Any]  # the caller's functions and numbers that it uses
    variables: list[str]
    numbers: list[str]  # those that hold numbers
    levels: dict[str, list[Any]]  # of the variables that are factors
    terms: dict[str, list[int]]  # the columns of each term, and of each variable's own terms
    has_intercept: bool
    is_rowwise: bool = True  # whether each row's columns depend on that row alone

    @property
    def whole_terms(self) -> list[str]:
        return [str(term) for term in self.spec.terms if str(term) != "1"]

    def at(self, table: Any) -> tuple[Matrix, Array]:
        """The design of the rows that have no missing value, and which those are."""
        if not self.is_rowwise:
            raise InputError(
                f"The formula {self.formula!r} takes something from a whole column, such as its mean, and new rows "
                "would change that. Use center(x), scale(x) or a number, or make the column beforehand."
            )
        columns = read_columns(table, self.variables, "The new rows")
        kept = complete_rows(columns.values(), row_count(table, columns))
        frame = clean_frame(columns, kept, set(self.levels))
        for name, levels in self.levels.items():
            if (is_new := ~frame[name].isin(levels)).any():
                raise InputError(
                    f"Column {name!r} has the level {frame[name][is_new].tolist()[0]!r}, which the fit has not seen. "
                    f"Use one of {levels[:SHOWN_LABELS]}, or drop those rows."
                )
        if name := next((name for name in self.numbers if frame[name].dtype == "category"), ""):
            raise InputError(f"Column {name!r} holds text, such as {frame[name][0]!r}, not numbers. Convert it.")
        if not kept.any():
            return np.empty((0, len(_column_names(self.spec, self.has_intercept)))), kept
        with _evaluating(self.formula):
            matrix = self.spec.get_model_matrix(frame, context=self.context)
        return _checked(matrix, frame, kept, self.has_intercept), kept


class Columns(tuple):
    """The names of a formula's columns, with its design."""

    design: Design

    def __getstate__(self) -> bytes:
        """The caller's functions may be lambdas."""
        import cloudpickle

        return cloudpickle.dumps(self.design)

    def __setstate__(self, state: bytes) -> None:
        self.design = pickle.loads(state)


class Formulated(NamedTuple):
    X: Matrix
    names: Columns
    y: Array
    outputs: tuple[str, ...]
    extras: dict[str, Any]  # for the kept rows
    kept: Array


def design_of(names: Any) -> Design | None:
    return names.design if isinstance(names, Columns) else None


def read_formula(text: str, table: Any, extras: dict[str, Any], scope: Mapping[str, Any]) -> Formulated:
    """`extras` are other inputs with one entry per row, or the names of such columns. `scope` is the caller's."""
    import formulaic

    available = labels_of(table)
    roles = {name for name in extras.values() if isinstance(name, str)}
    with _evaluating(text):
        formula = formulaic.Formula(
            text, _context={"__formulaic_variables_available__": [c for c in available if c not in roles]}
        )
    sides = [getattr(formula, side, None) for side in ("lhs", "rhs")]
    if not all(isinstance(side, formulaic.SimpleFormula) for side in sides):
        raise InputError(f'The formula {text!r} needs one response and one right side. Write it as "y ~ a + b".')
    left, right = ([factor for term in side for factor in term.factors] for side in sides)  # type: ignore[union-attr]
    uses = {factor.expr: _variables(factor, available) for factor in left + right}
    columns = read_columns(table, list(dict.fromkeys(name for names in uses.values() for name in names)), "The table")
    n = row_count(table, columns)
    given = {what: read_extra(table, values, what, n) for what, values in extras.items()}
    kept = complete_rows([*columns.values(), *given.values()], n)
    if not kept.any():
        raise InputError(
            "Every row has a missing value in a column that the formula uses. Fill in or drop that column."
        )
    declared = {name for expr, names in uses.items() for name in names if _is_factor_of(expr, name)}
    frame = clean_frame(columns, kept, declared)
    categorical = {name for name, column in columns.items() if column.dtype == "category"}
    _require_meaning(frame, left, right, uses, declared | categorical)
    factors = {name for name in frame if name in declared or (name in uses and frame[name].dtype == "category")}
    levels = {name: frame[name].unique().tolist() for name in factors}
    widths = (
        np.prod([len(levels[v]) for f in term.factors for v in uses[f.expr] if v in levels], dtype=float)
        for term in formula.rhs
    )
    context = _context(scope, uses, columns, n)
    with _evaluating(text):
        output = "sparse" if max(widths, default=0) > SPARSE_LEVELS else "pandas"  # which keeps columns contiguous
        y, X = formulaic.model_matrix(formula, frame, context=context, na_action="ignore", output=output)
    spec, has_intercept = X.model_spec, any(str(term) == "1" for term in formula.rhs)
    variables = list(dict.fromkeys(name for factor in right for name in uses[factor.expr]))
    names = Columns(_column_names(spec, has_intercept))
    levels = {name: values for name, values in levels.items() if name in variables}
    numbers = [name for name in variables if frame[name].dtype.kind in "iuf" and name not in levels]
    design = Design(text, spec, context, variables, numbers, levels, _terms(spec, uses, has_intercept), has_intercept)
    matrix = _checked(X, frame, kept, has_intercept)
    is_suspect = any(_has_unknown_calls(factor.expr) for factor in right if factor.eval_method.value == "python")
    names.design = design._replace(is_rowwise=not is_suspect or _is_rowwise(design, frame, matrix))
    return Formulated(
        matrix,
        names,
        dense(_checked(y, frame, kept, has_intercept=False)),
        y.model_spec.column_names,
        {what: values[kept].reset_index(drop=True) for what, values in given.items()},
        kept,
    )


def with_gaps(values: Array, kept: Array, filler: Any = np.nan) -> Array:
    """With a line for every row of the table."""
    if kept.all():
        return values
    full = np.full((len(kept), *values.shape[1:]), filler, dtype=values.dtype)
    full[kept] = values
    return full


def suggested_formula(labels: list[Any], factors: list[Any]) -> str:
    def written(label: Any) -> str:
        name = label if isinstance(label, str) and label.isidentifier() else f"`{label}`"
        return f"C({name})" if label in factors else name

    return f"y ~ {' + '.join(map(written, labels)) if len(labels) <= SHOWN_LABELS else '.'}"


@contextmanager
def _evaluating(text: str) -> Iterator[None]:
    from formulaic.errors import DataMismatchWarning, FormulaicError

    with filtered_warnings("error", "Data has categories outside"), np.errstate(all="ignore"):
        try:
            yield
        except (FormulaicError, DataMismatchWarning, SyntaxError, ValueError, TypeError) as error:
            is_beyond = "extend beyond" in str(error)
            remedy = (
                'Stay within the fitted range, or write bs(..., extrapolation="extend").'
                if is_beyond
                else ("Check its names; an odd one goes in `backticks`. R's ^, factor and ns are **, C and cr here.")
            )
            raise InputError(f"The formula {text!r} failed: {str(error).splitlines()[0]} {remedy}") from None


def _require_meaning(
    frame: Any, left: list[Any], right: list[Any], uses: dict[str, list[str]], declared: set[str]
) -> None:
    """Refuse what would silently become a factor, and a date that is used as it is."""
    import pandas as pd

    for factor in left + right:
        for name in uses[factor.expr]:
            column, is_bare = frame[name], factor.expr == name
            if is_bare and not (column.dtype == "category" or column.dtype.kind in "biuf"):
                raise InputError(f"Column {name!r} holds dates or other objects, such as {column[0]!r}. {COUNT_TIME}")
            if column.dtype != "category":
                continue
            levels = column.cat.categories
            is_number = pd.to_numeric(
                levels.astype(str).str.replace(r"[,$%\s]", "", regex=True), errors="coerce"
            ).notna()
            if name not in declared and is_number[column.cat.codes].mean() > 0.5:
                raise InputError(
                    f"Column {name!r} holds numbers as text, such as {levels[is_number.argmin()]!r}. "
                    f"Convert it, as with pandas.to_numeric, or write C({name}) if they are labels."
                )
            if is_bare and factor in left:
                raise InputError(
                    f"The response {name!r} holds text, such as {levels[0]!r}. Write I({name} == {levels[0]!r})."
                )


def _identifiers(expr: str) -> tuple[list[str], set[str]]:
    """The names in a Python expression that stand for values, and those that it calls."""
    quoted = ["".join(groups) for groups in QUOTED.findall(expr)]
    tree = _tree(expr)
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return quoted + [node.id for node in names if node not in called], {node.id for node in names if node in called}


def _has_unknown_calls(expr: str) -> bool:
    """Any but formulaic's transforms, which remember what they took from the data, and NumPy's elementwise ones."""
    from formulaic.transforms import TRANSFORMS

    called = (ast.unparse(node.func) for node in ast.walk(_tree(expr)) if isinstance(node, ast.Call))
    return not all(
        name in TRANSFORMS or isinstance(getattr(np, name.removeprefix("np."), None), np.ufunc) for name in called
    )


def _is_rowwise(design: Design, frame: Any, matrix: Matrix) -> bool:
    """Whether a few rows by themselves get the columns that they had among all."""
    few = np.linspace(0, len(frame) - 1, 3).astype(int)
    try:
        return np.allclose(dense(design.at(frame.iloc[few])[0]), dense(matrix[few]), rtol=1e-10, atol=0)
    except InputError:
        return False


def _tree(expr: str) -> ast.AST:
    return ast.parse(QUOTED.sub("0", expr).strip(), mode="eval")


def _variables(factor: Any, available: Iterable[str]) -> list[str]:
    """The table's columns that one factor of a term reads."""
    method = factor.eval_method.value
    if method == "python":
        return [name for name in dict.fromkeys(_identifiers(factor.expr)[0]) if name in available]
    return [factor.expr] if method == "lookup" else []


def _is_factor_of(expr: str, name: str) -> bool:
    """Whether it is C(name, …)."""
    return expr != name and expr.startswith(tuple(f"C({form}{end}" for form in (name, f"`{name}`") for end in ",)"))


def _context(scope: Mapping[str, Any], uses: dict[str, list[str]], columns: dict[str, Any], n: int) -> dict[str, Any]:
    """The caller's functions and constants. Not data of the table's length: it could not follow the rows."""
    from formulaic.transforms import TRANSFORMS

    def is_data(value: Any) -> bool:
        return not callable(value) and isinstance(getattr(value, "shape", None), tuple) and value.shape[:1] == (n,)

    parts = [_identifiers(expr) for expr, names in uses.items() if names != [expr]]
    wanted = {name for values, called in parts for name in (*values, *called)} - columns.keys() - TRANSFORMS.keys()
    return {name: scope[name] for name in wanted if name in scope and not is_data(scope[name])}


def _column_names(spec: Any, has_intercept: bool) -> tuple[str, ...]:
    """Without formulaic's column of ones."""
    return spec.column_names[1:] if has_intercept else spec.column_names


def _terms(spec: Any, uses: dict[str, list[str]], has_intercept: bool) -> dict[str, list[int]]:
    terms: dict[str, list[int]] = {}
    by_variable: dict[str, list[int]] = {}
    for term, index in spec.term_indices.items():
        if str(term) != "1":
            terms[str(term)] = columns = [j - 1 if has_intercept else j for j in index]
            if len(names := {name for factor in term.factors for name in uses[factor.expr]}) == 1:
                by_variable.setdefault(names.pop(), []).extend(columns)
    return by_variable | terms


def _checked(matrix: Any, frame: Any, kept: Array, has_intercept: bool) -> Matrix:
    """formulaic's matrix without its column of ones, if all of it is finite."""
    spec, values = matrix.model_spec, matrix.__wrapped__
    values = sparse.csr_array(values, dtype=float) if sparse.issparse(values) else values.to_numpy(dtype=float)
    if not np.isfinite(values.data if sparse.issparse(values) else values).all():
        entries = sparse.coo_array(values)
        first = np.flatnonzero(~np.isfinite(entries.data))[0]
        row, column = entries.row[first], spec.column_names[entries.col[first]]
        causes = ", ".join(f"{name} = {frame[name].tolist()[row]!r}" for name in frame if name in column)
        raise InputError(
            f"{column} is {entries.data[first]} in row {np.flatnonzero(kept)[row]}, where {causes}. "
            "Drop that row, or change the transform."
        )
    return values[:, 1:] if has_intercept else values
